#include "client/llama/model/registry.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"

/* Its table has several entries for each tensor of the largest models. */
#define RECENT_BITS 13

typedef struct MappedShard MappedShard;
struct MappedShard {
    MappedShard *next;
    PagedModel *model;
    char *base;
    uint32_t shard;
    bool is_new;
    size_t n_tensors, n_mapped;
    MappedTensor tensors[]; /* They are sorted by address. */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static MappedShard *mappings;
static atomic_uint n_mappings;
static atomic_bool has_new;
/* The tensors that were found lately, by a hash of their starts. A model may have thousands of shards to
 * search. */
static MappedTensor *recent[1 << RECENT_BITS];

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static void guard_forks(void) {
    pthread_atfork(lock, unlock, unlock);
}

bool registry_is_empty(void) {
    return !n_mappings;
}

/* The first tensor that ends after `address`. */
static MappedTensor *first_after(MappedShard *mapping, const char *address) {
    size_t low = 0, high = mapping->n_tensors;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (mapping->tensors[middle].start + mapping->tensors[middle].size > address)
            high = middle;
        else
            low = middle + 1;
    }
    return mapping->tensors + low;
}

static bool starts_before(const MappedShard *mapping, const MappedTensor *tensor, const char *end) {
    return tensor < mapping->tensors + mapping->n_tensors && tensor->start < end;
}

uint64_t tensor_name_hash(const char *name) {
    return XXH64(name, strlen(name), 0);
}

int registry_add(PagedModel *model, char *base) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const GgufFile *shard = &model->file.shards[model->file.n_shards - 1];
    MappedShard *mapping = calloc(1, sizeof(MappedShard) + (shard->n_tensors + 1) * sizeof(MappedTensor));

    if (!mapping)
        return fail_no_memory();
    *mapping = (MappedShard){.model = model, .base = base, .shard = (uint32_t)model->file.n_shards - 1};
    for (const GgufTensor *tensor = shard->tensors; tensor < shard->tensors + shard->n_tensors; tensor++)
        if (tensor->size)
            mapping->tensors[mapping->n_tensors++] = (MappedTensor){
                .start = base + tensor->offset,
                .size = tensor->size,
                .model = model,
                .name_hash = tensor_name_hash(tensor->name),
                .kind = gguf_tensor_kind(tensor),
                .mapped = true,
            };
    /* A first shard may hold only metadata. It must still keep the model alive until the next is mapped. */
    if (!mapping->n_tensors)
        mapping->tensors[mapping->n_tensors++] = (MappedTensor){base, 1, model, .mapped = true};
    mapping->n_mapped = mapping->n_tensors;

    pthread_once(&once, guard_forks);
    lock();
    mapping->next = mappings;
    mappings = mapping;
    model->n_mappings++;
    n_mappings++;
    unlock();
    return 0;
}

static void number_tensors(MappedShard *mapping, const expertd_catalog *catalog) {
    for (uint32_t group = 0; group < expertd_catalog_n_groups(catalog); group++)
        for (uint32_t part = 0; part < expertd_catalog_n_parts(catalog, group); part++) {
            const expertd_extent *first = expertd_catalog_extents(catalog, group, part);

            if (first->file != mapping->shard)
                continue;

            MappedTensor *tensor = first_after(mapping, mapping->base + first->offset);
            tensor->group = group;
            tensor->part = part;
        }
}

void registry_complete(PagedModel *model) {
    lock();
    for (MappedShard *mapping = mappings; mapping; mapping = mapping->next)
        if (mapping->model == model) {
            number_tensors(mapping, model->new_catalog);
            mapping->is_new = true;
        }
    model->sessions.catalog = model->new_catalog;
    model->new_catalog = NULL;
    has_new = true;
    unlock();
}

PagedModel *registry_loading(void) {
    PagedModel *model = NULL;

    lock();
    for (const MappedShard *mapping = mappings; mapping && !model; mapping = mapping->next)
        if (mapping->model->file.n_shards && pthread_equal(mapping->model->loader, pthread_self()))
            model = mapping->model;
    unlock();
    return model;
}

void paged_model_free(PagedModel *model) {
    gguf_model_close(&model->file);
    expertd_catalog_unref(model->new_catalog);
    session_pool_deinit(&model->sessions);
    free(model->offloads);
    free(model);
}

static void mapping_free(MappedShard *mapping) {
    if (mapping->model)
        paged_model_free(mapping->model);
    free(mapping);
}

void registry_forget_context(const void *context) {
    lock();
    for (MappedShard *mapping = mappings; mapping; mapping = mapping->next)
        session_pool_forget(&mapping->model->sessions, context);
    unlock();
}

void registry_forget(const char *start, size_t size) {
    MappedShard *dead = NULL;

    if (registry_is_empty())
        return;
    lock();
    for (MappedShard **place = &mappings, *mapping; (mapping = *place);) {
        for (MappedTensor *t = first_after(mapping, start); starts_before(mapping, t, start + size); t++) {
            mapping->n_mapped -= t->mapped;
            t->mapped = false;
        }
        if (mapping->n_mapped) {
            place = &mapping->next;
            continue;
        }
        *place = mapping->next;
        mapping->next = dead;
        dead = mapping;
        n_mappings--;
        if (--mapping->model->n_mappings)
            mapping->model = NULL;
    }
    if (dead)
        memset(recent, 0, sizeof(recent));
    unlock();
    for (MappedShard *next; dead; dead = next) {
        next = dead->next;
        mapping_free(dead);
    }
}

MappedTensor *registry_find_around(const void *address) {
    MappedTensor **known = &recent[(uintptr_t)address * 0x9E3779B97F4A7C15 >> (64 - RECENT_BITS)];

    lock();

    MappedTensor *found = *known && (*known)->start == address && (*known)->mapped ? *known : NULL;
    for (MappedShard *mapping = mappings; mapping && !found; mapping = mapping->next) {
        MappedTensor *tensor = first_after(mapping, address);

        if (starts_before(mapping, tensor, (const char *)address + 1) && tensor->mapped &&
            mapping->model->sessions.catalog)
            *known = found = tensor;
    }
    unlock();
    return found;
}

MappedTensor *registry_find(const void *address) {
    MappedTensor *tensor = registry_find_around(address);

    return tensor && tensor->start == address ? tensor : NULL;
}

const void *registry_find_named(const void *model, const char *name, size_t size) {
    uint64_t hash = tensor_name_hash(name);
    const void *found = NULL;

    lock();
    for (const MappedShard *mapping = mappings; mapping; mapping = mapping->next)
        for (const MappedTensor *t = mapping->tensors; t < mapping->tensors + mapping->n_tensors; t++)
            if (t->model == model && t->mapped && t->name_hash == hash && t->size == size)
                found = t->start;
    unlock();
    return found;
}

void registry_visit_new_tensors(void (*visit)(MappedTensor *)) {
    if (!has_new)
        return;
    lock();
    has_new = false;
    for (MappedShard *mapping = mappings; mapping; mapping = mapping->next) {
        for (size_t i = 0; mapping->is_new && i < mapping->n_tensors; i++)
            if (mapping->tensors[i].mapped)
                visit(&mapping->tensors[i]);
        mapping->is_new = false;
    }
    unlock();
}

bool registry_first_of(unsigned kinds, char **start, char **end) {
    const MappedTensor *first = NULL;

    if (registry_is_empty())
        return false;
    lock();
    for (MappedShard *mapping = mappings; mapping; mapping = mapping->next)
        for (const MappedTensor *t = first_after(mapping, *start);
             starts_before(mapping, t, first ? first->start : *end); t++)
            if ((t->kind & kinds) && t->mapped)
                first = t;
    if (first) {
        *start = MAX(*start, first->start);
        *end = MIN(*end, first->start + first->size);
    }
    unlock();
    return first;
}
