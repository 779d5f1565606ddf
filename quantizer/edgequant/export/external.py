"""Assigns constants to `.ptd` files beside the program."""

from collections.abc import Callable
from pathlib import PureWindowsPath

from torch.fx import GraphModule

from ..errors import EdgequantError
from ..graph import provenance
from ..graph.nodes import get_constant
from ..passes.qdq import tags

# Returns the stem of the file for a constant's name, or `None` to keep it in the program.
type External = Callable[[str], str | None]


def tag_external_constants(module: GraphModule, external: External) -> None:
    """Tag each constant with the stem that `external` returns for its name in the user's model."""
    all_names: list[str] = []
    is_any_tagged = False
    for node in module.graph.find_nodes(op="get_attr"):
        if get_constant(node) is None:
            continue
        names = provenance.get_parameter_names(node)
        stem = next(filter(None, map(external, names)), None)
        _check_stem(stem)
        provenance.set_external_tag(node, stem and stem.removesuffix(".ptd"))
        all_names += names
        is_any_tagged |= stem is not None
    if not is_any_tagged:
        examples = ", ".join(map(repr, list(dict.fromkeys(all_names))[:8])) or "none"
        raise EdgequantError(
            "`external` returned None for every constant, so there would be no .ptd file. "
            f"The first constants are: {examples}."
        )
    tags.propagate_tags(module)


def _check_stem(stem: object) -> None:
    # A Windows path splits at both kinds of slash.
    if stem is not None and (not isinstance(stem, str) or PureWindowsPath(stem).name != stem):
        raise EdgequantError(f"`external` must return a file stem or None, not {stem!r}.")
