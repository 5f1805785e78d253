#include "client/files/mirror_list.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/replacement.h"
#include "base/text.h"

#define HEADING "# expertd-mirrors 1"
#define LARGEST_LIST (16 * MIB) /* far more than any real list, and still harmless to read */

static int parse(MirrorList *list) {
    char *rest = list->text, *line = text_next_line(&rest);

    if (line && *line && strcmp(line, HEADING) != 0)
        return fail(EBADMSG, "%s does not begin with '" HEADING "'", list->path);
    for (size_t number = 2; (line = text_next_line(&rest)); number++) {
        char *tab = strchr(line, '\t');

        if (!*line)
            continue;
        if (*line != '/' || !tab || tab[1] != '/')
            return fail(EBADMSG, "%s:%zu: expected two absolute paths and a tab between them", list->path,
                        number);
        if (!RESERVE(list->mirrors, list->capacity, list->n_mirrors + 1))
            return fail_no_memory();
        *tab = '\0';
        list->mirrors[list->n_mirrors++] = (ListedMirror){line, tab + 1};
    }
    return 0;
}

int mirror_list_read(MirrorList *list, MirrorScope scope) {
    size_t size;

    *list = (MirrorList){EXPERTD_CONFDIR "/mirrors"};
    if (scope == MIRRORS_OF_USER &&
        !path_of_user("XDG_CONFIG_HOME", ".config", "expertd/mirrors", list->path)) {
        *list->path = '\0';
        return 0;
    }

    int r = file_read_whole(list->path, LARGEST_LIST, &list->text, &size);
    /* A service's sandbox may hide the home directory. */
    if (r == -ENOENT || r == -ENOTDIR || (r == -EACCES && scope == MIRRORS_OF_USER))
        return 0;
    return r < 0 ? r : parse(list);
}

void mirror_list_deinit(MirrorList *list) {
    free(list->mirrors);
    free(list->text);
}

int mirror_list_write(const MirrorList *list) {
    Replacement replacement;
    int r = replacement_open(&replacement, list->path);
    bool is_written = r == 0 && dprintf(replacement.fd, HEADING "\n") > 0;

    for (size_t i = 0; is_written && i < list->n_mirrors; i++)
        is_written =
            dprintf(replacement.fd, "%s\t%s\n", list->mirrors[i].original, list->mirrors[i].copy) > 0;
    if (r == 0)
        r = is_written ? replacement_commit(&replacement) : fail_errno("cannot write %s", list->path);
    replacement_close(&replacement);
    return r;
}

int mirror_list_check_path(const char *path) {
    if (strpbrk(path, "\t\r\n\v\f") || text_ends_with(path, " "))
        return fail(EINVAL, "a mirrored path cannot hold a tab or a line break, or end in a space: %s", path);
    return 0;
}
