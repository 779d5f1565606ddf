"""Programs with integer inputs and outputs, for devices without float arithmetic."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..backend.target import Target
from ..config.recipe import Recipe
from ..errors import EdgequantError
from ..graph import qdq
from ..graph.editor import Editor, replace_node
from ..graph.nodes import (
    get_consumers,
    get_dtype,
    get_outputs,
    has_same_shape,
    is_float,
    is_op,
    source,
)
from ..numerics.qparams import compute_qparams
from ..program.signature import Signature
from ..scheme import Scheme
from .program_info import MethodInfo, ValueInfo

# Sharing one scale costs the tensor with the smaller range at most 3 bits.
MAX_FEEDBACK_RANGE_RATIO = 8

# A function from flat inputs to flat outputs.
type FlatFunction = Callable[..., Sequence[object]]


def _find_float_io(
    module: GraphModule, signature: Signature
) -> tuple[dict[str, Node], dict[str, Node]]:
    """Return the used float inputs by "input NAME", and the float outputs by "output N"."""
    placeholders = zip(signature.inputs, module.graph.find_nodes(op="placeholder"), strict=True)
    inputs = {
        f"input {spec.name}": node
        for spec, node in placeholders
        if spec and is_float(node) and get_consumers(node)
    }
    results = enumerate(get_outputs(module.graph))
    return inputs, {f"output {index}": node for index, node in results if is_float(node)}


def get_input_qparams(placeholder: Node) -> qdq.Grid | None:
    """Return the qparams of a float input, if all its consumers quantize it alike."""
    return qdq.find_common_grid(get_consumers(placeholder), qdq.QUANTIZE)


def get_io_qparams(module: GraphModule, signature: Signature) -> dict[str, qdq.Grid | None]:
    """Return the qparams of each float input and output, or `None` where it is not quantized.

    The keys are "input NAME" and "output N".
    """
    inputs, outputs = _find_float_io(module, signature)
    qparams = {name: get_input_qparams(node) for name, node in inputs.items()}
    for name, node in outputs.items():
        qparams[name] = qdq.Grid.of(node) if is_op(node, qdq.DEQUANTIZE) else None
    return qparams


def choose_io_qparams(
    module: GraphModule, signature: Signature, target: Target, recipe: Recipe
) -> dict[str, qdq.Grid | None]:
    """Return the qparams that `integer_io` gives each input and output, keyed as `get_io_qparams`.

    They are those of the adjacent ops, except that int16 becomes 8 bits unless `recipe` asks for
    it, and that an output shares them with each input that it may be fed back to.
    """
    schemes = [format.activation for format in target.formats if not format.activation.dynamic]
    byte_scheme = next((scheme for scheme in schemes if scheme.dtype.itemsize == 1), None)
    qparams = get_io_qparams(module, signature)
    for name, grid in qparams.items():
        is_wide = grid is not None and grid.dtype.itemsize > 1
        if grid and is_wide and byte_scheme and not _requests_int16(recipe, target, name):
            qparams[name] = compute_qparams(*grid.float_range, byte_scheme)
    for names in _find_feedback_groups(module, signature, qparams):
        grids = [grid for name in names if (grid := qparams[name])]
        qparams.update(dict.fromkeys(names, merge_grids(grids, target)))
    return qparams


def _get_io_selector(name: str) -> str:
    return "inputs" if name.startswith("input") else "outputs"


def _requests_int16(recipe: Recipe, target: Target, name: str) -> bool:
    """Return whether the last rule for all ops, or for this end of the model, has int16."""
    for rule in reversed(recipe.rules):
        selects_ops = any((rule.module, rule.module_type, rule.op, rule.node, rule.where))
        if not selects_ops and rule.io in (None, "*", _get_io_selector(name)):
            format = (
                target.presets.get(rule.format) if isinstance(rule.format, str) else rule.format
            )
            return format is not None and format.activation.bits > 8
    return False


def _find_feedback_groups(
    module: GraphModule, signature: Signature, qparams: Mapping[str, qdq.Grid | None]
) -> list[set[str]]:
    """Return the sets of inputs and outputs that may be one recurrent state.

    The graph does not show what an application copies back. So in a model with several inputs, an
    output is grouped with each input of the same shape and a comparable range.
    """
    inputs, outputs = _find_float_io(module, signature)
    groups: list[set[str]] = []
    for input_name, output_name in itertools.product(inputs, outputs) if len(inputs) > 1 else ():
        input_grid, output_grid = qparams.get(input_name), qparams[output_name]
        if not (input_grid and output_grid):
            continue
        narrow, wide = sorted(map(_get_range_width, (input_grid, output_grid)))
        has_equal_shapes = has_same_shape(inputs[input_name], outputs[output_name])
        if has_equal_shapes and wide <= MAX_FEEDBACK_RANGE_RATIO * narrow:
            pair = {input_name, output_name}
            merged = pair.union(*(group for group in groups if group & pair))
            groups = [*(group for group in groups if not group & pair), merged]
    return groups


def _get_range_width(grid: qdq.Grid) -> float:
    low, high = grid.float_range
    return high - low


def merge_grids(grids: Sequence[qdq.Grid], target: Target) -> qdq.Grid:
    """Return a grid that covers all of `grids`: one of them if possible, which saves a rescale."""
    code_range = max(grids, key=lambda grid: grid.dtype.itemsize)
    schemes = (format.activation for format in target.formats if not format.activation.dynamic)
    scheme = next(
        (scheme for scheme in schemes if scheme.dtype == code_range.dtype),
        Scheme(code_range.dtype, code_range.low, code_range.high),
    )
    low = min(grid.float_range[0] for grid in grids)
    high = max(grid.float_range[1] for grid in grids)
    widest = max(grids, key=lambda grid: (_get_range_width(grid), grid.args[:2]))
    covers_all = _get_range_width(widest) + widest.scale >= high - low
    return (
        widest
        if covers_all and widest.dtype == scheme.dtype
        else compute_qparams(low, high, scheme)
    )


def remove_io_conversions(
    module: GraphModule, signature: Signature, qparams: Mapping[str, qdq.Grid | None]
) -> None:
    """Make each float input and output an integer tensor with its entry of `qparams`, in place."""
    inputs, outputs = _find_float_io(module, signature)
    grids = {}
    for name in (*inputs, *outputs):
        if (grid := qparams[name]) is None:
            raise EdgequantError(
                f"The {name} cannot be integer, since the adjacent ops have no single static "
                "scale. Give them a static format, as "
                f"Rule('int8', io='{_get_io_selector(name)}') does."
            )
        grids[name] = grid
    for name, placeholder in inputs.items():
        _make_input_integer(placeholder, grids[name])
    output_node = module.graph.output_node()
    results = list(get_outputs(module.graph))
    for name, dequantize in outputs.items():
        codes = source(dequantize)
        if qdq.Grid.of(dequantize) != grids[name]:
            edit = Editor(output_node, like=dequantize)
            codes = edit(qdq.QUANTIZE, edit.copy_node(dequantize), *grids[name].args)
        results[int(name.removeprefix("output "))] = codes
    output_node.args = (tuple(results),)
    module.graph.eliminate_dead_code()
    module.recompile()


def _make_input_integer(placeholder: Node, grid: qdq.Grid) -> None:
    float_dtype = get_dtype(placeholder)
    placeholder.meta["val"] = placeholder.meta["val"].to(grid.dtype)
    for quantize in get_consumers(placeholder):
        if qdq.Grid.of(quantize) == grid:
            replace_node(quantize, placeholder)
        else:
            dequantize = qdq.insert_dequantize(Editor(quantize), placeholder, grid, float_dtype)
            quantize.replace_input_with(placeholder, dequantize)


def wrap_float_io(function: FlatFunction, method: MethodInfo) -> FlatFunction:
    """Return `function` with the float inputs and outputs of the model, as an application would.

    Args:
        function: Runs the method. It may omit the mutated inputs that a program returns first.
        method: The method's description, with a scale for each integer input and output.
    """
    output_infos = method.model_outputs

    def run_with_floats(*inputs: object) -> list[object]:
        outputs = function(*map(encode_input, inputs, method.inputs, strict=True))
        model_outputs = outputs[len(outputs) - len(output_infos) :]
        return list(map(_dequantize_output, model_outputs, output_infos, strict=True))

    return run_with_floats


def encode_input(value: object, info: ValueInfo) -> object:
    """Return an input of the float model as the program takes it."""
    if info.mean and info.std and isinstance(value, Tensor):
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (info.mean, info.std))
        pixels = ((value * std + mean) * 255).round().clamp(0, 255)
        return pixels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    if info.scale is None or not isinstance(value, Tensor):
        return value
    dtype = getattr(torch, info.dtype)
    limits = torch.iinfo(dtype)
    return qdq.Grid(info.scale, info.zero_point or 0, limits.min, limits.max, dtype).codes(value)


def _dequantize_output(value: object, info: ValueInfo) -> object:
    if info.scale is None or not isinstance(value, Tensor):
        return value
    return (value.float() - (info.zero_point or 0)) * info.scale
