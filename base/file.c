#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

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

static int read_to_end(int fd, const char *name, size_t limit, char **ret, size_t *ret_size) {
    size_t size = 0, capacity = 0;
    char *bytes = NULL;
    int r = 0;

    for (ssize_t n = 1; r == 0 && n > 0; size += (size_t)MAX(n, 0))
        if (size > limit)
            r = fail(EFBIG, "%s is too large", name);
        else if (!RESERVE(bytes, capacity, size + 64 * KIB))
            r = fail_no_memory();
        else if ((n = read(fd, bytes + size, capacity - size - 1)) < 0)
            r = fail_errno("cannot read %s", name);
    if (r < 0) {
        free(bytes);
        return r;
    }
    bytes[size] = '\0';
    *ret = bytes;
    *ret_size = size;
    return 0;
}

int file_read_whole(const char *path, size_t limit, char **ret, size_t *ret_size) {
    size_t size = 0;
    int fd = file_open_regular(path, &size);

    if (fd < 0)
        return fd;

    int r = size > limit ? fail(EFBIG, "%s is too large", path) : read_to_end(fd, path, limit, ret, ret_size);
    close(fd);
    return r;
}

/* NULL if it is not valid. */
static char *from_utf16(char *bytes, size_t size) {
    size_t room = 2 * size;
    char *text = calloc(room + 1, 1), *end = text;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool opened = (intptr_t)converter != -1;
    bool converted = text && opened && iconv(converter, &bytes, &size, &end, &room) != (size_t)-1;

    if (opened)
        iconv_close(converter);
    if (converted && strlen(text) == (size_t)(end - text))
        return text;
    free(text);
    return NULL;
}

int fd_read_text(int fd, const char *name, size_t limit, char **ret) {
    static const char utf8_mark[] = "\xEF\xBB\xBF";
    char *bytes = NULL, *text = NULL;
    size_t size = 0;
    int r = read_to_end(fd, name, limit, &bytes, &size);

    if (r < 0)
        return r;
    if (text_starts_with(bytes, "\xFF\xFE") || text_starts_with(bytes, "\xFE\xFF"))
        text = from_utf16(bytes, size);
    else if (strlen(bytes) == size)
        text = strdup(bytes + (text_starts_with(bytes, utf8_mark) ? strlen(utf8_mark) : 0));
    free(bytes);
    *ret = text;
    return text ? 0 : fail(EILSEQ, "%s is not a text file", name);
}

static bool write_pieces(int fd, const struct iovec *pieces, size_t n_pieces) {
    for (const struct iovec *piece = pieces; piece < pieces + n_pieces; piece++)
        for (size_t done = 0; done < piece->iov_len;) {
            ssize_t n = write(fd, (const char *)piece->iov_base + done, piece->iov_len - done);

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

int file_replace(const char *path, const struct iovec *pieces, size_t n_pieces) {
    char real[PATH_MAX], temporary[PATH_MAX + 32];
    struct stat status;
    bool special = stat(path, &status) == 0 && !S_ISREG(status.st_mode);
    const char *target = realpath(path, real) ? real : path;

    snprintf(temporary, sizeof(temporary), "%s.%" PRIx64 ".tmp", target, now_ns());

    int fd = special ? open(path, O_WRONLY | O_CLOEXEC)
                     : open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool done = fd >= 0 && write_pieces(fd, pieces, n_pieces) &&
                (special || (fsync(fd) == 0 && rename(temporary, target) == 0));
    int r = done ? 0 : fail_errno("cannot write %s", path);

    if (fd >= 0)
        close(fd);
    if (fd >= 0 && !special && !done)
        unlink(temporary);
    if (done && !special)
        sync_directory_of(temporary);
    return r;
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
