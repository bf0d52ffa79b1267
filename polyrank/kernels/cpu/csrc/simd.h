// Vectors of floats for the instruction set that this build targets, and conversions to and from 16-bit types.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;

using i64 = int64_t;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
struct BFloat { uint16_t bits; };
struct Half { uint16_t bits; };

constexpr i64 ceil_div(i64 value, i64 unit) { return (value + unit - 1) / unit; }
constexpr i64 round_up(i64 value, i64 unit) { return ceil_div(value, unit) * unit; }

template <class To> INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
INLINE Vec load(const float* from) { return read<Vec>(from); }

INLINE Words load_shorts(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Shorts>(from), Words);
#endif
}

INLINE Vec load(const BFloat* from) { return (Vec)(load_shorts(from) << 16); }

INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  // Moved into place, the exponent is 112 too small; multiplying mends it, for subnormal values too.
  Words bits = load_shorts(from), magnitude = (bits & 0x7fff) << 13;
  Words finite = (Words)((Vec)magnitude * 0x1p112f);
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// These two touch only the first `count` values, which may be fewer than a vector, or none.
template <class T> INLINE Vec load(const T* from, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  T padded[LANES] = {};
  for (i64 i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

INLINE void store(float* to, Vec value, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, value);
  for (i64 i = 0; i < count; ++i) to[i] = value[i];
}

// Round to nearest, ties to even.
INLINE void narrow(float* to, float value) { *to = value; }

INLINE void narrow(BFloat* to, float value) {
  uint32_t bits = read<uint32_t>(&value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(Half* to, float value) {
#ifdef __AVX2__
  to->bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  uint32_t bits = read<uint32_t>(&value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude >= 0x47800000) to->bits = sign | (value != value ? 0x7e00 : 0x7c00);
  else if (magnitude < 0x38800000) to->bits = sign | uint32_t(std::nearbyint(std::fabs(value) * 0x1p24f));
  else to->bits = sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
#endif
}

INLINE float sum(Vec value) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad parts[LANES / 4];
  std::memcpy(parts, &value, sizeof value);
  UNROLL for (int width = LANES / 8; width; width /= 2)
    UNROLL for (int i = 0; i < width; ++i) parts[i] += parts[i + width];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. Exactly 0 below -87; saturates above 88; NaN stays NaN.
INLINE Vec exponential(Vec x) {
  x = x > 88.f ? splat(88.f) : x;
  Vec shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = series * r + term;
  return x < -87.f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
}

INLINE void prefetch(const void* from, i64 bytes) {
  for (i64 at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Calls `body` with `count` (1 to Most) as a compile-time constant, so that its accumulators stay in registers.
template <int Most, class Body> INLINE void with_constant(i64 count, Body&& body) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, body);
  body(std::integral_constant<int, Most>{});
}

// The register tile of attention and of the adapters' expansion.
constexpr int TILE_ROWS = 6, TILE_VECS = REGISTERS / 8, TILE_COLUMNS = TILE_VECS * LANES;

// sums[r][v] += the sum over k < depth of left[r * stride + k] * right(k, v).
template <int Rows, int Vecs, class Right>
INLINE void accumulate(Vec (&sums)[Rows][Vecs], const float* left, i64 stride, i64 depth, Right right) {
  for (i64 k = 0; k < depth; ++k) {
    Vec row[Vecs];
    UNROLL for (int v = 0; v < Vecs; ++v) row[v] = right(k, v);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] += left[r * stride + k] * row[v];
  }
}

// out[Rows, width] += left[Rows, depth] · right, whose rows are scattered and padded to whole vectors.
template <int Rows, class T>
void add_product(float* out, i64 out_stride, i64 width, const float* left, i64 left_stride, const T* const* right,
                 i64 depth) {
  i64 column = 0;
  for (; column + TILE_COLUMNS <= width; column += TILE_COLUMNS) {
    Vec sums[Rows][TILE_VECS];
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < TILE_VECS; ++v) sums[r][v] = load(out + r * out_stride + column + v * LANES);
    accumulate(sums, left, left_stride, depth, [&](i64 k, int v) { return load(right[k] + column + v * LANES); });
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < TILE_VECS; ++v) store(out + r * out_stride + column + v * LANES, sums[r][v]);
  }
  for (; column < width; column += LANES) {
    Vec sums[Rows][1];
    UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = load(out + r * out_stride + column, width - column);
    accumulate(sums, left, left_stride, depth, [&](i64 k, int) { return load(right[k] + column); });
    UNROLL for (int r = 0; r < Rows; ++r) store(out + r * out_stride + column, sums[r][0], width - column);
  }
}

}  // namespace
