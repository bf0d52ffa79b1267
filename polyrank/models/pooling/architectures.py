"""Decides from config.json whether a checkpoint pools or generates, and which family then serves it."""

from collections.abc import Mapping
from typing import Any

from polyrank.errors import ConfigError
from polyrank.models.families import family_of
from polyrank.models.family import Family

ROBERTAS = ("roberta", "xlm-roberta", "camembert")
ENCODERS = ("bert", *ROBERTAS, "distilbert", "modernbert")
CLASSIFIES = "ForSequenceClassification"

_BIDIRECTIONAL_DECODERS = ("gemma3_text", "llama", "qwen2", "qwen3")
_POOLABLE = ("Model", CLASSIFIES, "ForMaskedLM", "ForPreTraining", "ForCausalLM", "ForConditionalGeneration")


def is_bidirectional(fields: Mapping[str, Any]) -> bool:
    kind = fields.get("model_type")
    if kind in ENCODERS:
        return not fields.get("is_decoder")
    return fields.get("is_causal") is False or (
        kind == "gemma3_text" and bool(fields.get("use_bidirectional_attention"))
    )


def cannot_generate(fields: Mapping[str, Any]) -> bool:
    """Whether the checkpoint is an encoder, a classifier, or a decoder without its LM head."""
    return is_bidirectional(fields) or any(
        name.endswith(("Model", CLASSIFIES)) and not name.endswith("HeadModel")
        for name in fields.get("architectures") or ()
    )


def pooling_family(fields: Mapping[str, Any], model_impl: str) -> Family:
    # These imports are here so that a model that generates does not wait for them.
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

    from polyrank.models.general.bidirectional import BidirectionalFamily

    kind = str(fields.get("model_type"))
    architectures = fields.get("architectures") or []
    refusal = f"The architecture {', '.join(architectures) or kind} (model type {kind!r}) is not supported"
    if not all(name.endswith(_POOLABLE) for name in architectures):
        raise ConfigError(f"{refusal}: a pooling model gives one embedding or one set of labels for a whole text")
    if is_bidirectional(fields):
        if kind in ENCODERS + _BIDIRECTIONAL_DECODERS:
            if model_impl == "native":
                raise ConfigError(f"{refusal} with --model-impl native. Only the general model attends both ways")
            return BidirectionalFamily()
    elif kind in CAUSAL and kind not in MASKED and not fields.get("is_encoder_decoder"):
        return family_of({**fields, "architectures": None}, model_impl)
    raise ConfigError(
        f"{refusal}. Pooling is for causal language models, and for bidirectional models of these types: "
        f"{', '.join(ENCODERS + _BIDIRECTIONAL_DECODERS)}"
    )
