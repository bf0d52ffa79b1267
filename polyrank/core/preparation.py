"""From requests to generations that are ready to run. Whatever is wrong with a request is raised here."""

import asyncio
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace

from polyrank import sandbox
from polyrank.core import sequence
from polyrank.core.adapters import Adapters
from polyrank.core.generation import Generation
from polyrank.core.language import Languages
from polyrank.core.loop import EngineLoop
from polyrank.core.prompt import Draft, PromptBuilder, check_tokens
from polyrank.core.request import Request
from polyrank.errors import RequestError
from polyrank.fairness import FairExecutor
from polyrank.lora.own_text import OwnText
from polyrank.lora.registration import Selection
from polyrank.models.checkpoint import Checkpoint
from polyrank.tenants.directory import Directory
from polyrank.tenants.scope import Scope


class Preparation:
    def __init__(
        self,
        checkpoint: Checkpoint,
        languages: Languages,
        prompts: PromptBuilder,
        adapters: Adapters,
        loop: EngineLoop,
        tenants: Directory,
        length: int,
    ) -> None:
        self._family, self._vocabulary, self._length = checkpoint.family, checkpoint.vocabulary, length
        self._languages, self._prompts, self._adapters, self._loop = languages, prompts, adapters, loop
        # An adapter's template may be slow. It must not take the threads that tokenise for everybody else.
        self._own_text = FairExecutor(sandbox.WORKERS, "own-text")
        self._workers, self._tenants = FairExecutor(min(32, (os.cpu_count() or 1) + 1), "text"), tenants

    def close(self) -> None:
        self._own_text.close()
        self._workers.close()

    async def prepare(self, requests: Sequence[Request]) -> list[Generation]:
        """A choice of adapters means the same weights in all of them, even if a name is replaced meanwhile."""
        choices = [(self._adapters.choice(request), self._tenants.get(request.tenant).id) for request in requests]
        selections = {choice: await self._adapters.select(*choice) for choice in dict.fromkeys(choices)}
        return [await self._prepare(request, selections[each]) for request, each in zip(requests, choices, strict=True)]

    def _draft(self, request: Request, own: OwnText | None, scope: Scope) -> Draft:
        params = request.params
        reserved = params.max_tokens or max(1, params.min_tokens)
        if reserved >= self._length:
            field = "max_tokens" if params.max_tokens else "min_tokens"
            raise RequestError(f"{field} leaves no room in the maximum context length of {self._length}", field)
        language = self._languages.of(own, self._adapters.registry.read_tokenizer) if own else self._languages.base
        draft = self._prompts.draft(request, language, self._length - reserved)
        return self._prompts.with_system(draft) if scope.public_key else draft

    async def _prepare(self, request: Request, selection: Selection) -> Generation:
        own, scope = selection.text, self._tenants.scope(request.tenant, request.cache_salt)
        scope = replace(scope, own_adapter=any(level.adapter.owner for level in selection.named))
        workers = self._own_text if own and (own.template or own.tokenizer) else self._workers
        draft = await asyncio.wrap_future(workers.submit(scope.share, self._draft, request, own, scope))
        registrations, plan = selection.under(self._family.adapted_modalities(draft.modalities))
        self._adapters.check_room(plan)
        tokens, media = await self._prompts.complete(draft, plan, scope)
        plan = plan.triggered_by(tokens)
        blocks = (block for item in media for block in item.positions.blocks)
        if any(start in block[1:] for block in blocks for start in plan.starts.values()):
            raise RequestError("An activated LoRA's trigger lies within a picture", "model")

        language = draft.language
        unset = {name: value for name, value in language.defaults.items() if getattr(request.params, name) is None}
        params = request.params.model_copy(update=unset)
        vocabulary = next(filter(None, (each.manifest.vocabulary for each in plan.adapters)), self._vocabulary)
        for field, ids in (
            ("prompt", tokens),
            ("logit_bias", list(params.logit_bias)),
            ("stop_token_ids", params.stop_token_ids),
        ):
            check_tokens(ids, field, vocabulary)
        max_tokens = params.max_tokens or self._length - len(tokens)
        stops = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else language.end_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        boundaries = (len(draft.system),) if draft.system and tokens[: len(draft.system)] == draft.system else ()
        sequences = [
            sequence.Sequence(
                list(tokens), params, max_tokens, stops, seed + (index << 65), plan, media, scope, boundaries
            )
            for index in range(params.n)
        ]
        return Generation(self._loop, self._adapters.host, language.codec, sequences, registrations)
