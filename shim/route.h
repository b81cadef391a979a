/* Which way a thaw's copies reach the GPU. That depends on the processor, the number of threads and
 * the host's load, so both ways are timed now and then, and the faster one is used. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum route {
    THROUGH_MEMORY, /* streaming stores: each byte crosses memory three times */
    THROUGH_CACHES, /* the GPU reads the cores' caches: once */
    ROUTE_COUNT,
};

#define ROUTE_SAMPLES 15

/* Starts as zeros. */
struct route_trials {
    unsigned copies;
    enum route faster;
    uint64_t last_began_ns;
    size_t last_size;
    uint64_t ns_per_mib[ROUTE_COUNT][ROUTE_SAMPLES];
};

/* A copy is timed up to the start of the next, which takes in the driver's wait for the GPU. */
enum route route_for_copy(struct route_trials *trials, size_t size, uint64_t now_ns);
