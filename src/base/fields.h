/* Typed access to the members of a JSON object or a YAML map, with a sticky error:
 *
 *     struct fields fields = fields_read_json(json, "job.json", arena, error);
 *     field_require(&fields, "name");
 *     field_text(&fields, "name", &job->name);
 *     field_int(&fields, "nodes", &job->nodes, 1, MAX_NODES);
 *     fields_reject_unknown(&fields);
 *     return fields_ok(&fields);
 *
 * A member that is missing, null or invalid leaves its variable unchanged, so set defaults first.
 * The first error is kept. It names the member: by its path in JSON, and by file and line in YAML.
 *
 * JSON types are strict. YAML is typed by people, so there any scalar is text, "4" in quotes is a
 * number too, and a blank scalar counts as missing.
 *
 * The same calls on fields_write_json() write the members instead, so one function can describe a
 * struct in both directions. */
#pragma once

#include "base/clock.h"
#include "base/json.h"
#include "base/value.h"

#include <stdint.h>

struct fields {
    json_t *object;          /* the JSON that is read or written, or NULL */
    const struct value *map; /* the YAML that is read, or NULL */
    bool writing;
    const char *where; /* the JSON object's name in messages */
    struct arena *arena;
    struct error *error;
    struct strlist known; /* the names that have been looked up */
};

/* Both clear `error`. Strings that are read from JSON are copied into `arena`. A `map` that is NULL
 * or a blank scalar reads as an empty one. */
struct fields fields_read_json(json_t *object, const char *where, struct arena *arena,
                               struct error *error);
struct fields fields_read_yaml(const struct value *map, struct arena *arena, struct error *error);
/* The caller owns the new `object`. */
struct fields fields_write_json(void);

static inline bool fields_ok(const struct fields *fields)
{
    return fields->writing || fields->error->kind == ERROR_NONE;
}

/* Scalars. */

void field_bool(struct fields *fields, const char *name, bool *value);
void field_int(struct fields *fields, const char *name, int *value, int min, int max);
void field_int64(struct fields *fields, const char *name, int64_t *value, int64_t min, int64_t max);
/* `max` is at most INT64_MAX. */
void field_uint64(struct fields *fields, const char *name, uint64_t *value, uint64_t max);
/* As 16 hexadecimal digits, since few JSON readers keep 64 bits. */
void field_hex64(struct fields *fields, const char *name, uint64_t *value);
void field_double(struct fields *fields, const char *name, double *value);
void field_float(struct fields *fields, const char *name, float *value);
/* A number of seconds, or text with units such as "10m". */
void field_duration(struct fields *fields, const char *name, millis *value);
/* NULL is not written. */
void field_text(struct fields *fields, const char *name, const char **value);
/* Returns the index of the member among `choices`, ignoring case, or else `value`. */
int field_choice(struct fields *fields, const char *name, int value, const char *const *choices,
                 int count);

/* Containers. Nested fields share the error of their parent. */

/* A list of strings, which are appended to `list`. */
void field_strings(struct fields *fields, const char *name, struct strlist *list);
/* A nested object. A missing one reads as empty. */
struct fields field_object(struct fields *fields, const char *name);
/* Returns the length of a list of objects. When writing, starts the list and returns `length`. */
int field_list(struct fields *fields, const char *name, int length, int max_length);
/* The object at `index` of that list. When writing, appends a new one. */
struct fields field_item(struct fields *fields, const char *name, size_t index);

/* Checks, and values of other types. The first four make `name` a known one. */

/* False when writing. */
bool field_has(struct fields *fields, const char *name);
void field_require(struct fields *fields, const char *name);
/* The member as it is, or NULL if it is missing. */
json_t *field_json(struct fields *fields, const char *name);
const struct value *field_yaml(struct fields *fields, const char *name);
/* Records that the member is not `expected`, such as "a directory". */
void field_fail(struct fields *fields, const char *name, const char *expected);

/* Fails on a member that has not been looked up, and suggests the closest name that has. */
void fields_reject_unknown(struct fields *fields);
/* The known name that is closest to `name`, or NULL if none is close. */
const char *fields_suggest(const struct fields *fields, const char *name);
