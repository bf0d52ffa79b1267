"""Routing and experts on the C++ and Triton back ends, against their torch bodies."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from polyrank.kernels.interface import (
    EXPERT_ALIGN,
    EXPERT_TARGETS,
    GELU_TANH,
    SILU,
    ExpertMatrices,
    ExpertsLayer,
    Gate,
    Quantised,
    ceil_div,
)
from polyrank.kernels.reference import ReferenceKernels
from polyrank.lora.layout import Layout
from polyrank.lora.targets import DECODER, Target
from polyrank.lora.weights import LoraWeights, ModuleWeights
from tests.kernels.test_kernels import assert_near, exact, ints, noise, pooled

GPT_OSS = Gate(1.702, 0.0, limit=1.5, offset=1.0)  # with a limit that these inputs reach
FIRST_TARGET = 1


def reference_of(kernels):
    return ReferenceKernels(kernels.device, kernels.dtype)


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")  # the interpreter, about NaN
@pytest.mark.parametrize(
    ("experts", "choices", "renormalise", "shared", "scaled"),
    [(5, 2, True, 0, False), (70, 8, False, 1, True), (4, 4, True, 1, True)],
)
def test_routing(tuned, experts, choices, renormalise, shared, scaled):
    logits = noise(tuned, 10, experts + shared) * 4
    logits[1] = 0.5  # ties
    logits[2, :-2] = -torch.inf
    logits[3] += 200
    logits[7, 1] = torch.nan
    logits[8] = torch.nan
    logits[9] = -torch.inf
    scales = noise(tuned, experts, dtype=torch.float32) if scaled else None
    results = []
    for back_end in tuned, reference_of(tuned):
        chosen = ints(tuned, [[-1] * choices] * 11)
        weights = torch.zeros(11, choices + shared, device=tuned.device)
        back_end.route(chosen[:10], weights[:10], logits, renormalise, scales)
        results.append((chosen, weights))
    (chosen, weights), (expected_chosen, expected_weights) = results
    sound = [*range(7), 10]
    assert torch.equal(chosen[sound], expected_chosen[sound])
    assert_near(weights[sound], exact(expected_weights[sound]), torch.float32)
    for row in chosen[7:10].tolist():
        assert len(set(row) & set(range(experts))) == choices
    assert weights[8].isnan().all()


def random_matrix(form, outputs, inputs):
    """Every type holds its values exactly. A product's outputs are about as large as its inputs."""
    size = 2.0 ** -round(torch.tensor(inputs).log2().item() / 2)
    if form == "16-bit":
        return torch.randint(-127, 128, (outputs, inputs)) * size / 64
    group = {"int8": inputs, "FP8": 64, "4-bit": 64, "MXFP4": 32}[form]
    groups = outputs, ceil_div(inputs, group)
    scales = 2.0 ** torch.randint(-1, 2, groups) * size
    nibbles = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    if form == "MXFP4":
        return Quantised(nibbles, (scales.log2() + 125).to(torch.uint8), None, group)
    if form == "4-bit":
        return Quantised(nibbles, scales / 8, torch.randint(16, groups, dtype=torch.uint8), group)
    codes = torch.randint(-127, 128, (outputs, inputs)).to(torch.int8 if form == "int8" else torch.float8_e4m3fn)
    return Quantised(codes, scales / 128, None, group)


def layers_for(back_ends, form, count, hidden, inner, activation, biased):
    """The same random experts, packed by each back end."""
    projections = []
    for outputs, inputs in (2 * inner, hidden), (hidden, inner):
        matrix = random_matrix(form, count * (outputs + -outputs % EXPERT_ALIGN), inputs)
        bias = noise(back_ends[0], count, outputs) if biased else None
        weights = [each.pack(matrix) if form == "16-bit" else each.pack_quantised(matrix) for each in back_ends]
        projections.append([ExpertMatrices(weight, bias, outputs) for weight in weights])
    return [ExpertsLayer(count, *own, activation, FIRST_TARGET) for own in zip(*projections, strict=True)]


def random_routing(kernels, rows, count, choices, shared):
    """Nobody chooses expert 1, and nearly everybody chooses the last."""
    scores = torch.rand(rows, count)
    scores[:, 1] = -1
    scores[:, -1] += 0.7
    chosen = scores.topk(choices).indices.to(kernels.device, torch.int32)
    return chosen, torch.rand(rows, choices + shared, device=kernels.device)


def assert_same_experts(tuned, layers, x, chosen, weights, rows):
    out = noise(tuned, len(x) + 1, x.shape[1])
    expected = out.to(torch.float32, copy=True)
    if weights.shape == chosen.shape:
        out[:-1] = torch.nan
    reference_of(tuned).experts(expected[:-1], x.float(), chosen, weights, layers[1], rows)
    tuned.experts(out[:-1], x, chosen, weights, layers[0], rows)
    assert_near(out, exact(expected), tuned.dtype)
    assert torch.equal(out[-1].float(), expected[-1])


@pytest.mark.parametrize(
    ("form", "rows", "hidden", "inner", "activation", "biased", "shared"),
    [
        ("16-bit", 1, 136, 40, SILU, False, 0),
        ("16-bit", 75, 40, 21, GELU_TANH, True, 1),
        ("int8", 19, 72, 24, SILU, False, 1),
        ("FP8", 3, 136, 32, SILU, False, 0),
        ("4-bit", 3, 72, 32, SILU, True, 0),
        ("MXFP4", 5, 96, 32, GPT_OSS, True, 0),
    ],
)
def test_experts(tuned, form, rows, hidden, inner, activation, biased, shared):
    layers = layers_for([tuned, reference_of(tuned)], form, 4, hidden, inner, activation, biased)
    assert_same_experts(tuned, layers, noise(tuned, rows, hidden), *random_routing(tuned, rows, 4, 2, shared), None)


def test_mxfp4_stays_four_bits_and_every_code_is_exact(tuned):
    codes = (torch.arange(32 * 128).view(32, 128) // 3 % 16).to(torch.uint8)
    matrix = Quantised(codes, torch.randint(118, 135, (32, 4), dtype=torch.uint8), None, 32)
    weight = tuned.pack_quantised(matrix)
    assert weight.nbytes == 32 * (128 // 2 + 4)
    for tuned.most_fused_rows in 0, 128:
        out = noise(tuned, 128, 32)
        tuned.linear(out, torch.eye(128).to(out), weight, None)
        assert torch.equal(exact(out).T, exact(matrix.dequantised()))


def expert_adapters(kernels, count, hidden, inner):
    """Returns a layout, and adapters of every form. The last one leaves the experts alone."""
    shapes = dict(zip(EXPERT_TARGETS, [(hidden, 2 * inner), *[(hidden, inner)] * 2, (inner, hidden)], strict=True))
    targets = [Target(name, DECODER, *shape, kind="experts", experts=count) for name, shape in shapes.items()]

    def update(name, rank, a_copies=count, b_copies=count):
        inputs, outputs = shapes[name]
        a = noise(kernels, a_copies, rank, inputs).cpu()
        return {name: ModuleWeights(a, noise(kernels, b_copies, outputs, rank).cpu(), (rank * inputs) ** -0.5 / 2)}

    adapters = [
        update("gate_up_proj", 5) | update("down_proj", 17),
        update("gate_proj", 3) | update("up_proj", 33),
        update("gate_up_proj", 2, a_copies=1) | update("down_proj", 1, b_copies=1),
        update("down_proj", 16),
        {"other": ModuleWeights(torch.ones(1, 16), torch.ones(16, 1))},
    ]
    return Layout([Target("other", DECODER, 16, 16), *targets], kernels.dtype), list(map(LoraWeights, adapters))


STACK = (1, 0.5), (4, 1.0), (0, -1.0), (2, 2.0)
# One row for most adapters, as in a decode step. Two neighbours differ only in their factors, and two in nothing.
DECODING = [(0, 1, ((0, 1.0),)), (1, 1, ((0, 3.0),)), (3, 1, ((1, 1.0),)), (4, 1, ((4, 1.0),)), (5, 1, STACK)]
DECODING += [(6, 2, ((3, 1.0),)), (9, 1, ((3, 1.0),))]
PREFILL = [(2, 70, ((0, 1.0),)), (72, 3, ((1, 1.0),))]


@pytest.mark.parametrize(
    ("form", "runs", "rows"), [("16-bit", DECODING, 11), ("int8", PREFILL, 76)], ids=["decode", "prefill"]
)
def test_experts_with_different_adapters_in_one_batch(tuned, form, runs, rows):
    count, hidden, inner = 4, 40, 24
    layers = layers_for([tuned, reference_of(tuned)], form, count, hidden, inner, GPT_OSS, biased=True)
    adapters = pooled(tuned, *expert_adapters(tuned, count, hidden, inner), runs, max(run[1] for run in runs))
    routing = random_routing(tuned, rows, count, 2, shared=1)
    assert_same_experts(tuned, layers, noise(tuned, rows, hidden), *routing, adapters)


def test_experts_wider_than_a_block_of_columns(tuned):
    count, hidden, inner = 3, 272, 264
    layers = layers_for([tuned, reference_of(tuned)], "16-bit", count, hidden, inner, SILU, biased=False)
    layout, adapters = expert_adapters(tuned, count, hidden, inner)
    updates = adapters[0].updates | adapters[1].updates
    narrow = {name: dataclasses.replace(each, a=each.a[:, :2], b=each.b[..., :2]) for name, each in updates.items()}
    rows = pooled(tuned, layout, [LoraWeights(narrow)], [(0, 2, ((0, 1.0),))], 1)
    weights = torch.ones(2, 1, device=tuned.device)
    assert_same_experts(tuned, layers, noise(tuned, 2, hidden), ints(tuned, [[2], [2]]), weights, rows)


def test_a_row_that_is_not_finite_spoils_no_other(tuned):
    """A graph's padding rows may hold anything."""
    layer, _ = layers_for([tuned, tuned], "16-bit", 3, 32, 16, SILU, biased=False)
    rows = pooled(tuned, *expert_adapters(tuned, 3, 32, 16), [(0, 3, ((2, 1.0),))], 1)
    x = functional.pad(noise(tuned, 2, 32), (0, 0, 1, 0), value=torch.nan)
    out = noise(tuned, 3, 32)
    tuned.experts(out, x, ints(tuned, [[0]] * 3), torch.ones(3, 1, device=tuned.device), layer, rows)
    assert out.isfinite().all(1).tolist() == [False, True, True]
