"""Chooses the device, the type and the size of every pool, from the settings and the machine."""

import bisect
import logging
from collections.abc import Collection
from dataclasses import replace

import torch

from polyrank.core.config import EngineConfig
from polyrank.core.kv_cache.groups import CacheGroup, peak_pages, plan_groups
from polyrank.core.scheduler.limits import SchedulerLimits, TokenCost
from polyrank.core.worker import host_limits, media_profile
from polyrank.core.worker.cache_memory import CacheLayout
from polyrank.errors import ConfigError
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS
from polyrank.kernels.scratch import SCRATCH_BYTES
from polyrank.layers.cache_spec import attention_specs
from polyrank.lora.adapter import Adapter
from polyrank.lora.layout import Layout
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.model import Model
from polyrank.multimodal.modality import Modality

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_MOST_ADAPTER_SLOTS = 4096
_USUAL_LORAS = 64  # that a GPU's pool has room for when the KV cache could use the memory too
_USUAL_RANK = 16
_MOST_KV_PAGES = (1 << 31) // PAGE_TOKENS - 2  # a token's place in the pool is an int32
_CPU_STEP_LOAD_BYTES = 16 << 20  # a few milliseconds of copying, which a background thread would only make later


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ConfigError(f"The device {name!r} is not supported; use cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"The device {name!r} is not there: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def choose_devices(config: EngineConfig) -> list[torch.device]:
    """A device for each rank: consecutive GPUs from --device on."""
    first = choose_device(config.device)
    if first.type == "cpu":
        return [first] * config.ranks
    if config.quantization == "w8a8":
        raise ConfigError("--quantization w8a8 is for CPUs. On a GPU, use fp8 or int8")
    present = torch.cuda.device_count()
    if first.index + config.ranks > present:
        raise ConfigError(f"The parallel sizes need {config.ranks} GPUs from {first} on, but torch sees {present}")
    return [torch.device("cuda", first.index + rank) for rank in range(config.ranks)]


def choose_dtype(name: str, checkpoint: torch.dtype) -> torch.dtype:
    if name == "auto":
        return checkpoint if checkpoint in (torch.bfloat16, torch.float16) else torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def step_size(config: EngineConfig, device: torch.device) -> tuple[int, int]:
    """The most sequences and the most tokens in a step."""
    usual_sequences, usual_tokens = (256, 4096) if device.type == "cuda" else (64, 512)
    sequences = config.max_num_seqs or min(usual_sequences, config.max_num_batched_tokens or usual_sequences)
    tokens = config.max_num_batched_tokens or max(usual_tokens, sequences)
    if tokens < sequences:
        raise ConfigError(f"--max-num-batched-tokens ({tokens}) is below --max-num-seqs ({sequences})")
    return sequences, tokens


def steps_in_flight(config: EngineConfig, device: torch.device) -> int:
    if config.speculative_config and config.async_scheduling:
        raise ConfigError("--speculative-config drafts from the last token, which --async-scheduling does not wait for")
    if config.pipeline_parallel_size > 1:
        return config.pipeline_parallel_size
    if config.async_scheduling is None and not config.speculative_config:
        return 2 if device.type == "cuda" or torch.get_num_threads() > 2 * config.ranks else 1
    return 2 if config.async_scheduling else 1


def host_tier(config: EngineConfig, layout: Layout, limits: SchedulerLimits) -> tuple[int, int]:
    """The most adapters and the most pages in host memory.

    Every running request's adapters are there, so by default it is no smaller than the device's pool, if it fits.
    """
    free = host_limits.free_bytes()
    device_pool = limits.adapter_pages * layout.page_bytes * layout.ranks
    size = config.lora_host_memory_bytes or min(free // 2, max(device_pool, min(free // 8, 16 * _GIB)))
    return config.max_cpu_loras or size, size // (layout.page_size * layout.dtype.itemsize * layout.ranks)


def cache_groups(whole_model: Model, length: int) -> tuple[CacheGroup, ...]:
    specs = attention_specs(whole_model.cache_specs)
    if not specs:
        raise ConfigError("The model has no attention layer, and the KV pool needs at least one")
    return plan_groups([spec.window for spec in specs], length, [spec.page_bytes for spec in specs])


def plan_capacity(
    config: EngineConfig,
    model: LoadedModel,
    modalities: Collection[Modality],
    built_in: Collection[Adapter],
    length: int,
    groups: tuple[CacheGroup, ...],
) -> tuple[SchedulerLimits, int]:
    """The scheduler's limits, and the longest sequence, which is `length` unless the KV pool is too small for it."""
    layout = model.layout
    limits = _limits_without_pools(config, model, modalities, built_in, groups)
    media_bytes = 0
    if model.encoders and not config.kv_cache_memory_bytes:
        summed_rank = MAX_STACK * limits.adapter_rank
        media_bytes = media_profile.media_bytes(config, model, modalities, length, limits.step_tiles, summed_rank)
    if media_bytes:
        logger.info("%s MiB are set aside for media", f"{media_bytes >> 20:,}")

    cache = CacheLayout(model.decoder, groups)
    page_bytes = cache.page_bytes
    on_gpu = model.decoder.kernels.device.type == "cuda"
    if on_gpu:
        # A step's embeddings of media, and a float32 copy on their way into the residual.
        step_media_bytes = 2 * limits.max_chunk * model.media_levels * model.decoder.residual.row_bytes
        free = _free_gpu_bytes(config, model.decoder, limits) - media_bytes - step_media_bytes
    else:
        free = host_limits.free_bytes() // config.ranks - media_bytes
    if cache.snapshot_pages:
        limits = _with_recurrent_state(config, limits, cache, free)
        free -= limits.sequences * cache.state_bytes
    if on_gpu:
        wanted_kv_bytes = config.kv_cache_memory_bytes or limits.sequences * _peak_pages(limits, length) * page_bytes
        usual_bytes = min(free // 5, max(_working_set_bytes(config, layout), free - wanted_kv_bytes))
        adapter_pages = _adapter_pages(config, layout, built_in, limits.adapter_rank, usual_bytes)
        kv_bytes = free - adapter_pages * layout.page_bytes
    else:  # host pools cost memory only as they fill, and other programs need some too
        largest_adapter = layout.lora_pages(limits.adapter_rank) * layout.page_bytes
        usual_bytes = min(free // 4, max(2 * _GIB, largest_adapter))
        adapter_pages = _adapter_pages(config, layout, built_in, limits.adapter_rank, usual_bytes)
        kv_bytes = min(free // 2, max(2 * _GIB, _peak_pages(limits, length) * page_bytes))
    limits = replace(
        limits,
        kv_pages=min(max(0, (config.kv_cache_memory_bytes or kv_bytes) // page_bytes), _MOST_KV_PAGES),
        adapter_slots=min(config.max_loras or _MOST_ADAPTER_SLOTS, adapter_pages),
        adapter_pages=adapter_pages,
    )

    longest = bisect.bisect_right(range(1, length + 1), limits.kv_pages, key=lambda tokens: _peak_pages(limits, tokens))
    if longest < length:
        token_bytes = page_bytes * limits.kv_columns // PAGE_TOKENS
        problem = f"The KV pool holds only {longest:,} tokens, at {token_bytes:,} bytes each"
        if config.max_model_len or not longest:
            flag = "gpu-memory-utilization" if on_gpu and not config.kv_cache_memory_bytes else "kv-cache-memory-bytes"
            media = f". Media take {media_bytes:,} bytes; see --mm-processor-kwargs" if media_bytes else ""
            raise ConfigError(f"{problem}. Lower --max-model-len or raise --{flag}{media}")
        logger.warning("%s, so that is the longest sequence, in place of the model's %d", problem, length)
    return limits, longest


def _limits_without_pools(
    config: EngineConfig,
    model: LoadedModel,
    modalities: Collection[Modality],
    built_in: Collection[Adapter],
    groups: tuple[CacheGroup, ...],
) -> SchedulerLimits:
    kernels = model.decoder.kernels
    on_gpu = kernels.device.type == "cuda"
    sequences, tokens = step_size(config, kernels.device)
    return SchedulerLimits(
        sequences=sequences,
        step_tokens=tokens,
        step_tiles=32 if on_gpu else 1,
        kv_pages=0,
        page_tokens=PAGE_TOKENS,
        adapter_slots=0,
        adapter_pages=0,
        encoder_rows=config.encoder_cache_tokens,
        feature_values=int(config.tower_cache_gb * _GIB) // kernels.activation_dtype.itemsize,
        longest_block=max((modality.longest_block for modality in modalities), default=0),
        prefix_caching=config.enable_prefix_caching,
        rope_switch=model.decoder.rope_switch,
        adapter_rank=max([config.max_lora_rank, *(adapter.manifest.rank for adapter in built_in)]),
        step_load_pages=0 if on_gpu else _CPU_STEP_LOAD_BYTES // model.layout.page_bytes,
        speculation=config.speculative_config,
        stages=config.pipeline_parallel_size,
        cache_groups=groups,
        token_cost=_token_cost(model.decoder),
    )


def _token_cost(model: Model) -> TokenCost:
    matmuls = sum(linear.weight.inputs * linear.weight.outputs for linear in model.linears())
    for layer, choices in model.experts():
        matmuls += choices * sum(part.weight.inputs * part.outputs for part in (layer.gate_up, layer.down))
    heads = [spec.heads for spec in attention_specs(model.cache_specs) if spec.window is None]
    return TokenCost(
        matmuls=max(1, matmuls),
        attention=sum(2 * layer.queries * layer.size for layer in heads),
        head=model.vocabulary.rows * model.hidden_states.width,
    )


def _with_recurrent_state(
    config: EngineConfig, limits: SchedulerLimits, cache: CacheLayout, free_bytes: int
) -> SchedulerLimits:
    """Every batch slot has a state, so by default there are only as many as fit a third of the free memory."""
    if config.speculative_config:
        raise ConfigError("--speculative-config is not supported with recurrent layers: their state cannot be rewound")
    if config.max_num_seqs and config.max_num_seqs * cache.state_bytes > free_bytes:
        raise ConfigError(
            f"A sequence's recurrent state takes {cache.state_bytes:,} bytes, and {max(0, free_bytes):,} are free. "
            "Lower --max-num-seqs"
        )
    sequences = config.max_num_seqs or max(1, min(limits.sequences, free_bytes // 3 // cache.state_bytes))
    return replace(limits, sequences=sequences, snapshot_pages=cache.snapshot_pages)


def _peak_pages(limits: SchedulerLimits, length: int) -> int:
    return peak_pages(limits.cache_groups, length, limits.max_chunk, limits.page_tokens)


def _working_set_bytes(config: EngineConfig, layout: Layout) -> int:
    """Room for the adapters of one step, and at least for the largest one allowed. The rest wait in host memory."""
    if config.max_loras:
        pages = config.max_loras * layout.lora_pages(config.max_lora_rank)
    else:
        pages = _USUAL_LORAS * layout.lora_pages(min(_USUAL_RANK, config.max_lora_rank))
    return max(pages, layout.most_pages(config.max_lora_rank)) * layout.page_bytes


def _adapter_pages(
    config: EngineConfig, layout: Layout, built_in: Collection[Adapter], rank: int, usual_bytes: int
) -> int:
    built_in_bytes = sum(adapter.page_count for adapter in built_in) * layout.page_bytes
    pool_bytes = config.lora_memory_bytes or usual_bytes + built_in_bytes
    most_needed = (config.max_loras or _MOST_ADAPTER_SLOTS) * layout.most_pages(rank)
    return max(1, min(pool_bytes // layout.page_bytes, most_needed))


def step_scratch_bytes(model: Model, limits: SchedulerLimits) -> int:
    """The most GPU memory that a step allocates and frees again, outside any graph."""
    kernels = model.kernels
    summed_rank = MAX_STACK * limits.adapter_rank
    scratch = kernels.lora_scratch_bytes(3 * limits.max_chunk, summed_rank)  # q, k and v
    for layer, choices in model.experts():
        scratch = max(scratch, kernels.experts_scratch_bytes(layer, limits.max_chunk * choices, summed_rank))
    # The logits in float32, and three more copies for log-probabilities.
    bytes_per_logit = 4 * torch.float32.itemsize + kernels.sampling_bytes_per_logit
    return scratch + SCRATCH_BYTES + limits.sequences * model.vocabulary.size * bytes_per_logit


def _free_gpu_bytes(config: EngineConfig, model: Model, limits: SchedulerLimits) -> int:
    """What is left for the pools and media once the weights are loaded and working memory is set aside."""
    kernels = model.kernels
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(kernels.device)
    allowed = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(kernels.device)
    workspace = limits.max_chunk * (sum(buffer.row_bytes for buffer in set(model.buffers())) + model.scratch_row_bytes)
    logit_copies = 3 if config.tensor_parallel_size > 1 else 1  # this rank's, all ranks', and those put together
    bytes_per_logit = logit_copies * kernels.activation_dtype.itemsize + torch.int32.itemsize  # with the token counts
    logits = limits.sequences * model.vocabulary.size * bytes_per_logit
    libraries_and_graphs = _GIB + SCRATCH_BYTES
    return min(free, allowed) - workspace - logits - step_scratch_bytes(model, limits) - libraries_and_graphs
