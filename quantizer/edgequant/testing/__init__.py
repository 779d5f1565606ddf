"""A conformance kit for targets: `test_conformance = conformance(MY_TARGET)` in a pytest file."""

from collections.abc import Callable, Iterable, Mapping

import pytest

from edgequant_annotators import Annotator
from edgequant_annotators.arguments import Op, get_op_name

from ..backend.registry import get_target
from ..scheme import Format, Scheme
from .case import Case
from .examples import Example, constant, find_example

__all__ = ["Case", "cases", "conformance", "constant"]


def cases(
    target: object,
    examples: Mapping[Op, Example] | None = None,
    presets: Iterable[str] | None = None,
) -> list[Case]:
    """Return one case for each op of each annotator, in each preset that treats it differently.

    Args:
        target: A `Target`, or the name of one.
        examples: For each op that the kit cannot call by itself, a function that calls it. Each
            parameter gets a `[1, 8, 6, 6]` tensor, or `[1, 8]` integers below 8 if its name is
            `indices`. The kit knows the built-in ops, and ops that take just one or two tensors.
        presets: The names of the presets to check. By default, all.
    """
    target = get_target(target)
    examples_by_name = {get_op_name(op): example for op, example in (examples or {}).items()}
    formats = [target.presets[name] for name in presets or target.presets]
    all_cases = []
    for name, annotator in target.by_op.items():
        op = annotator.ops[annotator.names.index(name)]
        example = examples_by_name.get(name) or find_example(op)
        for format in _select_formats(annotator, formats):
            all_cases.append(Case(target, annotator, name, format.name, example))
    return all_cases


def _select_formats(annotator: Annotator, formats: list[Format]) -> list[Format]:
    """An op without weights needs only the first format of each static activation scheme."""
    if annotator.has_weight:
        return formats
    format_by_scheme: dict[Scheme, Format] = {}
    for format in formats:
        if not format.activation.dynamic:
            format_by_scheme.setdefault(format.activation, format)
    return list(format_by_scheme.values())


def conformance(
    target: object,
    examples: Mapping[Op, Example] | None = None,
    presets: Iterable[str] | None = None,
) -> Callable[[Case], None]:
    """Return a pytest function that checks each of `cases(target, examples, presets)`."""

    @pytest.mark.parametrize("case", cases(target, examples, presets), ids=str)
    def test_case(case: Case) -> None:
        case.check()

    return test_case
