/* A parser of protocol buffers' text format. It checks the text against a schema, and returns JSON.
 *
 * No message repeats a string's value, since one may be a password. */
#pragma once

#include "base/error.h"

#include <jansson.h>

enum {
    MAX_PROTOTEXT_BYTES = 16 * 1024 * 1024
};

enum proto_type {
    PROTO_STRING,
    PROTO_INTEGER,
    PROTO_UNSIGNED,
    PROTO_REAL,
    PROTO_BOOLEAN,
    PROTO_ENUM, /* read as its number */
    PROTO_MESSAGE,
};

/* A message is an array of these, which ends with a zeroed one. It may not contain itself. */
struct proto_field {
    const char *names; /* of fields that are alike, separated by spaces */
    enum proto_type type;
    bool repeated;
    const struct proto_field *message;
    const char *values; /* an enum's, separated by spaces and numbered from 0 */
};

/* A message becomes an object, and a repeated field an array. A field that is given again is
 * merged, or for a scalar replaced. `source` names the text in errors. Returns NULL on one. */
json_t *prototext_parse(const struct proto_field *schema, const char *source, const char *text,
                        size_t length, struct error *error);

/* Where a field was last given, or else where its message begins. */
int prototext_line(const json_t *message, const char *field);

/* A real field's value. JSON has no infinity, so this is the way to read one. */
double prototext_real(const json_t *value, double fallback);
