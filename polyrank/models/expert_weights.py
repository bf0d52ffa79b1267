"""Loads a layer's experts, whether the checkpoint has a tensor for each expert or one for all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import (
    EXPERT_ALIGN,
    EXPERT_TARGETS,
    ExpertMatrices,
    ExpertsLayer,
    Gate,
    Quantised,
    round_up,
)
from polyrank.lora.targets import DECODER, UNSHARDED, Shard, Target
from polyrank.models.weights import Weights, shard_of

_Matrix = Tensor | Quantised


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Where a layer's experts are, and their shape."""

    path: str  # of their module
    count: int
    hidden: int
    inner: int
    activation: Gate
    transposed: bool = False  # transformers holds each as [inputs, outputs]; `Weights` gives them upright even so
    interleaved: bool = False  # gate and up are in alternate outputs


def load_experts(spec: ExpertsSpec, weights: Weights, own_inner: range | None = None) -> ExpertsLayer:
    """With `own_inner`, only that slice of each expert's inner width is kept."""
    return _Loader(spec, weights, own_inner or range(spec.inner)).load()


def _changed(matrix: _Matrix, change: Callable[[Tensor], Tensor]) -> _Matrix:
    return matrix.by_outputs(change) if isinstance(matrix, Quantised) else change(matrix)


class _Loader:
    def __init__(self, spec: ExpertsSpec, weights: Weights, own: range) -> None:
        self._spec = spec
        self._weights = weights
        self._own = own
        self._fused = f"{spec.path}.0.down_proj.weight" not in weights
        sharded = len(own) < spec.inner
        own_up = range(spec.inner + own.start, spec.inner + own.stop)
        self._shards = {
            "gate_up_proj": Shard(outputs=(own, own_up)) if sharded else UNSHARDED,
            "gate_proj": Shard(outputs=(own,)) if sharded else UNSHARDED,
            "up_proj": Shard(outputs=(own,)) if sharded else UNSHARDED,
            "down_proj": Shard(inputs=own) if sharded else UNSHARDED,
        }

    def load(self) -> ExpertsLayer:
        return ExpertsLayer(self._spec.count, self._gate_up(), self._down(), self._spec.activation, self._add_targets())

    def _gate_up(self) -> ExpertMatrices:
        spec = self._spec
        shard = self._shards["gate_up_proj"]
        if self._fused:
            stored = self._weights.take_as_stored(f"{spec.path}.gate_up_proj", spec.count, 2 * spec.inner, spec.hidden)
            by_expert = self._split(shard_of(_changed(stored, self._gate_first), shard))
        else:
            by_expert = [
                [self._of_expert(expert, name, spec.inner, spec.hidden) for name in ("gate_proj", "up_proj")]
                for expert in range(spec.count)
            ]
        bias = self._bias("gate_up_proj", 2 * spec.inner)
        if bias is not None:
            bias = torch.as_tensor(shard_of(self._gate_first(bias[..., None]), shard))[..., 0]
        return self._stack(by_expert, bias, 2 * len(self._own))

    def _down(self) -> ExpertMatrices:
        spec = self._spec
        if self._fused:
            stored = self._weights.take_as_stored(f"{spec.path}.down_proj", spec.count, spec.hidden, spec.inner)
            by_expert = self._split(shard_of(stored, self._shards["down_proj"]))
        else:
            by_expert = [
                [self._of_expert(expert, "down_proj", spec.hidden, spec.inner)] for expert in range(spec.count)
            ]
        bias = self._bias("down_proj", spec.hidden)
        return self._stack(by_expert, None if self._own.start else bias, spec.hidden)  # the ranks' outputs are summed

    def _gate_first(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1) if self._spec.interleaved else tensor

    def _split(self, stored: _Matrix) -> list[list[_Matrix]]:
        selections = (partial(torch.select, dim=0, index=expert) for expert in range(self._spec.count))
        return [[_changed(stored, select)] for select in selections]

    def _of_expert(self, expert: int, name: str, outputs: int, inputs: int) -> _Matrix:
        stored = self._weights.take_as_stored(f"{self._spec.path}.{expert}.{name}.weight", outputs, inputs)
        return shard_of(stored, self._shards[name])

    def _bias(self, name: str, outputs: int) -> Tensor | None:
        key = f"{self._spec.path}.{name}_bias"
        return self._weights.take(key, self._spec.count, outputs) if key in self._weights else None

    def _stack(self, by_expert: list[list[_Matrix]], bias: Tensor | None, outputs: int) -> ExpertMatrices:
        padding = round_up(outputs, EXPERT_ALIGN) - outputs
        matrices = []
        for *first_parts, last_part in by_expert:
            padded = _changed(last_part, partial(functional.pad, pad=(0, 0, 0, padding))) if padding else last_part
            matrices += [*first_parts, padded]
        if bias is not None:
            bias = self._weights.on_device(bias, self._weights.kernels.activation_dtype).contiguous()
        return ExpertMatrices(self._weights.pack(self._spec.path, matrices, self._weights.w8a8), bias, outputs)

    def _add_targets(self) -> int:
        spec = self._spec
        inner = len(self._own)
        shapes = (spec.hidden, 2 * inner), (spec.hidden, inner), (spec.hidden, inner), (inner, spec.hidden)
        first = len(self._weights.targets)
        for name, (inputs, outputs) in zip(EXPERT_TARGETS, shapes, strict=True):
            target = Target(
                module=f"{spec.path}.{name}",
                part=DECODER,
                inputs=inputs,
                outputs=outputs,
                kind="experts",
                shard=self._shards[name],
                transposed=spec.transposed,
                experts=spec.count,
                interleaved=spec.interleaved and name == "gate_up_proj",
            )
            self._weights.add_target(target)
        return first
