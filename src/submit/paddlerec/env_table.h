/* The two-column tables of variables that PaddleRec prints, drawn the same way. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>
#include <stdio.h>

#define MASK "***"

/* A table with only an arena and a title is empty. */
struct env_table {
    struct arena *arena;
    const char *title;
    struct strlist names, values;
};

/* `text`, masked where `name` or the text itself suggests a secret. */
const char *env_table_masked(struct arena *arena, const char *name, const char *text, bool is_list);

/* A name that is there already keeps its row. Mask secrets first. */
void env_table_set(struct env_table *table, const char *name, const char *value);
void env_table_print(const struct env_table *table, FILE *stream);
