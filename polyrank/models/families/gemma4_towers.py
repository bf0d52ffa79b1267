"""Gemma 4 with images, video and audio. The unified models have no towers: they project patches and samples."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from polyrank.models.encoder import Encoder
from polyrank.models.families.gemma4 import Gemma4Text
from polyrank.models.families.gemma4_audio import Gemma4Audio
from polyrank.models.families.gemma4_images import Gemma4Images, Gemma4Videos, patch_positions
from polyrank.models.family import Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.item import Pieces


class _Gemma4Encoder(Encoder):
    """Every projector of Gemma 4 is a norm and one linear layer."""

    _projector: Any

    def adopt_projector(self, tower_config: Any, text_config: Any, weights: Weights, path: str) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        self._projector = self.adopt(
            lambda: Gemma4MultimodalEmbedder(tower_config, text_config), weights, path, projector=("",)
        )

    def patches(self, pieces: Pieces) -> tuple[Tensor, Tensor]:
        """The patches of an image, or of some frames of a video, and their positions."""
        positions = self.on_device(patch_positions(*pieces[0]["grid"].tolist()))
        return self.stacked(pieces, "pixels"), positions.expand(len(pieces), -1, -1)

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        embeddings: Tensor = self._projector(features)
        return embeddings


class Gemma4VisionEncoder(_Gemma4Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(weights)
        self._vision = vision = config.vision_config
        self._tower = self.adopt(lambda: transformers.Gemma4VisionModel(vision), weights, "model.vision_tower")
        self.adopt_projector(vision, config.text_config, weights, "model.embed_vision")

    def tower(self, pieces: Pieces) -> Tensor:
        """Runs the tower without padding, so that attention needs no mask and pooling no [patches, tokens] matrix."""
        tower = self._tower
        pixels, positions = self.patches(pieces)
        states = tower.patch_embedder(pixels, positions, padding_positions=positions[..., 0] < 0)
        states = tower.encoder(states, attention_mask=None, pixel_position_ids=positions).last_hidden_state
        pool = self._vision.pooling_kernel_size
        columns = int(pieces[0]["grid"][1])
        width = self._vision.hidden_size
        squares = states.reshape(-1, pool, columns // pool, pool, width)
        features: Tensor = squares.mean((1, 3)).flatten(0, 1).float() * width**0.5
        if self._vision.standardize:
            features = (features - tower.std_bias) * tower.std_scale
        return features.to(states.dtype)


class Gemma4AudioEncoder(_Gemma4Encoder):
    modality = "audio"

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(weights)
        audio = copy.deepcopy(config.audio_config)
        audio._attn_implementation = None  # the tower has its own attention, which reads only its default kind of mask
        self._tower = self.adopt(lambda: transformers.Gemma4AudioModel(audio), weights, "model.audio_tower")
        self.adopt_projector(audio, config.text_config, weights, "model.embed_audio")

    def tower(self, pieces: Pieces) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or float32 convolutions keep only 10 bits
            features: Tensor = self._tower(self.stacked(pieces, "frames")).last_hidden_state
        return features[0]


class UnifiedVisionEncoder(_Gemma4Encoder):
    """What counts as its tower is one linear layer, with norms and position embeddings."""

    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        super().__init__(weights)
        self._embedder = self.adopt(
            lambda: Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config),
            weights,
            "model.embed_vision",
            projector=("multimodal_embedder.",),
        )
        self._projector = self._embedder.multimodal_embedder
        self._embedder.multimodal_embedder = nn.Identity()

    def tower(self, pieces: Pieces) -> Tensor:
        features: Tensor = self._embedder(*self.patches(pieces), return_dict=True).last_hidden_state
        return features.flatten(0, 1)


class UnifiedAudioEncoder(_Gemma4Encoder):
    """Its features are the samples themselves, a row for each token."""

    modality = "audio"

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(weights)
        self.adopt_projector(config.audio_config, config.text_config, weights, "model.embed_audio")

    def tower(self, pieces: Pieces) -> Tensor:
        return self.stacked(pieces, "frames")[0]


class Gemma4(Gemma4Text):
    decoder_path = "model.language_model"
    plugins: ClassVar[Mapping[str, Plugin]] = {
        "image": Plugin(Gemma4Images, Gemma4VisionEncoder),
        "audio": Plugin(Gemma4Audio, Gemma4AudioEncoder),
        "video": Plugin(Gemma4Videos),
    }
    tower_paths: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "image": ("model.vision_tower.", "model.embed_vision."),
        "audio": ("model.audio_tower.", "model.embed_audio."),
    }

    def plugins_for(self, config: Any) -> Mapping[str, Plugin]:
        configs = {"image": config.vision_config, "audio": config.audio_config, "video": config.vision_config}
        return {name: plugin for name, plugin in self.plugins.items() if configs[name] is not None}


class Gemma4Unified(Gemma4):
    plugins: ClassVar = {
        "image": Plugin(Gemma4Images, UnifiedVisionEncoder),
        "audio": Plugin(Gemma4Audio, UnifiedAudioEncoder),
        "video": Plugin(Gemma4Videos),
    }
    tower_paths: ClassVar = {
        "image": ("model.embed_vision.patch_dense.", "model.embed_vision."),
        "audio": ("model.embed_audio.",),
    }
    renames = (
        (r"^model\.embed_vision\.(?=embedding_projection)", "model.embed_vision.multimodal_embedder."),
        (r"^model\.vision_embedder\.", "model.embed_vision."),
    )
