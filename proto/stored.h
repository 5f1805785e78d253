/* Files that outlive a daemon. Each is the line "expertd-KIND VERSION", then the XXH3 of the rest in 8
 * little-endian bytes, then a message of expertd.proto. These calls may stall. */
#pragma once

#include <stdbool.h>

#include "proto/expertd.pb-c.h"

typedef struct {
    const char *kind; /* also the file's extension in a state directory */
    const ProtobufCMessageDescriptor *type;
} StoredFormat;

extern const StoredFormat stored_profile, stored_pins;

/* -ENOENT if there is no file, -EBADMSG if it is damaged, -EPROTONOSUPPORT if it is of a later version. */
int stored_read(const StoredFormat *format, const char *path, ProtobufCMessage **ret);

/* The file's bytes, for free(). NULL when out of memory. */
void *stored_pack(const StoredFormat *format, const ProtobufCMessage *message, size_t *ret_size);
/* Whether a file that starts so is of some stored format. */
bool stored_has_heading(char *start);
