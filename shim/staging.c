#include "staging.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "control.h"
#include "faulting.h"
#include "image.h"
#include "movers.h"
#include "pages.h"
#include "spare.h"
#include "system.h"

#define MAX_IMAGES 16
#define SMALLEST_IMAGE ((size_t)1 << 20)
#define LONGEST_RELEASE_DELAY (1000 * MILLISECOND)

struct retired {
    char *start;
    size_t size, resident;
};

/* Changed under the chunks' lock. */
static struct image images[MAX_IMAGES];
static _Atomic unsigned image_count;

static bool overlaps(const struct image *image, const void *address, size_t size) {
    uintptr_t start = image->start;
    return start && (uintptr_t)address < start + image->size && start < (uintptr_t)address + size;
}

static struct image *image_at(const void *address, size_t size) {
    for (size_t index = 0; image_count && index < MAX_IMAGES; index++)
        if (overlaps(&images[index], address, size)) return &images[index];
    return NULL;
}

static struct image *image_holding(const void *address, size_t size) {
    struct image *image = image_at(address, 1);
    return image && size <= image->start + image->size - (uintptr_t)address ? image : NULL;
}

/* Whatever the driver does to an image that we do not expect, we let go and it stays correct. */
static void forget_overlapping(const void *address, size_t size) {
    for (struct image *image; (image = image_at(address, size)); image_count--) {
        uintptr_t start = (uintptr_t)address, end = start + round_up(size, page_size());
        control->image_size = 0;
        image_let_go(image, start <= image->start && image->start + image->size <= end);
    }
}

static bool is_staging_call(size_t size, int protection, int flags) {
    return control && control->phase == PHASE_CHECKPOINTING && control->fault_threads &&
           size >= SMALLEST_IMAGE && protection == (PROT_READ | PROT_WRITE) &&
           (flags & ~MAP_FIXED) == (MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
}

static char *stage(void *fixed, size_t size) {
    struct image *image = images;
    while (image < images + MAX_IMAGES && image->start) image++;
    char *start = image < images + MAX_IMAGES ? pages_map(fixed, size) : NULL;
    if (!start) return NULL;
    size_t faulted = spare_move_into(start, control->to_disk ? 0 : size);
    if (!(image->chunks = chunks_add(start, size, faulted))) {
        if (!fixed) munmap(start, size);
        return NULL;
    }
    faulting_start();
    movers_follow_checkpoint();
    image->written_up_to = 0;
    image->fixed = fixed;
    image->size = size;
    image->start = (uintptr_t)start;
    image_count++;
    control->staged_bytes += size;
    if (size > control->image_size) {
        control->image_start = (uintptr_t)start;
        control->image_size = size;
    }
    return start;
}

void *staging_mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    bool staging = is_staging_call(size, protection, flags);
    char *image = NULL;
    if (staging || (flags & MAP_FIXED && image_count)) {
        chunks_lock();
        if (flags & MAP_FIXED) forget_overlapping(address, size);
        if (staging) image = stage(flags & MAP_FIXED ? address : NULL, round_up(size, page_size()));
        chunks_unlock();
    }
    return image ? image : mmap(address, size, protection, flags, file, offset);
}

static void *release(void *argument) {
    struct retired image = *(struct retired *)argument;
    free(argument);
    /* Freeing pages competes with the rest of the restore, which is what the user waits for. */
    uint64_t deadline = now_ns() + LONGEST_RELEASE_DELAY;
    uint32_t phase;
    while (phase = control->phase,
           (phase == PHASE_RESTORING || phase == PHASE_UNLOCKING) && now_ns() < deadline)
        futex_wait(&control->phase, phase, 5 * MILLISECOND);
    uint64_t began = span_begin();
    pages_unmap_gently(image.start, image.size);
    span_end(SPAN_UNMAPPING, began);
    control->releasing_bytes -= image.resident;
    if (control->keep_buffer && !control->to_disk && control->phase == PHASE_RUNNING)
        spare_prepare(image.size);
    return NULL;
}

/* The driver chose a fixed image's address and may use it again at once, so the pages move out. */
static char *move_aside(char *start, size_t size) {
    char *elsewhere = pages_map(NULL, size);
    if (!elsewhere) return NULL;
    char *moved = mremap(start, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere);
    return moved == MAP_FAILED ? NULL : moved;
}

static bool release_later(char *start, size_t size, size_t resident, bool fixed) {
    struct retired *retired = malloc(sizeof *retired);
    if (!retired || (fixed && !(start = move_aside(start, size)))) {
        free(retired);
        return false;
    }
    *retired = (struct retired){start, size, resident};
    control->releasing_bytes += resident;
    if (!start_thread("ckpt-release", release, retired, NULL)) {
        control->releasing_bytes -= resident;
        munmap(start, size);
        free(retired);
    }
    return true;
}

int staging_munmap(void *address, size_t size) {
    if (!image_count) return munmap(address, size);
    size_t mapped = round_up(size, page_size());
    chunks_lock();
    struct image *image = image_at(address, size);
    bool whole = image && image->start == (uintptr_t)address && image->size == mapped;
    bool fixed = whole && image->fixed;
    size_t resident = control->resident_bytes;
    forget_overlapping(address, size);
    resident -= smaller(resident, control->resident_bytes);
    chunks_unlock();
    return whole && release_later(address, mapped, resident, fixed) ? 0 : munmap(address, size);
}

__attribute__((noinline)) static bool copy_if_ours(char *to, const char *from, size_t size) {
    struct image *target = image_at(to, size), *source = image_at(from, size);
    if (!size || !(target || source)) return false;
    if (target && !source && image_holding(to, size)) {
        image_copy_in(target, to, from, size);
    } else if (source && !target && image_holding(from, size)) {
        image_copy_out(source, to, from, size);
    } else {
        chunks_lock();
        forget_overlapping(to, 1);
        forget_overlapping(to + size - 1, 1);
        forget_overlapping(from, 1);
        forget_overlapping(from + size - 1, 1);
        chunks_unlock();
        return false;
    }
    control->copied_bytes += size;
    return true;
}

/* memmove serves both: old builds of libcuda ask for a memcpy that tolerates overlap. */
HOT void *staging_memmove(void *to, const void *from, size_t size) {
    if (__builtin_expect(!image_count, 1)) return memmove(to, from, size);
    return copy_if_ours(to, from, size) ? to : memmove(to, from, size);
}

/* These return zero or an errno. They refuse anything that is not inside a frozen image. */
EXPORTED int ipy_ckpt_read_image(const char *address, void *buffer, size_t size) {
    chunks_lock();
    struct image *image = control->phase == PHASE_FROZEN ? image_holding(address, size) : NULL;
    int error = image ? image_peek(image, buffer, address, size) : EFAULT;
    chunks_unlock();
    return error;
}

EXPORTED int ipy_ckpt_write_image(char *address, const void *buffer, size_t size) {
    chunks_lock();
    struct image *image = control->phase == PHASE_FROZEN ? image_holding(address, size) : NULL;
    int error = image ? image_poke(image, address, buffer, size) : EFAULT;
    chunks_unlock();
    return error;
}

void staging_forget_in_child(void) {
    for (size_t index = 0; index < MAX_IMAGES; index++) images[index].start = 0;
    image_count = 0;
}
