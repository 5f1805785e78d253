/* Usage: launcher PROGRAM [ARGUMENT...]
 * Starts a program with no environment, and without libc's help, as a launcher that is written in Go does. */
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    syscall(SYS_execve, argv[1], argv + 1, (char *[]){NULL});
    return 127;
}
