// Prefetching that is spread over a computation, since the processor stalls on a burst of prefetches.
#pragma once

#include <vector>

#include "simd.h"

namespace {

INLINE void prefetch(const void* from, i64 bytes) {
  for (i64 at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Fetches a range of memory a little at each of `steps` steps, so that it streams while something else is computed.
struct Stream {
  const char *at = nullptr, *end = nullptr;
  i64 pace = 0;

  Stream() = default;
  Stream(const void* from, i64 bytes, i64 steps)
      : at(static_cast<const char*>(from)), end(at + bytes), pace(ceil_div(bytes, steps * CACHE_LINE) * CACHE_LINE) {}

  // Leaves the next bytes for the caller to fetch.
  const char* skip(i64 bytes) { return std::exchange(at, std::min(at + bytes, end)); }

  INLINE void step() {
    for (const char* stop = std::min(at + pace, end); at < stop; at += CACHE_LINE) __builtin_prefetch(at, 0, 2);
  }
};

// Memory for an inner loop to fetch: the cache line `at`, which moves on by `pace` bytes in each step.
struct Fetch {
  const char* at;
  i64 pace;

  INLINE void step() { __builtin_prefetch(std::exchange(at, at + pace), 0, 2); }
};

// Ranges of memory that later inner loops fetch in turn. It holds no more than is likely to stay in the caches.
class FetchQueue {
 public:
  void clear() {
    ranges.clear();
    next = 0;
    room = MOST_BYTES;
  }

  void add(const void* from, i64 bytes) {
    bytes = std::min(bytes, room);
    room -= bytes;
    if (bytes) ranges.push_back({static_cast<const char*>(from), bytes});
  }

  // A share for a loop of `steps`. An empty queue gives `cached`, so that the loop needs no branch.
  Fetch take(i64 steps, const void* cached) {
    if (next == ranges.size()) return {static_cast<const char*>(cached), 0};
    Range& range = ranges[next];
    const Fetch share{range.at, std::min(MOST_PACE, ceil_div(range.bytes, steps))};
    range.at += steps * share.pace;
    range.bytes -= steps * share.pace;
    if (range.bytes <= 0) ++next;
    return share;
  }

 private:
  static constexpr i64 MOST_BYTES = 1 << 20, MOST_PACE = CACHE_LINE / 2;
  struct Range { const char* at; i64 bytes; };

  std::vector<Range> ranges;
  size_t next = 0;
  i64 room = MOST_BYTES;
};

}  // namespace
