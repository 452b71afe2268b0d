/* Turns one communicator's share of a group into a kernel launch. */
#include "clique.h"

/* Stands for NCCL's work FIFO: with this many kernels queued, launches stall. */
#define MAX_QUEUED_KERNELS 1024

static void free_plan(struct plan *plan) {
    for (int index = 0; index < plan->operation_count; index++)
        operation_drop(&plan->operations[index]);
    free(plan->operations);
    free(plan);
}

static void release_kernel(struct work *work) {
    struct plan *plan = (struct plan *)work;
    ncclComm_t comm = plan->comm;
    comm->captured_kernels -= plan->capture != 0;
    free_plan(plan);
    comm->kernels--;
    futex_wake(&comm->kernels);
}

struct plan *plan_new(ncclComm_t comm) {
    struct plan *plan = standin_zeroed(sizeof *plan);
    plan->work = (struct work){run_kernel, release_kernel, 1, comm->size > 1};
    plan->comm = comm;
    return plan;
}

static void *grow(void *array, int count, size_t element_size) {
    bool full = (count & (count - 1)) == 0;
    if (full && !(array = realloc(array, (count ? 2 * count : 1) * element_size)))
        abort();
    return array;
}

ncclResult_t plan_add_stream(struct plan *plan, cudaStream_t handle, const char *call) {
    if (handle == CU_STREAM_PER_THREAD && !plan->comm->blocking)
        return violate(ncclInvalidUsage,
                       "%s: a non-blocking communicator launches from another thread, where the "
                       "per-thread stream is a different stream",
                       call);
    struct stream *stream = standin_stream_hold(handle, plan->comm->device);
    if (!stream)
        return violate(ncclUnhandledCudaError,
                       "%s: %p is not a live stream of the communicator's device, %d", call,
                       (void *)handle, plan->comm->device);
    uint64_t capture = standin_stream_capture(stream);
    for (int index = 0; index < plan->stream_count; index++)
        if (plan->streams[index] == stream) {
            standin_stream_drop(stream);
            return ncclSuccess;
        }
    plan->streams = grow(plan->streams, plan->stream_count, sizeof stream);
    plan->streams[plan->stream_count++] = stream;
    if (plan->stream_count > 1 && capture != plan->capture)
        return violate(ncclInvalidUsage,
                       "%s: a communicator's streams in one group must be all uncaptured or all "
                       "in the same capture",
                       call);
    plan->capture = capture;
    return ncclSuccess;
}

static size_t message_size(const struct operation *operation) {
    return operation->is.count * type_size(operation->is.type);
}

/* Collectives run first, the largest first; sends and receives keep their order. */
void plan_add_operation(struct plan *plan, const struct operation *operation) {
    struct operation *list = grow(plan->operations, plan->operation_count, sizeof *list);
    int place = plan->operation_count;
    if (operation->is.kind < SEND) {
        place = plan->collective_count++;
        while (place > 0 && message_size(&list[place - 1]) < message_size(operation))
            place--;
        plan->grouping = (plan->grouping + message_size(operation)) * 1000003 + operation->is.kind;
    }
    memmove(&list[place + 1], &list[place], (plan->operation_count++ - place) * sizeof *list);
    list[place] = *operation;
    plan->operations = list;
    /* A graph's buffers are in use only while it is replayed, which the kernel checks. */
    standin_buffer_set_in_collective(&list[place].input, !plan->capture);
    standin_buffer_set_in_collective(&list[place].output, !plan->capture);
    standin_buffer_set_in_collective(&list[place].device_scalar, !plan->capture);
}

void operation_drop(struct operation *operation) {
    standin_buffer_drop(&operation->input);
    standin_buffer_drop(&operation->output);
    standin_buffer_drop(&operation->device_scalar);
}

void plan_expect_launch(struct plan *plan, int change) {
    for (int index = 0; index < plan->stream_count; index++)
        standin_stream_expect_launch(plan->streams[index], change);
    plan->expected = change > 0;
}

static void release_streams(struct plan *plan) {
    if (plan->expected)
        plan_expect_launch(plan, -1);
    for (int index = 0; index < plan->stream_count; index++)
        standin_stream_drop(plan->streams[index]);
    free(plan->streams);
}

void plan_discard(struct plan *plan) {
    release_streams(plan);
    free_plan(plan);
}

/* Connecting: the first use of the collectives, or of a peer and direction, waits on the host
 * until the other side has made its call. */

static uint32_t peers_of(const struct plan *plan, enum kind kind) {
    uint32_t peers = 0;
    for (int index = 0; index < plan->operation_count; index++)
        if (plan->operations[index].is.kind == kind)
            peers |= 1u << plan->operations[index].is.peer;
    return peers & ~(1u << plan->comm->rank);
}

bool plan_needs_connection(const struct plan *plan) {
    return (plan->collective_count > 0 && !plan->comm->collectives_connected) ||
           peers_of(plan, SEND) & ~plan->comm->sends_connected ||
           peers_of(plan, RECV) & ~plan->comm->recvs_connected;
}

void plan_offer_connections(struct plan *plan) {
    if (!plan_needs_connection(plan))
        return;
    struct seat *seat = &plan->comm->clique->seats[plan->comm->rank];
    seat->wants_sends |= peers_of(plan, SEND);
    seat->wants_recvs |= peers_of(plan, RECV);
    if (plan->collective_count > 0 && !plan->comm->collectives_connected)
        seat->wants_collectives = true;
    ring_all(plan->comm);
}

static bool has_connected(ncclComm_t comm, int rank) {
    const struct seat *mine = &comm->clique->seats[comm->rank], *peer = &comm->clique->seats[rank];
    return (!mine->wants_collectives || peer->wants_collectives) &&
           (mine->wants_sends >> rank & 1) <= (peer->wants_recvs >> comm->rank & 1) &&
           (mine->wants_recvs >> rank & 1) <= (peer->wants_sends >> comm->rank & 1);
}

ncclResult_t plan_await_connections(struct plan *plan) {
    ncclComm_t comm = plan->comm;
    if (plan_needs_connection(plan) && await_ranks(comm, HOST_LANE, has_connected)) {
        const struct seat *seat = &comm->clique->seats[comm->rank];
        comm->sends_connected = seat->wants_sends;
        comm->recvs_connected = seat->wants_recvs;
        comm->collectives_connected |= seat->wants_collectives;
    }
    for (unsigned queued; !comm_interrupted(comm) &&
                          (queued = comm->kernels) >= MAX_QUEUED_KERNELS + comm->captured_kernels;)
        futex_wait(&comm->kernels, queued, 0.05);
    TRY(from_cuda(standin_device_fault(comm->device)));
    return comm->aborted ? ncclInternalError : ncclSuccess;
}

static int next_to_self(const struct plan *plan, enum kind kind, int index) {
    while (index < plan->operation_count && (plan->operations[index].is.kind != kind ||
                                             plan->operations[index].is.peer != plan->comm->rank))
        index++;
    return index;
}

/* Makes each receive from self a plain copy, by handing it the input of its send. */
static ncclResult_t pair_self_sends(struct plan *plan) {
    for (int sent = -1, received = -1;;) {
        sent = next_to_self(plan, SEND, sent + 1);
        received = next_to_self(plan, RECV, received + 1);
        if (sent == plan->operation_count && received == plan->operation_count)
            return ncclSuccess;
        if (sent == plan->operation_count || received == plan->operation_count)
            return violate(ncclInvalidUsage,
                           "a send to self and its receive must be in the same group");
        struct operation *send = &plan->operations[sent], *recv = &plan->operations[received];
        if (send->input_size != recv->output_size)
            return violate(ncclInvalidUsage, "a send to self has %zu bytes, but its receive %zu",
                           send->input_size, recv->output_size);
        recv->input = send->input;
        recv->input_size = send->input.bytes == recv->output.bytes ? 0 : send->input_size;
        recv->output_size = recv->input_size;
        send->input = (struct buffer){0};
        send->input_size = 0;
    }
}

static void check_independent(const struct plan *plan) {
    const struct operation *list = plan->operations, *end = list + plan->operation_count;
    for (const struct operation *writer = list; writer < end; writer++)
        for (const struct operation *other = list; other < end; other++) {
            const char *written = writer->output.bytes;
            if (other == writer ||
                !(overlap(written, writer->output_size, other->input.bytes, other->input_size) ||
                  overlap(written, writer->output_size, other->output.bytes, other->output_size)))
                continue;
            standin_violation("%s writes a buffer that %s uses in the same group, whose "
                              "operations do not run in call order",
                              writer->call, other->call);
            return;
        }
}

/* With implicit ordering, a device's kernels run one by one in the order of their launches. */
static struct marker *order_of(ncclComm_t comm) {
    static struct marker device_order[MAX_DEVICES];
    if (comm->size == 1)
        return NULL;
    return comm->implicit_order && !comm->shares_device ? &device_order[comm->device]
                                                        : &comm->order;
}

ncclResult_t plan_launch(struct plan *plan) {
    ncclComm_t comm = plan->comm;
    ncclResult_t result = pair_self_sends(plan);
    if (result == ncclSuccess && standin_stream_capture(plan->streams[0]) != plan->capture)
        result = violate(ncclUnhandledCudaError,
                         "a capture began or ended between an NCCL call and its launch");
    if (result != ncclSuccess) {
        plan_discard(plan);
        return result;
    }
    check_independent(plan);
    comm->kernels++;
    comm->captured_kernels += plan->capture != 0;
    struct plan launched = *plan; /* The kernel may be over, and the plan freed, at any time. */
    result = from_cuda(
        standin_launch(launched.streams, launched.stream_count, &plan->work, order_of(comm)));
    release_streams(&launched);
    return result;
}
