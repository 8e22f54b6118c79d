// As much of libcuda as Triton needs to load and launch a kernel. Device memory is the host's.
#include <stdlib.h>
#include <string.h>

#include "cuda.h"
#include "machine.h"

extern const char *failure;
const char *run_grid(Kernel, u32 registers, u32 blocks, u32 size, u32 shared_bytes, void **parameters);

typedef struct Module {
    void *cubin;
    size_t size;
    Kernel kernel;
    u32 registers;
    struct Module *next;
} Module;
static Module *modules;
u64 launches;

// Triton loads a cubin. This says which translation of PTX stands for it.
void add_module(const void *cubin, size_t size, Kernel kernel, u32 registers) {
    Module *module = malloc(sizeof(Module));
    *module = (Module){memcpy(malloc(size), cubin, size), size, kernel, registers, modules};
    modules = module;
}

CUresult cuModuleLoadData(CUmodule *found, const void *image) {
    for (Module *module = modules; module; module = module->next) {
        size_t same = 0;  // Not memcmp, which may read past the end of a shorter image.
        while (same < module->size && ((u8 *)module->cubin)[same] == ((u8 *)image)[same]) same++;
        if (same == module->size) return *found = (CUmodule)module, CUDA_SUCCESS;
    }
    return failure = "unknown cubin", CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    Module *module = (Module *)function;
    launches++;
    run_grid(module->kernel, module->registers, config->gridDimX, config->blockDimX, config->sharedMemBytes,
             parameters);
    return failure ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

#define ANSWER(value) { *out = (value); return CUDA_SUCCESS; }
#define IGNORE { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *out) ANSWER((CUcontext)1)
CUresult cuCtxGetDevice(CUdevice *out) ANSWER(0)
CUresult cuCtxGetLimit(size_t *out, CUlimit limit) ANSWER(0)
CUresult cuCtxSetCurrent(CUcontext context) IGNORE
CUresult cuCtxSetLimit(CUlimit limit, size_t value) IGNORE
CUresult cuDeviceGet(CUdevice *out, int ordinal) ANSWER(ordinal)
// Only the size of shared memory is used. This is an H100's.
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) ANSWER(232448)
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) ANSWER((CUcontext)1)
CUresult cuDriverGetVersion(int *out) ANSWER(CUDA_VERSION)
CUresult cuFuncGetAttribute(int *out, CUfunction_attribute attribute, CUfunction function)
    ANSWER(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) IGNORE
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) IGNORE
CUresult cuGetErrorString(CUresult error, const char **out) ANSWER(failure)
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) ANSWER((CUfunction)module)
CUresult cuModuleUnload(CUmodule module) IGNORE
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)out = pointer;
    return CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out) ANSWER(CU_STREAM_CAPTURE_STATUS_NONE)
