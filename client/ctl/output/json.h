/* The output of --json. Text is made plain, so the result is always valid UTF-8. A message's keys are the
 * names of its fields, so a field that the protocol gains appears by itself. */
#pragma once

#include <json-c/json.h>
#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

/* Returns an object with a key for each field. The fields of a sub-message that is not repeated go into the
 * same object, unless it is a Pace. */
json_object *json_from_message(const ProtobufCMessage *message);

void json_add_count(json_object *object, const char *key, uint64_t count);
void json_add_bool(json_object *object, const char *key, bool truth);
void json_add_text(json_object *object, const char *key, const char *text);
void json_add_real(json_object *object, const char *key, double value);

/* Prints `value` on standard output, and frees it. */
int json_print(json_object *value);
