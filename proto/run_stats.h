/* Counters in memory that `expertctl run` shares with every process below it. They outlast a process that is
 * killed, and a daemon that is restarted. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* These have the numbers of libexpertd's expertd_counter. */
enum {
    RUN_HITS,
    RUN_MISSES,
    RUN_BYTES_READ,
    RUN_STALL_NS,
    RUN_PRIVATE_READS,
    RUN_RETRIES,
    RUN_DECODE_OPS,
    RUN_PREFILL_OPS,
    N_RUN_COUNTERS
};

#define SHARED_BUILD_REMEDY "use a build with BUILD_SHARED_LIBS=ON, the default"

typedef struct {
    uint64_t key;        /* 0 in a process's own RunStats */
    uint64_t kept_bytes; /* of the arena, which will not give way to this command */
    bool strict;         /* a model that cannot be paged must fail to load */
    _Atomic uint64_t counters[N_RUN_COUNTERS];
    atomic_bool reached;   /* llama.cpp began to load a model through the hooks */
    atomic_bool mapped;    /* a model with experts was set up for paging */
    atomic_bool explained; /* a process has said why a model is not paged */
} RunStats;

/* Creates the counters, and puts their address in the environment for child processes. */
int run_stats_create(RunStats **ret);
/* Returns the counters that the environment names, or NULL if there are none that can be opened. */
RunStats *run_stats_inherit(void);

uint64_t run_stats_paged_ops(const RunStats *stats);

typedef struct {
    char text[256];
} RunStatsText;

RunStatsText run_stats_summary(const RunStats *stats);
