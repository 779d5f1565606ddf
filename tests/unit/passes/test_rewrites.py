"""Each rewrite applies where it should, and keeps the float result at any size."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from edgequant.graph.nodes import count_elements
from edgequant_annotators.arguments import get_shape
from helpers.harness import (
    ONE_DELEGATE,
    Net,
    apply_rewrites,
    create_batches,
    find_nodes,
    list_lowered_ops,
    measure_sqnr,
    run_pt2e,
)

MIN_EQUIVALENT_DB = 90
sizes = st.integers(2, 5)
few_examples = settings(
    max_examples=4, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def rewrite_and_compare(model, *shapes, target="xnnpack"):
    data = create_batches(*shapes, count=2)
    graph = apply_rewrites(model, data[0], target)
    assert measure_sqnr(model, graph, data) > MIN_EQUIVALENT_DB
    return graph


def randomize_affine(norm):
    for parameter in norm.parameters():
        parameter.data.uniform_(0.5, 1.4)
    return norm


def create_encoder(width, heads, norm_first):
    def forward(m, x):
        x = m.embed(x)
        for block in m.blocks:
            x = block(x)
        return m.head(m.norm(x)[:, 0])

    def create_block():
        layer = nn.TransformerEncoderLayer(
            width, heads, 16, batch_first=True, norm_first=norm_first
        )
        randomize_affine(layer.norm1), randomize_affine(layer.norm2)
        return layer

    return Net(
        forward,
        embed=nn.Linear(4, width),
        blocks=nn.ModuleList([create_block(), create_block()]),
        norm=randomize_affine(nn.LayerNorm(width)),
        head=nn.Linear(width, 3),
    )


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
@few_examples
@given(heads=sizes, tokens=sizes, norm_first=st.booleans())
def test_an_encoder_is_decomposed(target, heads, tokens, norm_first):
    graph = rewrite_and_compare(
        create_encoder(4 * heads, heads, norm_first), (2, tokens, 4), target=target
    )
    assert not find_nodes(graph, "layer_norm", "scaled_dot_product_attention", "select", "matmul")
    # Only the first token's row of the last block is computed.
    assert count_elements(find_nodes(graph, "linear")[-2]) == 2 * 4 * heads
    if norm_first and target == "xnnpack":  # a centered stream needs no subtraction of its mean
        assert not find_nodes(graph, "sub")


def test_an_encoder_is_one_delegate():
    data = create_batches((1, 6, 4))
    assert list_lowered_ops(run_pt2e(create_encoder(32, 2, True), data), data[0]) == ONE_DELEGATE


@few_examples
@given(groups=sizes, shared=sizes, tokens=sizes, causal=st.booleans())
def test_grouped_queries_share_their_keys(groups, shared, tokens, causal):
    def forward(m, q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, shared, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.3)

    keys = (1, groups, tokens, 8)
    graph = rewrite_and_compare(Net(forward), (1, groups * shared, tokens, 8), keys, keys)
    assert not find_nodes(graph, "expand")
    assert {get_shape(node)[0] for node in find_nodes(graph, "bmm")} == {groups}


@few_examples
@given(width=sizes)
def test_gains_fold_into_linears(width):
    model = Net(
        lambda m, x: x + m.a(m.norm(x)) * m.layer_scale,
        norm=randomize_affine(nn.RMSNorm(width)),
        a=nn.Linear(width, width),
        layer_scale=torch.randn(width),
    )
    graph = rewrite_and_compare(model, (3, width))
    assert all(x.op != "get_attr" for mul in find_nodes(graph, "mul") for x in mul.all_input_nodes)


@few_examples
@given(length=sizes)
def test_constants_are_computed_at_export(length):
    def forward(m, x):
        angles = torch.arange(length)[:, None] * m.rates
        return x * angles.cos() + x.flip(1) * angles.sin()

    graph = rewrite_and_compare(Net(forward, rates=torch.rand(4)), (length, 4))
    assert not find_nodes(graph, "arange", "cos", "sin")


@few_examples
@given(first=st.permutations(range(4)), second=st.permutations(range(4)))
def test_permutes_and_views_merge(first, second):
    model = Net(
        lambda m, x: x.permute(first).contiguous().permute(second).flatten().view(6, -1) + 1
    )
    graph = rewrite_and_compare(model, (2, 3, 4, 5))
    assert len(find_nodes(graph, "permute_copy", "permute", "reshape", "view", "flatten")) <= 2


@few_examples
@given(channels=sizes)
def test_gates_become_ops_with_integer_kernels(channels):
    model = Net(lambda m, x: F.silu(x) * F.hardsigmoid(m.a(x)) + F.hardsigmoid(4 * x))
    model.a = nn.Conv2d(channels, channels, 1)
    assert not find_nodes(rewrite_and_compare(model, (1, channels, 3, 3)), "silu", "hardsigmoid")


@few_examples
@given(taps=st.integers(2, 7), padding=st.integers(0, 3))
def test_a_stem_reads_pairs_of_rows(taps, padding):
    model = nn.Sequential(nn.Conv2d(3, 4, taps, stride=2, padding=padding)).eval()
    (conv,) = find_nodes(rewrite_and_compare(model, (1, 3, 64, 64)), "conv2d")
    if taps > 1 + padding % 2:
        assert get_shape(conv.args[1])[1:3] == (6, math.ceil((taps + padding % 2) / 2))


@few_examples
@given(patch=st.integers(4, 8), remainder=st.integers(0, 3))
def test_patches_become_a_linear(patch, remainder):
    model = nn.Sequential(nn.Conv2d(3, 4, patch, stride=patch)).eval()
    graph = rewrite_and_compare(model, (2, 3, 2 * patch + remainder, 3 * patch), target="tosa")
    assert not find_nodes(graph, "conv2d")


@few_examples
@given(ends=st.lists(st.integers(0, 2), min_size=4, max_size=4), stride=st.integers(1, 3))
def test_a_convolution_absorbs_its_padding(ends, stride):
    model = Net(lambda m, x: m.a(F.pad(x, ends)), a=nn.Conv2d(2, 2, 3, stride))
    assert not find_nodes(
        rewrite_and_compare(model, (1, 2, 7, 8), target="tosa"), "constant_pad_nd"
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@few_examples
@given(layers=st.integers(1, 2), options=st.tuples(*[st.booleans()] * 3))
def test_recurrent_layers_unroll(kind, layers, options):
    kwargs = dict(zip(("bias", "batch_first", "bidirectional"), options, strict=True))
    graph = rewrite_and_compare(Net(lambda m, x: m.a(x), a=kind(4, 3, layers, **kwargs)), (2, 3, 4))
    assert not find_nodes(graph, "lstm", "gru", "rnn_tanh")
