"""Rewrites for speed: the program is one delegate, its weights are integers, and it is right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from edgequant.graph.pass_manager import run_passes
from edgequant.targets.xnnpack import XNNPACK
from edgequant.targets.xnnpack.siblings import merge_sibling_linears
from helpers.harness import (
    ONE_DELEGATE,
    Net,
    create_batches,
    find_nodes,
    measure_sqnr,
    run_pt2e_without_warnings,
)
from runtime import Program

IMAGE, LENGTH = (1, 8, 9, 9), ({1: Dim("length", min=2, max=64)},)


def apply_window_attention(m, x):
    shifted = F.pad(x, [0, 0, 0, 1, 0, 1]).roll((-2, -2), (1, 2))
    windows = shifted.view(2, 4, 2, 4, 32).transpose(1, 2).reshape(4, 16, 32)
    regions = x.new_zeros(4, 16)
    regions[2:, 8:] = 1
    mask = (regions[:, None] != regions[..., None]) * -100.0
    attended = F.scaled_dot_product_attention(m.a(windows), m.b(windows), windows, mask)
    merged = attended.view(2, 2, 4, 4, 32).transpose(1, 2).reshape(1, 8, 8, 32)
    return merged.roll((2, 2), (1, 2))[:, ::2, 1::2]


def apply_handwritten_attention(m, x):
    query, key = (y.unflatten(2, (4, 4)).transpose(1, 2) for y in m.a(x).chunk(2, -1))
    return m.b((((query @ key.mT) / 2).softmax(-1) @ key).transpose(1, 2).flatten(2))


def create_attention(forward, inner_size=32):
    return Net(forward, a=nn.Linear(32, 32), b=nn.Linear(inner_size, 32))


def create_product(function):
    return Net(lambda m, x: function(x, m.experts), experts=torch.randn(3, 32, 32))


# A model factory, the input shape, and the dynamic shapes.
CASES = {
    "7x7 depthwise": (lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8), IMAGE, None),
    "causal depthwise": (lambda: nn.Conv1d(8, 8, 32, groups=8), (1, 8, 50), None),
    "depthwise multiplier": (lambda: nn.Conv2d(8, 16, 3, groups=8), IMAGE, None),
    "depthwise transposed": (
        lambda: nn.ConvTranspose2d(16, 16, 4, 2, groups=16),
        (1, 16, 4, 4),
        None,
    ),
    "waveform": (lambda: nn.Conv1d(1, 8, 10, 5, 2), (1, 1, 99), None),
    "conv3d": (lambda: nn.Conv3d(4, 4, 3, 2, 1), (1, 4, 5, 6, 6), None),
    "reflection": (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), IMAGE, None),
    "pool and softmax": (
        lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.AvgPool2d(3, 1, 1), nn.Softmax(1)),
        IMAGE,
        None,
    ),
    "shared experts": (
        lambda: create_product(lambda x, w: torch.einsum("btd,edh->bteh", x, w)),
        (1, 8, 32),
        LENGTH,
    ),
    "separate experts": (lambda: create_product(torch.bmm), (3, 8, 32), None),
    "window attention": (lambda: create_attention(apply_window_attention), (1, 7, 7, 32), None),
    "handwritten attention": (
        lambda: create_attention(apply_handwritten_attention, 16),
        (1, 8, 32),
        LENGTH,
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(32, 2, 32, batch_first=True),
        (1, 8, 32),
        LENGTH,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_model_is_one_quantized_delegate(name):
    create_layer, shape, dynamic_shapes = CASES[name]
    model, batches = Net(lambda m, x: m.layer(x), layer=create_layer()), create_batches(shape)
    module = run_pt2e_without_warnings(
        model, batches, dynamic_shapes=dynamic_shapes and (dynamic_shapes,)
    )
    layers = find_nodes(module, "linear", "conv2d", "conv_transpose2d")
    assert layers
    assert all("dequantize" in str(layer.args[1].target) for layer in layers)
    lowered = XNNPACK.lower(torch.export.export(module, batches[0], dynamic_shapes=dynamic_shapes))
    calls = [n.name for n in lowered.exported_program().graph.nodes if n.op == "call_function"]
    assert [name for name in calls if "getitem" not in name] == ONE_DELEGATE
    if dynamic_shapes:
        batches = create_batches((1, 2, 32), count=4) + create_batches((1, 64, 32), count=1)
    assert measure_sqnr(model, Program(lowered.to_executorch().buffer, 1), batches) > 28


def test_selected_experts_are_stored_in_eight_bits():
    model = Net(lambda m, x, ids: x @ m.experts[ids], experts=torch.randn(3, 32, 64))
    batches = [(torch.randn(2, 4, 32), torch.tensor([index % 3, -1])) for index in range(4)]
    program = Program.from_module(run_pt2e_without_warnings(model, batches), batches[0])
    assert len(program.buffer) < 0.5 * model.experts.nbytes
    assert measure_sqnr(model, program, batches) > 35


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4"])
def test_sibling_linears_merge_without_changing_the_result(recipe):
    layers = {
        "a": nn.Linear(64, 32),
        "b": nn.Linear(64, 16, bias=False),
        "adapter": nn.Linear(64, 4),
    }
    model = Net(lambda m, x: torch.cat([m.a(x), m.adapter(x), m.b(x)], -1), **layers)
    batches = create_batches((1, 5, 64), count=4)
    module = run_pt2e_without_warnings(model, batches, recipe)
    separate = Program.from_module(module, batches[0])
    run_passes(module, [merge_sibling_linears])
    assert len(find_nodes(module, "linear")) == 2
    merged = Program.from_module(module, batches[0])
    assert merged.delegate_count == 1
    assert measure_sqnr(separate, merged, batches) > 100
