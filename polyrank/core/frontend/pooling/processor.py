"""Turns a pooling request into generations that are ready to run. Whatever is wrong with it is raised here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from polyrank.cancellation import checkpoint
from polyrank.core.frontend.pooling import tiktoken_ids
from polyrank.core.frontend.pooling.inputs import Frame, InputTokenizer, TextRules, Tokenised
from polyrank.core.frontend.pooling.outputs import Pooling
from polyrank.core.frontend.prompt import check_tokens
from polyrank.core.frontend.text_profile import TextProfile
from polyrank.core.generation import Generation
from polyrank.core.pooling import PoolingInput, PoolingRequest
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.output import Pool
from polyrank.core.scheduler.sequence import Sequence
from polyrank.errors import RequestError
from polyrank.fairness import FairExecutor
from polyrank.lora.own_text import ClassifierConfig
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.registration import Selection
from polyrank.models.checkpoint import Checkpoint
from polyrank.models.pooling.classifier import classifier_mode
from polyrank.models.pooling.settings import PoolingSettings
from polyrank.tenants.scope import Scope

_NO_SAMPLING = SamplingParams()
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class PoolingProcessor:
    def __init__(self, checkpoint: Checkpoint, length: int, chat_variables: dict[str, Any]) -> None:
        text_config = checkpoint.config.get_text_config()
        tokenizer = checkpoint.tokenizer
        self._settings = checkpoint.pooling
        self._vocabulary = checkpoint.vocabulary
        self._classifier_mode = classifier_mode(text_config)
        self._pad_token: int | None = getattr(text_config, "pad_token_id", None)
        self._width = self._settings.output_width(text_config.hidden_size) if self._settings.modes else 0
        self._rules = TextRules(
            length=length,
            has_token_types="token_type_ids" in tokenizer.model_input_names
            and getattr(text_config, "type_vocab_size", 0) > 1,
            keeps_the_end=tokenizer.truncation_side == "left",
            chat_variables=chat_variables,
        )
        self._base_classifier = None
        if self._settings.head == "classifier":
            config = checkpoint.config
            labels = [config.id2label[label] for label in sorted(config.id2label)]
            self._base_classifier = ClassifierConfig(labels=labels, problem_type=config.problem_type)
        elif self._settings.task == "classify":
            labels = [f"LABEL_{label}" for label in range(self._width if self._settings.head == "modules" else 1)]
            self._base_classifier = ClassifierConfig(labels=labels)
        self._decoder = FairExecutor(2, "tiktoken", per_tenant=1)  # its download must not take a thread that tokenises

    def close(self) -> None:
        self._decoder.close()

    def check_generates(self, selection: Selection) -> None:
        """Refuses a request to generate with a model or an adapter that pools."""
        if self._settings.task != "generate":
            raise RequestError(f"This model generates no text (--runner). {self._routes(self._settings.task)}", "model")
        for level in selection.named:
            if level.adapter.manifest.labels:
                name = level.registration.name
                raise RequestError(f"The adapter {name!r} is a classifier. {self._routes('classify')}", "model")

    async def without_tiktoken(
        self, request: PoolingRequest, text_profile: TextProfile, scope: Scope
    ) -> PoolingRequest:
        """Returns the request with texts in place of token ids that are not the model's."""
        undeclared = request.may_be_tiktoken and request.add_special_tokens is None and self._settings.task == "embed"
        if not undeclared or not all(map(_is_ids, request.inputs)):
            return request
        inputs = cast(list[list[int]], request.inputs)
        if tiktoken_ids.are_own(inputs, Frame(text_profile.codec, 1, add_special_tokens=True)):
            return request
        texts = await self._decoder.run(scope.share, tiktoken_ids.decode, inputs)
        return request.model_copy(update={"inputs": texts})

    def prepare(
        self,
        request: PoolingRequest,
        selection: Selection,
        plan: AdapterPlan,
        text_profile: TextProfile,
        scope: Scope,
        generation_of: Callable[[Sequence], Generation],
        as_text: bool,
    ) -> Pooling:
        """Call on a worker thread. With `as_text`, the control tokens that are typed in messages stay text."""
        settings, classifier = self._head_of(selection, plan)
        self._check_task(request, settings, classifier, plan)
        inputs, pairs = self._inputs_with_prompts(request, settings)
        tokenizer = InputTokenizer(request, settings, self._rules, text_profile, as_text)
        vocabulary = next(filter(None, (adapter.manifest.vocabulary for adapter in plan.adapters)), self._vocabulary)
        generations = []
        for index, given, prompt in inputs:
            checkpoint()
            try:
                tokenised = tokenizer.tokenise(given, prompt)
                check_tokens(tokenised.tokens, "it", vocabulary)
            except RequestError as error:
                error.args = (f"Input {index} was refused: {error}",)
                error.param = "input"
                raise
            tokens = tokenised.tokens
            pool = self._pool(tokenised, settings, classifier)
            sequence = Sequence(tokens, _NO_SAMPLING, 1, plan=plan.triggered_by(tokens), scope=scope, pool=pool)
            sequence.priority = request.priority
            generations.append(generation_of(sequence))
        return Pooling(request, generations, settings, classifier, pairs)

    def _head_of(self, selection: Selection, plan: AdapterPlan) -> tuple[PoolingSettings, ClassifierConfig | None]:
        """An adapter's classifier was trained on plain text, unless it replaces the checkpoint's own classifier."""
        settings = self._settings
        if not plan.labels:
            return settings, self._base_classifier
        own = selection.text.classifier if selection.text else None
        if settings.head != "classifier":
            plain = PoolingSettings(task="classify", head="classifier", bidirectional=settings.bidirectional)
            return plain, own or ClassifierConfig()
        assert self._base_classifier
        same_labels = plan.labels == len(self._base_classifier.labels)
        return settings, own or (self._base_classifier if same_labels else ClassifierConfig())

    def _check_task(
        self, request: PoolingRequest, settings: PoolingSettings, classifier: ClassifierConfig | None, plan: AdapterPlan
    ) -> None:
        if settings.task == "generate":
            raise RequestError(
                "This model generates text. To classify or score, name an adapter of task type SEQ_CLS. "
                "To embed, start the server with --runner pooling",
                "model",
            )
        if request.task not in (settings.task, "score"):
            kind = "a classifier" if classifier else "an embedder"
            raise RequestError(f"This model is {kind}. {self._routes(settings.task)}", "model")
        labels = plan.labels or (len(classifier.labels) if classifier else 1)
        if request.task == "score" and labels != 1:
            raise RequestError(f"A score needs a classifier with one label, and this has {labels}", "model")
        if (request.dimensions or 0) > self._width:
            raise RequestError(f"dimensions is above the model's {self._width}", "dimensions")

    @staticmethod
    def _routes(task: str) -> str:
        return f"Use {'/v1/embeddings' if task == 'embed' else '/classify'}, /score or /rerank"

    @staticmethod
    def _inputs_with_prompts(
        request: PoolingRequest, settings: PoolingSettings
    ) -> tuple[list[tuple[int, PoolingInput, str]], list[tuple[int, int]]]:
        """Returns what the model reads, each with its input's index and its prompt, and `Pooling.pairs`."""
        prompts = settings.prompts
        if request.prompt_name not in (None, *prompts):
            known = ", ".join(prompts) or "none"
            raise RequestError(f"The model has no prompt of that name; its prompts are: {known}", "prompt_name")
        prompt = prompts.get(request.prompt_name or settings.default_prompt or "", "")
        if request.prompt_name and any(_is_ids(given) for given in request.inputs):
            raise RequestError("A prompt goes before a text, not before token ids", "prompt_name")
        if request.task != "score" or settings.task != "embed":
            return [(index, given, prompt) for index, given in enumerate(request.inputs)], []

        query_prompt = prompt if request.prompt_name else prompts.get("query", prompt)
        default_prompt = prompts.get(settings.default_prompt or "", "")
        document_prompt = next((prompts[name] for name in _DOCUMENT_PROMPTS if prompts.get(name)), default_prompt)
        places: dict[tuple[str, str], int] = {}
        inputs: list[tuple[int, PoolingInput, str]] = []

        def place_of(index: int, text: str, prompt: str) -> int:
            if (text, prompt) not in places:
                places[text, prompt] = len(inputs)
                inputs.append((index, text, prompt))
            return places[text, prompt]

        pairs = [
            (place_of(index, query, query_prompt), place_of(index, document, document_prompt))
            for index, (query, document) in enumerate(cast(list[tuple[str, str]], request.inputs))
        ]
        return inputs, pairs

    def _pool(self, tokenised: Tokenised, settings: PoolingSettings, classifier: ClassifierConfig | None) -> Pool:
        length = len(tokenised.tokens)
        pool = Pool(
            head=settings.head,
            modes=settings.modes or (self._classifier_mode,),
            first=tokenised.prompt_tokens,
            length=length,
            bidirectional=settings.bidirectional,
            token_types=tokenised.token_types,
        )
        if pool.modes != ("lasttoken",):
            return pool
        if settings.head != "classifier":
            return replace(pool, first=length - 1)
        # transformers reads a decoder's classifier at the last token that is not padding.
        padding = classifier.pad_token_id if classifier and classifier.pad_token_id is not None else self._pad_token
        last = next((position for position in reversed(range(length)) if tokenised.tokens[position] != padding), 0)
        return replace(pool, modes=("cls",), first=last)


def _is_ids(given: PoolingInput) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], int)
