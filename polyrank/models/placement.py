"""Which shard of a model one rank holds: a pipeline stage's layers, and a slice of heads, MLP and vocabulary."""

from dataclasses import dataclass
from typing import Any

from polyrank.errors import ConfigError
from polyrank.kernels.interface import GROUP_ALIGN, ceil_div
from polyrank.models.dialect import layer_config


@dataclass(frozen=True)
class Placement:
    """One rank's place among the pipeline stages and tensor-parallel (TP) ranks.

    Rank 0 is TP rank 0 of the last stage: it gets the logits, so it runs in the engine's own process.
    """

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
        return (
            f"Rank {self.rank} (stage {self.stage + 1} of {self.stages}, TP rank {self.tp_rank + 1} of {self.tp_size})"
        )

    def layers(self, count: int) -> range:
        """Returns this stage's layers. The last stage also has the head, so it never gets a leftover layer."""
        return range(ceil_div(count * self.stage, self.stages), ceil_div(count * (self.stage + 1), self.stages))

    def columns(self, heads: int, size: int) -> range:
        """Returns the columns of this rank's heads. With more TP ranks than heads, neighbours hold the same head."""
        first = self.tp_rank * heads // self.tp_size
        return range(first * size, (first + max(1, heads // self.tp_size)) * size)

    def inner(self, width: int) -> range:
        """Returns this rank's slice of an MLP's inner width, aligned to where a quantised matrix can be split."""
        unit = GROUP_ALIGN if width >= GROUP_ALIGN * self.tp_size else 1
        units = ceil_div(width, unit)
        start = self.tp_rank * units // self.tp_size * unit
        stop = (self.tp_rank + 1) * units // self.tp_size * unit
        return range(start, min(stop, width))

    def tokens(self, vocabulary: int) -> range:
        """Returns this rank's tokens. All TP ranks have equally many, so the last may reach beyond the vocabulary."""
        count = ceil_div(vocabulary, self.tp_size)
        return range(self.tp_rank * count, (self.tp_rank + 1) * count)

    def check(self, config: Any) -> None:
        """Refuses parallel sizes that do not fit the model. `config` is transformers' config of the text model."""
        queries = config.num_attention_heads
        layers = config.num_hidden_layers
        keys = max(layer_config(config, index).num_key_value_heads for index in range(layers))
        linear_keys = getattr(config, "linear_num_key_heads", None)
        # The query heads must divide evenly. The KV heads must too, or else be replicated evenly.
        sizes = [
            size
            for size in range(1, queries + 1)
            if queries % size == (linear_keys or 0) % size == 0 and (keys % size == 0 or size % keys == 0)
        ]
        if self.tp_size not in sizes:
            linear = f", and {linear_keys} key heads of linear attention" if linear_keys else ""
            raise ConfigError(
                f"--tensor-parallel-size {self.tp_size} does not divide this model's {queries} query heads and {keys} "
                f"KV heads{linear}. These sizes do: {', '.join(map(str, sizes))}"
            )
        if self.stages > layers:
            raise ConfigError(f"--pipeline-parallel-size is {self.stages}, but this model has only {layers} layers")


WHOLE = Placement()
