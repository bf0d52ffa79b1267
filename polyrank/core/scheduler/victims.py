"""Which running sequence gives way when a resource runs out. Its KV stays cached, so little is lost."""

from collections.abc import Callable, Iterable

from polyrank.core.scheduler.sequence import Sequence
from polyrank.fairness import FairQueues

# Leads in service, in prompt tokens at weight 1, from which a tenant that holds more than its share gives way to one
# that already runs something; and from which any tenant gives way to one that holds nothing at all.
GRACE = 256
TIME_SLICE = 4096

Holding = Callable[[list[Sequence]], int]  # how much of one resource these sequences hold


def batch_slots(sequences: list[Sequence]) -> int:
    return len(sequences)


def kv_pages(sequences: list[Sequence]) -> int:
    return sum(len(each.tenancy.lease.pages) for each in sequences if each.tenancy)


def adapters(sequences: list[Sequence]) -> int:
    return len({adapter.digest for each in sequences for adapter in each.plan.adapters})


def by_tenant(running: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups: dict[str, list[Sequence]] = {}
    for sequence in running:
        if not sequence.finish:
            groups.setdefault(sequence.scope.tenant, []).append(sequence)
    return groups


def heaviest(groups: Iterable[list[Sequence]], holding: Holding) -> list[Sequence]:
    return max(groups, key=lambda each: holding(each) / each[-1].scope.weight, default=[])


def giving_way(
    claimant: Sequence, need: int, holding: Holding, running: Iterable[Sequence], queues: FairQueues[Sequence]
) -> Sequence | None:
    """The newest of the tenant that holds most for its weight, if the shares are fairer without it."""
    groups, scope = by_tenant(running), claimant.scope
    own = holding(groups.pop(scope.tenant, []))
    others = heaviest(groups.values(), holding)
    if not (victim := next((each for each in reversed(others) if holding([each])), None)) or not victim.tenancy:
        return None
    lead = queues.served(victim.scope.tenant) - queues.served(scope.tenant)
    left = holding([each for each in others if each is not victim]) / victim.scope.weight
    if left >= (own + need) / scope.weight and lead >= (GRACE if own else 0):
        return victim
    return victim if not own and lead >= TIME_SLICE and victim.tenancy.has_drawn else None
