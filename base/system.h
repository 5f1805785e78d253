/* Small wrappers of system calls that the daemon and its clients both need. */
#pragma once

#include <limits.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif
#ifndef FUSE_SUPER_MAGIC
#define FUSE_SUPER_MAGIC 0x65735546 /* Linux 5.17 */
#endif
#ifndef STATX_MNT_ID_UNIQUE
#define STATX_MNT_ID_UNIQUE 0x4000U /* Linux 6.8 */
#endif

/* Moves `fd` away from 0, 1 and 2, which are free if the program was started with a standard stream closed.
 * Its output would then go into our file. Returns -1 with errno set on failure, and passes -1 on. */
int fd_above_stdio(int fd);

/* Returns `buffer` with the file's path, or with a description if the path is unknown. */
const char *fd_path(int fd, char buffer[PATH_MAX]);

/* A new open file description of the same file, read-only: unlike dup(), it shares no flags. */
int fd_reopen_read_only(int fd);

/* Pages of 4, 16 and 64 KiB come with huge ones of 2, 32 and 512 MiB. The last are too large for an arena to
 * grow and shrink by, so they are not used, and this is then a step of 2 MiB in small pages. */
uint64_t huge_page_size(void);
bool huge_pages_are_used(void);

/* A shared mapping that begins with a huge page, without which the kernel maps no huge pages. NULL with errno
 * set. */
void *map_huge_aligned(int fd, size_t size, int protection);

/* These work between processes too. The wait may end early, and a `timeout` of 0 is none. */
void futex_wait(const _Atomic uint32_t *word, uint32_t seen, uint64_t timeout);
void futex_wake_all(_Atomic uint32_t *word);

/* One turn of a loop that spins. */
static inline void processor_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Starts a thread that takes none of the process's signals. Returns a negative errno. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Asks for the scheduler's shortest slice. Since Linux 6.12, such a thread takes a core from a computing one
 * as soon as it wakes. It gets no more processor time than before, and threads that it starts inherit the
 * slice. */
void thread_prefer_short_turns(void);
