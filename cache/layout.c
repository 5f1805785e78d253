#include <stdlib.h>

#include "base/macros.h"
#include "cache/cache.h"

uint64_t groups_number(Group *groups, size_t n_groups) {
    uint64_t n_slices = 0, n_experts = 0;

    for (size_t g = 0; g < n_groups; g++) {
        groups[g].first_slice = (uint32_t)n_slices;
        groups[g].first_expert = (uint32_t)n_experts;
        n_slices += (uint64_t)groups[g].n_experts * groups[g].n_parts;
        n_experts += groups[g].n_experts;
    }
    return n_slices;
}

static void add_slice(Layout *layout, ExpertSize *expert, uint32_t part, const Extent *extent) {
    bool in_memory = layout->in_memory[extent->file];
    uint64_t block = in_memory ? 0 : block_size_of(extent->length);

    expert->bytes += extent->length;
    expert->blocks += block;
    expert->parts_in_memory |= (uint16_t)(in_memory << part);
    layout->bytes += extent->length;
    layout->blocks += block;
    layout->largest_block = MAX(layout->largest_block, block);
}

bool layout_complete(Layout *layout) {
    const Group *last = &layout->groups[layout->n_groups - 1];
    const Extent *extent = layout->extents;

    layout->n_experts = last->first_expert + last->n_experts;
    layout->experts = calloc(layout->n_experts, sizeof(ExpertSize));
    if (!layout->experts)
        return false;
    for (const Group *group = layout->groups; group <= last; group++)
        for (uint32_t part = 0; part < group->n_parts; part++)
            for (uint32_t expert = 0; expert < group->n_experts; expert++)
                add_slice(layout, &layout->experts[group->first_expert + expert], part, extent++);
    return true;
}

void layout_deinit(Layout *layout) {
    free(layout->groups);
    free(layout->extents);
    free(layout->in_memory);
    free(layout->experts);
    *layout = (Layout){0};
}

const Group *layout_group_of(const Layout *layout, uint32_t expert) {
    const Group *group = layout->groups;

    for (size_t n = layout->n_groups; n > 1; n -= n / 2)
        group += group[n / 2].first_expert <= expert ? n / 2 : 0;
    return group;
}
