"""Small models, each with a pattern that quantizers are known to get wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.nn.utils import parametrizations

from helpers.harness import Net, randomize_batch_norm


@dataclass
class Case:
    create_model: Callable[[], nn.Module]
    create_inputs: Callable[[], tuple]
    # Only calibration data reveal the problem, so the graph's structure alone is not enough.
    needs_data: bool = False


CASES: dict[str, Case] = {}


def register_case(*input_factories, needs_data=False, **members):
    """Register `forward(model, *inputs)`, given a factory for each input and each member."""

    def register_forward(forward):
        def create_model():
            return Net(forward, **{name: factory() for name, factory in members.items()})

        CASES[forward.__name__] = Case(
            create_model, lambda: tuple(factory() for factory in input_factories), needs_data
        )

    return register_forward


def create_image():
    return torch.randn(1, 6, 10, 10)


def create_rows():
    return torch.randn(6, 12)


def create_sequence():
    return torch.randn(2, 6, 12)


def create_padding_mask():
    return torch.arange(6) < torch.randint(3, 6, (2, 1))


def create_token_ids():
    return torch.randint(20, (2, 6))


def create_conv_factory(size=3, **options):
    return lambda: nn.Conv2d(6, 6, size, **({"padding": size // 2} | options))


def create_linear_factory(outputs=12, inputs=12):
    return lambda: nn.Linear(inputs, outputs)


def create_norm_factory(kind=nn.BatchNorm2d, size=6):
    return lambda: randomize_batch_norm(kind(size))


# Batch norms


@register_case(
    create_image, a=create_conv_factory(), first=create_norm_factory(), second=create_norm_factory()
)
def two_norms_on_one_convolution(m, x):
    y = m.a(x)
    return m.first(y).relu() + m.second(y), y


@register_case(
    create_image,
    create_image,
    a=create_conv_factory(),
    first=create_norm_factory(),
    second=create_norm_factory(),
)
def one_convolution_with_a_norm_for_each_call(m, x, y):
    return m.first(m.a(x)), m.second(m.a(y)), m.a(x - y)


@register_case(
    create_image,
    a=lambda: parametrizations.spectral_norm(nn.Conv2d(6, 6, 3)),
    norm=create_norm_factory(),
)
def computed_weight(m, x):
    return m.norm(m.a(x))


@register_case(
    create_sequence,
    a=create_linear_factory(6),
    norm=create_norm_factory(nn.BatchNorm1d),
    b=create_linear_factory(4, 6),
)
def norm_over_another_axis(m, x):
    return m.b(m.norm(m.a(x)).relu())


@register_case(
    create_image,
    up=lambda: nn.ConvTranspose2d(6, 9, 3, 2, 1, 1, groups=3),
    norm=create_norm_factory(size=9),
)
def norm_after_grouped_transposed(m, x):
    return m.norm(m.up(x)).relu()


# Masks


@register_case(
    create_sequence,
    create_padding_mask,
    q=create_linear_factory(),
    k=create_linear_factory(),
    out=create_linear_factory(),
)
def mask_of_minus_ten_thousand(m, x, is_visible):
    penalty = (1 - is_visible.float()[:, None]) * -10000.0
    return m.out((m.q(x) @ m.k(x).mT + penalty).softmax(-1) @ x)


@register_case(
    create_sequence, create_padding_mask, q=create_linear_factory(), k=create_linear_factory()
)
def mask_by_where(m, x, is_visible):
    return torch.where(is_visible[:, None], m.q(x) @ m.k(x).mT, -torch.inf).softmax(-1) @ x


@register_case(
    create_sequence,
    lambda: create_padding_mask().float().log()[:, None],
    q=create_linear_factory(),
    k=create_linear_factory(),
)
def mask_as_input(m, x, mask):
    return F.scaled_dot_product_attention(m.q(x), m.k(x), x, attn_mask=mask)


@register_case(
    create_sequence, create_padding_mask, a=create_linear_factory(), b=create_linear_factory()
)
def mask_before_a_maximum(m, x, is_visible):
    return m.b(m.a(x).masked_fill(~is_visible[..., None], torch.finfo(torch.float32).min).amax(1))


@register_case(
    create_sequence,
    create_padding_mask,
    score=create_linear_factory(1),
    out=create_linear_factory(),
)
def mask_written_in_place(m, x, is_visible):
    scores = m.score(x)
    scores.masked_fill_(~is_visible[..., None], -1e4)
    return m.out((scores.softmax(1) * x).sum(1))


# Values of different magnitudes


@register_case(create_rows, a=create_linear_factory(4), b=create_linear_factory(2), needs_data=True)
def pixels_joined_with_probabilities(m, x):
    return torch.cat([m.a(x) * 300 + 500, m.b(x).sigmoid()], 1).split([4, 2], 1)


@register_case(
    lambda: (create_rows() + 2) * torch.logspace(-2, 3, 12),
    norm=lambda: _create_standardizer(),
    a=create_linear_factory(),
    needs_data=True,
)
def raw_features_through_a_batch_norm(m, x):
    return m.a(m.norm(x))


def _create_standardizer():
    batch_norm, sizes = nn.BatchNorm1d(12, eps=1e-12), torch.logspace(-2, 3, 12)
    batch_norm.running_mean, batch_norm.running_var = 2 * sizes, sizes.square()
    return batch_norm


@register_case(
    lambda: create_rows() * torch.logspace(-1, 0, 6)[:, None],
    a=create_linear_factory(),
    b=create_linear_factory(),
    needs_data=True,
)
def energies_before_a_log(m, x):
    return m.b((m.a(x).square() + m.a(x.flip(1)).square() + 1e-6).log10())


@register_case(
    lambda: torch.randn(1, 6, 48, 48),
    a=create_conv_factory(1, bias=False),
    b=create_linear_factory(4, 6),
)
def wide_map_before_a_pool(m, x):
    return m.b(F.adaptive_avg_pool2d(m.a(x), 1).flatten(1) * 40)


# Writes and state


@register_case(create_rows, a=create_linear_factory(), b=create_linear_factory())
def preallocated_output(m, x):
    out = x.new_zeros(6, 24)
    out[:, :12], out[:, 12:] = m.a(x), m.b(x).relu()
    return out


@register_case(create_image, a=create_conv_factory(), b=create_conv_factory())
def write_through_a_view(m, x):
    y = m.a(x)
    y.flatten(2)[..., :50].mul_(-2)
    y[:, 1].zero_()
    return m.b(y)


@register_case(
    lambda: torch.randn(1, 1, 12),
    lambda: torch.randint(4, (1,)),
    k=create_linear_factory(),
    out=create_linear_factory(),
    cache=lambda: torch.randn(1, 4, 12),
)
def key_value_cache(m, x, position):
    m.cache.index_copy_(1, position, m.k(x))
    return m.out(F.scaled_dot_product_attention(x, m.cache, m.cache))


@register_case(
    lambda: torch.randn(1, 6, 8), a=lambda: nn.Conv1d(6, 6, 3), tail=lambda: torch.ones(1, 6, 2)
)
def streaming_convolution(m, x):
    joined = torch.cat([m.tail, x], 2)
    m.tail.copy_(joined[..., -2:])
    return m.a(joined)


# Shared scales and layers


@register_case(
    create_image, a=create_conv_factory(), b=create_conv_factory(), c=lambda: nn.Conv2d(18, 4, 1)
)
def clamp_that_shares_a_scale(m, x):
    y = F.hardtanh(m.a(x), 0.0, 0.5)
    return m.c(torch.cat([F.max_pool2d(y, 3, 1, 1), m.b(x), y], 1))


@register_case(create_rows, a=create_linear_factory())
def layer_used_twice_with_a_scalar(m, x):
    return m.a(m.a(x * 3) * 0.25)


@register_case(create_rows, a=create_linear_factory(8))
def weight_used_transposed(m, x):
    return F.linear(m.a(x).relu(), m.a.weight.T)


@register_case(create_image, a=create_conv_factory(bias=False))
def layer_without_bias_used_twice(m, x):
    return m.a(m.a(x).relu()).relu()


@register_case(
    create_rows, a=create_linear_factory(), b=create_linear_factory(), norm=lambda: nn.LayerNorm(12)
)
def residual_branch_that_reads_its_stream(m, x):
    hidden = m.a(x) + 2
    return m.norm(hidden + m.b(hidden))


# Limits of scales


@register_case(
    create_image,
    a=create_conv_factory(),
    b=create_conv_factory(),
    dead=lambda: torch.zeros(6, 1, 1),
)
def branch_scaled_to_zero(m, x):
    return m.a(x) + m.b(x) * m.dead


@register_case(
    lambda: create_rows() * 1e-5,
    weight=lambda: torch.randn(8, 12) * 1e-3,
    bias=lambda: create_rows()[0, :8],
)
def bias_far_above_the_products(m, x):
    return F.linear(x, m.weight, m.bias * 50)


@register_case(create_image, a=create_conv_factory(), b=create_conv_factory(bias=False))
def sum_of_huge_and_tiny(m, x):
    return m.a(x) * 1e4 + m.b(x).relu() * 1e-4


# Annotations that a backend rejects


@register_case(
    create_image,
    a=create_conv_factory(),
    b=create_conv_factory(padding=0),
    c=create_conv_factory(padding_mode="reflect"),
)
def padding_modes(m, x):
    return m.c(m.b(F.pad(m.a(x), (2, 0, 1, 1), value=1.5)))


@register_case(
    create_image,
    a=create_conv_factory(4, padding="same"),
    b=create_conv_factory(2, padding="same", groups=6),
)
def even_kernels(m, x):
    return m.b(m.a(x).relu())


@register_case(
    lambda: create_image().half(),
    a=lambda: create_conv_factory()().half(),
    b=lambda: create_conv_factory(1)().half(),
)
def half_precision(m, x):
    return m.b(torch.cat(m.a(x).relu().chunk(2, 1)[::-1], 1) + x)


@register_case(
    create_token_ids,
    create_padding_mask,
    table=lambda: nn.Embedding(24, 12),
    a=create_linear_factory(),
)
def integer_and_boolean_operands(m, ids, is_visible):
    y = m.a(m.table(ids + 2)) * is_visible[..., None]
    return y.sum(1) / is_visible.sum(1, keepdim=True), y[:, 0].argmax(-1)


# Nested graphs and recurrent layers


@register_case(create_rows, a=create_linear_factory(), b=create_linear_factory())
def inside_no_grad_and_autocast(m, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        y = m.a(x).relu()
    return m.b(y)


@register_case(create_rows, a=create_linear_factory(), b=create_linear_factory())
def inside_cond(m, x):
    return torch.cond(x[0, 0].abs() < 9, lambda y: m.a(y), lambda y: m.b(y).relu(), (x,))


@register_case(create_sequence, a=create_linear_factory())
def inside_scan(m, x):
    def compute_step(state, item):
        state = m.a(state + item).tanh()
        return state, state.clone()

    return scan(compute_step, x.new_zeros(6, 12), x)[1]


@register_case(
    lambda: create_sequence()[:1, :3], a=lambda: nn.GRU(12, 8, batch_first=True, bidirectional=True)
)
def two_way_gru(m, x):
    return m.a(x)


@register_case(create_rows, a=lambda: nn.LSTMCell(12, 8))
def lstm_cell(m, x):
    return m.a(x, m.a(x))
