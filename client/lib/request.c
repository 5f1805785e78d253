/* A client's one request, for the slices of one routing decision. It goes through stages, one for each part.
 *
 * 1. Each slice is looked up in the directory. If all are there, no lock and no system call is needed, and
 *    the daemon hears of the request with a later message.
 * 2. Otherwise one Step names the whole layer. The client computes with the slices that it has, and watches
 *    the directory for the others. It never waits while it holds one, so room for one slice is enough.
 * 3. After a setback, or a long wait, it sends a Progress whenever it waits, and the daemon answers Ready.
 * 4. A release checks that the slice's generation is unchanged. That alone makes the bytes right: a lease
 *    protects only speed, and the daemon may take it away at any time.
 * 5. So a slice is first tried with no lease. If it is found overwritten, it is tried again only once the
 *    daemon has confirmed the lease. Without a daemon, or if leases keep failing, the client reads it. */
#include <errno.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"
#include "base/system.h"
#include "client/lib/client.h"
#include "proto/directory.h"

/* Revoked leases, fruitless answers and changes to the file are each tried again so often before the client
 * reads for itself. Chance seldom repeats one that often, and a client that is always slow gets on. */
#define MOST_RETRIES 8
/* expertd.h promises this alignment. */
#define PRIVATE_ALIGNMENT 4096
/* The daemon reads about this far ahead of what it knows to be released (cache/requests.c). So of a larger
 * request, or of one that holds a marked share of the arena, it hears of releases early, in steps that are
 * small beside that lead. */
#define LARGE_REQUEST (32 * MIB)
#define LARGE_SHARE_OF_ARENA 16
#define BYTES_PER_PROGRESS (LARGE_REQUEST / 8)
/* Only an answer can tell a slow device from a daemon that has stopped. This is longer than a healthy read,
 * and adds little to the timeout. */
#define LONGEST_WATCH (ANSWER_TIMEOUT / 20)
/* Steps without misses wait for expertd_flush(), unless there are so many. A socket's buffer takes them
 * whole. */
#define UNSENT_USAGE (64 * KIB)

static uint32_t slice_number(const ActiveRequest *request, uint32_t stage, uint32_t index) {
    return catalog_slice(&request->model->catalog->groups[request->group], request->parts[stage],
                         request->experts[index]);
}

static const expertd_extent *slice_extent(const ActiveRequest *request, uint32_t stage, uint32_t index) {
    return &request->model->catalog->extents[slice_number(request, stage, index)];
}

static const char *in_ram(const ActiveRequest *request, uint32_t stage, uint32_t index) {
    return model_in_place(request->model, slice_extent(request, stage, index));
}

/* Reading a mapping past the end of its file would kill the process. */
static int check_mapped_slices(const ActiveRequest *request) {
    const expertd_catalog *catalog = request->model->catalog;
    uint32_t inspected = UINT32_MAX;
    struct stat status = {0};

    for (uint32_t stage = 0; stage < request->n_parts; stage++)
        for (uint32_t i = 0; i < request->n_experts; i++) {
            const expertd_extent *extent = slice_extent(request, stage, i);
            WeightsFile *file = &catalog->files[extent->file];

            if (!model_in_place(request->model, extent))
                continue;

            int r = extent->file == inspected ? 0 : weights_file_stat(file, &status);
            if (r < 0)
                return r;
            inspected = extent->file;
            if (extent->offset + extent->length > (uint64_t)status.st_size)
                return weights_file_truncated(file, MAX(extent->offset, (uint64_t)status.st_size));
        }
    return 0;
}

/* The slice's bytes in the arena, or NULL. */
static const char *look_up(const ActiveRequest *request, uint32_t stage, uint32_t index,
                           uint64_t *generation) {
    const DirectoryEntry *directory = model_directory(request->model);
    const Mapping *arena = &request->model->client->connection.mappings.arena;
    uint64_t offset;

    if (!directory ||
        !directory_look_up(&directory[slice_number(request, stage, index)], generation, &offset))
        return NULL;
    if (offset > arena->size || slice_extent(request, stage, index)->length > arena->size - offset)
        return NULL;
    return (const char *)arena->bytes + offset;
}

/* A step is a request if it has misses, or is repeated to have its hits leased. */
static void queue_step(ActiveRequest *request, uint32_t n_misses, bool repeated) {
    Wire__Step step = WIRE__STEP__INIT;

    step.handle = request->model->registration.handle;
    step.group = request->model->catalog->groups[request->group].number;
    step.n_experts = request->n_experts;
    step.experts = request->experts;
    step.n_parts = request->n_parts;
    step.parts = request->parts;
    step.n_tokens = request->n_tokens;
    step.n_uses = request->uses ? request->n_experts : 0;
    step.uses = request->uses;
    step.request = request->sent = n_misses || repeated;
    step.repeated = repeated;
    step.watched = n_misses;
    request->watches = n_misses;
    if (n_misses)
        request->setbacks = model_news(request->model)->setbacks;
    request->model->client->lacks_ready |= request->sent;
    connection_queue(&request->model->client->connection, TO_DAEMON(STEP, step, &step));
}

static void queue_progress(ActiveRequest *request, bool wait) {
    Wire__Progress progress = WIRE__PROGRESS__INIT;

    progress.stage = request->stage;
    progress.n_released = request->n_released;
    progress.released = request->released;
    progress.wait = wait;
    connection_queue(&request->model->client->connection, TO_DAEMON(PROGRESS, progress, &progress));
    request->n_released = 0;
    request->untold_bytes = 0;
    request->watches = false;
}

/* Has the daemon lease the request's slices, which it does not do for hits unless asked. */
static void queue_leases(ActiveRequest *request) {
    if (request->model && !request->sent && !request->unserved)
        queue_step(request, 0, true);
}

void request_queue_progress(ActiveRequest *request) {
    if (request->model && request->sent && !request->unserved)
        queue_progress(request, false);
}

static void begin_stage(ActiveRequest *request, uint32_t stage) {
    request->stage = stage;
    request->n_held = request->n_done = request->n_released = 0;
    request->leased = false;
    memset(request->wanted, 0, request->n_experts * sizeof(WantedSlice));
}

/* Checks a request against the catalog, and lists its parts. Returns how many those are. */
static int check_request(const expertd_model *model, const expertd_request *asked,
                         uint32_t parts[MAX_PARTS]) {
    if (asked->group >= model->catalog->n_groups)
        return fail(EINVAL, "%s has no group %u", model->catalog->name, asked->group);

    const CatalogGroup *group = &model->catalog->groups[asked->group];
    if (!indices_are_distinct(asked->experts, asked->n_experts, group->n_experts))
        return fail(EINVAL, "a request needs distinct experts below %u", group->n_experts);
    if (asked->parts && !indices_are_distinct(asked->parts, asked->n_parts, group->n_parts))
        return fail(EINVAL, "a request needs distinct parts below %u", group->n_parts);

    uint32_t n_parts = asked->parts ? asked->n_parts : group->n_parts;
    for (uint32_t i = 0; i < n_parts; i++)
        parts[i] = asked->parts ? asked->parts[i] : i;
    return (int)n_parts;
}

static int request_fill(ActiveRequest *request, expertd_model *model, const expertd_request *asked) {
    int n_parts = check_request(model, asked, request->parts);
    size_t n = asked->n_experts;

    if (n_parts < 0)
        return n_parts;
    if (!RESERVE(request->numbers, request->numbers_capacity, 3 * n) ||
        !RESERVE(request->wanted, request->wanted_capacity, n))
        return fail_no_memory();

    request->model = model;
    request->group = asked->group;
    request->n_tokens = MAX(asked->n_tokens, 1);
    request->n_experts = asked->n_experts;
    request->experts = memcpy(request->numbers, asked->experts, n * sizeof(uint32_t));
    request->uses = asked->uses ? memcpy(request->numbers + n, asked->uses, n * sizeof(uint32_t)) : NULL;
    request->released = request->numbers + 2 * n;
    request->n_parts = (uint32_t)n_parts;
    request->sent = request->watches = false;
    request->n_reopenings = 0;
    request->untold_bytes = 0;
    begin_stage(request, 0);

    int r = check_mapped_slices(request);
    if (r < 0)
        request->model = NULL;
    return r;
}

int expertd_acquire(expertd_model *model, const expertd_request *asked) {
    if (!model || !asked || !asked->experts)
        return fail_null_argument();

    expertd_client *client = model->client;
    ActiveRequest *request = &client->request;
    client_end_request(client);
    connection_need_arena(&client->connection);
    request->unserved = !model_prepare(model);

    int r = request_fill(request, model, asked);
    if (r < 0)
        return r;

    uint64_t bytes = 0, generation;
    uint32_t misses = 0;
    for (uint32_t stage = 0; stage < request->n_parts; stage++)
        for (uint32_t i = 0; i < request->n_experts; i++) {
            bytes += slice_extent(request, stage, i)->length;
            misses += !in_ram(request, stage, i) && !look_up(request, stage, i, &generation);
        }
    client_time_request(client, bytes, misses);
    client->counters[EXPERTD_MISSES] += misses;
    client->counters[EXPERTD_HITS] += (uint64_t)request->n_parts * request->n_experts - misses;

    /* A miss can afford to make sure of the socket, and to connect again if the host has closed it. */
    if (misses && !request->unserved) {
        connection_check_socket(&client->connection);
        request->unserved = !model_prepare(model);
    }
    request->large = bytes > MIN(LARGE_REQUEST, client->connection.arena_limit / LARGE_SHARE_OF_ARENA);
    if (!request->unserved && (misses || connection_keeps_up(&client->connection))) {
        /* Reads of wrong guesses go on until the daemon hears of the decision. */
        bool ends_prefetch =
            model->has_prefetch && model->prefetch_group == model->catalog->groups[request->group].number;

        model->has_prefetch &= !ends_prefetch;
        queue_step(request, misses, false);
        if (misses || ends_prefetch || channel_unsent(&client->connection.channel) > UNSENT_USAGE)
            connection_flush(&client->connection);
    }
    return 0;
}

static int hand_out(ActiveRequest *request, uint32_t index, WantedState state, const void *data,
                    expertd_slice *ret) {
    request->wanted[index].state = state;
    request->wanted[index].under_lease = request->leased;
    request->n_held++;
    *ret = (expertd_slice){
        .data = data,
        .size = slice_extent(request, request->stage, index)->length,
        .part = request->parts[request->stage],
        .expert = request->experts[index],
        .index = index,
    };
    return 1;
}

static int read_privately(ActiveRequest *request, uint32_t index, expertd_slice *ret) {
    expertd_client *client = request->model->client;
    const expertd_extent *extent = slice_extent(request, request->stage, index);
    size_t size = align_up(extent->length, PRIVATE_ALIGNMENT) + PRIVATE_ALIGNMENT;
    uint64_t start = now_ns();

    client_warn(client, client->connection.state != CONNECTION_UP ? client->connection.cause
                                                                  : "the daemon did not supply a slice");
    if (size > request->buffer_size) {
        free(request->buffer);
        request->buffer = aligned_alloc(PRIVATE_ALIGNMENT, size);
        request->buffer_size = request->buffer ? size : 0;
    }
    if (!request->buffer)
        return fail_no_memory();

    char *data = request->buffer + extent->offset % PRIVATE_ALIGNMENT;
    int r = weights_file_read(&request->model->catalog->files[extent->file], extent->offset, extent->length,
                              data);
    if (r < 0)
        return r;
    client->counters[EXPERTD_PRIVATE_READS]++;
    client->counters[EXPERTD_BYTES_READ] += extent->length;
    client->counters[EXPERTD_STALL_NS] += now_ns() - start;
    return hand_out(request, index, WANTED_HELD_PRIVATELY, data, ret);
}

/* The daemon has found that a file's times changed. It serves the file's present bytes under a new handle,
 * on which the request must be made again. */
static int reopen_model(ActiveRequest *request) {
    int r = model_register(request->model, ANSWER_TIMEOUT);

    if (r < 0)
        return r;
    request->sent = false;
    request->n_released = 0;
    for (uint32_t i = 0; i < request->n_experts; i++)
        if (request->wanted[i].state == WANTED_DONE)
            request->released[request->n_released++] = i;
    return 0;
}

static void await_daemon(ActiveRequest *request) {
    expertd_client *client = request->model->client;
    uint64_t start = now_ns();

    queue_leases(request);
    queue_progress(request, true);

    int r = connection_await_ready(&client->connection);
    if (r == -ESTALE && request->n_reopenings++ < MOST_RETRIES)
        r = reopen_model(request);
    request->leased = r > 0;
    request->unserved = r < 0;
    if (request->unserved)
        client_warn(client, error_text());
    client->counters[EXPERTD_STALL_NS] += now_ns() - start;
}

static bool is_watching(ActiveRequest *request) {
    request->watches = request->watches && model_news(request->model)->setbacks == request->setbacks;
    return request->watches;
}

typedef struct {
    const _Atomic uint32_t *changes;
    uint32_t seen;
} NewsMark;

static bool has_news(const void *userdata) {
    const NewsMark *mark = userdata;

    return *mark->changes != mark->seen;
}

/* Waits for news since `mark`. The watch ends at the deadline, and if the daemon has not got the request. */
static void watch_directory(ActiveRequest *request, const NewsMark *mark, uint64_t deadline) {
    Connection *connection = &request->model->client->connection;
    uint64_t start = now_ns();

    request->watches = start < deadline && connection->state == CONNECTION_UP &&
                       !connection->mappings.blanked && !channel_unsent(&connection->channel);
    if (request->watches && !connection_spin(connection, has_news, mark))
        futex_wait(mark->changes, mark->seen, deadline - start);
    request->model->client->counters[EXPERTD_STALL_NS] += now_ns() - start;
}

/* Returns 1 with a resident slice. Otherwise `ret_stuck` names one that only the file can supply, if any. */
static int take_resident(ActiveRequest *request, expertd_slice *ret, uint32_t *ret_stuck) {
    *ret_stuck = UINT32_MAX;
    for (uint32_t i = 0; i < request->n_experts; i++) {
        WantedSlice *wanted = &request->wanted[i];
        bool hopeless = wanted->leased_failures >= MOST_RETRIES;

        if (wanted->state != WANTED_PENDING)
            continue;
        if (in_ram(request, request->stage, i))
            return hand_out(request, i, WANTED_HELD_PRIVATELY, in_ram(request, request->stage, i), ret);
        if (!hopeless && (!wanted->was_stale || request->leased)) {
            const char *data = look_up(request, request->stage, i, &wanted->generation);
            if (data)
                return hand_out(request, i, WANTED_HELD, data, ret);
        }
        if (hopeless || request->unserved)
            *ret_stuck = MIN(*ret_stuck, i);
    }
    return 0;
}

int expertd_wait(expertd_model *model, expertd_slice *ret) {
    if (!model || !ret)
        return fail_null_argument();

    ActiveRequest *request = &model->client->request;
    if (request->model != model)
        return fail(EINVAL, "expertd_wait: the model has no request");
    if (request->n_done == request->n_experts) {
        if (request->stage + 1 < request->n_parts)
            begin_stage(request, request->stage + 1);
        else
            client_end_request(model->client);
        return 0;
    }
    if (request->sent && request->large && !request->unserved && !is_watching(request) &&
        request->untold_bytes >= BYTES_PER_PROGRESS) {
        queue_progress(request, false);
        connection_flush(&model->client->connection);
    }

    uint64_t deadline = 0;
    /* An answer that only reports progress confirms no lease, and does not count. */
    for (unsigned answers = 0;; answers += request->leased) {
        const _Atomic uint32_t *changes = request->watches ? &model_news(model)->changes : NULL;
        /* It is taken before the look at the entries, so that nothing can come unnoticed in between. */
        NewsMark mark = {changes, changes ? *changes : 0};
        uint32_t stuck;

        request->unserved |= answers > MOST_RETRIES;
        if (take_resident(request, ret, &stuck))
            return 1;
        if (request->n_held)
            return -EAGAIN;
        if (stuck != UINT32_MAX)
            return read_privately(request, stuck, ret);
        deadline = deadline ? deadline : now_ns() + LONGEST_WATCH;
        if (changes && is_watching(request))
            watch_directory(request, &mark, deadline);
        else
            await_daemon(request);
    }
}

int expertd_verify(const expertd_model *model, const expertd_slice *slice) {
    if (!model || !slice)
        return fail_null_argument();

    const ActiveRequest *request = &model->client->request;
    bool current = request->model == model && slice->index < request->n_experts &&
                   slice->part == request->parts[request->stage];
    const WantedSlice *wanted = current ? &request->wanted[slice->index] : NULL;
    if (!wanted || (wanted->state != WANTED_HELD && wanted->state != WANTED_HELD_PRIVATELY))
        return fail(EINVAL, "the slice is not held");

    uint32_t number = slice_number(request, request->stage, slice->index);
    if (wanted->state == WANTED_HELD &&
        !directory_unchanged(&model_directory(model)[number], wanted->generation))
        return fail(ESTALE, "the slice was overwritten while it was in use");
    return 0;
}

uint64_t request_generation(const expertd_model *model, const expertd_slice *slice) {
    const WantedSlice *wanted = &model->client->request.wanted[slice->index];

    /* Each directory counts its generations from the start, and no slice is read 2^39 times. */
    return wanted->state == WANTED_HELD ? wanted->generation + (model->registration.n_directories << 40) : 0;
}

int expertd_release(expertd_model *model, const expertd_slice *slice) {
    int r = expertd_verify(model, slice);

    if (r < 0 && r != -ESTALE)
        return r;

    ActiveRequest *request = &model->client->request;
    WantedSlice *wanted = &request->wanted[slice->index];
    request->n_held--;
    if (r < 0) {
        wanted->state = WANTED_PENDING;
        wanted->was_stale = true;
        request->watches = false;
        wanted->leased_failures += wanted->under_lease;
        request->leased = false;
        model->client->counters[EXPERTD_RETRIES]++;
        return r;
    }
    wanted->state = WANTED_DONE;
    request->n_done++;
    request->released[request->n_released++] = slice->index;
    request->untold_bytes += slice->size;
    return 0;
}

int expertd_is_resident(const expertd_model *model, uint32_t group, uint32_t part, uint32_t expert) {
    const expertd_catalog *catalog = model ? model->catalog : NULL;
    uint64_t generation, offset;

    if (!catalog || part >= expertd_catalog_n_parts(catalog, group) ||
        expert >= expertd_catalog_n_experts(catalog, group))
        return false;

    const DirectoryEntry *directory = model_directory(model);
    uint32_t slice = catalog_slice(&catalog->groups[group], part, expert);
    return model_in_place(model, &catalog->extents[slice]) ||
           (directory && directory_look_up(&directory[slice], &generation, &offset));
}

static bool lacks_any(const expertd_model *model, uint32_t group, const Wire__Prefetch *message) {
    for (size_t part = 0; part < message->n_parts; part++)
        for (size_t i = 0; i < message->n_experts; i++)
            if (!expertd_is_resident(model, group, message->parts[part], message->experts[i]))
                return true;
    return false;
}

int expertd_prefetch(expertd_model *model, const expertd_request *expected, const float *chances) {
    Wire__Prefetch message = WIRE__PREFETCH__INIT;
    uint32_t parts[MAX_PARTS];

    if (!model || !expected || !expected->experts)
        return fail_null_argument();

    int n_parts = check_request(model, expected, parts);
    if (n_parts < 0)
        return n_parts;
    if (chances && !chances_are_valid(chances, expected->n_experts))
        return fail(EINVAL, "a guess needs a chance above 0 and up to 1");

    Connection *connection = &model->client->connection;
    message.handle = model->registration.handle;
    message.group = model->catalog->groups[expected->group].number;
    message.n_experts = expected->n_experts;
    message.experts = (uint32_t *)expected->experts;
    message.n_parts = (size_t)n_parts;
    message.parts = parts;
    message.n_chances = chances ? expected->n_experts : 0;
    message.chances = (float *)chances;
    if (!connection_keeps_up(connection) || !model_directory(model) ||
        !lacks_any(model, expected->group, &message))
        return 0;

    /* The reads would otherwise evict the very slices that the client is computing with. */
    queue_leases(&model->client->request);
    connection_queue(connection, TO_DAEMON(PREFETCH, prefetch, &message));
    connection_flush(connection);
    model->has_prefetch = true;
    model->prefetch_group = message.group;
    return 0;
}
