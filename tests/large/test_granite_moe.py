"""A published mixture of experts. It downloads 2.7 GB and takes 14 GB of memory, so it runs only when it is named."""

from tests.support.engines import greedy, together
from tests.support.oracle import Oracle, reported

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
QUESTION = "Explain in two sentences why the sky is blue in the day and red at sunset."


def test_expert_adapters_equal_peft_chunked_and_cached(start, tmp_path):
    oracle = Oracle(MODEL, tmp_path)
    oracle.make_adapter("experts", 0.05, r=8, target_modules=ATTENTION, target_parameters=EXPERTS)
    oracle.make_adapter("routed", 0.05, r=4, target_modules=[], target_parameters=[*EXPERTS, "router.weight"])
    oracle.make_adapter("down", 0.05, r=16, target_modules=[], target_parameters=EXPERTS[1:])
    engine = start(oracle, max_num_batched_tokens=90, lora_memory_bytes=1 << 30, kv_cache_memory_bytes=1 << 28)
    names = [*oracle.adapters, None]
    requests = [greedy([{"role": "user", "content": QUESTION}], name, 24) for name in names]
    for cached in False, True:
        for result, name in zip(together(engine, requests), names, strict=True):
            values, places = reported(result.choices[0].tokens)
            expected = oracle.logprobs(name, result.prompt_token_ids, result.choices[0].token_ids)[places]
            print(f"{name}: the largest difference is {(values - expected).abs().max():.1e}; {result.text!r}")
            oracle.check(result, name)
            assert result.cached_tokens == cached * (len(result.prompt_token_ids) - 1)
    assert engine.widest_mix == len(names)
