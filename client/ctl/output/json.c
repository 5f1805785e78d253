#include "client/ctl/output/json.h"

#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/expertd.pb-c.h"

static json_object *new_plain_string(const char *text) {
    char plain[4096];

    text_copy_plain(plain, sizeof(plain), text);
    return json_object_new_string(plain);
}

static json_object *new_byte_array(const ProtobufCBinaryData *bytes) {
    json_object *array = json_object_new_array();

    for (size_t i = 0; i < bytes->len; i++)
        json_object_array_add(array, json_object_new_int(bytes->data[i]));
    return array;
}

void json_add_count(json_object *object, const char *key, uint64_t count) {
    json_object_object_add(object, key, json_object_new_uint64(count));
}

void json_add_bool(json_object *object, const char *key, bool truth) {
    json_object_object_add(object, key, json_object_new_boolean(truth));
}

void json_add_text(json_object *object, const char *key, const char *text) {
    json_object_object_add(object, key, new_plain_string(text));
}

void json_add_real(json_object *object, const char *key, double value) {
    char text[32];

    snprintf(text, sizeof(text), "%.6g", value);
    json_object_object_add(object, key, json_object_new_double_s(value, text));
}

/* NOLINTBEGIN(misc-no-recursion): no message of the protocol contains its own kind. */

static json_object *element(ProtobufCType type, const void *array, size_t i) {
    switch (type) {
    case PROTOBUF_C_TYPE_UINT32:
        return json_object_new_uint64(((const uint32_t *)array)[i]);
    case PROTOBUF_C_TYPE_UINT64:
        return json_object_new_uint64(((const uint64_t *)array)[i]);
    case PROTOBUF_C_TYPE_BOOL:
        return json_object_new_boolean(((const protobuf_c_boolean *)array)[i]);
    case PROTOBUF_C_TYPE_STRING:
        return new_plain_string(((const char *const *)array)[i]);
    case PROTOBUF_C_TYPE_BYTES:
        return new_byte_array(&((const ProtobufCBinaryData *)array)[i]);
    case PROTOBUF_C_TYPE_MESSAGE:
        return json_from_message(((const ProtobufCMessage *const *)array)[i]);
    default:
        return NULL;
    }
}

static void add_fields(json_object *object, const ProtobufCMessage *message) {
    for (unsigned f = 0; message && f < message->descriptor->n_fields; f++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[f];
        const void *member = (const char *)message + field->offset;

        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            json_object *array = json_object_new_array();

            for (size_t i = 0; i < *(const size_t *)((const char *)message + field->quantifier_offset); i++)
                json_object_array_add(array, element(field->type, *(const void *const *)member, i));
            json_object_object_add(object, field->name, array);
        } else if (field->type == PROTOBUF_C_TYPE_MESSAGE && field->descriptor != &wire__pace__descriptor) {
            add_fields(object, *(const ProtobufCMessage *const *)member);
        } else {
            json_object_object_add(object, field->name, element(field->type, member, 0));
        }
    }
}

json_object *json_from_message(const ProtobufCMessage *message) {
    json_object *object = json_object_new_object();

    add_fields(object, message);
    return object;
}

/* NOLINTEND(misc-no-recursion) */

int json_print(json_object *value) {
    int flags = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *text = value ? json_object_to_json_string_ext(value, flags) : NULL;

    if (text)
        puts(text);
    json_object_put(value);
    return text ? 0 : fail_no_memory();
}
