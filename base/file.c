#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

/* So much of a file shows what kind it is. */
#define START_BYTES (4 * KIB)

int file_open_regular(const char *path, size_t *ret_size) {
    /* O_NONBLOCK, or a FIFO would hang the open. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY), r = fd;
    struct stat status = {0};

    if (fd < 0)
        return fail_errno("cannot open %s", path);
    if (fstat(fd, &status) < 0)
        r = fail_errno("cannot inspect %s", path);
    else if (!S_ISREG(status.st_mode))
        r = fail(EINVAL, "%s is %s", path, S_ISDIR(status.st_mode) ? "a directory" : "not a regular file");
    if (r < 0)
        close(fd);
    *ret_size = (size_t)status.st_size;
    return r;
}

/* Bytes that are followed by a zero. */
typedef struct {
    char *bytes;
    size_t size, capacity;
} Contents;

/* Reads on until the file ends or `most` bytes have been exceeded. */
static int read_past(int fd, const char *name, size_t most, Contents *contents) {
    for (ssize_t n = 1; n > 0 && contents->size <= most;) {
        if (!RESERVE(contents->bytes, contents->capacity, contents->size + 64 * KIB))
            return fail_no_memory();
        n = read(fd, contents->bytes + contents->size,
                 MIN(contents->capacity - 1, most + 1) - contents->size);
        if (n < 0)
            return fail_errno("cannot read %s", name);
        contents->size += (size_t)n;
        contents->bytes[contents->size] = '\0';
    }
    return 0;
}

static int read_to_end(int fd, const char *name, size_t limit, Contents *contents) {
    int r = read_past(fd, name, limit, contents);

    return r == 0 && contents->size > limit ? fail(EFBIG, "%s is too large", name) : r;
}

int file_read_whole(const char *path, size_t limit, char **ret, size_t *ret_size) {
    size_t size = 0;
    int fd = file_open_regular(path, &size);

    if (fd < 0)
        return fd;

    Contents contents = {0};
    int r = size > limit ? fail(EFBIG, "%s is too large", path) : read_to_end(fd, path, limit, &contents);
    close(fd);
    if (r < 0) {
        free(contents.bytes);
        return r;
    }
    *ret = contents.bytes;
    *ret_size = contents.size;
    return r;
}

static bool is_utf16(const char *bytes) {
    return text_starts_with(bytes, "\xFF\xFE") || text_starts_with(bytes, "\xFE\xFF");
}

/* Converts as much as is valid. `text` has room for twice `size` and a zero. Returns whether that was all. */
static bool convert_utf16(char *bytes, size_t size, char *text) {
    size_t room = 2 * size;
    char *end = text;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool opened = (intptr_t)converter != -1;
    bool converted = opened && iconv(converter, &bytes, &size, &end, &room) != (size_t)-1;

    if (opened)
        iconv_close(converter);
    *end = '\0';
    return converted && strlen(text) == (size_t)(end - text);
}

static const char *skip_utf8_mark(const char *text) {
    static const char mark[] = "\xEF\xBB\xBF";

    return text + (text_starts_with(text, mark) ? strlen(mark) : 0);
}

/* Reads the first bytes into `contents`. Returns 1 if they are text that `is_of_kind` accepts. */
static int starts_well(int fd, const char *name, bool (*is_of_kind)(char *start), Contents *contents) {
    char text[2 * START_BYTES + 3];
    int r = read_past(fd, name, START_BYTES, contents);

    if (r < 0)
        return r;
    if (is_utf16(contents->bytes))
        convert_utf16(contents->bytes, contents->size, text);
    else
        snprintf(text, sizeof(text), "%s", skip_utf8_mark(contents->bytes));
    return !is_of_kind || is_of_kind(text);
}

int fd_read_text(int fd, const char *name, size_t limit, bool (*is_of_kind)(char *start), char **ret) {
    Contents contents = {0};
    char *text = NULL;
    int r = starts_well(fd, name, is_of_kind, &contents);
    bool is_whole = r > 0;

    if (is_whole)
        r = read_to_end(fd, name, limit, &contents);
    if (r == 0 && is_utf16(contents.bytes)) {
        text = malloc(2 * contents.size + 1);
        if (text && !convert_utf16(contents.bytes, contents.size, text) && is_whole) {
            free(text);
            text = NULL;
        }
    } else if (r == 0 && strlen(contents.bytes) == contents.size) {
        text = strdup(skip_utf8_mark(contents.bytes));
    }
    free(contents.bytes);
    *ret = text;
    return r < 0 || text ? r : fail(EILSEQ, "%s is not a text file", name);
}

int file_starts_like(const char *path, bool (*is_of_kind)(char *start)) {
    Contents contents = {0};
    size_t size = 0;
    int fd = file_open_regular(path, &size), r = fd < 0 ? fd : starts_well(fd, path, is_of_kind, &contents);

    if (fd >= 0)
        close(fd);
    free(contents.bytes);
    return r;
}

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

bool path_of_user(const char *variable, const char *in_home, const char *name, char ret[PATH_MAX]) {
    const char *base = getenv(variable), *home = getenv("HOME");
    struct passwd entry, *user = NULL;
    char strings[4 * KIB];
    struct stat status;

    /* A launcher may have cleared the environment, and the user's limits must hold all the same. */
    if (!base && !home && getpwuid_r(geteuid(), &entry, strings, sizeof(strings), &user) == 0 && user)
        home = user->pw_dir;
    if (base && base[0] == '/')
        snprintf(ret, PATH_MAX, "%s/%s", base, name);
    /* sudo may have kept another user's $HOME. */
    else if (home && home[0] == '/' && stat(home, &status) == 0 && status.st_uid == geteuid())
        snprintf(ret, PATH_MAX, "%s/%s/%s", home, in_home, name);
    else
        return false;
    return true;
}

int directory_make(const char *path) {
    char parent[PATH_MAX];
    struct stat status;

    for (const char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        snprintf(parent, sizeof(parent), "%.*s", (int)(slash - path), path);
        mkdir(parent, 0700);
    }
    if ((mkdir(path, 0700) < 0 && errno != EEXIST) || stat(path, &status) < 0)
        return fail_errno("cannot create %s", path);
    return S_ISDIR(status.st_mode) ? 0 : fail(ENOTDIR, "%s is not a directory", path);
}

int path_make_absolute(const char *path, char ret[PATH_MAX]) {
    char directory[PATH_MAX] = "";

    if (path[0] != '/' && !getcwd(directory, sizeof(directory)))
        return fail_errno("cannot tell where %s is", path);
    if (snprintf(ret, PATH_MAX, "%s%s%s", directory, *directory ? "/" : "", path) >= PATH_MAX)
        return fail(ENAMETOOLONG, "the path of %s is too long", path);
    return 0;
}

void fd_reserve_standard(void) {
    /* open() returns the lowest free number. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/", O_PATH | O_CLOEXEC) < 0)
            return;
}
