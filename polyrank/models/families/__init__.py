"""The families, by the `model_type` of config.json. Other packages add theirs through an entry point."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from polyrank.errors import ConfigError
from polyrank.models.dialect import DIALECTS
from polyrank.models.family import Family

ENTRY_POINT_GROUP = "polyrank.families"

# Each is named as in an entry point, so that a start imports only its own family.
FAMILIES: dict[str, str] = {
    **dict.fromkeys(DIALECTS, "polyrank.models.family:Family"),
    "gemma3": f"{__name__}.gemma3:Gemma3",
    "gemma4": f"{__name__}.gemma4_towers:Gemma4",
    "gemma4_text": f"{__name__}.gemma4:Gemma4Text",
    "gemma4_unified": f"{__name__}.gemma4_towers:Gemma4Unified",
    "gemma4_unified_text": f"{__name__}.gemma4:Gemma4Text",
    "gpt_oss": f"{__name__}.gpt_oss:GptOss",
    "granite": f"{__name__}.granite:Granite",
    "granitemoe": f"{__name__}.granite:GraniteMoe",
    "idefics3": f"{__name__}.idefics3:Idefics3",
    "lfm2": f"{__name__}.lfm2:Lfm2",
    "llava": f"{__name__}.llava:Llava",
    "ministral3": f"{__name__}.ministral3:Ministral3",
    "mistral3": f"{__name__}.mistral3:Mistral3",
    "mixtral": f"{__name__}.mixtral:Mixtral",
    "phi4_multimodal": f"{__name__}.phi4mm:NativePhi4",
    "phi4mm": f"{__name__}.phi4mm:PublishedPhi4",
    "qwen2_vl": f"{__name__}.qwen_vl:Qwen2",
    "qwen2_5_vl": f"{__name__}.qwen_vl:Qwen25",
    "qwen3_5": f"{__name__}.qwen3_5:Qwen35",
    "qwen3_5_moe": f"{__name__}.qwen3_5:Qwen35",
    "qwen3_5_moe_text": f"{__name__}.qwen3_5:Qwen35Text",
    "qwen3_5_text": f"{__name__}.qwen3_5:Qwen35Text",
    "qwen3_moe": f"{__name__}.qwen3_moe:Qwen3Moe",
    "qwen3_next": f"{__name__}.qwen3_next:Qwen3Next",
    "qwen3_vl": f"{__name__}.qwen3_vl:Qwen3",
    "qwen3_vl_moe": f"{__name__}.qwen3_moe:Qwen3VlMoe",
}


def native_family(model_type: str) -> Family:
    family: Family = resolve_name(FAMILIES[model_type])()
    return family


def family_of(fields: Mapping[str, Any], model_impl: str = "auto") -> Family:
    """The family for the fields of a config.json, under --model-impl.

    An entry point comes before a family of our own, so that a package can extend one.
    """
    kind = str(fields.get("model_type"))
    architectures = fields.get("architectures") or []
    outside = entry_points(group=ENTRY_POINT_GROUP)
    native = FAMILIES.keys() | outside.names
    if model_impl == "transformers" or (model_impl == "auto" and kind not in native):
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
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
        return native_family(kind)
    try:
        family = outside[kind].load()()
    except Exception as error:
        raise ConfigError(f"The entry point {outside[kind].value} cannot be loaded: {error!r}") from error
    if not isinstance(family, Family):
        raise ConfigError(f"The entry point {outside[kind].value} is not a subclass of Family")
    return family
