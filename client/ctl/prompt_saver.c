/* The preload library starts this beside each llama-server of `expertctl run --keep-prompts`. */
#include <stdlib.h>

#include "client/ctl/prompts/saver.h"

int main(int argc, char **argv) {
    saver_run(argv);
    return EXIT_SUCCESS;
}
