"""A point of the search space, which is a recipe in three parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch.fx import Graph

from ..backend.target import Target
from ..config.recipe import FLOAT, Recipe, Rule
from ..graph.layers import LAYERS
from ..graph.nodes import is_op
from ..graph.provenance import get_provenance

_CHOICE_REASON = "the search chose it, as the fastest way to meet the constraints"
_BASE_REASON = "the search starts from the fastest format, and found it accurate enough"


@dataclass(frozen=True)
class Candidate:
    """Rules in the order of their precedence.

    Attributes:
        base: The initial formats, which the search may override.
        formats: The formats that the search has chosen, by node name.
        fixed: The user's rules for some ops, which it may not override.
    """

    base: tuple[Rule, ...] = ()
    formats: tuple[tuple[str, str], ...] = ()
    fixed: tuple[Rule, ...] = ()

    @cached_property
    def recipe(self) -> Recipe:
        choices = (Rule(format, node=name, reason=_CHOICE_REASON) for name, format in self.formats)
        return Recipe(*self.base, *choices, *self.fixed)

    def with_formats(self, formats: Mapping[str, str]) -> Candidate:
        return replace(self, formats=tuple((dict(self.formats) | dict(formats)).items()))


def create_initial_candidate(graph: Graph, target: Target, recipe: Recipe) -> Candidate:
    """Return where the search starts: the user's rules, and all but cautious advice."""
    global_indices = [
        i for i, rule in enumerate(recipe.rules) if not rule.selectors and rule.where is None
    ]
    if global_indices:
        index = global_indices[-1]
        return Candidate(base=(recipe.rules[index],), fixed=recipe.rules[index + 1 :])
    advice = target.advise(graph)
    if not target.ladder or not any(hint.cautious for hint in advice.values()):
        return Candidate(fixed=recipe.rules)
    # A rule for float means float32. A dynamic preset leaves the choice of float16 to the planner.
    dynamic = next((x.name for x in target.formats if x.activation.dynamic), FLOAT)
    rules = {}
    for node, hint in advice.items():
        if not (hint.cautious or hint.firm or hint.format == target.ladder[0]):
            format = dynamic if hint.format == FLOAT and not is_op(node, *LAYERS) else hint.format
            name = get_provenance(node).name
            rules[name] = Rule(format, node=name, reason=hint.reason)
    return Candidate(
        (Rule(target.ladder[0], reason=_BASE_REASON), *rules.values()), fixed=recipe.rules
    )
