#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <limits.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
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
