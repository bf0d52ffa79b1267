"""Names for adapters. A name points at stored content; a request resolves it once and keeps what it found."""

import dataclasses
import hashlib
import logging
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from polyrank.errors import AdapterError, NotFoundError, StorageError
from polyrank.lora.adapter import Adapter, Manifest, Packed
from polyrank.lora.changes import Changes
from polyrank.lora.intake import Candidate, Intake
from polyrank.lora.own_text import OwnText
from polyrank.lora.registration import MAX_NAME, Level, Registration, Selection, check_name, is_name
from polyrank.lora.sources import Source
from polyrank.store.catalog import Catalog, Entry, Record
from polyrank.store.state import State, writing

logger = logging.getLogger(__name__)

_AT_ONCE = 4  # registrations, each of which holds its adapter in memory outside every budget
_ONLY_BY_NAME = "Its own tokenizer, template and generation settings apply only to requests that name it"


@dataclasses.dataclass(frozen=True)
class Tiers:
    """What the registry tells the memory above the disk."""

    offer: Callable[[Adapter, Packed], None]
    evict: Callable[[str], None]
    pin: Callable[[Collection[str]], None]


def _yield_to_serving() -> None:
    """On a CPU, a thread that takes a core from the kernels stalls every stream. Only Linux has a priority for each."""
    if sys.platform == "linux":
        os.nice(10)


def _registration(record: Record) -> Registration:
    details = record.details | {"notices": tuple(record.details["notices"])}
    state = {"modality": record.modality, "pinned": record.pinned, "kept": record.kept}
    return Registration(
        record.name, record.version, record.content, **details, **state, current=record.version == record.current
    )


class AdapterRegistry:
    """Safe to use from any thread. Content is deleted once no version names it and no request holds it."""

    def __init__(self, base_name: str, intake: Intake, state: State, catalog: Catalog, tiers: Tiers) -> None:
        self.intake, self.catalog = intake, catalog
        self._base_name, self._blobs, self._tiers, self._layout = base_name, state.blobs, tiers, intake.reader.layout
        self._readers = ThreadPoolExecutor(_AT_ONCE, "polyrank-register", initializer=_yield_to_serving)
        self._changing = threading.RLock()
        self._resolving = threading.Lock()  # between finding a version and holding its content, nothing is collected
        self._held: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        self._selections: weakref.WeakSet[Selection] = weakref.WeakSet()
        self._awaited: weakref.WeakSet[object] = weakref.WeakSet()
        self._chores: queue.SimpleQueue[bool] = queue.SimpleQueue()  # it takes no lock, so a finalizer may use it
        self._collector = threading.Thread(target=self._collect_when_asked, name="polyrank-collector", daemon=True)
        self._collector.start()
        self._changed(collect=True)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._chores.put(False)
        self._collector.join()

    def register(
        self,
        name: str,
        source: Source,
        *,
        changes: Changes | None = None,
        replace: bool = True,
        modality: str | None = None,
        pinned: bool | None = None,
        launch: bool = False,
    ) -> Registration:
        """Read an adapter, or take its `changes`, and then point `name` at it. On failure the name is as it was.

        At a `launch`, nothing happens if the last launch gave the same: later replacements outlast a restart.
        """
        self._check_free(name, replace)
        with writing(), self._blobs.scratch() as scratch:
            candidate, entry = self._readers.submit(self._prepare, name, source, changes, Path(scratch)).result()
            identity = hashlib.sha256(f"{entry.digest} {candidate.text!r}".encode()).hexdigest() if launch else None
            notices = candidate.notices + (_ONLY_BY_NAME,) * bool(modality and candidate.text)
            details = {**entry.details, "created": int(time.time()), "notices": notices}
            with self._changing:
                self._check_free(name, replace)
                if not (identity and (former := self.catalog.find(name)) and former.launched == identity):
                    entry = dataclasses.replace(
                        entry, details=details, modality=modality, pinned=pinned, launched=identity
                    )
                    self._changed(collect=self.catalog.add(entry))
                    self._tiers.offer(candidate.adapter, candidate.packed)
                registration = self.get(name)
        for notice in notices:
            logger.warning("Adapter %r: %s", name, notice)
        return registration

    def _prepare(self, name: str, source: Source, changes: Changes | None, scratch: Path) -> tuple[Candidate, Entry]:
        candidate = self.intake.adopt(changes) if changes else self.intake.examine(source, scratch)
        candidate.changes.save(scratch / "changes")
        manifest, weights, tokenizer = candidate.adapter.manifest, self._blobs.prepare(scratch / "changes"), None
        if candidate.tokenizer:
            (scratch / "tokenizer").write_bytes(candidate.tokenizer)
            tokenizer = self._blobs.prepare(scratch / "tokenizer")
        details = {"source": source.location, "revision": source.revision, "subfolder": source.subfolder}
        sizes, text = (
            {"rank": manifest.rank, "size": weights.size},
            candidate.text.model_dump() if candidate.text else None,
        )
        return candidate, Entry(name, manifest.digest, manifest.model_dump(), weights, tokenizer, text, details | sizes)

    def remove(self, name: str) -> Registration:
        with self._changing:
            self.catalog.remove(record := self._find(name, versioned=False))
            self._changed(collect=True)
        return _registration(record)

    def roll_back(self, name: str, version: int | None) -> Registration:
        """Make that version the current one again: by default, the one before the current."""
        with self._changing:
            current = self._find(name, versioned=False).version
            earlier = [each.version for each in self.catalog.history(name) if each.version < current]
            if version is None and not earlier:
                raise AdapterError(f"No version of {name!r} before {current} is stored (--max-lora-versions)")
            record = self._find(f"{name}@{earlier[-1] if version is None else version}")
            self.catalog.change(record, {"current": record.version}, {})
            self._changed()
            return self.get(name)

    def update(self, selector: str, pinned: bool | None, kept: bool | None) -> Registration:
        with self._changing:
            name, version = (
                {key: value} if value is not None else {} for key, value in (("pinned", pinned), ("kept", kept))
            )
            self.catalog.change(self._find(selector), name, version)
            self._changed()
            return self.get(selector)

    def get(self, selector: str) -> Registration:
        """By `name` or `name@version`."""
        return _registration(self._find(selector))

    def history(self, name: str) -> list[Registration]:
        return [_registration(each) for each in self.catalog.history(self._find(name).name)]

    def all(self, after: str = "", limit: int | None = None) -> list[Registration]:
        return [_registration(each) for each in self.catalog.page(after, limit)]

    def resolve(self, stack: Sequence[tuple[str, float]], modal: bool) -> Selection:
        """Each is `adapter` or `adapter@version`, with its scale. With `modal`, the modalities' adapters too."""
        with self._resolving:
            named = tuple(self._level(self._find(selector), scale) for selector, scale in stack)
            newest = {each.modality: each for each in (self.catalog.modal() if modal else ())}
            selection = Selection(named, {name: self._level(each, 1.0) for name, each in newest.items()})
            if any(level.text and level.text.tokenizer for level in named):
                self._selections.add(selection)
        return selection

    def read(self, adapter: Adapter) -> Packed:
        """From the disk."""
        blob = self.catalog.content(adapter.digest).blob
        try:
            return self._layout.pack(Changes.load(self._blobs.verified(blob)))
        except (StorageError, OSError):
            if self.catalog.content(adapter.digest).blob == blob:
                raise
        return self.read(adapter)  # the same values were stored again meanwhile, as another file

    def read_tokenizer(self, digest: str) -> str:
        return self._blobs.verified(digest).read_text("utf-8")

    def _check_free(self, name: str, replace: bool) -> None:
        check_name(name, self._base_name)
        if not replace and self.catalog.find(name):
            raise AdapterError(f"An adapter named {name!r} is already loaded")

    def _find(self, selector: str, versioned: bool = True) -> Record:
        name, at, version = selector.partition("@") if versioned else (selector, "", "")
        if not is_name(name) or not (record := self.catalog.find(name)):
            raise NotFoundError(f"No model or adapter is named {selector[:MAX_NAME]!r}", "model")
        if at and not (
            version.isascii()
            and version.isdecimal()
            and len(version) < 10
            and (record := self.catalog.find(name, int(version)))
        ):
            stored = ", ".join(str(each.version) for each in self.catalog.history(name))
            raise NotFoundError(f"{name!r} has no version {version[:20]!r}; these are stored: {stored}", "model")
        assert record
        return record

    def _level(self, record: Record, scale: float) -> Level:
        if (adapter := self._held.get(record.content)) is None:
            manifest = Manifest.model_validate(self.catalog.content(record.content).manifest)
            adapter = self._held[record.content] = self._layout.adapter(manifest)
        return Level(_registration(record), adapter, record.text and OwnText(**record.text), scale)

    def _changed(self, collect: bool = False) -> None:
        self._tiers.pin(self.catalog.pinned())
        if collect:
            self._collect()

    def _collect(self) -> None:
        """A failure loses nothing, and the next change tries again."""
        with self._changing:
            unnamed = self.catalog.unnamed()
            with self._resolving:  # no request can find these any more, so those not held now never will be
                held = {digest: adapter for digest in unnamed if (adapter := self._held.get(digest))}
                selections = list(self._selections)
            for holder in {*held.values(), *selections}.difference(self._awaited):
                self._awaited.add(holder)
                weakref.finalize(holder, self._chores.put, True)
            texts = (level.text for selection in selections for level in selection.named)
            try:
                self.catalog.collect(
                    gone := set(unnamed) - held.keys(), {text.tokenizer for text in texts if text and text.tokenizer}
                )
            except (StorageError, OSError) as error:
                logger.warning("Unused adapters could not be deleted: %s", error)
                return
            for digest in gone:
                self._tiers.evict(digest)

    def _collect_when_asked(self) -> None:
        while self._chores.get():
            self._collect()
