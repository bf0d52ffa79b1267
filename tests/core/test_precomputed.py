"""Pixels, features and embeddings in place of an image."""

import base64
import io
import pickle
import re

import numpy as np
import pytest
import safetensors.torch
import torch

from polyrank import ConfigError, Precomputer, RequestError
from tests.support.engines import checked_engine, greedy, together
from tests.support.media import FAMILIES, ROOMY, own_adapters, stack_for
from tests.support.oracle import TOLERANCE
from tests.support.pictures import encoded, picture, says
from tests.support.serving import serving

X, Y = picture(1, (168, 112)), picture(2, (60, 200))


def arrays_of(part):
    return safetensors.torch.load(base64.b64decode(part[part["type"]]))


def part_of(kind, content):
    if isinstance(content, dict):
        content = safetensors.torch.save({name: each.contiguous() for name, each in content.items()})
    return {"type": kind, kind: base64.b64encode(content).decode()}


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def assert_as_raw(engine, oracle, cases, raw):
    """Each case is a message's items and an adapter. The oracle sees the `raw` items."""
    tokens, inputs = oracle.inputs(says(*raw))
    results = together(engine, [greedy(says(*items), name, 4) for items, name in cases])
    for result, (_, name) in zip(results, cases, strict=True):
        assert result.prompt_token_ids == tokens
        oracle.check(result, stack_for(oracle, says(*raw), name), inputs)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_form_gives_the_raw_image_s_answer_and_skips_its_stages(start, families, name):
    oracle = families(name)
    maker, engine = Precomputer(oracle.source, dtype="float32"), start(oracle, own_adapters(oracle), **ROOMY)
    after_tower = "projector" if "projector" in oracle.adapters else None
    for make, adapter in (maker.embeds, None), (maker.features, after_tower), (maker.pixels, "whole"):
        before, items = engine.stats(), [make(X), "and", make(encoded(Y)), "?"]
        assert_as_raw(engine, oracle, [(items, adapter), (items, "decoder")], [X, "and", Y, "?"])
        assert (engine.stats().encoder_runs > before.encoder_runs) == (make == maker.pixels)
        assert (engine.stats().projector_runs > before.projector_runs) == (make != maker.embeds)
    assert_as_raw(engine, oracle, [([maker.embeds(X), "and", Y, "?"], None)], [X, "and", Y, "?"])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_arrays_that_transformers_itself_makes(start, families, name):
    """As tensors in Python: the image processor's whole output, and the model's embeddings for it."""
    oracle, extra = families(name), {"return_row_col_info": True} if name == "idefics3" else {}
    pixels = dict(oracle.processor.image_processor(images=[X], return_tensors="pt", **extra))
    sizes = {key: pixels[key] for key in pixels.keys() & {"image_grid_thw", "rows", "cols"}}
    with torch.no_grad():
        if name == "phi4mm":
            ids = torch.full((1, int(pixels["num_img_tokens"][0])), 258)
            given = [pixels[key] for key in ("image_pixel_values", "image_sizes", "image_attention_mask")]
            embeds = oracle.model.model.embed_tokens_extend.image_embed(ids, torch.zeros(*ids.shape, 64), *given)
        else:
            given = [pixels[key] for key in ("pixel_values", "image_grid_thw") if key in pixels]
            output = oracle.model.model.get_image_features(*given)
            levels = output.pooler_output, *output.get("deepstack_features", ())
            embeds = torch.cat([torch.vstack(list(level)) for level in levels], dim=-1)
    parts = [{"type": "image_pixels", "image_pixels": pixels}]
    parts.append({"type": "image_embeds", "image_embeds": {"image_embeds": embeds, **sizes} if sizes else embeds})
    if not sizes:
        parts.append(part_of("image_embeds", npy(embeds.double().numpy())))
    assert_as_raw(start(oracle, [], **ROOMY), oracle, [([part, "?"], None) for part in parts], [X, "?"])


def test_an_array_changed_after_a_request_is_another_item(start, families):
    oracle = families("llava")
    engine, maker = start(oracle, []), Precomputer(oracle.source, dtype="float32")
    first, second = (arrays_of(maker.embeds(each))["image_embeds"] for each in (X, Y))
    buffer = first.clone()
    for values, raw in (first, X), (second, Y), (first, X):
        buffer.copy_(values)
        assert_as_raw(engine, oracle, [([{"type": "image_embeds", "image_embeds": buffer}], None)], [raw])


def test_the_helper_takes_settings_and_refuses_a_text_model(start, vlm, lm):
    untiled = {"do_image_splitting": False}
    (result,) = start(vlm).batch([greedy(says(Precomputer(vlm.source).features(X, **untiled)))])
    vlm.check(result, None, vlm.inputs(says(X), **untiled)[1])
    with pytest.raises(ConfigError, match="takes no images"):
        Precomputer(lm.source)


@pytest.fixture(scope="module")
def qwen(families):
    oracle = families("qwen2_5_vl")
    with checked_engine(oracle, own_adapters(oracle)) as engine, serving(engine) as http:
        yield oracle, Precomputer(oracle.source, dtype="float32"), http


def post(http, part, model="base"):
    body = {"model": model, "messages": says("See:", part), "max_tokens": 1, "temperature": 0, "logprobs": True}
    return http.post("/v1/chat/completions", json=body)


def refusal(reply):
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages.0.content.1")
    return reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("form", "skipped"),
    [
        ("pixels", {}),
        ("features", {"tower": "tower", "whole": "tower"}),
        ("embeds", {"tower": "tower", "whole": "tower", "projector": "projector"}),
    ],
)
def test_over_http_nothing_bypasses_an_adapter(qwen, form, skipped):
    oracle, maker, http = qwen
    part, (tokens, inputs) = getattr(maker, form)(X), oracle.inputs(says("See:", X))
    for name in own_adapters(oracle):
        reply = post(http, part, name)
        if name in skipped:
            assert f"The image_{form} at messages.0.content.1 would skip the {skipped[name]}" in refusal(reply)
        else:
            value = reply.json()["choices"][0]["logprobs"]["content"][0]["logprob"]
            assert value == pytest.approx(oracle.logprobs(name, tokens, [0], inputs).max().item(), abs=TOLERANCE)


ROWS, GRID = torch.zeros(24, 64), torch.tensor([[1, 8, 12]])
BOASTFUL = npy(ROWS.numpy()).replace(b"(24, 64), }" + b" " * 12, b"(24000000000000, 64), }")


def embeds(rows=ROWS, grid=GRID, **more):
    return part_of("image_embeds", {"image_embeds": rows, "image_grid_thw": grid, **more})


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (embeds(ROWS[:23]), r"has shape \(23, 64\), but .* need \(24, 64\)"),  # CVE-2025-62372
        (embeds(ROWS.view(48, 32)), r"has shape \(48, 32\)"),
        (embeds(ROWS[:0]), "empty"),
        (embeds(ROWS[0, 0]), "single number"),
        (embeds(ROWS.long()), "torch.int64, not a 16-bit or wider float"),
        (embeds(ROWS.index_fill(0, torch.tensor(5), torch.nan)), "not finite"),
        (embeds(ROWS.half().index_fill(0, torch.tensor(5), -torch.inf)), "not finite"),
        (embeds(ROWS.double() + 1e200), "beyond"),
        (embeds(grid=GRID.float()), "3 whole numbers"),
        (embeds(grid=GRID.repeat(2, 1)), "3 whole numbers"),
        (embeds(grid=-GRID), "each must be from 1"),
        (embeds(grid=torch.tensor([2, 4, 12])), "one frame"),
        (embeds(grid=torch.tensor([1, 3, 32])), "multiples of 2"),
        (embeds(grid=torch.tensor([1, 60000, 60000])), "max_pixels"),
        (embeds(colour=GRID + 0), "no use for its array 'colour'"),
        (part_of("image_embeds", npy(ROWS.numpy())), "no array named image_grid_thw"),
        (part_of("image_features", {"image_embeds": ROWS, "image_grid_thw": GRID}), "no array named image_features"),
        (part_of("image_pixels", {"pixel_values": ROWS, "image_grid_thw": GRID}), r"need \(96, 1176\)"),
        (part_of("image_embeds", pickle.dumps([1.0])), "pickles are never opened"),  # CVE-2025-62164
        (part_of("image_embeds", npy(np.array([[]], object))), "not a whole safetensors or .npy"),
        (part_of("image_embeds", npy(np.array(["a"]))), "not an array of numbers"),
        (part_of("image_embeds", npy(ROWS.numpy())[:500]), "not a whole"),
        (part_of("image_embeds", BOASTFUL), "not a whole"),
        (part_of("image_embeds", safetensors.torch.save({"image_embeds": ROWS})[:500]), "not a whole"),
        ({"type": "image_embeds", "image_embeds": {"image_embeds": "AAAA"}}, "base64 of one safetensors"),
        ({"type": "image_embeds", "image_embeds": {"image_embeds": [[1.0], []]}}, "not an array of numbers"),
        ({"type": "image_embeds", "image_embeds": None}, "base64 of one safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_get_a_400_that_names_them(qwen, part, cause):
    assert re.match(rf"The image at messages\.0\.content\.1 was refused: .*{cause}", refusal(post(qwen[2], part)))
    assert post(qwen[2], embeds()).status_code == 200


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("idefics3", {"rows": torch.tensor([0])}, "both be 0"),
        ("idefics3", {"rows": torch.tensor([1])}, "has shape"),
        ("idefics3", {"pixel_attention_mask": torch.zeros(1)}, "marks padding"),
        ("gemma3", {"num_crops": torch.tensor([2])}, "has shape"),
        ("phi4mm", {"image_sizes": torch.tensor([448, 500])}, "in steps of 448"),
        ("phi4mm", {"image_sizes": torch.tensor([448 * 9, 448 * 9])}, "more than 64 crops"),
        ("phi4mm", {"image_attention_mask": torch.zeros(2, 32, 32)}, "only at the right and the bottom"),
        ("phi4mm", {"num_img_tokens": torch.tensor([7])}, "num_img_tokens"),
    ],
)
def test_sizes_that_disagree_with_the_pixels(start, families, name, changes, cause):
    oracle = families(name)
    part = part_of("image_pixels", arrays_of(Precomputer(oracle.source).pixels(X)) | changes)
    with pytest.raises(RequestError, match=cause):
        start(oracle, [], **ROOMY).chat(says(part))
