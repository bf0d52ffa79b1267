"""adapter_config.json: each setting is served, known to change nothing at inference, or refused by name."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from polyrank import hub
from polyrank.errors import AdapterError, describe

# They steer training or record its origin. The initialisers' own settings count only through `init_lora_weights`.
INERT = frozenset({
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config",
    "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "ensure_weight_tying",
    "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config",
})  # fmt: skip
_INITIALISERS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MAX_BYTES = 4 << 20

_Alpha = Annotated[float, Field(ge=-1e9, le=1e9)]
_Rank = Annotated[int, Field(ge=1)]


class Served(BaseModel):
    """The settings that we act on, with PEFT's defaults."""

    model_config = ConfigDict(strict=True)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"] | None = None
    bias: Literal["none"] = "none"
    init_lora_weights: bool | str | None = True
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None


def _read_fields(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise AdapterError(f"The folder has no {path.name}, so it is not a PEFT adapter")
    if path.stat().st_size > _MAX_BYTES:
        raise AdapterError(f"{path.name} is larger than {_MAX_BYTES >> 20} MiB")
    return hub.read_json(path, AdapterError)


def _validate(fields: dict[str, Any]) -> Served:
    try:
        served = Served.model_validate(fields)
    except ValidationError as error:
        raise AdapterError(f"adapter_config.json cannot be served: {describe(error)[0]}") from error
    known = Served.model_fields.keys() | INERT
    if refused := [name for name, value in fields.items() if value and name not in known]:
        raise AdapterError(f"adapter_config.json sets {', '.join(refused)}, which Polyrank does not serve")
    if served.init_lora_weights not in _INITIALISERS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights is {served.init_lora_weights!r}: the adapter was trained on changed base weights. "
            "Convert it to a plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    return served


class Settings:
    """What PEFT would do for each module. The matching is PEFT's own."""

    def __init__(self, path: Path) -> None:
        self._served = served = _validate(_read_fields(path))
        selectors = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
        try:
            self._selection = LoraConfig(**served.model_dump(include=selectors))
        except ValueError as error:
            raise AdapterError(f"adapter_config.json cannot be served: {error}") from error

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        served = self._served
        ranks, alphas = served.rank_pattern or {}, served.alpha_pattern or {}
        try:
            selects_by_name = served.target_modules not in (None, "all-linear")
            if selects_by_name and not check_target_module_exists(self._selection, module):
                raise AdapterError(f"The adapter has weights for {module}, which its target_modules do not select")
            rank = ranks.get(get_pattern_key(ranks, module), served.r)
            alpha = alphas.get(get_pattern_key(alphas, module), served.lora_alpha)
        except re.error as error:
            raise AdapterError(f"adapter_config.json has a bad pattern, {error.pattern!r}: {error}") from error
        return rank, alpha / (math.sqrt(rank) if served.use_rslora else rank)
