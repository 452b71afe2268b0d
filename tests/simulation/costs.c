/* Counts the frames and bytes that put one operation into every rank's log. */
#include "network.h"

#include <inttypes.h>

typedef struct {
    uint64_t frames, bytes;
} Cost;

static void drain(Network *network, int source, int target, Cost *cost) {
    Bytes *out = network_stream(network, source, target);
    size_t length = bytes_length(out);
    uint32_t head[2]; /* the bytes that follow, and a type */
    for (size_t at = 0; at < length; at += sizeof head + head[0], cost->frames++)
        memcpy(head, out->data + out->start + at, sizeof head);
    cost->bytes += length;
    require(!length || network_carry(network, source, target, length), "a sound frame was refused");
}

static void order_one(Network *network, int author, Kind kind, int peer, Cost *cost) {
    Entry *entry = call_entry(network->size, author, (unsigned)author, kind, peer, 1024);
    Ranks audience = entry->audience = entry_concerns(entry);
    sequencer_propose(&network->ranks[author], entry);
    entry_release(entry);
    drain(network, author, 0, cost);
    for (int rank = 0; rank < network->size; rank++) {
        drain(network, 0, rank, cost);
        entry = sequencer_next(&network->ranks[rank]);
        bool has_it = entry && entry->header.id == (unsigned)author;
        require(has_it == ranks_has(audience, rank), "an entry missed its audience");
        entry_release(entry);
    }
}

void print_costs(int size) {
    Network network = network_new(size);
    Cost collective = {0}, send = {0};
    for (int rank = 0; rank < size; rank++)
        order_one(&network, rank, KIND_ALL_REDUCE, 0, &collective);
    order_one(&network, 1, KIND_SEND, 2, &send);
    order_one(&network, 2, KIND_RECV, 1, &send);
    printf("collective %" PRIu64 " %" PRIu64 "\n", collective.frames, collective.bytes);
    printf("send %" PRIu64 " %" PRIu64 "\n", send.frames, send.bytes);
    network_free(&network);
}
