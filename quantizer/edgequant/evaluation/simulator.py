"""Executes a float or a converted graph in PyTorch, with the arithmetic of the runtime.

A converted graph differs from the runtime in three ways: it gives a dynamic activation one scale
where the runtime has one for each row, it computes functions of int16 values exactly, and it
accumulates float16 products in float32.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from edgequant_annotators.arguments import Argument, get_op_name

from ..data.samples import SampleStore, clone_sample
from ..graph import qdq
from ..graph.buffers import (
    clone_mutable_buffers,
    get_mutable_buffers,
    preserve_buffers,
    restore_buffers,
)
from ..graph.layers import count_accumulated_terms, get_dynamic_scale_axes
from ..graph.nodes import get_clamp_bounds, get_dtype, get_sole_user, is_float, is_op, source
from ..numerics.half_precision import round_to_half_precision
from ..numerics.lookup_tables import LookupTable
from ..numerics.qparams import Grid, fake_quantize_dynamic
from ..planning.config import NodeConfig, get_node_config
from ..planning.planner import create_lookup_table
from ..program.inputs import Sample, create_index_error
from ..utils.upstream import get_input_spec

# Sees each node's value, and returns the value to continue with.
type Hook = Callable[[Node, Argument], Argument]
type Values = Mapping[Node, Argument]
type Kernel = Callable[[Node, Values], Argument]

_EMBEDDING_OPS = ("quantized_decomposed.embedding_byte", "quantized_decomposed.embedding_4bit")


def call_node(node: Node, values: Values) -> Argument:
    """Return the result of a `call_function` or `get_attr` node, given its operands' values."""
    if node.op == "get_attr":
        path, _, name = str(node.target).rpartition(".")
        assert node.graph.owning_module is not None
        return getattr(node.graph.owning_module.get_submodule(path), name)
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def call_in_half_precision(config: NodeConfig, node: Node, values: Values) -> Argument:
    """Return what a float16 kernel computes, in the dtype that the graph has for `node`."""
    operands = {x: values[x] for x in node.all_input_nodes}
    operands |= {x: value.half().float() for x, value in operands.items() if is_float(x)}
    term_count = count_accumulated_terms(node) if config.accumulates_in_half_precision else 1
    result = round_to_half_precision(call_node(node, operands), term_count)
    return result.to(get_dtype(node))


class Simulator:
    """Runs a graph on flat inputs.

    Args:
        module: The graph.
        check_guards: Whether to check the inputs' shapes as export does.
        kernels: The functions that compute some nodes in place of the usual ones.
    """

    def __init__(
        self,
        module: GraphModule,
        check_guards: bool = False,
        kernels: Mapping[Node, Kernel] | None = None,
    ) -> None:
        self.module, self.check_guards = module, check_guards
        nodes = list(module.graph.nodes)
        self._kernels: dict[Node, Kernel] = {}
        last_users: dict[Node, Node] = {}
        for node in nodes:
            last_users |= dict.fromkeys(node.all_input_nodes, node)
            if chain := _find_table_chain(node):
                table, chain_input = chain
                self._kernels[node] = partial(_interpolate_table, table, chain_input)
                last_users[chain_input] = node
            elif (config := get_node_config(node)) and config.is_half_precision:
                self._kernels[node] = partial(call_in_half_precision, config)
            elif get_op_name(node.target) in _EMBEDDING_OPS:
                self._kernels[node] = _gather_embedding
            else:
                self._kernels[node] = _KERNELS.get(node.target, call_node)
        self._kernels |= kernels or {}
        self._released: dict[Node, list[Node]] = {node: [] for node in nodes}
        for operand, user in last_users.items():
            self._released[user].append(operand)

    def run(self, sample: Sample, hook: Hook | None = None) -> list[Argument]:
        """Return the flat outputs. The graph may write to `sample`, and to its own buffers."""
        values: dict[Node, Argument] = {}
        inputs = iter(sample)
        for node, released in self._released.items():
            if node.op == "output":
                return list(map_arg(node.args, values.__getitem__)[0])  # type: ignore[arg-type]
            value = next(inputs) if node.op == "placeholder" else self._compute_node(node, values)
            values[node] = hook(node, value) if hook else value
            for operand in released:
                del values[operand]
        raise AssertionError("The graph has no output node.")

    def iterate_steps(
        self, samples: SampleStore, indices: Collection[int]
    ) -> Iterator[tuple[int, Sample]]:
        """Yield each of `indices` in order, with a copy of its sample, which the caller must run.

        A stateful module first runs the earlier steps of the same sequence. Its state is restored
        afterwards.
        """
        if not get_mutable_buffers(self.module):
            yield from ((index, clone_sample(samples[index])) for index in sorted(indices))
            return
        indices = set(indices)
        with preserve_buffers(self.module) as initial_state:
            for sequence in samples.sequences:
                last_index = max(filter(indices.__contains__, sequence), default=-1)
                restore_buffers(
                    self.module, samples.initial_states.get(sequence.start, initial_state)
                )
                for index in range(sequence.start, last_index + 1):
                    if index in indices:
                        yield index, clone_sample(samples[index])
                    else:
                        with torch.no_grad():
                            self.run(clone_sample(samples[index]))

    def _compute_node(self, node: Node, values: Values) -> Argument:
        if node.op == "call_module":  # export's guards
            guards = self.module.get_submodule(str(node.target))
            return guards(*map_arg(node.args, values.__getitem__)) if self.check_guards else None
        try:
            return self._kernels[node](node, values)
        except IndexError as error:
            raise create_index_error(node, values, error) from error


class QuantizedModule(GraphModule):
    """A converted graph that computes what the lowered program does, and exports as it is."""

    @classmethod
    def from_module(cls, module: GraphModule) -> QuantizedModule:
        """Return a copy of `module` with its own state, which shares the other tensors."""
        result = cls(module, copy.deepcopy(module.graph))
        result.meta.update(module.meta)
        clone_mutable_buffers(result)
        return result

    def __call__(self, *args: object, **kwargs: object) -> Argument:
        if torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)
        arguments = inspect.signature(self.forward).bind(*args, **kwargs).arguments.values()
        specs = [spec for group in get_input_spec(self).children() for spec in group.children()]
        pairs = zip(specs, arguments, strict=True)
        sample = [leaf for spec, argument in pairs for leaf in spec.flatten_up_to(argument)]
        return self.graph.process_outputs(Simulator(self, check_guards=True).run(sample))


def _find_table_chain(node: Node) -> tuple[LookupTable, Node] | None:
    """Return the lookup table that ends in `node`, and the dequantize node that it reads.

    The backend merges consecutive int16 tables and clamps into one table.
    """
    chain: list[Node] = []
    current = node
    while _is_table_link(current):
        chain.insert(0, current)
        dequantize = source(current)
        quantize = source(dequantize)
        is_private = get_sole_user(dequantize) and get_sole_user(quantize)
        if not (is_op(quantize, qdq.QUANTIZE) and is_private):
            break
        current = source(quantize)
    if not any((config := get_node_config(link)) and config.lookup_table for link in chain):
        return None
    table = create_lookup_table(chain[0])
    for link in chain[1:]:
        table = table.compose(Grid.of(source(link)), create_lookup_table(link))
    return table, source(chain[0])


def _is_table_link(node: Node) -> bool:
    config = get_node_config(node)
    if not (config and (config.lookup_table or (config.bits > 8 and get_clamp_bounds(node)))):
        return False
    quantize = get_sole_user(node)
    return is_op(source(node), qdq.DEQUANTIZE) and is_op(quantize, qdq.QUANTIZE)


def _interpolate_table(table: LookupTable, dequantize: Node, node: Node, values: Values) -> Tensor:
    output_qparams = Grid.of(next(iter(node.users)))
    return table.interpolate(values[dequantize], Grid.of(dequantize), output_qparams)


def _quantize_tensor(node: Node, values: Values) -> Tensor:
    return Grid.of(node).codes(values[source(node)])


def _dequantize_tensor(node: Node, values: Values) -> Tensor:
    return Grid.of(node).dequantize(values[source(node)]).to(get_dtype(node))


def _forward_input(node: Node, values: Values) -> Tensor:
    value: Tensor = values[source(node)]
    return value


def _dequantize_dynamic(node: Node, values: Values) -> Tensor:
    axes = get_dynamic_scale_axes(next(iter(node.users)))
    return fake_quantize_dynamic(values[source(node)], axes)


def _dequantize_weight(node: Node, values: Values) -> Tensor:
    """The reference implementations of these ops make several wide copies of the weight."""
    codes, scales, zero_points = (values.get(operand) for operand in node.args[:3])  # type: ignore[arg-type]
    assert codes is not None
    assert scales is not None
    if is_op(node, qdq.GROUP_DEQUANTIZE):
        weight, shape = codes.float().view(*scales.shape, -1), (*scales.shape, 1)
    else:
        weight, shape = codes.float(), (-1, *[1] * (codes.dim() - node.args[3] - 1))
    if zero_points is not None and zero_points.any():
        weight.sub_(zero_points.view(shape))
    result: Tensor = weight.mul_(scales.view(shape)).view(codes.shape)
    return result.to(get_dtype(node))


def _gather_embedding(node: Node, values: Values) -> Tensor:
    """The reference implementation dequantizes the whole weight."""
    codes, scales, *_, indices = (values[operand] for operand in node.all_input_nodes)
    row_scales = scales.view(len(codes), -1, 1)[indices]
    rows: Tensor = codes[indices]
    if rows.dtype == torch.uint8:  # two 4-bit codes in each byte
        rows = torch.stack([rows >> 4, rows & 15], -1).flatten(-2).float() - 8
    rows = rows.unflatten(-1, (row_scales.shape[-2], -1)) * row_scales
    return rows.flatten(-2)


_KERNELS: dict[object, Kernel] = {
    qdq.QUANTIZE: _quantize_tensor,
    qdq.DEQUANTIZE: _dequantize_tensor,
    # The dequantize node does all of the dynamic quantization.
    qdq.quantized.choose_qparams.tensor: lambda node, values: (None, None),
    qdq.DYNAMIC_QUANTIZE: _forward_input,
    qdq.DYNAMIC_DEQUANTIZE: _dequantize_dynamic,
    qdq.CHANNEL_DEQUANTIZE: _dequantize_weight,
    qdq.GROUP_DEQUANTIZE: _dequantize_weight,
}
