"""Seeded adapters with random, non-zero weights, for a model's decoder."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from polyrank.errors import ConfigError
from polyrank.lora.peft.sources import CONFIG, WEIGHTS

_WEIGHT_STD = 0.1  # enough to change a greedy answer

EXPERTS = "experts"  # as a target: both matrices of every routed expert
# PEFT nests one wrapper for each of the two parameters, and its keys name neither.
EXPERT_WRAPPERS = {"gate_up_proj": "experts.base_layer", "down_proj": "experts"}


class RandomAdapters:
    def __init__(self, model: str) -> None:
        try:
            with torch.device("meta"):
                config = AutoConfig.from_pretrained(model, trust_remote_code=False)
                self._multimodal = config.get_text_config() is not config
                loader = AutoModelForImageTextToText if self._multimodal else AutoModelForCausalLM
                skeleton = loader.from_config(config, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ConfigError(f"{model} cannot be opened as a model: {error}") from error
        decoder = set(skeleton.get_decoder().modules()) - {skeleton.get_output_embeddings()}
        linears = ((name, module) for name, module in skeleton.named_modules() if isinstance(module, torch.nn.Linear))
        self._model = model
        self._linears = {name: linear for name, linear in linears if linear in decoder}
        self._experts = {name: module for name, module in skeleton.named_modules() if name.endswith(f".{EXPERTS}")}
        self._decoder = next(name for name, module in skeleton.named_modules() if module is skeleton.get_decoder())

    def write(self, folder: Path, seed: int, rank: int, targets: tuple[str, ...] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, file in self.files(seed, rank, targets).items():
            (folder / name).write_bytes(file.read())

    def files(self, seed: int, rank: int, targets: tuple[str, ...] = (), **more: Any) -> dict[str, IO[bytes]]:
        """Returns an adapter's files as PEFT saves them. By default it targets every linear layer of the decoder."""
        targets = targets or tuple(sorted({name.rpartition(".")[2] for name in self._linears}))
        linears = tuple(target for target in targets if target != EXPERTS)
        settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._model,
        }
        # A tower's projections have the same last names as the decoder's.
        pattern = rf"{re.escape(self._decoder)}\..*\.({'|'.join(map(re.escape, linears))})"
        settings |= {"r": rank, "lora_alpha": rank, "target_modules": pattern if self._multimodal else linears, **more}
        suffixes = tuple(f".{target}" for target in linears)
        sizes = {
            name: (rank, linear.in_features, linear.out_features)
            for name, linear in self._linears.items()
            if name.endswith(suffixes)
        }
        if EXPERTS in targets:
            settings["target_parameters"] = [f"{EXPERTS}.{parameter}" for parameter in EXPERT_WRAPPERS]
            settings["peft_version"] = "0.19.1"  # the first to store experts as they are written here
            sizes |= self._expert_sizes(rank)

        generator = torch.Generator().manual_seed(seed)
        tensors = {}
        for name, (ranks, inputs, outputs) in sizes.items():
            for matrix, shape in ("A", (ranks, inputs)), ("B", (outputs, ranks)):
                weight = _WEIGHT_STD * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{name}.lora_{matrix}.weight"] = weight.bfloat16()
        return {
            CONFIG: io.BytesIO(json.dumps(settings, indent=2).encode()),
            WEIGHTS: io.BytesIO(safetensors.torch.save(tensors)),
        }

    def _expert_sizes(self, rank: int) -> dict[str, tuple[int, int, int]]:
        """Returns all the experts' ranks together, the inputs and the outputs, by the path of PEFT's wrapper."""
        if not self._experts:
            raise ConfigError(f"{self._model} has no experts to adapt")
        sizes = {}
        for name, module in self._experts.items():
            for parameter, wrapper in EXPERT_WRAPPERS.items():
                count, outputs, inputs = getattr(module, parameter).shape
                if getattr(module, "is_transposed", False):
                    inputs, outputs = outputs, inputs
                sizes[name.removesuffix(EXPERTS) + wrapper] = count * rank, inputs, outputs
        return sizes
