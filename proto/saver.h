/* Between a llama-server and the program that keeps its prompts, which the preload library starts beside it.
 *
 * The saver gets the server's arguments as its own, and these descriptors. Under a router it also gets the
 * server's standard input, and passes that on through its standard output. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

enum {
    SAVER_SOCKET = 3, /* The saver first sends the folder for --slot-save-path, or else ends. */
    SAVER_ACTIVITY,   /* An eventfd that counts the batches that the server computes. */
    SAVER_RESTORED,   /* An eventfd that is readable unless slots are about to be restored. */
    N_SAVER_DESCRIPTORS
};

typedef struct {
    int stop_signal; /* If it is not 0, the saver is to save and then send this, and the rest is unset. */

    /* The server is loading. It waits for a byte, so that what is restored always suits what it has loaded.
     */
    bool has_empty_slots;
    uint64_t files; /* a hash of the identities of its program and of the GGUF files that it has opened */
    struct sockaddr_storage address; /* on which it listens */
    char model[PATH_MAX];
} SaverMessage;
