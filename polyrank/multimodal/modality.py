"""What a kind of media provides to the front end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from polyrank.multimodal.item import Pieces


@dataclass(frozen=True)
class Processed:
    """One item, ready for any prompt: the tokens that stand for it, which of them take embeddings, and its data."""

    tokens: tuple[int, ...]
    mask: bytes
    data: Pieces

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for piece in self.data for tensor in piece.values())


class Modality(ABC):
    """Its methods run on worker threads, and raise `RequestError` for bad input."""

    name: str  # also the type of its parts in chat templates
    part_types: tuple[str, ...]  # the content parts that it reads
    placeholder: str  # what the chat template writes for an item

    @abstractmethod
    def source(self, part: Mapping[str, Any]) -> Any:
        """A content part's URL as a string, or else its content: bytes, or an object of the modality's own kind."""

    @abstractmethod
    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Checked processor settings, fit for JSON."""

    @abstractmethod
    def fingerprint(self, content: Any) -> bytes:
        """A digest of everything in the content that can change the result. Encoded bytes are not decoded for it."""

    @abstractmethod
    def process(self, content: Any, settings: Mapping[str, Any]) -> Processed:
        """Decode the content and run the model's processor on it."""
