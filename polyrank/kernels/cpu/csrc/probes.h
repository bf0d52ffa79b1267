// The machine's limits: loops that do nothing but read memory, or nothing but multiply and add.
#pragma once

#include "product.h"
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

  template <class T> void run(Worker& worker) const {
    constexpr i64 step_flops = 2 * SUMS * sizeof(Vec) / sizeof(Staged<T>);
    worker.run(ceil_div(flops, TASK_STEPS * step_flops), [&](i64, i64) {
      float values[2 * LANES];
      for (int i = 0; i < 2 * LANES; ++i) values[i] = (i % 7 - 3) / 7.f;
      Staged<T> operand[2 * LANES];
      stage(operand, load(values), load(values + LANES));
      keep(operand);
      Vec sums[SUMS] = {};
      keep(sums);
      for (i64 step = 0; step < TASK_STEPS; ++step) {
        _Pragma("GCC unroll 24") for (Vec& each : sums) {
          if constexpr (std::is_same_v<Staged<T>, float>) each = each * load(operand) + load(operand + LANES);
          else each = multiply_lanes(each, operand, operand);
        }
      }
      keep(sums);
    });
  }
};

}  // namespace
