#include "calls.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "system.h"

#define HARMLESS(call) {.name = call, .kind = CALL_HARMLESS}
#define GLANCES(call) {.name = call, .kind = CALL_HARMLESS, .uncounted = true}
#define RELEASES(call) {.name = call, .kind = CALL_RELEASES}
#define ALLOCATES(call, how_much) \
    {.name = call, .effect = EFFECT_ALLOCATES, .hazard = HAZARD_NCCL, .takes = how_much}
#define CREATES_CONTEXT(call, device) \
    {.name = call, .effect = EFFECT_CREATES_CONTEXT, .takes = TAKES_CONTEXT, .argument = device}
#define OPENS(call, what) {.name = call, .effect = EFFECT_OPENS_HAZARD, .hazard = what}
#define MARKS(call, what, index) \
    {.name = call, .effect = EFFECT_MARKS_HAZARD, .hazard = what, .argument = index}
#define ENDS(call) {.name = call, .kind = CALL_RELEASES, .effect = EFFECT_ENDS_HAZARD}

/* The first match counts. */
static const struct call_rule rules[] = {
    {.name = "cuInit", .effect = EFFECT_INITIALIZES},
    {.name = "cuGetProcAddress", .kind = CALL_HARMLESS, .effect = EFFECT_HANDS_OUT_FUNCTION},
    {.name = "cuGetExportTable", .kind = CALL_HARMLESS, .effect = EFFECT_HANDS_OUT_TABLE},
    {.name = "cuMemGetInfo", .kind = CALL_POLLS, .effect = EFFECT_REPORTS_MEMORY},
    CREATES_CONTEXT("cuDevicePrimaryCtxRetain", 1),
    CREATES_CONTEXT("cuCtxCreate", 2), /* later in some versions; then the helper has to guess */

    /* torch makes four of these for each launch. */
    GLANCES("cuCtxGetCurrent"),
    GLANCES("cuCtxGetDevice"),
    GLANCES("cuDevicePrimaryCtxGetState"),

    HARMLESS("cuCtxSetCurrent"),
    HARMLESS("cuDeviceGet"),
    HARMLESS("cuDeviceGetAttribute"),
    HARMLESS("cuDeviceGetCount"),
    HARMLESS("cuDeviceGetName"),
    HARMLESS("cuDeviceGetUuid"),
    HARMLESS("cuDeviceTotalMem"),
    HARMLESS("cuDriverGetVersion"),
    HARMLESS("cuGetErrorName"),
    HARMLESS("cuGetErrorString"),
    HARMLESS("cuStreamIsCapturing"), /* an optimizer asks, even for CPU tensors */

    MARKS("cuStreamBeginCapture*", HAZARD_CAPTURE, 0),
    {.name = "cuStreamEndCapture", .effect = EFFECT_ENDS_CAPTURE},
    OPENS("cuMemAllocManaged", HAZARD_MANAGED),
    MARKS("cuIpcGetMemHandle", HAZARD_IPC, 1),
    MARKS("cuIpcGetEventHandle", HAZARD_IPC, 1),
    MARKS("cuMemExportToShareableHandle", HAZARD_IPC, 1),
    MARKS("cuMemPoolExportToShareableHandle", HAZARD_IPC, 1),
    OPENS("cuIpcOpenMemHandle", HAZARD_IPC),
    OPENS("cuIpcOpenEventHandle", HAZARD_IPC),
    OPENS("cuMulticastCreate", HAZARD_IPC),
    OPENS("cuMemImportFromShareableHandle", HAZARD_IMPORTED),
    OPENS("cuMemPoolImportFromShareableHandle", HAZARD_IMPORTED),
    OPENS("cuImportExternalMemory", HAZARD_IMPORTED),
    OPENS("cuImportExternalSemaphore", HAZARD_IMPORTED),
    OPENS("cuGraphics*GLRegister*", HAZARD_IMPORTED),
    ALLOCATES("cuMemAlloc", TAKES_SIZE),
    ALLOCATES("cuMemCreate", TAKES_SIZE),
    ALLOCATES("cuMemAllocPitch", TAKES_AREA),
    {.name = "cuMemAlloc*Async", .takes = TAKES_SIZE},
    {.name = "cuMemMap", .effect = EFFECT_MAPS, .argument = 3},

    ENDS("cuMemFree"),
    ENDS("cuMemFreeAsync"),
    ENDS("cuMemRelease"),
    ENDS("cuMemUnmap"),
    ENDS("cuMemPoolDestroy"),
    ENDS("cuIpcCloseMemHandle"),
    ENDS("cuEventDestroy"),
    ENDS("cuStreamDestroy"),
    ENDS("cuDestroyExternal*"),
    ENDS("cuGraphicsUnregisterResource"),

    RELEASES("cu*Destroy"),
    RELEASES("cu*Free*"),
    RELEASES("cu*Release"),
    RELEASES("cu*Unload"),
    RELEASES("cu*Unregister"),
    RELEASES("nvmlShutdown"),

    {.name = "nvml*", .kind = CALL_MONITORS},
    {.name = "*"},
};

const struct call_rule *rule_for_call(const char *name) {
    char base[64];
    snprintf(base, sizeof base, "%.*s", (int)strcspn(name, "_"), name);
    const struct call_rule *rule = rules;
    while (fnmatch(rule->name, base, 0)) rule++;
    return rule;
}
