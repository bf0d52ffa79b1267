// The register tiles that all products share.
#pragma once

#include "prefetch.h"

namespace {

// A right operand in bfloat16 is stored [depth / 2][columns][2], and any other [depth][columns].
template <class T> constexpr int PAIR = std::is_same_v<T, BFloat> ? 2 : 1;
constexpr int TILE_ROWS = 6, TILE_VECS = REGISTERS / 8, TILE_COLUMNS = TILE_VECS * LANES;

// The left operand for a right one of type T is staged as bfloat16 where the processor multiplies pairs of those.
#ifdef __AVX512BF16__
template <class T> using Staged = std::conditional_t<std::is_same_v<T, BFloat>, BFloat, float>;

INLINE void stage(BFloat* to, Vec first, Vec second) {
  auto both = _mm512_cvtne2ps_pbh(second, first);
  std::memcpy(to, &both, sizeof both);
}

template <int Rows, int Vecs, class Right>
INLINE void multiply_pair(Vec (&sums)[Rows][Vecs], const BFloat* left, i64 stride, i64, Right right) {
  __m512bh pairs[Vecs];
  UNROLL for (int v = 0; v < Vecs; ++v) pairs[v] = read<__m512bh>(right(v));
  UNROLL for (int r = 0; r < Rows; ++r) {
    auto pair = (__m512bh)_mm512_set1_epi32(read<int32_t>(left + r * stride));
    UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], pairs[v], pair);
  }
}

// A vector's worth of two rows, multiplied lane by lane.
INLINE Vec multiply_lanes(Vec sums, const BFloat* left, const BFloat* right) {
  return _mm512_dpbf16_ps(sums, read<__m512bh>(left), read<__m512bh>(right));
}
#else
template <class T> using Staged = float;
#endif

INLINE void stage(float* to, Vec first, Vec second) {
  store(to, first);
  store(to + LANES, second);
}

// Stages `count` values, and zeros up to `padded`, a multiple of two vectors.
template <class Left> INLINE void stage(Left* to, const float* from, i64 count, i64 padded) {
  for (i64 i = 0; i < padded; i += 2 * LANES)
    stage(to + i, load(from + i, count - i), load(from + i + LANES, count - i - LANES));
}

// sums += factor · row. A `Tight` tile leaves no register to spare, and there the compiler's own order spills sums.
template <bool Tight, int Vecs> INLINE void add_scaled(Vec (&sums)[Vecs], const float& factor, const Vec (&row)[Vecs]) {
#ifdef __AVX2__
  if constexpr (Tight && Vecs == 2) {
    Vec spread;
    __asm__ volatile("vbroadcastss %3, %2; vfmadd231ps %4, %2, %0; vfmadd231ps %5, %2, %1"
                     : "+v"(sums[0]), "+v"(sums[1]), "=&v"(spread)
                     : "m"(factor), "v"(row[0]), "v"(row[1]));
    return;
  }
#endif
  UNROLL for (int v = 0; v < Vecs; ++v) sums[v] += factor * row[v];
}

// Two steps of depth: sums[r][v] += left[r * stride + k] * the k-th row at right(v), in a matrix of `columns`.
template <int Rows, int Vecs, class Right>
INLINE void multiply_pair(Vec (&sums)[Rows][Vecs], const float* left, i64 stride, i64 columns, Right right) {
  UNROLL for (int k = 0; k < 2; ++k) {
    Vec row[Vecs];
    UNROLL for (int v = 0; v < Vecs; ++v) {
      if constexpr (std::is_same_v<decltype(right(v)), const BFloat*>) {
        Words pairs = read<Words>(right(v));
        row[v] = (Vec)(k ? pairs & 0xffff0000 : pairs << 16);
      } else {
        row[v] = load(right(v) + k * columns);
      }
    }
    constexpr bool TIGHT = Rows * Vecs > REGISTERS / 2;
    UNROLL for (int r = 0; r < Rows; ++r) add_scaled<TIGHT>(sums[r], left[r * stride + k], row);
    if constexpr (TIGHT) __asm__ volatile("" ::: "memory");  // or the compiler loads both steps' operands at once, and spills
  }
}

template <class T> INLINE Vec multiply_lanes(Vec sums, const float* left, const T* right) {
  return sums + load(left) * load(right);
}

// sums[r][v] += the sum over k < depth of left[r * stride + k] * right[k][column + v * LANES].
template <int Rows, int Vecs, class T>
INLINE void accumulate(Vec (&sums)[Rows][Vecs], const float* left, i64 stride, const T* const* right, i64 column,
                       i64 depth) {
  for (i64 k = 0; k < depth; ++k) {
    Vec row[Vecs];
    UNROLL for (int v = 0; v < Vecs; ++v) row[v] = load(right[k] + column + v * LANES);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] += left[r * stride + k] * row[v];
  }
}

// out[Rows, width] += left[Rows, depth] · right, whose rows are scattered and padded to whole vectors.
template <int Rows, class T>
void add_product(float* out, i64 out_stride, i64 width, const float* left, i64 left_stride, const T* const* right,
                 i64 depth, Stream& ahead) {
  i64 column = 0;
  for (; column + TILE_COLUMNS <= width; column += TILE_COLUMNS) {
    ahead.step();
    Vec sums[Rows][TILE_VECS];
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < TILE_VECS; ++v) sums[r][v] = load(out + r * out_stride + column + v * LANES);
    accumulate(sums, left, left_stride, right, column, depth);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < TILE_VECS; ++v) store(out + r * out_stride + column + v * LANES, sums[r][v]);
  }
  for (; column < width; column += LANES) {
    Vec sums[Rows][1];
    UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = load(out + r * out_stride + column, width - column);
    accumulate(sums, left, left_stride, right, column, depth);
    UNROLL for (int r = 0; r < Rows; ++r) store(out + r * out_stride + column, sums[r][0], width - column);
  }
}

}  // namespace
