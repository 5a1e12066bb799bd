#include "job/run_id.h"

#include "base/files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    DIGITS = 16,
    MAX_FILE_BYTES = 100,
};

static const char *path_in(struct arena *arena, const char *dir)
{
    return arena_printf(arena, "%s/run_id", dir);
}

static int64_t read_stored(struct arena *arena, const char *dir)
{
    const char *text = file_read(arena, path_in(arena, dir), MAX_FILE_BYTES);
    if (!text || strspn(text, "0123456789abcdef") != DIGITS)
        return 0;
    return (int64_t)strtoull(text, NULL, 16);
}

void run_id_store(const char *dir, int64_t id)
{
    struct arena arena = {0};
    const char *text = arena_printf(&arena, "%s\n", run_id_format(&arena, id));
    if (read_stored(&arena, dir) != id && dir_make(dir, 0777))
        file_replace(path_in(&arena, dir), text, strlen(text), 0666, FILE_SYNCED);
    arena_free(&arena);
}

int64_t run_id_propose(const struct job_spec *spec)
{
    int64_t stored = spec->checkpoint_dir ? read_stored(spec->arena, spec->checkpoint_dir) : 0;
    /* A scheduler may start all nodes of a submitted job again. */
    if (!stored && spec->submission)
        return (int64_t)XXH3_64bits(spec->submission, strlen(spec->submission));
    return stored;
}

const char *run_id_format(struct arena *arena, int64_t id)
{
    return arena_printf(arena, "%0*" PRIx64, DIGITS, (uint64_t)id);
}
