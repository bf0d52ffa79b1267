"""The files that every server in a comparison is given: one model, and seeded adapters for it."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from polyrank import hub
from polyrank.bench.adapters import RandomAdapters
from polyrank.errors import ConfigError

# An adapter's name is a letter, which gives its rank and targets, and its seed.
USUAL, NARROW, WIDE, SMALL = "a", "n", "w", "s"
_SHAPES = {USUAL: (16, ()), NARROW: (8, ()), WIDE: (256, ()), SMALL: (8, ("q_proj", "v_proj"))}


def names(letter: str, count: int) -> list[str]:
    return [f"{letter}{seed}" for seed in range(count)]


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Another path to write to, so that an interrupted run leaves nothing half made at `path`."""
    draft = path.with_name(f"draft-{path.name}")
    if draft.is_dir():
        shutil.rmtree(draft)
    yield draft
    draft.replace(path)


class Fixtures:
    """What is made from the model is kept in `folder`, for later runs."""

    def __init__(self, source: str, work: Path, pictures: bool) -> None:
        patterns = "*.json", "*.jinja", "*.safetensors", "merges.txt", "tokenizer.model"
        self.model, self.pictures = hub.fetch(source, None, patterns, ConfigError).absolute(), pictures
        if not (self.model / "config.json").is_file():
            raise ConfigError(f"{source} has no config.json")
        self.folder = work / f"{Path(source).name}-{hashlib.sha256(bytes(self.model)).hexdigest()[:8]}"
        (self.folder / "adapters").mkdir(parents=True, exist_ok=True)

    @cached_property
    def _maker(self) -> RandomAdapters:
        return RandomAdapters(str(self.model))

    def adapter(self, name: str) -> Path:
        if not (folder := self.folder / "adapters" / name).exists():
            with written_whole(folder) as draft:
                self._maker.write(draft, int(name[1:]), *_SHAPES[name[0]])
        return folder
