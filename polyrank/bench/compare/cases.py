"""The workloads and the points of the sweeps that a comparison can run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from polyrank.bench.compare.fixtures import NARROW, ON_EXPERTS, SMALL, USUAL, VARIED, WIDE, names
from polyrank.bench.serving.workloads import WORKLOADS, Traffic, Workload

ARRIVALS = "arrivals"
SWEEPS = "load", "adapters"
SECTIONS = "workloads", ARRIVALS, *SWEEPS

_WORKLOADS = WORKLOADS | {
    "ranks": WORKLOADS["mixed"],
    "experts": Workload(adapters=8),
    "new-images": replace(WORKLOADS["images"], requests=16),
}
_ADAPTER_SWEEP = Workload(requests=64, prompt_tokens=16, output_tokens=8)
_LOAD_SWEEP = Workload(prompt_tokens=64, output_tokens=16)


@dataclass(frozen=True)
class Case:
    section: str
    name: str  # in a sweep, the number that varies
    workload: Workload | Traffic
    adapters: tuple[str, ...]
    ours_only: bool = False

    @property
    def title(self) -> str:
        """The name of its workload, or of its sweep."""
        return self.section if self.section in SWEEPS else self.name

    @property
    def images(self) -> bool:
        return isinstance(self.workload, Workload) and bool(self.workload.pictures)

    @property
    def longest_sequence(self) -> int:
        if isinstance(self.workload, Traffic):
            return self.workload.prompt_tokens[1] + self.workload.output_tokens[1]
        return self.workload.prompt_tokens + self.workload.output_tokens


def _changed(workload: Workload, changes: Mapping[str, int]) -> Workload:
    return replace(workload, **{name: value for name, value in changes.items() if getattr(workload, name)})


def _workload_case(name: str, changes: Mapping[str, int]) -> Case:
    workload = _changed(_WORKLOADS[name], changes)
    if name == "single":
        workload = replace(workload, adapters=1)
    if name == "new-images":
        workload = replace(workload, pictures=workload.requests)
    adapters = names(ON_EXPERTS if name == "experts" else USUAL, workload.adapters)
    if name == "ranks":
        adapters = names(NARROW, workload.adapters - 1) + names(WIDE, 1)
    return Case("workloads", name, workload, tuple(adapters), ours_only=name == "ranks")


def _arrivals_case(traffic: Traffic, changes: Mapping[str, int]) -> Case:
    """Here a change of length sets the longest, and the shortest keeps its proportion."""

    def scaled(name: str) -> tuple[int, int]:
        shortest, longest = getattr(traffic, name)
        wanted = changes.get(name, longest)
        return max(1, shortest * wanted // longest), wanted

    traffic = replace(
        traffic,
        adapters=changes.get("adapters", traffic.adapters),
        concurrency=changes.get("concurrency", traffic.concurrency),
        prompt_tokens=scaled("prompt_tokens"),
        output_tokens=scaled("output_tokens"),
    )
    return Case(ARRIVALS, ARRIVALS, traffic, tuple(names(VARIED, traffic.adapters)))


def cases_of(
    workloads: Sequence[str],
    users: Sequence[int],
    adapter_counts: Sequence[int],
    changes: Mapping[str, int],
    traffic: Traffic = Traffic(),  # noqa: B008
) -> list[Case]:
    """Returns the cases to run. `traffic` is for the workload `arrivals`.

    `changes` override the workloads' sizes, but never add adapters or images to a workload that has none.
    """
    found = [
        _arrivals_case(traffic, changes) if name == ARRIVALS else _workload_case(name, changes)
        for name in dict.fromkeys(workloads)
    ]
    for count in sorted(set(users)):
        workload = replace(_changed(_LOAD_SWEEP, changes), concurrency=count, requests=2 * count)
        found.append(Case("load", str(count), workload, tuple(names(USUAL, workload.adapters))))
    for count in sorted(set(adapter_counts)):
        workload = _changed(_ADAPTER_SWEEP, changes)
        workload = replace(workload, adapters=count, requests=max(workload.requests, count))  # each one is used
        found.append(Case("adapters", str(count), workload, tuple(names(SMALL, count))))
    return found
