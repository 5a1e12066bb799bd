#include "job/paddle/common.h"

#include "base/log.h"
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"

#include <limits.h>

enum {
    ELASTIC_RESTARTS = 3
};

static void read_log_level(struct job_spec *spec, const char *level)
{
    spec->console.show_events = text_equal(level, "DEBUG");
    if (text_starts(level, "WARN"))
        log_set_level(LOG_LEVEL_WARNING);
    else if (text_starts_any(level, (const char *const[]){"ERROR", "FATAL", "CRITICAL", NULL}))
        log_set_level(LOG_LEVEL_ERROR);
}

bool paddle_read_common(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *log_dir = option(options, "log_dir");
    if (!*log_dir->text)
        return option_fail(log_dir, error, "a directory");
    spec->log_dir = log_dir->text;
    spec->log_names_collide = true;
    spec->job_id = spec->job_id ? spec->job_id : option(options, "job_id")->text;
    spec->lifecycle.helper_timeout = option(options, "server-timeout")->number;
    spec->paddle->overwrite_logs |= option(options, "log_overwrite")->number;
    read_log_level(spec, option(options, "log_level")->text);
    const struct option_value *level = option(options, "elastic_level");
    bool is_elastic =
        level->source ? level->number >= 1 : option(options, "elastic_timeout")->source != NULL;
    if (is_elastic)
        spec->restarts.max_restarts = ELASTIC_RESTARTS;
    return common_options_read(spec, options, error);
}

bool paddle_reject_other_options(const struct options *options, const char *allowed,
                                 const char *launcher, struct error *error)
{
    struct strlist names = strlist_split(options->arena, allowed, ' ');
    for (int i = 0; i < options->count; i++) {
        const struct option_value *value = &options->values[i];
        bool ok = !option_is_for_this_job(value) || value->group->tier == TIER_LONGBOAT;
        for (int j = 0; j < names.count && !ok; j++)
            ok = option(options, names.items[j]) == value;
        if (!ok)
            return fail_invalid(error, "%s is not an option of %s", value->source, launcher);
    }
    return true;
}

bool paddle_python_command(struct job_spec *spec, const struct options *options,
                           struct error *error)
{
    static const char *const coverage[] = {"-u", "-m", "coverage", "run", "--branch", "-p", NULL};
    bool has_coverage = text_equal(env_get(&spec->inherited, "WITH_COVERAGE"), "ON");
    return command_with_python(spec, options, has_coverage ? coverage : ARGV("-u"), error);
}

static bool fail_unknown_device(struct arena *arena, const struct devices *devices,
                                const struct option_value *chosen, const char *label,
                                struct error *error)
{
    const char *labels = strlist_join(arena, &devices->labels, ",");
    if (devices->listed)
        return fail_invalid(error, "%s names the device '%s', which is not in %s='%s'",
                            chosen->source, label, devices->variable, labels);
    if (devices->labels.count > 0)
        return fail_invalid(error, "%s names the device '%s', but this machine's GPUs are %s",
                            chosen->source, label, labels);
    return fail_invalid(
        error,
        "%s names the device '%s', but no device was found; list them in %s, or use "
        "--nproc_per_node to run on CPUs",
        chosen->source, label, devices->variable);
}

struct strlist paddle_chosen_labels(struct arena *arena, const struct devices *devices,
                                    const struct option_value *chosen)
{
    return text_is_blank(chosen->text) ? devices->labels : strlist_split(arena, chosen->text, ',');
}

bool paddle_select_devices(struct arena *arena, const struct devices *devices,
                           const struct option_value *chosen, struct strlist *positions,
                           struct error *error)
{
    bool all = text_is_blank(chosen->text);
    struct strlist labels = paddle_chosen_labels(arena, devices, chosen);
    for (int i = 0; i < labels.count; i++) {
        int position = all ? i : strlist_find(&devices->labels, labels.items[i]);
        /* Only NVIDIA's devices can be counted here. Paddle numbers the others from 0. */
        bool uncounted = !devices->listed && !text_equal(devices->type, "gpu");
        if (position < 0 && !(uncounted && text_to_int(labels.items[i], 0, INT_MAX, &position)))
            return fail_unknown_device(arena, devices, chosen, labels.items[i], error);
        strlist_add(arena, positions, arena_printf(arena, "%d", position));
    }
    if (positions->count > MAX_WORKERS)
        return fail_invalid(error, "%d devices are more than the limit of %d", positions->count,
                            MAX_WORKERS);
    return true;
}

const char *paddle_device_variable(struct arena *arena, const struct devices *devices)
{
    return arena_printf(arena, "FLAGS_selected_%ss", devices->type);
}

int paddle_worker_index(const struct role_counts *counts, int rank)
{
    int trainers = counts->of[ROLE_TRAINER];
    int servers = counts->of[ROLE_SERVER];
    if (rank < trainers)
        return servers + rank;
    return rank < trainers + servers ? rank - trainers : rank;
}
