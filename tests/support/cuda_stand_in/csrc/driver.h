// The driver's own interface, which Triton uses to load and launch its kernels, and torch to ask about contexts.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "launches.h"
#include "memory.h"

// Handles are never looked into, so any value will do but null.
template <typename Handle>
Handle handle_for(size_t number) { return reinterpret_cast<Handle>(number + 1); }

inline CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result
) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void*>(not_supported);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return static_cast<CUresult>(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return static_cast<CUresult>(cudaGetDeviceCount(count)); }

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "the stand-in CUDA driver refused the call";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    *value = attribute_value(attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    has_context[device] = true;
    *context = handle_for<CUcontext>(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    *flags = 0;
    *active = has_context[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = has_context[current_device] ? handle_for<CUcontext>(current_device) : nullptr;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) current_device = reinterpret_cast<size_t>(context) - 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return static_cast<CUresult>(cudaGetDevice(device)); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

CUresult cuCtxGetLimit(size_t* value, CUlimit) {
    *value = 0;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
    if (own_capture) return static_cast<CUresult>(invalidate(own_capture, "loading a kernel in a capture"));
    modules_loaded++;
    *module = handle_for<CUmodule>(0);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
    *function = handle_for<CUfunction>(0);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Triton asks this of every tensor argument, and so finds those that were left on the host.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    const void* address = reinterpret_cast<void*>(pointer);
    if (!is_on_device(address) && !is_pinned(address)) return CUDA_ERROR_INVALID_VALUE;
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return not_supported();
    *static_cast<CUdeviceptr*>(value) = pointer;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr pointer) {
    const void* address = reinterpret_cast<void*>(pointer);
    for (unsigned index = 0; index < count; index++) {
        if (attributes[index] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
            *static_cast<CUdeviceptr*>(values[index]) = is_on_device(address) || is_pinned(address) ? pointer : 0;
        } else if (attributes[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
            *static_cast<unsigned*>(values[index]) = is_on_device(address) ? CU_MEMORYTYPE_DEVICE : 0;
        } else {
            return not_supported();
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
    dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
    dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
    return static_cast<CUresult>(launch(triton_launches, grid, block, config->sharedMemBytes, config->hStream));
}

}
