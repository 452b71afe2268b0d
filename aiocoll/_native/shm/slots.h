/* Staging memory. Each rank fills its own slots, and peers read them where they lie.
 *
 * A *lane* runs operations one at a time, in the log's order. There are two, so that small
 * operations pass large ones. In each lane a rank has a *rack* of slots for its inputs, and
 * another for the parts of an all-reduce that it has reduced. */
#pragma once

#include "duplex.h"

enum { LANE_SMALL, LANE_BULK, LANES };
enum { RACK_INPUTS, RACK_RESULTS, RACKS };

#define SLOTS_IN_RACK 4
#define SMALL_SLOT_BYTES (128 * KIB)
#define BULK_SLOT_BYTES (1024 * KIB)
#define NO_SLOT (-1)

typedef struct RackState RackState;

typedef struct {
    const Log *log;
    int owner;
    RackState *state;
    char *data;
    uint64_t slot_bytes;
} Rack;

uint64_t slots_bytes(int size);
Rack slots_rack(char *memory, const Log *log, int owner, int lane, int rack);
Duplex *slots_duplex(char *memory, int lane); /* if there are two ranks */

/* A slot is labelled with its owner's id for the operation, and a round. */
int rack_find_free(const Rack *rack);
void rack_publish(const Rack *rack, int slot, uint64_t id, uint64_t round, Ranks readers);
int rack_find(const Rack *rack, uint64_t id, uint64_t round);
void rack_release(const Rack *rack, int slot);
bool rack_has_one_reader(const Rack *rack, int slot);
bool rack_holds(const Rack *rack, uint64_t id);

/* Overwrites a part of a slot that we have read, and that nobody else will. */
void slots_spoil(const char *data, uint64_t bytes);

static inline char *rack_slot(const Rack *rack, int slot) {
    return rack->data + (unsigned)slot * rack->slot_bytes;
}
