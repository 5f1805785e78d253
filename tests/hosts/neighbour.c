/* A program that takes memory as fast as two threads can touch it.
 *
 *     neighbour [huge]
 *
 * Each line of input is the number of bytes to hold. Once it holds them, it prints the seconds that this
 * took. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"

#define MOST (64 * GIB)
#define STEP (2 * MIB) /* a huge page, where pages are 4 KiB */

typedef struct {
    volatile char *start, *end;
} Stretch;

static size_t stride;

/* A huge page is asked for, not promised, so every small one is touched. */
static void *touch(void *argument) {
    const Stretch *stretch = argument;

    for (volatile char *at = stretch->start; at < stretch->end; at += stride)
        *at = 1;
    return NULL;
}

int main(int argc, char **argv) {
    char *memory =
        mmap(NULL, MOST, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char line[32];
    uint64_t held = 0;

    if (memory == MAP_FAILED)
        return EXIT_FAILURE;
    madvise(memory, MOST, argc > 1 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    memory += -(uintptr_t)memory % STEP;
    stride = (size_t)getpagesize();
    while (fgets(line, sizeof(line), stdin)) {
        uint64_t wanted = align_up(MIN(strtoull(line, NULL, 10), MOST / 2), STEP), start = now_ns();
        uint64_t middle = align_down((held + wanted) / 2, STEP);
        pthread_t other;

        if (wanted < held) {
            madvise(memory + wanted, held - wanted, MADV_DONTNEED);
        } else {
            if (pthread_create(&other, NULL, touch, &(Stretch){memory + held, memory + middle}))
                return EXIT_FAILURE;
            touch(&(Stretch){memory + middle, memory + wanted});
            pthread_join(other, NULL);
        }
        held = wanted;
        printf("%.6f\n", (double)(now_ns() - start) / SECOND);
        fflush(stdout);
    }
    return 0;
}
