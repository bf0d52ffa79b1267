// The base product with SGMV fused in. Every slice but the last is whole panels wide.
//
// The adapters' work is cut into pieces of one tile, one slice and RANK_BLOCK ranks, so that a high rank is shared out
// among threads. The pieces shrink the rows that are staged for the base product. Each block of that product then takes
// its pieces' expansions while it is in L1. A piece of few rows is bound by memory, so it expands at once, reading B
// front to back, and leaves the result for the block. The sums are the same either way.
#pragma once

#include "linear.h"
#include "lora.h"

namespace {

constexpr int EAGER_ROWS = 3, EXPANDED_ALIGN = std::max(TILE_COLUMNS, ROW_ALIGN);

struct Piece {
  int32_t first_row, rows, ranks, width;
  float *low, *expanded;     // [rows][RANK_BLOCK]; and, if it expands at once, [rows][width], padded
  const LoraEntry* vectors;  // in the last piece of an adapter that has any
  i64 slot, a_at, b_at, b_stride;
  float scale;
  const void* b[RANK_BLOCK];
};

// One thread makes it for all. Its memory is kept from call to call.
struct Plan {
  std::vector<Piece> pieces;  // by slice, tile, level of the stack and rank
  std::vector<i64> starts;    // [slice][block]: the first piece that does not end before the block
  std::vector<Line> memory;
};

struct AdaptedLinear {
  Linear linear;
  Lora lora;

  template <class T> void make(Plan& plan) const {
    plan.pieces.clear();
    plan.starts.clear();
    for (i64 tile = 0; tile < lora.tile_count; ++tile)
      for (int32_t slot : lora.tiles[tile].slots)
        if (slot >= 0) prefetch(lora.entries + slot * lora.targets + lora.first_target, lora.slices * sizeof(LoraEntry));
    for (i64 slice = 0; slice < lora.slices; ++slice) {
      size_t start = plan.pieces.size();
      for (i64 tile = 0; tile < lora.tile_count; ++tile)
        lora.for_stack(tile, slice, [&](i64 slot, const LoraEntry& entry, float scale) {
          cut<T>(plan.pieces, lora.tiles[tile], lora.widths[slice], slot, entry, scale);
        });
      for (i64 block = 0; block < linear.blocks(); ++block) {
        const i64 row = linear.first_row(block);
        while (start < plan.pieces.size() && plan.pieces[start].first_row + plan.pieces[start].rows <= row) ++start;
        plan.starts.push_back(start);
      }
      plan.pieces.push_back({INT32_MAX, 0});  // ends the slice
    }

    auto size = [](const Piece& piece) { return piece.rows * (RANK_BLOCK + (piece.rows <= EAGER_ROWS) * piece.width); };
    size_t floats = 0;
    for (const Piece& piece : plan.pieces) floats += size(piece);
    plan.memory.resize(std::max(plan.memory.size(), floats * sizeof(float) / sizeof(Line)));
    float* free = reinterpret_cast<float*>(plan.memory.data());
    for (Piece& piece : plan.pieces) {
      piece.low = free;
      piece.expanded = piece.rows <= EAGER_ROWS ? free + piece.rows * RANK_BLOCK : nullptr;
      free += size(piece);
    }
  }

  template <class T>
  void cut(std::vector<Piece>& pieces, const LoraTile& tile, i64 width, i64 slot, const LoraEntry& entry,
           float scale) const {
    const bool vectors = entry.bias || entry.gain || entry.shift;
    for (i64 first = 0; first < std::max<i64>(entry.rank, vectors); first += RANK_BLOCK) {
      Piece& piece = pieces.emplace_back();
      piece.first_row = tile.first_row, piece.rows = tile.rows, piece.width = round_up(width, EXPANDED_ALIGN);
      piece.ranks = std::min<i64>(RANK_BLOCK, entry.rank - first);
      piece.vectors = vectors && first + RANK_BLOCK >= entry.rank ? &entry : nullptr;
      piece.slot = slot, piece.scale = scale, piece.b_stride = round_up(width, ROW_ALIGN);
      piece.a_at = entry.a + first * round_up(lora.inputs, ROW_ALIGN), piece.b_at = entry.b + first * piece.b_stride;
    }
  }

  // low[r][j] = scale * dot(rows[r], a[j]). Past its end a row of A meets staged zeros, and is followed by finite values.
  template <int Rows, class T>
  INLINE void shrink(float* low, const Staged<T>* const* rows, const T* const* a, float scale, Stream& ahead) const {
    constexpr int STEP = sizeof(Vec) / sizeof(Staged<T>);
    Vec sums[Rows][SHRINK_RANKS] = {};
    for (i64 k = 0, depth = linear.depth(); k < depth; k += STRIP) {
      ahead.step();
      UNROLL for (int i = 0; i < STRIP; i += STEP)
        UNROLL for (int r = 0; r < Rows; ++r)
          UNROLL for (int j = 0; j < SHRINK_RANKS; ++j)
            sums[r][j] = multiply_lanes(sums[r][j], rows[r] + k * BLOCK_ROWS + i, a[j] + k + i);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      Vec four = scale * sums_of_four(sums[r]);
      std::memcpy(low + r * RANK_BLOCK, &four, SHRINK_RANKS * sizeof(float));
    }
  }

  template <int Rows, class T> void expand_at_once(const Piece& piece, Stream ahead) const {
    const auto* b = reinterpret_cast<const T* const*>(piece.b);
    auto expand = [&](i64 column, auto vecs) __attribute__((always_inline)) {
      Vec sums[Rows][vecs.value] = {};
      UNROLL for (int j = 0; j < RANK_BLOCK; j += SHRINK_RANKS) {
        ahead.step();
        accumulate(sums, piece.low + j, RANK_BLOCK, b + j, column, std::min<i64>(SHRINK_RANKS, piece.ranks - j));
      }
      UNROLL for (int r = 0; r < Rows; ++r)
        UNROLL for (int v = 0; v < vecs.value; ++v) store(piece.expanded + r * piece.width + column + v * LANES, sums[r][v]);
    };
    i64 column = 0;
    for (; column + TILE_COLUMNS <= piece.b_stride; column += TILE_COLUMNS)
      expand(column, std::integral_constant<int, TILE_VECS>{});
    for (; column < piece.b_stride; column += LANES) expand(column, std::integral_constant<int, 1>{});
  }

  // Fetches the rows of A or of B that start at an offset, for as long as they follow each other in the pool.
  template <class T> Stream stream(const Piece& piece, i64 offset, i64 stride, i64 steps) const {
    if (!piece.ranks) return Stream();
    const NextFactors::Range rows = lora.range<T>(piece.slot, offset, piece.ranks * stride);
    return Stream(rows.first, rows.bytes, steps);
  }

  template <class T> void work_on(const Worker& worker, Piece& piece, bool fetched, const Piece& next) const {
    const i64 stride = round_up(lora.inputs, ROW_ALIGN);
    const T* a[RANK_BLOCK];
    for (i64 j = 0; j < round_up(piece.ranks, SHRINK_RANKS); ++j) {  // spare lanes repeat the last row
      const i64 rank = std::min<i64>(j, piece.ranks - 1);
      a[j] = lora.row<T>(piece.slot, piece.a_at + rank * stride);
      piece.b[j] = lora.row<T>(piece.slot, piece.b_at + rank * piece.b_stride);
    }
    if (!fetched) stream<T>(piece, piece.a_at, stride, 1).step();
    const i64 steps = ceil_div(piece.rows, SHRINK_ROWS) * ceil_div(piece.ranks, SHRINK_RANKS) * linear.depth() / STRIP;
    Stream ahead = stream<T>(piece, piece.b_at, piece.b_stride, steps);
    for (i64 first = 0; first < piece.rows; first += SHRINK_ROWS)
      with_constant<SHRINK_ROWS>(piece.rows - first, [&](auto height) {
        const Staged<T>* rows[height.value];
        for (int r = 0; r < height.value; ++r) {
          const i64 row = piece.first_row + first + r, block = linear.block_of(row);
          rows[r] = linear.staged<T>(worker, block) + (row - linear.first_row(block)) * STRIP;
        }
        for (i64 j = 0; j < piece.ranks; j += SHRINK_RANKS)
          shrink<height.value>(piece.low + first * RANK_BLOCK + j, rows, a + j, piece.scale, ahead);
      });
    if (piece.expanded && piece.ranks)
      with_constant<EAGER_ROWS>(piece.rows, [&](auto height) {
        const i64 expansions = piece.width / TILE_COLUMNS * RANK_BLOCK / SHRINK_RANKS;
        expand_at_once<height.value, T>(piece, stream<T>(next, next.a_at, stride, expansions));
      });
  }

  template <class T> struct Epilogue {
    const AdaptedLinear& call;
    const Plan& plan;
    const Activation* activation;

    // Calls body(piece, its first row in the block, that row's place in the block, rows, column in the slice).
    template <class Body> INLINE void for_pieces(i64 block, i64 column, Body&& body) const {
      i64 slice = 0;
      while (column >= call.lora.widths[slice]) column -= call.lora.widths[slice++];
      const i64 top = call.linear.first_row(block), bottom = call.linear.first_row(block + 1);
      for (const Piece* piece = &plan.pieces[plan.starts[slice * call.linear.blocks() + block]];
           piece->first_row < bottom; ++piece) {
        const i64 first = std::max<i64>(top, piece->first_row), stop = std::min<i64>(bottom, piece->first_row + piece->rows);
        body(*piece, first - piece->first_row, first - top, stop - first, column);
      }
    }

    NOINLINE void expect(i64 block, i64 column) const {
      for_pieces(block, column, [](const Piece& piece, i64 own, i64, i64 rows, i64 at) {
        for (i64 r = 0; r < rows && piece.expanded; ++r)
          prefetch(piece.expanded + (own + r) * piece.width + at, PANEL * sizeof(float));
        for (i64 j = 0; j < piece.ranks && !piece.expanded && !own; ++j)
          prefetch(static_cast<const T*>(piece.b[j]) + at, PANEL * sizeof(T) + CACHE_LINE / 2);
      });
    }

    NOINLINE void apply(Block& sums, i64 block, i64 column) const {
      for_pieces(block, column, [&](const Piece& piece, i64 own, i64 row, i64 rows, i64 at) {
        auto add = [&](i64 r, int v, Vec value) { store(sums[row + r] + v * LANES, load(sums[row + r] + v * LANES) + value); };
        if (piece.ranks && piece.expanded) {
          for (i64 r = 0; r < rows; ++r)
            UNROLL for (int v = 0; v < 2; ++v) add(r, v, load(piece.expanded + (own + r) * piece.width + at + v * LANES));
        } else if (piece.ranks) {
          for (i64 top = 0; top < rows; top += REGISTER_ROWS)
            with_constant<REGISTER_ROWS>(rows - top, [&](auto height) {
              Vec expanded[height.value][2] = {};
              const auto* b = reinterpret_cast<const T* const*>(piece.b);
              accumulate(expanded, piece.low + (own + top) * RANK_BLOCK, RANK_BLOCK, b, at, piece.ranks);
              UNROLL for (int r = 0; r < height.value; ++r)
                UNROLL for (int v = 0; v < 2; ++v) add(top + r, v, expanded[r][v]);
            });
        }
        if (piece.vectors) {
          const i64 width = std::min<i64>(PANEL, piece.b_stride - at);
          call.lora.template finish<T>(sums[row], PANEL, rows, at, width, piece.slot, *piece.vectors, piece.scale);
        }
      });
    }
  };

  template <class T> void run(Worker& worker, Plan& plan, const Activation* activation) const {
    worker.run(1 + linear.blocks(), [&](i64 task, i64) {
      if (task) return linear.stage_block<T>(worker, task - 1, nullptr, true);
      make<T>(plan);
      worker.phase->tasks = plan.pieces.size();
    });
    i64 fetched = -1;
    worker.run(worker.phase->tasks, [&](i64 index, i64 next) {
      work_on<T>(worker, plan.pieces[index], index == fetched, plan.pieces[next]);
      fetched = plan.pieces[index].expanded && plan.pieces[index].ranks ? next : -1;
    });
    linear.multiply_panels<T>(worker, Epilogue<T>{*this, plan, activation});
  }
};

// A product with an activation fused in too, as `NoEpilogue` describes. Without adapters it has no tiles.
struct GatedLinear {
  AdaptedLinear product;
  Activation activation;

  template <class T> void run(Worker& worker, Plan& plan) const {
    if (product.lora.tile_count) product.run<T>(worker, plan, &activation);
    else product.linear.run<T>(worker, &activation);
  }
};

}  // namespace
