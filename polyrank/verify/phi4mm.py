"""The reference for Phi-4-multimodal: transformers' native model, which cannot open the published layout itself."""

import re
from dataclasses import replace
from typing import Any

import peft
import transformers
from torch import Tensor

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.lora.registration import Registration
from polyrank.models.families.phi4mm import LORAS, PublishedPhi4
from polyrank.models.weight_files import open_shards
from polyrank.verify.reference import Reference


class Phi4Reference(Reference):
    def load(self) -> Any:
        checkpoint = self.checkpoint
        self._readers = checkpoint.served(open_shards(checkpoint.shards))
        tensors = {checkpoint.family.rename(key): read() for key, read in self._readers.items() if ".lora_" not in key}
        config = checkpoint.config
        processor = checkpoint.modalities["image"].processor
        config.vision_config.image_token_id = processor.image_token_id  # the published config has neither
        config.audio_config.audio_token_id = processor.audio_token_id
        model = self.filled(transformers.Phi4MultimodalForCausalLM, tensors)
        for layer in model.model.embed_tokens_extend.image_embed.img_processor.encoder.layers:
            layer.self_attn.is_causal = False  # a fault of transformers' port; the published code attends both ways
        return model

    def read_adapter(self, adapter: Registration) -> tuple[Any, dict[str, Tensor]]:
        checkpoint = self.checkpoint
        if adapter.source != checkpoint.source or not adapter.modality:
            return super().read_adapter(adapter)
        name = LORAS[adapter.modality]
        if not isinstance(checkpoint.family, PublishedPhi4):
            return super().read_adapter(replace(adapter, source=str(checkpoint.folder / f"{name}-lora"), revision=None))
        settings = hub.read_json(checkpoint.folder / "config.json", ConfigError)[f"{name}_lora"]
        suffix = f".{name}.weight"
        tensors = {
            key.replace(suffix, ".weight"): read() for key, read in self._readers.items() if key.endswith(suffix)
        }
        targets = "|".join({re.escape(key.rpartition(".lora_")[0]) for key in tensors})
        return peft.LoraConfig(r=settings["r"], lora_alpha=settings["lora_alpha"], target_modules=targets), tensors
