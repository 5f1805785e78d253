/* `pin`, `unpin`, `load` and `evict` each make one change to what the arena holds of a model, and
 * `restore` makes many. Each returns only when the change has taken effect, and pins have been stored. */
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/array.h"
#include "base/config.h"
#include "base/error.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/model/selection.h"
#include "client/ctl/output/json.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/stored.h"

typedef enum { CHANGE_PIN, CHANGE_UNPIN, CHANGE_LOAD, CHANGE_EVICT, CHANGE_REPIN } ResidencyChange;

/* Pins follow only past use, so most of the arena is left to the policy. */
#define DEFAULT_HOTTEST "25%"

#define CHOICES                                                                                              \
    "\n"                                                                                                     \
    "  --layers LIST   in these layers; a LIST is like 0,3,8-11\n"                                           \
    "  --experts LIST  these experts of each layer\n"                                                        \
    "  --all           every expert\n"                                                                       \
    "  --size SIZE     the hottest, up to SIZE or a percentage of the arena's limit\n"                       \
    "  --profile FILE  the hottest by this profile, not the daemon's (default size: " DEFAULT_HOTTEST ")\n"  \
    "  --json          for programs\n"

static const struct {
    const char *activity, *outcome, *usage;
} changes[] = {
    [CHANGE_PIN] = {"Pinning", "Pinned",
                    "Usage: expertctl pin MODEL [OPTIONS...]\n\n"
                    "Keep experts in the arena until they are unpinned, across restarts too.\n"
                    "By default, the hottest, up to " DEFAULT_HOTTEST " of the arena's limit.\n" CHOICES},
    [CHANGE_UNPIN] =
        {"", "Unpinned",
         "Usage: expertctl unpin MODEL [OPTIONS...]\n\n"
         "Let pinned experts be evicted again; by default, all. MODEL is a file or a name.\n"
         "For a model that has been deleted, give the path or name that `expertctl models` shows.\n" CHOICES},
    [CHANGE_LOAD] =
        {"Loading", "Loaded",
         "Usage: expertctl load MODEL [OPTIONS...]\n\n"
         "Read experts into the arena now, the hottest first; by default, all that fit.\n" CHOICES},
    [CHANGE_EVICT] =
        {"", "Evicted",
         "Usage: expertctl evict MODEL [OPTIONS...]\n\n"
         "Drop experts that are not pinned or in use; by default, all. MODEL is a file or a name.\n" CHOICES},
    [CHANGE_REPIN] = {"Pinning", "Pinned"},
};

static int ask(RemoteModel *model, ResidencyChange change, const Selection *chosen, Wire__ToClient **ret) {
    Wire__Pin pin = WIRE__PIN__INIT;
    Wire__Load load = WIRE__LOAD__INIT;
    Wire__Evict evict = WIRE__EVICT__INIT;

    pin.model = load.model = evict.model = model->id;
    pin.experts = load.experts = evict.experts = chosen->experts;
    pin.n_experts = load.n_experts = evict.n_experts = chosen->n_experts;
    pin.remove = change == CHANGE_UNPIN;
    pin.replace = change == CHANGE_REPIN;
    pin.path = model->path;
    return remote_ask(&model->remote,
                      change == CHANGE_LOAD    ? TO_DAEMON(LOAD, load, &load)
                      : change == CHANGE_EVICT ? TO_DAEMON(EVICT, evict, &evict)
                                               : TO_DAEMON(PIN, pin, &pin),
                      WIRE__TO_CLIENT__BODY_DONE, ret);
}

static void add_result(json_object *results, const char *name, const Wire__Done *done) {
    json_object *result = json_from_message(&done->base);

    json_add_text(result, "model", name);
    json_object_array_add(results, result);
}

static void report(const RemoteModel *model, ResidencyChange change, size_t n_asked, const Wire__Done *done,
                   json_object *results) {
    char name[256];

    text_copy_plain(name, sizeof(name), model->profile->name);
    if (results) {
        add_result(results, name, done);
        return;
    }
    printf("%s %" PRIu64 " experts of %s, %s", changes[change].outcome, done->experts, name,
           size_format(done->bytes).text);
    if (change == CHANGE_LOAD && done->experts < n_asked)
        printf("; the other %" PRIu64 " do not fit", n_asked - done->experts);
    puts(".");
}

/* Waits until it has taken effect. Adds what was done to `results`, or prints it if that is NULL. */
static int residency_change(RemoteModel *model, ResidencyChange change, const Criteria *criteria,
                            json_object *results) {
    Wire__ToClient *answer = NULL;
    Wire__Done stayed = WIRE__DONE__INIT;
    Selection chosen = {0};
    int r = change == CHANGE_LOAD ? remote_model_require_reads(model) : 0;

    if (r == 0)
        r = selection_make(model, criteria, &chosen);
    if (r == 0)
        r = ask(model, change, &chosen, &answer);
    if (r == 0)
        r = remote_model_wait(model, changes[change].activity,
                              *changes[change].activity ? answer->done->bytes : 0,
                              change != CHANGE_LOAD && change != CHANGE_EVICT);
    if (r == 0 && *changes[change].activity)
        r = remote_model_count_resident(model, chosen.experts, chosen.n_experts, &stayed);
    if (r == 0)
        report(model, change, chosen.n_experts, change == CHANGE_LOAD ? &stayed : answer->done, results);
    if (r == 0 && (change == CHANGE_PIN || change == CHANGE_REPIN) && stayed.experts < chosen.n_experts)
        say(model->is_running ? "memory is short, so %" PRIu64 " of them will be read when there is room"
                              : "%" PRIu64 " of them will be read when an engine next opens the model",
            chosen.n_experts - stayed.experts);
    wire__to_client__free_unpacked(answer, NULL);
    free(chosen.experts);
    return r;
}

/* Adds to the first of `results` if there is one, so that --json still prints one object. */
static void report_absent(const Wire__AbsentPins *pins, const Wire__Done *done, json_object *results) {
    char name[256];

    text_copy_plain(name, sizeof(name), absent_pins_name(pins));
    if (!results) {
        printf("Unpinned %" PRIu64 " experts of %s, which is not loaded.\n", done->experts, name);
    } else if (json_object_array_length(results)) {
        json_object_int_inc(json_object_object_get(json_object_array_get_idx(results, 0), "experts"),
                            (int64_t)done->experts);
    } else {
        add_result(results, name, done);
    }
}

/* Returns 1 after removing pins that the daemon has stored for `model` without holding it, and 0 if it has
 * none. Without the model, the daemon cannot tell layers apart, so `narrowed` is an error. */
static int unpin_absent(const char *model, bool narrowed, json_object *results) {
    Wire__ToClient *stats = NULL, *answer = NULL;
    const Wire__AbsentPins *pins = NULL;
    Remote remote;
    int r = remote_open_with_stats(&remote, &stats);

    if (r == 0)
        r = absent_pins_find(stats->stats, model, &pins);
    if (pins && narrowed)
        r = fail(EINVAL, "%s is not loaded, so its pins can only be removed all at once",
                 absent_pins_name(pins));
    else if (pins && (r = absent_pins_remove(&remote, pins, &answer)) == 0)
        report_absent(pins, answer->done, results);
    wire__to_client__free_unpacked(answer, NULL);
    wire__to_client__free_unpacked(stats, NULL);
    remote_close(&remote);
    return r < 0 ? r : pins != NULL;
}

/* `failure` is why `model` could not be opened. It stands unless the daemon has pins under that name. */
static int unpin_unopened(const char *model, int failure, bool narrowed, json_object *results) {
    char cause[1024];

    snprintf(cause, sizeof(cause), "%s", error_text());

    int r = unpin_absent(model, narrowed, results);
    if (r != 0)
        return MIN(r, 0);
    return fail(-failure, "%s%s", cause,
                failure == -ENOENT && strchr(model, '/')
                    ? "; if it has been deleted, give the name that `expertctl models` shows"
                    : "");
}

static int unpin(const char *name, const Criteria *criteria, bool narrowed, json_object *results) {
    RemoteModel model;
    int r = remote_model_open(&model, name, ACCESS_FILE_OR_NAME);

    if (r == 0) {
        r = residency_change(&model, CHANGE_UNPIN, criteria, results);
        /* An earlier model at this path may have left pins. Those of other users are no failure here. */
        if (r == 0 && *model.path && !narrowed && (r = unpin_absent(model.path, false, results)) == -EPERM)
            r = 0;
    } else if (r != -ENOTUNIQ && r != -ETIMEDOUT) {
        r = unpin_unopened(name, r, narrowed, results);
    }
    remote_model_close(&model);
    return MIN(r, 0);
}

static int change_model(const char *name, ResidencyChange change, const Criteria *criteria,
                        json_object *results) {
    RemoteModel model;
    int r = remote_model_open(&model, name, change == CHANGE_EVICT ? ACCESS_FILE_OR_NAME : ACCESS_FILE);

    if (r == 0)
        r = residency_change(&model, change, criteria, results);
    remote_model_close(&model);
    return r;
}

static int verb(int argc, char **argv, ResidencyChange change) {
    enum { LAYERS, EXPERTS, PROFILE, SIZE, ALL, JSON, HELP };
    Option options[] = {{"layers", true}, {"experts", true}, {"profile", true}, {"size", true},
                        {"all"},          {"json"},          {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), 1);
    Criteria criteria = {options[LAYERS].value, options[EXPERTS].value, options[PROFILE].value,
                         options[SIZE].value};
    bool narrowed = criteria.layers || criteria.experts || criteria.profile || criteria.size;

    if (first >= 0 && options[ALL].value && narrowed)
        first = fail(EINVAL, "--all cannot go with another choice of experts");
    if (first >= 0 && criteria_check(&criteria) < 0)
        first = -EINVAL;
    if (!criteria.size && (criteria.profile || (change == CHANGE_PIN && !narrowed && !options[ALL].value)))
        criteria.size = DEFAULT_HOTTEST;

    int status = check_usage(first, &options[HELP], changes[change].usage);
    if (status != KEEP_GOING)
        return status;

    json_object *results = options[JSON].value ? json_object_new_array() : NULL;
    int r = change == CHANGE_UNPIN ? unpin(argv[first], &criteria, narrowed, results)
                                   : change_model(argv[first], change, &criteria, results);
    if (r == 0 && results)
        r = json_print(json_object_get(json_object_array_get_idx(results, 0)));
    json_object_put(results);
    return conclude(r);
}

int verb_pin(int argc, char **argv) {
    return verb(argc, argv, CHANGE_PIN);
}

int verb_unpin(int argc, char **argv) {
    return verb(argc, argv, CHANGE_UNPIN);
}

int verb_load(int argc, char **argv) {
    return verb(argc, argv, CHANGE_LOAD);
}

int verb_evict(int argc, char **argv) {
    return verb(argc, argv, CHANGE_EVICT);
}

/* The daemon never opens a model by its path. After it starts, `restore` opens the pinned and the configured
 * models and passes their files to it. */
static const char restore_usage[] =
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

static int apply(RemoteModel *model, char *const *values, json_object *results) {
    Criteria criteria = {values[LAYERS], values[EXPERTS], .size = hottest_size(values[PIN])};
    int r = values[PIN] && !means(values[PIN], false)
                ? residency_change(model, CHANGE_REPIN, &criteria, results)
                : 0;

    if (r == -ENODATA) {
        say("%s has no profile yet, so nothing of it is pinned", model->profile->name);
        r = 0;
    }
    criteria.size = NULL;
    return r < 0 || means(values[LOAD], false) ? r : residency_change(model, CHANGE_LOAD, &criteria, results);
}

static void restore_entry(Restore *restore, const ConfiguredModel *entry) {
    RemoteModel model;
    int r = remote_model_open(&model, entry->values[MODEL], ACCESS_FILE_HERE);

    note(restore, r < 0 ? r : apply(&model, entry->values, restore->results));
    remote_model_close(&model);
}

/* One pins file covers all model files with one fingerprint, such as a model and its fine-tunes. */
static bool are_on_same_file(const Wire__UserPins *a, const Wire__UserPins *b) {
    return a->device == b->device && a->inode == b->inode;
}

/* Counts an expert once for each user who pinned it on the same file as `user`. */
static uint64_t bytes_pinned(const RemoteModel *model, const Wire__Pins *pins, const Wire__UserPins *user) {
    uint64_t bytes = 0;

    for (size_t u = 0; u < pins->n_users; u++)
        for (size_t i = 0; are_on_same_file(pins->users[u], user) && i < pins->users[u]->n_experts; i++)
            bytes += remote_model_expert_bytes(model, pins->users[u]->experts[i]);
    return bytes;
}

/* The daemon applies a model's stored pins as soon as any client opens it. */
static int reopen(const Restore *restore, const Wire__Pins *pins, const Wire__UserPins *user) {
    RemoteModel model;
    int r = remote_model_open(&model, user->path, ACCESS_FILE_HERE);
    uint64_t bytes = r == 0 ? bytes_pinned(&model, pins, user) : 0;

    if (r == 0 && strcmp(model.profile->fingerprint, pins->fingerprint) != 0)
        r = fail(ESTALE, "%s has changed", user->path);
    if (r == 0)
        r = remote_model_wait(&model, "Restoring", bytes, false);
    if (r == 0 && !restore->results)
        printf("Restored the pins of %s.\n", model.file.name);
    if (r == 0 && restore->results) {
        json_object *result = json_object_new_object();

        json_add_text(result, "model", model.file.name);
        json_add_count(result, "bytes", bytes);
        json_object_array_add(restore->results, result);
    }
    remote_model_close(&model);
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
    int status = check_usage(options_parse_all(argc, argv, options, N_ELEMENTS(options), 0), &options[HELP],
                             restore_usage);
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
