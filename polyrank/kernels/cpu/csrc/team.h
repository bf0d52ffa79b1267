// How threads share a list of calls. Every thread walks the whole list, and each call is one or more phases of
// independent tasks. A thread has a run of each phase's tasks, so it knows what to fetch next and meets its own rows
// again; when that is done, it takes from the others' runs. A phase ends when its tasks are done, not when all threads
// have arrived, so a thread that the operating system has put aside holds the others up only if it is within a task.
#pragma once

#include <atomic>
#include <new>
#include <thread>
#include <vector>

#include "prefetch.h"

namespace {

struct alignas(CACHE_LINE) Phase {
  std::atomic<i64> finished{0};
  i64 tasks = 0;  // where only the phase before finds out how many there are
};

// How far one thread's run has been taken: the phase's number, then 32 bits of tasks. It only grows.
struct alignas(CACHE_LINE) Cursor {
  std::atomic<i64> value{0};

  // The next of `length` tasks, or -1.
  INLINE i64 take(i64 phase, i64 length) {
    for (i64 seen = value.load(std::memory_order_relaxed);;) {
      const i64 own = std::max(seen, phase << 32);
      if (own >= (phase << 32) + length) return -1;
      if (value.compare_exchange_weak(seen, own + 1, std::memory_order_relaxed)) return own - (phase << 32);
    }
  }
};

struct alignas(CACHE_LINE) Line { char bytes[CACHE_LINE]; };

// Valid until this thread asks again.
template <class T> T* own_scratch(i64 count) {
  thread_local std::vector<Line> lines;
  if (size_t wanted = ceil_div(count * sizeof(T), sizeof(Line)); lines.size() < wanted) lines.resize(2 * wanted);
  return reinterpret_cast<T*>(lines.data());
}

struct Worker {
  Phase* phase;
  Cursor* cursors;
  i64 threads;
  char* shared;  // scratch that all threads see
  std::atomic<bool>* out_of_memory;
  i64 thread = 0, phases = 0;
  // The first weights of this thread's run in the next base product, which are fetched while it waits; and in the one
  // after that.
  Stream upcoming, following;
  FetchQueue next_factors;  // of the adapters in the next product, which are fetched during this one

  i64 first_task(i64 count, i64 owner) const { return ceil_div(owner * count, threads); }

  // Calls task(index, next) for this thread's share of `count` tasks, then waits for the rest. `next` is the task
  // that the thread expects to run afterwards, for prefetching, or `index` again at the end of a run.
  template <class Task> void run(i64 count, Task&& task) {
    Phase& now = *phase++;
    i64 done = 0;
    ++phases;
    for (i64 turn = 0; turn < threads; ++turn) {
      const i64 owner = (thread + turn) % threads, first = first_task(count, owner);
      const i64 length = first_task(count, owner + 1) - first;
      for (i64 at; length && (at = cursors[owner].take(phases, length)) >= 0; ++done)
        task(first + at, first + std::min(at + 1, length - 1));
    }
    if (done) now.finished.fetch_add(done, std::memory_order_release);
    for (int spins = 0; now.finished.load(std::memory_order_acquire) < count; ++spins) {
      upcoming.step();
      if (out_of_memory->load(std::memory_order_relaxed)) throw std::bad_alloc();
      if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("yield");
#endif
    }
  }

  template <class Task> void for_rows(i64 rows, Task&& task) {
    i64 batch = std::clamp<i64>(rows / (2 * threads), 1, 16);
    run(ceil_div(rows, batch), [&](i64 index, i64) {
      for (i64 row = index * batch; row < std::min(rows, (index + 1) * batch); ++row) task(row);
    });
  }
};

}  // namespace
