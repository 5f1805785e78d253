/* The order of reads: which piece each device gets next, and where in the arena it goes.
 *
 * 1. A queue keeps its device's window of bytes in flight, and reads large slices in pieces.
 * 2. The classes go in order. Demand is a request's current stage. Read-ahead is its later stages, or a
 *    prefetch that is certain. Guesses follow, and then the background. A piece has the class of whoever
 *    wants it most when it is issued, so a demand for a slice promotes the rest of it.
 * 3. The lower classes fill only part of the window, so that a demand read finds little in front of it.
 * 4. Within a class, the client that has been served the fewest bytes goes first.
 * 5. Demand reads that find no room in the arena form one line, whatever their devices. Nobody may pass
 *    it, or small slices could starve a large one. A line that does not move is opened for a while. */
#include <errno.h>

#include "cache/background.h"
#include "cache/clients.h"
#include "cache/growth.h"
#include "cache/queues.h"
#include "cache/reclaim.h"
#include "cache/requests.h"
#include "cache/store.h"

/* Reads that can wait are issued only while less than this part of the window is in flight. That is a
 * piece or more, so the device does not go idle. */
#define SHALLOW_SHARE 4

/* This is longer than the gaps between one token's layers, so warming takes no time from a cold client. */
#define QUIET (20 * MILLISECOND)
/* One is being read while the next waits, and a demand read finds no more than these in front of it. */
#define BACKGROUND_PIECES_BESIDE_DEMAND 2
/* Pins and loads get a piece this often even from a device that demand keeps busy. That is once in many
 * windows, so it costs the clients next to nothing. */
#define BACKGROUND_INTERVAL (100 * MILLISECOND)
#define BACKGROUND_EFFORT_PER_TURN 8192

/* What the first in line waits for may be held by a device that has hung. The line opens before the others
 * give up on the daemon, and stays open so long that such a device stops them a tenth of the time. */
#define LINE_TIMEOUT SECOND
#define LINE_OPEN (9 * LINE_TIMEOUT)

/* One call of cache_next_read(). */
typedef struct {
    Cache *cache;
    uint64_t now;
    ReadOwner *first_in_line;  /* only it may place a slice; NULL if anyone may */
    uint64_t smallest_refused; /* no room was found for a block of this size, so none is for a larger one */
    CacheRead *ret;
} Pick;

static bool is_full(const ReadQueue *queue) {
    return queue->bytes_in_flight >= queue->limits->window || queue->n_in_flight == MOST_PIECES_IN_FLIGHT;
}

static bool is_shallow(const ReadQueue *queue) {
    return queue->bytes_in_flight - queue->background_bytes < queue->limits->window / SHALLOW_SHARE;
}

/* A guess would share the bandwidth with them, and some devices report the end of both together. */
static bool has_certain_reads(const ReadQueue *queue) {
    return queue->bytes_in_flight > queue->background_bytes + queue->guess_bytes;
}

/* If the device hangs, the slices that it is reading can never be evicted. They get half of the arena. */
static bool may_take_block(const Cache *cache, const ReadQueue *queue, const Slice *slice) {
    return !queue->busy_blocks || queue->busy_blocks + slice_block_size(slice) <= cache_unpinned(cache) / 2;
}

static bool is_barred(const Pick *pick, const ReadOwner *owner, const Slice *slice) {
    if (pick->first_in_line && pick->first_in_line != owner)
        return true;
    return slice_block_size(slice) >= pick->smallest_refused;
}

/* A client that was idle may catch up by a window, but cannot save up its share. */
static uint64_t turn_of(const ReadOwner *owner) {
    const ReadQueue *queue = owner->queue;

    return MAX(owner->served, queue->clock - MIN(queue->clock, queue->limits->window));
}

/* What the owner could have read now. It joins or leaves the line for room as need be. */
static WantedRead next_read_of(Pick *pick, ReadOwner *owner) {
    WantedRead wanted = request_next_read(owner);
    bool lacks_room = false;

    if (wanted.ref && !wanted.ref->slice->block) {
        const Slice *slice = wanted.ref->slice;

        if (!store_may_ever_fit(pick->cache, slice)) {
            request_fail(owner->client, EFBIG);
            return (WantedRead){0};
        }
        bool may_take = may_take_block(pick->cache, owner->queue, slice),
             barred = is_barred(pick, owner, slice);
        lacks_room = wanted.class == READ_DEMAND && may_take && (barred || owner->lacks_room);
        if (!may_take || barred)
            wanted = request_partial_read(owner);
    }
    if (lacks_room)
        owner_join_line(owner, pick->now);
    else
        owner_leave_line(owner);
    if (wanted.ref)
        return wanted;

    wanted = prefetch_next_read(owner);
    if (wanted.ref && !wanted.ref->slice->block &&
        (lacks_room || is_barred(pick, owner, wanted.ref->slice) ||
         !may_take_block(pick->cache, owner->queue, wanted.ref->slice)))
        return (WantedRead){0};
    return wanted;
}

static bool place(Pick *pick, ReadOwner *owner, const WantedRead *wanted) {
    Cache *cache = pick->cache;
    Slice *slice = wanted->ref->slice;
    bool growing = cache_may_grow(cache), demand = wanted->class == READ_DEMAND;
    Eviction allowed = growing ? EVICT_NOTHING : demand ? EVICT_RESERVED : EVICT_UNWANTED;
    Placement placement = store_place(cache, slice, allowed, &owner->search);

    if (placement == PLACED) {
        cache->growth.expects_reads = true;
        cache->line_moved_at = owner->lacks_room ? pick->now : cache->line_moved_at;
        owner_leave_line(owner);
        return true;
    }
    if (placement != PLACE_STILL_LOOKING && !growing && requests_break_up(cache))
        return false;
    if (placement == PLACE_NEVER && !wanted->item->later) {
        reclaim_note_misfit(cache);
        request_fail(owner->client, EFBIG);
        return false;
    }
    pick->smallest_refused = slice_block_size(slice);
    if (placement == PLACE_STILL_LOOKING)
        cache->needs.another_turn = true;
    else if (growing)
        cache_need_memory(cache, MEMORY_AWAITED);
    else
        cache->needs.room |= !wanted->item->later;
    if (demand) {
        owner_join_line(owner, pick->now);
        if (!pick->first_in_line && pick->now >= cache->line_open_until)
            pick->first_in_line = owner;
    }
    return false;
}

static bool place_prefetch(Pick *pick, ReadOwner *owner, const WantedRead *wanted) {
    bool waits = cache_may_grow(pick->cache);

    if (prefetch_place(owner, wanted, !waits))
        return true;
    if (waits) {
        pick->smallest_refused = slice_block_size(wanted->ref->slice);
        cache_need_memory(pick->cache, MEMORY_AWAITED);
    }
    return false;
}

static bool is_active(const Pick *pick, const ReadOwner *owner) {
    return owner->active_at && owner->active_at + RECENT_READ > pick->now;
}

typedef enum { ISSUED, HELD_BACK, NOTHING_WANTED, TRY_ANOTHER } Outcome;

static Outcome pick_for_client(Pick *pick, ReadQueue *queue) {
    uint64_t laggard = UINT64_MAX;
    ReadOwner *owner, *best = NULL;
    WantedRead best_read = {0};

    TAILQ_FOREACH (owner, &queue->owners, in_queue) {
        WantedRead wanted = next_read_of(pick, owner);

        if (is_active(pick, owner))
            laggard = MIN(laggard, turn_of(owner));
        if (wanted.ref && (!best || wanted.class < best_read.class ||
                           (wanted.class == best_read.class && turn_of(owner) < turn_of(best)))) {
            best = owner;
            best_read = wanted;
        }
    }
    if (!best)
        return NOTHING_WANTED;

    /* A decoding client asks for little at a time, and would get little if it found the window full. */
    bool is_ahead =
        laggard != UINT64_MAX && turn_of(best) > laggard + queue->limits->piece && !best->lacks_room;
    bool may_fill = best_read.class == READ_DEMAND && !is_ahead;
    if ((!may_fill && !is_shallow(queue)) || (best_read.class == READ_GUESS && has_certain_reads(queue)))
        return HELD_BACK;
    if (!best_read.ref->slice->block &&
        !(best_read.item ? place(pick, best, &best_read) : place_prefetch(pick, best, &best_read)))
        return TRY_ANOTHER;

    queues_issue(best, best_read.ref, best_read.class, pick->now, pick->ret);
    if (best_read.item) {
        pick->ret->request_id = best->client->request.id;
        request_note_issued(best->client, best_read.item);
    }
    best->served = turn_of(best) + pick->ret->length;
    best->active_at = best_read.class == READ_DEMAND ? pick->now : best->active_at;
    queue->clock = MAX(queue->clock, best->served);
    return ISSUED;
}

static bool pick_for_job(Pick *pick, ReadQueue *queue, Model *model, BackgroundKind kind, int *effort) {
    CacheClient *client = LIST_FIRST(&model->by_age);
    SliceRef *ref = client && *effort > 0 ? background_next(model, kind, effort) : NULL;
    ReadOwner *owner = ref ? client->owner_of_file[ref_file(ref)] : NULL;

    if (!owner || owner->queue != queue)
        return false;
    if (!ref->slice->block &&
        (is_barred(pick, NULL, ref->slice) || !may_take_block(pick->cache, queue, ref->slice) ||
         !background_place(model, kind, ref->slice)))
        return false;
    queues_issue(owner, ref, READ_BACKGROUND, pick->now, pick->ret);
    model->background[kind].started = true;
    TAILQ_REMOVE(&pick->cache->busy, model, in_busy);
    TAILQ_INSERT_TAIL(&pick->cache->busy, model, in_busy);
    return true;
}

static bool pick_background(Pick *pick, ReadQueue *queue) {
    CacheNeeds *needs = &pick->cache->needs;
    uint64_t quiet_at = queue->demand_at + QUIET;
    bool demand_in_flight = queue->bytes_in_flight > queue->background_bytes;
    bool quiet = !demand_in_flight && (!queue->demand_at || pick->now >= quiet_at);
    int effort = BACKGROUND_EFFORT_PER_TURN;
    Model *model;

    if (TAILQ_EMPTY(&pick->cache->busy))
        return false;
    if (!quiet && !demand_in_flight)
        needs->again_at = MIN(needs->again_at, quiet_at);
    if (!quiet && queue->background_bytes >= BACKGROUND_PIECES_BESIDE_DEMAND * queue->limits->piece)
        return false;
    for (BackgroundKind kind = 0; kind <= (quiet ? BACKGROUND_PRELOAD : BACKGROUND_LOAD); kind++)
        TAILQ_FOREACH (model, &pick->cache->busy, in_busy)
            if (pick_for_job(pick, queue, model, kind, &effort))
                return true;
    return false;
}

static bool pick_from(Pick *pick, ReadQueue *queue) {
    bool overdue = queue->n_in_flight && pick->now >= queue->background_at + BACKGROUND_INTERVAL;
    Outcome outcome = TRY_ANOTHER;

    if (is_full(queue))
        return false;
    pick->smallest_refused = UINT64_MAX;
    if (overdue && pick_background(pick, queue))
        return true;
    while (outcome == TRY_ANOTHER)
        outcome = pick_for_client(pick, queue);
    return outcome == ISSUED || (outcome == NOTHING_WANTED && pick_background(pick, queue));
}

/* An owner whose device has no room for a read keeps its place, but holds nobody up. */
static ReadOwner *first_in_line(Cache *cache, uint64_t now) {
    ReadOwner *owner;

    TAILQ_FOREACH (owner, &cache->line, in_line)
        if (!is_full(owner->queue))
            break;
    if (owner && now >= cache->line_open_until && now >= cache->line_moved_at + LINE_TIMEOUT)
        cache->line_open_until = now + LINE_OPEN;
    if (owner && now >= cache->line_open_until)
        return owner;
    cache->line_moved_at = MAX(now, cache->line_open_until);
    return NULL;
}

bool cache_next_read(Cache *cache, uint64_t now, CacheRead *ret) {
    Pick pick = {cache, now, first_in_line(cache, now), UINT64_MAX, ret};
    ReadQueue *queue;

    TAILQ_FOREACH (queue, &cache->queues, link)
        if (pick_from(&pick, queue)) {
            TAILQ_REMOVE(&cache->queues, queue, link);
            TAILQ_INSERT_TAIL(&cache->queues, queue, link);
            return true;
        }
    growth_note_time(cache, now);
    /* The owner that barred the others may have left the line without placing anything. */
    cache->needs.another_turn |= pick.first_in_line && !pick.first_in_line->lacks_room;
    return false;
}
