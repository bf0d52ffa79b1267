"""Adapters' names and versions, as callers see them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt

from polyrank.errors import AdapterError, ForbiddenError, RequestError
from polyrank.lora.adapter import Adapter
from polyrank.lora.own_text import OwnText
from polyrank.lora.plan import AdapterPlan, check_stack
from polyrank.store.rollout import MOST_IN_SPLIT, Status, Traffic

MAX_NAME = 256


@dataclass(frozen=True)
class Registration:
    """One version of a named adapter."""

    name: str
    version: int  # 1, and one more for each replacement
    digest: str
    rank: int  # the highest of any module
    source: str
    revision: str | None
    created: int  # Unix time
    notices: tuple[str, ...]
    modality: str | None = None  # if set, it acts on every request with such media, unless a later registration does
    subfolder: str | None = None
    size: int = 0  # in bytes, as stored
    pinned: bool = False  # the name's serving versions stay in memory
    kept: bool = False  # this version outlasts the retention limit
    current: bool = True
    tenant: str | None = None  # its owner; without one, every tenant may use it
    suspended: bool = False  # with its name, or alone
    expert_layout: str | None = None  # as given at registration
    status: Status = "promoted"
    serving: bool = True  # it is the current version, or has a share of a split
    traffic: Traffic | None = field(default=None, hash=False)  # the name's split, if it has one
    name_suspended: bool = False
    suspended_by: str | None = None  # "operator" or "tenant", if this version is suspended alone

    @property
    def selector(self) -> str:
        return f"{self.name}@{self.version}"


class Split(BaseModel):
    """The weights by which a name's requests are shared out among its versions."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    weights: dict[int, StrictInt | StrictFloat] = Field(max_length=MOST_IN_SPLIT)


class Level(NamedTuple):
    """One adapter of a request's stack, resolved to a version."""

    registration: Registration
    adapter: Adapter
    text: OwnText | None
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Selection:
    """The adapter versions that a request resolved on arrival, before it is known which media it has."""

    named: tuple[Level, ...]
    by_modality: Mapping[str, Level]

    @property
    def text(self) -> OwnText | None:
        with_text = [level for level in self.named if level.text]
        other = next((level for level in with_text if level.text != with_text[0].text), None)
        if other:
            raise RequestError(
                f"{with_text[0].registration.name!r} and {other.registration.name!r} cannot be stacked: their "
                "tokenizers, chat templates or generation settings differ",
                "adapters",
            )
        return with_text[0].text if with_text else None

    def under(self, modalities: Iterable[str]) -> tuple[tuple[Registration, ...], AdapterPlan]:
        """Returns the registrations and the plan for a request with these modalities.

        The modalities' default adapters come first, then the request's own. One that is already in the stack is not
        added again.
        """
        defaults = [self.by_modality[modality] for modality in modalities if modality in self.by_modality]
        beneath = {level.adapter.digest: level for level in defaults}
        own = {level.adapter.manifest.digest for level in self.named}
        stack = [*(level for digest, level in beneath.items() if digest not in own), *self.named]
        for level in stack:
            registration = level.registration
            if registration.suspended:
                name = registration.name if registration.name_suspended else registration.selector
                raise ForbiddenError(f"The adapter {name!r} is suspended", "model")
        check_stack([(level.registration.name, level.adapter, level.scale) for level in stack])
        plan = AdapterPlan(tuple((level.adapter, level.scale) for level in stack))
        return tuple(level.registration for level in stack), plan


def is_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME and name.isprintable() and name == name.strip() and not set(name) & set("@,")


def without_base(selector: str, base_names: Sequence[str]) -> str:
    """Returns the adapter's part of `base:adapter`. A base's name may have colons too, so the longest one counts."""
    return min((selector.removeprefix(f"{base}:") for base in base_names), key=len)


def check_name(name: str, base_names: Sequence[str]) -> None:
    if not is_name(name):
        raise AdapterError(
            f"An adapter's name is 1 to {MAX_NAME} printable characters, without '@', ',' or spaces at its ends"
        )
    if name in base_names or without_base(name, base_names) != name:
        raise AdapterError(f"The name {name!r} clashes with the base model's")
