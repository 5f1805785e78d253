/* A peer's opening of a model, from the first message of its catalog to ModelOpened, and its closing. The
 * peer's other messages are handled while its files are checked, since that may stall for good. */
#pragma once

#include "daemon/peer/peer.h"

/* Handles the peer's message, which is a CatalogPiece. */
int opening_add_message(Peer *peer);

/* Whether the peer has a catalog that has been checked. */
bool opening_is_due(const Peer *peer);
/* Opens that catalog's model, and answers now or through the peer's task. */
int opening_begin(Peer *peer);

int opening_close_model(Peer *peer, const Wire__CloseModel *message);
