#include "client/mx/checkpoint.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"
#include "client/mx/call.h"

/* Each part has two names: the checkpoint's own, and the one that DeepSeek's converter gives. */
static const char *const part_names[DEEPSEEK_PARTS][2] = {
    {"gate_proj.weight_scale_inv", "w1.scale"},
    {"up_proj.weight_scale_inv", "w3.scale"},
    {"down_proj.weight_scale_inv", "w2.scale"},
    {"gate_proj.weight", "w1.weight"},
    {"up_proj.weight", "w3.weight"},
    {"down_proj.weight", "w2.weight"},
};

/* A tensor of an MLP. */
typedef struct {
    uint32_t layer, expert, part, file;
    bool routed, converted;
    const SafeTensor *tensor;
    int mlp_length; /* of its name, up to the expert's number or the part */
} Member;

static bool skip(const char **text, const char *prefix) {
    bool found = text_starts_with(*text, prefix);

    *text += found ? strlen(prefix) : 0;
    return found;
}

static bool take_number(const char **text, uint32_t *ret) {
    char *end;
    unsigned long number = strtoul(*text, &end, 10);

    if (!isdigit((unsigned char)**text) || *end != '.' || number > INT32_MAX)
        return false;
    *ret = (uint32_t)number;
    *text = end + 1;
    return true;
}

static bool recognise(const SafeTensor *tensor, Member *ret) {
    const char *rest = tensor->name;

    *ret = (Member){.tensor = tensor};
    skip(&rest, "model.");
    if (!skip(&rest, "layers.") || !take_number(&rest, &ret->layer) ||
        !(skip(&rest, "mlp.") || skip(&rest, "ffn.")))
        return false;
    ret->routed = !skip(&rest, "shared_experts.") && skip(&rest, "experts.");
    ret->mlp_length = (int)(rest - tensor->name);
    if (ret->routed && !take_number(&rest, &ret->expert))
        return false;
    for (; ret->part < DEEPSEEK_PARTS; ret->part++) {
        ret->converted = strcmp(rest, part_names[ret->part][1]) == 0;
        if (ret->converted || strcmp(rest, part_names[ret->part][0]) == 0)
            return true;
    }
    return false;
}

static int compare_groups(const Member *a, const Member *b) {
    return a->layer != b->layer ? (a->layer < b->layer ? -1 : 1) : b->routed - a->routed;
}

static int compare_members(const void *left, const void *right) {
    const Member *a = left, *b = right;

    if (compare_groups(a, b))
        return compare_groups(a, b);
    return a->expert != b->expert ? (a->expert < b->expert ? -1 : 1) : (int)a->part - (int)b->part;
}

/* After sorting, the members list all parts of one expert before those of the next. */
static int check_complete(const expertd_mx_checkpoint *checkpoint, const Member *members, size_t n) {
    for (size_t i = 0; i < align_up(n, DEEPSEEK_PARTS); i++) {
        uint32_t expert = (uint32_t)(i / DEEPSEEK_PARTS), part = i % DEEPSEEK_PARTS;
        char number[16] = "";

        if (i < n && members[i].expert == expert && members[i].part == part)
            continue;
        if (i < n && i && compare_members(&members[i - 1], &members[i]) == 0)
            return fail(EBADMSG, "%s has %s twice", checkpoint->name, members[i].tensor->name);
        if (members->routed)
            snprintf(number, sizeof(number), "%u.", expert);
        return fail(ENOENT, "%s has no tensor %.*s%s%s", checkpoint->name, members->mlp_length,
                    members->tensor->name, number, part_names[part][members->converted]);
    }
    return 0;
}

static int check_member(const expertd_mx_checkpoint *checkpoint, const Member *member, size_t intermediate) {
    bool is_scale = member->part < DEEPSEEK_MATRICES,
         down = member->part % DEEPSEEK_MATRICES == DEEPSEEK_DOWN;
    size_t unit = is_scale ? SCALE_BLOCK : 1, hidden = checkpoint->hidden;
    TensorShape shape = {2, {(down ? hidden : intermediate) / unit, (down ? intermediate : hidden) / unit}};
    const void *data;

    return safetensors_expect(&checkpoint->shards.files[member->file], member->tensor->name,
                              is_scale ? "F32" : "F8_E4M3", &shape, &data);
}

static int add_parts(expertd_catalog *catalog, const DeepseekGroup *group, const Member *members) {
    expertd_extent *extents = calloc(group->n_experts, sizeof(*extents));

    if (!extents)
        return fail_no_memory();

    int r = expertd_catalog_add_group(catalog, group->layer, group->n_experts);
    for (uint32_t part = 0; r >= 0 && part < DEEPSEEK_PARTS; part++) {
        for (size_t e = 0; e < group->n_experts; e++) {
            const Member *member = &members[e * DEEPSEEK_PARTS + part];

            extents[e] = (expertd_extent){member->tensor->offset, member->tensor->size, member->file};
        }
        r = expertd_catalog_add_part(catalog, part_names[part][0], extents);
    }
    free(extents);
    return r < 0 ? fail(-r, "%s", expertd_error()) : 0;
}

static int add_group(expertd_mx_checkpoint *checkpoint, const Member *members, size_t n) {
    int r = check_complete(checkpoint, members, n);

    if (r < 0)
        return r;

    const SafeTensor *gate = members[DEEPSEEK_MATRICES + DEEPSEEK_GATE].tensor;
    const uint64_t *dims = gate->shape.dims;
    if (gate->shape.n_dims != 2 || !gate->size || (dims[0] | dims[1]) % NEURON_TILE ||
        MAX(dims[0], dims[1]) > LARGEST_DIMENSION)
        return fail(EINVAL, "%s has the shape %s, not two multiples of %d", gate->name,
                    shape_text(&gate->shape).text, NEURON_TILE);
    if (!checkpoint->hidden)
        checkpoint->hidden = dims[1];
    for (size_t i = 0; r == 0 && i < n; i++)
        r = check_member(checkpoint, &members[i], dims[0]);
    if (r < 0)
        return r;
    if (!RESERVE(checkpoint->groups, checkpoint->groups_capacity, checkpoint->n_groups + 1))
        return fail_no_memory();

    DeepseekGroup *group = &checkpoint->groups[checkpoint->n_groups];
    *group = (DeepseekGroup){(uint32_t)checkpoint->n_groups++, members->layer, (uint32_t)(n / DEEPSEEK_PARTS),
                             members->routed, dims[0]};
    return add_parts(checkpoint->catalog, group, members);
}

static int fill_catalog(expertd_mx_checkpoint *checkpoint, Member *members) {
    size_t n = 0;
    int r = 0;

    for (uint32_t f = 0; f < checkpoint->shards.n_files; f++) {
        SafetensorsFile *file = &checkpoint->shards.files[f];

        if (expertd_catalog_add_file(checkpoint->catalog, file->fd) < 0)
            return fail(EINVAL, "%s", expertd_error());
        safetensors_close_descriptor(file);
        for (const SafeTensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++)
            if (recognise(tensor, &members[n]))
                members[n++].file = f;
            else
                checkpoint->other_bytes += tensor->size;
    }
    if (!n)
        return fail(
            ENODATA,
            "%s has no MLP with DeepSeek's names, such as model.layers.3.mlp.experts.0.gate_proj.weight",
            checkpoint->name);
    qsort(members, n, sizeof(*members), compare_members);
    for (size_t first = 0, end = 1; r == 0 && first < n; end++)
        if (end == n || compare_groups(&members[first], &members[end])) {
            r = add_group(checkpoint, members + first, end - first);
            first = end;
        }
    return r;
}

static void read_description(expertd_mx_checkpoint *checkpoint, const char *path) {
    char place[PATH_MAX];
    json_object *config = NULL;
    bool is_file = text_ends_with(path, ".safetensors");

    text_copy_plain(
        checkpoint->name, sizeof(checkpoint->name),
        path_last_component(!is_file && realpath(checkpoint->shards.folder, place) ? place : path));
    snprintf(place, sizeof(place), "%s/config.json", checkpoint->shards.folder);
    if (json_read_file(place, &config) == 0)
        checkpoint->top_k =
            (uint32_t)MAX(json_object_get_int(json_object_object_get(config, "num_experts_per_tok")), 0);
    json_object_put(config);
}

static int read_checkpoint(expertd_mx_checkpoint *checkpoint, const char *path) {
    int r = safetensors_open_shards(&checkpoint->shards, path);
    size_t n_tensors = 1;

    if (r < 0)
        return r;
    read_description(checkpoint, path);
    for (size_t f = 0; f < checkpoint->shards.n_files; f++)
        n_tensors += checkpoint->shards.files[f].n_tensors;

    Member *members = calloc(n_tensors, sizeof(*members));
    r = members && expertd_catalog_new(checkpoint->name, &checkpoint->catalog) == 0
            ? fill_catalog(checkpoint, members)
            : fail_no_memory();
    free(members);
    return r;
}

int expertd_mx_checkpoint_open(const char *path, expertd_mx_checkpoint **ret) {
    if (!path || !ret)
        return fail_null_argument();

    expertd_mx_checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));
    int r = checkpoint ? read_checkpoint(checkpoint, path) : fail_no_memory();
    if (r < 0)
        expertd_mx_checkpoint_close(checkpoint);
    else
        *ret = checkpoint;
    return r;
}

void expertd_mx_checkpoint_close(expertd_mx_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    expertd_catalog_unref(checkpoint->catalog);
    safetensors_close_shards(&checkpoint->shards);
    free(checkpoint->groups);
    free(checkpoint);
}

expertd_catalog *expertd_mx_checkpoint_catalog(const expertd_mx_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->catalog : NULL;
}

size_t expertd_mx_checkpoint_hidden(const expertd_mx_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->hidden : 0;
}

const DeepseekGroup *deepseek_group(const expertd_mx_checkpoint *checkpoint, uint32_t layer, bool routed) {
    for (size_t g = 0; g < checkpoint->n_groups; g++)
        if (checkpoint->groups[g].layer == layer && checkpoint->groups[g].routed == routed)
            return &checkpoint->groups[g];
    return NULL;
}
