// The machine's limits: loops that do nothing but read memory, or nothing but multiply and add.
#pragma once

#include "panel.h"
#include "team.h"

namespace {

template <class Value> INLINE void keep(Value& value) { __asm__ volatile("" : "+m"(value)); }

struct MemoryProbe {
  static constexpr i64 TASK_BYTES = 2 << 20;

  const char* memory;
  i64 bytes, streams, ahead;  // `bytes` is whole tasks

  void run(Worker& worker) const {
    worker.run(bytes / TASK_BYTES, [&](i64 task, i64) {
      const i64 length = TASK_BYTES / streams;
      Words all{};
      for (i64 at = 0; at < length; at += 4 * CACHE_LINE)
        for (i64 stream = 0; stream < streams; ++stream) {
          const char* from = memory + task * TASK_BYTES + stream * length + at;
          if (ahead) prefetch(from + ahead, 4 * CACHE_LINE);
          UNROLL for (int line = 0; line < 4; ++line) all ^= read<Words>(from + line * CACHE_LINE);
        }
      keep(all);
    });
  }
};

struct ArithmeticProbe {
  static constexpr i64 SUMS = REGISTERS * 3 / 4, TASK_STEPS = 1 << 14;

  i64 flops;

  template <class T> NOINLINE static void task(const Staged<T>* operand, Vec* out) {
    Vec sums[SUMS];
    _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; ++i) sums[i] = splat(i);
    for (i64 step = 0; step < TASK_STEPS; ++step) {
      _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; ++i) {
        if constexpr (std::is_same_v<Staged<T>, float>) sums[i] = sums[i] * load(operand) + load(operand + LANES);
        else sums[i] = multiply_lanes(sums[i], operand, operand);
      }
    }
    _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; ++i) *out += sums[i];
  }

#ifdef __AMX_BF16__
  template <class T> void run(Worker& worker) const {
    constexpr i64 step_flops = 2 * BLOCK_ROWS * PANEL * AMX_DEPTH;
    worker.run(ceil_div(flops, TASK_STEPS * step_flops), [&](i64, i64) {
      for (i64 step = 0; step < TASK_STEPS; ++step) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
    });
  }
#else
  template <class T> void run(Worker& worker) const {
    constexpr i64 step_flops = 2 * SUMS * sizeof(Vec) / sizeof(Staged<T>);
    worker.run(ceil_div(flops, TASK_STEPS * step_flops), [&](i64, i64) {
      float values[2 * LANES];
      for (int i = 0; i < 2 * LANES; ++i) values[i] = (i % 7 - 3) / 8.f + 0.0625f;
      Staged<T> operand[2 * LANES];
      stage(operand, load(values), load(values + LANES));
      keep(operand);
      Vec total{};
      task<T>(operand, &total);
      keep(total);
    });
  }
#endif
};

}  // namespace
