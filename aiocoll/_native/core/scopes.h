/* The matcher's table of open scopes. */
#pragma once

#include "matcher.h"

/* A send or a receive that waits for its other half. */
typedef struct Half {
    struct Half *next;
    Entry *entry;
    const Call *call;
    uint64_t id;
    Op *op; /* NULL if it is the peer's */
} Half;

/* Messages in one direction between two ranks. Only sends wait in it, or only receives. */
typedef struct {
    Half *first, *last;
    uint64_t orphans;    /* messages whose receive was cancelled too late */
    uint64_t heirs;      /* receives that have taken one */
    uint64_t *survivors; /* ids of receives that were matched just before they timed out */
    size_t survivor_count;
} Route;

typedef struct {
    Entry *first, *last; /* its collectives that wait for others */
    uint64_t issued;
    Entry *farewell;    /* why it takes no further part */
    Route to_it, to_us; /* a rank's messages to itself use to_us */
} Participant;

/* One opening of a scope. A key may have several, since ranks close and reopen at their own pace.
 */
struct ScopeState {
    ScopeState *next;
    ScopeName name;
    Ranks closed;
    uint64_t matched;
    uint64_t limit; /* collectives from this one on can never match... */
    Entry *limiter; /* ...because of this */
    Entry *timeout; /* ended the scope */
    Ranks missing;
    Participant ranks[];
};

/* The oldest opening after `after` (or of all, given NULL) with this name. */
ScopeState *scopes_find(Matcher *matcher, const ScopeName *name, ScopeState *after);
ScopeState *scopes_add(Matcher *matcher, const ScopeName *name);
void scopes_remove(Matcher *matcher, ScopeState *scope);

/* `visit` may remove the scope that it is given. */
void scopes_each(Matcher *matcher, void (*visit)(Matcher *, ScopeState *, Entry *), Entry *entry);

void half_free(Half *half);
