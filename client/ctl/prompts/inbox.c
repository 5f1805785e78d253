#include "client/ctl/prompts/inbox.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

int inbox_open(Inbox *inbox, const char *given, const char *workspace) {
    snprintf(inbox->path, sizeof(inbox->path), "%s%s", *given ? given : workspace, *given ? "" : "/slots");
    inbox->events = *given ? -1 : inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (!*given && (inbox->events < 0 || mkdir(inbox->path, S_IRWXU) < 0 ||
                    inotify_add_watch(inbox->events, inbox->path, IN_CREATE | IN_MOVED_TO) < 0))
        return fail_errno("cannot make and watch %s", inbox->path);
    inbox->fd = open(inbox->path, O_DIRECTORY | O_CLOEXEC);
    return inbox->fd < 0 ? fail_errno("cannot open %s", inbox->path) : 0;
}

int inbox_link(const Inbox *inbox, const char *target, LinkName *ret) {
    uint64_t random[2];

    if (getrandom(random, sizeof(random), 0) != sizeof(random))
        return fail_errno("cannot get random numbers");
    snprintf(ret->text, sizeof(ret->text), "expertd-%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    return symlinkat(target, inbox->fd, ret->text) < 0 ? fail_errno("cannot make a link in %s", inbox->path)
                                                       : 0;
}

void inbox_unlink(const Inbox *inbox, const LinkName *name) {
    unlinkat(inbox->fd, name->text, 0);
}

void inbox_sweep(const Inbox *inbox) {
    _Alignas(struct inotify_event) char events[4096];
    struct stat status;

    while (read(inbox->events, events, sizeof(events)) > 0)
        continue;

    DIR *listing = opendir(inbox->path);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (fstatat(inbox->fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status.st_mode))
            unlinkat(inbox->fd, entry->d_name, 0);
    if (listing)
        closedir(listing);
}
