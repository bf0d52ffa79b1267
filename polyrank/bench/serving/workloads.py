"""Traffic for the load client."""

import base64
import io
import random
from dataclasses import dataclass

from PIL import Image

_TOKENS = range(200, 20000)  # ordinary tokens in every vocabulary in use
_IMAGE_SIDE = 512

QUESTION = "What is in this picture?"
UNTILED = {"do_image_splitting": False}

Prompt = str | list[int]


@dataclass(frozen=True)
class ImageSpec:
    url: str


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
        return [generator.choices(_TOKENS, k=self.prompt_tokens) for _ in range(self.requests)]

    def inputs(self, seed: int) -> list[Prompt | ImageSpec]:
        """Returns a prompt or an image for each request. Requests that share an image follow one another."""
        if not self.pictures:
            return [*self.prompts(seed)]
        generator = random.Random(seed)
        images = [new_image(_IMAGE_SIDE, generator) for _ in range(self.pictures)]
        return [images[index * self.pictures // self.requests] for index in range(self.requests)]


WORKLOADS = {
    "mixed": Workload(),
    "base": Workload(adapters=0),
    "single": Workload(requests=4, concurrency=1, adapters=1),
    "images": Workload(concurrency=8, adapters=8, output_tokens=16, pictures=4),
}
