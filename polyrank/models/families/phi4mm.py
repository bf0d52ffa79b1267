"""Phi-4-multimodal: Phi-3's decoder, two towers, and a LoRA on the decoder for each of them.

Microsoft's repository needs remote code in transformers. Here its config and its tensors' names are translated to
those of transformers' native format instead.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar

import transformers

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.lora.layout import Layout
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.sources import CONFIG, WEIGHTS
from polyrank.lora.targets import tower_of
from polyrank.lora.weights import LoraWeights, ModuleWeights
from polyrank.models.dialect import DIALECTS, Dialect
from polyrank.models.families.phi4mm_audio import Phi4Audio, Phi4AudioEncoder
from polyrank.models.families.phi4mm_images import Phi4ImageEncoder, Phi4Images
from polyrank.models.family import Family, Files, Plugin
from polyrank.models.weights import Weights
from polyrank.sandbox import Sandbox

logger = logging.getLogger(__name__)

LORAS = {"image": "vision", "audio": "speech"}
_MEDIA = "model.embed_tokens_extend"
_MOST_RANK = 1024  # of a built-in adapter, which --max-lora-rank does not govern
_SPELLINGS = {"image_token": ("<|image|>", "<|endoftext10|>"), "audio_token": ("<|audio|>", "<|endoftext11|>")}
_AUDIO_FIELDS = {
    "attention_dim": "hidden_size",
    "attention_heads": "num_attention_heads",
    "linear_units": "intermediate_size",
    "conv_channels": "nemo_conv_channels",
    "t5_bias_max_distance": "bias_max_distance",
    "depthwise_seperable_out_channel": "depthwise_separable_out_channel",
}


class NativePhi4(Family):
    plugins: ClassVar = {"image": Plugin(Phi4Images, Phi4ImageEncoder), "audio": Plugin(Phi4Audio, Phi4AudioEncoder)}
    tower_paths: ClassVar = {
        "image": (f"{_MEDIA}.image_embed.img_processor.", f"{_MEDIA}.image_embed."),
        "audio": (f"{_MEDIA}.audio_embed.encoder.", f"{_MEDIA}.audio_embed."),
    }
    string_content = True
    end_tokens = ("<|end|>",)
    renames = (
        (r"\.base_layer(?=\.|$)", ""),
        (r"\.img_projection\.0\b", ".img_projection_up"),
        (r"\.img_projection\.2\b", ".img_projection_down"),
        (r"\.glb_GN$", ".global_img_feature_extensor"),
        (r"\.sub_GN$", ".sub_img_feature_extensor"),
        (r"\.audio_projection\.vision\.", ".audio_projection.vision_speech."),
        (r"\.audio_projection\.(\w+)\.0\b", r".up_proj_for_\1"),
        (r"\.audio_projection\.(\w+)\.2\b", r".down_proj_for_\1"),
        (r"\.(feed_forward_\w+)\.net\.0\.linear\b", r".\1.gate_up_proj"),
        (r"\.(feed_forward_\w+)\.net\.2\b", r".\1.down_proj"),
        (r"\.self_attn\.linear_(q|k|v|o)(ut)?\b", r".self_attn.\1_proj"),
    )

    def dialect(self, text_config: Any) -> Dialect:
        return DIALECTS["phi3"]

    def tokenizer(self, folder: Path) -> Any:
        """Loads the generic fast tokenizer. The config names GPT2Tokenizer, which would replace the split pattern."""
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        known = tokenizer.added_tokens_encoder
        tokens = {role: native if native in known else other for role, (native, other) in _SPELLINGS.items()}
        if missing := [token for token in tokens.values() if token not in known]:
            raise ConfigError(f"The tokenizer has no token {missing[0]}")
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)

    def processor(self, folder: Path) -> Any:
        images = transformers.Phi4MultimodalImageProcessor.from_pretrained(folder)
        audio = transformers.Phi4MultimodalFeatureExtractor.from_pretrained(folder)
        return transformers.Phi4MultimodalProcessor(images, audio, self.tokenizer(folder))

    def adapted_modalities(self, present: Collection[str]) -> Sequence[str]:
        return ["image"] if "image" in present else list(present)

    def variant(self, modality: str, present: Collection[str]) -> str:
        return "vision_speech" if modality == "audio" and "image" in present else ""

    def built_in_adapters(self, weights: Weights, layout: Layout, files: Files) -> dict[str, LoraWeights]:
        found = {modality: self.built_in(name, weights, layout, files) for modality, name in LORAS.items()}
        parts = set(layout.parameters.values())
        found = {modality: adapter for modality, adapter in found.items() if tower_of(modality) in parts}
        for modality, adapter in found.items():
            if not adapter:
                logger.warning("The checkpoint has no %s LoRA; give one with --default-mm-loras", LORAS[modality])
        return {modality: adapter for modality, adapter in found.items() if adapter}

    def built_in(self, name: str, weights: Weights, layout: Layout, files: Files) -> LoraWeights | None:
        folder = files.fetch([f"{name}-lora/{CONFIG}", f"{name}-lora/{WEIGHTS}"]) / f"{name}-lora"
        with closing(Sandbox()) as sandbox:
            return AdapterReader(layout, files.base(), _MOST_RANK, sandbox).read(folder)[0] if folder.is_dir() else None


class PublishedPhi4(NativePhi4):
    def config(self, folder: Path) -> Any:
        """Translates the published config to transformers' native one.

        The vision tower's sizes are in the remote code and not in the config. transformers' defaults equal them.
        """
        fields = hub.read_json(folder / "config.json", ConfigError)
        # Some who delete the audio tower delete its settings too.
        audio = (fields.pop("audio_processor", None) or {}).get("config", {})
        audio |= fields.pop("embd_layer").get("audio_embd_layer", {})
        audio |= audio.get("nemo_conv_settings", {}) | audio.get("relative_attention_bias_args", {})
        audio = {_AUDIO_FIELDS.get(name, name): value for name, value in audio.items()}
        native = vars(transformers.Phi4MultimodalAudioConfig())
        for name in "model_type", "architectures", "auto_map", "_attn_implementation":
            fields.pop(name, None)
        return transformers.Phi4MultimodalConfig(
            **fields, audio_config={name: value for name, value in audio.items() if name in native}
        )

    def built_in(self, name: str, weights: Weights, layout: Layout, files: Files) -> LoraWeights | None:
        """Reads a built-in LoRA from the model's shards, as the published code does, not from its own folder."""
        settings = hub.read_json(files.fetch(["config.json"]) / "config.json", ConfigError).get(f"{name}_lora")
        modules = {}
        for target in weights.targets:
            a = f"{target.module}.lora_A.{name}.weight"
            b = f"{target.module}.lora_B.{name}.weight"
            if settings and a in weights:
                rank = settings["r"]
                scale = settings["lora_alpha"] / settings["r"]
                modules[target.module] = ModuleWeights(
                    a=weights.take(a, rank, target.inputs), b=weights.take(b, target.outputs, rank), scale=scale
                )
        return LoraWeights(modules) if modules else None
