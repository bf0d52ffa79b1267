// What the stand-in counts, for counts.py to read.
#pragma once

#include <atomic>
#include <cstdio>
#include <iterator>

#include <cuda_runtime_api.h>

using Counter = std::atomic<long>;

inline Counter torch_launches;       // of torch's kernels, and memsets
inline Counter triton_launches;
inline Counter cublas_launches;
inline Counter graph_launches;
inline Counter live_graphs;          // instantiated, and not yet destroyed
inline Counter syncs;                // the host waited for a stream or a device
inline Counter event_syncs;          // the host waited for an event
inline Counter stream_waits;         // a stream waited for an event, outside any capture
inline Counter pinned_uploads;
inline Counter pageable_uploads;
inline Counter pinned_downloads;
inline Counter pageable_downloads;   // each makes the host wait
inline Counter device_copies;
inline Counter allocations;
inline Counter used_bytes;
inline Counter peak_bytes;
inline Counter modules_loaded;       // one for each Triton kernel, compiled now or read from Triton's cache
inline Counter violations;           // calls that a real driver would refuse

struct NamedCounter {
    const char* name;
    Counter* counter;
};

#define NAMED(counter) {#counter, &counter}
inline const NamedCounter COUNTERS[] = {
    NAMED(torch_launches), NAMED(triton_launches), NAMED(cublas_launches), NAMED(graph_launches), NAMED(live_graphs),
    NAMED(syncs), NAMED(event_syncs), NAMED(pinned_uploads), NAMED(pageable_uploads), NAMED(pinned_downloads),
    NAMED(pageable_downloads), NAMED(device_copies), NAMED(allocations), NAMED(used_bytes), NAMED(peak_bytes),
    NAMED(modules_loaded), NAMED(stream_waits), NAMED(violations),
};

// Counts a violation, and returns its error.
inline cudaError_t refuse(const char* what, cudaError_t error) {
    violations++;
    std::fprintf(stderr, "The stand-in CUDA driver refuses: %s\n", what);
    return error;
}

extern "C" {

// Null past the last counter.
const char* stand_in_counter_name(unsigned index) {
    return index < std::size(COUNTERS) ? COUNTERS[index].name : nullptr;
}

long stand_in_counter(unsigned index) { return *COUNTERS[index].counter; }

void stand_in_reset_peak() { peak_bytes = used_bytes.load(); }

}
