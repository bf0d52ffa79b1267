"""An adapter's metadata, and its weights packed for the device pool."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from polyrank.lora.targets import Part

if TYPE_CHECKING:
    from torch import Tensor


class Manifest(BaseModel):
    """The stored metadata of an adapter.

    Because it is stored, it may depend on the base model but on none of the server's settings.
    """

    model_config = ConfigDict(frozen=True)

    digest: str  # of everything that affects the adapter's outputs, and nothing else
    parts: tuple[tuple[str, str, str], ...]  # (kind, modality, digest of its weights there) for each `Part` it changes
    rank: int = 0  # the highest of any module
    values: int = 0  # how many values it takes in the pool, not counting its wide rows
    wide_rows: int = 0  # how many of its rows are as wide as the vocabulary
    trigger: tuple[int, ...] = ()  # the invocation tokens of an aLoRA
    vocabulary: int | None = None  # its vocabulary size, if that differs from the base model's
    extras: bool = False  # whether it acts on the embedding, the head or a norm of the decoder
    adapts: tuple[str, ...] = ()  # the regions of the model where it has LoRA matrices
    alters: tuple[str, ...] = ()  # the regions where it has weights that no scale applies to, such as DoRA's
    replaces: tuple[str, ...] = ()  # the regions where its own matrices replace the base model's
    labels: int = 0  # of the classifier that it brings, if it does
    outline: str = ""  # see `LoraWeights.outline`


def owned_digest(digest: str, owner: str) -> str:
    return f"{digest}/{owner}" if owner else digest


@dataclass(eq=False)
class Adapter:
    """A handle on an adapter. While anything holds the handle, the stored weights are kept.

    A tenant's adapter has a digest of its own in memory, so that its loading times do not reveal whether another tenant
    has the same weights.
    """

    manifest: Manifest
    page_count: int
    owner: str = ""
    digest: str = field(init=False)
    parts: Mapping[Part, bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.digest = owned_digest(self.manifest.digest, self.owner)
        self.parts = {Part(kind, modality): bytes.fromhex(digest) for kind, modality, digest in self.manifest.parts}


@dataclass(frozen=True, eq=False)
class Packed:
    """An adapter's weights in host memory, laid out as the device pool stores them.

    On a CPU the pool frees the memory of `pages` while it has them (see `SingleCopy`), so nothing else may read those.
    """

    pages: "Tensor"  # [pages, page size + overhang], overlapping windows on one run of rows: see `LoraTable`
    entries: "Tensor"
    scales: "Tensor"
    parameters: Mapping[str, tuple[Part, int, Any]]  # each tower or projector parameter's part, offset and shape
    others: tuple["Packed", ...] = ()  # with several ranks, this object is rank 0's shard and these are the rest
