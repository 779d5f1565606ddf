"""A call of every op that the upstream Arm quantizer annotates or decomposes, in groups.

Each takes two tensors of shape `SHAPE`, with values from -1 to 1.
"""

import torch
import torch.nn.functional as F

from helpers.harness import Net

aten = torch.ops.aten

SHAPE = (1, 4, 6, 8)
_generator = torch.Generator().manual_seed(0)


def _create_constant(*sizes):
    return torch.randn(sizes, generator=_generator) / 2


KERNEL_2D, KERNEL_3D, KERNEL_1D = (
    _create_constant(4, 4, 3, 3),
    _create_constant(2, 1, 2, 2, 2),
    _create_constant(4, 4, 3),
)
MATRIX, BIAS, GAIN, ROW = (
    _create_constant(8, 8),
    _create_constant(4),
    _create_constant(4) + 1,
    _create_constant(8),
)
INDICES, GATHER_INDICES = torch.tensor([2, 0, 3]), torch.arange(48).view(1, 4, 6, 2) % 8
MASK = _create_constant(*SHAPE) > 0


def _create_calls(names, call):
    return {
        name: (lambda x, y, name=name: call(getattr(aten, name), x, y)) for name in names.split()
    }


GROUPS = {
    "tables": {
        **_create_calls(
            "erf exp expm1 sigmoid cos sin tan tanh sinh cosh atan asinh", lambda f, x, y: f(x)
        ),
        **_create_calls("asin acos atanh erfinv", lambda f, x, y: f(x * 0.9)),
        **_create_calls("acosh log1p", lambda f, x, y: f(x + 2.1)),
    },
    "activations": {
        **_create_calls(
            "relu relu6 hardtanh hardsigmoid hardswish leaky_relu", lambda f, x, y: f(3 * x)
        ),
        **_create_calls(
            "elu selu celu gelu silu mish softplus log_sigmoid glu", lambda f, x, y: f(3 * x)
        ),
        **_create_calls(
            "relu_ hardtanh_ hardswish_ leaky_relu_ silu_ mish_", lambda f, x, y: f(x + y)
        ),
        "prelu": lambda x, y: F.prelu(x, BIAS),
        "clamp": lambda x, y: x.clamp(-0.3, 0.5),
    },
    "poles": {
        **_create_calls("log log2 log10 reciprocal rsqrt sqrt", lambda f, x, y: f(x + 1.2)),
        "div": lambda x, y: x / (y + 2),
        "div_by_magnitude": lambda x, y: x / (y.abs() + 0.05),
        "div_by_negative": lambda x, y: x / F.logsigmoid(y),
        "div_by_sqrt": lambda x, y: x / (y + 1.2).sqrt(),
        "reciprocal_of_negative": lambda x, y: (-x.exp()).reciprocal(),
        "addcdiv": lambda x, y: torch.addcdiv(x, x, y + 2, value=0.5),
        "logit": lambda x, y: torch.logit(x * 0.4 + 0.5),
        "pow": lambda x, y: x**3 + (y + 1) ** 1.5 + x**2 + 2**y,
    },
    "rounding": {
        **_create_calls("ceil floor round trunc", lambda f, x, y: f(x * 20)),
        "remainder": lambda x, y: (x * 0.4 + 2.5) % 2.0 + (x * 0.4 + 2.5) % (y * 0.01 + 2),
        "floor_divide": lambda x, y: (
            (x * 40) // (y + 3) + torch.div(x * 40, 2.0, rounding_mode="floor")
        ),
    },
    "arithmetic": {
        **_create_calls("add sub mul maximum minimum rsub", lambda f, x, y: f(x, y)),
        **_create_calls("abs neg", lambda f, x, y: f(x)),
        "alpha": lambda x, y: torch.add(x, y, alpha=0.3).add(y, alpha=1.0),
        "clamp_by_tensors": lambda x, y: x.clamp(y - 0.5, y + 0.5),
        "fills": lambda x, y: x + torch.full_like(x, 0.5) + torch.zeros_like(y) + torch.ones(8),
        "addcmul": lambda x, y: torch.addcmul(x, x, y, value=-0.5),
        "lerp": lambda x, y: torch.lerp(x, y, 0.25),
        "tril": lambda x, y: x.tril(),
    },
    "comparisons": {
        **_create_calls("eq ne ge gt le lt", lambda f, x, y: torch.where(f(x, y), x, y * 0.99)),
        "sign": lambda x, y: (x + 2).sign() + (y - 2).sign() * x,
        "masked_fill": lambda x, y: x.masked_fill(MASK, 0.5),
        "where_number": lambda x, y: torch.where(x > 0, x, 0.0),
    },
    "reductions": {
        **_create_calls("sum mean amax amin var std logsumexp", lambda f, x, y: f(x, [-1])),
        **_create_calls("cumsum softmax log_softmax", lambda f, x, y: f(x, 2)),
        **_create_calls("max min", lambda f, x, y: f(x, 1)[0] + f(y)),
        "sum_of_all": lambda x, y: (x + 1).sum(),
        "mean_of_map": lambda x, y: x.mean((2, 3)),
    },
    "norms": {
        "layer_norm": lambda x, y: F.layer_norm(x, [8], ROW, ROW),
        "group_norm": lambda x, y: F.group_norm(x, 2, GAIN, BIAS),
        "instance_norm": lambda x, y: F.instance_norm(x),
        "batch_norm": lambda x, y: F.batch_norm(x, BIAS, GAIN.abs(), GAIN, BIAS),
        "normalize": lambda x, y: F.normalize(x, dim=-1),
        "cosine_similarity": lambda x, y: F.cosine_similarity(x, y, -1),
    },
    "products": {
        "linear": lambda x, y: F.linear(x, MATRIX, ROW).relu(),
        "conv1d": lambda x, y: F.conv1d(x.flatten(2), KERNEL_1D, BIAS),
        "conv2d": lambda x, y: F.relu6(F.conv2d(x, KERNEL_2D, BIAS, padding="same")),
        "conv3d": lambda x, y: F.conv3d(x[None], KERNEL_3D),
        "conv_transpose2d": lambda x, y: F.conv_transpose2d(x, KERNEL_2D, BIAS, 2),
        "matmul": lambda x, y: x @ y.mT + x @ y[:, :1].mT,
        "addmm": lambda x, y: torch.addmm(x[0, 0, :, :6], x[0, 1], y[0, 0].T),
        "baddbmm": lambda x, y: torch.baddbmm(x[0, :, :, :6], x[0], y[0].mT, alpha=0.5),
        "mv": lambda x, y: torch.mv(x[0, 0], y[0, 0, 0]),
        "einsum": lambda x, y: torch.einsum("bhqd,bhkd->bqk", x, y),
        "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y, is_causal=True),
    },
    "pools": {
        "avg_pool2d": lambda x, y: F.avg_pool2d(x, 3, 2, 1),
        "avg_pool2d_unpadded": lambda x, y: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        "avg_pool2d_divisor": lambda x, y: F.avg_pool2d(x, 2, divisor_override=3),
        "avg_pool1d": lambda x, y: F.avg_pool1d(x[0], 2),
        "max_pool2d": lambda x, y: F.max_pool2d(x, 3, 2, 1),
        "max_pool1d": lambda x, y: F.max_pool1d(x[0], 2),
        "adaptive_avg_pool2d": lambda x, y: F.adaptive_avg_pool2d(x, (4, 3)),
        "nearest": lambda x, y: F.interpolate(x, scale_factor=2),
        "bilinear": lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear"),
    },
    "movement": {
        "views": lambda x, y: x.squeeze(0).unflatten(2, (2, 4)).flatten(0, 1).unsqueeze(1),
        "transposes": lambda x, y: x.movedim(1, 3).swapaxes(1, 2).contiguous().clone(),
        "splits": lambda x, y: x.unbind(1)[1] + x.chunk(2, 1)[0][:, 1] + x.split([1, 3], 1)[0][0],
        "step": lambda x, y: x[..., 1::2],
        "concatenations": lambda x, y: torch.stack([torch.cat([x, y], 1), torch.cat([y, x], 1)]),
        "expand": lambda x, y: x[:, :1].expand(2, 3, -1, -1),
        "repeats": lambda x, y: x.repeat(1, 2, 1, 1).tile(2).repeat_interleave(2, 2),
        "flip": lambda x, y: x.flip(2, 3),
        "roll": lambda x, y: x.roll((1, -2), (2, 3)),
        "shuffle": lambda x, y: F.pixel_unshuffle(F.pixel_shuffle(x, 2) + 1, 2),
        "pad": lambda x, y: F.pad(x, (1, 2, 0, 1), value=2.0),
        **{
            mode: lambda x, y, mode=mode: F.pad(x, (2, 1, 1, 2), mode)
            for mode in ("reflect", "replicate", "circular")
        },
    },
    "indexing": {
        "index_select": lambda x, y: x.index_select(1, INDICES),
        "index": lambda x, y: x[:, INDICES],
        "gather": lambda x, y: x[0].gather(2, GATHER_INDICES[0]),
        "unfold": lambda x, y: x.unfold(3, 4, 2),
        "as_strided": lambda x, y: aten.as_strided_copy(x, (4, 3), (48, 2)),
        "index_put": lambda x, y: x[0].index_put([INDICES], y[0, :3]),
        "index_copy": lambda x, y: x.index_copy(1, INDICES, y[:, :3]),
        "slice_scatter": lambda x, y: x.slice_scatter(y[:, :2], 1, 1, 3),
        "select_scatter": lambda x, y: x.select_scatter(y[:, 0], 1, -1),
    },
}


def create_group_model(calls):
    """Each call gets two inputs of its own, which keeps its scales apart from the others'."""

    def forward(model, *inputs):
        return [call(*inputs[2 * i : 2 * i + 2]) for i, call in enumerate(calls.values())]

    return Net(forward)


def create_group_samples(calls, count=8):
    generator = torch.Generator().manual_seed(1)
    pairs = torch.rand(count, 2, *SHAPE, generator=generator) * 2 - 1
    return [tuple(x.clone() for _ in calls for x in pair) for pair in pairs]
