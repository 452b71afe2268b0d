/* How a thread waits briefly for a peer, before it goes to sleep. */
#pragma once

#include "base.h"

#include <sched.h>

typedef enum {
    CORES_NO_USE, /* the peer shares our GIL, or is on another host */
    CORES_SHARED, /* ranks outnumber cores, so the peer may need ours */
    CORES_OWN,
} Cores;

typedef struct {
    Cores cores;
    _Atomic uint64_t yields_from; /* or when the last costly yield ended, if that was forgiven */
} Patience;

#define SPIN_BEFORE_YIELDING (5 * MICROSECOND)
/* Yields this long, one soon after the other, go to a thread that does not give the core back, and
 * sleeping does better. A lone one is likelier a hypervisor's, where sleeping does worse. */
#define COSTLY_YIELD MILLISECOND
#define SOON_AFTER (300 * MICROSECOND)
#define TIME_WITHOUT_YIELDS (20 * MILLISECOND)

/* One short pause. False if it is better to sleep. Even with a core each, ranks may land on one. */
static inline bool patience_pause(Patience *patience, uint64_t now, uint64_t waited) {
    bool may_yield = now >= atomic_load_explicit(&patience->yields_from, memory_order_relaxed);
    if (patience->cores == CORES_OWN && (waited < SPIN_BEFORE_YIELDING || !may_yield)) {
        cpu_relax();
        return true;
    }
    if (patience->cores == CORES_NO_USE || !may_yield)
        return false;
    sched_yield();
    uint64_t after = now_ns();
    if (after - now > COSTLY_YIELD) {
        bool is_habit = (int64_t)(now - patience->yields_from) < (int64_t)SOON_AFTER;
        patience->yields_from = after + (is_habit ? TIME_WITHOUT_YIELDS : 0);
    }
    return true;
}
