// cuBLAS and cuBLASLt. Their headers are not included, so a function declares only the arguments that it reads.
#pragma once

#include "streams.h"

constexpr int CUBLAS_SUCCESS = 0;
constexpr int CUBLAS_EXECUTION_FAILED = 13;

using Unused = void*;

inline thread_local void* cublas_stream;  // torch has one handle for each thread
inline char any_handle;

inline int multiply_on(void* stream) {
    return enqueue(cublas_launches, stream) == cudaSuccess ? CUBLAS_SUCCESS : CUBLAS_EXECUTION_FAILED;
}

#define MULTIPLIES(name) int name() { return multiply_on(cublas_stream); }
#define CREATES_A_HANDLE(name) int name(void** handle) { *handle = &any_handle; return CUBLAS_SUCCESS; }
#define DOES_NOTHING(name) int name() { return CUBLAS_SUCCESS; }

extern "C" {

// torch keys its workspaces by handle, so each is different.
int cublasCreate_v2(void** handle) {
    if (own_capture) {
        invalidate(own_capture, "creating a cuBLAS handle in a capture");
        return CUBLAS_EXECUTION_FAILED;
    }
    *handle = new char;
    return CUBLAS_SUCCESS;
}

int cublasSetStream_v2(Unused, void* stream) {
    cublas_stream = stream;
    return CUBLAS_SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, int, Unused, int* found) {
    *found = 1;
    return CUBLAS_SUCCESS;
}

int cublasLtMatmul(
    Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
    size_t, void* stream
) {
    return multiply_on(stream);
}

MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemv_v2)
MULTIPLIES(cublasDgemm_v2)

CREATES_A_HANDLE(cublasLtCreate)
CREATES_A_HANDLE(cublasLtMatmulDescCreate)
CREATES_A_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_A_HANDLE(cublasLtMatrixLayoutCreate)

DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasLtDestroy)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)

}
