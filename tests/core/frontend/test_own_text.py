"""An adapter's own tokenizer, chat template and end tokens."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tokenizers
import transformers

from polyrank import AdapterError, RequestError
from polyrank.sandbox import Sandbox, SandboxError
from tests.support.engines import checked_engine, greedy, together
from tests.support.kinds import KINDS, KindsOracle
from tests.support.pictures import picture, says
from tests.support.serving import serving

HELLO = [{"role": "user", "content": "Hello <tool>"}]
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[bot]"


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, ["A"]) as engine:
        yield engine


@pytest.fixture
def folder(lm, tmp_path):
    return shutil.copytree(lm.adapters["A"], tmp_path / "adapter")


def tokenizer_with(source, *tokens, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    tokenizer.add_tokens(list(tokens))
    return tokenizer


@pytest.mark.parametrize("files", ["whole", "without tokenizer.json"])
def test_added_tokens_a_template_and_an_end_token(engine, lm, tmp_path, files):
    oracle = KindsOracle(lm.source, tmp_path)
    folder = oracle.make_adapter("chat", **KINDS["added-tokens"])
    tokenizer = tokenizer_with(lm.source, *(f"<spare{n}>" for n in range(62)), "<tool>", chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(folder)
    if files != "whole":  # as older versions wrote a tokenizer that has no such file
        added = {each.pop("id"): each for each in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]}
        settings = {"added_tokens_decoder": added, "eos_token": {"content": "<done>"}, "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenizer.json").unlink()
        (folder / "chat_template.jinja").unlink()
    engine.add_adapter("chat", folder)
    own, base = together(engine, [greedy(HELLO, "chat"), greedy(HELLO)])
    assert own.prompt_token_ids == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert own.prompt_token_ids[13:15] == [320, 321]
    assert base.prompt_token_ids == lm.processor.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    oracle.check(own, "chat")
    oracle.check(base, None)
    with serving(engine) as http:
        for token, text, reason in (320, "<tool><tool>", "length"), (321, "", "stop"), (257, "", "stop"):
            body = {"model": "chat", "prompt": "x", "max_tokens": 2, "logit_bias": {token: 100}, "logprobs": 0}
            choice = http.post("/v1/completions", json=body).json()["choices"][0]
            assert (choice["text"], choice["finish_reason"]) == (text, reason)
            assert choice["logprobs"]["tokens"][0] == tokenizer.decode([token])


def test_a_template_and_generation_settings_without_added_tokens(engine, lm, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": [257, 65], "top_k": 1, "max_length": 9}')
    assert engine.add_adapter("x", folder).digest == engine.adapter("A").digest
    result = engine.chat(HELLO, "x", max_tokens=5, logprobs=1, ignore_eos=True)
    assert engine.codec.decode(result.prompt_token_ids) == "[user] Hello <tool><|im_end|>[bot]"
    lm.check(result, "A")  # top_k makes it greedy
    reasons = [engine.generate("x", name, max_tokens=2, logit_bias={65: 100}).choices[0].finish_reason for name in "xA"]
    assert reasons == ["stop", "length"]
    assert engine.chat(HELLO, adapters=["A", "x"], max_tokens=1).prompt_token_ids == result.prompt_token_ids
    (folder / "generation_config.json").unlink()
    engine.add_adapter("y", folder)
    with pytest.raises(RequestError, match="'x' and 'y' cannot be stacked"):
        engine.chat(HELLO, adapters=["x", "y"])


def test_an_own_template_places_images(start, vlm, tmp_path):
    folder = shutil.copytree(vlm.adapters["A"], tmp_path / "adapter")
    vlm.processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("Look! " + vlm.processor.chat_template)
    engine, (tokens, pixels) = start(vlm, []), vlm.inputs(says(picture(1), "?"))
    assert "processor_config.json is not used" in engine.add_adapter("x", folder).notices[-1]
    (result,) = engine.batch([greedy(says(picture(1), "?"), "x")])
    assert result.prompt_token_ids == [*b"Look! ", *tokens]
    vlm.check(result, "A", pixels)

    # vllm#16245: this one takes strings, though the model's takes parts.
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}")
    engine.add_adapter("y", folder)
    assert bytes(engine.chat(HELLO, "y", max_tokens=1).prompt_token_ids) == b"user:Hello <tool>"
    with_image = engine.chat(says(picture(1), "?"), "y", max_tokens=1).prompt_token_ids
    assert with_image == tokens[: tokens.index(ord("?")) + 1]


ONLY_LATER = "{% if 'Hello' in messages[0].content %}BODY{% endif %}{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "0.3 s of processor time"),
        ("{{ messages[0].content * 1000000000 }}", "2 GiB"),
        ("{{ messages[0].content * 200000 }}", "far more than it is given"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('Only greetings') }}", "Only greetings"),
    ],
)
def test_a_template_runs_under_limits_and_fails_alone(engine, lm, folder, monkeypatch, body, cause):
    monkeypatch.setattr("polyrank.core.frontend.text_profile.TEMPLATE_SECONDS", 0.3)
    (folder / "chat_template.jinja").write_text(ONLY_LATER.replace("BODY", body))
    engine.add_adapter("x", folder)
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(engine.chat, HELLO, "x")
        lm.check(engine.batch([greedy(HELLO, "A")])[0], "A")
        with pytest.raises(RequestError, match=f"chat template refused.*{cause}"):
            refused.result()
    assert bytes(engine.chat([{"role": "user", "content": "Hi"}], "x", max_tokens=1).prompt_token_ids) == b"Hi"


def test_a_template_s_probes_are_cached_and_share_one_time_limit(engine, folder, monkeypatch):
    """Each probe is said to take 0.3 of the limit."""
    calls = []
    call = Sandbox.call

    def slow(sandbox, function, *arguments, seconds):
        calls.append(function.__name__)
        result = call(sandbox, function, *arguments, seconds=seconds)
        return [result[0], seconds * cost] if function.__name__ == "try_rendering" else result

    (folder / "chat_template.jinja").write_text("{# probed #}" + TEMPLATE)
    engine.add_adapter("x", folder)
    monkeypatch.setattr(Sandbox, "call", slow)
    cost = 0.3
    with pytest.raises(RequestError, match=r"stand-ins.*2 s of processor time"):
        engine.chat(HELLO, "x")
    assert calls == ["try_rendering"] * 4
    cost = 0
    engine.chat(HELLO, "x", max_tokens=1)
    calls.clear()
    engine.chat([{"role": "user", "content": "Other words"}], "x", max_tokens=1)
    assert calls == ["render_within_limits"]


@pytest.mark.parametrize("body", [r"{{ '\ud83d' }}", r"{{ raise_exception('\ud83d') }}"])
def test_half_of_a_surrogate_pair_from_a_template_is_a_400(engine, folder, body):
    (folder / "chat_template.jinja").write_text(TEMPLATE + body)
    engine.add_adapter("x", folder)
    with serving(engine) as http:
        reply = http.post("/v1/chat/completions", json={"model": "x", "messages": HELLO})
    assert reply.status_code == 400 and r"\ud83d" in reply.json()["error"]["message"]


def test_a_worker_has_no_secrets_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYRANK_ADMIN_KEY", "secret")
    (tmp_path / "source").write_text("x")
    sandbox = Sandbox()
    assert sandbox.call(os.getenv, "POLYRANK_ADMIN_KEY", seconds=5) is None
    with pytest.raises(SandboxError, match="too large"):
        sandbox.call(shutil.copyfile, str(tmp_path / "source"), str(tmp_path / "copy"), seconds=5)
    worker = sandbox.call(os.getpid, seconds=5)
    sandbox.close()
    assert not psutil.pid_exists(worker)


def test_a_worker_out_of_memory_is_not_blamed_for_the_time_it_takes_to_end():
    program = "import atexit; atexit.register(exec, 'while True: pass', {}); bytearray(3 << 30)"
    with pytest.raises(SandboxError, match="2 GiB"):
        Sandbox().call(exec, program, seconds=1)


def with_a_pattern(lm, folder):
    tokenizer = tokenizer_with(lm.source)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(a+)+b"), "isolated")
    tokenizer.save_pretrained(folder)


def with_an_end_beyond_the_embedding(lm, folder):
    tokenizer = tokenizer_with(lm.source, *map(str, range(1000, 1070)))
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"chat_template.jinja": "{% if %}"}, "chat template cannot be used: line 1"),
        ({"tokenizer_config.json": r'{"chat_template": "a\ud83d"}'}, "chat template cannot be used"),
        ({"tokenizer_config.json": '{"chat_template": 3}'}, "not a text"),
        ({"tokenizer_config.json": '{"eos_token": "<nowhere>"}'}, "lacks one of"),
        ({"tokenizer_config.json": '{"bos_token": 3, "chat_template": "{{ bos_token }}"}'}, "bad special_tokens"),
        ({"tokenizer_config.json": '{"added_tokens_decoder": [1]}'}, "tokenizer cannot be used"),
        ({"added_tokens.json": '{"<tool>": 300}'}, "disagree on the id of '<tool>'"),
        ({"tokenizer.json": "{"}, "tokenizer cannot be used"),
        ({"generation_config.json": '{"temperature": -1}'}, "bad temperature"),
        ({"generation_config.json": '{"eos_token_id": "end"}'}, "bad end_tokens"),
        ({"generation_config.json": " " * (2 << 20)}, "larger than the limit"),
        (with_a_pattern, "a pattern that the base model's tokenizer does not have"),
        (with_an_end_beyond_the_embedding, "token 328, but has only 320"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_files_are_named(engine, lm, folder, files, cause):
    for name, text in (files if isinstance(files, dict) else files(lm, folder) or {}).items():
        (folder / name).write_text(text)
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("x", folder)
