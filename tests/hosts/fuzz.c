/* libFuzzer's entry for each parser of the project. $FUZZ_TARGET names one. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/size.h"
#include "base/system.h"
#include "client/ctl/model/selection.h"
#include "client/ctl/trace/policies.h"
#include "client/flags/command.h"
#include "client/flags/corrections.h"
#include "client/llama/elf_symbols.h"
#include "client/mx/checkpoint.h"
#include "daemon/core/daemon.h"
#include "daemon/model/pins.h"
#include "daemon/peer/peer.h"
#include "daemon/peer/turns.h"
#include "daemon/server.h"
#include "proto/stored.h"

#define MOST_WORDS 32

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const uint8_t *input;
static size_t input_size;

static int memory_file(const void *bytes, size_t n_bytes, size_t size) {
    int fd = memfd_create("fuzz", MFD_CLOEXEC);

    if (fd < 0 || write(fd, bytes, n_bytes) < 0 || ftruncate(fd, (off_t)size) < 0)
        abort();
    return fd;
}

/* The input as a file, with a sparse tail so that a header may describe tensors. */
static const char *input_path(size_t tail) {
    static char path[32];
    static int fd = -1;

    if (fd >= 0)
        close(fd);
    fd = memory_file(input, input_size, input_size + tail);
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return path;
}

static void fuzz_gguf(char *text) {
    expertd_catalog *catalog = NULL;

    expertd_catalog_from_gguf(input_path(64 * MIB), &catalog);
    expertd_catalog_unref(catalog);
}

static void fuzz_safetensors(char *text) {
    expertd_mx_checkpoint *checkpoint = NULL;

    expertd_mx_checkpoint_open(input_path(64 * MIB), &checkpoint);
    expertd_mx_checkpoint_close(checkpoint);
}

/* The segments that the reader compares the file with are the input's own, or it would go no further. */
static void fuzz_elf(char *text) {
    ElfW(Phdr) segments[16] = {0};
    ElfW(Ehdr) header = {0};
    ElfSymbols symbols;
    int fd = open(input_path(0), O_RDONLY | O_CLOEXEC);

    memcpy(&header, input, MIN(input_size, sizeof(header)));
    if (header.e_phoff < input_size)
        memcpy(segments, input + header.e_phoff, MIN(sizeof(segments), input_size - header.e_phoff));

    size_t n = MIN(header.e_phnum, N_ELEMENTS(segments));
    elf_symbols_read(&symbols, fd, (ElfSegments){segments, n});

    /* Whatever the file says, an address that it gives must be in code. */
    uintptr_t address = elf_symbols_find(&symbols, "ggml_init");
    bool is_code = false;
    for (size_t i = 0; i < n; i++)
        is_code |= segments[i].p_type == PT_LOAD && (segments[i].p_flags & PF_X) &&
                   address - segments[i].p_vaddr < segments[i].p_filesz;
    if (address && !is_code)
        abort();
    elf_symbols_deinit(&symbols);
    close(fd);
}

static void fuzz_arguments(char *text) {
    char *words[MOST_WORDS + 1] = {0}, *rest = text;
    uint64_t size;

    criteria_check(&(Criteria){.layers = text});
    size_parse(text, GIB, &size);
    for (size_t i = 0; i < MOST_WORDS && rest; i++)
        words[i] = strsep(&rest, " ");

    Corrections corrections;
    corrections_find(&corrections, command_inspect(words).words, true);
    free(corrections.argv);
}

/* Everything that people write or keep: configuration, stored files, traces and command lines. */
static void fuzz_text(char *text) {
    const char *path = input_path(0);
    ProtobufCMessage *message = NULL;
    static Settings settings;
    Trace trace;

    settings_read(&(Origin){.file = path}, &settings);
    if (stored_read(&stored_profile, path, &message) == 0)
        protobuf_c_message_free_unpacked(message, NULL);
    if (trace_read(&trace, path) == 0 && trace.n_groups * trace.n_experts < 4096 &&
        policy_live_misses(&trace, 5) <
            1 + (policy_lru_misses(&trace, 5) + policy_optimal_misses(&trace, 5) < 2))
        abort();
    trace_deinit(&trace);
    fuzz_arguments(text);
}

static void run_until_idle(Server *server) {
    while (server_turn(server, workers_are_busy() ? UINT64_MAX : 0) > 0 || server->has_work ||
           workers_are_busy())
        continue;
}

/* The daemon does not read a file that is in memory, so this one is on the disk. */
static int model_file(void) {
    int writable = open("/var/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);

    if (writable < 0 || ftruncate(writable, MIB) < 0)
        abort();
    return fd_reopen_read_only(writable);
}

/* The bytes of a connection to a real server in this process, with a file for each catalog that wants one. */
static void fuzz_protocol(char *text) {
    static const Origin origin = {.flags = {[SETTING_ARENA] = "128K"}};
    static Server server;
    static int model = -1;
    Daemon *daemon = &server.daemon;
    int ends[2];

    if (model < 0 && ((model = model_file()) < 0 || server_start(&server, &origin) < 0))
        abort();
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        abort();
    turns_accept(daemon, ends[0]);

    Peer *peer = TAILQ_FIRST(&daemon->peers);
    for (size_t at = 0, length; at < input_size && !TAILQ_EMPTY(&daemon->peers); at += length) {
        /* A short frame is sent by itself. */
        length = MIN(sizeof(uint32_t) + input[at], input_size - at);
        if (!peer->channel.n_in_fds)
            peer->channel.in_fds[peer->channel.n_in_fds++] = dup(model);
        send(ends[1], input + at, length, MSG_NOSIGNAL);
        run_until_idle(&server);
    }
    close(ends[1]);
    while (!TAILQ_EMPTY(&daemon->peers) || !LIST_EMPTY(devices_in_use()))
        server_turn(&server, UINT64_MAX);
    run_until_idle(&server);
    if (!cache_is_sane(daemon->cache))
        abort();

    /* The next input must find the daemon as this one did, with nothing charged. */
    models_remove_all(&daemon->models);
    while (!LIST_EMPTY(model_states())) {
        Fingerprint pinned = LIST_FIRST(model_states())->fingerprint;

        if (pins_remove_absent(NULL, true, pinned.text, &(Wire__Done){0}) < 0)
            abort();
    }
    daemon->models.last_id = 0;
    daemon_resize(daemon, daemon->arena.memory.size, 0);
    run_until_idle(&server);
    for (Resource resource = 0; resource < N_RESOURCES; resource++)
        if (user_get(geteuid())->used[resource])
            abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct {
        const char *name;
        void (*run)(char *text);
    } targets[] = {{"elf", fuzz_elf},
                   {"gguf", fuzz_gguf},
                   {"safetensors", fuzz_safetensors},
                   {"text", fuzz_text},
                   {"protocol", fuzz_protocol}};
    const char *wanted = getenv("FUZZ_TARGET");

    input = data;
    input_size = size;
    for (size_t i = 0; wanted && i < N_ELEMENTS(targets); i++)
        if (strcmp(wanted, targets[i].name) == 0) {
            char *text = strndup((const char *)data, size);

            targets[i].run(text);
            free(text);
            return 0;
        }
    abort();
}
