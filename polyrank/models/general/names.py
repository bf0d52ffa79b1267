"""Maps a checkpoint's tensors to those of transformers' model, by transformers' own table of conversions."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from polyrank.errors import ConfigError
from polyrank.lora.peft.base import Readers
from polyrank.models.general.experts import EXPERT_PARTS
from polyrank.models.general.skeleton import Skeleton
from polyrank.models.quantization.experts import is_fused_experts


class Names:
    def __init__(self, skeleton: Skeleton) -> None:
        model = skeleton.model
        conversions = get_model_conversion_mapping(model)
        converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        self._renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        self._expert_renames = list(_expert_renames(converters))
        self._splits = list(filter(_splits_rows, converters))
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._linears = set(skeleton.linears)
        self._decoder_prefix = model.base_model_prefix
        self._decoder_children = _child_names(model.base_model) - _child_names(model)
        ties = model.all_tied_weights_keys.items()
        self._ties = {name: source for name, source in ties if name != f"{skeleton.head_path}.weight"}
        # Older checkpoints hold buffers, such as causal masks, that are now computed or gone.
        computed = {name for name, _ in model.named_buffers()} - self._shapes.keys()
        self._unused_patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), *map(re.escape, computed)]

    def rename(self, path: str) -> str:
        """Applies transformers' renamings, and adds the prefix that a checkpoint of the bare decoder lacks."""
        renamed = path
        for renaming in self._renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        for pattern, replacement in self._expert_renames:
            renamed = pattern.sub(replacement, renamed)
        if renamed.partition(".")[0] in self._decoder_children:
            renamed = f"{self._decoder_prefix}.{renamed}"
        # Some of transformers' patterns match the new name as well as the old one.
        return path if self._is_in_model(path) and not self._is_in_model(renamed) else renamed

    def converted(self, readers: Readers) -> Readers:
        """Splits the tensors that transformers splits, and adds those that are left out because they are tied."""
        result: dict[str, Callable[[], Tensor]] = {}
        for key, read in readers.items():
            name = self.rename(key)
            # Fused experts are told by their current names, before anything else is renamed.
            result |= self._parts(name, read) or {name if is_fused_experts(name) else key: read}
        by_name = {self.rename(key): read for key, read in result.items()}
        missing = {name: source for name, source in self._ties.items() if name not in by_name and source in by_name}
        return result | {name: by_name[source] for name, source in missing.items()}

    def is_unused(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._unused_patterns)

    def _is_in_model(self, path: str) -> bool:
        """Whether it is one of the model's tensors, a linear layer, or an adapter's tensor for one."""
        return path in self._shapes or not self._linears.isdisjoint([path, path.rpartition(".")[0]])

    def _parts(self, name: str, read: Callable[[], Tensor]) -> dict[str, Callable[[], Tensor]]:
        for split in self._splits:
            first, matched = split.rename_source_key(name)
            parts = [first.replace(split.target_patterns[0], target) for target in split.target_patterns]
            if matched and all(part in self._shapes for part in parts):
                rows = [self._shapes[part][0] for part in parts]
                return {part: partial(_read_part, name, read, rows, index) for index, part in enumerate(parts)}
        return {}


def _read_part(name: str, read: Callable[[], Tensor], rows: list[int], index: int) -> Tensor:
    whole = read()
    if len(whole) != sum(rows):
        raise ConfigError(f"{name} has {len(whole)} rows, but config.json implies {sum(rows)}")
    return whole.narrow(0, sum(rows[:index]), rows[index])


def _splits_rows(converter: Any) -> bool:
    """Whether it only cuts one tensor into several, as it does a fused projection for queries, keys and values."""
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    return len(converter.target_patterns) > 1 and steps in ([("Chunk", 0)], [("Split", 0)])


def _expert_renames(converters: Iterable[Any]) -> Iterator[tuple[re.Pattern[str], str]]:
    """From the checkpoint's names for one expert's matrices, such as `w1`, to those that the loader expects."""
    for converter in converters:
        parts = EXPERT_PARTS.get(converter.target_patterns[0].rpartition(".")[2], ())
        sources = [re.search(r"\.\*\\?\.(\w+)\\?\.weight", pattern) for pattern in converter.source_patterns]
        if len(parts) == len(sources):
            for source, part in zip(sources, parts, strict=True):
                if source and source[1] != part:
                    yield re.compile(rf"(\.experts\.\d+)\.{source[1]}\b"), rf"\1.{part}"


def _child_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}
