"""Keeps programs correct under XNNPACK's weight cache, which Android and iOS builds enable.

The cache holds the packed weights of the whole process. Its key is the bytes of the weight and,
unless the layer is dynamic, of the bias. But the packed data also depend on the scales, the input's
zero point and the kind of layer. Two layers with the same key, such as one that is called twice,
would both run with the scales of the first.
"""

import hashlib
import itertools
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape

from ...errors import EdgequantError
from ...graph import qdq
from ...graph.editor import Editor, erase_unused
from ...graph.layers import LAYERS, get_channel_axis
from ...graph.nodes import get_clamp_bounds, get_constant, get_dtype, get_sole_user, is_op, source

# In a layer's meta: the signature that its bias already encodes.
_ENCODED_SIGNATURE = "edgequant_cache_signature"
# The number of channels whose bias encodes a signature, as one ternary digit each.
MAX_DIGIT_COUNT = 16
# A channel encodes a digit only if one bias step is below this fraction of the output scale.
MAX_RELATIVE_STEP = 1 / 32
# The most times that one integer of a dynamic layer's weight may change by 1.
MAX_WEIGHT_CHANGES = 2
# A float bias of zero changes by this much. A subnormal number would slow the kernels down.
MIN_FLOAT_STEP = 1e-30


def separate_weight_cache_keys(module: GraphModule) -> None:
    """Change constants by one unit until layers that are packed differently have different keys.

    A static layer's bias encodes a hash of its scales, which also separates it from the layers of
    other methods and programs. After a collision within the graph, a static or float layer gets
    another bias, and a dynamic layer differs in the first integers of its weight.
    """
    signatures_by_key: dict[Hashable, int] = {}
    for node in list(module.graph.nodes):
        if is_op(node, *LAYERS) and (weight := _get_stored_weight(node)) is not None:
            assign_unique_key = _assign_unique_weight if _is_dynamic(node) else _assign_unique_bias
            assign_unique_key(node, weight, signatures_by_key)


def _is_dynamic(layer: Node) -> bool:
    has_quantized_weight = qdq.is_quantized_constant(get_arguments(layer)["weight"])
    return has_quantized_weight and is_op(source(layer), qdq.DYNAMIC_DEQUANTIZE)


def _count_bytes(weight: Tensor) -> Hashable:
    """Return a fingerprint that ignores the order of elements, which lowering may change."""
    return tuple(weight.flatten().view(torch.uint8).bincount().tolist())


def _assign_unique_weight(layer: Node, weight: Tensor, signatures: dict[Hashable, int]) -> None:
    signature, codes, change_count = _compute_signature(layer), weight.flatten().clone(), 0
    while signatures.setdefault(_count_bytes(codes), signature) != signature:
        index = change_count % len(codes)
        codes[index] += -1 if codes[index] > 0 else 1
        change_count += 1
        if change_count > MAX_WEIGHT_CHANGES * len(codes):
            raise EdgequantError(
                f"The weight of {layer.name!r} is too small to be used with this many different "
                "scales under XNNPACK's weight cache. Leave the layer in float."
            )
    if change_count:
        dequantize, editor = get_arguments(layer)["weight"], Editor(layer)
        stored = editor.constant(codes.view(weight.shape), source(dequantize))
        layer.replace_input_with(dequantize, editor.copy_node(dequantize, input=stored))
        erase_unused(dequantize)


def _get_stored_weight(layer: Node) -> Tensor | None:
    weight = get_arguments(layer)["weight"]
    value = get_constant(source(weight) if qdq.is_quantized_constant(weight) else weight)
    return value if value is not None and value.dim() >= 2 else None


def _assign_unique_bias(layer: Node, weight: Tensor, signatures: dict[Hashable, int]) -> None:
    bias_node = get_arguments(layer)["bias"]
    original = get_constant(bias_node)
    if bias_node is not None and original is None:
        return
    if original is None:
        channel_count = get_shape(layer)[get_channel_axis(layer)]
        original = torch.zeros(channel_count, dtype=get_dtype(layer))
    signature, bias_scales = _compute_signature(layer), _get_bias_scales(layer)
    steps = _get_smallest_steps(original.cpu(), bias_scales)
    weight_key, first_number = _count_bytes(weight), 0
    if bias_scales is not None and layer.meta.get(_ENCODED_SIGNATURE) != signature:
        first_number = signature % 3 ** _count_usable_digits(layer, steps)
        layer.meta[_ENCODED_SIGNATURE] = signature
    for number in itertools.count(first_number):
        bias = (original.cpu() + _encode_number(number, steps)).to(original.dtype)
        serialized = bias.double() if bias_scales is None else (bias / bias_scales).round() + 0.0
        if (
            signatures.setdefault((weight_key, serialized.numpy().tobytes()), signature)
            == signature
        ):
            break
    if number:
        _set_bias(layer, bias.to(layer.meta["val"].device))


def _compute_signature(layer: Node) -> int:
    """Hash everything that the packed weights depend on and that the cache's key omits."""
    geometry = get_arguments(layer)
    _, weight, bias = (geometry.pop(name) for name in ("input", "weight", "bias"))
    qparams = _get_static_grids(layer)
    description = (layer.target, get_shape(weight), get_dtype(layer), geometry, qparams)
    digest = hashlib.sha256(str(description).encode())
    scales = qdq.get_scales(weight) if qdq.is_quantized_constant(weight) else None
    for tensor in (scales, get_constant(bias) if _is_dynamic(layer) else None):
        if tensor is not None:
            digest.update(tensor.float().cpu().numpy().tobytes())
    return int.from_bytes(digest.digest())


def _get_static_grids(layer: Node) -> tuple[qdq.Grid, qdq.Grid] | None:
    """Return the input and output qparams of a static layer, or `None` for any other."""
    x, user = source(layer), get_sole_user(layer)
    if is_op(x, torch.ops.aten.constant_pad_nd):  # lowering merges it into a convolution
        x = source(x)
    if user and get_clamp_bounds(user):
        user = get_sole_user(user)
    if not (user and is_op(user, qdq.QUANTIZE) and is_op(x, qdq.DEQUANTIZE)):
        return None
    return qdq.Grid.of(x), qdq.Grid.of(user)


def _get_bias_scales(layer: Node) -> Tensor | None:
    """Return the scales with which lowering quantizes the bias of a static layer."""
    grids, weight = _get_static_grids(layer), get_arguments(layer)["weight"]
    if grids is None or not qdq.is_quantized_constant(weight):
        return None
    return qdq.get_scales(weight).cpu().double().flatten() * grids[0].scale


def _get_smallest_steps(bias: Tensor, bias_scales: Tensor | None) -> Tensor:
    """Return the smallest change of each bias value that changes its serialized form."""
    dtype_info = torch.finfo(bias.dtype)
    min_step = max(dtype_info.tiny * dtype_info.eps, MIN_FLOAT_STEP)
    steps = (bias.double().abs() * dtype_info.eps).clamp(min=min_step)
    return steps if bias_scales is None else steps.maximum(bias_scales)


def _count_usable_digits(layer: Node, steps: Tensor) -> int:
    grids = _get_static_grids(layer)
    assert grids is not None
    return min(int((steps < MAX_RELATIVE_STEP * grids[1].scale).sum()), MAX_DIGIT_COUNT)


def _encode_number(number: int, steps: Tensor) -> Tensor:
    """Return offsets of 0, 1 or -1 steps that differ for each number, on the smallest steps."""
    channels = steps.argsort(stable=True).tolist()
    digits = torch.zeros_like(steps)
    for channel in channels:
        if not number:
            break
        number, digit = divmod(number, 3)
        digits[channel] = (0, 1, -1)[digit]
    digits[channels[0]] += 3 * number  # what remains if the layer has too few channels
    return digits * steps


def _set_bias(layer: Node, bias: Tensor) -> None:
    arguments, editor = get_arguments(layer), Editor(layer)
    weight = arguments["weight"]
    stored_weight = source(weight) if qdq.is_quantized_constant(weight) else weight
    updated = editor.copy_node(
        layer, bias=editor.constant(bias, arguments["bias"] or stored_weight)
    )
    layer.args, layer.kwargs = updated.args, updated.kwargs
    erase_unused(updated)
    if arguments["bias"]:
        erase_unused(arguments["bias"])
