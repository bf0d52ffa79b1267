"""Writes `LoraWeights` as a PEFT folder: the reverse of the reader.

The files that were registered are not kept, so the folder computes the same, but may spell it differently.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from polyrank.errors import AdapterError, ConflictError
from polyrank.lora.peft.base import BaseTensors
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.saved import WRAPPED
from polyrank.lora.peft.sources import CONFIG, WEIGHTS
from polyrank.lora.peft.tables import base_table
from polyrank.lora.targets import CLASSIFIER, Target
from polyrank.lora.weights import LoraWeights, ModuleWeights

_PEFT_VERSION = "0.19.0"  # the first release with the layout of experts that is written here
_ROUNDING = 1e-5  # how far a value that is computed from the base model's may move, there and back


def write_adapter(weights: LoraWeights, reader: AdapterReader, folder: Path) -> None:
    """Writes the config and the weights into `folder`, and checks that they read back as they were."""
    writing = _Writing(weights, reader)
    (folder / CONFIG).write_text(json.dumps(writing.config(), indent=2))
    tensors = {f"base_model.model.{key}": tensor.contiguous().clone() for key, tensor in writing.tensors.items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    try:
        _check_same(weights, reader.read(folder)[0])
    except AdapterError as error:
        raise ConflictError(f"This adapter cannot be written as a PEFT folder: {error}") from error


def _check_same(stored: LoraWeights, written: LoraWeights) -> None:
    def values(weights: LoraWeights) -> dict[str, Tensor]:
        found = dict(weights.parameters)
        for module, module_weights in weights.updates.items():
            found |= {f"{module}:{name}": tensor for name, tensor in module_weights.tensors.items()}
            found[f"{module}:scale"] = torch.tensor(module_weights.scale)
        return found

    before = values(stored)
    after = values(written)
    for name in sorted(before.keys() | after.keys()):
        old = before.get(name)
        new = after.get(name)
        if old is None or new is None or old.shape != new.shape or not _is_close(old, new):
            raise AdapterError(f"{name} would change")


def _is_close(first: Tensor, second: Tensor) -> bool:
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first.float(), second.float(), rtol=_ROUNDING, atol=_ROUNDING)


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


class _Writing:
    """One adapter's tensors under PEFT's keys, and what its config must say of them."""

    def __init__(self, weights: LoraWeights, reader: AdapterReader) -> None:
        self._weights = weights
        self._layout = reader.layout
        self._base = BaseTensors(reader.base)
        self._vocabulary = weights.vocabulary or reader.layout.vocabulary
        self.tensors: dict[str, Tensor] = {}
        self._target_modules: list[str] = []
        self._target_parameters: list[str] = []
        self._modules_to_save: list[str] = []
        self._ranks_and_scales: dict[str, tuple[int, float]] = {}  # by the paths in the first two lists
        self._has_biases = False
        self._write_tables()
        self._write_parameters()
        for target in self._layout.targets:
            if target.module in weights.updates:
                self._write_module(target, weights.updates[target.module])

    def config(self) -> dict[str, Any]:
        modules = self._weights.updates.values()
        task = None
        if self._layout.labels(self._weights):
            task = "SEQ_CLS"
        elif self._weights.trigger:
            task = "CAUSAL_LM"
        optional = {
            "target_parameters": self._target_parameters,
            "modules_to_save": self._modules_to_save,
            "use_dora": any(module.gain is not None for module in modules),
            "lora_bias": any(module.bias is not None for module in modules),
            "alora_invocation_tokens": self._weights.trigger,
        }
        return {
            "peft_type": "LORA",
            "peft_version": _PEFT_VERSION,
            "task_type": task,
            "base_model_name_or_path": self._base.base.name,
            **_ranks_and_alphas(self._ranks_and_scales),
            "target_modules": self._target_modules,
            "bias": "all" if self._has_biases else "none",
            **{name: value for name, value in optional.items() if value},
        }

    def _of(self, module: str) -> ModuleWeights:
        return self._weights.updates.get(module, ModuleWeights())

    def _own_path(self, module: str) -> str:
        """Returns the path of a module's own weight and bias, which a LoRA wraps."""
        return module + WRAPPED if self._of(module).rank else module

    def _table(self, target: Target) -> Tensor:
        """Returns the embedding or the head as the adapter has it: resized, and with its own rows."""
        own = self._of(target.module)
        matrix = base_table(target.kind, self._layout, self._base)
        matrix = functional.pad(matrix, (0, 0, 0, self._vocabulary - len(matrix)))
        if own.tokens is None or own.rows is None:
            return matrix
        dtype = torch.promote_types(matrix.dtype, own.rows.dtype)
        return matrix.to(dtype).index_copy(0, own.tokens, own.rows.to(dtype))

    def _write_tables(self) -> None:
        """Writes a changed embedding or head whole: under its LoRA if it has one, and otherwise as a trained copy.

        PEFT loads the former in place, so in a tied model the other table must be written too.
        """
        tables = {target: self._of(target.module) for target in self._layout.tables.values()}
        in_place = self._base.base.tied and any(own.rank and own.tokens is not None for own in tables.values())
        for target, own in tables.items():
            if target.kind == "head" and self._layout.labels(self._weights):
                continue
            if own.tokens is not None or self._weights.vocabulary or in_place:
                self.tensors[f"{self._own_path(target.module)}.weight"] = self._table(target)
                if not own.rank:
                    self._modules_to_save.append(target.module)

    def _write_parameters(self) -> None:
        """Writes what is replaced in towers, projectors and classifiers. PEFT takes a bias alone, or a whole module."""
        own = self._weights.parameters
        owners = {name.rpartition(".")[0] for name in own if not name.endswith(".bias")}
        whole = sorted(owner for owner in owners if not _is_within(owner, owners))
        self._modules_to_save += whole
        for name, part in self._layout.parameters.items():
            if _is_within(name, whole):
                if name in own or part != CLASSIFIER:
                    self.tensors[name] = own[name] if name in own else self._base[name]
            elif name in own:
                self.tensors[f"{self._own_path(name.removesuffix('.bias'))}.bias"] = own[name]
                self._has_biases = True

    def _write_module(self, target: Target, own: ModuleWeights) -> None:
        if target.kind == "norm" and own.shift is not None:
            name = f"{target.module}.weight"
            self.tensors[name] = self._base[name].float() + own.shift / target.factor
            self._modules_to_save.append(target.module)
            return
        if own.a is not None and own.b is not None:
            write = self._write_experts if target.experts else self._write_lora
            write(target, own, own.a, own.b)
        if own.shift is not None or target.module in self._modules_to_save:
            self._write_bias(target, own)

    def _write_lora(self, target: Target, own: ModuleWeights, a: Tensor, b: Tensor) -> None:
        path = target.module
        if self._is_bare_router(target):
            self._target_parameters.append(f"{path}.weight")
            self._ranks_and_scales[f"{path}.weight"] = own.rank, own.scale
        else:
            self._target_modules.append(path)
            self._ranks_and_scales[path] = own.rank, own.scale
        ones = [1] * len(target.patch)
        if target.kind == "embedding":
            self.tensors |= {f"{path}.lora_embedding_A": a, f"{path}.lora_embedding_B": b}
        else:
            self.tensors[f"{path}.lora_A.weight"] = a.reshape(own.rank, -1, *target.patch)
            self.tensors[f"{path}.lora_B.weight"] = b.reshape(*b.shape, *ones)
        if own.bias is not None:
            self.tensors[f"{path}.lora_B.bias"] = own.bias
        if own.gain is not None:
            norms = torch.addmm(self._matrix(target).float(), b.float(), a.float(), alpha=own.scale).norm(dim=1)
            magnitudes = (1 + own.gain) * norms
            self.tensors[f"{path}.lora_magnitude_vector"] = magnitudes.view(1, -1, *ones) if ones else magnitudes

    def _is_bare_router(self, target: Target) -> bool:
        """Whether this is a router beside experts. PEFT can reach it only as a parameter, as it is no linear layer."""
        parent, _, name = target.module.rpartition(".")
        own = self._of(target.module)
        is_plain = own.gain is None and own.bias is None
        return is_plain and name in ("gate", "router") and f"{parent}.experts" in self._layout.expert_modules

    def _matrix(self, target: Target) -> Tensor:
        """Returns the matrix that the LoRA is added to, as [outputs, inputs]."""
        if target.kind != "linear":
            return self._table(target).T if target.kind == "embedding" else self._table(target)
        name = f"{target.module}.weight"
        weight = self._weights.parameters.get(name, self._base[name]).flatten(1)
        return weight.T if target.transposed else weight

    def _write_bias(self, target: Target, own: ModuleWeights) -> None:
        bias = self._base.get(f"{target.module}.bias")
        if bias is None:
            return
        outputs = self._vocabulary if target.kind == "head" else target.outputs
        bias = functional.pad(bias.float(), (0, outputs - len(bias)))
        wanted = bias.clone()
        if own.tokens is not None:
            wanted[own.tokens] = 0
        if own.gain is not None:
            wanted += own.gain * wanted
        if own.shift is not None:
            wanted += own.shift
        is_copy = target.module in self._modules_to_save
        if is_copy or not _is_close(wanted, bias):
            self.tensors[f"{self._own_path(target.module)}.bias"] = wanted
            self._has_biases |= not is_copy

    def _write_experts(self, target: Target, own: ModuleWeights, a: Tensor, b: Tensor) -> None:
        """Writes PEFT's `target_parameters`, or a pair for each expert if gate and up have LoRAs of their own."""
        parent, _, projection = target.module.rpartition(".")
        a = a.expand(target.experts, -1, -1)
        b = b.expand(target.experts, -1, -1)
        if target.interleaved:
            b = torch.stack(b.chunk(2, dim=1), dim=2).flatten(1, 2)
        if self._of(f"{parent}.gate_proj").rank or self._of(f"{parent}.up_proj").rank:
            for expert in range(target.experts):
                path = f"{parent}.{expert}.{projection}"
                self._target_modules.append(path)
                self._ranks_and_scales[path] = own.rank, own.scale
                self.tensors |= {f"{path}.lora_A.weight": a[expert], f"{path}.lora_B.weight": b[expert]}
            return
        self._target_parameters.append(target.module)
        self._ranks_and_scales[target.module] = own.rank, own.scale
        is_inner = projection == "gate_up_proj" and self._of(f"{parent}.down_proj").rank
        path = parent + WRAPPED if is_inner else parent
        self.tensors[f"{path}.lora_A.weight"] = a.flatten(0, 1)
        self.tensors[f"{path}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)


def _ranks_and_alphas(ranks_and_scales: dict[str, tuple[int, float]]) -> dict[str, Any]:
    """Returns the settings that give each module its rank and scale. It is rsLoRA if only that has round alphas."""

    def round_alphas(is_rslora: bool) -> dict[str, float] | None:
        alphas = {}
        for path, (rank, scale) in ranks_and_scales.items():
            divisor = math.sqrt(rank) if is_rslora else rank
            alphas[path] = round(scale * divisor, 6)
            if alphas[path] / divisor != scale:
                return None
        return alphas

    plain = round_alphas(is_rslora=False)
    stabilised = None if plain else round_alphas(is_rslora=True)
    alphas = plain or stabilised or {path: scale * rank for path, (rank, scale) in ranks_and_scales.items()}
    ranks = {path: rank for path, (rank, _) in ranks_and_scales.items()}
    usual_rank = _most_common(ranks.values())
    usual_alpha = _most_common(alphas.values())
    return {
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "use_rslora": bool(stabilised),
        "rank_pattern": {path: rank for path, rank in ranks.items() if rank != usual_rank},
        "alpha_pattern": {path: alpha for path, alpha in alphas.items() if alpha != usual_alpha},
    }


def _most_common(values: Iterable[float]) -> float:
    return next((value for value, _ in Counter(values).most_common(1)), 1)
