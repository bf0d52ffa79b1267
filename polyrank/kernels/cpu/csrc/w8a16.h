// Products of int8 or 4-bit weights with rows that are rounded to 16-bit integers.
//
// An integer instruction multiplies as many values as a bfloat16 one, or twice as many as a float32 one, and the weights
// need no conversion. Only AMX's tiles are faster.
// Each run of up to LONGEST_RUN inputs has its own scale, a power of two, so rounding moves a value by at most about 2⁻¹⁵
// of the run's largest. A panel's codes are in pairs, as those of a bfloat16 right operand are.
#pragma once

#include <numeric>

#include "panel.h"

namespace {

#if defined(__AVX2__) && !defined(__AMX_BF16__)
constexpr bool HAS_W8A16 = true;
#else
constexpr bool HAS_W8A16 = false;
#endif

// With bfloat16 instructions, more rows than this are faster against a panel that is dequantised once for them all.
constexpr i64 MOST_SHORT_ROWS = std::is_same_v<Staged<BFloat>, BFloat> ? 3 * BLOCK_ROWS : INT64_MAX;
constexpr i64 LONGEST_RUN = 128;  // its sums fit in 32 bits
typedef int16_t ShortPairs __attribute__((vector_size(4 * LANES)));

constexpr bool suits_w8a16(Format format) { return HAS_W8A16 && (format == INT8 || format == INT4); }

// The rows are staged as [depth / STRIP][BLOCK_ROWS][STRIP], and then their scales as [depth / run][BLOCK_ROWS].
struct ShortBlock {
  int16_t* codes;
  i64 depth, run;

  // A run lies within one group of the weights.
  static i64 run_for(i64 depth, i64 group) { return group >= depth ? LONGEST_RUN : std::gcd(group, LONGEST_RUN); }

  static i64 bytes(i64 depth) {
    return BLOCK_ROWS * depth * sizeof(int16_t) + round_up(depth / STRIP * BLOCK_ROWS * sizeof(float), CACHE_LINE);
  }

  float* scales() const { return reinterpret_cast<float*>(codes + BLOCK_ROWS * depth); }

  // If a run has a value that is not finite, its scale is NaN.
  NOINLINE void stage(i64 row, const float* x, i64 inputs) const {
    float* scale = scales() + row;
    for (i64 first = 0; first < depth; first += run, scale += BLOCK_ROWS) {
      const i64 stop = std::min(depth, first + run);
      Vec peaks = splat(0x1p-110f), zero_if_finite{};
      for (i64 k = first; k < stop; k += LANES) {
        const Vec values = load(x + k, inputs - k);
        peaks = larger(peaks, (Vec)((Words)values & 0x7fffffff));
        zero_if_finite += values * 0.f;
      }
      const float peak = largest(peaks) * (1 + 0x1p-15f);  // so that no value rounds up to 2¹⁵
      const uint32_t exponent = read<uint32_t>(&peak) & 0x7f800000;
      const float unit = read<float>(&exponent) * 0x1p-14f, inverse = 1 / unit;
      *scale = unit + sum(zero_if_finite);
      for (i64 k = first; k < stop; k += LANES) {
        // Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
        const Words rounded = (Words)(load(x + k, inputs - k) * inverse + 0x1.8p23f);
        const Shorts narrow = __builtin_convertvector(rounded, Shorts);
        std::memcpy(codes + (k / STRIP * BLOCK_ROWS + row) * STRIP + k % STRIP, &narrow, sizeof narrow);
      }
    }
  }
};

#if defined(__AVX2__) && !defined(__AMX_BF16__)
// Two bytes for each lane, widened to 16 bits.
template <bool Signed> INLINE ShortPairs load_byte_pairs(const uint8_t* from) {
#ifdef __AVX512F__
  return (ShortPairs)(Signed ? _mm512_cvtepi8_epi16(read<__m256i>(from)) : _mm512_cvtepu8_epi16(read<__m256i>(from)));
#else
  return (ShortPairs)(Signed ? _mm256_cvtepi8_epi16(read<__m128i>(from)) : _mm256_cvtepu8_epi16(read<__m128i>(from)));
#endif
}

// Adds to each lane the dot product of its two values of `row` and its two of `weights`.
INLINE void add_pair_products(Ints& sums, Ints row, ShortPairs weights) {
#if defined(__AVX512BF16__)  // every processor that has it has VNNI too
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(row), "v"(weights));
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16((__m512i)row, (__m512i)weights);
#else
  sums += (Ints)_mm256_madd_epi16((__m256i)row, (__m256i)weights);
#endif
  __asm__("" : "+v"(sums));  // or the compiler reorders the additions, and spills
}

// Two steps of depth for the panel's two vectors of outputs. `zeros` has each output's zero point twice.
template <Format Codes> INLINE void load_pairs(ShortPairs (&pairs)[2], const uint8_t* codes, const ShortPairs (&zeros)[2]) {
  if constexpr (Codes == INT8) {
    UNROLL for (int v = 0; v < 2; ++v) pairs[v] = load_byte_pairs<true>(codes + v * PANEL);
  } else {
    const ShortPairs both = load_byte_pairs<false>(codes);
    pairs[0] = (both & 15) - zeros[0];
    pairs[1] = (both >> 4) - zeros[1];
  }
}

// `ahead` and `pace` are as in `multiply`.
template <int Rows, class Wide, Format Codes>
NOINLINE void multiply_shorts(Block& out, ShortBlock block, const QuantisedPanel<Wide, Codes>& panel, const char* ahead,
                              i64 pace) {
  const uint8_t* codes = panel.codes;
  const int16_t* rows = block.codes;
  const float* row_scales = block.scales();
  UNROLL for (int r = 0; r < Rows; ++r) std::fill_n(out[r], PANEL, 0.f);
  i64 factors = 0, group_end = panel.group;
  for (i64 first = 0; first < block.depth; first += block.run, row_scales += BLOCK_ROWS) {
    if (first == group_end) factors += PANEL, group_end += panel.group;
    ShortPairs zeros[2] = {};
    for (int v = 0; v < 2 && Codes == INT4; ++v) {
      const Ints once = load_bytes<false>(panel.zeros + factors + v * LANES);
      zeros[v] = (ShortPairs)(once | once << 16);
    }
    Ints sums[Rows][2] = {};
    for (i64 strips = std::min(block.run, block.depth - first) / STRIP; strips--; rows += BLOCK_ROWS * STRIP) {
      _Pragma("GCC unroll 2") for (int k = 0; k < STRIP; k += 2, codes += panel.STEP_BYTES, ahead += pace) {
        prefetch(ahead, panel.STEP_BYTES);
        ShortPairs pairs[2];
        load_pairs<Codes>(pairs, codes, zeros);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints row = Ints{} + read<int32_t>(rows + r * STRIP + k);
          UNROLL for (int v = 0; v < 2; ++v) add_pair_products(sums[r][v], row, pairs[v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < 2; ++v) {
        const Vec scaled = __builtin_convertvector(sums[r][v], Vec) * load(panel.scales + factors + v * LANES);
        store(out[r] + v * LANES, load(out[r] + v * LANES) + scaled * row_scales[r]);
      }
  }
}

template <class Panel>
INLINE void multiply_shorts(Block& out, i64 height, ShortBlock block, const Panel& panel, const char* ahead, i64 pace) {
  with_constant<BLOCK_ROWS>(height, [&](auto rows) { multiply_shorts<rows.value>(out, block, panel, ahead, pace); });
}
#endif

}  // namespace
