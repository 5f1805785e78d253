#pragma once

#include <json-c/json.h>
#include <protobuf-c/protobuf-c.h>

/* An object with a key for each field. A single sub-message's fields go into the same object. */
json_object *json_from_message(const ProtobufCMessage *message);

void json_add_count(json_object *object, const char *key, uint64_t count);
void json_add_text(json_object *object, const char *key, const char *text);
void json_add_real(json_object *object, const char *key, double value);

/* Prints and frees. */
int json_print(json_object *value);
