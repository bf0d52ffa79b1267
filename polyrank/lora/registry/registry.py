"""The adapter registry. A name points at stored content; a request resolves it once and keeps what it found."""

import dataclasses
import hashlib
import logging
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from polyrank.cancellation import checkpoint
from polyrank.errors import AdapterError, ConflictError, ForbiddenError, LimitError, StorageError
from polyrank.fairness import ANYONE, FairExecutor, Share
from polyrank.lora.adapter import Adapter, Manifest, Packed
from polyrank.lora.likeness import NearCopies, sketch_of
from polyrank.lora.own_text import OwnText
from polyrank.lora.peft.intake import Candidate, Intake
from polyrank.lora.peft.sources import Source
from polyrank.lora.peft.writer import write_adapter
from polyrank.lora.registration import Level, Registration, Selection, check_name
from polyrank.lora.registry.lookups import Lookups
from polyrank.lora.registry.selectors import answering_version, find_version, registration_of
from polyrank.lora.weights import LoraWeights
from polyrank.store import journal
from polyrank.store.catalog import Catalog, Entry, Record, rollout_of
from polyrank.store.database import writing
from polyrank.store.members import Members
from polyrank.store.rollout import NO_VERSION, Rollout
from polyrank.store.state import State

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_CONCURRENT_REGISTRATIONS = 4  # or downloads; each holds its adapter in memory outside every budget
_RETRY_LATER = {"retry-after": "60"}  # though only deleting an adapter helps
_ONLY_BY_NAME = "Its own tokenizer, template and generation settings apply only to requests that name it"


@dataclasses.dataclass(frozen=True)
class Tiers:
    """The callbacks through which the registry updates the adapter caches in host and device memory."""

    offer: Callable[[Adapter, Packed], None]
    evict: Callable[[str], None]
    pin: Callable[[Collection[str]], None]


def _lower_priority() -> None:
    """Lowers this thread's priority. Only Linux has a priority for each thread.

    When the model runs on a CPU, a thread that takes a core from the kernels stalls every stream.
    """
    if sys.platform == "linux":
        os.nice(10)


def _check_tenant_may_suspend(selector: str, record: Record) -> None:
    """A tenant suspends and resumes its versions one by one, and cannot undo what the operator did."""
    if "@" not in selector:
        raise AdapterError("Only the operator suspends or resumes a whole name. Give name@version", "suspended")
    if record.suspended_by == "operator":
        raise ForbiddenError(f"The operator has suspended {selector!r}", "suspended")


@dataclasses.dataclass(frozen=True)
class Allowance:
    """One owner's limits on registering adapters. `check` raises if the owner no longer exists."""

    share: Share = ANYONE
    most_names: int | None = None
    most_bytes: int | None = None
    check: Callable[[], object] = lambda: None


OPERATOR = Allowance()


class AdapterRegistry:
    """Registers, versions and resolves adapters by name. It is safe to use from any thread.

    Content is deleted once no version names it and no request holds it, in any of the processes that share the state.
    Content that no version names is called an orphan.

    Each owner has names of its own. The operator's, which every tenant may use, have the empty owner.
    """

    def __init__(
        self,
        base_names: tuple[str, ...],
        intake: Intake,
        state: State,
        members: Members,
        catalog: Catalog,
        tiers: Tiers,
    ) -> None:
        self.intake = intake
        self.catalog = catalog
        self._members = members
        self._base_names = base_names
        self._blobs = state.blobs
        self._loose_files = state.loose_files
        self._tiers = tiers
        self._layout = intake.reader.layout
        self._readers = FairExecutor(_CONCURRENT_REGISTRATIONS, "register", _lower_priority)
        self._near_copies = NearCopies(lambda adapter: self._with_weights(adapter, sketch_of))
        self._write_lock = state.database.exclusive
        self._catalog_lock = threading.Lock()  # so that an older read of the catalog is not acted on after a newer one
        self._lookups = Lookups()  # between finding a version and holding its content, nothing is collected
        self._holders_lock = threading.Lock()  # of the next two; never held during a query
        self._held: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        self._selections: weakref.WeakSet[Selection] = weakref.WeakSet()
        self._awaited: weakref.WeakSet[object] = weakref.WeakSet()
        self._collection_requests = queue.SimpleQueue[bool]()  # it takes no lock, so a finalizer may use it
        self._collector = threading.Thread(target=self._collect_when_asked, name="polyrank-collector", daemon=True)
        self._collector.start()
        self._last_published: tuple[object, ...] = ()
        self._changed(collect=True)
        members.follow(journal.ADAPTERS, self._follow)

    def close(self) -> None:
        self._members.unfollow(journal.ADAPTERS, self._follow)
        self._readers.close(wait=True)
        self._collection_requests.put(False)
        self._collector.join()

    def register(
        self,
        name: str,
        source: Source,
        *,
        weights: LoraWeights | None = None,
        replace: bool = True,
        modality: str | None = None,
        pinned: bool | None = None,
        launch: bool = False,
        staged: bool = False,
        allowance: Allowance = OPERATOR,
    ) -> Registration:
        """Reads an adapter, or takes the given `weights`, and points `name` at it. On failure the name is as it was.

        At a `launch`, nothing happens if the last launch gave the same adapter, so later replacements outlast a
        restart. A `staged` version is stored, but the name goes on serving what it did.
        """
        owner = allowance.share.name
        self.check_free(name, replace, allowance)
        with writing(), self._blobs.scratch() as scratch:
            job = self._readers.submit(allowance.share, self._prepare, owner, name, source, weights, Path(scratch))
            candidate, entry = job.result()
            identity = hashlib.sha256(f"{entry.digest} {candidate.text!r}".encode()).hexdigest() if launch else None
            notices = candidate.notices
            if modality and candidate.text:
                notices += (_ONLY_BY_NAME,)
            if not modality:
                notices += self._near_copy_notices(name, candidate, allowance)
            details = {**entry.details, "created": int(time.time()), "notices": notices}
            entry = dataclasses.replace(
                entry, details=details, modality=modality, pinned=pinned, launched=identity, staged=staged
            )
            with self._loose_files.uploading(entry.files):
                checkpoint()  # the request may have been aborted while the adapter was read
                self._store(candidate, entry, replace, allowance)
                registration = self.history(name, owner)[-1] if staged else self.get(name, owner)
        for notice in notices:
            logger.warning("Adapter %r: %r", name, notice)
        return registration

    def _near_copy_notices(self, name: str, candidate: Candidate, allowance: Allowance) -> tuple[str, ...]:
        by_modality = self.resolve((), "", modal=True).by_modality
        former = self.catalog.find(allowance.share.name, name) if by_modality else None
        if not by_modality or (former and former.modality):  # a later version keeps its name's modality
            return ()
        arguments = candidate.adapter.manifest.digest, candidate.weights, by_modality
        return tuple(self._readers.submit(allowance.share, self._near_copies.notices, *arguments).result())

    def check_free(self, name: str, replace: bool, allowance: Allowance) -> None:
        check_name(name, self._base_names)
        allowance.check()
        owner = allowance.share.name
        most = allowance.most_names
        taken = self.catalog.find(owner, name)
        if taken and not replace:
            raise AdapterError(f"An adapter named {name!r} is already loaded")
        if not taken and most is not None and self.catalog.count(owner) >= most:
            raise LimitError(f"The limit of {most:,} adapters is reached", _RETRY_LATER, "max_adapters")

    def _prepare(
        self, owner: str, name: str, source: Source, weights: LoraWeights | None, scratch: Path
    ) -> tuple[Candidate, Entry]:
        candidate = self.intake.adopt(weights) if weights else self.intake.examine(source, scratch)
        candidate.weights.save(scratch / "changes")
        manifest = candidate.adapter.manifest
        weights_file = self._blobs.prepare(scratch / "changes")
        tokenizer = None
        if candidate.tokenizer:
            (scratch / "tokenizer").write_bytes(candidate.tokenizer)
            tokenizer = self._blobs.prepare(scratch / "tokenizer")
        text = candidate.text.model_dump() if candidate.text else None
        template = (candidate.text and candidate.text.template) or ""
        labels = candidate.text.classifier.labels if candidate.text and candidate.text.classifier else []
        size = weights_file.size + len(candidate.tokenizer or "") + len(template) + sum(map(len, labels))
        details = {"source": source.location, "revision": source.revision, "subfolder": source.subfolder}
        if source.expert_layout:  # only if set, so that an earlier release can read the other records
            details["expert_layout"] = source.expert_layout
        shown = {"digest": manifest.digest, "rank": manifest.rank, "size": size, **details}
        digest = self._layout.adapter(manifest, owner).digest
        entry = Entry(owner, name, digest, manifest.model_dump(), weights_file, tokenizer, text, shown)
        return candidate, entry

    def _store(self, candidate: Candidate, entry: Entry, replace: bool, allowance: Allowance) -> None:
        self.check_free(entry.name, replace, allowance)
        most = allowance.most_bytes
        if most is not None:
            size = self.catalog.stored_after(entry)
            if size > most:
                problem = f"That makes {size:,} bytes of adapters; the limit is {most:,}"
                raise LimitError(problem, _RETRY_LATER, "max_adapter_bytes")
        former = self.catalog.find(entry.owner, entry.name)
        if entry.staged and former and former.current != NO_VERSION and entry.modality not in (None, former.modality):
            raise ConflictError("A staged version cannot change the modality of a name that is serving", "modality")
        if entry.launched and former and former.launched == entry.launched:
            return
        self._changed(collect=self.catalog.add(entry))
        self._tiers.offer(self._layout.adapter(candidate.adapter.manifest, entry.owner), candidate.packed)

    def remove(self, selector: str, owner: str) -> Registration:
        """Removes `name` with all its versions, or `name@version` alone."""
        with self._write_lock:
            record = find_version(self.catalog, selector, owner)
            if "@" in selector:
                self._change(record.name, owner, lambda rollout: rollout.remove(record.version))
            else:
                self.catalog.remove(record)
                self._changed()
            self._collect()
        return registration_of(record)

    def remove_all(self, owner: str) -> None:
        with self._write_lock:
            self._changed(collect=self.catalog.remove_all(owner))

    def promote(self, name: str, version: int, owner: str) -> Registration:
        return self._change(name, owner, lambda rollout: rollout.promote(version), take_precedence=True)

    def split(self, name: str, weights: Mapping[int, float], owner: str) -> Registration:
        return self._change(name, owner, lambda rollout: rollout.split(weights))

    def roll_back(self, name: str, version: int | None, owner: str) -> Registration:
        return self._change(name, owner, lambda rollout: rollout.roll_back(version))

    def rollback_target(self, name: str, owner: str) -> int | None:
        history = self.catalog.history(owner, find_version(self.catalog, name, owner).name)
        return rollout_of(history).rollback_target if history else None

    def _change(
        self, name: str, owner: str, change: Callable[[Rollout], None], take_precedence: bool = False
    ) -> Registration:
        """Applies a change to a name's rollout, and returns the current version."""
        with self._write_lock:
            before = find_version(self.catalog, name, owner, versioned=False)
            history = self.catalog.history(owner, name)
            rollout = rollout_of(history)
            change(rollout)
            self.catalog.save(history, rollout, take_precedence)
            self._changed()
            return registration_of(self.catalog.find(owner, name) or before)

    def update(
        self, selector: str, owner: str, pinned: bool | None, kept: bool | None, suspended: bool | None, by_tenant: bool
    ) -> Registration:
        """Sets the flags that are given. A suspension is for the whole name, unless the selector has a version."""
        with self._write_lock:
            record = find_version(self.catalog, selector, owner)
            of_name = {} if pinned is None else {"pinned": pinned}
            of_version: dict[str, object] = {} if kept is None else {"kept": kept}
            if suspended is not None:
                if by_tenant:
                    _check_tenant_may_suspend(selector, record)
                if "@" in selector:
                    actor = "tenant" if by_tenant else "operator"
                    of_version["suspended_by"] = actor if suspended else None
                else:
                    of_name["suspended"] = suspended
            self.catalog.change(record, of_name, of_version)
            self._changed()
            return self.get(selector, owner)

    def get(self, selector: str, owner: str) -> Registration:
        """Looks up a registration by `name` or `name@version`."""
        return registration_of(find_version(self.catalog, selector, owner))

    def history(self, name: str, owner: str) -> list[Registration]:
        return [
            registration_of(record)
            for record in self.catalog.history(owner, find_version(self.catalog, name, owner).name)
        ]

    def all(self, owner: str, after: str, limit: int | None, search: str) -> list[Registration]:
        return [registration_of(record) for record in self.catalog.page(owner, after, limit, search)]

    def resolve(
        self, stack: Sequence[tuple[str, float]], tenant: str, modal: bool, user: str | None = None
    ) -> Selection:
        """Resolves a request's stack of (`name` or `name@version`, scale) to stored versions, and holds them.

        The tenant's own names come before the operator's. With `modal`, the modalities' default adapters are resolved
        too. `user` decides between the versions of a name whose traffic is split.
        """
        with self._lookups.one():
            named = tuple(
                self._level(answering_version(self.catalog, selector, tenant, user), scale) for selector, scale in stack
            )
            newest = {record.modality: record for record in (self.catalog.modal() if modal else ())}
            by_modality = {
                modality: self._level(self.catalog.for_user(record, user), 1.0) for modality, record in newest.items()
            }
            selection = Selection(named, by_modality)
            if any(level.text and level.text.tokenizer for level in named):
                with self._holders_lock:
                    self._selections.add(selection)
        return selection

    def read(self, adapter: Adapter) -> Packed:
        """Reads an adapter's weights from the disk, and packs them."""
        return self._with_weights(adapter, self._layout.pack)

    def export(self, selector: str, folder: Path, allowance: Allowance) -> Registration:
        """Writes one of the owner's versions into an existing folder, as a PEFT adapter."""
        with self._lookups.one():
            level = self._level(find_version(self.catalog, selector, allowance.share.name), 1.0)
            selection = Selection((level,), {})
            with self._holders_lock:
                self._selections.add(selection)  # which keeps its tokenizer too
        self._readers.submit(allowance.share, self._export, selection, folder).result()
        return level.registration

    def _export(self, selection: Selection, folder: Path) -> None:
        (level,) = selection.named
        self._with_weights(level.adapter, lambda weights: write_adapter(weights, self.intake.reader, folder))
        if level.text:
            tokenizer = level.text.tokenizer and self.read_tokenizer(level.text.tokenizer)
            self.intake.text_reader.write(level.text, tokenizer, folder)

    def _with_weights(self, adapter: Adapter, use: Callable[[LoraWeights], Value]) -> Value:
        blob = self.catalog.content(adapter.digest).blob
        try:
            with self._blobs.opened(blob) as path:
                return use(LoraWeights.load(path))
        except (StorageError, OSError):
            if self.catalog.content(adapter.digest).blob == blob:
                raise
        return self._with_weights(adapter, use)  # the same values were stored again meanwhile, as another file

    def read_tokenizer(self, digest: str) -> str:
        with self._blobs.opened(digest) as path:
            return path.read_text("utf-8")

    def _level(self, record: Record, scale: float) -> Level:
        adapter = self._held.get(record.content)
        if adapter is None:
            manifest = Manifest.model_validate(self.catalog.content(record.content).manifest)
            fresh = self._layout.adapter(manifest, record.owner)
            with self._holders_lock:
                adapter = self._held.setdefault(record.content, fresh)  # another lookup may have been faster
        return Level(registration_of(record), adapter, record.text and OwnText(**record.text), scale)

    def _changed(self, collect: bool = False) -> None:
        with self._catalog_lock:
            self._tiers.pin(self.catalog.pinned())
        if collect:
            self._collect()

    def _follow(self) -> bool:
        """Catches up after a change in any process.

        Returns whether orphans are left, which another process may yet release.
        """
        if not self._members.together:
            return False
        self._changed()
        return self._sweep()

    def _collect(self) -> None:
        """Deletes unused content. A failure loses nothing, and the next change tries again."""
        try:
            with self._write_lock:
                self.catalog.find_orphans()
                self._sweep()
        except (StorageError, OSError) as error:
            logger.warning("Unused adapters could not be deleted: %s", error)

    def _sweep(self) -> bool:
        """Deletes the orphans that nothing holds, and returns whether any are left.

        An orphan is deleted once each live process has seen it and found that none of its requests holds it.
        """
        with self._catalog_lock:
            orphans = self.catalog.orphans()
            if not orphans:
                return False
            held = self._holding(orphans)
            others = self._members.others("seen", "held")
            for digest in orphans.keys() - held:
                self._tiers.evict(digest)
            newest = max(orphans.values())
            if others and self._last_published != (newest, held):
                self._members.say(seen=newest, held=sorted(held))
                self._last_published = newest, held
        seen_by_all = min((member.seen for member in others), default=math.inf)
        held = held.union(*(member.held for member in others))
        unheld = {digest: since for digest, since in orphans.items() if since <= seen_by_all and digest not in held}
        if unheld:
            with self._write_lock:
                self.catalog.collect(unheld)
        return len(unheld) < len(orphans)

    def _holding(self, orphans: Collection[str]) -> set[str]:
        """Returns the orphans that this process's requests hold, and asks for a collection when each is released."""
        self._lookups.wait_for_earlier()  # later ones cannot find these, so those not held now never will be
        with self._holders_lock:
            held = {digest: adapter for digest in orphans if (adapter := self._held.get(digest))}
            selections = list(self._selections)
        for holder in {*held.values(), *selections}.difference(self._awaited):
            self._awaited.add(holder)
            weakref.finalize(holder, self._collection_requests.put, True)
        texts = (level.text for selection in selections for level in selection.named)
        return {*held, *(text.tokenizer for text in texts if text and text.tokenizer and text.tokenizer in orphans)}

    def _collect_when_asked(self) -> None:
        while self._collection_requests.get():
            self._collect()
