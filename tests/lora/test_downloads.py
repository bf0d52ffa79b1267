"""An adapter that its owner downloads computes in PEFT what the registered one does."""

import io
import zipfile

import pytest

from polyrank import ConflictError, RequestError
from polyrank.cancellation import is_job
from polyrank.cli import main
from polyrank.lora.peft import writer
from polyrank.server.routes import downloads
from tests.support import exports, tiny, tiny_families
from tests.support.engines import greedy, random_prompt
from tests.support.internals import registry_of
from tests.support.kinds import KINDS, MORE_KINDS, TRIGGER, KindsOracle
from tests.support.media import ROOMY
from tests.support.oracle import Oracle
from tests.support.pictures import picture, says
from tests.support.serving import serving
from tests.support.tenants import Client, tenant

PROMPT = [*random_prompt(4), *TRIGGER, 50, 60]


def check_downloads(engine, oracle, folder, prompt=PROMPT, pixels=None):
    """The engine answers under each registered adapter, and PEFT under its download."""
    names = list(oracle.adapters)
    for name, result in zip(names, engine.batch([greedy(prompt, name, 2) for name in names]), strict=True):
        engine.download_adapter(name, folder / name)
        oracle.adapters[name] = folder / name
        try:
            oracle.check(result, name, pixels)
        except AssertionError as error:
            raise AssertionError(name) from error


def test_every_form_that_is_written(start, tmp_path):
    model = tiny.text_model(tmp_path / "model", "llama", tie_word_embeddings=True, attention_bias=True)
    oracle = KindsOracle(model, tmp_path)
    kinds = "dora-with-biases dora-tables dora-pissa removed-tokens tokens-lora-head activated-with-copies"
    for name in kinds.split():
        oracle.make_adapter(name, **MORE_KINDS[name])
    check_downloads(start(oracle, **ROOMY), oracle, tmp_path / "out")


def test_towers_and_projectors(start, vlm, tmp_path):
    oracle, messages = KindsOracle(vlm.source, tmp_path), says(picture(1))
    oracle.make_adapter(
        "projector", modules_to_save=["connector", "post_layernorm", "vision_model.embeddings"], bias="all"
    )
    oracle.make_adapter("dora", use_dora=True, target_modules=["q_proj", "patch_embedding"])
    check_downloads(start(oracle, **ROOMY), oracle, tmp_path / "out", messages, oracle.inputs(messages)[1])


def test_experts_and_routers(start, tmp_path):
    oracle = Oracle(tiny_families.build(tmp_path / "model", "gpt_oss"), tmp_path)
    routers, experts = tiny_families.expert_parameters(oracle.model)
    patterns = {"rank_pattern": {"down_proj": 3, routers[0]: 2}}
    oracle.make_adapter("all", r=4, target_modules=["q_proj"], target_parameters=[*routers, *experts], **patterns)
    both = oracle.make_adapter("both", r=4, target_modules=[], target_parameters=experts)
    oracle.adapters["shared"] = exports.export(both, tmp_path / "shared", exports.outer_shared)
    engine = start(oracle)
    check_downloads(engine, oracle, tmp_path / "out")
    form = exports.by_expert(interleaved=True)
    digest = engine.add_adapter("apart", exports.export(both, tmp_path / "apart", form, **exports.ALL_LINEAR)).digest
    engine.download_adapter("apart", tmp_path / "out/apart")
    assert engine.add_adapter("again", tmp_path / "out/apart").digest == digest


def test_only_the_owner_downloads_and_gets_the_version_with_its_own_text(start, lm, tmp_path, monkeypatch):
    source = KindsOracle(lm.source, tmp_path).make_adapter("own", **KINDS["tokens"])
    tiny.tokenizer("<tool>", chat_template="<tool>{{ messages[0].content }}").save_pretrained(source)
    (source / "generation_config.json").write_text('{"temperature": 0.25, "eos_token_id": 258}')
    engine = start(lm, ["A"])
    with serving(engine, admin="boss") as http:
        acme, other = tenant(http, "acme"), tenant(http, "other")
        digests = [engine.add_adapter("a/é", folder, tenant="acme").digest for folder in (lm.adapters["D"], source)]
        assert [other.get(f"/v1/adapters/{name}/download").status_code for name in ("a/é", "a/é@1", "A")] == [404] * 3
        pack = downloads._pack
        are_jobs = []  # of the pool that tenants share fairly
        monkeypatch.setattr(downloads, "_pack", lambda *arguments: are_jobs.append(is_job()) or pack(*arguments))
        response = acme.get("/v1/adapters/a/é@1/download")
        assert are_jobs == [True]
        zipfile.ZipFile(io.BytesIO(response.content)).extractall(tmp_path / "1")
        options = ["--tenant", "acme", "--url", str(http.base_url), "--admin-key", "boss"]
        main(["adapters", "download", "a/é", str(tmp_path / "2"), *options])
        engine.add_adapter("A/download", lm.adapters["B"])
        assert Client(http, "boss").get("/admin/adapters/A/download").json()["name"] == "A/download"
    assert response.headers["x-polyrank-version"] == "1"
    assert [engine.add_adapter("again", tmp_path / number).digest for number in "12"] == digests
    texts = [registry_of(engine).catalog.find(*name).text for name in (("acme", "a/é"), ("", "again"))]
    assert texts[0] == texts[1] and all(texts[0][name] for name in ("tokenizer", "template", "end_tokens", "defaults"))
    with pytest.raises(RequestError, match="not an empty folder"):
        engine.download_adapter("A", tmp_path / "1")
    monkeypatch.setattr(writer._Writing, "_write_tables", lambda self: None)
    with pytest.raises(ConflictError, match="cannot be written as a PEFT folder"):
        engine.download_adapter("again", tmp_path / "3")
    assert not (tmp_path / "3").exists()
