/* Replaces entries in the function tables of ggml's devices, of their buffer types, and of each new CPU
 * backend. No code is patched, and every call reaches a table however ggml was compiled and linked. */
#pragma once

#include "client/llama/ggml.h"

/* It does nothing for a device that has been done already. */
int device_attach(const Ggml *ggml, void *device);
/* Learns from a CPU device where a device's properties say that it supports mmap. Call it before the above.
 */
void device_learn_props(Ggml *ggml, void *device);
