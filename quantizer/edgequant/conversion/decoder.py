"""Turns a language model that scores a whole text into one that generates it step by step."""

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators.arguments import get_arguments, get_shape, has_static_shape

from ..errors import EdgequantError
from ..graph import qdq
from ..graph.buffers import copy_graph
from ..graph.causal_attention import find_causal_attention
from ..graph.editor import Editor, drop_unused_tensors, infer_metadata, replace_node
from ..graph.nodes import IS_MUTATED, get_dtype, is_op, is_tensor, source
from ..graph.pass_manager import run_passes
from ..graph.traversal import find_reachable
from ..passes.optimize.rotary import convert_rotary_embedding
from ..program.inputs import InputSpec
from ..utils.upstream import register_llm_ops

aten = torch.ops.aten


def convert_to_decoder(module: GraphModule) -> GraphModule:
    """Return a copy of `module` that has a KV cache, and returns only the last position's logits.

    Args:
        module: A float or converted graph with `CAUSAL_ATTENTION`. Its first inputs are `tokens`,
            whose maximum length is the size of the cache, and `input_pos`.
    """
    register_llm_ops()
    module = copy_graph(module)
    run_passes(module, [convert_rotary_embedding])
    calls = find_causal_attention(module.graph)
    builder = _CacheBuilder(calls[0])
    for attention in calls:
        replace_node(attention, builder.create_attention(attention))
    _select_last_position(module)
    drop_unused_tensors(module)
    module.recompile()
    return module


class _CacheBuilder:
    """Creates attention on a cache. The nodes that all layers share go before `first_attention`."""

    def __init__(self, first_attention: Node) -> None:
        tokens, self.input_pos = first_attention.graph.find_nodes(op="placeholder")[:2]
        spec = InputSpec.from_placeholder(tokens)
        assert spec is not None
        self.tokens, self.context_length = tokens, spec.bounds[1][1]
        with first_attention.graph.inserting_before(first_attention):
            self.start = first_attention.graph.call_function(aten.item.default, (self.input_pos,))
        self.start.meta["val"] = 0  # no shape depends on it, so it needs no symbol
        self.masks: dict[int, Node] = {}

    def create_attention(self, attention: Node) -> Node:
        arguments, editor = get_arguments(attention), Editor(attention)
        query, scale = arguments["query"], arguments["scale"]
        keys, values = (self._update_cache(arguments[name], editor) for name in ("key", "value"))
        window = min(arguments["window"] or self.context_length, self.context_length)
        if (softcap := arguments["softcap"]) is not None:
            mask = self._get_mask(window, editor)
            return _create_capped_attention(editor, (query, keys, values), mask, scale, softcap)
        # Without a mask, the kernel reads only the filled part of the cache.
        is_causal = window == self.context_length
        optional_mask = None if is_causal else self._get_mask(window, editor)
        operands = (query, keys, values, self.start, optional_mask)
        return editor(torch.ops.llama.custom_sdpa.default, *operands, 0.0, is_causal, scale)

    def _update_cache(self, value: Node, editor: Editor) -> Node:
        shape = (1, self.context_length, *get_shape(value)[2:])
        cache = editor.constant(torch.zeros(shape, dtype=get_dtype(value)))
        cache.meta[IS_MUTATED] = True
        editor(torch.ops.llama.update_cache.default, value, cache, self.start)
        return cache

    def _get_mask(self, window: int, editor: Editor) -> Node:
        """Return 0 or minus infinity for each token and each cache entry."""
        if window not in self.masks:
            length = editor(aten.sym_size.int, self.tokens, 1)
            offsets = editor(aten.arange.default, length, device=torch.device("cpu"))
            positions = editor(aten.add.Tensor, offsets, self.input_pos)
            entries = editor.constant(torch.arange(self.context_length))
            distances = editor(
                aten.sub.Tensor, editor(aten.unsqueeze.default, positions, 1), entries
            )
            is_visible = editor(
                aten.logical_and.default,
                editor(aten.ge.Scalar, distances, 0),
                editor(aten.lt.Scalar, distances, window),
            )
            choices = (editor.constant(torch.tensor([[x]])) for x in (0.0, -torch.inf))
            self.masks[window] = editor(aten.where.self, is_visible, *choices)
        return self.masks[window]


def _create_capped_attention(
    editor: Editor, operands: tuple[Node, Node, Node], mask: Node, scale: float, softcap: float
) -> Node:
    """`softmax(softcap * tanh(query @ keys^T * scale / softcap) + mask) @ values`."""
    query, keys, values = operands
    _, length, head_count, channel_count = get_shape(query)
    _, context_length, key_head_count, _ = get_shape(keys)
    # The heads that share a key head become further rows of one product.
    rows = editor.reshape(editor.permute(query, (0, 2, 1, 3)), (key_head_count, -1, channel_count))
    keys, values = (
        editor(aten.select.int, editor.permute(cache, order), 0, 0)
        for cache, order in ((keys, (0, 2, 3, 1)), (values, (0, 2, 1, 3)))
    )
    scores = editor.reshape(editor(aten.bmm.default, rows, keys), (head_count, -1, context_length))
    scores = editor(aten.mul.Tensor, scores, editor.create_scalar(scale / softcap, scores))
    scores = editor(aten.tanh.default, scores)
    scores = editor(aten.mul.Tensor, scores, editor.create_scalar(softcap, scores))
    weights = editor(aten.softmax.int, editor(aten.add.Tensor, scores, mask), -1)
    weights = editor.reshape(weights, (key_head_count, -1, context_length))
    result = editor(aten.bmm.default, weights, values)
    return editor.permute(
        editor.reshape(result, (1, head_count, length, channel_count)), (0, 2, 1, 3)
    )


def _select_last_position(module: GraphModule) -> None:
    """Slice the input of the last linear, which is most of a prompt's work if it is not sliced."""
    head = max((node for node in module.graph.nodes if is_op(node, aten.linear)), default=None)
    if head is None:
        raise EdgequantError("The language model has no linear layer that computes its logits.")
    hidden = source(head)
    readers = [head]
    if is_op(hidden, qdq.DYNAMIC_DEQUANTIZE, qdq.DEQUANTIZE):
        quantize = source(hidden)
        hidden = source(quantize)
        readers = [
            x for x in hidden.users if x is quantize or is_op(x, qdq.quantized.choose_qparams)
        ]
    last = Editor(min(readers))(aten.slice_copy.Tensor, hidden, len(get_shape(hidden)) - 2, -1)
    for reader in readers:
        reader.replace_input_with(hidden, last)
    for node in sorted(find_reachable(readers, lambda node: node.users)):
        if is_op(node, aten.reshape, aten.view) and is_tensor(node) and not has_static_shape(node):
            node.update_arg(1, [size if isinstance(size, int) else 1 for size in get_shape(node)])
        if node.op == "call_function":
            infer_metadata(node)
