"""Attention within a window on both sides of each token, over a flat batch of whole prompts."""

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_BLOCK = 16


def local_attention(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, window: int, scale: float) -> Tensor:
    """Takes [1, heads, rows, size] and returns [1, rows, heads, size].

    A token sees those of its prompt that are less than `window` positions away. Rows go in blocks, each against the
    keys that lie within reach of it, so the work grows with the rows times the window.
    """
    rows = query.shape[2]
    reach = min(window, rows) - 1
    block = max(reach, _LEAST_BLOCK)
    padding = -rows % block
    span = block + 2 * reach
    group = query.shape[1] // key.shape[1]

    def around_blocks(x: Tensor) -> Tensor:
        padded = functional.pad(x[0].repeat_interleave(group, dim=0), (0, 0, reach, reach + padding))
        return padded.unfold(1, span, block).permute(1, 0, 3, 2)

    device = query.device
    prompts = torch.arange(rows, device=device) - positions  # each is named by its first row
    prompts = functional.pad(prompts, (reach, reach + padding), value=-1).unfold(0, span, block)
    distances = torch.arange(span, device=device) - torch.arange(reach, reach + block, device=device)[:, None]
    visible = (prompts[:, reach : reach + block, None] == prompts[:, None]) & (distances.abs() <= reach)

    # Masking alone would let one prompt's NaN or overflow spread to its neighbours. So such a row's key and value
    # count as zeros, and its own output is NaN, which the next layer with full attention spreads within its prompt.
    is_sane = torch.cat([key, value], dim=1).abs().amax(dim=(1, 3), keepdim=True) < torch.finfo(key.dtype).max ** 0.75
    queries = functional.pad(query[0], (0, 0, 0, padding)).unflatten(1, (-1, block)).transpose(0, 1)
    keys = around_blocks(key.where(is_sane, 0))
    values = around_blocks(value.where(is_sane, 0))
    out = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=visible[:, None], scale=scale)
    return out.transpose(1, 2).flatten(0, 1)[None, :rows].where(is_sane.transpose(1, 2), torch.nan)
