/* `doctor` makes one finding for each check, with a remedy unless all is well. It uses the code with which
 * `run` decides, starts no daemon, and goes on after a failure. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/io_uring.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/macros.h"
#include "base/size.h"
#include "base/system.h"
#include "base/text.h"
#include "client/ctl/launch/front_ends.h"
#include "client/ctl/launch/paged_command.h"
#include "client/ctl/launch/program.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/remote/remote.h"
#include "client/ctl/verbs/verbs.h"
#include "client/flags/command.h"
#include "client/flags/corrections.h"
#include "client/flags/tuned_command.h"
#include "client/formats/gguf_model.h"
#include "proto/address.h"

/* A large compressed model has millions of extents, so only the start of each tensor is looked at. */
#define EXTENTS_PER_TENSOR 64

/* This also works if the mount keeps the caller from reaching `path`. */
static bool storage_is_fuse(const char *path) {
    char absolute[PATH_MAX];
    struct statfs system;

    if (path_make_absolute(path, absolute) < 0)
        return false;
    /* FUSE answers statfs() on its mount point to everyone. */
    for (char *at = absolute; statfs(at, &system) < 0; at = dirname(at))
        if (errno != EACCES || strcmp(at, "/") == 0)
            return false;
    return system.f_type == FUSE_SUPER_MAGIC;
}

/* A compressed header often shares an extent with the first experts, so a small share does not count. */
static bool experts_are_compressed(const GgufFile *file) {
    struct fiemap *map = calloc(1, sizeof(*map) + EXTENTS_PER_TENSOR * sizeof(struct fiemap_extent));
    uint64_t seen = 0, compressed = 0;

    for (const GgufTensor *tensor = file->tensors; map && tensor < file->tensors + file->n_tensors;
         tensor++) {
        if (!gguf_tensor_is_experts(tensor))
            continue;
        /* Without the sync, data that has just been written has no extents yet. */
        *map = (struct fiemap){.fm_start = tensor->offset,
                               .fm_length = tensor->size,
                               .fm_flags = seen ? 0 : FIEMAP_FLAG_SYNC,
                               .fm_extent_count = EXTENTS_PER_TENSOR};
        if (ioctl(file->fd, FS_IOC_FIEMAP, map) < 0)
            break;
        for (uint32_t i = 0; i < map->fm_mapped_extents; i++) {
            const struct fiemap_extent *extent = &map->fm_extents[i];
            uint64_t length = MIN(extent->fe_length, tensor->size);

            seen += length;
            compressed += extent->fe_flags & FIEMAP_EXTENT_ENCODED ? length : 0;
        }
    }
    free(map);
    return compressed > seen / 20;
}

/* ext4 says this of files with data=journal or fs-verity, for example. It needs Linux 6.1. */
static bool declares_no_direct_reads(int fd) {
#ifdef STATX_DIOALIGN
    struct statx status;

    return statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 && (status.stx_mask & STATX_DIOALIGN) &&
           !status.stx_dio_offset_align;
#else
    return false;
#endif
}

/* Some file systems accept O_DIRECT and then read through the page cache all the same. Returns the reason if
 * that will happen to the experts of `file`, or NULL. */
static const char *storage_why_buffered(const GgufFile *file) {
    if (experts_are_compressed(file))
        return "it is stored compressed";
    return declares_no_direct_reads(file->fd) ? "its file system cannot read it directly" : NULL;
}

static const char usage[] =
    "Usage: expertctl doctor [--json] [-- COMMAND...]\n"
    "\n"
    "Check the daemon and this machine and, given a llama.cpp command, whether it would be\n"
    "paged. Its program is loaded, but stopped before it begins. Without a command, look for\n"
    "llama.cpp and front ends such as Ollama, and say how to have each one paged. The status\n"
    "is 1 if something would fail.\n";

typedef enum { FINE, SLOWER, BROKEN } CheckStatus;

static struct {
    json_object *findings; /* collects them for --json; NULL to print each at once */
    bool broken;
    RunSettings settings;
} doctor;

static void PRINTF_LIKE(4, 5)
    find(const char *check, CheckStatus status, const char *remedy, const char *format, ...) {
    static const char *const words[] = {"ok", "warning", "failed"};
    static const Style styles[] = {STYLE_GOOD, STYLE_WARNING, STYLE_BAD};
    va_list arguments;

    va_start(arguments, format);
    PlainLine line = text_format_plain(format, arguments);
    va_end(arguments);

    doctor.broken |= status == BROKEN;
    if (doctor.findings) {
        json_object *finding = json_object_new_object();

        json_add_text(finding, "check", check);
        json_add_text(finding, "status", words[status]);
        json_add_text(finding, "detail", line.text);
        json_add_text(finding, "remedy", status == FINE ? "" : remedy);
        json_object_array_add(doctor.findings, finding);
        return;
    }
    printf("%s%-8s%s%-13s%s\n", style(styles[status]), words[status], style(STYLE_PLAIN), check, line.text);
    if (status != FINE)
        printf("%21s-> %s\n", "", remedy);
}

/* Returns the daemon's statistics, or NULL if no daemon answers. */
static Wire__ToClient *check_daemon(void) {
    const char *socket = address_from_environment() ? address_from_environment() : SYSTEM_SOCKET;
    Wire__ToClient *answer = NULL;
    Remote remote;
    int r = remote_open_first(&remote);

    run_settings_take_arena(&doctor.settings, &remote);
    if (r == 0)
        r = remote_stats(&remote, &answer);
    if (r == 0)
        find("daemon", FINE, "", "process %u, with an arena of %s", answer->stats->pid,
             size_format(answer->stats->arena_bytes).text);
    else if (r == -EPROTONOSUPPORT)
        find("daemon", BROKEN, "until then, clients read experts themselves", "%s", error_text());
    else if (address_is_vacant(r))
        find("daemon", FINE, "", "none is running, so `expertctl run` will start one for you");
    else
        find("daemon", BROKEN, "check $EXPERTD_SOCKET and `systemctl status expertd`", "%s", error_text());
    remote_close(&remote);

    if (access(socket, W_OK) < 0 && errno == EACCES)
        find("permissions", r == 0 ? SLOWER : BROKEN, "sudo usermod -aG expertd $USER, then log in again",
             "you may not use %s", socket);
    else
        find("permissions", FINE, "", "nothing keeps you from %s", r == 0 ? "the daemon" : socket);
    return answer;
}

static void check_io_uring(const Wire__Stats *stats) {
    const char *remedy =
        "set sysctl kernel.io_uring_disabled=0, or allow it in the container's seccomp profile";
    struct io_uring_params parameters = {0};
    int fd = stats ? -1 : (int)syscall(SYS_io_uring_setup, 1, &parameters);

    if (stats ? stats->has_io_uring : fd >= 0)
        find("io_uring", FINE, "", stats ? "the daemon uses it" : "available");
    else
        find("io_uring", SLOWER, remedy, "denied, so a pool of threads reads instead");
    if (fd >= 0)
        close(fd);
}

static void check_huge_pages(void) {
    if (!huge_pages_are_used()) {
        find("huge pages", FINE, "", "not needed, since this kernel's ordinary pages have %d KiB",
             getpagesize() / 1024);
        return;
    }

    int fd = memfd_create("expertd-doctor", MFD_CLOEXEC);
    char *page = fd >= 0 && ftruncate(fd, huge_page_size()) == 0
                     ? map_huge_aligned(fd, huge_page_size(), PROT_READ | PROT_WRITE)
                     : NULL;

    if (page)
        *page = 1;
    if (page && madvise(page, huge_page_size(), MADV_COLLAPSE) == 0)
        find("huge pages", FINE, "", "available for the arena");
    else
        find("huge pages", SLOWER,
             "use Linux 6.1 or later, or write 'advise' to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
             "MADV_COLLAPSE failed (%s), so the arena may have small pages", strerror(errno));
    if (page)
        munmap(page, huge_page_size());
    if (fd >= 0)
        close(fd);
}

#define DIRECT_REMEDY "keep models on a local ext4, xfs, btrfs or f2fs file system"

static void check_direct_reads_so_far(const Wire__Stats *stats) {
    if (stats && stats->buffered_reads)
        find("O_DIRECT", SLOWER, DIRECT_REMEDY, "the daemon has had to use buffered reads");
    else
        find("O_DIRECT", FINE, "", "no refusal so far; give a command to try its model");
}

/* Returns 0 or a negative errno. */
static int try_direct_read(int file) {
    _Alignas(4096) char page[4096];
    int fd = fd_reopen_read_only(file);

    if (fd < 0)
        return fd;

    int r = fcntl(fd, F_SETFL, O_DIRECT) < 0 || read(fd, page, sizeof(page)) < 0 ? -errno : 0;
    close(fd);
    return r;
}

static void check_direct_reads(const GgufModel *model, const char *path) {
    for (const GgufFile *shard = model->shards; shard < model->shards + model->n_shards; shard++) {
        int r = try_direct_read(shard->fd);
        const char *reason = r == 0 ? storage_why_buffered(shard) : NULL;

        if (r < 0)
            find("O_DIRECT", SLOWER, DIRECT_REMEDY, "refused for %s (%s), so reads are buffered", path,
                 strerror(-r));
        else if (reason)
            find("O_DIRECT", SLOWER,
                 "copy it to a folder without compression (btrfs: chattr +C), data journalling or fs-verity",
                 "reads of %s go through the page cache, because %s", path, reason);
        if (r < 0 || reason)
            return;
    }
    find("O_DIRECT", FINE, "", "works for the model");
}

static void find_unpageable(const char *program, BuildReport *build) {
    const char *remedy = build_cut_off_remedy(build);

    /* Its main program has no symbols, but its runners load backends that do. */
    if (strcmp(path_last_component(program), "ollama") == 0)
        find("llama.cpp", SLOWER, "put `PARAMETER use_mmap true` in the Modelfile",
             "this Ollama is paged only with mmap on, and not for architectures that run on its own engine");
    else
        find("llama.cpp", BROKEN, remedy, "%s cannot be paged: %s", program, build->reason);
}

static BuildReport check_program(const Command *command) {
    const char *program = *command->words;
    BuildReport build;
    int r = program_probe(program, command->is_llama, &build);

    if (r < 0)
        find("llama.cpp", BROKEN, r == -ENOENT ? "install it, or give its path" : "check the program", "%s",
             error_text());
    else if (build.status == BUILD_PAGEABLE)
        find("llama.cpp", FINE, "", "%s can be paged", program);
    else if (build.status == BUILD_UNPAGEABLE)
        find_unpageable(program, &build);
    else if (build.status == BUILD_UNKNOWN && command->is_llama)
        find("llama.cpp", BROKEN, "see whether it starts by itself, and whether it is built for glibc",
             "%s did not start with expertd's library", program);
    else
        find("llama.cpp", SLOWER, "`expertctl run --strict` fails unless it is paged",
             "%s may load llama.cpp later, which cannot be told from here", program);
    return build;
}

/* Returns whether the model could be opened here. */
static bool check_model(Checkpoint *model, const char *path, bool is_wrapped, bool has_daemon) {
    int opened = checkpoint_open(model, path);
    /* A file system can refuse the daemon a file that this user has opened, so only the daemon can tell. */
    int r = opened == 0 && has_daemon ? checkpoint_try_in_daemon(model) : opened;

    if (r == 0)
        find("model", FINE, "", "%s has experts in %u groups", model->name,
             expertd_catalog_n_groups(model->catalog));
    else if (r == -EACCES && storage_is_fuse(path))
        find("model", BROKEN,
             "mount it with -o allow_other (set user_allow_other in /etc/fuse.conf first), or use a daemon "
             "of the user who mounted it",
             "%s is on a FUSE mount that %s may not read; without allow_other, only the mount's owner may",
             path, opened == 0 ? "the daemon's user" : "you");
    else if (opened == 0 && r == -EPERM)
        find("model", SLOWER, "nothing is needed; `expertctl run` starts a daemon of your own for it", "%s",
             error_text());
    else if (opened == 0)
        find("model", BROKEN, "see the daemon's log", "the daemon cannot use it: %s", error_text());
    else if (r == -ENOENT && is_wrapped)
        find("model", SLOWER, "to have it checked, give its absolute path",
             "%s, but the command may find it elsewhere", error_text());
    else if (r == -E2BIG || r == -EMFILE)
        find("model", BROKEN, "until then it runs without being paged", "%s", error_text());
    else if (r == -ENODATA)
        find("model", SLOWER, "run it without expertd", "%s", error_text());
    else
        find("model", BROKEN, "check the path, or download it again", "%s", error_text());
    return opened == 0;
}

static void check_flags(const Command *command, bool has_load_modes) {
    Corrections corrections;
    int r = corrections_find(&corrections, command->words, has_load_modes);
    bool is_pinned = corrections.turns_mmap_off && command->is_llama &&
                     stock_pins_experts(command, program_unwrapped(*command->words).text, &doctor.settings);

    doctor.settings.is_untuned |= is_pinned;
    if (r < 0)
        find("flags", BROKEN, "free some memory", "%s", error_text());
    else if (flags_ask_to_repack(command->words))
        find("flags", SLOWER, "leave it out",
             "--repack leaves a model that fits in memory to llama.cpp alone, and is ignored for any other");
    else if (is_pinned)
        find("flags", FINE, "",
             "mmap is off for a GPU and the model fits, so llama.cpp will compute it alone");
    else if (!corrections.n_notes && flag_value(command->words, "--models-preset", "LLAMA_ARG_MODELS_PRESET"))
        find("flags", FINE, "", "the presets were not read; mmap is turned back on as each model starts");
    else if (!corrections.n_notes)
        find("flags", FINE, "", "nothing in the command, its variables or config.ini turns mmap off");
    for (size_t i = 0; !is_pinned && i < corrections.n_notes; i++)
        find("flags", SLOWER, "leave it out", "under `expertctl run`, %s", corrections.notes[i]);
    free(corrections.argv);
}

static void check_memory(const Command *command, const BuildReport *build) {
    TunedCommand tuned =
        tuned_command(command, program_unwrapped(*command->words).text, build, &doctor.settings);
    const Sizing *sizing = &tuned.tuning.sizing;

    if (!sizing->fits)
        find("memory", sizing->is_hopeless ? BROKEN : SLOWER, sizing_advice(sizing).text, "%s",
             tuned_shortage(&tuned).text);
    else if (*tuned.model)
        find("memory", FINE, "", "the dense weights and %" PRIu64 " tokens of context leave %s for the arena",
             sizing->n_tokens, size_format(sizing->spare).text);
    if (*tuning_flags(&tuned.tuning).text)
        find("tuning", FINE, "", "`expertctl run` will add %s", tuning_flags(&tuned.tuning).text);
}

/* Returns the path of the command's model, or NULL if it names none. */
static const char *check_command(char **argv) {
    Command command = command_inspect(argv);
    BuildReport build = check_program(&command);

    /* A run changes the flags of no other program, and a script's flags are not in sight. */
    if (build.status == BUILD_PAGEABLE && build.is_llama && !command_is_dense(&command)) {
        check_flags(&command, build.has_load_modes);
        if (command.is_llama)
            check_memory(&command, &build);
    }
    return command.model;
}

/* A program that is not paged does no harm, so none of these is a failure. */
static void check_front_end(const FrontEnd *end) {
    if (end->is_paged)
        find(end->name, FINE, "", "%s is paged", end->path);
    else if (end->problem)
        find(end->name, SLOWER, end->remedy, "%s cannot be paged: %s", end->path, end->problem);
    else
        find(end->name, SLOWER, end->remedy, "%s is not paged by itself", end->path);
}

int verb_doctor(int argc, char **argv) {
    enum { JSON, HELP };
    Option options[] = {{"json"}, {"help"}};
    int first = options_parse_leading(argc, argv, options, N_ELEMENTS(options));
    int status = check_usage(first, &options[HELP], usage);

    if (status != KEEP_GOING)
        return status;
    doctor.findings = options[JSON].value ? json_object_new_array() : NULL;

    Wire__ToClient *answer = check_daemon();
    const Wire__Stats *stats = answer ? answer->stats : NULL;
    check_io_uring(stats);
    check_huge_pages();

    const char *path = first < argc ? check_command(argv + first) : NULL;
    bool is_wrapped =
        path && (command_inspect(argv + first).words != argv + first || !program_is_binary(argv[first]));
    Checkpoint model = {0};
    if (path && check_model(&model, path, is_wrapped, stats) && model.gguf.n_shards)
        check_direct_reads(&model.gguf, path);
    else
        check_direct_reads_so_far(stats);
    if (first == argc)
        front_ends_visit(check_front_end);
    checkpoint_close(&model);
    wire__to_client__free_unpacked(answer, NULL);
    return conclude(doctor.findings ? json_print(doctor.findings) : 0) | doctor.broken;
}
