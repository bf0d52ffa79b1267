// The C ABI: run a list of kernel calls on torch's worker threads. Compiled once for each instruction set.
#include <new>
#include <string_view>
#include <vector>

#include "attention.h"
#include "linear.h"
#include "lora.h"
#include "rowwise.h"

namespace {

// Mirrored in library.py. Every field of a call is eight bytes wide.
enum Op : i64 { EMBED, GATHER, LINEAR, LORA, ADAPT_EMBEDDING, ADAPT_HEAD, ADD_NORM, GATE, ROTATE_AND_STORE, ATTENTION };
enum Type : i64 { FLOAT32, BFLOAT16, FLOAT16 };

struct Call {
  Op op;
  union {
    Embed embed;
    Gather gather;
    Linear linear;
    Lora lora;
    AddNorm add_norm;
    Gate gate;
    RotateAndStore rotate_and_store;
    Attention attention;
    i64 fields[23];
  };
};
static_assert(sizeof(Call) == 24 * 8);
constexpr int MOST_PHASES_PER_CALL = 2;

struct Job {
  const Call* calls;
  i64 count;
  Worker worker;
};

template <class T> void work(i64, i64, void* context) {
  const Job& job = *static_cast<const Job*>(context);
  Worker worker = job.worker;
  for (const Call* call = job.calls; call < job.calls + job.count; ++call) {
    switch (call->op) {
      case EMBED: call->embed.run<T>(worker); break;
      case GATHER: call->gather.run<T>(worker); break;
      case LINEAR: call->linear.run<T>(worker); break;
      case LORA: call->lora.run<T>(worker); break;
      case ADAPT_EMBEDDING: call->lora.adapt_embedding<T>(worker); break;
      case ADAPT_HEAD: call->lora.adapt_head<T>(worker); break;
      case ADD_NORM: call->add_norm.run<T>(worker); break;
      case GATE: call->gate.run<T>(worker); break;
      case ROTATE_AND_STORE: call->rotate_and_store.run<T>(worker); break;
      case ATTENTION: call->attention.run<T>(worker); break;
    }
  }
}

struct alignas(CACHE_LINE) Line { char bytes[CACHE_LINE]; };
using ParallelFor = int32_t (*)(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void*), void* context);

}  // namespace

extern "C" {

i64 polyrank_panel() { return PANEL; }

// Ask the portable build only: the others may not get as far as answering.
bool polyrank_supports(const char* instruction_set) {
  std::string_view name = instruction_set;
#ifdef __x86_64__
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
  if (name == "avx512_bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  return name == "portable";
}

// Returns 0 on success.
int32_t polyrank_run(const void* list, i64 count, i64 type, ParallelFor parallel_for, i64 threads) try {
  auto* calls = static_cast<const Call*>(list);
  thread_local std::vector<Line> shared;
  for (const Call* call = calls; call < calls + count; ++call)
    if (call->op == LINEAR)
      shared.resize(std::max<size_t>(shared.size(), ceil_div(call->linear.scratch_bytes(), sizeof(Line))));
  std::vector<Phase> phases(count * MOST_PHASES_PER_CALL);
  Job job{calls, count, {phases.data(), threads, reinterpret_cast<char*>(shared.data())}};
  auto body = type == FLOAT32 ? work<float> : type == BFLOAT16 ? work<BFloat> : work<Half>;
  return parallel_for(0, threads, 1, body, &job);
} catch (const std::bad_alloc&) {
  return 1;
}

}  // extern "C"
