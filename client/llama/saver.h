/* llama-server's side of `expertctl run --keep-prompts`; see proto/saver.h. Without a saver these do nothing.
 *
 * The saver is a process beside the server that calls its /slots. It is told when the server loads and
 * computes, so an idle server is never polled and can sleep. The inode, size and times of the program and of
 * each GGUF file go into the key of the kept prompts, and the server waits while the saver checks the files
 * of that key. */
#pragma once

/* Call this before main(). Returns the folder for --slot-save-path, or NULL if prompts cannot be kept. */
const char *saver_start(char **argv);

void saver_note_file(int fd);
/* `change` is 1 for a context that is being made, and -1 for one that is being freed. */
void saver_note_context(int change);
void saver_note_batch(void);
/* Holds up a request until the slots have been restored, for a second at most. */
void saver_await_slots(void);
