/* The page that a kernel shares with its helper. It outlives any one helper, so it holds all that
 * a new helper needs in order to carry on. ipy_ckpt/control.py mirrors this layout. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define CONTROL_LAYOUT 1
#define CONTROL_SIZE (128 << 10) /* the rest, past the struct, is Python's */

enum gate_position {
    GATE_OPEN,
    GATE_CLOSED, /* the driver is at work: every call waits */
    GATE_FROZEN, /* harmless queries pass */
    GATE_BROKEN, /* the GPU state is lost: calls fail rather than wait for ever */
};

enum phase {
    PHASE_RUNNING,
    PHASE_LOCKING,
    PHASE_CHECKPOINTING,
    PHASE_FROZEN,
    PHASE_RESTORING,
    PHASE_UNLOCKING,
    PHASE_FAILED,
};

/* What a process can hold that the driver cannot checkpoint. */
enum hazard {
    HAZARD_CAPTURE,
    HAZARD_MANAGED,
    HAZARD_IPC,
    HAZARD_IMPORTED,
    HAZARD_NCCL,
    HAZARD_COUNT,
};

enum disk_order {
    DISK_RESERVE, /* `disk_size` bytes, in `disk_directory` */
    DISK_WRITE,
    DISK_READ,
    DISK_TRIM, /* give back what a freeze reserved and did not use */
};

enum span_kind { SPAN_FAULTING, SPAN_COPYING_OUT, SPAN_COPYING_IN, SPAN_UNMAPPING, SPAN_COUNT };

/* By CLOCK_MONOTONIC. `busy_ns` is summed over the pieces of work between the two ends. */
struct span {
    _Atomic uint64_t began_ns, ended_ns, busy_ns;
};

struct control {
    uint32_t layout;
    uint32_t gated;
    _Atomic uint32_t phase; /* written by the helper before each step */
    _Atomic uint32_t gate;  /* a futex */

    /* Written by the gate. */
    _Atomic uint64_t calls_in_flight;
    _Atomic uint32_t has_context;
    _Atomic uint32_t held_waking;  /* calls that wait and want a thaw */
    _Atomic uint32_t held_quietly; /* calls that wait for someone else's */
    _Atomic uint32_t waking_thread;
    _Atomic char waking_call[64];
    _Atomic uint32_t hazards[HAZARD_COUNT];
    _Atomic uint64_t last_use_ns;
    _Atomic uint32_t ring_on_use; /* set by a helper that would rather sleep than poll */
    _Atomic uint32_t parked;      /* set by the helper: it froze the kernel unasked */

    /* An allocation that wants room. The helper answers by making the two numbers equal. */
    _Atomic uint64_t room_size;
    _Atomic uint8_t room_gpu[16];
    _Atomic uint32_t room_asked;
    _Atomic uint32_t room_answered; /* a futex */
    _Atomic uint32_t room_found;

    /* Set by the helper before a step. With no fault threads the driver is left to itself. */
    _Atomic uint32_t fault_threads;
    _Atomic uint32_t copy_threads; /* the driver's own thread is one of them */
    _Atomic uint32_t huge_pages;
    _Atomic uint32_t keep_buffer;
    _Atomic uint32_t restores; /* each one reopens the driver's descriptors */

    /* Written by the staging. */
    _Atomic uint64_t staged_bytes;
    _Atomic uint64_t copied_bytes;
    _Atomic uint64_t releasing_bytes;
    _Atomic uint64_t spare_bytes;
    _Atomic uint64_t image_start; /* of the largest mapping, should there be several */
    _Atomic uint64_t image_size;

    /* Where the image is; what is in neither figure is zeros. */
    _Atomic uint64_t resident_bytes;
    _Atomic uint64_t disk_bytes;
    _Atomic uint64_t written_bytes; /* these two are progress, which the helper resets */
    _Atomic uint64_t verified_bytes;
    _Atomic uint32_t has_slots;  /* some of this image has gone to disk */
    _Atomic uint32_t image_lost; /* the file failed during the restore */

    /* Set by the helper. */
    _Atomic uint32_t to_disk;        /* stream there during the checkpoint */
    _Atomic uint64_t stream_window;  /* the memory to use for that */
    _Atomic uint64_t resident_limit; /* the most memory that the image may safely take */

    /* The helper's orders. One is done when the two numbers, both futexes, are equal. */
    _Atomic uint32_t takes_orders;
    _Atomic uint32_t disk_order;
    _Atomic uint32_t disk_ordered;
    _Atomic uint32_t disk_done;
    _Atomic uint32_t disk_stop;
    _Atomic uint32_t disk_error; /* an errno */
    _Atomic uint64_t disk_size;
    _Atomic uint32_t has_file;
    _Atomic char disk_directory[2048];

    /* For %gpu_trace, which sets `tracing` and clears the rest. */
    _Atomic uint32_t tracing;
    struct span spans[SPAN_COUNT];

    /* Calls to the disk, by which the helper tells a slow one from one that does not answer. */
    _Atomic uint32_t disk_calls_begun;
    _Atomic uint32_t disk_calls_ended;
};

/* Null until the process first uses CUDA or our API, and again in a forked child. */
extern struct control *_Atomic control;

/* Returns the page's descriptor, or -1 with errno set. */
int control_open(bool gated);

/* Bracket a piece of work. Unless someone is tracing, they do not even read the clock. */
uint64_t span_begin(void);
void span_end(enum span_kind kind, uint64_t began_ns);

void control_forget_in_child(void);
