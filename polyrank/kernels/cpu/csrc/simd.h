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
#define NOINLINE __attribute__((noinline))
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

#if defined(__AVX512F__)
INLINE __mmask16 first_lanes(i64 count) { return (1 << std::max<i64>(count, 0)) - 1; }
INLINE Vec load_masked(const float* from, i64 count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_masked(float* to, Vec value, i64 count) { _mm512_mask_storeu_ps(to, first_lanes(count), value); }
#elif defined(__AVX2__)
INLINE __m256i first_lanes(i64 count) { return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)); }
INLINE Vec load_masked(const float* from, i64 count) { return _mm256_maskload_ps(from, first_lanes(count)); }
INLINE void store_masked(float* to, Vec value, i64 count) { _mm256_maskstore_ps(to, first_lanes(count), value); }
#endif

// These two touch only the first `count` values, which may be fewer than a vector, or none.
template <class T> INLINE Vec load(const T* from, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, float>) return load_masked(from, count);
#endif
  T padded[LANES] = {};
  for (i64 i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

INLINE void store(float* to, Vec value, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, value);
#ifdef __AVX2__
  store_masked(to, value, count);
#else
  for (i64 i = 0; i < count; ++i) to[i] = value[i];
#endif
}

// Round to nearest, ties to even.
INLINE void store(BFloat* to, Vec value) {
  Words bits = (Words)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  Shorts narrow = __builtin_convertvector(value != value ? Words{} + 0x7fc0 : rounded, Shorts);
  std::memcpy(to, &narrow, sizeof narrow);
}

INLINE void store(Half* to, Vec value) {
#if defined(__AVX512F__)
  auto narrow = _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  auto narrow = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  uint16_t narrow[LANES];
  for (int i = 0; i < LANES; ++i) {
    uint32_t bits = ((Words)value)[i], sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude >= 0x47800000) narrow[i] = sign | (value[i] != value[i] ? 0x7e00 : 0x7c00);
    else if (magnitude < 0x38800000) narrow[i] = sign | uint32_t(std::nearbyint(std::fabs(value[i]) * 0x1p24f));
    else narrow[i] = sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

// The sums of neighbouring lanes: a's, then b's.
template <int... Lane> INLINE Vec fold(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, 2 * Lane...) + __builtin_shufflevector(a, b, 2 * Lane + 1 ...);
#else
  return __builtin_shuffle(a, b, Ints{2 * Lane...}) + __builtin_shuffle(a, b, Ints{2 * Lane + 1 ...});
#endif
}

// The sum of each of four vectors, in the first four lanes.
INLINE Vec sums_of_four(const Vec (&each)[4]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>{};
  Vec all = fold(fold(each[0], each[1], lanes), fold(each[2], each[3], lanes), lanes);
  UNROLL for (int left = LANES / 4; left > 1; left /= 2) all = fold(all, all, lanes);
  return all;
}

INLINE float sum(Vec value) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad parts[LANES / 4];
  std::memcpy(parts, &value, sizeof value);
  UNROLL for (int width = LANES / 8; width; width /= 2)
    UNROLL for (int i = 0; i < width; ++i) parts[i] += parts[i + width];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

INLINE Vec larger(Vec a, Vec b) { return b > a ? b : a; }

INLINE float largest(Vec value) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(value);
#else
  float peak = value[0];
  for (int lane = 1; lane < LANES; ++lane) peak = std::max(peak, value[lane]);
  return peak;
#endif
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

// Calls `body` with `count` (1 to Most) as a compile-time constant, so that its accumulators stay in registers.
template <int Most, class Body> INLINE void with_constant(i64 count, Body&& body) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, body);
  body(std::integral_constant<int, Most>{});
}

}  // namespace
