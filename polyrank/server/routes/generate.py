"""vLLM's route for rollouts, which takes token ids and returns token ids."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import Field, StrictInt, model_validator
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from polyrank.core.request import Request as EngineRequest
from polyrank.core.results import Choice, Result
from polyrank.server.answering import Json, answer
from polyrank.server.routes.openai.replies import Reply, finite
from polyrank.server.schemas import Items, RolloutBody
from polyrank.server.wire import GENERATE_PATH


class GenerateBody(RolloutBody):
    """The fields of `sampling_params` are those that completions have at the top level, and count as such."""

    refused: ClassVar[frozenset[str]] = RolloutBody.refused | {"extra_args", "features", "kv_transfer_params", "prompt"}

    token_ids: Items[StrictInt] = Field(min_length=1)
    sampling_params: dict[str, Any] = {}
    # These choose how vLLM works inside, and not what it answers.
    detokenize: bool = True
    output_kind: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_sampling_params(cls, body: Any) -> Any:
        params = body.get("sampling_params") if isinstance(body, dict) else None
        if not isinstance(params, dict):
            return body
        given = {name: value for name, value in params.items() if value not in (None, {})}
        for name, value in given.items():
            if body.get(name) not in (None, value):
                raise ValueError(f"{name[:100]} has one value in sampling_params, and another outside")
        return body | given

    def requests(self, base: str) -> list[EngineRequest]:
        return [self._request(base, {}, prompt=self.token_ids)]


def _entry(token: int, logprob: float | None) -> Json:
    """Clients of vLLM before 0.32 read `token`, and later ones `token_id`."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": finite(logprob)}


class GenerateReply(Reply):
    id_prefix = "generate"
    whole_object = "generation"
    chunk_object = "generation.chunk"

    def prepare(self) -> None:
        self._chunks_repeat = False  # each has its own token ids

    def _envelope(self, kind: str, choices: Iterable[Json], first: bool) -> Json:
        request_id = self._body.request_id or self._head["id"]
        scores = self._prompt_logprobs(self._results[0])
        return super()._envelope(kind, choices, first) | {"request_id": request_id, **scores}

    def _content(self, result: Result, choice: Choice, streamed: bool, first: bool) -> Json:
        return {"token_ids": choice.token_ids}

    def _token_logprobs(self, choice: Choice) -> Json:
        content = []
        for token in choice.tokens:
            candidates = {token.id: token.logprob, **dict(token.top)}  # the sampled token comes first
            top = [_entry(*candidate) for candidate in candidates.items()]
            content.append(_entry(token.id, token.logprob) | {"top_logprobs": top})
        return {"content": content}


async def generate(request: Request) -> Response:
    return await answer(request, GenerateBody, GenerateReply)


ROUTES = [Route(GENERATE_PATH, generate, methods=["POST"])]
