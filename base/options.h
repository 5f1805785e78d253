/* getopt_long(), with a table of results and errors of one line. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXIT_USAGE 2

typedef struct {
    const char *name;
    int takes_value;   /* true, false, or getopt's optional_argument */
    const char *value; /* NULL unless given; "" for a switch */
} Option;

/* Stops at "--" or the first operand, and returns the index of that operand. -h is --help, -o --output. */
int options_parse_leading(int argc, char **argv, Option *options, size_t n_options);

#define ANY_OPERANDS (-1)

/* Options may also follow the operands, of which there must be exactly `n_operands`. */
int options_parse_all(int argc, char **argv, Option *options, size_t n_options, int n_operands);

/* A whole number within the bounds. `ret` is left alone if the option was not given. */
int option_count(const Option *option, uint64_t least, uint64_t most, uint64_t *ret);
