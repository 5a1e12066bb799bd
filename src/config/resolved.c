#include "config/resolved.h"

#include "base/api_status.h"
#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    VERSION = 1,
    MAX_MIB = 64,
};

#define NOT_RESOLVED "%s is not a configuration that `longboat submit` has resolved: "

static bool check_version(const json_t *json, const char *path, struct error *error)
{
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    if (version < 1)
        return fail_invalid(error, NOT_RESOLVED "it has no version", path);
    return version <= VERSION ||
           fail_invalid(error,
                        "%s has version %lld, and the library of Longboat " LONGBOAT_VERSION
                        " reads version %d; give this program the Longboat that submitted the job",
                        path, (long long)version, VERSION);
}

static struct lb_config section_of(struct resolved *file, const json_t *values, const char *kind)
{
    const char *name = json_get_text(values, "name");
    return (struct lb_config){values, arena_printf(&file->arena, "%s.%s.", kind, name), file};
}

/* Members that are not known here are passed over, so that a version can gain some. */
static bool find_sections(struct resolved *file, const char *path, struct error *error)
{
    const json_t *values = json_object_get(file->json, "values");
    const json_t *runner = json_object_get(file->json, "runner");
    const json_t *phases = json_object_get(file->json, "phases");
    const json_t *splits_data = json_object_get(file->json, "splits_data");
    if (!json_is_object(values) || !json_is_object(runner) || !json_is_array(phases) ||
        !json_is_boolean(splits_data))
        return fail_invalid(error, NOT_RESOLVED "it needs values, runner, phases and splits_data",
                            path);
    file->whole = (struct lb_config){values, "", file};
    file->runner = section_of(file, runner, "runner");
    file->splits_data = json_is_true(splits_data);
    file->phase_count = json_array_size(phases);
    file->phases = arena_alloc(&file->arena, file->phase_count, sizeof *file->phases);
    for (size_t i = 0; i < file->phase_count; i++) {
        if (!json_is_object(json_array_get(phases, i)))
            return fail_invalid(error, NOT_RESOLVED "phase %zu is no object", path, i);
        file->phases[i] = section_of(file, json_array_get(phases, i), "phase");
    }
    return true;
}

static void resolved_free(struct resolved *file)
{
    json_decref(file->json);
    arena_free(&file->arena);
    free(file);
}

bool resolved_parse(lb_config **config, const char *text, const char *path, struct error *error)
{
    json_error_t problem;
    json_t *json = json_loads(
        text + (text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0), 0, &problem);
    if (!json)
        return fail_invalid(error, NOT_RESOLVED "line %d is not JSON", path, problem.line);
    struct resolved *file = xcalloc(1, sizeof *file);
    file->json = json;
    if (!check_version(json, path, error) || !find_sections(file, path, error)) {
        resolved_free(file);
        return false;
    }
    *config = &file->whole;
    return true;
}

static bool read_resolved(lb_config **config, const char *path, struct error *error)
{
    if (text_is_blank(path))
        return fail_invalid(error, "LONGBOAT_CONFIG is not set; start this program with "
                                   "`longboat submit -m config.yaml`");
    struct arena arena = {0};
    errno = 0;
    const char *text = file_read(&arena, path, (size_t)MAX_MIB << 20);
    bool ok = text    ? resolved_parse(config, text, path, error)
              : errno ? fail_invalid(error, "cannot read %s: %s", path, strerror(errno))
                      : fail_invalid(error, "%s is not a file of up to %d MiB", path, MAX_MIB);
    arena_free(&arena);
    return ok;
}

lb_status lb_config_open(lb_config **config, const char *path)
{
    struct error error;
    *config = NULL;
    return api_status(read_resolved(config, path ? path : getenv("LONGBOAT_CONFIG"), &error),
                      &error);
}

void lb_config_close(lb_config *config)
{
    if (config)
        resolved_free(config->file);
}

const lb_config *lb_config_runner(const lb_config *config)
{
    return &config->file->runner;
}

const lb_config *lb_config_phase(const lb_config *config, int place)
{
    const struct resolved *file = config->file;
    return place >= 0 && (size_t)place < file->phase_count ? &file->phases[place] : NULL;
}

void lb_free(void *memory)
{
    free(memory);
}
