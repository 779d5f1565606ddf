"""Means, norms and softmax in terms of sums, maxima and elementwise functions."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape, to_list
from edgequant_annotators.op_categories import SOFTMAX_OPS

from ...graph.editor import Editor, replace_node
from ...graph.nodes import (
    are_sizes_equal,
    get_dtype,
    get_sole_user,
    is_float,
    is_op,
    is_same_size,
    source,
)
from ...graph.pass_manager import rewrite
from .indexing import are_indices_used
from .tracing import decomposition

aten = torch.ops.aten

# The weight of a cumulative sum as a linear layer has the square of this many elements.
MAX_CUMSUM_LENGTH = 1024


def get_reduction_axes(node: Node) -> list[int]:
    """Return the axes that a reduction or a softmax runs over, sorted and non-negative."""
    rank = len(get_shape(source(node)))
    axes = to_list(get_arguments(node).get("dim")) or range(rank)
    return sorted(axis % rank for axis in axes) if rank else []


def _is_float_reduction(node: Node) -> bool:
    """Return whether the input is a float tensor with axes, whose dtype the result keeps."""
    x = source(node)
    return is_float(x) and get_dtype(x) == get_dtype(node) and len(get_shape(x)) > 0


@rewrite(aten.mean)
def decompose_mean(node: Node, edit: Editor) -> Node | None:
    """`mean(x)` becomes `sum(x) * (1 / count)`."""
    if not _is_float_reduction(node):
        return None
    x, axes = source(node), get_reduction_axes(node)
    count = math.prod(get_shape(x)[axis] for axis in axes)
    if not isinstance(count, int) or not count:
        return None
    keepdim = get_arguments(node).get("keepdim", False)
    if get_dtype(node) == torch.float16:  # The sum could overflow where the mean does not.
        return edit(aten.sum.dim_IntList, edit(aten.mul.Tensor, x, 1 / count), axes, keepdim)
    return edit(aten.mul.Tensor, edit(aten.sum.dim_IntList, x, axes, keepdim), 1 / count)


@rewrite(aten.sum)
def canonicalize_sum(node: Node, edit: Editor) -> Node | None:
    """Any `sum` becomes `sum.dim_IntList` with sorted, non-negative axes."""
    if not _is_float_reduction(node):
        return None
    x, axes = source(node), get_reduction_axes(node)
    if node.args[:2] == (x, axes) and not node.kwargs:
        return None
    return edit(aten.sum.dim_IntList, x, axes, get_arguments(node).get("keepdim", False))


@rewrite(*SOFTMAX_OPS, aten.log_softmax, aten._log_softmax)
def decompose_softmax(node: Node, edit: Editor) -> Node | None:
    """With `z = x - max(x)`, softmax is `exp(z) / sum(exp(z))`, and its log `z - log(sum)`."""
    if not _is_float_reduction(node):
        return None
    x, axes = source(node), get_reduction_axes(node)
    shifted = edit(aten.sub.Tensor, x, edit(aten.amax.default, x, axes, True))
    weights = edit(aten.exp.default, shifted)
    total = edit(aten.sum.dim_IntList, weights, axes, True)
    if is_op(node, *SOFTMAX_OPS):
        return edit(aten.div.Tensor, weights, total)
    return edit(aten.sub.Tensor, shifted, edit(aten.log.default, total))


@rewrite(aten.bmm)
def defer_softmax_normalization(node: Node, edit: Editor) -> Node | None:
    """`bmm(exp(z) * r, v)` becomes `bmm(exp(z), v) * r`, where `r` has one value for each row.

    Each row of `exp(z)` has the maximum 1, so it uses the whole int8 range.
    """
    left = source(node)
    product = source(left) if is_op(left, aten.reshape) and get_sole_user(left) else left
    if not (is_op(product, aten.mul) and get_sole_user(product)):
        return None
    weights, factor = source(product), product.args[1]
    if not (is_op(weights, aten.exp) and isinstance(factor, Node)):
        return None
    *row_shape, row_length = get_shape(weights)
    has_row_factors = are_sizes_equal(get_shape(factor), (*row_shape, 1))
    if not (has_row_factors and is_same_size(get_shape(left)[-1], row_length)):
        return None
    unnormalized = edit.copy_node(node, input=edit.reshape(weights, get_shape(left)))
    product_editor = edit.beside(product)
    row_factors = product_editor.reshape(factor, [*get_shape(left)[:-1], 1])
    return product_editor(aten.mul.Tensor, unnormalized, row_factors)


@rewrite(aten.cumsum)
def replace_cumsum_with_linear(node: Node, edit: Editor) -> Node | None:
    """`cumsum(x)` becomes `linear(x, tril(ones))`.

    Arm's own lowering has no int16 form, and fails on two cumulative sums in a row.
    """
    if not (_is_float_reduction(node) and has_static_shape(node)):
        return None
    (axis,) = get_reduction_axes(node)
    length = get_shape(node)[axis]
    if length > MAX_CUMSUM_LENGTH:
        return None
    order = list(range(len(get_shape(node))))
    order[axis], order[-1] = order[-1], order[axis]
    ones = torch.ones(length, length, dtype=get_dtype(node), device=node.meta["val"].device)
    sums = edit(aten.linear.default, edit.permute(source(node), order), edit.constant(ones.tril()))
    return edit.permute(sums, order)


@decomposition(aten.logsumexp)
def decompose_logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    maximum = x.amax(dim, True)
    result = (x - maximum).exp().sum(dim, True).log() + maximum
    return result if keepdim else result.squeeze(dim)


@rewrite(aten.var, aten.std)
def decompose_variance(node: Node, edit: Editor) -> Node | None:
    """`var(x)` becomes `sum((x - mean(x))^2) / (count - correction)`, and `std` its root."""
    if not _is_float_reduction(node) or get_dtype(node) != torch.float32:
        return None
    arguments, x, axes = get_arguments(node), source(node), get_reduction_axes(node)
    correction = arguments.get("unbiased", arguments.get("correction"))
    count = math.prod(get_shape(x)[axis] for axis in axes)
    divisor = count - (1 if correction is None else correction)
    if not isinstance(divisor, int | float) or divisor <= 0:
        return None
    centred = edit(aten.sub.Tensor, x, edit(aten.mean.dim, x, axes, True))
    squares = edit(aten.mul.Tensor, centred, centred)
    total = edit(aten.sum.dim_IntList, squares, axes, arguments.get("keepdim", False))
    variance = edit(aten.mul.Tensor, total, 1 / divisor)
    return edit(aten.sqrt.default, variance) if is_op(node, aten.std) else variance


def _standardize_over_axes(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, True)
    return centred * ((centred * centred).mean(axes, True) + eps).rsqrt()


def _apply_channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    channel_shape = (-1, *[1] * (x.dim() - 2))
    x = x if weight is None else x * weight.reshape(channel_shape)
    return x if bias is None else x + bias.reshape(channel_shape)


@decomposition(aten.group_norm)
def decompose_group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Tensor | None:
    if x.dtype != torch.float32:  # Squares overflow half precision.
        return None
    standardized = _standardize_over_axes(x.reshape(len(x), groups, -1), [2], eps)
    return _apply_channel_affine(standardized.reshape(x.shape), weight, bias)


@decomposition(aten.instance_norm)
def decompose_instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor | None:
    if not use_input_stats:
        return torch.batch_norm(x, weight, bias, running_mean, running_var, False, 0.0, eps, False)
    if running_mean is not None or x.dtype != torch.float32:
        return None
    standardized = _standardize_over_axes(x, list(range(2, x.dim())), eps)
    return _apply_channel_affine(standardized, weight, bias)


@decomposition(aten.batch_norm)
def decompose_stateless_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor | None:
    """Without running statistics, a batch norm uses those of its input."""
    if running_mean is not None or x.dtype != torch.float32:
        return None
    standardized = _standardize_over_axes(x, [0, *range(2, x.dim())], eps)
    return _apply_channel_affine(standardized, weight, bias)


@decomposition(aten.linalg_vector_norm)
def decompose_vector_norm(
    x: Tensor, order: float, dim: list[int] | None, keepdim: bool, dtype: torch.dtype | None
) -> Tensor | None:
    if dtype or x.dtype != torch.float32:
        return None
    if order == 2:
        return (x * x).sum(dim, keepdim).sqrt()
    if order == 1:
        return x.abs().sum(dim, keepdim)
    return x.abs().amax(dim or (), keepdim) if order == math.inf else None


@decomposition(aten.cosine_similarity)
def decompose_cosine_similarity(x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor | None:
    if x.dtype != torch.float32 or x.dim() != y.dim() or x.shape[dim] != y.shape[dim]:
        return None

    def normalize_vectors(vectors: Tensor) -> Tensor:
        return vectors * (vectors * vectors).sum(dim, True).clamp(min=eps**2).rsqrt()

    return (normalize_vectors(x) * normalize_vectors(y)).sum(dim)


@rewrite(aten.max, aten.min)
def canonicalize_extremum(node: Node, edit: Editor) -> Node | None:
    """The overloads of `max` become `maximum` or `amax`, unless the indices are used."""
    arguments, x, is_max = get_arguments(node), source(node), is_op(node, aten.max)
    if not is_float(x) or not get_shape(x):
        return None
    if "other" in arguments:
        return edit(aten.maximum.default if is_max else aten.minimum.default, *node.args)
    op = aten.amax.default if is_max else aten.amin.default
    if "dim" not in arguments:
        return edit(op, x, get_reduction_axes(node))
    if are_indices_used(node):
        return None
    values = edit(op, x, get_reduction_axes(node), arguments["keepdim"])
    for getitem in list(node.users):
        replace_node(getitem, values)
    return node


RULES = (
    decompose_mean,
    canonicalize_sum,
    decompose_softmax,
    defer_softmax_normalization,
    decompose_logsumexp,
    canonicalize_extremum,
    decompose_variance,
    decompose_group_norm,
    decompose_instance_norm,
    decompose_stateless_batch_norm,
    decompose_vector_norm,
    decompose_cosine_similarity,
    replace_cumsum_with_linear,
)
