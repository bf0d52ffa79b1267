"""The search for the highest request rate that a server sustains."""

import math
from collections.abc import Callable

_STEPS_PER_DOUBLING = 4  # so each rate is 19% above the one before
LOWEST_RATE = 1 / 32
_HIGHEST_RATE = 1024


def _step_of(rate: float) -> int:
    """Returns the highest step whose rate is at most this one, allowing for a rate that was rounded for print."""
    return math.floor(_STEPS_PER_DOUBLING * math.log2(rate) + 0.1)


def _rate_of(step: int) -> float:
    return float(2 ** (step / _STEPS_PER_DOUBLING))


def highest_rate(sustains: Callable[[float], bool], start: float, lowest: float = LOWEST_RATE) -> float:
    """Returns a rate that is sustained while the next is not, or 0 if not even `lowest` is.

    Every server is tried on the same ladder of rates. The search leaves `start` in strides that double until it has
    both a pass and a failure, and then bisects. So it takes two trials if `start` is right.
    """
    bottom = _step_of(lowest)
    top = _step_of(_HIGHEST_RATE)
    passed = bottom - 1
    failed = top + 1
    step = min(top, _step_of(max(start, lowest)))
    stride = 1
    while failed - passed > 1:
        if sustains(_rate_of(step)):
            passed = step
        else:
            failed = step
        if passed < bottom:
            step = max(bottom, failed - stride)
        elif failed > top:
            step = min(top, passed + stride)
        else:
            step = (passed + failed + 1) // 2  # rounded up, since a failure takes less time than a pass
        stride *= 2
    return _rate_of(passed) if passed >= bottom else 0.0
