"""From requests to generations that are ready to run. Whatever is wrong with a request is raised here."""

import asyncio
import os
import random
from collections.abc import Sequence
from dataclasses import replace

from polyrank import sandbox
from polyrank.core.frontend.adapters import Adapters
from polyrank.core.frontend.prompt import PromptBuilder, RenderedPrompt, check_tokens
from polyrank.core.frontend.text_profile import TextProfile, TextProfiles
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.generation import Generation
from polyrank.core.request import Request
from polyrank.core.scheduler import sequence
from polyrank.core.scheduler.loop import EngineLoop
from polyrank.errors import RequestError
from polyrank.fairness import FairExecutor
from polyrank.lora.own_text import OwnText
from polyrank.lora.registration import Selection
from polyrank.models.checkpoint import Checkpoint
from polyrank.structure.constraint import Constraint
from polyrank.structure.form import AnswerFormat, thinking_after
from polyrank.structure.tools import HERMES
from polyrank.tenants.directory import Directory
from polyrank.tenants.scope import Scope

_COMPILERS = 2
_MOST_TOKENIZED = 1 << 20


def _form(draft: RenderedPrompt) -> AnswerFormat:
    request, language, use = draft.request, draft.language, draft.request.tool_use
    thinks = language.thinks and request.messages is not None
    thinking = thinking_after(draft.texts[-1]) if thinks else "no"
    return AnswerFormat(
        request.params.structured_outputs, use, language.tools.format if use.callable else HERMES, thinking
    )


class InputProcessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        languages: TextProfiles,
        prompts: PromptBuilder,
        adapters: Adapters,
        loop: EngineLoop,
        tenants: Directory,
        length: int,
        seed: int | None,
    ) -> None:
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._family, self._vocabulary, self._length = checkpoint.family, checkpoint.vocabulary, length
        self._languages, self._prompts, self._adapters, self._loop = languages, prompts, adapters, loop
        # An adapter's template may be slow. It must not take the threads that tokenise for everybody else.
        self._own_text = FairExecutor(sandbox.WORKERS, "own-text")
        self._compilers = FairExecutor(_COMPILERS, "grammar")  # and so may a grammar
        self._workers, self._tenants = FairExecutor(min(32, (os.cpu_count() or 1) + 1), "text"), tenants

    def close(self) -> None:
        self._own_text.close()
        self._compilers.close()
        self._workers.close()

    async def prepare(self, requests: Sequence[Request]) -> list[Generation]:
        """A choice of adapters means the same weights in all of them, even if a name is replaced meanwhile."""
        choices = [(self._adapters.choice(request), self._tenants.get(request.tenant).id) for request in requests]
        selections = {choice: await self._adapters.select(*choice) for choice in dict.fromkeys(choices)}
        return [await self._prepare(request, selections[each]) for request, each in zip(requests, choices, strict=True)]

    async def tokenize(self, request: Request) -> tuple[list[int], Tokenizer]:
        """The prompt as it would run, even if it is too long for that."""
        selection = await self._adapters.select(self._adapters.choice(request), self._tenants.get(request.tenant).id)
        draft, scope = await self._draft(request, selection, max(self._length, _MOST_TOKENIZED))
        _, plan = selection.under(self._family.adapted_modalities(draft.modalities))
        empty = not draft.parts and not draft.tokens[0]
        return [] if empty else (await self._prompts.complete(draft, plan, scope))[0], draft.language.codec

    def _language(self, own: OwnText | None) -> TextProfile:
        return self._languages.of(own, self._adapters.registry.read_tokenizer) if own else self._languages.base

    def _room_for_prompt(self, request: Request) -> int:
        params = request.params
        reserved = params.max_tokens or max(1, params.min_tokens)
        if reserved >= self._length:
            field = "max_tokens" if params.max_tokens else "min_tokens"
            raise RequestError(f"{field} leaves no room in the maximum context length of {self._length}", field)
        return self._length - reserved

    async def _draft(self, request: Request, selection: Selection, longest: int) -> tuple[RenderedPrompt, Scope]:
        own, scope = selection.text, self._tenants.scope(request.tenant, request.cache_salt)
        scope = replace(scope, own_adapter=any(level.adapter.owner for level in selection.named))

        def write() -> RenderedPrompt:
            draft = self._prompts.draft(request, self._language(own), longest)
            return self._prompts.with_system(draft) if scope.public_key else draft

        workers = self._own_text if own and (own.template or own.tokenizer) else self._workers
        return await asyncio.wrap_future(workers.submit(scope.share, write)), scope

    async def _constraint(self, draft: RenderedPrompt, form: AnswerFormat, scope: Scope) -> Constraint | None:
        if not form.constrains:
            return None
        if draft.request.params.min_tokens:
            raise RequestError(f"min_tokens cannot be used with {form.field}, which decide the end", "min_tokens")
        compile_it = draft.language.grammars.constraint
        return await asyncio.wrap_future(self._compilers.submit(scope.share, compile_it, form, scope.key))

    async def _prepare(self, request: Request, selection: Selection) -> Generation:
        if request.prompt_only:
            request = replace(request, params=request.params.model_copy(update={"max_tokens": 1, "min_tokens": 0}))
        draft, scope = await self._draft(request, selection, self._room_for_prompt(request))
        registrations, plan = selection.under(self._family.adapted_modalities(draft.modalities))
        self._adapters.check_room(plan)
        constraint = await self._constraint(draft, form := _form(draft), scope)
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
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        boundaries = (len(draft.system),) if draft.system and tokens[: len(draft.system)] == draft.system else ()
        sequences = [
            sequence.Sequence(
                list(tokens), params, max_tokens, stops, seed + (index << 65), plan, media, scope, boundaries
            )
            for index in range(params.n)
        ]
        if constraint:
            for each in sequences:
                each.constraint = constraint.fresh()
        if request.prompt_logprobs:
            sequences[0].report.scores = []
        host = self._adapters.host
        return Generation(self._loop, host, language.codec, sequences, registrations, form, request.prompt_only)
