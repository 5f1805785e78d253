/* Routing traces, as text:
 *
 *     # expertd-trace 1
 *     # model=NAME layers=L experts=E top_k=K
 *     TOKEN LAYER EXPERT...       for each visit to a layer, in the order of execution
 *
 * A batch has the number of its first token, and lists the experts that any of its tokens chose. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TRACE_FIRST_LINE "# expertd-trace 1"

typedef struct {
    uint32_t group; /* the layers that occur, numbered in ascending order */
    uint32_t n_experts;
    size_t first; /* the index of its first expert in the trace's `experts` */
} TraceStep;

typedef struct {
    uint32_t n_groups, n_experts; /* experts in each group */
    TraceStep *steps;
    uint32_t *experts;
    size_t n_steps, n_uses, steps_capacity, experts_capacity;
} Trace;

/* `path` may be "-", or end in .xz. trace_deinit() is needed after a failure too. */
int trace_read(Trace *trace, const char *path);
/* Whether `text` starts like a trace of any version. Changes `text`. */
bool trace_has_header(char *text);
void trace_deinit(Trace *trace);
