"""Which piece of a model one rank holds: a stage's layers, and a part of their heads, MLP and vocabulary."""

from dataclasses import dataclass
from typing import Any

from polyrank.errors import ConfigError
from polyrank.kernels.interface import GROUP_ALIGN, ceil_div


@dataclass(frozen=True)
class Placement:
    """Rank 0 is the first part of the last stage: it gets the logits, so it runs in the engine's own process."""

    rank: int = 0
    stages: int = 1
    tp_size: int = 1

    @property
    def ranks(self) -> int:
        return self.stages * self.tp_size

    @property
    def stage(self) -> int:
        return self.stages - 1 - self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    def __str__(self) -> str:
        return f"Rank {self.rank} (stage {self.stage + 1} of {self.stages}, part {self.tp_rank + 1} of {self.tp_size})"

    def layers(self, count: int) -> range:
        """The last stage also has the head, so it gets no spare layer."""
        return range(ceil_div(count * self.stage, self.stages), ceil_div(count * (self.stage + 1), self.stages))

    def columns(self, heads: int, size: int) -> range:
        """Those of its heads. With more parts than heads, neighbours hold the same one."""
        first = self.tp_rank * heads // self.tp_size
        return range(first * size, (first + max(1, heads // self.tp_size)) * size)

    def inner(self, width: int) -> range:
        """Of an MLP. The cuts fall where a quantised matrix can be cut."""
        unit = GROUP_ALIGN if width >= GROUP_ALIGN * self.tp_size else 1
        start, stop = (each * ceil_div(width, unit) // self.tp_size * unit for each in (self.tp_rank, self.tp_rank + 1))
        return range(start, min(stop, width))

    def tokens(self, vocabulary: int) -> range:
        """All parts have as many, so the last may reach beyond the vocabulary."""
        count = ceil_div(vocabulary, self.tp_size)
        return range(self.tp_rank * count, (self.tp_rank + 1) * count)

    def check(self, config: Any) -> None:
        """`config` is transformers' for a text model."""
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        sizes = [size for size in range(1, queries + 1) if not queries % size and not (keys % size and size % keys)]
        if self.tp_size not in sizes:
            raise ConfigError(
                f"--tensor-parallel-size {self.tp_size} does not divide this model's {queries} query heads and {keys} "
                f"KV heads. These sizes do: {', '.join(map(str, sizes))}"
            )
        if self.stages > (layers := config.num_hidden_layers):
            raise ConfigError(f"--pipeline-parallel-size is {self.stages}, but this model has only {layers} layers")


WHOLE = Placement()
