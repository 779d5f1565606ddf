"""Small models for the float-equivalence test, each with the passes that it must trigger."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from helpers.harness import Net, create_batches, randomize_batch_norm


@dataclass(frozen=True)
class RewriteCase:
    forward: Callable
    # A size that is a string is dynamic.
    shapes: tuple
    pass_names: frozenset[str]
    member_factories: dict[str, Callable]
    target: str

    def create_model(self):
        members = {name: factory() for name, factory in self.member_factories.items()}
        return Net(self.forward, **members)

    def create_batches(self):
        """Each dynamic size has another value in each batch."""
        batches = []
        for sizes in ({"batch": 2, "length": 4}, {"batch": 3, "length": 9}):
            shapes = [[sizes.get(size, size) for size in shape] for shape in self.shapes]
            batches += create_batches(*shapes, count=1)
        return batches

    @property
    def dynamic_shapes(self):
        dims = {name: Dim(name, min=2, max=16) for name in ("batch", "length")}
        specs = tuple(
            {axis: dims[size] for axis, size in enumerate(shape) if size in dims}
            for shape in self.shapes
        )
        return (specs,) if any(specs) else None


CASES: dict[str, RewriteCase] = {}
IMAGE, TOKENS = (2, 4, 6, 6), (2, 5, 8)


def register_case(pass_names, *shapes, target="xnnpack", **member_factories):
    """Register `forward(model, *inputs)`. `pass_names` is separated by spaces."""

    def register_forward(forward):
        names = frozenset(pass_names.split())
        CASES[forward.__name__] = RewriteCase(forward, shapes, names, member_factories, target)

    return register_forward


def create_linear(input_size=8, output_size=8):
    return nn.Linear(input_size, output_size)


def create_conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def create_layer_norm():
    norm = nn.LayerNorm(8)
    nn.init.uniform_(norm.weight, 0.7, 1.4)
    nn.init.normal_(norm.bias)
    return norm


def create_batch_norm():
    return randomize_batch_norm(nn.BatchNorm2d(4))


def create_encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


NORM_MEMBERS = {"a": create_linear, "b": create_linear, "norm": create_layer_norm}

# Canonical forms


@register_case("inline_subgraphs isolate_mutations", TOKENS, a=create_linear, b=create_linear)
def control_flow_and_writes(m, x):
    y = torch.cond(x.sum() > 0, lambda y: m.a(y), lambda y: m.b(y), (x,)).relu_()
    y[:, 0].mul_(2)
    return y


@register_case("fold_batch_norm", IMAGE, a=create_conv, b=create_batch_norm, c=create_batch_norm)
def batch_norms(m, x):
    return m.c(m.b(m.a(x)).relu())


@register_case("unroll_recurrent_layer", TOKENS, a=lambda: nn.LSTM(8, 6, proj_size=4))
def lstm_with_projection(m, x):
    return m.a(x)


@register_case("drop_assertion drop_detach drop_copy drop_cast drop_identity_arithmetic", TOKENS)
def identity_ops(m, x):
    return (F.dropout(x.sin(), training=False).detach().clone().to(torch.float32) * 1 + 0).cos()


@register_case("cast_hardtanh_bounds canonicalize_clamp move_clamp_before_reshape", TOKENS)
def clamp_spellings(m, x):
    return F.hardtanh(x, 0, 1), F.relu6(x * 9), x.sin().flatten().clamp(min=0), x.clamp_max(0.5)


@register_case("canonicalize_arithmetic merge_factors drop_explicit_broadcast", TOKENS)
def arithmetic_spellings(m, x):
    rows = x[..., :1].expand(TOKENS)
    return torch.rsub(x, 3, alpha=2), torch.add(x, rows, alpha=-0.5) / 7 * 3, 2 / x, x * rows


@register_case(
    "convert_matmul_to_linear fold_affine_into_producer fold_constants",
    (5, 8),
    weight=lambda: torch.randn(8, 8),
    bias=lambda: torch.randn(8),
)
def products_with_constants(m, x):
    return torch.addmm(m.bias, x, m.weight, beta=2, alpha=3), (x @ m.weight.T) * m.bias - m.bias


@register_case(
    "canonicalize_convolution resolve_string_padding canonicalize_pad convert_conv1d_to_conv2d",
    IMAGE,
    weight=lambda: torch.randn(4, 4, 2, 3),
    line=lambda: nn.Conv1d(4, 4, 3, dilation=2, padding="same"),
)
def convolution_spellings(m, x):
    transposed = torch.convolution(x, m.weight, None, [2, 1], [0, 1], [1, 1], True, [1, 0], 1)
    return transposed, F.conv2d(F.pad(x, [1, 0]), m.weight, padding="same"), m.line(x.flatten(2))


@register_case("canonicalize_adaptive_pool canonicalize_mean", IMAGE)
def pool_spellings(m, x):
    return [*(F.adaptive_avg_pool2d(x, size) for size in (1, (2, 3), 4)), x.mean()]


@register_case("canonicalize_reshape canonicalize_permute merge_permutes_across_reshape", IMAGE)
def layout_spellings(m, x):
    return x.movedim(1, 3).unsqueeze(1).transpose(2, 4).flatten(1).unflatten(1, (-1, 3)).sin()


@register_case("canonicalize_slice convert_select_to_slice drop_expand", IMAGE)
def slice_spellings(m, x):
    return x[:, 1:][:, :-1].sin(), x[:, -1].expand(1, 2, 6, 6).cos(), x.narrow(2, -3, 2).sin()


@register_case("canonicalize_split canonicalize_cat split_long_cat", IMAGE)
def split_and_cat_spellings(m, x):
    return torch.stack(x.unbind(2)[::-1], 1), torch.concat([x[:, :0], *x.chunk(3, 1)[::-1]], 1)


@register_case("merge_duplicates group_sibling_layers", TOKENS, a=create_linear, b=create_linear)
def duplicates_and_siblings(m, x):
    return m.a(x).sin() + m.a(x).cos() + m.b(x)


@register_case("duplicate_shared_constants", IMAGE, gain=lambda: torch.randn(1, 4, 1, 1))
def shared_constant(m, x):
    return (x * m.gain).sin() + m.gain


@register_case("decompose_hardsigmoid decompose_silu", IMAGE, a=create_conv)
def gate_activations(m, x):
    return F.silu(x) * F.hardsigmoid(m.a(x) * 5 + x) + F.hardsigmoid(m.a(x * 9))


@register_case("flatten_linear_input", IMAGE, a=lambda: create_linear(6))
def linear_on_image(m, x):
    return m.a(x)


@register_case("canonicalize_slice", (5, 8), a=create_linear, bias=lambda: torch.randn(5, 8))
def linear_with_matrix_bias(m, x):
    return F.linear(x, m.a.weight, m.bias)[1:3], F.linear(x.sin(), m.a.weight, m.bias) * m.bias[0]


# Norms


@register_case("center_residual_streams decompose_norm", TOKENS, **NORM_MEMBERS)
def stream_with_two_producers(m, x):
    return m.norm(torch.cat([m.a(x) - m.b(x), m.a(x.sin())], 1).transpose(0, 1))


@register_case("decompose_norm", TOKENS, **NORM_MEMBERS)
def producer_that_reads_the_stream(m, x):
    hidden = m.a(x) + 2
    return m.norm(hidden + m.b(hidden))


@register_case("decompose_norm", TOKENS, **NORM_MEMBERS)
def activation_that_reads_the_stream(m, x):
    hidden = m.a(x) + 2
    return m.norm(hidden), m.norm(hidden + hidden.relu())


@register_case("center_residual_streams", TOKENS, **NORM_MEMBERS)
def norm_that_writes_to_its_stream(m, x):
    hidden = m.a(x) + 2
    return m.norm(hidden + m.norm(hidden))


@register_case("decompose_norm", (8,), **NORM_MEMBERS)
def stream_used_as_norm_weight(m, x):
    hidden = m.a(x) + 2
    return F.layer_norm(hidden, (8,), hidden)


@register_case("decompose_norm", TOKENS, a=lambda: create_linear(8, 4), norm=create_layer_norm)
def stream_joined_along_its_rows(m, x):
    return m.norm(torch.cat([m.a(x) + 2, m.a(x.sin())], -1))


@register_case("fold_norm_bias fold_uniform_norm_gain", TOKENS, **NORM_MEMBERS)
def norm_before_linears(m, x):
    normalized = m.norm(x)
    return m.a(normalized), m.b(normalized.transpose(0, 1)[1:])


@register_case("fold_norm_gain", TOKENS, target="tosa", **NORM_MEMBERS)
def norm_gain_on_arm(m, x):
    return m.a(m.norm(x))


# Attention and pruning


@register_case("unpack_projections decompose_attention hoist_slice", TOKENS, a=create_encoder_layer)
def encoder_with_class_token(m, x):
    return m.a(x)[:, 0]


@register_case("unpack_projections hoist_slice", (1, "length", 8), a=create_encoder_layer)
def encoder_with_dynamic_length(m, x):
    return m.a(x)[:, 0]


@register_case("unpack_projections", ("batch", "length", 8), a=create_encoder_layer)
def encoder_with_dynamic_batch_and_length(m, x):
    return m.a(x)


@register_case("hoist_slice", TOKENS, (5, 1), (2, 1, 8))
def slice_of_broadcast_operands(m, x, column, row):
    return ((x * column + row) / x.square().mean(-1, keepdim=True))[:, 1:3]


@register_case("simplify_attention_mask convert_matmul_to_bmm", (2, 3, 5, 8), (2, 1, 1, 5))
def expanded_mask(m, x, mask):
    attended = F.scaled_dot_product_attention(x, x, x, (mask > 0).expand(2, 3, 5, 5))
    return attended @ x.mT, attended @ x[0, 0].T


def attend_with_each_mask(query, key):
    scores = (query @ query.mT).sin()
    masks = [scores, scores[:1, :1], scores[:, :1, :1], scores[:, :, :1], scores[0, 0, :1]]
    masks.append(scores.masked_fill(scores > 0.8, -math.inf))
    options = [{"attn_mask": mask} for mask in masks] + [{"is_causal": True}]
    return [F.scaled_dot_product_attention(query, key, key, enable_gqa=True, **x) for x in options]


@register_case("decompose_attention", (2, 4, "length", 8), (2, 2, "length", 8))
def grouped_queries_with_dynamic_length(m, query, key):
    return attend_with_each_mask(query, key)


@register_case("decompose_attention", ("batch", 2, "length", 8), ("batch", 2, "length", 8))
def masks_with_dynamic_batch_and_length(m, query, key):
    return attend_with_each_mask(query, key)


@register_case("decompose_norm hoist_slice", (9, 8), **NORM_MEMBERS)
def layers_after_data_dependent_selection(m, x):
    selected = m.a(x[x[:, 0] > 0])
    rows = m.b(m.norm(selected)).unflatten(1, (2, 4)).transpose(1, 2).flatten(1).relu()
    return torch.cat([rows, x]), (selected * 2).tanh()[:, :3], selected[:, 0], selected[:1]


# Convolutions and pools


@register_case("convert_thin_patches_to_linear", (2, 3, 9, 12), a=lambda: nn.Conv2d(3, 4, 4, 4))
def thin_patches(m, x):
    return m.a(x)


@register_case("stack_input_rows", (1, 3, 64, 64), a=lambda: nn.Conv2d(3, 4, 5, 2, 2))
def strided_stem(m, x):
    return m.a(x)


@register_case(
    "convert_patches_to_linear absorb_padding convert_global_pool_to_reduction "
    "remove_divisor_override",
    IMAGE,
    target="tosa",
    a=lambda: nn.Conv2d(4, 4, (2, 5), (2, 5)),
    b=create_conv,
)
def window_ops_on_arm(m, x):
    pools = F.max_pool2d(x, 6), F.avg_pool2d(x, 3, 2, 1, divisor_override=2)
    return m.a(x), m.b(F.pad(x, [1, 0, 0, 2])), *pools


@register_case("decompose_pool3d decompose_adaptive_pool3d", (2, 3, 5, 6, 7))
def volume_pools(m, x):
    return (
        F.max_pool3d(x, 2),
        F.max_pool3d(x[0], (1, 3, 2), (1, 2, 1), (0, 1, 1), ceil_mode=True),
        F.max_pool3d(x, (3, 1, 1), 1, dilation=2),
        F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool3d(x, 2, padding=1, ceil_mode=True),
        F.adaptive_avg_pool3d(x, 1),
        F.adaptive_avg_pool3d(x, (2, 3, 4)),
    )


@register_case(
    "decompose_conv3d",
    (2, 4, 7, 6, 5),
    layers=lambda: nn.ModuleList(
        [
            nn.Conv3d(4, 3, 3, padding=1),
            nn.Conv3d(4, 3, (2, 3, 1), (3, 2, 1), (1, 0, 1), (2, 1, 1)),
            nn.Conv3d(4, 4, 3, 2, 1, groups=4),
            nn.Conv3d(4, 3, (1, 2, 2), bias=False),
        ]
    ),
)
def volume_convolutions(m, x):
    return [layer(x) for layer in m.layers]


@register_case(
    "split_depthwise_kernel",
    ("batch", 2, 19, 40),
    layers=lambda: nn.ModuleList(
        [
            nn.Conv2d(2, 2, 7, padding=3, groups=2),
            nn.Conv2d(2, 2, (1, 31), groups=2),
            nn.Conv2d(2, 2, 13, 2, 4, groups=2, bias=False),
            nn.Conv2d(2, 2, (6, 8), (1, 3), (5, 1), (2, 1), groups=2),
        ]
    ),
)
def large_depthwise_kernels(m, x):
    return [layer(x) for layer in m.layers]


@register_case(
    "merge_small_groups",
    (2, 12, 5, 5),
    layers=lambda: nn.ModuleList(
        [
            nn.Conv2d(12, 24, 3, groups=12),
            nn.Conv2d(12, 6, 3, groups=6),
            nn.ConvTranspose2d(12, 12, 4, 2, 1, groups=12),
            nn.ConvTranspose2d(12, 8, 3, groups=4),
        ]
    ),
)
def small_groups(m, x):
    return [layer(x) for layer in m.layers]


@register_case(
    "stack_strided_samples",
    (2, 2, 53),
    layers=lambda: nn.ModuleList(
        [nn.Conv1d(2, 3, 10, 5), nn.Conv1d(2, 3, 9, 4, 3), nn.Conv1d(2, 3, 20, 16, 1)]
    ),
)
def strided_waveform(m, x):
    return [layer(x) for layer in m.layers]


# Products with constants


def create_experts():
    return torch.randn(3, 32, 40)


@register_case(
    "decompose_einsum convert_constant_product_to_linear", (3, "length", 32), w=create_experts
)
def einsum_with_stacked_experts(m, x):
    return torch.einsum("td,edh->teh", x[0], m.w), torch.einsum("etd,edh->eth", x, m.w)


@register_case("convert_constant_product_to_linear", (2, 3, 5, 32), w=create_experts)
def matmul_with_stacked_experts(m, x):
    shared = x[0, :1].expand(3, 5, 32)
    products = [x, x[:, :1], x[0, 0], x[:1], x[:, :1, None], x[:, :, None]]
    return (
        *(operand @ m.w for operand in products),
        torch.bmm(shared, m.w),
        x @ m.w[:2, None],
        m.w.mT @ x.mT,
        m.w[0].T @ x.mT,
    )


@register_case("convert_expert_selection_to_embedding", (5, 32), w=create_experts)
def selected_experts(m, x):
    return torch.einsum("td,tdh->th", x, m.w[x[:, :3].argmax(1) - 1])


# Ops that XNNPACK does not delegate


@register_case(
    "decompose_roll decompose_border_padding decompose_stepped_slice simplify_average_pool", IMAGE
)
def windows_and_strides(m, x):
    return (
        x.roll((-2, 1), (2, 3)),
        F.pad(x, [2, 1, 0, 1], "reflect"),
        *(x[:, start:end:step].sin() for start, end, step in ((0, 4, 2), (1, 4, 2), (0, 4, 3))),
        x[..., 2:5:2].sin(),
        F.avg_pool2d(x, 3, 1, (1, 0)),
        *(F.avg_pool2d(x, size, 2, ceil_mode=True) for size in (2, 3)),
    )


@register_case(
    "decompose_variance decompose_vector_norm convert_sum_to_mean expand_small_power "
    "move_softmax_axis_last",
    IMAGE,
)
def reductions_and_powers(m, x):
    powers = [(x.abs() + 1) ** exponent for exponent in (2, 2.0, 3.0, 4, 0.5, -0.5, 1.5)]
    return x.var(1), F.normalize(x), x.sum(), x.sum((0, 2), True), x.softmax(1), *powers


@register_case("convert_sum_to_mean", (2, "length", 8), (2, "length", 1))
def masked_mean_with_dynamic_length(m, x, weights):
    return (x * weights.abs()).sum(1) / weights.abs().sum(1)


@register_case("convert_masked_fill_to_add sink_score_reshape", (2, 3, "length", 8), (2, "length"))
def handwritten_attention_with_dynamic_length(m, x, padding):
    scores = x @ x.mT * 50
    mask = padding[:, None, None] > 0.5
    fully_masked = torch.stack([mask[0], mask[1] | True])
    return [
        scores.masked_fill(*arguments).softmax(-1) @ x
        for arguments in ((fully_masked, -1e4), (fully_masked, torch.finfo(torch.float32).min))
    ]


@register_case("split_layer_outputs", (2, "length", 8), a=create_linear, b=create_linear)
def chunks_with_dynamic_length(m, x):
    hidden = m.b(x)
    return torch.mul(*m.a(x).chunk(2, -1)), hidden[..., 1:3].sin(), hidden[..., -2:].cos()


@register_case("isolate_mutations", (6, 6))
def tensors_filled_in_place(m, x):
    regions = x.new_zeros(6, 6)
    for index, rows in enumerate((slice(0, 2), slice(2, None))):
        regions[rows, 1:] = index + 1
    counter = torch.ones(6)
    before = x * counter
    counter[2:] += 1
    mixed = torch.zeros(6)
    mixed[:3] = x[0, :3]
    return x * regions.T, before, x * counter, x * mixed
