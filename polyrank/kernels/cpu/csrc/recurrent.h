// The short convolution and the gated delta rule. A sequence's state stays in the cache while all its rows pass.
#pragma once

#include "rowwise.h"

namespace {

struct Span { int32_t first_row, rows, batch_slot, position; };

// A sequence's state is its last inputs, [taps - 1][channels].
struct Convolve {
  float* out;
  const float* x;
  float* state;
  const Span* spans;
  const float *weight, *bias;
  i64 span_count, state_stride, inputs, taps, channels, gated;

  static constexpr i64 TASK_CHANNELS = 512;

  NOINLINE void convolve(const Span& span, i64 first, i64 stop) const {
    float* history = state + span.batch_slot * state_stride;
    for (i64 tap = 0; tap < taps - 1 && !span.position; ++tap) std::fill_n(history + tap * channels + first, stop - first, 0.f);
    for (i64 row = span.first_row; row < span.first_row + span.rows; ++row)
      for (i64 at = first; at < stop; at += LANES) {
        const float* from = x + row * inputs + at;
        const i64 left = stop - at;
        Vec value = gated ? load(from, left) * load(from + 2 * channels, left) : load(from, left);
        Vec total = bias ? load(bias + at, left) : Vec{};
        for (i64 tap = taps - 1; tap > 0; --tap) {
          float* earlier = history + (tap - 1) * channels + at;
          const Vec moved = value;
          total += value * load(weight + tap * channels + at, left);
          value = load(earlier, left);
          store(earlier, moved, left);
        }
        total += value * load(weight + at, left);
        store(out + row * channels + at, total * (gated ? load(from + channels, left) : sigmoid(total)), left);
      }
  }

  void run(Worker& worker) const {
    const i64 tasks = ceil_div(channels, TASK_CHANNELS);
    worker.run(span_count * tasks, [&](i64 task, i64) {
      const i64 first = task % tasks * TASK_CHANNELS;
      if (spans[task / tasks].rows) convolve(spans[task / tasks], first, std::min(channels, first + TASK_CHANNELS));
    });
  }
};

// A head's state is cut into strips of value columns, each [key size][columns], which depend on no other strip. A chunk
// of tokens passes over one strip while that is in L1. The matrix form of a chunk would need no fewer multiplications.
struct DeltaRule {
  float* out;
  const float *qkv, *gates;
  float* state;
  const Span* spans;
  const float *decay_rates, *decay_bias;
  i64 span_count, state_stride, key_heads, key_size, value_heads, value_size;

  static constexpr int CHUNK = 16, VECS = 4, COLUMNS = VECS * LANES;

  struct Token {
    float *query, *key;  // scaled
    float decay, strength, query_dot_key;
  };

  i64 qkv_width() const { return 2 * key_heads * key_size + value_heads * value_size; }

  static float dot(const float* a, const float* b, i64 size) {
    Vec total{};
    for (i64 i = 0; i < size; i += LANES) total += load(a + i, size - i) * load(b + i, size - i);
    return sum(total);
  }

  void prepare(Token& token, i64 row, i64 head) const {
    const float* query = qkv + row * qkv_width() + head / (value_heads / key_heads) * key_size;
    const float* key = query + key_heads * key_size;
    const float query_scale = 1 / std::sqrt((dot(query, query, key_size) + 1e-6f) * key_size);
    const float key_scale = 1 / std::sqrt(dot(key, key, key_size) + 1e-6f);
    for (i64 i = 0; i < key_size; ++i) token.query[i] = query[i] * query_scale;
    for (i64 i = 0; i < key_size; ++i) token.key[i] = key[i] * key_scale;
    const float b = gates[2 * row * value_heads + head], a = gates[(2 * row + 1) * value_heads + head] + decay_bias[head];
    token.decay = std::exp(decay_rates[head] * (a > 20 ? a : std::log1p(std::exp(a))));
    token.strength = 1 / (1 + std::exp(-b));
    token.query_dot_key = dot(token.query, token.key, key_size);
  }

  // Both sums read the old state; the query's is corrected for the update afterwards.
  INLINE void advance(float* strip, i64 columns, const Token& token, const float* values, float* to, Stream& ahead) const {
    const float *query = token.query, *key = token.key, decay = token.decay;
    const i64 size = key_size;
    Vec recalled[VECS] = {}, result[VECS] = {}, change[VECS];
    for (i64 i = 0; i < size; ++i)
      UNROLL for (int v = 0; v < VECS; ++v) {
        const Vec memory = load(strip + i * columns + v * LANES, columns - v * LANES);
        recalled[v] += key[i] * memory;
        result[v] += query[i] * memory;
      }
    UNROLL for (int v = 0; v < VECS; ++v) {
      change[v] = token.strength * (load(values + v * LANES, columns - v * LANES) - decay * recalled[v]);
      store(to + v * LANES, decay * result[v] + token.query_dot_key * change[v], columns - v * LANES);
    }
    for (i64 i = 0; i < size; ++i) {
      const float factor = key[i];
      ahead.step();
      UNROLL for (int v = 0; v < VECS; ++v) {
        float* at = strip + i * columns + v * LANES;
        store(at, decay * load(at, columns - v * LANES) + factor * change[v], columns - v * LANES);
      }
    }
  }

  NOINLINE void recur(const Span& span, i64 head) const {
    float* memory = state + span.batch_slot * state_stride + head * key_size * value_size;
    if (!span.position) std::fill_n(memory, key_size * value_size, 0.f);
    float* scaled = own_scratch<float>(2 * CHUNK * key_size);
    Token tokens[CHUNK];
    for (i64 first = span.first_row, stop = first + span.rows; first < stop; first += CHUNK) {
      const i64 count = std::min<i64>(CHUNK, stop - first);
      for (i64 t = 0; t < count; ++t) {
        tokens[t].query = scaled + 2 * t * key_size;
        tokens[t].key = tokens[t].query + key_size;
        prepare(tokens[t], first + t, head);
      }
      for (i64 column = 0; column < value_size; column += COLUMNS) {
        float* strip = memory + column * key_size;
        Stream ahead(strip + COLUMNS * key_size, COLUMNS * key_size * sizeof(float), key_size);
        for (i64 t = 0; t < count; ++t) {
          const float* values = qkv + (first + t) * qkv_width() + 2 * key_heads * key_size + head * value_size + column;
          float* to = out + ((first + t) * value_heads + head) * value_size + column;
          if (column + COLUMNS <= value_size) advance(strip, COLUMNS, tokens[t], values, to, ahead);
          else advance(strip, value_size - column, tokens[t], values, to, ahead);
        }
      }
    }
  }

  void run(Worker& worker) const {
    worker.run(span_count * value_heads, [&](i64 task, i64) {
      if (spans[task / value_heads].rows) recur(spans[task / value_heads], task % value_heads);
    });
  }
};

}  // namespace
