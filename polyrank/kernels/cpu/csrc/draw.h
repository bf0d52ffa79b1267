// Draws a token for each row of logits. Top-k and top-p are each a floor on the weights, found by bisection: no sort.
#pragma once

#include "team.h"

namespace {

struct DrawSettings { double temperature, top_k, top_p, min_p, point; };

struct Draw {
  static constexpr i64 STRETCH = 16 * LANES;  // summed in float32; the stretches are summed in float64

  int32_t* tokens;
  float* logits;
  const DrawSettings* settings;
  i64 rows, width;
  const i64* masked;  // rows
  const uint32_t* masks;
  i64 mask_count, words;

  void restrict_to(float* row, const uint32_t* mask) const {
    Words lanes;
    for (int lane = 0; lane < LANES; ++lane) lanes[lane] = 1 << lane;
    for (i64 i = 0; i < width; i += LANES)
      store(row + i, (lanes & mask[i / 32] >> i % 32) != 0 ? load(row + i, width - i) : splat(-INFINITY), width - i);
  }

  // -1 unless the highest is finite and none is NaN.
  i64 argmax(const float* row) const {
    float peak = -INFINITY;
    i64 best = 0;
    Ints broken{};
    for (i64 first = 0; first < width; first += STRETCH) {
      Vec highest = splat(-INFINITY);
      for (i64 i = first; i < std::min(width, first + STRETCH); i += LANES) {
        Vec values = load(row + std::min(i, std::max<i64>(0, width - LANES)), width);
        for (i64 lane = width; lane < LANES; ++lane) values[lane] = -INFINITY;
        highest = larger(highest, values);
        broken |= values != values;
      }
      // The last vector may reach back into the stretch before, but what it finds there is no higher than `peak`.
      if (float own = largest(highest); own > peak) peak = own, best = first;
    }
    if (!std::isfinite(peak) || sum(__builtin_convertvector(broken, Vec))) return -1;
    return std::find(row + best, row + width, peak) - row;
  }

  // The number or the sum of the weights in [first, last) that reach `floor`.
  template <bool Count> INLINE static double above(const float* weights, i64 first, i64 last, float floor) {
    double total = 0;
    for (; first < last; first += STRETCH) {
      Vec part{};
      for (i64 i = first; i < std::min(last, first + STRETCH); i += LANES) {
        Vec values = load(weights + i, last - i);
        part += values >= floor ? (Count ? splat(1) : values) : Vec{};
      }
      total += sum(part);
    }
    return total;
  }

  // The highest floor that leaves `wanted`. Positive floats are ordered as their bits are. Weights that are settled, as
  // above every floor still in question or below them all, are set aside now and then.
  template <bool Count> float highest_floor(const float* weights, double wanted) const {
    float* open = own_scratch<float>(width + 1);
    uint32_t low = 0, high = 0x3f800001;  // just above 1, the highest weight
    for (i64 count = width, round = 1; high - low > 1; ++round) {
      const uint32_t middle = (low + high) / 2;
      (above<Count>(weights, 0, count, read<float>(&middle)) >= wanted ? low : high) = middle;
      if (round % 10) continue;
      const float bottom = read<float>(&low), top = read<float>(&high);
      wanted -= above<Count>(weights, 0, count, top);
      i64 kept = 0;
      for (i64 i = 0; i < count; ++i) {
        open[kept] = weights[i];
        kept += (weights[i] >= bottom) & (weights[i] < top);
      }
      weights = open, count = kept;
    }
    return read<float>(&low);
  }

  i64 sample(float* row, i64 best, const DrawSettings& own) const {
    const float peak = row[best], temperature = own.temperature;
    for (i64 i = 0; i < width; i += LANES) store(row + i, exponential((load(row + i, width - i) - peak) / temperature), width - i);
    float floor = own.top_k ? highest_floor<true>(row, own.top_k) : 0;
    if (own.top_p < 1) floor = std::max(floor, highest_floor<false>(row, own.top_p * above<false>(row, 0, width, floor)));
    floor = std::max<float>(floor, own.min_p);
    for (i64 i = 0; i < width; ++i) row[i] = row[i] >= floor ? row[i] : 0;

    double left = own.point * above<false>(row, 0, width, 0);
    for (i64 first = 0; first < width; first += STRETCH) {
      const i64 last = std::min(width, first + STRETCH);
      if (double mass = above<false>(row, first, last, 0); left >= mass) {
        left -= mass;
        continue;
      }
      for (i64 i = first; i < last && left >= 0; ++i)
        if (row[i] > 0) best = i, left -= row[i];
      break;
    }
    return best;
  }

  void run(Worker& worker) const {
    worker.run(mask_count, [&](i64 at, i64) { restrict_to(logits + masked[at] * width, masks + at * words); });
    worker.run(rows, [&](i64 row, i64) {
      const i64 best = argmax(logits + row * width);
      tokens[row] = best >= 0 && settings[row].temperature ? sample(logits + row * width, best, settings[row]) : best;
    });
  }
};

}  // namespace
