#include "client/ctl/remote/remote.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/size.h"
#include "base/text.h"
#include "client/formats/model_stores.h"
#include "proto/address.h"

/* It is the shorter, since every `run` waits for it before it goes on without the daemon. */
#define GREETING_TIMEOUT (3 * SECOND)
/* A progress bar still looks smooth. */
#define LONGEST_PAUSE (100 * MILLISECOND)

static void note_welcome(Remote *remote, const Wire__Welcome *welcome) {
    struct ucred peer = {0};
    socklen_t size = sizeof(peer);

    getsockopt(remote->channel.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    remote->pid = peer.pid;
    remote->arena_limit = welcome->target_bytes;
    remote->min_bytes = welcome->min_bytes;
    remote->is_turned_away = welcome->turned_away;
    remote->has_clients = welcome->has_clients;
    remote->limit_is_auto = welcome->auto_size;
    remote->is_automatic = welcome->automatic;
}

int remote_open_first(Remote *remote) {
    Wire__ToClient *answer = NULL;

    *remote = (Remote){0};

    int r = exchange_begin(&remote->channel, NULL, ROLE_OBSERVER);

    if (r == 0)
        r = exchange_receive(&remote->channel, now_ns() + GREETING_TIMEOUT, WIRE__TO_CLIENT__BODY_WELCOME,
                             &answer);
    if (r == 0) {
        note_welcome(remote, answer->welcome);
        r = exchange_check_version(answer->welcome);
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

bool remote_has_own_daemon(void) {
    int probe = address_connect(address_of_user_daemon().text);

    if (probe >= 0)
        close(probe);
    return probe >= 0;
}

void remote_choose_own_daemon(void) {
    setenv("EXPERTD_SOCKET", address_of_user_daemon().text, true);
}

int remote_open(Remote *remote) {
    int r = remote_open_first(remote);

    if (r < 0 || !remote->is_turned_away || remote->has_clients || !remote_has_own_daemon())
        return r;
    remote_close(remote);
    remote_choose_own_daemon();
    return remote_open_first(remote);
}

void remote_close(Remote *remote) {
    channel_deinit(&remote->channel);
}

int remote_ask(Remote *remote, const Wire__ToDaemon *question, Wire__ToClient__BodyCase kind,
               Wire__ToClient **ret) {
    int r = channel_queue(&remote->channel, &question->base);

    return r < 0 ? r : exchange_receive(&remote->channel, now_ns() + REMOTE_TIMEOUT, kind, ret);
}

int remote_tell(Remote *remote, const Wire__ToDaemon *order) {
    Wire__ToClient *answer = NULL;
    int r = remote_ask(remote, order, WIRE__TO_CLIENT__BODY_DONE, &answer);

    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

int remote_stats(Remote *remote, Wire__ToClient **ret) {
    Wire__GetStats question = WIRE__GET_STATS__INIT;

    return remote_ask(remote, TO_DAEMON(GET_STATS, get_stats, &question), WIRE__TO_CLIENT__BODY_STATS, ret);
}

int remote_open_with_stats(Remote *remote, Wire__ToClient **ret) {
    int r = remote_open(remote);

    return r < 0 ? r : remote_stats(remote, ret);
}

void remote_pause(uint64_t *pause) {
    *pause = MIN(MAX(2 * *pause, MILLISECOND), LONGEST_PAUSE);
    usleep((useconds_t)(*pause / MICROSECOND));
}

int remote_usage(Remote *remote, uint64_t model, bool with_sizes, Wire__ToClient **ret) {
    Wire__GetUsage question = WIRE__GET_USAGE__INIT;

    question.model = model;
    question.with_sizes = with_sizes;

    int r = remote_ask(remote, TO_DAEMON(GET_USAGE, get_usage, &question), WIRE__TO_CLIENT__BODY_USAGE, ret);
    return r == 0 && !(*ret)->usage->profile ? fail(EPROTO, "the daemon sent no profile") : r;
}

int remote_resize(Remote *remote, uint64_t arena_limit) {
    Wire__Resize message = WIRE__RESIZE__INIT;
    Wire__ToClient *answer = NULL;

    message.auto_size = arena_limit == ARENA_AUTO;
    message.arena_bytes = message.auto_size ? 0 : arena_limit;

    int r = remote_ask(remote, TO_DAEMON(RESIZE, resize, &message), WIRE__TO_CLIENT__BODY_DONE, &answer);
    if (r == 0) {
        remote->arena_limit = answer->done->bytes;
        remote->limit_is_auto = message.auto_size;
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

const Wire__ModelStats *stats_find_model(const Wire__Stats *stats, uint64_t id) {
    for (size_t i = 0; i < stats->n_models; i++)
        if (stats->models[i]->id == id)
            return stats->models[i];
    return NULL;
}

bool model_is_called(const char *name, uint64_t id, const char *wanted) {
    char number[24];

    snprintf(number, sizeof(number), "%" PRIu64, id);
    return text_is_shown_as(wanted, name) || strcmp(wanted, number) == 0;
}

int stats_find_named(const Wire__Stats *stats, const char *name, uint64_t *ret_id) {
    size_t n_found = 0;

    for (size_t i = 0; i < stats->n_models; i++)
        if (model_is_called(stats->models[i]->name, stats->models[i]->id, name)) {
            *ret_id = stats->models[i]->id;
            n_found++;
        }
    if (n_found > 1)
        return fail(ENOTUNIQ, "several models are called %s; give a path, or an id from `expertctl models`",
                    name);
    return n_found ? 0 : fail(ENOENT, "%s is neither a file nor a model that the daemon has", name);
}

const char *absent_pins_name(const Wire__AbsentPins *pins) {
    const char *file = path_last_component(pins->path);

    /* A shard's name is its model's with a suffix. */
    bool is_shard = text_starts_with(file, pins->name) && file[strlen(pins->name)] == '-';
    return !*file || is_shard || stores_is_blob(file) ? pins->name : file;
}

static bool stat_folder_of(const char *path, struct stat *ret) {
    char folder[PATH_MAX];

    snprintf(folder, sizeof(folder), "%.*s", (int)(path_last_component(path) - path), path);
    return stat(folder, ret) == 0;
}

/* The file may be gone, so two spellings of its path are compared by their folders. */
static bool is_same_path(const char *a, const char *b) {
    struct stat of_a, of_b;

    return strcmp(a, b) == 0 ||
           (strcmp(path_last_component(a), path_last_component(b)) == 0 && stat_folder_of(a, &of_a) &&
            stat_folder_of(b, &of_b) && of_a.st_dev == of_b.st_dev && of_a.st_ino == of_b.st_ino);
}

static const Wire__AbsentPins *find_by_path(const Wire__Stats *stats, const char *model) {
    const Wire__AbsentPins *found = NULL;
    char path[PATH_MAX];

    if (path_make_absolute(model, path) < 0)
        return NULL;
    for (size_t i = 0; i < stats->n_absent_pins; i++) {
        const Wire__AbsentPins *pins = stats->absent_pins[i];

        /* Users may have spelt one path differently, and each must be able to name their own pins. */
        if (strcmp(pins->path, path) == 0)
            return pins;
        if (!found && (is_same_path(pins->path, path) || text_is_shown_as(pins->path, path)))
            found = pins;
    }
    return found;
}

int absent_pins_find(const Wire__Stats *stats, const char *model, const Wire__AbsentPins **ret) {
    const Wire__AbsentPins *found = NULL;

    if ((*ret = find_by_path(stats, model)))
        return 0;
    for (size_t i = 0; i < stats->n_absent_pins; i++) {
        const Wire__AbsentPins *pins = stats->absent_pins[i];

        if (!text_is_shown_as(absent_pins_name(pins), model) && strcmp(pins->fingerprint, model) != 0)
            continue;
        if (found && strcmp(found->path, pins->path) != 0)
            return fail(ENOTUNIQ, "several pinned models are called %s; give a path from `expertctl models`",
                        model);
        found = pins;
    }
    *ret = found;
    return 0;
}

int absent_pins_remove(Remote *remote, const Wire__AbsentPins *pins, Wire__ToClient **ret) {
    Wire__Pin message = WIRE__PIN__INIT;

    message.remove = true;
    message.path = *pins->path ? pins->path : pins->fingerprint;
    return remote_ask(remote, TO_DAEMON(PIN, pin, &message), WIRE__TO_CLIENT__BODY_DONE, ret);
}
