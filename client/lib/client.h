/* A client is one stream of inference: a connection, the models that are open on it, and one request at a
 * time. The engine owns it, and uses it from one thread at a time, so nothing here has a lock.
 *
 * client.c keeps the models open in whichever daemon there is, request.c carries out the request, and
 * reports.c counts and times the work. */
#pragma once

#include "client/lib/connection.h"
#include "proto/directory.h"
#include "proto/run_stats.h"

#define N_COUNTERS (EXPERTD_BYTES_UPLOADED + 1)

typedef enum { WANTED_PENDING, WANTED_HELD, WANTED_HELD_PRIVATELY, WANTED_DONE } WantedState;

typedef struct {
    WantedState state;
    uint64_t generation;      /* The directory's, when the slice was handed out. */
    bool under_lease;         /* The daemon had confirmed the leases by then. */
    bool was_stale;           /* It was overwritten in use, so it now waits for a lease. */
    unsigned leased_failures; /* How often that happened in spite of a lease. */
} WantedSlice;

typedef struct {
    expertd_model *model; /* NULL when there is no request. */
    uint32_t group, n_tokens;
    uint32_t parts[MAX_PARTS], n_parts;
    uint32_t *experts, *uses, n_experts; /* `uses` is NULL if none were given. */

    uint32_t stage;      /* The index in `parts` of the part in use. */
    WantedSlice *wanted; /* This stage's slices, one for each expert. */
    uint32_t n_held, n_done;
    uint32_t *released, n_released; /* This stage's releases that the daemon has not been told of. */
    uint64_t untold_bytes;

    unsigned n_reopenings; /* How often a changed file has made it start over on a new handle. */
    bool sent;             /* The daemon has the request. */
    bool large;            /* It takes enough room that the daemon should hear of releases without delay. */
    bool leased;           /* The daemon has confirmed this stage's leases. */
    bool watches;          /* It watches the directory, and tells the daemon nothing until a setback. */
    uint32_t setbacks;     /* The directory's count, from before the request was sent. */
    bool unserved;         /* The daemon cannot help, so missing slices are read from the file. */

    uint32_t *numbers; /* The memory behind `experts`, `uses` and `released`. */
    char *buffer;      /* It holds the one slice that was read privately. */
    size_t numbers_capacity, wanted_capacity, buffer_size;
} ActiveRequest;

/* A batch of tokens runs from its first request to the next expertd_flush(). */
typedef struct {
    Wire__Pace batch; /* the one under way, whose `tokens` is 0 between batches */
    bool is_uneven;   /* Its requests were for different numbers of tokens. */
    uint32_t first_layer;
    bool is_partial; /* It has used only one of the model's several layers. */
    bool has_counted;
    uint64_t began_at, stall_at_start, read_at_start;
    uint64_t generated_at, generation_ns; /* the end and length of the last batch, if it was generation */

    /* The last batch's phase, the total that had been read at its end, and what more it may have read. */
    Phase phase;
    uint64_t read_at_end, most_read_late;
} BatchTimer;

struct expertd_model {
    expertd_client *client;
    LIST_ENTRY(expertd_model) in_list;
    expertd_catalog *catalog;
    Registration registration;
    uint64_t version; /* The files' when the last request began. Older slices must not be used. */

    bool is_mapped; /* Its slices come from the catalog's view. */

    bool has_prefetch; /* The daemon may still be reading ahead for the group that it numbers so. */
    uint32_t prefetch_group;
};

struct expertd_client {
    Connection connection;
    bool optional;
    LIST_HEAD(, expertd_model) models;
    ActiveRequest request;

    uint64_t counters[N_COUNTERS], reported[N_COUNTERS];
    RunStats *run_stats;
    uint64_t published[N_COUNTERS]; /* What has been added to `run_stats`. */

    BatchTimer timer;
    Wire__Pace unreported[N_PHASES];
    uint32_t n_threads, most_threads;
    double held_cores;

    bool lacks_ready; /* The daemon may have read for it since the last Ready that it asked for. */
    bool warned;
};

/* NULL unless the daemon has the model's files as they are now. */
static inline const DirectoryEntry *model_directory(const expertd_model *model) {
    return model->registration.version == model->version ? model->registration.directory.bytes : NULL;
}

static inline const DirectoryNews *model_news(const expertd_model *model) {
    void *directory = model->registration.directory.bytes;

    return directory ? directory_news(directory, model->catalog->n_extents) : NULL;
}

/* The slice's bytes if they need no place in the arena, or NULL. */
static inline const char *model_in_place(const expertd_model *model, const expertd_extent *extent) {
    const expertd_catalog *catalog = model->catalog;
    const char *memory =
        model->is_mapped ? catalog->view.files[extent->file] : catalog->files[extent->file].memory;

    return memory ? memory + extent->offset : NULL;
}

/* Opens the model in the daemon, or in the user's own if that one turns it away. No slice may be held. */
int model_register(expertd_model *model, uint64_t timeout);
/* Reconnects and registers as needed. Whether the daemon can be asked for the model's slices now. */
bool model_prepare(expertd_model *model);

/* Counts the client's new request toward its batch. */
void client_time_request(expertd_client *client, uint64_t bytes, bool has_misses);
/* The daemon's count of a batch's reads may come only after its end. This adds them, between two batches. */
void client_count_late_reads(expertd_client *client);
/* `expertctl run` sums these up, also for a process that is killed. */
void client_publish_counters(expertd_client *client);

/* Ends the client's request, if it has one. */
void client_end_request(expertd_client *client);

/* Says why slices are being read privately, unless it has been said. */
void client_warn(expertd_client *client, const char *cause);

/* A held slice's generation, made unique across the model's directories. It is 0 outside the arena. */
uint64_t request_generation(const expertd_model *model, const expertd_slice *slice);
/* Tells the daemon how far the request has come, if there is one that it knows of. */
void request_queue_progress(ActiveRequest *request);
