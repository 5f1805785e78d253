/* Text that comes from files and peers, and so may hold anything. Nothing here allocates, or depends on the
 * locale, which in another program's process is not ours. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

/* Copies as much as fits. Control characters and invalid UTF-8 become '?', so that names from files and
 * peers stay one line of plain text wherever they are shown. */
void text_copy_plain(char *to, size_t size, const char *from);

typedef struct {
    char text[1024];
} PlainLine;

/* As much as fits, made plain in the same way. */
PlainLine text_format_plain(const char *format, va_list arguments);
/* One line of plain text on standard error. */
void text_print_line(const char *prefix, const char *format, va_list arguments);

typedef struct {
    char text[1024];
} QuotedText;

/* As much as fits, as one word for a shell. */
QuotedText text_quote(const char *text);
/* Whether `shown` is `text`, as it is or as text_copy_plain() shows it. */
bool text_is_shown_as(const char *text, const char *shown);

/* Cuts the next line, which ends in LF, CRLF or CR, off *rest and trims its blanks. NULL at the end. */
char *text_next_line(char **rest);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);
const char *path_last_component(const char *path);
