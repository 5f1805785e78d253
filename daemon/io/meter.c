#include "daemon/io/meter.h"

#include <math.h>

#include "base/clock.h"
#include "base/macros.h"

/* A shorter window runs empty while the daemon waits for a core, and a longer one delays demand reads. */
#define WINDOW_TIME (4 * MILLISECOND)
/* The first lasts until one read has ended. The others keep a wild measurement from doing harm. */
#define FIRST_WINDOW (2 * MIB)
#define SMALLEST_WINDOW (512 * KIB)
#define LARGEST_WINDOW (64 * MIB)
/* Several pieces overlap their latencies. One of this size is already a long sequential read, and a larger
 * one would hold a demand read up for longer. */
#define PIECES_PER_WINDOW 4
#define LARGEST_PIECE MIB
/* Measurements fade over this much busy time: many windows, yet soon enough to follow a drive that slows. */
#define MEMORY_TIME (250 * MILLISECOND)
/* One slow read moves the latency by this share. A doubted past counts for less than a window. */
#define LATENCY_RATE 0.1
#define DOUBTED_WEIGHT 0.01

void meter_borrow(Meter *meter, uint64_t window) {
    meter->borrowed_window = window;
    meter->limits.window = meter->own_window + window;
}

static void set_window(Meter *meter, uint64_t window) {
    meter->own_window = MIN(MAX(window, SMALLEST_WINDOW), LARGEST_WINDOW);
    meter->limits.piece = align_down(MIN(meter->own_window / PIECES_PER_WINDOW, LARGEST_PIECE), READ_UNIT);
    meter_borrow(meter, meter->borrowed_window);
}

void meter_doubt(Meter *meter) {
    meter->recent_bytes *= DOUBTED_WEIGHT;
    meter->recent_ns *= DOUBTED_WEIGHT;
}

void meter_init(Meter *meter) {
    *meter = (Meter){0};
    set_window(meter, FIRST_WINDOW);
}

uint64_t meter_busy_time(const Meter *meter, uint64_t now) {
    return meter->busy_ns + (meter->in_flight ? now - MIN(now, meter->changed_at) : 0);
}

static void advance_clock(Meter *meter, uint64_t now) {
    double elapsed = (double)(now - MIN(now, meter->changed_at));

    meter->busy_ns = meter_busy_time(meter, now);
    meter->changed_at = MAX(now, meter->changed_at);
    if (!meter->in_flight) {
        meter->ns_per_byte = 0;
        return;
    }

    double kept = exp(-elapsed / MEMORY_TIME);
    meter->recent_bytes *= kept;
    meter->recent_ns = meter->recent_ns * kept + elapsed;
    meter->ns_per_byte += elapsed / (double)meter->in_flight;
}

MeterMark meter_start(Meter *meter, uint64_t bytes, uint64_t now) {
    advance_clock(meter, now);
    meter->in_flight += bytes;
    return (MeterMark){now, meter->ns_per_byte, meter->in_flight == bytes};
}

uint64_t meter_bandwidth(const Meter *meter) {
    return meter->recent_ns > 0 ? (uint64_t)(meter->recent_bytes / meter->recent_ns * SECOND) : 0;
}

uint64_t meter_predict(const Meter *meter, uint64_t bytes) {
    uint64_t bandwidth = meter_bandwidth(meter);

    return bandwidth ? bytes * SECOND / bandwidth : UINT64_MAX;
}

uint64_t meter_finish(Meter *meter, const MeterMark *mark, uint64_t bytes, bool succeeded, uint64_t now) {
    double latency = (double)(now - mark->started_at);

    advance_clock(meter, now);
    meter->in_flight -= bytes;
    if (succeeded) {
        /* Time in the queue must not count as latency, or a longer queue would ask for a longer one still. */
        if (meter->latency == 0 || latency < meter->latency)
            meter->latency = latency;
        else if (mark->alone)
            meter->latency += LATENCY_RATE * (latency - meter->latency);
        meter->bytes_read += bytes;
        meter->recent_bytes += (double)bytes;
        set_window(meter, (uint64_t)((double)meter_bandwidth(meter) / SECOND *
                                     fmax(WINDOW_TIME, 2 * meter->latency)));
    }
    return (uint64_t)((meter->ns_per_byte - mark->ns_per_byte) * (double)bytes);
}
