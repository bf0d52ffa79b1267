"""`polyrank run-batch`: answers as over HTTP, errors row by row, and reruns."""

import json
from contextlib import closing, nullcontext

import pytest
from openai.types.chat import ChatCompletion

from polyrank.cli import main
from polyrank.errors import UnavailableError
from polyrank.server.batch.files import BatchFiles
from tests.support.engines import checked_engine, greedy

SMALL = "--dtype float32 --kv-cache-memory-bytes 2097152 --lora-memory-bytes 8388608 --engine-process off".split()


def line(custom_id, url="/v1/completions", **fields):
    body = {"prompt": custom_id} if url == "/v1/completions" else {"messages": [{"role": "user", "content": "Hi"}]}
    body |= {"max_tokens": 3, "temperature": 0} | fields
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, ["A"]) as engine:
        yield engine


@pytest.fixture
def run(tmp_path, lm, monkeypatch):
    """Runs the command on some lines, and gives the output's rows."""
    monkeypatch.setattr("polyrank.server.app.tune_process", lambda engine: None)

    def run(lines, *flags):
        (tmp_path / "in").write_text("\n".join(lines), encoding="utf-8-sig")
        main(["run-batch", "-i", str(tmp_path / "in"), "-o", str(run.output), "--model", lm.source, *SMALL, *flags])
        return [json.loads(row) for row in run.output.read_text().splitlines()]

    run.output = tmp_path / "out"
    return run


@pytest.fixture
def prompts(engine, monkeypatch):
    """The command gets the shared engine. These are the prompts that it is asked for; "dies" stops it."""
    seen, prepare_all = [], engine.prepare_all

    async def noting(requests):
        seen.append(requests[0].prompt)
        if seen == ["a", "b", "dies"]:
            raise UnavailableError("The engine has died")
        return await prepare_all(requests)

    monkeypatch.setattr("polyrank.core.engine.Engine", lambda **options: nullcontext(engine))
    monkeypatch.setattr(engine, "prepare_all", noting)
    monkeypatch.setattr(type(engine), "healthy", property(lambda _: seen != ["a", "b", "dies"]))
    return seen


def test_each_line_gets_its_answer_or_its_error_in_order(run, engine, lm, caplog):
    lines = [
        line("slow", model="mine", max_tokens=20, ignore_eos=True, return_token_ids=True),
        line("chat", "/v1/chat/completions", stream=True, temprature=1),
        line("messages", "/v1/messages", model="mine"),
        "",
        "{not JSON",
        json.dumps({"custom_id": "no body", "url": "/v1/completions"}),
        line("chat"),
        line("no adapter", "/v1/messages", model="missing"),
        line("bad field", n=0),
        line("admin", "/admin/tenants/x/keys"),
    ]
    rows = run(lines, "--enable-lora", "--lora-modules", f"mine={lm.adapters['A']}")
    assert [(row["custom_id"], row["error"] and (row["error"]["line"], row["error"]["code"])) for row in rows] == [
        ("slow", None),
        ("chat", None),
        ("messages", None),
        (None, (5, "invalid_line")),
        ("no body", (6, "invalid_line")),
        ("chat", (7, "invalid_line")),
        ("no adapter", (8, "not_found_error")),
        ("bad field", (9, "bad_request")),
        ("admin", (10, "invalid_url")),
    ]
    assert [row["response"]["status_code"] for row in rows if row["response"]] == [200, 200, 200, 404, 400]
    (expected,) = engine.batch([greedy("slow", "A", 20)])
    assert rows[0]["response"]["body"]["choices"][0]["token_ids"] == expected.choices[0].token_ids
    ChatCompletion.model_validate(rows[1]["response"]["body"])
    assert "first in line 2: temprature" in caplog.text and "3 answers and 6 errors" in caplog.text


def test_a_rerun_answers_only_what_is_missing_failed_or_changed(run, prompts):
    lines = [line("a"), line("b", model="missing"), line("dies"), line("d")]
    with pytest.raises(SystemExit, match="Run the command again"):
        run(lines, "--max-inflight", "1")
    written = run.output.read_text()
    first, _ = written.splitlines()
    run.output.write_text(written + first[:60])  # as if it had been killed within a line
    BatchFiles(run.output.parent / "in", run.output, "any").close()
    assert run.output.read_text() == written

    lines[1] = line("b", model="A")
    rows = run(lines)
    assert sorted(prompts[3:]) == ["b", "d", "dies"]
    assert [(row["custom_id"], row["error"]) for row in rows] == [(name, None) for name in ("a", "b", "dies", "d")]
    assert rows[0] == json.loads(first)

    assert run(lines[::-1]) == rows[::-1] and len(prompts) == 6
    again = run([line("a", max_tokens=1), *lines[1:]])
    assert prompts[6:] == ["a"] and again[1:] == rows[1:]
    assert again[0]["response"]["body"]["usage"]["completion_tokens"] == 1
    assert sorted(path.name for path in run.output.parent.iterdir()) == ["in", "out"]


def test_an_output_with_other_contents_is_left_alone(run, prompts, lm, tmp_path):
    run([line("a")])
    for content, words in (run.output.read_text(), "'a', which is not in the input"), ("Notes", "not written by"):
        run.output.write_text(content)
        with pytest.raises(SystemExit, match=words):
            run([line("z")])
        assert run.output.read_text() == content
    run.output.unlink()
    with closing(BatchFiles(tmp_path / "in", run.output, lm.source)), pytest.raises(SystemExit, match="Another run"):
        run([line("z")])
    with pytest.raises(SystemExit, match="the same file"):
        run([line("z")], "-o", str(tmp_path / "in"))
