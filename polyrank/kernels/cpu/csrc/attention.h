// Paged attention. For each key head a page holds the keys transposed, [size][PAGE], then the values, [PAGE][size],
// with `size` padded to whole vectors. Both products are then broadcasts and multiply-adds, with no sums across
// lanes, and the query heads of a group share every load.
#pragma once

#include <vector>

#include "rowwise.h"

namespace {

constexpr int PAGE = 16, HEAD_ALIGN = 16;
constexpr int KEY_BLOCK = 64;  // keys whose values are mixed at a time; they stay in L1

struct Heads {
  i64 queries, keys, size;

  i64 padded() const { return round_up(size, HEAD_ALIGN); }
  i64 qkv_width() const { return (queries + 2 * keys) * size; }
  i64 keys_at(i64 page, i64 head) const { return (page * keys + head) * 2 * PAGE * padded(); }
  i64 values_at(i64 page, i64 head) const { return keys_at(page, head) + PAGE * padded(); }
};

struct RotateAndStore {
  float* qkv;
  void* cache;
  const int32_t* slots;
  const float *rotation, *query_norm, *key_norm;
  i64 rows, half, norm_stride;
  Heads heads;
  double eps;

  template <class T> void run(Worker& worker) const {
    const i64 size = heads.size;
    worker.for_rows(rows, [&](i64 row) {
      float* first = qkv + row * heads.qkv_width();
      const float *cos = rotation + row * 2 * half, *sin = cos + half;
      for (i64 head = 0; head < heads.queries + heads.keys; ++head) {
        float* x = first + head * size;
        if (query_norm) normalise(x, x, (head < heads.queries ? query_norm : key_norm) + row * norm_stride, size, eps);
        for (i64 i = 0; i < half; i += LANES) {
          i64 left = half - i;
          Vec a = load(x + i, left), b = load(x + half + i, left), c = load(cos + i, left), s = load(sin + i, left);
          store(x + i, a * c - b * s, left);
          store(x + half + i, b * c + a * s, left);
        }
      }
      i64 page = slots[row] / PAGE, place = slots[row] % PAGE;
      for (i64 head = 0; head < heads.keys; ++head) {
        const float *key = first + (heads.queries + head) * size, *value = key + heads.keys * size;
        T* keys = static_cast<T*>(cache) + heads.keys_at(page, head) + place;
        T* values = static_cast<T*>(cache) + heads.values_at(page, head) + place * heads.padded();
        for (i64 i = 0; i < size; ++i) narrow(keys + i * PAGE, key[i]);
        for (i64 i = 0; i < size; ++i) narrow(values + i, value[i]);
      }
    });
  }
};

// Turns scores[first, last) into unnormalised weights, zeroes the rest of the `width`, and returns their sum.
INLINE float softmax(float* scores, i64 first, i64 last, i64 width) {
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + last, scores + width, -INFINITY);
  Vec highest = splat(-INFINITY), total{};
  for (i64 i = 0; i < width; i += LANES) highest = load(scores + i) > highest ? load(scores + i) : highest;
  float peak = highest[0];
  for (int lane = 1; lane < LANES; ++lane) peak = std::max(peak, highest[lane]);
  for (i64 i = 0; i < width; i += LANES) {
    Vec weights = exponential(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum(total);
}

struct AttentionTile { int32_t first_row, rows, position, first_page, horizon; };

struct Attention {
  float* out;
  const float* qkv;
  const void* cache;
  const AttentionTile* tiles;
  const int32_t* pages;
  i64 tile_count, window;
  Heads heads;

  // Rows of a tile's queries for one key head, from number `first`. They are numbered by token, then by query head.
  template <int Rows, class T> void attend(const AttentionTile& tile, i64 head, i64 first) const {
    const i64 group = heads.queries / heads.keys, size = heads.size, padded = heads.padded();
    auto token = [&](i64 r) { return (first + r) / group; };
    auto column = [&](i64 r) { return (head * group + (first + r) % group) * size; };
    auto oldest = [&](i64 r) { return std::max<i64>(0, tile.position + token(r) + 1 - window); };
    auto past_newest = [&](i64 r) { return std::max<i64>(tile.horizon, tile.position + token(r) + 1); };
    const i64 begin = oldest(0) / PAGE * PAGE, end = past_newest(Rows - 1);
    const i64 width = round_up(end - begin, TILE_COLUMNS);
    auto keys_of = [&](i64 key) {
      return static_cast<const T*>(cache) + heads.keys_at(pages[tile.first_page + std::min(key, end - 1) / PAGE], head);
    };

    thread_local std::vector<float> scratch;
    if (i64(scratch.size()) < Rows * (2 * size + width)) scratch.resize(2 * Rows * (2 * size + width));
    float *queries = scratch.data(), *mixed = queries + Rows * size, *scores = mixed + Rows * size;
    const float scale = 1 / std::sqrt(float(size));
    for (int r = 0; r < Rows; ++r) {
      const float* query = qkv + (tile.first_row + token(r)) * heads.qkv_width() + column(r);
      for (i64 i = 0; i < size; ++i) queries[r * size + i] = query[i] * scale;
    }

    for (i64 key = begin; key < end; key += TILE_COLUMNS) {
      const T* columns[TILE_VECS];
      for (int v = 0; v < TILE_VECS; ++v) {
        i64 at = key + v * LANES;
        columns[v] = keys_of(at) + at % PAGE;
        if (!first && at % PAGE == 0 && at < end) prefetch(columns[v], 2 * PAGE * padded * sizeof(T));
      }
      Vec sums[Rows][TILE_VECS] = {};
      accumulate(sums, queries, size, size, [&](i64 k, int v) { return load(columns[v] + k * PAGE); });
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < TILE_VECS; ++v) store(scores + r * width + key - begin + v * LANES, sums[r][v]);
    }

    float totals[Rows];
    for (int r = 0; r < Rows; ++r)
      totals[r] = softmax(scores + r * width, oldest(r) - begin, past_newest(r) - begin, width);

    std::fill_n(mixed, Rows * size, 0.f);
    for (i64 key = begin; key < end; key += KEY_BLOCK) {
      const T* values[KEY_BLOCK];
      for (int at = 0; at < KEY_BLOCK; at += PAGE) {
        const T* page = keys_of(key + at) + PAGE * padded;
        for (int place = 0; place < PAGE; ++place) values[at + place] = page + place * padded;
      }
      add_product<Rows>(mixed, size, size, scores + key - begin, width, values, std::min<i64>(KEY_BLOCK, end - key));
    }
    for (int r = 0; r < Rows; ++r) {
      float* to = out + (tile.first_row + token(r)) * heads.queries * size + column(r);
      float share = 1 / totals[r];
      for (i64 i = 0; i < size; ++i) to[i] = mixed[r * size + i] * share;
    }
  }

  template <class T> void run(Worker& worker) const {
    worker.run(tile_count * heads.keys, [&](i64 task, i64) {
      const AttentionTile& tile = tiles[task / heads.keys];
      i64 queries = tile.rows * (heads.queries / heads.keys);
      for (i64 first = 0; first < queries; first += TILE_ROWS)
        with_constant<TILE_ROWS>(queries - first, [&](auto rows) {
          attend<rows.value, T>(tile, task % heads.keys, first);
        });
    });
  }
};

}  // namespace
