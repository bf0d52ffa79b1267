// SGMV by itself. A task is one tile of rows and one slice of columns: it shrinks and expands each adapter of the tile's stack,
// RANK_BLOCK ranks at a time, straight from the paged pool. The work follows the true rank.
#pragma once

#include "product.h"
#include "team.h"

namespace {

constexpr int MAX_STACK = 4, ROW_ALIGN = 16, RANK_BLOCK = 16, LORA_TILE_ROWS = 24;
constexpr int KEPT = 0, REMOVED = -1, HEAD_COLUMNS = 1024;
constexpr int SHRINK_ROWS = REGISTERS / 8, SHRINK_RANKS = 4;

struct LoraTile { int32_t first_row, rows, slots[MAX_STACK]; };
struct LoraEntry { i64 rank, a, b, bias, gain, shift, row_map, rows; };

// The factors of the LoRA that a thread will apply next. They are fetched while it computes this one.
struct NextFactors {
  struct Range { const void* first; i64 bytes; } a, b;
};

struct Lora {
  float* out;
  const void* x;  // rows of floats, or for an embedding its tokens
  const LoraTile* tiles;
  const float* factors;
  const void* values;
  const int32_t* pages;
  const LoraEntry* entries;
  const float* scales;
  i64 tile_count, inputs, outputs, page_bits, page_stride, pages_per_slot, targets, first_target, slices, widths[3];
  double embedding_scale;

  template <class T> INLINE const T* row(i64 slot, i64 offset) const {
    i64 page = pages[slot * pages_per_slot + (offset >> page_bits)];
    return static_cast<const T*>(values) + page * page_stride + (offset & ((i64{1} << page_bits) - 1));
  }

  template <class T> INLINE int32_t mapped(i64 slot, const LoraEntry& entry, i64 token) const {
    return read<int32_t>(row<T>(slot, entry.row_map + token * (sizeof(int32_t) / sizeof(T))));
  }

  // That many values from an offset, or as many of them as follow each other in the pool.
  template <class T> NextFactors::Range range(i64 slot, i64 offset, i64 values) const {
    const i64 in_page = page_stride - (offset & ((i64{1} << page_bits) - 1));
    return {row<T>(slot, offset), std::min(in_page, values) * i64{sizeof(T)}};
  }

  // Calls body(first column, columns) for stretches of a row that are contiguous in the pool. Most rows are one.
  template <class Body> INLINE void for_stretches(i64 width, Body&& body) const {
    const i64 overhang = page_stride - (i64{1} << page_bits);
    for (i64 column = 0; column < width; column += overhang) body(column, std::min(overhang, width - column));
  }

  // Calls body(slot, entry, scale) for each adapter of a tile's stack.
  template <class Body> INLINE void for_stack(i64 tile, i64 slice, Body&& body) const {
    for (int level = 0; level < MAX_STACK && tiles[tile].rows; ++level)
      if (i64 slot = tiles[tile].slots[level]; slot >= 0) {
        i64 at = slot * targets + first_target + slice;
        body(slot, entries[at], factors[tile * MAX_STACK + level] * scales[at]);
      }
  }

  // Queues the factors that this thread is likely to apply, for the product before to fetch.
  template <class T> void queue_factors(Worker& worker) const {
    const i64 count = slices * tile_count;
    for (i64 task = worker.first_task(count, worker.thread); task < worker.first_task(count, worker.thread + 1); ++task)
      for_stack(task % tile_count, task / tile_count, [&](i64 slot, const LoraEntry& entry, float) {
        if (!entry.rank) return;
        const auto a = range<T>(slot, entry.a, entry.rank * round_up(inputs, ROW_ALIGN));
        const auto b = range<T>(slot, entry.b, entry.rank * round_up(widths[task / tile_count], ROW_ALIGN));
        worker.next_factors.add(a.first, a.bytes);
        worker.next_factors.add(b.first, b.bytes);
      });
  }

  // low[r][j] = scale * dot(rows[r], a[j])
  template <int Rows, class T>
  void shrink(float* low, const float* rows, const T* const* a, float scale, Stream& ahead) const {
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
    for (; k + LANES <= inputs; k += LANES) {
      ahead.step();
      step(k, LANES);
    }
    if (k < inputs) step(k, inputs - k);
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int j = 0; j < SHRINK_RANKS; ++j) low[r * RANK_BLOCK + j] = scale * sum(sums[r][j]);
  }

  // columns += low · the `ranks` rows of Bᵀ that start at `offset`
  template <class T>
  void expand(float* columns, i64 height, i64 width, const float* low, i64 slot, i64 offset, i64 ranks,
              NextFactors::Range next = {}) const {
    Stream ahead(next.first, next.bytes, ceil_div(height, TILE_ROWS) * ceil_div(width, TILE_COLUMNS));
    for_stretches(width, [&](i64 column, i64 count) {
      const T* b[RANK_BLOCK];
      for (i64 j = 0; j < ranks; ++j) b[j] = row<T>(slot, offset + j * round_up(width, ROW_ALIGN) + column);
      for (i64 r = 0; r < height; r += TILE_ROWS)
        with_constant<TILE_ROWS>(height - r, [&](auto rows) {
          float* to = columns + r * outputs + column;
          add_product<rows.value>(to, outputs, count, low + r * RANK_BLOCK, RANK_BLOCK, b, ranks, ahead);
        });
    });
  }

  // columns = (1 + gain) (columns + scale · bias) + shift, for `width` of a slice's columns from `first`
  template <class T>
  void finish(float* columns, i64 stride, i64 height, i64 first, i64 width, i64 slot, const LoraEntry& entry,
              float scale) const {
    for (i64 k = 0; k < width && (entry.bias || entry.gain || entry.shift); k += LANES) {
      auto vector = [&](i64 offset) { return offset ? load(row<T>(slot, offset + first + k)) : Vec{}; };
      Vec bias = scale * vector(entry.bias), gain = 1.f + vector(entry.gain), shift = vector(entry.shift);
      for (float* at = columns + k; at < columns + height * stride; at += stride)
        store(at, (load(at, width - k) + bias) * gain + shift, width - k);
    }
  }

  template <class T>
  void apply(const LoraTile& tile, i64 slice, i64 slot, const LoraEntry& entry, float scale, NextFactors next = {},
             bool fetched = false) const {
    const i64 width = widths[slice], padded = round_up(width, ROW_ALIGN);
    float* columns = out + tile.first_row * outputs;
    for (i64 before = 0; before < slice; ++before) columns += widths[before];

    for (i64 first = 0; first < entry.rank; first += RANK_BLOCK) {
      const float* rows = static_cast<const float*>(x) + tile.first_row * inputs;
      const i64 ranks = std::min<i64>(RANK_BLOCK, entry.rank - first), b = entry.b + first * padded;
      const T* a[RANK_BLOCK];
      for (i64 j = 0; j < round_up(ranks, SHRINK_RANKS); ++j)  // spare lanes repeat the last row; their sums go unused
        a[j] = row<T>(slot, entry.a + (first + std::min(j, ranks - 1)) * round_up(inputs, ROW_ALIGN));
      // Memory streams far faster front to back than in the interleaved order in which the products read it.
      const i64 stretch = std::min(width, page_stride - (i64{1} << page_bits));
      for (i64 j = 0; j < ranks && !fetched; ++j) prefetch(a[j], inputs * sizeof(T));
      for (i64 j = 0; j < ranks && !fetched; ++j) prefetch(row<T>(slot, b + j * padded), stretch * sizeof(T));

      const i64 steps = ceil_div(tile.rows, SHRINK_ROWS) * ceil_div(ranks, SHRINK_RANKS) * ceil_div(inputs, LANES);
      Stream ahead(next.a.first, next.a.bytes, steps);
      float low[LORA_TILE_ROWS * RANK_BLOCK];
      for (i64 r = 0; r < tile.rows; r += SHRINK_ROWS)
        for (i64 j = 0; j < ranks; j += SHRINK_RANKS)
          with_constant<SHRINK_ROWS>(tile.rows - r, [&](auto height) {
            shrink<height.value>(low + r * RANK_BLOCK + j, rows + r * inputs, a + j, scale, ahead);
          });
      expand<T>(columns, tile.rows, width, low, slot, b, ranks, next.b);
      next = {};
      fetched = false;
    }
    finish<T>(columns, outputs, tile.rows, 0, width, slot, entry, scale);
  }

  template <class T> void run(Worker& worker) const {
    worker.run(tile_count * slices, [&](i64 task, i64) {
      for_stack(task / slices, task % slices, [&](i64 slot, const LoraEntry& entry, float scale) {
        apply<T>(tiles[task / slices], task % slices, slot, entry, scale);
      });
    });
  }

  // `inputs` is the vocabulary.
  template <class T> void adapt_embedding(Worker& worker) const {
    worker.run(tile_count, [&](i64 index, i64) {
      const i64 height = tiles[index].rows, padded = round_up(outputs, ROW_ALIGN);
      const int32_t* ids = static_cast<const int32_t*>(x) + tiles[index].first_row;
      float* columns = out + tiles[index].first_row * outputs;
      for_stack(index, 0, [&](i64 slot, const LoraEntry& entry, float scale) {
        for (i64 r = 0; r < height && entry.row_map; ++r)
          if (i64 own = mapped<T>(slot, entry, ids[r]); own > KEPT) {
            const T* from = row<T>(slot, entry.rows + (own - 1) * padded);
            for (i64 k = 0; k < outputs; k += LANES)
              store(columns + r * outputs + k, load(from + k) * float(embedding_scale), outputs - k);
          }
        for (i64 first = 0; first < entry.rank; first += RANK_BLOCK) {
          const i64 ranks = std::min<i64>(RANK_BLOCK, entry.rank - first);
          float low[LORA_TILE_ROWS * RANK_BLOCK];
          for (i64 r = 0; r < height; ++r)
            for (i64 j = 0; j < ranks; ++j) {
              const T* value = row<T>(slot, entry.a + (first + j) * round_up(inputs, ROW_ALIGN) + ids[r]);
              low[r * RANK_BLOCK + j] = scale * float(embedding_scale) * load(value, 1)[0];
            }
          expand<T>(columns, height, outputs, low, slot, entry.b + first * padded, ranks);
        }
        finish<T>(columns, outputs, height, 0, outputs, slot, entry, scale);
      });
    });
  }

  template <class T> void adapt_head(Worker& worker) const {
    const i64 blocks = ceil_div(outputs, HEAD_COLUMNS);
    worker.run(tile_count * blocks, [&](i64 task, i64) {
      const LoraTile& tile = tiles[task / blocks];
      const float* rows = static_cast<const float*>(x) + tile.first_row * inputs;
      float* logits = out + tile.first_row * outputs;
      const i64 stop = std::min(outputs, (task % blocks + 1) * HEAD_COLUMNS);
      for_stack(task / blocks, 0, [&](i64 slot, const LoraEntry& entry, float) {
        for (i64 token = task % blocks * HEAD_COLUMNS; token < stop && entry.row_map;) {
          const T* own[SHRINK_RANKS];
          i64 tokens[SHRINK_RANKS], count = 0;
          for (; token < stop && count < SHRINK_RANKS; ++token) {
            i64 number = mapped<T>(slot, entry, token);
            for (i64 r = 0; r < tile.rows && number == REMOVED; ++r) logits[r * outputs + token] = -INFINITY;
            if (number <= KEPT) continue;
            own[count] = row<T>(slot, entry.rows + (number - 1) * round_up(inputs, ROW_ALIGN));
            prefetch(own[count] + 2 * SHRINK_RANKS * inputs, inputs * sizeof(T));
            tokens[count++] = token;
          }
          if (!count) break;
          std::fill(own + count, own + SHRINK_RANKS, own[0]);
          float sums[LORA_TILE_ROWS * RANK_BLOCK];
          Stream nothing;
          for (i64 r = 0; r < tile.rows; r += SHRINK_ROWS)
            with_constant<SHRINK_ROWS>(tile.rows - r, [&](auto height) {
              shrink<height.value>(sums + r * RANK_BLOCK, rows + r * inputs, own, 1.f, nothing);
            });
          for (i64 r = 0; r < tile.rows; ++r)
            for (i64 j = 0; j < count; ++j) logits[r * outputs + tokens[j]] = sums[r * RANK_BLOCK + j];
        }
      });
    });
  }
};

}  // namespace
