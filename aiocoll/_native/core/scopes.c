#include "scopes.h"

/* Keys are hashes already. */
static ScopeState **bucket_of(Matcher *matcher, const ScopeName *name) {
    return &matcher->buckets[name->key[0] & (matcher->bucket_count - 1)];
}

/* At the end, so that the openings of a key stay in order. */
static void append(Matcher *matcher, ScopeState *scope) {
    ScopeState **link = bucket_of(matcher, &scope->name);
    while (*link)
        link = &(*link)->next;
    scope->next = NULL;
    *link = scope;
}

static void grow(Matcher *matcher) {
    ScopeState **old = matcher->buckets;
    size_t old_count = matcher->bucket_count;
    matcher->bucket_count = old_count ? 2 * old_count : 16;
    matcher->buckets = allocate_zeroed(matcher->bucket_count * sizeof *old);
    for (size_t i = 0; i < old_count; i++)
        for (ScopeState *scope = old[i], *next; scope; scope = next) {
            next = scope->next;
            append(matcher, scope);
        }
    free(old);
}

ScopeState *scopes_find(Matcher *matcher, const ScopeName *name, ScopeState *after) {
    if (!matcher->bucket_count)
        return NULL;
    ScopeState *scope = after ? after->next : *bucket_of(matcher, name);
    while (scope && memcmp(&scope->name, name, sizeof *name) != 0)
        scope = scope->next;
    return scope;
}

ScopeState *scopes_add(Matcher *matcher, const ScopeName *name) {
    if (matcher->scope_count++ >= matcher->bucket_count)
        grow(matcher);
    ScopeState *scope =
        allocate_zeroed(sizeof *scope + (unsigned)matcher->size * sizeof(Participant));
    scope->name = *name;
    scope->limit = NEVER;
    append(matcher, scope);
    return scope;
}

void half_free(Half *half) {
    entry_release(half->entry);
    free(half);
}

static void clear_route(Route *route) {
    free(route->survivors);
    for (Half *half = route->first, *next; half; half = next) {
        next = half->next;
        half_free(half);
    }
}

void scopes_remove(Matcher *matcher, ScopeState *scope) {
    ScopeState **link = bucket_of(matcher, &scope->name);
    while (*link != scope)
        link = &(*link)->next;
    *link = scope->next;
    matcher->scope_count--;
    for (int rank = 0; rank < matcher->size; rank++) {
        Participant *participant = &scope->ranks[rank];
        for (Entry *entry = participant->first, *next; entry; entry = next) {
            next = entry->next;
            entry_release(entry);
        }
        clear_route(&participant->to_it);
        clear_route(&participant->to_us);
        entry_release(participant->farewell);
    }
    entry_release(scope->limiter);
    entry_release(scope->timeout);
    free(scope);
}

void scopes_each(Matcher *matcher, void (*visit)(Matcher *, ScopeState *, Entry *), Entry *entry) {
    for (size_t i = 0; i < matcher->bucket_count; i++)
        for (ScopeState *scope = matcher->buckets[i], *next; scope; scope = next) {
            next = scope->next;
            visit(matcher, scope, entry);
        }
}
