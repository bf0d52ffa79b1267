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
USUAL = "a"
NARROW = "n"
WIDE = "w"
SMALL = "s"
_SHAPES = {USUAL: (16, ()), NARROW: (8, ()), WIDE: (256, ()), SMALL: (8, ("q_proj", "v_proj"))}


def names(letter: str, count: int) -> list[str]:
    return [f"{letter}{seed}" for seed in range(count)]


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a temporary path that is renamed to `path` at the end, so that an interrupted run leaves nothing half
    made.
    """
    partial = path.with_name(f"draft-{path.name}")
    if partial.is_dir():
        shutil.rmtree(partial)
    yield partial
    partial.replace(path)


class Fixtures:
    """One model and the files made from it, which are kept in `folder` for later runs."""

    def __init__(self, source: str, work: Path, images: bool) -> None:
        patterns = "*.json", "*.jinja", "*.safetensors", "merges.txt", "tokenizer.model"
        self.model = hub.fetch(source, None, patterns, ConfigError).absolute()
        self.images = images
        if not (self.model / "config.json").is_file():
            raise ConfigError(f"{source} has no config.json")
        self.folder = work / f"{Path(source).name}-{hashlib.sha256(bytes(self.model)).hexdigest()[:8]}"
        (self.folder / "adapters").mkdir(parents=True, exist_ok=True)

    @cached_property
    def _maker(self) -> RandomAdapters:
        return RandomAdapters(str(self.model))

    def adapter(self, name: str) -> Path:
        folder = self.folder / "adapters" / name
        if not folder.exists():
            with written_whole(folder) as partial:
                self._maker.write(partial, int(name[1:]), *_SHAPES[name[0]])
        return folder
