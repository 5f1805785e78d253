#include "client/ctl/output/progress.h"

#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "base/size.h"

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
