#include "client/ctl/model/remote_model.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/output/console.h"
#include "client/ctl/remote/remote.h"
#include "proto/bounds.h"
#include "proto/messages.h"
#include "proto/stored.h"

static int open_by_name(RemoteModel *model, const char *name) {
    Wire__ToClient *answer = NULL;
    int r = remote_open_with_stats(&model->remote, &answer);

    if (r == 0)
        r = stats_find_named(answer->stats, name, &model->id);
    if (r == 0)
        model->is_running = stats_find_model(answer->stats, model->id)->clients;
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

static int open_in_daemon(RemoteModel *model, bool may_launch) {
    expertd_model *opened = NULL;
    bool started = false;
    int r =
        may_launch ? autostart_or_connect(&model->remote, 0, &started) : remote_open_first(&model->remote);

    if (started)
        say("started a daemon for this user; `expertctl stop` ends it");
    if (r == 0)
        r = expertd_connect(NULL, EXPERTD_PASSIVE, &model->client);
    if (r == 0)
        r = expertd_open(model->client, model->file.catalog, &opened);
    model->id = expertd_model_id(opened);
    model->is_running = r == 0;
    return r;
}

static int open_file(RemoteModel *model, const char *name, ModelAccess kind) {
    char path[PATH_MAX];
    int r = checkpoint_find(name, path);

    if (r == 0)
        r = checkpoint_open(&model->file, path);
    /* Symbolic links are not resolved: shards are found by name, and a download cache's links lead to blobs
     * with other names. */
    if (r == 0)
        r = path_make_absolute(path, model->path);
    if (r < 0 || (r = open_in_daemon(model, kind >= ACCESS_FILE_HERE)) != -EPERM || kind == ACCESS_FILE_HERE)
        return r;
    if (kind == ACCESS_FILE)
        say(OWN_DAEMON_NOTICE, error_text());
    expertd_disconnect(model->client);
    model->client = NULL;
    remote_close(&model->remote);
    remote_choose_own_daemon();
    return open_in_daemon(model, kind == ACCESS_FILE);
}

static void remote_model_init(RemoteModel *model) {
    *model = (RemoteModel){0};
    channel_init(&model->remote.channel, -1);
}

/* The file is better than the name, since the daemon can then read without any other client. But an engine
 * may have listed its slices in a way of its own, which only the name reaches. */
static int open_file_or_name(RemoteModel *model, const char *name, ModelAccess kind) {
    RemoteModel named;

    remote_model_init(&named);

    int found =
        kind != ACCESS_FILE_IF_DAEMON && checkpoint_is_name(name) ? open_by_name(&named, name) : -ENOENT;
    bool tries_file = kind != ACCESS_FILE_OR_NAME || found == -ENOENT;
    int r = tries_file ? open_file(model, name, kind) : found;

    if (found == 0 && (!tries_file || r < 0 || (named.is_running && model->id != named.id))) {
        remote_model_close(model);
        *model = named;
        return 0;
    }
    remote_model_close(&named);
    return r;
}

int remote_model_open(RemoteModel *model, const char *name, ModelAccess kind) {
    remote_model_init(model);

    int r = open_file_or_name(model, name, kind);
    if (r == 0)
        r = remote_usage(&model->remote, model->id, !model->file.catalog, &model->answer);
    if (r == 0)
        model->profile = model->answer->usage->profile;
    return r;
}

void remote_model_close(RemoteModel *model) {
    wire__to_client__free_unpacked(model->answer, NULL);
    expertd_disconnect(model->client);
    checkpoint_close(&model->file);
    remote_close(&model->remote);
}

/* Returns 1 when the reads and the save have finished, and 0 while they go on. */
static int check_progress(RemoteModel *model, bool awaits_reads, bool saved, uint64_t *ret_pending) {
    Wire__ToClient *answer = NULL;
    int r = remote_stats(&model->remote, &answer);

    if (r < 0)
        return r;

    const Wire__ModelStats *seen = stats_find_model(answer->stats, model->id);
    /* The daemon reads through a client's descriptors. */
    *ret_pending = seen && awaits_reads && seen->clients ? seen->pending_bytes : 0;
    r = !*ret_pending && !(saved && seen && seen->saving);
    if (r && seen && awaits_reads && seen->failed_reads > model->answer->usage->failed_reads)
        r = fail(EIO, "some of %s could not be read; see the daemon's log", seen->name);
    else if (r && saved && seen && *seen->save_error)
        r = fail(EIO, "done, but it will not survive a restart: %s", seen->save_error);
    else if (r && saved && awaits_reads && !*answer->stats->state_dir)
        say("this will not survive a restart, as the daemon has no --state-dir");
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

int remote_model_wait(RemoteModel *model, const char *activity, uint64_t bytes, bool saved) {
    uint64_t pending = 0;
    int r;

    for (uint64_t pause = 0; (r = check_progress(model, bytes, saved, &pending)) == 0; remote_pause(&pause))
        progress_draw(activity, bytes - MIN(bytes, pending), bytes);
    progress_clear();
    return MIN(r, 0);
}

int remote_model_require_reads(const RemoteModel *model) {
    return model->is_running
               ? 0
               : fail(ENOTCONN, "%s can be read only while its engine has it open; start that first",
                      model->profile->name);
}

uint64_t remote_model_expert_bytes(const RemoteModel *model, uint32_t expert) {
    const expertd_catalog *catalog = model->file.catalog;
    uint32_t group = 0;

    if (!catalog)
        return model->answer->usage->sizes[expert];
    while (group < expertd_catalog_n_groups(catalog) && expert >= expertd_catalog_n_experts(catalog, group))
        expert -= expertd_catalog_n_experts(catalog, group++);
    return checkpoint_expert_bytes(&model->file, group, expert);
}

int remote_model_count_resident(RemoteModel *model, const uint32_t *experts, size_t n_experts,
                                Wire__Done *ret) {
    Wire__ToClient *answer = NULL;
    int r = remote_usage(&model->remote, model->id, false, &answer);

    for (size_t i = 0; r == 0 && i < n_experts; i++) {
        const ProtobufCBinaryData *residence = &answer->usage->residence;

        if (experts[i] >= residence->len || residence->data[experts[i]] < RESIDENCE_RESIDENT)
            continue;
        ret->experts++;
        ret->bytes += remote_model_expert_bytes(model, experts[i]);
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

int remote_model_read_profile(const RemoteModel *model, const char *path, Wire__Profile **ret) {
    ProtobufCMessage *message = NULL;
    int r = stored_read(&stored_profile, path, &message);

    if (r < 0)
        return r;

    Wire__Profile *profile = (Wire__Profile *)message;
    const Wire__Profile *own = model->profile;
    bool fits = strcmp(profile->fingerprint, own->fingerprint) == 0 && profile->n_groups == own->n_groups;
    for (size_t g = 0; fits && g < own->n_groups; g++)
        fits = profile->groups[g]->n_hits == own->groups[g]->n_hits &&
               profile->groups[g]->n_misses == own->groups[g]->n_hits;
    if (fits) {
        *ret = profile;
        return 0;
    }
    r = fail(EINVAL, "%s is a profile of %s (%.8s), not of %s (%.8s)", path, profile->name,
             profile->fingerprint, own->name, own->fingerprint);
    wire__profile__free_unpacked(profile, NULL);
    return r;
}
