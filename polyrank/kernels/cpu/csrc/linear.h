// out = x Wᵀ + bias on packed weights.
//
// Each output is summed in the same order whatever the batch, so a row's result does not depend on its neighbours.
#pragma once

#include "panel.h"
#include "rowwise.h"
#include "team.h"
#include "w8a16.h"
#include "w8a8.h"

namespace {

constexpr i64 GROUP_BYTES = 256 << 10;  // staged rows that meet each panel in turn; they should stay in L2
constexpr i64 UPCOMING_BYTES = 256 << 10, UPCOMING_PACE = 8 * CACHE_LINE;

// What is done to a block of outputs while it is in L1. `expect` comes before its product, and `apply` after.
// With an `activation`, the outputs are gates and then as many values, each in whole panels, and only their product is
// stored.
struct NoEpilogue {
  const Activation* activation = nullptr;

  void expect(i64, i64) const {}
  void apply(Block&, i64, i64) const {}
};

struct Linear {
  float* out;
  const float* x;
  const void* weight;
  const float *bias, *scales;
  const uint8_t* zeros;
  i64 rows, outputs, inputs, group;
  Format format;

  i64 depth() const { return round_up(inputs, STRIP); }
  i64 blocks() const { return ceil_div(rows, BLOCK_ROWS); }
  i64 first_row(i64 block) const { return block * rows / blocks(); }
  i64 block_of(i64 row) const { return ((row + 1) * blocks() - 1) / rows; }
  bool has_integers() const { return format >= W8A8; }
  i64 integer_depth() const { return round_up(inputs, ROTATION); }
  template <class T> bool has_shorts() const {
    return std::is_same_v<T, BFloat> && suits_w8a16(format) && rows <= MOST_SHORT_ROWS;
  }

  // A block's room in the scratch. Any integers come after the floats, which only adapters read.
  i64 float_block_bytes() const { return BLOCK_ROWS * depth() * sizeof(float); }
  i64 block_bytes() const {
    if (has_integers()) return float_block_bytes() + IntegerBlock::bytes(integer_depth());
    return float_block_bytes() + (suits_w8a16(format) ? ShortBlock::bytes(depth()) : 0);
  }
  i64 scratch_bytes() const { return blocks() * block_bytes(); }

  i64 panels() const { return ceil_div(outputs, PANEL); }

  template <class T> i64 panel_bytes() const {
    if (has_integers()) return IntegerPanel::bytes(integer_depth());
    return PANEL * depth() * (format == PLAIN ? 2 * sizeof(T) : format >= INT4 ? 1 : 2) / 2;
  }

  // The same product from a later panel on.
  template <class T> Linear from_panel(i64 panel) const {
    const i64 factors = !scales && !zeros ? 0 : panel * ceil_div(depth(), group) * PANEL;
    Linear rest = *this;
    rest.weight = static_cast<const char*>(weight) + panel * panel_bytes<T>();
    if (scales) rest.scales += factors;
    if (zeros) rest.zeros += factors;
    return rest;
  }

  // Of blocks. If there are several, each thread gets whole ones, and so the same rows as in the kernels around.
  template <class T> i64 groups(const Worker& worker) const {
    const i64 row_bytes = has_integers() ? integer_depth() : depth() * (has_shorts<T>() ? 2 : sizeof(Staged<T>));
    const bool dequantises = format != PLAIN && !has_integers() && !has_shorts<T>();
    const i64 factor = dequantises ? 2 : 1;  // as each group does that again
    const i64 least = ceil_div(blocks(), factor * std::max<i64>(8, GROUP_BYTES / (BLOCK_ROWS * row_bytes)));
    return least < worker.threads ? least : std::min(blocks(), round_up(least, worker.threads));
  }

  // A task is a group of blocks against one panel or, if `gated`, against a panel of gates and then one of values.
  template <class T> Stream first_weights(const Worker& worker, bool gated) const {
    const i64 columns = gated ? panels() / 2 : panels();
    const i64 panel = worker.first_task(groups<T>(worker) * columns, worker.thread) % columns;
    const i64 bytes = std::min(UPCOMING_BYTES, (columns - panel) * panel_bytes<T>());
    return Stream(static_cast<const char*>(weight) + panel * panel_bytes<T>(), bytes, ceil_div(bytes, UPCOMING_PACE));
  }

  template <class T> Staged<T>* staged(const Worker& worker, i64 block) const {
    return reinterpret_cast<Staged<T>*>(worker.shared + block * block_bytes());
  }

  IntegerBlock staged_integers(const Worker& worker, i64 block) const {
    return {reinterpret_cast<uint8_t*>(worker.shared + block * block_bytes() + float_block_bytes()), integer_depth()};
  }

  ShortBlock staged_shorts(const Worker& worker, i64 block) const {
    auto* codes = reinterpret_cast<int16_t*>(worker.shared + block * block_bytes() + float_block_bytes());
    return {codes, depth(), ShortBlock::run_for(depth(), group)};
  }

  // With an `index`, row i is x[index[i]].
  template <class T>
  NOINLINE void stage_block(const Worker& worker, i64 block, const int32_t* index = nullptr, bool adapted = false) const {
    const i64 first = first_row(block), height = first_row(block + 1) - first;
    for (i64 r = 0; r < height; ++r) {
      Staged<T>* to = staged<T>(worker, block) + r * STRIP;
      const float* from = x + (index ? index[first + r] : first + r) * inputs;
      if (!index && first + r + 1 < rows) prefetch(from + inputs, inputs * sizeof(float));
      if (has_integers()) staged_integers(worker, block).stage(r, from, inputs);
      if (has_shorts<T>()) staged_shorts(worker, block).stage(r, from, inputs);
      if ((has_integers() || has_shorts<T>()) && !adapted) continue;
      for (i64 k = 0; k < inputs; k += STRIP) stage(to + k * BLOCK_ROWS, from + k, inputs - k, STRIP);
    }
  }

  NOINLINE void store_block(const Block& sums, i64 row, i64 height, i64 column, const Activation* activation) const {
    const i64 width = activation ? outputs / 2 : outputs;
    float* to = out + row * width + column;
    if (column >= width) return activation->apply_in_place<PANEL>(to - width, width, sums[0], height);
    for (i64 r = 0; r < height; ++r, to += width)
      UNROLL for (int at = 0; at < PANEL; at += LANES) store(to + at, load(sums[r] + at), width - column - at);
  }

  template <class Epilogue, class Product>
  INLINE void compute(i64 block, i64 column, const Epilogue& epilogue, Product&& product) const {
    const i64 row = first_row(block), height = first_row(block + 1) - row;
    alignas(CACHE_LINE) Block sums;
    epilogue.expect(block, column);
    product(sums, height);
    for (i64 at = 0; at < PANEL && bias; at += LANES) {
      Vec offset = load(bias + column + at, outputs - column - at);
      for (i64 r = 0; r < height; ++r) store(sums[r] + at, load(sums[r] + at) + offset);
    }
    epilogue.apply(sums, block, column);
    store_block(sums, row, height, column, epilogue.activation);
  }

  // Blocks `first` to `last` against a panel. Each fetches its share of the next panel, which has `bytes`.
  template <class T, class W, class Epilogue>
  NOINLINE void sweep(Worker& worker, i64 first, i64 last, i64 column, const W* panel, const char* next, i64 bytes,
             const Epilogue& epilogue) const {
    const i64 steps = depth() / 2, pace = ceil_div(bytes, steps * (last - first));
    for (i64 block = first; block < last; ++block, next += pace * steps)
      compute(block, column, epilogue, [&](Block& sums, i64 height) {
        multiply(sums, height, staged<T>(worker, block), panel, depth(), next, pace, worker.next_factors.take(steps, panel));
      });
  }

  template <class Epilogue>
  NOINLINE void sweep_integers(const Worker& worker, i64 first, i64 last, i64 column, const IntegerPanel& panel,
                               const char* next, const Epilogue& epilogue) const {
    const i64 steps = integer_depth() / 4, pace = ceil_div(IntegerPanel::bytes(integer_depth()), steps * (last - first));
    for (i64 block = first; block < last; ++block, next += pace * steps)
      compute(block, column, epilogue, [&](Block& sums, i64 height) {
        multiply_integers(sums, height, staged_integers(worker, block), panel, format == W8A8_VNNI, next, pace);
      });
  }

  // In floats, the first block dequantises the panel as it goes, and leaves it in a buffer for the others.
  template <class T, Format Codes, class Epilogue>
  void sweep_quantised(Worker& worker, i64 first, i64 last, i64 panel, i64 next, const char* ahead,
                       const Epilogue& epilogue) const {
    const i64 bytes = panel_bytes<T>(), factors = ceil_div(depth(), group) * PANEL;
    const QuantisedPanel<Staged<T>, Codes> own{static_cast<const uint8_t*>(weight) + panel * bytes,
                                               scales + (scales ? panel * factors : 0),
                                               zeros + (zeros ? panel * factors : 0), group, depth()};
    if (scales) prefetch(scales + next * factors, factors * sizeof(float));
    if (zeros) prefetch(zeros + next * factors, factors);
    const i64 steps = depth() / 2, pace = ceil_div(bytes, steps * (last - first));
    if constexpr (std::is_same_v<T, BFloat> && suits_w8a16(Codes)) {
      if (has_shorts<T>()) {
        for (i64 block = first; block < last; ++block, ahead += pace * steps)
          compute(block, panel * PANEL, epilogue, [&](Block& sums, i64 height) {
            multiply_shorts(sums, height, staged_shorts(worker, block), own, ahead, pace);
          });
        return;
      }
    }
    Staged<T>* wide = own_scratch<Staged<T>>(depth() * PANEL);
    const bool has_others = last > first + 1;
    compute(first, panel * PANEL, epilogue, [&](Block& sums, i64 height) {
      own.multiply(sums, height, staged<T>(worker, first), wide, has_others, ahead, pace);
    });
    if (has_others)
      sweep<T>(worker, first + 1, last, panel * PANEL, wide, ahead + pace * steps, bytes - pace * steps, epilogue);
  }

  // Blocks `first` to `last` against a panel. Meanwhile panel `next` is fetched, or in a thread's last task, the
  // start of the next product's weights.
  template <class T, class Epilogue>
  INLINE void multiply_panel(Worker& worker, i64 first, i64 last, i64 panel, i64 next, bool is_last,
                             const Epilogue& epilogue) const {
    const i64 bytes = panel_bytes<T>();
    const char* values = static_cast<const char*>(weight);
    const char* ahead = values + next * bytes;
    if (is_last && worker.upcoming.at < worker.upcoming.end) ahead = worker.upcoming.skip(bytes);
    switch (format) {
      case INT8: return sweep_quantised<T, INT8>(worker, first, last, panel, next, ahead, epilogue);
      case FP8: return sweep_quantised<T, FP8>(worker, first, last, panel, next, ahead, epilogue);
      case INT4: return sweep_quantised<T, INT4>(worker, first, last, panel, next, ahead, epilogue);
      case MXFP4:
        if constexpr (std::is_same_v<Epilogue, NoEpilogue>)  // only experts have this format
          sweep_quantised<T, MXFP4>(worker, first, last, panel, next, ahead, epilogue);
        return;
      case W8A8:
      case W8A8_VNNI: {
        const auto& own = *reinterpret_cast<const IntegerPanel*>(values + panel * bytes);
        return sweep_integers(worker, first, last, panel * PANEL, own, ahead, epilogue);
      }
      case PLAIN:
        const T* own = reinterpret_cast<const T*>(values + panel * bytes);
        return sweep<T>(worker, first, last, panel * PANEL, own, ahead, bytes, epilogue);
    }
  }

  template <class T, class Epilogue> void multiply_panels(Worker& worker, const Epilogue& epilogue) const {
    const i64 count = groups<T>(worker), columns = epilogue.activation ? panels() / 2 : panels();
    worker.upcoming = worker.following;
    worker.run(count * columns, [&](i64 task, i64 next_task) {
      const i64 first = task / columns * blocks() / count, last = (task / columns + 1) * blocks() / count;
      for (i64 panel = task % columns; panel < panels(); panel += columns) {
        const bool ends_task = panel + columns >= panels();
        const i64 next = ends_task ? next_task % columns : panel + columns;
        multiply_panel<T>(worker, first, last, panel, next, ends_task && next_task == task, epilogue);
      }
    });
  }

  template <class T> void run(Worker& worker, const Activation* activation) const {
    worker.run(blocks(), [&](i64 block, i64) { stage_block<T>(worker, block); });
    multiply_panels<T>(worker, NoEpilogue{activation});
  }
};

// Rows of a packed matrix, so that a tied embedding and head are stored once.
struct Embed {
  float* out;
  const void* weight;
  const int32_t* ids;
  i64 rows, width;
  Format format;
  double scale;

  template <class T> void run(Worker& worker) const {
    constexpr int P = PAIR<T>;
    worker.for_rows(rows, [&](i64 row) {
      i64 id = ids[row];
      if (format >= W8A8) {
        const char* panel = static_cast<const char*>(weight) + id / PANEL * IntegerPanel::bytes(round_up(width, ROTATION));
        return restore_row(out + row * width, width, *reinterpret_cast<const IntegerPanel*>(panel), id % PANEL, scale);
      }
      const T* first = static_cast<const T*>(weight) + id / PANEL * PANEL * round_up(width, STRIP) + id % PANEL * P;
      for (i64 k = 0; k < width; k += LANES) {
        T values[LANES];
        for (int i = 0; i < LANES; ++i) values[i] = first[(k + i) / P * P * PANEL + i % P];
        store(out + row * width + k, load(values) * float(scale), width - k);
      }
    });
  }
};

}  // namespace
