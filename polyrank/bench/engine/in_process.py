"""What the benchmarks that start an engine of their own share."""

import secrets
from collections.abc import Mapping

from rich.table import Table

from polyrank.bench.serving.workloads import Workload
from polyrank.core.request import Request, SamplingParams


def fresh_request(prompt_tokens: int, output_tokens: int, adapter: str | None = None) -> Request:
    """Returns a greedy request with a random prompt, which no cache has seen."""
    (prompt,) = Workload(requests=1, prompt_tokens=prompt_tokens).prompts(secrets.randbits(64))
    return Request(
        prompt=prompt, adapter=adapter, params=SamplingParams(max_tokens=output_tokens, temperature=0, ignore_eos=True)
    )


def table(report: Mapping[str, Mapping[str, float]]) -> Table:
    result = Table(show_header=False)
    for part, figures in report.items():
        for name, value in figures.items():
            result.add_row(part, name.replace("_", " "), f"{value:,.5g}")
    return result
