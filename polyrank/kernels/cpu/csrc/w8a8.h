// Products of int8 rows and int8 weights. kernels/w8a8.py defines the arithmetic, and says why it is so.
//
// A panel is a header and then its codes, [depth / 4][PANEL][4]. A block of rows is staged as
// [depth / ROTATION][BLOCK_ROWS][ROTATION] bytes and then a scale for each row. x86 multiplies an unsigned byte with a
// signed one, so rows are staged with ROW_OFFSET added, and the header has what that adds to each sum.
#pragma once

#include "panel.h"
#include "team.h"

namespace {

constexpr int ROTATION = 64, ROTATION_VECS = ROTATION / LANES, ROW_OFFSET = 128;

struct IntegerPanel {
  float scales[PANEL];
  uint32_t excess[PANEL];  // ROW_OFFSET times the sum of an output's codes

  const int8_t* codes() const { return reinterpret_cast<const int8_t*>(this + 1); }
  static i64 bytes(i64 depth) { return sizeof(IntegerPanel) + PANEL * depth; }
};

// The rotation's signs, with its normalisation.
struct RotationSigns {
  float values[ROTATION];

  constexpr RotationSigns() : values() {
    for (int i = 0; i < ROTATION; ++i) values[i] = __builtin_parity(i & i >> 1 & 0b010101) ? -0.125f : 0.125f;
  }
};
constexpr RotationSigns ROTATION_SIGNS;

template <int Distance, int... Lane> INLINE Vec butterflies(Vec value, std::integer_sequence<int, Lane...> lanes) {
#ifdef __clang__
  const Vec partner = __builtin_shufflevector(value, value, (Lane ^ Distance)...);
#else
  const Vec partner = __builtin_shuffle(value, Ints{(Lane ^ Distance)...});
#endif
  value = value * Vec{(Lane & Distance ? -1.f : 1.f)...} + partner;
  if constexpr (2 * Distance < LANES) return butterflies<2 * Distance>(value, lanes);
  return value;
}

// The fast Walsh-Hadamard transform: first within each vector, then between them.
INLINE void hadamard(Vec (&values)[ROTATION_VECS]) {
  UNROLL for (Vec& value : values) value = butterflies<1>(value, std::make_integer_sequence<int, LANES>{});
  UNROLL for (int distance = 1; distance < ROTATION_VECS; distance *= 2)
    UNROLL for (int v = 0; v < ROTATION_VECS; ++v)
      if (!(v & distance)) {
        const Vec difference = values[v] - values[v + distance];
        values[v] += values[v + distance];
        values[v + distance] = difference;
      }
}

// Stores the low byte of each lane.
INLINE void store_bytes(uint8_t* to, Ints values) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)values);
#elif defined(__AVX2__)
  const __m256i quads = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1));
#else
  uint8_t bytes[LANES];
  for (int i = 0; i < LANES; ++i) bytes[i] = values[i];
#endif
  std::memcpy(to, &bytes, LANES);
}

struct IntegerBlock {
  uint8_t* codes;
  i64 depth;

  static i64 bytes(i64 depth) { return BLOCK_ROWS * depth + round_up(BLOCK_ROWS * sizeof(float), CACHE_LINE); }
  float* scales() const { return reinterpret_cast<float*>(codes + BLOCK_ROWS * depth); }

  // Rotates and quantises one row. If it has a value that is not finite, its scale is NaN.
  NOINLINE void stage(i64 row, const float* x, i64 inputs) const {
    float* rotated = own_scratch<float>(depth);
    Vec peaks[ROTATION_VECS] = {}, zero_if_finite{};
    for (i64 k = 0; k < depth; k += ROTATION) {
      Vec values[ROTATION_VECS];
      UNROLL for (int v = 0; v < ROTATION_VECS; ++v)
        values[v] = load(x + k + v * LANES, inputs - k - v * LANES) * load(ROTATION_SIGNS.values + v * LANES);
      hadamard(values);
      zero_if_finite += values[0] * 0.f;
      UNROLL for (int v = 0; v < ROTATION_VECS; ++v) {
        peaks[v] = larger(peaks[v], (Vec)((Words)values[v] & 0x7fffffff));
        store(rotated + k + v * LANES, values[v]);
      }
    }
    UNROLL for (int v = 1; v < ROTATION_VECS; ++v) peaks[0] = larger(peaks[0], peaks[v]);
    const float scale = std::max(largest(peaks[0]) / 127, 0x1p-120f), inverse = 1 / scale;
    scales()[row] = scale + sum(zero_if_finite);
    uint8_t* to = codes + row * ROTATION;
    for (i64 k = 0; k < depth; k += ROTATION)
      UNROLL for (int i = 0; i < ROTATION; i += LANES)  // adding 1.5 · 2²³ leaves the nearest integer in the low bits
        store_bytes(to + k * BLOCK_ROWS + i, (Ints)(load(rotated + k + i) * inverse + (0x1.8p23f + ROW_OFFSET)));
  }
};

// VNNI is written in assembly, so that one library serves processors with and without it.
#if defined(__AVX512F__)
#define VNNI_DOT "vpdpbusd %2, %1, %0"
#elif defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12)  // older assemblers lack this encoding
#define VNNI_DOT "%{vex%} vpdpbusd %2, %1, %0"
#endif

// Adds to each lane the dot product of its four unsigned bytes of `row` and its four signed bytes of `weights`.
template <bool Vnni> INLINE void add_dot_products(Words& sums, Words row, Words weights) {
#ifdef VNNI_DOT
  if constexpr (Vnni) {
    __asm__(VNNI_DOT : "+v"(sums) : "v"(row), "v"(weights));
    return;
  }
#endif
  // The sums of pairs cannot saturate in 16 bits, by the way the weights are scaled.
#if defined(__AVX512F__)
  sums += (Words)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)row, (__m512i)weights), _mm512_set1_epi16(1));
  __asm__("" : "+v"(sums));  // or the compiler reorders the additions, and spills
#elif defined(__AVX2__)
  sums += (Words)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)row, (__m256i)weights), _mm256_set1_epi16(1));
  __asm__("" : "+v"(sums));
#else
  typedef int16_t Pairs __attribute__((vector_size(4 * LANES)));
  const Pairs left = (Pairs)row, right = (Pairs)weights;
  const Pairs even = (left & 255) * (((right & 255) ^ 128) - 128), odd = (left >> 8 & 255) * (right >> 8);
  const Words both = (Words)(even + odd);
  sums += (Words)(((Ints)(both << 16) >> 16) + ((Ints)both >> 16));
#endif
}

INLINE void store_scaled(float* out, Words sums, float row_scale, const IntegerPanel& panel, int v) {
  const Ints exact = (Ints)(sums - read<Words>(panel.excess + v * LANES));
  store(out + v * LANES, __builtin_convertvector(exact, Vec) * (load(panel.scales + v * LANES) * row_scale));
}

// Meanwhile `ahead` is fetched, `pace` bytes for every four steps of depth.
template <int Rows, bool Vnni>
NOINLINE void multiply_integers(Block& out, IntegerBlock block, const IntegerPanel& panel, const char* ahead, i64 pace) {
  Words sums[Rows][2] = {};
  const int8_t* weights = panel.codes();
  const uint8_t* rows = block.codes;
  for (i64 strips = block.depth / ROTATION; strips--; rows += BLOCK_ROWS * ROTATION) {
    _Pragma("GCC unroll 2") for (int k = 0; k < ROTATION; k += 4, weights += 4 * PANEL, ahead += pace) {
      prefetch(ahead, 4 * PANEL);
      const Words columns[2] = {read<Words>(weights), read<Words>(weights + sizeof(Words))};
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Words row = Words{} + read<uint32_t>(rows + r * ROTATION + k);
        UNROLL for (int v = 0; v < 2; ++v) add_dot_products<Vnni>(sums[r][v], row, columns[v]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < 2; ++v) store_scaled(out[r], sums[r][v], block.scales()[r], panel, v);
}

NOINLINE void multiply_integers(Block& out, i64 height, IntegerBlock block, const IntegerPanel& panel, bool vnni,
                                const char* ahead, i64 pace) {
#ifdef __AMX_BF16__
  const auto multiply = height > AMX_ROWS ? multiply_in_tiles<true, true> : multiply_in_tiles<false, true>;
  multiply(out, block.codes, panel.codes(), block.depth, ahead, pace);
  for (i64 r = 0; r < height; ++r)
    UNROLL for (int v = 0; v < 2; ++v) store_scaled(out[r], read<Words>(out[r] + v * LANES), block.scales()[r], panel, v);
#else
  with_constant<BLOCK_ROWS>(height, [&](auto rows) {
#ifndef __AVX512BF16__  // every processor with those instructions has VNNI
    if (!vnni) return multiply_integers<rows.value, false>(out, block, panel, ahead, pace);
#endif
    multiply_integers<rows.value, true>(out, block, panel, ahead, pace);
  });
#endif
}

// Writes one output's weights, dequantised, rotated back and multiplied by `scale`.
NOINLINE void restore_row(float* out, i64 width, const IntegerPanel& panel, i64 output, float scale) {
  const int8_t* codes = panel.codes() + output * 4;
  for (i64 k = 0; k < width; k += ROTATION) {
    float rotated[ROTATION];
    for (int i = 0; i < ROTATION; ++i) rotated[i] = codes[(k + i) / 4 * 4 * PANEL + i % 4];
    Vec values[ROTATION_VECS];
    UNROLL for (int v = 0; v < ROTATION_VECS; ++v) values[v] = load(rotated + v * LANES);
    hadamard(values);
    UNROLL for (int v = 0; v < ROTATION_VECS; ++v) {
      const Vec factors = load(ROTATION_SIGNS.values + v * LANES) * (panel.scales[output] * scale);
      store(out + k + v * LANES, values[v] * factors, width - k - v * LANES);
    }
  }
}

}  // namespace
