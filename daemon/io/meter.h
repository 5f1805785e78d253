/* Measures one device, and works out how much it should be given to do.
 *
 * The window is what the device reads in a few milliseconds, or in twice its latency if that is longer. That
 * keeps it busy, and it is the most that a new demand read finds in front of it. A window that is too small
 * limits the measured bandwidth, but still gives a larger window next, so the two settle together. */
#pragma once

#include "cache/cache.h"

typedef struct {
    ReadLimits limits;
    uint64_t own_window, borrowed_window; /* the window in `limits` is their sum */
    uint64_t in_flight, bytes_read;
    uint64_t changed_at, busy_ns;
    double recent_bytes, recent_ns; /* read, and spent with a read in flight; both fade */
    double latency;                 /* of a read that does not wait behind others */
    double ns_per_byte;             /* a running sum, which shares out the busy time among reads */
} Meter;

/* One read's view of the meter when it started. */
typedef struct {
    uint64_t started_at;
    double ns_per_byte;
    bool alone;
} MeterMark;

void meter_init(Meter *meter);
MeterMark meter_start(Meter *meter, uint64_t bytes, uint64_t now);
/* Returns the read's share, by bytes, of the time during which it was in flight. */
uint64_t meter_finish(Meter *meter, const MeterMark *mark, uint64_t bytes, bool succeeded, uint64_t now);
/* In bytes a second while the device is busy. It is 0 before the first read ends. */
uint64_t meter_bandwidth(const Meter *meter);
/* The time that it needs for so many bytes, or UINT64_MAX before the first read ends. */
uint64_t meter_predict(const Meter *meter, uint64_t bytes);
/* Keeps the bandwidth, but lets the next reads outweigh those that it was measured from. */
void meter_doubt(Meter *meter);
/* Widens the window by those of other devices, which will serve some of its reads. */
void meter_borrow(Meter *meter, uint64_t window);
/* For how long it has had a read in flight. */
uint64_t meter_busy_time(const Meter *meter, uint64_t now);
