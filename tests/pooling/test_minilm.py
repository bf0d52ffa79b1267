"""A published embedder and a published reranker, against sentence-transformers."""

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from polyrank import Engine
from tests.support.tiny_pooling import assert_close, with_adapter

pytestmark = pytest.mark.real

QUERY = "What does the man eat?"
TEXTS = ["Hello", "A man is eating a piece of bread in a Café. 你好 [SEP]", "word salad, and " * 140]


def test_all_minilm(tmp_path):
    source = "sentence-transformers/all-MiniLM-L6-v2"
    model = SentenceTransformer(source, device="cpu")
    with Engine(source) as engine:
        tuned = with_adapter(model, tmp_path / "tuned", task_type="FEATURE_EXTRACTION", lora_alpha=1)
        engine.add_adapter("tuned", tmp_path / "tuned")
        for name, oracle in (None, model), ("tuned", tuned):
            assert_close(engine.embed(TEXTS, name, truncate_prompt_tokens=-1), oracle.encode(TEXTS, batch_size=1))


def test_ms_marco(tmp_path):
    source = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = CrossEncoder(source, device="cpu")
    with Engine(source) as engine:
        tuned = with_adapter(model, tmp_path / "tuned", task_type="SEQ_CLS", lora_alpha=1)
        engine.add_adapter("tuned", tmp_path / "tuned")
        for name, oracle in (None, model), ("tuned", tuned):
            expected = oracle.predict([(QUERY, text) for text in TEXTS[:2]])
            assert_close(engine.score(QUERY, TEXTS[:2], name), expected)
