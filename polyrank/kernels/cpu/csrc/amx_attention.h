// Attention's two products in AMX tiles, for up to AMX_ROWS queries. A head's padded size is a multiple of AMX_DEPTH.
//
// Decoding uses them too, and each page is added by itself, so a row's sums do not depend on how its prompt was cut.
#pragma once

#include "amx.h"
#include "kv_pages.h"

#ifdef __AMX_BF16__
namespace {

// scores[rows][width] = queries[rows][depth] · keys, four pages at a time. If they are `cold`, it fetches the keys
// just ahead, and the values that go with those in hand.
NOINLINE void score_in_tiles(i64 rows, bool cold, float* scores, i64 width, const BFloat* queries, i64 depth,
                             const Context<BFloat>& seen) {
  const i64 stride = width * sizeof(float);
  AmxTiles::shape(rows, AMX_DEPTH);
  order_memory();
  for (i64 key = seen.begin; key < seen.end; key += 4 * PAGE, scores += 4 * PAGE) {
    clear_tile_sums();
    for (i64 k = 0; k < depth; k += AMX_DEPTH) {
      auto strip = [&](int page) __attribute__((always_inline)) {
        const BFloat* keys = seen.keys(key + page * PAGE) + k * PAGE;
        if (cold) prefetch(keys + depth * PAGE, AMX_DEPTH * PAGE * sizeof(BFloat));
        if (cold) prefetch(seen.keys(key + page * PAGE + KEYS_AHEAD) + k * PAGE, AMX_DEPTH * PAGE * sizeof(BFloat));
        return keys;
      };
      _tile_loadd(4, queries + k, depth * sizeof(BFloat));
      _tile_loadd(6, strip(0), CACHE_LINE);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, strip(1), CACHE_LINE);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(6, strip(2), CACHE_LINE);
      _tile_dpbf16ps(2, 4, 6);
      _tile_loadd(7, strip(3), CACHE_LINE);
      _tile_dpbf16ps(3, 4, 7);
    }
    _tile_stored(0, scores, stride);
    _tile_stored(1, scores + PAGE, stride);
    _tile_stored(2, scores + 2 * PAGE, stride);
    _tile_stored(3, scores + 3 * PAGE, stride);
  }
  order_memory();
}

// Copies `columns` of a page's first `count` values, with zeros for the later slots, which may hold NaN.
INLINE void copy_values(BFloat* to, const BFloat* values, i64 padded, i64 columns, i64 count) {
  for (i64 slot = 0; slot < PAGE; slot += 2, values += 2 * padded) {
    const uint32_t kept = slot + 1 < count ? 0xffffffff : slot < count ? 0xffff : 0;
    for (i64 at = 0; at < columns; at += LANES, to += 2 * LANES) {
      const Words pairs = read<Words>(values + 2 * at) & kept;
      std::memcpy(to, &pairs, sizeof pairs);
    }
  }
}

// to[r] = weights[r] · values / totals[r]. Meanwhile as many keys of `next` are fetched.
NOINLINE void mix_in_tiles(i64 rows, float* const* to, const float* totals, const Heads& heads, const BFloat* weights,
                           i64 width, const Context<BFloat>& seen, KeyStream<BFloat>& next) {
  constexpr i64 COLUMNS = 4 * LANES;
  const i64 padded = heads.padded(), last_page = (seen.end - 1) / PAGE * PAGE;
  alignas(CACHE_LINE) BFloat last_values[PAGE * COLUMNS];
  alignas(CACHE_LINE) float sums[AMX_ROWS][COLUMNS];
  AmxTiles::shape(rows, PAGE);
  for (i64 column = 0; column < padded; column += COLUMNS) {
    const i64 columns = std::min(COLUMNS, padded - column), offset = PAGE * padded + 2 * column;
    copy_values(last_values, seen.keys(last_page) + offset, padded, columns, seen.end - last_page);
    order_memory();
    clear_tile_sums();
    for (i64 key = seen.begin; key < seen.end; key += PAGE) {
      const BFloat* values = key == last_page ? last_values : seen.keys(key) + offset;
      const i64 stride = 2 * (key == last_page ? columns : padded) * sizeof(BFloat);
      if (const BFloat* ahead = next.take(PAGE * columns, nullptr)) prefetch(ahead, PAGE * columns * sizeof(BFloat));
      _tile_loadd(4, weights + key - seen.begin, width * sizeof(BFloat));
      _tile_loadd(6, values, stride);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, values + 2 * LANES, stride);
      _tile_dpbf16ps(1, 4, 7);
      if (columns < COLUMNS) continue;
      _tile_loadd(6, values + 4 * LANES, stride);
      _tile_dpbf16ps(2, 4, 6);
      _tile_loadd(7, values + 6 * LANES, stride);
      _tile_dpbf16ps(3, 4, 7);
    }
    _tile_stored(0, sums[0], sizeof sums[0]);
    _tile_stored(1, sums[0] + LANES, sizeof sums[0]);
    _tile_stored(2, sums[0] + 2 * LANES, sizeof sums[0]);
    _tile_stored(3, sums[0] + 3 * LANES, sizeof sums[0]);
    order_memory();
    for (i64 r = 0; r < rows; ++r)
      for (i64 at = 0; at < columns; at += LANES)
        store(to[r] + column + at, load(sums[r] + at) * (1 / totals[r]), heads.size - column - at);
  }
}

}  // namespace
#endif
