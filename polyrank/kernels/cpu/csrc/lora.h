// SGMV. A task is one tile of rows and one slice of columns: it shrinks and expands each adapter of the tile's stack,
// RANK_BLOCK ranks at a time, straight from the paged pool. The work follows the true rank.
#pragma once

#include "team.h"

namespace {

constexpr int MAX_STACK = 4, ROW_ALIGN = 16, RANK_BLOCK = 16, LORA_TILE_ROWS = 24;
constexpr int SHRINK_ROWS = REGISTERS / 8, SHRINK_RANKS = 4;

struct LoraTile { int32_t first_row, rows, slots[MAX_STACK]; };
struct LoraEntry { i64 rank, a, b; };

struct Lora {
  float* out;
  const float* x;
  const LoraTile* tiles;
  const float* factors;
  const void* values;
  const int32_t* pages;
  const LoraEntry* entries;
  const float* scales;
  i64 tile_count, inputs, outputs, page_bits, page_stride, pages_per_slot, targets, first_target, slices, widths[3];

  template <class T> INLINE const T* row(i64 slot, i64 offset) const {
    i64 page = pages[slot * pages_per_slot + (offset >> page_bits)];
    return static_cast<const T*>(values) + page * page_stride + (offset & ((i64{1} << page_bits) - 1));
  }

  // low[r][j] = scale * dot(rows[r], a[j])
  template <int Rows, class T> void shrink(float* low, const float* rows, const T* const* a, float scale) const {
    Vec sums[Rows][SHRINK_RANKS] = {};
    auto step = [&](i64 k, i64 count) __attribute__((always_inline)) {
      Vec weights[SHRINK_RANKS];
      UNROLL for (int j = 0; j < SHRINK_RANKS; ++j) weights[j] = load(a[j] + k);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec value = load(rows + r * inputs + k, count);
        UNROLL for (int j = 0; j < SHRINK_RANKS; ++j) sums[r][j] += value * weights[j];
      }
    };
    i64 k = 0;
    for (; k + LANES <= inputs; k += LANES) step(k, LANES);
    if (k < inputs) step(k, inputs - k);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int j = 0; j < SHRINK_RANKS; ++j) low[r * RANK_BLOCK + j] = scale * sum(sums[r][j]);
  }

  template <class T> void apply(const LoraTile& tile, i64 slot, i64 slice, float factor) const {
    const i64 at = slot * targets + first_target + slice, width = widths[slice];
    const LoraEntry& entry = entries[at];
    const float* rows = x + tile.first_row * inputs;
    float* columns = out + tile.first_row * outputs;
    for (i64 before = 0; before < slice; ++before) columns += widths[before];

    for (i64 first = 0; first < entry.rank; first += RANK_BLOCK) {
      i64 ranks = std::min<i64>(RANK_BLOCK, entry.rank - first);
      const T *a[RANK_BLOCK], *b[RANK_BLOCK];
      for (i64 j = 0; j < round_up(ranks, SHRINK_RANKS); ++j) {
        i64 rank = first + std::min(j, ranks - 1);  // spare lanes repeat the last row; their sums go unused
        a[j] = row<T>(slot, entry.a + rank * round_up(inputs, ROW_ALIGN));
        b[j] = row<T>(slot, entry.b + rank * round_up(width, ROW_ALIGN));
      }
      // Memory streams far faster front to back than in the interleaved order in which the products read it.
      for (i64 j = 0; j < ranks; ++j) prefetch(a[j], inputs * sizeof(T));
      for (i64 j = 0; j < ranks; ++j) prefetch(b[j], width * sizeof(T));

      float low[LORA_TILE_ROWS * RANK_BLOCK];
      for (i64 r = 0; r < tile.rows; r += SHRINK_ROWS)
        for (i64 j = 0; j < ranks; j += SHRINK_RANKS)
          with_constant<SHRINK_ROWS>(tile.rows - r, [&](auto height) {
            shrink<height.value>(low + r * RANK_BLOCK + j, rows + r * inputs, a + j, factor * scales[at]);
          });
      for (i64 r = 0; r < tile.rows; r += TILE_ROWS)
        with_constant<TILE_ROWS>(tile.rows - r, [&](auto height) {
          add_product<height.value>(columns + r * outputs, outputs, width, low + r * RANK_BLOCK, RANK_BLOCK, b, ranks);
        });
    }
  }

  template <class T> void run(Worker& worker) const {
    worker.run(tile_count * slices, [&](i64 task, i64) {
      i64 index = task / slices;
      const LoraTile& tile = tiles[index];
      for (int level = 0; level < MAX_STACK; ++level)
        if (tile.rows && tile.slots[level] >= 0)
          apply<T>(tile, tile.slots[level], task % slices, factors[index * MAX_STACK + level]);
    });
  }
};

}  // namespace
