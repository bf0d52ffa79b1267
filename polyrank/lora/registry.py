"""Names for adapters. A name points at content; a request resolves it once and keeps what it found."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from polyrank import hub
from polyrank.errors import AdapterError, NotFoundError
from polyrank.lora.adapter import Adapter, Layout
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.reader import CONFIG, WEIGHTS, read_adapter

logger = logging.getLogger(__name__)

_MAX_NAME = 256
_UNUSED_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


@dataclass(frozen=True)
class Registration:
    name: str
    version: int  # 1, and one more for each replacement
    digest: str
    rank: int  # the highest
    source: str
    revision: str | None
    created: int  # Unix time
    notices: tuple[str, ...]
    modality: str | None = None  # it acts on every request with such media, unless a later registration does


_Named = tuple[Registration, Adapter]


@dataclass(frozen=True)
class Selection:
    """What a request found on arrival, before it is known which media it has."""

    named: tuple[_Named, ...]
    by_modality: Mapping[str, _Named]

    def under(self, modalities: Iterable[str]) -> tuple[tuple[Registration, ...], AdapterPlan]:
        """The modalities' adapters, then the request's own. The same weights act once, whatever their names."""
        stack = [*(self.by_modality[each] for each in modalities if each in self.by_modality), *self.named]
        distinct = {adapter.digest: (registration, adapter) for registration, adapter in stack}.values()
        return tuple(each for each, _ in distinct), AdapterPlan(tuple((each, 1.0) for _, each in distinct))


class AdapterRegistry:
    """Safe to use from any thread. `on_unused` hears the digest of an adapter that no name or request holds."""

    def __init__(
        self, base_name: str, layout: Layout, max_rank: int, pool_pages: int, on_unused: Callable[[str], None]
    ) -> None:
        self._base_name = base_name
        self._layout = layout
        self._max_rank = max_rank
        self._pool_pages = pool_pages
        self._on_unused = on_unused
        self._lock = threading.Lock()
        self._names: dict[str, _Named] = {}
        self._modal: list[str] = []  # the names that have a modality, oldest first
        self._by_modality: Mapping[str, _Named] = {}  # replaced, never changed: requests keep it
        self._contents: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()

    def register(
        self, name: str, source: str, revision: str | None = None, replace: bool = True, modality: str | None = None
    ) -> Registration:
        """Read an adapter, then point `name` at it. On failure the name is as it was."""
        self._check_name(name, replace)
        folder = hub.fetch(source, revision, [CONFIG, WEIGHTS, *_UNUSED_FILES], AdapterError)
        adapter = read_adapter(folder, self._layout, self._max_rank)
        notices = []
        if unused := [file for file in _UNUSED_FILES if (folder / file).exists()]:
            notices.append(f"The base model's files are used in place of the adapter's {', '.join(unused)}")
            logger.warning("Adapter %r: %s", name, notices[0])
        return self.adopt(name, adapter, source, revision, replace, modality, tuple(notices))

    def adopt(
        self,
        name: str,
        adapter: Adapter,
        source: str,
        revision: str | None,
        replace: bool,
        modality: str | None,
        notices: tuple[str, ...] = (),
    ) -> Registration:
        """A replacement keeps the name's modality unless it is given one."""
        if adapter.page_count > self._pool_pages:
            needed, pool = (pages * self._layout.page_bytes for pages in (adapter.page_count, self._pool_pages))
            raise AdapterError(f"The adapter needs {needed:,} bytes, but the pool has {pool:,} (--lora-memory-bytes)")
        with self._lock:
            self._check_name(name, replace)
            content = self._contents.setdefault(adapter.digest, adapter)
            if content is adapter:
                weakref.finalize(adapter, self._on_unused, adapter.digest)
            former = self.get(name) if name in self._names else None
            version, modality = (former.version + 1, modality or former.modality) if former else (1, modality)
            registration = Registration(
                name, version, adapter.digest, adapter.rank, source, revision, int(time.time()), notices, modality
            )
            self._names[name] = registration, content
            if modality:
                self._choose_modality_adapters(newest=name)
        return registration

    def remove(self, name: str) -> Registration:
        with self._lock:
            registration = self.get(name)
            del self._names[name]
            self._choose_modality_adapters()
        return registration

    def get(self, name: str) -> Registration:
        if (found := self._names.get(name)) is None:
            raise NotFoundError(f"No adapter is named {name[:_MAX_NAME]!r}")
        return found[0]

    def resolve(self, selector: str | None) -> Selection:
        """What `base`, `adapter`, `base:adapter` or `adapter@version` selects."""
        if selector is None or selector == self._base_name:
            return Selection((), self._by_modality)
        name, pinned, version = selector.removeprefix(f"{self._base_name}:").partition("@")
        if (found := self._names.get(name)) is None:
            raise NotFoundError(f"No model or adapter is named {selector[:_MAX_NAME]!r}", "model")
        if pinned and version != str(found[0].version):
            raise NotFoundError(f"Only version {found[0].version} of {name!r} is loaded", "model")
        return Selection((found,), self._by_modality)

    def all(self) -> list[Registration]:
        with self._lock:
            return [self.get(name) for name in sorted(self._names)]

    def _choose_modality_adapters(self, newest: str | None = None) -> None:
        names = [name for name in self._modal if name in self._names and name != newest]
        self._modal = [*names, newest] if newest else names
        self._by_modality = {str(self.get(name).modality): self._names[name] for name in self._modal}

    def _check_name(self, name: str, replace: bool) -> None:
        if not 0 < len(name) <= _MAX_NAME or not name.isprintable() or name != name.strip() or set(name) & set("@,"):
            raise AdapterError(
                f"An adapter's name is 1 to {_MAX_NAME} printable characters, without '@', ',' or spaces at its ends"
            )
        if name == self._base_name or name.startswith(f"{self._base_name}:"):
            raise AdapterError(f"The name {name!r} clashes with the base model's")
        if not replace and name in self._names:
            raise AdapterError(f"An adapter named {name!r} is already loaded")
