/* Staging for two ranks that send each other equally much. They trade buffers: each writes its next
 * piece where it has just read the other's. That memory is in its own cache by then, whereas a slot
 * has to be fetched back from its reader. Nor is anything released.
 *
 * Each lane has one duplex, and its pieces are counted across operations. */
#pragma once

#include "../core/log.h"

#define DUPLEX_PIECE_BYTES (256 * KIB)

typedef struct Duplex Duplex;

uint64_t duplex_bytes(void);

/* Where to write our next piece, or NULL until we have read more. */
char *duplex_find_room(Duplex *duplex, const Log *log);
void duplex_publish(Duplex *duplex, const Log *log);

/* The peer's next piece, or NULL if it is not there yet. */
const char *duplex_find_piece(Duplex *duplex, const Log *log);
void duplex_consume(Duplex *duplex, const Log *log);
