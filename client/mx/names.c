#include "client/mx/names.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/text.h"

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

bool name_parse(const char *text, TensorName *ret) {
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

PartName name_of_part(const TensorName *like, uint32_t part) {
    PartName name;

    snprintf(name.text, sizeof(name.text), "%s%s", matrix_names[like->matrix_spelling][part % N_MATRICES],
             part < N_MATRICES ? scale_names[like->scale_spelling] : "weight");
    return name;
}
