/* A process's share of the data files. */
#include "config/resolved.h"

#include "base/api_status.h"
#include "base/file_tree.h"
#include "base/text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct share {
    int part, parts;
};

/* The list and its texts in one allocation. */
static char **pack(const struct strlist *paths, int first, int end)
{
    size_t slots = (size_t)(end - first) + 1;
    size_t size = slots * sizeof(char *);
    for (int i = first; i < end; i++)
        size += strlen(paths->items[i]) + 1;
    char **list = xcalloc(1, size);
    char *text = (char *)(list + slots);
    for (int i = first; i < end; i++) {
        list[i - first] = text;
        text = stpcpy(text, paths->items[i]) + 1;
    }
    return list;
}

static int first_file_of(int part, int parts, int files)
{
    int longer_parts = files % parts;
    return part * (files / parts) + (part < longer_parts ? part : longer_parts);
}

static bool list_share(char ***files, const char *path, struct share share, struct error *error)
{
    if (share.part < 0 || share.part >= share.parts)
        return fail_invalid(error, "there is no part %d of %d; parts count from 0", share.part,
                            share.parts);
    struct arena arena = {0};
    struct strlist all;
    bool ok = file_tree_list(&all, &arena, path, error) &&
              (all.count || fail_invalid(error, "%s has no files", path));
    if (ok)
        *files = pack(&all, first_file_of(share.part, share.parts, all.count),
                      first_file_of(share.part + 1, share.parts, all.count));
    arena_free(&arena);
    return ok;
}

lb_status lb_list_files(const char *path, int part, int parts, char ***files)
{
    struct error error;
    *files = NULL;
    return api_status(list_share(files, path, (struct share){part, parts}, &error), &error);
}

static bool read_variable(const char *name, int min, int max, int *number, struct error *error)
{
    const char *text = getenv(name);
    return (text && text_to_int(text, min, max, number)) ||
           fail_invalid(error, "%s must be from %d to %d, not '%s'", name, min, max,
                        text ? text : "");
}

/* From the environment, since an elastic job has another size after each restart. */
static bool find_own_share(struct share *share, struct error *error)
{
    static const char *const variables[][2] = {{"PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"},
                                               {"RANK", "WORLD_SIZE"}};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        if (!text_is_blank(getenv(variables[i][1])))
            return read_variable(variables[i][1], 1, INT_MAX, &share->parts, error) &&
                   read_variable(variables[i][0], 0, share->parts - 1, &share->part, error);
    return true;
}

static bool is_server(void)
{
    const char *role = getenv("TRAINING_ROLE");
    return role && strcasecmp(role, "PSERVER") == 0;
}

static const char *data_path_of(const struct resolved *file, const char *dataset)
{
    struct arena arena = {0};
    const char *name = arena_printf(&arena, "dataset.%s.data_path", dataset);
    const char *path = json_get_text(file->whole.values, name);
    arena_free(&arena);
    return path;
}

static bool list_own_files(char ***files, const struct resolved *file, const char *dataset,
                           struct error *error)
{
    const char *path = data_path_of(file, dataset);
    if (!*path)
        return fail_invalid(error, "the configuration has no dataset '%s' with a data_path",
                            dataset);
    if (is_server()) {
        *files = xcalloc(1, sizeof **files);
        return true;
    }
    struct share share = {0, 1};
    if (file->splits_data && !find_own_share(&share, error))
        return false;
    struct error cause;
    return list_share(files, path, share, &cause) ||
           fail_invalid(error, "the data_path of dataset '%s': %s", dataset, cause.message);
}

lb_status lb_config_files(const lb_config *config, const char *dataset, char ***files)
{
    struct error error;
    *files = NULL;
    return api_status(list_own_files(files, config->file, dataset, &error), &error);
}
