#include "client/ctl/prompts/saver.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "client/ctl/prompts/key.h"
#include "client/ctl/prompts/pacing.h"
#include "client/ctl/prompts/store.h"
#include "client/ctl/remote/llama_api.h"
#include "client/sizing/context.h"
#include "proto/run_stats.h"
#include "proto/saver.h"

/* Nothing announces that the server is ready, and the first request may be waiting for its slot. */
#define HEALTH_INTERVAL (10 * MILLISECOND)
/* It stands for no limit, and fits libcurl's timeouts. */
#define FOREVER (3600 * SECOND)

/* The folder of --slot-save-path. Any client of the server can read and write files there, so no state
 * ever lies in it. For one call it holds a link to a file elsewhere, under a name that nobody can guess. */
typedef struct {
    char path[PATH_MAX];
    int fd;
    int events; /* It is readable when a client has saved a file. It is -1 for a folder of the user's. */
} SlotFolder;

typedef struct {
    char text[48];
} LinkName;

/* `given` is the user's folder, or empty to have one made in `workspace`. */
static int slot_folder_open(SlotFolder *folder, const char *given, const char *workspace) {
    snprintf(folder->path, sizeof(folder->path), *given ? "%s" : "%s/slots", *given ? given : workspace);
    folder->events = *given ? -1 : inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (!*given && (folder->events < 0 || mkdir(folder->path, S_IRWXU) < 0 ||
                    inotify_add_watch(folder->events, folder->path, IN_CREATE | IN_MOVED_TO) < 0))
        return fail_errno("cannot make and watch %s", folder->path);
    folder->fd = open(folder->path, O_DIRECTORY | O_CLOEXEC);
    return folder->fd < 0 ? fail_errno("cannot open %s", folder->path) : 0;
}

static int slot_folder_link(const SlotFolder *folder, const char *target, LinkName *ret) {
    uint64_t random[2];

    if (getrandom(random, sizeof(random), 0) != sizeof(random))
        return fail_errno("cannot get random numbers");
    snprintf(ret->text, sizeof(ret->text), "expertd-%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    return symlinkat(target, folder->fd, ret->text) < 0 ? fail_errno("cannot make a link in %s", folder->path)
                                                        : 0;
}

static void slot_folder_unlink(const SlotFolder *folder, const LinkName *name) {
    unlinkat(folder->fd, name->text, 0);
}

/* Deletes what clients have saved. */
static void slot_folder_sweep(const SlotFolder *folder) {
    _Alignas(struct inotify_event) char events[4096];
    struct stat status;

    while (read(folder->events, events, sizeof(events)) > 0)
        continue;

    DIR *listing = opendir(folder->path);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (fstatat(folder->fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status.st_mode))
            unlinkat(folder->fd, entry->d_name, 0);
    if (listing)
        closedir(listing);
}

typedef struct {
    int64_t saved_task, saved_tokens; /* as the server last showed them when the slot was saved */
    LinkName link;                    /* It is not empty while the slot is to be restored. */
} SavedSlot;

typedef struct {
    Command command;
    pid_t server;
    uint64_t limit, settings, key;
    char model[MODEL_NAME_BYTES], workspace[PATH_MAX];
    PromptStore store;
    SlotFolder folder;
    LlamaApi api;
    SavedSlot slots[MOST_SEQUENCES];

    bool is_restoring, is_disabled, has_failed_to_save;
    unsigned n_stagings;
    Pacing pacing;

    /* What the server would have acted on by now. */
    int stop_signal;
    bool has_input;
    bool relays_input, is_gone;
} Saver;

static void PRINTF_LIKE(1, 2) tell(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    PlainLine line = text_format_plain(format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "expertd: %s\n", line.text);
    run_stats_repeat(run_stats_current(), line.text);
}

static bool is_stopping(const Saver *saver) {
    return saver->stop_signal || saver->has_input;
}

static void unstage(Saver *saver) {
    for (SavedSlot *slot = saver->slots; slot < saver->slots + MOST_SEQUENCES; slot++) {
        if (*slot->link.text)
            slot_folder_unlink(&saver->folder, &slot->link);
        *slot = (SavedSlot){.saved_task = -1};
    }
}

/* The files are checked while the server loads, so that they can be restored the moment it is ready. */
static void stage(Saver *saver) {
    PromptStore *store = &saver->store;
    char path[2 * PATH_MAX];

    unstage(saver);
    saver->is_restoring = true;
    saver->n_stagings++;
    eventfd_read(SAVER_RESTORED, &(eventfd_t){0});
    if (store_list(store) < 0)
        tell("no prompt is restored: %s", error_text());
    for (const KeptPrompt *prompt = store->prompts; prompt < store->prompts + store->n_prompts; prompt++) {
        if (prompt->key != saver->key || prompt->slot >= MOST_SEQUENCES ||
            *saver->slots[prompt->slot].link.text)
            continue;
        snprintf(path, sizeof(path), "%s/%s", store->path, prompt->name);

        int r = store_check(store, prompt);
        if (r < 0 || slot_folder_link(&saver->folder, path, &saver->slots[prompt->slot].link) < 0)
            tell("a kept prompt of %u tokens is not restored: %s", prompt->n_tokens, error_text());
        if (r == -EBADMSG)
            store_delete(store, prompt);
    }
}

static void take_news(Saver *saver, const SaverMessage *news) {
    uint64_t key = saver->settings ^ news->files;
    bool needs_staging = saver->is_restoring ? key != saver->key : news->has_empty_slots;

    if (!*saver->model) {
        gguf_model_name(news->model, saver->model, sizeof(saver->model));
        llama_api_set_address(&saver->api, &news->address);
        saver->is_disabled = key_check_model(&saver->command, news->model) < 0;
        if (saver->is_disabled)
            tell("prompts are not kept: %s", error_text());
    }
    saver->key = key;
    if (needs_staging && !saver->is_disabled)
        stage(saver);
}

static void read_message(Saver *saver) {
    SaverMessage message = {0};

    if (recv(SAVER_SOCKET, &message, sizeof(message), 0) <= 0) {
        saver->is_gone = true;
    } else if (message.stop_signal) {
        saver->stop_signal = message.stop_signal;
    } else {
        take_news(saver, &message);
        send(SAVER_SOCKET, "", 1, MSG_NOSIGNAL);
    }
}

static void read_activity(Saver *saver) {
    if (eventfd_read(SAVER_ACTIVITY, &(eventfd_t){0}) == 0 && !saver->is_disabled)
        pacing_note_change(&saver->pacing, now_ns());
}

/* Once something is unsaved, further tokens do not wake this process. */
static void wait_for_events(Saver *saver, uint64_t timeout) {
    enum { MESSAGE, CLIENTS_FILES, INPUT, ACTIVITY };
    struct curl_waitfd watched[] = {
        {SAVER_SOCKET, CURL_WAIT_POLLIN},
        {saver->folder.events, CURL_WAIT_POLLIN},
        {saver->relays_input && !saver->has_input ? STDIN_FILENO : -1, CURL_WAIT_POLLIN},
        {saver->pacing.changed_since ? -1 : SAVER_ACTIVITY, CURL_WAIT_POLLIN}};
    struct pollfd ready[N_ELEMENTS(watched)];

    curl_multi_poll(saver->api.multi, watched, N_ELEMENTS(watched),
                    (int)((timeout + MILLISECOND - 1) / MILLISECOND), NULL);
    /* libcurl does not report a hang-up. */
    for (size_t i = 0; i < N_ELEMENTS(watched); i++)
        ready[i] = (struct pollfd){watched[i].fd, POLLIN};
    poll(ready, N_ELEMENTS(ready), 0);
    if (ready[MESSAGE].revents)
        read_message(saver);
    if (ready[CLIENTS_FILES].revents)
        slot_folder_sweep(&saver->folder);
    saver->has_input |= ready[INPUT].revents != 0;
    read_activity(saver);
}

/* The server puts off a call for a busy slot, so a request to stop ends the wait. */
static void wait_for_calls(Saver *saver) {
    bool was_stopping = is_stopping(saver);

    while (llama_api_is_busy(&saver->api) && !saver->is_gone && is_stopping(saver) == was_stopping)
        wait_for_events(saver, FOREVER);
}

static int ask(Saver *saver, const char *path, const char *file, json_object **ret) {
    LlamaCall call;

    llama_call_begin(&saver->api, &call, path, file);
    wait_for_calls(saver);
    return llama_call_end(&saver->api, &call, ret);
}

/* All calls are made at once, so that they are in the server's queue before any client's request. */
static void restore_slots(Saver *saver) {
    LlamaCall calls[MOST_SEQUENCES] = {0};
    unsigned staging = saver->n_stagings;
    char path[48];

    for (unsigned i = 0; i < MOST_SEQUENCES; i++) {
        snprintf(path, sizeof(path), "/slots/%u?action=restore", i);
        if (*saver->slots[i].link.text)
            llama_call_begin(&saver->api, &calls[i], path, saver->slots[i].link.text);
    }
    wait_for_calls(saver);
    for (unsigned i = 0; i < MOST_SEQUENCES; i++) {
        json_object *answer = NULL;

        if (calls[i].curl && llama_call_end(&saver->api, &calls[i], &answer) == -EIO &&
            staging == saver->n_stagings)
            tell("a kept prompt is not restored: %s", error_text());
        json_object_put(answer);
    }
    if (staging == saver->n_stagings) {
        unstage(saver);
        saver->is_restoring = false;
        eventfd_write(SAVER_RESTORED, 1);
    }
}

/* A server that is waking says that it is ready, and holds the calls until it is. */
static void restore_if_ready(Saver *saver) {
    json_object *answer = NULL;
    int r = ask(saver, "/health", NULL, &answer);

    json_object_put(answer);
    if (r != -EAGAIN)
        restore_slots(saver);
    else
        wait_for_events(saver, HEALTH_INTERVAL);
}

static int64_t member(json_object *object, const char *key, int64_t otherwise) {
    json_object *value = json_object_object_get(object, key);

    return value ? json_object_get_int64(value) : otherwise;
}

static int save_slot(Saver *saver, unsigned id) {
    KeptPrompt prompt = {.key = saver->key, .slot = id};
    char partial[PATH_MAX + 16], path[48];
    json_object *answer = NULL;
    struct statvfs disk;
    LinkName link = {""};

    snprintf(partial, sizeof(partial), "%s/partial", saver->workspace);
    snprintf(path, sizeof(path), "/slots/%u?action=save", id);

    int r = mknod(partial, S_IFREG | S_IRUSR | S_IWUSR, 0) < 0
                ? fail_errno("cannot write to %s", saver->store.path)
                : slot_folder_link(&saver->folder, partial, &link);
    if (r == 0)
        r = ask(saver, path, link.text, &answer);
    slot_folder_unlink(&saver->folder, &link);
    /* If the call has woken the server, the slot was empty. */
    if (saver->is_restoring)
        r = -EAGAIN;
    prompt.n_tokens = (unsigned)member(answer, "n_saved", 0);
    prompt.bytes = (uint64_t)member(answer, "n_written", 0);
    pacing_note_write(&saver->pacing, prompt.bytes, now_ns());
    text_copy_plain(prompt.model, sizeof(prompt.model), saver->model);
    if (r == 0)
        r = prompt.n_tokens && !prompt.bytes ? fail(EIO, "llama-server could not write it")
                                             : store_commit(&saver->store, partial, &prompt, saver->limit);
    if (r < 0 && r != -EAGAIN && statvfs(saver->workspace, &disk) == 0 && disk.f_bavail * disk.f_frsize < MIB)
        r = fail(ENOSPC, "the disk of %s is full", saver->store.path);
    unlink(partial);
    json_object_put(answer);
    return r;
}

/* Returns whether the slot needs another look. One line tells of all failures until a slot is saved again. */
static bool review_slot(Saver *saver, json_object *shown) {
    int64_t id = member(shown, "id", -1), task = member(shown, "id_task", -1),
            tokens = member(shown, "n_prompt_tokens", 0);

    if (json_object_get_boolean(json_object_object_get(shown, "is_processing")))
        return true;
    if (id < 0 || id >= MOST_SEQUENCES || task < 0 ||
        (task == saver->slots[id].saved_task && tokens == saver->slots[id].saved_tokens))
        return false;

    int r = save_slot(saver, (unsigned)id);
    if (r == -EAGAIN)
        return true;
    if (r < 0 && !saver->has_failed_to_save)
        tell("a prompt is not kept: %s", error_text());
    saver->has_failed_to_save = r < 0;
    saver->slots[id].saved_task = task;
    saver->slots[id].saved_tokens = tokens;
    return false;
}

static void save_slots(Saver *saver) {
    json_object *slots = NULL;
    bool was_stopping = is_stopping(saver);

    saver->pacing.changed_since = 0;

    int r = ask(saver, "/slots", NULL, &slots);
    uint64_t start = now_ns();
    bool is_unfinished = r == -EAGAIN;
    if (r == -EIO) {
        tell("prompts are not kept: %s", error_text());
        saver->is_disabled = true;
    }
    for (size_t i = 0;
         r == 0 && json_object_is_type(slots, json_type_array) && i < json_object_array_length(slots); i++)
        is_unfinished |= saver->is_restoring || is_stopping(saver) != was_stopping ||
                         review_slot(saver, json_object_array_get_idx(slots, i));
    json_object_put(slots);
    pacing_note_saving(&saver->pacing, start, now_ns(), is_unfinished);
}

/* Lets the server have what was held back. */
static void release(Saver *saver) {
    char input[256];
    ssize_t n = saver->has_input ? read(STDIN_FILENO, input, sizeof(input)) : 0;

    if (saver->has_input && (n <= 0 || write(STDOUT_FILENO, input, (size_t)n) != n)) {
        close(STDOUT_FILENO);
        saver->relays_input = false;
    }
    if (saver->stop_signal && getppid() == saver->server)
        kill(saver->server, saver->stop_signal);
    saver->stop_signal = 0;
    saver->has_input = false;
}

static void serve(Saver *saver) {
    while (!saver->is_gone) {
        uint64_t now = now_ns(),
                 due = saver->pacing.changed_since ? pacing_due(&saver->pacing) : now + FOREVER;

        if (is_stopping(saver)) {
            read_activity(saver);
            if (saver->pacing.changed_since && !saver->is_restoring)
                save_slots(saver);
            release(saver);
        } else if (saver->is_restoring) {
            restore_if_ready(saver);
        } else if (now >= due) {
            save_slots(saver);
        } else {
            wait_for_events(saver, MIN(due - now, saver->pacing.changed_since ? QUIET_TIME : FOREVER));
        }
    }
}

static int check_flags(const Command *command) {
    if (command_switch(command, "--slots", "--no-slots", "LLAMA_ARG_ENDPOINT_SLOTS") < 0)
        return fail(ENOTSUP, "--no-slots hides which slots have changed");
    if (command_switch(command, "--reuse-port", "", "LLAMA_ARG_REUSE_PORT") > 0)
        return fail(ENOTSUP, "with --reuse-port, a call might reach another server");
    if (command_setting(command, "--lora --lora-scaled", NULL).is_given)
        return fail(ENOTSUP,
                    "requests can change the scales of adapters, and a saved slot does not record them");
    return 0;
}

static int begin(Saver *saver) {
    double sleep = strtod(command_setting(&saver->command, "--sleep-idle-seconds", NULL).text, NULL);

    /* The slots must be saved before the server sleeps. */
    saver->pacing.longest_pause = sleep > 0 ? (uint64_t)MIN(sleep * SECOND / 2, FOREVER) : FOREVER;
    saver->settings = key_of_settings(&saver->command);

    int r = check_flags(&saver->command);
    if (r == 0)
        r = llama_api_init(&saver->api, &saver->command);
    if (r == 0)
        r = store_open(&saver->store, run_stats_current()->prompt_folder, true);
    if (r == 0)
        r = store_make_workspace(&saver->store, saver->workspace);
    return r < 0 ? r
                 : slot_folder_open(&saver->folder,
                                    command_setting(&saver->command, "--slot-save-path", NULL).text,
                                    saver->workspace);
}

void saver_run(char **argv) {
    static Saver saver = {.store.fd = -1};

    saver.command.words = argv;
    saver.server = getppid();
    saver.relays_input = fcntl(STDOUT_FILENO, F_GETFD) >= 0;
    fd_reserve_standard();
    saver.limit = run_stats_current()->settings.prompt_bytes;
    if (begin(&saver) < 0) {
        tell("prompts are not kept: %s", error_text());
    } else {
        send(SAVER_SOCKET, saver.folder.path, strlen(saver.folder.path), MSG_NOSIGNAL);
        serve(&saver);
        unstage(&saver);
    }
    if (*saver.workspace)
        store_remove_workspace(saver.workspace);
    store_close(&saver.store);
    llama_api_deinit(&saver.api);
}
