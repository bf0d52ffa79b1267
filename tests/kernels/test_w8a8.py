"""The integer products of `--quantization w8a8`: the torch bodies, and each instruction set with VNNI and without."""

import pytest
import torch

from polyrank.kernels import w8a8
from polyrank.kernels.cpu import CpuKernels, library, usable_instruction_sets
from polyrank.kernels.interface import EXPERT_ALIGN, SILU, ExpertMatrices, ExpertsLayer
from polyrank.kernels.reference import ReferenceKernels
from tests.kernels.test_cpu_kernels import RUNS, adapters_for
from tests.kernels.test_expert_kernels import random_routing
from tests.kernels.test_kernels import CPU, assert_near, exact, ints, noise, pooled

REFERENCE = ReferenceKernels(CPU, torch.bfloat16)
WITH_VNNI = [name for name in usable_instruction_sets() if library.uses_vnni(name)]
WITHOUT_VNNI = [name for name in usable_instruction_sets() if name in ("avx512", "avx2", "portable")]
BACK_ENDS = ["reference", *(f"{name} VNNI" for name in WITH_VNNI), *WITHOUT_VNNI]


@pytest.fixture(params=BACK_ENDS)
def kernels(request, monkeypatch):
    torch.manual_seed(0)
    name, *vnni = request.param.split()
    monkeypatch.setenv("POLYRANK_CPU_VNNI", "1" if vnni else "0")
    return REFERENCE if name == "reference" else CpuKernels(torch.bfloat16, name)


def rotated_back(values):
    return (values.float().unflatten(1, (-1, w8a8.ROTATION)) @ w8a8.rotated(torch.eye(w8a8.ROTATION)).T).flatten(1)


def product(kernels, x, weight, bias=None):
    out = torch.empty(len(x), weight.outputs)
    kernels.linear(out, x, weight, bias)
    return out


def relative_distance(actual, expected):
    """The largest among the rows."""
    return ((exact(actual) - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("rows", [1, 5, 29, 200])
def test_sums_are_exact_even_for_the_largest_codes(kernels, rows):
    x_codes = torch.randint(-127, 128, (rows, 192))
    x_codes[:, 7] = -127
    x_codes[0] = 127
    x = rotated_back(x_codes * 2.0 ** torch.randint(-9, 9, (rows, 1)))
    matrix = torch.randn(70, 192)
    matrix[:2] = rotated_back(torch.tensor([[1], [-1]]).expand(2, 192))  # each pair of codes would overflow 16 bits
    stored = w8a8.restored_rows(w8a8.quantised_weight(matrix), torch.arange(70))
    bias = torch.randn(70)
    out = product(kernels, x, kernels.pack_w8a8(matrix), bias)
    assert relative_distance(out, exact(x) @ exact(stored).T + exact(bias)) < 2e-6


@pytest.mark.parametrize(("outputs", "inputs"), [(37, 51), (200, 96), (70, 1100)])
def test_an_outlier_or_a_common_offset_costs_little_precision(kernels, outputs, inputs):
    x = torch.randn(14, inputs)
    x[:7, 3] = 50
    x[7:] += 3
    matrix = torch.randn(outputs, inputs)
    matrix[:, 3] = 0
    bare = exact(x) @ exact(matrix).T
    out = product(kernels, x, kernels.pack_w8a8(matrix))
    assert (exact(out) - bare).norm() < 0.015 * x.norm() * outputs**0.5
    assert relative_distance(out, exact(product(REFERENCE, x, REFERENCE.pack_w8a8(matrix)))) < 2e-3


def test_a_row_of_zeros_gives_zeros_and_one_that_is_not_finite_spoils_only_itself(kernels):
    x = torch.randn(4, 130)
    weight = kernels.pack_w8a8(torch.randn(40, 130))
    alone = product(kernels, x[3:], weight)
    x[0] = 0
    x[1, 129] = torch.nan
    x[2, 70] = torch.inf
    out = product(kernels, x, weight)
    assert not out[0].any()
    assert out[1:3].isnan().all()
    assert torch.equal(out[3:], alone)


def test_a_tied_embedding_is_read_from_the_head_s_codes(kernels):
    table = torch.randn(70, 100)
    ids = ints(kernels, [69, 0, 33, 32])
    out = torch.zeros(5, 100)
    kernels.embed(out[:4], kernels.pack_w8a8(table), ids, 3.0)
    assert_near(out[:4], 3 * exact(w8a8.restored_rows(w8a8.quantised_weight(table), ids)), torch.float32)
    assert relative_distance(out[:4], 3 * exact(table[ids])) < 0.015
    assert not out[4].any()


def test_adapters_read_the_input_that_was_not_quantised(kernels):
    inputs = 300
    widths = (160, 32, 41)
    layout, _, lora_weights = adapters_for(kernels, inputs, widths)
    rows = pooled(kernels, layout, lora_weights, RUNS, 99)
    x = noise(kernels, 88, inputs)
    weight = kernels.pack_w8a8(torch.randn(sum(widths), inputs))
    expected = product(kernels, x, weight)
    REFERENCE.lora(expected, x, rows, 0, widths)
    out = torch.empty_like(expected)
    kernels.adapted_linear(out, x, weight, None, rows, 0, widths)
    assert_near(out, exact(expected), torch.float32)


@pytest.mark.parametrize("rows", [2, 150])
def test_experts(kernels, rows):
    count = 5
    hidden = 72
    inner = 40
    shapes = (2 * inner, hidden), (hidden, inner)
    matrices = [torch.randn(count * (out + -out % EXPERT_ALIGN), size) / size**0.5 for out, size in shapes]
    x = torch.randn(rows, hidden)
    chosen, weights = random_routing(kernels, rows, count, 2, 0)

    def result(back_end, pack):
        stacks = [ExpertMatrices(pack(matrix), None, shape[0]) for matrix, shape in zip(matrices, shapes, strict=True)]
        out = torch.empty_like(x)
        back_end.experts(out, x, chosen, weights, ExpertsLayer(count, *stacks, SILU, 0), None)
        return out

    out = result(kernels, kernels.pack_w8a8)
    assert relative_distance(out, exact(result(REFERENCE, REFERENCE.pack_w8a8))) < 5e-3
    unquantised = result(REFERENCE, REFERENCE.pack)
    assert 1e-3 < (out - unquantised).norm() / unquantised.norm() < 0.03  # gate, up and down add over 1% each
