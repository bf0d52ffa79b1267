"""transformers + PEFT on the same weights: the source of every right answer."""

import contextlib
import copy
import functools
import zlib
from pathlib import Path
from unittest import mock

import jinja2
import peft
import torch
import transformers

from polyrank.verify.gemma4 import with_published_masks

TOLERANCE = 2e-3
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 5}

_compiled_template = functools.cache(jinja2.Template)


def save_adapter(adapted, folder, **options):
    """PEFT also writes a model card, whose long template it would compile each time."""
    with mock.patch("jinja2.Template", _compiled_template):
        adapted.save_pretrained(folder, **options)


def reported(tokens):
    """The log-probabilities in an answer, and the (step, token) that each belongs to."""
    entries = [(step, *pair) for step, token in enumerate(tokens) for pair in ((token.id, token.logprob), *token.top)]
    steps, ids, values = zip(*entries, strict=True)
    return torch.tensor(values), (list(steps), list(ids))


class Oracle:
    def __init__(self, source, folder, dtype=torch.float32):
        self.source, self.folder, self.adapters = str(source), folder, {}
        multimodal = transformers.AutoConfig.from_pretrained(source).architectures[0].endswith("Generation")
        loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(source, dtype=dtype).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(source)
        self._known = {}

    def make_adapter(self, name, strength=0.3, **settings):
        """Saved by PEFT, with a seeded B that is not zero."""
        torch.manual_seed(zlib.crc32(name.encode()))
        defaults = {"target_modules": "all-linear", "lora_alpha": 2 * settings.get("r", 8)}
        adapted = peft.get_peft_model(self.model, peft.LoraConfig(**defaults | settings))
        for key, parameter in adapted.named_parameters():
            if ".lora_B." in key:
                experts = getattr(adapted.get_submodule(key.partition(".lora_B.")[0]), "num_experts", 1)
                parameter.data.normal_(std=strength * (parameter.shape[-1] // experts) ** -0.5)
        save_adapter(adapted, self.folder / name)
        self._unload(adapted)
        self.adapters[name] = self.folder / name
        return self.adapters[name]

    @contextlib.contextmanager
    def _under(self, adapter):
        """A name, or a tuple of names that are all active."""
        names = [adapter] if isinstance(adapter, str) else list(adapter or ())
        if not names:
            yield self.model
            return
        folders = [Path(self.adapters[name]) for name in names]
        key = "loaded", *((file, file.stat().st_mtime_ns) for folder in folders for file in folder.glob("adapter_*"))
        if key not in self._known:
            self._known[key] = self._load(folders)
        yield self._known[key]

    def _load(self, folders):
        """PEFT takes longer to load an adapter than to run it. So each stack keeps a model, on the same weights."""
        shared = {id(tensor): tensor for tensor in self.model.parameters()}
        adapted = peft.PeftModel.from_pretrained(copy.deepcopy(self.model, shared), folders[0], "number0")
        for index, folder in enumerate(folders[1:], 1):
            adapted.load_adapter(folder, f"number{index}")
            adapted.base_model.set_adapter(list(adapted.peft_config))
        return adapted

    def _unload(self, adapted):
        adapted.unload()
        vars(self.model).pop("peft_config", None)  # PEFT 0.18 leaves it, and would take it for the next adapter's

    def inputs(self, messages, **settings):
        """The processor's tokens and pixels for a conversation whose image parts hold PIL images."""
        images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self.processor(text=text, images=[images], return_tensors="pt", **settings)
        return inputs["input_ids"][0].tolist(), inputs["pixel_values"]

    @torch.no_grad()
    def logprobs(self, adapter, prompt, answer, pixels=None):
        """[answer tokens, vocabulary], with the answer fed in."""
        key = adapter, tuple(prompt), tuple(answer), pixels is not None and zlib.crc32(pixels.contiguous().numpy())
        if key not in self._known:
            with self._under(adapter) as model:
                tokens = torch.tensor([prompt + answer[:-1]])
                inputs = {"input_ids": tokens}
                if pixels is not None:
                    # By position: a random model may well answer with the placeholder.
                    slots = tokens == self.model.config.image_token_id
                    slots[:, len(prompt) :] = False
                    embeddings = self.model.get_input_embeddings()(tokens)
                    embeddings[slots] = self._features(model, pixels, key)
                    inputs = {"inputs_embeds": embeddings}
                logits = model(**inputs, logits_to_keep=len(answer), use_cache=False).logits
            self._known[key] = logits[0, -len(answer) :].float().log_softmax(-1)
        return self._known[key]

    def _features(self, model, pixels, key):
        """A real tower is slow, so it runs once for all adapters that have no layer in it or in the projector."""
        inner = (model.get_base_model() if isinstance(model, peft.PeftModel) else model).model
        adapted = any("lora_" in name for part in (inner.vision_model, inner.connector) for name in part.state_dict())
        key = key[0] if adapted else None, key[-1]
        if key not in self._known:
            self._known[key] = torch.cat(list(inner.get_image_features(pixels).pooler_output)).flatten(0, -2)
        return self._known[key]

    def check(self, result, adapter, pixels=None):
        """A greedy result is PEFT's; and under an adapter, which PEFT might have skipped, it is not that of the
        stack beneath it."""
        for choice in result.choices:
            values, places = reported(choice.tokens)
            expected = self.logprobs(adapter, result.prompt_token_ids, choice.token_ids, pixels)
            assert (values - expected[places]).abs().max() < TOLERANCE
            chosen = expected[range(len(expected)), choice.token_ids]
            assert (expected.amax(1) - chosen).max() < 2 * TOLERANCE
            if adapter and max(*result.prompt_token_ids, *places[1]) < self.model.get_input_embeddings().num_embeddings:
                beneath = None if isinstance(adapter, str) else adapter[:-1]
                base = self.logprobs(beneath, result.prompt_token_ids, choice.token_ids, pixels)
                assert (values - base[places]).abs().max() > 10 * TOLERANCE


class MediaOracle(Oracle):
    """For any family: the processor's whole output goes through the model's own forward pass."""

    def __init__(self, source, folder):
        super().__init__(source, folder)
        if self.model.config.model_type == "gemma4_unified":
            with_published_masks(self.model)

    def inputs(self, messages, **settings):
        """Image parts hold PIL images, audio parts 16 kHz samples, and video parts all their frames with the rate."""
        parts = [part for message in messages for part in message["content"]]
        media = {
            "images": [part["image"] for part in parts if part["type"] == "image"],
            "audio": [part["audio"][0] for part in parts if part["type"] == "audio"],
        }
        media = {name: items for name, items in media.items() if items}
        if videos := [part["video"] for part in parts if part["type"] == "video"]:
            media["videos"] = [frames for frames, _ in videos]
            settings = self._with_video_settings(videos, settings)
        text, start = (
            self.processor.apply_chat_template(messages, add_generation_prompt=True),
            self.processor.tokenizer.bos_token,
        )
        settings |= {"sampling_rate": 16000} if "audio" in media else {}
        settings["add_special_tokens"] = not (start and text.startswith(start))
        inputs = dict(self.processor(text=text, **media, return_tensors="pt", **settings))
        del inputs["attention_mask"]
        inputs.pop("video_metadata", None)
        return inputs.pop("input_ids")[0].tolist(), inputs

    def _with_video_settings(self, videos, settings):
        """Has the processor sample the frames itself, and gives the engine's settings the names that it knows."""
        processor = self.processor.video_processor
        metadata = [{"total_num_frames": len(frames), "fps": fps} for frames, fps in videos]
        options = {"video_metadata": metadata, "do_sample_frames": True}
        if settings.keys() & {"fps", "num_frames"}:
            options |= {name: settings.pop(name, None) for name in ("fps", "num_frames")}
        elif not processor.num_frames:
            options["fps"] = 2
        if "video_max_pixels" in settings:
            least = processor.size["shortest_edge"]
            options["size"] = {"shortest_edge": least, "longest_edge": settings.pop("video_max_pixels")}
        if "video_max_soft_tokens" in settings:
            options["max_soft_tokens"] = settings.pop("video_max_soft_tokens")
        return {"videos_kwargs": options, "images_kwargs": settings}

    @torch.no_grad()
    def logprobs(self, adapter, prompt, answer, pixels=None):
        inputs = dict(pixels or {})
        key = adapter or None, (*prompt, *answer), *(zlib.crc32(each.contiguous().numpy()) for each in inputs.values())
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer) - 1))
        if key not in self._known:
            with self._under(adapter) as model:
                tokens = torch.tensor([prompt + answer[:-1]])
                logits = model(input_ids=tokens, **inputs, logits_to_keep=len(answer), use_cache=False).logits
            self._known[key] = logits[0].float().log_softmax(-1)
        return self._known[key]
