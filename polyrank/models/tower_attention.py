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


def bidirectional_attention(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Runs unmasked attention on [sequences, heads, tokens, size] through the paged kernels.

    Each sequence, such as a tile of an image, gets pages of its own. Its horizon is its length, so that every token
    sees every other.
    """
    sequences, head_count, tokens, size = query.shape
    tile_rows = kernels.attention_tile_rows(Heads(1, 1, size))
    heads = Heads(head_count, head_count, size)
    sequence_pages = ceil_div(tokens, PAGE_TOKENS)
    total_pages = sequences * sequence_pages
    qkv = torch.cat([tensor.transpose(1, 2) for tensor in (query, key, value)], dim=2).view(sequences * tokens, -1)
    if scale is not None and scale != size**-0.5:
        qkv[:, : head_count * size] *= scale * size**0.5
    tiles = [
        (sequence * tokens + start, min(tile_rows, tokens - start), start, sequence * sequence_pages, tokens)
        for sequence in range(sequences)
        for start in range(0, tokens, tile_rows)
    ]
    slots = torch.arange(total_pages * PAGE_TOKENS).view(sequences, -1)[:, :tokens].flatten()
    rows = PagedRows(
        slots=slots.to(query.device, torch.int32),
        tiles=torch.tensor(tiles).to(query.device, torch.int32),
        pages=torch.arange(total_pages).to(query.device, torch.int32),
        tile_rows=tile_rows,
    )
    cache = query.new_empty((total_pages, *kernels.kv_page_shape(heads)), dtype=kernels.dtype)
    out = query.new_empty(sequences * tokens, head_count * size)
    kernels.rotate_and_store(qkv, cache, rows, heads, qkv.new_empty(len(qkv), 0), ())
    kernels.attention(out, qkv, cache, rows, heads, tokens)
    return out.view(sequences, tokens, head_count, size).transpose(1, 2)


class OwnAttention(TorchFunctionMode):
    """A context that sends attention with no mask to `kernels`. Anything else stays with torch."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and len(args) == 3:
            plain = kwargs.get("attn_mask") is None and not kwargs.get("is_causal") and not kwargs.get("dropout_p")
            shape = args[0].shape
            if plain and shape == args[1].shape == args[2].shape and len(shape) == 4 and shape[3] % 2 == 0:
                return bidirectional_attention(self._kernels, args[0], args[1], args[2], kwargs.get("scale"))
        return func(*args, **kwargs)


def tower_attention(kernels: Kernels) -> AbstractContextManager[object]:
    """Returns the context in which a tower or a projector runs."""
    if kernels.attends_for_towers:
        return OwnAttention(kernels)
    if kernels.device.type == "cuda":
        return sdpa_kernel(_WITHOUT_CUDNN)
    return nullcontext()
