#include "route.h"

#include <stdlib.h>

#define WARM_UP 9 /* until the driver's buffers have settled in the caches, or left them */
#define TRIAL (WARM_UP + ROUTE_SAMPLES)
#define TRIALS (ROUTE_COUNT * TRIAL)
#define TRIALS_EVERY 2048 /* the slower route gets one copy in 85 */

static int compare(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static uint64_t median(uint64_t *samples) {
    qsort(samples, ROUTE_SAMPLES, sizeof *samples, compare);
    return samples[ROUTE_SAMPLES / 2];
}

static void time_last_copy(struct route_trials *trials, uint64_t now_ns) {
    unsigned last = (trials->copies - 1) % TRIALS_EVERY;
    if (last >= TRIALS || last % TRIAL < WARM_UP) return;
    trials->ns_per_mib[last / TRIAL][last % TRIAL - WARM_UP] =
        ((now_ns - trials->last_began_ns) << 20) / trials->last_size;
    if (last < TRIALS - 1) return;
    uint64_t through_caches = median(trials->ns_per_mib[THROUGH_CACHES]);
    uint64_t through_memory = median(trials->ns_per_mib[THROUGH_MEMORY]);
    trials->faster = through_caches < through_memory ? THROUGH_CACHES : THROUGH_MEMORY;
}

enum route route_for_copy(struct route_trials *trials, size_t size, uint64_t now_ns) {
    time_last_copy(trials, now_ns);
    trials->last_began_ns = now_ns;
    trials->last_size = size;
    unsigned place = trials->copies++ % TRIALS_EVERY;
    return place < TRIALS ? (enum route)(place / TRIAL) : trials->faster;
}
