"""Reads a checkpoint's sentence-transformers files. Each setting is served, or the checkpoint is refused."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.models.pooling.architectures import CLASSIFIES, is_bidirectional

MODULES = "modules.json"

# The booleans of older files, in the order in which their results are concatenated.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU", "LeakyReLU", "ELU", "Softplus", "Mish")
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# Keywords for transformers that say only how to load or to pad.
_INERT_KEYWORDS = {"attn_implementation", "dtype", "torch_dtype", "trust_remote_code", "padding_side", "use_cache"}
_KEYWORD_GROUPS = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")


class Module(NamedTuple):
    """An entry of modules.json."""

    kind: str
    path: str  # of its folder in the checkpoint
    config: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class PoolingSettings:
    """What a checkpoint does for a request whose adapters bring no classifier."""

    task: Literal["generate", "embed", "classify"] = "generate"
    # What follows the model: sentence-transformers' modules, transformers' classifier, or two logits of the LM head.
    head: Literal["modules", "classifier", "label_tokens"] = "modules"
    bidirectional: bool = False
    modes: tuple[str, ...] = ()
    include_prompt: bool = True  # the prompt's own tokens are pooled too
    modules: tuple[Module, ...] = ()  # those after the pooling
    label_tokens: tuple[int, ...] = ()  # the token for "true", then any for "false"
    truncate_dim: int | None = None
    similarity: str = "cosine"
    score_activation: str = "torch.nn.Sigmoid"

    prompts: Mapping[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt: str | None = None
    max_length: int | None = None
    lower_case: bool = False
    chat_variables: Mapping[str, Any] | None = None  # if set, inputs go through the chat template

    def output_width(self, hidden_size: int) -> int:
        """The size of the vector that the modules give."""
        width = hidden_size * len(self.modes)
        for module in self.modules:
            width = module.config.get("out_features", width)
        return min(width, self.truncate_dim or width)

    @property
    def normalises(self) -> bool:
        return bool(self.modules) and self.modules[-1].kind == "Normalize"


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The function that a file names by its class in torch. Nothing is imported on a file's word."""
    kind = name.rpartition(".")[2]
    if not name.startswith("torch.") or kind not in _ACTIVATIONS:
        raise ConfigError(f"The activation {name!r} is not supported; these of torch's are: {', '.join(_ACTIVATIONS)}")
    function: Callable[[Tensor], Tensor] = getattr(nn, kind)()
    return function


def read_pooling_settings(folder: Path, fields: Mapping[str, Any]) -> PoolingSettings:
    """The settings of a checkpoint that pools. `fields` are those of its config.json."""
    whole = _read_if_present(folder / "config_sentence_transformers.json")
    if whole.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
        raise ConfigError(f"sentence-transformers' {whole['model_type']} is not supported: it gives no single vector")
    modules = _read_modules(folder)
    if any(name.endswith(CLASSIFIES) for name in fields.get("architectures") or ()) and not modules:
        settings = PoolingSettings(task="classify", head="classifier")
    elif (folder / MODULES).is_file():
        settings = _from_modules(modules)
    else:
        mode = "mean" if is_bidirectional(fields) else "lasttoken"
        settings = PoolingSettings(task="embed", modes=(mode,), modules=(Module("Normalize", "", {}),))
    stated = (
        whole.get("activation_fn")
        or (fields.get("sentence_transformers") or {}).get("activation_fn")
        or fields.get("sbert_ce_default_activation_function")
    )
    settings = replace(
        settings,
        bidirectional=is_bidirectional(fields),
        truncate_dim=whole.get("truncate_dim"),
        similarity=whole.get("similarity_fn_name") or settings.similarity,
        score_activation=stated or settings.score_activation,
        prompts={name: text or "" for name, text in (whole.get("prompts") or {}).items()},
        default_prompt=whole.get("default_prompt_name"),
    )
    activation(settings.score_activation)
    if settings.similarity not in _SIMILARITIES:
        raise ConfigError(f"The similarity_fn_name {settings.similarity!r} is not one of {', '.join(_SIMILARITIES)}")
    if settings.default_prompt not in (None, *settings.prompts):
        raise ConfigError(f"The default_prompt_name {settings.default_prompt!r} is not among the model's prompts")
    return _with_text_settings(settings, folder)


def _read_if_present(path: Path) -> dict[str, Any]:
    return hub.read_json(path, ConfigError) if path.is_file() else {}


def _read_modules(folder: Path) -> list[Module]:
    """The modules that follow the transformer."""
    if not (folder / MODULES).is_file():
        return []
    modules = []
    for entry in json.loads((folder / MODULES).read_bytes()):
        if not entry["type"].startswith("sentence_transformers."):
            raise ConfigError(f"{MODULES} names {entry['type']}, and a checkpoint's own code is never run")
        config = _read_if_present(folder / entry["path"] / "config.json") if entry["path"] else {}
        modules.append(Module(entry["type"].rpartition(".")[2], entry["path"], config))
    if not modules or modules[0].kind != "Transformer" or modules[0].path:
        raise ConfigError(f"{MODULES} must start with a Transformer whose files are at the top of the checkpoint")
    return modules[1:]


def _from_modules(modules: list[Module]) -> PoolingSettings:
    kinds = [module.kind for module in modules]
    if kinds == ["LogitScore"]:
        config = modules[0].config
        tokens = config["true_token_id"], config.get("false_token_id")
        label_tokens = tuple(token for token in tokens if token is not None)
        return PoolingSettings(task="classify", head="label_tokens", modes=("lasttoken",), label_tokens=label_tokens)
    if kinds[:1] != ["Pooling"] or not set(kinds[1:]) <= set(_AFTER_POOLING):
        raise ConfigError(
            f"{MODULES} has {', '.join(kinds) or 'nothing'} after the Transformer. Supported are a LogitScore, "
            f"or a Pooling and then any of {', '.join(_AFTER_POOLING)}"
        )
    pooling, *rest = modules
    feature = "sentence_embedding"
    for module in rest:
        if module.config.get("module_input_name", "sentence_embedding") != feature:
            raise ConfigError(f"The module {module.path} does not read the output of the one before it")
        feature = module.config.get("module_output_name") or feature
    if feature not in ("sentence_embedding", "scores"):
        raise ConfigError(f"The last module gives {feature!r}, which is neither an embedding nor scores")
    return PoolingSettings(
        task="classify" if feature == "scores" else "embed",
        modes=_modes(pooling),
        include_prompt=pooling.config.get("include_prompt", True),
        modules=tuple(module for module in rest if module.kind != "Dropout"),
    )


def _modes(pooling: Module) -> tuple[str, ...]:
    if not pooling.config:
        raise ConfigError(f"The checkpoint has no {pooling.path}/config.json, which says how it pools")
    flagged = [mode for flag, mode in _MODES.items() if pooling.config.get(flag)]
    named = pooling.config.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - set(_MODES.values()):
        raise ConfigError(f"The pooling mode {min(unknown)!r} is not one of {', '.join(_MODES.values())}")
    return modes


def _with_text_settings(settings: PoolingSettings, folder: Path) -> PoolingSettings:
    """Adds what the Transformer module's file says. Its name has the model's type in early checkpoints."""
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    config = _read_if_present(path)
    keywords = {name: value for group in _KEYWORD_GROUPS for name, value in (config.get(group) or {}).items()}
    processing = dict(config.get("processing_kwargs") or {})
    chat_variables = processing.pop("chat_template", {})
    text_keywords = dict(processing.pop("text", {}))
    lengths = (
        text_keywords.pop("max_length", None),
        keywords.pop("model_max_length", None),
        config.get("max_seq_length"),
    )
    unsupported = [
        *(keywords.keys() - _INERT_KEYWORDS),
        *processing,
        *text_keywords,
        *(chat_variables.keys() & {"max_length", "truncation", "padding", "restore_suffix", "chat_template"}),
        *(name for name in ("query_length", "document_length", "query_expansion") if config.get(name)),
    ]
    if unsupported:
        raise ConfigError(f"{path.name} sets {min(unsupported)}, which is not supported")
    return replace(
        settings,
        max_length=next(filter(None, lengths), None),
        lower_case=bool(config.get("do_lower_case")),
        chat_variables=chat_variables if "message" in config.get("modality_config", {}) else None,
    )
