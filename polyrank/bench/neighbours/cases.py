"""What the noisy tenant sends. A case builds its bodies first, and returns the action that is measured."""

import json
import random
import select
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from polyrank.bench.neighbours import fixtures
from polyrank.bench.neighbours.client import Client, encoded
from polyrank.bench.neighbours.quiet import CHAT, COMPLETIONS, image_file, image_part, schema_request
from polyrank.bench.serving.client import BenchError
from polyrank.core.config import EngineConfig
from polyrank.core.frontend.sizes import MOST_MESSAGE_CHARACTERS, MOST_SETTING_CHARACTERS
from polyrank.server.connections import BODY_SECONDS, FIRST_HEAD_SECONDS
from polyrank.server.http import MAX_BODY_BYTES, MAX_BRACKETS, MAX_COMMAS, MAX_MEDIA_BODY_BYTES
from polyrank.server.json_pieces import MOST_MEMBERS
from polyrank.server.schemas import MOST_MESSAGES
from polyrank.structure.options import MOST_GRAMMAR_CHARACTERS, MOST_TOOLS

MIB = 1 << 20
_TOO_LONG = "maximum context length"
_SLACK = 1024  # of a limit, for the rest of the body
_UNREAD_SECONDS = 40

Action = Callable[[], object]


@dataclass(frozen=True)
class Noisy:
    client: Client
    state_dir: Path


@dataclass(frozen=True)
class Case:
    build: Callable[[Noisy], Action]
    budget: int  # by how much the server's memory may grow
    repeats: bool  # whether it is sent again until enough has been measured; if not, only its first time costs much


CASES: dict[str, Case] = {}


def _case(budget: int = 512 * MIB, repeats: bool = True) -> Callable[[Any], Any]:
    def register(build: Callable[[Noisy], Action]) -> Callable[[Noisy], Action]:
        CASES[build.__name__] = Case(build, budget, repeats)
        return build

    return register


def _user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _ids(count: int) -> list[int]:
    return random.Random(count).choices(range(1000, 30000), k=count)


def _new_token() -> int:
    """Starts a prompt that is repeated, or the prefix cache would have it."""
    return random.randrange(1000, 30000)


def _abandoned(client: Client, path: str, bodies: list[bytes], seconds: float) -> None:
    with ExitStack() as stack:
        for body in bodies:
            stack.enter_context(client.sent(path, body))
        time.sleep(seconds)


def _at_once(client: Client, path: str, bodies: list[bytes | None]) -> None:
    with ThreadPoolExecutor(len(bodies)) as threads:
        list(threads.map(partial(client.ask, path), bodies))


def _optional_strings(count: int, stem: str) -> bytes:
    return schema_request({f"{stem}{number}": {"type": "string"} for number in range(count)})


def _slow_schema(stem: str) -> bytes:
    """Its properties are required, since too many optional ones are refused before they cost anything."""
    properties = {f"{stem}{number}": {"type": "string"} for number in range(15_000)}
    return schema_request({"all": {"type": "object", "properties": properties, "required": list(properties)}})


# Requests that are costly far below the limits.


@_case(repeats=False)
def first_grammar(noisy: Noisy) -> Action:
    return partial(noisy.client.ask, COMPLETIONS, _optional_strings(2, "first"))


@_case(repeats=False)
def own_tokenizer(noisy: Noisy) -> Action:
    return partial(noisy.client.ask, CHAT, encoded(model="own-tokenizer", messages=_user("Hi"), max_tokens=8))


@_case(repeats=False)
def own_tokenizer_grammar(noisy: Noisy) -> Action:
    return partial(noisy.client.ask, COMPLETIONS, schema_request({"a": {"type": "string"}}, model="own-grammar"))


@_case()
def optional_strings(noisy: Noisy) -> Action:
    bodies = [_optional_strings(10_000, stem) for stem in "ab"]
    return partial(_abandoned, noisy.client, COMPLETIONS, bodies, 1)


@_case()
def abandoned_schemas(noisy: Noisy) -> Action:
    return partial(_abandoned, noisy.client, COMPLETIONS, [_slow_schema(stem) for stem in "ab"], 2)


@_case()
def streamed_echo(noisy: Noisy) -> Action:
    body = encoded(prompt=_ids(2000), echo=True, logprobs=20, n=16, max_tokens=1, stream=True)
    return partial(noisy.client.ask, COMPLETIONS, body)


@_case(repeats=False)
def unread_stream(noisy: Noisy) -> Action:
    body = encoded(messages=_user("Hi"), n=16, logprobs=True, top_logprobs=20, ignore_eos=True, stream=True)
    return partial(_abandoned, noisy.client, CHAT, [body], _UNREAD_SECONDS)


@_case()
def abandoned_echoes(noisy: Noisy) -> Action:
    def act() -> None:
        prompt = [_new_token(), *[0x80] * 8000]  # each of those decodes to U+FFFD
        _abandoned(noisy.client, COMPLETIONS, [encoded(prompt=prompt, echo=True, max_tokens=1)] * 6, 1)

    return act


@_case()
def detokenize(noisy: Noisy) -> Action:
    return partial(noisy.client.ask, "/detokenize", encoded(tokens=_ids(MAX_COMMAS)))


@_case()
def prompt_of_ids(noisy: Noisy) -> Action:
    return partial(noisy.client.ask, COMPLETIONS, encoded(prompt=_ids(MAX_COMMAS)), _TOO_LONG)


@_case()
def metadata(noisy: Noisy) -> Action:
    entries = {f"{number:022}": "text" for number in range(MOST_MEMBERS)}
    return partial(noisy.client.ask, COMPLETIONS, encoded(prompt="Hi", max_tokens=1, metadata={"all": [entries] * 7}))


@_case()
def metadata_in_one_object(noisy: Noisy) -> Action:
    entries = {f"{number:022}": "text" for number in range(1_900_000)}
    body = encoded(prompt="Hi", max_tokens=1, metadata={"all": entries})
    return partial(noisy.client.ask, COMPLETIONS, body, f"more than {MOST_MEMBERS:,} keys")


@_case()
def image_tokens(noisy: Noisy) -> Action:
    def act() -> None:
        ending = random.randbytes(8)  # so that no cache has them
        parts = [image_part(image + ending) for image in images]
        noisy.client.ask(CHAT, encoded(messages=_user(parts), n=128, max_tokens=1))

    images = [image_file(Image.new("L", (128, 128), shade), "PNG") for shade in range(25)]  # 320 tokens each
    return act


@_case(budget=int(EngineConfig.model_fields["mm_decoding_gb"].default * 2**30), repeats=False)
def large_images(noisy: Noisy) -> Action:
    image = image_file(Image.new("RGBA", (8000, 8000), (9, 99, 199, 128)), "PNG", compress_level=1)
    parts = [image_part(image + bytes([number])) for number in range(4)]
    return partial(_at_once, noisy.client, CHAT, [encoded(messages=_user([part]), max_tokens=1) for part in parts])


@_case(repeats=False)
def silent_sockets(noisy: Noisy) -> Action:
    """The server may open 1,024 files. It must close every socket in its stated time."""
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {noisy.client.key}\r\n"

    def act() -> None:
        deadline = time.monotonic() + max(FIRST_HEAD_SECONDS, BODY_SECONDS) + 10
        with ExitStack() as stack:
            stalled = stack.enter_context(noisy.client.connect())
            stalled.sendall(f"{head}Content-Length: 100\r\n\r\n{{".encode())
            sockets = [stack.enter_context(noisy.client.connect()) for _ in range(1030)]
            for connection in *sockets, stalled:
                ended = select.poll()
                ended.register(connection, select.POLLIN)
                if not ended.poll(1000 * max(0, deadline - time.monotonic())):
                    raise BenchError("A silent connection was left open")
            if b" 408 " not in stalled.recv(100):
                raise BenchError("A stalled body got no 408")

    return act


@_case()
def usage_queries(noisy: Noisy) -> Action:
    fixtures.add_usage_records(noisy.state_dir, "noisy", fixtures.USAGE_RECORDS)
    return partial(_at_once, noisy.client, "/v1/usage", [None] * 20)


# Requests at the stated limits.


@_case()
def largest_body(noisy: Noisy) -> Action:
    body = b'{"prompt":"%s"}' % (b"ab\\n" * ((MAX_BODY_BYTES - _SLACK) // 4))
    return partial(noisy.client.ask, COMPLETIONS, body, _TOO_LONG)


@_case(budget=4 * MAX_MEDIA_BODY_BYTES)
def largest_media_body(noisy: Noisy) -> Action:
    start, end = encoded(messages=_user([{"type": "image_embeds", "image_embeds": "@"}])).split(b"@")
    body = b"".join([start, b"A" * (MAX_MEDIA_BODY_BYTES - _SLACK), end])
    return partial(noisy.client.ask, CHAT, body, "not a whole safetensors")


@_case()
def most_brackets(noisy: Noisy) -> Action:
    body = encoded(prompt="Hi", max_tokens=1, metadata={"all": [{"a": 1, "b": ","}] * (MAX_BRACKETS - 3)})
    return partial(noisy.client.ask, COMPLETIONS, body)


@_case()
def most_messages(noisy: Noisy) -> Action:
    messages = _user("a " * (MOST_MESSAGE_CHARACTERS // MOST_MESSAGES // 2 - 128)) * MOST_MESSAGES
    return partial(noisy.client.ask, "/v1/messages", encoded(model="base", messages=messages, max_tokens=1), _TOO_LONG)


@_case()
def longest_prompt(noisy: Noisy) -> Action:
    def act() -> None:
        noisy.client.ask(COMPLETIONS, encoded(prompt=[_new_token(), *tokens], n=128, max_tokens=1))

    tokens = _ids(fixtures.CONTEXT - 2)
    return act


@_case()
def most_choices(noisy: Noisy) -> Action:
    body = encoded(prompt=[[token] for token in _ids(1024)], max_tokens=4, logprobs=20)
    return partial(noisy.client.ask, COMPLETIONS, body)


@_case()
def most_stops(noisy: Noisy) -> Action:
    stops = [f"{'A' * 1020}{number:04}" for number in range(64)]
    body = encoded(prompt="Hi", n=8, max_tokens=1100, stop=stops, logit_bias={ord("A"): 100}, stream=True)
    return partial(noisy.client.ask, COMPLETIONS, body)


@_case()
def largest_grammar(noisy: Noisy) -> Action:
    def act() -> None:
        grammar = f'start: "{random.random()}" TEXT\nTEXT: /[a-z]+/\n// {"a" * (MOST_GRAMMAR_CHARACTERS - _SLACK)}'
        noisy.client.ask(COMPLETIONS, encoded(prompt="Hi", max_tokens=8, guided_grammar=grammar))

    return act


@_case()
def slowest_grammar(noisy: Noisy) -> Action:
    return partial(noisy.client.ask, COMPLETIONS, _slow_schema("p"), "The grammar cannot be")


@_case()
def most_tools(noisy: Noisy) -> Action:
    description = "a " * (MOST_SETTING_CHARACTERS // MOST_TOOLS // 2 - 512)
    tools = [
        {"type": "function", "name": f"tool{number}", "description": description, "parameters": {"type": "object"}}
        for number in range(MOST_TOOLS)
    ]
    return partial(noisy.client.ask, "/v1/responses", encoded(input="Hi", tools=tools), _TOO_LONG)


@_case()
def echoed_metadata(noisy: Noisy) -> Action:
    entries = {"text": "a" * (MOST_SETTING_CHARACTERS - _SLACK)}
    body = encoded(input="Hi", max_output_tokens=16, metadata=entries, stream=True)
    return partial(noisy.client.ask, "/v1/responses", body)


@_case(budget=1024 * MIB)
def most_tokenized(noisy: Noisy) -> Action:
    body = json.dumps({"prompt": "a " * (MIB // 2 - _SLACK), "return_token_strs": True}).encode()
    return partial(noisy.client.ask, "/tokenize", body)
