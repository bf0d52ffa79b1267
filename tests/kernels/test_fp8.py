"""The Triton kernels that write and read FP8, against torch's own conversions."""

import math

import pytest
import torch

from polyrank import ConfigError
from polyrank.kernels.fp8 import rounded_rows
from polyrank.kernels.interface import FP8, NO_WINDOW, PAGE_TOKENS, Heads, Norm, PagedRows
from tests.kernels.test_kernels import assert_near, exact, ints, noise
from tests.kernels.test_triton_kernels import attention_case, random_quantised, splits_by_row

pytest.importorskip("triton")

from polyrank.kernels.triton.comparison import compared

FINITE = torch.arange(127, dtype=torch.uint8).view(FP8).float()


def test_storing_rounds_to_the_nearest_and_saturates(triton):
    """Every value, every tie and its neighbours, and what is too large."""
    kernels = triton(torch.float32)
    ties = (FINITE[1:] + FINITE[:-1]) / 2
    beyond = torch.tensor([449, 465, 1e30, torch.inf, torch.nan, 1e-30, 1e-40])
    values = torch.cat([FINITE, ties, ties.nextafter(FINITE[1:]), ties.nextafter(FINITE[:-1]), beyond])
    values = torch.stack([values, -values]).to(kernels.device)
    heads = Heads(1, 1, values.shape[1])
    cache = torch.zeros(1, *kernels.kv_page_shape(heads), dtype=FP8, device=kernels.device)
    scales = torch.tensor([[0.25, 8]], device=kernels.device)
    qkv = torch.cat([values, values / 4, values * 8], dim=1)
    rows = PagedRows(ints(kernels, [0, 1]), None, None, 1)
    kernels.rotate_and_store(qkv, cache, rows, heads, qkv[:, :0], (), kv_scales=scales)
    expected = values.clamp(-448, 448).to(FP8).float().expand(2, -1, -1)
    torch.testing.assert_close(cache[0, 0, :, :2].float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("has_fp8", [True, False], ids=["Hopper", "Ampere"])
def test_attention_reads_every_value_exactly(triton, has_fp8):
    kernels = triton(torch.float16)
    kernels.has_fp8 &= has_fp8
    values = torch.cat([FINITE, -FINITE]).to(kernels.device)
    heads = Heads(1, 1, len(values))
    cache = values.to(FP8).repeat(1, 1, 2, PAGE_TOKENS, 1)
    rows = PagedRows(None, ints(kernels, [(0, 1, 0, 0, 0)]), ints(kernels, [0]), 1)
    out = noise(kernels, 1, heads.size)
    qkv = noise(kernels, 1, 3 * heads.size)
    kernels.attention(out, qkv, cache, rows, heads, NO_WINDOW, kv_scales=values.new_ones(1, 2))
    assert torch.equal(out[0].float(), values)


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, NO_WINDOW), (torch.float32, 70)], ids=str)
def test_split_attention_and_flash_attention_apply_each_head_s_scales(triton, dtype, window):
    kernels = triton(dtype, least_flash_rows=9, processors=4, scratch_bytes=4096)
    heads = Heads(4, 2, 16)
    scales = torch.tensor([[2**-6, 4], [0.5, 2**-5]], device=kernels.device)
    qkv, cache, rows, expected = attention_case(kernels, heads, [(130, 1), (11, 9)], 16, window, kv_scales=scales)
    out = noise(kernels, len(qkv), 64)
    kernels.attention(out, qkv, cache, rows, heads, window, kv_scales=scales)
    assert_near(out, expected, dtype)
    assert splits_by_row(kernels)[0] > 1
    assert len(kernels.grids["attention"]) == (2 if dtype == torch.bfloat16 else 1)  # on each side of the long chunk


def test_the_comparison_allows_fp8_s_rounding_and_no_more(triton, monkeypatch):
    kernels = triton(torch.float16)
    heads = Heads(2, 2, 32)
    cache = torch.zeros(1, *kernels.kv_page_shape(heads), dtype=FP8, device=kernels.device)
    rows = PagedRows(ints(kernels, [0, 1, 2]), None, None, 1)
    scales = torch.tensor([[1, 2**-8], [2**-9, 4]], device=kernels.device)
    norms = [Norm(noise(kernels, 32, dtype=torch.float32), 1e-6)] * 2

    def error():
        with compared(kernels) as errors:
            rotation = noise(kernels, 3, 32, dtype=torch.float32)
            kernels.rotate_and_store(noise(kernels, 3, 192), cache, rows, heads, rotation, norms, True, None, scales)
        return errors["rotate_and_store"]

    assert error() < 1e-3
    assert exact(cache).abs().max() == 448
    store = type(kernels).rotate_and_store
    lose_a_bit = cache.view(torch.uint8).bitwise_and_
    monkeypatch.setattr(type(kernels), "rotate_and_store", lambda *arguments: (store(*arguments), lose_a_bit(254)))
    assert error() > 0.04


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_captured_product_rounds_each_row_under_a_scale_of_its_own(triton, dtype):
    kernels = triton(dtype)
    matrix = random_quantised(FP8, 48, 4112, 4112)
    weight = kernels.with_fp8_activations(kernels.pack_quantised(matrix))
    x, out, bias = noise(kernels, 4, 4112), noise(kernels, 4, 48), noise(kernels, 48) / 64
    replay = kernels.capture(lambda: kernels.linear(out, x, weight, bias))
    x[0] = 0
    x[1] /= 1000
    x[2, -1] = 300
    replay()
    scales = torch.tensor([2.0 ** (math.frexp(peak)[1] - 8) for peak in x.abs().amax(1).tolist()])[:, None]
    rounded = exact((exact(x) / scales).to(FP8)) * scales
    assert torch.equal(exact(rounded_rows(x)), rounded)
    for row, expected in zip(out, rounded @ exact(matrix.dequantised()).T + exact(bias), strict=True):
        assert_near(row, expected, dtype)


def test_a_float16_product_without_a_bias_is_not_written_as_bfloat16(triton, monkeypatch):
    """pytorch#187569: that is what torch's CUTLASS kernel does, which serves an L4, or an H100 before CUDA 12.9."""
    scaled_mm = torch._scaled_mm

    def like_cutlass(a, b, a_scales, b_scales, bias, *, out_dtype, out):
        written = torch.bfloat16 if bias is None else bias.dtype
        out.view(written).copy_(scaled_mm(a, b, a_scales, b_scales, bias, out_dtype=written))

    monkeypatch.setattr(torch, "_scaled_mm", like_cutlass)
    kernels = triton(torch.float16)
    matrix = random_quantised(FP8, 16, 32, 32)
    x = noise(kernels, 2, 32)
    out = noise(kernels, 2, 16)
    kernels.linear(out, x, kernels.with_fp8_activations(kernels.pack_quantised(matrix)), None)
    assert_near(out, exact(rounded_rows(x)) @ exact(matrix.dequantised()).T, torch.float16)


def test_fp8_activations_are_refused_where_torch_has_no_such_product(triton):
    for kernels, cause in (triton(torch.float16, has_fp8=False), "capability 8.9"), (triton(torch.float32), "--dtype"):
        with pytest.raises(ConfigError, match=cause):
            kernels.with_fp8_activations(kernels.pack_quantised(random_quantised(FP8, 16, 32, 32)))
