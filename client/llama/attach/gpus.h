/* Replaces the methods through which experts reach a backend other than the CPU's, to serve its uploads. */
#pragma once

#include "client/llama/ggml.h"

/* `ggml` must last as long as the process. Without memory, the backend is left to read the mapping. */
void gpu_attach(const Ggml *ggml, void *device, void *backend);
