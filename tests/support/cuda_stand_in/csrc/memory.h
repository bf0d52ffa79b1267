// Device memory, pinned host memory, and copies.
//
// A device address lies in a range that the host cannot touch, so code that reads it by mistake crashes, as on a GPU.
// Its bytes are at the same offset in a second range, the shadow, which takes real memory only where it is written.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "streams.h"

constexpr size_t ADDRESS_SPACE = 1ull << 42;  // addresses are never used twice
constexpr size_t ALIGNMENT = 2 << 20;
constexpr size_t HOST_PAGE = 4096;

struct Allocation {
    size_t bytes;
    int device;
};

inline char* reserve(int protection) {
    return static_cast<char*>(mmap(nullptr, ADDRESS_SPACE, protection, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0));
}

struct Memory {
    std::mutex mutex;
    char* start = reserve(PROT_NONE);
    char* shadow = reserve(PROT_READ | PROT_WRITE);
    size_t next_offset = 0;
    size_t used[DEVICES] = {};
    std::map<const void*, Allocation> allocations;
    std::map<const char*, size_t> pinned;
    bool has_values = std::getenv("CUDA_STAND_IN_VALUES");
    // Without values, only tables are really copied, so that a model of any size takes no memory.
    size_t most_copied = has_values ? ADDRESS_SPACE : 1 << 20;
};

// Never destroyed, since torch frees memory while the process exits.
inline Memory& memory() {
    static Memory* const memory = new Memory;
    return *memory;
}

inline size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

inline bool is_on_device(const void* address) {
    return address >= memory().start && address < memory().start + ADDRESS_SPACE;
}

inline bool is_pinned(const void* address) {
    std::lock_guard lock(memory().mutex);
    auto after = memory().pinned.upper_bound(static_cast<const char*>(address));
    if (after == memory().pinned.begin()) return false;
    auto [start, bytes] = *std::prev(after);
    return address < start + bytes;
}

// Where the host finds the bytes of any address.
inline void* host_address(const void* address) {
    if (!is_on_device(address)) return const_cast<void*>(address);
    return memory().shadow + (static_cast<const char*>(address) - memory().start);
}

inline Counter& copy_counter(const void* to, const void* from) {
    if (is_on_device(to) && is_on_device(from)) return device_copies;
    if (is_on_device(to)) return is_pinned(from) ? pinned_uploads : pageable_uploads;
    return is_pinned(to) ? pinned_downloads : pageable_downloads;
}

extern "C" {

void* stand_in_host_address(void* address) { return host_address(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    open_context();
    *total = TOTAL_BYTES;
    *free = TOTAL_BYTES - CONTEXT_BYTES - memory().used[current_device];
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
    FORBID_IN_CAPTURE();
    open_context();
    Memory& all = memory();
    std::lock_guard lock(all.mutex);
    if (CONTEXT_BYTES + all.used[current_device] + bytes > TOTAL_BYTES) return cudaErrorMemoryAllocation;
    *address = all.start + all.next_offset;
    all.next_offset += round_up(bytes + 1, ALIGNMENT);
    all.allocations[*address] = {bytes, current_device};
    all.used[current_device] += bytes;
    allocations++;
    used_bytes += bytes;
    peak_bytes = std::max(peak_bytes.load(), used_bytes.load());
    return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
    if (!address) return cudaSuccess;
    FORBID_IN_CAPTURE();
    Memory& all = memory();
    std::lock_guard lock(all.mutex);
    auto found = all.allocations.find(address);
    if (found == all.allocations.end()) return refuse("freeing what was not allocated", cudaErrorInvalidValue);
    auto [bytes, device] = found->second;
    all.allocations.erase(found);
    all.used[device] -= bytes;
    used_bytes -= bytes;
    madvise(host_address(address), bytes, MADV_DONTNEED);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    FORBID_IN_CAPTURE();
    open_context();
    *address = std::aligned_alloc(HOST_PAGE, round_up(bytes, HOST_PAGE));
    std::lock_guard lock(memory().mutex);
    memory().pinned[static_cast<char*>(*address)] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
    std::lock_guard lock(memory().mutex);
    memory().pinned.erase(static_cast<char*>(address));
    std::free(address);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    *attributes = {};
    if (is_on_device(address)) {
        attributes->type = cudaMemoryTypeDevice;
    } else if (is_pinned(address)) {
        attributes->type = cudaMemoryTypeHost;
    }
    attributes->device = current_device;
    attributes->devicePointer = const_cast<void*>(address);
    attributes->hostPointer = const_cast<void*>(address);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    Counter& counter = copy_counter(to, from);
    if (Capture* capture = stream_of(stream)->capture) {
        if (&counter != &device_copies) return invalidate(capture, "a copy to or from the host in a capture");
    } else if (&counter == &pinned_downloads && !memory().has_values) {
        std::memset(to, 0, bytes);  // a step's results: token 0, in place of whatever the memory last held
    } else if (bytes <= memory().most_copied) {
        std::memmove(host_address(to), host_address(from), bytes);
    } else if (!is_on_device(to)) {
        std::memset(to, 0, bytes);
    }
    return enqueue(counter, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    FORBID_IN_CAPTURE();
    syncs++;
    return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
    if (!stream_of(stream)->capture && bytes <= memory().most_copied) std::memset(host_address(address), value, bytes);
    return enqueue(torch_launches, stream);
}

}
