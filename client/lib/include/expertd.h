/* libexpertd: expert weights from the expertd daemon's shared arena, for any inference engine.
 *
 * A slice is one matrix (a "part") of one expert. A group is the set of experts that one routing decision
 * selects from, usually a layer. For each decision:
 *
 *     int run_layer(expertd_model *model, const expertd_request *request, uint32_t n_parts) {
 *         expertd_slice slice;
 *         int r = expertd_acquire(model, request);
 *
 *         for (uint32_t part = 0; r == 0 && part < n_parts; part++)
 *             while ((r = expertd_wait(model, &slice)) > 0) {
 *                 compute(&slice);
 *                 r = expertd_release(model, &slice);
 *                 if (r < 0 && r != -ESTALE)
 *                     return r;
 *             }
 *         return r;
 *     }
 *
 * After -ESTALE the slice comes again, and compute() must overwrite its earlier result. Any other failure
 * means that the layer is incomplete. After each token, call expertd_catalog_check() and expertd_flush().
 * Slices that are resident cost no system call.
 *
 * Once a model is open, the daemon only adds speed. If it dies, is of an older release, or is silent for 2 s,
 * slices are read from the file until a daemon answers. A slow disk is not silence. A daemon that falls
 * silent again within a minute is left alone for 4 s, and for twice as long after each repeat, up to 64 s.
 *
 * A file that lives in RAM, as on tmpfs, is not copied to the arena. Its slices come from a mapping and count
 * as hits. Each request for them costs an fstat(), and the file must not be truncated during a request.
 *
 * Functions return a negative errno on failure, and expertd_error() then describes the cause. A client and
 * its models are for one thread at a time; use a client for each stream of inference. Any thread may read a
 * slice's data. A client may be used on both sides of a fork() made while it holds no slice. The child
 * lets go of the connection and the arena at once, and reconnects if it uses the client.
 *
 * The library's descriptors are never 0, 1 or 2. A program may close them between requests, as close_range()
 * does, if it calls expertd_catalog_check() before the next request. The library then opens the files again
 * by their paths and reconnects. For a model of many files, it raises the soft limit on open files, and keeps
 * its descriptors above those that select() can take. */
#ifndef EXPERTD_H
#define EXPERTD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

/* The cause of this thread's last failure, as one line. */
const char *expertd_error(void);

/* Catalogs: where a model's slices lie. A catalog cannot be changed once a model has been opened from it,
 * and can then be shared among threads. */

typedef struct expertd_catalog expertd_catalog;

typedef struct {
    uint64_t offset, length;
    uint32_t file;
} expertd_extent;

/* Reads a GGUF file, or a split one given any of its shards. Returns -ENODATA if it has no experts. */
int expertd_catalog_from_gguf(const char *path, expertd_catalog **ret);

/* These build a catalog of any other format. Each "add" returns the new element's number, from 0. `name` is
 * what `expertctl pin`, `load` and `evict` call the model. */
int expertd_catalog_new(const char *name, expertd_catalog **ret);
/* The caller keeps `fd`. */
int expertd_catalog_add_file(expertd_catalog *catalog, int fd);
/* Add groups in the order in which a token meets them. A layer that is visited several times may be added
 * once, or once for each visit with the same extents, which are then cached and counted only once. */
int expertd_catalog_add_group(expertd_catalog *catalog, uint32_t layer, uint32_t n_experts);
/* Adds a part to the last group, with one extent for each of its experts. */
int expertd_catalog_add_part(expertd_catalog *catalog, const char *name, const expertd_extent *extents);
/* Open models hold a reference of their own. Accepts NULL. */
void expertd_catalog_unref(expertd_catalog *catalog);

/* Returns -ESTALE if a file's size or mtime has changed since it was added, so that slices may be a mixture
 * of old and new. Call it before trusting a token. It costs an fstat() for each file. -EBADF means that the
 * program closed a descriptor of a file that cannot be opened again. To go on after -ESTALE, make a new
 * catalog and open it. */
int expertd_catalog_check(const expertd_catalog *catalog);

/* An engine that should outlast a change to its files uses the next two in place of that check. */

/* Hashes whatever in a file's header says where its tensors lie and what they are. It must not close `fd`. */
typedef int (*expertd_layout_reader)(int fd, const char *path, uint64_t *ret_hash);

/* Names what must stay as it is: each file's layout, whose hashes are `layouts`, and the `dense` ranges. Call
 * it once, after the files have been added and before those ranges are used. It reads them. */
int expertd_catalog_watch(expertd_catalog *catalog, const uint64_t *layouts,
                          expertd_layout_reader read_layout, const expertd_extent *dense, size_t n_dense);
/* Call this before and after each token. While no file's size or times change, it costs an fstat() for each.
 * Otherwise it waits for the writing to end, compares the files with what is watched, and raises the version.
 * Later requests then get nothing that was cached before. A token whose two versions differ may be a mixture
 * of old and new, and must be computed again. It returns
 *   0        if the files are at rest;
 *   1        if they are as they should be, but have been changing for seconds on end;
 *   -ESTALE  from then on, once something that is watched has changed. */
int expertd_catalog_settle(expertd_catalog *catalog, uint64_t *ret_version);

/* Lets a model that fits in memory be computed from a mapping of its files, with no copy in the arena. It
 * moves to the arena, between two requests, once it no longer fits. `experts` are the ranges that requests
 * will use, and expertd_open() reads them into the page cache. `other_bytes` is what else of the files the
 * engine keeps in memory. As with any mapping, a file must not be truncated during a request. */
int expertd_catalog_allow_mapping(expertd_catalog *catalog, const expertd_extent *experts, size_t n_ranges,
                                  uint64_t other_bytes);

/* These return 0 or NULL for a group or part that does not exist. */
uint32_t expertd_catalog_n_groups(const expertd_catalog *catalog);
uint32_t expertd_catalog_layer(const expertd_catalog *catalog, uint32_t group);
uint32_t expertd_catalog_n_experts(const expertd_catalog *catalog, uint32_t group);
uint32_t expertd_catalog_n_parts(const expertd_catalog *catalog, uint32_t group);
const char *expertd_catalog_part_name(const expertd_catalog *catalog, uint32_t group, uint32_t part);
/* The array is valid until the catalog is changed or first opened. */
const expertd_extent *expertd_catalog_extents(const expertd_catalog *catalog, uint32_t group, uint32_t part);

/* Clients and models. */

typedef struct expertd_client expertd_client;
typedef struct expertd_model expertd_model;

/* Let expertd_connect() and expertd_open() succeed without a daemon. */
#define EXPERTD_OPTIONAL 1U
/* The client opens models to manage them, not to run them, so the daemon does not warm the arena for them. It
 * takes the arena only if it makes a request. */
#define EXPERTD_PASSIVE 2U
/* The client keeps some matrices elsewhere, as in VRAM, so the daemon warms only those that have been asked
 * for. */
#define EXPERTD_PARTIAL 4U

/* With `socket_path` NULL: $EXPERTD_SOCKET if it is set, else the system's daemon, else the user's. A daemon
 * turns a client away, here or in expertd_open(), rather than show anyone a model that they cannot open. A
 * client with a NULL path and no other model then moves to the user's own daemon, which `expertctl run`
 * starts. Otherwise, and for a passive client, the failure is -EPERM. */
int expertd_connect(const char *socket_path, unsigned flags, expertd_client **ret);
/* Also closes the client's models. Accepts NULL. */
void expertd_disconnect(expertd_client *client);

/* The library says once when it starts reading slices itself, when it moves to another daemon, and when a
 * mirror (see `expertctl mirror`) cannot be used. By default that goes to standard error. */
void expertd_on_notice(expertd_client *client, void (*handler)(const char *text, void *userdata),
                       void *userdata);

/* Gives the catalog to the daemon, with any mirrors of its files. The daemon reads through the engine's
 * descriptors, so it reads pinned experts only once the model is open. -EBUSY during a request. */
int expertd_open(expertd_client *client, expertd_catalog *catalog, expertd_model **ret);
/* Accepts NULL. */
void expertd_close(expertd_model *model);

/* The id that `expertctl models` shows, or 0 while no daemon has the model. */
uint64_t expertd_model_id(const expertd_model *model);
/* Whether its slices come from a mapping now. They count as hits. */
int expertd_is_mapped(const expertd_model *model);
/* The arena's size when this client last connected, or 0 if it never has. */
uint64_t expertd_arena_bytes(const expertd_client *client);

/* Requests. A client has one at a time. */

typedef struct {
    uint32_t group;
    uint32_t n_experts;
    const uint32_t *experts; /* distinct */
    uint32_t n_parts;
    const uint32_t *parts; /* distinct, in order of use; NULL for all of the group's, in order */
    uint32_t n_tokens;     /* in the batch; 0 means 1 */
    const uint32_t *uses;  /* for each expert, how many tokens chose it; may be NULL */
} expertd_request;

typedef struct {
    const void *data; /* aligned like its offset in the file, up to 4096 */
    size_t size;
    uint32_t part, expert;
    uint32_t index; /* of the expert in the request */
} expertd_slice;

/* Starts to read the missing slices, and returns at once. Cancels the client's previous request. */
int expertd_acquire(expertd_model *model, const expertd_request *asked);

/* Names experts that the next decision in `expected->group` will choose, so that the daemon reads them after
 * those of the current request. Call it just after expertd_acquire(). It replaces the model's last prefetch,
 * holds nothing, never blocks and changes no result. Without a daemon, it does nothing.
 *
 * With `chances` NULL they are certain, or nearly so. Otherwise they are guesses, the likeliest first, each
 * with a chance above 0 and up to 1. Those are read only while the device has little else to do, and the rest
 * is dropped at the group's next expertd_acquire(). */
int expertd_prefetch(expertd_model *model, const expertd_request *expected, const float *chances);

/* Whether the slice would be a hit now. It makes no system call. */
int expertd_is_resident(const expertd_model *model, uint32_t group, uint32_t part, uint32_t expert);

/* Hands out the current part's slices, those that are resident first. Returns
 *   1        with a slice, which is held until it is released;
 *   0        when all have been released; the next call starts on the next part;
 *   -EAGAIN  if no other slice is there now, and the caller holds some.
 * If a read from the file fails, so does this, and the cause names the file and the offset. It never blocks
 * while slices are held, because they may take the room that the next one needs. */
int expertd_wait(expertd_model *model, expertd_slice *ret);

/* Call this after the last read of the slice's data, by any thread. -ESTALE means that the data may have
 * been overwritten while it was being read: discard whatever was computed from it, and expertd_wait() will
 * hand out the slice again. Reading a held slice never faults, but until this call returns 0 its bytes are
 * not to be trusted as lengths or pointers. A slice that keeps being overwritten is read from the file.
 *
 * A GPU must not read the arena, whether as pinned memory or asynchronously. Copy the slice to a buffer of
 * your own, and send that once this call has returned 0. */
int expertd_release(expertd_model *model, const expertd_slice *slice);

/* Returns -ESTALE if what has been read of a held slice so far may be wrong. The slice stays held. To send a
 * slice on through a smaller buffer, call this before each send. */
int expertd_verify(const expertd_model *model, const expertd_slice *slice);

/* Ends the request early. Its slices must no longer be read. */
void expertd_cancel(expertd_model *model);

/* Tells the daemon what was used and released. Call it after each token or batch, since that is how
 * `expertctl stats` times tokens, and how `expertctl trace` tells a new token from another visit to a layer.
 * If it is called after each layer, no speed is shown. It never blocks. */
void expertd_flush(expertd_client *client);

/* Counters, since expertd_connect(). */

typedef enum {
    EXPERTD_HITS,   /* slices */
    EXPERTD_MISSES, /* slices */
    EXPERTD_BYTES_READ,
    EXPERTD_STALL_NS,
    EXPERTD_PRIVATE_READS, /* slices that the library read itself */
    EXPERTD_RETRIES,       /* releases that gave -ESTALE */
    EXPERTD_DECODE_OPS,    /* these three are the engine's to count */
    EXPERTD_PREFILL_OPS,
    EXPERTD_BYTES_UPLOADED,
} expertd_counter;

uint64_t expertd_get_counter(const expertd_client *client, expertd_counter counter);
/* Counts one EXPERTD_DECODE_OPS or EXPERTD_PREFILL_OPS, for `expertctl stats`. */
void expertd_count_op(expertd_client *client, expertd_counter path);
/* Says how many threads compute experts, so that `expertctl stats` can tell whether more would help. */
void expertd_set_threads(expertd_client *client, uint32_t n_threads);
/* For an engine that chooses that number itself: the most that its user allows, and how many of its
 * processors other processes are using. */
void expertd_set_cores(expertd_client *client, uint32_t most_threads, double held_cores);
/* Counts bytes of slices that were sent to a GPU. */
void expertd_count_upload(expertd_client *client, uint64_t bytes);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
