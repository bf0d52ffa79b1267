"""Builds transformers' model without its weights, and says which of its modules Polyrank takes over."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The name under which transformers' attention interface calls whatever function `attending_with` has set.
ATTENTION = "polyrank"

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


class Skeleton:
    """A model whose parameters are on the meta device, with eager attention."""

    def __init__(self, config: Any) -> None:
        with init_empty_weights(include_buffers=False):  # buffers such as RoPE's frequencies are in no checkpoint
            self.model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
            )
        self.model.eval().requires_grad_(False)
        self.embedding = self.model.get_input_embeddings()
        self.head = self.model.get_output_embeddings()
        if not isinstance(self.embedding, nn.Embedding) or not _is_plain_linear(self.head):
            raise Unsupported("an embedding or an LM head that is not a plain matrix")
        paths = {module: path for path, module in self.model.named_modules()}
        self.embedding_path: str = paths[self.embedding]
        self.head_path: str = paths[self.head]
        self.linears: dict[str, Any] = {
            path: module for module, path in paths.items() if _is_plain_linear(module) and module is not self.head
        }

    def matrices(self) -> dict[str, Any]:
        """The modules that are taken over: the linear layers, the embedding and the head."""
        return {**self.linears, self.embedding_path: self.embedding, self.head_path: self.head}

    def other_tensors(self) -> dict[str, Tensor]:
        """The rest of what a checkpoint holds, such as norms and position embeddings. They stay with transformers."""
        matrices = self.matrices()
        return {
            name: value for name, value in self.model.state_dict().items() if name.rpartition(".")[0] not in matrices
        }

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Gives `other_tensors` their values."""
        self.model.load_state_dict(tensors, strict=False, assign=True)

    def use_attention(self, name: str) -> None:
        self.model.config._attn_implementation = name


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
    except RuntimeError:  # it depends on its real sizes
        return False
    return bool(torch.allclose(output, nn.functional.linear(values, *parameters.values())))
