"""Turns a source into an adapter that is known to be servable. It needs no server, and stores nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from polyrank.errors import AdapterError
from polyrank.lora.adapter import Adapter, Packed
from polyrank.lora.own_text import OwnText, TextReader
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.sources import SMALL_FILES, ExpertLayout, Source, stage
from polyrank.lora.weights import LoraWeights

_WIDEST_TYPE = 8
_SPARE_BYTES = 64 << 20


@dataclass(frozen=True)
class Candidate:
    """An adapter that has passed every check but is not stored yet."""

    adapter: Adapter
    weights: LoraWeights
    packed: Packed
    text: OwnText | None = None
    tokenizer: bytes | None = None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Intake:
    """Reads, checks and packs adapters. `check` refuses an adapter for which the server has no room."""

    reader: AdapterReader
    text_reader: TextReader
    check: Callable[[Adapter, OwnText | None], None]
    limit: int | None = None

    @property
    def most_bytes(self) -> int:
        """The size limit of a weights file. It allows for PEFT saving an embedding or head three times."""
        if self.limit:
            return self.limit
        layout = self.reader.layout
        values = layout.most_pages(self.reader.max_rank) * layout.page_size
        return 2 * _WIDEST_TYPE * values + _SPARE_BYTES

    @property
    def most_uploaded_bytes(self) -> int:
        return self.limit or self.most_bytes + sum(SMALL_FILES.values())

    def examine(self, source: Source, scratch: Path) -> Candidate:
        """Copies the source into `scratch` and checks it. The result's tensors memory-map a file there."""
        return self.examine_staged(scratch, stage(source, scratch, self.most_bytes), source.expert_layout)

    def examine_staged(self, scratch: Path, notices: list[str], expert_layout: ExpertLayout | None) -> Candidate:
        weights, reader_notices = self.reader.read(scratch, expert_layout)
        layout = self.reader.layout
        text, tokenizer = self.text_reader.read(
            scratch, weights.vocabulary or layout.vocabulary, layout.labels(weights)
        )
        return Candidate(*self._admit(weights, text), text, tokenizer, (*reader_notices, *notices))

    def adopt(self, weights: LoraWeights) -> Candidate:
        return Candidate(*self._admit(weights, None))

    def _admit(self, weights: LoraWeights, text: OwnText | None) -> tuple[Adapter, LoraWeights, Packed]:
        layout = self.reader.layout
        added = (weights.vocabulary or 0) - layout.vocabulary
        if added > layout.added_tokens:
            raise AdapterError(
                f"The adapter adds {added} tokens, above the limit of {layout.added_tokens} (--max-added-tokens)"
            )
        adapter = layout.adapter(layout.describe(weights))
        self.check(adapter, text)
        return adapter, weights, layout.pack(weights)
