"""Recipes: ordered lists of rules that assign formats to ops. The last matching rule wins."""

import fnmatch
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict, Unpack

from torch.fx import Graph, Node

from edgequant_annotators import movement
from edgequant_annotators.arguments import Op, get_op_name

from ..errors import EdgequantError, create_unknown_name_error, format_suggestion
from ..graph.nodes import get_consumers, get_short_op_name, is_op, iterate_ops
from ..graph.provenance import get_module_stack, get_provenance
from ..scheme import Format
from ..utils.files import PathLike, translate_read_errors, write_files
from . import recipe_file

FLOAT = "float"
SELECTORS = ("module", "module_type", "op", "node", "io", "method")

type RecipeLike = Recipe | Format | PathLike | None
# For each selector, the names that it can match in one graph.
type SelectorIndex = dict[str, set[str]]

_RESHAPE_OPS = (*movement.view.ops, *movement.permute.ops)


def index_selectors(graph: Graph) -> SelectorIndex:
    """Return the names that each selector can match in `graph`."""
    nodes = list(iterate_ops(graph))
    return {
        selector: {name for node in nodes for name in _get_selector_names(node, selector)}
        for selector in SELECTORS
    }


def _get_selector_names(node: Node, selector: str) -> set[str]:
    """Return the names by which `selector` matches `node`."""
    names: set[str] = set()
    match selector:
        case "module":
            for path, _ in get_module_stack(node):
                names.update(itertools.accumulate(path.split("."), "{}.{}".format))
        case "module_type":
            for _, type_name in get_module_stack(node):
                names.update((type_name, type_name.rpartition(".")[2]))
        case "op":
            names.update((get_provenance(node).op, get_short_op_name(node)))
        case "node":
            names.add(get_provenance(node).name)
        case "method":  # `Recipe.select_method` resolves the names of several methods
            names.add("forward")
        case "io":
            if _consumes_graph_input(node):
                names.add("inputs")
            if _produces_graph_output(node):
                names.add("outputs")
    return names


def _consumes_graph_input(node: Node) -> bool:
    return any(
        x.op == "placeholder" or (is_op(x, *_RESHAPE_OPS) and _consumes_graph_input(x))
        for x in node.all_input_nodes
    )


def _produces_graph_output(node: Node) -> bool:
    return any(
        x.op == "output" or (is_op(x, *_RESHAPE_OPS) and _produces_graph_output(x))
        for x in get_consumers(node)
    )


def _matches_any(names: set[str], pattern: str) -> bool:
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)


@dataclass(frozen=True)
class Rule:
    """Assigns `format` to the ops that match every selector; without selectors, to all ops.

    Each string selector may be a glob.

    Args:
        format: A preset's name, "float", or a `Format`.
        module: A module's path. It also matches the module's submodules.
        module_type: A module class, or its short or qualified name.
        op: An ATen op, or its name.
        node: One op's name, as the report shows it.
        io: "inputs" or "outputs", for the ops adjacent to the model's inputs or outputs.
        method: The name of a method, in a program that has several.
        where: A predicate on the `torch.fx.Node`.
        optional: Whether a selector may match no op, which is otherwise an error.
    """

    format: str | Format
    module: str | None = field(default=None, kw_only=True)
    module_type: str | type | None = field(default=None, kw_only=True)
    op: str | Op | None = field(default=None, kw_only=True)
    node: str | None = field(default=None, kw_only=True)
    io: str | None = field(default=None, kw_only=True)
    method: str | None = field(default=None, kw_only=True)
    where: Callable[[Node], bool] | None = field(default=None, kw_only=True)
    optional: bool = field(default=False, kw_only=True)
    # What the report gives as the reason for the format, in place of the rule. It is not saved.
    reason: str | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.module_type, type):
            type_name = f"{self.module_type.__module__}.{self.module_type.__qualname__}"
            object.__setattr__(self, "module_type", type_name)
        if self.op is not None:
            object.__setattr__(self, "op", get_op_name(self.op).removeprefix("aten."))

    @property
    def selectors(self) -> dict[str, str]:
        """The pattern of each selector that is set, by its key in a recipe file."""
        patterns = {
            "module": self.module,
            "module_type": self.module_type,
            "op": self.op,
            "node": self.node,
            "io": self.io,
            "method": self.method,
        }
        return {key: str(pattern) for key, pattern in patterns.items() if pattern is not None}

    @property
    def names_ops(self) -> bool:
        """Whether the rule selects individual ops, rather than a part of the model."""
        return self.op is not None or self.node is not None

    def matches_node(self, node: Node) -> bool:
        """Return whether `node` matches every selector and the predicate."""
        for selector, pattern in self.selectors.items():
            if not _matches_any(_get_selector_names(node, selector), pattern):
                return False
        return self.where is None or self.where(node)

    def __str__(self) -> str:
        conditions = [f"{selector}={pattern!r}" for selector, pattern in self.selectors.items()]
        if self.where:
            conditions.append("a predicate")
        return ", ".join(conditions) or "all ops"


class _RuleOptions(TypedDict, total=False):
    module: str | None
    module_type: str | type | None
    op: str | Op | None
    node: str | None
    io: str | None
    method: str | None
    where: Callable[[Node], bool] | None
    optional: bool


@dataclass(frozen=True, init=False)
class Recipe:
    """Rules in order. The target chooses the format of an op that no rule matches.

    Args:
        *rules: The rules. A format or a preset's name stands for a rule for all ops.
    """

    rules: tuple[Rule, ...]

    def __init__(self, *rules: Rule | str | Format) -> None:
        normalized = tuple(rule if isinstance(rule, Rule) else Rule(rule) for rule in rules)
        object.__setattr__(self, "rules", normalized)

    @classmethod
    def of(cls, recipe: RecipeLike) -> Recipe:
        """Return the recipe for a preset's name, a `Format`, a TOML file's path or `None`."""
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, str) and not recipe.lower().endswith(".toml"):
            return cls(recipe.lower())
        if isinstance(recipe, str | os.PathLike):
            return cls.load(recipe)
        if isinstance(recipe, Format):
            return cls(recipe)
        if recipe is None:
            return cls()
        type_name = type(recipe).__name__
        raise EdgequantError(f"recipe must be a preset, a Recipe or a path, not a {type_name}.")

    @classmethod
    def load(cls, path: PathLike) -> Recipe:
        """Read the TOML file at `path`."""
        with translate_read_errors(Path(path), "TOML in UTF-8"):
            return cls.from_toml(Path(path).read_text("utf-8-sig"))

    @classmethod
    def from_toml(cls, text: str) -> Recipe:
        """Parse the text of a recipe file."""
        return cls(*map(_create_rule, recipe_file.parse_recipe(text).rule))

    def save(self, path: PathLike) -> None:
        """Write a TOML file to `path`, which `load` reads back as an equal recipe."""
        write_files({Path(path): self.to_toml().encode()})

    def to_toml(self) -> str:
        """Return the text of the recipe's file."""
        return recipe_file.format_recipe([_serialize_rule(rule) for rule in self.rules])

    def set(self, format: str | Format, **selectors: Unpack[_RuleOptions]) -> Recipe:
        """Return this recipe with `Rule(format, **selectors)` appended."""
        return Recipe(*self.rules, Rule(format, **selectors))

    def select_method(self, name: str) -> Recipe:
        """Return the rules that apply to the method `name`, as a recipe for its graph alone."""
        rules = (rule for rule in self.rules if _matches_any({name}, rule.method or "*"))
        return Recipe(
            *(
                replace(rule, method=rule.method and "*", optional=True) if rule.selectors else rule
                for rule in rules
            )
        )

    def get_rule(self, node: Node) -> Rule | None:
        """Return the last rule that matches `node`, or `None`."""
        by_name = self._indices_by_node_name
        indices = sorted((*by_name.get(None, ()), *by_name.get(get_provenance(node).name, ())))
        rules = (self.rules[index] for index in reversed(indices))
        return next((rule for rule in rules if rule.matches_node(node)), None)

    @cached_property
    def _indices_by_node_name(self) -> dict[str | None, list[int]]:
        """A search adds a rule for each node. Rules that may match any node are under `None`."""
        indices: dict[str | None, list[int]] = {}
        for index, rule in enumerate(self.rules):
            name = rule.node if rule.node and rule.node.isidentifier() else None
            indices.setdefault(name, []).append(index)
        return indices

    def check_formats(self, known: Iterable[str]) -> None:
        """Raise if a rule names a format that is neither "float" nor one of the presets `known`."""
        names = [*known, FLOAT]
        for rule in self.rules:
            if isinstance(rule.format, str) and rule.format not in names:
                raise EdgequantError(
                    f"Unknown preset {rule.format!r}.{format_suggestion(rule.format, names)} "
                    f"On this target a rule's 'format' is one of: {', '.join(names)}."
                )

    def check_selectors(self, known: SelectorIndex) -> None:
        """Raise if a selector of a rule that is not optional matches no name in `known`."""
        for rule in self.rules:
            for selector, pattern in rule.selectors.items():
                if not rule.optional and not _matches_any(known[selector], pattern):
                    kind = selector.replace("_", " ")
                    raise create_unknown_name_error(kind, pattern, known[selector])


def _create_rule(table: recipe_file.RuleTable) -> Rule:
    return Rule(
        table.format if isinstance(table.format, str) else table.format.to_format(),
        module=table.module,
        module_type=table.module_type,
        op=table.op,
        node=table.node,
        io=table.io,
        method=table.method,
        optional=table.optional,
    )


def _serialize_rule(rule: Rule) -> dict[str, object]:
    if rule.where:
        raise EdgequantError("A rule with a Python predicate (`where`) cannot be saved.")
    format = recipe_file.serialize_format(rule.format)
    return {"format": format, **rule.selectors, "optional": rule.optional}
