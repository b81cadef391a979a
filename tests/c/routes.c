/* Both routes copy every byte and no other, and the faster one is the one that gets used. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "copy.h"
#include "route.h"

enum { MIB = 1 << 20, MARGIN = 64, UNTOUCHED = 0x5a };

enum route __real_route_for_copy(struct route_trials *trials, size_t size, uint64_t now_ns);

static enum route forced;

enum route __wrap_route_for_copy(struct route_trials *trials, size_t size, uint64_t now_ns) {
    (void)trials, (void)size, (void)now_ns;
    return forced;
}

static void check_copy(const char *from, size_t size, unsigned threads) {
    size_t before = (size_t)rand() % MARGIN, end = before + size;
    char *to = memset(malloc(end + MARGIN), UNTOUCHED, end + MARGIN);
    assert(!copy_in_parallel(to + before, from, size, threads, TO_GPU));
    assert(memcmp(to + before, from, size) == 0);
    for (size_t at = 0; at < before; at++) assert(to[at] == UNTOUCHED);
    for (size_t at = end; at < end + MARGIN; at++) assert(to[at] == UNTOUCHED);
    free(to);
}

static void check_copies(void) {
    enum { MOST = 2 * MIB, LEAST = 128 << 10 };
    char *source = malloc(MOST);
    for (size_t at = 0; at < MOST; at++) source[at] = (char)rand();
    for (unsigned threads = 33; threads; threads--) /* downwards, as a team is slow to grow */
        for (forced = 0; forced < ROUTE_COUNT; forced++) {
            size_t size = threads % 4 ? LEAST + (size_t)rand() % (MOST - LEAST) : MOST;
            check_copy(source + MOST - size, size, threads); /* up to the end of its block */
        }
    free(source);
}

/* Of a run of copies of mixed sizes, one in twenty of them held up, the share that went `fast`. */
static double share_of(enum route fast, struct route_trials *trials, uint64_t *now_ns) {
    enum { COPIES = 20000 };
    int went_fast = 0;
    for (int copy = 0; copy < COPIES; copy++) {
        size_t mib = 1 + (size_t)rand() % 6;
        bool is_fast = __real_route_for_copy(trials, mib * MIB, *now_ns) == fast;
        *now_ns += mib * (is_fast ? 23000 : 30000) + (rand() % 20 ? rand() % 3000 : 4000000);
        went_fast += is_fast;
    }
    return (double)went_fast / COPIES;
}

static void check_choice(enum route fast) {
    struct route_trials trials = {0};
    uint64_t now_ns = 0;
    assert(share_of(fast, &trials, &now_ns) > 0.98);
    assert(share_of(!fast, &trials, &now_ns) > 0.88); /* it follows a host that changes */
}

int main(void) {
    srand(1);
    for (enum route fast = 0; fast < ROUTE_COUNT; fast++) check_choice(fast);
    check_copies();
    return 0;
}
