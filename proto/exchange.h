/* The asking side of the protocol, for the library and for expertctl. */
#pragma once

#include "proto/channel.h"
#include "proto/messages.h"

/* Connects (see address_connect()) and queues the Hello. */
int exchange_begin(Channel *channel, const char *socket_path, bool observer);

/* Sends what is queued and waits for an answer of one kind. A Refusal becomes the failure that it names. */
int exchange_receive(Channel *channel, uint64_t deadline, Wire__ToClient__BodyCase kind,
                     Wire__ToClient **ret);

/* Turns the daemon's errno and cause into a failure here. */
int exchange_failure(uint32_t code, const char *cause);
