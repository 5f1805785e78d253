#include "client/ctl/output/screen.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "client/ctl/output/console.h"

#define ENTER "\033[?1049h\033[?25l"
#define LEAVE "\033[?25h\033[?1049l"
#define CLEAR_LINE "\033[2K"
#define CLEAR_BELOW "\033[J"

static void measure(Screen *screen) {
    struct winsize size = {0};

    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    screen->width = size.ws_col ? size.ws_col : 80;
    screen->height = size.ws_row ? size.ws_row : 24;
}

static void take_over(const Screen *screen) {
    struct termios keys = screen->original;

    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    if (screen->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    fputs(ENTER, stdout);
}

static void hand_back(const Screen *screen) {
    fputs(LEAVE, stdout);
    fflush(stdout);
    if (screen->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &screen->original);
}

void screen_open(Screen *screen) {
    static const int watched[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    sigset_t blocked;

    *screen = (Screen){.live = isatty(STDOUT_FILENO)};
    measure(screen);
    if (!screen->live)
        return;
    sigemptyset(&blocked);
    for (size_t i = 0; i < N_ELEMENTS(watched); i++)
        sigaddset(&blocked, watched[i]);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    screen->signals = signalfd(-1, &blocked, SFD_CLOEXEC);
    screen->has_keys = tcgetattr(STDIN_FILENO, &screen->original) == 0;
    /* A frame that is written at once does not flicker. */
    setvbuf(stdout, NULL, _IOFBF, 64 * KIB);
    take_over(screen);
}

void screen_close(Screen *screen) {
    if (!screen->live)
        return;
    hand_back(screen);
    close(screen->signals);
}

/* Escape codes take no room, and are all kept, so that a style that began also ends. */
static void print_cut(const char *line, size_t width) {
    for (size_t used = 0, length; *line; line += length) {
        char character[8];

        if (*line == '\033') {
            length = strcspn(line, "m") + (strchr(line, 'm') != NULL);
            fwrite(line, 1, length, stdout);
            continue;
        }
        for (length = 1; (line[length] & 0xC0) == 0x80;)
            length++;
        snprintf(character, sizeof(character), "%.*s", (int)length, line);
        used += text_width(character);
        if (used <= width)
            fputs(character, stdout);
    }
}

void screen_show(const Screen *screen, char *text) {
    if (!screen->live) {
        fputs(text, stdout);
        return;
    }
    unsigned row = 0;
    for (; row < screen->height && text && *text; row++) {
        printf("\033[%u;1H" CLEAR_LINE, row + 1);
        print_cut(strsep(&text, "\n"), screen->width);
    }
    if (row < screen->height)
        printf("\033[%u;1H" CLEAR_BELOW, row + 1);
    fflush(stdout);
}

int screen_wait(Screen *screen, int milliseconds) {
    struct pollfd sources[] = {{screen->signals, POLLIN}, {screen->has_keys ? STDIN_FILENO : -1, POLLIN}};
    struct signalfd_siginfo info = {0};
    char key = 0;

    poll(sources, N_ELEMENTS(sources), milliseconds);
    if (sources[1].revents)
        return read(STDIN_FILENO, &key, 1) == 1 ? key : 'q';
    if (sources[0].revents && read(screen->signals, &info, sizeof(info)) > 0 && info.ssi_signo == SIGTSTP) {
        hand_back(screen);
        raise(SIGSTOP);
        take_over(screen);
    }
    measure(screen);
    return !info.ssi_signo || info.ssi_signo == SIGWINCH || info.ssi_signo == SIGTSTP ? 0 : 'q';
}
