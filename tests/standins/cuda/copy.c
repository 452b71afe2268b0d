/* Copies and fills. Each returns as early as CUDA's documentation allows:
 *
 *   pageable to device   once the source is staged, with or without Async
 *   anything to pageable once the data has arrived, with or without Async
 *   device to device     at once, with or without Async; so do fills of device memory
 *   pinned on either end at once with Async, otherwise once the data has arrived
 */
#include "driver.h"

enum side { ANY_MEMORY, CUDA_MEMORY, HOST_MEMORY };

struct transfer {
    struct work work;
    const char *call;
    struct buffer to, from;
    size_t size;
    char *staged;
    uint32_t pattern;
    size_t pattern_size; /* 0 for a copy. */
};

static void run_transfer(struct work *work) {
    struct transfer *transfer = (struct transfer *)work;
    if (standin_buffer_freed(&transfer->to) || standin_buffer_freed(&transfer->from))
        standin_violation("%s: a buffer was freed in flight, before the stream reached the copy",
                          transfer->call);
    if (transfer->pattern_size == 0)
        memmove(transfer->to.bytes, transfer->from.bytes, transfer->size);
    else if (transfer->pattern_size == 1)
        memset(transfer->to.bytes, transfer->pattern, transfer->size);
    else
        for (size_t offset = 0; offset < transfer->size; offset += sizeof transfer->pattern)
            memcpy(transfer->to.bytes + offset, &transfer->pattern, sizeof transfer->pattern);
}

static void release_transfer(struct work *work) {
    struct transfer *transfer = (struct transfer *)work;
    standin_buffer_drop(&transfer->to);
    standin_buffer_drop(&transfer->from);
    free(transfer->staged);
    free(transfer);
}

static struct transfer *new_transfer(size_t size, const char *call) {
    struct transfer *transfer = standin_zeroed(sizeof *transfer);
    transfer->work = (struct work){run_transfer, release_transfer, 1, false};
    transfer->size = size;
    transfer->call = call;
    return transfer;
}

static bool resolve(struct buffer *buffer, const void *address, size_t size, enum side side) {
    if (is_known_address(address))
        return standin_buffer_hold(buffer, address, size) &&
               !(side == HOST_MEMORY && is_device_memory(buffer));
    buffer->bytes = (char *)address;
    return address && side != CUDA_MEMORY;
}

static CUresult start(struct stream *stream, struct transfer *transfer, bool wait) {
    struct context *context = stream->context;
    if (standin_settings.noop) {
        work_drop(&transfer->work);
        return CUDA_SUCCESS;
    }
    TRY(stream_submit(stream, &transfer->work, transfer->call));
    if (wait && !stream->capture)
        stream_drain(stream);
    return context->fault;
}

/* `async` points to the stream of an Async call, and is NULL for the others. */
static CUresult copy(const void *to, enum side to_side, const void *from, enum side from_side,
                     size_t size, const CUstream *async, const char *call) {
    struct stream *stream;
    TRY(find_stream(async ? *async : NULL, &stream, call));
    if (size == 0)
        return CUDA_SUCCESS;
    struct transfer *transfer = new_transfer(size, call);
    if (!resolve(&transfer->to, to, size, to_side) ||
        !resolve(&transfer->from, from, size, from_side)) {
        work_drop(&transfer->work);
        return CUDA_ERROR_INVALID_VALUE;
    }
    bool to_device = is_device_memory(&transfer->to);
    bool from_device = is_device_memory(&transfer->from);
    if (to_device && !transfer->from.allocation && !stream->capture) {
        if (!async && stream_submit(stream, NULL, call) == CUDA_SUCCESS)
            stream_drain(stream);
        transfer->staged = memcpy(standin_zeroed(size), from, size);
        transfer->from.bytes = transfer->staged;
        return start(stream, transfer, false);
    }
    bool pageable = !transfer->to.allocation || !transfer->from.allocation;
    return start(stream, transfer, pageable || (!async && !(to_device && from_device)));
}

static CUresult fill(CUdeviceptr to, uint32_t pattern, size_t pattern_size, size_t count,
                     const CUstream *async, const char *call) {
    struct stream *stream;
    TRY(find_stream(async ? *async : NULL, &stream, call));
    if (count == 0)
        return CUDA_SUCCESS;
    struct transfer *transfer = new_transfer(count * pattern_size, call);
    transfer->pattern = pattern;
    transfer->pattern_size = pattern_size;
    if (to % pattern_size || !resolve(&transfer->to, (void *)to, transfer->size, CUDA_MEMORY)) {
        work_drop(&transfer->work);
        return CUDA_ERROR_INVALID_VALUE;
    }
    return start(stream, transfer, !async && !is_device_memory(&transfer->to));
}

EXPORT CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    ENTER("cuMemcpy");
    return copy((void *)to, ANY_MEMORY, (void *)from, ANY_MEMORY, size, NULL, call);
}

EXPORT CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER("cuMemcpyAsync");
    return copy((void *)to, ANY_MEMORY, (void *)from, ANY_MEMORY, size, &stream, call);
}

EXPORT CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    ENTER("cuMemcpyHtoD");
    return copy((void *)to, CUDA_MEMORY, from, HOST_MEMORY, size, NULL, call);
}

EXPORT CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size,
                                     CUstream stream) {
    ENTER("cuMemcpyHtoDAsync");
    return copy((void *)to, CUDA_MEMORY, from, HOST_MEMORY, size, &stream, call);
}

EXPORT CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    ENTER("cuMemcpyDtoH");
    return copy(to, HOST_MEMORY, (void *)from, CUDA_MEMORY, size, NULL, call);
}

EXPORT CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER("cuMemcpyDtoHAsync");
    return copy(to, HOST_MEMORY, (void *)from, CUDA_MEMORY, size, &stream, call);
}

EXPORT CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size) {
    ENTER("cuMemcpyDtoD");
    return copy((void *)to, CUDA_MEMORY, (void *)from, CUDA_MEMORY, size, NULL, call);
}

EXPORT CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size,
                                     CUstream stream) {
    ENTER("cuMemcpyDtoDAsync");
    return copy((void *)to, CUDA_MEMORY, (void *)from, CUDA_MEMORY, size, &stream, call);
}

EXPORT CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count) {
    ENTER("cuMemsetD8");
    return fill(to, value, sizeof value, count, NULL, call);
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count,
                                CUstream stream) {
    ENTER("cuMemsetD8Async");
    return fill(to, value, sizeof value, count, &stream, call);
}

EXPORT CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count) {
    ENTER("cuMemsetD32");
    return fill(to, value, sizeof value, count, NULL, call);
}

EXPORT CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    ENTER("cuMemsetD32Async");
    return fill(to, value, sizeof value, count, &stream, call);
}
