#include "client/ctl/plan/misses.h"

#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/ctl/remote/lookup.h"
#include "client/ctl/remote/remote.h"
#include "proto/stored.h"

/* These were fitted to replays of real routing, and docs/performance.md checks them. */

/* Every expert counts as used this much more often, since a short run has not met them all. */
#define UNSEEN_USES 0.5
/* The live policy also follows the topic, so it misses less than the most used experts alone would. */
#define POLICY_EXPONENT 1.05
/* Without a profile, misses are (1 - held^USUAL_SKEW)^exponent. The fewer of its experts a token uses, the
 * more unevenly a model uses them, and the exponent follows that as far as it has been measured. */
#define USUAL_SKEW 0.7
#define USUAL_EXPONENT(used_share) fmin(0.73 / sqrt(used_share), 3.5)

/* A shorter profile says less than the usual curve does. */
#define LEAST_TOKENS 16

static bool has_shape_of(const Wire__Profile *profile, const Outline *model) {
    uint64_t n_experts = 0;

    if (profile->n_groups != model->n_groups + model->n_draft_groups)
        return false;
    for (size_t g = 0; g < model->n_groups; g++)
        n_experts += MIN(profile->groups[g]->n_hits, profile->groups[g]->n_misses);
    return n_experts == model->n_experts;
}

static int take_profile(MissCurve *curve, const Wire__Profile *profile, const Outline *model) {
    if (profile->groups[0]->tokens < LEAST_TOKENS)
        return 0;
    curve->uses = calloc(model->n_experts, sizeof(double));
    if (!curve->uses)
        return fail_no_memory();
    for (size_t g = 0; g < model->n_groups; g++) {
        const Wire__GroupProfile *group = profile->groups[g];

        for (size_t e = 0; e < MIN(group->n_hits, group->n_misses); e++)
            curve->uses[curve->n_experts++] = (double)group->hits[e] + (double)group->misses[e] + UNSEEN_USES;
    }
    sort_descending(curve->uses, curve->n_experts);
    return 0;
}

static int read_profile(MissCurve *curve, const Outline *model, const char *path, bool is_given) {
    ProtobufCMessage *message = NULL;
    int r = stored_read(&stored_profile, path, &message);
    const Wire__Profile *profile = (Wire__Profile *)message;

    if (r < 0)
        return r;
    /* A user may give that of another quantisation, which routes alike. */
    if (has_shape_of(profile, model) && (is_given || strcmp(profile->name, model->name) == 0))
        r = take_profile(curve, profile, model);
    else
        r = fail(EINVAL, "%s is a profile of %s, which has other experts than %s", path, profile->name,
                 model->name);
    protobuf_c_message_free_unpacked(message, NULL);
    return r;
}

static void search_directory(MissCurve *curve, const Outline *model, const char *directory) {
    DIR *listing = opendir(directory);
    char found[2 * PATH_MAX];

    for (const struct dirent *entry; listing && !curve->uses && (entry = readdir(listing));) {
        snprintf(found, sizeof(found), "%s/%s", directory, entry->d_name);
        if (text_ends_with(found, ".profile"))
            read_profile(curve, model, found, false);
    }
    if (listing)
        closedir(listing);
}

/* Only the system's daemon can read its directory, so it is asked for the models that it holds. */
static void search_daemon(MissCurve *curve, const Outline *model, Remote *remote, const Wire__Stats *stats) {
    Wire__ToClient *answer = NULL;
    uint64_t id;

    if (stats_find_named(stats, model->name, &id) == 0 && remote_usage(remote, id, false, &answer) == 0 &&
        has_shape_of(answer->usage->profile, model))
        take_profile(curve, answer->usage->profile, model);
    wire__to_client__free_unpacked(answer, NULL);
    search_directory(curve, model, stats->state_dir);
}

int miss_curve_read(MissCurve *curve, const Outline *model, const char *path) {
    Wire__ToClient *answer = NULL;
    char directory[PATH_MAX];
    Remote remote;

    *curve = (MissCurve){.used_share = (double)model->token_bytes / (double)MAX(model->expert_bytes, 1)};
    if (path)
        return read_profile(curve, model, path, true);
    if (remote_open(&remote) == 0 && remote_stats(&remote, &answer) == 0)
        search_daemon(curve, model, &remote, answer->stats);
    else if (path_of_user("XDG_STATE_HOME", ".local/state", "expertd", directory))
        search_directory(curve, model, directory);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return 0;
}

double miss_curve_at(const MissCurve *curve, double held) {
    double all = 0, absent = 0;

    if (held >= 1)
        return 0;
    if (!curve->uses)
        return pow(1 - pow(held, USUAL_SKEW), USUAL_EXPONENT(curve->used_share));
    for (size_t rank = 0; rank < curve->n_experts; rank++) {
        all += curve->uses[rank];
        absent += (double)rank < held * (double)curve->n_experts ? 0 : curve->uses[rank];
    }
    return pow(absent / all, POLICY_EXPONENT);
}

void miss_curve_deinit(MissCurve *curve) {
    free(curve->uses);
}
