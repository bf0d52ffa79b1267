"""The one place where tests reach inside an engine, for what no public method shows or causes."""

from polyrank.core.engine_core import messages
from polyrank.lora.adapter import Packed


def loop_of(engine):
    return engine._core.core.loop


def scheduler_of(engine):
    return loop_of(engine).scheduler


def runner_of(engine):
    return loop_of(engine).runner


def registry_of(engine):
    return engine._registry


def host_tier_of(engine):
    return engine._adapters.host


def layout_of(engine):
    """The whole model's, even on several ranks."""
    return engine._adapters._layout


def modalities_of(engine):
    return engine._modalities


def unread_messages(engine):
    """How many arrivals, aborts and finished loads the engine's thread has yet to see."""
    return loop_of(engine)._messages.qsize()


def open_sequences(engine):
    """Unlike `stats`, this counts those that the engine's thread has not seen yet."""
    return len(engine._core.outputs)


def steps_in_flight(engine):
    return [step for step, _ in loop_of(engine)._in_flight]


def on_the_engine_s_thread(engine, function):
    loop_of(engine)._messages.put(function)


def core_client_of(engine):
    return engine._core


def _count_kept_adapters():
    return sum(isinstance(value, Packed) for value in list(messages.kept.values()))


def adapters_kept(engine):
    """Counts, in the core's process, the adapters whose weights it keeps."""
    return engine._core._ask("keep", messages.Call(_count_kept_adapters)).result()
