#include "daemon/memory/sealed_memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"

static int seal_and_map(SealedMemfd *shared, int writable, const char *name, size_t size) {
    /* Without the new mode, a client could reopen its descriptor for writing through /proc.
     * F_SEAL_FUTURE_WRITE would do that too, but would also keep the daemon from ever freeing pages. */
    if (ftruncate(writable, (off_t)size) < 0 || fchmod(writable, S_IRUSR) < 0 ||
        fcntl(writable, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        return fail_errno("cannot set up %s", name);

    int fd = fd_reopen_read_only(writable);
    if (fd < 0)
        return fd;

    char *bytes = map_huge_aligned(writable, size, PROT_READ | PROT_WRITE);
    if (!bytes) {
        int r = fail_errno("cannot map %s", name);
        close(fd);
        return r;
    }
    *shared = (SealedMemfd){.bytes = bytes, .size = size, .fd = fd};
    return 0;
}

int sealed_memfd_init(SealedMemfd *shared, const char *name, size_t size) {
    int writable = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (writable < 0)
        return fail_errno("cannot create %s", name);

    int r = seal_and_map(shared, writable, name, size);
    close(writable);
    return r;
}

void sealed_memfd_deinit(SealedMemfd *shared) {
    if (!shared->bytes)
        return;
    munmap(shared->bytes, shared->size);
    close(shared->fd);
    shared->bytes = NULL;
}
