/* Files and slices, and every change of a slice's state. objects.h has the rules.
 *
 * A file lasts while a model or a slice names it, and a slice while a model has linked it or it is being
 * written. A slice's worth is what the policies would give to keep it, and the cheapest are evicted first. */
#pragma once

#include "cache/objects.h"

/* NULL when out of memory. */
File *store_ref_file(Cache *cache, uint64_t id);
void store_unref_file(Cache *cache, File *file);

/* The ref of a slice that is not in memory, linked. `expert` is of the group. NULL when out of memory. */
SliceRef *store_link(Model *model, uint32_t group, uint32_t part, uint32_t expert);
/* Unlinks the model's `last_linked`. A slice goes with its last ref. */
void store_unlink_last(Model *model);
void store_pin(SliceRef *ref, bool pinned);

/* Idle slices are of models without clients. Unwanted ones are in no request. */
typedef enum { EVICT_NOTHING, EVICT_IDLE, EVICT_UNWANTED, EVICT_RESERVED } Eviction;
/* PLACE_NO_ROOM may pass when a hold ends or memory comes. PLACE_NEVER will not pass by itself. */
typedef enum { PLACED, PLACE_STILL_LOOKING, PLACE_NO_ROOM, PLACE_NEVER } Placement;

/* Gives an ABSENT slice a block, evicting no more boldly than allowed. A long search takes several calls. */
Placement store_place(Cache *cache, Slice *slice, Eviction allowed, RoomSearch *search);
/* Whether the slice would fit if everything but the pins were evicted. */
bool store_may_ever_fit(const Cache *cache, const Slice *slice);
/* Ends a piece or a move. The slice may be freed. */
void store_transfer_done(Cache *cache, Slice *slice, bool succeeded);

/* Gives the refs and holds of a LOADING slice to a new one that is ABSENT, and dooms the old one. It returns
 * false when out of memory. */
bool store_replace(Cache *cache, Slice *slice);

/* The slice has a block and no piece in flight. Returns the hole that it leaves. */
Block *store_evict(Cache *cache, Slice *slice);
/* Evicts a slice that has a block, or dooms it. Returns whether it has gone. */
bool store_drop(Cache *cache, Slice *slice);
/* Makes a RESIDENT slice MOVING. The caller gives it another block, and then calls store_transfer_done(). */
void store_begin_move(Slice *slice);

/* The rules that concern one slice. */
bool slice_is_sane(const Slice *slice);
/* Whether no model that lists the slice has a client. */
bool slice_is_idle(const Slice *slice);
/* What the policies would give to keep one of its bytes. */
float slice_worth(const Cache *cache, Slice *slice);
/* The sum of the model's clients' and its prior's chances of choosing the expert. */
float store_chance(Model *model, uint32_t group, uint32_t expert);
