"""Reads adapter_config.json. Each setting is served, known not to affect inference, or refused with a remedy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from polyrank import hub
from polyrank.errors import AdapterError, describe
from polyrank.lora.peft import patterns
from polyrank.lora.peft.sources import ExpertLayout, other_format
from polyrank.sandbox import Sandbox, SandboxError

# Settings that only steer training or record its origin. The initialisers' own settings matter only through
# `init_lora_weights`. QA-LoRA acts only on a GPTQ base, where its A has a shape that fits no other base.
INERT = frozenset({
    "revision", "inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out",
    "megatron_config", "megatron_core", "use_qalora", "qalora_group_size", "velora_config", "monteclora_config",
    "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config",
    "merge_weights",  # PEFT before 0.3
    "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr",  # ms-swift
    "unsloth_training_method", "unsloth_load_in_4bit",  # Unsloth Studio
    "nvfp4_merge_aware",  # Axolotl, for its own merging
})  # fmt: skip
MERGE = "Merge it into its base with PEFT's merge_and_unload, and serve the result as a model"
REFUSED = {
    "layer_replication": f"it changes the number of layers. {MERGE}",
    "kasa_config": f"KaSA changes the base weights. {MERGE}",
    "enable_lora": f"that is the MergedLinear of PEFT before 0.3, which no later PEFT loads. {MERGE}",
    "arrow_config": "Arrow only routes between other adapters. Register those, and stack them in the request",
}
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTED = ("pissa", "olora")
_PATTERN_SECONDS = 5

_Alpha = Annotated[float, Field(ge=-1e9, le=1e9)]
_Rank = Annotated[int, Field(ge=1)]


class BlockDiagonal(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    target_modules_bd_a: list[str] | None = None
    target_modules_bd_b: list[str] | None = None
    nblocks: _Rank = 1
    match_strict: bool = True


class Settings(BaseModel):
    """The settings that we act on, with PEFT's defaults."""

    model_config = ConfigDict(strict=True)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION", "SEQ_CLS"] | None = None
    base_model_name_or_path: str | None = None
    init_lora_weights: bool | str | None = True
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    use_dora: bool | None = False
    use_bdlora: BlockDiagonal | None = None
    lora_bias: bool | None = False
    bias: Literal["none", "all", "lora_only"] = "none"
    modules_to_save: list[str] | None = Field(None, max_length=4096)
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool | None = False
    alora_invocation_tokens: list[NonNegativeInt] | None = Field(None, max_length=1024)
    # These say how tensors for all of a layer's experts are laid out. The first is ours, and the last two Unsloth's.
    expert_layout: ExpertLayout | None = None
    peft_version: Any = None
    auto_mapping: dict[str, Any] | None = None
    lora_b_layout: str | None = Field(None, alias="lora_B_layout")
    unsloth_fused_expert_lora: dict[str, Any] | None = None

    def ranks_and_scales(self, modules: Sequence[str], sandbox: Sandbox) -> dict[str, tuple[int, float]]:
        """Returns each module's rank and scale, as PEFT computes them.

        `modules` are the paths that the adapter was trained with, because its patterns refer to those.
        """
        fields = self.model_dump()
        try:
            if patterns.is_harmless(fields):
                found = patterns.look_up(fields, modules)
            else:
                found = sandbox.call(patterns.look_up, fields, modules, seconds=_PATTERN_SECONDS)
        except SandboxError as error:
            raise AdapterError(f"The patterns in adapter_config.json cannot be matched: {error}") from error
        selectors = "target_modules and target_parameters" if self.target_parameters else "target_modules"
        result = {}
        for module, (selected, rank, alpha) in zip(modules, found, strict=True):
            if not selected and not (self.ensure_weight_tying and module.endswith("lm_head")):
                raise AdapterError(f"The adapter has weights for {module}, which its {selectors} do not select")
            result[module] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return result

    def saves(self, module: str) -> bool:
        """Returns whether the module is among `modules_to_save`, so that PEFT trained a copy of it."""
        return module.endswith(tuple(self.modules_to_save or ()))


_SERVED = {field.alias or name for name, field in Settings.model_fields.items()}


def _refusal(fields: dict[str, Any]) -> str | None:
    """Returns why an adapter with these settings cannot be served, or None if it can."""
    if refusal := other_format(fields):
        return refusal
    kind = fields.get("peft_type")
    if kind not in (None, "LORA"):
        return f"peft_type is {str(kind)[:40]!r}, and Polyrank serves only LORA. {MERGE}"
    task = fields.get("task_type")
    if task in ("TOKEN_CLS", "QUESTION_ANS"):
        return f"task_type is {task}: it labels each token, and Polyrank only whole texts. Serve it with transformers"
    for name, value in fields.items():
        if value and name not in _SERVED | INERT:
            unknown = "Polyrank does not know this setting. If it changes nothing at inference, delete it"
            return f"it sets {name[:80]}: {REFUSED.get(name, unknown)}"
    initialiser = fields.get("init_lora_weights")
    if initialiser not in (*_KEEP_THE_BASE, *_CONVERTED):
        convert = "Convert it with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        return (
            f"init_lora_weights is {str(initialiser)[:40]!r}: it was trained on changed base weights that cannot be "
            f"made again. {MERGE if initialiser == 'loftq' else convert}"
        )
    if fields.get("alora_invocation_tokens") and task != "CAUSAL_LM":
        return (
            "PEFT never activates alora_invocation_tokens unless task_type is CAUSAL_LM. Set that, if it was trained so"
        )
    return None


def read_settings(path: Path, expert_layout: ExpertLayout | None = None) -> Settings:
    """An `expert_layout` that is given at registration takes the place of the file's."""
    fields = hub.read_json(path, AdapterError)
    if expert_layout:
        fields["expert_layout"] = expert_layout
    if refusal := _refusal(fields):
        raise AdapterError(f"{path.name} cannot be served: {refusal}")
    try:
        return Settings.model_validate(fields | {"use_bdlora": fields.get("use_bdlora") or None})
    except ValidationError as error:
        raise AdapterError(f"{path.name} cannot be served: {describe(error)[0]}") from error
