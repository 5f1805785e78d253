/* The messages in which a catalog goes to the daemon, each a CatalogPiece.
 *
 * First come the files' descriptors, each followed by those of its mirrors. Then come the groups and the
 * extents, and last a message that says who can open the model and how the client will use it. */
#pragma once

#include "base/clock.h"
#include "client/lib/catalog.h"
#include "proto/channel.h"

/* How long the daemon may be silent while a client waits. It speaks each second while its reads progress. */
#define ANSWER_TIMEOUT (2 * SECOND)

typedef struct {
    char text[1024]; /* The first problem with a mirror, or empty. No such problem is a failure. */
} MirrorNotice;

/* `flags` are expertd_connect()'s. The answer is the caller's to await. */
int catalog_messages_send(Channel *channel, const expertd_catalog *catalog, unsigned flags,
                          MirrorNotice *notice);
