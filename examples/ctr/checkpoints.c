#include "checkpoints.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool leads_outside(const char *path)
{
    return path && (*path == '/' || strstr(path, ".."));
}

const char *checkpoint_root(const struct options *options)
{
    return leads_outside(options->init) || leads_outside(options->checkpoints) ? "/" : ".";
}

struct path_text {
    char path[2 * PATH_MAX];
};

static struct path_text from_root(const struct options *options, const char *path, const char *tail)
{
    char dir[PATH_MAX];
    bool needs_dir = *path != '/' && *checkpoint_root(options) == '/' && getcwd(dir, sizeof dir);
    struct path_text full;
    snprintf(full.path, sizeof full.path, "%s%s%s%s", needs_dir ? dir : "", needs_dir ? "/" : "",
             path, tail);
    return full;
}

lb_status checkpoint_load(lb_fleet *fleet, const struct options *options, const char *path)
{
    struct path_text full = from_root(options, path, "");
    return lb_load(fleet, full.path, LB_ALL_TABLES, 0);
}

struct metadata {
    char text[48];
};

static struct metadata metadata_of(size_t epochs_done)
{
    struct metadata metadata;
    snprintf(metadata.text, sizeof metadata.text, "{\"epochs_done\": %zu}", epochs_done);
    return metadata;
}

lb_status checkpoint_resume(lb_fleet *fleet, const struct options *options, size_t *epochs_done)
{
    const char *path;
    const char *metadata;
    char init[PATH_MAX];
    bool is_own = lb_resumed(fleet, &path, &metadata);
    if (is_own && options->init)
        is_own = realpath(options->init, init) && strncmp(init, path, strlen(path)) != 0;
    *epochs_done = is_own ? strtoul(metadata + strcspn(metadata, "0123456789"), NULL, 10) : 0;
    return is_own || !options->init ? LB_OK : checkpoint_load(fleet, options, options->init);
}

lb_status checkpoint_at_end(lb_fleet *fleet, const struct options *options)
{
    return lb_save_with_metadata(fleet, options->save, LB_ALL_TABLES, LB_SAVE_CHECKPOINT, 0,
                                 metadata_of(options->epochs).text);
}

lb_status checkpoint_after_epoch(lb_fleet *fleet, const struct options *options, size_t epochs_done)
{
    int64_t interval = options->checkpoint_interval;
    bool is_due =
        epochs_done == options->epochs || (interval > 0 && epochs_done % (size_t)interval == 0);
    if (!options->checkpoints || !is_due)
        return LB_OK;
    char epoch[24];
    snprintf(epoch, sizeof epoch, "/%zu", epochs_done - 1);
    struct path_text full = from_root(options, options->checkpoints, epoch);
    return lb_save_together_with_metadata(fleet, full.path, LB_ALL_TABLES, LB_SAVE_CHECKPOINT, 0,
                                          metadata_of(epochs_done).text);
}

lb_status checkpoints_find(const char *path, char ***found)
{
    lb_status status = lb_list_files(path, 0, 1, found);
    if (status)
        return status;
    char **kept = *found;
    for (char **file = *found; *file; file++) {
        char *name = strrchr(*file, '/');
        if (name && strcmp(name, "/manifest.json") == 0) {
            *name = '\0';
            *kept++ = *file;
        }
    }
    *kept = NULL;
    return LB_OK;
}
