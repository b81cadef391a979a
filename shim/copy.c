#include "copy.h"

#include <sched.h>
#include <string.h>

#include "route.h"
#include "stream.h"
#include "system.h"

/* The driver copies 2 MiB every 44 to 125 us. Waking a thread takes as long as its share of that,
 * so workers spin between copies, and sleep only through the driver's longer pauses. */
#define SPIN_FOR (MILLISECOND / 2)
#define QUIT_AFTER (100 * MILLISECOND)
#define MAX_THREADS 32
#define SMALLEST_SHARED_COPY ((size_t)128 << 10)
#define PIECE_UNIT ((size_t)16 << 10)
#define STRIPE ((size_t)4 << 10)
#define SPINS_BEFORE_HELPING 128
#define SPINS_BEFORE_YIELDING 4096
#define STALL MILLISECOND
#define REVIEW_EVERY (16 * MILLISECOND)
#define OWN_CACHE_LINE _Alignas(128)

/* Opening a piece publishes the plain fields. They stay put until `unfinished` is zero, so whoever
 * has claimed a piece may read them. */
static struct {
    char *to;
    const char *from;
    size_t size, piece_size;
    unsigned piece_count;
    enum copy_target target;
    enum route route;
    OWN_CACHE_LINE _Atomic size_t unclaimed_from;
    OWN_CACHE_LINE _Atomic uint32_t unfinished;
    _Atomic bool wrote;
} job;

/* Each thread has a piece of its own to watch, so that they do not contend for one counter. */
static struct piece {
    OWN_CACHE_LINE _Atomic uint32_t open; /* a futex */
    _Atomic bool has_worker, asleep;
} pieces[MAX_THREADS];

static atomic_flag job_taken = ATOMIC_FLAG_INIT;

/* Only the thread that has taken the job uses these. */
static struct {
    unsigned threads, calm_reviews;
    uint64_t reviewed_at, stalled_ns, last_copy_at;
} pace;
static struct route_trials trials;

static void copy_run(unsigned index) {
    size_t offset = index * job.piece_size, size = smaller(job.piece_size, job.size - offset);
    if (job.target == TO_FRESH_IMAGE && is_all_zero(job.from + offset, size)) return;
    stream_copy(job.to + offset, job.from + offset, size);
    atomic_store_explicit(&job.wrote, true, memory_order_relaxed); /* `unfinished` orders it */
}

/* Seven eighths are dealt out in rounds, a stripe to each thread. The rest evens out their pace. */
static size_t rounds_of_stripes(void) { return job.size / 8 * 7 / (job.piece_count * STRIPE); }

/* The GPU reads in order, and slowly from any one core's cache. Stripes keep every core answering.
 * A thread has the same ones in each copy, so it can fetch those of the next. */
static void copy_stripes(unsigned index) {
    size_t seat = index;
    for (size_t round = 0, rounds = rounds_of_stripes(); round < rounds; round++) {
        seat = (seat + round) % job.piece_count; /* at a fixed stride they would share cache sets */
        size_t offset = (round * job.piece_count + seat) * STRIPE;
        cached_copy(job.to + offset, job.from + offset, STRIPE, job.size);
    }
    for (size_t offset; (offset = atomic_fetch_add(&job.unclaimed_from, 2 * STRIPE)) < job.size;)
        cached_copy(job.to + offset, job.from + offset, smaller(2 * STRIPE, job.size - offset), 0);
}

static bool copy_piece(struct piece *piece) {
    if (!piece->open || !atomic_exchange(&piece->open, false)) return false;
    (job.route == THROUGH_CACHES ? copy_stripes : copy_run)((unsigned)(piece - pieces));
    job.unfinished--;
    return true;
}

static void *work(void *argument) {
    struct piece *piece = argument;
    uint64_t last_piece = now_ns();
    for (uint64_t idle = 0; idle < QUIT_AFTER; idle = now_ns() - last_piece) {
        if (copy_piece(piece)) {
            last_piece = now_ns();
        } else if (idle < SPIN_FOR) {
            relax_cpu();
        } else {
            piece->asleep = true;
            futex_wait(&piece->open, false, QUIT_AFTER);
            piece->asleep = false;
            if (now_ns() - last_piece < QUIT_AFTER) last_piece = now_ns(); /* copies have resumed */
        }
    }
    piece->has_worker = false;
    return NULL;
}

static void open_pieces(unsigned count) {
    job.unfinished = count;
    for (unsigned index = 0; index < count; index++)
        atomic_store_explicit(&pieces[index].open, true, memory_order_release);
    /* A worker that we miss here does no harm: we take its piece, and wake it next time. */
    for (struct piece *piece = pieces + 1; piece < pieces + count; piece++) {
        if (piece->asleep && atomic_exchange(&piece->asleep, false)) futex_wake_all(&piece->open);
        if (piece->has_worker) continue;
        piece->has_worker = true;
        if (!start_thread("ckpt-copy", work, piece, NULL)) piece->has_worker = false;
    }
}

/* A worker that is off its core before it claims its piece holds nobody up: we copy that piece. */
static void finish_pieces(unsigned count) {
    copy_piece(&pieces[0]);
    for (unsigned spins = 0; job.unfinished && spins < SPINS_BEFORE_HELPING; spins++) relax_cpu();
    for (unsigned index = 1; job.unfinished && index < count; index++) copy_piece(&pieces[index]);
    uint64_t began = now_ns();
    for (unsigned spins = 0; job.unfinished; spins++) {
        if (spins < SPINS_BEFORE_YIELDING)
            relax_cpu();
        else
            sched_yield();
    }
    uint64_t waited = now_ns() - began;
    if (waited > STALL) pace.stalled_ns += waited;
}

/* One that is taken off in mid-piece stalls everyone for a time slice, as happens all the time on a
 * busy host. So halve the team while stalls take much of the time, and let it grow back slowly. */
static unsigned threads_for_now(unsigned most) {
    uint64_t now = now_ns(), since_review = now - pace.reviewed_at;
    if (now - pace.last_copy_at > QUIT_AFTER) {
        pace.threads = most;
        pace.reviewed_at = now;
        pace.stalled_ns = 0;
    } else if (since_review > REVIEW_EVERY) {
        bool stalling = pace.stalled_ns > since_review / 2;
        pace.calm_reviews = pace.stalled_ns ? 0 : pace.calm_reviews + 1;
        if (stalling)
            pace.threads = (pace.threads + 1) / 2;
        else if (pace.calm_reviews)
            pace.threads += pace.calm_reviews;
        pace.reviewed_at = now;
        pace.stalled_ns = 0;
    }
    pace.last_copy_at = now;
    return pace.threads = (unsigned)smaller(pace.threads, smaller(most, MAX_THREADS));
}

bool copy_in_parallel(void *to, const void *from, size_t size, unsigned threads,
                      enum copy_target target) {
    if (!threads || size < SMALLEST_SHARED_COPY || atomic_flag_test_and_set(&job_taken)) {
        if (threads && target == TO_FRESH_IMAGE && is_all_zero(from, size)) return true;
        memcpy(to, from, size);
        return false;
    }
    threads = threads_for_now(threads);
    job.to = to;
    job.from = from;
    job.size = size;
    job.piece_size = round_up((size + threads - 1) / threads, PIECE_UNIT);
    job.piece_count = (unsigned)(round_up(size, job.piece_size) / job.piece_size);
    job.target = target;
    job.route = target == TO_GPU ? route_for_copy(&trials, size, now_ns()) : THROUGH_MEMORY;
    job.unclaimed_from = rounds_of_stripes() * job.piece_count * STRIPE;
    job.wrote = false;
    open_pieces(job.piece_count);
    finish_pieces(job.piece_count);
    bool wrote = job.wrote || target == TO_GPU;
    atomic_flag_clear(&job_taken);
    return !wrote;
}

void copy_forget_in_child(void) {
    for (struct piece *piece = pieces; piece < pieces + MAX_THREADS; piece++)
        piece->open = piece->has_worker = piece->asleep = false;
    atomic_flag_clear(&job_taken);
}
