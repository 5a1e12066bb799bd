#include "state/saved_parts.h"

#include "ps/checkpoint/saved_file.h"

#include <fcntl.h>
#include <unistd.h>

static bool open_saved_part(void *context, struct part_id part, struct image_source *source,
                            struct error *error)
{
    struct saved_parts *parts = context;
    const struct saved_snapshot *snapshot = &parts->manifest->snapshot;
    const struct saved_file *saved =
        &snapshot->files[part.index + (part.kind == PART_RANK ? snapshot->shared_parts : 0)];
    struct image_file *file = arena_alloc(&parts->arena, 1, sizeof *file);
    file->name = arena_printf(&parts->arena, "%s/%s", parts->manifest->dir, saved->name);
    file->fd = open(file->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0)
        return fail_to_read(file->name, error);
    *ARRAY_ADD(&parts->arena, parts->files, parts->count) = file;
    *source = (struct image_source){
        .read = image_read_file, .context = file, .bytes = saved->bytes, .name = file->name};
    return true;
}

struct reader_setup saved_parts_setup(struct saved_parts *parts, int rank, int world_size)
{
    const struct saved_snapshot *snapshot = &parts->manifest->snapshot;
    return (struct reader_setup){
        .id = snapshot->id,
        .part_counts = {[PART_SHARED] = snapshot->shared_parts, [PART_RANK] = snapshot->world_size},
        .rank = rank,
        .world_size = world_size,
        .open_part = open_saved_part,
        .context = parts};
}

void saved_parts_close(struct saved_parts *parts)
{
    for (int i = 0; i < parts->count; i++)
        close(parts->files[i]->fd);
    arena_free(&parts->arena);
    *parts = (struct saved_parts){0};
}
