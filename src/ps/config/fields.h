/* The members of a JSON object as C values. One description of an object serves to read and to
 * write it, so the two cannot drift apart.
 *
 * A member that is missing or null leaves its value alone. The first mistake stays in `error`. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "base/strlist.h"

#include <stdint.h>

struct fields {
    json_t *object;
    bool writing;
    const char *where; /* for messages */
    struct arena *arena;
    struct error *error;
    struct strlist known;
};

/* Clears the error. Texts that are read are copied into the arena. */
struct fields fields_to_read(json_t *object, const char *where, struct arena *arena,
                             struct error *error);
struct fields fields_to_write(void);
/* For an object that is a member, or an item of a list. In writing it is a new one, put in place.
 */
struct fields field_object(struct fields *fields, const char *name);
struct fields field_item(struct fields *fields, const char *name, size_t place);
/* In reading, the length of a list. In writing, it starts one and returns `length`. */
int field_list(struct fields *fields, const char *name, int length, int longest);

/* NULL in writing. */
json_t *field_value(struct fields *fields, const char *name);
void field_refuse(struct fields *fields, const char *name, const char *expected);

void field_int(struct fields *fields, const char *name, int *value, int min, int max);
void field_count(struct fields *fields, const char *name, uint64_t *value, uint64_t max);
/* As 16 hexadecimal digits, since few readers of JSON keep 64 bits. */
void field_bits(struct fields *fields, const char *name, uint64_t *value);
void field_double(struct fields *fields, const char *name, double *value);
void field_float(struct fields *fields, const char *name, float *value);
void field_flag(struct fields *fields, const char *name, bool *value);
/* NULL is not written. */
void field_text(struct fields *fields, const char *name, const char **value);
/* Returns the place of the member's word among `words`, in any letter case, or else `value`. */
int field_choice(struct fields *fields, const char *name, int value, const char *const *words,
                 int count);

/* The known name that `name` is most like, or NULL. */
const char *fields_suggest(const struct fields *fields, const char *name);
void fields_refuse_unknown(struct fields *fields);

static inline bool fields_are_good(const struct fields *fields)
{
    return fields->writing || !fields->error->kind;
}
