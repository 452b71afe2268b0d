/* Puts the entries of ranks on several hosts into one order. It does no I/O: bytes go in and out.
 *
 * Every pair of ranks has a stream. The *hub*, the lowest rank that has not finished, orders all
 * entries: the others *propose* theirs, and it passes each on to its audience. When a hub finishes,
 * the others propose to the next one whatever it left unordered. An entry that ends the
 * communicator skips the hub, which may be the very rank that was lost. */
#pragma once

#include "../core/record.h"

typedef struct {
    char *data;
    size_t start, end, room;
} Bytes;

char *bytes_reserve(Bytes *bytes, size_t count);
static inline size_t bytes_length(const Bytes *bytes) { return bytes->end - bytes->start; }

typedef struct {
    Entry *first, *last;
} EntryQueue;

typedef struct {
    Bytes in, out;
    EntryQueue held; /* until it is the hub, or we are */
    bool finished;   /* it will send nothing more */
    bool broken;     /* it knows that the communicator has ended */
} Peer;

typedef struct {
    int rank, size, hub;
    Peer *peers;
    EntryQueue unordered; /* our own proposals */
    EntryQueue ordered;
    bool has_output, excluded;
} Sequencer;

void sequencer_init(Sequencer *sequencer, int rank, int size);
void sequencer_clear(Sequencer *sequencer);

void sequencer_propose(Sequencer *sequencer, const Entry *entry);
Entry *sequencer_next(Sequencer *sequencer);

/* Takes the whole frames in a peer's `in`. False if one is damaged. */
bool sequencer_receive(Sequencer *sequencer, int peer);

void sequencer_beat(Sequencer *sequencer);
void sequencer_tell_broken(Sequencer *sequencer, const Entry *fault);
void sequencer_exclude(Sequencer *sequencer, int peer);
void sequencer_finish(Sequencer *sequencer);
