/* Preloaded, it holds the shim's calls to the disk for as long as a file in $STALLS has the call's
 * name, as a lost NFS server would. A file named `slow` only delays each one. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

static void *after_stall(const char *call) {
    char thread[16], path[4096];
    prctl(PR_GET_NAME, thread);
    snprintf(path, sizeof path, "%s/%s", getenv("STALLS"), call);
    while (!strncmp(thread, "ckpt-", 5) && access(path, F_OK) == 0) usleep(5000);
    snprintf(path, sizeof path, "%s/slow", getenv("STALLS"));
    if (!strncmp(thread, "ckpt-", 5) && access(path, F_OK) == 0) usleep(50000);
    return dlsym(RTLD_NEXT, call);
}

#define STALLED(call, ...) return ((__typeof__(call) *)after_stall(#call))(__VA_ARGS__)

int fallocate(int file, int mode, off_t at, off_t size) {
    STALLED(fallocate, file, mode, at, size);
}

ssize_t pread(int file, void *to, size_t size, off_t at) { STALLED(pread, file, to, size, at); }

ssize_t pwritev2(int file, const struct iovec *parts, int count, off_t at, int flags) {
    STALLED(pwritev2, file, parts, count, at, flags);
}
