/* Counters in memory that `expertctl run` shares with every process below it. They outlast a process that is
 * killed, and a daemon that is restarted. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "proto/pace.h"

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
    RUN_BYTES_UPLOADED,
    N_RUN_COUNTERS
};

/* It holds "KEY:PATH". A path under /proc, unlike an inherited descriptor, survives hosts that close theirs.
 */
#define RUN_STATS_VARIABLE "EXPERTD_TALLY"

#define STATIC_BUILD_REMEDY                                                                                  \
    "build it with BUILD_SHARED_LIBS=ON, or without stripping and link-time optimisation"
#define MAINLINE_REMEDY "use a current mainline llama.cpp, and the latest expertd"

typedef struct {
    enum { BUILD_UNKNOWN, BUILD_ABSENT, BUILD_UNPAGEABLE, BUILD_PAGEABLE } status;
    bool is_llama;       /* it has llama.cpp, and not ggml alone */
    bool has_load_modes; /* mmap+mlock among them */
    bool limits_outputs; /* Its server reserves no logits for the tokens of a prompt. */
    char reason[256];    /* why it is not pageable, then a semicolon and what to change */
} BuildReport;

typedef enum {
    USE_OWN,           /* expertd's kernels multiplied experts. */
    USE_GGML,          /* ggml's did. */
    USE_OWN_DENSE,     /* expertd's multiplied dense weights. */
    USE_OWN_ATTENTION, /* The type is that of the cache's keys, in this and the next. */
    USE_GGML_ATTENTION,
    N_KERNEL_USES
} KernelUse;

/* Whose kernels multiplied the weights of one storage type. */
typedef struct {
    char name[8];
    atomic_bool seen[N_KERNEL_USES];
} TypeUse;

/* A pipe on which the processes write to `expertctl run`. */
typedef struct {
    char path[40];
    uint64_t inode;
    uint64_t stderr_device, stderr_inode; /* of the file that the user is reading */
} Mailbox;

typedef struct {
    enum { MAIL_REPEAT, MAIL_START_OWN_DAEMON } kind;
    char text[1020];
} Mail;

/* What expertctl's options and its daemon mean for a command's flags. It is zeroed without an expertctl. */
typedef struct {
    uint64_t arena_bytes; /* the arena's limit */
    uint64_t kept_bytes;  /* of the arena, which will not give way to this command */
    bool has_sized_arena; /* The user has given the arena a limit, and so wants models in it. */
    bool is_arena_apart;  /* Its memory does not count against this command's limit. */
    bool is_untuned;
    uint64_t prompt_bytes; /* that kept prompts may take; 0 if none are kept */
} RunSettings;

typedef struct {
    uint64_t key; /* 0 in a process's own RunStats */
    RunSettings settings;
    bool strict;          /* a model that cannot be paged must fail to load */
    bool is_probe;        /* the program must fill in `build`, and exit before its main() */
    char saver[PATH_MAX]; /* the program that keeps prompts */
    char prompt_folder[PATH_MAX];
    Mailbox mailbox;
    atomic_bool has_tried_own_daemon; /* This answers MAIL_START_OWN_DAEMON. */
    _Atomic uint64_t counters[N_RUN_COUNTERS];
    Wire__Pace paces[N_PHASES];
    _Atomic uint64_t model; /* the id of the last one that was used, and the threads that computed it */
    _Atomic uint32_t n_threads, most_threads;
    atomic_bool started;      /* one of llama.cpp's own programs began */
    atomic_bool reached;      /* ggml opened a GGUF file */
    atomic_bool mapped;       /* a model with experts was set up for paging */
    atomic_bool explained;    /* a process has said why a model is not paged */
    atomic_bool lacks_memory; /* a process has said that its model and context do not fit */
    atomic_bool met_server;   /* a llama-server whose prompts were to be kept */
    BuildReport build;
    _Atomic uint32_t n_layers,
        n_routers;        /* of the last model that decoded, and those that lookahead can use */
    char instructions[8]; /* that expertd's kernels use */
    TypeUse types[64];    /* by ggml's number */
} RunStats;

/* Creates the counters, and puts their address in the environment for child processes. */
int run_stats_create(RunStats **ret);
/* Returns the counters that the environment names. If there are none that can be opened, it returns this
 * process's own. */
RunStats *run_stats_current(void);

/* Returns the end of a new mailbox from which whole Mails can be read, without blocking. */
int run_stats_open_mailbox(RunStats *stats);
/* Has expertctl say a line again, if this process's standard error does not lead where expertctl's does. */
void run_stats_repeat(const RunStats *stats, const char *text);
/* Has expertctl start a daemon for this user, and waits for that. It does nothing without an expertctl. */
void run_stats_start_own_daemon(RunStats *stats);

bool run_stats_was_paged(const RunStats *stats);

typedef struct {
    char text[768];
} RunStatsText;

/* The figures for developers are included if `is_verbose`, or if $EXPERTD_VERBOSE is 1. */
RunStatsText run_stats_summary(const RunStats *stats, bool is_verbose);
