#include "client/mx/config.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "client/formats/safetensors.h"
#include "client/routing/scores.h"
#include "proto/bounds.h"

/* It is far above any real one, and keeps a wrong file from filling the memory. */
#define LARGEST_CONFIG (16 * MIB)

#define DEEPSEEK_V2 (HAS_SHARED | READS_METHOD)
#define DEEPSEEK_V3 (HAS_SIGMOID | HAS_SHARED | NORMALISES | READS_NORM | READS_GROUPS)
#define QWEN2 (HAS_SHARED | GATES_SHARED | READS_NORM)
#define SCALE "routed_scaling_factor"

/* tests/mx/test_model_types.py checks every row, and that every other type is refused. */
static const Architecture architectures[] = {
    {"axk2", DEEPSEEK_V3 | MASKS_WITH_ZERO | NULL_GROUPS, 8, 2.5F, SCALE},
    {"beam", DEEPSEEK_V3 & ~HAS_SHARED, 8, 2.5F, SCALE, 8, 4},
    {"cohere2_moe", HAS_SHARED | AVERAGES_SHARED | NORMALISES, 2, 1},
    {"deepseek_ocr2_text", DEEPSEEK_V2, 0, 1, SCALE},
    {"deepseek_v2", DEEPSEEK_V2, 0, 1, SCALE},
    {"deepseek_v3", DEEPSEEK_V3, 8, 2.5F, SCALE, 8, 4},
    {"deepseek_v32", DEEPSEEK_V3, 8, 2.5F, SCALE, 8, 4},
    {"dots1", DEEPSEEK_V3 & ~NORMALISES, 0, 1, SCALE},
    {"dots3_note_text", DEEPSEEK_V3, 8, 1, SCALE},
    {"exaone_moe", DEEPSEEK_V3, 8, 2.5F, SCALE},
    {"flex_olmo", READS_NORM, 5, 1},
    {"glm4_moe", DEEPSEEK_V3, 8, 1, SCALE},
    {"glm4_moe_lite", DEEPSEEK_V3, 4, 1.8F, SCALE},
    {"glm4v_moe_text", DEEPSEEK_V3, 8, 1, SCALE},
    {"glm_moe_dsa", DEEPSEEK_V3, 8, 2.5F, SCALE},
    {"granitemoe", NORMALISES, 2, 1},
    {"granitemoehybrid", NORMALISES, 2, 1},
    {"granitemoeshared", NORMALISES, 2, 1},
    {"kimi_k2", DEEPSEEK_V3, 8, 2.5F, SCALE, 8, 4},
    {"laguna", HAS_SIGMOID | HAS_SHARED | NORMALISES, 8, 1, "moe_routed_scaling_factor"},
    {"lara_mini", HAS_SHARED | NORMALISES | READS_NORM, 4, 1},
    {"mellum", NORMALISES | READS_NORM, 8, 1},
    {"mimo_v2_flash", (DEEPSEEK_V3 & ~HAS_SHARED) | NULL_SCALE, 8, 1, SCALE},
    {"minicpm5_moe", DEEPSEEK_V3, 16, 3.66F, SCALE},
    {"minimax", NORMALISES, 2, 1},
    {"minimax_m2", HAS_SIGMOID | NORMALISES, 8, 1},
    {"mistral4", DEEPSEEK_V3 & ~HAS_SIGMOID, 4, 1, SCALE},
    {"mistral_large4_text", HAS_SHARED | NORMALISES | READS_GROUPS, 4, 1, SCALE},
    {"mixtral", NORMALISES, 2, 1},
    {"olmoe", READS_NORM, 8, 1},
    {"param2moe", DEEPSEEK_V3, 6, 2.5F, SCALE},
    {"qwen2_moe", QWEN2, 4, 1},
    {"qwen3_5_moe_text", HAS_SHARED | GATES_SHARED | NORMALISES, 8, 1},
    {"qwen3_moe", READS_NORM, 8, 1},
    {"qwen3_next", QWEN2 | NORMALISES, 10, 1},
    {"qwen3_omni_moe_talker_text", QWEN2, 8, 1},
    {"qwen3_omni_moe_text", NORMALISES | READS_NORM, 8, 1},
    {"qwen3_vl_moe_text", NORMALISES, 4, 1},
    {"qwen4_exp_text", QWEN2 | NORMALISES, 10, 1},
    {"qwen4_moe_text", QWEN2 | NORMALISES, 10, 1},
    {"sarvam_mla", DEEPSEEK_V3, 8, 2.5F, SCALE},
    {"sarvam_moe", DEEPSEEK_V3, 6, 2.5F, SCALE},
    {"solar_open", DEEPSEEK_V3, 8, 1, SCALE},
    {"step3p5", HAS_SIGMOID | HAS_SHARED | NORMALISES | ONLY_SILU, 8, 1, "moe_router_scaling_factor"},
    {"unlimited_ocr_text", DEEPSEEK_V2, 6, 1, SCALE},
};

static const Architecture *architecture_find(const char *type) {
    for (size_t i = 0; i < N_ELEMENTS(architectures); i++)
        if (strcmp(architectures[i].type, type) == 0)
            return &architectures[i];
    return NULL;
}

/* It keeps the first failure, so that keys can be read one after another. */
typedef struct {
    json_object *object;
    const Architecture *architecture;
    int result;
} Reader;

static json_object *get(const Reader *reader, const char *key) {
    return json_object_object_get(reader->object, key);
}

static bool has(const Reader *reader, Trait trait) {
    return reader->architecture->traits & trait;
}

static void refuse(Reader *reader, const char *key, const char *expected) {
    if (reader->result < 0)
        return;
    reader->result =
        json_object_object_get_ex(reader->object, key, NULL)
            ? fail(EINVAL, "%s is %s, not %s", key, json_object_to_json_string(get(reader, key)), expected)
            : fail(EINVAL, "%s is missing", key);
}

/* Returns NULL for a key that is absent, as well as for a wrong one. Null is wrong unless `may_be_null`. */
static json_object *read_value(Reader *reader, const char *key, json_type type, bool may_be_null,
                               const char *expected) {
    json_object *value = NULL;

    if (!json_object_object_get_ex(reader->object, key, &value) || (!value && may_be_null) ||
        json_object_is_type(value, type) ||
        (type == json_type_double && json_object_is_type(value, json_type_int)))
        return value;
    refuse(reader, key, expected);
    return NULL;
}

static uint32_t read_count(Reader *reader, const char *key, bool may_be_null, uint32_t otherwise) {
    json_object *value = read_value(reader, key, json_type_int, may_be_null, "a whole number");
    int64_t count = json_object_get_int64(value);

    if (value && (count < 1 || count > MAX_EXPERTS))
        refuse(reader, key, "from 1 to 65536");
    return count < 1 || count > MAX_EXPERTS ? otherwise : (uint32_t)count;
}

/* The next two are for keys that the type does not read, or whose other values expertd cannot compute. */

static void expect_text(Reader *reader, const char *key, const char *expected) {
    char words[128];

    snprintf(words, sizeof(words), "%s, which is what expertd computes for %s", expected,
             reader->architecture->type);
    if (get(reader, key) && strcmp(json_object_get_string(get(reader, key)), expected) != 0)
        refuse(reader, key, words);
}

/* False counts as 0, and a list has a number or a null for each layer. */
static void expect_number(Reader *reader, const char *key, float expected) {
    json_object *value = get(reader, key);
    bool is_list = json_object_is_type(value, json_type_array);
    char words[128];

    snprintf(words, sizeof(words), "%g, which is what expertd computes for %s", expected,
             reader->architecture->type);
    for (size_t i = 0; i < (is_list ? json_object_array_length(value) : 1); i++) {
        json_object *number = is_list ? json_object_array_get_idx(value, i) : value;

        if (number && (json_object_is_type(number, json_type_string) ||
                       (float)json_object_get_double(number) != expected))
            refuse(reader, key, words);
    }
}

static void read_counts(Reader *reader, BlockConfig *config) {
    static const char *const keys[] = {"n_routed_experts", "num_experts", "num_local_experts",
                                       "moe_num_experts"};

    config->top_k = read_count(reader, "num_experts_per_tok", false, reader->architecture->top_k);
    if (!config->top_k)
        refuse(reader, "num_experts_per_tok", "");
    expect_number(reader, "moe_top_k", (float)config->top_k);
    for (size_t i = 0; i < N_ELEMENTS(keys); i++)
        if (config->n_experts)
            expect_number(reader, keys[i], (float)config->n_experts);
        else
            config->n_experts = read_count(reader, keys[i], true, 0);
    if (!config->n_experts)
        refuse(reader, "num_experts", "a whole number");
}

static void read_groups(Reader *reader, BlockConfig *config) {
    const Architecture *architecture = reader->architecture;

    config->n_groups = config->n_groups_kept = 1;
    if (has(reader, READS_GROUPS)) {
        bool may_be_null = has(reader, NULL_GROUPS);

        config->n_groups = read_count(reader, "n_group", may_be_null, MAX(architecture->n_groups, 1));
        config->n_groups_kept =
            read_count(reader, "topk_group", may_be_null, MAX(architecture->n_groups_kept, 1));
        if (may_be_null && !get(reader, "n_group") != !get(reader, "topk_group"))
            refuse(reader, get(reader, "n_group") ? "topk_group" : "n_group", "a whole number");
    } else if (has(reader, READS_METHOD)) {
        read_value(reader, "topk_method", json_type_string, false, "greedy");
    } else {
        expect_number(reader, "n_group", 1);
    }
    if (config->n_groups > MOST_EXPERT_GROUPS)
        refuse(reader, "n_group", "from 1 to 64");
    if (config->n_groups_kept > config->n_groups)
        refuse(reader, "topk_group", "from 1 to n_group");
    expect_text(reader, "topk_method",
                has(reader, HAS_SIGMOID) || config->n_groups > 1 ? "noaux_tc" : "greedy");
}

static void read_weighting(Reader *reader, BlockConfig *config) {
    static const char *const scales[] = {"routed_scaling_factor", "moe_routed_scaling_factor",
                                         "moe_router_scaling_factor"};
    static const char *const scorings[] = {"scoring_func", "score_function", "expert_selection_fn",
                                           "moe_router_activation"};
    const char *key = reader->architecture->scale_key;
    json_object *scale =
        key ? read_value(reader, key, json_type_double, has(reader, NULL_SCALE), "a number") : NULL;
    json_object *normalises =
        read_value(reader, "norm_topk_prob", json_type_boolean, !has(reader, READS_NORM), "true or false");

    config->normalises =
        normalises && has(reader, READS_NORM) ? json_object_get_boolean(normalises) : has(reader, NORMALISES);
    expect_text(reader, "norm_topk_prob", config->normalises ? "true" : "false");
    config->scale = scale ? (float)json_object_get_double(scale) : reader->architecture->scale;
    if (scale && !isfinite(config->scale))
        refuse(reader, key, "a finite number");
    for (size_t i = 0; i < N_ELEMENTS(scales); i++)
        expect_number(reader, scales[i], config->scale);
    for (size_t i = 0; i < N_ELEMENTS(scorings); i++)
        expect_text(reader, scorings[i], has(reader, HAS_SIGMOID) ? "sigmoid" : "softmax");
    expect_number(reader, "use_routing_bias", has(reader, HAS_SIGMOID));
    expect_number(reader, "moe_router_logit_softcapping", 0);
    expect_number(reader, "moe_apply_router_weight_on_input", 0);
}

static void read_sharing(Reader *reader, BlockConfig *config) {
    const char *strategy = "shared_expert_combination_strategy";

    config->may_share = has(reader, HAS_SHARED) && (!has(reader, AVERAGES_SHARED) || get(reader, strategy));
    config->must_share = json_object_get_int(get(reader, "n_shared_experts")) > 0 ||
                         json_object_get_int(get(reader, "num_shared_experts")) > 0;
    if (config->must_share)
        expect_text(reader, strategy, "sum");
    config->may_share &= config->must_share || !has(reader, AVERAGES_SHARED);
}

static void read_activation(Reader *reader, BlockConfig *config) {
    static const char *const names[] = {[EXPERTD_MX_SILU] = "silu",
                                        [EXPERTD_MX_GELU] = "gelu",
                                        [EXPERTD_MX_GELU_TANH] = "gelu_pytorch_tanh",
                                        [EXPERTD_MX_SWISH] = "quick_gelu",
                                        [EXPERTD_MX_RELU] = "relu"};
    static const char *const clamps[] = {"swiglu_limit", "swiglu_limits", "swiglu_limits_shared"};
    const char *expected = "silu, gelu, gelu_pytorch_tanh, quick_gelu or relu";
    json_object *value = read_value(reader, "hidden_act", json_type_string, false, expected);

    while (value && config->activation < N_ELEMENTS(names) &&
           strcmp(json_object_get_string(value), names[config->activation]) != 0)
        config->activation++;
    if (config->activation == N_ELEMENTS(names))
        refuse(reader, "hidden_act", expected);
    if (has(reader, ONLY_SILU))
        expect_text(reader, "hidden_act", "silu");
    for (size_t i = 0; i < N_ELEMENTS(clamps); i++)
        expect_number(reader, clamps[i], 0);
}

/* A model that also sees or hears keeps its language model's keys one level down. Transformers takes their
 * type from the whole model's, where that has a language model of its own. */
static Reader reader_of(json_object *root) {
    json_object *nested = json_object_object_get(root, "text_config");
    Reader reader = {json_object_is_type(nested, json_type_object) ? nested : root};
    const char *outer = json_object_get_string(json_object_object_get(root, "model_type"));
    const char *type = json_object_get_string(get(&reader, "model_type"));
    char own[128];

    snprintf(own, sizeof(own), "%s_text", outer ? outer : "");
    reader.architecture = reader.object != root ? architecture_find(own) : NULL;
    if (!reader.architecture && type)
        reader.architecture = architecture_find(type);
    if (!reader.architecture)
        refuse(&reader, "model_type", "a type whose router expertd knows");
    return reader;
}

int block_config_read(const char *path, BlockConfig *ret) {
    json_object *root = NULL;
    int r = json_read_file(path, LARGEST_CONFIG, &root);

    *ret = (BlockConfig){0};
    if (r < 0)
        return r;

    Reader reader = reader_of(root);
    ret->architecture = reader.architecture;
    if (reader.architecture) {
        read_counts(&reader, ret);
        read_groups(&reader, ret);
        read_weighting(&reader, ret);
        read_sharing(&reader, ret);
        read_activation(&reader, ret);
    } else {
        ret->top_k = read_count(&reader, "num_experts_per_tok", true, 0);
    }
    json_object_put(root);
    return reader.result < 0 ? fail(EINVAL, "%s: %s", path, error_text()) : 0;
}
