#include "stream.h"

#include <stdint.h>
#include <string.h>

#include "system.h"

#define LINE 64
#define PAGE 4096

bool is_all_zero(const char *bytes, size_t size) {
    static const char zeros[PAGE];
    for (size_t at = 0; at < size; at += PAGE)
        if (memcmp(bytes + at, zeros, smaller(PAGE, size - at))) return false;
    return true;
}

/* Into the second-level cache. Past the end of the memory, a prefetch does nothing. */
static inline void prefetch(const char *line, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)line + ahead), 0, 2);
}

#if defined(__x86_64__) && !defined(IPY_CKPT_PORTABLE)
#include <immintrin.h>

#define BLOCK (4 * PAGE)

/* The processor's prefetcher follows each page on its own and stops at its end, so four pages side
 * by side keep more reads in flight than one. */
#define DEFINE_COPIES(suffix, feature, vector, load, store, stream)                              \
    __attribute__((target(feature))) static void stream_##suffix(char *to, const char *from,     \
                                                                 size_t size) {                  \
        for (size_t block = 0; block < size; block += BLOCK)                                     \
            for (size_t column = block; column < block + PAGE; column += LINE)                   \
                _Pragma("GCC unroll 4") for (size_t page = 0; page < BLOCK; page += PAGE) {      \
                    size_t line = column + page;                                                 \
                    prefetch(from + line, BLOCK);                                                \
                    for (size_t at = line; at < line + LINE; at += sizeof(vector))               \
                        stream((vector *)(to + at), load((const vector *)(from + at)));          \
                }                                                                                \
    }                                                                                            \
    __attribute__((target(feature))) static void store_##suffix(char *to, const char *from,      \
                                                                size_t size, size_t ahead) {     \
        for (size_t line = 0; line < size; line += LINE) {                                       \
            prefetch(from + line, ahead);                                                        \
            for (size_t at = line; at < line + LINE; at += sizeof(vector))                       \
                store((vector *)(to + at), load((const vector *)(from + at)));                   \
        }                                                                                        \
    }

DEFINE_COPIES(avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_storeu_si512,
              _mm512_stream_si512)
DEFINE_COPIES(avx2, "avx2", __m256i, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256)
DEFINE_COPIES(sse2, "sse2", __m128i, _mm_loadu_si128, _mm_storeu_si128, _mm_stream_si128)

#define WIDEST(name)                                   \
    (__builtin_cpu_supports("avx512f") ? name##_avx512 \
     : __builtin_cpu_supports("avx2")  ? name##_avx2   \
                                       : name##_sse2)

void stream_copy(char *to, const char *from, size_t size) {
    size_t head = smaller(-(uintptr_t)to % LINE, size);
    size_t body = (size - head) / BLOCK * BLOCK;
    memcpy(to, from, head);
    WIDEST(stream)(to + head, from + head, body);
    memcpy(to + head + body, from + head + body, size - head - body);
    _mm_sfence(); /* streaming stores are not ordered by the atomics that report them done */
}

void cached_copy(char *to, const char *from, size_t size, size_t ahead) {
    size_t body = size / LINE * LINE;
    WIDEST(store)(to, from, body, ahead);
    memcpy(to + body, from + body, size - body);
}

#else

void stream_copy(char *to, const char *from, size_t size) { memcpy(to, from, size); }

void cached_copy(char *to, const char *from, size_t size, size_t ahead) {
    for (size_t line = 0; line < size; line += LINE) prefetch(from + line, ahead);
    memcpy(to, from, size);
}

#endif
