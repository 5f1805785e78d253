/* Writes the number of each signal that it gets to standard output; see launch/child.h. It watches the
 * signals that are blocked when it starts. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

int main(void) {
    sigset_t blocked;

    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (;;) {
        int number = sigwaitinfo(&blocked, NULL);

        if (number > 0 && write(STDOUT_FILENO, &number, sizeof(number)) < 0)
            return EXIT_FAILURE;
    }
}
