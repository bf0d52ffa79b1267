"""The methods of `Engine` that manage adapters."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Literal

from polyrank.core.engine_core.client import CoreClient
from polyrank.core.frontend.adapters import Adapters
from polyrank.errors import AdapterError, RequestError, UnavailableError, validating_request
from polyrank.fairness import Share
from polyrank.lora.adapter import owned_digest
from polyrank.lora.peft.sources import ExpertLayout, Source
from polyrank.lora.registration import Registration, Split
from polyrank.lora.registry.registry import OPERATOR, AdapterRegistry, Allowance
from polyrank.multimodal.modality import Modality
from polyrank.tenants.directory import Directory
from polyrank.tenants.settings import Tenant

Tier = Literal["device", "host", "disk"]


class AdapterApi:
    """A base class of `Engine`, which sets these attributes as it starts."""

    tenants: Directory
    _adapters: Adapters
    _core: CoreClient
    _modalities: Mapping[str, Modality]
    _closed: bool

    @property
    def _registry(self) -> AdapterRegistry:
        self._core.check_alive()
        return self._adapters.registry

    def add_adapter(
        self,
        name: str,
        source: str | os.PathLike[str] | Mapping[str, IO[bytes]],
        revision: str | None = None,
        replace: bool = True,
        modality: str | None = None,
        *,
        subfolder: str | None = None,
        pinned: bool | None = None,
        launch: bool = False,
        tenant: str | None = None,
        public: bool = False,
        expert_layout: ExpertLayout | None = None,
        staged: bool = False,
    ) -> Registration:
        """Store a PEFT adapter as the name's next version. Requests already accepted keep the weights that they have.

        `source` is a folder, a hub id, a URL such as s3://..., or open files by their names. With a `modality`, it
        acts on every request that has such media, under the request's own adapter. With `launch`, a name that an
        earlier launch gave the same adapter is left as it is, even if it has been replaced since. `expert_layout`
        decides how to read an adapter on experts that was refused because two layouts fit it. A `staged` version does
        not become the current one, and answers only as `name@version` until it is promoted or has a share of a split.

        With a `tenant`, here and in the methods below, the name is that tenant's own. With `public`, the source can
        only be files or a public hub id.
        """
        if modality is not None and modality not in self._modalities:
            takes = ", ".join(self._modalities) or "only text"
            raise AdapterError(f"There is no modality {modality[:80]!r}; this model takes {takes}", "modality")
        if modality and tenant:
            raise AdapterError("A modality's adapter acts for every tenant, so it cannot belong to one", "modality")
        if isinstance(source, Mapping):
            origin = Source("upload", files=source, expert_layout=expert_layout)
        else:
            origin = Source(os.fspath(source), revision, subfolder, public=public, expert_layout=expert_layout)
        return self._registry.register(
            name,
            origin,
            replace=replace,
            modality=modality,
            pinned=pinned,
            launch=launch,
            staged=staged,
            allowance=self._allowance(tenant),
        )

    def check_adapter_name(self, name: str, tenant: str | None = None) -> None:
        """Raises what `add_adapter` would for the name alone, before anything is uploaded."""
        self._registry.check_free(name, True, self._allowance(tenant))

    def _allowance(self, tenant: str | None) -> Allowance:
        if tenant is None:
            return OPERATOR
        found = self._tenant(tenant)
        return Allowance(
            share=Share(tenant, found.weight),
            most_names=found.limits.max_adapters,
            most_bytes=found.limits.max_adapter_bytes,
            check=lambda: self._tenant(found.id),
        )

    def _owner(self, tenant: str | None) -> str:
        return "" if tenant is None else self._tenant(tenant).id

    def _tenant(self, tenant: str) -> Tenant:
        self._refresh()
        return self.tenants.get(tenant)

    def _check_open(self) -> None:
        """For what reads only the stored state, which a dead engine still has."""
        if self._closed:
            raise UnavailableError("The engine was closed")

    def _refresh(self) -> None:
        self._core.check_alive()
        if self.tenants.shared:
            self.tenants.refresh()

    def remove_adapter(self, name: str, tenant: str | None = None) -> Registration:
        """Remove an adapter with all its versions, or `name@version` alone if that is not serving.

        This returns at once; the weights are freed when the last request that uses them ends.
        """
        return self._registry.remove(name, self._owner(tenant))

    def roll_back_adapter(self, name: str, version: int | None = None, tenant: str | None = None) -> Registration:
        """Return to a stored version, and end any split.

        By default that is the version that last served before the current one and was not itself rolled back. While a
        split tries out newer or staged versions, it is the current one.
        """
        return self._registry.roll_back(name, version, self._owner(tenant))

    def rollback_target(self, name: str, tenant: str | None = None) -> int | None:
        """Return the version that `roll_back_adapter` would return to by default, if there is one."""
        return self._registry.rollback_target(name, self._owner(tenant))

    def promote_adapter(self, name: str, version: int, tenant: str | None = None) -> Registration:
        """Make a stored version the current one, and end any split."""
        return self._registry.promote(name, version, self._owner(tenant))

    def split_adapter(self, name: str, weights: Mapping[int, float], tenant: str | None = None) -> Registration:
        """Share the name's requests out among versions by weight, such as `{1: 90, 2: 10}`.

        Requests with the same `user` get the same version. Giving all the weight to the current version ends a split.
        """
        with validating_request():
            weights = Split.model_validate({"weights": weights}).weights
        return self._registry.split(name, weights, self._owner(tenant))

    def update_adapter(
        self,
        name: str,
        pinned: bool | None = None,
        kept: bool | None = None,
        suspended: bool | None = None,
        tenant: str | None = None,
        *,
        by_tenant: bool = False,
    ) -> Registration:
        """Change an adapter's flags. `name` may be `name@version`.

        A `pinned` name stays in memory; a `kept` version outlasts newer ones. `suspended` is for the whole name, or for
        `name@version` alone. `by_tenant` allows only the latter, and cannot end a suspension by the operator.
        """
        return self._registry.update(name, self._owner(tenant), pinned, kept, suspended, by_tenant)

    def adapter(self, name: str, tenant: str | None = None) -> Registration:
        """Look up an adapter's registration. `name` may be `name@version`."""
        return self._registry.get(name, self._owner(tenant))

    def download_adapter(self, name: str, folder: str | os.PathLike[str], tenant: str | None = None) -> Registration:
        """Write an adapter into a new or empty folder, as PEFT saves one. `name` may be `name@version`."""
        target = Path(folder)
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise RequestError(f"{target} is not an empty folder", "folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as unfinished:
            registration = self._registry.export(name, Path(unfinished), self._allowance(tenant))
            target.mkdir(exist_ok=True)
            for file in Path(unfinished).iterdir():
                shutil.move(file, target)
        return registration

    def adapter_versions(self, name: str, tenant: str | None = None) -> list[Registration]:
        return self._registry.history(name, self._owner(tenant))

    def adapters(
        self, after: str = "", limit: int | None = None, tenant: str | None = None, *, search: str = ""
    ) -> list[Registration]:
        """List the current version of each adapter, or its newest if all are staged, in order of name.

        With `search`, list only the names that contain it, whatever the case of its ASCII letters.
        """
        return self._registry.all(self._owner(tenant), after, limit, search)

    def suspended_adapters(self) -> list[tuple[str | None, str]]:
        """List the suspended adapters as (tenant, `name` or `name@version`). The operator's have the tenant None."""
        self._check_open()
        return [(owner or None, selector) for owner, selector in self._adapters.registry.catalog.suspended()]

    def adapter_tier(self, adapter: Registration) -> Tier:
        """Return the fastest memory tier that holds the adapter now."""
        return self.adapter_tiers([adapter])[0]

    def adapter_tiers(self, adapters: Sequence[Registration]) -> list[Tier]:
        """Do what `adapter_tier` does, for many adapters at once."""
        digests = [owned_digest(adapter.digest, adapter.tenant or "") for adapter in adapters]
        on_device = self._core.on_device(digests)
        on_host = self._adapters.host.residency.sizes
        return ["device" if digest in on_device else "host" if digest in on_host else "disk" for digest in digests]

    @property
    def largest_upload(self) -> int:
        """The most bytes that an adapter's files may have together."""
        return self._registry.intake.most_uploaded_bytes
