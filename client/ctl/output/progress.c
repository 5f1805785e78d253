#include "client/ctl/output/progress.h"

#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "base/size.h"

#define BAR_WIDTH 30

static bool is_drawn;

void progress_draw(const char *activity, uint64_t done, uint64_t bytes) {
    char bar[BAR_WIDTH];

    if (!bytes || !isatty(STDERR_FILENO))
        return;
    for (uint64_t i = 0; i < BAR_WIDTH; i++)
        bar[i] = i * bytes < done * BAR_WIDTH ? '#' : '-';
    fprintf(stderr, "\r%s [%.*s] %s of %s\033[K", activity, BAR_WIDTH, bar, size_format(done).text,
            size_format(bytes).text);
    is_drawn = true;
}

void progress_clear(void) {
    if (is_drawn)
        fputs("\r\033[K", stderr);
    is_drawn = false;
}
