#include "base/replacement.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

int file_check_replaceable(const char *path, const char *kind, bool (*is_of_kind)(char *start)) {
    struct stat status;

    if (stat(path, &status) < 0)
        return errno == ENOENT ? 0 : fail_errno("cannot write %s", path);
    /* A rename asks only for the right to write the directory. */
    if (access(path, W_OK) < 0)
        return fail_errno("cannot write %s", path);
    if (!S_ISREG(status.st_mode) || !status.st_size)
        return 0;

    int r = file_starts_like(path, is_of_kind);
    return r ? MIN(r, 0) : fail(EEXIST, "will not overwrite %s, which is not a %s", path, kind);
}

static bool write_buffers(int fd, const struct iovec *buffers, size_t n_buffers) {
    for (const struct iovec *buffer = buffers; buffer < buffers + n_buffers; buffer++)
        for (size_t done = 0; done < buffer->iov_len;) {
            ssize_t n = write(fd, (const char *)buffer->iov_base + done, buffer->iov_len - done);

            if (n < 0 && errno != EINTR)
                return false;
            done += (size_t)MAX(n, 0);
        }
    return true;
}

static void sync_directory_of(char *path) {
    int fd = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
}

/* Unlike realpath(), this also follows a link to a file that does not exist yet. Sets errno if it fails. */
static bool follow_links(const char *path, char ret[PATH_MAX]) {
    enum { MOST_LINKS = 40 }; /* The kernel follows no more. */
    char link[PATH_MAX];
    size_t kept = 0;

    for (int i = 0; i <= MOST_LINKS; i++) {
        if ((size_t)snprintf(ret + kept, PATH_MAX - kept, "%s", path) >= PATH_MAX - kept) {
            errno = ENAMETOOLONG;
            return false;
        }

        ssize_t n = readlink(ret, link, sizeof(link) - 1);
        if (n < 0)
            return true;
        link[n] = '\0';
        path = link;
        kept = link[0] == '/' ? 0 : (size_t)(path_last_component(ret) - ret);
    }
    errno = ELOOP;
    return false;
}

/* Only root can give a file away, and some file systems have no owners or modes, so failures are ignored. */
static void copy_permissions(const char *from, const struct stat *old, int fd) {
    static const char acl_name[] = "system.posix_acl_access";
    char acl[4 * KIB];
    ssize_t acl_size = getxattr(from, acl_name, acl, sizeof(acl));
    mode_t mode = old->st_mode & ALLPERMS;

    if (fchown(fd, old->st_uid, old->st_gid) < 0 && fchown(fd, (uid_t)-1, old->st_gid) < 0)
        mode &= ACCESSPERMS;
    if (acl_size > 0)
        fsetxattr(fd, acl_name, acl, (size_t)acl_size, 0);
    else
        fremovexattr(fd, acl_name);
    fchmod(fd, mode);
}

/* `old` is NULL if there is no file yet. Returns -1 with errno set if it fails. */
static int open_temporary(Replacement *replacement, const struct stat *old) {
    enum { LONGEST_SUFFIX = 21 };
    char *target = replacement->target;
    struct statx named;

    if (!follow_links(replacement->path, target))
        return -1;
    /* A rename cannot replace a deleted file behind /dev/fd, or a file that is mounted by itself. */
    if (old && statx(AT_FDCWD, target, 0, 0, &named) < 0)
        return -1;
    if (old && (named.stx_attributes & STATX_ATTR_MOUNT_ROOT)) {
        errno = EBUSY;
        return -1;
    }
    snprintf(replacement->temporary, sizeof(replacement->temporary), "%.*s.%" PRIx64 ".tmp",
             (int)(path_last_component(target) - target) + NAME_MAX - LONGEST_SUFFIX, target, now_ns());

    int fd = open(replacement->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666);
    if (fd < 0)
        replacement->temporary[0] = '\0';
    else if (old)
        copy_permissions(target, old, fd);
    return fd;
}

int replacement_open(Replacement *replacement, const char *path) {
    struct stat old;
    bool exists = stat(path, &old) == 0, regular = !exists || S_ISREG(old.st_mode);

    *replacement = (Replacement){
        .path = path, .fd = -1, .is_new = !exists, .has_old_contents = exists && regular && old.st_size};
    if (!*path)
        return fail(ENOENT, "cannot write a file whose name is empty");
    if (regular)
        replacement->fd = open_temporary(replacement, exists ? &old : NULL);
    if (replacement->fd < 0 && exists && !replacement->has_old_contents)
        replacement->fd = open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY);
    if (replacement->fd < 0)
        return fail_errno("cannot %s %s", replacement->has_old_contents ? "replace" : "write", path);
    return 0;
}

void replacement_make_private(const Replacement *replacement) {
    if (replacement->is_new)
        fchmod(replacement->fd, S_IRUSR | S_IWUSR);
}

int replacement_commit(Replacement *replacement) {
    if (!replacement->temporary[0])
        return 0;
    if (fsync(replacement->fd) < 0 || rename(replacement->temporary, replacement->target) < 0)
        return fail_errno("cannot write %s", replacement->path);
    sync_directory_of(replacement->temporary);
    replacement->temporary[0] = '\0';
    return 0;
}

void replacement_close(Replacement *replacement) {
    if (replacement->fd >= 0)
        close(replacement->fd);
    if (replacement->temporary[0])
        unlink(replacement->temporary);
}

int replacement_write(const Replacement *replacement, const struct iovec *buffers, size_t n_buffers) {
    return write_buffers(replacement->fd, buffers, n_buffers)
               ? 0
               : fail_errno("cannot write %s", replacement->path);
}

int file_replace(const char *path, const struct iovec *buffers, size_t n_buffers) {
    Replacement replacement;
    int r = replacement_open(&replacement, path);

    if (r == 0)
        r = replacement_write(&replacement, buffers, n_buffers);
    if (r == 0)
        r = replacement_commit(&replacement);
    replacement_close(&replacement);
    return r;
}
