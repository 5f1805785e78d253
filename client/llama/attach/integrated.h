/* The memory of an integrated GPU, of which some or all is the host's. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* What the firmware has set aside for a GPU with `total` bytes, as far as that shows. The host cannot see it.
 */
uint64_t integrated_own_bytes(size_t total);

/* CUDA gives the host's available memory as the GPU's free memory, so a full arena would look like a full
 * GPU. For such a figure, this adds what the arena would give back. */
size_t integrated_free_bytes(size_t free, size_t total);
