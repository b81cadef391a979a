#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "control.h"
#include "store.h"
#include "system.h"

#define RESERVED_AT_ONCE ((size_t)1 << 30)
#define COUNTED(call)                     \
    ({                                    \
        control->disk_calls_begun++;      \
        __typeof__(call) result = (call); \
        control->disk_calls_ended++;      \
        result;                           \
    })

static int create_nameless(const char *directory) {
    int file = open(directory, O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
    if (file >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return file;
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/ipy-ckpt-XXXXXX", directory);
    if ((file = mkostemp(path, O_CLOEXEC)) >= 0) unlink(path);
    return file;
}

int disk_open(const char *directory, int *file) {
    struct statfs system;
    if (statfs(directory, &system)) return errno;
    unsigned type = (unsigned)system.f_type;
    if (type == TMPFS_MAGIC || type == RAMFS_MAGIC) return STORE_IN_MEMORY;
    if ((*file = move_descriptor_aside(create_nameless(directory))) < 0) return errno;
    fcntl(*file, F_SETFL, O_DIRECT); /* where that is refused, we empty the cache as we go */
    posix_fadvise(*file, 0, 0, POSIX_FADV_RANDOM); /* and it must not fill itself ahead of us */
    return 0;
}

/* Asking for more than is free would fill the disk, for everyone, before it failed. */
static bool could_fit(int file, size_t size) {
    struct statfs system;
    struct stat facts;
    if (fstatfs(file, &system) || fstat(file, &facts)) return true;
    return size <= (size_t)facts.st_blocks * 512 + system.f_bavail * (size_t)system.f_bsize;
}

int disk_reserve(int file, size_t size) {
    if (!could_fit(file, size)) return ENOSPC;
    for (size_t at = 0; at < size; at += RESERVED_AT_ONCE)
        if (COUNTED(fallocate(file, 0, (off_t)at, (off_t)smaller(RESERVED_AT_ONCE, size - at))))
            return errno;
    return 0;
}

void disk_give_back(int file, off_t offset, size_t size) {
    COUNTED(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, (off_t)size));
}

static bool is_cached(int file) { return !(fcntl(file, F_GETFL) & O_DIRECT); }

int disk_write(int file, const char *bytes, size_t size, off_t offset) {
    for (size_t done = 0; done < size;) {
        bool cached = is_cached(file);
        struct iovec rest = {(void *)(bytes + done), size - done};
        ssize_t count =
            COUNTED(pwritev2(file, &rest, 1, offset + (off_t)done, cached ? RWF_DSYNC : 0));
        if (count < 0 && errno == EINTR) continue;
        /* Some file systems accept O_DIRECT, and then refuse the writes. */
        if (count < 0 && errno == EINVAL && !cached && fcntl(file, F_SETFL, 0) == 0) continue;
        if (count <= 0) return count ? errno : EIO;
        done += (size_t)count;
    }
    if (is_cached(file)) posix_fadvise(file, offset, (off_t)size, POSIX_FADV_DONTNEED);
    return 0;
}

int disk_read(int file, char *to, size_t size, off_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = COUNTED(pread(file, to + done, size - done, offset + (off_t)done));
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return errno;
        if (count == 0 || (size_t)count % DISK_BLOCK) return ENODATA;
        done += (size_t)count;
    }
    if (is_cached(file)) posix_fadvise(file, offset, (off_t)size, POSIX_FADV_DONTNEED);
    return 0;
}
