/* Matches a word against the names of a flag, a key or a value. */
#pragma once

#include <stdbool.h>

/* `names` is a list with spaces between. llama.cpp also accepts _ for - in long flags. */
bool flag_is_one_of(const char *word, const char *names);
