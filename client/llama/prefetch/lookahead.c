#include "client/llama/prefetch/lookahead.h"

#include <stdlib.h>
#include <string.h>

#include "client/llama/notice.h"

/* A wrong guess takes the drive from real misses. Bolder guesses read more, and measured no faster. */
#define LEAST_CHANCE 0.8F
/* A rank's record is of about its last 200 guesses, which gives its chance to within a few percent. A layer
 * makes fewer guesses, so its own record fades faster, and starts from that of all layers. */
#define FADING 0.005F
#define LAYER_FADING (4 * FADING)
#define PRIOR_WEIGHT 4
/* Until so many guesses have been checked, or while a rank is good, every token guesses. Otherwise one in so
 * many does, which costs little and still notices a text that is easier to guess. */
#define LEAST_CHECKED (4 * MOST_RANKS)
#define PROBE_INTERVAL 32
/* The demand is an average over the last few tokens. With fewer reads than the least for each layer, scoring
 * the experts takes longer than the reads would. The most keeps a prompt's reads from counting for long. */
#define DEMAND_RATE 0.25F
#define LEAST_DEMAND 0.25F
#define MOST_DEMAND 4ULL

LayerRecord *lookahead_layer_after(const Lookahead *lookahead, uint32_t group) {
    while (++group < lookahead->n_groups)
        if (lookahead->layers[group].n_parts)
            return &lookahead->layers[group];
    return NULL;
}

bool lookahead_is_enabled(void) {
    const char *setting = getenv("EXPERTD_LOOKAHEAD");

    if (!setting || !*setting || strcmp(setting, "1") == 0)
        return true;
    if (strcmp(setting, "0") != 0)
        NOTICE_ONCE("EXPERTD_LOOKAHEAD must be 0 or 1, not '%s'; lookahead is off", setting);
    return false;
}

bool lookahead_can_apply(const Ggml *ggml, const Router *router, const Tensor *input) {
    const CpuTraits *traits = router->n_experts && ggml->traits_of ? ggml->traits_of(router->type) : NULL;

    return traits && traits->vec_dot &&
           (traits->vec_dot_type == TYPE_F32 || ggml->traits_of(traits->vec_dot_type)->from_float) &&
           input->type == TYPE_F32 && input->nb[0] == sizeof(float) && input->ne[0] == router->n_inputs;
}

static float overall_chance(const Lookahead *lookahead, uint32_t rank) {
    return lookahead->by_rank[rank].n_right / (lookahead->by_rank[rank].n_made + 1);
}

static float chance_of(const Lookahead *lookahead, const LayerRecord *layer, uint32_t rank) {
    const Precision *own = &layer->by_rank[rank];

    return (own->n_right + PRIOR_WEIGHT * overall_chance(lookahead, rank)) / (own->n_made + PRIOR_WEIGHT);
}

static void count(Precision *precision, bool is_right, float fading) {
    precision->n_right += (float)is_right - fading * precision->n_right;
    precision->n_made += 1 - fading * precision->n_made;
}

static void check_guesses(Lookahead *lookahead, const expertd_request *decision) {
    for (const Guess *guess = lookahead->guesses; guess < lookahead->guesses + lookahead->n_guesses;
         guess++) {
        bool is_right = false;

        if (!guess->was_absent)
            continue;
        for (uint32_t i = 0; i < decision->n_experts; i++)
            is_right |= decision->experts[i] == guess->expert;
        count(&lookahead->by_rank[guess->rank], is_right, FADING);
        count(&lookahead->layer->by_rank[guess->rank], is_right, LAYER_FADING);
    }
}

static void begin_token(Lookahead *lookahead, const expertd_client *client) {
    uint64_t reads = expertd_get_counter(client, EXPERTD_MISSES) + lookahead->n_asked;
    bool is_promising = lookahead->n_tokens++ % PROBE_INTERVAL == 0;
    float n_checked = 0;

    lookahead->demand +=
        DEMAND_RATE *
        ((float)MIN(reads - lookahead->counted, MOST_DEMAND * lookahead->n_groups) - lookahead->demand);
    lookahead->counted = reads;
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
        is_promising |= overall_chance(lookahead, rank) >= LEAST_CHANCE;
        n_checked += lookahead->by_rank[rank].n_made;
    }
    lookahead->is_on = (is_promising || n_checked < LEAST_CHECKED) &&
                       lookahead->demand >= LEAST_DEMAND * (float)lookahead->n_groups;
}

void lookahead_observe(Lookahead *lookahead, const expertd_client *client, const expertd_request *decision) {
    if (lookahead->n_guesses && lookahead->layer->group == decision->group)
        check_guesses(lookahead, decision);
    lookahead->n_guesses = 0;
    if (decision->group < lookahead->last_group)
        begin_token(lookahead, client);
    lookahead->last_group = decision->group;
}

uint32_t lookahead_begin(Lookahead *lookahead, const Ggml *ggml, uint32_t group, const Tensor *input) {
    LayerRecord *layer = lookahead->is_on ? lookahead_layer_after(lookahead, group) : NULL;

    if (!layer || input->ne[2] > MOST_SMALL_BATCH_TOKENS || !lookahead_can_apply(ggml, &layer->router, input))
        return 0;

    const Router *router = &layer->router;
    lookahead->layer = layer;
    lookahead->traits = ggml->traits_of(router->type);
    lookahead->n_rows = (uint32_t)input->ne[2];
    lookahead->input_size =
        align_up(ggml->row_size(lookahead->traits->vec_dot_type, input->ne[0]), CACHE_LINE);
    lookahead->experts_per_chunk = (uint32_t)MAX(CHUNK_BYTES / router->row_size, 1);

    char *inputs = scratch_reserve(&lookahead->inputs, lookahead->n_rows * lookahead->input_size);
    if (!inputs ||
        !scratch_reserve(&lookahead->scores, sizeof(float) * lookahead->n_rows * router->n_experts))
        return 0;
    for (size_t row = 0; row < lookahead->n_rows; row++, inputs += lookahead->input_size) {
        const float *from = (const float *)((const char *)input->data + row * input->nb[2]);

        if (lookahead->traits->vec_dot_type == TYPE_F32)
            memcpy(inputs, from, router->n_inputs * sizeof(float));
        else
            ggml->traits_of(lookahead->traits->vec_dot_type)->from_float(from, inputs, router->n_inputs);
    }
    return (uint32_t)divide_up(router->n_experts, lookahead->experts_per_chunk);
}

void lookahead_score(const Lookahead *lookahead, uint32_t chunk) {
    const Router *router = &lookahead->layer->router;
    size_t first = (size_t)chunk * lookahead->experts_per_chunk;
    float *scores = lookahead->scores.bytes;

    for (size_t expert = first; expert < MIN(first + lookahead->experts_per_chunk, router->n_experts);
         expert++)
        for (size_t row = 0; row < lookahead->n_rows; row++)
            lookahead->traits->vec_dot((int)router->n_inputs, &scores[row * router->n_experts + expert], 0,
                                       (const char *)router->weights.data + expert * router->row_size, 0,
                                       (const char *)lookahead->inputs.bytes + row * lookahead->input_size, 0,
                                       1);
}

static void add_guess(Lookahead *lookahead, uint32_t expert, uint32_t rank) {
    for (uint32_t i = 0; i < lookahead->n_guesses; i++)
        if (lookahead->guesses[i].expert == expert)
            return;
    lookahead->guesses[lookahead->n_guesses++] = (Guess){expert, rank};
}

/* An expert that several tokens choose has the best of their ranks. */
static void list_guesses(Lookahead *lookahead) {
    const LayerRecord *layer = lookahead->layer;
    uint32_t chosen[MOST_SMALL_BATCH_TOKENS][MOST_RANKS], n_ranks = MIN(layer->top_k, MOST_RANKS);

    for (size_t row = 0; row < lookahead->n_rows; row++)
        n_ranks =
            router_choose(&layer->router, (float *)lookahead->scores.bytes + row * layer->router.n_experts,
                          n_ranks, chosen[row]);
    lookahead->n_guesses = 0;
    for (uint32_t rank = 0; rank < n_ranks; rank++)
        for (size_t row = 0; row < lookahead->n_rows; row++)
            add_guess(lookahead, chosen[row][rank], rank);
}

void lookahead_send(Lookahead *lookahead, expertd_model *model) {
    const LayerRecord *layer = lookahead->layer;
    uint32_t experts[N_ELEMENTS(lookahead->guesses)], n = 0;
    float chances[N_ELEMENTS(lookahead->guesses)];

    list_guesses(lookahead);
    for (Guess *guess = lookahead->guesses; guess < lookahead->guesses + lookahead->n_guesses; guess++) {
        float chance = chance_of(lookahead, layer, guess->rank);
        uint32_t n_absent = 0;

        for (uint32_t i = 0; i < layer->n_parts; i++)
            n_absent += !expertd_is_resident(model, layer->group, layer->parts[i], guess->expert);
        guess->was_absent = n_absent;
        /* Resident experts are named too, so that the others do not take their place. */
        if (chance < LEAST_CHANCE && (n_absent || chance <= 0))
            continue;
        lookahead->n_asked += n_absent;
        experts[n] = guess->expert;
        chances[n++] = MIN(chance, 1);
    }
    if (n)
        expertd_prefetch(model, &(expertd_request){layer->group, n, experts, layer->n_parts, layer->parts},
                         chances);
}

void lookahead_deinit(Lookahead *lookahead) {
    free(lookahead->layers);
    scratch_deinit(&lookahead->inputs);
    scratch_deinit(&lookahead->scores);
}
