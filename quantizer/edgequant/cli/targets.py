"""The `targets` subcommand."""

import re
from argparse import Namespace

from ..backend.registry import find_entry_points, get_target
from ..errors import EdgequantError
from .output import print_json, print_line


def run_targets(args: Namespace) -> None:
    """List the registered targets, or describe the target `args.name`."""
    if args.name:
        _describe_target(args.name, args.json)
    else:
        _list_targets(args.json)


def _describe_target(name: str, as_json: bool) -> None:
    target = get_target(name)
    ops = sorted(op.removeprefix("aten.") for op in target.by_op)
    if as_json:
        summary = {"name": target.name, "description": target.description}
        print_json(summary | {"presets": list(target.presets), "ops": ops})
        return
    print_line(f"{target.name}: {target.description}")
    print_line(f"Presets: {', '.join(target.presets)}")
    print_line(f"Ops: {', '.join(ops)}")


def _list_targets(as_json: bool) -> None:
    names = sorted(find_entry_points(), key=_pad_numbers)
    entries: dict[str, dict[str, object]] = {}
    for name in names:
        try:
            target = get_target(name)
            entries[name] = {"description": target.description, "presets": list(target.presets)}
            text = f"{target.description} [{', '.join(target.presets)}]"
        except EdgequantError as error:
            entries[name] = {"unavailable": str(error)}
            text = f"unavailable: {error}"
        if not as_json:
            print_line(f"{name:<{max(map(len, names))}}  {text}")
    if as_json:
        print_json(entries)


def _pad_numbers(name: str) -> str:
    """Return a sort key that puts ethos-u55-64 before ethos-u55-128."""
    return re.sub(r"\d+", lambda match: match[0].zfill(8), name)
