#include "client/llama/model/loading.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/system.h"
#include "client/flags/corrections.h"
#include "client/flags/tuned_command.h"
#include "client/kernels/kernels.h"
#include "client/llama/model/registry.h"
#include "client/llama/notice.h"

/* This is enough for 170 layers. Any further tensor counts as paged. */
#define MOST_UPLOADED 512

typedef struct {
    enum { LOAD_NONE, LOAD_OPENED, LOAD_TRIED, LOAD_MAPPED } stage;
    char name[MODEL_NAME_BYTES];
    uint64_t n_shards, file_bytes;
    uint64_t smallest_experts; /* It is 0 if no tensor has experts. */
    uint64_t cpu_expert_bytes;
    uint64_t uploaded[MOST_UPLOADED]; /* Hashes of the names of the experts that lie on a GPU for good. */
    size_t n_uploaded;
    bool is_left_to_stock;
    bool is_declined; /* One notice has covered all its shards. */
} Load;

static _Thread_local Load load;
static char **arguments;
static bool is_ignored, asks_to_repack, stock_pins;

void loading_ignore_process(void) {
    is_ignored = true;
}

void loading_note_flags(char **argv) {
    arguments = argv;
}

void loading_note_pinning(void) {
    stock_pins = true;
}

static void read_flags(void) {
    asks_to_repack = arguments && flags_ask_to_repack(arguments);
}

/* Most programs load no model, and one that does asks again for every shard. */
static bool is_repacking_asked_for(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_flags);
    return asks_to_repack;
}

bool loading_would_leave_to_stock(uint64_t file_bytes) {
    const RunStats *run = notice_run_stats();

    return !run->strict && registry_is_empty() && (!kernel_isa() || stock_pins || is_repacking_asked_for()) &&
           stock_has_room(file_bytes, &run->settings);
}

bool loading_is_gguf(int fd) {
    struct stat status;

    /* Files of /proc and /sys have no blocks and claim nothing or a page. Reading one may have an effect. */
    return !is_ignored && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
           (status.st_blocks || (status.st_size && status.st_size != getpagesize())) && gguf_has_magic(fd);
}

/* Each shard is opened more than once. */
static void note_shard(const GgufFile *shard, const char *path) {
    if (!shard->values[GGUF_SPLIT_NUMBER]) {
        load = (Load){.stage = LOAD_OPENED};
        gguf_model_name(path, load.name, sizeof(load.name));
        /* The loader is about to open them all. A failure is told when the first is mapped. */
        gguf_check_shard_count(shard);
        threads_note_loading();
    }
    if (shard->values[GGUF_SPLIT_NUMBER] != load.n_shards)
        return;
    load.n_shards++;
    load.file_bytes += shard->size;
    for (const GgufTensor *tensor = shard->tensors; tensor < shard->tensors + shard->n_tensors; tensor++)
        if (gguf_tensor_is_experts(tensor) &&
            (!load.smallest_experts || tensor->size < load.smallest_experts))
            load.smallest_experts = tensor->size;
    load.is_left_to_stock = load.smallest_experts && loading_would_leave_to_stock(load.file_bytes);
}

bool loading_note_opening(int fd, int attached) {
    static atomic_bool has_told;
    char cause[sizeof(((BuildReport *)0)->reason)], path[PATH_MAX];
    GgufFile shard;

    snprintf(cause, sizeof(cause), "%s", attached < 0 ? error_text() : "");
    fd_path(fd, path);
    /* What is wrong with a file that cannot be read is told when it is mapped. */
    if (gguf_read(&shard, fd_reopen_read_only(fd), path) == 0)
        note_shard(&shard, path);
    else if (load.stage != LOAD_OPENED)
        load = (Load){.stage = LOAD_OPENED};
    gguf_close(&shard);
    notice_run_stats()->reached = true;

    if (attached == 0 || !load.smallest_experts)
        return true;
    error_describe("%s", cause);
    return atomic_exchange(&has_told, true) ? !notice_run_stats()->strict : notice_not_paging(load.name);
}

bool loading_has_experts(void) {
    return load.smallest_experts && !load.is_left_to_stock;
}

bool loading_is_left_to_stock(void) {
    return load.is_left_to_stock;
}

/* llama.cpp's --no-repack also covers a draft model, which is loaded later. */
bool loading_forbids_repacking(void) {
    return loading_has_experts() || !registry_is_empty();
}

bool loading_exceeds_memory(uint64_t gpus_own) {
    return load.file_bytes > memory_read("").total + gpus_own;
}

void loading_note_trial(void) {
    if (load.stage != LOAD_OPENED)
        return;
    load.stage = LOAD_TRIED;
    if (load.is_left_to_stock) {
        error_describe("it fits in memory, and %s, so llama.cpp computes it alone",
                       is_repacking_asked_for() ? "--repack was given"
                       : stock_pins             ? "mmap was turned off for a GPU"
                                                : "expertd has no kernels for this processor");
        ONCE(notice_not_paging(load.name));
    } else if (load.smallest_experts && is_repacking_asked_for()) {
        NOTICE_ONCE("--repack is ignored: it would copy the experts into private memory");
    }
}

void loading_note_experts(const Tensor *weights) {
    load.cpu_expert_bytes += weights->nb[3];
}

static bool is_uploaded(const char *name) {
    uint64_t hash = tensor_name_hash(name);

    for (size_t i = 0; i < load.n_uploaded; i++)
        if (load.uploaded[i] == hash)
            return true;
    return false;
}

void loading_note_upload(const Tensor *weights) {
    if (load.n_uploaded < MOST_UPLOADED && !is_uploaded(weights->name))
        load.uploaded[load.n_uploaded++] = tensor_name_hash(weights->name);
}

size_t loading_memory_to_fit(size_t physical) {
    uint64_t experts = load.cpu_expert_bytes, limit = experts ? memory_read("").total : 0;

    return limit ? MIN(physical, limit) + experts - MIN(experts, notice_run_stats()->settings.kept_bytes)
                 : physical;
}

bool loading_is_mapping(size_t length, int protection, int flags, int fd, int64_t offset) {
    struct stat status;

    if (fd < 0 || offset || protection != PROT_READ || (flags & ~MAP_POPULATE) != MAP_SHARED)
        return false;
    return load.stage >= LOAD_TRIED && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
           (uint64_t)status.st_size == length && gguf_has_magic(fd);
}

static uint64_t layout_of(const GgufFile *file) {
    uint64_t hash = 0;

    for (const GgufTensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        hash = XXH64(t->name, strlen(t->name), hash);
        hash = XXH64((uint64_t[]){t->type, t->offset}, 2 * sizeof(uint64_t), hash);
        hash = XXH64(t->dims, sizeof(t->dims), hash);
    }
    return hash;
}

static int read_layout(int fd, const char *path, uint64_t *ret) {
    GgufFile file;
    int r = gguf_read(&file, fd, path);

    *ret = layout_of(&file);
    file.fd = -1;
    gguf_close(&file);
    return r;
}

/* Has the catalog watch what must not change under llama.cpp, which is the table of tensors and the weights
 * that are not paged, and lets it map the rest. A lazy table is left out, since it is too large to read. */
static int watch_fixed_parts(const GgufModel *model, expertd_catalog *catalog) {
    size_t n_tensors = 1, n_fixed = 0, n_paged = 0;
    uint64_t dense_bytes = 0;

    for (size_t s = 0; s < model->n_shards; s++)
        n_tensors += model->shards[s].n_tensors;

    uint64_t *layouts = calloc(model->n_shards + 1, sizeof(*layouts));
    expertd_extent *fixed = calloc(2 * n_tensors, sizeof(*fixed)), *paged = fixed ? fixed + n_tensors : NULL;
    int r = layouts && fixed ? 0 : fail_no_memory();
    for (uint32_t s = 0; r == 0 && s < model->n_shards; s++) {
        const GgufFile *shard = &model->shards[s];

        layouts[s] = layout_of(shard);
        for (const GgufTensor *t = shard->tensors; t < shard->tensors + shard->n_tensors; t++)
            if (gguf_tensor_is_experts(t) && !is_uploaded(t->name)) {
                paged[n_paged++] = (expertd_extent){t->offset, t->size, s};
            } else if (gguf_tensor_kind(t) != TENSOR_LAZY_TABLE) {
                fixed[n_fixed++] = (expertd_extent){t->offset, t->size, s};
                dense_bytes += gguf_tensor_is_experts(t) ? 0 : t->size;
            }
    }
    /* A model that is wholly on GPUs never reads its file again. */
    if (r == 0)
        r = expertd_catalog_watch(catalog, layouts, read_layout, fixed, n_paged ? n_fixed : 0);
    if (r == 0)
        r = expertd_catalog_allow_mapping(catalog, paged, n_paged, dense_bytes);
    free(layouts);
    free(fixed);
    return r;
}

static int add_shard(PagedModel *model, int fd) {
    char path[PATH_MAX];
    int own = fd_reopen_read_only(fd),
        r = own < 0 ? own : gguf_model_add_shard(&model->file, own, fd_path(fd, path));

    if (r == 0 && !model->new_catalog)
        r = expertd_catalog_new(model->file.name, &model->new_catalog);
    return r < 0 ? r : gguf_model_keep_shard(&model->file, model->file.n_shards - 1, model->new_catalog);
}

/* The loader has not read a weight yet, so what is hashed now is what it will use. */
static int complete(PagedModel *model) {
    int r = gguf_model_list_experts(&model->file, model->new_catalog);

    if (r == 0 &&
        !(model->offloads = calloc(expertd_catalog_n_groups(model->new_catalog), sizeof(*model->offloads))))
        r = fail_no_memory();
    if (r == 0)
        r = watch_fixed_parts(&model->file, model->new_catalog);
    if (r < 0)
        return r;
    memcpy(model->sessions.name, model->file.name, sizeof(model->sessions.name));
    model->sessions.expert_bytes = gguf_model_expert_bytes(&model->file);
    gguf_model_close(&model->file);
    registry_complete(model);
    notice_run_stats()->mapped = true;
    return 0;
}

static int page(int fd, char *base) {
    PagedModel *model = registry_loading();

    if (!model && (model = calloc(1, sizeof(*model))))
        model->loader = pthread_self();
    if (!model)
        return fail_no_memory();

    int r = add_shard(model, fd);
    if (r == 0)
        r = registry_add(model, base);
    if (r == 0 && gguf_model_is_complete(&model->file))
        r = complete(model);
    if (r == 0)
        return 0;
    gguf_model_close(&model->file);
    expertd_catalog_unref(model->new_catalog);
    model->new_catalog = NULL;
    if (!model->n_mappings)
        paged_model_free(model);
    return r;
}

LoadingDecision loading_note_mapping(int fd, char *base) {
    if (load.is_declined || load.is_left_to_stock)
        return LOADING_UNTOUCHED;

    int r = page(fd, base);
    load.stage = LOAD_MAPPED;
    load.is_declined = r < 0;
    if (r == 0) {
        /* The loader asked for long read-ahead, which would run from dense weights on into experts. */
        posix_fadvise(fd, 0, 0, POSIX_FADV_NORMAL);
        return LOADING_PAGED;
    }
    if (r != -ENODATA)
        return notice_not_paging(*load.name ? load.name : "the model") ? LOADING_UNTOUCHED : LOADING_REFUSED;
    notice_trouble("%s", error_text());
    notice_run_stats()->explained = true;
    return LOADING_UNTOUCHED;
}

bool loading_admit_copy(const char *name) {
    static atomic_bool has_told;

    error_describe(
        "it is loaded without mmap, so its experts are copied into private memory; turn mmap on "
        "(use_mmap in llama-cpp-python and in Ollama, --usemmap in KoboldCpp), or if Ollama rewrites this "
        "model as it loads, use a GGUF that was made for llama.cpp");
    return atomic_exchange(&has_told, true) ? !notice_run_stats()->strict : notice_not_paging(name);
}

bool loading_admit_buffer(size_t size) {
    return load.stage != LOAD_TRIED || !loading_has_experts() || size < load.smallest_experts ||
           loading_admit_copy(load.name);
}

void loading_note_context(void) {
    load.stage = LOAD_NONE;
}
