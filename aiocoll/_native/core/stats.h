/* Counts, bytes and latencies of the operations that have ended, by kind. */
#pragma once

#include "op.h"

/* Four buckets for each doubling of the latency in nanoseconds. */
#define LATENCY_BUCKETS 192

typedef struct {
    uint64_t succeeded, failed, input_bytes, output_bytes, total_ns, longest_ns;
    uint64_t latencies[LATENCY_BUCKETS];
} Stats;

static inline void stats_add(Stats *stats, const Op *op) {
    if (op->outcome != OUTCOME_SUCCESS && op->outcome != OUTCOME_INHERITS) {
        stats->failed++;
        return;
    }
    uint64_t latency = max_u64(op->finished_at - op->issued_at, 4);
    unsigned doubling = 63 - (unsigned)__builtin_clzll(latency);
    stats->succeeded++;
    stats->input_bytes += op->input.bytes;
    stats->output_bytes += op->output.bytes;
    stats->total_ns += latency;
    stats->longest_ns = max_u64(stats->longest_ns, latency);
    stats
        ->latencies[min_u64(4 * doubling + (latency >> (doubling - 2) & 3), LATENCY_BUCKETS - 1)]++;
}
