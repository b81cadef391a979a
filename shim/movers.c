#include "movers.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "chunks.h"
#include "control.h"
#include "helper.h"
#include "pages.h"
#include "system.h"

#define MOVERS 8 /* enough requests in flight for an NVMe disk, and threads to checksum for it */
#define RETRY_MICROSECONDS 200000
#define SCRATCH_SIZE (2 * STORE_SCRATCH_SIZE)

/* A mover repeats one of these, with the lock held, until it returns false. */
typedef bool step_function(char *scratch);

/* Guarded by the chunks' lock. */
static unsigned movers;
static size_t next_to_read;
static uint32_t restore_led;

static _Atomic bool listening;

static void repeat(step_function *step) {
    char *scratch = pages_map(NULL, SCRATCH_SIZE);
    if (!scratch) control->disk_error = ENOMEM;
    while (scratch && step(scratch)) continue;
    chunks_unlock();
    if (scratch) munmap(scratch, SCRATCH_SIZE);
    chunks_lock();
}

static void *move(void *step) {
    pages_begin_faulting();
    chunks_lock();
    repeat((step_function *)step);
    movers--;
    chunks_announce();
    chunks_unlock();
    pages_end_faulting();
    return NULL;
}

/* If none starts, whoever needs the work done does it. */
static void start_movers(step_function *step) {
    for (int count = 0; count < MOVERS; count++)
        movers += start_thread("ckpt-disk", move, step, NULL);
}

static void run_movers(step_function *step) {
    start_movers(step);
    if (!movers) repeat(step);
    while (movers) chunks_wait();
}

static struct chunk *next_unsaved(void) {
    size_t busy_bytes = 0;
    for (size_t index = chunks.first_unsaved;
         index < chunks.count && busy_bytes < chunks.unsaved_bytes; index++) {
        struct chunk *chunk = &chunks.all[index];
        if (!busy_bytes) chunks.first_unsaved = index;
        if (!chunk_is_unsaved(chunk)) continue;
        if (!chunk->moving && !chunk->users) return chunk;
        busy_bytes += chunk->size;
    }
    return NULL;
}

static bool order_stands(void) {
    return !control->disk_stop && !control->disk_error && control->phase == PHASE_FROZEN;
}

static bool write_step(char *scratch) {
    if (!order_stands() || !chunks.unsaved_bytes) return false;
    struct chunk *chunk = next_unsaved();
    int error = chunk ? chunk_move_to_disk(chunk, scratch) : 0;
    if (error) control->disk_error = (uint32_t)error;
    if (!chunk) chunks_wait();
    return true;
}

/* A checkpoint cannot be stopped, so a write that fails is tried again until that has ended. */
static bool follow_step(char *scratch) {
    if (control->phase != PHASE_CHECKPOINTING || !chunks.count) return false;
    struct chunk *chunk = next_unsaved();
    if (!chunk) {
        chunks_wait();
    } else if ((control->disk_error = (uint32_t)chunk_move_to_disk(chunk, scratch))) {
        chunks_unlock();
        usleep(RETRY_MICROSECONDS);
        chunks_lock();
    }
    return true;
}

/* A restore that failed may have read some of the image, and the next will read that again. */
static void rewind_reading(void) {
    next_to_read = 0;
    for (size_t index = 0; index < chunks.count; index++) chunks.all[index].read = 0;
}

static struct chunk *next_on_disk(void) {
    for (; next_to_read < chunks.count; next_to_read++) {
        struct chunk *chunk = &chunks.all[next_to_read];
        if (chunk->only_on_disk && chunk->read < chunk->size) return chunk;
    }
    return NULL;
}

static bool memory_allows(void) {
    return control->resident_bytes + MOVERS * HUGE_PAGE <= control->resident_limit;
}

/* Verifies every chunk, and keeps those that there is memory for. */
static bool read_step(char *scratch) {
    struct chunk *chunk = order_stands() ? next_on_disk() : NULL;
    if (chunk && chunk->moving) {
        chunks_wait();
    } else if (chunk) {
        next_to_read++;
        int error = memory_allows()
                        ? chunk_move_to_memory(chunk, scratch)
                        : chunk_read_from_disk(chunk, scratch + STORE_SCRATCH_SIZE, scratch);
        if (error) control->disk_error = (uint32_t)error;
        control->verified_bytes += chunk->size;
    }
    return chunk;
}

/* If this falls behind or fails, the driver's own thread reads the chunk that it needs. */
static bool lead_step(char *scratch) {
    struct chunk *chunk = control->phase == PHASE_RESTORING ? next_on_disk() : NULL;
    if (chunk && (chunk->moving || !memory_allows())) {
        chunks_wait();
    } else if (chunk) {
        next_to_read++;
        chunk_move_to_memory(chunk, scratch);
    }
    return chunk;
}

void movers_follow_checkpoint(void) {
    if (control->to_disk && !movers) start_movers(follow_step);
}

void movers_lead_restore(void) {
    if (restore_led == control->restores) return;
    restore_led = control->restores;
    rewind_reading();
    if (control->disk_bytes) start_movers(lead_step);
}

/* Half of the window is faulted in ahead of the copy. While the disk fails, memory takes as much
 * as it safely can. After that only waiting is safe. */
static bool is_behind(void) {
    size_t ahead = control->stream_window / 2;
    size_t allowed = control->disk_error ? control->resident_limit : control->stream_window;
    return control->phase == PHASE_CHECKPOINTING && chunks.unsaved_bytes + ahead > allowed;
}

static void write_without_movers(void) {
    char *scratch = pages_map(NULL, SCRATCH_SIZE);
    if (scratch) {
        follow_step(scratch);
        munmap(scratch, SCRATCH_SIZE);
    } else {
        control->disk_error = ENOMEM;
        chunks_wait();
    }
}

void movers_keep_up(void) {
    chunks_announce();
    for (bool said = false; is_behind();) {
        int error = (int)control->disk_error;
        if (error && !said)
            helper_log("the freeze cannot write its file (%s) and memory is full. Nothing is lost: "
                       "it goes on when the disk works again.", strerror(error));
        said = said || error;
        if (movers)
            chunks_wait();
        else
            write_without_movers();
    }
}

/* A chunk that is back in memory may count on its slot only if nothing has touched the file. */
static void forget_slots_if_disturbed(void) {
    if (!store_was_disturbed()) return;
    chunks_lock();
    for (struct chunk *chunk = chunks.all; chunk < chunks.all + chunks.count; chunk++)
        if (!chunk->only_on_disk) chunk->slot = NO_SLOT;
    chunks_unlock();
}

static void reserve(void) {
    chunks_unlock(); /* a thaw must not wait for a disk that has stopped answering */
    forget_slots_if_disturbed();
    char directory[sizeof control->disk_directory + 1] = {0};
    for (size_t index = 0; index < sizeof control->disk_directory; index++)
        directory[index] = control->disk_directory[index];
    control->disk_error = (uint32_t)store_reserve(directory, control->disk_size);
    if (!control->disk_error) control->has_file = true;
    chunks_lock();
}

static void carry_out(enum disk_order order) {
    chunks_lock();
    while (movers) chunks_wait();
    control->disk_error = 0;
    control->verified_bytes = 0;
    if (order == DISK_RESERVE) reserve();
    if (order == DISK_READ) rewind_reading();
    if (order == DISK_READ) run_movers(read_step);
    if (order == DISK_WRITE) run_movers(write_step);
    bool all_written = order == DISK_WRITE && chunks.count && !chunks.unsaved_bytes;
    chunks_unlock();
    bool abandoned = order == DISK_RESERVE && control->disk_stop && control->has_file;
    if (all_written || abandoned || order == DISK_TRIM) store_trim();
}

static void *take_orders(void *unused) {
    for (;;) {
        uint32_t order_number = control->disk_ordered;
        if (order_number == control->disk_done) {
            futex_wait(&control->disk_ordered, order_number, 3600000 * MILLISECOND);
            continue;
        }
        carry_out(control->disk_order);
        control->disk_done = order_number;
        futex_wake_all(&control->disk_done);
        helper_ring();
    }
    return unused;
}

void movers_listen(void) {
    if (!atomic_exchange(&listening, true))
        listening = start_thread("ckpt-orders", take_orders, NULL, NULL);
    control->takes_orders = listening;
}

void movers_forget_in_child(void) {
    movers = 0;
    restore_led = 0;
    listening = false;
}
