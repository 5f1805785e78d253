#include "client/llama/load/loading.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/text.h"
#include "client/llama/load/registry.h"
#include "client/llama/notice.h"

static _Thread_local const Ggml *prober;
static _Thread_local char first_experts[sizeof(((Tensor *)0)->name)];
static _Thread_local uint64_t expert_bytes;

void loading_note_probe(const Ggml *ggml) {
    if (!prober)
        notice_run_stats()->reached = true;
    prober = ggml;
}

void loading_note_experts(const Tensor *weights) {
    /* Seeing the first tensor again means that another load has started. */
    if (!first_experts[0] || strcmp(first_experts, weights->name) == 0) {
        memcpy(first_experts, weights->name, sizeof(first_experts));
        expert_bytes = 0;
    }
    expert_bytes += weights->nb[3];
}

size_t loading_memory_to_fit(size_t physical) {
    uint64_t limit = expert_bytes ? memory_read("").total : 0;

    return limit ? MIN(physical, limit) + expert_bytes - MIN(expert_bytes, notice_run_stats()->kept_bytes)
                 : physical;
}

bool loading_may_be_model(size_t length, int protection, int flags, int fd, int64_t offset) {
    struct stat status;

    if (fd < 0 || offset || protection != PROT_READ || (flags & ~MAP_POPULATE) != MAP_SHARED)
        return false;
    return (prober || (flags & MAP_POPULATE)) && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
           (uint64_t)status.st_size == length && gguf_has_magic(fd);
}

static int add_shard(GgufModel *model, int fd) {
    char path[PATH_MAX];
    int own = fd_reopen_read_only(fd);

    return own < 0 ? own : gguf_model_add_shard(model, own, fd_path(fd, path));
}

static int complete(PagedModel *model) {
    expertd_catalog *catalog = NULL;
    int r = gguf_model_catalog(&model->file, &catalog);

    if (r == 0)
        r = file_watch_init(&model->watch, &model->file, catalog);
    gguf_model_close(&model->file);
    if (r < 0) {
        expertd_catalog_unref(catalog);
        return r;
    }
    registry_complete(model, catalog);
    notice_run_stats()->mapped = true;
    first_experts[0] = '\0';
    return 0;
}

static int page(int fd, char *base) {
    PagedModel *model = registry_loading();

    if (!model && (model = calloc(1, sizeof(*model)))) {
        model->loader = pthread_self();
    }
    if (!model)
        return fail_no_memory();

    int r = add_shard(&model->file, fd);
    if (r == 0)
        r = registry_add(model, base);
    if (r == 0)
        return gguf_model_is_complete(&model->file) ? complete(model) : 0;
    gguf_model_close(&model->file);
    if (!model->n_mappings)
        free(model);
    return r;
}

/* Says why this build cannot be paged. Returns -ENODATA for a file that needs no paging anyway. */
static int explain_unhookable(int fd) {
    GgufModel model = {0};
    int r = add_shard(&model, fd);

    if (r < 0 || (gguf_model_is_complete(&model) && !gguf_model_bytes(&model, true)))
        r = -ENODATA;
    else if (prober && prober->mismatch)
        r = fail(ENOTSUP, "this build's %s is not what expertd knows; update expertd", prober->mismatch);
    else
        r = fail(ENOTSUP, "this llama.cpp cannot be hooked, as ggml is linked statically or with "
                          "-Bsymbolic; " SHARED_BUILD_REMEDY);
    gguf_model_close(&model);
    return r;
}

LoadingVerdict loading_note_mapping(int fd, char *base) {
    bool hooked = prober && !prober->mismatch && !prober->self_bound;
    int r = hooked ? page(fd, base) : explain_unhookable(fd);

    if (r == 0) {
        /* The loader asked for long read-ahead, which would run from dense weights on into experts. */
        posix_fadvise(fd, 0, 0, POSIX_FADV_NORMAL);
        return LOADING_PAGED;
    }
    if (r == -ENODATA && !hooked)
        return LOADING_UNTOUCHED;

    RunStats *run_stats = notice_run_stats();
    /* Under `expertctl run` the model is probably too large to be read whole, so refusing is safer. */
    bool unhookable =
        !hooked && run_stats->key && (prober || text_starts_with(program_invocation_short_name, "llama"));
    bool refuse = r != -ENODATA && (run_stats->strict || unhookable);
    notice(r == -ENODATA ? "%s" : refuse ? "refusing to load: %s" : "not paging: %s", error_text());
    run_stats->explained = true;
    return refuse ? LOADING_REFUSED : LOADING_UNTOUCHED;
}
