#include "client/ctl/launch/program.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "client/ctl/launch/installation.h"

typedef enum { KIND_MISSING, KIND_SCRIPT, KIND_STATIC, KIND_PRIVILEGED, KIND_DYNAMIC } ProgramKind;

bool program_find(const char *program, char ret[PATH_MAX]) {
    const char *folders = strchr(program, '/') ? NULL : getenv("PATH");

    if (!folders)
        return snprintf(ret, PATH_MAX, "%s", program) < PATH_MAX && strchr(program, '/');
    for (const char *folder = folders; *folder; folder += strspn(folder, ":")) {
        int length = (int)strcspn(folder, ":");

        if (snprintf(ret, PATH_MAX, "%.*s/%s", length, folder, program) < PATH_MAX && access(ret, X_OK) == 0)
            return true;
        folder += length;
    }
    return false;
}

static int open_program(const char *program) {
    char path[PATH_MAX];
    size_t size;

    return program_find(program, path) ? file_open_regular(path, &size) : -ENOENT;
}

bool program_is_wrapper(const char *program, WrapperTrailer *ret) {
    int fd = open_program(program);
    bool is_wrapper = fd >= 0 && wrapper_read_trailer(fd, ret);

    if (fd >= 0)
        close(fd);
    return is_wrapper;
}

ProgramPath program_unwrapped(const char *program) {
    char found[PATH_MAX], real[PATH_MAX];
    bool is_wrapper = program_is_wrapper(program, &(WrapperTrailer){0}) && program_find(program, found) &&
                      realpath(found, real);
    ProgramPath path;

    snprintf(path.text, sizeof(path.text), "%s%s", is_wrapper ? real : program,
             is_wrapper ? WRAPPED_SUFFIX : "");
    return path;
}

static bool gains_privileges(int fd) {
    struct stat status;

    return fstat(fd, &status) == 0 && (((status.st_mode & S_ISUID) && status.st_uid != getuid()) ||
                                       ((status.st_mode & S_ISGID) && status.st_gid != getgid()) ||
                                       (getuid() != 0 && fgetxattr(fd, "security.capability", NULL, 0) > 0));
}

static ProgramKind kind_of(const char *program) {
    int fd = open_program(program);
    ProgramKind kind = KIND_SCRIPT;
    ElfW(Ehdr) header;
    ElfW(Phdr) segment;

    if (fd < 0)
        return KIND_MISSING;
    if (pread(fd, &header, sizeof(header), 0) == sizeof(header) &&
        memcmp(header.e_ident, ELFMAG, SELFMAG) == 0) {
        kind = KIND_STATIC;
        for (size_t i = 0; i < header.e_phnum; i++)
            if (pread(fd, &segment, sizeof(segment), (off_t)(header.e_phoff + i * sizeof(segment))) ==
                    sizeof(segment) &&
                segment.p_type == PT_INTERP)
                kind = gains_privileges(fd) ? KIND_PRIVILEGED : KIND_DYNAMIC;
    }
    close(fd);
    return kind;
}

int program_check_preloading(const char *program) {
    switch (kind_of(program)) {
    case KIND_STATIC:
        return fail(ENOTSUP, "it is linked statically, libc included; use a build with BUILD_SHARED_LIBS=ON");
    case KIND_PRIVILEGED:
        return fail(ENOTSUP,
                    "it gains privileges, so no library can be preloaded into it; run a copy that is not "
                    "setuid and has no capabilities");
    default:
        return 0;
    }
}

bool program_is_binary(const char *program) {
    return kind_of(program) > KIND_SCRIPT;
}

/* If the library does not get in after all, the program only prints its version. */
static int run_probe(const char *program) {
    char *argv[] = {(char *)program, "--version", NULL};
    posix_spawn_file_actions_t files;
    pid_t pid;

    posix_spawn_file_actions_init(&files);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);

    int r = posix_spawnp(&pid, program_unwrapped(program).text, &files, NULL, argv, environ);
    posix_spawn_file_actions_destroy(&files);
    if (r != 0)
        return fail(r, "cannot run %s: %s", program, strerror(r));
    waitpid(pid, NULL, 0);
    return 0;
}

int program_probe(const char *program, bool is_llama, BuildReport *ret) {
    ProgramKind kind = kind_of(program);
    RunStats *run_stats = NULL;

    *ret = (BuildReport){.verdict = BUILD_ABSENT};
    if (kind == KIND_MISSING)
        return fail(ENOENT, "there is no program %s", program);
    if (kind == KIND_SCRIPT)
        return 0;
    if (program_check_preloading(program) < 0) {
        ret->verdict = is_llama ? BUILD_UNPAGEABLE : BUILD_ABSENT;
        snprintf(ret->reason, sizeof(ret->reason), "%s", error_text());
        return 0;
    }

    int r = run_stats_create(&run_stats);
    if (r == 0)
        r = installation_set_preload();
    if (r < 0)
        return r;
    run_stats->is_probe = true;
    r = run_probe(program);
    installation_unset_preload();
    *ret = run_stats->build;
    ret->reason[sizeof(ret->reason) - 1] = '\0';
    return r;
}

const char *build_cut_off_remedy(BuildReport *build) {
    char *remedy = strstr(build->reason, "; ");

    if (remedy)
        *remedy = '\0';
    return remedy ? remedy + strlen("; ") : "";
}
