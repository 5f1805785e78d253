/* The asking side of the protocol, for the library and for expertctl. */
#pragma once

#include "proto/channel.h"
#include "proto/messages.h"

typedef enum { ROLE_CLIENT, ROLE_PASSIVE, ROLE_OBSERVER } PeerRole;

/* Connects (see address_connect()) and queues the Hello. */
int exchange_begin(Channel *channel, const char *socket_path, PeerRole role);
/* Fails with -EPROTONOSUPPORT for a daemon that has outlived an upgrade. */
int exchange_check_version(const Wire__Welcome *welcome);

/* Sends what is queued and waits for an answer of one kind. A Refusal becomes the failure that it names. */
int exchange_receive(Channel *channel, uint64_t deadline, Wire__ToClient__BodyCase kind,
                     Wire__ToClient **ret);

/* Turns the daemon's errno and cause into a failure here. */
int exchange_failure(uint32_t code, const char *cause);
