"""Converts between float32 and FP8 (e4m3), which the kernels hold as bytes, since Ampere has no such type."""

import triton
import triton.language as tl

from polyrank.kernels import fp8, interface

FP8_MAX = tl.constexpr(interface.FP8_MAX)
EXPONENT_BITS = tl.constexpr(fp8.EXPONENT_BITS)
LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)
PEAK_CODE = tl.constexpr(fp8.PEAK_CODE)


@triton.jit
def _to_fp8(values: tl.tensor) -> tl.tensor:
    """Returns the bytes of the nearest FP8 values, with ties to even. Large values saturate, and NaN stays NaN."""
    magnitude = tl.minimum(tl.abs(values), FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Round off 20 of the 23 bits of the fraction, and lower the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Subnormals are multiples of 2⁻⁹, which is the last place of a float32 from 2¹⁴ on.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 15
    codes = tl.where(magnitude < 2.0**-6, subnormal, normal)
    codes = tl.where(values != values, 127, codes)
    return (codes | (values.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.uint8)


@triton.jit
def _from_fp8(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Returns the values of bytes, in float16. Without the `NATIVE` instruction, NaN is read as 480."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the fields fit float16's, subnormals included, where the bias is 8 more
        bits = codes.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def round_rows(codes: tl.tensor, scales: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """codes · scales = `fp8.rounded_rows` of x. Grid: rows."""
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)))
    power = (tl.max(peaks).to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    scale = tl.maximum(power, LEAST_PEAK) / PEAK_CODE
    tl.store(scales + row, scale)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(codes + row * WIDTH + columns, _to_fp8(values / scale), columns < WIDTH)
