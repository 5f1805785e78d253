#include "client/ctl/model/selection.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/size.h"

typedef struct {
    unsigned long first, last;
} NumberRange;

static bool take_number(const char **text, unsigned long *ret) {
    char *end;

    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    *ret = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return true;
}

/* Moves *list past one range and its comma. Returns false at the end or on a syntax error. */
static bool take_range(const char **list, NumberRange *ret) {
    const char *text = *list;

    if (!take_number(&text, &ret->first))
        return false;
    ret->last = ret->first;
    if (*text == '-' && (text++, !take_number(&text, &ret->last)))
        return false;
    if (ret->last < ret->first || (*text && (*text != ',' || !text[1])))
        return false;
    *list = text + (*text == ',');
    return true;
}

static int check_list(const char *what, const char *list) {
    const char *rest = list;
    NumberRange range;

    while (rest && take_range(&rest, &range))
        continue;
    return !list || (*list && !*rest) ? 0
                                      : fail(EINVAL, "%s: '%s' is not a list such as 0,3,8-11", what, list);
}

int criteria_check(const Criteria *criteria) {
    uint64_t bytes;

    if (check_list("layers", criteria->layers) < 0 || check_list("experts", criteria->experts) < 0)
        return -EINVAL;
    return criteria->size ? size_parse(criteria->size, 0, &bytes) : 0;
}

static bool list_has(const char *list, unsigned long number) {
    for (NumberRange range; list && take_range(&list, &range);)
        if (range.first <= number && number <= range.last)
            return true;
    return !list;
}

static int check_against_model(const Wire__Profile *model, const Criteria *criteria) {
    unsigned long last_layer = 0, n_experts = 0;
    NumberRange range;

    for (size_t g = 0; g < model->n_groups; g++) {
        last_layer = MAX(last_layer, model->groups[g]->layer);
        if (list_has(criteria->layers, model->groups[g]->layer))
            n_experts = MAX(n_experts, model->groups[g]->n_hits);
    }
    for (const char *list = criteria->layers; list && take_range(&list, &range);) {
        bool has_experts = false;

        for (size_t g = 0; g < model->n_groups; g++)
            has_experts |= range.first <= model->groups[g]->layer && model->groups[g]->layer <= range.last;
        if (!has_experts || range.last > last_layer)
            return fail(ERANGE, "%s has no experts in layer %lu; its last layer with any is %lu", model->name,
                        range.last, last_layer);
    }
    for (const char *list = criteria->experts; list && take_range(&list, &range);)
        if (range.last >= n_experts)
            return fail(ERANGE, "%s has no expert %lu there; they go from 0 to %lu", model->name, range.last,
                        n_experts - 1);
    return 0;
}

typedef struct {
    uint32_t number;
    double share; /* the share of its group's tokens that chose it */
} RankedExpert;

static int compare_candidates(const void *left, const void *right) {
    const RankedExpert *a = left, *b = right;

    return a->share != b->share ? (a->share < b->share ? 1 : -1)
                                : (a->number > b->number) - (a->number < b->number);
}

static size_t list_candidates(const Wire__Profile *profile, const Criteria *criteria,
                              RankedExpert *candidates) {
    uint32_t number = 0;
    size_t n = 0;

    for (uint32_t g = 0; g < profile->n_groups; g++) {
        const Wire__GroupProfile *group = profile->groups[g];

        for (uint32_t e = 0; e < group->n_hits; e++, number++)
            if (list_has(criteria->layers, group->layer) && list_has(criteria->experts, e))
                candidates[n++] = (RankedExpert){number, ((double)group->hits[e] + (double)group->misses[e]) /
                                                             (double)MAX(group->tokens, 1)};
    }
    qsort(candidates, n, sizeof(*candidates), compare_candidates);
    return n;
}

static int keep_hottest(const RemoteModel *model, const char *size, const RankedExpert *candidates,
                        size_t *n) {
    uint64_t room = 0, taken = 0;
    size_t n_kept = 0;

    if (!remote_model_expert_bytes(model, 0))
        return fail(EINVAL, "to choose the hottest experts, give the model's file");
    if (!*n || candidates[0].share == 0)
        return fail(
            ENODATA,
            "%s has no profile of those experts yet: run it once, or choose by --layers, --experts or --all",
            model->profile->name);
    size_parse(size, model->remote.arena_limit, &room);
    for (const RankedExpert *c = candidates; n_kept < *n && c->share > 0; c++, n_kept++) {
        taken += remote_model_expert_bytes(model, c->number);
        if (taken > room)
            break;
    }
    *n = n_kept;
    return n_kept ? 0 : fail(ERANGE, "%s is less than one expert", size_format(room).text);
}

static int select_from(const RemoteModel *model, const Wire__Profile *profile, const Criteria *criteria,
                       Selection *ret) {
    size_t n = model->answer->usage->residence.len;
    RankedExpert *candidates = calloc(n, sizeof(*candidates));
    uint32_t *experts = calloc(n, sizeof(*experts));
    int r = candidates && experts ? 0 : fail_no_memory();

    if (r == 0)
        n = list_candidates(profile, criteria, candidates);
    if (r == 0 && criteria->size)
        r = keep_hottest(model, criteria->size, candidates, &n);
    for (size_t i = 0; r == 0 && i < n; i++)
        experts[i] = candidates[i].number;
    free(candidates);
    *ret = (Selection){experts, n};
    return r;
}

int selection_make(const RemoteModel *model, const Criteria *criteria, Selection *ret) {
    Wire__Profile *from_file = NULL;
    int r = check_against_model(model->profile, criteria);

    if (r == 0 && criteria->profile)
        r = remote_model_read_profile(model, criteria->profile, &from_file);
    if (r == 0)
        r = select_from(model, from_file ? from_file : model->profile, criteria, ret);
    wire__profile__free_unpacked(from_file, NULL);
    return r;
}
