"""What is known of an adapter without its weights, and those weights as the device pool wants them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from polyrank.lora.targets import Part

if TYPE_CHECKING:
    from torch import Tensor


class Manifest(BaseModel):
    """It is stored, so it depends on the base model but on none of the server's settings."""

    model_config = ConfigDict(frozen=True)

    digest: str  # of what changes the maths, and nothing else
    parts: tuple[tuple[str, str, str], ...]  # kind, modality, and the digest of what it does there
    rank: int = 0  # the highest
    values: int = 0  # that it takes in the pool, beside
    wide_rows: int = 0  # rows as wide as the vocabulary
    trigger: tuple[int, ...] = ()  # of an activated LoRA
    vocabulary: int | None = None  # where it is not the base's
    extras: bool = False  # it acts on the embedding, the head or a norm of the decoder
    # Regions of the model: with LoRA matrices; with anything that no scale applies to; with matrices of its own.
    adapts: tuple[str, ...] = ()
    alters: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()
    outline: str = ""  # see `Changes.outline`


def owned_digest(digest: str, owner: str) -> str:
    return digest + (owner and f"/{owner}")


@dataclass(eq=False)
class Adapter:
    """While anything holds this, its stored weights are kept.

    A tenant's has a digest of its own in memory, so that its loading times do not show who else has these weights.
    """

    manifest: Manifest
    page_count: int
    owner: str = ""
    digest: str = field(init=False)
    parts: Mapping[Part, bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.digest = owned_digest(self.manifest.digest, self.owner)
        self.parts = {Part(kind, modality): bytes.fromhex(each) for kind, modality, each in self.manifest.parts}


@dataclass(frozen=True, eq=False)
class Packed:
    pages: "Tensor"  # [pages, page size + overhang], overlapping windows on one run of rows: see `LoraTable`
    entries: "Tensor"
    scales: "Tensor"
    parameters: Mapping[str, tuple[Part, int, Any]]  # of towers and projectors: their part, offset and shape
    others: tuple["Packed", ...] = ()  # of a model on several ranks: this is the first's shard, and these the others'
