"""`polyrank bench embeddings`, on a tiny model."""

import json

import pytest

from polyrank import EngineError
from polyrank.bench import embeddings
from polyrank.cli import main
from tests.pooling.test_embedders import embedder


def test_it_compares_only_equal_vectors(tmp_path, monkeypatch):
    embedder(tmp_path, "bert")
    source = str(tmp_path / "model")
    file = tmp_path / "figures.json"
    main(["bench", "embeddings", source, "--json", str(file), *"--texts 4 --adapters 2 --repeats 1".split()])
    runs = json.loads(file.read_text())["runs"]
    assert {case: len(contenders) for case, contenders in runs.items()} == {"no adapters": 2, "2 adapters": 3}
    assert all(figures["difference"] < 1e-4 for contenders in runs.values() for figures in contenders.values())

    pool = embeddings._pool

    def without_adapters(engine, groups):
        return pool(engine, {None: [text for texts in groups.values() for text in texts]})

    monkeypatch.setattr(embeddings, "_pool", without_adapters)
    with pytest.raises(EngineError, match="embeddings differ"):
        embeddings.measure(embeddings.Settings(source, 4, 2, 16, [], "float32", "cpu", 1))
