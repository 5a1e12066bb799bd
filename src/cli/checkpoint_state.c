#include "cli/checkpoint_state.h"

#include "base/files.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "ps/checkpoint/save_txn.h"
#include "state/convert/catalog.h"
#include "state/convert/export.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The tensors whose names are the same up to the first dot. */
struct saved_object {
    const char *name;
    int tensors;
    uint64_t bytes;
    bool is_model, is_sharded;
};

struct earlier_save {
    const char *path;
    struct manifest manifest; /* with no `world_size` if it cannot be read */
};

struct state_listing {
    const struct manifest *manifest;
    struct saved_object *objects;
    int object_count;
    struct earlier_save *earlier;
    int earlier_count;
};

static void list_objects(struct state_listing *listing, struct arena *arena,
                         const struct state_catalog *catalog)
{
    json_t *indices = json_object();
    listing->objects = arena_alloc(arena, (size_t)catalog->count, sizeof *listing->objects);
    for (int i = 0; i < catalog->count; i++) {
        const lb_tensor *tensor = &catalog->tensors[i].whole;
        const char *name = arena_strndup(arena, tensor->name, strcspn(tensor->name, "."));
        if (!json_object_get(indices, name)) {
            json_object_set_new(indices, name, json_integer(listing->object_count));
            listing->objects[listing->object_count++].name = name;
        }
        struct saved_object *object = &listing->objects[json_get_int(indices, name)];
        object->tensors++;
        object->bytes += catalog->tensors[i].stored_bytes;
        object->is_model |= (tensor->flags & LB_MODEL) != 0;
        object->is_sharded |= (tensor->flags & LB_SHARDED) != 0;
    }
    json_decref(indices);
}

static json_t *save_to_json(const struct manifest *manifest)
{
    if (!manifest->snapshot.world_size)
        return json_pack("{sn sn sn sn sn}", "number", "time", "origin", "step", "world_size");
    return json_pack("{si sf ss sI si}", "number", manifest->number, "time", manifest->time,
                     "origin", save_origin_name(manifest->origin), "step",
                     (json_int_t)manifest->snapshot.id.step, "world_size",
                     manifest->snapshot.world_size);
}

static void print_listing_json(const struct state_listing *listing)
{
    json_t *objects = json_array();
    json_t *earlier = json_array();
    for (int i = 0; i < listing->object_count; i++) {
        const struct saved_object *object = &listing->objects[i];
        json_array_append_new(
            objects, json_pack("{so si sI sb sb}", "name", json_text(object->name), "tensors",
                               object->tensors, "bytes", (json_int_t)object->bytes, "is_model",
                               object->is_model, "is_sharded", object->is_sharded));
    }
    for (int i = 0; i < listing->earlier_count; i++) {
        json_t *save = save_to_json(&listing->earlier[i].manifest);
        json_object_set_new(save, "path", json_text(listing->earlier[i].path));
        json_array_append_new(earlier, save);
    }
    json_t *json = json_pack("{ss si}", "format", STATE_FORMAT, "version", STATE_MANIFEST_VERSION);
    json_object_update_new(json, save_to_json(listing->manifest));
    json_object_set_new(json, "objects", objects);
    json_object_set_new(json, "earlier", earlier);
    print_json_line(json);
}

static const char *describe_save(struct arena *arena, const struct manifest *manifest)
{
    int ranks = manifest->snapshot.world_size;
    if (!ranks)
        return "it cannot be read";
    return arena_printf(arena, "step %" PRId64 " of %d rank%s, saved at %s%s",
                        manifest->snapshot.id.step, ranks, plural(ranks),
                        manifest_date(manifest, arena),
                        manifest->origin == ORIGIN_EXTRA ? "; a restart does not use it" : "");
}

static void print_listing(const struct state_listing *listing, struct arena *arena,
                          const char *source)
{
    printf("%s: %s\n", source, describe_save(arena, listing->manifest));
    for (int i = 0; i < listing->object_count; i++) {
        const struct saved_object *object = &listing->objects[i];
        printf("  %s: %s%d tensor%s, %s%s\n", text_printable_line(arena, object->name),
               object->is_model ? "a model; " : "", object->tensors, plural(object->tensors),
               format_bytes(arena, (double)object->bytes), object->is_sharded ? ", sharded" : "");
    }
    for (int i = 0; i < listing->earlier_count; i++)
        printf("  earlier: %s: %s\n", listing->earlier[i].path,
               describe_save(arena, &listing->earlier[i].manifest));
    /* Under --state-dir, a script's later training runs have these. */
    struct strlist names = dir_list(arena, source);
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(arena, "%s/%s", source, names.items[i]);
        struct manifest later;
        if (text_starts(names.items[i], "run-") &&
            manifest_read(&later, arena, path, &(struct error){0}) == MANIFEST_GOOD)
            printf("  later run: %s: %s\n", text_printable_line(arena, path),
                   describe_save(arena, &later));
    }
}

bool checkpoint_state_inspect(const struct manifest *manifest, struct arena *arena,
                              const char *source, bool as_json, struct error *error)
{
    struct state_listing listing = {.manifest = manifest};
    struct state_catalog catalog;
    struct strlist kept;
    if (!checkpoint_list_kept(&kept, arena, source, error) ||
        !catalog_read(&catalog, arena, manifest, error))
        return false;
    list_objects(&listing, arena, &catalog);
    for (int i = 0; i < kept.count; i++) {
        struct earlier_save *save = ARRAY_ADD(arena, listing.earlier, listing.earlier_count);
        save->path = kept.items[i];
        manifest_read(&save->manifest, arena, save->path, &(struct error){0});
    }
    if (as_json)
        print_listing_json(&listing);
    else
        print_listing(&listing, arena, source);
    return true;
}

bool checkpoint_state_verify(const struct manifest *manifest, const char *source,
                             struct error *error)
{
    int64_t step = manifest->snapshot.id.step;
    int files = save_file_count(manifest);
    int damaged = 0;
    for (int i = 0; i < files; i++)
        if (!save_file_verify(manifest, i, error))
            damaged += error_report(error) != 0;
    if (damaged)
        return fail(error, ERROR_FAILED,
                    "step %" PRId64 " in %s cannot be restored: damage in %d of its %d files", step,
                    source, damaged, files);
    printf("%s is whole: step %" PRId64 " in %d files\n", source, step, files);
    return true;
}

bool checkpoint_state_export(const struct manifest *manifest, const struct convert_output *output,
                             struct error *error)
{
    struct strlist names;
    if (!output_end(output,
                    state_export(manifest, output->arena, output->temporary_dir, &names, error),
                    error))
        return false;
    for (int i = 0; i < names.count; i++)
        printf("wrote step %" PRId64 " as %s.safetensors and %s.pt\n", manifest->snapshot.id.step,
               names.items[i], names.items[i]);
    return true;
}
