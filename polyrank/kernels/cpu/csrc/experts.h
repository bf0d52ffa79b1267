// A mixture of experts. A pair is a row with one of its chosen experts. The pairs are sorted by expert, so that each
// expert that is hit is one product, read once. Within an expert they keep the rows' order, so that those with the same
// adapters are neighbours. No sum's order depends on the batch.
#pragma once

#include "linear.h"
#include "lora.h"
#include "rowwise.h"

namespace {

struct Route {
  int32_t* chosen;
  float* weights;
  const float *logits, *expert_scales;
  i64 rows, experts, choices, shared, renormalise;

  void route(i64 row) const {
    const float* scores = logits + row * (experts + shared);
    int32_t* best = chosen + row * choices;
    float* shares = weights + row * (choices + shared);
    for (i64 expert = 0; expert < experts; ++expert) {  // an insertion sort that keeps only the best
      i64 place = std::min(expert, choices);
      for (; place && scores[expert] > scores[best[place - 1]]; --place)
        if (place < choices) best[place] = best[place - 1];
      if (place < choices) best[place] = expert;
    }
    const float peak = scores[best[0]];
    float total = 0;
    for (i64 j = 0; j < choices; ++j) total += shares[j] = std::exp(scores[best[j]] - peak);
    if (!renormalise) {
      total = 0;
      for (i64 expert = 0; expert < experts; ++expert) total += std::exp(scores[expert] - peak);
    }
    for (i64 j = 0; j < choices; ++j) shares[j] *= (expert_scales ? expert_scales[best[j]] : 1) / total;
    if (shared) shares[choices] = 1 / (1 + std::exp(-scores[experts]));
  }

  void run(Worker& worker) const {
    worker.for_rows(rows, [&](i64 row) { route(row); });
  }
};

constexpr i64 EXPERT_ALIGN = 32, EXPERT_GROUP_ROWS = 96;  // a group's staged rows should stay in L2
enum ExpertTarget { GATE_UP_PROJ, GATE_PROJ, UP_PROJ, DOWN_PROJ };

// One thread makes it for all. Its memory is kept from call to call.
struct ExpertPlan {
  struct Group { int32_t expert, first, rows, first_block; };  // sorted pairs of one expert
  struct Run { int32_t expert, first, rows, tile; };           // sorted pairs of one expert and one tile of adapters

  std::vector<int32_t> rows, places;  // the row of each sorted pair; the sorted place of each pair
  std::vector<int32_t> ends, tile_of_row, group_of_block;
  std::vector<Group> groups;
  std::vector<Run> runs;
};

struct Experts {
  // Both have all the rows and one expert's outputs. `gate_up.x` is the input, and `down.out` the output.
  Linear gate_up, down;
  const int32_t* chosen;
  const float* weights;
  i64 experts, choices, shared;
  Activation activation;
  Lora lora;  // only its tables are used

  static constexpr int PHASES = 8;

  i64 pairs() const { return gate_up.rows * choices; }
  i64 staged_floats() const {
    const i64 most_blocks = pairs() / BLOCK_ROWS + std::min(pairs(), experts);
    return most_blocks * std::max(gate_up.block_bytes(), down.block_bytes()) / sizeof(float);
  }
  i64 scratch_bytes() const { return (staged_floats() + pairs() * (3 * down.inputs + down.outputs)) * sizeof(float); }

  NOINLINE void make(ExpertPlan& plan) const {
    plan.ends.assign(experts + 1, 0);
    plan.rows.resize(pairs());
    plan.places.resize(pairs());
    for (i64 pair = 0; pair < pairs(); ++pair) ++plan.ends[chosen[pair] + 1];
    for (i64 expert = 0; expert < experts; ++expert) plan.ends[expert + 1] += plan.ends[expert];
    for (i64 pair = 0; pair < pairs(); ++pair) plan.rows[plan.places[pair] = plan.ends[chosen[pair]]++] = pair / choices;

    plan.tile_of_row.assign(gate_up.rows, -1);
    for (i64 tile = 0; tile < lora.tile_count; ++tile)
      std::fill_n(plan.tile_of_row.begin() + lora.tiles[tile].first_row, lora.tiles[tile].rows, tile);
    plan.groups.clear();
    plan.group_of_block.clear();
    plan.runs.clear();
    for (int32_t expert = 0, start = 0; expert < experts; start = plan.ends[expert++]) {
      for (int32_t first = start; first < plan.ends[expert]; first += EXPERT_GROUP_ROWS) {
        const int32_t rows = std::min<int32_t>(EXPERT_GROUP_ROWS, plan.ends[expert] - first);
        plan.groups.push_back({expert, first, rows, int32_t(plan.group_of_block.size())});
        plan.group_of_block.insert(plan.group_of_block.end(), ceil_div(rows, BLOCK_ROWS), plan.groups.size() - 1);
      }
      for (int32_t place = start; place < plan.ends[expert]; ++place) {
        const int32_t tile = plan.tile_of_row[plan.rows[place]];
        if (tile < 0) continue;
        const bool joins = place > start && plan.tile_of_row[plan.rows[place - 1]] == tile;
        if (joins && plan.runs.back().rows < LORA_TILE_ROWS) ++plan.runs.back().rows;
        else plan.runs.push_back({expert, place, 1, tile});
      }
    }
  }

  static i64 expert_panels(const Linear& all) { return round_up(all.outputs, EXPERT_ALIGN) / PANEL; }

  // One group's product, given that of all the sorted pairs. `view` is made to stage in the group's own blocks.
  template <class T> static Linear of_group(const Linear& all, const ExpertPlan::Group& group, Worker& view) {
    Linear own = all.from_panel<T>(group.expert * expert_panels(all));
    own.rows = group.rows;
    own.out += group.first * all.outputs;
    if (own.bias) own.bias += group.expert * all.outputs;
    view.shared += group.first_block * all.block_bytes();
    return own;
  }

  template <class T> NOINLINE void multiply(Worker& worker, const ExpertPlan& plan, const Linear& all) const {
    const i64 panels = all.panels();
    worker.run(worker.phase->tasks, [&](i64 task, i64 next_task) {
      const ExpertPlan::Group &group = plan.groups[task / panels], &next_group = plan.groups[next_task / panels];
      const i64 next = (next_group.expert - group.expert) * expert_panels(all) + next_task % panels;
      Worker view = worker;
      const Linear own = of_group<T>(all, group, view);
      own.multiply_panel<T>(view, 0, own.blocks(), task % panels, next, false, NoEpilogue{});
    });
  }

  static LoraEntry of_expert(const LoraEntry& entry, i64 expert) {
    const i64 a_stride = entry.bias, b_stride = entry.gain;  // an expert's entry has these in their place
    return {entry.rank, entry.a + expert * a_stride, entry.b + expert * b_stride};
  }

  // Adds the LoRAs of one target to some columns of a run's outputs. `x` has the run's rows.
  template <class T>
  NOINLINE void adapt(const ExpertPlan::Run& run, const ExpertPlan::Run& next_run, bool fetched, ExpertTarget target,
                      const Linear& all, const float* x, i64 column, i64 width) const {
    NextFactors next{};
    lora.for_stack(next_run.tile, target, [&](i64 slot, const LoraEntry& entry, float) {
      if (next.a.bytes || !entry.rank) return;
      const LoraEntry own = of_expert(entry, next_run.expert);
      const i64 ranks = std::min<i64>(own.rank, RANK_BLOCK);
      next.a = lora.range<T>(slot, own.a, ranks * round_up(all.inputs, ROW_ALIGN));
      next.b = lora.range<T>(slot, own.b, ranks * round_up(width, ROW_ALIGN));
    });
    Lora own = lora;
    own.out = all.out + run.first * all.outputs + column;
    own.x = x;
    own.inputs = all.inputs, own.outputs = all.outputs, own.widths[0] = width;
    lora.for_stack(run.tile, target, [&](i64 slot, const LoraEntry& entry, float scale) {
      if (!entry.rank) return;
      own.apply<T>(LoraTile{0, run.rows}, 0, slot, of_expert(entry, run.expert), scale, next, fetched);
      next = {};
      fetched = false;
    });
  }

  template <class T> void run(Worker& worker, ExpertPlan& plan) const {
    const i64 hidden = gate_up.inputs, inner = down.inputs;
    Linear first = gate_up, second = down;  // over the sorted pairs
    first.out = reinterpret_cast<float*>(worker.shared) + staged_floats();
    float* gated = first.out + pairs() * 2 * inner;
    second.out = gated + pairs() * inner;

    // The phases keep their sizes, since a thread that is late may come by when the plan is already the next layer's.
    worker.run(1, [&](i64, i64) {
      make(plan);
      const i64 blocks = plan.group_of_block.size(), runs = plan.runs.size(), groups = plan.groups.size();
      Phase* phase = worker.phase;
      for (i64 tasks : {blocks, groups * first.panels(), runs, blocks, groups * second.panels(), runs}) phase++->tasks = tasks;
    });
    worker.run(worker.phase->tasks, [&](i64 block, i64) {
      const ExpertPlan::Group& group = plan.groups[plan.group_of_block[block]];
      Worker view = worker;
      of_group<T>(first, group, view).template stage_block<T>(view, block - group.first_block, &plan.rows[group.first]);
    });
    multiply<T>(worker, plan, first);
    i64 expected = -1;  // the run whose factors this thread has fetched
    worker.run(worker.phase->tasks, [&](i64 index, i64 next) {
      const ExpertPlan::Run& run = plan.runs[index];
      const bool fetched = std::exchange(expected, next) == index;
      const float* x = first.x + plan.rows[run.first] * hidden;
      if (plan.rows[run.first + run.rows - 1] - plan.rows[run.first] >= run.rows) {
        float* gathered = own_scratch<float>(run.rows * hidden);
        for (i64 r = 0; r < run.rows; ++r) std::copy_n(first.x + plan.rows[run.first + r] * hidden, hidden, gathered + r * hidden);
        x = gathered;
      }
      adapt<T>(run, plan.runs[next], fetched, GATE_UP_PROJ, first, x, 0, 2 * inner);
      adapt<T>(run, plan.runs[next], fetched, GATE_PROJ, first, x, 0, inner);
      adapt<T>(run, plan.runs[next], fetched, UP_PROJ, first, x, inner, inner);
    });
    worker.run(worker.phase->tasks, [&](i64 block, i64) {
      const ExpertPlan::Group& group = plan.groups[plan.group_of_block[block]];
      Worker view = worker;
      Linear own = of_group<T>(second, group, view);
      own.x = gated + group.first * inner;
      block -= group.first_block;
      for (i64 place = group.first + own.first_row(block); place < group.first + own.first_row(block + 1); ++place)
        activation.apply(gated + place * inner, first.out + place * 2 * inner, first.out + (2 * place + 1) * inner, inner);
      own.stage_block<T>(view, block);
    });
    multiply<T>(worker, plan, second);
    expected = -1;
    worker.run(worker.phase->tasks, [&](i64 index, i64 next) {
      const ExpertPlan::Run& run = plan.runs[index];
      const bool fetched = std::exchange(expected, next) == index;
      adapt<T>(run, plan.runs[next], fetched, DOWN_PROJ, second, gated + run.first * inner, 0, second.outputs);
    });
    worker.for_rows(gate_up.rows, [&](i64 row) { combine(plan, second.out, row); });
  }

  NOINLINE void combine(const ExpertPlan& plan, const float* results, i64 row) const {
    const i64 width = down.outputs;
    const float* shares = weights + row * (choices + shared);
    float* out = down.out + row * width;
    for (i64 i = 0; i < width; i += LANES) {
      Vec total = shared ? shares[choices] * load(out + i, width - i) : Vec{};
      for (i64 j = 0; j < choices; ++j) total += shares[j] * load(results + plan.places[row * choices + j] * width + i, width - i);
      store(out + i, total, width - i);
    }
  }
};

}  // namespace
