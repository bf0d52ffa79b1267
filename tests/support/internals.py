"""The one place where tests reach inside an engine, for what no public method shows or causes."""


def loop_of(engine):
    return engine._loop


def scheduler_of(engine):
    return engine._loop.scheduler


def runner_of(engine):
    return engine._loop.runner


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
    return engine._loop._messages.qsize()


def open_sequences(engine):
    """Unlike `stats`, this counts those that the engine's thread has not seen yet."""
    return len(engine._loop._open)


def steps_in_flight(engine):
    return [step for step, _ in engine._loop._in_flight]


def on_the_engine_s_thread(engine, function):
    engine._loop._messages.put(function)
