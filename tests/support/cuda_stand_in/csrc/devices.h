// The devices: their sizes, which are an H100's, each thread's current one, and which of them have a context.
#pragma once

#include <cstdlib>
#include <cstring>

#include "counters.h"

constexpr int DEVICES = 2;
constexpr int CUDA_13 = 13000;
constexpr size_t TOTAL_BYTES = 81559ull << 20;
constexpr size_t CONTEXT_BYTES = 520ull << 20;
constexpr int MOST_THREADS = 1024;            // in a block
constexpr int MOST_BLOCKS_YZ = 65535;         // in a grid's second and third dimensions
constexpr int MOST_SHARED_BYTES = 227 << 10;  // for a block

inline thread_local int current_device = 0;
inline std::atomic<bool> has_context[DEVICES];

// The runtime makes a context at the first call that needs one, on the calling thread's current device.
inline void open_context() { has_context[current_device] = true; }

// The driver numbers its attributes as the runtime does.
inline int attribute_value(int attribute) {
    switch (attribute) {
        case cudaDevAttrMaxThreadsPerBlock: return MOST_THREADS;
        case cudaDevAttrMaxGridDimX: return 0x7fffffff;
        case cudaDevAttrMaxGridDimY: return MOST_BLOCKS_YZ;
        case cudaDevAttrMaxGridDimZ: return MOST_BLOCKS_YZ;
        case cudaDevAttrWarpSize: return 32;
        // Grids are sized to fill the device, and the interpreter would run each of their idle programs.
        case cudaDevAttrMultiProcessorCount: return std::getenv("CUDA_STAND_IN_VALUES") ? 4 : 132;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxRegistersPerBlock: return 65536;
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MOST_SHARED_BYTES;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrClockRate: return 1980000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrComputeCapabilityMajor: return 9;
        default: return 0;
    }
}

extern "C" {

int stand_in_has_context(int device) { return has_context[device]; }

cudaError_t cudaGetDeviceCount(int* count) {
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return cudaErrorInvalidDevice;
    current_device = device;
    open_context();
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    *value = attribute_value(attribute);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    std::strcpy(properties->name, "Stand-in H100");
    properties->major = attribute_value(cudaDevAttrComputeCapabilityMajor);
    properties->totalGlobalMem = TOTAL_BYTES;
    properties->unifiedAddressing = 1;
    properties->warpSize = attribute_value(cudaDevAttrWarpSize);
    properties->l2CacheSize = attribute_value(cudaDevAttrL2CacheSize);
    properties->multiProcessorCount = attribute_value(cudaDevAttrMultiProcessorCount);
    properties->maxThreadsPerMultiProcessor = attribute_value(cudaDevAttrMaxThreadsPerMultiProcessor);
    properties->maxBlocksPerMultiProcessor = attribute_value(cudaDevAttrMaxBlocksPerMultiprocessor);
    properties->regsPerBlock = attribute_value(cudaDevAttrMaxRegistersPerBlock);
    properties->regsPerMultiprocessor = attribute_value(cudaDevAttrMaxRegistersPerMultiprocessor);
    properties->sharedMemPerBlock = attribute_value(cudaDevAttrMaxSharedMemoryPerBlock);
    properties->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
    properties->sharedMemPerMultiprocessor = attribute_value(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    properties->maxThreadsPerBlock = MOST_THREADS;
    properties->maxThreadsDim[0] = MOST_THREADS;
    properties->maxThreadsDim[1] = MOST_THREADS;
    properties->maxThreadsDim[2] = 64;
    properties->maxGridSize[0] = attribute_value(cudaDevAttrMaxGridDimX);
    properties->maxGridSize[1] = MOST_BLOCKS_YZ;
    properties->maxGridSize[2] = MOST_BLOCKS_YZ;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDA_13;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

// Each call returns its own error, and none is kept for later.
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

}
