#include "gate.h"

#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include "helper.h"
#include "system.h"

#define HELPER_CHECK_INTERVAL (250 * MILLISECOND)

enum { CUDA_SUCCESS = 0, CUDA_DEINITIALIZED = 4, CUDA_UNKNOWN_ERROR = 999 };

/* Looked up by name, so that the shim depends on no Python ABI. Null in other programs. */
static int (*python_holds_gil)(void);
static int (*python_is_finalizing)(void);

static THREAD_LOCAL bool runs_a_cell;
static THREAD_LOCAL bool is_ours; /* its calls tidy up for a freeze, and are no sign of life */
static _Atomic bool only_cleanup_left; /* the user's own exit handlers have run */
static _Atomic bool in_exit;

extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
extern void *__dso_handle;

static void note_exit(void *unused) {
    (void)unused;
    in_exit = true;
}

void gate_prepare(void) {
    python_holds_gil = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    python_is_finalizing = dlsym(RTLD_DEFAULT, "Py_IsFinalizing");
    if (!python_is_finalizing) python_is_finalizing = dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
    /* exit() runs this before any atexit handler, the CUDA runtime's included. */
    __cxa_thread_atexit_impl(note_exit, NULL, &__dso_handle);
}

static bool may_pass(uint32_t position, enum call_kind kind) {
    return position == GATE_OPEN || (position != GATE_CLOSED && kind == CALL_HARMLESS);
}

bool gate_thread_runs_cells(void) { return runs_a_cell || thread_id() == getpid(); }

static bool wants_thaw(enum call_kind kind) {
    if (kind != CALL_MONITORS) return kind != CALL_HARMLESS;
    /* A background monitor can wait, unless its waiting would stop the whole interpreter. */
    return gate_thread_runs_cells() || (python_holds_gil && python_holds_gil());
}

/* A held call never fails, as that could half-apply a step, unless nothing is left to protect. */
static bool turned_away(uint32_t position, enum call_kind kind, int *result) {
    bool dying = in_exit || (python_is_finalizing && python_is_finalizing());
    if (kind == CALL_RELEASES && (dying || only_cleanup_left || position == GATE_BROKEN))
        *result = CUDA_SUCCESS; /* these come from destructors, which abort on an error */
    else if (position == GATE_BROKEN)
        *result = CUDA_UNKNOWN_ERROR;
    else if (dying && thread_id() == getpid())
        *result = CUDA_DEINITIALIZED;
    else
        return false;
    return true;
}

static void record_waker(struct control *page, const char *name) {
    size_t length = strnlen(name, LENGTH(page->waking_call) - 1);
    for (size_t index = 0; index < length; index++) page->waking_call[index] = name[index];
    page->waking_call[length] = '\0';
    page->waking_thread = (uint32_t)thread_id();
}

static void hold(struct control *page, const char *name, enum call_kind kind) {
    bool waking = wants_thaw(kind);
    _Atomic uint32_t *held = waking ? &page->held_waking : &page->held_quietly;
    if (atomic_fetch_add(held, 1) == 0 && waking) record_waker(page, name);
    if (waking) helper_ring();
    uint32_t position;
    while (position = page->gate, !may_pass(position, kind) && position != GATE_BROKEN) {
        /* A monitor has no need of a helper for as long as the process stays frozen. */
        if (waking || position == GATE_CLOSED) helper_ensure();
        futex_wait(&page->gate, position, (waking ? 1 : 8) * HELPER_CHECK_INTERVAL);
    }
    atomic_fetch_sub(held, 1);
}

bool gate_enter(struct control *page, const char *name, enum call_kind kind, int *result) {
    for (;;) {
        page->calls_in_flight++; /* before the gate is read, as in gate_enter_if_open() */
        uint32_t position = page->gate;
        if (may_pass(position, kind)) return true;
        page->calls_in_flight--;
        if (turned_away(position, kind, result)) return false;
        hold(page, name, kind);
    }
}

/* Even the coarse clock is two libraries away, and seldom in the caches between two launches. */
static bool clock_may_have_moved(void) {
#if defined(__x86_64__)
    static THREAD_LOCAL uint64_t last_tick;
    uint64_t tick = __builtin_ia32_rdtsc() >> 21; /* about a millisecond */
    if (tick == last_tick) return false;
    last_tick = tick;
#endif
    return true;
}

HOT void gate_note_use(struct control *page) {
    if (is_ours) return;
    /* Relaxed: leaving the gate publishes it to a helper that is about to lock. */
    if (clock_may_have_moved())
        atomic_store_explicit(&page->last_use_ns, roughly_now_ns(), memory_order_relaxed);
    if (page->ring_on_use && atomic_exchange(&page->ring_on_use, 0)) helper_ring();
}

EXPORTED void ipy_ckpt_mark_cell_thread(int running) { runs_a_cell = running; }

EXPORTED void ipy_ckpt_mark_own_thread(void) { is_ours = true; }

EXPORTED void ipy_ckpt_mark_exiting(void) { only_cleanup_left = true; }

EXPORTED void ipy_ckpt_mark_dying(void) { in_exit = true; }
