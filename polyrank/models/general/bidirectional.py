"""The general model for encoders such as BERT, and for decoders that were trained to attend both ways.

A step is one flat batch of whole prompts, with no padding. Nothing is kept between steps, so all layers share the KV
pages of one, which serve only as the attention kernel's working memory.
"""

import copy
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import FP8, ExpertsLayer, Heads
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import CacheSpec, attention_spec
from polyrank.layers.linear import Linear
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.lora.targets import DECODER
from polyrank.models import rope
from polyrank.models.dialect import head_size_of
from polyrank.models.family import Family
from polyrank.models.general.local_attention import local_attention
from polyrank.models.general.model import LIVE_ACTIVATIONS
from polyrank.models.general.probe import embedding_scale
from polyrank.models.general.replacements import Replacements
from polyrank.models.general.skeleton import ATTENTION, take_over
from polyrank.models.model import Model
from polyrank.models.placement import WHOLE, Placement
from polyrank.models.pooling.architectures import ROBERTAS
from polyrank.models.vocabulary import VocabularySpec, load_embedding
from polyrank.models.weights import Weights

_LAYER_MATRIX = re.compile(r"(^|\.)layers?\.\d+\.(?!.*norm).*\.weight$", re.IGNORECASE)
_WITH_WINDOWS = ("modernbert", "gemma3_text")  # they say that a token sees those less than `sliding_window` away


class BidirectionalFamily(Family):
    """Its tensors have the names that they have in transformers' bare model, whichever head they were saved with."""

    description = "the general model, with bidirectional attention"
    allocates_in_steps = True
    decoder_path = ""
    renames = (
        (r"^(0\.(auto_)?model\.)?((bert|roberta|distilbert|model)\.)?", ""),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    )
    unused_prefixes = ("cls.", "lm_head.", "decoder.", "vocab_", "embeddings.token_type_ids")  # mostly of pre-training

    def check(self, config: Any) -> None:
        if getattr(config, "position_embedding_type", "absolute") not in ("absolute", "sans_pos"):
            raise ConfigError(f"The position_embedding_type {config.position_embedding_type!r} is not supported")
        if config.model_type not in _WITH_WINDOWS and "sliding_attention" in getattr(config, "layer_types", ()):
            raise ConfigError(f"A bidirectional {config.model_type} with a sliding window is not supported")
        for parameters in _rope_parameters(config):
            if parameters.get("rope_type") in ("dynamic", "longrope"):  # it would depend on a step's longest prompt
                raise ConfigError(
                    f"The RoPE type {parameters['rope_type']!r} is not supported in a bidirectional model"
                )

    def table_paths(self) -> None:
        return None

    def longest_sequence(self, config: Any) -> int:
        if config.model_type in ROBERTAS:
            return int(config.max_position_embeddings - config.pad_token_id - 1)
        return rope.longest_sequence(config) if _rope_parameters(config) else int(config.max_position_embeddings)

    def check_placement(self, config: Any, placement: Placement) -> None:
        raise ConfigError(
            "A bidirectional model runs on one device. Leave out --tensor-parallel-size and --pipeline-parallel-size"
        )

    def is_quantised_at_load(self, name: str) -> bool:
        return bool(_LAYER_MATRIX.search(name))

    def load_model(
        self, config: Any, weights: Weights, *, tied: bool, length: int, added_tokens: int, placement: Placement
    ) -> Model:
        if weights.kernels.kv_dtype == FP8:
            raise ConfigError("A bidirectional model keeps no KV cache. Leave out --kv-cache-dtype")
        weights.discard(lambda name: name.startswith(self.unused_prefixes))
        return BidirectionalModel(config, weights, added_tokens)


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    """They are one set, or a set for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [kind for kind in (parameters, *parameters.values()) if kind and isinstance(kind, dict)]


class _Replacements(Replacements):
    """The paged kernel's window only looks back, so a layer with a window has an attention of its own."""

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
    ) -> Tensor:
        if not options.get("sliding_window"):
            return super()._attend(module, query, key, value, *rest, **options)
        return local_attention(query, key, value, self._batch.positions, options["sliding_window"], options["scaling"])


class BidirectionalModel:
    """A `Model` with no LM head. Each of its chunks must be a whole prompt."""

    capturable = False
    rope_switch: int | None = None
    placement = WHOLE
    all_reduce: Callable[[Tensor], None] | None = None

    def __init__(self, config: Any, weights: Weights, added_tokens: int) -> None:
        self.kernels: Kernels = weights.kernels
        self._config = config
        queries = config.num_attention_heads
        heads = Heads(queries, getattr(config, "num_key_value_heads", queries), head_size_of(config))
        self.cache_specs: Sequence[CacheSpec] = [attention_spec(self.kernels, heads, None)]
        with init_empty_weights(include_buffers=False):  # buffers such as RoPE's frequencies are in no checkpoint
            self._module = transformers.AutoModel.from_config(
                copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
            )
        self._module.pooler = None  # it belongs to the classifier
        self._module.eval().requires_grad_(False)
        paths = {module: path for path, module in self._module.named_modules()}
        embedding = self._module.get_input_embeddings()
        spec = VocabularySpec(
            embedding_path=paths[embedding],
            tokens=embedding.num_embeddings,
            width=embedding.embedding_dim,
            tied=False,
            embedding_scale=embedding_scale(embedding, self.kernels.dtype),
        )
        self.vocabulary = load_embedding(spec, weights, added_tokens)
        self.residual = Buffer("residual", spec.width, torch.float32)
        self.hidden_states = Buffer("hidden states", spec.width, self.kernels.activation_dtype)
        assert self.vocabulary.embedding
        self._replacements = _Replacements(self.vocabulary.embedding)
        take_over(embedding, self._replacements.embed, self.kernels.activation_dtype, self.kernels.device)

        linears = {path: module for module, path in paths.items() if isinstance(module, nn.Linear)}
        self._linears = [self._load_linear(path, module, weights) for path, module in linears.items()]
        self._load_the_rest({spec.embedding_path, *linears}, weights)
        widest = max(linear.weight.outputs for linear in self._linears)
        self.scratch_row_bytes = LIVE_ACTIVATIONS * widest * torch.float32.itemsize

    def buffers(self) -> Sequence[Buffer]:
        return [self.residual, self.hidden_states]

    def linears(self) -> Sequence[Linear]:
        return self._linears

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        return []

    def abridged(self) -> "BidirectionalModel":
        return self

    def forward(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        self.kernels.graph_break(partial(self._run, batch, work, caches))

    def _load_linear(self, path: str, module: nn.Linear, weights: Weights) -> Linear:
        linear = weights.linear([path], [module.out_features], module.in_features, DECODER)
        forward = partial(self._replacements.apply_linear, linear)
        take_over(module, forward, self.kernels.activation_dtype, self.kernels.device)
        return linear

    def _load_the_rest(self, taken_over: set[str], weights: Weights) -> None:
        """Loads the norms, and the embeddings of positions and token types. They stay with transformers."""
        rest = {
            name: weights.on_device(weights.take(name, *empty.shape), self.kernels.activation_dtype)
            for name, empty in self._module.state_dict().items()
            if name.rpartition(".")[0] not in taken_over
        }
        self._module.load_state_dict(rest, strict=False, assign=True)
        self._module.to(self.kernels.device)
        self._module.config._attn_implementation = ATTENTION

    def _run(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        tokens = batch.tokens.long()
        inputs = {"input_ids": tokens, "position_ids": self._position_ids(tokens, batch.positions.long())}
        if hasattr(self._config, "type_vocab_size"):
            inputs["token_type_ids"] = torch.zeros_like(tokens) if batch.token_types is None else batch.token_types
        layers = self._config.num_hidden_layers
        hidden_states = work[self.hidden_states]
        specs = [*self.cache_specs] * layers
        step = self._replacements.step(batch, work[self.residual], hidden_states, specs, [*caches] * layers)
        with step, torch.inference_mode():
            output = self._module(**{name: ids[None] for name, ids in inputs.items()}, use_cache=False)
            hidden_states.copy_(output.last_hidden_state[0])

    def _position_ids(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """RoBERTa counts positions from just past the padding token's id, and gives that token its id as position."""
        if self._config.model_type not in ROBERTAS:
            return positions
        padding: int = self._config.pad_token_id
        counted = (tokens != padding).long()
        totals = counted.cumsum(0)
        first_rows = torch.arange(len(tokens), device=tokens.device) - positions
        return (totals - (totals - counted)[first_rows]) * counted + padding
