/* One user's pins on one model file. A ModelState owns it, and pins.h says which model it applies to. */
#pragma once

#include <sys/queue.h>

#include "daemon/base/quota.h"
#include "proto/expertd.pb-c.h"

/* Tells apart files that have one fingerprint. It describes a model's first file. */
typedef struct {
    uint64_t device, inode, birth_ns; /* all 0 in pins from a daemon that did not tell such files apart */
    char *path;                       /* the kernel's name for it */
    bool reachable;                   /* the daemon itself sees the file under that name */
} FileLocation;

typedef struct PinSet {
    LIST_ENTRY(PinSet) link;
    uint64_t id;   /* never reused */
    Charge charge; /* its user is the pins' owner */
    char *path;    /* as the user gave it, for `expertctl restore` */
    FileLocation file;
    uint64_t model;          /* the id of the model that it applies to; 0 while the daemon holds none */
    bool is_being_looked_up; /* a worker is finding out whether its file is still there */
    uint64_t *experts;       /* a bitmap */
    size_t n_words, n_experts;
} PinSet;

typedef LIST_HEAD(, PinSet) PinSetList;

/* These return false or NULL when out of memory, and then change nothing. */
bool file_location_copy(FileLocation *to, const FileLocation *from);
PinSet *pin_set_new(User *user, const char *path, const FileLocation *file, size_t n_words);
bool pin_set_set_path(PinSet *set, const char *path);
/* Makes the bitmap fit a model, and drops any experts that the model lacks. */
bool pin_set_fit(PinSet *set, size_t n_experts);
/* The copy is charged to nobody's quota. */
PinSet *pin_set_copy(const PinSet *set);

/* It must be in no list. */
void pin_set_free(PinSet *set);
/* Counts the experts and updates the charge, after the bitmap has changed. */
void pin_set_recount(PinSet *set);

/* For free(). It points into `set`. NULL when out of memory. */
Wire__UserPins *pin_set_describe(const PinSet *set);
/* -EBADMSG if no model could have these experts. */
int pin_set_parse(const Wire__UserPins *message, PinSet **ret);
