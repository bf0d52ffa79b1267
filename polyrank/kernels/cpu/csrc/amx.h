// Products of bfloat16 or int8 in the tile registers of Intel's AMX. A tile is 16 rows of 64 bytes.
#pragma once

#include "prefetch.h"

#ifdef __AMX_BF16__
namespace {

constexpr int AMX_ROWS = 16, AMX_DEPTH = 32;

// While it lives, this thread's eight tiles have their full size.
struct AmxTiles {
  struct alignas(CACHE_LINE) Config {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  AmxTiles() {
    static constexpr Config FULL{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&FULL);
  }
  ~AmxTiles() { _tile_release(); }
};

#define MULTIPLY_TILES(sums, rows, weights)               \
  if constexpr (Integers) _tile_dpbusd(sums, rows, weights); \
  else _tile_dpbf16ps(sums, rows, weights)

// The sums of 32 or 16 rows for 32 outputs. Tiles 0 to 3 are the sums, 4 and 5 rows, and 6 and 7 weights. A row that was
// never staged spoils only its own sums.
template <bool BothHalves, bool Integers> struct TileSums {
  static constexpr int TILE_BYTES = AMX_ROWS * CACHE_LINE, STRIP_BYTES = 2 * TILE_BYTES, STRIDE = 2 * CACHE_LINE;

  static INLINE void clear() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  // Adds the product of a strip of a block and a strip of a panel, laid out as in panel.h or w8a8.h.
  static INLINE void add(const void* block, const void* panel) {
    auto *rows = static_cast<const char*>(block), *weights = static_cast<const char*>(panel);
    __asm__ volatile("" ::: "memory");  // the intrinsics do not tell the compiler what they read and write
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
    __asm__ volatile("" ::: "memory");
  }

  static INLINE void store(void* out) {
    auto* sums = static_cast<char*>(out);
    _tile_stored(0, sums, STRIDE);
    _tile_stored(1, sums + CACHE_LINE, STRIDE);
    if constexpr (BothHalves) {
      _tile_stored(2, sums + STRIP_BYTES, STRIDE);
      _tile_stored(3, sums + STRIP_BYTES + CACHE_LINE, STRIDE);
    }
    __asm__ volatile("" ::: "memory");
  }
};

// out[32 or 16][32] = block · panel, whose rows have `row_bytes`.
template <bool BothHalves, bool Integers>
NOINLINE void multiply_in_tiles(void* out, const void* block, const void* panel, i64 row_bytes, const char* ahead,
                                i64 pace) {
  using Sums = TileSums<BothHalves, Integers>;
  const i64 fetched = pace * AMX_ROWS;
  Sums::clear();
  for (i64 k = 0, at = 0; k < row_bytes; k += CACHE_LINE, at += Sums::STRIP_BYTES, ahead += fetched) {
    Sums::add(static_cast<const char*>(block) + at, static_cast<const char*>(panel) + at);
    prefetch(ahead, fetched);
  }
  Sums::store(out);
}

}  // namespace
#endif
