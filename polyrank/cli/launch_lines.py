"""Reads other servers' launch lines. A flag is honoured, ignored with a notice, or refused with its replacement."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from polyrank.errors import ConfigError

_RENAMED = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--replicas",
    "--data-parallel-size": "--replicas",
    "-O": "--compilation-config",
    "-cc": "--compilation-config",
    "--lora-extra-vocab-size": "--max-added-tokens",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--shutdown-timeout": "--drain-seconds",
}
_DTYPES = {"half": "float16", "float": "float32"}
_KV_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}
_LENGTHS = "--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes"
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_ENVIRONMENT = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}

# These vLLM flags ask for what Polyrank always does, so they are dropped without a notice.
_ALWAYS = """--enable-lora --enable-prompt-tokens-details --enable-tower-connector-lora --enable-mm-embeds
    --enable-auto-tool-choice --enable-chunked-prefill --enable-request-id-headers --trust-request-mm-kwargs
    --disable-log-requests --no-enable-log-requests --disable-uvicorn-access-log --disable-fastapi-docs
    --enable-sleep-mode --enable-scale-out""".split()
_IGNORED = {
    "no code from a checkpoint is ever run": "--trust-remote-code --code-revision",
    "KV is held in pages of 16 tokens, and is never swapped": "--swap-space --block-size --preemption-mode",
    "prefill is always chunked; see --max-num-batched-tokens": """--no-enable-chunked-prefill --disable-chunked-mm-input
        --long-prefill-token-threshold --num-scheduler-steps""",
    "Polyrank has its own kernels and graphs; see --kernels and --enforce-eager": """--compilation-config
        --optimization-level --attention-backend --max-seq-len-to-capture --cuda-graph-sizes --cudagraph-capture-sizes
        --max-cudagraph-capture-size --disable-cascade-attn --specialize-active-lora --use-v2-block-manager""",
    "it starts its own ranks, and always shards adapters": """--distributed-executor-backend
        --disable-custom-all-reduce --fully-sharded-loras --worker-use-ray --max-parallel-loading-workers
        --disable-frontend-multiprocessing --api-server-count --mm-encoder-tp-mode""",
    "grammars always go through llguidance": "--guided-decoding-backend",
    "see --log-level, --enable-log-requests and /metrics": "--disable-log-stats --uvicorn-log-level --max-log-len",
    "a trainer syncs its adapter, and never whole weights": "--weight-transfer-config --worker-extension-cls",
    "a request may ask for up to 20": "--max-logprobs",
    "caches key on SHA-256; see --mm-processor-cache-gb": """--prefix-caching-hash-algo --mm-processor-cache-type
        --disable-mm-preprocessor-cache""",
}
_NOTICES = {flag: reason for reason, flags in _IGNORED.items() for flag in flags.split()}
_SWITCHES = {
    *_ALWAYS,
    *(flag for flag in _NOTICES if flag.startswith(("--disable-", "--no-"))),
    *"--trust-remote-code --specialize-active-lora --use-v2-block-manager".split(),
    *"--fully-sharded-loras --worker-use-ray --language-model-only".split(),
}
_POOLING_TASKS = {"--task": ("embed", "embedding", "classify", "score"), "--convert": ("embed",)}
# For each unsupported flag: the values that are accepted because they change nothing, and advice for any other.
_REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "--cpu-offload-gb": (("0",), "Use more devices, or --quantization int8, which halves the weights"),
    "--calculate-kv-scales": ((), "An FP8 KV cache has the checkpoint's scales, or else scales of 1"),
    "--lora-dtype": (("auto",), "Adapters have the type of --dtype"),
    "--load-format": (("auto", "safetensors"), "Only safetensors are read; see --quantization"),
    "--tokenizer-mode": (("auto", "hf"), "Give --tokenizer a folder that has a tokenizer.json"),
    "--tokenizer-revision": ((), "Download that revision, and give --tokenizer its folder"),
    "--task": (("auto", "generate"), "Use --runner generate or --runner pooling"),
    "--convert": (("auto", "none"), "Add a classifier as an adapter of task type SEQ_CLS"),
    **dict.fromkeys(
        ("--pooler-config", "--override-pooler-config"),
        ((), "Serve a copy of the model with that in its sentence-transformers files"),
    ),
    "--response-role": (("assistant",), "The role is always assistant"),
    "--scheduling-policy": (("fcfs", "priority"), "Give tenants weights, and requests a priority"),
    "--num-gpu-blocks-override": ((), "Use --kv-cache-memory-bytes"),
    "--structured-outputs-config": ((), "Use --reasoning-parser, and a request's disable_any_whitespace"),
    "--enable-reasoning": ((), "--reasoning-parser is enough"),
    "--lora-target-modules": ((), "Every module that an adapter has is applied"),
    "--return-tokens-as-token-ids": ((), "Send return_tokens_as_token_ids with each request"),
    "--return-sampling-mask": ((), "Sample rollouts without top_k and top_p"),
    "--log-config-file": ((), "Use --log-format json"),
    **dict.fromkeys(
        ("--hf-overrides", "--rope-scaling", "--rope-theta", "--disable-sliding-window"),
        ((), "Serve a copy of the model with that in its config.json"),
    ),
    **dict.fromkeys(
        "--ssl-keyfile --ssl-certfile --ssl-ca-certs --allowed-origins --root-path --middleware --uds".split(),
        ((), "Put a proxy in front for that"),
    ),
    **{
        flag: ((), f"Use {ours}")
        for ours, flags in {
            "MODEL, the first argument": "--model-path --model-id",
            "--lora-modules": "--lora-paths --lora-path --preloaded-adapter-ids",
            "--max-model-len": "--context-length --max-total-tokens --max-input-length",
            "--gpu-memory-utilization": "--mem-fraction-static --cuda-memory-fraction",
            "--max-loras": "--max-loras-per-batch --max-active-adapters",
            "--max-cpu-loras": "--max-loaded-loras",
            "--max-num-seqs": "--max-running-requests",
            "--max-num-batched-tokens": "--chunked-prefill-size --max-batch-prefill-tokens",
            "--no-enable-prefix-caching": "--disable-radix-cache",
            "--enforce-eager": "--disable-cuda-graph",
            "--runner pooling": "--is-embedding",
            "--quantization": "--quantize",
            "--tensor-parallel-size": "--tp --tp-size --num-shard",
            "--pipeline-parallel-size": "--pp-size",
            "--replicas": "--dp --dp-size",
            "--speculative-config": "--speculative-model --num-speculative-tokens --spec-method",
        }.items()
        for flag in flags.split()
    },
}


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def _value(flag: str, value: str) -> str:
    if flag in _LENGTHS and (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", value)):
        return str(int(float(found[1]) * _UNITS[found[2]]))
    if flag == "--limit-mm-per-prompt" and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", value):
        return json.dumps({name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", value)})
    if flag == "--kv-cache-dtype":
        if value not in _KV_DTYPES:
            raise ConfigError(f"{flag} {value} is not supported. Use fp8, which is e4m3, or auto for that of --dtype")
        return _KV_DTYPES[value]
    return _DTYPES.get(value, value) if flag == "--dtype" else value


def _scalar(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def translate(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words for Polyrank's own parser, and a notice for each ignored flag.

    A flag that stands for an environment variable sets that variable.
    """
    rest = list(words)
    ours = []
    notices = []
    objects: dict[str, dict[str, Any]] = {}  # given key by key, as in --limit-mm-per-prompt.image 2
    while rest:
        word = rest.pop(0)
        if not _is_flag(word):
            ours.append(word)
            continue
        name, attached, value = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        name, _, key = name.partition(".")
        name = name.replace("_", "-")
        flag = _RENAMED.get(name, name)
        if attached:
            values = [value]
        elif flag not in _SWITCHES and rest and not _is_flag(rest[0]):
            values = [rest.pop(0)]
        else:
            values = []
        while flag in _NOTICES and flag.endswith("-sizes") and rest and rest[0].isdecimal():
            rest.pop(0)
        if flag in _NOTICES:
            notices.append(f"{flag} has no effect: {_NOTICES[flag]}")
        elif flag in ("--task", "--convert") and values and values[0] in _POOLING_TASKS[flag]:
            ours += ["--runner", "pooling"]
        elif flag == "--language-model-only":
            objects.setdefault("--limit-mm-per-prompt", {}).update(image=0, video=0, audio=0)
        elif flag in _REFUSED:
            accepted, advice = _REFUSED[flag]
            if not values or values[0] not in accepted:
                raise ConfigError(f"{' '.join([flag, *values])} is not supported. {advice}")
        elif flag in _ENVIRONMENT:
            if values:  # a bare --hf-token means the saved one
                os.environ[_ENVIRONMENT[flag]] = values[0]
        elif key and values:
            objects.setdefault(flag, {})[key] = _scalar(values[0])
        elif flag == "--model":
            ours[:0] = values
        elif flag not in _ALWAYS and (flag, *values) not in (("--max-model-len", "-1"), ("--max-model-len", "auto")):
            if attached:
                ours.append(f"{flag}={_value(flag, value)}")
            else:
                ours += [flag, *(_value(flag, text) for text in values)]
    return ours + [f"{flag}={json.dumps(fields)}" for flag, fields in objects.items()], notices
