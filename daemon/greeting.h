/* Answers a Hello, with the arena if the peer needs it and may have it. */
#pragma once

#include "daemon/peer.h"

int greeting_begin(Peer *peer);
