/* The calling thread's open group. */
#include "comm.h"

static _Thread_local struct {
    int depth;
    int leaked_depth; /* Levels that a failed call opened and never closed. */
    ncclResult_t error;
    struct plan *plans;
    struct task *tasks;
} group;

void group_begin(void) { group.depth++; }

void group_leak_level(void) { group.leaked_depth = ++group.depth; }

static void check_reachable(const char *call) {
    if (group.leaked_depth > 0)
        standin_violation("%s will never run: an earlier Destroy or Init failed on this thread "
                          "and left a group open",
                          call);
}

struct plan *group_plan(ncclComm_t comm, const char *call) {
    check_reachable(call);
    struct plan **link = &group.plans;
    while (*link && (*link)->comm != comm)
        link = &(*link)->next;
    return *link ? *link : (*link = plan_new(comm));
}

void group_add_task(struct task task, const char *call) {
    check_reachable(call);
    struct task **link = &group.tasks;
    while (*link)
        link = &(*link)->next;
    *link = memcpy(standin_zeroed(sizeof task), &task, sizeof task);
}

static ncclResult_t check_group(struct task *tasks, struct plan *plans, bool *blocking) {
    bool modes[2] = {false, false}, initializes = false;
    for (struct task *task = tasks; task; task = task->next) {
        modes[task->comm->blocking || task->frees] = true;
        initializes |= task->initializes;
    }
    for (struct plan *plan = plans; plan; plan = plan->next) {
        if (plan->comm->freed)
            return violate(ncclInvalidUsage, "a communicator was freed while an open group held "
                                             "operations on it");
        modes[plan->comm->blocking] = true;
    }
    if (modes[false] && modes[true])
        return violate(ncclInvalidArgument,
                       "a group mixes blocking and non-blocking communicators");
    if (initializes && plans)
        return violate(ncclInvalidUsage, "a group mixes an init with operations");
    *blocking = modes[true];
    return ncclSuccess;
}

static void discard(struct task *tasks, struct plan *plans, ncclResult_t error) {
    for (struct plan *next; plans; plans = next) {
        next = plans->next;
        if (!plans->comm->blocking)
            plans->comm->state = error;
        plan_discard(plans);
    }
    for (struct task *next; tasks; tasks = next) {
        next = tasks->next;
        if (tasks->child)
            comm_free(tasks->child);
        if (tasks->frees)
            tasks->comm->freed = false;
        if (tasks->initializes || !tasks->comm->blocking)
            tasks->comm->state = error;
        free(tasks);
    }
}

ncclResult_t group_end(ncclResult_t result) {
    if (result != ncclSuccess)
        group.error = result;
    if (--group.depth < group.leaked_depth)
        group.leaked_depth = group.depth;
    if (group.depth > 0)
        return result;

    struct task *tasks = group.tasks;
    struct plan *plans = group.plans;
    result = group.error;
    memset(&group, 0, sizeof group);
    bool blocking = true;
    if (result == ncclSuccess)
        result = check_group(tasks, plans, &blocking);
    if (result != ncclSuccess)
        discard(tasks, plans, result);
    else if (tasks || plans)
        result = job_start(tasks, plans, blocking);
    else
        job_check_empty_group();
    return result;
}

EXPORT ncclResult_t ncclGroupStart(void) {
    ENTER("ncclGroupStart");
    TRY(failure);
    group_begin();
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupEnd(void) {
    ENTER("ncclGroupEnd");
    if (group.depth == 0)
        return violate(ncclInvalidUsage, "%s: this thread has no group open", call);
    return group_end(failure);
}
