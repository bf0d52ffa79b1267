"""A comparison's plots, as small SVG files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polyrank.bench.compare.cases import ARRIVALS
from polyrank.bench.compare.results import RATE, REQUEST_RATE, figure_of
from polyrank.bench.serving.client import Report

_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "polyrank", "axes.spines.top": False, "axes.spines.right": False}


def _colour(report: Report, peer: str) -> str:
    return f"C{list(report['versions']).index(peer)}"


def _label(peer: str, cell: Report) -> str:
    return f"{peer.partition(':')[0]}, {cell['precision']}"


def _lines(axes: Axes, report: Report, section: str, figure: Callable[[Report], float]) -> None:
    cases = report[section]
    for peer in report["versions"]:
        all_cells = {int(name): case["servers"].get(peer, {}) for name, case in cases.items()}
        cells = {point: cell for point, cell in all_cells.items() if RATE in cell}
        if cells:
            label = _label(peer, cells[max(cells)])
            if len(cells) < len(cases):
                label += f" (measured to {max(cells):,})"
            axes.plot(list(cells), [*map(figure, cells.values())], "o-", label=label, color=_colour(report, peer))
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    axes.set_xticks([*map(int, cases)], [f"{int(name):,}" for name in cases])
    axes.set_xticks([], minor=True)
    axes.grid(axis="y", alpha=0.3)


def _adapters(figure: Figure, report: Report) -> None:
    axes = figure.subplots()
    _lines(axes, report, "adapters", lambda cell: cell[RATE])
    axes.set(xlabel="Distinct adapters in the run", ylabel="Output tokens/s", ylim=(0, None))
    axes.legend(frameon=False)


def _load(figure: Figure, report: Report) -> None:
    first, whole = figure.subplots(1, 2)
    _lines(first, report, "load", lambda cell: cell["first_token_ms"]["p50"] / 1000)
    _lines(whole, report, "load", lambda cell: cell["request_ms"]["p50"] / 1000)
    for axes, label in (first, "First token"), (whole, "Whole request"):
        axes.set(xlabel="Requests at a time", ylabel=f"{label}, median (s)", ylim=(0, None))
    first.legend(frameon=False)


def _bars(axes: Axes, report: Report, case: Report, key: str, unit: float = 1) -> None:
    """Draws a bar for each server of one case, with the range of its runs where they are given."""
    cells = {peer: cell for peer, cell in case["servers"].items() if cell.get(key) is not None}
    for place, (peer, cell) in enumerate(cells.items()):
        value = cell[key] / unit
        runs = cell.get(f"{key}_by_run", [value])
        spread = [[max(0, value - min(runs))], [max(0, max(runs) - value)]]
        bar = axes.barh(place, value, xerr=spread, color=_colour(report, peer))
        axes.bar_label(bar, [f"{value:.0f}" if value >= 100 else f"{value:.3g}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(cells)), [_label(peer, cell) for peer, cell in cells.items()], fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.15)


def _by_workload(figure: Figure, report: Report, key: str, label: str, unit: float = 1) -> None:
    cases = report["workloads"]
    heights = [len(case["servers"]) + 1 for case in cases.values()]
    figure.set_figheight(1 + 0.25 * sum(heights))
    panels = figure.subplots(len(cases), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, case) in zip(panels, cases.items(), strict=True):
        _bars(axes, report, case, key, unit)
        axes.set_title(name, loc="left", fontsize=10)
    panels[-1].set_xlabel(label)


def _throughput(figure: Figure, report: Report) -> None:
    _by_workload(figure, report, RATE, "Output tokens/s: the median and range of the runs")


def _memory(figure: Figure, report: Report) -> None:
    _by_workload(figure, report, "peak_memory_bytes", "Peak resident memory (GB)", unit=1e9)


def _arrivals(figure: Figure, report: Report) -> None:
    case = report[ARRIVALS][ARRIVALS]
    figure.set_figheight(1.2 + 0.3 * len(case["servers"]))
    axes = figure.subplots()
    _bars(axes, report, case, REQUEST_RATE)
    targets = case["workload"]["targets"]
    limits = f"{targets['first_token']:g} s to the first token and {targets['between_tokens']:g} s between tokens"
    axes.set_xlabel(f"Requests/s within {limits}, at p95")


_PLOTS = {
    "throughput": ("workloads", _throughput),
    "memory": ("workloads", _memory),
    "arrivals": (ARRIVALS, _arrivals),
    "adapters": ("adapters", _adapters),
    "load": ("load", _load),
}


def draw(folder: Path, report: Report) -> None:
    """Writes each plot for which the report has figures."""
    for name, (section, plot) in _PLOTS.items():
        if any(figure_of(section) in cell for case in report[section].values() for cell in case["servers"].values()):
            with matplotlib.rc_context(_STYLE):
                figure = Figure((7.5, 3.6), layout="constrained")
                plot(figure, report)
                figure.suptitle(f"{report['cores']} cores of {report['cpu']}", fontsize=9)
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
