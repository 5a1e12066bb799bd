#include "files.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static bool cannot_read(const char *path, struct error_text *error)
{
    return set_error(error, "cannot read %s: %s", path, strerror(errno));
}

static bool succeeds(lb_status status, struct error_text *error)
{
    if (status)
        return set_error(error, "%s", lb_last_error());
    return true;
}

static char *first_sample_under(const char *path, struct error_text *error)
{
    char **files;
    char *line = NULL;
    bool ok = succeeds(lb_list_files(path, 0, 1, &files), error);
    for (size_t i = 0; ok && !line && files[i]; i++) {
        FILE *file = fopen(files[i], "r");
        if (!file) {
            ok = cannot_read(files[i], error);
        } else {
            line = first_sample(file);
            fclose(file);
        }
    }
    if (ok && !line)
        set_error(error, "%s has no samples", path);
    lb_free((void *)files);
    return line;
}

bool find_schema(struct schema *schema, const struct options *options, struct error_text *error)
{
    if (options->sparse_slots)
        return schema_declare(schema, options->sparse_slots, options->dense_slots, error);
    char *line = first_sample_under(options->train, error);
    if (!line)
        return false;
    bool ok = schema_declare(schema, line, options->dense_slots, error);
    free(line);
    return ok;
}

bool check_slots_occur(struct schema *schema, const char *path, struct error_text *error)
{
    char **files;
    if (!succeeds(lb_list_files(path, 0, 1, &files), error))
        return false;
    bool ok = true;
    for (size_t i = 0; ok && files[i] && schema_first_unseen(schema); i++) {
        FILE *file = fopen(files[i], "r");
        if (file)
            schema_mark_seen(schema, file);
        if (!file || ferror(file))
            ok = cannot_read(files[i], error);
        if (file)
            fclose(file);
    }
    lb_free((void *)files);
    const struct slot *absent = schema_first_unseen(schema);
    if (ok && absent)
        return set_error(error, "slot %s is declared, and no sample of %s has it; is it mistyped?",
                         absent->name, path);
    return ok;
}

static bool load_file(struct dataset *dataset, const struct schema *schema, const char *path,
                      struct sample_filter *filter, struct error_text *error)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return cannot_read(path, error);
    bool ok = dataset_read(dataset, schema, file, path, filter, error);
    fclose(file);
    return ok;
}

/* Frees `files`. */
static bool load_files(struct dataset *dataset, const struct schema *schema, char **files,
                       struct sample_filter filter, struct error_text *error)
{
    bool ok = true;
    for (size_t i = 0; ok && files[i]; i++)
        ok = load_file(dataset, schema, files[i], &filter, error);
    lb_free((void *)files);
    return ok;
}

bool load_worker_part(struct dataset *dataset, const struct schema *schema, const char *path,
                      int worker, int workers, struct error_text *error)
{
    char **files;
    if (!succeeds(lb_list_files(path, 0, 1, &files), error))
        return false;
    int count = 0;
    while (files[count])
        count++;
    if (count < workers)
        return load_files(dataset, schema, files,
                          (struct sample_filter){(size_t)worker, (size_t)workers}, error);
    lb_free((void *)files);
    if (!succeeds(lb_list_files(path, worker, workers, &files), error))
        return false;
    return load_files(dataset, schema, files, (struct sample_filter){.stride = 1}, error);
}

bool load_configured(struct dataset *dataset, const struct schema *schema,
                     const struct options *options, struct error_text *error)
{
    char **files;
    if (!succeeds(lb_config_files(options->config, options->dataset, &files), error))
        return false;
    return load_files(dataset, schema, files, (struct sample_filter){.stride = 1}, error);
}
