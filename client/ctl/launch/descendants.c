#include "client/ctl/launch/descendants.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/flags/command.h"
#include "client/formats/gguf_model.h"
#include "client/formats/model_stores.h"

#define MOST_WORDS 512

typedef enum { PROCESS_UNDECIDED, PROCESS_FINE, PROCESS_UNPAGED } ProcessFinding;

/* Returns NULL if it cannot be read. The caller frees it. */
static char *read_of(pid_t pid, const char *name, size_t *ret_size) {
    char path[320], *text = NULL;

    snprintf(path, sizeof(path), "/proc/%d/%s", (int)pid, name);
    return file_read_whole(path, 64 * MIB, &text, ret_size) < 0 ? NULL : text;
}

static bool maps_experts(char *maps) {
    bool has_experts = false;

    for (char *line; !has_experts && (line = text_next_line(&maps));) {
        const char *path = strchr(line, '/');
        GgufModel model = {0};

        if (path && (text_ends_with(path, ".gguf") || stores_is_blob(path)))
            has_experts = gguf_model_open(&model, path) == 0 && gguf_model_expert_bytes(&model);
        gguf_model_close(&model);
    }
    return has_experts;
}

/* The loader maps preloaded libraries before all others, so the sign of a llama.cpp comes too late to
 * mislead. */
static ProcessFinding judge_maps(char *maps, const Command *command, bool is_named_so) {
    bool has_ggml = strstr(maps, "/libggml") || strstr(maps, "/libllama");

    if (strstr(maps, "/libexpertd-llama.so") || (is_named_so && command_is_dense(command)))
        return PROCESS_FINE;
    if (!(has_ggml && is_named_so && command->model) && !((has_ggml || is_named_so) && maps_experts(maps)))
        return PROCESS_UNDECIDED;
    error_describe(
        "it started without expertd's library; its launcher must pass on LD_PRELOAD and the EXPERTD_ "
        "variables, or `expertctl run` must come after that launcher");
    return PROCESS_UNPAGED;
}

static ProcessFinding judge(pid_t pid, char name[NAME_MAX]) {
    size_t size = 0, n_words = 0;
    char *line = read_of(pid, "cmdline", &size), *words[MOST_WORDS + 1] = {0};

    for (char *word = line; line && word < line + size && n_words < MOST_WORDS; word += strlen(word) + 1)
        words[n_words++] = word;
    snprintf(name, NAME_MAX, "%s", n_words ? path_last_component(*words) : "");

    Command command = command_inspect(words);
    bool is_named_so = command.is_llama && command.words == words;
    /* llama.cpp's other programs only convert models. */
    bool is_converter = !is_named_so && text_starts_with(name, "llama-");
    char *maps = n_words && !is_converter ? read_of(pid, "maps", &size) : NULL;
    ProcessFinding finding = maps ? judge_maps(maps, &command, is_named_so) : PROCESS_UNDECIDED;

    if (!maps && is_named_so && errno == EACCES) {
        error_describe(
            "it runs as another user, as under sudo; `expertctl run` must come after the change of user");
        finding = PROCESS_UNPAGED;
    }
    free(maps);
    free(line);
    return finding;
}

/* Returns whether it is new. */
static bool note(Descendants *descendants, pid_t pid) {
    struct stat program = {0};
    char path[32];
    size_t i = 0;

    snprintf(path, sizeof(path), "/proc/%d/exe", (int)pid);
    stat(path, &program);
    while (i < descendants->n_known && descendants->known[i].pid != pid)
        i++;

    bool is_new = i == descendants->n_known || descendants->known[i].program != program.st_ino;
    if (!RESERVE(descendants->known, descendants->capacity, i + 1))
        return false;
    if (is_new)
        descendants->known[i] = (Descendant){pid, program.st_ino};
    descendants->known[i].is_seen = true;
    descendants->n_known = MAX(descendants->n_known, i + 1);
    return is_new;
}

static bool note_children(Descendants *descendants, pid_t parent) {
    bool has_new = false;
    char path[300];

    snprintf(path, sizeof(path), "/proc/%d/task", (int)parent);

    DIR *threads = opendir(path);
    for (const struct dirent *thread; threads && (thread = readdir(threads));) {
        size_t size;

        snprintf(path, sizeof(path), "task/%s/children", thread->d_name);

        char *children = *thread->d_name == '.' ? NULL : read_of(parent, path, &size), *rest = children;
        for (long pid; children && (pid = strtol(rest, &rest, 10)) > 0;)
            has_new |= note(descendants, (pid_t)pid);
        free(children);
    }
    if (threads)
        closedir(threads);
    return has_new;
}

bool descendants_find_unpaged(Descendants *descendants,
                              void (*found)(pid_t pid, const char *name, void *userdata), void *userdata) {
    bool has_new = note_children(descendants, getpid());
    size_t n_kept = 0;

    /* A process comes after its parent in the list, which grows meanwhile. */
    for (size_t i = 0; i < descendants->n_known; i++) {
        Descendant process = descendants->known[i];
        char name[NAME_MAX];
        ProcessFinding finding =
            process.is_seen && !process.is_judged ? judge(process.pid, name) : PROCESS_UNDECIDED;

        if (finding == PROCESS_UNPAGED)
            found(process.pid, name, userdata);
        descendants->known[i].is_judged |= finding != PROCESS_UNDECIDED;
        if (process.is_seen)
            has_new |= note_children(descendants, process.pid);
    }
    for (size_t i = 0; i < descendants->n_known; i++)
        if (descendants->known[i].is_seen) {
            descendants->known[n_kept] = descendants->known[i];
            descendants->known[n_kept++].is_seen = false;
        }
    descendants->n_known = n_kept;
    return has_new;
}

void descendants_deinit(Descendants *descendants) {
    free(descendants->known);
    *descendants = (Descendants){0};
}
