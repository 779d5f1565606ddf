"""Programs with several methods."""

import pytest
import torch
from torch import nn

import edgequant
from edgequant import EdgequantError, Recipe, Rule
from edgequant.export.runtime import get_runtime
from edgequant.numerics.metrics import compute_sqnr

WIDTH = 256


def load_methods(path, *names):
    program = get_runtime().load_program(path)
    return [program.load_method(name) for name in names]


def create_batches(seed, channels=slice(None), count=16):
    """Return inputs that vary only in a few directions of `channels`."""
    generator = torch.Generator().manual_seed(seed)
    basis = torch.zeros(8, WIDTH)
    basis[:, channels] = torch.randn(8, WIDTH, generator=generator)[:, channels]
    return [torch.randn(32, 8, generator=generator) @ basis for _ in range(count)]


@pytest.fixture
def shared_models():
    torch.manual_seed(0)
    backbone = nn.Linear(WIDTH, WIDTH)
    return {
        "first": nn.Sequential(backbone, nn.ReLU(), nn.Linear(WIDTH, 4)).eval(),
        "second": nn.Sequential(backbone, nn.Tanh()).eval(),
    }


def test_shared_weight_is_stored_once_and_fits_both_methods(shared_models, tmp_path):
    data = {"first": create_batches(1), "second": create_batches(2)}
    recipe = Recipe("int4", Rule("float", method="first", module="2"))
    result = edgequant.quantize(shared_models, data, recipe=recipe)
    (path,) = result.save(tmp_path / "model.pte", constant_methods={"get_width": WIDTH})
    assert path.stat().st_size < 1.6 * WIDTH**2 / 2

    nearest = edgequant.quantize(shared_models, data, recipe=recipe, algorithms=[], min_sqnr=None)
    for name, method in zip(data, load_methods(path, *data), strict=True):
        x = data[name][1]
        sqnr = compute_sqnr(shared_models[name](x), method.execute([x])[0])
        assert sqnr > compute_sqnr(shared_models[name](x), nearest.module[name](x)) + 6
    assert load_methods(path, "get_width")[0].execute([]) == [WIDTH]
    formats = {(op.method, op.module): op.format for op in result.report.ops if op.op == "linear"}
    assert formats == {("first", "0"): "int4", ("first", "2"): "float", ("second", "0"): "int4"}
    assert Recipe.from_toml(result.recipe.to_toml()) == result.recipe
    assert edgequant.Report.from_json(result.report.to_json()).outputs == result.sqnr


def test_handover_has_one_scale(tmp_path):
    torch.manual_seed(0)
    models = {"encode": nn.Linear(16, 8).eval(), "decode": nn.Linear(8, 4).eval()}

    def run_application(methods):
        for _ in range(16):
            methods["decode"](methods["encode"](torch.randn(4, 16)))
            methods["decode"](2 * torch.randn(4, 8))

    result = edgequant.quantize(models, run_application, recipe="int8")
    (path,) = result.save(tmp_path / "model.pte", integer_io=True)
    scales = result.scales
    assert scales["encode.output 0"] == scales["decode.input input"]
    encode, decode = load_methods(path, "encode", "decode")
    x = torch.randn(4, 16)
    (codes,) = decode.execute(encode.execute([scales["encode.input input"].codes(x)]))
    actual = scales["decode.output 0"].dequantize(codes)
    assert compute_sqnr(models["decode"](models["encode"](x)), actual) > 20


class Writer(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("memory", memory)

    def forward(self, x):
        self.memory.copy_(self.linear(x) * 10)
        return x + 1


class Reader(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("context", memory)

    def forward(self, x):
        return self.linear(self.context) + x


def test_methods_share_a_buffer(tmp_path):
    torch.manual_seed(0)
    memory = torch.zeros(4, 8)
    models = {"write": Writer(memory).eval(), "read": Reader(memory).eval()}

    def run_application(methods):
        for _ in range(24):
            methods["write"](torch.randn(4, 8))
            methods["read"](torch.randn(4, 8))

    result = edgequant.quantize(models, run_application, recipe="int8")
    assert not memory.any()
    write, read = load_methods(result.save(tmp_path / "model.pte")[0], "write", "read")
    for x, y in torch.randn(3, 2, 4, 8):
        write.execute([x])
        models["write"](x)
        assert compute_sqnr(models["read"](y), read.execute([y])[0]) > 20
    with pytest.raises(EdgequantError, match="as a function"):
        edgequant.quantize(
            models, dict.fromkeys(models, torch.randn(16, 8)), example=dict.fromkeys(models, x)
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": create_batches(0)}, "dict by method name"),
        ({"calibration": {"first": create_batches(0)}}, "no data for the method 'second'"),
        ({"calibration": {"frist": []}}, "frist"),
        ({"calibration": lambda methods: None}, "never calls"),
        ({"recipe": Recipe(Rule("int8", method="third"))}, "third"),
        ({"recipe": Recipe(Rule("int8", module="missing"))}, "missing"),
        ({"max_program_kib": 100}, "one method"),
    ],
)
def test_invalid_arguments(shared_models, arguments, message):
    data = dict.fromkeys(shared_models, create_batches(0))
    with pytest.raises(EdgequantError, match=message):
        edgequant.quantize(shared_models, **{"calibration": data} | arguments)
