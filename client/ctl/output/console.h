/* Text for people: messages, progress bars, aligned tables, labelled lines, and colour where it is wanted.
 *
 * Results go to standard output and all else to standard error, so that --json can be piped. Names come
 * from files and other users, so messages and cells are made plain before they are shown. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/macros.h"

/* Prints one line on standard error, after "expertctl: ". */
void say(const char *format, ...) PRINTF_LIKE(1, 2);

/* A bar on standard error, if that is a terminal. It draws nothing if `bytes` is 0. */
void progress_draw(const char *activity, uint64_t done, uint64_t bytes);
void progress_draw_count(const char *activity, size_t done, size_t count);
void progress_clear(void);

#define TABLE_COLUMNS 16

typedef enum { STYLE_PLAIN, STYLE_HEADING, STYLE_WEAK, STYLE_GOOD, STYLE_WARNING, STYLE_BAD } Style;

/* Returns the escape code, or "" if colour is not wanted. */
const char *style(Style style);

/* Returns how many columns of a terminal the UTF-8 text takes. */
size_t text_width(const char *text);

typedef struct {
    char **cells;
    size_t n_cells, capacity, n_columns;
    bool to_the_right[TABLE_COLUMNS], is_hidden[TABLE_COLUMNS];
    bool incomplete;
} Table;

/* `headings` are separated by tabs. A leading '>' aligns that column to the right. */
void table_init(Table *table, const char *headings);
/* Leaves out the columns that have these headings. The list ends with NULL. */
void table_hide(Table *table, const char *const *headings);
/* Fills rows from left to right. */
void table_add(Table *table, const char *format, ...) PRINTF_LIKE(2, 3);
/* Prints the table and frees it. */
int table_print(Table *table, FILE *to);

/* Prints a line like "   Label: text". */
void print_field(FILE *to, const char *label, const char *format, ...) PRINTF_LIKE(3, 4);

typedef struct {
    char text[24];
} Figure;

/* Gives "12.3%", or "-" if `whole` is 0. */
Figure figure_share(double part, double whole);
/* Gives "850 us", "1.2 s" or "3.5 h". */
Figure figure_duration(uint64_t nanoseconds);
