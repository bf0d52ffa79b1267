"""Chooses the kernels for the attention inside transformers' towers, whatever the family."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import PAGE_TOKENS, Heads, PagedRows, ceil_div

# cuDNN's attention builds a plan for each new shape, which stalls every stream, and images hardly ever repeat one.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_both_ways(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """On [pieces, heads, tokens, size]. Each piece is a sequence with pages of its own, all within the horizon."""
    (pieces, count, tokens, size), height = query.shape, kernels.attention_tile_rows(Heads(1, 1, query.shape[3]))
    heads, pages = Heads(count, count, size), ceil_div(tokens, PAGE_TOKENS)
    qkv = torch.cat([each.transpose(1, 2) for each in (query, key, value)], dim=2).view(pieces * tokens, -1)
    if scale is not None and scale != size**-0.5:
        qkv[:, : count * size] *= scale * size**0.5
    tiles = [
        (piece * tokens + at, min(height, tokens - at), at, piece * pages, tokens)
        for piece in range(pieces)
        for at in range(0, tokens, height)
    ]
    slots = torch.arange(pieces * pages * PAGE_TOKENS).view(pieces, -1)[:, :tokens].flatten()
    tables = (each.to(query.device, torch.int32) for each in (slots, torch.tensor(tiles), torch.arange(pieces * pages)))
    rows = PagedRows(next(tables), next(tables), next(tables), height)
    cache = query.new_empty((pieces * pages, *kernels.kv_page_shape(heads)), dtype=kernels.dtype)
    out = query.new_empty(pieces * tokens, count * size)
    kernels.rotate_and_store(qkv, cache, rows, heads, qkv.new_empty(len(qkv), 0), ())
    kernels.attention(out, qkv, cache, rows, heads, tokens)
    return out.view(pieces, tokens, count, size).transpose(1, 2)


class OwnAttention(TorchFunctionMode):
    """Within it, attention with no mask goes to `kernels`. Anything else stays with torch."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and len(args) == 3:
            plain = kwargs.get("attn_mask") is None and not kwargs.get("is_causal") and not kwargs.get("dropout_p")
            shape = args[0].shape
            if plain and shape == args[1].shape == args[2].shape and len(shape) == 4 and shape[3] % 2 == 0:
                return attend_both_ways(self._kernels, args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def tower_attention(kernels: Kernels) -> AbstractContextManager[object]:
    """The context in which a tower or a projector runs."""
    if kernels.attends_for_towers:
        return OwnAttention(kernels)
    if kernels.device.type == "cuda":
        return sdpa_kernel(_WITHOUT_CUDNN)
    return nullcontext()
