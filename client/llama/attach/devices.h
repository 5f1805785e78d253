/* Replaces methods of ggml's devices, of their buffer types in main memory, and of each new CPU backend. No
 * code is patched, and every call reaches a table however ggml was compiled and linked. They stay replaced
 * for good, and any thread may call them. */
#pragma once

#include "client/llama/ggml.h"

/* It does nothing for a device that has been done already. */
int device_attach(const Ggml *ggml, void *device);
/* Learns from a CPU device where the properties say that mmap is supported. Call it before the above. */
void device_learn_props(Ggml *ggml, void *device);
