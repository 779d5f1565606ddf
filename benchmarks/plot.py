"""Draws SQNR against latency, with a panel for each workload."""

import math
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

import flows

_COLUMNS = 3
_MARKERS = "osD^vP"


def draw_tradeoff(
    points: Mapping[str, Mapping[str, tuple[float, float]]], min_sqnr: float, path: Path
) -> None:
    """Write the image to `path`.

    Args:
        points: The latency in milliseconds and the SQNR, by workload and then by flow.
        min_sqnr: The SQNR at which to draw a horizontal line.
        path: The output file.
    """
    rows = math.ceil(len(points) / _COLUMNS)
    figure = Figure((3.2 * _COLUMNS, 2.3 * rows + 0.5), layout="constrained")
    order = list(
        dict.fromkeys(
            f for points_by_flow in points.values() for f in points_by_flow if f != "float"
        )
    )
    legend = {}
    for index, (workload, points_by_flow) in enumerate(points.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, index, title=workload)
        quantized = [flow for flow in points_by_flow if flow != "float"]
        for flow in quantized:
            position, is_stock = order.index(flow), flow in flows.BASELINE_FLOWS
            legend[flow] = axes.scatter(
                *points_by_flow[flow],
                marker=_MARKERS[position % len(_MARKERS)],
                color="grey" if is_stock else f"C{position}",
                label=f"stock {flow}" if is_stock else flow,
            )
        axes.axhline(min_sqnr, color="grey", linewidth=0.5)
        axes.set_xlim(0, 1.1 * max(points_by_flow[flow][0] for flow in quantized))
    figure.supxlabel("Latency, ms")
    figure.supylabel("SQNR, dB")
    figure.legend(handles=list(legend.values()), loc="outside upper center", ncols=6)
    figure.savefig(path)
