// out = x Wᵀ + bias on packed weights.
//
// W is cut into panels of PANEL outputs. A panel is [depth][PANEL], or for bfloat16 [depth / 2][PANEL][2], so that it
// is read once, front to back. x is first staged into blocks of up to BLOCK_ROWS rows, [depth / STRIP][rows][STRIP].
// Each output is summed in the same order whatever the batch, so a row's result does not depend on its neighbours.
#pragma once

#include "team.h"

namespace {

constexpr int PANEL = 2 * LANES, STRIP = 32, BLOCK_ROWS = REGISTERS == 32 ? 12 : 6;
constexpr i64 GROUP_BYTES = 256 << 10;  // staged rows that meet each panel in turn; they should stay in L2

#ifdef __AVX512BF16__
template <class T> using Staged = std::conditional_t<std::is_same_v<T, BFloat>, BFloat, float>;

INLINE void stage(BFloat* to, const float* from, i64 count) {
  auto pairs = _mm512_cvtne2ps_pbh(load(from + LANES, count - LANES), load(from, count));
  std::memcpy(to, &pairs, sizeof pairs);
}

// Two steps of depth for every row.
template <int Rows> INLINE void multiply_pair(Vec (&sums)[Rows][2], const BFloat* x, const BFloat* weights) {
  __m512bh left = read<__m512bh>(weights), right = read<__m512bh>(weights + PANEL);
  UNROLL for (int r = 0; r < Rows; ++r) {
    auto pair = (__m512bh)_mm512_set1_epi32(read<int32_t>(x + r * STRIP));
    sums[r][0] = _mm512_dpbf16_ps(sums[r][0], left, pair);
    sums[r][1] = _mm512_dpbf16_ps(sums[r][1], right, pair);
  }
}
#else
template <class T> using Staged = float;
#endif

INLINE void stage(float* to, const float* from, i64 count) {
  UNROLL for (int i = 0; i < STRIP; i += LANES) store(to + i, load(from + i, count - i));
}

template <int Rows, class T> INLINE void multiply_pair(Vec (&sums)[Rows][2], const float* x, const T* weights) {
  UNROLL for (int k = 0; k < 2; ++k) {
    Vec row[2];
    UNROLL for (int v = 0; v < 2; ++v) {
      if constexpr (std::is_same_v<T, BFloat>) {
        Words pairs = read<Words>(weights + v * PANEL);
        row[v] = (Vec)(k ? pairs & 0xffff0000 : pairs << 16);
      } else {
        row[v] = load(weights + k * PANEL + v * LANES);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < 2; ++v) sums[r][v] += x[r * STRIP + k] * row[v];
    __asm__ volatile("" ::: "memory");  // or the compiler loads both steps' operands at once, and spills
  }
}

struct Linear {
  float* out;
  const float* x;
  const void* weight;
  const float* bias;
  i64 rows, outputs, inputs;

  i64 depth() const { return round_up(inputs, STRIP); }
  i64 scratch_bytes() const { return round_up(rows, BLOCK_ROWS) * depth() * sizeof(float); }

  // One block against one panel. Meanwhile this block's share of the next panel is fetched, `pace` bytes a step.
  template <int Rows, class T>
  __attribute__((noinline)) void multiply(i64 row, i64 column, const Staged<T>* block, const T* panel,
                                          const char* ahead, i64 pace) const {
    Vec sums[Rows][2] = {};
    for (i64 strips = depth() / STRIP; strips--; block += Rows * STRIP) {
      _Pragma("GCC unroll 2") for (int k = 0; k < STRIP; k += 2, panel += 2 * PANEL, ahead += pace) {
        prefetch(ahead, 2 * PANEL * sizeof(T));
        multiply_pair(sums, block + k, panel);
      }
    }
    UNROLL for (int v = 0; v < 2; ++v) {
      i64 at = column + v * LANES;
      Vec offset = bias ? load(bias + at, outputs - at) : Vec{};
      UNROLL for (int r = 0; r < Rows; ++r) store(out + (row + r) * outputs + at, sums[r][v] + offset, outputs - at);
    }
  }

  template <class T> void run(Worker& worker) const {
    auto* staged = reinterpret_cast<Staged<T>*>(worker.shared);
    const i64 blocks = ceil_div(rows, BLOCK_ROWS), padded = depth();
    auto first_row = [&](i64 block) { return block * rows / blocks; };

    worker.run(blocks, [&](i64 block, i64) {
      i64 row = first_row(block), height = first_row(block + 1) - row;
      for (i64 r = 0; r < height; ++r)
        for (i64 k = 0; k < padded; k += STRIP)
          stage(staged + row * padded + k * height + r * STRIP, x + (row + r) * inputs + k, inputs - k);
    });

    const i64 panels = ceil_div(outputs, PANEL);
    const i64 groups = ceil_div(blocks, std::max<i64>(8, GROUP_BYTES / (BLOCK_ROWS * padded * sizeof *staged)));
    auto panel = [&](i64 task) { return static_cast<const T*>(weight) + task % panels * PANEL * padded; };
    worker.run(groups * panels, [&](i64 task, i64 next) {
      i64 first = task / panels * blocks / groups, last = (task / panels + 1) * blocks / groups;
      i64 pace = ceil_div(2 * PANEL * sizeof(T), last - first);
      for (i64 block = first; block < last; ++block) {
        i64 row = first_row(block);
        const char* ahead = reinterpret_cast<const char*>(panel(next)) + (block - first) * pace * padded / 2;
        with_constant<BLOCK_ROWS>(first_row(block + 1) - row, [&](auto height) {
          multiply<height.value>(row, task % panels * PANEL, staged + row * padded, panel(task), ahead, pace);
        });
      }
    });
  }
};

// Rows of a packed matrix, so that a tied embedding and head are stored once.
struct Embed {
  float* out;
  const void* weight;
  const int32_t* ids;
  i64 rows, width;
  double scale;

  template <class T> void run(Worker& worker) const {
    constexpr int PAIR = std::is_same_v<T, BFloat> ? 2 : 1;
    worker.for_rows(rows, [&](i64 row) {
      i64 id = ids[row];
      const T* first = static_cast<const T*>(weight) + id / PANEL * PANEL * round_up(width, STRIP) + id % PANEL * PAIR;
      for (i64 k = 0; k < width; k += LANES) {
        T values[LANES];
        for (int i = 0; i < LANES; ++i) values[i] = first[(k + i) / PAIR * PAIR * PANEL + i % PAIR];
        store(out + row * width + k, load(values) * float(scale), width - k);
      }
    });
  }
};

}  // namespace
