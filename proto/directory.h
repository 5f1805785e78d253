/* A model's directory: shared memory that only the daemon writes, with one entry per slice.
 *
 * 1. An odd generation means that the slice's bytes are at `offset` in the arena.
 * 2. The daemon makes the generation even before anything overwrites those bytes. It never goes back.
 * 3. So a reader that finds the generation unchanged after its last read has read the right bytes. Until
 *    then it must treat what it read, and all that it computed from it, as possibly garbage.
 *
 * DirectoryNews follows the entries. Zeroed memory is a valid directory in which nothing is resident. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    _Atomic uint64_t generation;
    _Atomic uint64_t offset;
} DirectoryEntry;

/* What the daemon tells all of a model's clients without a message. Its counts wrap around. */
typedef struct {
    _Atomic uint32_t changes;   /* A futex. It rises after a watched slice has come, and after a setback. */
    _Atomic uint32_t setbacks;  /* It rises when a watched request needs a Progress to go on. */
    _Atomic uint32_t is_mapped; /* Clients that have offered to may compute from their own mappings. */
    uint32_t unused;
} DirectoryNews;

_Static_assert(sizeof(DirectoryEntry) == 16 && sizeof(DirectoryNews) == 16,
               "the layout is part of the protocol");

static inline size_t directory_size(size_t n_slices) {
    return n_slices * sizeof(DirectoryEntry) + sizeof(DirectoryNews);
}

static inline DirectoryNews *directory_news(void *directory, size_t n_slices) {
    return (DirectoryNews *)((DirectoryEntry *)directory + n_slices);
}

static inline void directory_publish(DirectoryEntry *entry, uint64_t offset) {
    atomic_store_explicit(&entry->offset, offset, memory_order_release);
    atomic_fetch_add_explicit(&entry->generation, 1, memory_order_release);
}

static inline void directory_withdraw(DirectoryEntry *entry) {
    atomic_fetch_add(&entry->generation, 1);
    atomic_thread_fence(memory_order_seq_cst);
}

/* Whether the slice is resident. The outputs are written either way. */
static inline bool directory_look_up(const DirectoryEntry *entry, uint64_t *generation, uint64_t *offset) {
    *generation = atomic_load_explicit(&entry->generation, memory_order_acquire);
    *offset = atomic_load_explicit(&entry->offset, memory_order_relaxed);
    return *generation & 1;
}

static inline bool directory_unchanged(const DirectoryEntry *entry, uint64_t generation) {
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&entry->generation, memory_order_relaxed) == generation;
}
