/* The messages in which a catalog goes to the daemon. */
#pragma once

#include "base/clock.h"
#include "client/lib/catalog.h"
#include "proto/channel.h"

/* How long the daemon may be silent while a client waits. It speaks each second while its reads progress. */
#define ANSWER_TIMEOUT (2 * SECOND)

typedef struct {
    char text[1024];
} MirrorNotice;

int catalog_messages_send(Channel *channel, const expertd_catalog *catalog, unsigned flags,
                          MirrorNotice *notice);
