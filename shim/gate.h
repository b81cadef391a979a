/* Holds calls into the driver while the process is frozen, and asks for it to be thawed. */
#pragma once

#include <stdbool.h>

#include "calls.h"
#include "control.h"

void gate_prepare(void);

/* Returns true once the call may go on; gate_leave() must follow. Otherwise the driver must not be
 * called, and `result` is what to return in its place. */
bool gate_enter(struct control *page, const char *name, enum call_kind kind, int *result);

/* We count ourselves and then read the gate; the helper moves the gate and then reads the count.
 * Both are sequentially consistent, so at least one sees the other. */
static inline bool gate_enter_if_open(struct control *page) {
    page->calls_in_flight++;
    if (page->gate == GATE_OPEN) return true;
    page->calls_in_flight--;
    return false;
}

void gate_note_use(struct control *page);

static inline void gate_leave(struct control *page, enum call_kind kind) {
    if (kind == CALL_USES_GPU || kind == CALL_RELEASES) gate_note_use(page);
    page->calls_in_flight--;
}

bool gate_thread_runs_cells(void);
