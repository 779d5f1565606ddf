"""Splits large depthwise kernels. XNNPACK's fast kernels have at most 25 taps."""

from functools import cache

import torch
from torch.fx import Node

from edgequant_annotators.arguments import get_shape

from ...graph.editor import Editor
from ...graph.layers import Layer, is_depthwise
from ...graph.pass_manager import rewrite
from ...passes.optimize.windows import get_window_argument

aten = torch.ops.aten

# Instructions per output of each int8 kernel on aarch64, by its number of taps.
KERNEL_COSTS = {9: 7, 25: 17}
MAX_TAPS = max(KERNEL_COSTS)
ADD_COST = 3
# A tile that is not centered reads a shifted copy of the input. With dynamic shapes, that copy also
# splits the delegate.
SHIFT_COST = 4

# The kernel rows and columns that one convolution covers. A step becomes a dilation.
type Tile = tuple[range, range]


@rewrite(aten.conv2d)
def split_depthwise_kernel(node: Node, editor: Editor) -> Node | None:
    """`depthwise(x, W)` -> `depthwise(x, W_1) + depthwise(x, W_2) + ...` over tiles of `W`.

    Dilation keeps the tiles centered where possible, so that all of them read `x` itself. A 7x7
    kernel becomes its 3x7 odd rows, and the 4x5 center and 4x2 edges of its even rows.
    """
    layer = Layer.from_node(node)
    if layer is None or len(get_shape(node)) != 4 or not is_depthwise(node):
        return None
    channel_count, _, height, width = layer.weight.shape
    if channel_count != layer.groups or channel_count == 1 or height * width <= MAX_TAPS:
        return None
    _, tiles = _choose_tiles((range(height), range(width)), (height, width))
    total = _create_tile_convolution(layer, tiles[0], editor)
    for tile in tiles[1:]:
        partial = _create_tile_convolution(Layer(node, layer.weight, None), tile, editor)
        total = editor(aten.add.Tensor, total, partial)
    return total


@cache
def _choose_tiles(tile: Tile, kernel_sizes: tuple[int, int]) -> tuple[int, tuple[Tile, ...]]:
    """Return the cost and the parts of the cheapest partition of `tile`."""
    rows, columns = tile
    tap_count = len(rows) * len(columns)
    if tap_count <= MAX_TAPS:
        cost = min(cost for taps, cost in KERNEL_COSTS.items() if tap_count <= taps)
        pairs = zip(tile, kernel_sizes, strict=True)
        is_centered = all(taps[0] + taps[-1] == size - 1 for taps, size in pairs)
        return cost + ADD_COST + (0 if is_centered else SHIFT_COST), (tile,)
    splits = [((first, columns), (second, columns)) for first, second in _list_splits(rows)]
    splits += [((rows, first), (rows, second)) for first, second in _list_splits(columns)]
    candidates = []
    for parts in splits:
        (first_cost, first), (second_cost, second) = (_choose_tiles(x, kernel_sizes) for x in parts)
        candidates.append((first_cost + second_cost, first + second))
    return min(candidates, key=lambda candidate: candidate[0])


def _list_splits(taps: range) -> list[tuple[range, range]]:
    """Return even and odd taps and, for a short axis, its inner taps and its two ends."""
    if len(taps) < 2:
        return []
    splits = [(taps[::2], taps[1::2])]
    if 3 <= len(taps) <= 9:
        splits.append((taps[1:-1], taps[:: len(taps) - 1]))
    return splits


def _create_tile_convolution(layer: Layer, tile: Tile, editor: Editor) -> Node:
    x, paddings, dilations = layer.input, [], []
    extra_padding: list[int] = []
    for index, taps in enumerate(tile):
        axis = 2 + index
        padding = get_window_argument(layer.node, "padding")[index]
        dilation = get_window_argument(layer.node, "dilation")[index]
        # The padding that the tile needs on each side. A negative one crops the input.
        before = padding - taps[0] * dilation
        after = padding - (layer.weight.shape[axis] - 1 - taps[-1]) * dilation
        if min(before, after) < 0:
            end = after if after < 0 else None
            x = editor(aten.slice_copy.Tensor, x, axis, max(-before, 0), end)
            before, after = max(before, 0), max(after, 0)
        paddings.append(min(before, after))
        extra_padding[:0] = [before - paddings[-1], after - paddings[-1]]
        dilations.append(dilation * taps.step if len(taps) > 1 else 1)
    if any(extra_padding):
        x = editor(aten.constant_pad_nd.default, x, extra_padding, 0.0)
    weight = layer.weight[:, :, list(tile[0])][..., list(tile[1])]
    tile_layer = Layer(layer.node, weight, layer.bias)
    return tile_layer.create_node(editor, input=x, padding=paddings, dilation=dilations)
