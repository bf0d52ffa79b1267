"""The Python API, which the HTTP server also uses."""

import asyncio
import atexit
import copy
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, overload

from anyio.from_thread import start_blocking_portal

from polyrank.core.config import EngineConfig
from polyrank.core.engine_core.client import CoreClient, ThreadClient
from polyrank.core.engine_core.core import CoreStats
from polyrank.core.engine_core.process_client import ProcessClient
from polyrank.core.frontend.adapter_api import AdapterApi
from polyrank.core.frontend.adapters import Adapters
from polyrank.core.frontend.input_processor import InputProcessor
from polyrank.core.frontend.pause_api import PauseApi
from polyrank.core.frontend.pooling.outputs import Pooling
from polyrank.core.frontend.prompt import PromptBuilder
from polyrank.core.frontend.text_profile import TextProfiles
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.generation import Generation
from polyrank.core.pooling import Classification, PoolingRequest, PoolingResult
from polyrank.core.request import Request, SamplingParams
from polyrank.core.results import Result
from polyrank.core.worker import host_limits, memory_plan, process_tuning
from polyrank.core.worker.trace import check_trace_file
from polyrank.errors import ConfigError, PolyrankError, RequestError, validating_request
from polyrank.fairness import Hits
from polyrank.fairness.pacing import Pacers
from polyrank.models.checkpoint import Checkpoint
from polyrank.multimodal.audio import AudioModality
from polyrank.multimodal.speech import SpeechClip, speech_clips
from polyrank.sandbox import Sandbox
from polyrank.store import journal
from polyrank.store.ledger import Ledger
from polyrank.store.members import Members
from polyrank.store.state import State
from polyrank.tenants.directory import Directory

tune_interpreter = process_tuning.tune_interpreter


@dataclass(kw_only=True)
class Stats(CoreStats):
    """An engine's totals since its start, and its present load. `CoreStats` has the fields of the device."""

    adapters_on_host: int
    adapter_host_usage: float
    adapter_host_loads: int
    adapter_host_evictions: int
    adapters_registered: int
    adapter_disk_bytes: int
    processor_runs: int
    processor: Hits


class Engine(AdapterApi, PauseApi):
    """One base model with any number of adapters. `options` are the fields of `EngineConfig`.

    Every method may be called from any thread, and requests from all callers share the batch.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.checked(model, options)
        self.config = config
        self.names = config.served_names
        self.name = self.names[0]
        self._closed = False
        with ExitStack() as stack:
            self._start(stack)
            self._resources = stack.pop_all()
        atexit.register(self.close)  # the interpreter must not exit in the middle of a step

    def _start(self, stack: ExitStack) -> None:
        config = self.config
        device = memory_plan.choose_devices(config)[0]
        host_limits.fit_threads()
        # These refuse bad settings before anything downloads.
        memory_plan.step_size(config, device)
        memory_plan.steps_in_flight(config, device)
        check_trace_file(config)
        self._core = stack.enter_context(closing(self._new_core()))
        state = stack.enter_context(closing(State(config.state_dir, config.database_url, config.storage_url)))
        self.members = stack.enter_context(closing(Members(state)))
        sandbox = stack.enter_context(closing(Sandbox()))
        checkpoint = config.open_checkpoint()
        length = _max_model_len(config, checkpoint)
        unknown = sorted(config.default_mm_loras.keys() - checkpoint.modalities.keys())
        if unknown:
            raise ConfigError(f"--default-mm-loras names {unknown[0]!r}, which this model does not take")
        text_profiles = TextProfiles(checkpoint, config, sandbox, self._core)
        self.pacers = Pacers()
        self._prompts = PromptBuilder(config, checkpoint, self.pacers)
        stack.callback(self._prompts.media.close)

        info = self._core.start(config, checkpoint, length)
        self._modalities = checkpoint.usable_modalities
        self.max_model_len = info.max_model_len
        self.kernels = info.kernels
        self.dtype = info.layout.dtype
        self.limits = info.limits
        self.allocates_in_steps = info.allocates_in_steps

        self._adapters = Adapters(config, checkpoint, self._core, info, state, self.members, sandbox, stack)
        self._adapters.launch(info.built_in)
        self.tenants = stack.enter_context(closing(Directory(state, self._adapters.registry.remove_all)))
        self.members.follow(journal.TENANT, self.tenants.refresh)
        self.ledger = stack.enter_context(closing(Ledger(state, config.usage_retention_days)))
        self._input_processor = InputProcessor(
            checkpoint=checkpoint,
            text_profiles=text_profiles,
            prompts=self._prompts,
            adapters=self._adapters,
            core=self._core,
            tenants=self.tenants,
            pacers=self.pacers,
            length=self.max_model_len,
            seed=config.seed,
            control_tokens=config.control_tokens,
        )
        stack.callback(self._input_processor.close)
        self.codec = text_profiles.base.codec
        self._grammars = text_profiles.base.grammars if checkpoint.pooling.task == "generate" else None

    def _new_core(self) -> CoreClient:
        return ProcessClient() if self.config.engine_process == "on" else ThreadClient()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine and free its device memory. Requests still running end with an `EngineError`."""
        atexit.unregister(self.close)
        self._closed = True
        self._core.close()
        self._resources.close()

    def generate(self, prompt: str | Sequence[int], adapter: str | None = None, **options: Any) -> Result:
        """Continue a text or token ids. `options` are fields of `SamplingParams` and of `Request`."""
        return self.batch([_request(prompt=prompt, adapter=adapter, **options)])[0]

    def chat(self, messages: Sequence[Mapping[str, Any]], adapter: str | None = None, **options: Any) -> Result:
        """Answer a conversation in OpenAI's form. A part may also be `{"type": "image", "image": a PIL image}`."""
        return self.batch([_request(messages=messages, adapter=adapter, **options)])[0]

    @overload
    def batch(self, requests: Sequence[Request], *, return_errors: Literal[False] = False) -> list[Result]: ...

    @overload
    def batch(self, requests: Sequence[Request], *, return_errors: bool) -> Sequence[Result | PolyrankError]: ...

    def batch(self, requests: Sequence[Request], *, return_errors: bool = False) -> Sequence[Result | PolyrankError]:
        """Run requests together, under any mix of adapters.

        If one is refused, none runs, and the error names it by its `index`. With `return_errors` the others run, and
        the error takes the place of its result.
        """

        async def outcome(index: int, prepared: Generation | PolyrankError) -> Result | PolyrankError:
            if isinstance(prepared, PolyrankError):
                return prepared
            try:
                return await prepared.complete()
            except PolyrankError as error:
                own = _for_request(error, index)
                if return_errors:
                    return own
                raise own from error.__cause__

        async def run() -> Sequence[Result | PolyrankError]:
            prepared: Sequence[Generation | PolyrankError]
            if return_errors:
                self._core.check_alive()
                prepared = [generation async for generation in self._input_processor.prepare_each(requests)]
            else:
                prepared = await self.prepare_all(requests)
            return await asyncio.gather(*itertools.starmap(outcome, enumerate(prepared)))

        self._refresh()
        # It has a loop of its own, so that it works in a notebook too.
        with _naming_the_request(len(requests)), start_blocking_portal() as portal:
            return portal.call(run)

    def embed(self, inputs: str | Sequence[Any], adapter: str | None = None, **options: Any) -> list[list[float]]:
        """Return an embedding for a text, or for each of several. `options` are fields of `PoolingRequest`."""
        return self.pool([PoolingRequest.checked("embed", inputs, adapter, options)])[0].vectors

    def classify(self, inputs: str | Sequence[Any], adapter: str | None = None, **options: Any) -> list[Classification]:
        """Return the likeliest label and all labels' probabilities for a text, or for each of several."""
        return self.pool([PoolingRequest.checked("classify", inputs, adapter, options)])[0].classifications

    def score(
        self, query: str, documents: str | Sequence[str], adapter: str | None = None, **options: Any
    ) -> list[float]:
        """Return how well each document matches the query: a reranker's score, or an embedder's similarity."""
        pairs = [(query, document) for document in ([documents] if isinstance(documents, str) else documents)]
        return self.pool([PoolingRequest.checked("score", pairs, adapter, options)])[0].scores

    def pool(self, requests: Sequence[PoolingRequest]) -> list[PoolingResult]:
        """Run pooling requests together, under any mix of adapters. If one is refused, none runs."""

        async def run() -> list[PoolingResult]:
            prepared = [await self.prepare_pooling(request) for request in requests]
            await asyncio.gather(*(generation.complete() for pooling in prepared for generation in pooling.generations))
            return [pooling.result() for pooling in prepared]

        self._refresh()
        with start_blocking_portal() as portal:
            return portal.call(run)

    async def prepare_pooling(self, request: PoolingRequest) -> Pooling:
        """Resolve the adapter and tokenise. Whatever is wrong with a pooling request is raised here."""
        self._core.check_alive()
        return await self._input_processor.prepare_pooling(request)

    async def prepare(self, request: Request) -> Generation:
        """Resolve the adapter, tokenise and load media. Whatever is wrong with a request is raised here."""
        return (await self.prepare_all([request]))[0]

    async def prepare_all(self, requests: Sequence[Request]) -> list[Generation]:
        """Prepare several requests at once.

        An adapter's name means the same weights in all of them, even if the adapter is replaced meanwhile.
        """
        self._core.check_alive()
        return await self._input_processor.prepare(requests)

    async def speech_clips(
        self, file: bytes | str, language: str | None, context: str, tenant: str
    ) -> list[SpeechClip]:
        """Decode an audio file or its URL, and return the conversations that transcribe it, one for each clip."""
        modality = self._modalities.get("audio")
        if not isinstance(modality, AudioModality):
            raise RequestError("This model takes no audio, so it cannot transcribe", "model")
        share = self.tenants.scope(tenant, None).share
        return await speech_clips(self._prompts.media, modality, file, language, context, share)

    async def tokenize(self, request: Request) -> tuple[list[int], Tokenizer]:
        """Return a request's prompt tokens, with its template and media, and the tokenizer of its adapter."""
        self._core.check_alive()
        return await self._input_processor.tokenize(request)

    def index_vocabulary(self) -> None:
        """Build the index that grammars need. Otherwise the first grammar does, and all streams wait for it."""
        if self._grammars:
            with suppress(RequestError):  # each request with a grammar will be told why the tokenizer follows none
                self._grammars.special_token("", "")

    @property
    def modalities(self) -> tuple[str, ...]:
        """The kinds of media that the model takes."""
        return tuple(self._modalities)

    @property
    def healthy(self) -> bool:
        return not self._core.problem

    @property
    def lost(self) -> str | None:
        """With `engine_process="on"`, why that process has died, once it has."""
        return self._core.lost

    def stats(self) -> Stats:
        self._check_open()
        core = self._core.stats()
        host = self._adapters.host
        catalog = self._adapters.registry.catalog
        core.waiting += len(host.waiting)
        return Stats(
            **vars(core),
            adapters_on_host=len(host.residency.sizes),
            adapter_host_usage=host.residency.used_pages / max(1, host.residency.pages),
            adapter_host_loads=host.loads,
            adapter_host_evictions=host.evictions,
            adapters_registered=catalog.count(),
            adapter_disk_bytes=catalog.size,
            processor_runs=self._prompts.media.processor_runs,
            processor=copy.copy(self._prompts.media.hits),
        )


def _max_model_len(config: EngineConfig, checkpoint: Checkpoint) -> int:
    length = config.max_model_len or checkpoint.default_length
    if length > checkpoint.longest_sequence:
        raise ConfigError(f"--max-model-len is {length}, but the model reaches only {checkpoint.longest_sequence}")
    return length


def _for_request(error: PolyrankError, index: int) -> PolyrankError:
    """Returns a copy of an error with a request's index. A failed step gives all its requests the same error."""
    own = type(error).__new__(type(error), *error.args)
    vars(own).update(vars(error), index=index)
    own.__cause__ = error.__cause__
    return own.with_traceback(error.__traceback__)


@contextmanager
def _naming_the_request(count: int) -> Iterator[None]:
    try:
        yield
    except PolyrankError as error:
        if count > 1 and error.index is not None:
            error.args = (f"requests[{error.index}]: {error}",)
        raise


def _request(**options: Any) -> Request:
    request_fields = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
    with validating_request():
        params = SamplingParams(**dict(request_fields.pop("params", ()), **options))
    return Request(params=params, **request_fields)
