#include "ps/convert/output.h"

#include "base/files.h"
#include "base/random.h"
#include "ps/checkpoint/files.h"
#include "ps/checkpoint/restore.h"
#include "ps/table/record.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

bool output_begin(struct output *output, struct arena *arena, const char *path, struct error *error)
{
    path = path_absolute(arena, path);
    *output = (struct output){
        arena, path,
        arena_printf(arena, "%s" UNFINISHED_SUFFIX "%s", path, random_letters(arena, 6))};
    struct strlist names;
    bool is_listed = dir_read(&names, arena, path);
    if (is_listed ? names.count > 0 : errno == ENOTDIR)
        return fail_invalid(error, "%s is there already; name a new directory", path);
    if (!is_listed && errno != ENOENT)
        return fail_to_read(path, error);
    return dir_make(output->draft, 0777) || fail_to_write(path, error);
}

bool output_end(const struct output *output, bool ok, struct error *error)
{
    if (ok && (rename(output->draft, output->path) == 0 || fail_to_write(output->path, error)))
        return true;
    dir_remove(output->draft);
    return false;
}

const char *output_dir(const struct output *output, const char *name, struct error *error)
{
    const char *path = arena_printf(output->arena, "%s/%s", output->draft, name);
    return dir_make(path, 0777) || fail_to_write(path, error) ? path : NULL;
}

size_t saved_record_size(const struct table_config *table)
{
    return table->kind == TABLE_DENSE ? dense_record_floats(table) * sizeof(float)
                                      : record_largest_size(table);
}

static bool visit_part(const struct manifest *manifest, const struct saved_table *table,
                       struct share share, struct table_visitor visitor, struct error *error)
{
    bool ok;
    if (table->config.kind == TABLE_DENSE) {
        struct dense_part part = {0};
        ok = restore_elements(manifest, table, &table->config, share, &part, error) &&
             (!part.size || visitor.elements(visitor.context, &part, error));
        dense_free(&part);
    } else {
        struct shard shard;
        shard_init(&shard, &table->config, (struct shard_limit){0});
        ok = restore_rows(manifest, table, share, &shard, error) &&
             visitor.rows(visitor.context, &shard, error);
        shard_clear(&shard);
    }
    return ok;
}

bool saved_table_visit(const struct manifest *manifest, const struct saved_table *table,
                       struct table_visitor visitor, struct error *error)
{
    for (int i = 0; i < table->part_count; i++)
        if (!visit_part(manifest, table, table->parts[i].share, visitor, error))
            return false;
    return true;
}
