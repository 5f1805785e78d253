#include "client/flags/names.h"

#include <string.h>

bool flag_is_one_of(const char *word, const char *names) {
    for (const char *name = names; *name; name += strspn(name, " ")) {
        size_t length = strcspn(name, " "), i = 0;

        while (i < length && (word[i] == name[i] || (i > 1 && word[i] == '_' && name[i] == '-')))
            i++;
        if (i == length && !word[i])
            return true;
        name += length;
    }
    return false;
}
