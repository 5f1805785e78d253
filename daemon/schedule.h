/* Decides, after each event, what the disk and the arena do next. Demand reads come first. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct Server Server;

typedef struct {
    uint64_t blocked_since; /* compaction, by a read; 0 if it is not */
    uint64_t demand_at;     /* the last time that a demand read was under way */
} Schedule;

/* Returns the time by which it wants to be called again; UINT64_MAX for the next event. */
uint64_t schedule_work(Server *server);
/* Whether the arena still takes more than its budget. */
bool schedule_is_shrinking(const Server *server);
