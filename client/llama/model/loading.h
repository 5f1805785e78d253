/* Follows llama.cpp's loader, which works on one thread:
 *
 * 1. It opens the shards in order.
 * 2. It tries each weight on the devices, to choose its buffer.
 * 3. It maps the shards in order, unless mmap is off or this is a dry run of --fit.
 * 4. It allocates buffers for the weights that it copies.
 *
 * The load is over when a context is made. Programs that read a model without running it try no weights, and
 * are left alone. The state of a load belongs to its thread.
 *
 * Repacked experts cannot be paged, and repacking only the other weights would give logits that no stock run
 * gives. So either expertd computes a model and nothing is repacked, or the model is left wholly to stock. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "client/llama/ggml.h"

/* Call these before main(): the first in a process that opens models but never runs one, and the last if
 * stock_pins_experts(). */
void loading_ignore_process(void);
void loading_note_flags(char **argv);
void loading_note_pinning(void);
/* Whether a model with experts, in files of this size, would be left to stock. */
bool loading_would_leave_to_stock(uint64_t file_bytes);

/* Whether a file that is being opened is one to follow. */
bool loading_is_gguf(int fd);
/* `attached` is 0, or the failure to attach, whose cause is then told if the model has experts. Returns false
 * if the file must not be opened. */
bool loading_note_opening(int fd, int attached);
bool loading_has_experts(void);
/* It has experts, but the function above says that it has none. */
bool loading_is_left_to_stock(void);
bool loading_forbids_repacking(void);
bool loading_exceeds_memory(uint64_t gpus_own);

void loading_note_trial(void);
/* Records that the loader has put these experts on the CPU. */
void loading_note_experts(const Tensor *weights);
/* The same for experts that it has put in a GPU's memory. */
void loading_note_upload(const Tensor *weights);
/* Returns the RAM to report to --fit. The experts' size is added, since they need none, and only the part
 * of the arena that never gives way is taken off. */
size_t loading_memory_to_fit(size_t physical);

/* Whether an mmap() with these arguments is the loader's. */
bool loading_is_mapping(size_t length, int protection, int flags, int fd, int64_t offset);

typedef enum { LOADING_PAGED, LOADING_UNTOUCHED, LOADING_REFUSED } LoadingDecision;

/* Decides what to do with a file that has just been mapped at `base`, and not yet read. */
LoadingDecision loading_note_mapping(int fd, char *base);

/* Says so if a buffer of this size is for a copy of experts. Returns false if it must not be allocated. */
bool loading_admit_buffer(size_t size);
/* For experts that turn out not to be mapped. It tells the user, unless this process has done so, and returns
 * false if they must not be used. */
bool loading_admit_copy(const char *name);

void loading_note_context(void);
