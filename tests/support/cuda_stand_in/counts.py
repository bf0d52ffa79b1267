"""What the stand-in has been asked to do in this process. csrc/counters.h describes each counter."""

import contextlib
import ctypes
import itertools
import os

library = ctypes.CDLL(os.environ["LD_PRELOAD"])
library.stand_in_counter_name.restype = ctypes.c_char_p
library.stand_in_counter.restype = ctypes.c_long


def now():
    counts = {}
    for index in itertools.count():
        name = library.stand_in_counter_name(index)
        if name is None:
            break
        counts[name.decode()] = library.stand_in_counter(index)
    return counts


@contextlib.contextmanager
def during():
    """Gives a dictionary that, after the block, holds how far each counter has risen."""
    before = now()
    change = {}
    yield change
    change.update({name: count - before[name] for name, count in now().items()})


def reset_peak():
    library.stand_in_reset_peak()


def devices_with_a_context():
    return [device for device in range(2) if library.stand_in_has_context(device)]
