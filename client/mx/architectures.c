#include "client/mx/architectures.h"

#include <string.h>

#include "base/macros.h"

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

const Architecture *architecture_find(const char *type) {
    for (size_t i = 0; i < N_ELEMENTS(architectures); i++)
        if (strcmp(architectures[i].type, type) == 0)
            return &architectures[i];
    return NULL;
}
