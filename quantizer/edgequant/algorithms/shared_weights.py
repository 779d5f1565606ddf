"""Gives a weight that several methods of a program use the same codes in all of them."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule, Node

from edgequant_annotators import Weight
from edgequant_annotators.arguments import Argument

from ..conversion.state import QuantizationState
from ..data.samples import SampleStore
from ..evaluation.simulator import Simulator
from ..graph.layers import Layer
from ..graph.nodes import is_op
from ..numerics.weights import QuantizedWeight
from .base import Algorithm, AlgorithmRecord, Statistics
from .gptq import GPTQ, Moments, extract_patches

aten = torch.ops.aten
_MAX_ROWS_PER_SAMPLE = 1024

# The shape and the digest of a weight, and the group count of its layer.
type WeightKey = Hashable


def compute_weight_keys(module: GraphModule) -> dict[Node, WeightKey]:
    """Return a key for each layer, which is equal for layers with equal weights."""
    keys: dict[Node, WeightKey] = {}
    for layer in filter(None, map(Layer.from_node, module.graph.nodes)):
        values = layer.weight.detach().float().cpu().contiguous().numpy()
        keys[layer.node] = (values.shape, hashlib.sha256(values.data).digest(), layer.groups)
    return keys


class SharedHessians:
    """The Hessian of each shared weight, over the float inputs that it has in all methods."""

    def __init__(self, gptq: GPTQ) -> None:
        self.gptq = gptq
        self.moments: dict[WeightKey, Moments] = {}
        self.row_counts: dict[WeightKey, int] = {}

    @torch.no_grad()
    def add_method(
        self,
        module: GraphModule,
        keys: Mapping[Node, WeightKey],
        store: SampleStore,
        indices: Iterable[int],
    ) -> None:
        """Add the inputs of the layers in `keys`, on the samples `indices` of `store`."""
        layers = {x: layer for x in keys if (layer := Layer.from_node(x))}
        layers = {x: layer for x, layer in layers.items() if is_op(x, aten.linear, aten.conv2d)}
        moments = {
            x: self.gptq.create_moments(layer.blocks.flatten(2)) for x, layer in layers.items()
        }
        generator = torch.Generator()

        def record_input(node: Node, value: Argument) -> Argument:
            for user in (x for x in node.users if x in layers and layers[x].input is node):
                rows = extract_patches(value.float(), user).flatten(0, 2)
                rows = rows[torch.randperm(len(rows), generator=generator)[:_MAX_ROWS_PER_SAMPLE]]
                rows = rows.flatten(1).unflatten(1, (layers[user].groups, -1)).transpose(0, 1)
                moments[user].add_inputs(rows)
                self.row_counts[keys[user]] = self.row_counts.get(keys[user], 0) + rows.shape[1]
            return value

        simulator = Simulator(module)
        for _, sample in simulator.iterate_steps(store, list(indices)):
            simulator.run(sample, record_input)
        for node, own in moments.items():
            # Each method counts equally, whatever the number and the magnitude of its inputs.
            trace = sum(float(x.diagonal(dim1=1, dim2=2).sum()) for x in own.hessians)
            for hessian in own.hessians:
                hessian /= max(trace, 1e-30)
            if (total := self.moments.setdefault(keys[node], own)) is not own:
                for total_hessian, hessian in zip(total.hessians, own.hessians, strict=True):
                    total_hessian += hessian


@dataclass(frozen=True)
class SharedWeightRounding(Algorithm):
    """GPTQ for the weights in `hessians`, whose layers the caller freezes for other algorithms."""

    hessians: SharedHessians

    def update_qparams(
        self, state: QuantizationState, statistics: Statistics, record: AlgorithmRecord
    ) -> None:
        for node, key in compute_weight_keys(state.module).items():
            site, layer = state.find_site(node, Weight), Layer.from_node(node)
            row_count = self.hessians.row_counts.get(key)
            if site is None or layer is None or not row_count:
                continue
            group, weight = state.groups[site], layer.blocks.flatten(2).detach()
            scheme = replace(group.scheme, per_channel=group.axis is not None)
            codes, scales = self.hessians.gptq.round_weight(
                weight, self.hessians.moments[key], row_count, scheme
            )
            codes = codes.reshape(layer.weight.shape)
            state.weights[group.id] = QuantizedWeight(codes, scales, group.scheme, group.axis)
            record.add_application()
