/* `profile` moves a model's profile between the daemon and a file, and shows how uneven it is. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/replacement.h"
#include "base/text.h"
#include "client/ctl/model/remote_model.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/stored.h"

static const char usage[] =
    "Usage: expertctl profile save MODEL FILE  write the daemon's profile of MODEL to FILE\n"
    "       expertctl profile load MODEL FILE  replace it with FILE, and warm the arena\n"
    "       expertctl profile show MODEL|FILE  show how unevenly each layer is used\n"
    "\n"
    "  --top N  show the share of each layer's N most used experts (default: 8)\n"
    "  --json   for programs\n";

typedef struct {
    double hits, uses;
    double gini; /* 0 when all experts are used alike, near 1 when one takes everything */
    double top_uses;
} Skew;

static int measure(const Wire__GroupProfile *group, uint64_t top, Skew *ret) {
    size_t n = MIN(group->n_hits, group->n_misses);
    double *uses = calloc(n + 1, sizeof(double)), differences = 0;

    if (!uses)
        return fail_no_memory();
    *ret = (Skew){0};
    for (size_t e = 0; e < n; e++) {
        uses[e] = (double)group->hits[e] + (double)group->misses[e];
        ret->hits += (double)group->hits[e];
        ret->uses += uses[e];
    }
    sort_descending(uses, n);
    for (size_t rank = 0; rank < n; rank++) {
        differences += uses[rank] * ((double)n - 1 - 2 * (double)rank);
        ret->top_uses += rank < top ? uses[rank] : 0;
    }
    ret->gini = ret->uses > 0 ? differences / ((double)n * ret->uses) : 0;
    free(uses);
    return 0;
}

static int show_json(const Wire__Profile *profile, uint64_t top) {
    json_object *object = json_from_message(&profile->base);
    Skew skew;
    int r = 0;

    json_add_count(object, "top", top);
    for (size_t g = 0; g < profile->n_groups && (r = measure(profile->groups[g], top, &skew)) == 0; g++) {
        json_object *group = json_object_array_get_idx(json_object_object_get(object, "groups"), g);

        json_add_real(group, "gini", skew.gini);
        json_add_real(group, "top_share", skew.uses > 0 ? skew.top_uses / skew.uses : 0);
    }
    return json_print(object) < 0 ? -ENOMEM : r;
}

static int show_table(const Wire__Profile *profile, uint64_t top) {
    char headings[96], name[256];
    Table table;
    Skew skew;
    int r = 0;

    text_copy_plain(name, sizeof(name), profile->name);
    printf("Profile of %s\n\n", name);
    snprintf(headings, sizeof(headings), ">LAYER\t>EXPERTS\t>TOKENS\t>HITS\t>GINI\t>TOP %" PRIu64, top);
    table_init(&table, headings);
    for (size_t g = 0; g < profile->n_groups && (r = measure(profile->groups[g], top, &skew)) == 0; g++) {
        table_add(&table, "%u", profile->groups[g]->layer);
        table_add(&table, "%zu", profile->groups[g]->n_hits);
        table_add(&table, "%" PRIu64, profile->groups[g]->tokens);
        table_add(&table, "%s", figure_share(skew.hits, skew.uses).text);
        table_add(&table, "%.3f", skew.gini);
        table_add(&table, "%s", figure_share(skew.top_uses, skew.uses).text);
    }
    return table_print(&table, stdout) < 0 ? -ENOMEM : r;
}

static bool is_profile_file(const char *path) {
    return text_ends_with(path, ".profile") || file_starts_like(path, stored_has_heading) > 0;
}

static int show(const char *what, uint64_t top, bool json) {
    int (*print)(const Wire__Profile *, uint64_t) = json ? show_json : show_table;
    ProtobufCMessage *message = NULL;
    RemoteModel model;
    int r;

    if (is_profile_file(what)) {
        r = stored_read(&stored_profile, what, &message);
        if (r < 0)
            return r;
        r = print((Wire__Profile *)message, top);
        protobuf_c_message_free_unpacked(message, NULL);
        return r;
    }
    r = remote_model_open(&model, what, ACCESS_FILE_OR_NAME);
    if (r == 0)
        r = print(model.profile, top);
    remote_model_close(&model);
    return r;
}

static bool starts_like_profile(char *start) {
    return text_starts_with(start, "expertd-profile ");
}

static int save(const RemoteModel *model, const char *path) {
    struct iovec contents;
    /* MODEL and FILE are easily swapped. */
    int r = file_check_replaceable(path, "profile", starts_like_profile);

    if (r < 0)
        return r;
    /* A profile tells a model's name and how it is used. */
    if (model->answer->usage->is_private)
        umask(S_IRWXG | S_IRWXO);
    contents.iov_base = stored_pack(&stored_profile, &model->profile->base, &contents.iov_len);
    r = contents.iov_base ? file_replace(path, &contents, 1) : fail_no_memory();
    free(contents.iov_base);
    return r;
}

static int load(RemoteModel *model, const char *path) {
    Wire__PutProfile message = WIRE__PUT_PROFILE__INIT;
    Wire__ToClient *answer = NULL;
    int r = remote_model_read_profile(model, path, &message.profile);

    message.model = model->id;
    if (r == 0)
        r = remote_ask(&model->remote, TO_DAEMON(PUT_PROFILE, put_profile, &message),
                       WIRE__TO_CLIENT__BODY_DONE, &answer);
    if (r == 0)
        r = remote_model_wait(model, "Warming", answer->done->bytes, true);
    wire__to_client__free_unpacked(answer, NULL);
    wire__profile__free_unpacked(message.profile, NULL);
    return r;
}

static int transfer(bool saving, const char *name, const char *path, bool json) {
    RemoteModel model;
    int r = remote_model_open(&model, name, saving ? ACCESS_FILE_OR_NAME : ACCESS_FILE);

    if (r == 0)
        r = saving ? save(&model, path) : load(&model, path);
    if (r == 0 && json) {
        json_object *object = json_object_new_object();

        json_add_text(object, "model", model.profile->name);
        json_add_text(object, "fingerprint", model.profile->fingerprint);
        r = json_print(object);
    } else if (r == 0) {
        printf("%s the profile of %s.\n", saving ? "Saved" : "Loaded", model.profile->name);
    }
    remote_model_close(&model);
    return r;
}

int verb_profile(int argc, char **argv) {
    enum { TOP, JSON, HELP };
    Option options[] = {{"top", true}, {"json"}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), ANY_OPERANDS);
    const char *action = first >= 0 && first < argc ? argv[first] : "";
    bool showing = strcmp(action, "show") == 0, saving = strcmp(action, "save") == 0;
    uint64_t top = 8;

    if (first >= 0 && !options[HELP].value) {
        if (!(showing || saving || strcmp(action, "load") == 0) || argc - first != (showing ? 2 : 3))
            first = fail(EINVAL, "expected save MODEL FILE, load MODEL FILE or show MODEL|FILE");
        else if (options[TOP].value && !showing)
            first = fail(EINVAL, "--top is for show");
        else if (option_count(&options[TOP], 1, UINT32_MAX, &top) < 0)
            first = -EINVAL;
    }

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;
    return conclude(showing ? show(argv[first + 1], top, options[JSON].value)
                            : transfer(saving, argv[first + 1], argv[first + 2], options[JSON].value));
}
