"""What only the CPU back end does: SGMV fused with the base product, quantised panels, and the towers' attention."""

import pytest
import torch
from torch.nn import functional

from polyrank.kernels.base import Kernels
from polyrank.kernels.cpu import CpuKernels, usable_instruction_sets
from polyrank.kernels.interface import GELU_TANH, Quantised
from polyrank.lora.layout import Layout
from polyrank.lora.targets import DECODER, Target
from polyrank.lora.weights import LoraWeights
from polyrank.models.tower_attention import OwnAttention
from tests.kernels.test_kernels import applied, assert_near, exact, noise, pooled, random_update, with_types

STACK = (3, 0.5), (0, -1.0), (2, 1.0), (1, 2.0)
RUNS = [
    (0, 1, ((0, 1.0),)),
    (1, 70, ((1, 1.0),)),
    (74, 2, ((2, 1.0),)),
    (76, 7, STACK),
    (83, 3, ((4, 1.0),)),
    (87, 1, STACK),
]


@pytest.fixture(params=with_types(usable_instruction_sets()), ids="-".join)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(getattr(torch, request.param[1]), request.param[0])


def adapters_for(kernels, inputs, widths):
    layout = Layout([Target(str(at), DECODER, inputs, width) for at, width in enumerate(widths)], kernels.dtype)
    ranks = [(1, 5, 16), (17, 0, 8), (0, 3, 0), (130, 48, 64), (512, 2, 0)]  # by adapter and slice
    vectors = [("bias", "gain", "shift"), (), ("shift",), ("bias",), ()]
    adapters = [
        [random_update(kernels, rank, inputs, width, own) for rank, width in zip(each, widths, strict=False)]
        for each, own in zip(ranks, vectors, strict=True)
    ]
    return layout, adapters, [LoraWeights({str(at): each for at, each in enumerate(updates)}) for updates in adapters]


@pytest.mark.parametrize(("inputs", "widths"), [(300, (160, 32, 41)), (70, (150, 150)), (48, (1100,))])
def test_the_fused_product_mixes_ranks_vectors_and_stacks(kernels, inputs, widths):
    layout, adapters, changes = adapters_for(kernels, inputs, widths)
    x, weight, bias = noise(kernels, 88, inputs), noise(kernels, sum(widths), inputs), noise(kernels, sum(widths))
    expected = exact(x) @ exact(weight).T + exact(bias)
    for first, count, stack in RUNS:
        for slot, factor in stack:
            for update, columns in zip(adapters[slot], expected[first : first + count].split(widths, 1), strict=True):
                columns.copy_(applied(update, factor, columns, exact(x)[first : first + count]))
    out = torch.zeros(89, sum(widths))
    kernels.adapted_linear(
        out[:88], x, kernels.pack(weight), bias, pooled(kernels, layout, changes, RUNS, 99), 0, widths
    )
    assert_near(out[:88], expected, out.dtype)
    assert not out[88].any()


@pytest.mark.parametrize("widths", [(96, 96), (192,), (40, 40)])
@pytest.mark.parametrize("packing", ["pack", "pack_w8a8"])
def test_a_product_with_its_activation_fused_in_equals_the_two_apart(kernels, widths, packing):
    layout, _, changes = adapters_for(kernels, 70, widths)
    x = noise(kernels, 88, 70)
    weight = getattr(kernels, packing)(noise(kernels, sum(widths), 70) / 8)
    bias = noise(kernels, sum(widths))
    for rows in None, pooled(kernels, layout, changes, RUNS, 99):
        projected = torch.empty(88, sum(widths))
        fused = torch.zeros(89, sum(widths) // 2)
        apart = fused.clone()
        kernels.gated_linear(fused[:88], projected, x, weight, bias, rows, 0, widths, GELU_TANH)
        Kernels.gated_linear(kernels, apart[:88], projected, x, weight, bias, rows, 0, widths, GELU_TANH)
        assert_near(fused, exact(apart), torch.float32)


def test_a_row_s_result_does_not_depend_on_its_batch(kernels):
    inputs, widths = 200, (64, 32, 40)
    layout, _, changes = adapters_for(kernels, inputs, widths)
    x, weight = torch.randn(31, inputs), kernels.pack(noise(kernels, sum(widths), inputs))

    def last_row(rows):
        out, adapters = torch.empty(rows, sum(widths)), pooled(kernels, layout, changes, [(0, rows, STACK)], rows)
        kernels.adapted_linear(out, x[-rows:], weight, None, adapters, 0, widths)
        return out[-1]

    assert all(torch.equal(last_row(rows), last_row(1)) for rows in (3, 4, 13, 31))


def random_quantised(codes, outputs, inputs, group):
    """Scales are powers of two, so that every type holds the widened weights exactly."""
    groups = outputs, -(-inputs // group)
    bits = torch.randint(16 if codes == torch.uint8 else 256, (outputs, inputs), dtype=torch.uint8)
    bits[(bits % 128 == 127) & (codes == torch.float8_e4m3fn)] = 0  # NaN
    zeros = torch.randint(16, groups, dtype=torch.uint8) if codes == torch.uint8 else None
    return Quantised(bits.view(codes), 2.0 ** torch.randint(-3, 2, groups), zeros, group)


@pytest.mark.parametrize("codes", [torch.int8, torch.float8_e4m3fn, torch.uint8], ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"), [(70, 200, 64), (37, 51, 51), (64, 256, 32), (20, 600, 256), (20, 300, 96)]
)
def test_quantised_products(kernels, codes, outputs, inputs, group):
    weight = random_quantised(codes, outputs, inputs, group)
    packed, bias = kernels.pack_quantised(weight), noise(kernels, outputs)
    if inputs == 256:
        assert packed.data.nbytes == outputs * inputs // (2 if codes == torch.uint8 else 1)
    for rows in 1, 2, 4, 5, 29, 36, 37:
        x = (noise(kernels, rows, inputs) * 1024).round() / 1024  # which 16-bit integers hold exactly too
        out = torch.empty(rows, outputs)
        kernels.linear(out, x, packed, bias)
        assert_near(out, exact(x) @ exact(weight.dequantised()).T + exact(bias), out.dtype)
    out = torch.empty(inputs, outputs)
    kernels.linear(out, torch.eye(inputs), packed, None)
    assert torch.equal(out.T, weight.dequantised())


@pytest.mark.parametrize("instruction_set", sorted(set(usable_instruction_sets()) - {"amx", "portable"}))
def test_rows_rounded_to_integers_keep_15_bits_of_each_run(instruction_set):
    torch.manual_seed(0)
    kernels = CpuKernels(torch.bfloat16, instruction_set)
    inputs = 1024
    codes = torch.cat([torch.eye(inputs), torch.full((1, inputs), -128)]).to(torch.int8)
    weight = kernels.pack_quantised(Quantised(codes, torch.ones(inputs + 1, 1), None, inputs))
    x = torch.randn(7, inputs)
    x[0, 5] = 1e6  # costs only its own run any precision
    x[1] = 2 - 2**-16  # must neither round out of range nor overflow the sum
    x[2] = 0
    x[3] *= 1e-30
    x[5, 900] = torch.inf
    x[6, 0] = torch.nan
    out = torch.empty(7, inputs + 1)
    kernels.linear(out, x, weight, None)
    runs = x[:5].view(5, -1, 128)
    errors = (out[:5, :inputs].view_as(runs) - runs).abs().amax(2)
    assert (errors <= 1.001 * 2**-15 * runs.abs().amax(2)).all()
    assert errors[4].all()
    assert out[1, inputs] == -128 * 2 * inputs
    assert out[5:].isnan().all()


@pytest.mark.parametrize(("shape", "scale"), [((2, 3, 37, 72), None), ((1, 2, 130, 16), 0.1)])
def test_a_tower_s_attention(kernels, shape, scale, monkeypatch):
    q, k, v = (noise(kernels, *shape) for _ in range(3))
    calls, attention, mask = [], kernels.attention, torch.rand(shape[2], shape[2]) < 0.9
    monkeypatch.setattr(kernels, "attention", lambda *arguments: calls.append(attention(*arguments)))
    for options in {}, {"attn_mask": mask}, {"is_causal": True}:
        with OwnAttention(kernels):
            out = functional.scaled_dot_product_attention(q, k, v, scale=scale, **options)
        assert_near(
            out, functional.scaled_dot_product_attention(*map(exact, (q, k, v)), scale=scale, **options), kernels.dtype
        )
    assert len(calls) == 1


@pytest.mark.parametrize("outputs", [(96, 192, 96), (101, 7), (96, 5, 200, 7), (3,)])
@pytest.mark.parametrize("inputs", [64, 35])
def test_stacked_matrices_keep_their_rows_wherever_a_panel_ends(kernels, outputs, inputs):
    matrices = [torch.randn(count, inputs).to(kernels.dtype) for count in outputs]
    matrices[0] = matrices[0].T.contiguous().T
    rows = torch.empty(sum(outputs), inputs)
    kernels.embed(rows, kernels.pack_stacked(matrices), torch.arange(len(rows), dtype=torch.int32))
    assert torch.equal(rows, torch.cat(matrices).float())
