/* Counters in memory that `expertctl run` shares with every process below it. They outlast a process that is
 * killed, and a daemon that is restarted. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "client/lib/include/expertd.h"

#define TALLY_COUNTERS (EXPERTD_PREFILL_OPS + 1)

#define SHARED_BUILD_REMEDY "use a build with BUILD_SHARED_LIBS=ON, the default"

typedef struct {
    uint64_t key; /* 0 in a process's own tally */
    uint64_t arena_bytes;
    bool strict; /* a model that cannot be paged must fail to load */
    _Atomic uint64_t counters[TALLY_COUNTERS];
    atomic_bool reached;   /* llama.cpp began to load a model through the hooks */
    atomic_bool mapped;    /* a model with experts was set up for paging */
    atomic_bool explained; /* a process has said why a model is not paged */
} Tally;

/* Names the new tally in the environment. */
int tally_create(Tally **ret);
/* NULL if the environment names none that can be opened. */
Tally *tally_inherit(void);

uint64_t tally_paged_ops(const Tally *tally);

typedef struct {
    char text[256];
} TallyText;

TallyText tally_summary(const Tally *tally);
