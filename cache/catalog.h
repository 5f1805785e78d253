/* What the cache is told of a model, and of each routing decision. Callers have checked every index. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Equal identities mean equal bytes. */
typedef struct {
    uint64_t id, version;
} FileIdentity;

typedef struct {
    uint32_t layer, n_experts, n_parts;
    uint32_t first_slice;  /* slices are numbered by group, part, expert */
    uint32_t first_expert; /* experts are numbered through the whole model, for the policy */
} Group;

typedef struct {
    uint64_t offset;
    uint32_t length, file;
} Extent;

typedef struct {
    FileIdentity *files;
    Group *groups;
    Extent *extents;
    size_t n_files, n_groups, n_extents;
} Catalog;

typedef struct {
    uint32_t group, n_tokens;
    const uint32_t *experts, *parts;
    const uint32_t *uses; /* tokens per expert; NULL means one each */
    size_t n_experts, n_parts;
} Step;

/* An engine that asks for the parts one by one has still made a single decision. */
static inline bool step_is_decision(const Step *step) {
    for (size_t i = 0; i < step->n_parts; i++)
        if (step->parts[i] == 0)
            return true;
    return false;
}

/* Fills in first_slice and first_expert. Returns the number of slices. */
static inline uint64_t groups_number(Group *groups, size_t n_groups) {
    uint64_t n_slices = 0, n_experts = 0;

    for (size_t g = 0; g < n_groups; g++) {
        groups[g].first_slice = (uint32_t)n_slices;
        groups[g].first_expert = (uint32_t)n_experts;
        n_slices += (uint64_t)groups[g].n_experts * groups[g].n_parts;
        n_experts += groups[g].n_experts;
    }
    return n_slices;
}

static inline uint32_t groups_count_experts(const Group *groups, size_t n_groups) {
    return groups[n_groups - 1].first_expert + groups[n_groups - 1].n_experts;
}

/* The group of an expert that is numbered through the whole model. */
static inline const Group *groups_find(const Group *groups, size_t n_groups, uint32_t expert) {
    while (n_groups > 1) {
        size_t half = n_groups / 2;

        groups += groups[half].first_expert <= expert ? half : 0;
        n_groups -= half;
    }
    return groups;
}

static inline uint32_t group_slice(const Group *group, uint32_t part, uint32_t expert) {
    return group->first_slice + part * group->n_experts + expert;
}
