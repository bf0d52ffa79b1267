"""The ratios that a comparison's results allow: Polyrank against its peers, and against itself."""

from collections.abc import Iterator

from polyrank.bench.compare.cases import ARRIVALS
from polyrank.bench.compare.peers import OURS
from polyrank.bench.compare.results import RATE, figure_of
from polyrank.bench.precisions import are_comparable, are_equal
from polyrank.bench.serving.client import Report

_OWN_RATIOS = ("mixed", "base"), ("ranks", "mixed"), ("experts", "base")
_MORE_WORK = 1.2  # chat templates differ by a few tokens


def is_ours(server: str) -> bool:
    return server.partition(":")[0] == OURS


def notes(case: Report, server: str) -> list[str]:
    """Returns whatever a reader must know about one server's figure."""
    cell = case["servers"][server]
    found = [*cell["notes"], *([cell["failure"]] if "failure" in cell else [])]
    theirs = cell.get("prompt_tokens_per_request")
    own = case["servers"].get(OURS, {}).get("prompt_tokens_per_request")
    if theirs and own and not 1 / _MORE_WORK < theirs / own < _MORE_WORK:
        found.append(f"not the same work: its prompts have {theirs:.0f} tokens, and Polyrank's {own:.0f}")
    return found


def _ratio(ours: Report, theirs: Report, figure: str) -> Report:
    """Returns the ratio of the medians, and that within each round in which both sides have a figure."""
    rounds = zip(ours[f"{figure}_by_run"], theirs[f"{figure}_by_run"], strict=False)
    return {
        "precisions": [ours["precision"], theirs["precision"]],
        "equal_precision": are_equal(ours["precision"], theirs["precision"]),
        "ratio": ours[figure] / theirs[figure],
        "ratio_by_run": [own / other for own, other in rounds if other],
    }


def _against_others(name: str, case: Report, figure: str) -> Iterator[Report]:
    """Yields each precision of Polyrank against the comparable peers, fastest first, and against its usual one.

    A float precision that is not the usual one is there for equal precision, so it meets only peers at that.
    """
    cells = {server: cell for server, cell in case["servers"].items() if figure in cell}
    rivals = sorted(
        (server for server, cell in cells.items() if not is_ours(server) and cell[figure]),
        key=lambda server: -cells[server][figure],
    )
    for server in filter(is_ours, cells):
        matches = are_comparable if server == OURS else are_equal
        others = [rival for rival in rivals if matches(cells[server]["precision"], cells[rival]["precision"])]
        if server != OURS and cells.get(OURS, {}).get(figure):
            others.append(OURS)
        for other in others:
            sides = {"workload": name, "server": server, "against": other}
            yield sides | _ratio(cells[server], cells[other], figure) | {"notes": notes(case, other)}


def _between_workloads(workloads: Report) -> Iterator[Report]:
    for name, other in _OWN_RATIOS:
        if name not in workloads or other not in workloads:
            continue
        for server, cell in workloads[name]["servers"].items():
            other_cell = workloads[other]["servers"].get(server, {})
            if is_ours(server) and RATE in cell and RATE in other_cell:
                sides = {"workload": name, "server": server, "against": f"{server} on {other}"}
                yield sides | _ratio(cell, other_cell, RATE) | {"notes": []}


def ratios(report: Report) -> list[Report]:
    """Returns every ratio. A peer that ran without adapters counts like any other, with its note."""
    found: list[Report] = []
    for section in "workloads", ARRIVALS:
        for name, case in report[section].items():
            found += _against_others(name, case, figure_of(section))
    return [*found, *_between_workloads(report["workloads"])]
