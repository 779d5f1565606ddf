"""Which tensors of a plan are quantized, and which of them share their qparams."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch.fx import Node

from edgequant_annotators import Activation, Bias, SameAs, Weight
from edgequant_annotators.arguments import get_shape
from edgequant_annotators.op_categories import AVERAGE_POOL_OPS
from edgequant_annotators.roles import UNBOUNDED, Interval

from ..backend.target import Target
from ..graph.layers import get_dynamic_scale_axes
from ..graph.nodes import (
    get_clamp_bounds,
    get_constant,
    get_consumers,
    get_producer,
    get_results,
    is_op,
    source,
)
from ..numerics.lookup_tables import LookupTable
from ..scheme import INT32_BIAS, Scheme
from .config import NodeConfig, Plan, get_fused_activation
from .logits import MASKED_SCORE_RANGE, get_significant_score_range, is_max_subtraction

aten = torch.ops.aten
# These keep their input's qparams, but do not commute with clipping.
_NON_CLIPPING_OPS = (*AVERAGE_POOL_OPS, aten.upsample_bilinear2d, aten.neg)


class Site(NamedTuple):
    """An annotation site: a tensor as `consumer` reads it or, with none, as its op writes it."""

    tensor: Node
    consumer: Node | None = None

    @property
    def op(self) -> Node:
        """The op whose format quantizes the tensor here."""
        return self.consumer or get_producer(self.tensor)


@dataclass(frozen=True, eq=False)
class SharedQParamsGroup:
    """The sites that have one set of qparams, and how to choose it.

    Attributes:
        id: A name that is the same for every copy of the graph: that of the first site.
        kind: What the tensors are.
        scheme: Their integer type.
        axis: The output channel axis of a weight, or `None` for one scale.
        within: The interval outside which no consumer distinguishes values.
        fixed: A range that does not depend on the data.
        saturates_masks: Whether `fixed` only holds masked scores, and so may be extended.
        dynamic_axes: The axes that one scale of a dynamic activation covers.
        lookup_tables: The interpolated functions that read the tensors.
    """

    id: str
    kind: Literal["activation", "weight", "bias"]
    scheme: Scheme
    axis: int | None = None
    within: Interval = UNBOUNDED
    fixed: Interval | None = None
    saturates_masks: bool = False
    dynamic_axes: tuple[int, ...] = ()
    lookup_tables: tuple[LookupTable, ...] = ()

    @property
    def is_calibrated(self) -> bool:
        """Whether the group is a static activation, whose qparams come from statistics."""
        return self.kind == "activation" and not self.scheme.dynamic


type Groups = dict[Site, SharedQParamsGroup]


def assign_groups(plan: Plan, target: Target) -> Groups:
    """Return the group of every annotation site of `plan`, in graph order."""
    builder = _GroupBuilder(plan, target)
    for node, config in plan.items():
        builder.add_op(node, config)
    return builder.create_groups()


class _Key(NamedTuple):
    """Sites with equal keys share their qparams."""

    tensor: Node
    scheme: Scheme
    fixed: Interval | None
    # Each consumer of a constant gets its own copy.
    constant_consumer: Node | None
    dynamic_axes: tuple[int, ...]


class _GroupBuilder:
    """A union-find structure over the activation sites."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.sites: dict[Site, SharedQParamsGroup | _Key] = {}
        self.ids: dict[Site, str] = {}
        self.members: dict[_Key, list[_Key]] = {}
        self.saturated = {name for config in plan.values() for name in config.saturated}

    def add_op(self, node: Node, config: NodeConfig) -> None:
        format, annotator = config.format, config.annotator
        if format is None or annotator is None:
            return
        keys_by_operand: dict[str, _Key] = {}
        bindings = [] if config.is_fused else annotator.bind_roles(node)
        for index, (name, role, operand) in enumerate(bindings):
            site, site_id = Site(operand, node), f"{node.name}:{index}"
            if isinstance(role, Weight):
                self.sites[site] = _create_weight_group(site_id, site, role, format.weight)
            elif isinstance(role, Bias):
                if self.target.limits.integer_bias and not format.activation.dynamic:
                    self.sites[site] = SharedQParamsGroup(site_id, "bias", INT32_BIAS)
            else:
                key = self._add_activation(site, site_id, format.activation, role)
                shared_name = role.operand if isinstance(role, SameAs) else name
                self._merge_keys(key, keys_by_operand.setdefault(shared_name, key))

        output = annotator.output
        if config.is_static and output and not get_fused_activation(node, self.plan):
            scheme = self._get_widened_scheme(node) or format.activation
            for result in get_results(node):
                key = self._add_activation(Site(result), result.name, scheme, output)
                if isinstance(output, SameAs) and not config.is_fused:
                    self._merge_keys(key, keys_by_operand[output.operand])

    def create_groups(self) -> Groups:
        by_key: dict[_Key, SharedQParamsGroup] = {}
        groups: Groups = {}
        for site, entry in self.sites.items():
            if isinstance(entry, _Key) and entry not in by_key:
                members = self.members[entry]
                by_key |= dict.fromkeys(members, self._create_group(self.ids[site], entry, members))
            groups[site] = by_key[entry] if isinstance(entry, _Key) else entry
        return groups

    def _add_activation(self, site: Site, site_id: str, scheme: Scheme, role: object) -> _Key:
        key = _Key(
            site.tensor,
            scheme,
            role.fixed if isinstance(role, Activation) else None,
            site.consumer if get_constant(site.tensor) is not None else None,
            get_dynamic_scale_axes(site.op) if scheme.dynamic else (),
        )
        self.members.setdefault(key, [key])
        self.sites[site], self.ids[site] = key, site_id
        return key

    def _merge_keys(self, first: _Key, second: _Key) -> None:
        smaller, larger = sorted((self.members[first], self.members[second]), key=len)
        if smaller is not larger:
            larger += smaller
            self.members.update(dict.fromkeys(smaller, larger))

    def _get_widened_scheme(self, node: Node) -> Scheme | None:
        """Return a consumer's scheme, if it has more bits than `node` reads and it can write it."""
        configs = (self.plan[x] for x in get_consumers(node) if x in self.plan)
        wider = next((c.format for c in configs if c.bits > self.plan[node].bits), None)
        return (
            wider.activation if wider and self.target.capabilities.can_widen_output(node) else None
        )

    def _create_group(self, group_id: str, first: _Key, members: list[_Key]) -> SharedQParamsGroup:
        tensors = sorted({key.tensor for key in members})
        consumers = [consumer for tensor in tensors for consumer in get_consumers(tensor)]
        member_set = set(tensors)
        ranges = [r for x in consumers if (r := self._get_significant_range(x, member_set))]
        lows, highs = zip(*ranges or [UNBOUNDED], strict=True)
        within = (min(lows), max(highs))

        fixed = next((key.fixed for key in members if key.fixed), None)
        saturates_masks = any(tensor.name in self.saturated for tensor in tensors)
        if saturates_masks:
            fixed = within if is_max_subtraction(first.tensor) else MASKED_SCORE_RANGE
        tables = (self.plan[x].lookup_table for x in consumers if x in self.plan)
        return SharedQParamsGroup(
            group_id,
            "activation",
            first.scheme,
            within=within,
            fixed=fixed,
            saturates_masks=saturates_masks,
            dynamic_axes=first.dynamic_axes,
            lookup_tables=tuple(filter(None, tables)) if first.scheme.bits > 8 else (),
        )

    def _get_significant_range(self, consumer: Node, tensors: set[Node]) -> Interval | None:
        """Return where `consumer` distinguishes values, or `None` if it only passes them on."""
        if bounds := get_clamp_bounds(consumer):
            return bounds
        config = self.plan.get(consumer)
        if config is None or config.annotator is None:
            return UNBOUNDED
        if is_op(consumer, aten.exp) and is_max_subtraction(source(consumer)):
            return get_significant_score_range(config.bits or 24)
        stays_in_group = config.annotator.keeps_scale and tensors.issuperset(get_results(consumer))
        if stays_in_group and not is_op(consumer, *_NON_CLIPPING_OPS):
            return None
        role = config.annotator.roles.get("input")
        return role.within if isinstance(role, Activation) else UNBOUNDED


def _create_weight_group(
    group_id: str, site: Site, role: Weight, scheme: Scheme
) -> SharedQParamsGroup:
    if not scheme.per_channel:
        return SharedQParamsGroup(group_id, "weight", scheme)
    if role.group and not scheme.group_size:
        scheme = replace(scheme, group_size=role.get_group_size(get_shape(site.tensor)[-1]))
    return SharedQParamsGroup(group_id, "weight", scheme, role.get_axis(site.op))
