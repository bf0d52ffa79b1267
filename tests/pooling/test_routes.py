"""The pooling routes, through a real server."""

from types import SimpleNamespace

import openai
import pytest
import tiktoken

from polyrank import RequestError
from polyrank.cli.launch_lines import translate
from polyrank.core.frontend.pooling import tiktoken_ids
from polyrank.server.routes.pooling import BODIES
from polyrank.server.wire import POOLING_PATHS
from polyrank.store.rollout import preferences
from tests.support.engines import checked_engine
from tests.support.route_checks import check_route, check_spoiled
from tests.support.serving import serving
from tests.support.tiny_pooling import CLS, SEP, TEXTS, assert_close, checkpoint, classifier_adapter, served

BAD_FOR_ALL = [
    {"truncate_prompt_tokens": 0},
    {"truncate_prompt_tokens": 2},
    {"truncate_prompt_tokens": 513},
    {"prompt_name": "unknown"},
    {"normalize": False},
    {"priority": 2**63},
    {"adapters": [{"name": "private"}]},
]
BAD_INPUTS = [
    *({"input": given} for given in (None, [], [[]], 7, [1.5], [True], ["a", 1], [[10**6]], [[-1]], [[2**70]])),
    {"input": "x" * 600},
    {"input": ["a"] * 2049},
    {"messages": [{"role": "user", "content": "a"}]},
    {"input": None, "messages": [{"role": "user", "content": "There is no template"}]},
]
PAIRS = {"text_1": "a", "text_2": ["b", "cd"]}
BAD_PAIRS = [{"text_1": ["a"] * 3}, {"text_2": []}, {"text_2": [[1]]}, {"text_1": None}, {"text_2": "x" * 600}]
RERANK = {"query": "a", "documents": ["b", {"text": "cd"}]}
BAD_RERANK = [{"documents": []}, {"documents": [7]}, {"documents": "b"}, {"query": ["a"]}, {"top_n": -1}]
# By path: the adapter, a good request, and changes that spoil it.
CASES = {
    "/v1/embeddings": ("tuned", {"input": "a"}, [*BAD_INPUTS, {"dimensions": 65}, {"encoding_format": "bytes"}]),
    "/classify": ("three", {"input": "a"}, [*BAD_INPUTS, {"dimensions": 2}]),
    "/score": ("one", PAIRS, BAD_PAIRS),
    "/v1/score": ("tuned", PAIRS, []),
    "/rerank": ("one", RERANK, BAD_RERANK),
    "/v1/rerank": ("tuned", RERANK, []),
    "/v2/rerank": ("tuned", RERANK, []),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    source = checkpoint(folder / "model", "bert")
    classifier_adapter(source, folder / "one", 1)
    classifier_adapter(source, folder / "three", 3)
    classifier_adapter(source, folder / "tuned", 1, task_type=None, target_modules=["query", "value"])
    return served(source, **{name: folder / name for name in ("one", "three", "tuned")})


@pytest.fixture(scope="module")
def engine(model):
    with checked_engine(model) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as http:
        yield http


@pytest.fixture(scope="module")
def client(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", http_client=http, max_retries=0)


@pytest.mark.parametrize("path", BODIES)
def test_each_route_has_every_route_s_guarantees(engine, model, path):
    assert path in POOLING_PATHS
    adapter, body, bad = CASES[path]
    check_route(engine, model.adapters[adapter], path, body, bad and BAD_FOR_ALL + bad)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"model": "tuned", "input": ["a", [CLS, 7, SEP], ["b", "c"]], "dimensions": 2}),
        ("/classify", {"adapters": [{"name": "three", "scale": 1}], "input": "a", "truncate_prompt_tokens": 9}),
        ("/score", {"model": "tuned", **PAIRS}),
        ("/rerank", {"model": "one", "top_n": 1, **RERANK}),
    ],
)
def test_no_wrong_value_gets_a_500(http, path, body):
    check_spoiled(http, path, body)


def test_openai_s_client_with_its_defaults(engine, client):
    reply = client.embeddings.create(model="tuned", input=TEXTS)
    openai.types.CreateEmbeddingResponse.model_validate(reply.model_dump())
    assert [entry.index for entry in reply.data] == [0, 1, 2, 3]
    assert_close([entry.embedding for entry in reply.data], engine.embed(TEXTS, "tuned"), 1e-6)
    assert reply.usage.total_tokens == sum(len(text.replace("<pad>", "_").encode()) + 2 for text in TEXTS)
    (entry,) = client.embeddings.create(model="base", input="a", encoding_format="float", dimensions=3).data
    assert entry.embedding == engine.embed("a", dimensions=3)[0]
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        client.chat.completions.create(model="base", messages=[{"role": "user", "content": "a"}])


def test_token_ids_are_told_from_tiktoken_s(engine, client, monkeypatch):
    def embed(ids, **fields):
        return client.embeddings.create(model="tuned", input=ids, extra_body=fields).data[0].embedding

    ranks = {bytes([byte]): 255 - byte for byte in range(256)}
    foreign = tiktoken.Encoding("reversed", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": foreign}.__getitem__)
    (expected,) = engine.embed("some text", "tuned")
    own = list(b"some text")
    assert_close(embed([foreign.encode("some text")]), expected, 1e-6)
    assert_close(embed([CLS, *own, SEP]), expected, 1e-6)
    assert_close(embed(own, add_special_tokens=True), expected, 1e-6)
    assert_close(embed([CLS, *own, 33, SEP], truncate_prompt_tokens=11), expected, 1e-6)
    assert_close(embed(own, add_special_tokens=False), engine.embed([own], "tuned")[0], 1e-6)

    monkeypatch.setattr(tiktoken, "get_encoding", {}.__getitem__)
    with pytest.raises(openai.BadRequestError, match=r"cannot load.*check_embedding_ctx_length=False"):
        embed(own)


@pytest.mark.parametrize(
    ("start", "end", "ids", "own"),
    [([], [], [5], None), ([1], [], [1, 5], None), ([1], [], [5], False), ([], [151643], [5, 151643], True)],
)
def test_ids_that_could_be_either_are_refused(start, end, ids, own):
    frame = SimpleNamespace(start=start, end=end)
    if own is None:
        with pytest.raises(RequestError, match="add_special_tokens"):
            tiktoken_ids.are_own([ids], frame)
    else:
        assert tiktoken_ids.are_own([ids], frame) == own


def test_labels_scores_and_ranks_have_vllm_s_shapes(engine, http):
    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    (entry,) = post("/classify", model="three", input="a")["data"]
    ((label, probs),) = engine.classify("a", "three")
    assert entry == {"index": 0, "label": label, "probs": probs, "num_classes": 3}

    scores = engine.score("q", TEXTS, "one")
    for fields in {"queries": "q", "documents": TEXTS}, {"text_1": ["q"] * 4, "text_2": TEXTS}:
        data = post("/score", model="one", **fields)["data"]
        assert [(entry["index"], entry["object"]) for entry in data] == [(index, "score") for index in range(4)]
        assert_close([entry["score"] for entry in data], scores, 1e-6)

    best = sorted(range(4), key=scores.__getitem__, reverse=True)[:3]
    assert best != [0, 1, 2]
    assert post("/rerank", model="one", query="q", documents=TEXTS, top_n=3)["results"] == [
        {"index": index, "relevance_score": pytest.approx(scores[index]), "document": {"text": TEXTS[index]}}
        for index in best
    ]
    (result,) = post("/rerank", model="one", query="q", documents=["a"], return_documents=False)["results"]
    assert result.keys() == {"index", "relevance_score"}


@pytest.mark.parametrize("words", ["--runner pooling", "--task embed", "--convert=embed"])
def test_vllm_s_flags_for_pooling(words):
    assert translate(words.split()) == (["--runner", "pooling"], [])


def test_a_user_keeps_its_version_in_a_split(engine, model, http):
    for name in "one", "three":
        engine.add_adapter("split", model.adapters[name])
    traffic = engine.split_adapter("split", {1: 1, 2: 1}).traffic
    for user in "abcdefghij":
        reply = http.post("/classify", json={"model": "split", "input": "a", "user": user}).json()
        (version, _) = preferences("split", traffic, user)
        assert reply["data"][0]["num_classes"] == {1: 1, 2: 3}[version]


@pytest.mark.parametrize(
    ("path", "body"), [("/v1/embeddings", {"input": ["a", "x" * 600]}), ("/rerank", RERANK | {"query": "x" * 600})]
)
def test_an_input_past_the_context_has_openai_s_code_and_phrase(http, path, body):
    error = http.post(path, json=body | {"model": "tuned"}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 512 tokens" in error["message"]
