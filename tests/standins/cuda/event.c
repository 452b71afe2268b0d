/* Events. One that was never recorded reads as complete, as on the real driver. */
#include "driver.h"

struct timestamp {
    struct work work;
    double seconds;
};

struct event {
    struct context *context;
    unsigned flags;
    struct marker marker;
    struct timestamp *timestamp;
    uint64_t capture;
    struct capture_clock clock;
};

static void run_timestamp(struct work *work) {
    ((struct timestamp *)work)->seconds = standin_now();
}

static void release_timestamp(struct work *work) { free(work); }

static void forget_record(struct event *event) {
    standin_marker_clear(&event->marker);
    if (event->timestamp)
        work_drop(&event->timestamp->work);
    event->timestamp = NULL;
}

static CUresult find_event(CUevent handle, struct event **event, const char *call) {
    if (!(*event = handle_use(EVENT_HANDLE, handle, call)))
        return CUDA_ERROR_INVALID_HANDLE;
    return (*event)->context->fault;
}

static CUresult find_observable_event(CUevent handle, struct event **event, const char *call) {
    TRY(find_event(handle, event, call));
    if ((*event)->capture)
        return capture_spoil((*event)->capture, CUDA_ERROR_CAPTURED_EVENT, call,
                             "an event recorded under capture has no state to read");
    return check_capture_mode(call);
}

EXPORT CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER("cuEventCreate");
    struct context *context;
    TRY(current_context(&context));
    if (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS))
        return CUDA_ERROR_INVALID_VALUE;
    struct event *event = standin_zeroed(sizeof *event);
    event->context = context;
    event->flags = flags;
    *handle = handle_open(EVENT_HANDLE, event);
    standin_live[EVENTS]++;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER_RELEASE("cuEventDestroy");
    struct event *event = handle_use(EVENT_HANDLE, handle, call);
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    struct context *context = event->context;
    handle_close(handle);
    forget_record(event);
    free(event);
    standin_live[EVENTS]--;
    return after_release(injected, context);
}

static CUresult record(CUevent event_handle, CUstream stream_handle, const char *call) {
    struct event *event;
    struct stream *stream;
    TRY(find_event(event_handle, &event, call));
    TRY(find_stream(stream_handle, &stream, call));
    if (event->context != stream->context) {
        standin_violation("%s: the event belongs to device %d, but the stream to device %d", call,
                          event->context->device, stream->context->device);
        return CUDA_ERROR_INVALID_HANDLE;
    }
    forget_record(event);
    if (!(event->flags & CU_EVENT_DISABLE_TIMING) && !stream->capture) {
        event->timestamp = standin_zeroed(sizeof *event->timestamp);
        event->timestamp->work = (struct work){run_timestamp, release_timestamp, 2, false};
    }
    TRY(stream_submit(stream, event->timestamp ? &event->timestamp->work : NULL, call));
    event->capture = capture_id(stream);
    if (event->capture)
        event->clock = stream->clock;
    else
        marker_set(&event->marker, stream);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER("cuEventRecord");
    return record(event, stream, call);
}

EXPORT CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    ENTER("cuEventRecordWithFlags");
    return flags ? CUDA_ERROR_NOT_SUPPORTED : record(event, stream, call);
}

EXPORT CUresult cuEventQuery(CUevent handle) {
    ENTER("cuEventQuery");
    struct event *event;
    TRY(find_observable_event(handle, &event, call));
    return marker_reached(&event->marker) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

EXPORT CUresult cuEventSynchronize(CUevent handle) {
    ENTER("cuEventSynchronize");
    struct event *event;
    TRY(find_observable_event(handle, &event, call));
    struct context *context = event->context;
    marker_wait(event->marker);
    return context->fault;
}

EXPORT CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent first, CUevent second) {
    ENTER("cuEventElapsedTime");
    struct event *start, *end;
    TRY(find_observable_event(first, &start, call));
    TRY(find_observable_event(second, &end, call));
    if (!start->timestamp || !end->timestamp)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!marker_reached(&start->marker) || !marker_reached(&end->marker))
        return CUDA_ERROR_NOT_READY;
    *milliseconds = (end->timestamp->seconds - start->timestamp->seconds) * 1e3;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned flags) {
    ENTER("cuStreamWaitEvent");
    struct event *event;
    struct stream *stream;
    TRY(find_event(event_handle, &event, call));
    TRY(find_stream(stream_handle, &stream, call));
    if (flags)
        return CUDA_ERROR_NOT_SUPPORTED;
    TRY(stream_submit(stream, NULL, call));
    if (event->capture)
        return capture_follow(stream, event->capture, &event->clock);
    if (stream->capture && event->marker.stream)
        return capture_spoil(capture_id(stream), CUDA_ERROR_STREAM_CAPTURE_ISOLATION, call,
                             "a stream under capture cannot wait for work outside the capture");
    stream_follow(stream, event->marker);
    return CUDA_SUCCESS;
}
