"""Gathers what a file holds for each projection of a layer's experts, whether by expert or stacked, into one LoRA."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.saved import Saved, SavedModule
from polyrank.lora.peft.settings import MERGE, Settings
from polyrank.lora.targets import Target
from polyrank.lora.weights import ModuleWeights

RanksAndScales = Mapping[str, tuple[int, float]]  # by the module's path at training time

_MODULE = re.compile(
    r"(?P<parent>.+?)(?:\.(?P<expert>0|[1-9][0-9]{0,5}))?\.(?P<name>(?:gate_up|gate|up|down)_proj|w[123])"
)
_IN_LISTS = re.compile(r"\.(gate_up_proj|down_proj)s\.([0-9]+)$")  # as in Unsloth's 4-bit gpt-oss
_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# An expert that an adapter leaves out is stored as zeros. These bound the zeros by the file's own values.
_ZEROS_PER_VALUE = 16
_FREE_ZEROS = 1 << 24


@dataclass
class _Projection:
    """The saved modules of one target. Either factor may be `stacked` while the other is `by_expert`."""

    target: Target
    stacked: SavedModule
    by_expert: dict[int, SavedModule] = field(default_factory=dict)

    def is_stacked(self, role: str) -> bool:
        return role in self.stacked or not self.by_expert

    def paths(self) -> dict[int, str]:
        """For each adapted expert, the path of the module that has its A, which decides its rank and scale."""
        if self.is_stacked("lora_A"):
            return dict.fromkeys(range(self.target.experts), self.stacked.path)
        return {expert: module.path for expert, module in self.by_expert.items()}


class SavedExperts:
    """All of an adapter's LoRAs on experts."""

    def __init__(self, saved: Saved, settings: Settings, layout: Layout) -> None:
        self._projections: dict[str, _Projection] = {}
        for name, module in saved.modules.items():
            if "lora_A" in module or "lora_B" in module:
                self._add(name, module, layout)
        self._paths = {name: projection.paths() for name, projection in self._projections.items()}
        self._allowed_zeros = _FREE_ZEROS + _ZEROS_PER_VALUE * saved.values
        if self._projections:
            self._check_plain(settings)

    def paths(self) -> list[str]:
        """The modules whose ranks and scales `weights` needs."""
        return list(dict.fromkeys(path for by_expert in self._paths.values() for path in by_expert.values()))

    def weights(self, ranks_and_scales: RanksAndScales) -> dict[str, ModuleWeights]:
        """Takes the tensors, and returns each target's weights."""
        return {
            name: self._lora(self._projections[name], {expert: ranks_and_scales[path] for expert, path in own.items()})
            for name, own in self._paths.items()
        }

    def _add(self, name: str, module: SavedModule, layout: Layout) -> None:
        match = _MODULE.fullmatch(_IN_LISTS.sub(r".\2.\1", name))
        if not match or match["parent"] not in layout.expert_modules:
            return
        target_name = f"{match['parent']}.{_NAMES.get(match['name'], match['name'])}"
        target = layout.targets[layout.numbers[target_name]]
        projection = self._projections.setdefault(target_name, _Projection(target, SavedModule(target_name)))
        if match["expert"] is None:
            is_first = not projection.stacked.tensors
            projection.stacked = module
        elif int(match["expert"]) < target.experts:
            is_first = projection.by_expert.setdefault(int(match["expert"]), module) is module
        else:
            raise AdapterError(f"The adapter has {module.path}, but the model has {target.experts} experts there")
        if not is_first:
            raise AdapterError(f"The adapter holds {module.path} under two names")

    def _check_plain(self, settings: Settings) -> None:
        variants = [name for name in ("use_dora", "lora_bias", "alora_invocation_tokens") if getattr(settings, name)]
        if settings.init_lora_weights in ("pissa", "olora"):
            variants.append(f"init_lora_weights={settings.init_lora_weights}")
        if variants:
            raise AdapterError(f"The adapter sets {variants[0]}, but experts take only a plain LoRA or rsLoRA. {MERGE}")
        for name in self._projections:
            parent, _, projection = name.rpartition(".")
            if projection in ("gate_proj", "up_proj") and f"{parent}.gate_up_proj" in self._projections:
                raise AdapterError(f"The adapter has a LoRA on both {projection} and gate_up_proj of {parent}")

    def _lora(self, projection: _Projection, by_expert: Mapping[int, tuple[int, float]]) -> ModuleWeights:
        target = projection.target
        ranks = {expert: rank for expert, (rank, _) in by_expert.items()}
        a = self._factor(projection, "lora_A", {expert: (rank, target.inputs) for expert, rank in ranks.items()})
        b = self._factor(projection, "lora_B", {expert: (target.outputs, rank) for expert, rank in ranks.items()})
        scales = [by_expert[expert][1] if expert in by_expert else 0.0 for expert in range(target.experts)]
        distinct_scales = {scale for _, scale in by_expert.values()}
        if len(distinct_scales) > 1:
            b = b.float() * torch.tensor(scales)[:, None, None]
            distinct_scales = {1.0}
        if target.interleaved:
            b = torch.cat([b[:, 0::2], b[:, 1::2]], dim=1)
        return ModuleWeights(a=_once_if_shared(a), b=_once_if_shared(b), scale=distinct_scales.pop())

    def _factor(self, projection: _Projection, role: str, shapes: Mapping[int, tuple[int, int]]) -> Tensor:
        """Takes A or B as [experts or 1, rows, columns], given each adapted expert's shape."""
        experts = projection.target.experts
        largest = max(shapes.values())
        if projection.is_stacked(role):
            path = projection.stacked.path
            if twice := [module.path for module in projection.by_expert.values() if role in module]:
                raise AdapterError(f"The adapter holds {path}.{role} for all experts, and {twice[0]}.{role} as well")
            if min(shapes.values()) < largest:
                raise AdapterError(f"{path}.{role} is one tensor, but its experts differ in rank")
            stacked = projection.stacked.take(role, None, *largest)
            if len(stacked) not in (1, experts):
                raise AdapterError(f"{path}.{role} is for {len(stacked)} experts, but the model has {experts} there")
            return stacked

        if missing := shapes.keys() - projection.by_expert.keys():
            raise AdapterError(f"{projection.stacked.path} has no {role} for expert {min(missing)}")
        matrices = {expert: projection.by_expert[expert].take(role, *shape) for expert, shape in shapes.items()}
        self._allowed_zeros -= experts * largest[0] * largest[1] - sum(map(torch.numel, matrices.values()))
        if self._allowed_zeros < 0:
            raise AdapterError(
                f"The adapter leaves out so many experts that it would take over {_ZEROS_PER_VALUE} times its size "
                f"in memory. {MERGE}"
            )
        dtype = reduce(torch.promote_types, {matrix.dtype for matrix in matrices.values()})
        stacked = torch.zeros(experts, *largest, dtype=dtype)
        for expert, matrix in matrices.items():
            stacked[expert, : len(matrix), : matrix.shape[1]] = matrix
        return stacked


def _once_if_shared(factor: Tensor) -> Tensor:
    """Converters write a shared factor once for each expert. One copy is kept."""
    if len(factor) > 1 and all(torch.equal(factor[0], other) for other in factor[1:]):
        return factor[:1].clone()
    return factor
