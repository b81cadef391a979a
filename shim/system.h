/* Thin wrappers over the operating system. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
/* On the path of every launch. Such code is kept together, as it is mostly out of the caches. */
#define HOT __attribute__((hot))
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define MILLISECOND 1000000ull
#define HUGE_PAGE ((size_t)2 << 20)

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static inline void relax_cpu(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

uint64_t now_ns(void);
uint64_t cpu_ns(void); /* of the calling thread */

/* A few milliseconds behind, but it neither stalls the processor nor ever makes a system call. */
uint64_t roughly_now_ns(void);
size_t page_size(void);
int thread_id(void);

/* These work across processes. A wait may also end early. */
void futex_wait(_Atomic uint32_t *word, uint32_t expected, uint64_t timeout_ns);
void futex_wake_all(_Atomic uint32_t *word);

/* The thread blocks every signal, so that an interrupt reaches Python. It is detached unless
 * `joinable` is given. */
bool start_thread(const char *name, void *(*run)(void *), void *argument, pthread_t *joinable);

/* Renumbers a descriptor to above those that programs assume are theirs. Passes -1 through. */
int move_descriptor_aside(int descriptor);
