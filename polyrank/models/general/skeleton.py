"""Builds transformers' model without its weights, and says which of its modules Polyrank takes over."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

# The name under which transformers' attention interface calls whatever function `attending_with` has set.
ATTENTION = "polyrank"

_LARGEST_BUFFER = 1 << 24  # a larger tensor of three dimensions is taken to be a parameter
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


class Unsupported(Exception):
    """Names what the model has that the general model would get wrong."""


def attention_forward(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    return _attend.get()(module, query, key, value, *rest, **options), None


transformers.AttentionInterface.register(ATTENTION, attention_forward)


@contextmanager
def attending_with(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Sets this thread's attention. Not every model hands the keywords of its forward pass down to its layers."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


class _ExpertsOnMeta(TorchFunctionMode):
    """`init_empty_weights` lets a parameter be allocated before it moves it, and a layer's experts can be gigabytes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            empty = func(*args, **{**(kwargs or {}), "device": "meta"})
            if empty.ndim == 3 and empty.numel() > _LARGEST_BUFFER:
                return empty
        return func(*args, **kwargs or {})


class Skeleton:
    """A model whose parameters are on the meta device, with eager attention and experts."""

    def __init__(self, config: Any) -> None:
        # Buffers such as RoPE's frequencies are in no checkpoint, so those are computed.
        with init_empty_weights(include_buffers=False), _ExpertsOnMeta():
            self.model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config),
                attn_implementation="eager",
                experts_implementation="eager",
                dtype=torch.float32,
                trust_remote_code=False,
            )
        self.model.eval().requires_grad_(False)
        self.embedding = self.model.get_input_embeddings()
        self.head = self.model.get_output_embeddings()
        if not isinstance(self.embedding, nn.Embedding) or not _is_plain_linear(self.head):
            raise Unsupported("an embedding or an LM head that is not a plain matrix")
        if self.embedding.weight.shape != self.head.weight.shape:
            shapes = f"{tuple(self.embedding.weight.shape)} and {tuple(self.head.weight.shape)}"
            raise Unsupported(f"an embedding and an LM head of different shapes, {shapes}")
        paths = {module: path for path, module in self.model.named_modules()}
        self.embedding_path: str = paths[self.embedding]
        self.head_path: str = paths[self.head]
        self.linears: dict[str, Any] = {
            path: module for module, path in paths.items() if _is_plain_linear(module) and module is not self.head
        }
        self.experts: dict[str, Any] = {path: module for module, path in paths.items() if is_experts(module)}
        # Those that are not plain linear layers. They keep their weights and their code.
        self.routers: dict[str, Any] = {
            path: module for module, path in paths.items() if path not in self.linears and self.is_router(path, module)
        }

    def is_router(self, path: str, module: Any) -> bool:
        """Whether it is in a block with experts, and has a matrix with a row for each."""
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or weight.ndim != 2:
            return False
        return any(
            path.startswith(f"{experts_path.rpartition('.')[0]}.") and len(weight) == len(experts.down_proj)
            for experts_path, experts in self.experts.items()
        )

    def stays_in_float32(self, name: str) -> bool:
        """Whether transformers loads a tensor so whatever the model's type is, as it does a router's correction."""
        return any(re.search(pattern, name) for pattern in self.model._keep_in_fp32_modules_strict or ())

    def matrices(self) -> dict[str, Any]:
        """The modules that are taken over: the linear layers, the embedding and the head."""
        return {**self.linears, self.embedding_path: self.embedding, self.head_path: self.head}

    def other_tensors(self) -> dict[str, Tensor]:
        """The rest of what a checkpoint holds, such as norms and position embeddings. They stay with transformers."""
        matrices = self.matrices() | self.experts
        return {
            name: value for name, value in self.model.state_dict().items() if name.rpartition(".")[0] not in matrices
        }

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Gives `other_tensors` their values."""
        self.model.load_state_dict(tensors, strict=False, assign=True)

    def use_attention(self, name: str) -> None:
        self.model.config._attn_implementation = name


def is_experts(module: nn.Module) -> bool:
    """Whether it has transformers' experts interface: (hidden states, chosen experts, their weights) to the sum."""
    return hasattr(module, "has_gate") and hasattr(module, "_apply_gate") and hasattr(module, "down_proj")


def linear_shape(module: Any) -> tuple[int, int]:
    """Its outputs and its inputs. GPT-2's `Conv1D` is a linear layer that stores its weight transposed."""
    rows, columns = module.weight.shape
    return (columns, rows) if is_transposed(module) else (rows, columns)


def is_transposed(module: nn.Module) -> bool:
    return isinstance(module, Conv1D)


def take_over(module: Any, forward: Callable[..., Tensor], dtype: torch.dtype, device: torch.device) -> None:
    """Replaces a module's forward pass.

    Its parameters keep their shapes, which models do read, but no memory. They are NaN, so any use of them shows.
    """
    module.forward = forward
    nan = torch.full((), torch.nan, dtype=dtype, device=device)
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(nan.expand(parameter.shape), requires_grad=False))


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether it computes x Wᵀ + bias. A subclass with a forward pass of its own is tried on a small matrix."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    if not isinstance(module, nn.Linear) or module.state_dict().keys() - {"weight", "bias"}:
        return False
    values = torch.tensor([[0.3, -1.7], [2.9, 0.1]], device="cpu")
    parameters = {"weight": values} if module.bias is None else {"weight": values, "bias": values[0]}
    try:
        output = torch.func.functional_call(module, parameters, values)
    except (RuntimeError, IndexError):  # it depends on its real sizes
        return False
    return isinstance(output, Tensor) and bool(
        torch.allclose(output, nn.functional.linear(values, *parameters.values()))
    )
