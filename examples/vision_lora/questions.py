"""What the scorer asks: the held-out digits, or a local copy of MMMU."""

import ast
import io
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet
from digits import QUESTION, split
from PIL import Image

DIGIT_NAMES = "zero one two three four five six seven eight nine".split()


@dataclass(frozen=True)
class Question:
    name: str
    parts: list[str | bytes]  # texts and encoded pictures
    answers: list[str]  # any of them is right
    letters: str = ""  # of its options

    def is_right(self, reply: str) -> bool:
        """The first option's letter in the reply, or else its first number, or else its words."""
        if self.letters:
            letter = re.search(rf"\b[{self.letters}]\b", reply)
            return letter is not None and letter[0] in self.answers
        return any(_says(reply.lower(), answer.lower()) for answer in self.answers)


def _says(reply: str, answer: str) -> bool:
    number = r"-?\d[\d,]*(?:\.\d+)?"
    if not re.fullmatch(number, answer):
        return re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", reply) is not None
    reply = re.sub(rf"\b({'|'.join(DIGIT_NAMES)})\b", lambda name: str(DIGIT_NAMES.index(name[0])), reply)
    said = re.search(number, reply)
    return said is not None and len({round(float(each.replace(",", "")), 2) for each in (said[0], answer)}) == 1


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def digits() -> Iterator[Question]:
    for index, (picture, label) in enumerate(split()[1]):
        yield Question(f"digit-{index}", [_png(picture), QUESTION], [label])


def _from_row(row: dict[str, Any]) -> Question:
    """A picture goes where the text first mentions it, as `<image 1>`. One that it never mentions comes first."""
    options = ast.literal_eval(row["options"])
    letters = string.ascii_uppercase[: len(options)]
    lines = [row["question"], *(f"{letter}. {option}" for letter, option in zip(letters, options, strict=True))]
    lines.append("Answer with the option's letter only." if options else "Answer with one word, number or phrase.")
    pictures = {f"<image {n}>": row[f"image_{n}"]["bytes"] for n in range(1, 8) if row.get(f"image_{n}")}
    parts = [pictures.pop(each, each) for each in re.split(r"(<image \d>)", "\n".join(lines)) if each]
    answers = ast.literal_eval(row["answer"]) if row["answer"].startswith("['") else [row["answer"]]
    return Question(row["id"], [*pictures.values(), *parts], answers, letters)


def mmmu(folder: Path) -> Iterator[Question]:
    """The validation split, from the hub's layout: a folder of Parquet files for each subject."""
    if not (files := sorted(folder.rglob("validation-*.parquet"))):
        raise SystemExit(f"{folder} holds no validation-*.parquet files")
    for file in files:
        yield from map(_from_row, pyarrow.parquet.read_table(file).to_pylist())
