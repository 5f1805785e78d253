/* Stands in a program's place, and has expertctl run it. Its copies outlive expertd, so it needs only
 * libc, and runs the program unpaged if expertctl is gone. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/wrapper.h"

#define STATUS_NOT_FOUND 127

/* It returns only if expertctl cannot be started. */
static void become_expertctl(char *program, int argc, char **argv) {
    WrapperTrailer trailer = {"expertctl"};
    char *own[] = {trailer.expertctl, "run", "--program", program, "--"};
    char **words = calloc(sizeof(own) + (size_t)(argc + 1) * sizeof(char *), 1);
    const char *libraries = getenv("LD_LIBRARY_PATH");
    int fd = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);

    if (words && fd >= 0 && wrapper_read_trailer(fd, &trailer)) {
        memcpy(mempcpy(words, own, sizeof(own)), argv, (size_t)argc * sizeof(char *));
        if (libraries && setenv(HELD_LIBRARY_PATH, libraries, true) == 0)
            unsetenv("LD_LIBRARY_PATH");
        execv(*words, words);
    }
    fprintf(stderr, "expertd: not paging %s: cannot run %.4095s: %s; to unwrap it, rename %s back\n", *argv,
            trailer.expertctl, strerror(errno), program);
    if (libraries)
        setenv("LD_LIBRARY_PATH", libraries, true);
    unsetenv(HELD_LIBRARY_PATH);
    free(words);
}

int main(int argc, char **argv) {
    char program[PATH_MAX + sizeof(WRAPPED_SUFFIX)] = "";
    ssize_t length = readlink("/proc/self/exe", program, PATH_MAX);

    if (length < 0) {
        perror("expertd: a wrapped program needs /proc/self/exe");
        return STATUS_NOT_FOUND;
    }
    memcpy(program + length, WRAPPED_SUFFIX, sizeof(WRAPPED_SUFFIX));
    /* With the library it is under an `expertctl run` already, whose options then hold. */
    if (!dlopen("libexpertd-llama.so", RTLD_LAZY | RTLD_NOLOAD))
        become_expertctl(program, argc, argv);
    execv(program, argv);
    fprintf(stderr, "expertd: cannot run %s: %s\n", program, strerror(errno));
    return STATUS_NOT_FOUND;
}
