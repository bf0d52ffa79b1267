// One block of rows against one panel of a packed matrix.
//
// A matrix is cut into panels of PANEL outputs, each laid out as a right operand, so that it is read once, front to
// back. The rows are staged in blocks, [depth / STRIP][BLOCK_ROWS][STRIP].
#pragma once

#include "amx.h"
#include "product.h"

namespace {

constexpr int PANEL = 2 * LANES, STRIP = 32;
constexpr int REGISTER_ROWS = REGISTERS == 32 ? 12 : 6;  // whose sums for a panel fit in the vector registers
#ifdef __AMX_BF16__
constexpr int BLOCK_ROWS = 2 * AMX_ROWS;
#else
constexpr int BLOCK_ROWS = REGISTER_ROWS;
#endif
using Block = float[BLOCK_ROWS][PANEL];

// Meanwhile `ahead` is fetched, `pace` bytes for every two steps of depth, and so are the next adapters' `factors`.
template <int Rows, class Left, class T>
NOINLINE void multiply(Block& out, const Left* block, const T* panel, i64 depth, const char* ahead, i64 pace,
                       Fetch factors) {
  Vec sums[Rows][2] = {};
  for (i64 strips = depth / STRIP; strips--; block += BLOCK_ROWS * STRIP) {
    _Pragma("GCC unroll 2") for (int k = 0; k < STRIP; k += 2, panel += 2 * PANEL, ahead += pace) {
      prefetch(ahead, 2 * PANEL * sizeof(T));
      factors.step();
      multiply_pair(sums, block + k, STRIP, PANEL, [&](int v) { return panel + v * LANES * PAIR<T>; });
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < 2; ++v) store(out[r] + v * LANES, sums[r][v]);
}

template <class Left, class T>
INLINE void multiply(Block& out, i64 height, const Left* block, const T* panel, i64 depth, const char* ahead, i64 pace,
                     Fetch factors) {
#ifdef __AMX_BF16__
  const auto multiply = height > AMX_ROWS ? multiply_in_tiles<true, false> : multiply_in_tiles<false, false>;
  multiply(out, block, panel, depth * sizeof(T), ahead, pace);
#else
  with_constant<BLOCK_ROWS>(height, [&](auto rows) {
    multiply<rows.value>(out, block, panel, depth, ahead, pace, factors);
  });
#endif
}

// Mirrored in packing.py. The last two have the same layout, and differ in the instructions that multiply them.
enum Format : i64 { PLAIN, INT8, FP8, INT4, MXFP4, W8A8, W8A8_VNNI };

template <bool Signed> INLINE Ints load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)(Signed ? _mm512_cvtepi8_epi32(read<__m128i>(from)) : _mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  __m128i bytes = _mm_cvtsi64_si128(read<i64>(from));
  return (Ints)(Signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Ints values;
  for (int i = 0; i < LANES; ++i) values[i] = Signed ? int8_t(from[i]) : from[i];
  return values;
#endif
}

// FP8 moved into place is a float16 of 1/256 its value, subnormal or not.
INLINE Vec load_fp8_over_256(const uint8_t* from) {
  Shorts bits;
#if defined(__AVX512F__)
  bits = (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from));
#elif defined(__AVX2__)
  bits = (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<i64>(from)));
#else
  for (int i = 0; i < LANES; ++i) bits[i] = int8_t(from[i]);
#endif
  bits = bits << 7 & 0xbfff;
  return load(reinterpret_cast<const Half*>(&bits));
}

// The low four bits as a float with a sign, two bits of exponent and one of mantissa.
INLINE Vec from_e2m1(Ints codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, Vec{0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6});
#else
#if defined(__AVX2__)
  Words magnitude = (Words)_mm256_permutevar8x32_ps(Vec{0, .5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
#else
  Ints index = codes & 7;
  Words magnitude = (Words)(index < 2 ? -index & 126 << 23 : (index << 22) + (126 << 23));
#endif
  return (Vec)(magnitude | (Words)(codes & 8) << 28);
#endif
}

// Its codes are in the order of a right operand of type Wide. With 4 bits, two steps of depth are PANEL bytes: their
// first half in the low bits, and their second in the high.
template <class Wide, Format Codes> struct QuantisedPanel {
  static constexpr i64 STEP_BYTES = Codes >= INT4 ? PANEL : 2 * PANEL, ALL_PLACES = -1;

  const uint8_t* codes;
  const float* scales;   // [groups][PANEL]
  const uint8_t* zeros;  // likewise. MXFP4 has the exponents of its scales here
  i64 group, depth;

  // Dequantises the panel into `wide`, two steps of depth at a time, and after each calls body(k, their place).
  // Step k goes to place k & mask, so a small mask reuses a few places, which stay in L1.
  template <class Body> INLINE void widen(Wide* wide, i64 mask, Body&& body) const {
    const uint8_t* at = codes;
    for (i64 first = 0, number = 0; first < depth; first += group, ++number) {
      float factors[2 * PANEL], offsets[2 * PANEL];
      UNROLL for (int i = 0; i < 2 * PANEL; i += LANES) {
        const i64 column = number * PANEL + (PAIR<Wide> == 2 ? i / PANEL * LANES : i % PANEL);
        Vec scale, offset{};
        if constexpr (Codes == MXFP4) scale = (Vec)(load_bytes<false>(zeros + column) << 23);
        else scale = load(scales + column) * (Codes == FP8 ? 256.f : 1.f);
        if constexpr (Codes == INT4) offset = -scale * __builtin_convertvector(load_bytes<false>(zeros + column), Vec);
        store(factors + i, PAIR<Wide> == 2 ? doubled(scale, i / LANES % 2) : scale);
        store(offsets + i, PAIR<Wide> == 2 ? doubled(offset, i / LANES % 2) : offset);
      }
      for (i64 k = first, stop = std::min(depth, first + group); k < stop; k += 2, at += STEP_BYTES) {
        Vec values[4];
        UNROLL for (int v = 0; v < 4; ++v) {
          Vec factor = load(factors + v * LANES);
          if constexpr (Codes == INT4) {
            Ints both = load_bytes<false>(at + v % 2 * LANES);
            values[v] = __builtin_convertvector(v < 2 ? both & 15 : both >> 4, Vec) * factor + load(offsets + v * LANES);
          } else if constexpr (Codes == MXFP4) {
            Ints both = load_bytes<false>(at + v % 2 * LANES);
            values[v] = from_e2m1(v < 2 ? both : both >> 4) * factor;
          } else if constexpr (Codes == INT8) {
            values[v] = __builtin_convertvector(load_bytes<true>(at + v * LANES), Vec) * factor;
          } else {
            values[v] = load_fp8_over_256(at + v * LANES) * factor;
          }
        }
        Wide* place = wide + (k & mask) * PANEL;
        stage(place, values[0], values[1]);
        stage(place + PANEL, values[2], values[3]);
        body(k, place);
      }
    }
  }

  // Each lane of one half, twice.
  static INLINE Vec doubled(Vec values, int half) {
    Vec twice;
    UNROLL for (int i = 0; i < LANES; ++i) twice[i] = values[(half * LANES + i) / 2];
    return twice;
  }

  // Multiplies a block while it dequantises, so that the two overlap. `ahead` and `pace` are as in `multiply`.
  template <int Rows>
  NOINLINE void multiply(Block& out, const Wide* block, Wide* wide, bool keep, const char* ahead, i64 pace) const {
    Vec sums[Rows][2] = {};
    widen(wide, keep ? ALL_PLACES : 0, [&](uint64_t k, const Wide* steps) __attribute__((always_inline)) {
      prefetch(ahead, STEP_BYTES);
      ahead += pace;
      const Wide* left = block + k / STRIP * BLOCK_ROWS * STRIP + k % STRIP;
      multiply_pair(sums, left, STRIP, PANEL, [&](int v) { return steps + v * LANES * PAIR<Wide>; });
    });
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < 2; ++v) store(out[r] + v * LANES, sums[r][v]);
  }

#ifdef __AMX_BF16__
  // The same in tiles. They multiply each strip while the next is dequantised, when its stores have reached the cache.
  template <bool BothHalves>
  NOINLINE void multiply_in_tiles(Block& out, const Wide* block, Wide* wide, bool keep, const char* ahead, i64 pace) const {
    using Sums = TileSums<BothHalves, false>;
    const i64 mask = keep ? ALL_PLACES : 4 * STRIP - 1;
    auto add_strip = [&](i64 k) { Sums::add(block + k * BLOCK_ROWS, wide + (k & mask) * PANEL); };
    clear_tile_sums();
    widen(wide, mask, [&](uint64_t k, const Wide*) __attribute__((always_inline)) {
      prefetch(ahead, STEP_BYTES);
      ahead += pace;
      if (k > STRIP && k % STRIP == STRIP - 2) add_strip(k + 2 - 2 * STRIP);
    });
    add_strip(depth - STRIP);
    Sums::store(out);
  }
#endif

  NOINLINE void multiply(Block& out, i64 height, const Wide* block, Wide* wide, bool keep, const char* ahead,
                         i64 pace) const {
#ifdef __AMX_BF16__
    if (height > AMX_ROWS) multiply_in_tiles<true>(out, block, wide, keep, ahead, pace);
    else multiply_in_tiles<false>(out, block, wide, keep, ahead, pace);
#else
    with_constant<BLOCK_ROWS>(height, [&](auto rows) { multiply<rows.value>(out, block, wide, keep, ahead, pace); });
#endif
  }
};

}  // namespace
