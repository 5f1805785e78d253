/* The server's side of `expertctl run --keep-prompts`; see proto/saver.h. Without a saver these do nothing.
 */
#pragma once

/* Call this before main(). Returns the folder for --slot-save-path, or NULL if prompts cannot be kept. */
const char *saver_start(char **argv);

void saver_note_file(int fd);
/* `change` is 1 for a context that is being made, and -1 for one that is being freed. */
void saver_note_context(int change);
void saver_note_batch(void);
/* Holds up a request until the slots have been restored, for a second at most. */
void saver_await_slots(void);
