"""Exception and warning types, and helpers that format their messages."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_NAMES = 16
_MAX_LINES_PER_CAUSE = 30


class EdgequantError(ValueError):
    """An error that the caller can fix. The message names the cause."""


class AccuracyError(EdgequantError):
    """The quantized model's error is too large to return the model."""


class AccuracyWarning(UserWarning):
    """The quantized model's error is larger than requested."""


def create_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> EdgequantError:
    """Return the error for a name that matches nothing, with the most similar known names.

    Args:
        kind: What the name denotes, as in "target".
        name: The unknown name.
        known: The valid names.
    """
    names = sorted(set(known) - {""})
    if suggestion := format_suggestion(name, names):
        return EdgequantError(f"Unknown {kind} {name!r}.{suggestion}")
    listed = _quote_names(names[:_MAX_LISTED_NAMES])
    ellipsis = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return EdgequantError(f"Unknown {kind} {name!r}. Known: {listed}{ellipsis}.")


def format_suggestion(name: object, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the `known` names similar to `name`, or "" if none is."""
    matches = difflib.get_close_matches(str(name), list(known), cutoff=0.5)
    return f" Did you mean {_quote_names(matches)}?" if matches else ""


def get_first_line(error: BaseException) -> str:
    """Return the first line of another library's error, or its type if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def format_cause_chain(error: BaseException) -> str:
    """Return the type and message of `error` and of each of its causes, outermost first."""
    chain = [error]
    while True:
        last = chain[-1]
        cause = last.__cause__ if last.__suppress_context__ else last.__context__
        if cause is None or cause in chain:
            return "\nCaused by ".join(map(_format_exception, chain))
        chain.append(cause)


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _format_exception(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    if len(lines) > _MAX_LINES_PER_CAUSE:
        # Some messages contain a whole graph, before or after the reason.
        half = _MAX_LINES_PER_CAUSE // 2
        lines[half:-half] = ["..."]
    return f"{type(error).__name__}: " + "\n".join(lines)


def _quote_names(names: list[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
