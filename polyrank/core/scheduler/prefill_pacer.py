"""Keeps one tenant's long prompts from taking most of the time from other tenants' answers.

A step with a chunk of a prompt takes many times as long as one that only decodes, and every answer waits for it. Shares
of a step's tokens cannot help, since an answer needs only one. So such a prompt sits some steps out.
"""

from collections.abc import Collection

from polyrank.core.scheduler.output import SchedulerOutput
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState

REST = 2  # seconds of steps without prompts, for each second of prompts
BURST_SECONDS = 0.1  # by which prompts may be ahead of their share, so that a short one never waits
_MOST_OWED_STEPS = 2  # as many as may be in flight. Time that nobody else wanted is not owed


class PrefillPacer:
    """Gives a tenant's prompts a third of the time while no other tenant has prompts, but another is decoding.

    A tenant that outweighs the others gets more. If several have prompts, their service decides, and none waits here.
    """

    def __init__(self) -> None:
        self._tenant: str | None = None  # the last that was alone in having prompts
        self._debt = 0.0  # the seconds by which its prompts are ahead of their share
        self._rest: float = REST  # less, if it outweighs the others
        self._decode_seconds = 0.0  # that the last step without prompts took

    def must_wait(self, scheduler: SchedulerState, prefilling: Collection[Sequence]) -> bool:
        """Whether a step that has its decoding sequences is to get no chunk of a prompt."""
        queued = scheduler.waiting.all.queues
        if len(queued) > 1:
            return False
        tenants = {*queued, *(sequence.scope.tenant for sequence in prefilling)}
        if len(tenants) != 1:
            return False
        (tenant,) = tenants
        if tenant != self._tenant:
            self._tenant = tenant
            self._debt = 0.0
        if self._debt <= BURST_SECONDS:
            return False
        heaviest = max((batch.weight for name, batch in scheduler.tenants.items() if name != tenant), default=0.0)
        if heaviest:
            sequence = next(iter(prefilling or queued[tenant]))
            self._rest = REST * min(1.0, heaviest / sequence.scope.weight)
        return heaviest > 0

    def count(self, step: SchedulerOutput, seconds: float) -> None:
        """Takes the time of a step that has ended."""
        if step.has_prompts:
            cost = max(0.0, seconds - self._decode_seconds)
            self._debt = min(self._debt + cost, BURST_SECONDS + _MOST_OWED_STEPS * cost)
        else:
            self._debt = max(0.0, self._debt - seconds / self._rest)
            self._decode_seconds = seconds
