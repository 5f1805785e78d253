/* Sizes in bytes, as people type and read them. Every flag and setting takes the same forms. */
#pragma once

#include <stdint.h>

/* An arena needs at least one page, and those of aarch64 have up to 64 KiB. */
#define ARENA_SMALLEST ((uint64_t)64 << 10)
#define ARENA_AUTO UINT64_MAX

/* Reads "512M", "4G", "1.5GiB" (powers of 1024), plain bytes, or "40%" of `whole`. */
int size_parse(const char *text, uint64_t whole, uint64_t *ret);

/* size_parse() with percentages of the machine's memory, and the bounds of an arena. */
int size_parse_arena(const char *text, uint64_t *ret);
/* The same, or ARENA_AUTO for "auto". */
int size_parse_limit(const char *text, uint64_t *ret);

typedef struct {
    char text[16];
} SizeText;

/* "1.5 GiB". Use as size_format(n).text, within one expression. */
SizeText size_format(uint64_t bytes);
