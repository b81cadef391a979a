#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A memcpy whose stores bypass the cache where the processor can: nobody reads these bytes soon,
 * and an ordinary store would first read each line that it overwrites. */
void stream_copy(char *to, const char *from, size_t size);

/* A memcpy that leaves what it wrote in this core's cache, and meanwhile fetches as many bytes from
 * `ahead` further on. Those need not exist. */
void cached_copy(char *to, const char *from, size_t size, size_t ahead);

/* On dense data this returns after a few bytes. */
bool is_all_zero(const char *bytes, size_t size);
