#include "client/ctl/trace/recorder.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "client/ctl/trace/trace_file.h"

static pid_t parent_of(pid_t pid) {
    char path[32], line[512];

    snprintf(path, sizeof(path), "/proc/%d/stat", (int)pid);

    FILE *file = fopen(path, "re");
    if (!file)
        return 0;

    /* The line starts with "pid (name) S ppid". */
    const char *after_name = fgets(line, sizeof(line), file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return after_name && strlen(after_name) > strlen(") S ")
               ? (pid_t)strtol(after_name + strlen(") S "), NULL, 10)
               : 0;
}

static bool descends_from(pid_t pid, pid_t ancestor) {
    while (pid > 1 && pid != ancestor)
        pid = parent_of(pid);
    return pid == ancestor;
}

static int write_header(Recorder *recorder, const Wire__Profile *model, size_t top_k) {
    size_t n_experts = 0;
    bool distinct = true;

    recorder->n_groups = model->n_groups;
    recorder->layers = calloc(model->n_groups + 1, sizeof(uint32_t));
    if (!recorder->layers)
        return fail_no_memory();
    for (size_t g = 0; g < model->n_groups; g++) {
        n_experts = MAX(n_experts, model->groups[g]->n_hits);
        distinct &= !g || model->groups[g]->layer > model->groups[g - 1]->layer;
    }
    /* If some layer has two groups, the trace numbers groups instead of layers. */
    for (uint32_t g = 0; g < model->n_groups; g++)
        recorder->layers[g] = distinct ? model->groups[g]->layer : g;

    fputs(TRACE_FIRST_LINE "\n# model=", recorder->to);
    for (const char *c = model->name; *c; c++)
        fputc(*c == ' ' ? '_' : *c, recorder->to);
    fprintf(recorder->to, " layers=%zu experts=%zu top_k=%zu\n", model->n_groups, n_experts, top_k);
    return 0;
}

/* Writes the header. It asks for the model on a new connection, because the subscribed one may have routing
 * messages queued in front of the answer. */
static int begin(Recorder *recorder, const Wire__Routed *routed) {
    Wire__GetUsage question = WIRE__GET_USAGE__INIT;
    Wire__ToClient *answer = NULL;
    Remote remote;
    int r = remote_open(&remote);

    question.model = routed->model;
    if (r == 0)
        r = remote_ask(&remote, TO_DAEMON(GET_USAGE, get_usage, &question), WIRE__TO_CLIENT__BODY_USAGE,
                       &answer);
    if (r == 0)
        r = answer->usage->profile ? write_header(recorder, answer->usage->profile, routed->n_experts)
                                   : fail(EPROTO, "the daemon sent no profile");
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return r;
}

int recorder_take(Recorder *recorder, const Wire__Routed *routed) {
    if (!recorder->client && (!recorder->ancestor || descends_from((pid_t)routed->pid, recorder->ancestor))) {
        recorder->client = routed->client;
        recorder->model = routed->model;
        /* The recording may have begun in the middle of a token, which is then left out like a batch. */
        recorder->in_batch = true;
    }
    if (routed->client != recorder->client || routed->model != recorder->model)
        return 0;

    /* A pass counts as a batch by its first layer, because a prompt's last layer routes only the tokens whose
     * logits are wanted, which is often one. */
    if (routed->group <= recorder->last_group) {
        recorder->in_batch = routed->n_tokens > 1;
        recorder->full = recorder->most_tokens && recorder->n_tokens == recorder->most_tokens;
        recorder->n_tokens += !recorder->in_batch && !recorder->full;
    }
    recorder->last_group = routed->group;
    if (recorder->full || recorder->in_batch || routed->n_tokens > 1)
        return 0;

    int r = recorder->layers ? 0 : begin(recorder, routed);
    if (r < 0 || !recorder->layers || routed->group >= recorder->n_groups)
        return r;
    fprintf(recorder->to, "%" PRIu64 " %u", recorder->n_tokens - 1, recorder->layers[routed->group]);
    for (size_t i = 0; i < routed->n_experts; i++)
        fprintf(recorder->to, " %u", routed->experts[i]);
    fputc('\n', recorder->to);
    return 0;
}

void recorder_deinit(Recorder *recorder) {
    free(recorder->layers);
}
