"""What loading a model reads, keeps and imports."""

import importlib
import shutil
import sys
from dataclasses import dataclass

import huggingface_hub
import psutil
import pytest
import torch
import transformers
from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import save_file

from polyrank import Engine
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.deferred_imports import VALIDATORS, deferring_validators
from polyrank.models.weight_files import open_shards
from tests.support import tiny
from tests.support.internals import runner_of


def resident(folder):
    return sum(mapping.rss for mapping in psutil.Process().memory_maps() if mapping.path.startswith(str(folder)))


def test_a_tensor_is_resident_only_where_it_is_touched_and_while_it_is_used(tmp_path):
    matrix = torch.arange(8 << 20, dtype=torch.float32).view(2048, -1)
    save_file({"matrix": matrix}, tmp_path / "model.safetensors")
    read = open_shards([tmp_path / "model.safetensors"])["matrix"]
    quarter = read()[512:1024]
    assert torch.equal(quarter, matrix[512:1024])
    assert quarter.nbytes <= resident(tmp_path) < 2 * quarter.nbytes
    del quarter
    assert resident(tmp_path) < matrix.nbytes / 4  # the system maps some neighbouring pages too
    assert torch.equal(read(), matrix)


def test_an_engine_keeps_no_file_mapped_and_one_table_for_a_tied_head(tmp_path):
    with Engine(tiny.text_model(tmp_path, "llama", tie_word_embeddings=True), device="cpu") as engine:
        vocabulary = runner_of(engine).model.decoder.vocabulary
        assert vocabulary.head.linear.weight is vocabulary.embedding.weight
        assert not [mapping for mapping in psutil.Process().memory_maps() if mapping.path.startswith(str(tmp_path))]


def test_deferred_validators_check_bounds_and_give_way_to_the_real_ones(monkeypatch):
    real = importlib.import_module(VALIDATORS)
    monkeypatch.delitem(sys.modules, VALIDATORS)
    monkeypatch.setattr(transformers.utils, "type_validators", real)  # so that this is put back too
    with deferring_validators():
        from transformers.utils.type_validators import interval

        @strict
        @dataclass
        class Config:
            share: float = interval(min=0.0, max=1.0)(default=0.5)

        assert Config(share=1.0).share == 1
        with pytest.raises(StrictDataclassError, match=r"1\.5 is not between"):
            Config(share=1.5)
    assert VALIDATORS not in sys.modules
    with deferring_validators():
        from transformers.utils.type_validators import positive_int
    assert positive_int is sys.modules[VALIDATORS].positive_int


def test_a_model_s_files_all_come_from_the_commit_that_the_first_did(lm, tmp_path, monkeypatch):
    folder = shutil.copytree(lm.source, tmp_path / "snapshots" / ("c" * 40))
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: asked.append(revision) or folder
    )
    assert Checkpoint("org/model", "branch").shards
    assert asked[0] == "branch"
    assert set(asked[1:]) == {folder.name}
    assert Checkpoint(str(folder)).shards  # a folder has no revision, wherever it is
