"""The HTML view of a report: the geometry of its charts, and the rendering of `page.html`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from ..utils.formatting import format_size
from .model import OpReport, ReportData

# The size of a full-width chart, in SVG units.
_WIDTH, _HEIGHT = 1000, 130
# The width of a chart that shares its row with another.
_HALF_WIDTH = 490
_MAX_BARS = 10
_MIN_AXIS_DB, _MAX_AXIS_DB = 30.0, 60.0


@dataclass(frozen=True)
class _Mark:
    """A shape for the op at `index`. The chart gives the meaning of `values`."""

    index: int
    op: OpReport
    x: float
    values: tuple[float, ...]


def render_page(report: ReportData) -> str:
    """Return the report as one HTML page."""
    ops = report.ops
    op_width = _WIDTH / max(len(ops), 1)
    sqnr_values = [op.sqnr for op in ops if op.sqnr is not None] + [x.sqnr for x in report.trials]
    axis_db = 10 * math.ceil(min(max([_MIN_AXIS_DB, *sqnr_values]), _MAX_AXIS_DB) / 10)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["size"] = format_size
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        report=report,
        width=_WIDTH,
        half_width=_HALF_WIDTH,
        height=_HEIGHT,
        op_width=round(op_width, 2),
        ticks={level: _to_y(level, axis_db) for level in range(0, axis_db + 1, 10)},
        min_sqnr_y=None if report.min_sqnr is None else _to_y(report.min_sqnr, axis_db),
        sqnr_points=[
            _Mark(index, op, round((index + 0.5) * op_width, 1), (_to_y(op.sqnr, axis_db),))
            for index, op in enumerate(ops)
            if op.sqnr is not None
        ],
        range_bars=list(_create_range_bars(ops)),
        error_bars=_create_ranking(ops, lambda op: (op.error_share,)),
        size_bars=_create_ranking(ops, lambda op: (op.float_bytes, op.stored_bytes)),
        cost_bars=_create_ranking(ops, lambda op: (op.cost or 0.0,)),
        total_cost=sum(op.cost or 0.0 for op in ops),
        trial_points=_create_trial_points(report, axis_db),
        partitions=list(_create_partitions(ops, op_width)),
    )


def _to_y(sqnr: float, axis_db: float) -> float:
    fraction = 0.0 if math.isnan(sqnr) else min(max(sqnr / axis_db, 0), 1)
    return round(_HEIGHT * (1 - fraction), 1)


def _create_range_bars(ops: Sequence[OpReport]) -> Iterator[_Mark]:
    """Yield the top and height of each op's observed range, then of its quantized range."""
    ranges = [
        (index, op, (*op.observed_range, *op.quantized_range))
        for index, op in enumerate(ops)
        if op.observed_range and op.quantized_range
    ]
    for position, (index, op, bounds) in enumerate(ranges):
        abs_max = max(map(abs, bounds)) or 1.0
        low, high, quantized_low, quantized_high = (_HEIGHT / 2 * x / abs_max for x in bounds)
        observed_box = (_HEIGHT / 2 - high, high - low)
        quantized_box = (_HEIGHT / 2 - quantized_high, quantized_high - quantized_low)
        values = tuple(round(value, 1) for value in (*observed_box, *quantized_box))
        yield _Mark(index, op, round(position * _WIDTH / len(ranges), 2), values)


def _create_ranking(
    ops: Sequence[OpReport], get_values: Callable[[OpReport], tuple[float, ...]]
) -> list[_Mark]:
    """Return the ops with the largest first value, with values as fractions of the maximum."""
    ranked = sorted(enumerate(ops), key=lambda item: -get_values(item[1])[0])[:_MAX_BARS]
    maximum = max((get_values(op)[0] for op in ops), default=0.0)
    return [
        _Mark(index, op, 0, tuple(value / maximum for value in get_values(op)))
        for index, op in ranked
        if get_values(op)[0] > 0
    ]


def _create_trial_points(report: ReportData, axis_db: float) -> list[tuple[float, float]]:
    """Return the position of each trial, on a cost axis from 0 to the largest cost."""
    max_cost = max((trial.cost for trial in report.trials), default=0.0) or 1.0
    return [
        (round(_HALF_WIDTH * trial.cost / max_cost, 1), _to_y(trial.sqnr, axis_db))
        for trial in report.trials
    ]


def _create_partitions(ops: Sequence[OpReport], op_width: float) -> Iterator[_Mark]:
    """Yield the width and op count of each run of ops with the same `runs_on`."""
    lowered_ops = [(index, op) for index, op in enumerate(ops) if op.runs_on]
    for _, items in itertools.groupby(lowered_ops, lambda item: item[1].runs_on):
        indices = [index for index, _ in items]
        first, last = indices[0], indices[-1]
        width = round((last + 1 - first) * op_width, 2)
        yield _Mark(first, ops[first], round(first * op_width, 2), (width, len(indices)))
