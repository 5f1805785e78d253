/* Stands in for libc's mapping calls, to learn where models lie and to keep the loader from reading or
 * locking their experts, or locking a table that it reads lazily. They go straight to the kernel: dlsym() may
 * allocate, and allocators call these. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/macros.h"
#include "client/llama/model/loading.h"
#include "client/llama/model/registry.h"

/* The kernel reads no more than its read-ahead window for each MADV_WILLNEED, and this is the usual one. */
#define READ_AHEAD_WINDOW (128 * KIB)

static void *kernel_mmap(void *address, size_t length, int protection, int flags, int fd, off64_t offset) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (void *)syscall(SYS_mmap, address, length, (long)protection, (long)flags, (long)fd, offset);
}

static void *map_model(void *address, size_t length, int flags, int fd) {
    char *base = kernel_mmap(address, length, PROT_READ, MAP_SHARED, fd, 0);

    if (base == MAP_FAILED)
        return base;
    switch (loading_note_mapping(fd, base)) {
    case LOADING_PAGED:
        return base;
    case LOADING_UNTOUCHED:
        return kernel_mmap(base, length, PROT_READ, flags | MAP_FIXED, fd, 0);
    default:
        munmap(base, length);
        errno = ENOTSUP;
        return MAP_FAILED;
    }
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's are reserved names. */

EXPORTED void *mmap64(void *address, size_t length, int protection, int flags, int fd, off64_t offset) {
    if (flags & MAP_FIXED)
        registry_forget(address, length);
    if (loading_is_mapping(length, protection, flags, fd, offset))
        return map_model(address, length, flags, fd);
    return kernel_mmap(address, length, protection, flags, fd, offset);
}

/* Meson's large-file setting would rename it to mmap64. */
EXPORTED void *mmap_by_its_own_name(void *, size_t, int, int, int, off64_t) __asm__("mmap");
void *mmap_by_its_own_name(void *address, size_t length, int protection, int flags, int fd, off64_t offset) {
    return mmap64(address, length, protection, flags, fd, offset);
}

EXPORTED int munmap(void *address, size_t length) {
    /* This comes first, because another thread may be given these addresses as soon as they are free. */
    if ((uintptr_t)address % (uintptr_t)getpagesize() == 0)
        registry_forget(address, length);
    return (int)syscall(SYS_munmap, address, length);
}

typedef long (*RangeCall)(char *start, size_t length);

static bool has_any(unsigned kinds, const void *address, size_t length) {
    char *start = (char *)address, *end = start + length;

    return registry_first_of(kinds, &start, &end);
}

static int call_around(unsigned kinds, RangeCall call, const void *address, size_t length) {
    char *at = (char *)address, *const end = at + length;

    while (at < end) {
        char *skipped = at, *after = end;

        if (!registry_first_of(kinds, &skipped, &after))
            skipped = end;

        char *page = at - (uintptr_t)at % (uintptr_t)getpagesize();
        if (skipped > at && call(page, (size_t)(skipped - page)) < 0)
            return -1;
        at = after;
    }
    return 0;
}

static long read_ahead(char *start, size_t length) {
    long r = 0;

    for (size_t done = 0; r == 0 && done < length; done += READ_AHEAD_WINDOW)
        r = syscall(SYS_madvise, start + done, MIN(READ_AHEAD_WINDOW, length - done), (long)MADV_WILLNEED);
    return r;
}

static long lock_pages(char *start, size_t length) {
    return syscall(SYS_mlock, start, length);
}

EXPORTED int posix_madvise(void *address, size_t length, int advice) {
    /* As in glibc: Linux's MADV_DONTNEED discards data, and POSIX's must not. */
    if (advice == POSIX_MADV_DONTNEED)
        return 0;
    if (advice == POSIX_MADV_WILLNEED && has_any(TENSOR_EXPERTS, address, length))
        return call_around(TENSOR_EXPERTS, read_ahead, address, length) < 0 ? errno : 0;
    return syscall(SYS_madvise, address, length, (long)advice) < 0 ? errno : 0;
}

EXPORTED int mlock(const void *address, size_t length) {
    if (has_any(TENSOR_EXPERTS | TENSOR_LAZY_TABLE, address, length))
        return call_around(TENSOR_EXPERTS | TENSOR_LAZY_TABLE, lock_pages, address, length);
    return (int)lock_pages((char *)address, length);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
