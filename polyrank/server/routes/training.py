"""vLLM's routes with which a training loop controls the server. They act on all tenants, and need the admin key."""

from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.core.engine import Engine
from polyrank.core.frontend.pause_api import PauseMode, WakeTag
from polyrank.core.request import MAX_LOGPROBS
from polyrank.errors import RequestError, validating_request
from polyrank.server import audit
from polyrank.server.fields import Strict
from polyrank.server.http import engine_of, read_query

# With these, vLLM's and SGLang's clients replace the base model's weights.
_WEIGHT_TRANSFER_PATHS = """
    /get_world_size /init_weight_transfer_engine /start_weight_update /update_weights /finish_weight_update
    /collective_rpc /init_communicator /update_named_param /init_weights_update_group /update_weights_from_disk
    /update_weights_from_distributed /update_weights_from_tensor /load_lora_adapter_from_tensors
""".split()
_SYNC_THE_ADAPTER = (
    "This server takes no pushed weights, since all adapters share the base model's. Sync the adapter instead: train "
    "a LoRA, save it with PEFT, and load it with POST /v1/load_lora_adapter, or upload it with PUT "
    "/admin/adapters/NAME. TRL's AsyncGRPOTrainer does so by itself, if its peft_config is a plain LoRA"
)


class InfoQuery(Strict):
    config_format: Literal["json", "text"] = "json"  # the answer is JSON in either case


class PauseQuery(Strict):
    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # vLLM's earlier way to say mode=wait


class SleepQuery(Strict):
    level: int = Field(1, ge=0, le=2)
    mode: PauseMode = "abort"


class WakeQuery(Strict):
    tags: list[WakeTag] = []


class ResetQuery(Strict):
    reset_running_requests: bool = False
    reset_external: bool = False  # there is no cache outside the server


def _engine_to_control(request: Request) -> Engine:
    """Returns the engine, unless it is one of several behind an address, of which the caller would reach any one.

    A body is refused too. Its settings would be ignored, and the default mode aborts everybody's requests.
    """
    path = request.scope["path"]
    if request.app.state.is_replica:
        raise RequestError(f"{path} is not offered with --replicas. Adapters load without a pause")
    if int(request.headers.get("content-length", 0)) > len("null") or "transfer-encoding" in request.headers:
        raise RequestError(f"{path} takes its settings in the query string, and no body")
    return engine_of(request)


def server_info(request: Request) -> Response:
    read_query(request, InfoQuery)
    engine = engine_of(request)
    config = engine.config
    limits = engine.limits
    described = {
        "model_config": {
            "model": config.model,
            "served_model_name": engine.name,
            "dtype": str(engine.dtype),
            "max_model_len": engine.max_model_len,
            "logprobs_mode": config.logprobs_mode,
            "max_logprobs": MAX_LOGPROBS,
            "return_sampling_mask": False,
            "enable_sleep_mode": not request.app.state.is_replica,
        },
        "lora_config": {"max_lora_rank": config.max_lora_rank, "max_loras": limits.adapter_slots},
        "parallel_config": {
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": config.pipeline_parallel_size,
            "data_parallel_size": 1,  # to clients, more means that a loaded adapter reaches only one replica
        },
        "scheduler_config": {"max_num_seqs": limits.sequences, "max_num_batched_tokens": limits.step_tokens},
        "cache_config": {"block_size": limits.page_tokens, "enable_prefix_caching": limits.prefix_caching},
        "weight_transfer_config": None,
    }
    return JSONResponse({"vllm_config": described})


def pause(request: Request) -> Response:
    query = read_query(request, PauseQuery)
    mode: PauseMode = "wait" if query.wait_for_inflight_requests else query.mode
    audit.note(request, None, mode=mode, clear_cache=query.clear_cache)
    _engine_to_control(request).pause(mode, query.clear_cache)
    return JSONResponse({"status": "paused"})


def resume(request: Request) -> Response:
    read_query(request, Strict)
    _engine_to_control(request).resume()
    return JSONResponse({"status": "resumed"})


def is_paused(request: Request) -> Response:
    return JSONResponse({"is_paused": engine_of(request).is_paused()})


def sleep(request: Request) -> Response:
    query = read_query(request, SleepQuery)
    audit.note(request, None, level=query.level, mode=query.mode)
    _engine_to_control(request).sleep(query.level, query.mode)
    return JSONResponse({"status": "asleep"})


def wake_up(request: Request) -> Response:
    with validating_request():
        query = WakeQuery.model_validate({**request.query_params, "tags": request.query_params.getlist("tags")})
    engine = _engine_to_control(request)
    engine.wake_up(query.tags)
    return JSONResponse({"status": "asleep" if engine.is_sleeping() else "awake"})


def is_sleeping(request: Request) -> Response:
    return JSONResponse({"is_sleeping": engine_of(request).is_sleeping()})


def reset_prefix_cache(request: Request) -> Response:
    query = read_query(request, ResetQuery)
    return JSONResponse({"success": _engine_to_control(request).reset_prefix_cache(query.reset_running_requests)})


async def refuse_weights(_: Request) -> Response:
    raise RequestError(_SYNC_THE_ADAPTER)


QUERIES: dict[str, type[Strict]] = {
    "/server_info": InfoQuery,
    "/pause": PauseQuery,
    "/sleep": SleepQuery,
    "/wake_up": WakeQuery,
    "/reset_prefix_cache": ResetQuery,
}
ROUTES = [
    Route("/server_info", server_info),
    Route("/pause", pause, methods=["POST"]),
    Route("/resume", resume, methods=["POST"]),
    Route("/is_paused", is_paused),
    Route("/sleep", sleep, methods=["POST"]),
    Route("/wake_up", wake_up, methods=["POST"]),
    Route("/is_sleeping", is_sleeping),
    Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"]),
    *(Route(path, refuse_weights, methods=["GET", "POST"], include_in_schema=False) for path in _WEIGHT_TRANSFER_PATHS),
]
