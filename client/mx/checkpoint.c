#include "client/mx/checkpoint.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"
#include "client/mx/fp8.h"

#define ELEMENT_TYPE "F8_E4M3"
/* A few changes in a row are outlasted, but a writer that never stops does not hold a call for ever. */
#define MOST_ATTEMPTS 8

/* What a checkpoint's tensor is, going by its name: PREFIXlayers.N.BLOCK.REST */
typedef struct {
    uint32_t layer, expert, part;
    TensorRole role;
    int prefix_length;
    int mlp_length; /* up to the expert's number, or to the part */
    unsigned matrix_spelling, scale_spelling;
} TensorName;

typedef struct {
    char text[64];
} PartName;

static const char *const matrix_names[][N_MATRICES] = {{"gate_proj.", "up_proj.", "down_proj."},
                                                       {"w1.", "w3.", "w2."}};
static const char *const scale_names[] = {"weight_scale_inv", "scale", "weight_scale"};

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

static bool parse_part(const char *text, TensorName *name) {
    for (uint32_t i = 0; i < N_ELEMENTS(matrix_names) * N_MATRICES; i++) {
        if (!skip(&text, matrix_names[i / N_MATRICES][i % N_MATRICES]))
            continue;
        name->matrix_spelling = i / N_MATRICES;
        name->part = i % N_MATRICES;
        for (unsigned s = 0; s < N_ELEMENTS(scale_names); s++)
            if (strcmp(text, scale_names[s]) == 0) {
                name->scale_spelling = s;
                return true;
            }
        name->part += N_MATRICES;
        return strcmp(text, "weight") == 0;
    }
    return false;
}

/* DeepSeek's converter calls the block "ffn", and the correction bias "bias". */
static TensorRole role_beside_experts(const char *text, bool is_converted) {
    if (strcmp(text, "gate.weight") == 0)
        return ROLE_ROUTER;
    if (strcmp(text, "shared_expert_gate.weight") == 0)
        return ROLE_SHARED_GATE;
    if (strcmp(text, is_converted ? "gate.bias" : "gate.expert_bias") == 0)
        return ROLE_BIAS;
    if (!skip(&text, "gate."))
        skip(&text, "experts.");
    return strcmp(text, "e_score_correction_bias") == 0 ? ROLE_BIAS : ROLE_UNKNOWN;
}

/* Returns false for a tensor that plays no part in a layer's MLP or MoE block. */
static bool name_parse(const char *text, TensorName *ret) {
    const char *inner = strstr(text, ".layers.");
    const char *rest = inner && !text_starts_with(text, "layers.") ? inner + 1 : text;

    *ret = (TensorName){.prefix_length = (int)(rest - text)};
    /* A module for predicting several tokens numbers its layers from 0 again. Inputs are scaled as they come,
     * so stored scales for them are not needed. */
    if (memmem(text, (size_t)ret->prefix_length, "mtp", strlen("mtp")) ||
        text_ends_with(text, ".input_scale") || !skip(&rest, "layers.") || !take_number(&rest, &ret->layer))
        return false;

    bool is_converted = skip(&rest, "ffn.");
    if (!is_converted && !skip(&rest, "mlp.") && !skip(&rest, "block_sparse_moe."))
        return false;

    const char *member = rest;
    bool is_routed =
        !skip(&rest, "shared_experts.") && !skip(&rest, "shared_expert.") && skip(&rest, "experts.");
    ret->mlp_length = (int)(rest - text);
    if ((!is_routed || take_number(&rest, &ret->expert)) && parse_part(rest, ret))
        ret->role = is_routed ? ROLE_ROUTED : ROLE_SHARED;
    else
        ret->role = role_beside_experts(member, is_converted);
    return true;
}

/* Like "gate_proj.weight", in the spellings of `like`. */
static PartName name_of_part(const TensorName *like, uint32_t part) {
    PartName name;

    snprintf(name.text, sizeof(name.text), "%s%s", matrix_names[like->matrix_spelling][part % N_MATRICES],
             part < N_MATRICES ? scale_names[like->scale_spelling] : "weight");
    return name;
}

/* A tensor of a layer's MLP or MoE block. */
typedef struct {
    TensorName name;
    TensorPlace place;
} Member;

static int compare_numbers(uint32_t a, uint32_t b) {
    return (a > b) - (a < b);
}

static int compare_roles(const TensorName *a, const TensorName *b) {
    return a->layer != b->layer ? compare_numbers(a->layer, b->layer) : compare_numbers(a->role, b->role);
}

static int compare_members(const void *left, const void *right) {
    const TensorName *a = &((const Member *)left)->name, *b = &((const Member *)right)->name;

    if (compare_roles(a, b))
        return compare_roles(a, b);
    return a->expert != b->expert ? compare_numbers(a->expert, b->expert) : compare_numbers(a->part, b->part);
}

/* After sorting, the members list all parts of one expert before those of the next. */
static int check_complete(const expertd_mx_checkpoint *checkpoint, const Member *members, size_t n) {
    for (size_t i = 0; i < align_up(n, N_PARTS); i++) {
        uint32_t expert = (uint32_t)(i / N_PARTS), part = i % N_PARTS;
        char number[16] = "";

        if (i < n && members[i].name.expert == expert && members[i].name.part == part)
            continue;
        if (i < n && i && compare_members(&members[i - 1], &members[i]) == 0)
            return fail(EBADMSG, "%s has %s twice", checkpoint->name, members[i].place.tensor->name);
        if (members->name.role == ROLE_ROUTED)
            snprintf(number, sizeof(number), "%u.", expert);
        return fail(ENOENT, "%s has no tensor %.*s%s%s", checkpoint->name, members->name.mlp_length,
                    members->place.tensor->name, number, name_of_part(&members->name, part).text);
    }
    return 0;
}

/* The first expert's scales set the type for the rest. */
static int check_member(const Member *member, size_t hidden, ExpertGroup *group, const Member *of_first) {
    const TensorPlace *place = &member->place;
    uint32_t part = member->name.part;
    bool is_scale = part < N_MATRICES, down = part % N_MATRICES == MATRIX_DOWN;
    size_t unit = is_scale ? SCALE_BLOCK : 1, intermediate = group->intermediate;
    TensorShape shape = {2, {(down ? hidden : intermediate) / unit, (down ? intermediate : hidden) / unit}};
    Numbers numbers = {0};

    if (!is_scale || member != of_first)
        return safetensors_expect(place->file, place->tensor->name,
                                  is_scale ? of_first->place.tensor->type : ELEMENT_TYPE, &shape,
                                  &numbers.data);

    int r = numbers_expect_scales(place->file, place->tensor->name, &shape, &numbers);
    group->scale_types[part] = numbers.type;
    return r;
}

static int add_parts(const expertd_mx_checkpoint *checkpoint, const ExpertGroup *group,
                     const Member *members) {
    expertd_extent *extents = calloc(group->n_experts, sizeof(*extents));

    if (!extents)
        return fail_no_memory();

    int r = expertd_catalog_add_group(checkpoint->catalog, members->name.layer, group->n_experts);
    for (uint32_t part = 0; r >= 0 && part < N_PARTS; part++) {
        for (size_t e = 0; e < group->n_experts; e++) {
            const TensorPlace *place = &members[e * N_PARTS + part].place;

            extents[e] = (expertd_extent){place->tensor->offset, place->tensor->size,
                                          (uint32_t)(place->file - checkpoint->shards.files)};
        }
        r = expertd_catalog_add_part(checkpoint->catalog, name_of_part(&(TensorName){0}, part).text, extents);
    }
    free(extents);
    return r < 0 ? fail(-r, "%s", expertd_error()) : 0;
}

static int add_group(expertd_mx_checkpoint *checkpoint, const Member *members, size_t n, ExpertGroup *group) {
    int r = check_complete(checkpoint, members, n);

    if (r < 0)
        return r;

    const SafeTensor *gate = members[N_MATRICES + MATRIX_GATE].place.tensor;
    const uint64_t *dims = gate->shape.dims;
    if (gate->shape.n_dims != 2 || !is_dimension(dims[0], SCALE_BLOCK) || !is_dimension(dims[1], SCALE_BLOCK))
        return fail(EINVAL, "%s has the shape %s, not two multiples of %d", gate->name,
                    shape_text(&gate->shape).text, SCALE_BLOCK);
    if (!checkpoint->hidden)
        checkpoint->hidden = dims[1];
    *group = (ExpertGroup){expertd_catalog_n_groups(checkpoint->catalog), (uint32_t)(n / N_PARTS), dims[0]};
    for (size_t i = 0; r == 0 && i < n; i++) {
        r = check_member(&members[i], checkpoint->hidden, group, &members[i % N_PARTS]);
        checkpoint->other_bytes -= members[i].place.tensor->size;
    }
    return r < 0 ? r : add_parts(checkpoint, group, members);
}

/* Checkpoints leave some MLPs unquantised. Those have no scales, and stay outside the catalog. */
static bool is_quantised(const Member *members, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (members[i].name.part < N_MATRICES || strcmp(members[i].place.tensor->type, ELEMENT_TYPE) == 0)
            return true;
    return false;
}

/* The members have one layer and one role. */
static int add_members(expertd_mx_checkpoint *checkpoint, const Member *members, size_t n) {
    TensorRole role = members->name.role;

    if (!checkpoint->n_layers || checkpoint->layers[checkpoint->n_layers - 1].number != members->name.layer) {
        if (!RESERVE(checkpoint->layers, checkpoint->layers_capacity, checkpoint->n_layers + 1))
            return fail_no_memory();
        checkpoint->layers[checkpoint->n_layers++] = (CheckpointLayer){members->name.layer};
    }

    CheckpointLayer *layer = &checkpoint->layers[checkpoint->n_layers - 1];
    if (role <= ROLE_SHARED && is_quantised(members, n))
        return add_group(checkpoint, members, n, role == ROLE_ROUTED ? &layer->routed : &layer->shared);
    layer->by_role[role] = members->place;
    return 0;
}

/* A vision tower has layers too, under another prefix. The language model is the deepest that has experts. */
static size_t keep_language_model(Member *members, size_t n) {
    Member best = members[0];
    size_t n_kept = 0;

    for (size_t i = 1; i < n; i++) {
        int lead = (members[i].name.role == ROLE_ROUTED) - (best.name.role == ROLE_ROUTED);

        if (lead > 0 || (lead == 0 && members[i].name.layer > best.name.layer))
            best = members[i];
    }
    for (size_t i = 0; i < n; i++)
        if (members[i].name.prefix_length == best.name.prefix_length &&
            strncmp(members[i].place.tensor->name, best.place.tensor->name,
                    (size_t)best.name.prefix_length) == 0)
            members[n_kept++] = members[i];
    return n_kept;
}

static int fill_catalog(expertd_mx_checkpoint *checkpoint, Member *members) {
    size_t n = 0;
    int r = 0;

    for (uint32_t f = 0; f < checkpoint->shards.n_files; f++) {
        SafetensorsFile *file = &checkpoint->shards.files[f];

        if (expertd_catalog_add_file(checkpoint->catalog, file->fd) < 0)
            return fail(EINVAL, "%s", expertd_error());
        safetensors_close_descriptor(file);
        for (const SafeTensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors; tensor++) {
            checkpoint->other_bytes += tensor->size;
            if (name_parse(tensor->name, &members[n].name))
                members[n++].place = (TensorPlace){file, tensor};
        }
    }
    n = keep_language_model(members, n);
    qsort(members, n, sizeof(*members), compare_members);
    for (size_t first = 0, end = 1; r == 0 && first < n; end++)
        if (end == n || compare_roles(&members[first].name, &members[end].name)) {
            r = add_members(checkpoint, members + first, end - first);
            first = end;
        }
    if (r == 0 && !expertd_catalog_n_groups(checkpoint->catalog))
        return fail(ENODATA,
                    "%s has no MLP in FP8, such as model.layers.3.mlp.experts.0.gate_proj.weight of the "
                    "type " ELEMENT_TYPE,
                    checkpoint->name);
    return r;
}

static void read_description(expertd_mx_checkpoint *checkpoint, const char *path) {
    char place[PATH_MAX];
    bool is_file = text_ends_with(path, ".safetensors");

    text_copy_plain(
        checkpoint->name, sizeof(checkpoint->name),
        path_last_component(!is_file && realpath(checkpoint->shards.folder, place) ? place : path));
    snprintf(checkpoint->config_path, PATH_MAX, "%s/config.json", checkpoint->shards.folder);
    checkpoint->config_result = block_config_read(checkpoint->config_path, &checkpoint->config);
    if (checkpoint->config_result < 0)
        text_copy_plain(checkpoint->config_fault, sizeof(checkpoint->config_fault), error_text());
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

int checkpoint_read(const char *path, expertd_mx_checkpoint **ret) {
    expertd_mx_checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));
    int r = checkpoint ? read_checkpoint(checkpoint, path) : fail_no_memory();

    if (r < 0)
        expertd_mx_checkpoint_close(checkpoint);
    else
        *ret = checkpoint;
    return r;
}

/* A block's dense weights are its router's. Other tensors are the caller's business. */
static int watch_files(const expertd_mx_checkpoint *checkpoint) {
    const SafetensorsShards *shards = &checkpoint->shards;
    uint64_t *layouts = calloc(shards->n_files, sizeof(*layouts));
    expertd_extent *dense = calloc(checkpoint->n_layers * N_ROLES, sizeof(*dense));
    size_t n_dense = 0;
    int r = layouts && dense ? 0 : fail_no_memory();

    for (size_t f = 0; r == 0 && f < shards->n_files; f++)
        layouts[f] = safetensors_layout(&shards->files[f]);
    for (size_t i = 0; r == 0 && i < checkpoint->n_layers; i++)
        for (TensorRole role = ROLE_ROUTER; role <= ROLE_SHARED_GATE; role++) {
            const TensorPlace *place = &checkpoint->layers[i].by_role[role];

            if (place->tensor)
                dense[n_dense++] = (expertd_extent){place->tensor->offset, place->tensor->size,
                                                    (uint32_t)(place->file - shards->files)};
        }
    if (r == 0 && (r = expertd_catalog_watch(checkpoint->catalog, layouts, safetensors_read_layout, dense,
                                             n_dense)) < 0)
        r = fail(-r, "%s", expertd_error());
    free(layouts);
    free(dense);
    return r;
}

int expertd_mx_checkpoint_open(const char *path, expertd_mx_checkpoint **ret) {
    expertd_mx_checkpoint *checkpoint = NULL;
    int r = path && ret ? checkpoint_read(path, &checkpoint) : fail_null_argument();

    if (r == 0)
        r = watch_files(checkpoint);
    if (r < 0)
        expertd_mx_checkpoint_close(checkpoint);
    else
        *ret = checkpoint;
    return r;
}

static int settle(const expertd_mx_checkpoint *checkpoint, uint64_t *ret_version) {
    int r = expertd_catalog_settle(checkpoint->catalog, ret_version);

    return r > 0 ? fail(EAGAIN, "the files of %s keep changing; try again when that has stopped",
                        checkpoint->name)
           : r   ? fail(-r, "%s", expertd_error())
                 : 0;
}

int checkpoint_compute(const expertd_mx_checkpoint *checkpoint, int (*compute)(void *job), void *job) {
    uint64_t before = 0, after = 0;
    /* Routers are read through a mapping, which would fault past the end of a truncated shard. */
    int r = settle(checkpoint, &after);

    for (int n = 0; r == 0 && n < MOST_ATTEMPTS; n++) {
        int result = compute(job);

        before = after;
        r = settle(checkpoint, &after);
        if (r == 0 && after == before)
            return result;
    }
    return r < 0 ? r
                 : fail(EAGAIN, "the files of %s changed during each of %d attempts", checkpoint->name,
                        MOST_ATTEMPTS);
}

void expertd_mx_checkpoint_close(expertd_mx_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    expertd_catalog_unref(checkpoint->catalog);
    safetensors_close_shards(&checkpoint->shards);
    free(checkpoint->layers);
    free(checkpoint);
}

expertd_catalog *expertd_mx_checkpoint_catalog(const expertd_mx_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->catalog : NULL;
}

size_t expertd_mx_checkpoint_hidden(const expertd_mx_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->hidden : 0;
}

const CheckpointLayer *checkpoint_layer(const expertd_mx_checkpoint *checkpoint, uint32_t number) {
    for (size_t i = 0; checkpoint && i < checkpoint->n_layers; i++)
        if (checkpoint->layers[i].number == number)
            return &checkpoint->layers[i];
    return NULL;
}

int checkpoint_require_layer(const expertd_mx_checkpoint *checkpoint, uint32_t number,
                             const CheckpointLayer **ret) {
    const CheckpointLayer *layer = *ret = checkpoint_layer(checkpoint, number);

    if (!layer)
        return fail(ENOENT, "%s has no layer %u; its last is %u", checkpoint->name, number,
                    checkpoint->layers[checkpoint->n_layers - 1].number);
    if (!layer->routed.n_experts && !layer->shared.n_experts)
        return fail(ENOENT, "layer %u of %s has no MLP in FP8", number, checkpoint->name);
    return 0;
}

uint32_t expertd_mx_checkpoint_experts(const expertd_mx_checkpoint *checkpoint, uint32_t layer) {
    const CheckpointLayer *found = checkpoint_layer(checkpoint, layer);

    return found ? found->routed.n_experts : 0;
}

uint32_t expertd_mx_checkpoint_top_k(const expertd_mx_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->config.top_k : 0;
}
