#include "client/ctl/remote/lookup.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "client/formats/model_stores.h"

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
