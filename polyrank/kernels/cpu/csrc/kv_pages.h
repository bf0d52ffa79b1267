// The KV cache's pages. For each key head a page holds the keys as a right operand of [size][PAGE], then the values as
// one of [PAGE][size], with `size` padded.
#pragma once

#include "simd.h"

namespace {

constexpr int PAGE = 16, HEAD_ALIGN = 16, KEYS_AHEAD = 4 * PAGE;

struct Heads {
  i64 queries, keys, size, page_stride;

  i64 padded() const { return round_up(size, HEAD_ALIGN); }
  i64 qkv_width() const { return (queries + 2 * keys) * size; }
  i64 keys_at(i64 page, i64 head) const { return page * page_stride + head * 2 * PAGE * padded(); }
  i64 values_at(i64 page, i64 head) const { return keys_at(page, head) + PAGE * padded(); }
};

// The positions that some queries of one key head see, from the start of a page.
template <class T> struct Context {
  const T* head;  // in page 0
  const int32_t* pages;
  i64 page_size, begin, end;

  const T* keys(i64 position) const { return head + pages[std::min(position, end - 1) / PAGE] * page_size; }
};

// Hands out a context's keys front to back, to be fetched a piece at a time.
template <class T> struct KeyStream {
  Context<T> context;
  i64 page_values, position = context.begin, offset = 0;

  // Returns the next `count` values, or `otherwise` once there are none.
  const T* take(i64 count, const T* otherwise) {
    if (position >= context.end) return otherwise;
    const T* piece = context.keys(position) + offset;
    offset += count;
    if (offset >= page_values) offset = 0, position += PAGE;
    return piece;
  }
};

}  // namespace
