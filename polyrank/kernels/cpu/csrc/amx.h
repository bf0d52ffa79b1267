// Products of bfloat16 in the tile registers of Intel's AMX. A tile is 16 rows of 64 bytes.
#pragma once

#include "simd.h"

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

// out[32 or 16][32] = block · panel, laid out as in panel.h. Tiles 0 to 3 are sums, 4 and 5 rows, and 6 and 7 weights.
// A row of the block that was never staged spoils only its own row of `out`.
template <bool BothHalves>
NOINLINE void multiply_in_tiles(float* out, const BFloat* block, const BFloat* panel, i64 depth, const char* ahead,
                                i64 pace) {
  constexpr int COLUMNS = 2 * LANES, STEP = AMX_DEPTH * COLUMNS, HALF = AMX_ROWS * COLUMNS;
  constexpr int PANEL_STRIDE = 2 * COLUMNS * sizeof(BFloat), OUT_STRIDE = COLUMNS * sizeof(float);
  const i64 fetched = pace * AMX_DEPTH / 2;
  __asm__ volatile("" ::: "memory");  // the intrinsics do not tell the compiler what they read and write
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (i64 k = 0; k < depth; k += AMX_DEPTH, block += STEP, panel += STEP, ahead += fetched) {
    _tile_loadd(4, block, CACHE_LINE);
    _tile_loadd(6, panel, PANEL_STRIDE);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, panel + COLUMNS, PANEL_STRIDE);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (BothHalves) {
      _tile_loadd(5, block + HALF, CACHE_LINE);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    prefetch(ahead, fetched);
  }
  _tile_stored(0, out, OUT_STRIDE);
  _tile_stored(1, out + LANES, OUT_STRIDE);
  if constexpr (BothHalves) {
    _tile_stored(2, out + HALF, OUT_STRIDE);
    _tile_stored(3, out + HALF + LANES, OUT_STRIDE);
  }
  __asm__ volatile("" ::: "memory");
}

}  // namespace
#endif
