#include "client/mx/tool/choice.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"

int choose(const char *what, const char *value, const char *names) {
    int choice = 0;

    for (const char *name = names; value && *name; choice += *name == ' ', name += *name != '\0') {
        size_t length = strcspn(name, " |");

        if (strlen(value) == length && strncasecmp(value, name, length) == 0)
            return choice;
        name += length;
    }
    return value ? fail(EINVAL, "%s is '%s', not one of: %s", what, value, names) : 0;
}
