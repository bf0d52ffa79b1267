// The kernels that treat each row by itself.
#pragma once

#include "team.h"

namespace {

INLINE float inverse_rms(const float* x, i64 width, float eps) {
  Vec squares{};
  for (i64 i = 0; i < width; i += LANES) {
    Vec value = load(x + i, width - i);
    squares += value * value;
  }
  return 1 / std::sqrt(sum(squares) / width + eps);
}

INLINE void normalise(float* out, const float* x, const float* weight, i64 width, float eps) {
  float scale = inverse_rms(x, width, eps);
  for (i64 i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

struct AddNorm {
  float *out, *residual;
  const float *delta, *weight, *delta_weight;
  i64 rows, width, weight_stride;
  double eps, delta_eps;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      const i64 at = row * width, own = row * weight_stride;
      if (delta && delta_weight) {
        float scale = inverse_rms(delta + at, width, delta_eps);
        for (i64 i = 0; i < width; ++i) residual[at + i] += delta[at + i] * scale * delta_weight[own + i];
      } else if (delta) {
        for (i64 i = 0; i < width; ++i) residual[at + i] += delta[at + i];
      }
      normalise(out + at, residual + at, weight + own, width, eps);
    });
  }
};

struct Gate {
  float* out;
  const float* gate_up;
  i64 rows, width;
  double linear, cubic;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [*this, linear = float(linear), cubic = float(cubic)](i64 row) {
      const float* from = gate_up + 2 * row * width;
      for (i64 i = 0; i < width; i += LANES) {
        Vec x = load(from + i, width - i), up = load(from + width + i, width - i);
        Vec logit = x * (linear + cubic * x * x);
        store(out + row * width + i, x / (1.f + exponential(-logit)) * up, width - i);
      }
    });
  }
};

struct Gather {
  float* out;
  const float* source;
  const int32_t* index;
  i64 rows, width;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) { std::copy_n(source + index[row] * width, width, out + row * width); });
  }
};

}  // namespace
