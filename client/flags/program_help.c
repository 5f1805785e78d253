#include "client/flags/program_help.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/text.h"

#define DEFAULT "default:"

char *program_ask(const char *executable, char **words, int n_words, const char *flag) {
    char *argv[] = {words[0], n_words > 1 ? words[1] : (char *)flag, n_words > 1 ? (char *)flag : NULL, NULL};
    posix_spawn_file_actions_t files;
    char *text = NULL;
    size_t size = 0;
    int ends[2];
    pid_t pid;

    if (pipe2(ends, O_CLOEXEC) < 0)
        return NULL;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    /* Under a router, everything is printed here. */
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);

    bool has_started = posix_spawnp(&pid, executable, &files, NULL, argv, environ) == 0;
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);

    FILE *output = fdopen(ends[0], "r");
    bool has_text = output && getdelim(&text, &size, '\0', output) > 0;
    if (output)
        fclose(output);
    else
        close(ends[0]);
    if (has_started)
        waitpid(pid, NULL, 0);
    if (has_text)
        return text;
    free(text);
    return NULL;
}

/* A flag's entry begins in the first column, with all of its names. Other entries may mention it too. */
static const char *find_entry(const char *help, const char *flag) {
    for (const char *line = help; line && (line = strstr(line, "\n-")); line++)
        for (const char *name = line + 1; *name == '-'; name += strspn(name, ", ")) {
            size_t length = strcspn(name, ", \n");

            if (length == strlen(flag) && strncmp(name, flag, length) == 0)
                return name;
            name += length;
        }
    return NULL;
}

bool help_has_flag(const char *help, const char *flag) {
    return find_entry(help, flag);
}

int64_t help_default(const char *help, const char *flag, int64_t otherwise) {
    const char *entry = find_entry(help, flag), *next = entry ? strstr(entry, "\n-") : NULL;
    const char *value = entry ? strstr(entry, DEFAULT) : NULL;
    char *end;

    if (!value || (next && value > next))
        return otherwise;

    int64_t number = strtoll(value += strlen(DEFAULT), &end, 10);
    return end > value ? number : otherwise;
}

/* A line is like "  CUDA0: its description (24080 MiB, 23500 MiB free)". */
bool devices_next(char **rest, char ret_name[32], uint64_t *ret_bytes) {
    for (char *line; *rest && (line = text_next_line(rest));) {
        const char *sizes = strrchr(line, '(');

        *ret_bytes = sizes && text_ends_with(sizes, " MiB free)") ? strtoull(sizes + 1, NULL, 10) * MIB : 0;
        if (*ret_bytes && sscanf(line, "%31[^:]", ret_name) == 1)
            return true;
    }
    return false;
}
