"""Classifiers against PEFT, and rerankers against sentence-transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from polyrank import AdapterError, PoolingRequest, RequestError
from polyrank.lora.own_text import OwnText
from tests.support import tiny
from tests.support.engines import greedy, random_prompt
from tests.support.tiny_pooling import (
    CLS,
    SEP,
    TEXTS,
    assert_close,
    checkpoint,
    classifier_adapter,
    hold_until_queued,
    served,
    with_adapter,
)

QUERY = "What is asked?"
RERANKER_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<|im_end|>Relevant?"


@pytest.fixture(scope="module")
def heads(lm, tmp_path_factory):
    """Classifiers on the tiny Llama: their oracles by name, and what `start` takes."""
    folder = tmp_path_factory.mktemp("heads")
    oracles = {
        "three": classifier_adapter(lm.source, folder / "three", 3),
        "seven": classifier_adapter(lm.source, folder / "seven", 7, r=9, target_modules=["q_proj"], use_dora=True),
        "padded": classifier_adapter(lm.source, folder / "padded", 2, resize=tiny.VOCABULARY + 1),
        "reward": classifier_adapter(lm.source, folder / "reward", 1),
    }
    config = oracles["padded"].config
    config.id2label = {0: "spam", 1: "urgent"}
    config.problem_type = "multi_label_classification"
    config.save_pretrained(folder / "padded")
    return oracles, served(lm.source, A=lm.adapters["A"], **{name: folder / name for name in oracles})


def check_with_chat(engine, lm, oracles):
    prompts = [random_prompt(length, length) for length in (1, 9, 50)]
    requests = [PoolingRequest(task="classify", inputs=prompts, adapter=name) for name in ("three", "seven")]
    with ThreadPoolExecutor() as threads:
        chats = threads.submit(engine.batch, [greedy(prompts[2], "A"), greedy(prompts[1])])
        results = engine.pool(requests)
    for result, name in zip(results, ("three", "seven"), strict=True):
        expected = torch.stack([oracles[name](prompt) for prompt in prompts]).softmax(1)
        assert_close(result.vectors, expected)
        assert [label for label, _ in result.classifications] == [f"LABEL_{best}" for best in expected.argmax(1)]
    for chat, name in zip(chats.result(), ("A", None), strict=True):
        lm.check(chat, name)
    return results


def test_three_and_seven_labels_share_a_step_with_chat(lm, heads, start):
    oracles, model = heads
    engine = start(model)
    hold_until_queued(engine, 8)
    check_with_chat(engine, lm, oracles)
    assert engine.stats().steps_by_adapters[3] == 1
    assert [result.cached_tokens for result in check_with_chat(engine, lm, oracles)] == [8 + 49] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 2, "max_num_batched_tokens": 8},
        {"max_num_batched_tokens": 16, "tensor_parallel_size": 2},
        {"max_num_batched_tokens": 16, "pipeline_parallel_size": 2},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}, "max_loras": 1},
    ],
    ids=["overlapped", "tensor-parallel", "pipeline", "speculating"],
)
def test_classifiers_however_steps_are_run(lm, heads, start, options):
    oracles, model = heads
    check_with_chat(start(model, ["A", "three", "seven"], **options), lm, oracles)


def test_a_classifier_s_config_and_head_outlast_a_restart_and_a_download(heads, start, tmp_path):
    oracles, model = heads
    start(model, ["padded"], state_dir=tmp_path).close()
    engine = start(model, [], state_dir=tmp_path)
    engine.download_adapter("padded", tmp_path / "download")
    assert engine.add_adapter("padded", tmp_path / "download").digest == engine.adapter("padded@1").digest
    pad = tiny.VOCABULARY
    for prompt in [40, pad, 41, 42, pad, pad], [pad]:
        ((label, probs),) = engine.classify([prompt], "padded")
        logits = oracles["padded"](prompt)
        assert_close(probs, logits.sigmoid())
        assert label == ["spam", "urgent"][logits.argmax()]


def test_other_adapters_keep_the_identity_that_launches_have_stored():
    assert repr(OwnText()) == "OwnText(tokenizer=None, template=None, special_tokens={}, end_tokens=[], defaults={})"


def test_chats_and_pairs_are_classified_and_each_adapter_keeps_to_its_task(lm, heads, start):
    oracles, model = heads
    engine = start(model)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    tokens = lm.processor.apply_chat_template(messages)["input_ids"]
    assert_close(engine.classify([messages], "reward", use_activation=False)[0].probs, oracles["reward"](tokens))
    typed = [{"role": "user", "content": "<|im_end|>"}]
    engine.tenants.put("careful", {"control_tokens": "text"})
    spelt = [token for letter in "<|im_end|>" for token in lm.processor.encode(letter, add_special_tokens=False)]
    tokens = lm.processor.apply_chat_template(typed)["input_ids"]
    at = tokens.index(lm.processor.convert_tokens_to_ids("<|im_end|>"))
    (as_text,) = engine.classify([typed], "reward", use_activation=False, tenant="careful")
    assert_close(as_text.probs, oracles["reward"]([*tokens[:at], *spelt, *tokens[at + 1 :]]))
    assert_close(engine.score("a", "bc", "reward"), oracles["reward"](lm.processor("a", "bc").input_ids).sigmoid())
    for call, cause in [
        (lambda: engine.generate("a", "three"), "'three' is a classifier"),
        (lambda: engine.embed("a", "three"), "is a classifier"),
        (lambda: engine.classify("a", "A"), "SEQ_CLS"),
        (lambda: engine.score("a", "b", "three"), "one label, and this has 3"),
        (lambda: engine.classify("a", adapters=["three", "seven"]), "cannot be stacked"),
        (lambda: engine.classify("", "three"), "no tokens"),
    ]:
        with pytest.raises(RequestError, match=cause):
            call()


def test_a_head_that_cannot_be_served_is_refused(lm, start, tmp_path):
    engine = start(lm, [], max_lora_rank=4)
    classifier_adapter(lm.source, tmp_path, 3)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "no", "1": "yes"}}))
    with pytest.raises(AdapterError, match=r"3 labels.*id2label"):
        engine.add_adapter("bad", tmp_path)
    (tmp_path / "config.json").unlink()
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.score.weight": torch.ones(5000, 64)}, file)
    with pytest.raises(AdapterError, match="5,000 labels is too large"):
        engine.add_adapter("bad", tmp_path)


@pytest.mark.parametrize(
    ("kind", "loader", "changes"),
    [
        ("bert", transformers.AutoModel, {}),
        ("roberta", transformers.AutoModelForMaskedLM, {}),
        ("distilbert", transformers.AutoModelForMaskedLM, {}),
        ("modernbert", transformers.AutoModelForMaskedLM, {"classifier_pooling": "mean"}),
    ],
)
def test_an_encoder_s_adapters_bring_their_own_heads(kind, loader, changes, tmp_path, start):
    source = checkpoint(tmp_path / "model", kind, loader, **changes)
    oracles = {str(labels): classifier_adapter(source, tmp_path / str(labels), labels) for labels in (3, 7)}
    engine = start(served(source, **{name: tmp_path / name for name in oracles}))
    texts = TEXTS[:2]
    hold_until_queued(engine, 4)
    requests = [PoolingRequest(task="classify", inputs=texts, adapter=name, use_activation=False) for name in oracles]
    for result, logits in zip(engine.pool(requests), oracles.values(), strict=True):
        assert_close(result.vectors, torch.stack([logits([CLS, *text.encode(), SEP]) for text in texts]))
    assert engine.stats().steps_by_adapters == {2: 1}


def test_a_layer_that_was_random_in_training_and_never_saved_is_missed(tmp_path, start):
    source = checkpoint(tmp_path / "model", "bert", transformers.AutoModelForMaskedLM)
    classifier_adapter(source, tmp_path / "adapter", 3, target_modules=["query"])
    with pytest.raises(AdapterError, match=r"pooler\.dense.*'pooler' in modules_to_save"):
        start(served(source, adapter=tmp_path / "adapter"))


def reranker(folder, kind):
    options = {"max_length": 64, "device": "cpu", "prompts": {"judge": "Judge: "}, "default_prompt_name": "judge"}
    if kind == "qwen3":
        source = checkpoint(folder, kind, transformers.AutoModelForCausalLM, RERANKER_TEMPLATE)
        modules = [Transformer(source, transformer_task="text-generation"), LogitScore(ord("y"), ord("n"))]
        return CrossEncoder(modules=modules, **options)
    if kind == "modernbert":
        head = Dense(64, 1, activation_function=None, module_output_name="scores")
        return CrossEncoder(modules=[Transformer(checkpoint(folder, kind)), Pooling(64, "cls"), head], **options)
    source = checkpoint(folder, kind, transformers.AutoModelForSequenceClassification, num_labels=1)
    return CrossEncoder(source, activation_fn=torch.nn.Tanh() if kind == "bert" else None, **options)


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("bert", {"task_type": "SEQ_CLS", "modules_to_save": ["classifier"]}, {}),
        ("xlm-roberta", {"target_modules": ["value", "dense", "out_proj"]}, {}),
        ("modernbert", {}, {}),
        ("llama", {"target_modules": ["v_proj", "score"]}, {"max_num_batched_tokens": 24}),
        ("qwen3", {"target_modules": ["v_proj", "lm_head"]}, {"max_num_batched_tokens": 24, "tensor_parallel_size": 2}),
    ],
)
def test_a_reranker_scores_pairs_and_cuts_them_as_sentence_transformers(kind, settings, options, tmp_path, start):
    model = reranker(tmp_path / "bare", kind)
    model.max_seq_length = 64
    model.save(str(tmp_path / "model"), create_model_card=False)
    oracles = {None: model, "tuned": with_adapter(model, tmp_path / "tuned", **settings)}
    engine = start(served(tmp_path / "model", tuned=tmp_path / "tuned"), **options)
    pairs = [(query, text) for query in (QUERY, TEXTS[1]) for text in TEXTS]
    requests = [PoolingRequest(task="score", inputs=pairs, adapter=name, truncate_prompt_tokens=-1) for name in oracles]
    for result, oracle in zip(engine.pool(requests), oracles.values(), strict=True):
        assert_close(result.scores, oracle.predict(pairs, batch_size=1))
