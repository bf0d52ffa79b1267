"""The kernels of recurrent layers in plain torch, in float32. `Kernels` gives their formulas."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import Convolution, DeltaRule, RecurrentRows

_LENGTH_EPS = 1e-6


def convolve(out: Tensor, x: Tensor, state: Tensor, rows: RecurrentRows, convolution: Convolution) -> None:
    """A sequence's state is [taps - 1, channels], the oldest input first."""
    taps, channels = convolution.weight.shape
    for span, own_state in _spans(rows, state):
        columns = x[span].float().split(channels, dim=1)
        inputs = columns[0] * columns[2] if convolution.gated else columns[0]
        history = torch.cat([own_state.view(taps - 1, channels), inputs])
        result = (history.unfold(0, taps, 1) * convolution.weight.T).sum(-1)
        if convolution.bias is not None:
            result += convolution.bias
        out[span] = result * columns[1] if convolution.gated else functional.silu(result)
        own_state.copy_(history[len(inputs) :].flatten())


def delta_rule(out: Tensor, qkv: Tensor, gates: Tensor, state: Tensor, rows: RecurrentRows, rule: DeltaRule) -> None:
    """A sequence's state is [value heads, key size, value size]."""
    key_width = rule.key_heads * rule.key_size
    for span, own_state in _spans(rows, state):
        q, k, v = qkv[span].float().split([key_width, key_width, rule.value_heads * rule.value_size], dim=1)
        queries = _unit_heads(q, rule) * rule.key_size**-0.5
        keys = _unit_heads(k, rule)
        values = v.unflatten(1, (rule.value_heads, 1, rule.value_size))
        b, a = gates[span].float().chunk(2, dim=1)
        strengths = b.sigmoid()[..., None, None]
        decays = (rule.decay_rates * functional.softplus(a + rule.decay_bias)).exp()[..., None, None]
        memory = own_state.view(rule.value_heads, rule.key_size, rule.value_size)
        for token, row in enumerate(range(span.start, span.stop)):
            memory *= decays[token]
            memory += keys[token].mT * strengths[token] * (values[token] - keys[token] @ memory)
            out[row] = (queries[token] @ memory).flatten()


def _unit_heads(x: Tensor, rule: DeltaRule) -> Tensor:
    """Returns [tokens, value heads, 1, key size]."""
    heads: Tensor = x.unflatten(1, (rule.key_heads, 1, rule.key_size))
    heads = heads * (heads.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt()
    return heads.repeat_interleave(rule.value_heads // rule.key_heads, dim=1)


def _spans(rows: RecurrentRows, state: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for first_row, count, batch_slot, position in rows.spans.tolist():
        if count:
            if not position:
                state[batch_slot] = 0
            yield slice(first_row, first_row + count), state[batch_slot]
