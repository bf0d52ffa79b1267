"""The interface that each kind of media provides to the front end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from polyrank.errors import RequestError, describe
from polyrank.multimodal.item import MediaData, Positions, Stage

_RECORD_BYTES = 2048  # what a cache entry costs beside its arrays and tokens, roughly


@dataclass(frozen=True)
class Processed:
    """One item, ready for any prompt: the tokens that stand for it, which of them take embeddings, and its data."""

    tokens: tuple[int, ...]
    positions: Positions  # from 0
    data: MediaData
    lead: str = ""  # text before the tokens, tokenised together with the prompt's text next to it
    trail: str = ""  # the same, after the tokens

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + 9 * len(self.tokens) + _RECORD_BYTES


class Settings(BaseModel):
    """The keys of `mm_processor_kwargs` that a modality takes. Subclasses add fields."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Modality(ABC):
    """The base class for one kind of media.

    Its methods run on worker threads, and raise `RequestError` for bad input.
    """

    name: ClassVar[str]  # also the type of its parts in chat templates
    part_types: ClassVar[tuple[str, ...]]  # the content parts that hold raw media
    precomputed: ClassVar[Mapping[str, Stage]] = {}  # the content parts that hold arrays, with their stages
    settings_type: ClassVar[type[Settings]] = Settings
    marker: ClassVar[re.Pattern[str] | None] = None  # what users may write in a message's text to place an item
    is_slow: ClassVar[bool] = False  # whether an item may take so long to process that other kinds must not wait for it

    longest_block = 0  # the longest run of embeddings with bidirectional attention
    delimiters = ("", "")  # what the model's template writes around the placeholder, as content that is a string must
    wrapper: tuple[str, str] | None = None  # text around the placeholder that an item's tokens replace too
    shares = ""  # the modality whose tower and projector its items go through, if it has none of its own

    def __init__(self, processor: Any, config: Any, placeholder: str) -> None:
        """Takes transformers' `processor` and `config`, and the text that the chat template writes for an item."""
        self.processor = processor
        self.config = config
        self.placeholder = placeholder
        # A subclass puts the processor's defaults here, and `configure` overrides them.
        self.defaults: dict[str, Any] = {}

    @property
    def encoder(self) -> str:
        """The modality under whose name its tower and projector are known."""
        return self.shares or self.name

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults with these overrides, checked and fit for JSON."""
        try:
            return self.settings_type.model_validate({**self.defaults, **overrides}).model_dump()
        except ValidationError as error:
            raise RequestError(f"mm_processor_kwargs.{describe(error)[0]}", "mm_processor_kwargs") from error

    def item_settings(self, part: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns a request's settings with those that one content part has for itself."""
        return settings

    def configure(self, overrides: Mapping[str, Any]) -> None:
        """Makes the operator's settings the defaults."""
        self.defaults = self.settings(overrides)

    @abstractmethod
    def source(self, part: Mapping[str, Any]) -> Any:
        """Returns a content part's URL as a string, or else its content: bytes, `Base64`, or a decoded object."""

    def fingerprint(self, content: Any) -> bytes:
        """Returns a digest of everything in a decoded object, such as a PIL image, that can change the result."""
        raise NotImplementedError

    @abstractmethod
    def process(self, kind: str, content: Any, settings: Mapping[str, Any]) -> Processed:
        """Runs the model's processor on the content of a part of type `kind`, decoding it first if it is bytes."""

    @abstractmethod
    def dummy(self, tokens: int) -> Processed:
        """Returns an item for memory profiling that costs as much as any that is allowed within this many tokens."""


def check_ceiling(name: str, asked: int, most: int) -> None:
    """Refuses a request's setting that is above the operator's, for which the memory was set aside."""
    if asked > most:
        problem = f"mm_processor_kwargs.{name} is above this server's {most:,} (--mm-processor-kwargs)"
        raise RequestError(problem, "mm_processor_kwargs")


def share_settings(modalities: Collection[Modality], settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Splits `mm_processor_kwargs` among the modalities, and refuses a key that none of them takes."""
    known = sorted(name for modality in modalities for name in modality.settings_type.model_fields)
    if unknown := sorted(settings.keys() - set(known)):
        takes = ", ".join(known) or ("no settings" if modalities else "only text")
        problem = f"mm_processor_kwargs.{unknown[0][:80]} is not supported; this model takes {takes}"
        raise RequestError(problem, "mm_processor_kwargs")
    return {
        modality.name: {name: settings[name] for name in settings.keys() & modality.settings_type.model_fields.keys()}
        for modality in modalities
    }
