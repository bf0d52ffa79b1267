// How threads share a list of calls. Every thread walks the whole list, and each call is one or more phases of
// independent tasks. A phase ends when its tasks are done, not when all threads have arrived, so a thread that the
// operating system has put aside holds the others up only if it is in the middle of a task.
#pragma once

#include <atomic>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

namespace {

struct alignas(CACHE_LINE) Phase {
  std::atomic<i64> claimed{0}, finished{0};
  i64 tasks = 0;  // where only the phase before finds out how many there are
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
  i64 threads;
  char* shared;  // scratch that all threads see
  std::atomic<bool>* out_of_memory;

  // Calls task(index, next) for this thread's share of `count` tasks, then waits for the rest. `next` is the task
  // that the thread will run afterwards, for prefetching, or `index` again when that is not known.
  template <class Task> void run(i64 count, Task&& task) {
    Phase& now = *phase++;
    auto claim = [&] { return now.claimed.fetch_add(1, std::memory_order_relaxed); };
    bool claim_ahead = count >= 4 * threads;
    i64 done = 0;
    for (i64 index = claim(); index < count; ++done) {
      i64 next = claim_ahead ? claim() : count;
      task(index, next < count ? next : index);
      index = claim_ahead ? next : claim();
    }
    if (done) now.finished.fetch_add(done, std::memory_order_release);
    for (int spins = 0; now.finished.load(std::memory_order_acquire) < count; ++spins) {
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
