"""The routes for embeddings, labels and scores: OpenAI's `/v1/embeddings`, and vLLM's others."""

import base64
import struct
import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, StrictStr, model_validator
from starlette.routing import Route

from polyrank.core.pooling import Pair, PoolingInput, PoolingRequest, PoolingResult, TokenIds
from polyrank.errors import validating_request
from polyrank.server.answering import Json, answer_pooling
from polyrank.server.fields import Lenient
from polyrank.server.schemas import MOST_MESSAGES, Items, Message, PoolingBody

MOST_INPUTS = 2048

Texts = StrictStr | Annotated[Items[StrictStr], Field(min_length=1, max_length=MOST_INPUTS)]

# These fields of vLLM, Cohere, Jina and others change a vector or a score. A schema that implements one declares it.
_CHANGE_THE_VECTOR = frozenset(
    """
    activation dimensions embed_dtype endianness input_type instruction max_chunks_per_doc max_tokens_per_doc
    max_tokens_per_query mm_processor_kwargs normalize prompt rank_fields raw_scores softmax task tools truncate
    truncation_side use_activation
    """.split()
)
_PASSED_ON = "truncate_prompt_tokens prompt_name chat_template_kwargs cache_salt add_special_tokens priority".split()


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


class _Body(PoolingBody):
    refused: ClassVar[frozenset[str]] = Lenient.refused | _CHANGE_THE_VECTOR

    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: str | None = Field(None, max_length=1024)
    priority: int = 0

    def _request(self, base: str, tenant: str, **fields: Any) -> PoolingRequest:
        selected = self.request(base)
        fields = {name: getattr(self, name) for name in _PASSED_ON} | fields
        with validating_request():
            return PoolingRequest(
                adapter=selected.adapter, adapters=self.adapters, tenant=tenant, user=self.user, **fields
            )


class _InputsBody(_Body):
    input: StrictStr | TokenIds | Annotated[Items[StrictStr | TokenIds | Pair], Field(max_length=MOST_INPUTS)] = []
    messages: Items[Message] = Field([], max_length=MOST_MESSAGES)
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if (self.input != []) == bool(self.messages):
            raise ValueError("Give either input or messages, and not an empty list")
        return self

    def _request(self, base: str, tenant: str, **fields: Any) -> PoolingRequest:
        inputs: Sequence[Any]
        if self.messages:
            inputs = [[message.for_template() for message in self.messages]]
        else:
            inputs = [self.input] if isinstance(self.input, str) or isinstance(self.input[0], int) else self.input
        variables = dict(self.chat_template_kwargs)
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        return super()._request(base, tenant, inputs=inputs, chat_template_kwargs=variables, **fields)


class EmbeddingsBody(_InputsBody):
    id_prefix: ClassVar[str] = "embd"

    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def pooling_request(self, base: str, tenant: str) -> PoolingRequest:
        return self._request(base, tenant, task="embed", dimensions=self.dimensions, may_be_tiktoken=True)

    def reply(self, result: PoolingResult) -> Json:
        return _list([{"object": "embedding", "embedding": self._encoded(vector)} for vector in result.vectors])

    def _encoded(self, vector: list[float]) -> list[float] | str:
        if self.encoding_format == "float":
            return vector
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class ClassifyBody(_InputsBody):
    id_prefix: ClassVar[str] = "classify"

    use_activation: bool = True

    def pooling_request(self, base: str, tenant: str) -> PoolingRequest:
        return self._request(base, tenant, task="classify", use_activation=self.use_activation)

    def reply(self, result: PoolingResult) -> Json:
        return _list(
            [{"label": label, "probs": probs, "num_classes": len(probs)} for label, probs in result.classifications]
        )


class ScoreBody(_Body):
    id_prefix: ClassVar[str] = "score"

    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))
    use_activation: bool = True
    encoding_format: Literal["float"] = "float"  # vLLM's examples send it

    @model_validator(mode="after")
    def _can_be_paired(self) -> Self:
        if len(_listed(self.queries)) not in (1, len(_listed(self.documents))):
            raise ValueError("Give one query, or as many queries as documents")
        return self

    def pooling_request(self, base: str, tenant: str) -> PoolingRequest:
        queries = _listed(self.queries)
        pairs = [(queries[index % len(queries)], text) for index, text in enumerate(_listed(self.documents))]
        return self._request(base, tenant, task="score", inputs=pairs, use_activation=self.use_activation)

    def reply(self, result: PoolingResult) -> Json:
        return _list([{"object": "score", "score": score} for score in result.scores])


class Document(Lenient):
    text: StrictStr


class RerankBody(_Body):
    id_prefix: ClassVar[str] = "rerank"

    query: StrictStr
    documents: Items[Document] = Field(min_length=1, max_length=MOST_INPUTS)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    use_activation: bool = True

    @model_validator(mode="before")
    @classmethod
    def _a_document_may_be_its_text(cls, body: Any) -> Any:
        documents = body.get("documents") if isinstance(body, dict) else None
        if not isinstance(documents, list) or len(documents) > MOST_INPUTS:
            return body
        return body | {"documents": [{"text": given} if isinstance(given, str) else given for given in documents]}

    def pooling_request(self, base: str, tenant: str) -> PoolingRequest:
        pairs: list[PoolingInput] = [(self.query, document.text) for document in self.documents]
        return self._request(base, tenant, task="score", inputs=pairs, use_activation=self.use_activation)

    def reply(self, result: PoolingResult) -> Json:
        ranked = sorted(enumerate(result.scores), key=lambda scored: -scored[1])[: self.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
        for entry in results if self.return_documents else ():
            entry["document"] = {"text": self.documents[entry["index"]].text}
        return {"results": results}


def _list(entries: list[Json]) -> Json:
    data = [{"index": index, **entry} for index, entry in enumerate(entries)]
    return {"object": "list", "created": int(time.time()), "data": data}


BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/classify": ClassifyBody,
    "/score": ScoreBody,
    "/v1/score": ScoreBody,
    "/rerank": RerankBody,
    "/v1/rerank": RerankBody,
    "/v2/rerank": RerankBody,
}


ROUTES = [Route(path, partial(answer_pooling, schema=body), methods=["POST"]) for path, body in BODIES.items()]
