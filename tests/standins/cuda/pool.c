/* Each device's default memory pool, through which cuda.core allocates. It caches nothing. */
#include "driver.h"

static struct pool {
    cuuint64_t release_threshold;
} pools[MAX_DEVICES];

struct context *pool_context(CUmemoryPool handle) {
    for (int device = 0; device < MAX_DEVICES; device++)
        if ((void *)handle == &pools[device])
            return &contexts[device];
    return NULL;
}

EXPORT CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    ENTER("cuDeviceGetMemPool");
    TRY(check_device(device));
    *pool = (CUmemoryPool)&pools[device];
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    ENTER("cuDeviceGetDefaultMemPool");
    TRY(check_device(device));
    *pool = (CUmemoryPool)&pools[device];
    return CUDA_SUCCESS;
}

static CUresult check_attribute(CUmemoryPool pool, CUmemPool_attribute attribute) {
    if (!pool_context(pool))
        return CUDA_ERROR_INVALID_VALUE;
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

EXPORT CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *out) {
    ENTER("cuMemPoolGetAttribute");
    TRY(check_attribute(pool, attribute));
    *(cuuint64_t *)out = ((struct pool *)pool)->release_threshold;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *in) {
    ENTER("cuMemPoolSetAttribute");
    TRY(check_attribute(pool, attribute));
    ((struct pool *)pool)->release_threshold = *(cuuint64_t *)in;
    return CUDA_SUCCESS;
}
