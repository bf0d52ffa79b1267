"""Chooses the device, the type and the size of every pool, from the settings and the machine."""

import logging
from collections.abc import Collection

import torch

from polyrank.core.config import EngineConfig
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.worker import host_limits, media_profile
from polyrank.errors import ConfigError
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS, ceil_div
from polyrank.kernels.scratch import SCRATCH_BYTES
from polyrank.lora.adapter import Adapter
from polyrank.lora.layout import Layout
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.decoder import Decoder
from polyrank.multimodal.modality import Modality

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_MOST_SLOTS = 4096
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
    """One for each rank: consecutive GPUs from --device on."""
    first = choose_device(config.device)
    if first.type == "cpu":
        return [first] * config.ranks
    if first.index + config.ranks > (present := torch.cuda.device_count()):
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
        raise ConfigError(
            "--speculative-config guesses from the last token, which --async-scheduling does not wait for"
        )
    if config.pipeline_parallel_size > 1:
        return config.pipeline_parallel_size
    if config.async_scheduling is None and not config.speculative_config:
        return 2 if device.type == "cuda" or torch.get_num_threads() > 2 * config.ranks else 1
    return 2 if config.async_scheduling else 1


def _free_gpu_bytes(config: EngineConfig, decoder: Decoder, sequences: int, tokens: int, rank: int) -> int:
    """What is left for the pools and media once the weights are loaded and working memory is set aside."""
    device = decoder.kernels.device
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    activations = tokens * sum(buffer.nbytes for buffer in vars(decoder.activations(1, 1)).values())
    activations -= (tokens - sequences) * decoder.activations(1, 1).logits.nbytes
    sampler = sequences * decoder.vocabulary * 48  # a dozen float32 copies of the logits, when all is switched on
    if config.tensor_parallel_size > 1:  # the parts' logits, and the whole
        sampler += 2 * sequences * decoder.vocabulary * decoder.kernels.activation_dtype.itemsize
    scratch = decoder.kernels.lora_scratch_bytes(3 * tokens, MAX_STACK * rank)  # q, k and v
    scratch += 2 * SCRATCH_BYTES  # graphs have memory of their own
    return min(free, allowed) - activations - sampler - scratch - _GIB  # graphs and libraries


def host_tier(config: EngineConfig, layout: Layout, limits: SchedulerLimits) -> tuple[int, int]:
    """The most adapters and pages. Every running request's adapters are there, so by default it is no smaller than the
    device's pool, unless the host lacks the memory."""
    free, pool = host_limits.free_bytes(), limits.adapter_pages * layout.page_bytes * layout.ranks
    size = config.lora_host_memory_bytes or min(free // 2, max(pool, min(free // 8, 16 * _GIB)))
    return config.max_cpu_loras or size, size // (layout.page_size * layout.dtype.itemsize * layout.ranks)


def plan_capacity(
    config: EngineConfig,
    model: LoadedModel,
    modalities: Collection[Modality],
    built_in: Collection[Adapter],
    length: int,
) -> tuple[SchedulerLimits, int]:
    """The scheduler's limits, and the longest sequence, which is `length` unless the KV pool is too small for it."""
    decoder, layout, kernels = model.decoder, model.layout, model.decoder.kernels
    on_gpu = kernels.device.type == "cuda"
    sequences, tokens = step_size(config, kernels.device)
    page_bytes = len(decoder.layers) * torch.Size(kernels.kv_page_shape(decoder.heads)).numel() * kernels.dtype.itemsize
    rank, pieces = max([config.max_lora_rank, *(each.manifest.rank for each in built_in)]), 32 if on_gpu else 1
    block = max((each.longest_block for each in modalities), default=0)
    for_media = 0
    if model.encoders and not config.kv_cache_memory_bytes:
        for_media = media_profile.media_bytes(config, model, modalities, length, pieces, MAX_STACK * rank)
    if for_media:
        logger.info("%s MiB are set aside for media", f"{for_media >> 20:,}")

    if on_gpu:
        free = _free_gpu_bytes(config, decoder, sequences, tokens + block, rank) - for_media
        adapter_bytes = free // 5
    else:  # host pools cost memory only as they fill, and other programs need some too
        free = host_limits.free_bytes() // config.ranks - for_media
        adapter_bytes = min(free // 4, max(2 * _GIB, layout.lora_pages(rank) * layout.page_bytes))
    built_in_bytes = sum(adapter.page_count for adapter in built_in) * layout.page_bytes
    adapter_bytes = config.lora_memory_bytes or adapter_bytes + built_in_bytes
    most_pages = (config.max_loras or _MOST_SLOTS) * layout.most_pages(rank)
    adapter_pages = max(1, min(adapter_bytes // layout.page_bytes, most_pages))
    if on_gpu:
        kv_bytes = free - adapter_pages * layout.page_bytes
    else:
        kv_bytes = min(free // 2, max(2 * _GIB, ceil_div(length, PAGE_TOKENS) * page_bytes))
    kv_pages = max(0, (config.kv_cache_memory_bytes or kv_bytes) // page_bytes)
    kv_pages = min(kv_pages, (1 << 31) // PAGE_TOKENS - 2)  # slots are numbered in 32 bits

    if kv_pages * PAGE_TOKENS < length:
        problem = (
            f"The KV pool holds only {kv_pages * PAGE_TOKENS:,} tokens, at {page_bytes // PAGE_TOKENS:,} bytes each"
        )
        if config.max_model_len or not kv_pages:
            flag = "gpu-memory-utilization" if on_gpu and not config.kv_cache_memory_bytes else "kv-cache-memory-bytes"
            media = f". Media take {for_media:,} bytes; see --mm-processor-kwargs" if for_media else ""
            raise ConfigError(f"{problem}. Lower --max-model-len or raise --{flag}{media}")
        logger.warning("%s, so that is the longest sequence, in place of the model's %d", problem, length)
        length = kv_pages * PAGE_TOKENS
    limits = SchedulerLimits(
        sequences=sequences,
        step_tokens=tokens,
        step_tiles=pieces,
        kv_pages=kv_pages,
        page_tokens=PAGE_TOKENS,
        adapter_slots=min(config.max_loras or _MOST_SLOTS, adapter_pages),
        adapter_pages=adapter_pages,
        encoder_rows=config.encoder_cache_tokens,
        feature_values=int(config.tower_cache_gb * _GIB) // kernels.activation_dtype.itemsize,
        longest_block=block,
        prefix_caching=config.enable_prefix_caching,
        rope_switch=decoder.rope.switch,
        adapter_rank=rank,
        step_load_pages=0 if on_gpu else _CPU_STEP_LOAD_BYTES // layout.page_bytes,
        speculation=config.speculative_config,
        stages=config.pipeline_parallel_size,
    )
    return limits, length
