/* The speeds of this machine that decide a model's. Each measurement takes a fraction of a second.
 *
 * Other programs can only lower a speed, so the best of several tries counts, and the user is told if none
 * was undisturbed. Whatever the user has given is not measured. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* It is above every type that GGUF has. */
#define N_WEIGHT_TYPES 64
/* A kernel is timed at a tensor's own length of row, since that decides which cache holds its inputs. */
#define TIMED_ROW_STEP ((size_t)256)
#define LONGEST_TIMED_ROW ((size_t)8192)

/* The weights that one core multiplies in a second, when they are in its cache. */
typedef struct {
    double one_row, many_rows;
} KernelSpeed;

/* Whatever is 0 is still to be measured. */
typedef struct {
    uint64_t n_cores;
    uint64_t disk_speed, memory_speed;   /* in bytes a second */
    double disk_latency;                 /* of a small read, in seconds */
    bool were_cores_busy, was_disk_busy; /* with other programs, in every try */
    KernelSpeed kernels[N_WEIGHT_TYPES][LONGEST_TIMED_ROW / TIMED_ROW_STEP];
} Machine;

#define DISTURBANCE_NOTICE "other programs were using %s, so these speeds are lower than an idle machine's"

/* Names what was busy with other programs, so that its speed is too low. It is NULL if nothing was. */
const char *machine_disturbance(const Machine *machine);
/* `model` is a complete file, or NULL to try the drive that models are downloaded to. */
int machine_measure(Machine *machine, const char *model);
KernelSpeed machine_kernel_speed(Machine *machine, uint32_t type, uint64_t n_inputs);
