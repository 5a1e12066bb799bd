/* Helpers over jansson. */
#pragma once

#include "base/strlist.h"

#include <jansson.h>

/* A JSON string of any bytes, with those that are not UTF-8 replaced; null for NULL. */
json_t *json_text(const char *text);
/* An array of those. */
json_t *json_texts(const struct strlist *texts);

/* Frees `json`, and returns it as text on one line; empty for NULL. */
const char *json_finish(json_t *json, struct arena *arena);

/* For JSON in which anything may be missing, such as another program's output. To check it, and
 * name the member at fault, use fields.h. */

/* A member's value, or "" and 0 when it is missing or has another type. */
const char *json_get_text(const json_t *object, const char *key);
int json_get_int(const json_t *object, const char *key);
/* Copies of the strings in a member that is an array. */
struct strlist json_get_texts(struct arena *arena, const json_t *object, const char *key);
