"""The manual's families, installed as another package would install them; and processors from elsewhere."""

import importlib
import json
import re
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers

from polyrank import ConfigError, Engine, RequestError
from tests.support import tiny
from tests.support.engines import greedy, random_prompt
from tests.support.oracle import TOLERANCE, Oracle, reported
from tests.support.paths import ROOT
from tests.support.pictures import picture, says

ENTRY_POINTS = """[polyrank.families]
ministral = my_package:Ministral
series_llama = my_package:SeriesLlama
missing = my_package:Missing
stranger = my_package:SimpleNamespace
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    manual, site = (ROOT / "docs" / "extending.md").read_text(), tmp_path / "site"
    (site / "my_package-1.dist-info").mkdir(parents=True)
    (site / "my_package-1.dist-info" / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (site / "my_package-1.dist-info" / "entry_points.txt").write_text(ENTRY_POINTS)
    (site / "my_package.py").write_text("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)))
    monkeypatch.syspath_prepend(site)
    yield importlib.import_module("my_package")
    del sys.modules["my_package"]


def retyped(folder, kind):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": kind}))
    return folder


def test_a_text_family(start, package, tmp_path):
    settings = {"sliding_window": 7, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]}
    oracle = Oracle(tiny.text_model(tmp_path / "model", "ministral", **settings), tmp_path)
    oracle.make_adapter("A")
    oracle.check(start(oracle).batch([greedy(random_prompt(30), "A")])[0], "A")


def test_a_new_modality_with_an_adapter_on_all_its_parts(start, package, tmp_path):
    oracle, folder = Oracle(tiny.text_model(tmp_path / "llama", "llama"), tmp_path), tmp_path / "model"
    oracle.model.model.series = package.series_layers(oracle.model.config)
    tiny.tokenizer("<series>", chat_template=tiny.TEXT_TEMPLATE).save_pretrained(folder)
    oracle.source = retyped(tiny.save(oracle.model, folder), "series_llama")
    oracle.make_adapter("A", target_modules=["tower", "projector", "q_proj"])
    engine, values = start(oracle, max_num_batched_tokens=64), torch.linspace(-2, 2, 300)
    for cached in False, True:
        (result,) = engine.batch([greedy(says({"type": "series", "series": values.tolist()}, "?"), "A")])
        tokens = torch.tensor(result.prompt_token_ids + result.choices[0].token_ids[:-1])
        with oracle._under("A") as model, torch.no_grad():
            layers = model.get_base_model().model.series
            rows, first = model.get_input_embeddings()(tokens), result.prompt_token_ids.index(258)
            rows[first : first + 300] = layers.projector(layers.tower(values[:, None]).tanh())
            expected = model(inputs_embeds=rows[None], logits_to_keep=8).logits[0].log_softmax(-1)
        given, places = reported(result.choices[0].tokens)
        assert (given - expected[places]).abs().max() < TOLERANCE
        assert (result.cached_tokens > 300) == cached
    with pytest.raises(RequestError, match=r"The series at messages\.0\.content\.0 was refused"):
        engine.chat(says({"type": "series", "series": "1, 2"}))
    with Engine(folder, tower_cache_gb=0) as profiled:
        assert profiled.generate("Hi", max_tokens=1).completion_tokens == 1


@pytest.mark.parametrize(("kind", "cause"), [("missing", "cannot be loaded"), ("stranger", "not a subclass")])
def test_a_broken_entry_point_is_named(package, tmp_path, kind, cause):
    with pytest.raises(ConfigError, match=f"my_package:.* {cause}"):
        Engine(retyped(tiny.text_model(tmp_path / "model", "llama"), kind))


@pytest.fixture
def smaller_processor(vlm, tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(vlm.source)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(tmp_path / "processor")
    return tmp_path / "processor"


def test_a_processor_from_another_folder_or_revision(start, vlm, lm, tmp_path, smaller_processor, monkeypatch):
    bare = shutil.copytree(vlm.source, tmp_path / "bare", ignore=shutil.ignore_patterns("*process*", "tok*", "chat*"))
    repositories = {("org/model", None): vlm.source, ("org/model", "small"): smaller_processor}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: repositories[name, revision])
    messages = says(picture(1), "?")
    tokens, pixels = vlm.inputs(messages, do_image_splitting=False)
    for source, options in [
        (bare, {"processor": str(smaller_processor)}),
        (vlm.source, {"processor": "org/model", "processor_revision": "small"}),
        ("org/model", {"processor_revision": "small"}),
    ]:
        with Engine(source, kv_cache_memory_bytes=1 << 20, **options) as engine:
            (result,) = engine.batch([greedy(messages)])
        assert result.prompt_token_ids == tokens
        vlm.check(result, None, pixels)
    with pytest.raises(ConfigError, match="takes only text"):
        start(lm, processor=str(smaller_processor))
    with pytest.raises(ConfigError, match="cannot be loaded"):
        start(vlm, processor=lm.source)
