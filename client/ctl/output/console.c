#include "client/ctl/output/console.h"

#include <errno.h>
#include <locale.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#include "base/array.h"
#include "base/error.h"
#include "base/size.h"
#include "base/text.h"

void say(const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    text_print_line("expertctl: ", format, arguments);
    va_end(arguments);
}

#define BAR_WIDTH 30

static bool is_drawn;

static void draw(const char *activity, uint64_t done, uint64_t whole, const char *done_text,
                 const char *whole_text) {
    char bar[BAR_WIDTH];

    if (!whole || !isatty(STDERR_FILENO))
        return;
    for (uint64_t i = 0; i < BAR_WIDTH; i++)
        bar[i] = i * whole < done * BAR_WIDTH ? '#' : '-';
    fprintf(stderr, "\r%s [%.*s] %s of %s\033[K", activity, BAR_WIDTH, bar, done_text, whole_text);
    is_drawn = true;
}

void progress_draw(const char *activity, uint64_t done, uint64_t bytes) {
    draw(activity, done, bytes, size_format(done).text, size_format(bytes).text);
}

void progress_draw_count(const char *activity, size_t done, size_t count) {
    char texts[2][24];

    snprintf(texts[0], sizeof(texts[0]), "%zu", done);
    snprintf(texts[1], sizeof(texts[1]), "%zu", count);
    draw(activity, done, count, texts[0], texts[1]);
}

void progress_clear(void) {
    if (is_drawn)
        fputs("\r\033[K", stderr);
    is_drawn = false;
}

/* Colour is used on a terminal, unless $NO_COLOR or $TERM says otherwise. */
static bool colour_wanted(void) {
    const char *refused = getenv("NO_COLOR"), *terminal = getenv("TERM");

    return !(refused && *refused) && terminal && strcmp(terminal, "dumb") != 0 && isatty(STDOUT_FILENO);
}

const char *style(Style style) {
    static const char *const codes[] = {"\033[0m",  "\033[1m",  "\033[2m",
                                        "\033[32m", "\033[33m", "\033[1;31m"};

    return colour_wanted() ? codes[style] : "";
}

size_t text_width(const char *text) {
    static locale_t utf8;
    mbstate_t state = {0};
    size_t width = 0;
    wchar_t character;

    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);

    locale_t original = uselocale(utf8);
    for (size_t length; *text; text += length) {
        length = mbrtowc(&character, text, strlen(text), &state);
        if (length > MB_CUR_MAX) {
            length = 1;
            character = L'?';
            state = (mbstate_t){0};
        }
        width += (size_t)abs(wcwidth(character));
    }
    uselocale(original);
    return width;
}

void table_init(Table *table, const char *headings) {
    *table = (Table){0};
    for (const char *at = headings; *at; at += *at == '\t') {
        table->to_the_right[table->n_columns++] = *at == '>';
        at += *at == '>';
        table_add(table, "%.*s", (int)strcspn(at, "\t"), at);
        at += strcspn(at, "\t");
    }
}

void table_hide(Table *table, const char *const *headings) {
    for (; *headings; headings++)
        for (size_t column = 0; column < MIN(table->n_columns, table->n_cells); column++)
            table->is_hidden[column] |= strcmp(table->cells[column], *headings) == 0;
}

void table_add(Table *table, const char *format, ...) {
    va_list arguments;

    va_start(arguments, format);
    PlainLine line = text_format_plain(format, arguments);
    va_end(arguments);

    char *cell = RESERVE(table->cells, table->capacity, table->n_cells + 1) ? strdup(line.text) : NULL;
    if (cell)
        table->cells[table->n_cells++] = cell;
    table->incomplete |= !cell;
}

int table_print(Table *table, FILE *to) {
    size_t widths[TABLE_COLUMNS] = {0}, n_shown = table->n_columns;

    while (table->is_hidden[n_shown - 1])
        n_shown--;
    for (size_t i = 0; i < table->n_cells; i++)
        widths[i % table->n_columns] = MAX(widths[i % table->n_columns], text_width(table->cells[i]));
    for (size_t i = 0; i < table->n_cells; i++) {
        size_t column = i % table->n_columns;
        int gap = (int)(widths[column] - text_width(table->cells[i]));
        bool right = table->to_the_right[column], last = column + 1 == n_shown;

        if (!table->is_hidden[column])
            fprintf(to, "%s%*s%s%*s%s%s", i == 0 ? style(STYLE_HEADING) : "", right ? gap : 0, "",
                    table->cells[i], right || last ? 0 : gap, "", i + 1 == n_shown ? style(STYLE_PLAIN) : "",
                    last ? "\n" : "  ");
        free(table->cells[i]);
    }
    free(table->cells);
    return table->incomplete ? fail_no_memory() : 0;
}

void print_field(FILE *to, const char *label, const char *format, ...) {
    va_list arguments;

    fprintf(to, "%s%9s:%s ", style(STYLE_HEADING), label, style(STYLE_PLAIN));
    va_start(arguments, format);
    vfprintf(to, format, arguments);
    va_end(arguments);
    fputc('\n', to);
}

Figure figure_share(double part, double whole) {
    Figure figure = {"-"};

    if (whole > 0)
        snprintf(figure.text, sizeof(figure.text), "%.1f%%", 100 * part / whole);
    return figure;
}

Figure figure_duration(uint64_t nanoseconds) {
    static const struct {
        double length;
        const char *name;
    } units[] = {{86400e9, "d"}, {3600e9, "h"}, {60e9, "min"}, {1e9, "s"}, {1e6, "ms"}, {1e3, "us"}};
    Figure figure = {"0 s"};
    size_t i = 0;

    while (i + 1 < N_ELEMENTS(units) && (double)nanoseconds < units[i].length)
        i++;

    double count = (double)nanoseconds / units[i].length;
    if (nanoseconds)
        snprintf(figure.text, sizeof(figure.text), "%.*f %s", count < 100, count, units[i].name);
    return figure;
}
