/* The stream calls, host functions and the slow kernel that tests enqueue. */
#include "driver.h"

struct stream *legacy_stream(struct context *context) {
    if (!context->legacy)
        context->legacy = stream_new(context, 0, 0);
    return context->legacy;
}

static bool is_default(CUstream handle) {
    return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

static struct stream *default_stream(CUstream handle, struct context *context) {
    static _Thread_local struct stream *per_thread[MAX_DEVICES];
    if (handle != CU_STREAM_PER_THREAD)
        return legacy_stream(context);
    if (!per_thread[context->device])
        per_thread[context->device] = stream_new(context, 0, 0);
    return per_thread[context->device];
}

CUresult find_stream(CUstream handle, struct stream **stream, const char *call) {
    if (is_default(handle)) {
        struct context *context;
        TRY(current_context(&context));
        *stream = default_stream(handle, context);
    } else if (!(*stream = handle_use(STREAM_HANDLE, handle, call))) {
        return CUDA_ERROR_INVALID_HANDLE;
    }
    return (*stream)->context->fault;
}

struct stream *standin_stream_hold(CUstream handle, int device) {
    LOCK_FOR_SCOPE;
    struct stream *stream = is_default(handle) ? default_stream(handle, &contexts[device])
                                               : handle_find(STREAM_HANDLE, handle);
    if (!stream || stream->context->device != device)
        return NULL;
    stream->references++;
    return stream;
}

uint64_t standin_stream_capture(struct stream *stream) {
    LOCK_FOR_SCOPE;
    return capture_id(stream);
}

void standin_stream_expect_launch(struct stream *stream, int change) {
    LOCK_FOR_SCOPE;
    stream->expected_launches += change;
}

static CUresult create_stream(CUstream *handle, unsigned flags, int priority) {
    struct context *context;
    TRY(current_context(&context));
    if (flags & ~CU_STREAM_NON_BLOCKING)
        return CUDA_ERROR_INVALID_VALUE;
    priority = priority > 0 ? 0 : priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
    *handle = handle_open(STREAM_HANDLE, stream_new(context, flags, priority));
    standin_live[STREAMS]++;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    ENTER("cuStreamCreate");
    return create_stream(handle, flags, 0);
}

EXPORT CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    ENTER("cuStreamCreateWithPriority");
    return create_stream(handle, flags, priority);
}

EXPORT CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER_RELEASE("cuStreamDestroy");
    struct stream *stream = handle_use(STREAM_HANDLE, handle, call);
    if (!stream)
        return CUDA_ERROR_INVALID_HANDLE;
    struct context *context = stream->context;
    handle_close(handle);
    stream->destroyed = true;
    pthread_cond_signal(&stream->has_work);
    standin_stream_drop(stream);
    standin_live[STREAMS]--;
    return after_release(injected, context);
}

static CUresult find_observable_stream(CUstream handle, struct stream **stream, const char *call) {
    TRY(find_stream(handle, stream, call));
    if ((*stream)->capture)
        return capture_spoil(capture_id(*stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call,
                             "a stream under capture runs nothing that could be waited for");
    TRY(check_capture_mode(call));
    return stream_submit(*stream, NULL, call);
}

EXPORT CUresult cuStreamQuery(CUstream handle) {
    ENTER("cuStreamQuery");
    struct stream *stream;
    TRY(find_observable_stream(handle, &stream, call));
    return stream->completed == stream->submitted ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

EXPORT CUresult cuStreamSynchronize(CUstream handle) {
    ENTER("cuStreamSynchronize");
    struct stream *stream;
    TRY(find_observable_stream(handle, &stream, call));
    struct context *context = stream->context;
    stream_drain(stream);
    return context->fault;
}

EXPORT CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *context, CUgreenCtx *green) {
    ENTER("cuStreamGetCtx");
    struct stream *stream;
    TRY(find_stream(handle, &stream, call));
    if (context)
        *context = (CUcontext)stream->context;
    if (green)
        *green = NULL;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    return cuStreamGetCtx_v2(handle, context, NULL);
}

EXPORT CUresult cuStreamGetDevice(CUstream handle, CUdevice *device) {
    ENTER("cuStreamGetDevice");
    struct stream *stream;
    TRY(find_stream(handle, &stream, call));
    *device = stream->context->device;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) {
    ENTER("cuStreamGetFlags");
    struct stream *stream;
    TRY(find_stream(handle, &stream, call));
    *flags = stream->flags;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetPriority(CUstream handle, int *priority) {
    ENTER("cuStreamGetPriority");
    struct stream *stream;
    TRY(find_stream(handle, &stream, call));
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetId(CUstream handle, unsigned long long *id) {
    ENTER("cuStreamGetId");
    struct stream *stream;
    TRY(find_stream(handle, &stream, call));
    *id = stream->id;
    return CUDA_SUCCESS;
}

struct host_work {
    struct work work;
    CUhostFn function;
    void *argument;
    double seconds;
};

static void run_host_work(struct work *work) {
    struct host_work *host = (struct host_work *)work;
    if (!host->function) {
        standin_sleep(host->seconds);
        return;
    }
    in_host_function = true;
    host->function(host->argument);
    in_host_function = false;
}

static void release_host_work(struct work *work) { free(work); }

static CUresult submit_host_work(CUstream handle, struct host_work wanted, const char *call) {
    struct stream *stream;
    TRY(find_stream(handle, &stream, call));
    struct host_work *host = standin_zeroed(sizeof *host);
    *host = wanted;
    host->work = (struct work){run_host_work, release_host_work, 1, false};
    return stream_submit(stream, &host->work, call);
}

EXPORT CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument) {
    ENTER("cuLaunchHostFunc");
    if (!function)
        return CUDA_ERROR_INVALID_VALUE;
    struct host_work wanted = {.function = function, .argument = argument};
    return submit_host_work(handle, wanted, call);
}

/* The sync mode only chooses how the driver's thread waits. */
EXPORT CUresult cuLaunchHostFunc_v2(CUstream handle, CUhostFn function, void *argument,
                                    unsigned sync_mode) {
    (void)sync_mode;
    return cuLaunchHostFunc(handle, function, argument);
}

EXPORT CUresult standin_delay(CUstream handle, double seconds) {
    TRY(check_caller("a kernel launch"));
    LOCK_FOR_SCOPE;
    return submit_host_work(handle, (struct host_work){.seconds = seconds}, "a kernel launch");
}
