#include "files.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static bool cannot_read(const char *path, struct problem *problem)
{
    return complain(problem, "cannot read %s: %s", path, strerror(errno));
}

static bool succeeds(lb_status status, struct problem *problem)
{
    return !status || complain(problem, "%s", lb_last_error());
}

static char *first_sample_under(const char *path, struct problem *problem)
{
    char **files;
    char *line = NULL;
    bool ok = succeeds(lb_list_files(path, 0, 1, &files), problem);
    for (size_t i = 0; ok && !line && files[i]; i++) {
        FILE *file = fopen(files[i], "r");
        ok = file || cannot_read(files[i], problem);
        if (file) {
            line = first_sample(file);
            fclose(file);
        }
    }
    if (ok && !line)
        complain(problem, "%s has no samples", path);
    lb_free((void *)files);
    return line;
}

bool find_schema(struct schema *schema, const struct options *options, struct problem *problem)
{
    if (options->sparse_slots)
        return schema_declare(schema, options->sparse_slots, options->dense_slots, problem);
    char *line = first_sample_under(options->train, problem);
    bool ok = line && schema_declare(schema, line, options->dense_slots, problem);
    free(line);
    return ok;
}

bool check_slots_occur(struct schema *schema, const char *path, struct problem *problem)
{
    char **files;
    if (!succeeds(lb_list_files(path, 0, 1, &files), problem))
        return false;
    bool ok = true;
    for (size_t i = 0; ok && files[i] && schema_first_unseen(schema); i++) {
        FILE *file = fopen(files[i], "r");
        if (file)
            schema_mark_seen(schema, file);
        if (!file || ferror(file))
            ok = cannot_read(files[i], problem);
        if (file)
            fclose(file);
    }
    lb_free((void *)files);
    const struct slot *absent = schema_first_unseen(schema);
    if (ok && absent)
        return complain(problem, "slot %s is declared, and no sample of %s has it; is it mistyped?",
                        absent->name, path);
    return ok;
}

static bool load_file(struct dataset *dataset, const struct schema *schema, const char *path,
                      struct share *share, struct problem *problem)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return cannot_read(path, problem);
    bool ok = dataset_read(dataset, schema, file, path, share, problem);
    fclose(file);
    return ok;
}

/* Frees `files`. */
static bool load_files(struct dataset *dataset, const struct schema *schema, char **files,
                       struct share share, struct problem *problem)
{
    bool ok = true;
    for (size_t i = 0; ok && files[i]; i++)
        ok = load_file(dataset, schema, files[i], &share, problem);
    lb_free((void *)files);
    return ok;
}

bool load_share(struct dataset *dataset, const struct schema *schema, const char *path, int worker,
                int workers, struct problem *problem)
{
    char **files;
    if (!succeeds(lb_list_files(path, 0, 1, &files), problem))
        return false;
    int count = 0;
    while (files[count])
        count++;
    if (count < workers)
        return load_files(dataset, schema, files, (struct share){(size_t)worker, (size_t)workers},
                          problem);
    lb_free((void *)files);
    return succeeds(lb_list_files(path, worker, workers, &files), problem) &&
           load_files(dataset, schema, files, (struct share){.stride = 1}, problem);
}

bool load_configured(struct dataset *dataset, const struct schema *schema,
                     const struct options *options, struct problem *problem)
{
    char **files;
    return succeeds(lb_config_files(options->config, options->dataset, &files), problem) &&
           load_files(dataset, schema, files, (struct share){.stride = 1}, problem);
}
