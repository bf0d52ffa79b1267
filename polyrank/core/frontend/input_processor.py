"""Turns requests into generations that are ready to run. Whatever is wrong with a request is raised here."""

import random
from collections.abc import AsyncGenerator, Callable, Hashable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from polyrank import sandbox
from polyrank.cancellation import checked
from polyrank.core.engine_core.client import CoreClient
from polyrank.core.frontend.adapters import Adapters
from polyrank.core.frontend.pooling.outputs import Pooling
from polyrank.core.frontend.pooling.processor import PoolingProcessor
from polyrank.core.frontend.prompt import PromptBuilder, RenderedPrompt, check_tokens, extra_positions
from polyrank.core.frontend.sizes import check_size, check_sizes
from polyrank.core.frontend.text_profile import TextProfile, TextProfiles
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.generation import Generation
from polyrank.core.pooling import PoolingRequest
from polyrank.core.request import Request, SamplingParams
from polyrank.core.scheduler import sequence
from polyrank.errors import ContextLengthError, PolyrankError, RequestError, context_limit
from polyrank.fairness import FairExecutor
from polyrank.fairness.pacing import Pacers
from polyrank.lora.own_text import OwnText
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.registration import Registration, Selection
from polyrank.models.checkpoint import Checkpoint
from polyrank.multimodal.item import MediaItem
from polyrank.structure.constraint import Constraint
from polyrank.structure.form import AnswerFormat
from polyrank.structure.formats.base import plain_text
from polyrank.structure.token_filter import TokenFilter, TokenRules
from polyrank.tenants.directory import Directory
from polyrank.tenants.scope import Scope
from polyrank.tenants.settings import ControlTokensSetting

_Value = TypeVar("_Value")

_SMALL_REQUEST = 2048  # tokens of all its sequences, which the event loop can set up itself
_MOST_TOKENIZED = 1 << 20

# The prompts of one call share their rules. The key is the identity of the parameters, the tokenizer and its size.
_KnownRules = dict[tuple[int, Tokenizer, int], TokenRules]


class _Parts(NamedTuple):
    """All that a generation is made of."""

    rendered: RenderedPrompt
    tokens: list[int]
    media: tuple[MediaItem, ...]
    scope: Scope
    plan: AdapterPlan
    registrations: tuple[Registration, ...]
    vocabulary: int
    answer_format: AnswerFormat
    constraint: Constraint | None
    rules: TokenRules | None


def _answer_format(rendered: RenderedPrompt) -> AnswerFormat:
    request = rendered.request
    outputs = request.params.structured_outputs
    use = request.tool_use
    if request.messages is None:
        return AnswerFormat(outputs, use)
    continues = request.chat_template_kwargs.get("continue_final_message")
    field = continues if isinstance(continues, str) else "content"  # transformers can continue the reasoning too
    continued = plain_text(request.messages[-1].get(field)) if continues else None
    return rendered.text_profile.style.answer_format(outputs, use, rendered.texts[-1], continued or "")


def _token_rules(params: SamplingParams, codec: Tokenizer, vocabulary: int) -> TokenRules:
    """A bad word is banned as it is tokenised at the start of a text, and as it is after a space."""
    check_tokens(params.allowed_token_ids or (), "allowed_token_ids", vocabulary)
    spellings = (space + word.lstrip() for word in params.bad_words for space in ("", " "))
    runs = [codec.encode(spelling, add_special_tokens=False) for spelling in checked(spellings)]
    if not all(runs):
        raise RequestError("bad_words has a word that the tokenizer makes no token of", "bad_words")
    return TokenRules(vocabulary, params.allowed_token_ids, runs)


class InputProcessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        text_profiles: TextProfiles,
        prompts: PromptBuilder,
        adapters: Adapters,
        core: CoreClient,
        tenants: Directory,
        pacers: Pacers,
        length: int,
        seed: int | None,
        control_tokens: ControlTokensSetting,
    ) -> None:
        self._control_tokens = control_tokens
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._family = checkpoint.family
        self._vocabulary = checkpoint.vocabulary
        self._length = length
        self._text_profiles = text_profiles
        self._prompts = prompts
        self._adapters = adapters
        self._core = core
        # An adapter's template may be slow. It must not take the threads that tokenise for everybody else.
        self._own_text = FairExecutor(sandbox.WORKERS, "own-text", per_tenant=sandbox.WORKERS - 1)
        self._compilers = FairExecutor.for_computing("grammar")  # compiling a grammar may be slow too
        self._trials = sandbox.Sandbox(self._compilers.workers)
        self._workers = FairExecutor.for_computing("text")
        self._tenants = tenants
        self._pacers = pacers
        self._pooling = PoolingProcessor(checkpoint, length, prompts.default_variables)

    def close(self) -> None:
        self._own_text.close()
        self._compilers.close()
        self._trials.close()
        self._workers.close()
        self._pooling.close()

    async def prepare(self, requests: Sequence[Request]) -> list[Generation]:
        """Returns a generation for each request, or raises the error of the first that is refused."""
        generations = []
        async with aclosing(self.prepare_each(requests)) as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome, PolyrankError):
                    try:
                        raise outcome
                    finally:
                        del outcome  # its traceback holds this frame
                generations.append(outcome)
        return generations

    async def prepare_each(self, requests: Sequence[Request]) -> AsyncGenerator[Generation | PolyrankError, None]:
        """Yields a generation for each request, or the error that refuses it.

        One user's requests for the same adapters get the same weights, even if a name is replaced meanwhile.
        """
        selections: dict[Hashable, Selection] = {}
        known_rules: _KnownRules = {}
        for index, request in enumerate(requests):
            try:
                choice = self._adapters.choice(request), self._tenants.get(request.tenant).id, request.user
                if choice not in selections:
                    selections[choice] = await self._adapters.select(*choice)
                yield await self._prepare(request, selections[choice], known_rules)
            except PolyrankError as error:
                if isinstance(error, ContextLengthError):
                    error.args = (f"{context_limit(self._length)} (--max-model-len). {error}",)
                error.index = index
                yield error

    async def prepare_pooling(self, request: PoolingRequest) -> Pooling:
        choice = self._adapters.choice(Request(adapter=request.adapter, adapters=request.adapters))
        selection = await self._adapters.select(choice, self._tenants.get(request.tenant).id, request.user)
        registrations, plan = selection.under(self._family.adapted_modalities(()))
        self._adapters.check_room(plan)
        scope = self._scope(request, selection)
        workers = self._workers_for(selection.text)
        if request.may_be_tiktoken:
            request = await self._pooling.without_tiktoken(request, self._text_profiles.base, scope)
        as_text = self._keeps_as_text(request.tenant)
        no_answer = AnswerFormat(None, Request().tool_use)

        def prepare() -> Pooling:
            check_size(request.chat_template_kwargs, "chat_template_kwargs")
            text_profile = self._text_profile(selection.text)

            def generation_of(pooled: sequence.Sequence) -> Generation:
                host = self._adapters.host
                return Generation(self._core, host, text_profile.codec, [pooled], registrations, no_answer, True)

            return self._pooling.prepare(request, selection, plan, text_profile, scope, generation_of, as_text)

        return await workers.run(scope.share, prepare)

    async def tokenize(self, request: Request) -> tuple[list[int], Tokenizer]:
        """Returns the prompt's tokens as they would run, even if they are too many to run, and the tokenizer."""
        choice = self._adapters.choice(request)
        selection = await self._adapters.select(choice, self._tenants.get(request.tenant).id, request.user)
        rendered, scope = await self._render(request, selection, max(self._length, _MOST_TOKENIZED))
        _, plan = selection.under(self._family.adapted_modalities(rendered.modalities))
        if not rendered.parts and not rendered.tokens[0]:
            return [], rendered.text_profile.codec
        tokens, _ = await self._prompts.complete(rendered, plan, scope, self._workers_for(selection.text))
        return tokens, rendered.text_profile.codec

    def _text_profile(self, own: OwnText | None) -> TextProfile:
        return self._text_profiles.of(own, self._adapters.registry.read_tokenizer) if own else self._text_profiles.base

    def _with_default_length(self, request: Request) -> Request:
        """Gives a request without `max_tokens` the operator's `max_new_tokens`, or as many of those as fit."""
        length = self._text_profiles.answer_length
        if not length or (request.params.max_tokens and not request.default_max_tokens):
            return request
        params = request.params.model_copy(update={"max_tokens": max(length, request.params.min_tokens)})
        return replace(request, params=params, fit_max_tokens=True)

    def _room_for_prompt(self, request: Request) -> int:
        params = request.params
        if request.fit_max_tokens:
            params = params.model_copy(update={"max_tokens": None})
        reserved = params.max_tokens or max(1, params.min_tokens)
        if reserved >= self._length:
            field = "max_tokens" if params.max_tokens else "min_tokens"
            raise ContextLengthError(f"{field} leaves no room for a prompt", field)
        return self._length - reserved

    def _scope(self, request: Request | PoolingRequest, selection: Selection) -> Scope:
        scope = self._tenants.scope(request.tenant, request.cache_salt)
        return replace(scope, own_adapter=any(level.adapter.owner for level in selection.named))

    def _keeps_as_text(self, tenant: str) -> bool:
        """Returns whether the control tokens that are typed in a tenant's messages stay text."""
        return (self._tenants.get(tenant).control_tokens or self._control_tokens) == "text"

    def _workers_for(self, own: OwnText | None) -> FairExecutor:
        return self._own_text if own and (own.template or own.tokenizer) else self._workers

    async def _render(self, request: Request, selection: Selection, longest: int) -> tuple[RenderedPrompt, Scope]:
        own = selection.text
        scope = self._scope(request, selection)
        as_text = self._keeps_as_text(request.tenant)

        def render() -> RenderedPrompt:
            check_sizes(request)
            rendered = self._prompts.render(request, self._text_profile(own), longest, as_text, scope.key)
            return self._prompts.with_system(rendered) if scope.public_key else rendered

        pacer = self._pacers.of(scope.share.name)
        return await self._workers_for(own).run(scope.share, pacer.run, render), scope

    async def _compile(self, scope: Scope, function: Callable[..., _Value], *arguments: Any) -> _Value:
        return await self._compilers.run(scope.share, self._pacers.of(scope.share.name).run, function, *arguments)

    async def _constraint(
        self, rendered: RenderedPrompt, answer_format: AnswerFormat, scope: Scope
    ) -> Constraint | None:
        if not answer_format.constrains:
            return None
        if rendered.request.params.min_tokens:
            raise RequestError(
                f"min_tokens cannot be used with {answer_format.field}, which decide the end", "min_tokens"
            )
        compile_grammar = rendered.text_profile.grammars.constraint
        return await self._compile(scope, compile_grammar, answer_format, scope.key, self._trials)

    async def _rules(
        self, params: SamplingParams, codec: Tokenizer, vocabulary: int, scope: Scope, known: _KnownRules
    ) -> TokenRules | None:
        if not (params.allowed_token_ids or params.bad_words):
            return None
        key = id(params), codec, vocabulary
        if key not in known:
            known[key] = await self._compile(scope, _token_rules, params, codec, vocabulary)
        return known[key]

    async def _prepare(self, request: Request, selection: Selection, known_rules: _KnownRules) -> Generation:
        given = request.params
        self._pooling.check_generates(selection)
        request = self._with_default_length(request)
        if request.prompt_only:
            request = replace(request, params=request.params.model_copy(update={"max_tokens": 1, "min_tokens": 0}))
        rendered, scope = await self._render(request, selection, self._room_for_prompt(request))
        registrations, plan = selection.under(self._family.adapted_modalities(rendered.modalities))
        self._adapters.check_room(plan)
        if request.tools:
            answer_format = await self._compile(scope, _answer_format, rendered)
        else:
            answer_format = _answer_format(rendered)
        constraint = await self._constraint(rendered, answer_format, scope)
        tokens, media = await self._prompts.complete(rendered, plan, scope, self._workers_for(selection.text))
        vocabulary = next(filter(None, (adapter.manifest.vocabulary for adapter in plan.adapters)), self._vocabulary)
        rules = await self._rules(given, rendered.text_profile.codec, vocabulary, scope, known_rules)
        parts = _Parts(
            rendered, tokens, media, scope, plan, registrations, vocabulary, answer_format, constraint, rules
        )
        if len(tokens) * request.params.n <= _SMALL_REQUEST:
            return self._generation(parts)
        return await self._workers.run(scope.share, self._generation, parts)

    def _generation(self, parts: _Parts) -> Generation:
        """Checks the tokens, and makes a sequence for each answer. Its work grows with the prompt."""
        rendered, tokens, media, scope, plan, registrations, vocabulary, answer_format, constraint, rules = parts
        plan = plan.triggered_by(tokens)
        blocks = (block for item in media for block in item.positions.blocks)
        if any(start in block[1:] for block in blocks for start in plan.starts.values()):
            raise RequestError("An aLoRA's invocation tokens lie within an image or a video's frame", "model")

        request = rendered.request
        text_profile = rendered.text_profile
        unset = {name: value for name, value in text_profile.defaults.items() if getattr(request.params, name) is None}
        params = request.params.model_copy(update=unset)
        for field, ids in (
            ("prompt", tokens),
            ("logit_bias", list(params.logit_bias)),
            ("stop_token_ids", params.stop_token_ids),
        ):
            check_tokens(ids, field, vocabulary)
        if rules:  # the lists may be long, and the engine core needs only the rules
            params = params.model_copy(update={"allowed_token_ids": None, "bad_words": []})
        room = self._length - len(tokens) - extra_positions(media)
        if request.fit_max_tokens and (params.max_tokens or 0) > room:
            params = params.model_copy(update={"max_tokens": room})
        max_tokens = params.max_tokens or room
        stops = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else text_profile.end_tokens)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        system = rendered.system
        boundaries = (len(system),) if system and tokens[: len(system)] == system else ()
        first = sequence.Sequence(list(tokens), params, max_tokens, stops, seed, plan, media, scope, boundaries)
        sequences = [first, *(first.fork(seed + (index << 65)) for index in range(1, params.n))]
        for answer in sequences:
            answer.priority = request.priority
            grammar = constraint.fresh() if constraint else None
            answer.constraint = TokenFilter(rules, grammar, stops, params.min_tokens) if rules else grammar
        if request.prompt_logprobs:
            sequences[0].report.scores = []
            wanted = request.prompt_top_logprobs
            sequences[0].report.alternatives = int((params.logprobs or 0) if wanted is None else wanted)
        host = self._adapters.host
        generation = Generation(
            self._core, host, text_profile.codec, sequences, registrations, answer_format, request.prompt_only
        )
        generation.partial_on_abort = request.partial_on_abort
        return generation
