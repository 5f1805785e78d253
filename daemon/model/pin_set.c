#include "daemon/model/pin_set.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/bitmap.h"
#include "base/error.h"
#include "proto/bounds.h"

/* The bytes of a varint below MAX_SLICES. */
#define LARGEST_STORED_EXPERT 3

static bool replace_text(char **text, const char *with) {
    char *copy = strdup(with);

    if (!copy)
        return false;
    free(*text);
    *text = copy;
    return true;
}

bool file_location_copy(FileLocation *to, const FileLocation *from) {
    if (!replace_text(&to->path, from->path))
        return false;
    *to = (FileLocation){from->device, from->inode, from->birth_ns, to->path, from->reachable};
    return true;
}

bool pin_set_set_path(PinSet *set, const char *path) {
    return replace_text(&set->path, path);
}

PinSet *pin_set_new(User *user, const char *path, const FileLocation *file, size_t n_words) {
    static uint64_t last_id;
    PinSet *set = malloc(sizeof(*set));

    if (!set)
        return NULL;
    *set = (PinSet){
        .id = ++last_id,
        .charge = {user, RESOURCE_STATE},
        .experts = calloc(n_words, sizeof(uint64_t)),
        .n_words = n_words,
    };
    if (set->experts && pin_set_set_path(set, path) && file_location_copy(&set->file, file))
        return set;
    pin_set_free(set);
    return NULL;
}

PinSet *pin_set_copy(const PinSet *set) {
    PinSet *copy = pin_set_new(set->charge.user, set->path, &set->file, set->n_words);

    if (copy) {
        memcpy(copy->experts, set->experts, set->n_words * sizeof(uint64_t));
        copy->n_experts = set->n_experts;
    }
    return copy;
}

void pin_set_free(PinSet *set) {
    if (!set)
        return;
    charge_force(&set->charge, 0);
    free(set->experts);
    free(set->file.path);
    free(set->path);
    free(set);
}

void pin_set_recount(PinSet *set) {
    set->n_experts = 0;
    for (size_t word = 0; word < set->n_words; word++)
        set->n_experts += (size_t)__builtin_popcountll(set->experts[word]);
    charge_force(&set->charge, SMALLEST_STATE_CHARGE + set->n_words * sizeof(uint64_t) +
                                   set->n_experts * LARGEST_STORED_EXPERT);
}

bool pin_set_fit(PinSet *set, size_t n_experts) {
    size_t n_words = bitmap_words(n_experts);
    uint64_t *experts = calloc(n_words, sizeof(uint64_t));

    if (!experts)
        return false;
    memcpy(experts, set->experts, MIN(n_words, set->n_words) * sizeof(uint64_t));
    experts[n_words - 1] &= UINT64_MAX >> (n_words * 64 - n_experts);
    free(set->experts);
    set->experts = experts;
    set->n_words = n_words;
    pin_set_recount(set);
    return true;
}

Wire__UserPins *pin_set_describe(const PinSet *set) {
    Wire__UserPins *message = malloc(sizeof(*message) + set->n_experts * sizeof(uint32_t));

    if (!message)
        return NULL;
    wire__user_pins__init(message);
    message->uid = set->charge.user->uid;
    message->path = set->path;
    message->device = set->file.device;
    message->inode = set->file.inode;
    message->birth_ns = set->file.birth_ns;
    message->seen_path = set->file.path;
    message->reachable = set->file.reachable;
    message->experts = (uint32_t *)(message + 1);
    for (size_t word = 0; word < set->n_words; word++)
        for (uint64_t bits = set->experts[word]; bits;)
            message->experts[message->n_experts++] = bitmap_pop(&bits, word);
    return message;
}

int pin_set_parse(const Wire__UserPins *message, PinSet **ret) {
    FileLocation file = {message->device, message->inode, message->birth_ns, message->seen_path,
                         message->reachable};
    User *user = user_get(message->uid);
    size_t highest = 0;

    for (size_t i = 0; i < message->n_experts; i++)
        highest = MAX(highest, message->experts[i]);
    if (highest >= MAX_SLICES)
        return fail(EBADMSG, "it pins expert %zu, which no model has", highest);

    PinSet *set = user ? pin_set_new(user, message->path, &file, bitmap_words(highest + 1)) : NULL;
    if (!set)
        return fail_no_memory();
    for (size_t i = 0; i < message->n_experts; i++)
        bitmap_add(set->experts, message->experts[i]);
    pin_set_recount(set);
    *ret = set;
    return 0;
}
