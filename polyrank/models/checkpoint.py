"""Opens a model by hub id or folder: its settings first, and its weights only once they are known to be of use."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polyrank import hub
from polyrank.errors import ConfigError, PolyrankError, RequestError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import FP8, Quantised
from polyrank.kernels.reference import ReferenceKernels
from polyrank.layers.linear import Linear
from polyrank.lora.layout import Layout
from polyrank.lora.own_text import SAMPLING_DEFAULTS, BaseText
from polyrank.lora.peft.base import Base, Readers
from polyrank.lora.weights import LoraWeights
from polyrank.models.encoder import Encoder
from polyrank.models.families import family_of
from polyrank.models.model import Model
from polyrank.models.placement import WHOLE, Placement
from polyrank.models.pooling.architectures import cannot_generate, pooling_family
from polyrank.models.pooling.heads import PoolingHeads
from polyrank.models.pooling.settings import MODULES, PoolingSettings, read_pooling_settings
from polyrank.models.quantization.config import W8A8, check_side_files, quantisation_of
from polyrank.models.quantization.experts import split_off_experts
from polyrank.models.quantization.kv_scales import kv_scale_readers
from polyrank.models.quantization.unpacking import SHAPE, Stored, dequantised, gathered
from polyrank.models.rounding import ROUNDINGS, rounded
from polyrank.models.tying import Tables
from polyrank.models.weight_files import fetch_shards, known_tensors, open_shards
from polyrank.models.weights import Weights
from polyrank.multimodal.modality import Modality, share_settings

logger = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model", "sentencepiece.bpe.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class LoadedModel:
    """One rank's weights on its device: the language model, the encoders by modality, and where adapters act."""

    decoder: Model
    encoders: Mapping[str, Encoder]
    layout: Layout
    heads: PoolingHeads | None = None  # on the last pipeline stage

    @property
    def media_levels(self) -> int:
        """How many times the hidden size its widest embedding of media has; 0 without encoders."""
        return max((encoder.levels for encoder in self.encoders.values()), default=0)

    def linears(self) -> Iterator[Linear]:
        """The linear layers of the decoder's layers, of a classifier, and of the towers and projectors."""
        yield from self.decoder.linears()
        if self.heads:
            yield from self.heads.classifier.linears.values()
        for encoder in self.encoders.values():
            yield from encoder.linears


def _read_dequantised(read: Callable[[], Tensor | Quantised]) -> Tensor:
    return dequantised(read())


def _read_rounded(read: Callable[[], Tensor | Quantised], method: str) -> Tensor | Quantised:
    tensor = dequantised(read())
    if tensor.ndim == 3:  # experts
        rows = rounded(tensor.flatten(0, 1), *ROUNDINGS[method])
        return rows.by_outputs(lambda values: values.unflatten(0, tensor.shape[:2]))
    return rounded(tensor, *ROUNDINGS[method]) if tensor.ndim == 2 else tensor


class Checkpoint:
    """A model's config, tokenizer, processor and weight files.

    `processor` and `tokenizer` are other sources for those files. Without a `processor`, its revision is one of the
    model's. No request may have the kinds of media in `disabled`, so towers that only those use are not loaded.
    """

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        tokenizer: str | None = None,
        processor: str | None = None,
        processor_revision: str | None = None,
        quantization: str | None = None,
        model_impl: str = "auto",
        runner: str = "auto",
        disabled: Collection[str] = (),
    ) -> None:
        self.source = source
        self.revision = revision
        self._commit: str | None = None
        self._disabled = disabled
        fields = self._read_config_file()
        self._named_weights = fields.get("transformers_weights")
        pools = runner == "pooling" or (runner == "auto" and (self._has_modules or cannot_generate(fields)))
        self.family = pooling_family(fields, model_impl) if pools else family_of(fields, model_impl)
        self.quantisation = quantisation_of(fields, quantization)
        self.w8a8 = quantization == W8A8
        self.folder = self.fetch(_SMALL_FILES)
        if not self.quantisation or self.quantisation.at_load:
            check_side_files(self.folder, partial(known_tensors, self.folder))
        processor_folder = self.folder
        if processor or processor_revision:
            if not self.family.plugins:
                raise ConfigError("--processor or --processor-revision is set, but this model takes only text")
            processor_folder = hub.fetch(processor or source, processor_revision, _SMALL_FILES, ConfigError)
        self._tokenizer_folder = self.folder if (self.folder / "tokenizer_config.json").is_file() else processor_folder
        if tokenizer:
            self._tokenizer_folder = hub.fetch(tokenizer, None, _SMALL_FILES, ConfigError)
        try:
            self.pooling = read_pooling_settings(self.folder, fields) if pools else PoolingSettings()
            self._load_settings(processor_folder)
        except PolyrankError:
            raise
        except Exception as error:  # transformers raises many kinds on files that are missing or do not fit
            raise ConfigError(f"The config, tokenizer or processor of {source} cannot be loaded: {error!r}") from error

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Only the first call asks the hub which commit the revision is, so all files are from the same one."""
        folder = hub.fetch(self.source, self._commit or self.revision, patterns, ConfigError)
        self._commit = hub.commit_of(self.source, folder)
        return folder

    def configure_media(self, settings: Mapping[str, Any]) -> None:
        """Takes the operator's `mm_processor_kwargs`."""
        try:
            for name, own in share_settings(self.modalities.values(), settings).items():
                self.modalities[name].configure(own)
        except RequestError as error:
            raise ConfigError(str(error)) from error

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.config.dtype or self._text.dtype or torch.float32
        return dtype

    @property
    def vocabulary(self) -> int:
        return int(self._text.vocab_size)

    @property
    def longest_sequence(self) -> int:
        return self.family.longest_sequence(self._text)

    @property
    def default_length(self) -> int:
        """The longest sequence without --max-model-len. A pooling model's files may give less than it can reach."""
        if self.pooling.task == "generate":
            return self.longest_sequence
        return min(self.longest_sequence, int(self.pooling.max_length or self.tokenizer.model_max_length))

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that transformers stops on, and the tokenizer's own, which chat fine-tunes often set alone."""
        tokens = self.generation.get("eos_token_id", getattr(self._text, "eos_token_id", None))
        listed = tokens if isinstance(tokens, list) else [tokens]
        more = [self.tokenizer.eos_token_id, *map(self.tokenizer.added_tokens_encoder.get, self.family.end_tokens)]
        return frozenset(token for token in [*listed, *more] if token is not None and 0 <= token < self.vocabulary)

    @property
    def text(self) -> BaseText:
        defaults = {name: self.generation[name] for name in SAMPLING_DEFAULTS if self.generation.get(name) is not None}
        placeholders = tuple(modality.placeholder for modality in self.modalities.values())
        return BaseText(
            self.tokenizer, self._tokenizer_folder, self.chat_template, self.end_tokens, defaults, placeholders
        )

    @cached_property
    def shards(self) -> list[Path]:
        """The weight files, which are downloaded at the first use."""
        return fetch_shards(self.source, self.fetch, self._named_weights)

    @cached_property
    def tied(self) -> bool:
        """Whether the LM head is the embedding. If so, the checkpoint's tensors are given out without a head."""
        paths = self.family.table_paths()
        if not paths:
            return False
        return Tables(self._gathered(open_shards(self.shards)), paths, self.family.rename).are_tied(self.tied_in_config)

    @property
    def tied_in_config(self) -> bool:
        return any(getattr(config, "tie_word_embeddings", False) for config in (self.config, self._text))

    @cached_property
    def missing_towers(self) -> Collection[str]:
        """The modalities whose towers the config describes, but the checkpoint was saved without."""
        if not self.family.tower_paths:
            return ()
        return self.family.missing_towers(list(map(self.family.rename, open_shards(self.shards))))

    @cached_property
    def usable_modalities(self) -> dict[str, Modality]:
        """Those of `modalities` whose towers are there. The weights are downloaded to find that out."""
        modalities = self.modalities.items()
        return {name: modality for name, modality in modalities if modality.encoder not in self.missing_towers}

    def served(self, readers: Readers) -> Readers:
        """The shards' tensors with the values that the engine computes with: quantised matrices come dequantised."""
        return {name: partial(_read_dequantised, read) for name, read in self._stored(readers).items()}

    def weights(self, kernels: Kernels) -> Weights:
        """Opens the weights for loading. On the meta device, only their shapes are worked out."""
        readers = open_shards(self.shards)
        if kernels.device.type == "meta":
            readers |= {name: partial(read().to, "meta") for name, read in readers.items() if not name.endswith(SHAPE)}
        elif self.w8a8:
            logger.info("The weights are quantised at load, and activations in each step: %s", W8A8)
        elif self.quantisation:
            when = " at load" if self.quantisation.at_load else ""
            logger.info("The weights are quantised%s: %s", when, self.quantisation.method)
            if self.quantisation.activations:
                logger.info("The checkpoint's scales and rules for activations are not used")
        if kernels.device.type != "meta":
            self._log_what_differs_from_config()
        kv_scales = kv_scale_readers(readers)
        if kernels.kv_dtype == FP8:
            logger.info("The KV cache is FP8, with %s", "the checkpoint's scales" if kv_scales else "scales of 1")
        elif kv_scales and kernels.device.type != "meta":
            logger.info("The checkpoint has scales for an FP8 KV cache, which only --kv-cache-dtype fp8 uses")
        is_w8a8 = self.family.is_quantised_at_load if self.w8a8 else None
        return Weights(self._stored(readers), kernels, self.family.rename, kv_scales, is_w8a8)

    def base(self) -> Base:
        """The base model's tensors, for whatever is defined against them."""
        return self._base

    @cached_property
    def _base(self) -> Base:
        shards = self.shards

        def open_files() -> Readers:
            return {self.family.rename(key): read for key, read in open_shards(shards).items()}

        return Base(self.source, open_files, self.served, self.tied)

    def load(self, weights: Weights, length: int, added_tokens: int = 0) -> tuple[LoadedModel, dict[str, LoraWeights]]:
        """Loads the whole model for sequences of up to `length` tokens, and its built-in adapters by modality."""
        model = self.load_shard(weights, length, added_tokens, WHOLE)
        return model, self._finish(weights, model.layout)

    def check_placement(self, placement: Placement) -> None:
        self.family.check_placement(self._text, placement)

    def load_shard(self, weights: Weights, length: int, added_tokens: int, placement: Placement) -> LoadedModel:
        """Loads this rank's layers, and its slice of each. Every rank of the first stage has the whole towers.

        Only that slice of a matrix is copied from its file, unless the matrix has to be unpacked or rounded first.
        """
        family = self.family
        tables = family.table_paths()
        tied = tables is not None and f"{tables[1]}.weight" not in weights
        decoder = family.load_model(
            self._text, weights, tied=tied, length=length, added_tokens=added_tokens, placement=placement
        )
        heads = None
        if placement.last:
            labels = self.config.num_labels if self.pooling.head == "classifier" else None
            heads = PoolingHeads(self.pooling, self._text, weights, decoder.hidden_states.width, labels, self.fetch)
        encoders = self._load_encoders(weights) if placement.first else {}
        if not placement.last:
            self._check_first_stage(encoders, len(placement.layers(self._text.num_hidden_layers)))
        own_tokens = decoder.vocabulary.tokens
        spare_rows = decoder.vocabulary.rows - len(range(self.vocabulary)[own_tokens.start : own_tokens.stop])
        layout = Layout(weights.targets, weights.kernels.dtype, family.rename, weights.parameters, spare_rows)
        return LoadedModel(decoder, encoders, layout, heads)

    def survey(self, kernels: Kernels, added_tokens: int) -> tuple[LoadedModel, dict[str, LoraWeights]]:
        """Does what `load` does, but with the model on the meta device, so that no layer's values are read."""
        with self.weights(ReferenceKernels(torch.device("meta"), kernels.dtype)) as shapes:
            model = self.load_shard(shapes, 2, added_tokens, WHOLE)
        with Weights(self._stored(open_shards(self.shards)), kernels, self.family.rename) as rest:
            rest.follow(shapes)
            return model, self._finish(rest, model.layout)

    def _load_encoders(self, weights: Weights) -> dict[str, Encoder]:
        """A tower that no request can use is not read. Adapters keep their places in it, so that they still fit."""
        missing = self.family.missing_towers(weights.names)
        leftovers = tuple(path for name in missing for path in self.family.tower_paths[name])
        weights.discard(lambda name: name.startswith(leftovers))
        wanted = {modality.encoder for name, modality in self.modalities.items() if name not in self._disabled}
        encoders = {}
        for name, plugin in self.family.plugins_for(self.config).items():
            if not plugin.encoder or name in missing:
                continue
            if name in wanted:
                encoders[name] = plugin.encoder(self.config, weights)
            else:
                with weights.without_values():
                    plugin.encoder(self.config, weights)
        return encoders

    def _log_what_differs_from_config(self) -> None:
        needs_logits = self.pooling.task == "generate" or self.pooling.head == "label_tokens"
        if needs_logits and self.tied and not self.tied_in_config:
            logger.warning(
                "tie_word_embeddings is false, but the checkpoint has only one of the embedding and the LM head. It "
                "serves as both, which gives nonsense if the other one was lost"
            )
        elif needs_logits and self.tied_in_config and not self.tied:
            logger.info("tie_word_embeddings is true, but the checkpoint has an LM head of its own, which is used")
        for name in self.missing_towers:
            if name in self.family.plugins_for(self.config):
                logger.warning("The checkpoint was saved without its %s tower, so such media are refused", name)

    def _read_config_file(self) -> dict[str, Any]:
        if not self.source.lower().endswith(".gguf"):
            path = self.fetch(["config.json", MODULES]) / "config.json"
            self._has_modules = (path.parent / MODULES).is_file()
            if path.exists():
                return hub.read_json(path, ConfigError)
        raise ConfigError(f"{self.source} has no config.json. Polyrank reads transformers' checkpoints, not GGUF")

    def _load_settings(self, processor_folder: Path) -> None:
        self.config = self.family.config(self.folder)
        self.config._attn_implementation = "sdpa"
        self._text = self.config.get_text_config()
        self.family.check(self.config)
        generation = self.folder / "generation_config.json"
        self.generation = hub.read_json(generation, ConfigError) if generation.is_file() else {}
        self.modalities: dict[str, Modality] = {}
        if self._needs_processor(processor_folder):
            self._load_processor(processor_folder)
        else:
            self.tokenizer = self.family.tokenizer(self._tokenizer_folder)
            self.chat_template = self.tokenizer.chat_template

    def _needs_processor(self, folder: Path) -> bool:
        """A checkpoint that was saved without any tower often has no processor either, and is then a text model."""
        towers = {name for name, plugin in self.family.plugins_for(self.config).items() if plugin.encoder}
        if not towers or any((folder / name).is_file() for name in _PROCESSOR_FILES):
            return bool(self.family.plugins_for(self.config))
        names = known_tensors(self.folder)
        missing = (
            self.missing_towers if names is None else self.family.missing_towers([*map(self.family.rename, names)])
        )
        return not towers <= set(missing)

    def _load_processor(self, folder: Path) -> None:
        processor = self.family.processor(folder)
        if self._tokenizer_folder == folder:
            self.tokenizer = processor.tokenizer
        else:
            self.tokenizer = self.family.tokenizer(self._tokenizer_folder)
        self.chat_template = processor.chat_template or self.tokenizer.chat_template
        for name, plugin in self.family.plugins_for(self.config).items():
            self.modalities[name] = plugin.modality(processor, self.config)
            placeholder = self.modalities[name].placeholder
            token = self.tokenizer.added_tokens_encoder.get(placeholder)
            if token is None or token != processor.tokenizer.added_tokens_encoder.get(placeholder):
                raise ConfigError(f"The tokenizer lacks {placeholder}, or gives it another id than the processor does")

    def _stored(self, readers: Readers) -> Stored:
        """The tensors as the engine holds them: each quantised matrix is one `Quantised`, and tied tables are one."""
        stored = self._gathered(readers)
        paths = self.family.table_paths()
        return Tables(stored, paths, self.family.rename).as_one() if paths and self.tied else stored

    def _gathered(self, readers: Readers) -> Stored:
        quantisation = self.quantisation
        schemes = quantisation.schemes if quantisation else ()
        is_transposed = partial(self.family.has_transposed_experts, self._text)
        experts, others = split_off_experts(self.family.with_tied_tensors(readers), schemes, is_transposed)
        if quantisation and not quantisation.at_load:
            return {**gathered(others, schemes), **experts}
        stored = {**others, **experts}
        for name, read in stored.items():
            if quantisation and self.family.is_quantised_at_load(self.family.rename(name)):
                stored[name] = partial(_read_rounded, read, quantisation.method)
        return stored

    @staticmethod
    def _check_first_stage(encoders: Mapping[str, Encoder], layers: int) -> None:
        deepest = max((encoder.levels - 1 for encoder in encoders.values()), default=0)
        if deepest > layers:
            raise ConfigError(
                f"The tower feeds the first {deepest} layers, but the first stage has only {layers}. "
                "Lower --pipeline-parallel-size"
            )

    def _finish(self, weights: Weights, layout: Layout) -> dict[str, LoraWeights]:
        built_in = self.family.built_in_adapters(weights, layout, self)
        weights.finish()
        return built_in
