// The C ABI: run a list of kernel calls on torch's worker threads. Compiled once for each instruction set.
#include <chrono>
#include <string_view>
#ifdef __x86_64__
#include <cpuid.h>
#endif
#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "attention.h"
#include "draw.h"
#include "experts.h"
#include "fused.h"
#include "probes.h"
#include "recurrent.h"
#include "rowwise.h"

namespace {

// Mirrored in library.py. Every field of a call is eight bytes wide.
enum Op : i64 {
  EMBED, GATHER, LINEAR, ADAPTED_LINEAR, GATED_LINEAR, LORA, ADAPT_EMBEDDING, ADAPT_HEAD, ADD_NORM, GATE,
  ROTATE_AND_STORE, ATTENTION, NORMALISE, SELECT_COLUMNS, ROUTE, EXPERTS, CONVOLVE, DELTA_RULE, DRAW, PROBE_MEMORY,
  PROBE_ARITHMETIC
};
enum Type : i64 { FLOAT32, BFLOAT16, FLOAT16 };

struct Call {
  Op op;
  union {
    Embed embed;
    Gather gather;
    Linear linear;
    AdaptedLinear adapted_linear;
    GatedLinear gated_linear;
    Lora lora;
    AddNorm add_norm;
    Gate gate;
    RotateAndStore rotate_and_store;
    Attention attention;
    Normalise normalise;
    SelectColumns select_columns;
    Route route;
    Experts experts;
    Convolve convolve;
    DeltaRule delta_rule;
    Draw draw;
    MemoryProbe memory_probe;
    ArithmeticProbe arithmetic_probe;
    i64 fields[55];
  };
};
static_assert(sizeof(Call) == 56 * 8);

int most_phases(const Call& call) { return call.op == EXPERTS ? Experts::PHASES : 3; }

struct Job {
  const Call* calls;
  i64 count;
  Worker worker;
  Plan& plan;
  ExpertPlan& expert_plan;
  std::atomic<i64>* times;
};

// The first thread to get there notes the time.
void note(std::atomic<i64>& time) {
  i64 unset = 0;
  auto now = std::chrono::system_clock::now().time_since_epoch();
  time.compare_exchange_strong(unset, std::chrono::duration_cast<std::chrono::nanoseconds>(now).count());
}

bool is_product(const Call& call) { return call.op == LINEAR || call.op == ADAPTED_LINEAR || call.op == GATED_LINEAR; }

i64 scratch_bytes(const Call& call) {
  if (call.op == EXPERTS) return call.experts.scratch_bytes();
  return is_product(call) ? call.linear.scratch_bytes() : 0;
}

template <class T> void work(i64 thread, i64, void* context) try {
  const Job& job = *static_cast<const Job*>(context);
  Worker worker = job.worker;
  worker.thread = thread;
#ifdef __AMX_BF16__
  const AmxTiles tiles;
#endif
  if (job.times) note(job.times[0]);
  for (const Call *call = job.calls, *end = call + job.count; call < end; ++call) {
    if (is_product(*call)) {
      const Call* next = std::find_if(call + 1, end, is_product);
      worker.following = next < end ? next->linear.first_weights<T>(worker, next->op == GATED_LINEAR) : Stream();
      worker.next_factors.clear();
      if (next < end && next->op != LINEAR) next->adapted_linear.lora.queue_factors<T>(worker);
    }
    switch (call->op) {
      case EMBED: call->embed.run<T>(worker); break;
      case GATHER: call->gather.run<T>(worker); break;
      case LINEAR: call->linear.run<T>(worker, nullptr); break;
      case ADAPTED_LINEAR: call->adapted_linear.run<T>(worker, job.plan, nullptr); break;
      case GATED_LINEAR: call->gated_linear.run<T>(worker, job.plan); break;
      case LORA: call->lora.run<T>(worker); break;
      case ADAPT_EMBEDDING: call->lora.adapt_embedding<T>(worker); break;
      case ADAPT_HEAD: call->lora.adapt_head<T>(worker); break;
      case ADD_NORM: call->add_norm.run<T>(worker); break;
      case GATE: call->gate.run<T>(worker); break;
      case ROTATE_AND_STORE: call->rotate_and_store.run<T>(worker); break;
      case ATTENTION: call->attention.run<T>(worker); break;
      case NORMALISE: call->normalise.run<T>(worker); break;
      case SELECT_COLUMNS: call->select_columns.run<T>(worker); break;
      case ROUTE: call->route.run(worker); break;
      case EXPERTS: call->experts.run<T>(worker, job.expert_plan); break;
      case CONVOLVE: call->convolve.run(worker); break;
      case DELTA_RULE: call->delta_rule.run(worker); break;
      case DRAW: call->draw.run(worker); break;
      case PROBE_MEMORY: call->memory_probe.run(worker); break;
      case PROBE_ARITHMETIC: call->arithmetic_probe.run<T>(worker); break;
    }
    if (job.times) note(job.times[1 + call - job.calls]);
  }
} catch (const std::bad_alloc&) {
  *static_cast<const Job*>(context)->worker.out_of_memory = true;
}

using ParallelFor = int32_t (*)(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void*), void* context);

// Linux gives a process the tile registers only once it has asked for them.
bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, AMX_INT8 = 1 << 25;
  constexpr unsigned REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  unsigned eax, ebx, ecx, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return edx & AMX_BF16 && edx & AMX_TILE && edx & AMX_INT8 && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
  return false;
#endif
}

}  // namespace

extern "C" {

i64 polyrank_panel() { return PANEL; }

// Whether a bfloat16 model's quantised weights of this format are read in pairs.
bool polyrank_pairs_codes(Format format) { return std::is_same_v<Staged<BFloat>, BFloat> || suits_w8a16(format); }

// Whether the processor has VNNI for vectors of this library's width.
bool polyrank_has_vnni() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(VNNI_DOT)
  constexpr unsigned AVX_VNNI = 1 << 4;
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  return eax & AVX_VNNI;
#else
  return false;
#endif
}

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
  if (name == "amx") return avx512 && __builtin_cpu_supports("avx512bf16") && may_use_amx();
#endif
  return name == "portable";
}

// Returns 0 on success. `times` is null, or zeros to be filled with the start and each call's end, in Unix nanoseconds.
int32_t polyrank_run(const void* list, i64 count, i64 type, ParallelFor parallel_for, i64 threads, void* times) try {
  auto* calls = static_cast<const Call*>(list);
  thread_local std::vector<Line> shared;
  thread_local Plan plan;
  thread_local ExpertPlan expert_plan;
  i64 phase_count = 0;
  for (const Call* call = calls; call < calls + count; ++call) {
    shared.resize(std::max<size_t>(shared.size(), ceil_div(scratch_bytes(*call), sizeof(Line))));
    phase_count += most_phases(*call);
  }
  std::vector<Phase> phases(phase_count);
  std::atomic<bool> out_of_memory{false};
  std::vector<Cursor> cursors(threads);
  Worker worker{phases.data(), cursors.data(), threads, reinterpret_cast<char*>(shared.data()), &out_of_memory};
  Job job{calls, count, worker, plan, expert_plan, static_cast<std::atomic<i64>*>(times)};
#ifdef __AVX512BF16__  // the avx512 library has the other types
  auto body = work<BFloat>;
#else
  auto body = type == FLOAT32 ? work<float> : type == BFLOAT16 ? work<BFloat> : work<Half>;
#endif
  return parallel_for(0, threads, 1, body, &job) || out_of_memory;
} catch (const std::bad_alloc&) {
  return 1;
}

}  // extern "C"
