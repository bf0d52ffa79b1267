"""Embeddings against sentence-transformers, on checkpoints and adapters that it has saved."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer

from polyrank import ConfigError, Engine, EngineError, PoolingRequest, RequestError
from tests.support.failures import STEP_FAILED
from tests.support.internals import runner_of
from tests.support.tiny_pooling import (
    TEXTS,
    assert_close,
    checkpoint,
    hold_until_queued,
    served,
    with_adapter,
)

ALL_MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
PROMPTS = {"query": "Find this: ", "document": "Text: "}


def embedder(folder, kind, modes=("mean",), rich=False):
    """A `rich` one has every module, a default prompt that is not pooled, and a short maximum length."""
    transformer = Transformer(checkpoint(folder / "bare", kind), max_seq_length=128 if rich else None)
    modules = [transformer, Pooling(64, modes, include_prompt=not rich)]
    if rich:
        torch.manual_seed(0)
        modules += [Dense(64 * len(modes), 48, use_residual=True), LayerNorm(48), Dense(48, 40, False, torch.nn.GELU())]
        modules[3].norm.bias.data.normal_()
        modules.append(Normalize())
    prompts = {"prompts": PROMPTS, "default_prompt_name": "document"} if rich else {}
    model = SentenceTransformer(modules=modules, device="cpu", **prompts)
    model.save(str(folder / "model"), create_model_card=False)
    return model


def under_adapters(model, folder):
    """Returns the oracles by their adapters' names, and what `start` takes."""
    embedding = model.transformers_model.get_input_embeddings()
    (path,) = (path for path, module in model.transformers_model.named_modules() if module is embedding)
    oracles = {
        None: model,
        "dora": with_adapter(model, folder / "dora", use_dora=True, task_type="FEATURE_EXTRACTION"),
        "table": with_adapter(model, folder / "table", r=7, target_modules=[path]),
    }
    return oracles, served(folder / "model", dora=folder / "dora", table=folder / "table")


def check_together(engine, oracles, texts=TEXTS):
    hold_until_queued(engine, len(oracles) * len(texts))
    results = engine.pool([PoolingRequest(task="embed", inputs=texts, adapter=name) for name in oracles])
    for result, oracle in zip(results, oracles.values(), strict=True):
        assert_close(result.vectors, oracle.encode(texts, batch_size=1))
    return results


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return under_adapters(embedder(folder, "bert", ALL_MODES, rich=True), folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return under_adapters(embedder(folder, "llama", ALL_MODES, rich=True), folder)


@pytest.mark.parametrize(
    "kind", ["roberta", "xlm-roberta", "camembert", "distilbert", "modernbert", "gemma3_text", "qwen2"]
)
def test_a_bidirectional_model_packs_adapters_into_one_step(kind, tmp_path, start):
    oracles, model = under_adapters(embedder(tmp_path, kind), tmp_path)
    engine = start(model)
    check_together(engine, oracles)
    assert engine.stats().steps_by_adapters == {2: 1}


@pytest.mark.parametrize(("kind", "mode"), [("qwen3", "lasttoken"), ("gpt2", "weightedmean"), ("lfm2", "mean")])
def test_a_decoder_reuses_a_prefix_only_where_no_state_of_it_is_pooled(kind, mode, tmp_path, start):
    oracles, model = under_adapters(embedder(tmp_path, kind, (mode,)), tmp_path)
    engine = start(model, max_num_batched_tokens=37)
    check_together(engine, oracles)
    for result in check_together(engine, oracles):
        assert result.cached_tokens == (result.prompt_tokens - len(TEXTS) if mode == "lasttoken" else 0)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_small_steps_and_a_warm_cache_change_no_mode(name, depth, request, start):
    oracles, model = request.getfixturevalue(name)
    engine = start(model, depth=depth, max_num_batched_tokens=7, max_num_seqs=3)
    check_together(engine, oracles)
    cached = check_together(engine, oracles)[0].cached_tokens
    assert cached == (len(TEXTS) * len(" " + PROMPTS["document"]) if name == "llama" else 0)


@pytest.mark.expects_failure(STEP_FAILED)
def test_a_failed_step_leaves_no_half_pooled_prompt_behind(llama, start):
    oracles, model = llama
    engine = start(model, max_num_batched_tokens=40)
    runner = runner_of(engine)
    launch = runner.launch

    def fail_once_within_a_prompt(step):
        if len(step.chunks) > 1 and any(chunk.start > 20 for chunk in step.chunks):
            runner.launch = launch
            raise RuntimeError("on purpose")
        return launch(step)

    runner.launch = fail_once_within_a_prompt
    check_together(engine, oracles)
    assert engine.stats().failed_steps == 1


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_adapter_that_overflows_fails_alone(kind, tmp_path, start):
    oracles, model = under_adapters(embedder(tmp_path, kind), tmp_path)
    file = tmp_path / "dora" / "adapter_model.safetensors"
    save_file({key: value * (1e30 if "magnitude" in key else 1) for key, value in load_file(file).items()}, file)
    engine = start(model)
    hold_until_queued(engine, 3 * len(TEXTS))
    good = [PoolingRequest(task="embed", inputs=TEXTS, adapter=name) for name in (None, "table")]
    with ThreadPoolExecutor() as threads:
        failing = threads.submit(engine.embed, TEXTS, "dora")
        for result, name in zip(engine.pool(good), (None, "table"), strict=True):
            assert_close(result.vectors, oracles[name].encode(TEXTS))
        with pytest.raises(EngineError, match="not finite"):
            failing.result()
    assert engine.stats().steps_by_adapters == {2: 1}


def test_prompts_lengths_dimensions_and_similarity(bert, start):
    oracles, model = bert
    oracle = oracles["dora"]
    engine = start(model)
    assert engine.max_model_len == 128
    assert_close(engine.embed(TEXTS, "dora", prompt_name="query"), oracle.encode(TEXTS, prompt_name="query"))
    shortened = oracle.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    assert_close(engine.embed(TEXTS, "dora", dimensions=5), shortened)
    similarities = oracle.similarity(oracle.encode_query(TEXTS[:1]), oracle.encode_document(TEXTS))[0]
    assert_close(engine.score(TEXTS[0], TEXTS, "dora"), similarities)

    for text in "x" * 121, "long " * 10**4:
        with pytest.raises(RequestError, match=r"Input 1 .* is 128 tokens.*truncate_prompt_tokens"):
            engine.embed(["x" * 120, text])
        assert_close(engine.embed(text, "dora", truncate_prompt_tokens=-1), oracle.encode([text]))
    assert_close(engine.embed(TEXTS[1], truncate_prompt_tokens=20), oracles[None].encode([TEXTS[1][:12]]))

    with pytest.raises(RequestError, match="more than 1,048,576 tokens"):
        engine.embed([[7] * 128] * 8193)
    with pytest.raises(RequestError, match="is an embedder"):
        engine.classify("a")
    with pytest.raises(RequestError, match=r"generates no text.*/v1/embeddings"):
        engine.generate("a")


def test_the_runner_flag_decides_for_a_language_model(lm, start):
    with pytest.raises(RequestError, match="--runner pooling"):
        start(lm, []).embed("a")
    tokens = torch.tensor([list(TEXTS[1].encode())])
    state = lm.model.model(tokens).last_hidden_state[:, -1].detach()
    assert_close(start(lm, [], runner="pooling").embed(TEXTS[1]), state / state.norm())


def test_a_checkpoint_from_pre_training_is_mean_pooled(tmp_path, start):
    source = checkpoint(tmp_path, "bert", transformers.AutoModelForPreTraining)
    expected = SentenceTransformer(source, device="cpu").encode(TEXTS, normalize_embeddings=True)
    assert_close(start(served(source)).embed(TEXTS), expected)


@pytest.mark.parametrize(
    ("file", "change", "options", "cause"),
    [
        ("modules.json", lambda modules: modules[2].update(type="custom.Head"), {}, "custom.Head.*never run"),
        ("modules.json", lambda modules: modules.pop(1), {}, "Dense, LayerNorm.* after the Transformer"),
        ("1_Pooling/config.json", lambda config: config.update(pooling_mode="median"), {}, "median"),
        ("2_Dense/config.json", lambda config: config.update(activation_function="os.abort"), {}, "os.abort"),
        ("2_Dense/config.json", lambda config: config.update(module_input_name="token_embeddings"), {}, "2_Dense"),
        ("sentence_bert_config.json", lambda config: config.update(query_length=8), {}, "query_length"),
        ("config.json", lambda config: config.update(position_embedding_type="alibi"), {}, "alibi"),
        ("config.json", lambda config: config.update(model_type="electra"), {}, "electra.*bidirectional models of"),
        ("config.json", lambda config: config.update(architectures=["BertForQuestionAnswering"]), {}, "whole text"),
        ("config.json", dict, {"runner": "generate"}, "BertModel"),
        ("config.json", dict, {"kv_cache_dtype": "fp8", "kernels": "reference"}, "no KV cache"),
    ],
)
def test_what_would_be_served_wrongly_is_refused(bert, tmp_path, file, change, options, cause):
    folder = shutil.copytree(bert[1].source, tmp_path / "model")
    fields = json.loads((folder / file).read_text())
    change(fields)
    (folder / file).write_text(json.dumps(fields))
    with pytest.raises(ConfigError, match=cause):
        Engine(folder, **options)
