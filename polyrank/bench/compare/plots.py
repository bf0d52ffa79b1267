"""A comparison's plots, as small SVG files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polyrank.bench.compare.comparison import RATE
from polyrank.bench.serving.client import Report

_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "polyrank", "axes.spines.top": False, "axes.spines.right": False}


def _colour(report: Report, peer: str) -> str:
    return f"C{list(report['versions']).index(peer)}"


def _lines(axes: Axes, report: Report, section: str, figure: Callable[[Report], float]) -> None:
    cases = report[section]
    for peer in report["versions"]:
        all_cells = {int(name): case["servers"].get(peer, {}) for name, case in cases.items()}
        cells = {point: cell for point, cell in all_cells.items() if RATE in cell}
        if cells:
            label = peer if len(cells) == len(cases) else f"{peer} (measured to {max(cells):,})"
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


def _memory(figure: Figure, report: Report) -> None:
    axes = figure.subplots()
    cases = report["workloads"]
    width = 0.8 / len(report["versions"])
    for place, peer in enumerate(report["versions"]):
        peaks = [case["servers"].get(peer, {}).get("peak_memory_bytes") for case in cases.values()]
        bars = {index - 0.4 + (place + 0.5) * width: peak / 1e9 for index, peak in enumerate(peaks) if peak}
        if bars:
            drawn = axes.bar(list(bars), list(bars.values()), width, label=peer, color=_colour(report, peer))
            axes.bar_label(drawn, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(cases)), list(cases))
    axes.set_ylabel("Peak resident memory (GB)")
    figure.legend(frameon=False, loc="outside right center")


def draw(folder: Path, report: Report) -> None:
    """Writes each plot for which the report has figures."""
    plots = ("adapters", "adapters", _adapters), ("load", "load", _load), ("memory", "workloads", _memory)
    for name, section, plot in plots:
        if any(RATE in cell for case in report[section].values() for cell in case["servers"].values()):
            with matplotlib.rc_context(_STYLE):
                figure = Figure((7.5, 3.6), layout="constrained")
                plot(figure, report)
                figure.suptitle(f"{report['cores']} cores of {report['cpu']}", fontsize=9)
                figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
