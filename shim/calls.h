/* What the gate knows about each entry point of libcuda and NVML. */
#pragma once

#include <stdint.h>

#include "control.h"

enum call_kind {
    CALL_USES_GPU, /* the default: it wakes a frozen process */
    CALL_HARMLESS, /* the driver answers it while checkpointed */
    CALL_RELEASES, /* as the default, but an exiting process may skip it */
    CALL_POLLS,    /* as the default, but it does not count as using the GPU */
    CALL_MONITORS, /* NVML */
};

/* What the gate notes once the call has returned. */
enum call_effect {
    EFFECT_NONE,
    EFFECT_INITIALIZES,
    EFFECT_CREATES_CONTEXT,
    EFFECT_HANDS_OUT_FUNCTION,
    EFFECT_HANDS_OUT_TABLE,
    EFFECT_REPORTS_MEMORY,
    EFFECT_ALLOCATES,    /* a handle comes back through argument 0; a hazard if NCCL asked */
    EFFECT_OPENS_HAZARD, /* the same, whoever asked */
    EFFECT_MARKS_HAZARD, /* on the handle in `argument` */
    EFFECT_MAPS,         /* the address in argument 0 inherits the hazard of `argument` */
    EFFECT_ENDS_HAZARD,  /* of the handle in argument 0 */
    EFFECT_ENDS_CAPTURE, /* the same, and also when the call fails */
};

/* Which arguments say how much GPU memory a call takes. */
enum call_appetite {
    TAKES_NOTHING,
    TAKES_SIZE,    /* argument 1 */
    TAKES_AREA,    /* argument 2 times argument 3 */
    TAKES_CONTEXT, /* on the device in `argument` */
};

struct call_rule {
    const char *name; /* without a suffix such as _v2 or _ptsz; may be a glob */
    enum call_kind kind;
    enum call_effect effect;
    enum hazard hazard;
    uint8_t argument;
    enum call_appetite takes;
    /* It takes at most three arguments, and the driver answers it even in mid-checkpoint. So once
     * it has found the gate open, no freeze need wait for it. */
    bool uncounted;
};

const struct call_rule *rule_for_call(const char *name);
