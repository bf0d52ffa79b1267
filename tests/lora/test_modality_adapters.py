"""Adapters that act on every request with a kind of media, beneath the request's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from polyrank import ConfigError, Precomputer, RequestError
from tests.support.engines import Gate, eventually, greedy, together
from tests.support.oracle import TOLERANCE
from tests.support.pictures import encoded, picture, says
from tests.support.serving import serving

X = picture(1)


def test_a_request_s_adapter_stacks_on_the_modality_s(start, vlm):
    engine = start(vlm, default_mm_loras={"image": vlm.adapters["tower"]})
    names, pixels = [None, "A", "projector", "tower"], vlm.inputs(says(X, "?"))[1]
    *seen, text, adapted = together(
        engine, [*(greedy(says(X, "?"), name) for name in names), greedy(says("?")), greedy(says("?"), "A")]
    )
    for result, stack in zip(seen, ["tower", ("tower", "A"), ("tower", "projector"), "tower"], strict=True):
        vlm.check(result, stack, pixels)
    assert [each.name for each in seen[1].adapters] == ["image", "A"]
    vlm.check(text, None)
    vlm.check(adapted, "A")


def test_it_is_swapped_over_http_while_a_request_runs(start, vlm):
    engine, (tokens, pixels) = start(vlm, ["A"]), vlm.inputs(says(X, "?"))
    body = {"model": "A", "messages": says(encoded(X), "?"), "max_tokens": 1, "temperature": 0, "logprobs": True}

    def answers_as(*stack):
        choice = http.post("/v1/chat/completions", json=body).json()["choices"][0]
        expected = vlm.logprobs((*stack, "A"), tokens, [0], pixels).max().item()
        return abs(choice["logprobs"]["content"][0]["logprob"] - expected) < TOLERANCE

    def put(name, adapter, **fields):
        return http.put(f"/admin/adapters/{name}", json={"source": str(vlm.adapters[adapter]), **fields})

    with serving(engine) as http, ThreadPoolExecutor() as pool:
        assert put("sight", "tower", modality="image").json()["modality"] == "image"
        assert answers_as("tower")
        with Gate(engine) as gate:
            running = pool.submit(engine.batch, [greedy(says(X, "?"), "A")])
            eventually(lambda: gate.steps)
            assert put("sight", "projector").json()["modality"] == "image"  # a replacement keeps it
        vlm.check(running.result()[0], ("tower", "A"), pixels)
        assert answers_as("projector")
        put("newer", "B", modality="image")
        assert answers_as("B")
        http.delete("/admin/adapters/newer")
        assert answers_as("projector")
        http.delete("/admin/adapters/sight")
        assert answers_as()
        assert not answers_as("projector")
        refused = put("hearing", "A", modality="audio")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "modality")


def test_precomputed_input_may_not_bypass_it(start, vlm):
    engine = start(vlm, [], default_mm_loras={"image": vlm.adapters["projector"]})
    with pytest.raises(RequestError, match="would skip the projector"):
        engine.chat(says(Precomputer(vlm.source).embeds(X)))


def test_a_stack_that_could_never_be_on_the_device_is_refused(start, vlm):
    engine = start(vlm, ["A"], default_mm_loras={"image": vlm.adapters["B"]}, max_loras=1)
    with pytest.raises(RequestError, match="--max-loras"):
        engine.chat(says(X), "A")
    vlm.check(engine.batch([greedy(says("?"), "A")])[0], "A")


def test_bad_defaults_stop_the_start(start, vlm):
    for defaults, cause in ({"audio": "x"}, "does not take"), ({"image": "./nowhere"}, "The image adapter: .*nowhere"):
        with pytest.raises(ConfigError, match=cause):
            start(vlm, default_mm_loras=defaults)
