#include "client/ctl/trace/trace_file.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "proto/bounds.h"

#define SEPARATORS " \t,;"

static int parse_version(const char *line) {
    const char *name = line + strspn(line, "#" SEPARATORS);

    if (line[0] != '#' || strncasecmp(name, "expertd-trace", strlen("expertd-trace")) != 0)
        return fail(EBADMSG, "a trace starts with '" TRACE_FIRST_LINE "'");

    unsigned long version = strtoul(name + strlen("expertd-trace"), NULL, 10);
    return version == 1 ? 0
                        : fail(EPROTONOSUPPORT, "this is a trace of version %lu; only 1 is known", version);
}

bool trace_has_header(char *text) {
    for (const char *line; (line = text_next_line(&text));)
        if (line[strspn(line, SEPARATORS)])
            return parse_version(line) != -EBADMSG;
    return false;
}

static int parse_comment(Trace *trace, const char *line) {
    const char *key = "experts=", *found = NULL;

    /* The last match counts, since the model's name comes first and may contain the key. */
    for (const char *at = line; (at = strcasestr(at, key)); at++)
        found = at;
    if (!found || trace->n_experts)
        return 0;

    unsigned long n = strtoul(found + strlen(key), NULL, 10);
    if (!n || n > MAX_EXPERTS)
        return fail(EBADMSG, "experts= must be from 1 to %d", MAX_EXPERTS);
    trace->n_experts = (uint32_t)n;
    return 0;
}

static int parse_step(Trace *trace, char *line) {
    TraceStep step = {.first = trace->n_uses};
    size_t n_fields = 0;

    if (!trace->n_experts)
        return fail(EBADMSG, "the header's experts= is missing");
    for (char *rest, *end, *field = strtok_r(line, SEPARATORS, &rest); field;
         field = strtok_r(NULL, SEPARATORS, &rest)) {
        unsigned long number = strtoul(field, &end, 10);

        if (!isdigit((unsigned char)*field) || *end || number > UINT32_MAX)
            return fail(EBADMSG, "'%s' is not a whole number", field);
        if (!RESERVE(trace->experts, trace->experts_capacity, trace->n_uses + 1))
            return fail_no_memory();
        if (++n_fields == 2)
            step.group = (uint32_t)number;
        else if (n_fields > 2)
            trace->experts[trace->n_uses++] = (uint32_t)number;
    }
    step.n_experts = (uint32_t)(trace->n_uses - step.first);
    if (!step.n_experts ||
        !indices_are_distinct(trace->experts + step.first, step.n_experts, trace->n_experts))
        return fail(EBADMSG, "expected a token, a layer, and distinct experts below %u", trace->n_experts);
    if (step.group >= MAX_GROUPS)
        return fail(EBADMSG, "layers must be below %d", MAX_GROUPS);
    if (!RESERVE(trace->steps, trace->steps_capacity, trace->n_steps + 1))
        return fail_no_memory();
    trace->steps[trace->n_steps++] = step;
    return 0;
}

static void number_groups(Trace *trace) {
    uint32_t groups[MAX_GROUPS] = {0};

    for (size_t i = 0; i < trace->n_steps; i++)
        groups[trace->steps[i].group] = 1;
    for (size_t layer = 0; layer < MAX_GROUPS; layer++)
        if (groups[layer])
            groups[layer] = trace->n_groups++;
    for (size_t i = 0; i < trace->n_steps; i++)
        trace->steps[i].group = groups[trace->steps[i].group];
}

/* Changes `text`. `name` is for messages. */
static int trace_parse(Trace *trace, char *text, const char *name) {
    bool versioned = false;
    char *line;

    *trace = (Trace){0};
    for (size_t number = 1; (line = text_next_line(&text)); number++) {
        if (!line[strspn(line, SEPARATORS)])
            continue;

        int r = !versioned     ? parse_version(line)
                : *line == '#' ? parse_comment(trace, line)
                               : parse_step(trace, line);
        if (r < 0)
            return fail(-r, "%s:%zu: %s", name, number, error_text());
        versioned = true;
    }
    if (!trace->n_steps)
        return fail(ENODATA, "%s has no routing in it", name);
    number_groups(trace);
    if ((size_t)trace->n_groups * trace->n_experts > MAX_SLICES)
        return fail(E2BIG, "%s has more than %zu experts in all", name, MAX_SLICES);
    return 0;
}

static int read_through_xz(int fd, const char *path, char **ret) {
    posix_spawn_file_actions_t files;
    int ends[2], status = 0;
    pid_t pid;

    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno("cannot read %s", path);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, fd, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);

    int error = posix_spawnp(&pid, "xz", &files, NULL, (char *[]){"xz", "-dqq", NULL}, environ);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);

    int r = error ? fail(error, "cannot run xz for %s: %s", path, strerror(error))
                  : fd_read_text(ends[0], path, GIB, trace_has_header, ret);
    close(ends[0]);
    /* xz dies of SIGPIPE if only the start was wanted. */
    if (!error && waitpid(pid, &status, 0) > 0 && status && WTERMSIG(status) != SIGPIPE && r == 0)
        r = fail(EBADMSG, "%s is not a whole xz file", path);
    return r;
}

int trace_read(Trace *trace, const char *path) {
    int fd =
        strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    char *text = NULL;

    *trace = (Trace){0};
    if (fd < 0)
        return fail_errno("cannot open %s", path);

    int r = text_ends_with(path, ".xz") ? read_through_xz(fd, path, &text)
                                        : fd_read_text(fd, path, GIB, trace_has_header, &text);
    close(fd);
    if (r == 0)
        r = trace_parse(trace, text, path);
    free(text);
    return r;
}

void trace_deinit(Trace *trace) {
    free(trace->steps);
    free(trace->experts);
}
