"""The engine's settings. Each is a keyword of `Engine` and, with dashes, a flag of `polyrank serve`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig
from polyrank.errors import ConfigError, describe
from polyrank.structure.options import ReasoningParserName, ToolParserName

if TYPE_CHECKING:
    from polyrank.models.checkpoint import Checkpoint

_DEFAULT_MEDIA_LIMIT = 16


class EngineConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(description="hub id or folder of the base model")
    revision: str | None = Field(None, description="branch, tag or commit of a hub model")
    served_model_name: str | list[str] | None = Field(
        None, description="the base model's names in requests; replies give the first (default: MODEL)"
    )
    tokenizer: str | None = Field(None, description="hub id or folder of another tokenizer")
    processor: str | None = Field(None, description="hub id or folder of another media processor")
    processor_revision: str | None = Field(None, description="revision of that processor, or of the model's own")
    chat_template: str | None = Field(None, description="another chat template, or a file that holds one")
    chat_template_content_format: Literal["auto", "string", "openai"] = Field(
        "auto", description="whether that template gets content as a string or as parts; auto tries both on it"
    )
    default_chat_template_kwargs: dict[str, Any] = Field({}, description="default variables of the template, as JSON")
    control_tokens: Literal["tokens", "text"] = Field(
        "tokens",
        description="how control tokens typed in messages are read, unless a tenant has its own setting",
    )
    tool_call_parser: ToolParserName | None = Field(
        None, description=f"{', '.join(get_args(ToolParserName))} (default: what the chat template uses)"
    )
    reasoning_parser: ReasoningParserName = Field(
        "auto", description=f"{', '.join(get_args(ReasoningParserName))}; auto reads what the chat template has"
    )
    generation_config: str = Field(
        "auto", description="where sampling defaults come from: auto (the model), vllm (nowhere) or a folder"
    )
    override_generation_config: dict[str, Any] = Field(
        {}, description="sampling defaults over those, and max_new_tokens, as JSON"
    )
    seed: int | None = Field(None, description="seeds the requests that have no seed, in order of arrival")
    device: str = Field("auto", description="cpu, cuda or cuda:N; auto takes a GPU if there is one")
    tensor_parallel_size: int = Field(1, ge=1, le=256, description="devices that share each layer")
    pipeline_parallel_size: int = Field(1, ge=1, le=256, description="stages that share out the layers")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="type of the weights, adapters and KV; auto is the checkpoint's"
    )
    fp8_activations: bool = Field(False, description="on a GPU, round the inputs of FP8 weights to FP8 as well")
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="type of the KV cache; auto is --dtype, and fp8 holds twice the tokens of a 16-bit type"
    )
    quantization: str | None = Field(
        None,
        description="w8a8 is the fastest on a CPU; int8 and fp8 quantise only the decoder's weights; "
        "a quantised checkpoint needs no flag",
    )
    model_impl: Literal["auto", "native", "transformers"] = Field(
        "auto", description="a native family, or the general model on transformers' code; auto prefers a native family"
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="whether the base model generates text or pools; auto follows the checkpoint"
    )
    kernels: Literal["auto", "cpu", "triton", "reference"] = Field("auto", description="kernel back end")
    enforce_eager: bool = Field(False, description="do not capture and replay steps")
    self_check: bool = Field(True, description="at start, check the GPU kernels, a graph and the general model")
    async_scheduling: bool | None = Field(
        None, description="prepare a step while the last one runs (default: on a GPU, and with over two CPU threads)"
    )
    engine_process: Literal["auto", "on", "off"] = Field(
        "auto",
        description="run the scheduler and the model in a process apart from HTTP and tokenising; "
        "with auto, only `polyrank serve` does, where it has cores to spare",
    )
    speculative_config: SpeculativeConfig | None = Field(
        None, description='draft tokens from the text so far, as JSON: {"method": "ngram", "num_speculative_tokens": 4}'
    )
    trace_file: str | Path | None = Field(None, description="write a Chrome trace of the first steps here")
    trace_steps: int = Field(200, ge=1, le=10000, description="steps in that trace")
    stall_seconds: float = Field(600, gt=0, description="a step that takes longer counts as a stalled engine")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        "raw_logprobs", description="report the model's own distribution, or the one that was sampled"
    )

    max_model_len: int | None = Field(None, ge=2, description="most tokens in a prompt plus its answer")
    max_num_seqs: int | None = Field(None, ge=1, description="most sequences in a step (CPU: 64, GPU: 256)")
    max_num_batched_tokens: int | None = Field(None, ge=1, description="most tokens in a step (CPU: 512, GPU: 4096)")
    enable_prefix_caching: bool = Field(True, description="reuse the KV of earlier prompts")
    kv_cache_memory_bytes: int | None = Field(None, ge=1, description="size of the KV pool")
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="share of the GPU's memory to use in all")

    lora_memory_bytes: int | None = Field(None, ge=1, description="size of the adapter pool on the device")
    max_loras: int | None = Field(None, ge=1, description="most adapters on the device at once (default: what fits)")
    max_lora_rank: int = Field(512, ge=1, description="adapters of a higher rank are refused")
    max_added_tokens: int = Field(256, ge=0, le=1 << 20, description="most tokens that an adapter may add")
    lora_host_memory_bytes: int | None = Field(None, ge=1, description="size of the adapter cache on the host")
    max_cpu_loras: int | None = Field(None, ge=1, description="most adapters on the host at once (default: what fits)")
    state_dir: str | Path | None = Field(
        None, description="folder for adapters, tenants and usage; processes may share it"
    )
    database_url: str | None = Field(None, repr=False, description="postgresql://... in its place, for several hosts")
    storage_url: str | None = Field(None, description="with that, where adapters go: s3://... or a shared folder")
    usage_retention_days: int | None = Field(
        None, ge=1, le=10000, description="prune older usage records, and keep their daily totals (default: keep all)"
    )
    lora_disk_bytes: int | None = Field(None, ge=1, description="most bytes of stored adapters (default: no limit)")
    max_upload_bytes: int | None = Field(
        None, ge=1, description="largest upload or weights file (default: what the rank allows)"
    )
    max_lora_versions: int = Field(8, ge=1, description="versions of a name to keep")
    lora_dir: str | Path | None = Field(None, description="folder whose subfolders are adapters, loaded when named")
    default_mm_loras: dict[str, str | Path] = Field(
        {}, description='adapters for all requests with a kind of media, as JSON: {"image": SOURCE}'
    )

    mm_processor_kwargs: dict[str, Any] = Field({}, description="default processor settings, as JSON")
    limit_mm_per_prompt: dict[str, NonNegativeInt] = Field(
        {}, description="most items of a kind in a request, as JSON (default: 16 of each)"
    )
    mm_processor_cache_gb: float = Field(1.0, ge=0, description="size of the processor cache, in GiB")
    mm_decoding_gb: float = Field(2.0, gt=0, description="memory for the media that are being decoded, in GiB")
    encoder_cache_tokens: int = Field(16384, ge=1, description="size of the cache of media embeddings, in tokens")
    tower_cache_gb: float = Field(0.25, ge=0, description="size of the cache of tower features, in GiB")
    allowed_media_domains: list[str] = Field([], description="fetch media only from these hosts, even private ones")
    allowed_local_media_path: str | None = Field(None, description="folder that file:// URLs may read")

    @classmethod
    def checked(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        try:
            return cls(model=os.fspath(model), **options)
        except ValidationError as error:
            raise ConfigError(describe(error)[0]) from error

    @property
    def served_names(self) -> tuple[str, ...]:
        given = [self.served_model_name] if isinstance(self.served_model_name, str) else self.served_model_name
        return tuple(dict.fromkeys(filter(None, given or ()))) or (self.model,)

    @property
    def ranks(self) -> int:
        """The number of devices, or on a CPU of processes, that hold one copy of the model."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def open_checkpoint(self) -> "Checkpoint":
        from polyrank.models.checkpoint import Checkpoint  # here, so that `--help` imports no torch

        checkpoint = Checkpoint(
            self.model,
            self.revision,
            self.tokenizer,
            self.processor,
            self.processor_revision,
            self.quantization,
            self.model_impl,
            self.runner,
            disabled=[name for name, limit in self.limit_mm_per_prompt.items() if not limit],
        )
        checkpoint.configure_media(self.mm_processor_kwargs)
        return checkpoint

    def media_limit(self, modality: str) -> int:
        return self.limit_mm_per_prompt.get(modality, _DEFAULT_MEDIA_LIMIT)
