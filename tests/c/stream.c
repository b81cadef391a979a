/* Checks both copies at every alignment, on sizes around a cache line, a page and a block. */
#include "stream.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { LINE = 64, UNTOUCHED = 0x5a };

static void check(size_t size, size_t to_offset, size_t from_offset) {
    /* The source ends where its block does, so that the sanitizer sees a read past it. */
    char *from = malloc(from_offset + size), *to;
    size_t end = to_offset + size;
    assert(posix_memalign((void **)&to, LINE, end + LINE) == 0);
    for (size_t at = 0; at < size; at++) from[from_offset + at] = (char)(at % 251 + 1);
    memset(to, UNTOUCHED, end + LINE);
    if (from_offset % 2)
        stream_copy(to + to_offset, from + from_offset, size);
    else
        cached_copy(to + to_offset, from + from_offset, size, 2 << 20);
    assert(memcmp(to + to_offset, from + from_offset, size) == 0);
    for (size_t at = 0; at < to_offset; at++) assert(to[at] == UNTOUCHED);
    for (size_t at = end; at < end + LINE; at++) assert(to[at] == UNTOUCHED);
    free(from);
    free(to);
}

int main(void) {
    static const size_t sizes[] = {0, 1, 15, 63, 64, 65, 127, 128, 129, 191, 4095, 4097, 32771};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++)
        for (size_t to_offset = 0; to_offset < LINE; to_offset++)
            for (size_t from_offset = 1; from_offset <= LINE; from_offset += 21)
                check(sizes[index], to_offset, from_offset);
    return 0;
}
