/* Helpers for the messages of expertd.proto. */
#pragma once

#include "proto/expertd.pb-c.h"

/* An envelope around `body`, valid to the end of the enclosing block. */
#define TO_DAEMON(CASE, field, body)                                                                         \
    (&(Wire__ToDaemon){.base = PROTOBUF_C_MESSAGE_INIT(&wire__to_daemon__descriptor),                        \
                       .body_case = WIRE__TO_DAEMON__BODY_##CASE,                                            \
                       .field = (body)})

#define TO_CLIENT(CASE, field, body)                                                                         \
    (&(Wire__ToClient){.base = PROTOBUF_C_MESSAGE_INIT(&wire__to_client__descriptor),                        \
                       .body_case = WIRE__TO_CLIENT__BODY_##CASE,                                            \
                       .field = (body)})

/* The bytes of Usage.residence. */
enum { RESIDENCE_ABSENT, RESIDENCE_IN_PART, RESIDENCE_RESIDENT, RESIDENCE_PINNED };
