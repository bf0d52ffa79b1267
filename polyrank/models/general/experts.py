"""The general model's mixtures of experts: transformers' router chooses, and our kernel runs the experts.

Nothing here knows a family. A router's code stays as it is, and only its one matrix product is given the adapters.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polyrank.kernels import torch_ops
from polyrank.kernels.interface import GELU_TANH, SILU, Gate
from polyrank.lora.peft.base import Readers
from polyrank.models.expert_weights import ExpertsSpec
from polyrank.models.general.skeleton import Unsupported

_TENSORS = {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_PRODUCTS = (functional.linear, torch.mm, torch.matmul, Tensor.matmul)

# Takes a product's inputs, its matrix as it was passed, and its result. Returns what the router gets instead.
AfterProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


def describe_experts(path: str, module: Any) -> ExpertsSpec:
    """Reads the shape and the activation off a module that has transformers' experts interface."""
    if not module.has_gate:
        raise Unsupported(f"experts without a gate ({path})")
    if others := module.state_dict().keys() - _TENSORS:
        raise Unsupported(f"experts with more than two matrices and their biases ({path}.{min(others)})")
    count, hidden, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    interleaved = not module.is_concatenated
    return ExpertsSpec(
        path=path,
        count=count,
        hidden=hidden,
        inner=inner,
        activation=_activation(path, module, interleaved),
        transposed=module.is_transposed,
        interleaved=interleaved,
    )


def _activation(path: str, module: Any, interleaved: bool) -> Gate:
    """Tries the module's own gating on small values, and on huge ones, at which a cap would show."""
    gates = torch.tensor([[-1e4, -3.0, -1.0, -0.3, 0.4, 1.0, 2.5, 1e4, 1e4]])
    values = gates.flip(1)
    found = module._apply_gate(torch.stack([gates, values], dim=2 if interleaved else 1).flatten(1))
    limit = getattr(module, "swiglu_limit", None) or getattr(module, "limit", None) or math.inf
    alpha = getattr(module, "swiglu_alpha", None) or getattr(module, "alpha", None) or 1.0
    expected = torch.empty_like(gates)
    for candidate in SILU, GELU_TANH, Gate(1.0, 0.0, limit), Gate(alpha, 0.0, limit, offset=1.0):
        torch_ops.gate(expected, gates, values, candidate)
        if torch.allclose(found, expected, rtol=1e-5, atol=1e-6):
            return candidate
    raise Unsupported(f"experts whose activation is neither SwiGLU, capped or not, nor GELU's tanh form ({path})")


class _Products(TorchFunctionMode):
    def __init__(self, after_product: AfterProduct) -> None:
        super().__init__()
        self._after_product = after_product
        self.count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _PRODUCTS:
            return result
        self.count += 1
        return self._after_product(args[0], args[1], result)


class WatchedRouter:
    """Stands for a router's forward pass, and runs it with `after_product` applied to its logits."""

    def __init__(self, path: str, module: nn.Module, after_product: AfterProduct) -> None:
        self._path = path
        self._module = weakref.ref(module)  # it holds this object, and a cycle would keep device memory
        self._after_product = after_product

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        module: Any = self._module()
        with _Products(self._after_product) as products:
            output = type(module).forward(module, *inputs, **options)
        if products.count != 1:
            raise Unsupported(f"a router that is not one matrix product ({self._path})")
        return output


def run_plainly(
    spec: ExpertsSpec,
    module: Any,
    readers: Readers,
    dtype: torch.dtype,
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Runs transformers' own code for the experts in float32, with one expert's weights in memory at a time."""
    placeholders = dict(module.named_parameters(recurse=False))
    fused = {name: readers[f"{spec.path}.{name}"]() for name in placeholders if f"{spec.path}.{name}" in readers}
    out = torch.zeros_like(x)
    for expert in top_k_index.unique().tolist():
        for name, placeholder in placeholders.items():
            if name in fused:
                own = fused[name][expert]
            else:
                own = torch.cat([readers[f"{spec.path}.{expert}.{part}.weight"]() for part in EXPERT_PARTS[name]])
            own = own.T if spec.transposed and own.ndim == 2 else own
            setattr(module, name, nn.Parameter(own.to(dtype).float().expand(placeholder.shape), requires_grad=False))
        rows, choices = (top_k_index == expert).nonzero().unbind(1)
        own_choices = top_k_index[rows, choices, None], top_k_weights[rows, choices, None]
        out[rows] += type(module).forward(module, x[rows], *own_choices)
    for name, placeholder in placeholders.items():
        setattr(module, name, placeholder)
    return out
