/* Start-up, and the devices: each poses as a GPU of compute capability 9.0. */
#include "driver.h"
#include <stdio.h>

pthread_mutex_t driver_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
_Thread_local bool in_host_function;

static atomic_bool initialized, forked;
static int visible[MAX_DEVICES], visible_count;

int lock_driver(void) { return pthread_mutex_lock(&driver_lock); }

void unlock_driver(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&driver_lock);
}

CUresult check_caller(const char *call) {
    if (forked) {
        standin_violation("%s: a child forked after cuInit cannot use CUDA", call);
        return CUDA_ERROR_NOT_INITIALIZED;
    }
    if (in_host_function) {
        standin_violation("%s: a host function may not call CUDA", call);
        return CUDA_ERROR_NOT_PERMITTED;
    }
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

static void find_visible_devices(void) {
    int installed = standin_settings.devices < MAX_DEVICES ? standin_settings.devices : MAX_DEVICES;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (visible_count = 0; visible_count < installed; visible_count++) {
        long physical = visible_count;
        if (list) {
            char *end;
            physical = strtol(list, &end, 10);
            if (end == list || physical < 0 || physical >= installed)
                break;
            list = *end == ',' ? end + 1 : end;
        }
        visible[visible_count] = physical;
        contexts[visible_count].device = visible_count;
    }
}

static void note_fork(void) { forked = true; }

CUresult initialize(void) {
    if (initialized)
        return check_caller("cuInit");
    LOCK_FOR_SCOPE;
    if (initialized)
        return CUDA_SUCCESS;
    find_visible_devices();
    if (visible_count == 0)
        return CUDA_ERROR_NO_DEVICE;
    pthread_atfork(NULL, NULL, note_fork);
    initialized = true;
    return CUDA_SUCCESS;
}

CUresult check_device(CUdevice device) {
    return device >= 0 && device < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

int standin_physical_device(int device) { return visible[device]; }

EXPORT CUresult cuInit(unsigned flags) {
    COUNT_CALL("cuInit");
    TRY((CUresult)injected);
    return flags ? CUDA_ERROR_INVALID_VALUE : initialize();
}

EXPORT CUresult cuDriverGetVersion(int *version) {
    COUNT_CALL("cuDriverGetVersion");
    TRY((CUresult)injected);
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int *count) {
    ENTER("cuDeviceGetCount");
    *count = visible_count;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER("cuDeviceGet");
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER("cuDeviceGetName");
    TRY(check_device(device));
    if (length <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    snprintf(name, length, "Stand-in GPU");
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    ENTER("cuDeviceGetUuid");
    TRY(check_device(device));
    memcpy(uuid->bytes, "stand-in device", sizeof uuid->bytes);
    uuid->bytes[sizeof uuid->bytes - 1] = visible[device];
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device) {
    ENTER("cuDeviceGetPCIBusId");
    TRY(check_device(device));
    if (length <= 0)
        return CUDA_ERROR_INVALID_VALUE;
    snprintf(text, length, "0000:%02X:00.0", visible[device] + 1);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    ENTER("cuDeviceTotalMem");
    TRY(check_device(device));
    *bytes = DEVICE_MEMORY_BYTES;
    return CUDA_SUCCESS;
}

static int attribute_value(CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        return 1024;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
        return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return 132;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        return visible[device] + 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return 9;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
        return 1;
    default:
        return 0;
    }
}

EXPORT CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER("cuDeviceGetAttribute");
    TRY(check_device(device));
    *value = attribute_value(attribute, device);
    return CUDA_SUCCESS;
}
