/* The daemon never opens a model by its path. After it starts, `restore` opens the pinned and the configured
 * models and passes their files to it. */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/array.h"
#include "base/config.h"
#include "base/error.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/verbs/residency.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/stored.h"

static const char usage[] =
    "Usage: expertctl restore [OPTIONS...]\n"
    "\n"
    "Read back the pins in the daemon's state directory, without waiting for a client\n"
    "to open their models. expertd-restore.service runs this whenever the daemon starts.\n"
    "\n"
    "  --config FILE  also load and pin the models that FILE lists\n"
    "  --json         for programs\n";

enum { MODEL, LOAD, PIN, LAYERS, EXPERTS, N_KEYS };
static const char *const keys[N_KEYS] = {"Model", "Load", "Pin", "Layers", "Experts"};

typedef struct {
    char *values[N_KEYS];
} ConfiguredModel;

typedef struct {
    ConfiguredModel *entries;
    size_t n_entries, capacity;
    json_object *results;
    bool failed;
} Restore;

static bool means(const char *value, bool wanted) {
    bool truth;

    return value && config_parse_boolean(value, &truth) == 0 && truth == wanted;
}

/* Pin is yes, no, or the size of the hottest to pin. */
static const char *hottest_size(const char *pin) {
    return !pin || means(pin, true) || means(pin, false) ? NULL : pin;
}

static int set_key(void *userdata, const char *key, const char *value) {
    Restore *restore = userdata;
    size_t k = 0;
    bool truth;

    while (k < N_KEYS && strcasecmp(key, keys[k]) != 0)
        k++;
    if (k == N_KEYS)
        return fail(EINVAL, "unknown key '%s'; the keys are Model, Load, Pin, Layers and Experts", key);
    if (k == MODEL && !RESERVE(restore->entries, restore->capacity, restore->n_entries + 1))
        return fail_no_memory();
    if (k == MODEL)
        restore->entries[restore->n_entries++] = (ConfiguredModel){0};
    if (!restore->n_entries)
        return fail(EINVAL, "%s must follow a Model", keys[k]);

    char **values = restore->entries[restore->n_entries - 1].values;
    if (values[k])
        return fail(EINVAL, "%s is set twice for this model", keys[k]);
    if (!(values[k] = strdup(value)))
        return fail_no_memory();
    if (k == MODEL && value[0] != '/')
        return fail(EINVAL, "'%s' is not an absolute path", value);
    if (k == LOAD)
        return config_parse_boolean(value, &truth);
    return criteria_check(&(Criteria){values[LAYERS], values[EXPERTS], .size = hottest_size(values[PIN])});
}

/* One model's failure must not keep the others from loading. */
static void note(Restore *restore, int result) {
    if (result < 0)
        say("%s", error_text());
    restore->failed |= result < 0;
}

static int apply(Target *target, char *const *values, json_object *results) {
    Criteria criteria = {values[LAYERS], values[EXPERTS], .size = hottest_size(values[PIN])};
    int r = values[PIN] && !means(values[PIN], false)
                ? residency_change(target, CHANGE_REPIN, &criteria, results)
                : 0;

    if (r == -ENODATA) {
        say("%s has no profile yet, so nothing of it is pinned", target->profile->name);
        r = 0;
    }
    criteria.size = NULL;
    return r < 0 || means(values[LOAD], false) ? r
                                               : residency_change(target, CHANGE_LOAD, &criteria, results);
}

static void restore_entry(Restore *restore, const ConfiguredModel *entry) {
    Target target;
    int r = target_open(&target, entry->values[MODEL], TARGET_FILE_HERE);

    note(restore, r < 0 ? r : apply(&target, entry->values, restore->results));
    target_close(&target);
}

/* One pins file covers all model files with one fingerprint, such as a model and its fine-tunes. */
static bool are_on_same_file(const Wire__UserPins *a, const Wire__UserPins *b) {
    return a->device == b->device && a->inode == b->inode;
}

/* Counts an expert once for each user who pinned it on the same file as `user`. */
static uint64_t bytes_pinned(const Target *target, const Wire__Pins *pins, const Wire__UserPins *user) {
    uint64_t bytes = 0;

    for (size_t u = 0; u < pins->n_users; u++)
        for (size_t i = 0; are_on_same_file(pins->users[u], user) && i < pins->users[u]->n_experts; i++)
            bytes += target_expert_bytes(target, pins->users[u]->experts[i]);
    return bytes;
}

/* The daemon applies a model's stored pins as soon as any client opens it. */
static int reopen(const Restore *restore, const Wire__Pins *pins, const Wire__UserPins *user) {
    Target target;
    int r = target_open(&target, user->path, TARGET_FILE_HERE);
    uint64_t bytes = r == 0 ? bytes_pinned(&target, pins, user) : 0;

    if (r == 0 && strcmp(target.profile->fingerprint, pins->fingerprint) != 0)
        r = fail(ESTALE, "%s has changed", user->path);
    if (r == 0)
        r = target_settle(&target, "Restoring", bytes, false);
    if (r == 0 && !restore->results)
        printf("Restored the pins of %s.\n", target.file.name);
    if (r == 0 && restore->results) {
        json_object *result = json_object_new_object();

        json_add_text(result, "model", target.file.name);
        json_add_count(result, "bytes", bytes);
        json_object_array_add(restore->results, result);
    }
    target_close(&target);
    return r;
}

/* Users may know one file by different paths. Tries each, from that of user number `first` on. */
static void restore_file(const Restore *restore, const Wire__Pins *pins, size_t first) {
    const char *path = pins->users[first]->path;

    error_describe("only its engine knows where its experts lie");
    for (size_t u = first; u < pins->n_users; u++)
        if (*pins->users[u]->path && are_on_same_file(pins->users[u], pins->users[first]) &&
            reopen(restore, pins, pins->users[u]) == 0)
            return;
    say("the pins of %s wait until a client opens it, or `expertctl unpin` removes them: %s",
        *path ? path_last_component(path) : pins->name, error_text());
}

static void restore_pins(Restore *restore, const char *file) {
    ProtobufCMessage *message = NULL;
    int r = stored_read(&stored_pins, file, &message);
    const Wire__Pins *pins = (Wire__Pins *)message;

    note(restore, r);
    if (r < 0)
        return;
    for (size_t u = 0; u < pins->n_users; u++) {
        size_t first = 0;

        while (!are_on_same_file(pins->users[first], pins->users[u]))
            first++;
        if (first == u)
            restore_file(restore, pins, u);
    }
    protobuf_c_message_free_unpacked(message, NULL);
}

static int restore_all_pins(Restore *restore, const char *directory) {
    DIR *listing = *directory ? opendir(directory) : NULL;
    char path[PATH_MAX];

    if (!listing)
        return *directory ? fail_errno("cannot read %s", directory) : 0;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        snprintf(path, sizeof(path), "%s/%s", directory, entry->d_name);
        if (text_ends_with(path, ".pins"))
            restore_pins(restore, path);
    }
    closedir(listing);
    return 0;
}

int verb_restore(int argc, char **argv) {
    enum { CONFIG, JSON, HELP };
    Option options[] = {{"config", true}, {"json"}, {"help"}};
    int status =
        check_usage(options_parse_all(argc, argv, options, N_ELEMENTS(options), 0), &options[HELP], usage);
    Wire__ToClient *answer = NULL;
    Remote remote;

    if (status != KEEP_GOING)
        return status;

    Restore restore = {.results = options[JSON].value ? json_object_new_array() : NULL};
    int r = remote_open_first(&remote);
    if (r == 0)
        r = remote_stats(&remote, &answer);
    if (r == 0)
        note(&restore, restore_all_pins(&restore, answer->stats->state_dir));
    if (r == 0 && options[CONFIG].value)
        r = config_read(options[CONFIG].value, "models", set_key, &restore);
    for (size_t i = 0; i < restore.n_entries; i++) {
        ConfiguredModel *entry = &restore.entries[i];

        if (r == 0)
            restore_entry(&restore, entry);
        for (size_t k = 0; k < N_KEYS; k++)
            free(entry->values[k]);
    }
    if (r == 0 && restore.results)
        r = json_print(json_object_get(restore.results));
    json_object_put(restore.results);
    free(restore.entries);
    wire__to_client__free_unpacked(answer, NULL);
    remote_close(&remote);
    return conclude(r) | restore.failed;
}
