"""A comparison's tables, as Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from polyrank.bench.compare.cases import ARRIVALS, SECTIONS, SWEEPS
from polyrank.bench.compare.fixtures import written_whole
from polyrank.bench.compare.ratios import notes, ratios
from polyrank.bench.compare.results import RATE, REQUEST_RATE, as_json, published
from polyrank.bench.serving.client import Report

_TITLES = {
    "workloads": ("Workloads", "Workload"),
    "load": ("Latency against load", "Users"),
    "adapters": ("Throughput against distinct adapters, of rank 8 on q and v", "Adapters"),
}


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    if rows := list(rows):
        yield from ("", f"## {title}", "")
        for row in header, ["---"] * len(header), *rows:
            yield "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in row) + " |"


def _listed(values: Iterable[float], digits: int) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values)


def _ratio_table(report: Report) -> Iterator[str]:
    header = ["Workload", "Server", "Against", "Precisions", "Equal precision", "Ratio", "By round", "Notes"]
    rows = (
        [
            ratio["workload"],
            ratio["server"],
            ratio["against"],
            " / ".join(ratio["precisions"]),
            "yes" if ratio["equal_precision"] else "no",
            f"{ratio['ratio']:.2f}",
            _listed(ratio["ratio_by_run"], 2),
            "; ".join(ratio["notes"]),
        ]
        for ratio in ratios(report)
    )
    return _table("Ratios", header, rows)


def _traffic(workload: Report) -> str:
    prompt = f"{workload['pictures']} images" if workload["pictures"] else f"{workload['prompt_tokens']} prompt tokens"
    load = f"{workload['requests']} requests, {workload['concurrency']} at a time, {workload['adapters']} adapters"
    return f"{load}, {prompt}, {workload['output_tokens']} output tokens"


def _figures(cell: Report) -> list[str]:
    if RATE not in cell:
        return ["not measured", "", "", "", "", ""]
    times = [cell[name] for name in ("first_token_ms", "between_tokens_ms", "request_ms")]
    peak = cell["peak_memory_bytes"]
    return [
        f"{cell[RATE]:.1f}",
        _listed(cell[f"{RATE}_by_run"], 1),
        *(f"{percentiles['p50']:,.0f} ms" if percentiles else "" for percentiles in times),
        f"{peak / 1e9:.2f} GB" if peak else "unknown",
    ]


def _throughput_table(report: Report, section: str) -> Iterator[str]:
    title, column = _TITLES[section]
    figures = ["Tokens/s", "Runs", "First token", "Between tokens", "Request", "Peak memory"]
    rows = (
        [name, server, cell["precision"], *_figures(cell), "; ".join(notes(case, server))]
        for name, case in report[section].items()
        for server, cell in case["servers"].items()
    )
    yield from _table(title, [column, "Server", "Precision", *figures, "Notes"], rows)
    yield ""
    yield from (f"- {name}: {_traffic(case['workload'])}" for name, case in report[section].items())


def _request_rates(cell: Report) -> list[str]:
    if REQUEST_RATE not in cell:
        return ["not measured", ""]
    return [f"{cell[REQUEST_RATE]:.2f}", _listed(cell[f"{REQUEST_RATE}_by_run"], 2)]


def _trial(trial: Report) -> list[str]:
    latencies = (trial.get(name) for name in ("first_token_p95_ms", "between_tokens_p95_ms"))
    return [
        str(trial["seed"]),
        f"{trial['rate']:.2f}",
        f"{trial['sent']} of {trial['requests']}",
        *("" if value is None else f"{value:,.0f} ms" for value in latencies),
        f"{trial['backlog_growth']:.0%}" if "backlog_growth" in trial else "",
        trial["missed"] or "",
    ]


def _arrival_tables(case: Report) -> Iterator[str]:
    cells = case["servers"]
    rows = (
        [server, cell["precision"], *_request_rates(cell), "; ".join(notes(case, server))]
        for server, cell in cells.items()
    )
    yield from _table("Arrivals", ["Server", "Precision", "Requests/s", "Runs", "Notes"], rows)
    traffic = case["workload"]
    targets = traffic["targets"]
    prompts, answers = ("{} to {}".format(*traffic[name]) for name in ("prompt_tokens", "output_tokens"))
    yield ""
    yield f"- Targets, at p95: first token {targets['first_token']:g} s, between tokens {targets['between_tokens']:g} s"
    yield f"- {traffic['adapters']} adapters, {prompts} prompt tokens, {answers} output tokens"
    yield f"- A trial has at least {traffic['requests']} requests, which arrive over at least {traffic['seconds']:g} s"
    header = ["Server", "Seed", "Requests/s", "Sent", "First token, p95", "Between tokens, p95", "Backlog growth"]
    rows = ([server, *_trial(trial)] for server, cell in cells.items() for trial in cell.get("trials", ()))
    yield from _table("Trials of arrivals", [*header, "Missed"], rows)


def _settings_table(report: Report) -> Iterator[str]:
    uses: dict[tuple[str, str], list[str]] = {}
    for section in SECTIONS:
        for name, case in report[section].items():
            for server, cell in case["servers"].items():
                if line := cell.get("settings"):
                    uses.setdefault((server, line), []).append(f"{section} sweep" if section in SWEEPS else name)
    rows = (
        [server, report["versions"][server], ", ".join(dict.fromkeys(names)), f"`{line}`"]
        for (server, line), names in sorted(uses.items())
    )
    return _table("Settings", ["Server", "Version", "For", "Command"], rows)


def markdown(report: Report) -> str:
    lines = [f"# {report['cores']} cores of {report['cpu']}", ""]
    lines += [f"{', '.join(report.get('models', ()))}; {report['software']}; {report['date']}.", ""]
    lines.append("Tokens/s are output tokens over a whole run. Rates are the median of the runs shown, as times are.")
    lines += _ratio_table(report)
    lines += _throughput_table(report, "workloads")
    for case in report[ARRIVALS].values():
        lines += _arrival_tables(case)
    for section in SWEEPS:
        lines += _throughput_table(report, section)
    lines += _settings_table(report)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n"


def save(folder: Path, report: Report) -> None:
    """Writes results.json, and results.md from exactly what that holds."""
    public = published(report)
    whole = as_json(public | {"ratios": published(ratios(public))}) + "\n"
    for name, text in ("results.json", whole), ("results.md", markdown(public)):
        with written_whole(folder / name) as partial:
            partial.write_text(text)
