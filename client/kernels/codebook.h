/* IQ1_S, IQ2_XXS and IQ3_XXS store indices into tables of quants. The tables are read out of the reference,
 * by multiplying weights that name every entry with the identity matrix. */
#pragma once

#include "client/kernels/plan.h"
#include "client/kernels/reference.h"

/* Returns the entries in order, with a byte for each quant, or NULL on failure. The caller frees them. */
Codebook *codebook_learn(int type, const Reference *reference);
