#include "state/convert/export.h"

#include "base/files.h"
#include "base/text.h"
#include "ps/checkpoint/saved_file.h"
#include "state/convert/catalog.h"
#include "state/convert/torch_file.h"
#include "state/saved_parts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Of the files of a state with no model. */
#define OTHER_TENSORS "state"

struct exported_tensor {
    const char *key;
    lb_tensor tensor;
    uint64_t bytes;
    const char *tied_to;
    int rank; /* from which it is read */
};

/* What goes into one pair of files. */
struct exported_model {
    const char *name;
    struct exported_tensor *tensors;
    int count;
};

struct exporter {
    const struct manifest *manifest;
    struct arena *arena;
    const char *dir;
    struct strlist *names;
    struct error *error;
    struct state_catalog catalog;
    struct saved_parts parts;
    struct snapshot_reader reader;
    int rank; /* that the reader is open for, or -1 */
};

/* Reading */

static void close_reader(struct exporter *exporter)
{
    reader_close(&exporter->reader);
    saved_parts_close(&exporter->parts);
    exporter->rank = -1;
}

static bool read_as_rank(struct exporter *exporter, int rank)
{
    if (exporter->rank == rank)
        return true;
    close_reader(exporter);
    exporter->parts.manifest = exporter->manifest;
    exporter->rank = rank;
    return reader_open(
        &exporter->reader,
        saved_parts_setup(&exporter->parts, rank, exporter->manifest->snapshot.world_size),
        exporter->error);
}

/* Gives it the type and the shape that it has on its rank. */
static bool find_own_shape(struct exporter *exporter, struct exported_tensor *exported)
{
    if (!read_as_rank(exporter, exported->rank))
        return false;
    const lb_saved_state *saved = &exporter->reader.saved;
    for (size_t i = 0; i < saved->tensor_count; i++) {
        struct image_entry entry;
        if (!text_equal(saved->tensors[i].name, exported->tensor.name))
            continue;
        if (!image_entry_init(&entry, &saved->tensors[i], exporter->error))
            return false;
        entry.tensor.name = exported->tensor.name;
        exported->tensor = entry.tensor;
        exported->bytes = entry.bytes;
        break;
    }
    return true;
}

/* Writing */

static int compare_element_sizes(const void *left, const void *right)
{
    const struct exported_tensor *a = left, *b = right;
    return COMPARE(dtype_find(b->tensor.dtype)->size, dtype_find(a->tensor.dtype)->size);
}

static bool write_safetensors_header(struct exporter *exporter, const struct exported_model *model,
                                     FILE *file)
{
    const char *step =
        arena_printf(exporter->arena, "%" PRId64, exporter->manifest->snapshot.id.step);
    /* Transformers refuses a file that names no format. */
    json_t *header = json_pack("{s{ss ss}}", "__metadata__", "format", "pt", "step", step);
    uint64_t at = 0;
    for (int i = 0; i < model->count; i++) {
        const struct exported_tensor *exported = &model->tensors[i];
        const lb_tensor *tensor = &exported->tensor;
        json_object_set_new(header, exported->key,
                            describe_for_safetensors(tensor->dtype, tensor->shape, tensor->dims, at,
                                                     exported->bytes));
        at += exported->bytes;
    }
    bool are_distinct = json_object_size(header) == (size_t)model->count + 1;
    const char *text = json_finish(header, exporter->arena);
    if (!are_distinct)
        return fail_invalid(exporter->error, "two tensors of %s would get the same key",
                            model->name);
    size_t padding = -strlen(text) % sizeof(uint64_t);
    fwrite(&(uint64_t){strlen(text) + padding}, sizeof(uint64_t), 1, file);
    fprintf(file, "%s%*s", text, (int)padding, "");
    return true;
}

/* Tied tensors share a storage in PyTorch's file. The other format has no way to say so. */
static bool write_tensor(struct exporter *exporter, const struct exported_tensor *exported,
                         FILE *safetensors, struct torch_file *torch, json_t *storages)
{
    lb_tensor tensor = exported->tensor;
    tensor.data = malloc(exported->bytes + 1);
    if (!tensor.data)
        return fail(exporter->error, ERROR_FAILED,
                    "there is no memory for the %" PRIu64 " MiB of %s", exported->bytes >> 20,
                    tensor.name);
    bool ok = read_as_rank(exporter, exported->rank) &&
              reader_read(&exporter->reader, &tensor, 1, exporter->error);
    if (ok) {
        const char *id = arena_printf(exporter->arena, "%d %s", exported->rank, exported->tied_to);
        if (!json_object_get(storages, id))
            json_object_set_new(
                storages, id,
                json_integer(torch_file_add_storage(torch, tensor.data, exported->bytes)));
        torch_file_add_tensor(torch, exported->key, &tensor, json_get_int(storages, id));
        fwrite(tensor.data, 1, exported->bytes, safetensors);
    }
    free(tensor.data);
    return ok;
}

static bool write_files(struct exporter *exporter, const struct exported_model *model,
                        FILE *safetensors, FILE *archive)
{
    struct torch_file torch;
    json_t *storages = json_object();
    torch_file_begin(&torch, archive);
    bool ok = write_safetensors_header(exporter, model, safetensors);
    for (int i = 0; ok && i < model->count && !ferror(safetensors) && !ferror(archive); i++)
        ok = write_tensor(exporter, &model->tensors[i], safetensors, &torch, storages);
    torch_file_finish(&torch);
    json_decref(storages);
    return ok;
}

static bool close_file(FILE *file, const char *path, bool ok, struct error *error)
{
    bool is_written = file && !ferror(file);
    if (file && fclose(file) != 0)
        is_written = false;
    return ok && (is_written || fail_to_write(path, error));
}

static const char *unused_file_name(struct exporter *exporter, const char *model)
{
    const char *wanted = text_as_file_name(exporter->arena, model);
    const char *name = wanted;
    for (int number = 2; strlist_find(exporter->names, name) >= 0; number++)
        name = arena_printf(exporter->arena, "%s-%d", wanted, number);
    strlist_add(exporter->arena, exporter->names, name);
    return name;
}

static bool write_model(struct exporter *exporter, struct exported_model *model)
{
    struct arena *arena = exporter->arena;
    const char *name = unused_file_name(exporter, model->name);
    const char *safetensors_path = arena_printf(arena, "%s/%s.safetensors", exporter->dir, name);
    const char *archive_path = arena_printf(arena, "%s/%s.pt", exporter->dir, name);
    /* With the widest first, each is aligned. */
    array_sort(model->tensors, model->count, sizeof *model->tensors, compare_element_sizes);
    FILE *safetensors = fopen(safetensors_path, "we");
    FILE *archive = fopen(archive_path, "we");
    bool ok = !safetensors || !archive || write_files(exporter, model, safetensors, archive);
    ok = close_file(safetensors, safetensors_path, ok, exporter->error);
    return close_file(archive, archive_path, ok, exporter->error);
}

/* Choosing the tensors */

static bool add_tensor(struct exporter *exporter, struct exported_model *model, const char *key,
                       const struct catalog_tensor *tensor, int rank)
{
    struct exported_tensor *exported = ARRAY_ADD(exporter->arena, model->tensors, model->count);
    *exported = (struct exported_tensor){.key = key,
                                         .tensor = tensor->whole,
                                         .bytes = tensor->bytes,
                                         .tied_to = tensor->tied_to,
                                         .rank = rank};
    return !tensor->differs || find_own_shape(exporter, exported);
}

static bool is_on_rank(const struct catalog_tensor *tensor, int rank)
{
    for (int i = 0; i < tensor->copy_count; i++)
        if (tensor->copies[i].rank == rank)
            return true;
    return false;
}

/* A model in a container, such as "models.critic", has a dot in its name. The Python package's
 * metadata shows where that ends, since it has each tensor as a member `KEY: {"tensor": NAME}`.
 * This maps each such name to what comes before its key. */
/* NOLINTNEXTLINE(misc-no-recursion): the parser limits the depth */
static void find_owners(json_t *node, json_t *owners)
{
    for (void *at = json_object_iter(node); at; at = json_object_iter_next(node, at)) {
        const char *key = json_object_iter_key(at);
        const char *name = json_get_text(json_object_iter_value(at), "tensor");
        size_t length = strlen(name) - strlen(key) - 1;
        if (strlen(name) > strlen(key) && text_ends(name, key) && name[length] == '.')
            json_object_set_new(owners, name, json_stringn(name, length));
        find_owners(json_object_iter_value(at), owners);
    }
    for (size_t i = 0; i < json_array_size(node); i++)
        find_owners(json_array_get(node, i), owners);
}

/* The longest of `known` that it starts with, or else the part before its first dot. */
static const char *model_of(struct arena *arena, const char *name, const struct strlist *known)
{
    size_t length = strcspn(name, ".");
    for (int i = 0; i < known->count; i++) {
        size_t other = strlen(known->items[i]);
        if (other > length && text_starts(name, known->items[i]) && name[other] == '.')
            length = other;
    }
    return arena_strndup(arena, name, length);
}

/* For each tensor of the catalog, its model's name or NULL. The metadata is of one rank, and so may
 * lack some of a model's tensors. */
static const char **assign_models(struct exporter *exporter)
{
    const struct state_catalog *catalog = &exporter->catalog;
    struct arena *arena = exporter->arena;
    const char **models = arena_alloc(arena, (size_t)catalog->count, sizeof *models);
    struct strlist known = {0};
    json_t *owners = json_object();
    json_t *metadata = metadata_parse(exporter->reader.saved.metadata);
    find_owners(metadata, owners);
    for (int i = 0; i < catalog->count; i++) {
        const lb_tensor *tensor = &catalog->tensors[i].whole;
        const char *owner = json_get_text(owners, tensor->name);
        if ((tensor->flags & LB_MODEL) && strlist_find(&known, owner) < 0)
            strlist_add(arena, &known, owner);
    }
    for (int i = 0; i < catalog->count; i++)
        if (catalog->tensors[i].whole.flags & LB_MODEL)
            models[i] = model_of(arena, catalog->tensors[i].whole.name, &known);
    json_decref(metadata);
    json_decref(owners);
    return models;
}

/* As `rank` has it, or with -1 as all ranks have it between them. */
static bool export_model(struct exporter *exporter, const char *const *models, const char *name,
                         int rank)
{
    struct exported_model model = {
        .name = rank < 0 ? name : arena_printf(exporter->arena, "%s.rank-%d", name, rank)};
    for (int i = 0; i < exporter->catalog.count; i++) {
        const struct catalog_tensor *tensor = &exporter->catalog.tensors[i];
        bool is_own = is_on_rank(tensor, rank);
        if (!models[i] || !text_equal(models[i], name) ||
            (rank >= 0 && !is_own && !(tensor->whole.flags & (LB_REPLICATED | LB_SHARDED))))
            continue;
        const char *rest = tensor->whole.name + strlen(name);
        if (!add_tensor(exporter, &model, *rest ? rest + 1 : name, tensor,
                        is_own ? rank : tensor->copies->rank))
            return false;
    }
    return model.count == 0 || write_model(exporter, &model);
}

static bool export_models(struct exporter *exporter, const char *const *models)
{
    struct strlist names = {0}, differing = {0};
    for (int i = 0; i < exporter->catalog.count; i++) {
        if (models[i] && strlist_find(&names, models[i]) < 0)
            strlist_add(exporter->arena, &names, models[i]);
        if (models[i] && exporter->catalog.tensors[i].differs)
            strlist_add(exporter->arena, &differing, models[i]);
    }
    for (int i = 0; i < names.count; i++) {
        bool differs = strlist_find(&differing, names.items[i]) >= 0;
        int end = differs ? exporter->manifest->snapshot.world_size : 0;
        for (int rank = differs ? 0 : -1; rank < end; rank++)
            if (!export_model(exporter, models, names.items[i], rank))
                return false;
    }
    return true;
}

static bool export_other_tensors(struct exporter *exporter)
{
    struct exported_model all = {.name = OTHER_TENSORS};
    /* Rank by rank, so that the reader is seldom opened anew. */
    for (int rank = 0; rank < exporter->manifest->snapshot.world_size; rank++) {
        for (int i = 0; i < exporter->catalog.count; i++) {
            const struct catalog_tensor *tensor = &exporter->catalog.tensors[i];
            const char *key = tensor->whole.name;
            if (tensor->differs ? !is_on_rank(tensor, rank) : tensor->copies->rank != rank)
                continue;
            if (tensor->differs)
                key = arena_printf(exporter->arena, "%s.rank-%d", key, rank);
            if (!add_tensor(exporter, &all, key, tensor, rank))
                return false;
        }
    }
    if (all.count == 0)
        return fail_invalid(exporter->error, "%s has no tensors to export",
                            exporter->manifest->dir);
    return write_model(exporter, &all);
}

bool state_export(const struct manifest *manifest, struct arena *arena, const char *dir,
                  struct strlist *names, struct error *error)
{
    struct exporter exporter = {.manifest = manifest,
                                .arena = arena,
                                .dir = dir,
                                .names = names,
                                .error = error,
                                .rank = -1};
    *names = (struct strlist){0};
    file_limit_raise(); /* a sharded tensor needs every rank's file */
    bool ok = catalog_read(&exporter.catalog, arena, manifest, error) &&
              read_as_rank(&exporter, 0) && export_models(&exporter, assign_models(&exporter)) &&
              (names->count > 0 || export_other_tensors(&exporter));
    close_reader(&exporter);
    return ok;
}
