"""Each annotator, on the ExecuTorch runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgequant.graph.qdq import Grid
from helpers.harness import (
    ONE_DELEGATE,
    Net,
    create_batches,
    find_nodes,
    is_integer,
    list_lowered_ops,
    measure_backend_sqnr,
    run_pt2e,
    run_pt2e_without_warnings,
)

IMAGE = (1, 8, 8, 8)

BETWEEN_CONVOLUTIONS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: (a * b).mul_(b.mean((2, 3), keepdim=True) + 1),
    "cat": lambda a, b: torch.cat([a, b.relu(), a], 2),
    "reshape": lambda a, b: torch.stack([a, b], 2).flatten(2, 3),
    "split_with_sizes": lambda a, b: a.chunk(2, 2)[0] + b.split([3, 4, 1], 2)[1],
    "slice_copy": lambda a, b: a[:, :, 1:] + b[:, :, :-1],
    "permute_copy": lambda a, b: a.transpose(2, 3) + b,
    "max_pool2d": lambda a, b: F.max_pool2d(a + b, 2),
    "mean": lambda a, b: F.adaptive_avg_pool2d(a, 1) + b,
    "upsample_nearest2d": lambda a, b: F.interpolate(a + b, scale_factor=2),
    "sigmoid": lambda a, b: F.silu(a) + b.tanh(),
    "hardswish": lambda a, b: F.hardswish(a) + F.gelu(b) + F.leaky_relu(a) + F.elu(b),
}


@pytest.mark.parametrize("op", BETWEEN_CONVOLUTIONS)
def test_op_is_integer_inside_one_delegate(op):
    between = BETWEEN_CONVOLUTIONS[op]
    a, b, c = (nn.Conv2d(8, 8, 1) for _ in range(3))
    model, data = (
        Net(lambda m, x: m.c(between(m.a(x), m.b(x))), a=a, b=b, c=c),
        create_batches(IMAGE),
    )
    module = run_pt2e(model, data, "int8")
    assert find_nodes(module, op)
    assert all(map(is_integer, find_nodes(module, op)))
    assert list_lowered_ops(module, data[0]) == ONE_DELEGATE
    assert measure_backend_sqnr(model, module, data) > 24


@pytest.mark.parametrize(
    ("create_layer", "shape"),
    [
        (lambda: nn.Conv1d(8, 8, 4, padding="same"), (1, 8, 16)),
        (lambda: nn.Conv2d(8, 8, 3, groups=8), IMAGE),
        (lambda: nn.ConvTranspose1d(8, 4, 3, stride=2), (1, 8, 16)),
        (lambda: nn.ConvTranspose2d(8, 6, 2, stride=2, groups=2), IMAGE),
        (
            lambda: Net(
                lambda m, x: torch.addmm(m.b, x, m.w), b=torch.randn(4), w=torch.randn(8, 4)
            ),
            (16, 8),
        ),
    ],
)
def test_layer_fuses_with_its_activation(create_layer, shape):
    model, data = nn.Sequential(create_layer(), nn.ReLU6()).eval(), create_batches(shape)
    module = run_pt2e(model, data, "int8")
    assert not is_integer(find_nodes(module, "hardtanh")[0])
    assert list_lowered_ops(module, data[0]) == ONE_DELEGATE
    assert measure_backend_sqnr(model, module, data) > 30


@pytest.mark.parametrize(("recipe", "min_sqnr"), [("int8-dynamic", 38), ("int4", 17), ("a8w4", 15)])
def test_presets(recipe, min_sqnr):
    model = nn.Sequential(nn.Linear(64, 63), nn.ReLU(), nn.Linear(63, 32)).eval()
    data = create_batches((8, 64))
    module = run_pt2e_without_warnings(model, data, recipe)
    assert list_lowered_ops(module, data[0]) == ONE_DELEGATE
    assert measure_backend_sqnr(model, module, data) > min_sqnr


@pytest.mark.parametrize(
    "pool", [nn.MaxPool3d(2), nn.MaxPool3d((1, 3, 3), 2, (0, 1, 1)), nn.AvgPool3d(3, 1, 1)], ids=str
)
def test_a_3d_pool_loads_and_runs(pool):
    model, data = nn.Sequential(pool, nn.Flatten(2)).eval(), create_batches((2, 3, 4, 6, 6))
    assert measure_backend_sqnr(model, run_pt2e(model, data), data) > 30


def test_chunks_of_a_split_keep_the_scale_of_its_input():
    model = Net(lambda m, x: torch.mul(*m.a(x).split(4, 1)), a=nn.Linear(8, 8))
    (split,) = find_nodes(run_pt2e(model, create_batches((8, 8)), "int8"), "split_with_sizes")
    grids = {Grid.of(next(iter(chunk.users))) for chunk in split.users}
    assert grids == {Grid.of(split.args[0])}


def test_an_embedding_is_stored_and_read_in_eight_bits():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 8)).eval()
    data = [(torch.randint(64, (2, 8)),) for _ in range(8)]
    module = run_pt2e(model, data)
    assert [t.dtype for t in module.state_dict().values() if t.shape == (64, 32)] == [torch.int8]
    assert measure_backend_sqnr(model, module, data) > 35


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dequantize_keeps_half_precision(dtype):
    def forward(m, x):
        left, right = m.a(x).chunk(2, 1)
        return {"joined": m.b(torch.cat([right, left], 1)), "chunks": [left, right]}

    model = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)).to(dtype)
    data = create_batches((8, 8), dtype=dtype)
    module = run_pt2e(model, data, "int8")
    dequantize_nodes = find_nodes(
        module, *(f"quantized_decomposed.dequantize_per_{x}" for x in ("tensor", "channel"))
    )
    assert {(n.kwargs["out_dtype"], n.meta["val"].dtype) for n in dequantize_nodes} == {
        (dtype, dtype)
    }
    result = module(*data[0])
    assert [x.dtype for x in (result["joined"], *result["chunks"])] == [dtype] * 3
