"""Random models over the op table. Every step maps [N, 8, H, 6] tensors to another."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

from helpers.harness import randomize_batch_norm

SHAPE = (1, 8, 6, 6)


def _write_slice(a, b):
    out = a.clone()
    out[:, :3] = b[:, 2:5]
    return out


def _apply_attention(a, b, mask):
    heads = [x.reshape(-1, 2, 12, 12) for x in (a.tanh(), b.tanh(), b)]
    return F.scaled_dot_product_attention(*heads, attn_mask=mask).reshape(a.shape)


def _masked_softmax(a, mask):
    return a.tanh().reshape(-1, 12, 12).masked_fill(~mask, -1e9).softmax(-1).reshape(a.shape)


# Each takes the model, two earlier tensors and a scalar. Layers are shared between steps.
STEPS = {
    "conv": lambda m, a, b, c: m.conv(a),
    "conv_relu": lambda m, a, b, c: m.pointwise(a).relu_(),
    "conv_norm": lambda m, a, b, c: F.relu6(m.norm(m.conv(a))),
    "depthwise": lambda m, a, b, c: m.depthwise(a),
    "even_kernel": lambda m, a, b, c: m.even(a),
    "transposed": lambda m, a, b, c: m.transposed(F.max_pool2d(a, 2)),
    "conv1d": lambda m, a, b, c: m.line(a.flatten(2)).reshape(a.shape),
    "linear": lambda m, a, b, c: m.linear(a),
    "linear_over_channels": lambda m, a, b, c: m.mixer(a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "norm": lambda m, a, b, c: m.norm(a),
    "layer_norm": lambda m, a, b, c: m.layer_norm(a),
    "add": lambda m, a, b, c: a + b,
    "add_relu": lambda m, a, b, c: (a + b).relu(),
    "add_alpha": lambda m, a, b, c: torch.add(a, b, alpha=c),
    "add_in_place": lambda m, a, b, c: (a * 2).add_(b),
    "sub": lambda m, a, b, c: a - b / 2,
    "mul": lambda m, a, b, c: a * b,
    "scale": lambda m, a, b, c: a * c,
    "shift": lambda m, a, b, c: c - a,
    "by_channel": lambda m, a, b, c: a * m.gain,
    "excite": lambda m, a, b, c: a * F.hardsigmoid(m.pointwise(b.mean((2, 3), keepdim=True))),
    "maximum": lambda m, a, b, c: torch.maximum(a, b),
    "relu": lambda m, a, b, c: a.relu(),
    "clamp": lambda m, a, b, c: a.clamp(-0.5, 2.0),
    "leaky_relu": lambda m, a, b, c: F.leaky_relu(a, 0.2),
    "elu": lambda m, a, b, c: F.elu(a),
    "sigmoid": lambda m, a, b, c: a.sigmoid(),
    "tanh": lambda m, a, b, c: a.tanh(),
    "gelu": lambda m, a, b, c: F.gelu(a),
    "silu": lambda m, a, b, c: F.silu(a),
    "hardswish": lambda m, a, b, c: F.hardswish(a),
    "mish": lambda m, a, b, c: F.mish(a),
    "softplus": lambda m, a, b, c: F.softplus(a),
    "hardtanh": lambda m, a, b, c: F.hardtanh(a),
    "split_cat": lambda m, a, b, c: torch.cat([b.split([3, 5], 1)[1], a[:, :3]], 1),
    "stack": lambda m, a, b, c: torch.stack([*a.unbind(2)[:3], *b.unbind(2)[3:]], 2),
    "transpose": lambda m, a, b, c: a.transpose(2, 3),
    "pad": lambda m, a, b, c: F.pad(a[..., 1:], (0, 1)),
    "shuffle": lambda m, a, b, c: F.pixel_shuffle(a, 2).reshape(a.shape),
    "max_pool": lambda m, a, b, c: F.max_pool2d(a, 3, 1, 1),
    "nearest": lambda m, a, b, c: F.interpolate(F.avg_pool2d(a, 2), scale_factor=2),
    "mean": lambda m, a, b, c: a - b.mean(1, keepdim=True),
    "matmul": lambda m, a, b, c: a @ b,
    "attention": lambda m, a, b, c: _apply_attention(a, b, m.causal),
    "masked_softmax": lambda m, a, b, c: _masked_softmax(a, m.causal),
    "where": lambda m, a, b, c: torch.where(m.ids.view(6, 1) > 3, a, b),
    "embedding": lambda m, a, b, c: a + m.table(m.ids + 1),
    "write_slice": lambda m, a, b, c: _write_slice(a, b),
    "conv3d": lambda m, a, b, c: m.volume(a.unflatten(1, (2, 4))).reshape(a.shape),
    "transposed1d": lambda m, a, b, c: m.stretch(a.flatten(2)[..., ::2]).reshape(a.shape),
    "mm": lambda m, a, b, c: torch.mm(a.reshape(-1, 6), b[0, 0]).view(a.shape),
    "bmm": lambda m, a, b, c: torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).reshape(a.shape),
    "minimum": lambda m, a, b, c: torch.minimum(-a, b.abs()),
    "extremes": lambda m, a, b, c: (
        a.amax(1, keepdim=True) - b.amin(3, keepdim=True).expand(a.shape)
    ),
    "sum": lambda m, a, b, c: a + b.sum(2, keepdim=True),
    "cumsum": lambda m, a, b, c: a.cumsum(3),
    "softmax": lambda m, a, b, c: a.clamp(-4, 4).softmax(1),
    "adaptive_pool": lambda m, a, b, c: F.adaptive_avg_pool2d(a, 3).repeat(1, 1, 2, 2),
    "bilinear": lambda m, a, b, c: F.interpolate(a[..., :3, :3], scale_factor=2, mode="bilinear"),
    "unshuffle": lambda m, a, b, c: F.pixel_unshuffle(a, 2).contiguous().view(a.shape),
    "chunk": lambda m, a, b, c: torch.cat(a.chunk(2, 3)[::-1], 3),
    "flip": lambda m, a, b, c: a.flip(2),
    "unfold": lambda m, a, b, c: a.unfold(3, 3, 3).transpose(3, 4).reshape(a.shape),
    "index": lambda m, a, b, c: a[:, :, m.ids % 6],
    "index_select": lambda m, a, b, c: a.index_select(3, m.ids % 6),
    "gather": lambda m, a, b, c: a.gather(1, m.ids.expand(a.shape)),
    "index_put": lambda m, a, b, c: a[0].index_put([m.rows], b[0, :3])[None],
}


def _create_function_step(name):
    """The operand is mapped to an interval where the function is defined and not steep."""
    function, minimum = getattr(torch, name), 1.1 if name == "acosh" else 0.1
    extra = {"pow": (1.5,), "remainder": (1.0,)}.get(name, ())
    width = 9 if name in ("ceil", "floor", "round") else 0.8
    return lambda m, a, b, c: function(a.sigmoid() * width + minimum, *extra)


def _create_comparison_step(name):
    # Both branches agree where `a` is close to `b`, so a flipped comparison causes little error.
    return lambda m, a, b, c: torch.where(getattr(torch, name)(a, b), a, (a + b) / 2)


_FUNCTIONS = """acos acosh asin asinh atan atanh ceil cos cosh erf erfinv exp expm1 floor log log10
log1p log2 pow reciprocal remainder round rsqrt sin sinh sqrt tan"""
# Each family is drawn about as often as three of the steps above.
_FAMILIES = [
    {name: _create_function_step(name) for name in _FUNCTIONS.split()},
    {name: _create_comparison_step(name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
]
_CHOICES = [[name] for name in sorted(STEPS)] + 3 * [sorted(family) for family in _FAMILIES]
for family in _FAMILIES:
    STEPS |= family

_SCALARS = st.sampled_from([0.5, -2.0, 3, 0.01, 40.0, 1.0])
_DISTANCES = st.integers(0, 3)
# The steps that work only with the batch size or the height of `SHAPE`, by that axis.
_STATIC_STEPS = {
    0: {"index_put"},
    2: {
        *("transposed", "transposed1d", "stack", "transpose", "nearest", "matmul", "attention"),
        *("masked_softmax", "where", "mm", "bmm", "adaptive_pool", "bilinear", "unshuffle"),
        *("embedding", "index", "index_put", "shuffle"),
    },
}


def create_program_strategy(dynamic_axes=()):
    """Return a strategy for lists of steps that accept any size along `dynamic_axes`."""
    excluded = set().union(*(_STATIC_STEPS[axis] for axis in dynamic_axes))
    choices = [names for names in _CHOICES if excluded.isdisjoint(names)]
    names = st.sampled_from(choices).flatmap(st.sampled_from)
    return st.lists(st.tuples(names, _DISTANCES, _DISTANCES, _SCALARS), min_size=2, max_size=6)


class RandomModel(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.conv, self.pointwise = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
        self.even, self.line = nn.Conv2d(8, 8, 2, padding="same"), nn.Conv1d(8, 8, 3, padding=1)
        self.transposed = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.volume = nn.Conv3d(2, 2, 3, padding=1)
        self.stretch = nn.ConvTranspose1d(8, 8, 2, stride=2)
        self.linear, self.mixer, self.table = nn.Linear(6, 6), nn.Linear(8, 8), nn.Embedding(9, 6)
        self.norm, self.layer_norm = randomize_batch_norm(nn.BatchNorm2d(8)), nn.LayerNorm(6)
        self.register_buffer("gain", torch.rand(8, 1, 1) + 0.5)
        self.register_buffer("causal", torch.ones(12, 12, dtype=torch.bool).tril())
        self.register_buffer("rows", torch.tensor([6, 1, 4]))
        self.eval()

    def forward(self, x, ids):
        layers = _WithIds(self, ids)
        tensors, consumed = [x], set()
        for name, first, second, scalar in self.program:
            a, b = (max(len(tensors) - 1 - distance, 0) for distance in (first // 2, second))
            tensors.append(STEPS[name](layers, tensors[a], tensors[b], scalar))
            consumed.add(a)
        return [t for index, t in enumerate(tensors) if index and index not in consumed]


class _WithIds:
    def __init__(self, model, ids):
        self.model, self.ids = model, ids

    def __getattr__(self, name):
        return getattr(self.model, name)


def create_inputs(count, dynamic_axes=()):
    """Return `count` batches, whose sizes along `dynamic_axes` vary from 2 to 8."""
    batches = []
    for index in range(count):
        shape = list(SHAPE)
        for axis in dynamic_axes:
            shape[axis] = 2 + (1 + axis + 3 * index) % 7
        batches.append((torch.randn(shape), torch.randint(8, (6,))))
    return batches


def create_dynamic_shapes(dynamic_axes):
    """Return the `dynamic_shapes` of an export that accepts all batches of `create_inputs`."""
    return {axis: Dim.DYNAMIC(min=2, max=8) for axis in dynamic_axes}, None
