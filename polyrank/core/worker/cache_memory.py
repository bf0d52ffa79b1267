"""The device memory that outlasts a step: the KV pool, and each batch slot's recurrent state."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from polyrank.core.kv_cache.groups import CacheGroup, LayerPlace, place_layers
from polyrank.core.scheduler.output import StateCopy
from polyrank.core.worker.staging import upload
from polyrank.kernels.interface import ceil_div, round_up
from polyrank.layers.batch import LayerCache, LayerKV, LayerState
from polyrank.layers.cache_spec import RecurrentSpec, attention_specs
from polyrank.models.model import Model

_PAGES_PER_COPY = 1024  # of one layer each; bounds the memory in between
_STATE_ALIGN = 16  # values, so that every layer's state starts on a cache line
_BARE_PAGE = (1 << 16,)  # for a pipeline stage with no attention, whose pool holds only snapshots


class CacheLayout:
    """Where each of one rank's layers has its cache, and how large pages and states are."""

    def __init__(self, model: Model, groups: Sequence[CacheGroup], dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype or model.kernels.kv_dtype
        attention = attention_specs(model.cache_specs)
        sizes = [math.prod(spec.page_shape) for spec in attention]
        places = place_layers(groups, [spec.window for spec in attention], sizes)
        self.places: dict[object, LayerPlace] = dict(zip(attention, places, strict=True))
        self.depth = 1 + max((place.depth for place in places), default=0)
        self.page_shape = max((spec.page_shape for spec in attention), key=math.prod, default=_BARE_PAGE)
        self.page_bytes = self.depth * math.prod(self.page_shape) * self.dtype.itemsize

        self.state_offsets: dict[object, int] = {}
        state_values = 0
        for spec in model.cache_specs:
            if isinstance(spec, RecurrentSpec):
                self.state_offsets[spec] = state_values
                state_values += round_up(spec.size, _STATE_ALIGN)
        self.snapshot_pages = ceil_div(state_values * torch.float32.itemsize, self.page_bytes)
        self.state_bytes = self.snapshot_pages * self.page_bytes  # of one batch slot, padded to whole pages


class CacheMemory:
    """Its addresses never change. A snapshot is a batch slot's state, copied bit for bit into pages of the KV pool."""

    def __init__(
        self,
        model: Model,
        groups: Sequence[CacheGroup],
        kv_pages: int,
        batch_slots: int,
        dtype: torch.dtype | None = None,
    ) -> None:
        layout = CacheLayout(model, groups, dtype)
        self._snapshot_pages = layout.snapshot_pages
        self.kv = model.kernels.empty((layout.depth, 1 + kv_pages, *layout.page_shape), layout.dtype)
        self.states = model.kernels.empty((batch_slots, layout.state_bytes // torch.float32.itemsize), torch.float32)
        self.layers: list[LayerCache] = []
        for spec in model.cache_specs:
            if isinstance(spec, RecurrentSpec):
                self.layers.append(LayerState(self.states.narrow(1, layout.state_offsets[spec], spec.size)))
            else:
                depth, column, offset = layout.places[spec]
                pages = self.kv[depth].flatten(1).narrow(1, offset, math.prod(spec.page_shape))
                self.layers.append(LayerKV(pages.unflatten(1, spec.page_shape), column))

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        sources, destinations = upload(copies, torch.int64, self.kv.device).T
        for layers in self.kv.split(max(1, _PAGES_PER_COPY // len(sources))):
            layers[:, destinations] = layers[:, sources]

    def save_state(self, copy: StateCopy) -> None:
        if self._snapshot_pages:
            pool, pages, state = self._as_words(copy)
            pool.index_copy_(1, pages, state)

    def restore_state(self, copy: StateCopy) -> None:
        if self._snapshot_pages:
            pool, pages, state = self._as_words(copy)
            torch.index_select(pool, 1, pages, out=state)

    def _as_words(self, copy: StateCopy) -> tuple[Tensor, Tensor, Tensor]:
        """Another rank may need more pages than this one, which then leaves the last ones alone."""
        pool = self.kv.flatten(2).view(torch.int32)
        pages = upload(copy.pages[: self._snapshot_pages], torch.int64, pool.device)
        return pool, pages, self.states[copy.batch_slot].view(torch.int32).view(len(pool), len(pages), -1)
