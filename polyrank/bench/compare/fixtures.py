"""The files that every server in a comparison is given: one model, and seeded adapters for it."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from polyrank import hub
from polyrank.bench.adapters import EXPERT_WRAPPERS, EXPERTS, RandomAdapters
from polyrank.bench.precisions import INT4, MODEL_FILES, write_int4
from polyrank.bench.serving.client import BenchError
from polyrank.errors import ConfigError
from polyrank.lora.peft.sources import WEIGHTS

_PEFT_PREFIX = "base_model.model."

# An adapter's name is a letter, which gives its rank and targets, and its seed.
USUAL = "a"
NARROW = "n"
WIDE = "w"
SMALL = "s"
ON_EXPERTS = "e"
VARIED = "r"
_VARIED_RANKS = 8, 16, 32, 64  # in turn, so that popularity does not go with rank
_SHAPES = {
    USUAL: (16, ()),
    NARROW: (8, ()),
    WIDE: (256, ()),
    SMALL: (8, ("q_proj", "v_proj")),
    ON_EXPERTS: (8, ("q_proj", "k_proj", "v_proj", "o_proj", EXPERTS)),
}


def shape_of(name: str) -> tuple[int, tuple[str, ...]]:
    """Returns an adapter's rank and its targets, which are empty if it is on every projection."""
    if name.startswith(VARIED):
        return _VARIED_RANKS[int(name[1:]) % len(_VARIED_RANKS)], ()
    return _SHAPES[name[0]]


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
        self.model = hub.fetch(source, None, MODEL_FILES, ConfigError).absolute()
        self.images = images
        if not (self.model / "config.json").is_file():
            raise ConfigError(f"{source} has no config.json")
        self.folder = work / f"{Path(source).name}-{hashlib.sha256(bytes(self.model)).hexdigest()[:8]}"
        (self.folder / "adapters").mkdir(parents=True, exist_ok=True)

    @cached_property
    def _maker(self) -> RandomAdapters:
        return RandomAdapters(str(self.model))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.model / "tokenizer.json"))

    def adapter(self, name: str) -> Path:
        folder = self.folder / "adapters" / name
        if not folder.exists():
            with written_whole(folder) as partial:
                self._maker.write(partial, int(name[1:]), *shape_of(name))
        return folder

    def int4_model(self) -> Path:
        folder = self.folder / INT4
        if not folder.exists():
            with written_whole(folder) as partial:
                write_int4(self.model, partial)
        return folder

    def with_stacked_experts(self, name: str) -> Path:
        """Returns the same adapter with its experts as 3-D tensors, which are named after the checkpoint's."""
        if not name.startswith(ON_EXPERTS):
            return self.adapter(name)
        folder = self.folder / "stacked-adapters" / name
        if not folder.exists():
            with written_whole(folder) as partial:
                shutil.copytree(self.adapter(name), partial)
                save_file(self._stacked(load_file(partial / WEIGHTS), rank=_SHAPES[ON_EXPERTS][0]), partial / "stacked")
                (partial / "stacked").replace(partial / WEIGHTS)
        return folder

    def _stacked(self, tensors: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
        suffixes = tuple(f".{wrapper}.lora_A.weight" for wrapper in EXPERT_WRAPPERS.values())
        for key in [key for key in tensors if key.endswith(suffixes)]:
            a = tensors.pop(key).unflatten(0, (-1, rank))
            b = tensors.pop(key.replace("lora_A", "lora_B")).unflatten(1, (rank, -1)).permute(2, 0, 1)
            block = key.removeprefix(_PEFT_PREFIX).partition(f".{EXPERTS}.")[0]
            module = self._fused_experts(block, [len(a), b.shape[1], a.shape[2]])
            tensors[f"{_PEFT_PREFIX}{module}.lora_A.weight"] = a
            tensors[f"{_PEFT_PREFIX}{module}.lora_B.weight"] = b.contiguous()
        return tensors

    def _fused_experts(self, block: str, shape: list[int]) -> str:
        for shard in self.model.glob("*.safetensors"):
            with safe_open(shard, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if key.startswith(f"{block}.") and file.get_slice(key).get_shape() == shape:
                        return str(key).removesuffix(".weight")
        raise BenchError(f"The checkpoint has no tensor of shape {shape} for all the experts of {block}")
