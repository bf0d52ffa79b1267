"""A comparison's ratios, and its tables as Markdown."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polyrank.bench.compare.comparison import RATE
from polyrank.bench.compare.fixtures import written_whole
from polyrank.bench.compare.peers import OURS
from polyrank.bench.serving.client import Report

_OWN_RATIOS = ("mixed", "base"), ("ranks", "mixed"), ("experts", "base")
_MORE_WORK = 1.2  # chat templates differ by a few tokens


def _notes(case: Report, name: str) -> list[str]:
    cell = case["servers"][name]
    ours = case["servers"].get(OURS, {})
    notes = [*cell["notes"], *([cell["failure"]] if "failure" in cell else [])]
    theirs = cell.get("prompt_tokens_per_request")
    own = ours.get("prompt_tokens_per_request")
    if theirs and own and not 1 / _MORE_WORK < theirs / own < _MORE_WORK:
        notes.append(f"not the same work: its prompts have {theirs:.0f} tokens, and Polyrank's {own:.0f}")
    return notes


def ratios(report: Report) -> list[Report]:
    """Returns Polyrank's median throughput as a ratio to the fastest peer's, and between its own workloads.

    A peer that ran without adapters counts like any other, with its note.
    """
    found = []
    own = {}
    for name, case in report["workloads"].items():
        rates = {peer: cell[RATE] for peer, cell in case["servers"].items() if RATE in cell}
        if OURS in rates:
            own[name] = rates.pop(OURS)
        if name in own and rates:
            fastest = max(rates, key=rates.__getitem__)
            ratio = own[name] / rates[fastest]
            found.append({"workload": name, "against": fastest, "ratio": ratio, "notes": _notes(case, fastest)})
    return found + [
        {"workload": name, "against": f"{OURS} on {other}", "ratio": own[name] / own[other], "notes": []}
        for name, other in _OWN_RATIOS
        if {name, other} <= own.keys()
    ]


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    if rows := list(rows):
        yield from ("", f"## {title}", "")
        for row in header, ["---"] * len(header), *rows:
            yield "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in row) + " |"


def _traffic(workload: Report) -> str:
    prompt = (
        f"{workload['pictures']} pictures" if workload["pictures"] else f"{workload['prompt_tokens']} prompt tokens"
    )
    load = f"{workload['requests']} requests, {workload['concurrency']} at a time, {workload['adapters']} adapters"
    return f"{load}, {prompt}, {workload['output_tokens']} output tokens"


def _figures(cell: Report) -> list[str]:
    if RATE not in cell:
        return ["not measured", "", "", "", "", ""]
    times = [cell[name] for name in ("first_token_ms", "between_tokens_ms", "request_ms")]
    peak = cell["peak_memory_bytes"]
    return [
        f"{cell[RATE]:.1f}",
        ", ".join(f"{rate:.1f}" for rate in cell[f"{RATE}_by_run"]),
        *(f"{percentiles['p50']:,.0f} ms" if percentiles else "" for percentiles in times),
        f"{peak / 1e9:.2f} GB" if peak else "unknown",
    ]


def _settings(report: Report) -> Iterator[list[str]]:
    """Yields the rows of the settings table.

    Commands are shown without the port and the folders; the JSON has each in full.
    """
    users: dict[tuple[str, str], list[str]] = {}
    for section in "workloads", "load", "adapters":
        for name, case in report[section].items():
            for peer, cell in case["servers"].items():
                if line := cell.get("settings"):
                    line = re.sub(r"(--lora [^,]+),\S+", r"\1,...", re.sub(r" --port \d+", "", line))
                    line = re.sub(r"(?<=[ =])/\S*/|^/\S*/", "", line)
                    users.setdefault((peer, line), []).append(name if section == "workloads" else f"{section} sweep")
    for (peer, line), names in sorted(users.items()):
        yield [peer, report["versions"][peer], ", ".join(dict.fromkeys(names)), f"`{line}`"]


def markdown(report: Report) -> str:
    lines = [f"# {report['cores']} cores of {report['cpu']}", ""]
    lines.append("Tokens/s are output tokens over a whole run, as the median of the runs shown. Times are medians.")
    rows = (
        [ratio["workload"], ratio["against"], f"{ratio['ratio']:.2f}", "; ".join(ratio["notes"])]
        for ratio in ratios(report)
    )
    lines += _table("Polyrank's throughput as a ratio", ["Workload", "Against", "Ratio", "Notes"], rows)
    figures = ["Server", "Tokens/s", "Runs", "First token", "Between tokens", "Request", "Peak memory", "Notes"]
    sections = {
        "workloads": ("Workloads", "Workload"),
        "load": ("Latency against load", "Users"),
        "adapters": ("Throughput against distinct adapters, of rank 8 on q and v", "Adapters"),
    }
    for section, (title, column) in sections.items():
        rows = (
            [name, peer, *_figures(cell), "; ".join(_notes(case, peer))]
            for name, case in report[section].items()
            for peer, cell in case["servers"].items()
        )
        lines += _table(title, [column, *figures], rows)
        lines += ["", *(f"- {name}: {_traffic(case['workload'])}" for name, case in report[section].items())]
    lines += _table("Settings", ["Server", "Version", "For", "Command"], _settings(report))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n"


def save(folder: Path, report: Report) -> None:
    whole = json.dumps({"ratios": ratios(report), **report}, indent=1) + "\n"
    for name, text in ("results.json", whole), ("results.md", markdown(report)):
        with written_whole(folder / name) as partial:
            partial.write_text(text)
