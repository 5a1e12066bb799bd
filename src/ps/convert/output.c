#include "ps/convert/output.h"

#include "base/files.h"
#include "base/random.h"
#include "ps/checkpoint/restore.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/table/record.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

bool output_begin(struct convert_output *output, struct arena *arena, const char *path,
                  struct error *error)
{
    path = path_absolute(arena, path);
    *output =
        (struct convert_output){.arena = arena,
                                .path = path,
                                .temporary_dir = arena_printf(arena, "%s" UNFINISHED_SUFFIX "%s",
                                                              path, random_letters(arena, 6))};
    struct strlist names;
    bool is_listed = dir_read(&names, arena, path);
    if (is_listed ? names.count > 0 : errno == ENOTDIR)
        return fail_invalid(error, "%s is there already; name a new directory", path);
    if (!is_listed && errno != ENOENT)
        return fail_to_read(path, error);
    if (!dir_make(output->temporary_dir, 0777))
        return fail_to_write(path, error);
    return true;
}

bool output_end(const struct convert_output *output, bool ok, struct error *error)
{
    if (ok && rename(output->temporary_dir, output->path) != 0)
        ok = fail_to_write(output->path, error);
    if (!ok)
        dir_remove(output->temporary_dir);
    return ok;
}

const char *output_dir(const struct convert_output *output, const char *name, struct error *error)
{
    const char *path = arena_printf(output->arena, "%s/%s", output->temporary_dir, name);
    if (dir_make(path, 0777))
        return path;
    fail_to_write(path, error);
    return NULL;
}

size_t saved_record_size(const struct table_config *table)
{
    return table->kind == TABLE_DENSE ? dense_record_floats(table) * sizeof(float)
                                      : record_max_size(table);
}

static bool visit_part(const struct manifest *manifest, const struct saved_table *table,
                       struct partition partition, struct table_visitor visitor,
                       struct error *error)
{
    bool ok;
    if (table->config.kind == TABLE_DENSE) {
        struct dense_table part = {0};
        ok = restore_elements(manifest, table, &table->config, partition, &part, error);
        if (ok && part.size)
            ok = visitor.elements(visitor.context, &part, error);
        dense_table_free(&part);
    } else {
        struct sparse_table sparse;
        sparse_table_init(&sparse, &table->config, (struct table_limit){0});
        ok = restore_rows(manifest, table, partition, &sparse, error);
        if (ok)
            ok = visitor.rows(visitor.context, &sparse, error);
        sparse_table_clear(&sparse);
    }
    return ok;
}

bool saved_table_visit(const struct manifest *manifest, const struct saved_table *table,
                       struct table_visitor visitor, struct error *error)
{
    for (int i = 0; i < table->part_count; i++)
        if (!visit_part(manifest, table, table->parts[i].partition, visitor, error))
            return false;
    return true;
}
