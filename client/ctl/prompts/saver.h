/* The saver keeps one llama-server's slots on disk. It uses the server's own /slots calls and not ggml's
 * internals, so static builds and recurrent models work too.
 *
 * With --keep-prompts, the preload library starts one as a process beside each server, and talks to it as
 * proto/saver.h describes. These rules hold:
 *
 * - The server tells it when it loads and when it computes, so an idle server is never asked anything, and
 *   can sleep.
 * - The server waits while the files of its key are checked. /health turns ready before they are restored,
 *   so the library holds a request back meanwhile.
 * - The library hands over the server's first SIGINT or SIGTERM. The saver saves, and then sends it back.
 * - Whatever goes wrong costs only a recomputation. */
#pragma once

/* `argv` has the server's arguments. Returns when the server has ended, or if its prompts cannot be kept. */
void saver_run(char **argv);
