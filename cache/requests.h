/* A client's request: which slices it holds, and which to read next. cache.h explains its stages.
 *
 * A client has an owner for each device that it reads from. An owner whose demand read finds no room waits
 * in the cache's line (order.c). Holds are never changed directly: they are worked out from the stage and
 * the request's flags, so any change of those takes effect in one place. */
#pragma once

#include "cache/objects.h"

/* A slice that an owner wants read. */
typedef struct {
    SliceRef *ref;     /* NULL if there is none */
    RequestItem *item; /* NULL for a prefetch */
    ReadClass class;
} WantedRead;

/* The first slice of the request that needs a read from the owner's device, if the client is not too far
 * behind with those that it has. */
WantedRead request_next_read(ReadOwner *owner);
/* A slice of the current stage that has its block already, for an owner that cannot place another. */
WantedRead request_partial_read(ReadOwner *owner);

/* Notes that a piece of the item has been issued. */
void request_note_issued(CacheClient *client, RequestItem *item);
void request_fail(CacheClient *client, int error);
/* Breaks every whole request up into stages. Returns whether there was one. */
bool requests_break_up(Cache *cache);

/* Whether the slice lies on the owner's device. */
bool owner_reads(const ReadOwner *owner, const SliceRef *ref);
void owner_join_line(ReadOwner *owner, uint64_t now);
void owner_leave_line(ReadOwner *owner);
