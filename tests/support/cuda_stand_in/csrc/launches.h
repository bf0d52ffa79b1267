// Launches through the runtime, which is how torch's kernels come. Their sizes are checked, and they do not run.
#pragma once

#include "streams.h"

inline cudaError_t launch(Counter& counter, dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
    bool empty = !grid.x || !grid.y || !grid.z;
    bool too_many = grid.y > MOST_BLOCKS_YZ || grid.z > MOST_BLOCKS_YZ || block.x * block.y * block.z > MOST_THREADS;
    if (empty || too_many || shared_bytes > MOST_SHARED_BYTES) {
        return refuse("a launch's grid, block or shared memory", cudaErrorInvalidConfiguration);
    }
    return enqueue(counter, stream);
}

// What stands between <<< and >>>: the caller pushes it, and the kernel's stub pops it.
struct Configuration {
    dim3 grid;
    dim3 block;
    size_t shared_bytes;
    void* stream;
};

inline thread_local Configuration pushed;

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
    pushed = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_bytes = pushed.shared_bytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
    return launch(torch_launches, grid, block, shared_bytes, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
    return launch(torch_launches, grid, block, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
    return launch(torch_launches, config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = MOST_THREADS;
    attributes->numRegs = 32;
    attributes->ptxVersion = 90;
    attributes->binaryVersion = 90;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

}
