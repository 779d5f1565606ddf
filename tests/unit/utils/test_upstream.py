"""One test for each assumption about a private upstream API."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e

import edgequant
from edgequant.utils import upstream
from helpers.harness import create_batches, run_pt2e

EXAMPLE = (torch.ones(1, 4),)


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    return torch.export.export(nn.Linear(4, 2), EXAMPLE)


def test_a_saved_program_loads(program, tmp_path):
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = upstream.load_exported_program(tmp_path / "model.pt2")
    assert torch.equal(loaded.module()(*EXAMPLE), program.module()(*EXAMPLE))


def test_a_graph_is_restored_from_json_and_its_tensors(program):
    text = upstream.serialize_exported_graph(program)
    restored = upstream.deserialize_exported_graph(text, dict(program.state_dict), {})
    assert torch.equal(restored.module()(*EXAMPLE), program.module()(*EXAMPLE))


def test_named_data_reaches_a_segment_of_the_program(program):
    from executorch.exir import to_edge

    upstream.add_named_data(edge := to_edge(program), "key", b"value")
    content = edge.to_executorch().buffer
    parsed, segment_offset = upstream.parse_pte(content)
    (entry,) = parsed.named_data
    segment = parsed.segments[entry.segment_index]
    assert (entry.key, content[segment_offset + segment.offset :][: segment.size]) == (
        "key",
        b"value",
    )


def test_merged_data_files_serve_the_program(program, tmp_path):
    from executorch.exir import ExecutorchBackendConfig, to_edge
    from executorch.runtime import Runtime

    config = ExecutorchBackendConfig(external_constants=lambda node: node.name)
    lowered = to_edge(program).to_executorch(config)
    lowered.write_tensor_data_to_file(tmp_path)
    contents = [path.read_bytes() for path in tmp_path.iterdir()]
    assert len(contents) == 2
    assert list(map(upstream.get_ptd_size, contents)) == list(map(len, contents))
    (path := tmp_path / "merged.ptd").write_bytes(upstream.merge_ptd_files(contents))
    method = Runtime.get().load_program(lowered.buffer, data_path=path).load_method("forward")
    torch.testing.assert_close(method.execute(EXAMPLE)[0], program.module()(*EXAMPLE))


def test_the_thread_pool_is_resized():
    # Resizing would invalidate the programs that other tests have loaded.
    script = (
        "from edgequant.utils.upstream import set_runtime_thread_count as resize; resize(3);"
        "from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count;"
        "assert _threadpool_get_thread_count() == 3"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_ethos_u_delegate_exposes_its_artifacts_and_scratch_size(tmp_path):
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.lowered_backend_module import get_lowered_backend_modules

    spec = EthosUCompileSpec("ethos-u55-128").dump_intermediate_artifacts_to(str(tmp_path))
    assert upstream.get_arm_output_format(spec) == "vela"
    batches = create_batches((1, 64))
    module = run_pt2e(torch.nn.Linear(64, 32).eval(), batches, "int8", spec)
    program = torch.export.export(module, batches[0])
    edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
    (delegate,) = get_lowered_backend_modules(edge.exported_program().graph_module)
    assert upstream.get_arm_artifact_directory(delegate) == tmp_path
    assert 64 + 32 <= upstream.get_vela_scratch_bytes(delegate) < 4096


def test_constant_methods_can_be_added_to_an_edge_program():
    from executorch.exir import to_edge

    program = torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    edge = to_edge(program, constant_methods={"first": 1})
    upstream.add_constant_methods(edge, {"second": 0.5})
    assert edge.to_executorch().config_methods == {"first", "second"}


def test_erased_nodes_and_input_structures_are_exposed(program):
    module = program.module()
    assert upstream.get_input_spec(module).num_leaves == 1
    node = module.graph.call_function(torch.ops.aten.zeros.default, ([1],))
    assert not upstream.is_erased(node)
    module.graph.erase_node(node)
    assert upstream.is_erased(node)


def test_embedding_ops_are_registered():
    upstream.register_embedding_ops()
    assert torch.ops.quantized_decomposed.embedding_byte.overloads()


def test_the_callback_sees_the_batch_norm_before_torchao_folds_it(monkeypatch):
    monkeypatch.setattr(quantize_pt2e, "_fuse_conv_bn_", quantize_pt2e._fuse_conv_bn_)
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1)).eval()
    module, seen = torch.export.export(model, (torch.ones(1, 1, 2, 2),)).module(), []
    upstream.call_before_batch_norm_fold(lambda x: x is module and seen.append(str(x.graph)))
    quantize_pt2e.prepare_pt2e(module, edgequant.Quantizer())
    assert ["batch_norm" in graph for graph in seen] == [True]
    assert "aten.batch_norm" not in str(module.graph)


def test_the_default_store_is_that_of_the_process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert [upstream.get_default_store().add("key", 1) for _ in range(2)] == [1, 2]
    finally:
        torch.distributed.destroy_process_group()


def test_an_erased_node_is_recognized():
    graph = torch.fx.Graph()
    kept, erased = graph.placeholder("kept"), graph.placeholder("erased")
    graph.erase_node(erased)
    assert (upstream.is_erased(kept), upstream.is_erased(erased)) == (False, True)


def test_module_members_include_every_kind_of_attribute():
    module = nn.BatchNorm1d(2)
    module.child, module.plain = nn.ReLU(), torch.ones(1)
    members = upstream.get_module_members(module)
    assert members.keys() >= {"weight", "running_mean", "child", "plain"}


def test_fake_mode_slices_dynamic_sizes_and_adds_no_guard():
    dynamic_shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(nn.ReLU(), (torch.ones(3, 4),), dynamic_shapes=dynamic_shapes)
    x = exported.graph.find_nodes(op="placeholder")[0].meta["val"]
    guard_count = len(x.fake_mode.shape_env.guards)
    with upstream.enter_fake_mode(x.fake_mode):
        assert torch.ops.aten.slice_copy.Tensor(x, 1, 0, 2).shape[1] == 2
        assert x.shape[0] < 100
    assert isinstance(x, upstream.FakeTensor)
    assert len(x.fake_mode.shape_env.guards) == guard_count


def test_an_in_place_write_changes_the_tensor_version():
    tensor = torch.zeros(2)
    version = upstream.get_tensor_version(tensor)
    assert upstream.get_tensor_version(tensor[:1].add_(1)) > version
    assert upstream.get_tensor_version(tensor) > version
