"""The kernels of a mixture of experts in plain torch, in float32. `Kernels` gives their formulas."""

from dataclasses import replace

import torch
from torch import Tensor

from polyrank.kernels import torch_ops
from polyrank.kernels.interface import EXPERT_TARGETS, ExpertMatrices, ExpertsLayer, LoraRows


def route(chosen: Tensor, weights: Tensor, logits: Tensor, renormalise: bool, expert_scales: Tensor | None) -> None:
    choices = chosen.shape[1]
    shared = weights.shape[1] - choices
    scores = logits[:, : logits.shape[1] - shared].float()
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :choices]  # a tie goes to the earlier expert
    shares = scores.gather(1, best).softmax(1) if renormalise else scores.softmax(1).gather(1, best)
    chosen.copy_(best)
    weights[:, :choices] = shares if expert_scales is None else shares * expert_scales[best]
    if shared:
        weights[:, choices] = logits[:, -1].float().sigmoid()


def experts(
    out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, layer: ExpertsLayer, rows: LoraRows | None
) -> None:
    has_shared = weights.shape[1] > chosen.shape[1]
    total = out.float() * weights[:, -1:] if has_shared else torch.zeros_like(out, dtype=torch.float32)
    entries = {
        name: list(torch_ops.adapter_entries(rows, target)) if rows else []
        for target, name in enumerate(EXPERT_TARGETS, layer.first_target)
    }

    def adapt(outputs: Tensor, inputs: Tensor, name: str, expert: int, own_rows: Tensor) -> None:
        for tile, entry in entries[name]:
            if entry.fields["rank"]:
                within = (tile.start <= own_rows) & (own_rows < tile.stop)
                low_rank = inputs[within] @ entry.of_expert("a", expert, inputs.shape[1]).T
                outputs[within] += entry.scale * low_rank @ entry.of_expert("b", expert, outputs.shape[1])

    for expert in chosen.unique().tolist():
        own_rows, choices = (chosen == expert).nonzero().unbind(1)
        inputs = x[own_rows].float()
        gate_up = _project(inputs, layer.gate_up, expert)
        gates, values = gate_up.chunk(2, dim=1)
        for name, outputs in ("gate_up_proj", gate_up), ("gate_proj", gates), ("up_proj", values):
            adapt(outputs, inputs, name, expert, own_rows)
        gated = torch.empty_like(gates)
        torch_ops.gate(gated, gates, values, layer.activation)
        result = _project(gated, layer.down, expert)
        adapt(result, gated, "down_proj", expert, own_rows)
        total[own_rows] += weights[own_rows, choices, None] * result
    out.copy_(total)


def _project(x: Tensor, matrices: ExpertMatrices, expert: int) -> Tensor:
    own = slice(expert * matrices.stride, expert * matrices.stride + matrices.outputs)
    stack = matrices.weight
    weight = replace(
        stack,
        data=stack.data[own],
        scales=None if stack.scales is None else stack.scales[own],
        zeros=None if stack.zeros is None else stack.zeros[own],
    )
    out = x.new_empty(len(x), matrices.outputs)
    torch_ops.linear(out, x, weight, None if matrices.bias is None else matrices.bias[expert])
    return out
