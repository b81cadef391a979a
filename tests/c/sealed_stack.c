/* A forwarder reads more stack arguments than a call has. What lies there is the caller's, and
 * another thread may be changing it, so these calls are made with all of it read-only. */
#include <assert.h>
#include <sys/mman.h>

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuCtxGetCurrent(void **context);

enum { STACK = 1 << 20, SEALED = 4096 };

int call_on(char *stack, void *function, void *argument);
__asm__(".text\n call_on: push %rbx\n mov %rsp, %rbx\n mov %rdi, %rsp\n mov %rdx, %rdi\n"
        "call *%rsi\n mov %rbx, %rsp\n pop %rbx\n ret");

int main(void) {
    char *stack = mmap(0, STACK + SEALED, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(mprotect(stack, STACK, PROT_READ | PROT_WRITE) == 0);
    int count = 0;
    assert(call_on(stack + STACK, cuInit, 0) == 0); /* one that the gate looks into */
    assert(call_on(stack + STACK, cuDeviceGetCount, &count) == 0 && count);
    void *context = &count;
    assert(call_on(stack + STACK, cuCtxGetCurrent, &context) == 0 && !context); /* uncounted */
    return 0;
}
