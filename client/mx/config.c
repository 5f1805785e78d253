#include "client/mx/config.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "client/formats/safetensors.h"
#include "client/routing/scores.h"
#include "proto/bounds.h"

/* It keeps the first failure, so that keys can be read one after another. */
typedef struct {
    json_object *object;
    int result;
} Reader;

static void refuse(Reader *reader, const char *key, const char *expected) {
    if (reader->result == 0)
        reader->result =
            fail(EINVAL, "%s is %s, not %s", key,
                 json_object_to_json_string(json_object_object_get(reader->object, key)), expected);
}

/* Returns NULL for a key that is absent or null, as well as for a wrong one. */
static json_object *read_value(Reader *reader, const char *key, json_type type, const char *expected) {
    json_object *value = json_object_object_get(reader->object, key);

    if (!value || json_object_is_type(value, type) ||
        (type == json_type_double && json_object_is_type(value, json_type_int)))
        return value;
    refuse(reader, key, expected);
    return NULL;
}

static uint32_t read_count(Reader *reader, const char *key, uint32_t otherwise) {
    json_object *value = read_value(reader, key, json_type_int, "a whole number");
    int64_t count = json_object_get_int64(value);

    if (value && (count < 1 || count > MAX_EXPERTS))
        refuse(reader, key, "from 1 to 65536");
    return count < 1 || count > MAX_EXPERTS ? otherwise : (uint32_t)count;
}

/* Returns the index of the key's value among `names`, which ends with NULL, or -1. */
static int find_name(json_object *value, const char *const *names) {
    for (int i = 0; value && names[i]; i++)
        if (strcmp(json_object_get_string(value), names[i]) == 0)
            return i;
    return -1;
}

static int read_choice(Reader *reader, const char *key, const char *const *names, const char *expected) {
    json_object *value = json_object_object_get(reader->object, key);
    int choice = find_name(value, names);

    if (value && choice < 0)
        refuse(reader, key, expected);
    return choice;
}

static void read_groups(Reader *reader, BlockConfig *config) {
    enum { GREEDY, CORRECTED };
    int method = read_choice(reader, "topk_method", (const char *[]){"greedy", "noaux_tc", NULL},
                             "greedy or noaux_tc");

    config->n_groups = method == GREEDY ? 1 : read_count(reader, "n_group", 1);
    config->n_groups_kept = config->n_groups == 1 ? 1 : read_count(reader, "topk_group", 0);
    config->needs_bias = method == CORRECTED || config->n_groups > 1;
    if (config->n_groups > MOST_EXPERT_GROUPS)
        refuse(reader, "n_group", "from 1 to 64");
    if (!config->n_groups_kept || config->n_groups_kept > config->n_groups)
        refuse(reader, "topk_group", "from 1 to n_group");
}

static void read_weighting(Reader *reader, BlockConfig *config) {
    /* The other architectures normalise unless they are told not to, and some have no key for it. */
    static const char *const unnormalised[] = {"deepseek_v2", "olmoe", "qwen2_moe", "qwen3_moe", NULL};
    json_object *normalises = read_value(reader, "norm_topk_prob", json_type_boolean, "true or false");
    json_object *scale = read_value(reader, "routed_scaling_factor", json_type_double, "a number");

    config->scoring = 1 + read_choice(reader, "scoring_func", (const char *[]){"softmax", "sigmoid", NULL},
                                      "softmax or sigmoid");
    config->normalises =
        normalises ? json_object_get_boolean(normalises)
                   : find_name(json_object_object_get(reader->object, "model_type"), unnormalised) < 0;
    config->scale = scale ? (float)json_object_get_double(scale) : 1;
    if (!isfinite(config->scale))
        refuse(reader, "routed_scaling_factor", "a finite number");
}

static void read_activation(Reader *reader, BlockConfig *config) {
    static const char *const names[] = {[EXPERTD_MX_SILU] = "silu",
                                        [EXPERTD_MX_GELU] = "gelu",
                                        [EXPERTD_MX_GELU_TANH] = "gelu_pytorch_tanh",
                                        [EXPERTD_MX_SWISH] = "quick_gelu",
                                        [EXPERTD_MX_RELU] = "relu",
                                        NULL};
    int choice =
        read_choice(reader, "hidden_act", names, "silu, gelu, gelu_pytorch_tanh, quick_gelu or relu");

    config->activation = choice < 0 ? EXPERTD_MX_SILU : (expertd_mx_activation)choice;
    if (json_object_get_double(json_object_object_get(reader->object, "swiglu_limit")) != 0)
        refuse(reader, "swiglu_limit", "absent, and expertd cannot clamp activations");
}

int block_config_read(const char *path, BlockConfig *ret) {
    json_object *root = NULL;
    int r = json_read_file(path, 16 * MIB, &root);

    *ret = (BlockConfig){0};
    if (r < 0)
        return r;

    /* A model that also sees or hears keeps its language model's keys one level down. */
    json_object *nested = json_object_object_get(root, "text_config");
    Reader reader = {json_object_is_type(nested, json_type_object) ? nested : root};

    ret->top_k = read_count(&reader, "num_experts_per_tok", 0);
    if (!ret->top_k && reader.result == 0)
        reader.result = fail(EINVAL, "num_experts_per_tok is missing");
    ret->n_experts =
        read_count(&reader, "n_routed_experts",
                   read_count(&reader, "num_experts", read_count(&reader, "num_local_experts", 0)));
    read_groups(&reader, ret);
    read_weighting(&reader, ret);
    read_activation(&reader, ret);
    json_object_put(root);
    return reader.result < 0 ? fail(EINVAL, "%s: %s", path, error_text()) : 0;
}
