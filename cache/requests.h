/* A client's request and its guesses: which slices they hold, and which to read next. */
#pragma once

#include "cache/objects.h"

/* A slice that an owner would like read. */
typedef struct {
    SliceRef *ref;     /* NULL if there is none */
    RequestItem *item; /* NULL for a guess */
    ReadClass class;
} Wish;

/* The first slice of the request that needs a read from the owner's device, if the client is not too far
 * behind with those that it has. */
Wish request_next_wish(ReadOwner *owner);
/* A slice of the current stage that has its block already, for an owner that cannot place another. */
Wish request_partial_wish(ReadOwner *owner);
Wish guess_next_wish(ReadOwner *owner);

/* Notes that a piece of the wish has been issued. */
void wish_issued(CacheClient *client, const Wish *wish);
void guess_drop(CacheClient *client, const SliceRef *ref);
void request_fail(CacheClient *client, int error);

void owner_join_line(ReadOwner *owner, uint64_t now);
void owner_leave_line(ReadOwner *owner);
