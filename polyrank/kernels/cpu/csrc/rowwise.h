// The kernels that treat each row by itself.
#pragma once

#include "team.h"

namespace {

INLINE void normalise(float* out, const float* x, const float* weight, i64 width, float eps) {
  Vec squares{};
  for (i64 i = 0; i < width; i += LANES) {
    Vec value = load(x + i, width - i);
    squares += value * value;
  }
  float scale = 1 / std::sqrt(sum(squares) / width + eps);
  for (i64 i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

struct AddNorm {
  float *out, *residual;
  const float *delta, *weight;
  i64 rows, width;
  double eps;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      if (delta)
        for (i64 i = row * width; i < (row + 1) * width; ++i) residual[i] += delta[i];
      normalise(out + row * width, residual + row * width, weight, width, eps);
    });
  }
};

struct SiluMul {
  float* out;
  const float* gate_up;
  i64 rows, width;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      const float* from = gate_up + 2 * row * width;
      for (i64 i = 0; i < width; i += LANES) {
        Vec gate = load(from + i, width - i), up = load(from + width + i, width - i);
        store(out + row * width + i, gate / (1.f + exponential(-gate)) * up, width - i);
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
