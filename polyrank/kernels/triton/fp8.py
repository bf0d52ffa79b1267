"""Converts between float32 and FP8 (e4m3), which the kernels hold as bytes, since Ampere has no such type."""

import triton
import triton.language as tl

from polyrank.kernels import interface

FP8_MAX = tl.constexpr(interface.FP8_MAX)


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
