"""The families, by the `model_type` of config.json. Other packages add theirs through an entry point."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from polyrank.errors import ConfigError
from polyrank.models.dialect import DIALECTS
from polyrank.models.families import gemma3, idefics3, llava, phi4mm, qwen3_vl, qwen_vl
from polyrank.models.family import Family

ENTRY_POINT_GROUP = "polyrank.families"

FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(DIALECTS, Family),
    "gemma3": gemma3.Gemma3,
    "idefics3": idefics3.Idefics3,
    "llava": llava.Llava,
    "phi4_multimodal": phi4mm.NativePhi4,
    "phi4mm": phi4mm.PublishedPhi4,
    "qwen2_vl": qwen_vl.Qwen2,
    "qwen2_5_vl": qwen_vl.Qwen25,
    "qwen3_vl": qwen3_vl.Qwen3,
}


def family_of(fields: Mapping[str, Any]) -> Family:
    """An entry point comes before a family of our own, so that a package can extend one."""
    kind, architectures = str(fields.get("model_type")), fields.get("architectures") or []
    outside = entry_points(group=ENTRY_POINT_GROUP)
    generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
    if kind not in FAMILIES.keys() | outside.names or not generates:
        raise ConfigError(
            f"The architecture {', '.join(architectures) or kind} (model type {kind!r}) is not supported. "
            f"Polyrank serves generative models of these types: {', '.join(sorted(FAMILIES.keys() | outside.names))}"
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
