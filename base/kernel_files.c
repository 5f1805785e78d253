#include "base/kernel_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/text.h"

static _Thread_local bool lacked_descriptors;

int kernel_file_open(const char *directory, const char *name) {
    char path[PATH_MAX];

    if (!name || snprintf(path, sizeof(path), "%s/%s", directory, name) >= (int)sizeof(path))
        return -1;

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    lacked_descriptors |= fd < 0 && (errno == EMFILE || errno == ENFILE);
    return fd;
}

bool kernel_files_lacked_descriptors(void) {
    bool lacked = lacked_descriptors;

    lacked_descriptors = false;
    return lacked;
}

const char *kernel_file_reread(int fd, KernelFile *ret) {
    ssize_t n = fd < 0 ? 0 : pread(fd, ret->text, sizeof(ret->text) - 1, 0);

    ret->text[MAX(n, 0)] = '\0';
    return ret->text;
}

const char *kernel_file_read(const char *directory, const char *name, KernelFile *ret) {
    int fd = kernel_file_open(directory, name);

    kernel_file_reread(fd, ret);
    if (fd >= 0)
        close(fd);
    return ret->text;
}

uint64_t kernel_file_number(const char *text, const char *key, uint64_t otherwise) {
    const char *at = strstr(text, key);
    char *end;

    while (at && at != text && at[-1] != '\n')
        at = strstr(at + 1, key);
    if (!at)
        return otherwise;

    uint64_t number = strtoull(at + strlen(key), &end, 10);
    return end == at + strlen(key) ? otherwise : number;
}

/* A line is NUMBER:CONTROLLERS:PATH. Version 2 lists none, and has those that no other line lists. */
const char *cgroup_path_in(const char *text, const char *controller, int *ret_version) {
    const char *unified = NULL;

    for (const char *name = strchr(text, ':'), *end; name && (end = strchr(++name, ':'));
         name = strchr(strchrnul(end, '\n'), ':')) {
        unified = name == end ? end + 1 : unified;
        for (size_t length; name < end; name += length + 1) {
            length = strcspn(name, ",:");
            *ret_version = 1;
            if (length == strlen(controller) && text_starts_with(name, controller))
                return end + 1;
        }
    }
    *ret_version = 2;
    return unified;
}

static void enter_mount(Ancestry *ancestry, const char *root, const char *controller) {
    bool has_own = ancestry->version == 1;

    ancestry->path = ancestry->directory + snprintf(ancestry->directory, PATH_MAX, "%s/sys/fs/cgroup%s%s",
                                                    root, has_own ? "/" : "", has_own ? controller : "");
}

/* If /proc hides the cgroup, the mount point is the best guess, since a container finds its own there. */
static bool guess_mount(Ancestry *ancestry, const char *root, const char *controller) {
    char name[32];
    KernelFile contents;

    snprintf(name, sizeof(name), "%s.stat", controller);
    for (ancestry->version = 1; ancestry->version <= 2; ancestry->version++) {
        enter_mount(ancestry, root, controller);
        if (*kernel_file_read(ancestry->directory, name, &contents))
            return true;
    }
    return false;
}

bool ancestry_begin(Ancestry *ancestry, const char *root, const char *controller) {
    KernelFile cgroups;

    if (!*kernel_file_read(root, "proc/self/cgroup", &cgroups))
        return guess_mount(ancestry, root, controller);

    const char *path = cgroup_path_in(cgroups.text, controller, &ancestry->version);
    if (!path)
        return false;
    enter_mount(ancestry, root, controller);
    path += text_starts_with(path, "/\n");
    snprintf(ancestry->path, (size_t)(ancestry->directory + PATH_MAX - ancestry->path), "%.*s",
             (int)strcspn(path, "\n"), path);
    return true;
}

bool ancestry_step(Ancestry *ancestry) {
    char *slash = strrchr(ancestry->path, '/');

    if (slash)
        *slash = '\0';
    return slash;
}
