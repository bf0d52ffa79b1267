// Paged attention. Keys and values are right operands, so neither product sums across lanes, and the query heads of a
// group share every load.
#pragma once

#include "amx_attention.h"
#include "kv_pages.h"
#include "product.h"
#include "rowwise.h"

namespace {

struct RotateAndStore {
  float* qkv;
  void* cache;
  const int32_t* slots;
  const float *rotation, *query_norm, *key_norm, *query_scales;
  i64 rows, half, norm_stride, normalise_values;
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
      if (query_scales)
        for (i64 i = 0; i < heads.queries * size; ++i) first[i] *= query_scales[row];
      i64 page = slots[row] / PAGE, place = slots[row] % PAGE;
      for (i64 head = 0; head < heads.keys; ++head) {
        const float *key = first + (heads.queries + head) * size, *value = key + heads.keys * size;
        const float value_scale = normalise_values ? inverse_rms(value, size, eps) : 1;
        constexpr int P = PAIR<T>;
        T* keys = static_cast<T*>(cache) + heads.keys_at(page, head) + place * P;
        T* values = static_cast<T*>(cache) + heads.values_at(page, head) + place / P * P * heads.padded() + place % P;
        for (i64 first = 0; first < size; first += LANES) {
          T narrow[2][LANES];
          store(narrow[0], load(key + first, size - first));
          store(narrow[1], load(value + first, size - first) * value_scale);
          UNROLL for (int i = 0; i < LANES; i += P) std::memcpy(keys + (first + i) * PAGE, narrow[0] + i, P * sizeof(T));
          UNROLL for (int i = 0; i < LANES; ++i) values[(first + i) * P] = narrow[1][i];
        }
      }
    });
  }
};

// Stages the unnormalised weights of scale · scores[first, last), and zeros in the rest of the `width`. Returns their sum,
// with the weight of one more score, the `sink`.
template <class Left>
NOINLINE float softmax(Left* weights, float* scores, float sink, float scale, i64 first, i64 last, i64 width) {
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + last, scores + width, -INFINITY);
  Vec highest[2] = {splat(sink), splat(sink)}, total{};
  for (i64 i = 0; i < width; i += 2 * LANES)
    UNROLL for (int v = 0; v < 2; ++v) highest[v] = larger(highest[v], load(scores + i + v * LANES));
  const float peak = largest(larger(highest[0], highest[1]));
  for (i64 i = 0; i < width; i += 2 * LANES) {
    Vec both[2];
    UNROLL for (int v = 0; v < 2; ++v) both[v] = exponential((load(scores + i + v * LANES) - peak) * scale);
    stage(weights + i, both[0], both[1]);
    total += both[0] + both[1];
  }
  return sink == -INFINITY ? sum(total) : sum(total) + std::exp((sink - peak) * scale);
}

// scores = cap · tanh(scores / cap)
NOINLINE void cap_softly(float* scores, float cap, i64 width) {
  for (i64 i = 0; i < width; i += LANES)
    store(scores + i, cap - 2 * cap / (exponential(load(scores + i) * (2 / cap)) + 1.f));
}

constexpr int MOST_QUERY_ROWS = 16;

struct AttentionTile { int32_t first_row, rows, position, first_page, horizon; };

struct Attention {
  float* out;
  const float* qkv;
  const void* cache;
  const AttentionTile* tiles;
  const int32_t* pages;
  const float* sinks;
  i64 tile_count, window, causal;
  Heads heads;
  double soft_cap;

  i64 oldest(const AttentionTile& tile, i64 token) const { return std::max<i64>(0, tile.position + token + 1 - window); }
  i64 past_newest(const AttentionTile& tile, i64 token) const {
    return std::max<i64>(causal ? 0 : tile.horizon, tile.position + token + 1);
  }

  template <class T> Context<T> context(const AttentionTile& tile, i64 head, i64 first_token, i64 last_token) const {
    const i64 begin = oldest(tile, first_token) / PAGE * PAGE, end = tile.rows ? past_newest(tile, last_token) : 0;
    return {static_cast<const T*>(cache) + heads.keys_at(0, head), pages + tile.first_page, heads.keys_at(1, 0), begin, end};
  }

  // With `Cold`, it fetches the keys just ahead, and the values that go with those in hand, a little at each step.
  template <int Rows, bool Cold, class T>
  NOINLINE void score(float* scores, i64 width, const Staged<T>* queries, i64 stride, const Context<T>& seen) const {
    const i64 half = PAGE * heads.padded();
    for (i64 key = seen.begin; key < seen.end; key += TILE_COLUMNS) {
      const T *columns[TILE_VECS], *ahead[TILE_VECS];
      for (int v = 0; v < TILE_VECS; ++v) {
        const i64 at = key + v * LANES;
        columns[v] = seen.keys(at) + at % PAGE * PAIR<T>;
        ahead[v] = seen.keys(at + KEYS_AHEAD);
      }
      Vec sums[Rows][TILE_VECS] = {};
      for (i64 k = 0; k < heads.size; k += 2) {
        UNROLL for (int v = 0; Cold && v < TILE_VECS; v += PAGE / LANES) {
          prefetch(columns[v] + half + k * PAGE, 2 * PAGE * sizeof(T));
          prefetch(ahead[v] + k * PAGE, 2 * PAGE * sizeof(T));
        }
        multiply_pair(sums, queries + k, stride, PAGE, [&](int v) { return columns[v] + k * PAGE; });
      }
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < TILE_VECS; ++v) store(scores + r * width + key - seen.begin + v * LANES, sums[r][v]);
    }
  }

  // Vecs vectors of the output from `column`. Meanwhile as many keys of `next` are fetched.
  template <int Rows, int Vecs, class T>
  NOINLINE void mix(float* const* to, const float* totals, i64 column, const Staged<T>* weights, i64 width,
                    const Context<T>& seen, KeyStream<T>& next) const {
    constexpr int STEP = 2 * Vecs * LANES;
    const i64 padded = heads.padded();
    Vec sums[Rows][Vecs] = {};
    for (i64 key = seen.begin; key < seen.end; key += PAGE, weights += PAGE) {
      const T* values = seen.keys(key) + PAGE * padded + column * PAIR<T>;
      const T* ahead = next.take(PAGE / 2 * STEP, values);
      const i64 count = std::min<i64>(PAGE, seen.end - key);
      for (i64 k = 0; k + 1 < count; k += 2, values += 2 * padded, ahead += STEP) {
        prefetch(ahead, STEP * sizeof(T));
        multiply_pair(sums, weights + k, width, padded, [&](int v) { return values + v * LANES * PAIR<T>; });
      }
      if (count % 2) {  // the slot after the last may hold NaN
        T alone[2 * Vecs * LANES] = {};
        UNROLL for (int i = 0; i < Vecs * LANES; ++i) alone[i * PAIR<T>] = values[i * PAIR<T>];
        multiply_pair(sums, weights + count - 1, width, Vecs * LANES,
                      [&](int v) -> const T* { return alone + v * LANES * PAIR<T>; });
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      UNROLL for (int v = 0; v < Vecs; ++v)
        store(to[r] + column + v * LANES, sums[r][v] * (1 / totals[r]), heads.size - column - v * LANES);
  }

  // How many rows of queries meet the keys together. With more than TILE_ROWS, the products are in AMX tiles.
  int most_rows() const {
#ifdef __AMX_BF16__
    if (heads.padded() % AMX_DEPTH == 0) return AMX_ROWS;
#endif
    return TILE_ROWS;
  }

  template <class T>
  void score_rows(i64 rows, bool cold, float* scores, i64 width, const Staged<T>* queries, i64 stride,
                  const Context<T>& seen) const {
#ifdef __AMX_BF16__
    if (most_rows() == AMX_ROWS) return score_in_tiles(rows, cold, scores, width, queries, stride, seen);
#endif
    with_constant<TILE_ROWS>(rows, [&](auto height) {
      if (cold) score<height.value, true>(scores, width, queries, stride, seen);
      else score<height.value, false>(scores, width, queries, stride, seen);
    });
  }

  template <class T>
  void mix_rows(i64 rows, float* const* to, const float* totals, const Staged<T>* weights, i64 width,
                const Context<T>& seen, KeyStream<T>& next) const {
#ifdef __AMX_BF16__
    if (most_rows() == AMX_ROWS) return mix_in_tiles(rows, to, totals, heads, weights, width, seen, next);
#endif
    for (i64 column = 0; column < heads.size; column += TILE_COLUMNS)
      with_constant<TILE_ROWS>(rows, [&](auto height) {
        with_constant<TILE_VECS>(ceil_div(heads.size - column, LANES), [&](auto vecs) {
          mix<decltype(height)::value, vecs.value>(to, totals, column, weights, width, seen, next);
        });
      });
  }

  // Rows of a tile's queries for one key head, from number `first`. They are numbered by token, then by query head.
  template <class T> void attend(const AttentionTile& tile, i64 head, i64 first, i64 rows, KeyStream<T>& next) const {
    const int32_t group = heads.queries / heads.keys;
    const i64 size = heads.size, stride = round_up(size, 2 * LANES);
    const Context<T> seen = context<T>(tile, head, first / group, (first + rows - 1) / group);
    const i64 width = round_up(seen.end - seen.begin, TILE_COLUMNS) + 2 * LANES;  // rows a power of two apart clash in L1

    float* scores = own_scratch<float>(rows * (2 * width + stride));
    auto *weights = reinterpret_cast<Staged<T>*>(scores + rows * width), *queries = weights + rows * width;
    float *to[MOST_QUERY_ROWS], totals[MOST_QUERY_ROWS];
    int32_t tokens[MOST_QUERY_ROWS];
    for (int32_t r = 0, number = first; r < rows; ++r, ++number) {
      const i64 row = tile.first_row + (tokens[r] = number / group), column = (head * group + number % group) * size;
      stage(queries + r * stride, qkv + row * heads.qkv_width() + column, size, stride);
      to[r] = out + row * heads.queries * size + column;
    }
    score_rows(rows, first == 0, scores, width, queries, stride, seen);
    for (int r = 0; soft_cap && r < rows; ++r)  // the scores are not yet divided by sqrt(size)
      cap_softly(scores + r * width, soft_cap * std::sqrt(float(size)), seen.end - seen.begin);
    for (int r = 0; r < rows; ++r) {
      const float sink = sinks ? sinks[head * group + (first + r) % group] * std::sqrt(float(size)) : -INFINITY;
      totals[r] = softmax(weights + r * width, scores + r * width, sink, 1 / std::sqrt(float(size)),
                          oldest(tile, tokens[r]) - seen.begin, past_newest(tile, tokens[r]) - seen.begin,
                          round_up(seen.end - seen.begin, 2 * LANES));
    }
    mix_rows(rows, to, totals, weights, width, seen, next);
  }

  // Neighbouring tasks share a key head, so that the tiles of a prompt find its keys and values in L2.
  template <class T> void run(Worker& worker) const {
    worker.run(tile_count * heads.keys, [&](i64 task, i64 next_task) {
      const AttentionTile &tile = tiles[task % tile_count], &next_tile = tiles[next_task % tile_count];
      KeyStream<T> next{context<T>(next_tile, next_task / tile_count, 0, 0), PAGE * heads.padded()};
      const bool is_same = next_tile.first_page == tile.first_page && next_task / tile_count == task / tile_count;
      if (is_same) next.position = next.context.end;
      const i64 queries = tile.rows * (heads.queries / heads.keys);
      for (i64 first = 0; first < queries; first += most_rows())
        attend<T>(tile, task / tile_count, first, std::min<i64>(most_rows(), queries - first), next);
    });
#ifdef __AMX_BF16__
    AmxTiles::make_full();
#endif
  }
};

}  // namespace
