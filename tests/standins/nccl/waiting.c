/* Sleeping until peers act, and noticing when they never can. */
#include "clique.h"

#define CHECK_SECONDS 0.2

void ring(ncclComm_t comm, int rank) {
    atomic_uint *bell = &comm->clique->seats[rank].bell;
    ++*bell;
    futex_wake(bell);
}

void ring_all(ncclComm_t comm) {
    for (int rank = 0; rank < comm->size; rank++)
        if (rank != comm->rank)
            ring(comm, rank);
}

unsigned read_bell(ncclComm_t comm) { return comm->clique->seats[comm->rank].bell; }

/* Nonzero if this rank is one of several that sleep waiting only for each other. The seats are
 * not read at one instant, so only the same value twice in a row proves a deadlock. */
static uint64_t deadlock_fingerprint(ncclComm_t comm, enum lane lane) {
    uint32_t awaited[MAX_RANKS], stuck = 0, before;
    uint64_t fingerprint = 1;
    for (int rank = 0; rank < comm->size; rank++) {
        struct seat *seat = &comm->clique->seats[rank];
        awaited[rank] = seat->asleep[lane].ranks;
        if (awaited[rank] && seat->asleep[lane].bell == seat->bell)
            stuck |= 1u << rank;
    }
    do {
        before = stuck;
        for (int rank = 0; rank < comm->size; rank++)
            if (awaited[rank] & ~stuck)
                stuck &= ~(1u << rank);
    } while (stuck != before);
    for (int rank = 0; rank < comm->size; rank++)
        if (stuck >> rank & 1)
            fingerprint += (1ull << 32 << rank) + comm->clique->seats[rank].bell;
    return stuck >> comm->rank & 1 ? fingerprint : 0;
}

bool sleep_on_bell(ncclComm_t comm, enum lane lane, uint32_t awaited_ranks, unsigned seen) {
    struct seat *seat = &comm->clique->seats[comm->rank];
    seat->asleep[lane].bell = seen;
    seat->asleep[lane].ranks = awaited_ranks;
    uint64_t previous = 0;
    bool reported = false;
    while (seat->bell == seen && !comm_interrupted(comm)) {
        futex_wait(&seat->bell, seen, CHECK_SECONDS);
        uint64_t fingerprint = deadlock_fingerprint(comm, lane);
        if (fingerprint && fingerprint == previous && !reported) {
            standin_violation("deadlock: rank %d and its peers each wait for another to %s. Groups "
                              "on a communicator run one at a time, so ranks must issue in one "
                              "order, and an exchange must share a group",
                              comm->rank, lane == HOST_LANE ? "connect" : "send or receive");
            reported = true;
        }
        previous = fingerprint;
    }
    seat->asleep[lane].ranks = 0;
    return !comm_interrupted(comm);
}

bool await_ranks(ncclComm_t comm, enum lane lane, bool (*has_arrived)(ncclComm_t, int rank)) {
    for (;;) {
        unsigned seen = read_bell(comm);
        uint32_t missing = 0;
        for (int rank = 0; rank < comm->size; rank++)
            if (!has_arrived(comm, rank))
                missing |= 1u << rank;
        if (!missing)
            return true;
        if (!sleep_on_bell(comm, lane, missing, seen))
            return false;
    }
}
