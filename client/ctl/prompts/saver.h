/* Keeps one llama-server's slots on disk, through the server's own save and restore.
 *
 * The server tells it when it loads and when it computes (proto/saver.h), so an idle server is never asked
 * anything, and can sleep. Whatever goes wrong costs only a recomputation. */
#pragma once

/* `argv` has the server's arguments. Returns when the server has ended, or if its prompts cannot be kept. */
void saver_run(char **argv);
