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
  double eps, delta_eps, delta_scale, sum_scale;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      const i64 at = row * width, own = row * weight_stride;
      const float kept = sum_scale;
      float scale = delta_scale * sum_scale;
      if (delta && delta_weight) {
        scale *= inverse_rms(delta + at, width, delta_eps);
        for (i64 i = 0; i < width; ++i)
          residual[at + i] = residual[at + i] * kept + delta[at + i] * scale * delta_weight[own + i];
      } else if (delta) {
        for (i64 i = 0; i < width; ++i) residual[at + i] = residual[at + i] * kept + delta[at + i] * scale;
      }
      normalise(out + at, residual + at, weight + own, width, eps);
    });
  }
};

struct Normalise {
  float* out;
  const float *x, *weight;
  i64 rows, width, size, weight_stride, add;
  double eps;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      const float* own = weight + row * weight_stride;
      for (i64 at = row * width; at < (row + 1) * width; at += size) {
        const float scale = inverse_rms(x + at, size, eps);
        for (i64 i = 0; i < size; i += LANES) {
          Vec value = load(x + at + i, size - i) * scale * load(own + i, size - i);
          store(out + at + i, add ? value + load(out + at + i, size - i) : value, size - i);
        }
      }
    });
  }
};

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exponential(-x)); }

struct Activation {
  double linear, cubic, limit, offset;
  i64 plain_sigmoid;

  // Returns the function of a vector of gates and one of values.
  INLINE auto function() const {
    return [linear = float(linear), cubic = float(cubic), offset = float(offset), most = splat(limit),
            plain_sigmoid = plain_sigmoid](Vec gate, Vec value) __attribute__((always_inline)) {
      gate = gate > most ? most : gate;
      value = (value > most ? most : value < -most ? -most : value) + offset;
      if (!plain_sigmoid) value *= gate;
      return value / (1.f + exponential(-gate * (linear + cubic * gate * gate)));
    };
  }

  NOINLINE void apply(float* out, const float* gates, const float* values, i64 width) const {
    const auto gated = function();
    for (i64 i = 0; i < width; i += LANES)
      store(out + i, gated(load(gates + i, width - i), load(values + i, width - i)), width - i);
  }

  // The rows of `gates` are `stride` apart, and those of `values` follow each other.
  template <int Width> NOINLINE void apply_in_place(float* gates, i64 stride, const float* values, i64 rows) const {
    const auto gated = function();
    for (; rows--; gates += stride, values += Width)
      UNROLL for (int i = 0; i < Width; i += LANES) store(gates + i, gated(load(gates + i), load(values + i)));
  }
};

struct Gate {
  float* out;
  const float *gates, *values;
  i64 rows, width, gates_stride, values_stride;
  Activation activation;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      activation.apply(out + row * width, gates + row * gates_stride, values + row * values_stride, width);
    });
  }
};

struct SelectColumns {
  float* out;
  const float* x;
  const int32_t* columns;
  i64 rows, outputs, inputs;

  template <class> void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) {
      for (i64 i = 0; i < outputs; ++i) out[row * outputs + i] = x[row * inputs + columns[i]];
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
