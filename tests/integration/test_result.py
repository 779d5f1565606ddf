import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

import edgequant
from edgequant import EdgequantError
from helpers.harness import Net as FunctionNet
from helpers.models import MaskedLinear, Net, compute_tensor_sqnr, create_images, run_program

X = create_images(64)


@pytest.fixture(scope="module")
def result():
    return edgequant.quantize(Net(), X)


def test_the_saved_program_runs_as_the_module_does(result, tmp_path):
    (path,) = result.save(tmp_path / "net.pte")
    measured = compute_tensor_sqnr(Net()(X), torch.cat([run_program(path, x[None])[0] for x in X]))
    simulated = compute_tensor_sqnr(Net()(X), torch.cat([result.module(x[None]) for x in X]))
    assert measured == pytest.approx(simulated, abs=1)
    assert min(measured, result.sqnr["output 0"]) > 25
    assert result.report.program.bytes == path.stat().st_size
    assert list(tmp_path.iterdir()) == [path]


def test_integer_inputs_and_outputs(result, tmp_path):
    (path,) = result.save(tmp_path / "net.pte", integer_io=True)
    before, after = result.scales["input pixels"], result.scales["output 0"]
    (codes,) = run_program(path, before.codes(X[:1]))
    assert codes.dtype == torch.int8
    assert compute_tensor_sqnr(Net()(X[:1]), (codes.float() - after.zero_point) * after.scale) > 25


def test_dynamic_formats_have_no_integer_inputs(tmp_path):
    result = edgequant.quantize(MaskedLinear(), torch.randn(128, 4), recipe="int8-dynamic")
    with pytest.raises(EdgequantError, match="input x cannot be integer"):
        result.save(tmp_path / "pair.pte", integer_io=True)


def test_dynamic_shapes_survive(tmp_path):
    shapes = {"pixels": {0: Dim("batch", max=6)}}
    result = edgequant.quantize(Net(), [{"pixels": x} for x in X.split(2)], dynamic_shapes=shapes)
    (path,) = result.save(tmp_path / "net.pte")
    for size in (1, 6):
        assert compute_tensor_sqnr(Net()(X[:size]), run_program(path, X[:size])[0]) > 25


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("total", torch.full((1, 4), 5.0))

    def forward(self, x):
        self.total.add_(self.layer(x.mul_(2)))
        return self.total * 2


def test_model_and_data_are_unchanged_and_state_keeps_its_first_value(tmp_path):
    torch.manual_seed(0)
    model, data = Stateful().eval(), torch.randn(128, 4)
    model_before, data_before = copy.deepcopy(model), data.clone()
    (path,) = edgequant.quantize(model, data).save(tmp_path / "state.pte")
    torch.testing.assert_close(model.state_dict(), model_before.state_dict(), rtol=0, atol=0)
    assert torch.equal(data, data_before)
    assert (
        compute_tensor_sqnr(model(data[:1].clone()), run_program(path, data[:1].clone())[-1]) > 25
    )


class Lora(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.out = nn.Linear(64, 64), nn.Linear(64, 8)
        torch.manual_seed(seed)
        self.lora_a, self.lora_b = nn.Linear(64, 16, bias=False), nn.Linear(16, 64, bias=False)
        self.lora_shift = nn.Parameter(torch.randn(64))

    def forward(self, x):
        # atan2 runs outside the delegate, so its constant takes the other way to the file.
        return self.out(self.base(x) + self.lora_b(self.lora_a(x)) + self.lora_shift.atan2(x.exp()))


def test_two_adapters_share_one_base_file(tmp_path):
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    saved = []
    for seed in (1, 2):
        (tmp_path / str(seed)).mkdir()
        result = edgequant.quantize(Lora(seed).eval(), x, recipe="int8-dynamic")
        path = tmp_path / str(seed) / "model.pte"
        saved.append(result.save(path, external=lambda n: "adapter" if "lora" in n else "base"))
    (_, first_adapter, first_base), (_, second_adapter, second_base) = saved
    assert first_base.name == "base.ptd"
    assert first_base.read_bytes() == second_base.read_bytes()
    assert first_adapter.read_bytes() != second_adapter.read_bytes()

    whole = result.save(tmp_path / "whole.pte")[0].stat().st_size
    path, adapter = result.save(path, external=lambda n: "adapter" if "lora" in n else None)
    assert path.stat().st_size < whole - 2 * 16 * 64
    assert compute_tensor_sqnr(Lora(2)(x[:1]), run_program(path, x[:1], data=adapter)[0]) > 30


class Loop(MaskedLinear):
    def forward(self, x):
        def run_step(x):
            return (self.layer(x) / 10,)

        return torch.while_loop(lambda x: x.abs().sum() > 1, run_step, (x.clone(),))[0]


def test_what_the_backend_lacks_is_named(tmp_path):
    result = edgequant.quantize(Loop(), torch.randn(16, 4), recipe="int8", min_sqnr=None)
    with pytest.raises(EdgequantError, match=r"uses torch\.while_loop, which"):
        result.save(tmp_path / "flow.pte")
    assert "torch.while_loop" in result.report.not_lowered
    assert not list(tmp_path.iterdir())


def test_a_program_without_a_kernel_is_written_only_with_verify_false(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.AdaptiveMaxPool3d(3)).eval()
    result = edgequant.quantize(model, torch.randn(32, 2, 4, 4, 4), recipe="int8-dynamic")
    with pytest.raises(EdgequantError, match=r"adaptive_max_pool3d.*verify=False"):
        result.save(tmp_path / "pool.pte")
    assert not list(tmp_path.iterdir())
    assert result.save(tmp_path / "pool.pte", verify=False)[0].stat().st_size


def test_a_program_that_lost_a_dynamic_size_is_refused(tmp_path):
    def lower_with_static_shapes(program):
        return xnnpack.lower(torch.export.export(program.module(), (torch.randn(2, 4),)))

    xnnpack = edgequant.get_target("xnnpack")
    target = dataclasses.replace(xnnpack, lower=lower_with_static_shapes)
    shapes = ({0: Dim("batch", max=6)},)
    result = edgequant.quantize(MaskedLinear(), torch.randn(64, 4), target, "int8", shapes)
    with pytest.raises(
        EdgequantError, match=r"axis 0 of input 'x'.* 1 to 6.* only 2.*verify=False"
    ):
        result.save(tmp_path / "static.pte")


def test_int32_token_ids_give_a_program_that_takes_them(tmp_path):
    model = FunctionNet(lambda m, ids: m.b(m.a(ids)), a=nn.Embedding(300, 64), b=nn.Linear(64, 8))
    ids = torch.randint(300, (64, 5), dtype=torch.int32)
    (path,) = edgequant.quantize(model, ids).save(tmp_path / "tokens.pte")
    assert compute_tensor_sqnr(model(ids[:1]), run_program(path, ids[:1])[0]) > 25


def test_a_computed_token_id_out_of_range_is_named():
    model = FunctionNet(lambda m, ids: m.table(ids + 1), table=nn.Embedding(10, 8))
    with pytest.raises(EdgequantError, match=r"at 'table'.* 1 to 10.* 10 rows"):
        edgequant.quantize(model, torch.randint(10, (32, 200)))


def test_external_must_give_a_data_file_of_its_own(result, tmp_path):
    with pytest.raises(EdgequantError, match=r"no \.ptd file.*'head\.weight'"):
        result.save(tmp_path / "net.pte", external=lambda name: None)
    with pytest.raises(EdgequantError, match="same file"):
        result.save(tmp_path / "weights.ptd", external=lambda name: "weights")
    assert not list(tmp_path.iterdir())


def test_a_lowering_error_keeps_all_of_its_causes(result, tmp_path, monkeypatch):
    def fail_to_lower(program):
        raise RuntimeError("A pass failed.") from ValueError("First line.\nThe real reason.")

    monkeypatch.setattr(result, "target", dataclasses.replace(result.target, lower=fail_to_lower))
    with pytest.raises(EdgequantError, match=r"(?s)A pass failed.*The real reason"):
        result.save(tmp_path / "net.pte")


def test_a_failed_save_keeps_the_old_file(result, tmp_path, monkeypatch):
    path = tmp_path / "net.pte"
    path.write_bytes(b"old")
    with pytest.raises(EdgequantError, match="file stem"):
        result.save(path, external=lambda name: "../elsewhere")
    (tmp_path / "weights.ptd").mkdir()
    with pytest.raises(EdgequantError, match="is a directory"):
        result.save(path, external=lambda name: "weights")
    monkeypatch.setattr(result, "target", dataclasses.replace(result.target, lower=lambda p: 1 / 0))
    with pytest.raises(EdgequantError, match="could not lower"):
        result.save(path)
    assert path.read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "xnpack"}, "Did you mean 'xnnpack'"),
        ({"recipe": "int9"}, "Did you mean 'int8'"),
        ({"model": "net.pt2"}, "nn.Module or an ExportedProgram"),
        ({"model": nn.Sequential(Net(), nn.Dropout())}, "Dropout at '1' is in training mode"),
        ({"calibration": [X[:, :2]]}, r"shape \[64, 2, 8, 8\]"),
        ({"calibration": {"pixels": [[1, 2]]}}, "return_tensors"),
        ({"calibration": [{"pixel": X}]}, "Did you mean 'pixels'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(EdgequantError, match=message):
        edgequant.quantize(**{"model": Net(), "calibration": X} | arguments)


def test_export_recipe(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.export import ExportRecipe, LoweringRecipe, export

    recipe = ExportRecipe(
        quantization_recipe=edgequant.quantization_recipe(calibration=[(x[None],) for x in X]),
        lowering_recipe=LoweringRecipe(partitioners=[XnnpackPartitioner()]),
    )
    session = export(Net(), [(X[:1],)], export_recipe=recipe)
    (path := tmp_path / "net.pte").write_bytes(session.get_pte_buffer())
    assert 25 < compute_tensor_sqnr(Net()(X[-1:]), run_program(path, X[-1:])[0]) < 60
