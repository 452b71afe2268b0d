#include "issuing.h"

#include "held.h"

/* Copies the calls into one entry, with the inputs that the backend wants to ride along. NULL if
 * memory is short. */
static Entry *pack(Engine *engine, Op *first, uint64_t bytes, unsigned count) {
    uint64_t most = bytes;
    for (Op *op = first; op; op = op->sibling)
        if (op->input.bytes <= MAX_INLINE_BYTES)
            most += round_up(op->input.bytes, 8);
    most = min_u64(most, MAX_ENTRY_BYTES);

    Entry *entry = entry_new(most);
    if (!entry)
        return NULL;
    Call *call = entry_first_call(entry);
    uint16_t bulk = 0;
    for (Op *op = first; op; op = op->sibling, call = call_next(call)) {
        op->call = memcpy(call, op->call, op->call->bytes);
        op->entry = entry_retain(entry);
        op->engine = engine;
        uint64_t extra = round_up(op->input.bytes, 8);
        bool room = op->input.bytes <= MAX_INLINE_BYTES && bytes + extra <= most;
        op->eager = !engine->backend->describe;
        if (!op->eager && engine->backend->describe(engine->backend, op, room)) {
            view_read(&op->input, 0, (char *)call + call->bytes, op->input.bytes);
            call->flags |= CALL_INLINE;
            call->bytes += (uint32_t)extra;
            bytes += extra;
        }
        if (call->kind == KIND_RECV)
            held_admit(op);
        if (call_is_collective(call)) {
            call->flags |= bulk;
            bulk = call->flags & CALL_BULK;
        }
    }
    entry->header = (EntryHeader){.bytes = (uint32_t)bytes,
                                  .type = ENTRY_CALLS,
                                  .rank = (RankIndex)engine->matcher.rank,
                                  .count = (uint16_t)count,
                                  .id = engine->next_id,
                                  .scope = first->scope->name};
    return entry;
}

static void enlist(Engine *engine, Op *op) {
    Engine *root = engine->root;
    op->id = engine->next_id++;
    op->earlier = engine->newest;
    *(engine->newest ? &engine->newest->later : &engine->oldest) = op;
    engine->newest = op;
    if (op->call->kind == KIND_RECV)
        op->output.neighbours = (uint8_t)min_u64(engine->unfinished, 127);
    engine->unfinished++;
    root->eager += op->eager;
    if (call_is_collective(op->call)) {
        op->scope->unfinished++;
        op->scope->unfinished_bulk += (op->call->flags & CALL_BULK) != 0;
    }
    if (op->deadline != NEVER)
        deadlines_add(&root->deadlines, op);
    if (op->deadline < root->next_deadline) {
        root->next_deadline = op->deadline;
        if (op->deadline < root->monitor_wakes_at)
            engine_wake_monitor(root);
    }
}

/* Without matching, the other ranks are taken to have made the same call. */
static void start_directly(Engine *engine, Op *first) {
    OpQueue batch = {0};
    int size = engine->options.size;
    for (Op *op = first; op; op = op->sibling) {
        for (int rank = 0; rank < size; rank++)
            if ((call_is_collective(op->call) || rank == op->call->peer) &&
                !op_link(op, size, rank, op->entry, op->call, op->id)) {
                engine_lacks_memory(engine, 0);
                return;
            }
        if (call_is_collective(op->call))
            engine->issued.collectives++;
        else if (op->call->kind == KIND_SEND)
            engine->issued.sent[op->call->peer]++;
        else
            engine->issued.received[op->call->peer]++;
        queue_push(&batch, op);
    }
    engine_start_batch(engine, batch);
}

static void hand_over(Engine *engine, uint64_t give_up_at);

static SubmitResult accept_calls(Engine *engine, Op *first, uint64_t bytes, unsigned count) {
    Entry *entry = deadlines_reserve(&engine->root->deadlines, count)
                       ? pack(engine, first, bytes, count)
                       : NULL;
    if (!entry) {
        engine_lacks_memory(engine, 0);
        return SUBMIT_CLOSED;
    }
    for (Op *op = first; op; op = op->sibling)
        enlist(engine, op);
    if (first->call->kind == KIND_WATCH) {
        engine_start_batch(engine, (OpQueue){first, first});
        entry_release(entry);
    } else if (engine->options.direct) {
        start_directly(engine, first);
        entry_release(entry);
    } else {
        queue_push(&engine->posted, first);
        engine_post(engine, entry);
    }
    return SUBMIT_OK;
}

SubmitResult engine_submit(Engine *engine, Op *first) {
    uint64_t bytes = sizeof(EntryHeader);
    unsigned count = 0;
    for (Op *op = first; op; op = op->sibling, count++)
        bytes += op->call->bytes;
    if (bytes > MAX_ENTRY_BYTES)
        return SUBMIT_TOO_LARGE;

    engine_lock(engine);
    SubmitResult result = engine->broken || engine->leaving            ? SUBMIT_CLOSED
                          : engine->unfinished + count > MAX_IN_FLIGHT ? SUBMIT_TOO_MANY
                                                                       : SUBMIT_OK;
    if (result == SUBMIT_OK) {
        result = accept_calls(engine, first, bytes, count);
        engine_listen(engine);
    }
    engine_unlock(engine);
    if (result == SUBMIT_OK)
        hand_over(engine, 0);
    return result;
}

/* Ends a caller's turn, after engine_listen: what it leaves undone, somebody will be woken for. */
static void hand_over(Engine *engine, uint64_t give_up_at) {
    Step step;
    while ((step = engine_step(engine, true)) == STEP_MOVED) {
        uint64_t now = now_ns();
        if (!give_up_at)
            give_up_at = now + CALLER_BUDGET;
        if (now >= give_up_at)
            break;
    }
    if (step >= STEP_MOVED && !engine->backend->takes_over)
        engine_wake_monitor(engine);
}

static bool is_moved_in_python(const Engine *engine) {
    return !engine->backend->step && !engine->backend->has_native_thread;
}

uint64_t engine_spin_time(const Op *op, Stage until) {
    const Engine *engine = op->engine;
    /* With much else in flight, the loop has better things to do than wait for this group. */
    if (until == STAGE_DONE && engine->unfinished > 3u + op->entry->header.count)
        return 0;
    /* A thread that moves data in Python needs the GIL, which we hold. */
    if (is_moved_in_python(engine) && (latch_stage(&op->latch) != STAGE_UNMATCHED ||
                                       engine->unfinished > op->entry->header.count))
        return 0;
    /* A launch, and a small kernel after it, are soon over whatever the other ranks' cores do. */
    if (engine->backend->has_native_thread && latch_stage(&op->latch) != STAGE_UNMATCHED)
        return (until == STAGE_LAUNCHED || op->input.bytes <= 256 * KIB ? 2 : 1) * CALLER_BUDGET;
    Cores cores = engine->options.cores;
    /* Most labelled calls are for objects, whose sender is late by the time it takes to pack. */
    if (cores == CORES_OWN && op->call->label)
        return 2 * CALLER_BUDGET;
    /* Where cores are shared, most of this time is the other ranks'. */
    return (cores == CORES_NO_USE ? 0 : cores == CORES_SHARED ? 4 : 1) * CALLER_BUDGET;
}

/* Returns what engine_drive does. */
static bool spin(Engine *engine, const Op *op, Stage until, uint64_t now, uint64_t give_up_at) {
    const Log *log = &engine->root->log;
    Spinner *spinner = &engine->root->spinner;
    /* Spares peers the system call. For inline work the store would cost more than it saves. */
    if (!(op->call->flags & CALL_INLINE) && op->call->kind != KIND_BARRIER)
        log_listen(log, LISTEN_AWAKE);
    uint64_t started = now, moved_at = now;
    do {
        Step step = STEP_MOVED;
        if (!engine_read_news(engine) &&
            ((step = engine_step(engine, true)) == STEP_DEFERRED ||
             (step != STEP_MOVED && !spin_pause(spinner, now, now - moved_at))))
            return false;
        Stage stage = latch_stage(&op->latch);
        if (stage >= until || (stage != STAGE_UNMATCHED && is_moved_in_python(engine)))
            return false;
        now = now_ns();
        moved_at = step == STEP_MOVED ? now : moved_at;
        if (now >= give_up_at && engine->backend->has_native_thread)
            give_up_at = started + engine_spin_time(op, until);
    } while (now < give_up_at);
    /* Where cores are shared, peers that have called are at work even while nothing shows it. */
    return 2 * (now - moved_at) < now - started ||
           (engine->options.cores == CORES_SHARED && latch_stage(&op->latch) != STAGE_UNMATCHED);
}

bool engine_drive(Engine *engine, const Op *spin_for, Stage until, uint64_t now) {
    uint64_t give_up_at = 0;
    bool hopeful = false;
    uint64_t spin_time = spin_for ? engine_spin_time(spin_for, until) : 0;
    if (spin_time) {
        give_up_at = now + spin_time;
        hopeful = spin(engine, spin_for, until, now, give_up_at);
    }
    engine_lock(engine);
    engine_listen(engine);
    engine_unlock(engine);
    hand_over(engine, give_up_at);
    return hopeful;
}

void engine_attend(Engine *engine, Op *op) {
    engine_lock(engine);
    if (!op->eager && latch_stage(&op->latch) != STAGE_DONE) {
        op->eager = true;
        engine->root->eager++;
    }
    if (engine->backend->attend)
        engine->backend->attend(engine->backend);
    engine_listen(engine);
    engine_unlock(engine);
    hand_over(engine, 0);
}

bool engine_withdraw(Engine *engine, Op *op) {
    engine_lock(engine);
    engine_advance(engine);
    bool unmatched = latch_stage(&op->latch) == STAGE_UNMATCHED;
    bool expired = op->timed_out && op->outcome == OUTCOME_TIMED_OUT;
    bool failed = expired || op->outcome == OUTCOME_PEER_CLOSED;
    bool posted = !failed && !engine->broken && !engine->leaving && !engine->options.direct;
    if (posted) {
        deadlines_remove(&engine->root->deadlines, op);
        bool recalls = op->timed_out && unmatched && !(op->call->flags & CALL_HELD);
        op->withdrawn = true;
        engine_post_about(engine, recalls ? ENTRY_RECALL : ENTRY_WITHDRAW, op);
    }
    engine_listen(engine);
    engine_unlock(engine);
    hand_over(engine, 0);
    return posted;
}

static bool may_follow_leave(const Engine *engine, EntryType type) {
    return type == ENTRY_GIVE_UP || entry_is_fault(type) ||
           (type == ENTRY_RESUME && engine->pause.owes_resume);
}

void engine_announce(Engine *engine, EntryType type, Scope *scope, const char *text,
                     size_t length) {
    Entry *entry = entry_with_text(type, engine->matcher.rank, text, length);
    if (!entry) {
        engine_abort_for_memory(engine);
        return;
    }
    entry->header.scope =
        scope ? scope->name : (ScopeName){.members = ranks_all(engine->matcher.size)};
    engine_lock(engine);
    /* A team's abort takes its place in the order, so all its ranks still launch the same work. */
    if (entry_is_fault(type) && engine == engine->root) {
        engine_break(engine, entry);
    } else if (engine->broken || (engine->leaving && !may_follow_leave(engine, type))) {
        entry_release(entry);
    } else {
        if (entry_is_about_a_pause(type))
            engine->pause.owes_resume = type == ENTRY_PAUSE;
        engine_post(engine, entry);
    }
    engine->leaving |= type == ENTRY_LEAVE || (entry_is_fault(type) && (engine != engine->root));
    engine->matcher.leaving = engine->leaving;
    if (scope)
        scope->closing = true;
    engine_listen(engine);
    engine_unlock(engine);
    hand_over(engine, 0);
}
