/* Chooses llama.cpp's batch sizes and llama-server's caches, from the model and the memory.
 *
 * Each batch of a prompt reads most of the experts again, so large batches read less. Their buffers and the
 * server's caches take their memory from the arena. Their room is a share of it, or all that it has no use
 * for, and goes first to the batches, then to the checkpoints, and last to the cache of prompts.
 *
 * Only limits and settings go in, and nothing that passes, such as the free memory. So one command always
 * gets the same batches, and with them the same logits. */
#pragma once

#include "client/sizing/batch.h"
#include "client/sizing/sizing.h"

/* llama-server has so many slots by default. */
#define SERVERS_SLOTS 4

typedef enum {
    SETTING_BATCH,
    SETTING_UBATCH,
    SETTING_FIT_TARGET, /* in MiB, like the next */
    SETTING_CACHE_RAM,
    SETTING_CHECKPOINTS,
    SETTING_CACHE_IDLE_SLOTS, /* 1 or 0 */
    N_SETTINGS
} SettingKind;

typedef struct {
    int64_t value; /* the user's, or else the program's default */
    bool is_open;  /* The program has the flag, and the user has not given it. */
} Setting;

/* The shares run from 0 to 1, and are what the flags ask to have on the GPUs. */
typedef struct {
    unsigned n;
    uint64_t bytes; /* of all together */
    double dense_share, expert_share;
    bool is_unknown; /* The flags place tensors in a way that is not followed here. */
    bool computes_prompts;
} Gpus;

typedef struct {
    SizingRequest sizing;   /* Its `n_tokens` is the context that llama.cpp asks for. */
    uint64_t least_context; /* to which --fit may cut that; 0 if it may not */
    bool fits_layers;       /* --fit chooses what lies on the GPUs. */
    uint64_t kept_bytes;    /* of the arena, which never give way */
    bool is_arena_apart;    /* The daemon's memory does not count against this limit. */
    uint64_t other_bytes;   /* of a draft model or a projector */
    bool has_draft;
    Gpus gpus;
    BatchSettings batch;
    Setting settings[N_SETTINGS];
} TuningRequest;

typedef struct {
    int64_t values[N_SETTINGS];
    bool is_changed[N_SETTINGS];
    Sizing sizing;       /* with the context that llama.cpp is expected to have */
    bool is_context_cut; /* by --fit */
} Tuning;

/* A request for a current llama-server on the CPU, with no flags. */
TuningRequest tuning_default_request(SizingRequest sizing);
/* `model` is NULL if it is yet to be downloaded. */
Tuning tuning_for(const ModelSizes *model, const TuningRequest *request);
