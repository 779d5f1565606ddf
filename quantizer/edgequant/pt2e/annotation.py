"""Writes a plan as torchao's annotations."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from ..backend.target import Target
from ..graph.nodes import NODE_CONFIG, get_results
from ..planning.config import Plan
from ..planning.groups import Groups, SharedQParamsGroup, Site, assign_groups
from ..statistics.channel_importance import estimate_channel_importance
from .observers import FakeQuantize, Observer


def annotate_graph(plan: Plan, target: Target, qat: bool) -> None:
    """Annotate the quantized ops of `plan`, with one observer for each shared-qparams group."""
    for node, config in plan.items():
        node.meta[NODE_CONFIG] = config
        for member in {node, *get_results(node)} if config.annotator else ():
            member.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(
                allow_implicit_sharing=False, _annotated=True
            )

    groups = assign_groups(plan, target)
    importance = {} if qat else _get_group_importance(groups)
    first_sites: dict[SharedQParamsGroup, Site] = {}
    # torchao creates a shared observer at the first site in graph order.
    for site, group in sorted(groups.items(), key=lambda item: item[0].consumer or item[0].tensor):
        if first := first_sites.get(group):
            spec = SharedQuantizationSpec(tuple(first) if first.consumer else first.tensor)
        else:
            observer = (FakeQuantize if qat else Observer).with_args(
                group=group, importance=importance.get(group)
            )
            spec, first_sites[group] = _create_spec(group, observer), site
        if site.consumer is None:
            site.tensor.meta[Q_ANNOTATION_KEY].output_qspec = spec
        else:
            site.consumer.meta[Q_ANNOTATION_KEY].input_qspec_map[site.tensor] = spec


def _get_group_importance(groups: Groups) -> dict[SharedQParamsGroup, Tensor]:
    """Return it for the groups of one tensor only: an observer is not told which one it sees."""
    members: dict[SharedQParamsGroup, set[Node]] = defaultdict(set)
    for site, group in groups.items():
        if group.is_calibrated:
            members[group].add(site.tensor)
    tensors = {group: min(nodes) for group, nodes in members.items() if len(nodes) == 1}
    importance = estimate_channel_importance(min(tensors.values()).graph) if tensors else {}
    return {group: importance[tensor] for group, tensor in tensors.items() if tensor in importance}


def _create_spec(group: SharedQParamsGroup, observer: object) -> QuantizationSpec:
    scheme = group.scheme
    per_tensor = torch.per_tensor_symmetric if scheme.symmetric else torch.per_tensor_affine
    return QuantizationSpec(
        dtype=scheme.dtype,
        observer_or_fake_quant_ctr=observer,
        quant_min=scheme.low,
        quant_max=scheme.high,
        qscheme=per_tensor if group.axis is None else torch.per_channel_symmetric,
        ch_axis=group.axis,
        is_dynamic=scheme.dynamic,
    )
