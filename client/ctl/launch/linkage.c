#include "client/ctl/launch/linkage.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "client/ctl/launch/installation.h"

static int open_program(const char *program) {
    const char *folders = strchr(program, '/') ? NULL : getenv("PATH");
    char path[2 * PATH_MAX];
    size_t size;

    if (!folders)
        return file_open_regular(program, &size);
    for (const char *folder = folders; *folder; folder += strspn(folder, ":")) {
        int length = (int)strcspn(folder, ":");

        snprintf(path, sizeof(path), "%.*s/%s", length, folder, program);
        if (access(path, X_OK) == 0)
            return file_open_regular(path, &size);
        folder += length;
    }
    return -ENOENT;
}

Linkage linkage_of(const char *program) {
    int fd = open_program(program);
    Linkage linkage = LINKAGE_SCRIPT;
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;

    if (fd < 0)
        return LINKAGE_MISSING;
    if (pread(fd, &header, sizeof(header), 0) == sizeof(header) &&
        memcmp(header.e_ident, ELFMAG, SELFMAG) == 0) {
        linkage = LINKAGE_STATIC;
        for (size_t i = 0; i < header.e_phnum; i++)
            if (pread(fd, &segment, sizeof(segment), (off_t)(header.e_phoff + i * sizeof(segment))) ==
                    sizeof(segment) &&
                segment.p_type == PT_INTERP)
                linkage = LINKAGE_DYNAMIC;
    }
    close(fd);
    return linkage;
}

/* Has the dynamic loader resolve the symbols without running the program, as ldd -r does, and print each
 * binding to `output`. */
static int spawn_loader(const char *program, int output, pid_t *ret) {
    static const char *const settings[][2] = {
        {"LD_TRACE_LOADED_OBJECTS", "1"}, {"LD_WARN", "1"}, {"LD_BIND_NOW", "1"}, {"LD_DEBUG", "bindings"}};
    int r = installation_set_preload();

    if (r < 0)
        return r;
    *ret = fork();
    if (*ret != 0)
        return *ret < 0 ? fail_errno("cannot inspect %s", program) : 0;
    for (size_t i = 0; i < N_ELEMENTS(settings); i++)
        setenv(settings[i][0], settings[i][1], true);
    if (dup2(output, STDOUT_FILENO) >= 0 && dup2(output, STDERR_FILENO) >= 0)
        execlp(program, program, NULL);
    _exit(EXIT_FAILURE);
}

int linkage_is_hooked(const char *program) {
    char *line = NULL;
    size_t capacity = 0;
    bool hooked = false;
    int ends[2];
    pid_t pid = 0;

    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno("cannot inspect %s", program);

    int r = spawn_loader(program, ends[1], &pid);
    FILE *account = fdopen(ends[0], "r");
    close(ends[1]);
    /* The loader prints lines like "binding file A [0] to B [0]: normal symbol `NAME'". */
    while (account && getline(&line, &capacity, account) > 0) {
        const char *to = strstr(line, "`ggml_backend_graph_compute_async'") ? strstr(line, "] to ") : NULL;

        hooked |= to && (strstr(to, "libexpertd-llama.so") || strstr(to, "] to /proc/"));
    }
    free(line);
    if (account)
        fclose(account);
    if (pid > 0)
        waitpid(pid, NULL, 0);
    return r < 0 ? r : hooked;
}
