/* The terminal, while `top` has it. It is restored on exit, on a signal and on Ctrl-Z.
 *
 * Signals are blocked meanwhile and read in screen_wait(), so no handler runs in the middle of a frame. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <termios.h>

typedef struct {
    bool live; /* standard output is a terminal */
    bool has_keys;
    struct termios original;
    int signals;
    unsigned width, height;
} Screen;

void screen_open(Screen *screen);
void screen_close(Screen *screen);

/* Shows `text`, cut to the screen's size. */
void screen_show(const Screen *screen, char *text);
/* Returns a key, 'q' for a signal to end, or 0 when it is time to draw again. */
int screen_wait(Screen *screen, int milliseconds);
