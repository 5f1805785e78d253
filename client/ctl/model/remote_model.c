#include "client/ctl/model/remote_model.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "client/ctl/launch/autostart.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/output/console.h"
#include "client/ctl/remote/remote.h"
#include "proto/bounds.h"
#include "proto/stored.h"

#define WHOLLY_RESIDENT 2 /* in a Usage's residence */
#define LONGEST_PAUSE_MICROSECONDS 100000U

static int open_by_name(Target *target, const char *name) {
    Wire__ToClient *answer = NULL;
    int r = remote_open(&target->remote);

    if (r == 0)
        r = remote_stats(&target->remote, &answer);
    if (r == 0)
        r = stats_find_named(answer->stats, name, &target->id);
    if (r == 0)
        target->is_running = stats_find_model(answer->stats, target->id)->clients;
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

static int open_in_daemon(Target *target, bool may_launch) {
    expertd_model *model = NULL;
    bool started = false;
    int r =
        may_launch ? autostart_or_connect(&target->remote, 0, &started) : remote_open_first(&target->remote);

    if (started)
        say("started a daemon for this user; `expertctl stop` ends it");
    if (r == 0)
        r = expertd_connect(NULL, EXPERTD_PASSIVE, &target->client);
    if (r == 0)
        r = expertd_open(target->client, target->file.catalog, &model);
    target->id = expertd_model_id(model);
    target->is_running = r == 0;
    return r;
}

static int open_file(Target *target, const char *name, TargetKind kind) {
    char path[PATH_MAX];
    int r = naming_find_file(name, path);

    if (r == 0)
        r = checkpoint_open(&target->file, path);
    /* Symbolic links are not resolved: shards are found by name, and a download cache's links lead to blobs
     * with other names. */
    if (r == 0)
        r = path_make_absolute(path, target->path);
    if (r < 0 || (r = open_in_daemon(target, kind >= TARGET_FILE_HERE)) != -EPERM || kind == TARGET_FILE_HERE)
        return r;
    if (kind == TARGET_FILE)
        say(OWN_DAEMON_NOTICE, error_text());
    expertd_disconnect(target->client);
    target->client = NULL;
    remote_close(&target->remote);
    remote_choose_own_daemon();
    return open_in_daemon(target, kind == TARGET_FILE);
}

static void target_init(Target *target) {
    *target = (Target){0};
    channel_init(&target->remote.channel, -1);
}

/* The file is better than the name, since the daemon can then read without any other client. But an engine
 * may have listed its slices in a way of its own, which only the name reaches. */
static int open_file_or_name(Target *target, const char *model, TargetKind kind) {
    Target named;

    target_init(&named);

    int found =
        kind != TARGET_FILE_IF_DAEMON && naming_is_name(model) ? open_by_name(&named, model) : -ENOENT;
    bool tries_file = kind != TARGET_FILE_OR_NAME || found == -ENOENT;
    int r = tries_file ? open_file(target, model, kind) : found;

    if (found == 0 && (!tries_file || r < 0 || (named.is_running && target->id != named.id))) {
        target_close(target);
        *target = named;
        return 0;
    }
    target_close(&named);
    return r;
}

int target_open(Target *target, const char *model, TargetKind kind) {
    target_init(target);

    int r = open_file_or_name(target, model, kind);
    if (r == 0)
        r = remote_usage(&target->remote, target->id, !target->file.catalog, &target->answer);
    if (r == 0)
        target->profile = target->answer->usage->profile;
    return r;
}

void target_close(Target *target) {
    wire__to_client__free_unpacked(target->answer, NULL);
    expertd_disconnect(target->client);
    checkpoint_close(&target->file);
    remote_close(&target->remote);
}

/* Returns 1 when the reads and the save have finished, and 0 while they go on. */
static int check_progress(Target *target, bool awaits_reads, bool saved, uint64_t *ret_pending) {
    Wire__ToClient *answer = NULL;
    int r = remote_stats(&target->remote, &answer);

    if (r < 0)
        return r;

    const Wire__ModelStats *model = stats_find_model(answer->stats, target->id);
    /* The daemon reads through a client's descriptors. */
    *ret_pending = model && awaits_reads && model->clients ? model->pending_bytes : 0;
    r = !*ret_pending && !(saved && model && model->saving);
    if (r && model && awaits_reads && model->failed_reads > target->answer->usage->failed_reads)
        r = fail(EIO, "some of %s could not be read; see the daemon's log", model->name);
    else if (r && saved && model && *model->save_error)
        r = fail(EIO, "done, but it will not survive a restart: %s", model->save_error);
    else if (r && saved && awaits_reads && !*answer->stats->state_dir)
        say("this will not survive a restart, as the daemon has no --state-dir");
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

int target_settle(Target *target, const char *activity, uint64_t bytes, bool saved) {
    uint64_t pending = 0;
    int r;

    for (unsigned pause = 1000; (r = check_progress(target, bytes, saved, &pending)) == 0;
         pause = MIN(2 * pause, LONGEST_PAUSE_MICROSECONDS)) {
        progress_draw(activity, bytes - MIN(bytes, pending), bytes);
        usleep(pause);
    }
    progress_clear();
    return MIN(r, 0);
}

int target_require_reads(const Target *target) {
    return target->is_running
               ? 0
               : fail(ENOTCONN, "%s can be read only while its engine has it open; start that first",
                      target->profile->name);
}

uint64_t target_expert_bytes(const Target *target, uint32_t expert) {
    const expertd_catalog *catalog = target->file.catalog;
    uint32_t group = 0;

    if (!catalog)
        return target->answer->usage->sizes[expert];
    while (group < expertd_catalog_n_groups(catalog) && expert >= expertd_catalog_n_experts(catalog, group))
        expert -= expertd_catalog_n_experts(catalog, group++);
    return checkpoint_expert_bytes(&target->file, group, expert);
}

int target_count_resident(Target *target, const uint32_t *experts, size_t n_experts, Wire__Done *ret) {
    Wire__ToClient *answer = NULL;
    int r = remote_usage(&target->remote, target->id, false, &answer);

    for (size_t i = 0; r == 0 && i < n_experts; i++) {
        const ProtobufCBinaryData *residence = &answer->usage->residence;

        if (experts[i] >= residence->len || residence->data[experts[i]] < WHOLLY_RESIDENT)
            continue;
        ret->experts++;
        ret->bytes += target_expert_bytes(target, experts[i]);
    }
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}

int target_read_profile(const Target *target, const char *path, Wire__Profile **ret) {
    ProtobufCMessage *message = NULL;
    int r = stored_read(&stored_profile, path, &message);

    if (r < 0)
        return r;

    Wire__Profile *profile = (Wire__Profile *)message;
    const Wire__Profile *own = target->profile;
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
