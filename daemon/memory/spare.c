#include "daemon/memory/spare.h"

#include "base/clock.h"
#include "base/macros.h"
#include "base/system.h"

/* Even one thread can touch over 100 MiB between two looks. Larger machines have more threads to do so, up
 * to what the memory's bandwidth allows. */
#define LEAST_HEADROOM (192 * MIB)
#define MOST_HEADROOM (4 * GIB)
#define HEADROOM_SHARE 20
/* Small pages are slow to release, so this part of them is kept free as well, up to a few headrooms. */
#define SMALL_PAGE_SHARE 4
#define MOST_SMALL_PAGE_HEADROOMS 3

/* A program that is eating into the headroom is given what it would take in a few looks' time. */
#define FORESIGHT (40 * MILLISECOND)
/* A rise that is taken back costs evictions, so the wait doubles whenever that happens. */
#define SHORTEST_WAIT (2 * SECOND)
#define LONGEST_WAIT (16 * SECOND)

/* The more it is, the less is swapped before a program's files fit. Yet it is finite, because kernels also
 * swap a little beside page cache that nobody wants. */
#define WITHHELD_PER_SWAPPED 32
/* Only by growing again does the arena learn whether the cache is still wanted, and each try may swap a
 * little. So the hold doubles whenever swapping resumes. */
#define SHORTEST_HOLD (60 * SECOND)
#define LONGEST_HOLD (3600 * SECOND)

/* About what one processor can touch in a second, in huge pages, and what the memory allows them all. */
#define RATE_PER_PROCESSOR (12 * GIB)
#define HIGHEST_RATE (96 * GIB)
/* The monitor's looks cost processor time, so the most frequent are only for just after a cut. */
#define ALERT_TIME (100 * MILLISECOND)
#define ALERT_INTERVAL MILLISECOND
#define SHORTEST_INTERVAL (10 * MILLISECOND)
#define LONGEST_INTERVAL SECOND

static uint64_t less(uint64_t a, uint64_t b) {
    return a - MIN(a, b);
}

/* Page cache that is mapped is in use: dense weights, and programs' code. The kernel counts it together with
 * mapped shared memory, which is at least the arena and at most all that there is. Between those bounds, the
 * active list is the best guess. */
static uint64_t cache_in_use(const Memory *memory, uint64_t committed) {
    uint64_t unlocked = less(memory->mapped, memory->locked);
    uint64_t least = less(unlocked, memory->shared), most = less(unlocked, committed);

    return MAX(least, MIN(most, memory->active_cache));
}

static uint64_t headroom_of(const Memory *memory) {
    return MIN(MAX(memory->total / HEADROOM_SHARE, LEAST_HEADROOM), MOST_HEADROOM);
}

void swap_guard_update(SwapGuard *guard, const Memory *memory, uint64_t now) {
    /* While memory lies unused, it is some other limit that swaps. */
    uint64_t more =
        guard->hold && memory->unused < headroom_of(memory) ? less(memory->swapped, guard->swapped) : 0;

    guard->swapped = memory->swapped;
    if (!guard->withheld && now >= guard->ends_at + guard->hold)
        guard->hold = SHORTEST_HOLD;
    else if (!guard->withheld && more)
        guard->hold = MIN(2 * guard->hold, LONGEST_HOLD);
    if (!guard->withheld && more)
        guard->ends_at = now + guard->hold;
    guard->withheld = now < guard->ends_at ? guard->withheld + more * WITHHELD_PER_SWAPPED : 0;
}

MemorySample memory_sample(const Memory *memory, uint64_t committed, uint64_t small_bytes,
                           uint64_t withheld) {
    uint64_t headroom = headroom_of(memory);

    return (MemorySample){
        .committed = committed,
        .free = less(memory->available, MIN(cache_in_use(memory, committed) + withheld, memory->cache)),
        .headroom = headroom + MIN(small_bytes / SMALL_PAGE_SHARE, MOST_SMALL_PAGE_HEADROOMS * headroom),
    };
}

static uint64_t room_of(const MemorySample *sample) {
    return sample->committed + sample->free;
}

/* The arena's share of `room` if it leaves that many eighths of the headroom. When little is left the two
 * share it, since a small arena is much faster than none. */
static uint64_t share_of(uint64_t room, uint64_t headroom, unsigned eighths) {
    return room - MIN(headroom, room / 2) / 8 * eighths;
}

bool memory_sample_is_tighter(const MemorySample *a, const MemorySample *b) {
    return share_of(room_of(a), a->headroom, 8) < share_of(room_of(b), b->headroom, 8);
}

static void set(SpareMemory *spare, uint64_t room, const MemorySample *sample) {
    spare->bytes = MAX(align_down(share_of(room, sample->headroom, 7), huge_page_size()), huge_page_size());
}

static void begin_wait(SpareMemory *spare, uint64_t now) {
    spare->least_room = spare->room;
    spare->rises_at = now + spare->wait;
}

static void fall(SpareMemory *spare, const MemorySample *sample, uint64_t taken_soon, uint64_t now) {
    bool is_losing = sample->committed > share_of(spare->room, sample->headroom, 5);

    set(spare, less(spare->room, is_losing ? MIN(taken_soon, spare->room / 2) : 0), sample);
    if (spare->bytes < sample->committed) {
        if (spare->risen_at > spare->cut_at)
            spare->wait =
                now < spare->risen_at + LONGEST_WAIT ? MIN(2 * spare->wait, LONGEST_WAIT) : SHORTEST_WAIT;
        spare->cut_at = now;
    }
    begin_wait(spare, now);
}

/* It aims to leave seven eighths of the headroom, and does not move while six to eight are left. */
void spare_update(SpareMemory *spare, const MemorySample *sample, uint64_t now) {
    uint64_t room = room_of(sample), elapsed = MAX(now - spare->sampled_at, ALERT_INTERVAL);
    double taken_soon = (double)less(spare->room, room) * FORESIGHT / (double)elapsed;

    spare->room = room;
    spare->sampled_at = now;
    spare->least_room = MIN(spare->least_room, room);
    if (!spare->bytes) {
        spare->wait = SHORTEST_WAIT;
        set(spare, room, sample);
        begin_wait(spare, now);
    } else if (spare->bytes > MAX(share_of(room, sample->headroom, 6), huge_page_size())) {
        fall(spare, sample, (uint64_t)taken_soon, now);
    } else if (now >= spare->rises_at) {
        if (spare->bytes < align_down(share_of(spare->least_room, sample->headroom, 8), huge_page_size()) +
                               huge_page_size()) {
            uint64_t before = spare->bytes;

            set(spare, spare->least_room, sample);
            spare->risen_at = spare->bytes > before ? now : spare->risen_at;
        }
        begin_wait(spare, now);
    }
}

uint64_t spare_interval(const SpareMemory *spare, const MemorySample *sample, unsigned n_processors) {
    double rate = (double)MIN(RATE_PER_PROCESSOR * n_processors, HIGHEST_RATE);
    uint64_t lasts = (uint64_t)((double)less(sample->free, sample->headroom / 2) / rate * SECOND);
    bool is_alert = spare->cut_at && spare->sampled_at < spare->cut_at + ALERT_TIME;

    return MIN(MAX(lasts, is_alert ? ALERT_INTERVAL : SHORTEST_INTERVAL), LONGEST_INTERVAL);
}
