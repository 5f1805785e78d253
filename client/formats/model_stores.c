#include "client/formats/model_stores.h"

#include <errno.h>
#include <fnmatch.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

#define ANY_SHARD "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf"
#define HASH_DIGITS 64
#define OLLAMA_PREFIX "sha256-"

static bool is_hash(const char *text) {
    return strspn(text, "0123456789abcdef") == HASH_DIGITS && !text[HASH_DIGITS];
}

static bool is_ollama_blob(const char *path) {
    const char *name = path_last_component(path);

    return text_starts_with(name, OLLAMA_PREFIX) && is_hash(name + strlen(OLLAMA_PREFIX));
}

bool stores_is_blob(const char *path) {
    return is_hash(path_last_component(path)) || is_ollama_blob(path);
}

/* Adds what matches `pattern` below the first `length` bytes of `folder`, which are taken literally. */
static void add_matches(glob_t *found, const char *folder, size_t length, const char *pattern) {
    char whole[2 * PATH_MAX + 64];
    size_t n = 0;

    for (size_t i = 0; i < MIN(length, (size_t)PATH_MAX); i++) {
        if (strchr("*?[\\", folder[i]))
            whole[n++] = '\\';
        whole[n++] = folder[i];
    }
    snprintf(whole + n, sizeof(whole) - n, "%s", pattern);
    glob(whole, found->gl_pathv ? GLOB_APPEND : 0, NULL, found);
}

static size_t folder_length(const char *path) {
    return (size_t)(path_last_component(path) - path);
}

static bool is_same_file(const char *first, const char *second) {
    struct stat a, b;

    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

const char *stores_linked_path(const char *path, char buffer[PATH_MAX]) {
    const char *link = path;
    glob_t found = {0};

    if (!is_hash(path_last_component(path)))
        return path;
    add_matches(&found, path, folder_length(path), "../snapshots/*/*.gguf");
    add_matches(&found, path, folder_length(path), "../snapshots/*/*/*.gguf");
    for (size_t i = 0; i < found.gl_pathc && link == path; i++)
        if (is_same_file(found.gl_pathv[i], path) &&
            snprintf(buffer, PATH_MAX, "%s", found.gl_pathv[i]) < PATH_MAX)
            link = buffer;
    globfree(&found);
    return link;
}

/* A manifest lies at manifests/HOST/NAMESPACE/MODEL/TAG. Ollama leaves out its own host and namespace. */
static void name_of_manifest(const char *path, char *ret, size_t size) {
    const char *tag = path_last_component(path), *name = tag;

    for (int slashes = 0; slashes < 4; name--)
        slashes += name[-1] == '/';
    name++;
    if (text_starts_with(name, "registry.ollama.ai/")) {
        name = strchr(name, '/') + 1;
        name += text_starts_with(name, "library/") ? strlen("library/") : 0;
    }
    snprintf(ret, size, "%.*s:%s", (int)(tag - 1 - name), name, tag);
}

/* The libraries link no JSON parser. Ollama writes each layer's digest just after its type. */
static bool hash_in_manifest(const char *path, char ret[HASH_DIGITS + 1]) {
    char *text;
    size_t size;

    if (file_read_whole(path, MIB, &text, &size) < 0)
        return false;

    const char *layer = strstr(text, "\"application/vnd.ollama.image.model\"");
    const char *digest = layer ? strstr(layer, "\"sha256:") : NULL;
    bool found = digest && sscanf(digest, "\"sha256:%64[0-9a-f]", ret) == 1;
    free(text);
    return found;
}

bool stores_ollama_name(const char *path, char *ret, size_t size) {
    char hash[HASH_DIGITS + 1];
    glob_t found = {0};
    bool is_named = false;

    if (!is_ollama_blob(path))
        return false;
    add_matches(&found, path, folder_length(path), "../manifests/*/*/*/*");
    for (size_t i = 0; i < found.gl_pathc && !is_named; i++) {
        is_named = hash_in_manifest(found.gl_pathv[i], hash) &&
                   strcmp(hash, path_last_component(path) + strlen(OLLAMA_PREFIX)) == 0;
        if (is_named)
            name_of_manifest(found.gl_pathv[i], ret, size);
    }
    globfree(&found);
    return is_named;
}

/* A repository also holds projectors, draft models and calibration data in the same format. */
bool stores_is_model(const char *path) {
    static const char *const others[] = {"mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"};
    bool is_first =
        text_ends_with(path, ".gguf") && (fnmatch(ANY_SHARD, path, 0) != 0 || strstr(path, "-00001-of-"));

    for (size_t i = 0; is_first && i < N_ELEMENTS(others); i++)
        is_first = !strstr(path_last_component(path), others[i]);
    return is_first;
}

/* It must be a whole word, so that F16 is not BF16, and Q4_K is not Q4_K_M. */
bool stores_has_quantisation(const char *path, const char *quantisation) {
    for (const char *at = path; (at = strcasestr(at, quantisation)); at++) {
        char after = at[strlen(quantisation)];

        if ((at == path || strchr("-./", at[-1])) && (after == '.' || after == '-'))
            return true;
    }
    return false;
}

typedef struct {
    const char *name;
    char *path; /* It is empty until a file is found. */
    bool is_ambiguous;
    const char *file; /* If it is not NULL, `name` is a repository, as for -hf. */
} StoreSearch;

static void note_match(StoreSearch *search, const char *path) {
    if (*search->path)
        search->is_ambiguous |= !is_same_file(search->path, path);
    else
        snprintf(search->path, PATH_MAX, "%s", path);
}

/* Without a file or a quantisation, llama.cpp prefers these, and else takes the first model. */
static void search_repository(StoreSearch *search, const char *folder) {
    const char *name = search->name, *slash = strchrnul(name, '/'), *colon = strchrnul(slash, ':');
    const char *wanted[] = {*colon ? colon + 1 : "Q4_K_M", "Q8_0", NULL};
    char top[2 * PATH_MAX];
    glob_t found = {0};
    size_t length = (size_t)snprintf(top, sizeof(top), "%s/models--%.*s--%.*s", folder, (int)(slash - name),
                                     name, (int)(colon - slash - !!*slash), slash + !!*slash);

    add_matches(&found, top, length, "/snapshots/*/*.gguf");
    add_matches(&found, top, length, "/snapshots/*/*/*.gguf");
    for (size_t choice = 0; choice < (*colon ? 1 : N_ELEMENTS(wanted)); choice++)
        for (size_t i = 0; i < found.gl_pathc && !*search->path; i++) {
            const char *file = found.gl_pathv[i] + length;

            if (*search->file ? text_ends_with(file, search->file)
                              : stores_is_model(file) &&
                                    (!wanted[choice] || stores_has_quantisation(file, wanted[choice])))
                note_match(search, found.gl_pathv[i]);
        }
    globfree(&found);
}

static void search_hub(StoreSearch *search, const char *folder) {
    glob_t found = {0};

    if (search->file) {
        search_repository(search, folder);
        return;
    }
    add_matches(&found, folder, strlen(folder), "/models--*/snapshots/*/*.gguf");
    add_matches(&found, folder, strlen(folder), "/models--*/snapshots/*/*/*.gguf");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *file = path_last_component(found.gl_pathv[i]);
        const char *rest = text_starts_with(file, search->name) ? file + strlen(search->name) : NULL;

        if (rest && (!*rest || text_starts_with(rest, "-00001-of-")))
            note_match(search, found.gl_pathv[i]);
    }
    globfree(&found);
}

static void search_ollama(StoreSearch *search, const char *folder) {
    char name[PATH_MAX], hash[HASH_DIGITS + 1], blob[PATH_MAX];
    glob_t found = {0};

    add_matches(&found, folder, strlen(folder), "/manifests/*/*/*/*");
    for (size_t i = 0; i < found.gl_pathc; i++) {
        name_of_manifest(found.gl_pathv[i], name, sizeof(name));

        const char *rest = text_starts_with(name, search->name) ? name + strlen(search->name) : NULL;
        if (rest && (!*rest || strcmp(rest, ":latest") == 0) && hash_in_manifest(found.gl_pathv[i], hash) &&
            snprintf(blob, sizeof(blob), "%s/blobs/" OLLAMA_PREFIX "%s", folder, hash) < PATH_MAX)
            note_match(search, blob);
    }
    globfree(&found);
}

static void search_stores(StoreSearch *search) {
    static const struct {
        const char *variable, *below;
        void (*search)(StoreSearch *, const char *folder);
    } stores[] = {
        {"LLAMA_CACHE", "", search_hub},
        {"HF_HUB_CACHE", "", search_hub},
        {"HF_HOME", "/hub", search_hub},
        {"XDG_CACHE_HOME", "/huggingface/hub", search_hub},
        {"HOME", "/.cache/huggingface/hub", search_hub},
        {"OLLAMA_MODELS", "", search_ollama},
        {"HOME", "/.ollama/models", search_ollama},
        {NULL, "/usr/share/ollama/.ollama/models", search_ollama},
    };
    char folder[PATH_MAX];

    *search->path = '\0';
    for (size_t i = 0; i < N_ELEMENTS(stores) && !*search->path; i++) {
        const char *base = stores[i].variable ? getenv(stores[i].variable) : "";

        if (base && (*base || !stores[i].variable) && (!search->file || stores[i].search == search_hub) &&
            snprintf(folder, sizeof(folder), "%s%s", base, stores[i].below) < PATH_MAX)
            stores[i].search(search, folder);
    }
}

int stores_find(const char *name, char ret[PATH_MAX]) {
    StoreSearch search = {name, ret};

    search_stores(&search);
    if (search.is_ambiguous)
        return fail(ENOTUNIQ, "several downloaded models are called %s; give a path", name);
    return *ret ? 0 : fail(ENOENT, "%s is neither a file nor a model that expertd can find", name);
}

void stores_find_download(const char *repository, const char *file, char ret[PATH_MAX]) {
    search_stores(&(StoreSearch){repository, ret, .file = file});
}
