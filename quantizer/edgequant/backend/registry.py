"""Finds targets through entry points. Listing their names imports none of them."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from ..errors import EdgequantError, create_unknown_name_error, get_first_line
from ..utils.terminal import suppress_upstream_logs

if TYPE_CHECKING:
    from .target import Target

# Each entry is a `Target`, or a function from the entry's name to one.
TARGET_GROUP = "edgequant.targets"
# Each entry is a function from a backend's compile spec to a `Target`. The entry's name is an
# attribute that identifies such a spec.
COMPILE_SPEC_GROUP = "edgequant.compile_specs"


def find_entry_points() -> dict[str, list[EntryPoint]]:
    """Return the entry points that register each target name."""
    entries_by_name: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=TARGET_GROUP):
        entries_by_name.setdefault(entry.name, []).append(entry)
    return entries_by_name


def get_target(target: object) -> Target:
    """Return the `Target` that an argument stands for.

    Args:
        target: A registered name, an Arm compile spec, or a `Target`.

    Raises:
        EdgequantError: If the name is unknown or ambiguous, or its package fails to load.
    """
    from .target import Target  # imports torch

    if isinstance(target, Target):
        return target
    if isinstance(target, str):
        with suppress_upstream_logs():
            return _load_target(target)
    for entry in entry_points(group=COMPILE_SPEC_GROUP):
        if hasattr(target, entry.name):
            return get_target(entry.load()(target))
    raise EdgequantError(
        f"A target is a name, a Target or an Arm compile spec, not a {type(target).__name__}."
    )


@cache
def _load_target(name: str) -> Target:
    from .target import Target

    entries_by_name = find_entry_points()
    entries = entries_by_name.get(name) or entries_by_name.get(name.lower())
    if not entries:
        raise create_unknown_name_error("target", name, entries_by_name)
    packages = [entry.dist.name if entry.dist else entry.value for entry in entries]
    if len(entries) > 1:
        raise EdgequantError(f"Target {name!r} is registered by {' and '.join(packages)}.")
    plugin = f"Target {name!r} ({entries[0].value}, from the package {packages[0]})"
    try:
        loaded = entries[0].load()
        target = loaded(entries[0].name) if callable(loaded) else loaded
    except (Exception, SystemExit) as error:
        if isinstance(error, EdgequantError) and packages == ["edgequant"]:
            raise  # the message already names the missing extra
        raise EdgequantError(f"{plugin} failed to load: {get_first_line(error)}") from error
    if not isinstance(target, Target):
        raise EdgequantError(f"{plugin} is a {type(target).__name__}, not a Target.")
    return target
