"""The UCI optical handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0), as scikit-learn ships them."""

import random

from PIL import Image
from sklearn.datasets import load_digits

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Which digit is this? Answer with one digit."
UNTILED = {"do_image_splitting": False}

Labelled = list[tuple[Image.Image, str]]


def split() -> tuple[Labelled, Labelled]:
    """Pictures to train on and pictures held out: the two halves of the set, each shuffled."""
    digits = load_digits()
    labelled = [
        (Image.fromarray((255 - cells * 255 / 16).astype("uint8")).convert("RGB"), str(label))
        for cells, label in zip(digits.images, digits.target, strict=True)
    ]
    halves = labelled[: len(labelled) // 2], labelled[len(labelled) // 2 :]
    for half in halves:
        random.Random(0).shuffle(half)
    return halves
