"""Where adapters come from, and the commands that send them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import httpx
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from polyrank import AdapterError, ConfigError, NotFoundError
from polyrank.cli import main
from tests.support.engines import checked_engine, greedy
from tests.support.internals import (
    registry_of,
)
from tests.support.kinds import KINDS, KindsOracle
from tests.support.serving import serving

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, admin="boss") as client:
        client.headers["authorization"] = "Bearer boss"
        yield client


def parts(folder):
    return {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS)}


def test_an_upload(http, engine, lm):
    files = parts(lm.adapters["B"])
    by_filename = [("files", (f"folder/{name}", content)) for name, content in {**files, "README.md": b""}.items()]
    replies = [
        http.put("/admin/adapters/up", files=files, data={"pinned": "true"}),
        http.put("/admin/adapters/up", files=by_filename),
        http.put("/admin/adapters/up", files={WEIGHTS: files[WEIGHTS]}, data={CONFIG: files[CONFIG].decode()}),
    ]
    assert [each.status_code for each in replies] == [201, 200, 200]
    records = [each.json() for each in replies]
    assert {(each["digest"], each["source"], each["pinned"]) for each in records} == {
        (engine.adapter("B").digest, "upload", True)
    }
    assert records[1]["notices"] == ["These parts are not used: README.md"]
    lm.check(engine.batch([greedy([5, 6], "up")])[0], "B")
    engine.remove_adapter("up")


def test_bad_uploads_are_named(http, engine, lm, monkeypatch):
    files = parts(lm.adapters["B"])

    def put(status, cause, **options):
        reply = http.put("/admin/adapters/up", **options)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text

    put(400, "polyrank adapters convert", files={CONFIG: files[CONFIG], "adapter_model.bin": b"x"})
    put(400, "truncated", files=files | {WEIGHTS: files[WEIGHTS][:999]})
    put(400, "two parts", files=[*files.items(), (WEIGHTS, b"")])
    put(400, "source: this field is not supported", files=files, data={"source": "x"})
    put(400, "cannot be read", content=b"x", headers={"content-type": "multipart/form-data"})
    put(400, "cannot be read", content=b"nonsense" * 9, headers={"content-type": "multipart/form-data; boundary=x"})
    monkeypatch.setattr(type(registry_of(engine).intake), "most_bytes", 999)
    put(400, "larger than the limit of 999", files=files)
    monkeypatch.setattr(type(registry_of(engine).intake), "most_uploaded_bytes", 999)
    put(413, "larger than 999", files=files)
    assert http.get("/admin/adapters/up").status_code == 404


def test_a_subfolder_of_a_hub_repository_or_a_folder(engine, lm, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        assert (name, revision) == ("org/adapters", "v2")
        assert all(each.startswith("runs/7/") for each in allow_patterns)
        return tmp_path

    shutil.copytree(lm.adapters["B"], tmp_path / "runs" / "7")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: None)
    for source, revision in ("org/adapters", "v2"), (tmp_path, None):
        assert engine.add_adapter("x", source, revision, subfolder="runs/7").digest == engine.adapter("B").digest
    with pytest.raises(AdapterError, match="within the source"):
        engine.add_adapter("x", tmp_path / "runs", subfolder="../runs/7")


def test_s3(s3, engine, lm, monkeypatch):
    for name in "A", "B":  # the second overwrites the first
        shutil.copytree(lm.adapters[name], s3 / "team" / "x", dirs_exist_ok=True)
        assert engine.add_adapter("x", "s3://bucket/team/x/").digest == engine.adapter(name).digest
    assert engine.add_adapter("x", "s3://bucket", subfolder="team/x").digest == engine.adapter("B").digest
    with pytest.raises(AdapterError, match=r"cannot be listed|no adapter_config"):
        engine.add_adapter("x", "s3://bucket/nothing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(AdapterError, match="cannot be listed: PermissionError"):
        engine.add_adapter("x", "s3://bucket/team/x")


def test_other_urls(engine, lm):
    fsspec.filesystem("memory").pipe({f"/adapters/x/{name}": data for name, data in parts(lm.adapters["C"]).items()})
    assert engine.add_adapter("x", "memory://adapters/x").digest == engine.adapter("C").digest
    for url, cause in ("nothing://x", "Protocol not known"), ("simplecache::memory://adapters/x", "chain"):
        with pytest.raises(AdapterError, match=cause):
            engine.add_adapter("x", url)


def test_a_lora_dir_resolves_unknown_names_once(start, lm, tmp_path):
    for name, adapter in {"shelf/a": "A", "shelf/team/b": "B", "shelf/broken": "C", "outside": "D"}.items():
        shutil.copytree(lm.adapters[adapter], tmp_path / name)
    (tmp_path / "shelf" / "broken" / WEIGHTS).write_bytes(b"x")
    engine = start(lm, [], lora_dir=tmp_path / "shelf")
    with ThreadPoolExecutor(6) as pool:
        for (result,) in pool.map(engine.batch, [[greedy([5, 6], "a")]] * 6):
            lm.check(result, "A")
    lm.check(engine.batch([greedy([5, 6], adapters=["a", "team/b"])])[0], ("A", "B"))
    assert [(each.name, each.version) for each in engine.adapters()] == [("a", 1), ("team/b", 1)]
    with pytest.raises(AdapterError, match="'broken' cannot be loaded"):
        engine.generate("x", "broken")
    for name in "missing", "../outside", str(tmp_path / "outside"), "team//b", "a/", "é" * 200, "a\0":
        with pytest.raises(NotFoundError):
            engine.generate("x", name)
    with pytest.raises(ConfigError, match="--lora-dir"):
        start(lm, lora_dir=tmp_path / "nowhere")


def test_the_commands_that_manage_a_server(http, engine, lm, capsys, monkeypatch):
    monkeypatch.setenv("POLYRANK_ADMIN_KEY", "boss")

    def run(*arguments):
        main(["adapters", *map(str, arguments), "--url", str(http.base_url)])
        return capsys.readouterr().out

    name = "team/a b?#"
    assert json.loads(run("add", name, lm.adapters["A"], "--pinned"))["source"] == "upload"
    assert json.loads(run("add", name, lm.adapters["B"], "--on-server"))["source"] == str(lm.adapters["B"])
    assert f"{name}\t2\t3\t{engine.adapter('B').digest[:12]}" in run("list")
    assert json.loads(run("rollback", name))["digest"] == engine.adapter("A").digest
    shown = json.loads(run("show", name))
    assert (shown["pinned"], [each["current"] for each in shown["versions"]]) == (True, [True, False])
    run("remove", name)
    with pytest.raises(SystemExit, match="No model or adapter is named"):
        run("show", name)
    with pytest.raises(SystemExit, match="valid key"):
        run("list", "--admin-key", "wrong")
    monkeypatch.setattr(httpx, "request", lambda *_, **__: httpx.Response(502, text="Bad gateway"))
    with pytest.raises(SystemExit, match="No Polyrank server answers"):
        run("list")


def test_check_needs_no_server(start, lm, vlm, tmp_path, capsys):
    def check(*arguments):
        main(["adapters", "check", *map(str, arguments)])
        return json.loads(capsys.readouterr().out)

    folder = KindsOracle(lm.source, tmp_path).make_adapter("x", **KINDS["added-tokens"], use_dora=True)
    report = check(folder)
    assert report["digest"] == start(lm, []).add_adapter("x", folder).digest
    assert (report["vocabulary"], report["other_changes_to"]) == (322, ["decoder", "embedding", "head"])
    assert check(vlm.adapters["tower"])["lora_on"] == ["decoder", "image tower"]
    with pytest.raises(SystemExit, match="another base model"):
        check(vlm.adapters["tower"], "--model", lm.source)
    with pytest.raises(SystemExit, match="above the limit"):
        check(folder, "--max-lora-rank", 2)


def test_convert_turns_a_pickle_into_the_same_adapter(engine, lm, tmp_path):
    old = shutil.copytree(lm.adapters["A"], tmp_path / "old")
    torch.save(load_file(old / WEIGHTS), old / "adapter_model.bin")
    (old / WEIGHTS).unlink()
    main(["adapters", "convert", str(old), str(tmp_path / "new")])
    assert engine.add_adapter("x", tmp_path / "new").digest == engine.adapter("A").digest
    with pytest.raises(SystemExit, match="already there"):
        main(["adapters", "convert", str(old), str(tmp_path / "new")])
    torch.save({"x": os.getcwd}, old / "adapter_model.bin")
    with pytest.raises(SystemExit, match="not a plain dictionary of tensors"):
        main(["adapters", "convert", str(old), str(tmp_path / "newer")])
