"""What the tests of multimodal families share."""

from tests.support.engines import greedy, together
from tests.support.pictures import says
from tests.support.tiny_phi4 import Phi4Oracle

FAMILIES = ["idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "phi4mm"]
ROOMY = {"kv_cache_memory_bytes": 16 << 20, "lora_memory_bytes": 64 << 20}


def own_adapters(oracle):
    return [name for name in ("decoder", "tower", "projector", "whole") if name in oracle.adapters]


def stack_for(oracle, messages, adapter):
    """The oracle's adapters for a request: Phi-4-multimodal puts its own beneath."""
    kinds = {part["type"] for message in messages for part in message["content"]}
    beneath = ["vision"] if "image" in kinds else ["speech"] if "audio" in kinds else []
    return (*(beneath if isinstance(oracle, Phi4Oracle) else []), *filter(None, [adapter]))


def check(engine, oracle, cases, **settings):
    """Each case is a message's items and an adapter. They run in one batch."""
    requests = [greedy(says(*items), name, 4, mm_processor_kwargs=settings) for items, name in cases]
    results = together(engine, requests)
    for result, request in zip(results, requests, strict=True):
        tokens, inputs = oracle.inputs(request.messages, **settings)
        assert result.prompt_token_ids == tokens
        oracle.check(result, stack_for(oracle, request.messages, request.adapter), inputs)
    return results
