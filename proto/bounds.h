/* What a peer may ask of the daemon. docs/protocol.md lists the same figures. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "base/macros.h"

#define PROTOCOL_VERSION 2

#define MAX_MESSAGE_BYTES (4 * MIB)
#define MAX_NAME_BYTES 256
#define MAX_FILES 4096
#define MAX_MIRRORS 7 /* of one file */
#define MAX_GROUPS 4096
#define MAX_PARTS 16
#define MAX_EXPERTS 65536
#define MAX_SLICES ((size_t)1 << 21)
#define MAX_SLICE_BYTES GIB
#define MAX_TOKENS 65536 /* a larger batch counts as this many */
#define MAX_MODELS_PER_CLIENT 64

/* Either side may find a mirror's problem. The path and the reason fill this in. */
#define MIRROR_NOTICE_START "mirror "
#define MIRROR_NOTICE MIRROR_NOTICE_START "%s is not used: %s"

/* The reason for which the shared daemon has turned a user away fills this in. */
#define OWN_DAEMON_NOTICE_START "using a daemon of your own, "
#define OWN_DAEMON_NOTICE OWN_DAEMON_NOTICE_START "since %s"

/* Whether there is at least one index, and all are distinct and below `limit` (at most MAX_EXPERTS). */
static inline bool indices_are_distinct(const uint32_t *indices, size_t n, uint32_t limit) {
    uint8_t seen[MAX_EXPERTS / 8];

    memset(seen, 0, (limit + 7) / 8);
    for (size_t i = 0; i < n; i++) {
        if (indices[i] >= limit || seen[indices[i] / 8] >> indices[i] % 8 & 1)
            return false;
        seen[indices[i] / 8] |= (uint8_t)(1 << indices[i] % 8);
    }
    return n > 0;
}

static inline bool chances_are_valid(const float *chances, size_t n) {
    for (size_t i = 0; i < n; i++)
        if (!(chances[i] > 0 && chances[i] <= 1))
            return false;
    return true;
}
