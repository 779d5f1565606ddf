"""The op `edgequant::causal_attention`, which marks where a language model needs a KV cache.

A language model is calibrated without a cache: it takes `tokens` and `input_pos`, and returns the
logits of every position. `conversion.decoder` adds the cache to the quantized graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

_LIBRARY = torch.library.Library("edgequant", "FRAGMENT")
_LIBRARY.define(
    "causal_attention(Tensor query, Tensor key, Tensor value, float scale, int? window, "
    "float? softcap) -> Tensor"
)


@torch.library.impl(_LIBRARY, "causal_attention", "CompositeImplicitAutograd")
def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Attend from each position to itself and the earlier ones.

    Args:
        query: [1, position, head, channel], which is also the shape of the result.
        key: Likewise, with a head count that divides that of `query`.
        value: Like `key`.
        scale: The factor of the scores.
        window: If set, only this many positions are visible.
        softcap: If set, the scores become `softcap * tanh(scores / softcap)`.
    """
    group_size = query.shape[2] // key.shape[2]
    key, value = (x.repeat_interleave(group_size, 2).transpose(1, 2) for x in (key, value))
    query = query.transpose(1, 2)
    if window is None and softcap is None:
        result = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    else:
        positions = torch.arange(query.shape[2], device=query.device)
        distances = positions[:, None] - positions
        is_hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
        scores = query @ key.mT * scale
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        result = scores.masked_fill(is_hidden, -torch.inf).softmax(-1) @ value
    return result.transpose(1, 2).clone(memory_format=torch.contiguous_format)


CAUSAL_ATTENTION = torch.ops.edgequant.causal_attention.default


def find_causal_attention(graph: Graph) -> list[Node]:
    """Return the calls of `CAUSAL_ATTENTION`. A graph that has any is a decoder."""
    return list(graph.find_nodes(op="call_function", target=CAUSAL_ATTENTION))
