/* Turns a word from the user into the number of a choice. */
#pragma once

/* `names` has spaces between the choices, and | between the spellings of one. The first is the default. */
int choose(const char *what, const char *value, const char *names);
