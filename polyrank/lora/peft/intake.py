"""From a source to an adapter that is known to be servable. It needs no server, and stores nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from polyrank.errors import AdapterError
from polyrank.lora.adapter import Adapter, Packed
from polyrank.lora.own_text import OwnText, TextReader
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.sources import SMALL_FILES, Source, stage
from polyrank.lora.weights import LoraWeights

_WIDEST_TYPE = 8
_SPARE_BYTES = 64 << 20


@dataclass(frozen=True)
class Candidate:
    adapter: Adapter
    changes: LoraWeights
    packed: Packed
    text: OwnText | None = None
    tokenizer: bytes | None = None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Intake:
    """`check` refuses an adapter for which the server has no room."""

    reader: AdapterReader
    text_reader: TextReader
    check: Callable[[Adapter, OwnText | None], None]
    limit: int | None = None

    @property
    def most_bytes(self) -> int:
        """Of a weights file. PEFT may save a table three times."""
        layout = self.reader.layout
        return (
            self.limit or 2 * _WIDEST_TYPE * layout.most_pages(self.reader.max_rank) * layout.page_size + _SPARE_BYTES
        )

    @property
    def most_uploaded_bytes(self) -> int:
        return self.limit or self.most_bytes + sum(SMALL_FILES.values())

    def examine(self, source: Source, scratch: Path) -> Candidate:
        """The result maps a file in `scratch`."""
        return self.examine_staged(scratch, stage(source, scratch, self.most_bytes))

    def examine_staged(self, scratch: Path, notices: list[str]) -> Candidate:
        changes, more = self.reader.read(scratch)
        text, tokenizer = self.text_reader.read(scratch, changes.vocabulary or self.reader.layout.vocabulary)
        return Candidate(*self._admit(changes, text), text, tokenizer, (*more, *notices))

    def adopt(self, changes: LoraWeights) -> Candidate:
        return Candidate(*self._admit(changes, None))

    def _admit(self, changes: LoraWeights, text: OwnText | None) -> tuple[Adapter, LoraWeights, Packed]:
        layout = self.reader.layout
        if (added := (changes.vocabulary or 0) - layout.vocabulary) > layout.added_tokens:
            raise AdapterError(
                f"The adapter adds {added} tokens, above the limit of {layout.added_tokens} (--max-added-tokens)"
            )
        adapter = layout.adapter(layout.describe(changes))
        self.check(adapter, text)
        return adapter, changes, layout.pack(changes)
