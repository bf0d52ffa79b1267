// Products of bfloat16 or int8 in the tile registers of Intel's AMX. A tile is 16 rows of 64 bytes.
#pragma once

#include "prefetch.h"

#ifdef __AMX_BF16__
namespace {

constexpr int AMX_ROWS = 16, AMX_DEPTH = 32;

// While it lives, this thread's eight tiles are in use. A kernel that changes their shapes makes them full again.
struct AmxTiles {
  struct alignas(CACHE_LINE) Config {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  AmxTiles() { make_full(); }
  ~AmxTiles() { _tile_release(); }

  static void make_full() { shape(AMX_ROWS, AMX_DEPTH); }

  // Tiles 0 to 3 are sums of `rows`, 4 and 5 left operands of that many rows and `depth`, and 6 and 7 right ones.
  static void shape(uint8_t rows, uint8_t depth) {
    const uint8_t left = depth * sizeof(BFloat), pairs = depth / 2;
    const Config config{1, 0, {}, {64, 64, 64, 64, left, left, 64, 64}, {rows, rows, rows, rows, rows, rows, pairs, pairs}};
    __asm__ volatile("ldtilecfg %0" : : "m"(config));  // GCC 12's intrinsic declares that it reads only eight bytes
  }
};

// The intrinsics do not tell the compiler what they read and write, so this stands between them and other accesses.
INLINE void order_memory() { __asm__ volatile("" ::: "memory"); }

INLINE void clear_tile_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

#define MULTIPLY_TILES(sums, rows, weights)               \
  if constexpr (Integers) _tile_dpbusd(sums, rows, weights); \
  else _tile_dpbf16ps(sums, rows, weights)

// The sums of 32 or 16 rows for 32 outputs. A row that was never staged spoils only its own sums.
template <bool BothHalves, bool Integers> struct TileSums {
  static constexpr int TILE_BYTES = AMX_ROWS * CACHE_LINE, STRIP_BYTES = 2 * TILE_BYTES, STRIDE = 2 * CACHE_LINE;

  // Adds the product of a strip of a block and a strip of a panel, laid out as in panel.h or w8a8.h.
  static INLINE void add(const void* block, const void* panel) {
    auto *rows = static_cast<const char*>(block), *weights = static_cast<const char*>(panel);
    order_memory();
    _tile_loadd(4, rows, CACHE_LINE);
    _tile_loadd(6, weights, STRIDE);
    MULTIPLY_TILES(0, 4, 6);
    _tile_loadd(7, weights + CACHE_LINE, STRIDE);
    MULTIPLY_TILES(1, 4, 7);
    if constexpr (BothHalves) {
      _tile_loadd(5, rows + TILE_BYTES, CACHE_LINE);
      MULTIPLY_TILES(2, 5, 6);
      MULTIPLY_TILES(3, 5, 7);
    }
    order_memory();
  }

  static INLINE void store(void* out) {
    auto* sums = static_cast<char*>(out);
    _tile_stored(0, sums, STRIDE);
    _tile_stored(1, sums + CACHE_LINE, STRIDE);
    if constexpr (BothHalves) {
      _tile_stored(2, sums + STRIP_BYTES, STRIDE);
      _tile_stored(3, sums + STRIP_BYTES + CACHE_LINE, STRIDE);
    }
    order_memory();
  }
};

// out[32 or 16][32] = block · panel, whose rows have `row_bytes`.
template <bool BothHalves, bool Integers>
NOINLINE void multiply_in_tiles(void* out, const void* block, const void* panel, i64 row_bytes, const char* ahead,
                                i64 pace) {
  using Sums = TileSums<BothHalves, Integers>;
  const i64 fetched = pace * AMX_ROWS;
  clear_tile_sums();
  for (i64 k = 0, at = 0; k < row_bytes; k += CACHE_LINE, at += Sums::STRIP_BYTES, ahead += fetched) {
    Sums::add(static_cast<const char*>(block) + at, static_cast<const char*>(panel) + at);
    prefetch(ahead, fetched);
  }
  Sums::store(out);
}

}  // namespace
#endif
