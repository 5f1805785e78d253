/* `mirror` makes copies and keeps the lists of them. A copy is listed only once it is whole, and none is
 * ever deleted. Clients read the lists as they open a model. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/size.h"
#include "base/text.h"
#include "client/ctl/model/checkpoint.h"
#include "client/ctl/model/mirror_copy.h"
#include "client/ctl/model/remote_model.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/verbs/verbs.h"
#include "client/files/mirror_list.h"
#include "proto/bounds.h"

static const char usage[] =
    "Usage: expertctl mirror MODEL DIR [--system]\n"
    "       expertctl mirror --remove MODEL [DIR] [--system]\n"
    "       expertctl mirror --list [--json]\n"
    "\n"
    "Copy a model to a directory on another drive, or adopt a copy that is there. Programs that load the\n"
    "model from then on read from both. Run it again to resume a copy that was cut short.\n"
    "\n"
    "  --system  for all users, rather than this one\n"
    "  --remove  stop using the model's mirrors, or the one in DIR; the files stay\n"
    "  --list    show the mirrors (the default without a MODEL)\n"
    "  --json    for programs\n";

typedef struct {
    char original[PATH_MAX], copy[PATH_MAX];
} MirrorPair;

/* The files that a command is about. */
typedef struct {
    MirrorPair *pairs; /* without a DIR, their copies are empty */
    size_t n, capacity;
    MirrorScope scope;
} MirrorFiles;

/* What has gone must still be removable, so its path is taken as it is. */
static int resolve(const char *path, char ret[PATH_MAX]) {
    return realpath(path, ret) ? 0 : path_make_absolute(path, ret);
}

static int add_pair(MirrorFiles *files, const char *path, const char *directory) {
    char folder[PATH_MAX] = "";

    if (!RESERVE(files->pairs, files->capacity, files->n + 1))
        return fail_no_memory();

    MirrorPair *pair = &files->pairs[files->n++];
    int r = resolve(path, pair->original);
    *pair->copy = '\0';
    if (r < 0 || !directory || (r = resolve(directory, folder)) < 0)
        return r;
    if (snprintf(pair->copy, PATH_MAX, "%s%s%s", folder, text_ends_with(folder, "/") ? "" : "/",
                 path_last_component(path)) >= PATH_MAX)
        return fail(ENAMETOOLONG, "the path of the copy in %s is too long", folder);
    return 0;
}

static int find_files(MirrorFiles *files, const char *name, const char *directory) {
    Checkpoint model = {0};
    char path[PATH_MAX];
    int r = checkpoint_find(name, path);

    if (r == 0)
        r = checkpoint_open(&model, path);
    for (size_t i = 0; r == 0 && checkpoint_file(&model, i); i++)
        r = add_pair(files, checkpoint_file(&model, i), directory);
    checkpoint_close(&model);
    return r;
}

static bool is_among(const MirrorFiles *files, const ListedMirror *mirror) {
    for (const MirrorPair *pair = files->pairs; pair < files->pairs + files->n; pair++)
        if (strcmp(pair->original, mirror->original) == 0 &&
            (!*pair->copy || strcmp(pair->copy, mirror->copy) == 0))
            return true;
    return false;
}

/* Returns a descriptor of the list's directory, whose lock keeps two commands from losing a change. */
static int lock_list(MirrorScope scope) {
    MirrorList list;
    int r = mirror_list_read(&list, scope);

    mirror_list_deinit(&list);
    if (r < 0)
        return r;
    if (!*list.path)
        return fail(ENOENT, "this user has no home directory; set $XDG_CONFIG_HOME, or use --system");

    const char *folder = dirname(list.path);
    if (scope == MIRRORS_OF_SYSTEM)
        mkdir(folder, 0755);
    if ((r = directory_make(folder)) < 0)
        return r;
    if (access(folder, W_OK) < 0 || (r = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return fail_errno("cannot keep a list of mirrors in %s", folder);
    flock(r, LOCK_EX);
    return r;
}

/* Takes the files off the list, and if `adds`, puts them at its end. Returns how many it took off. */
static int change_list(const MirrorFiles *files, bool adds) {
    int lock = lock_list(files->scope);
    size_t n_kept = 0;
    MirrorList list;

    if (lock < 0)
        return lock;

    int r = mirror_list_read(&list, files->scope);
    for (size_t i = 0; i < list.n_mirrors; i++)
        if (!is_among(files, &list.mirrors[i]))
            list.mirrors[n_kept++] = list.mirrors[i];

    int n_removed = (int)(list.n_mirrors - n_kept);
    list.n_mirrors = n_kept;
    if (r == 0 && !RESERVE(list.mirrors, list.capacity, n_kept + files->n))
        r = fail_no_memory();
    for (size_t i = 0; r == 0 && adds && i < files->n; i++)
        list.mirrors[list.n_mirrors++] = (ListedMirror){files->pairs[i].original, files->pairs[i].copy};
    if (r == 0 && (adds || n_removed))
        r = mirror_list_write(&list);
    mirror_list_deinit(&list);
    close(lock);
    return r < 0 ? r : n_removed;
}

/* Finds what would go wrong before anything is copied, and drops the shards that lie on that drive already.
 */
static int check_destination(MirrorFiles *files, const char *directory, uint64_t *ret_bytes) {
    struct stat folder, file;
    struct statfs system;
    uint64_t needed = 0;
    size_t n_kept = 0;

    if (stat(directory, &folder) < 0 || statfs(directory, &system) < 0)
        return fail_errno("cannot use %s", directory);
    if (!S_ISDIR(folder.st_mode))
        return fail(ENOTDIR, "%s is not a directory", directory);
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
        return fail(EINVAL, "%s is in memory, and a mirror belongs on a drive", directory);
    for (const MirrorPair *pair = files->pairs; pair < files->pairs + files->n; pair++) {
        if (mirror_list_check_path(pair->original) < 0 || mirror_list_check_path(pair->copy) < 0)
            return -EINVAL;
        if (stat(pair->original, &file) < 0)
            return fail_errno("cannot inspect %s", pair->original);
        if (file.st_dev == folder.st_dev)
            continue;
        *ret_bytes += (uint64_t)file.st_size;
        needed += (uint64_t)file.st_size - MIN((uint64_t)file.st_size, copy_present_bytes(pair->copy));
        files->pairs[n_kept++] = *pair;
    }
    files->n = n_kept;
    if (!n_kept)
        return fail(EINVAL, "%s is on the same drive as the model, so a mirror there would add no speed",
                    directory);

    uint64_t room = (geteuid() ? system.f_bavail : system.f_bfree) * (uint64_t)system.f_frsize;
    return needed > room ? fail(ENOSPC, "the copy needs %s, and %s has %s free", size_format(needed).text,
                                directory, size_format(room).text)
                         : 0;
}

/* Returns 1 while the daemon has more of the files to compare. */
static int check_comparison(RemoteModel *model, const MirrorFiles *files) {
    uint64_t done = 0, bytes = 0;
    Wire__ToClient *answer = NULL;
    int r = remote_stats(&model->remote, &answer);
    uint64_t own = 0;

    for (size_t i = 0; r == 0 && i < answer->stats->n_clients; i++)
        own = answer->stats->clients[i]->pid == (uint32_t)getpid() ? answer->stats->clients[i]->id : own;
    for (size_t i = 0; r == 0 && i < answer->stats->n_mirrors; i++) {
        const Wire__MirrorStats *mirror = answer->stats->mirrors[i];

        for (size_t f = 0; mirror->client == own && f < files->n; f++) {
            if (strcmp(mirror->path, files->pairs[f].copy) != 0)
                continue;
            if (*mirror->problem)
                r = fail(EIO, MIRROR_NOTICE, mirror->path, mirror->problem);
            done += mirror->compared_bytes;
            bytes += mirror->bytes;
        }
    }
    wire__to_client__free_unpacked(answer, NULL);
    progress_draw("The daemon is comparing", done, bytes);
    return r < 0 ? r : done < bytes;
}

static void keep_quiet(const char *text, void *userdata) {}

/* A daemon that is running does its comparison now, so that the next client has the full speed at once. */
static int await_comparison(const char *name, const MirrorFiles *files) {
    RemoteModel model;
    int r = 0;

    if (remote_model_open(&model, name, ACCESS_FILE_IF_DAEMON) == 0) {
        expertd_on_notice(model.client, keep_quiet, NULL);
        for (uint64_t pause = 0; (r = check_comparison(&model, files)) > 0; remote_pause(&pause))
            continue;
    }
    progress_clear();
    remote_model_close(&model);
    return r;
}

static int add_mirror(MirrorFiles *files, const char *model, const char *directory) {
    CopyProgress progress = {0};
    /* A list that cannot be changed should be found out before the copying. */
    int r = lock_list(files->scope);

    if (r < 0)
        return r;
    close(r);
    /* Only the last component is made, so that a drive that is not mounted is noticed. */
    bool is_new = mkdir(directory, 0777) == 0;
    r = find_files(files, model, directory);
    if (r == 0)
        r = check_destination(files, directory, &progress.bytes);
    if (r < 0 && is_new)
        rmdir(directory);
    for (size_t i = 0; r == 0 && i < files->n; i++)
        r = copy_make(files->pairs[i].original, files->pairs[i].copy, &progress);
    progress_clear();
    if (r < 0 || (r = change_list(files, true)) < 0)
        return r;
    printf("Mirrored %s in %s, of which %s had to be copied.\n", size_format(progress.bytes).text, directory,
           size_format(progress.written).text);
    fflush(stdout);
    return await_comparison(model, files);
}

static int remove_mirror(MirrorFiles *files, const char *model, const char *directory) {
    int r = find_files(files, model, directory);

    if (r < 0)
        r = add_pair(files, model, directory);
    if (r == 0)
        r = change_list(files, false);
    if (r > 0)
        printf("Stopped using %d %s. Nothing was deleted.\n", r, r == 1 ? "file" : "files");
    return r ? r
             : fail(ENOENT, "%s has no such mirror in %s list; see `expertctl mirror --list`", model,
                    files->scope == MIRRORS_OF_SYSTEM ? "the system's" : "this user's");
}

static const char *state_of(const ListedMirror *mirror) {
    struct stat original, copy;

    if (stat(mirror->original, &original) < 0)
        return "model missing";
    if (stat(mirror->copy, &copy) < 0)
        return "copy missing";
    return original.st_size == copy.st_size ? "present" : "sizes differ";
}

static int print_mirrors(json_object *array) {
    Table table;

    table_init(&table, "MODEL\tMIRROR\tLIST\tSTATE");
    for (size_t i = 0; i < json_object_array_length(array); i++) {
        json_object_iter member;

        json_object_object_foreachC(json_object_array_get_idx(array, i), member)
            table_add(&table, "%s", json_object_get_string(member.val));
    }
    return table_print(&table, stdout);
}

static int list_mirrors(bool as_json) {
    json_object *array = json_object_new_array();
    int r = 0;

    for (MirrorScope scope = 0; r == 0 && scope < N_MIRROR_LISTS; scope++) {
        MirrorList list;

        r = mirror_list_read(&list, scope);
        for (size_t i = 0; i < list.n_mirrors; i++) {
            json_object *object = json_object_new_object();

            json_add_text(object, "model", list.mirrors[i].original);
            json_add_text(object, "mirror", list.mirrors[i].copy);
            json_add_text(object, "list", scope == MIRRORS_OF_SYSTEM ? "system" : "user");
            json_add_text(object, "state", state_of(&list.mirrors[i]));
            json_object_array_add(array, object);
        }
        mirror_list_deinit(&list);
    }
    if (r == 0)
        r = as_json ? json_print(json_object_get(array)) : print_mirrors(array);
    json_object_put(array);
    return r;
}

int verb_mirror(int argc, char **argv) {
    enum { SYSTEM, REMOVE, LIST, JSON, HELP };
    Option options[] = {{"system"}, {"remove"}, {"list"}, {"json"}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), ANY_OPERANDS), n = argc - first;
    bool removes = options[REMOVE].value, lists = options[LIST].value || (!n && !removes);

    if (first >= 0 && !options[HELP].value &&
        (lists ? n || removes : options[JSON].value || n > 2 || n < (removes ? 1 : 2)))
        first = fail(EINVAL, "give MODEL DIR, --remove MODEL [DIR], or --list; see --help");

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;

    MirrorFiles files = {.scope = options[SYSTEM].value ? MIRRORS_OF_SYSTEM : MIRRORS_OF_USER};
    int r = lists ? list_mirrors(options[JSON].value)
                  : (removes ? remove_mirror : add_mirror)(&files, argv[first], argv[first + 1]);
    free(files.pairs);
    return conclude(r);
}
