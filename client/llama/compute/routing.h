/* A routing decision, turned from "experts of each token" into "rows of each expert".
 * A row is one token's use of one expert, numbered token * n_used + choice. */
#pragma once

#include "base/array.h"
#include "client/llama/ggml_abi.h"

typedef struct {
    uint32_t n_tokens, n_used;
    uint32_t n_experts; /* How many were chosen. The next three arrays have an entry for each. */
    uint32_t *experts;  /* ascending, which is their order in the file */
    uint32_t *n_rows;
    uint32_t *first_row; /* Where the expert's rows start in `rows`. */
    uint32_t *rows;      /* Each expert's rows are in ggml's order. */
    uint32_t most_rows;
    uint32_t n_skipped; /* The last of `rows` have no expert, as when a GPU's cache has it, and give zeros. */
    Scratch memory;
} Routing;

/* `ids` is a MUL_MAT_ID's third source, already computed. */
int routing_read(Routing *routing, const Tensor *ids, uint32_t n_all_experts);
