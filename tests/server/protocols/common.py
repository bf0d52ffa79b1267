"""What the tests of the protocols share."""

import contextlib
import json
from typing import Literal

from pydantic import BaseModel

from polyrank.errors import UnavailableError
from tests.support.engines import Gate
from tests.support.scripted import saying

HI = [{"role": "user", "content": "Hi"}]
THOUGHT = "<think>\nHm.\n</think>\n\n"
SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["c", "f"]}}, "required": ["unit"]}


class Weather(BaseModel):
    unit: Literal["c", "f"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ROUND = f"{THOUGHT}Wait.\n{call('Weather', unit='c')}\n{call('Weather', unit='f')}"


def events_of(text):
    """Parses a stream of named events."""
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def stages(events):
    """The events' types, without repeats."""
    kinds = [event["type"] for event in events]
    return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]


@contextlib.contextmanager
def held(engine):
    """Holds the engine, so that `interrupt` finds its request running."""
    with saying(engine, "Hello there"), Gate(engine) as gate:
        yield gate


def interrupt(http):
    """Ends every open request with an error, as a server that has run out of time to drain does."""
    (loop,) = {server.get_loop() for server in http.server.servers}
    for reservation in list(http.server.config.app.state.quotas):
        loop.call_soon_threadsafe(reservation.cancel, UnavailableError("The server is shutting down"))
