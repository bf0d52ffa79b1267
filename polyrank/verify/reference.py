"""The reference: transformers + PEFT in float32, on the same files as the engine, with weights dequantised."""

import copy
import logging
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from torch import Tensor

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.lora.peft.sources import CONFIG, WEIGHTS
from polyrank.lora.registration import Registration
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.weight_files import open_shards
from polyrank.multimodal.video import VideoModality
from polyrank.multimodal.video_decoding import open_video
from polyrank.verify.rewriting import PREFIX, Rewriter, layout_of, module_of

logger = logging.getLogger(__name__)


class Reference:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self._device = device
        self._model = self.load().to(device).eval()
        self._rewriter = Rewriter(checkpoint, self._model)
        self._adapted: Any = None

    def load(self) -> Any:
        checkpoint = self.checkpoint
        multimodal = bool(checkpoint.family.plugins_for(checkpoint.config))
        # transformers would make up a head that the config calls for, and might not find a text class's names.
        if checkpoint.quantisation or checkpoint.missing_towers or (checkpoint.tied and not checkpoint.tied_in_config):
            kinds = (
                transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
                if multimodal
                else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            )
            return self.filled(kinds[type(checkpoint.config)], self._dequantised())
        loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        return loader.from_pretrained(checkpoint.folder, dtype=torch.float32, trust_remote_code=False)

    def _dequantised(self) -> dict[str, Tensor]:
        """The engine reads all experts as [experts, outputs, inputs], but transformers holds some transposed."""
        checkpoint = self.checkpoint
        transposed = {target.module for target in layout_of(checkpoint).targets if target.experts and target.transposed}
        readers = checkpoint.served(open_shards(checkpoint.shards))
        if checkpoint.missing_towers:
            readers = {checkpoint.family.rename(name): read for name, read in readers.items()}
        return {name: read().mT.contiguous() if name in transposed else read() for name, read in readers.items()}

    def filled(self, kind: Any, tensors: dict[str, Tensor]) -> Any:
        """Builds a model of this class from unquantised tensors, even if the checkpoint is quantised."""
        config = copy.deepcopy(self.checkpoint.config)
        for section in config, config.get_text_config():
            vars(section).pop("quantization_config", None)
            section.tie_word_embeddings = self.checkpoint.tied
        config._attn_implementation = None  # transformers chooses, since not every model has SDPA
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        tower_paths = self.checkpoint.family.tower_paths
        absent = tuple(path for name in self.checkpoint.missing_towers for path in tower_paths[name])
        missing = [name for name in report["missing_keys"] if not name.startswith(absent)]
        if strays := sorted({*missing, *report["unexpected_keys"]}):
            raise ConfigError(f"transformers' model and the checkpoint disagree on {strays[0]}")
        return model

    def read_adapter(self, adapter: Registration) -> tuple[Any, dict[str, Tensor]]:
        folder = hub.fetch(adapter.source, adapter.revision, [CONFIG, WEIGHTS], ConfigError)
        if self._rewriter.is_needed(folder, adapter.expert_layout):
            logger.warning(
                "PEFT cannot read the layout of %s. It gets the weights as Polyrank read them, so that reading is not "
                "checked",
                adapter.source,
            )
            return self._rewriter.rewritten(folder, adapter.expert_layout)
        return peft.LoraConfig.from_pretrained(folder), load_file(folder / WEIGHTS)

    def inputs(self, text: str, media: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the model inputs for one message: an item of each modality in `media`, then the text."""
        modalities = self.checkpoint.modalities
        tokenizer = self.checkpoint.tokenizer
        if not self.checkpoint.chat_template:
            return {"input_ids": tokenizer(text, return_tensors="pt").input_ids}
        content: Any = [*({"type": name} for name in media), {"type": "text", "text": text}]
        if not modalities or self.checkpoint.family.string_content:
            content = "".join(modalities[name].placeholder for name in media) + text
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self.checkpoint.chat_template if modalities else None,
            add_generation_prompt=True,
            tokenize=False,
        )
        started = not modalities or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        given: dict[str, Any] = {}
        if "image" in media:
            given |= {"images": [media["image"]], "images_kwargs": dict(settings)}
        if "video" in media:
            given |= self._video_inputs(media["video"])
        if "audio" in media:
            given |= {"audio": [media["audio"][0]], "sampling_rate": media["audio"][1]}
        processor = next((modality.processor for modality in modalities.values()), tokenizer)
        inputs = processor(text=text, **given, add_special_tokens=not started, return_tensors="pt")
        return {name: tensor for name, tensor in inputs.items() if name not in ("attention_mask", "video_metadata")}

    def _video_inputs(self, content: Any) -> dict[str, Any]:
        """Returns the processor's arguments for a video: the frames that it samples, at their full size."""
        videos = self.checkpoint.modalities["video"]
        assert isinstance(videos, VideoModality)
        video = open_video(content)
        metadata = videos.sample(video, videos.defaults)
        frames = np.stack(list(video.read(metadata.frames_indices)))
        options = {"video_metadata": [metadata], "do_sample_frames": False, **videos.sizing(videos.defaults)}
        return {"videos": [frames], "videos_kwargs": options}

    @torch.no_grad()
    def logprobs(self, inputs: Mapping[str, Tensor], answer: Sequence[int], adapters: Sequence[Registration]) -> Tensor:
        """Returns the log-probabilities at each token of a given answer, as [answer tokens, vocabulary].

        An answer that crosses LongRoPE's switch takes two passes.
        """
        self._activate(adapters)
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        short = switch + 1 - inputs["input_ids"].shape[1]
        logprobs = self._forward(inputs, answer)
        if 0 < short < len(answer):
            logprobs[:short] = self._forward(inputs, answer[:short])
        return logprobs

    def _forward(self, inputs: Mapping[str, Tensor], answer: Sequence[int]) -> Tensor:
        fed = torch.tensor([answer[:-1]], dtype=torch.int64)
        inputs = {**inputs, "input_ids": torch.cat([inputs["input_ids"], fed], dim=1)}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(fed)], dim=1)
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits: Tensor = self._model(**inputs, logits_to_keep=len(answer), use_cache=False).logits
        return logits[0, -len(answer) :].log_softmax(-1).cpu()

    def _activate(self, adapters: Sequence[Registration]) -> None:
        """PEFT holds two adapters on parameters only if they are on the same ones, so no others stay beside those."""
        loaded = self._adapted.peft_config if self._adapted else {}
        unwanted = loaded.keys() - {adapter.digest for adapter in adapters}
        if any(loaded[name].target_parameters for name in unwanted):
            self._adapted.unload()
            vars(self._model).pop("peft_config", None)  # PEFT 0.18 leaves it behind
            self._adapted = None
        for adapter in adapters:
            if not self._adapted or adapter.digest not in self._adapted.peft_config:
                self._add(adapter)
        if self._adapted:
            self._adapted.base_model.set_adapter([adapter.digest for adapter in adapters])

    def _add(self, adapter: Registration) -> None:
        config, tensors = _with_current_paths(*self.read_adapter(adapter), self.checkpoint.family.rename)
        config.task_type = None  # the model is called directly, not through a task's wrapper
        with tempfile.TemporaryDirectory(prefix="polyrank-") as folder:
            config.save_pretrained(folder)
            save_file(tensors, Path(folder, WEIGHTS))
            try:
                self._adapted = self._adapted or peft.PeftModel(self._model, config, adapter.digest)
                outcome = self._adapted.load_adapter(folder, adapter.digest, torch_device=str(self._device))
            except (ValueError, RuntimeError) as error:
                raise ConfigError(f"PEFT cannot load the adapter {adapter.name!r}: {str(error)[:400]}") from error
        if outcome.unexpected_keys:
            raise ConfigError(f"PEFT has no place for {outcome.unexpected_keys[0]} of the adapter {adapter.name!r}")


def _with_current_paths(config: Any, tensors: Mapping[str, Tensor], rename: Any) -> tuple[Any, dict[str, Tensor]]:
    """Renames an adapter's modules to their paths in current transformers.

    PEFT would skip tensors under the paths of older transformers, with only a warning.
    """
    split = {key: key.removeprefix(PREFIX).rpartition(".lora_") for key in tensors}
    paths = {path: rename(path) for path, _, _ in split.values()}
    if any(old != new for old, new in paths.items()):
        for field in "rank_pattern", "alpha_pattern":
            pattern = getattr(config, field) or {}
            found = {new: pattern.get(get_pattern_key(pattern, old)) for old, new in paths.items()}
            setattr(config, field, {f"^{re.escape(new)}": value for new, value in found.items() if value is not None})
        _select_exactly(config, paths.values())
    elif config.target_parameters:  # PEFT would take a bare `gate_proj` to mean the experts' too, at twice the rank
        parameters = tuple(f".{name}" for name in config.target_parameters)
        modules = {module_of(key) for key in tensors} - {""}
        whole = [path for path in modules if not path.endswith(".experts")]
        _select_exactly(config, [path for path in whole if not f".{path}.weight".endswith(parameters)])
    return config, {f"{PREFIX}{paths[path]}.lora_{rest}": tensors[key] for key, (path, _, rest) in split.items()}


def _select_exactly(config: Any, modules: Iterable[str]) -> None:
    config.target_modules = set(modules)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
