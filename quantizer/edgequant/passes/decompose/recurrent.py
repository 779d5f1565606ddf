"""Unrolls recurrent layers into linears and elementwise ops, as lowering does in any case."""

from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from edgequant_annotators.arguments import (
    Argument,
    get_arguments,
    get_shape,
    has_static_shape,
    to_list,
)

from ...graph.editor import Editor, replace_node
from ...graph.nodes import get_results, get_short_op_name, is_tensor, source
from ...graph.pass_manager import rewrite

aten = torch.ops.aten

# The limit on sequence length * layers * directions.
MAX_UNROLLED_STEPS = 2048

# Computes the next state from `W_ih x + b_ih`, `W_hh h + b_hh` and the state `[h]` or `[h, c]`.
type Cell = Callable[[Editor, Node, Node, list[Node]], list[Node]]


def _split_gates(editor: Editor, gates: Node, count: int) -> list[Node]:
    size = get_shape(gates)[-1] // count
    return [editor.narrow(gates, -1, index * size, (index + 1) * size) for index in range(count)]


def _compute_lstm_step(
    editor: Editor, input_gates: Node, hidden_gates: Node, state: list[Node]
) -> list[Node]:
    """`c' = sigmoid(f) * c + sigmoid(i) * tanh(g)` and `h' = sigmoid(o) * tanh(c')`."""
    sigmoid, tanh = partial(editor, aten.sigmoid.default), partial(editor, aten.tanh.default)
    multiply, add = partial(editor, aten.mul.Tensor), partial(editor, aten.add.Tensor)
    gates = _split_gates(editor, add(input_gates, hidden_gates), 4)
    input_gate, forget_gate, candidate, output_gate = gates
    retained = multiply(sigmoid(forget_gate), state[1])
    cell = add(retained, multiply(sigmoid(input_gate), tanh(candidate)))
    return [multiply(sigmoid(output_gate), tanh(cell)), cell]


def _compute_gru_step(
    editor: Editor, input_gates: Node, hidden_gates: Node, state: list[Node]
) -> list[Node]:
    """`h' = n + z * (h - n)`, where `n = tanh(n_x + r * n_h)`."""
    multiply, add = partial(editor, aten.mul.Tensor), partial(editor, aten.add.Tensor)
    input_reset, input_update, input_candidate = _split_gates(editor, input_gates, 3)
    hidden_reset, hidden_update, hidden_candidate = _split_gates(editor, hidden_gates, 3)
    reset = editor(aten.sigmoid.default, add(input_reset, hidden_reset))
    update = editor(aten.sigmoid.default, add(input_update, hidden_update))
    candidate = editor(aten.tanh.default, add(input_candidate, multiply(reset, hidden_candidate)))
    return [add(candidate, multiply(update, editor(aten.sub.Tensor, state[0], candidate)))]


def _compute_elman_step(
    activation: Callable[..., object],
    editor: Editor,
    input_gates: Node,
    hidden_gates: Node,
    state: list[Node],
) -> list[Node]:
    return [editor(activation, editor(aten.add.Tensor, input_gates, hidden_gates))]


_CELLS: dict[str, Cell] = {
    "lstm": _compute_lstm_step,
    "gru": _compute_gru_step,
    "rnn_tanh": partial(_compute_elman_step, aten.tanh.default),
    "rnn_relu": partial(_compute_elman_step, aten.relu.default),
}


@rewrite(*(getattr(aten, name + suffix) for name in _CELLS for suffix in ("", "_cell")))
def unroll_recurrent_layer(node: Node, editor: Editor) -> Node | None:
    """An LSTM, GRU or RNN with static shapes, or one of their cells -> the ops of each step."""
    arguments, cell = get_arguments(node), _CELLS[get_short_op_name(node).removesuffix("_cell")]
    state = to_list(arguments["hx"])
    if "w_ih" in arguments:
        linear = partial(editor, aten.linear.default)
        input_gates = linear(arguments["input"], arguments["w_ih"], arguments["b_ih"])
        hidden_gates = linear(state[0], arguments["w_hh"], arguments["b_hh"])
        outputs = cell(editor, input_gates, hidden_gates, state)
    elif _can_unroll(node):
        outputs = _unroll_layers(editor, cell, arguments)
    else:
        return None
    if is_tensor(node):
        return outputs[0]
    for getitem in get_results(node):
        index = getitem.args[1]
        assert isinstance(index, int)
        replace_node(getitem, outputs[index])
    return node


def _can_unroll(node: Node) -> bool:
    arguments = get_arguments(node)
    is_packed_sequence = "batch_first" not in arguments
    if is_packed_sequence or not has_static_shape(source(node)):
        return False
    if arguments["train"] and arguments["dropout"]:
        return False
    length = get_shape(source(node))[1 if arguments["batch_first"] else 0]
    return length * get_shape(to_list(arguments["hx"])[0])[0] <= MAX_UNROLLED_STEPS


def _unroll_layers(editor: Editor, cell: Cell, arguments: dict[str, Argument]) -> list[Node]:
    """Return the output sequence of the last layer, followed by each part of the final state."""
    x = arguments["input"]
    if arguments["batch_first"]:
        x = editor.permute(x, [1, 0, 2])
    direction_count = 2 if arguments["bidirectional"] else 1
    weight_count = len(arguments["params"]) // (arguments["num_layers"] * direction_count)
    final_states = []
    for layer_index in range(arguments["num_layers"]):
        outputs = []
        for direction in range(direction_count):
            index = layer_index * direction_count + direction
            weights = list(arguments["params"][index * weight_count : (index + 1) * weight_count])
            if not arguments["has_biases"]:
                weights[2:2] = [None, None]
            state = [editor.narrow(part, 0, index, index + 1) for part in to_list(arguments["hx"])]
            output, state = _unroll_direction(editor, cell, x, weights, state, direction == 1)
            outputs.append(output)
            final_states.append(state)
        x = editor(aten.cat.default, outputs, 2)
    if arguments["batch_first"]:
        x = editor.permute(x, [1, 0, 2])
    state_parts = zip(*final_states, strict=True)
    return [x, *(editor(aten.cat.default, list(parts), 0) for parts in state_parts)]


def _unroll_direction(
    editor: Editor,
    cell: Cell,
    x: Node,
    weights: list[Node | None],
    state: list[Node],
    is_reversed: bool,
) -> tuple[Node, list[Node]]:
    """Return the output sequence and the final state of one direction of one layer."""
    input_weight, hidden_weight, input_bias, hidden_bias, *projection = weights
    input_gates = editor(aten.linear.default, x, input_weight, input_bias)
    outputs = {}
    for time in sorted(range(get_shape(x)[0]), reverse=is_reversed):
        hidden_gates = editor(aten.linear.default, state[0], hidden_weight, hidden_bias)
        state = cell(editor, editor.narrow(input_gates, 0, time, time + 1), hidden_gates, state)
        if projection:
            state[0] = editor(aten.linear.default, state[0], projection[0])
        outputs[time] = state[0]
    return editor(aten.cat.default, [outputs[time] for time in sorted(outputs)], 0), state
