/* The speeds of this machine that decide a model's. Each measurement takes a fraction of a second. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* It is above every type that GGUF has. */
#define N_WEIGHT_TYPES 64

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
    KernelSpeed kernels[N_WEIGHT_TYPES];
} Machine;

#define DISTURBANCE_NOTICE "other programs were using %s, so these speeds are lower than an idle machine's"

/* Names what was busy with other programs, so that its speed is too low. It is NULL if nothing was. */
const char *machine_disturbance(const Machine *machine);
/* `model` is a complete file, or NULL to try the drive that models are downloaded to. */
int machine_measure(Machine *machine, const char *model);
KernelSpeed machine_kernel_speed(Machine *machine, uint32_t type);
