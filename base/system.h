/* Small wrappers of system calls that the daemon and its clients both need. */
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

/* A new open file description of the same file, read-only: unlike dup(), it shares no flags. */
int fd_reopen_read_only(int fd);

/* A shared mapping at a 2 MiB boundary, without which the kernel maps no huge pages. NULL with errno set. */
void *map_huge_aligned(int fd, size_t size, int protection);

/* Starts a thread that takes none of the process's signals. Returns a negative errno. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
