#include "proto/stored.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

#define VERSION 1
/* It holds the counts of MAX_SLICES experts, and keeps a wrong file from filling the memory. */
#define LARGEST_FILE (64 * MIB)
#define LONGEST_LINE 32

const StoredFormat stored_profile = {"profile", &wire__profile__descriptor};
const StoredFormat stored_pins = {"pins", &wire__pins__descriptor};

/* `bytes` is followed by a zero. */
static int unpack(const StoredFormat *format, const char *path, const char *bytes, size_t size,
                  ProtobufCMessage **ret) {
    char start[LONGEST_LINE], *end;
    uint64_t sum;

    snprintf(start, sizeof(start), "expertd-%s ", format->kind);
    if (!text_starts_with(bytes, start))
        return fail(EBADMSG, "%s is not an expertd %s file", path, format->kind);

    unsigned long version = strtoul(bytes + strlen(start), &end, 10);
    if (*end == '\n' && version > VERSION)
        return fail(EPROTONOSUPPORT, "%s is of version %lu, which needs a newer expertd", path, version);

    size_t header = (size_t)(end - bytes) + 1 + sizeof(sum);
    *ret = NULL;
    if (*end == '\n' && version == VERSION && header <= size) {
        memcpy(&sum, end + 1, sizeof(sum));
        if (le64toh(sum) == XXH3_64bits(bytes + header, size - header))
            *ret =
                protobuf_c_message_unpack(format->type, NULL, size - header, (const uint8_t *)bytes + header);
    }
    return *ret ? 0 : fail(EBADMSG, "%s is damaged", path);
}

bool stored_has_heading(char *start) {
    return text_starts_with(start, "expertd-");
}

int stored_read(const StoredFormat *format, const char *path, ProtobufCMessage **ret) {
    char *bytes = NULL;
    size_t size = 0;
    int r = file_starts_like(path, stored_has_heading);

    if (r >= 0)
        r = r ? file_read_whole(path, LARGEST_FILE, &bytes, &size) : -EFBIG;
    if (r == -EFBIG)
        r = fail(EBADMSG, "%s is not an expertd %s file", path, format->kind);
    if (r == 0)
        r = unpack(format, path, bytes, size, ret);
    free(bytes);
    return r;
}

void *stored_pack(const StoredFormat *format, const ProtobufCMessage *message, size_t *ret_size) {
    size_t size = protobuf_c_message_get_packed_size(message);
    char *bytes = malloc(LONGEST_LINE + sizeof(uint64_t) + size);

    if (!bytes)
        return NULL;

    size_t line = (size_t)snprintf(bytes, LONGEST_LINE, "expertd-%s %d\n", format->kind, VERSION);
    uint8_t *payload = (uint8_t *)bytes + line + sizeof(uint64_t);
    protobuf_c_message_pack(message, payload);

    uint64_t sum = htole64(XXH3_64bits(payload, size));
    memcpy(bytes + line, &sum, sizeof(sum));
    *ret_size = line + sizeof(sum) + size;
    return bytes;
}
