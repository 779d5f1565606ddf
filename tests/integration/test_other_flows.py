"""export_llm's own model and manager, and the exporters of `transformers`."""

import pytest
import torch

import edgequant
from edgequant.export.runtime import get_runtime
from edgequant.numerics.metrics import compute_sqnr
from helpers.pretrained import save_bert

CONTEXT_LENGTH, VOCABULARY_SIZE = 32, 96


@pytest.fixture
def llama():
    """export_llm's model, with the ops that its flow puts in for the cache and for attention."""
    get_runtime()
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs
    from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa

    torch.manual_seed(0)
    arguments = ModelArgs(
        dim=64,
        n_layers=1,
        n_heads=2,
        hidden_dim=64,
        vocab_size=VOCABULARY_SIZE,
        max_seq_len=CONTEXT_LENGTH,
        max_context_len=CONTEXT_LENGTH,
        use_kv_cache=True,
        enable_dynamic_shape=True,
    )
    model = construct_transformer(arguments).eval()
    custom_kv_cache.replace_kv_cache_with_custom_kv_cache(model)
    return sdpa.replace_sdpa_with_custom_op(model)


def create_steps(lengths=(5, 1, 1)):
    starts = torch.tensor([0, *lengths]).cumsum(0)
    return [
        (torch.randint(VOCABULARY_SIZE, (1, length)), {"input_pos": start[None].clone()})
        for start, length in zip(starts, lengths, strict=False)
    ]


@pytest.fixture
def manager(llama):
    from executorch.extension.llm.export.builder import LLMEdgeManager

    shapes = ({1: torch.export.Dim("length", max=CONTEXT_LENGTH - 1)}, {"input_pos": None})
    return LLMEdgeManager(
        llama, "llama", CONTEXT_LENGTH, True, create_steps()[0], dynamic_shapes=shapes
    )


def quantize_program(program):
    data = [x for _ in range(4) for x in (edgequant.SEQUENCE_START, *create_steps())]
    return edgequant.quantize(program, data, recipe="int8-dynamic")


@torch.no_grad()
def check_program(path, llama):
    method = get_runtime().load_program(path).load_method("forward")
    for tokens, options in create_steps((3, 1, 6, 1)):
        (logits,) = method.execute([tokens, options["input_pos"]])
        assert compute_sqnr(llama(tokens, options), logits) > 28
    operators = edgequant.inspect(path).methods["forward"].operators
    assert operators["llama::update_cache.out"] == 2
    assert not [name for name in operators if "copy_" in name or "clone" in name]


def test_functionalized_graph_keeps_its_cache_in_place(manager, tmp_path):
    result = quantize_program(manager._export())
    check_program(result.save(tmp_path / "llama.pte")[0], manager.model)


def test_manager_lowers_the_quantized_module(manager, tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    shapes = manager.dynamic_shapes
    program = torch.export.export(manager.model, manager.example_inputs, dynamic_shapes=shapes)
    manager.pre_autograd_graph_module = quantize_program(program).copy_module()
    manager.to_edge_transform_and_lower([XnnpackPartitioner()]).to_executorch()
    manager.save_to_pte(str(tmp_path / "llama.pte"))
    check_program(tmp_path / "llama.pte", manager.model)


def test_transformers_exporter_runs_the_pipeline(tmp_path):
    from transformers.exporters import DynamoConfig, DynamoExporter

    from edgequant.huggingface import ExportQuantizer

    model = save_bert(tmp_path)
    samples = [{"input_ids": torch.randint(5, 50, (2, 12))} for _ in range(8)]
    quantizer = ExportQuantizer(samples, recipe="int8-dynamic")
    exported = DynamoExporter().export(model, samples[0], DynamoConfig(quantizer=quantizer))
    program = exported.program
    targets = {str(node.target) for node in program.graph.nodes}
    assert "quantized_decomposed.dequantize_per_channel.default" in targets
    actual = program.module()(**samples[1]).last_hidden_state
    assert compute_sqnr(model(**samples[1]).last_hidden_state, actual) > 28
    assert min(quantizer.results[0].sqnr.values()) > 20
