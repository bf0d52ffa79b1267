"""Launches the kernels of recurrent layers.

The states' stride is no constant, so the self-check's few layers compile the same kernels as the whole model.
"""

import torch
from torch import Tensor

from polyrank.kernels.interface import Convolution, DeltaRule, RecurrentRows, ceil_div, power_of_two
from polyrank.kernels.triton import convolution as convolution_kernels
from polyrank.kernels.triton import delta_rule
from polyrank.kernels.triton.launch.base import Launcher
from polyrank.kernels.triton.tiling import LEAST_TILE

_BLOCK_SPANS = 64  # searched at once
_CONVOLUTION_ROWS = 16
_CONVOLUTION_COLUMNS = 256
_SHORT_SPAN = 4  # rows; a span of more is computed by chunks, unless the step is only decoding
_STATE_COLUMNS = 32  # one cache line of each row of a state


class RecurrentLauncher(Launcher):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.chunks_long_spans = dtype != torch.float32  # without tensor cores, chunks only add arithmetic

    def convolve(self, out: Tensor, x: Tensor, state: Tensor, rows: RecurrentRows, convolution: Convolution) -> None:
        taps, channels = convolution.weight.shape
        self.launch(
            convolution_kernels.convolve,
            (len(rows.spans) + ceil_div(len(x), _CONVOLUTION_ROWS), ceil_div(channels, _CONVOLUTION_COLUMNS)),
            out,
            x,
            state,
            rows.spans,
            convolution.weight,
            convolution.bias,
            len(rows.spans),
            state.stride(0),
            CHANNELS=channels,
            TAPS=taps,
            GATED=int(convolution.gated),
            X_STRIDE=x.shape[1],
            FIRST_ROWS=power_of_two(taps),
            ROWS=_CONVOLUTION_ROWS,
            COLUMNS=_CONVOLUTION_COLUMNS,
            BLOCK_SPANS=_BLOCK_SPANS,
            num_warps=8,
        )

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, state: Tensor, rows: RecurrentRows, rule: DeltaRule
    ) -> None:
        spans = rows.spans
        decay = rule.decay_rates, rule.decay_bias
        shape = {
            "KEY_HEADS": rule.key_heads,
            "KEY_SIZE": rule.key_size,
            "HEADS": rule.value_heads,
            "VALUE_SIZE": rule.value_size,
            "BLOCK_KEYS": max(LEAST_TILE, power_of_two(rule.key_size)),
        }
        by_state = {"COLUMNS": _STATE_COLUMNS, **shape}
        grid = ceil_div(rule.value_size, _STATE_COLUMNS), rule.value_heads, len(spans)
        chunked = self.chunks_long_spans and not rows.decoding
        longest = _SHORT_SPAN if chunked else len(qkv)
        stride = state.stride(0)
        self.launch(delta_rule.step_tokens, grid, out, qkv, gates, state, spans, *decay, longest, stride, **by_state)
        if not chunked:
            return

        # Inverting a chunk of 64 would spill registers with other tensor cores, or at the precision that float16 needs.
        log_chunk = 6 if self.is_hopper and self.dtype == torch.bfloat16 else 5
        chunking = {"SHORT": _SHORT_SPAN, "LOG_CHUNK": log_chunk}
        most_chunks = (len(qkv) >> log_chunk) + min(len(spans), ceil_div(len(qkv), _SHORT_SPAN))
        matrices = self._scratch(len(qkv), rule.value_heads, 2, 1 << log_chunk)
        factors = self._scratch(len(qkv), rule.value_heads, delta_rule.FACTORS.value, dtype=torch.float32)
        self.launch(
            delta_rule.prepare_chunks,
            (most_chunks, rule.value_heads),
            matrices,
            factors,
            qkv,
            gates,
            spans,
            *decay,
            len(spans),
            BLOCK_SPANS=_BLOCK_SPANS,
            num_warps=8,  # fewer would spill
            **chunking,
            **shape,
        )
        self.launch(
            delta_rule.scan_chunks,
            grid,
            out,
            matrices,
            factors,
            qkv,
            state,
            spans,
            stride,
            num_stages=2,
            **chunking,
            **by_state,
        )
