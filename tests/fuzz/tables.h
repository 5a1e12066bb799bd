/* What is asked of any table whose description was accepted. */
#pragma once

#include "fuzzing.h"

#include "ps/table/sparse_table.h"

static inline void require_working_rows(const struct table_config *table, struct arena *arena)
{
    struct sparse_table sparse;
    uint64_t key = 1;
    if (table->kind == TABLE_DENSE)
        return;
    float *values = arena_alloc(arena, table_push_width(table), sizeof *values);
    sparse_table_init(&sparse, table, (struct table_limit){0});
    require(sparse_table_make_room(&sparse, &key, 1, &(struct error){0}));
    sparse_table_push(&sparse, &key, 1, values);
    sparse_table_peek(&sparse, &key, 1, values);
    sparse_table_clear(&sparse);
}
