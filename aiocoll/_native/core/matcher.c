#include "scopes.h"

void matcher_init(Matcher *matcher, int rank, int size) {
    *matcher = (Matcher){.rank = rank, .size = size};
}

static void conclude(Matcher *matcher, Op *op, Outcome outcome, Entry *cause) {
    if (!op)
        return;
    op->outcome = outcome;
    op->cause = entry_retain(cause);
    queue_push(&matcher->concluded, op);
}

/* Ends `op` because of an entry that closed or ended its scope, or took the operation back. */
static void fail(Matcher *matcher, const ScopeState *scope, Op *op, Entry *cause) {
    Outcome outcome = cause->header.rank == matcher->rank ? OUTCOME_WITHDRAWN : OUTCOME_DESERTED;
    if (op && cause->header.type == ENTRY_TIMEOUT) {
        outcome = OUTCOME_TIMED_OUT;
        op->ranks = scope->missing;
        if (cause->header.subject != NO_PEER)
            ranks_add(&op->ranks, cause->header.subject);
    }
    conclude(matcher, op, outcome, cause);
}

/* ---- Collectives ---- */

/* Walks the collectives of an entry, passing over its sends and receives. */
typedef struct {
    const Call *call;
    uint64_t id, end;
} Walk;

static bool walk_settle(Walk *walk) {
    for (; walk->id < walk->end; walk->id++, walk->call = call_next(walk->call))
        if (call_is_collective(walk->call))
            return true;
    return false;
}

static void walk_start(Walk *walk, Entry *entry) {
    uint64_t id = entry->header.id;
    *walk = (Walk){entry_first_call(entry), id, id + entry->header.count};
}

static void walk_step(Walk *walk) {
    walk->id++;
    walk->call = call_next(walk->call);
}

static void fail_collectives(Matcher *matcher, ScopeState *scope, Entry *entry, Entry *cause) {
    for (Op *op = entry->ops; op; op = op->sibling)
        fail(matcher, scope, op, cause);
}

static bool first_entries_agree(Matcher *matcher, ScopeState *scope) {
    Walk walks[MAX_RANKS];
    const Call *calls[MAX_RANKS];
    int size = matcher->size;
    for (int rank = 0; rank < size; rank++)
        walk_start(&walks[rank], scope->ranks[rank].first);
    for (;;) {
        int present = 0;
        for (int rank = 0; rank < size; rank++)
            if (walk_settle(&walks[rank])) {
                calls[present++] = walks[rank].call;
                walk_step(&walks[rank]);
            }
        if (present < size)
            return present == 0;
        if (!calls_agree(calls, size))
            return false;
    }
}

static void match_first_entries(Matcher *matcher, ScopeState *scope) {
    bool agreed = first_entries_agree(matcher, scope);
    Op *ops = scope->ranks[matcher->rank].first->ops;
    for (int rank = 0; rank < matcher->size; rank++) {
        Entry *entry = scope->ranks[rank].first;
        Walk walk;
        walk_start(&walk, entry);
        for (Op *op = ops; op; op = op->sibling) {
            bool found = agreed && walk_settle(&walk);
            op_link(op, matcher->size, rank, entry, found ? walk.call : NULL, walk.id);
            if (found)
                walk_step(&walk);
        }
        scope->ranks[rank].first = entry->next;
        entry_release(entry);
    }
    scope->matched++;
    for (Op *op = ops; op; op = op->sibling)
        agreed ? queue_push(&matcher->matched, op) : conclude(matcher, op, OUTCOME_MISMATCH, NULL);
}

static void add_collectives(Matcher *matcher, ScopeState *scope, Entry *entry) {
    Participant *author = &scope->ranks[entry->header.rank];
    entry->sequence = author->issued++;
    for (Op *op = entry->ops; op; op = op->sibling) {
        op->sequence = entry->sequence;
        op->waiting_in = scope;
    }
    if (entry->sequence >= scope->limit) {
        fail_collectives(matcher, scope, entry, scope->limiter);
        return;
    }
    entry->next = NULL;
    *(author->first ? &author->last->next : &author->first) = entry_retain(entry);
    author->last = entry;
    for (int rank = 0; rank < matcher->size; rank++)
        if (!scope->ranks[rank].first)
            return;
    match_first_entries(matcher, scope);
}

static void limit_collectives(Matcher *matcher, ScopeState *scope, uint64_t limit, Entry *cause) {
    if (limit >= scope->limit)
        return;
    scope->limit = limit;
    entry_release(scope->limiter);
    scope->limiter = entry_retain(cause);
    for (int rank = 0; rank < matcher->size; rank++) {
        Participant *participant = &scope->ranks[rank];
        Entry **link = &participant->first;
        for (; *link && (*link)->sequence < limit; link = &(*link)->next)
            participant->last = *link;
        for (Entry *entry = *link, *next; entry; entry = next) {
            next = entry->next;
            fail_collectives(matcher, scope, entry, cause);
            entry_release(entry);
        }
        *link = NULL;
    }
}

/* ---- Sends and receives ---- */

/* NULL for messages between two other ranks, which are no business of ours. */
static Route *route_between(Matcher *matcher, ScopeState *scope, int source, int target) {
    if (target == matcher->rank)
        return &scope->ranks[source].to_us;
    return source == matcher->rank ? &scope->ranks[target].to_it : NULL;
}

static void pair_up(Matcher *matcher, const Half *send, const Half *recv) {
    bool fits = send_fits_recv(send->call, recv->call);
    /* The receive goes first: from the same rank, it reads the send's array. */
    const Half *halves[2] = {recv, send};
    for (int i = 0; i < 2; i++) {
        Op *op = halves[i]->op;
        const Half *other = halves[1 - i];
        if (!op)
            continue;
        op_link(op, matcher->size, op->call->peer, other->entry, other->call, other->id);
        op->partner = other->op;
        fits ? queue_push(&matcher->matched, op) : conclude(matcher, op, OUTCOME_MISMATCH, NULL);
    }
}

static void add_half(Matcher *matcher, ScopeState *scope, Half half) {
    int author = half.entry->header.rank, peer = half.call->peer;
    bool sends = half.call->kind == KIND_SEND;
    Route *route = route_between(matcher, scope, sends ? author : peer, sends ? peer : author);
    if (!route)
        return;
    Half *other = route->first;
    if (!sends && route->orphans) {
        route->orphans--;
        if (half.op)
            half.op->sequence = route->heirs++;
        conclude(matcher, half.op, OUTCOME_INHERITS, NULL);
    } else if (other && other->call->kind != half.call->kind) {
        route->first = other->next;
        pair_up(matcher, sends ? &half : other, sends ? other : &half);
        half_free(other);
    } else if (scope->timeout || scope->ranks[peer].farewell) {
        fail(matcher, scope, half.op, scope->timeout ?: scope->ranks[peer].farewell);
    } else {
        Half *kept = allocate(sizeof *kept);
        *kept = half;
        entry_retain(half.entry);
        *(route->first ? &route->last->next : &route->first) = kept;
        route->last = kept;
    }
}

static void fail_route(Matcher *matcher, ScopeState *scope, Route *route, Entry *cause) {
    for (Half *half; (half = route->first);) {
        route->first = half->next;
        fail(matcher, scope, half->op, cause);
        half_free(half);
    }
}

/* Ends the half that `cause` names, if it still waits here. */
static bool take_back(Matcher *matcher, ScopeState *scope, Route *route, Entry *cause) {
    Half *previous = NULL;
    for (Half *half = route ? route->first : NULL; half; previous = half, half = half->next) {
        if (half->entry->header.rank != cause->header.rank || half->id != cause->header.id)
            continue;
        *(previous ? &previous->next : &route->first) = half->next;
        if (route->last == half)
            route->last = previous;
        fail(matcher, scope, half->op, cause);
        half_free(half);
        return true;
    }
    return false;
}

/* ---- Scopes ---- */

/* Only the sends of a rank that closes may still wait: its peers can receive them later. */
static void close_route(Matcher *matcher, ScopeState *scope, int source, int target, Entry *cause) {
    Route *route = route_between(matcher, scope, source, target);
    int closer = cause->header.rank;
    if (!route || !route->first || (source != closer && target != closer))
        return;
    bool may_wait = target != closer && route->first->call->kind == KIND_SEND;
    if (!may_wait || cause->header.type == ENTRY_GIVE_UP)
        fail_route(matcher, scope, route, cause);
}

static void close_part(Matcher *matcher, ScopeState *scope, Entry *cause) {
    int closer = cause->header.rank;
    Participant *participant = &scope->ranks[closer];
    if (!ranks_has(scope->name.members, closer))
        return;
    if (!participant->farewell)
        participant->farewell = entry_retain(cause);
    ranks_add(&scope->closed, closer);
    bool gives_up = cause->header.type == ENTRY_GIVE_UP;
    limit_collectives(matcher, scope, gives_up ? scope->matched : participant->issued, cause);
    for (int rank = 0; rank < matcher->size; rank++) {
        close_route(matcher, scope, matcher->rank, rank, cause);
        close_route(matcher, scope, rank, matcher->rank, cause);
    }
}

static void close_scope(Matcher *matcher, ScopeState *scope, Entry *cause) {
    close_part(matcher, scope, cause);
    if (ranks_equal(scope->closed, scope->name.members))
        scopes_remove(matcher, scope);
}

/* The opening that the entry's author is in: the oldest that it has not closed. */
static ScopeState *current_scope(Matcher *matcher, const Entry *entry) {
    const ScopeName *name = &entry->header.scope;
    ScopeState *scope = NULL;
    while ((scope = scopes_find(matcher, name, scope)))
        if (!ranks_has(scope->closed, entry->header.rank))
            return scope;
    scope = scopes_add(matcher, name);
    for (int rank = 0; rank < matcher->size; rank++)
        if (matcher->departures[rank])
            close_part(matcher, scope, matcher->departures[rank]);
    return scope;
}

static void add_calls(Matcher *matcher, Entry *entry) {
    ScopeState *scope = current_scope(matcher, entry);
    const Call *call = entry_first_call(entry);
    /* Only the collectives stay chained to the entry; the others end in their own time. */
    Op *op = entry->ops, **collectives_end = &entry->ops;
    bool has_collectives = false;
    for (unsigned i = 0; i < entry->header.count; i++, call = call_next(call)) {
        Op *sibling = op ? op->sibling : NULL;
        if (!call_is_collective(call)) {
            add_half(matcher, scope, (Half){NULL, entry, call, entry->header.id + i, op});
        } else {
            has_collectives = true;
            if (op) {
                *collectives_end = op;
                collectives_end = &op->sibling;
            }
        }
        op = sibling;
    }
    *collectives_end = NULL;
    if (has_collectives)
        add_collectives(matcher, scope, entry);
}

static void withdraw(Matcher *matcher, Entry *entry) {
    ScopeState *scope = current_scope(matcher, entry);
    Route *route = route_between(matcher, scope, entry->header.subject, entry->header.rank);
    if (route && !take_back(matcher, scope, route, entry))
        route->orphans++;
}

/* The timeout has come first, and has either taken the receive back or found it matched. */
static void recall(Matcher *matcher, Entry *entry) {
    ScopeState *scope = current_scope(matcher, entry);
    Route *route = route_between(matcher, scope, entry->header.subject, entry->header.rank);
    for (size_t i = 0; route && i < route->survivor_count; i++)
        route->orphans += route->survivors[i] == entry->header.id;
}

static void note_survivor(Route *route, uint64_t id) {
    uint64_t *longer = allocate((route->survivor_count + 1) * sizeof id);
    for (size_t i = 0; i < route->survivor_count; i++)
        longer[i] = route->survivors[i];
    longer[route->survivor_count++] = id;
    free(route->survivors);
    route->survivors = longer;
}

static bool time_out_collective(Matcher *matcher, ScopeState *scope, Entry *cause) {
    Entry *late = scope->ranks[cause->header.rank].first;
    while (late && cause->header.id - late->header.id >= late->header.count)
        late = late->next;
    if (!late)
        return false;
    for (int rank = 0; rank < matcher->size; rank++)
        if (scope->ranks[rank].issued <= late->sequence)
            ranks_add(&scope->missing, rank);
    scope->timeout = entry_retain(cause);
    limit_collectives(matcher, scope, scope->matched, cause);
    for (int rank = 0; rank < matcher->size; rank++) {
        fail_route(matcher, scope, &scope->ranks[rank].to_it, cause);
        fail_route(matcher, scope, &scope->ranks[rank].to_us, cause);
    }
    if (!scope_is_channel(&scope->name)) {
        matcher->fault = entry_retain(cause);
        matcher->missing = scope->missing;
    }
    return true;
}

/* Work goes on after its scope is closed, so it may be in any opening. */
static void time_out(Matcher *matcher, Entry *entry) {
    int author = entry->header.rank, peer = entry->header.subject;
    for (ScopeState *scope = NULL; (scope = scopes_find(matcher, &entry->header.scope, scope));) {
        bool found =
            peer == NO_PEER
                ? time_out_collective(matcher, scope, entry)
                : take_back(matcher, scope, route_between(matcher, scope, author, peer), entry) ||
                      take_back(matcher, scope, route_between(matcher, scope, peer, author), entry);
        if (found)
            return;
    }
    for (ScopeState *scope = NULL; (scope = scopes_find(matcher, &entry->header.scope, scope));) {
        Route *route = peer == NO_PEER ? NULL : route_between(matcher, scope, peer, author);
        if (route && !ranks_has(scope->closed, author))
            note_survivor(route, entry->header.id);
    }
}

static bool names_real_ranks(const Matcher *matcher, Entry *entry) {
    const EntryHeader *header = &entry->header;
    if (header->type == ENTRY_WITHDRAW || header->type == ENTRY_RECALL ||
        (header->type == ENTRY_TIMEOUT && header->subject != NO_PEER))
        return header->subject < matcher->size && header->rank < matcher->size;
    const Call *call = entry_first_call(entry);
    for (unsigned i = 0; header->type == ENTRY_CALLS && i < header->count;
         i++, call = call_next(call))
        if (call->peer >= matcher->size || (call->count_len && call->count_len != matcher->size))
            return false;
    return header->rank < matcher->size;
}

Ranks matcher_awaited(const Matcher *matcher, const Op *op) {
    Ranks awaited = {0};
    if (!call_is_collective(op->call))
        ranks_add(&awaited, op->call->peer);
    for (int rank = 0; op->waiting_in && rank < matcher->size; rank++)
        if (op->waiting_in->ranks[rank].issued <= op->sequence)
            ranks_add(&awaited, rank);
    return awaited;
}

void matcher_feed(Matcher *matcher, Entry *entry) {
    if (matcher->fault || !ranks_has(entry->header.scope.members, matcher->rank) ||
        !names_real_ranks(matcher, entry))
        return;
    switch ((EntryType)entry->header.type) {
    case ENTRY_CALLS:
        add_calls(matcher, entry);
        break;
    case ENTRY_WITHDRAW:
        withdraw(matcher, entry);
        break;
    case ENTRY_RECALL:
        recall(matcher, entry);
        break;
    case ENTRY_TIMEOUT:
        time_out(matcher, entry);
        break;
    case ENTRY_CLOSE:
        close_scope(matcher, current_scope(matcher, entry), entry);
        break;
    case ENTRY_LEAVE:
    case ENTRY_GIVE_UP:
        if (!matcher->departures[entry->header.rank])
            matcher->departures[entry->header.rank] = entry_retain(entry);
        scopes_each(matcher, close_scope, entry);
        break;
    default:
        matcher->fault = entry_retain(entry);
    }
}

static void forget_scope(Matcher *matcher, ScopeState *scope, Entry *unused) {
    (void)unused;
    scopes_remove(matcher, scope);
}

void matcher_clear(Matcher *matcher) {
    scopes_each(matcher, forget_scope, NULL);
    free(matcher->buckets);
    matcher->buckets = NULL;
    matcher->bucket_count = 0;
}

void matcher_destroy(Matcher *matcher) {
    matcher_clear(matcher);
    entry_release(matcher->fault);
    for (int rank = 0; rank < matcher->size; rank++)
        entry_release(matcher->departures[rank]);
}
