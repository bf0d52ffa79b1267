"""Reads a PEFT folder into `LoraWeights`. Every tensor in it is served, or the adapter is refused."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.base import Base, BaseTensors
from polyrank.lora.peft.classifier import read_classifier
from polyrank.lora.peft.expert_layouts import unpack_parameters
from polyrank.lora.peft.experts import RanksAndScales, SavedExperts
from polyrank.lora.peft.saved import WRAPPED, Saved, SavedModule
from polyrank.lora.peft.settings import MERGE, Settings, read_settings
from polyrank.lora.peft.sources import CONFIG, WEIGHTS, ExpertLayout
from polyrank.lora.peft.split_qkv import fused_lora, split_projections
from polyrank.lora.peft.tables import base_table, read_tables
from polyrank.lora.targets import CLASSIFIER, DECODER, Target
from polyrank.lora.weights import LoraWeights, ModuleWeights
from polyrank.sandbox import Sandbox


@dataclass(frozen=True)
class AdapterReader:
    layout: Layout
    base: Base
    max_rank: int
    sandbox: Sandbox

    def read(self, folder: Path, expert_layout: ExpertLayout | None = None) -> tuple[LoraWeights, list[str]]:
        """Returns the adapter's weights, and the warnings to show to whoever registered it.

        The tensors memory-map the weights file, so that must be a copy that no trainer overwrites.
        """
        settings = read_settings(folder / CONFIG, expert_layout)
        notices = []
        try:
            tensors = load_file(folder / WEIGHTS)
        except (SafetensorError, OSError) as error:
            raise AdapterError(f"{WEIGHTS} cannot be read; is it truncated? {error}") from error
        if not tensors:
            raise AdapterError(f"{WEIGHTS} holds no tensors. With DeepSpeed or FSDP, gather the weights before saving")
        trained_on = settings.base_model_name_or_path or self.base.name
        if Path(trained_on).name.lower() not in self.base.name.lower().split("/"):
            notices.append(f"It was trained on {trained_on[:200]!r}. Its shapes fit, but is that the same model?")
        saved = Saved(tensors, self.layout)
        if not unpack_parameters(saved, settings, self.layout) and settings.expert_layout:
            notices.append("expert_layout is not used: the adapter has no tensor that it could describe")
        return _Reading(self, settings, saved).weights(), notices


class _Reading:
    """The state of reading one adapter."""

    def __init__(self, reader: AdapterReader, settings: Settings, saved: Saved) -> None:
        self._reader = reader
        self._settings = settings
        self._saved = saved
        self._layout = reader.layout
        self._base = BaseTensors(reader.base)
        self._tower_parameters = {name for name, part in self._layout.parameters.items() if part != CLASSIFIER}
        self._check_copies()
        self._vocabulary, self._tables = read_tables(saved, settings, self._layout, self._base)
        self._parameters = read_classifier(saved, settings, self._layout, self._base)

    def weights(self) -> LoraWeights:
        layout = self._layout
        modules = self._saved.modules
        experts = SavedExperts(self._saved, self._settings, layout)
        split = split_projections(self._saved, self._settings, layout)
        targets = [target for target in layout.targets if not target.experts]
        adapted = [modules[target.module] for target in targets if target.module in modules]
        adapted = [module for module in adapted if "lora_A" in module or "lora_B" in module]
        adapted += [module for parts in split.values() for module in parts]
        paths = [*(module.path for module in adapted), *experts.paths()]
        scales = self._settings.ranks_and_scales(paths, self._reader.sandbox)
        for name, module in modules.items():
            self._read_parameters(name, module)
        by_module = self._experts(experts, scales)
        for target in targets:
            module = modules.get(target.module, SavedModule(target.module))
            module_weights = self._module_weights(target, module, scales.get(module.path))
            if target.module in split:
                lora = fused_lora(target, split[target.module], scales)
                self._check_rank(lora.rank, f"{target.module} has rank {lora.rank}, the sum of q's, k's and v's")
                module_weights = replace(lora, shift=module_weights.shift)
            if module_weights.tensors:
                by_module[target.module] = module_weights
        self._check_nothing_else_changes()
        self._saved.finish()
        invocation_tokens = tuple(self._settings.alora_invocation_tokens or ())
        if invocation_tokens:
            self._check_alora(by_module, invocation_tokens)
        vocabulary = None if self._vocabulary == layout.vocabulary else self._vocabulary
        return LoraWeights(by_module, self._parameters, invocation_tokens, vocabulary)

    def _experts(self, experts: SavedExperts, scales: RanksAndScales) -> dict[str, ModuleWeights]:
        for path in experts.paths():
            rank, _ = scales[path]
            self._check_rank(rank, f"{path} has rank {rank}")
        return experts.weights(scales)

    def _check_rank(self, served_rank: int, finding: str) -> None:
        if served_rank > self._reader.max_rank:
            raise AdapterError(f"{finding}, above the limit of {self._reader.max_rank} (--max-lora-rank)")

    def _check_copies(self) -> None:
        """Refuses an adapter that lacks one of its `modules_to_save`, since the base's would silently be used."""
        owners = [*self._layout.numbers, *(name.rpartition(".")[0] for name in self._tower_parameters)]
        held = [
            name
            for name, module in self._saved.modules.items()
            if any(not role.startswith("lora_") for role in module.tensors)
        ]
        for copied in self._settings.modules_to_save or ():
            in_model = any(f".{copied}." in f".{owner}." for owner in owners)
            if in_model and not any(f"{copied}." in f"{name}." for name in held):
                raise AdapterError(f"modules_to_save lists {copied}, but the adapter has no weights for it")

    def _read_parameters(self, name: str, module: SavedModule) -> None:
        if f"{name}.bias" in self._tower_parameters and "bias" in module and "original_module.bias" in module:
            module.take("original_module.bias", None)  # PEFT saves it beside the copy that replaces it
        for role in [role for role in module.tensors if f"{name}.{role}" in self._tower_parameters]:
            original = self._base[f"{name}.{role}"]
            own = module.take(role, *original.shape)
            if not torch.equal(own.float(), original.float()):
                self._parameters[f"{name}.{role}"] = own

    def _base_weight(self, target: Target) -> Tensor:
        """Returns the matrix that the LoRA is added to, as [outputs, inputs] in float32."""
        if target.kind == "linear":
            name = f"{target.module}.weight"
            weight = self._parameters.get(name, self._base[name]).float().flatten(1)
            return weight.T if target.transposed else weight
        matrix = base_table(target.kind, self._layout, self._base)[: self._vocabulary].float()
        if target.kind in self._tables:
            matrix = self._tables[target.kind].over(matrix, self._vocabulary)
        return matrix.T if target.kind == "embedding" else matrix

    def _module_weights(
        self, target: Target, module: SavedModule, rank_and_scale: tuple[int, float] | None
    ) -> ModuleWeights:
        if target.kind == "norm":
            if "weight" not in module:
                return ModuleWeights()
            shift = module.take("weight", target.outputs).float() - self._base[f"{target.module}.weight"].float()
            return ModuleWeights(shift=shift * target.factor if shift.any() else None)
        if "weight" in module and not torch.equal(module.take("weight", None, None).float(), self._base_weight(target)):
            raise AdapterError(f"The adapter replaces {module.path}, a linear layer of the decoder, whole. {MERGE}")
        module_weights = ModuleWeights()
        if rank_and_scale:
            module_weights = self._lora(target, module, *rank_and_scale)
        if own := self._tables.get(target.kind):
            module_weights = replace(module_weights, tokens=own.tokens, rows=own.rows)
        return replace(module_weights, shift=self._bias_shift(target, module, module_weights))

    def _bias_shift(self, target: Target, module: SavedModule, module_weights: ModuleWeights) -> Tensor | None:
        """Returns what must be added to a layer's outputs for its bias to be the adapter's, or to stay the base's."""
        bias = self._base.get(f"{target.module}.bias")
        if bias is None:
            return None
        outputs = self._vocabulary if target.kind == "head" else target.outputs
        if "bias" in module and "original_module.bias" in module:  # PEFT saves it beside the copy that replaces it
            module.take("original_module.bias", outputs)
        bias = functional.pad(bias.float(), (0, outputs - len(bias)))
        wanted = module.take("bias", outputs).float() if "bias" in module else bias
        applied = bias.clone()
        if module_weights.tokens is not None:  # an adapter's own row of the head replaces the bias too
            applied[module_weights.tokens] = 0
        shift = wanted - applied
        if module_weights.gain is not None:  # `gain` multiplies the layer's bias too, which DoRA does not
            shift -= module_weights.gain * applied
        return shift if shift.any() else None

    def _check_nothing_else_changes(self) -> None:
        """Names a module that the model has but no adapter can change, such as a LayerNorm of the general model."""
        for name, module in self._saved.modules.items():
            if module.tensors and name.replace(WRAPPED, "") in self._layout.expert_modules:
                key, _ = next(iter(module.tensors.values()))
                raise AdapterError(f"The adapter holds {key}, but experts take only a LoRA. {MERGE}")
            if module.tensors and not self._layout.target(name) and self._is_frozen(f"{name}.weight"):
                raise AdapterError(
                    f"The adapter changes {module.path}, but on this model adapters act only on linear layers, "
                    f"the token embedding and the head. {MERGE}"
                )

    def _is_frozen(self, name: str) -> bool:
        return name not in self._layout.parameters and self._base.get(name) is not None

    def _lora(self, target: Target, module: SavedModule, rank: int, scale: float) -> ModuleWeights:
        settings = self._settings
        weight = cache(lambda: self._base_weight(target))
        converted = settings.init_lora_weights in ("pissa", "olora") and target.kind != "embedding"
        if converted:
            self._check_rank(2 * rank, f"{module.path} has rank {rank}, twice that once converted")
        self._check_rank(rank, f"{module.path} has rank {rank}")
        inputs = self._vocabulary if target.kind == "embedding" else target.inputs
        outputs = self._vocabulary if target.kind == "head" else target.outputs
        a = self._matrix(module, "A", rank, inputs)
        b = self._matrix(module, "B", outputs, rank)
        if converted:
            left, right = self._removed_from_base(target, weight, rank, scale)
            a = torch.cat([a.float(), right])
            b = torch.cat([b.float(), -left], dim=1)
        bias = module.take("lora_B.bias", outputs) if settings.lora_bias and target.kind != "embedding" else None
        gain = None
        if settings.use_dora:
            norms = torch.addmm(weight(), b.float(), a.float(), alpha=scale).norm(dim=1)
            shape = (1, outputs) if target.patch else (outputs,)
            magnitudes = module.take("lora_magnitude_vector", *shape)
            gain = magnitudes.flatten().float() / norms - 1  # near 0, where 16 bits are precise
        return ModuleWeights(a=a, b=b, scale=scale, bias=bias, gain=gain)

    def _matrix(self, module: SavedModule, letter: str, rows: int, columns: int) -> Tensor:
        """Takes a module's A or B. A block-diagonal matrix is saved with its blocks stacked, and is expanded here."""
        blocks = self._settings.use_bdlora
        names = blocks and (blocks.target_modules_bd_a if letter == "A" else blocks.target_modules_bd_b)
        if not blocks or not any(name in module.path for name in names or ()):
            return module.take(f"lora_{letter}", rows, columns)
        if rows % blocks.nblocks or columns % blocks.nblocks:
            raise AdapterError(f"use_bdlora has {blocks.nblocks} blocks, which do not divide {module.path}")
        stacked = module.take(f"lora_{letter}", rows, columns // blocks.nblocks)
        matrix: Tensor = torch.block_diag(*stacked.chunk(blocks.nblocks))
        return matrix

    def _removed_from_base(
        self, target: Target, weight: Callable[[], Tensor], rank: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the B and A for which PiSSA or OLoRA subtracted scale · B A from the weights before training."""
        initialiser = self._settings.init_lora_weights
        if target.kind != "linear" or target.patch or f"{target.module}.weight" in self._parameters or scale <= 0:
            raise AdapterError(
                f"init_lora_weights is {initialiser!r}, which cannot be undone on {target.module}. Convert the "
                "adapter with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
            )
        if initialiser == "pissa":
            left, right = self._reader.base.principal_factors(target.module, weight, rank)
            return left / scale, right
        basis = torch.linalg.qr(weight()[:, :rank]).Q  # the first columns of a QR depend on no later ones
        return basis, basis.T @ weight()

    def _check_alora(self, by_module: dict[str, ModuleWeights], invocation_tokens: tuple[int, ...]) -> None:
        if max(invocation_tokens) >= self._vocabulary:
            raise AdapterError(
                f"alora_invocation_tokens has token {max(invocation_tokens)}, outside the {self._vocabulary} tokens"
            )
        for name, module_weights in by_module.items():
            target = self._layout.targets[self._layout.numbers[name]]
            on_tokens = target.kind == "head" or (target.part, target.kind) == (DECODER, "linear")
            if module_weights.gain is not None or (module_weights.a is not None and not on_tokens):
                raise AdapterError(
                    f"alora_invocation_tokens is set, but an aLoRA has no meaning with DoRA or on {name}. "
                    "Train a plain one on the decoder's linear layers only"
                )
