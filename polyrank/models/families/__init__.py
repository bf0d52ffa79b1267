"""The families, by the `model_type` of config.json. Other packages add theirs through an entry point."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from polyrank.errors import ConfigError
from polyrank.models.dialect import DIALECTS
from polyrank.models.families import (
    gemma3,
    gemma4,
    gemma4_towers,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    llava,
    ministral3,
    mistral3,
    mixtral,
    phi4mm,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    qwen_vl,
)
from polyrank.models.family import Family

ENTRY_POINT_GROUP = "polyrank.families"

FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(DIALECTS, Family),
    "gemma3": gemma3.Gemma3,
    "gemma4": gemma4_towers.Gemma4,
    "gemma4_text": gemma4.Gemma4Text,
    "gemma4_unified": gemma4_towers.Gemma4Unified,
    "gemma4_unified_text": gemma4.Gemma4Text,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "idefics3": idefics3.Idefics3,
    "lfm2": lfm2.Lfm2,
    "llava": llava.Llava,
    "ministral3": ministral3.Ministral3,
    "mistral3": mistral3.Mistral3,
    "mixtral": mixtral.Mixtral,
    "phi4_multimodal": phi4mm.NativePhi4,
    "phi4mm": phi4mm.PublishedPhi4,
    "qwen2_vl": qwen_vl.Qwen2,
    "qwen2_5_vl": qwen_vl.Qwen25,
    "qwen3_5": qwen3_5.Qwen35,
    "qwen3_5_moe": qwen3_5.Qwen35,
    "qwen3_5_moe_text": qwen3_5.Qwen35Text,
    "qwen3_5_text": qwen3_5.Qwen35Text,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
    "qwen3_next": qwen3_next.Qwen3Next,
    "qwen3_vl": qwen3_vl.Qwen3,
    "qwen3_vl_moe": qwen3_moe.Qwen3VlMoe,
}


def family_of(fields: Mapping[str, Any], model_impl: str = "auto") -> Family:
    """The family for the fields of a config.json, under --model-impl.

    An entry point comes before a family of our own, so that a package can extend one.
    """
    kind = str(fields.get("model_type"))
    architectures = fields.get("architectures") or []
    outside = entry_points(group=ENTRY_POINT_GROUP)
    native = FAMILIES.keys() | outside.names
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    if model_impl == "transformers" or (model_impl == "auto" and kind not in native):
        if causal and (not architectures or causal in architectures):
            from polyrank.models.general.family import GeneralFamily  # here, so that a native start does not import it

            return GeneralFamily()
        supported = False
    else:
        generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
        supported = kind in native and generates
    if not supported:
        raise ConfigError(
            f"The architecture {', '.join(architectures) or kind} (model type {kind!r}) is not supported with "
            f"--model-impl {model_impl}. The general model serves transformers' causal language models, and there are "
            f"native families for generative models of these types: {', '.join(sorted(native))}"
        )
    if kind not in outside.names:
        return FAMILIES[kind]()
    try:
        family = outside[kind].load()()
    except Exception as error:
        raise ConfigError(f"The entry point {outside[kind].value} cannot be loaded: {error!r}") from error
    if not isinstance(family, Family):
        raise ConfigError(f"The entry point {outside[kind].value} is not a subclass of Family")
    return family
