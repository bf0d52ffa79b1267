"""Traffic for the load client."""

import base64
import io
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL import Image

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENS = range(200, 20000)  # ordinary tokens in every vocabulary in use
_IMAGE_SIDE = 512

QUESTION = "What is in this picture?"
UNTILED = {"do_image_splitting": False}

Prompt = str | list[int]


@dataclass(frozen=True)
class ImageSpec:
    url: str


def new_prompt(tokens: int, generator: random.Random) -> list[int]:
    return generator.choices(_TOKENS, k=tokens)


def as_text(prompt: Prompt, tokenizer: "Tokenizer") -> str:
    """Returns the text of token ids. It would be split into a few more tokens than they are, so it is cut to fit."""
    if isinstance(prompt, str):
        return prompt
    ids = tokenizer.encode(tokenizer.decode(prompt), add_special_tokens=False).ids
    return str(tokenizer.decode(ids[: len(prompt)]))


def new_image(side: int, generator: random.Random) -> ImageSpec:
    file = io.BytesIO()
    colours = Image.frombytes("RGB", (32, 32), generator.randbytes(3 * 32 * 32))
    colours.resize((side, side), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return ImageSpec(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")


@dataclass(frozen=True)
class Workload:
    requests: int = 32
    concurrency: int = 16
    adapters: int = 16  # taken in turn; 0 for the base model
    prompt_tokens: int = 128
    output_tokens: int = 64
    pictures: int = 0  # if any, requests ask about this many images in place of sending prompt tokens

    def prompts(self, seed: int) -> list[list[int]]:
        """Returns random prompts as token ids, so that every server computes the same amount."""
        generator = random.Random(seed)
        return [new_prompt(self.prompt_tokens, generator) for _ in range(self.requests)]

    def inputs(self, seed: int) -> list[Prompt | ImageSpec]:
        """Returns a prompt or an image for each request. Requests that share an image follow one another."""
        if not self.pictures:
            return [*self.prompts(seed)]
        generator = random.Random(seed)
        images = [new_image(_IMAGE_SIDE, generator) for _ in range(self.pictures)]
        return [images[index * self.pictures // self.requests] for index in range(self.requests)]

    def warm_up(self) -> "Workload":
        """Returns one request for each user, at full length. So it has every shape of step that this workload has."""
        requests = min(self.requests, self.concurrency)
        return replace(self, requests=requests, pictures=math.ceil(self.pictures * requests / self.requests))


WORKLOADS = {
    "mixed": Workload(),
    "base": Workload(adapters=0),
    "single": Workload(requests=4, concurrency=1, adapters=1),
    "images": Workload(concurrency=8, adapters=8, output_tokens=16, pictures=4),
}


@dataclass(frozen=True)
class Targets:
    """The most seconds that the p95 of each time may be."""

    first_token: float = 5.0
    between_tokens: float = 0.2


@dataclass(frozen=True)
class Arrival:
    due: float  # seconds after the start
    prompt: Prompt
    tokens: int
    adapter: str


def _lengths(count: int, limits: tuple[int, int], generator: random.Random) -> list[int]:
    """Returns evenly spaced quantiles of a log-uniform distribution, shuffled. So every seed asks for the same work."""
    low, high = limits
    lengths = [round(low * (high / low) ** ((index + 0.5) / count)) for index in range(count)]
    generator.shuffle(lengths)
    return lengths


@dataclass(frozen=True)
class Traffic:
    """Poisson arrivals over adapters whose popularity follows Zipf's law, with exponent 1."""

    requests: int = 100  # the fewest at one rate
    seconds: float = 60  # the shortest time over which they arrive
    adapters: int = 64
    prompt_tokens: tuple[int, int] = (32, 1024)
    output_tokens: tuple[int, int] = (16, 256)
    concurrency: int = 32  # the batch slots that a peer is given; the client has no limit
    targets: Targets = Targets()

    def arrivals(self, rate: float, adapters: Sequence[str], seed: int, prompt_seed: int) -> list[Arrival]:
        """Returns the requests for one rate. `prompt_seed` decides the prompts' tokens, and `seed` all the rest.

        Each half of the time has half of the requests, with the same lengths, so a difference in the backlog between
        the halves is the server's doing. Within a half the times are sorted uniform samples, which is a Poisson
        process given its number of arrivals.
        """
        half = math.ceil(max(self.requests, rate * self.seconds) / 2)
        count = 2 * half
        generator = random.Random(seed)
        times = sorted((index // half + generator.random()) * half / rate for index in range(count))
        prompt_lengths = [length for _ in range(2) for length in _lengths(half, self.prompt_tokens, generator)]
        output_lengths = [length for _ in range(2) for length in _lengths(half, self.output_tokens, generator)]
        names = generator.choices(adapters, [1 / (place + 1) for place in range(len(adapters))], k=count)
        prompt_generator = random.Random(prompt_seed)
        prompts = [new_prompt(length, prompt_generator) for length in prompt_lengths]
        return list(map(Arrival, times, prompts, output_lengths, names))
