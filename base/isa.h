/* The vector instruction sets that expertd has loops for, and which of them this processor runs.
 *
 * Such loops are compiled once for each set, with `isa_flags` from meson.build. No other code gets those
 * flags, so one binary runs on every processor. */
#pragma once

#include <stdbool.h>

/* Each includes those before it. */
typedef enum { ISA_NONE, ISA_AVX2, ISA_AVX512 } Isa;

Isa isa_best(void);
/* These extend AVX-512, with dot products of bytes and of BF16. The first also stands for DQ and VL. */
bool isa_has_vnni(void);
bool isa_has_bfloat16(void);
