#include "forwarders.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "gate.h"
#include "hazards.h"
#include "library.h"
#include "room.h"
#include "shim.h"
#include "system.h"
#include "turn.h"

#define SLOT_COUNT 8192
#define UNCOUNTED_SLOTS 16 /* the first ones */
#define STUB_SIZE 32
#define MAX_RETRIES 8 /* a neighbour may take the room that was made for us */
#define TEXT(number) #number
#define AS_TEXT(number) TEXT(number)

/* One C function forwards every call, whatever its signature, by passing on more integer and
 * floating-point arguments than any entry point takes. The spare ones are junk that nobody reads.
 * Each stub puts its own address in the eighth floating-point register, which no entry point uses,
 * and jumps there. */
#if defined(__x86_64__)
#define STUB(target) "1: lea 1b(%rip), %r11\n movq %r11, %xmm7\n jmp " target "\n"
#elif defined(__aarch64__)
#define STUB(target) "1: adr x16, 1b\n fmov d7, x16\n b " target "\n"
#else
#define STUB(target) ""
#endif
#define STUBS(count, target) \
    ".rept " AS_TEXT(count) "\n" STUB(target) ".balign " AS_TEXT(STUB_SIZE) "\n .endr\n"

__asm__(".pushsection .text\n .balign " AS_TEXT(STUB_SIZE) "\n"
        ".globl stubs\n .hidden stubs\n stubs:\n"
        STUBS(UNCOUNTED_SLOTS, "forward_uncounted")
        STUBS(SLOT_COUNT - UNCOUNTED_SLOTS, "forward")
        ".popsection");
extern char stubs[] __attribute__((visibility("hidden")));

typedef uintptr_t word;
#define EACH_ARGUMENT(integer, real)                                                             \
    integer a0, integer a1, integer a2, integer a3, integer a4, integer a5, integer a6,          \
        integer a7, integer a8, integer a9, integer a10, integer a11, integer a12, integer a13,  \
        integer a14, integer a15, integer a16, integer a17, integer a18, integer a19, real f0,   \
        real f1, real f2, real f3, real f4, real f5, real f6
#define PARAMETERS EACH_ARGUMENT(word, double)
#define ARGUMENTS EACH_ARGUMENT(, )

struct slot {
    word (*function)(PARAMETERS);
    const struct call_rule *rule;
    const char *name;
    /* From the rule, so that a call through an open gate need not read it. */
    enum call_kind kind;
    bool ordinary;
};

struct table_copy {
    const word *original;
    struct table_copy *next;
    word entries[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct slot slots[SLOT_COUNT];
static struct table_copy *table_copies;
static THREAD_LOCAL bool inside_driver;

static void *wrap_locked(const char *name, void *function) {
    if ((word)function - (word)stubs < SLOT_COUNT * STUB_SIZE) return function;
    const struct call_rule *rule = rule_for_call(name);
    size_t end = rule->uncounted ? UNCOUNTED_SLOTS : SLOT_COUNT;
    for (size_t index = rule->uncounted ? 0 : UNCOUNTED_SLOTS; index < end; index++) {
        struct slot *slot = &slots[index];
        if (!slot->function) {
            char *kept_name = strdup(name);
            if (!kept_name) break;
            bool ordinary = !rule->effect && !rule->takes;
            *slot = (struct slot){function, rule, kept_name, rule->kind, ordinary};
        }
        if ((void *)slot->function == function && slot->rule == rule)
            return stubs + index * STUB_SIZE;
    }
    return function;
}

static void *wrap(const char *name, void *function) {
    /* The checkpoint calls are how a process gets thawed, so they must never wait for that. */
    bool is_driver_call = !strncmp(name, "cu", 2) || !strncmp(name, "nvml", 4);
    if (!function || !is_driver_call || !strncmp(name, "cuCheckpoint", 12)) return function;
    pthread_mutex_lock(&lock);
    void *stub = wrap_locked(name, function);
    pthread_mutex_unlock(&lock);
    return stub;
}

/* NVIDIA's own libraries also enter through undocumented tables of functions, named by UUID. */
static bool table_is_bookkeeping(const unsigned char *uuid) {
    /* The runtime consults these on every call, harmless ones included, and checks the last. */
    static const char *const prefixes[] = {
        "\x6b\xd5\xfb\x6c", /* its interface to the driver */
        "\xa0\x94\x79\x8c", /* profilers' callbacks */
        "\x42\xd8\x5a\x81", /* profilers' thread state */
        "\xc6\x93\x33\x6e", /* storage for each context */
        "\xd4\x08\x20\x55", /* the integrity check */
    };
    for (size_t index = 0; index < LENGTH(prefixes); index++)
        if (!memcmp(uuid, prefixes[index], 4)) return true;
    return false;
}

static struct table_copy *copy_table(const word *table, const unsigned char *uuid) {
    struct table_copy *copy = malloc(sizeof *copy + table[0]);
    if (!copy) return NULL;
    copy->original = table;
    for (size_t index = 0; index < table[0] / sizeof(word); index++) {
        char name[64];
        snprintf(name, sizeof name, "cuExportTable:%02x%02x%02x%02x:%zu", uuid[0], uuid[1], uuid[2],
                 uuid[3], index);
        void *entry = (void *)table[index];
        copy->entries[index] = (word)(library_with_code_at(entry) ? wrap(name, entry) : entry);
    }
    return copy;
}

static const word *wrap_table(const word *table, const unsigned char *uuid) {
    bool starts_with_size = table && table[0] && table[0] <= 8192 && table[0] % sizeof(word) == 0;
    if (!starts_with_size || table_is_bookkeeping(uuid)) return table;
    pthread_mutex_lock(&lock);
    struct table_copy *copy = table_copies;
    pthread_mutex_unlock(&lock);
    while (copy && copy->original != table) copy = copy->next;
    if (copy) return copy->entries;
    if (!(copy = copy_table(table, uuid))) return table;
    pthread_mutex_lock(&lock);
    copy->next = table_copies;
    table_copies = copy;
    pthread_mutex_unlock(&lock);
    return copy->entries;
}

static bool called_by_nccl(const void *caller) {
    const char *path = library_with_code_at(caller);
    return path && strstr(path, "libnccl");
}

static void note_handed_out(const struct call_rule *rule, const word *arguments) {
    if (rule->effect == EFFECT_HANDS_OUT_FUNCTION) {
        void **function = (void **)arguments[1];
        *function = wrap((const char *)arguments[0], *function);
    } else if (rule->effect == EFFECT_HANDS_OUT_TABLE) {
        const word **table = (const word **)arguments[0];
        *table = wrap_table(*table, (const unsigned char *)arguments[1]);
    }
}

static void note_effect(const struct call_rule *rule, const word *arguments, const void *caller) {
    switch (rule->effect) {
    case EFFECT_CREATES_CONTEXT:
        control->has_context = true;
        shim_start_helper();
        break;
    case EFFECT_REPORTS_MEMORY:
        if (arguments[0] && arguments[1])
            room_remember_figures(*(const uint64_t *)arguments[0], *(const uint64_t *)arguments[1]);
        break;
    case EFFECT_ALLOCATES:
        if (called_by_nccl(caller)) hazard_begin(rule->hazard, *(const word *)arguments[0]);
        break;
    case EFFECT_OPENS_HAZARD:
        hazard_begin(rule->hazard, *(const word *)arguments[0]);
        break;
    case EFFECT_MARKS_HAZARD:
        hazard_mark(rule->hazard, arguments[rule->argument]);
        break;
    case EFFECT_MAPS:
        hazard_inherit(arguments[0], arguments[rule->argument]);
        break;
    case EFFECT_ENDS_HAZARD:
    case EFFECT_ENDS_CAPTURE:
        hazard_end(arguments[0]);
        break;
    default:
        break;
    }
}

static void note_outcome(const struct call_rule *rule, int result, const word *arguments,
                         const void *caller) {
    /* A spoilt capture is over although ending it fails. */
    enum { CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904 };
    bool spoilt = result == CAPTURE_INVALIDATED || result == CAPTURE_UNJOINED;
    if (result && !(spoilt && rule->effect == EFFECT_ENDS_CAPTURE)) return;
    note_handed_out(rule, arguments);
    if (control) note_effect(rule, arguments, caller);
}

/* Some harmless queries, such as a GPU's name or clock, need the device after all. */
static bool needs_the_device(enum call_kind kind, int result) {
    enum { CUDA_OPERATING_SYSTEM_ERROR = 304 };
    return kind == CALL_HARMLESS && result == CUDA_OPERATING_SYSTEM_ERROR;
}

static bool room_was_made(struct control *page, const struct call_rule *rule, int result,
                          const word *arguments) {
    enum { CUDA_OUT_OF_MEMORY = 2 };
    if (!rule->takes || result != CUDA_OUT_OF_MEMORY) return false;
    if (rule->takes == TAKES_CONTEXT) return room_request(page, 0, (int)arguments[rule->argument]);
    word size = rule->takes == TAKES_AREA ? arguments[2] * arguments[3] : arguments[1];
    return room_request(page, size, -1);
}

/* With more arguments than forward(), so that it cannot be a tail call. That would write the spare
 * arguments back over whatever the caller keeps there. */
__attribute__((noinline)) static word forward_with_care(PARAMETERS, const struct slot *slot,
                                                        const void *caller) {
    const struct call_rule *rule = slot->rule;
    if (rule->effect == EFFECT_INITIALIZES && !control) shim_open();

    /* A nested call is already counted, and holding it would never let the outer one drain. */
    struct control *page = inside_driver ? NULL : control;
    if (page && rule->effect == EFFECT_REPORTS_MEMORY &&
        room_recall_figures(page, (uint64_t *)a0, (uint64_t *)a1))
        return 0;
    const word arguments[] = {a0, a1, a2, a3};
    enum call_kind kind = rule->kind;
    for (int retries = 0;; retries++) {
        int refusal;
        if (page && !gate_enter(page, slot->name, kind, &refusal)) return (word)refusal;
        if (page) inside_driver = true;
        if (page && rule->takes) turn_begin();
        word result = slot->function(ARGUMENTS);
        if (page && rule->takes) turn_end();
        if (rule->effect) note_outcome(rule, (int)result, arguments, caller);
        if (!page) return result;
        inside_driver = false;
        gate_leave(page, kind);
        if (needs_the_device(kind, (int)result))
            kind = CALL_USES_GPU;
        else if (retries == MAX_RETRIES || !room_was_made(page, rule, (int)result, arguments))
            return result;
    }
}

static const struct slot *slot_of(double stub_bits) {
    word stub;
    memcpy(&stub, &stub_bits, sizeof stub);
    return &slots[(stub - (word)stubs) / STUB_SIZE];
}

/* Through an open gate, these two are all that a launch runs. */
__attribute__((used)) HOT word forward(PARAMETERS, double stub_bits) {
    const struct slot *slot = slot_of(stub_bits);
    struct control *page = control;
    if (__builtin_expect(!slot->ordinary || !page || inside_driver || !gate_enter_if_open(page), 0))
        return forward_with_care(ARGUMENTS, slot, __builtin_return_address(0));
    inside_driver = true;
    word result = slot->function(ARGUMENTS);
    inside_driver = false;
    gate_leave(page, slot->kind);
    return result;
}

__attribute__((used)) HOT word forward_uncounted(word a0, word a1, word a2, double f0, double f1,
                                                 double f2, double f3, double f4, double f5,
                                                 double f6, double stub_bits) {
    const struct slot *slot = slot_of(stub_bits);
    struct control *page = control;
    if (__builtin_expect(page && page->gate == GATE_OPEN, 1))
        return ((word (*)(word, word, word))(void *)slot->function)(a0, a1, a2);
    return forward_with_care(a0, a1, a2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, f0, f1,
                             f2, f3, f4, f5, f6, slot, NULL);
}

bool forwarders_install(void *library) {
    return sizeof STUB("") > 1 && library_wrap_exports(library, wrap);
}

void forwarders_forget_in_child(void) { lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }
