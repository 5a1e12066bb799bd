#include "job/paddle/shared.h"

#include "base/address.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"

#include <string.h>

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

static bool asks_for_elasticity(const struct options *options)
{
    const struct option_value *level = option(options, "elastic_level");
    return level->source ? level->number >= 1 : option(options, "elastic_timeout")->source != NULL;
}

bool paddle_read_port_range(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    const char *text = env_get_or(&spec->inherited, "PORT_RANGE", "35100:64000");
    struct port_range *range = &spec->ports.range;
    if (!strchr(text, ':') || !range_parse(text, ':', 1, MAX_PORT, &range->low, &range->high))
        return fail_invalid(error, "PORT_RANGE: expected LOW:HIGH, such as 35100:64000, not '%s'",
                            text);
    return rdzv_read_port_range(spec, options, error);
}

bool paddle_read_shared(struct job_spec *spec, struct paddle_settings *settings,
                        const struct options *options, struct error *error)
{
    const struct option_value *log_dir = option(options, "log_dir");
    if (!*log_dir->text)
        return option_fail(log_dir, error, "a directory");
    spec->log_dir = log_dir->text;
    spec->log_names_collide = true;
    spec->job_id = spec->job_id ? spec->job_id : option(options, "job_id")->text;
    spec->lifecycle.helper_timeout = option(options, "server-timeout")->number;
    settings->overwrite_logs = option(options, "log_overwrite")->number;
    read_log_level(spec, option(options, "log_level")->text);
    if (!common_options_read(spec, options, error))
        return false;
    if (!option(options, "max_restart")->source && asks_for_elasticity(options))
        spec->restarts.max_restarts = ELASTIC_RESTARTS;
    return true;
}

bool paddle_refuse_others(const struct options *options, const char *const *known,
                          const char *launcher, struct error *error)
{
    for (int i = 0; i < options->count; i++) {
        const struct option_value *value = &options->values[i];
        bool allowed = !value->source || value->group->tier == TIER_LONGBOAT;
        for (const char *const *name = known; *name && !allowed; name++)
            allowed = option(options, *name) == value;
        if (!allowed)
            return fail_invalid(error, "%s is not an option of %s", value->source, launcher);
    }
    return true;
}

bool paddle_python_command(struct job_spec *spec, const struct options *options,
                           struct error *error)
{
    static const char *const plain[] = {"-u", NULL};
    static const char *const covered[] = {"-u", "-m", "coverage", "run", "--branch", "-p", NULL};
    bool coverage = text_equal(env_get(&spec->inherited, "WITH_COVERAGE"), "ON");
    struct python_call call = {.flags = coverage ? covered : plain, .script_is_file = true};
    return command_with_python(spec, options, call, error);
}

static bool refuse_label(struct arena *arena, const struct devices *devices,
                         const struct option_value *chosen, const char *label, struct error *error)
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
            return refuse_label(arena, devices, chosen, labels.items[i], error);
        strlist_add(arena, positions, arena_printf(arena, "%d", position));
    }
    if (positions->count > MAX_WORKERS)
        return fail_invalid(error, "%d devices are more than the limit of %d", positions->count,
                            MAX_WORKERS);
    return true;
}

const struct option_value *paddle_chosen_devices(const struct options *options)
{
    static const char *const names[] = {"selected_gpus", "selected_xpus"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (option(options, names[i])->source)
            return option(options, names[i]);
    return option(options, "devices");
}

const char *paddle_device_variable(struct arena *arena, const struct devices *devices)
{
    return arena_printf(arena, "FLAGS_selected_%ss", devices->type);
}

void paddle_choose_logged_gpus(struct job_spec *spec, const struct devices *devices,
                               const struct options *options)
{
    if (option(options, "enable_gpu_log")->number)
        spec->gpu_log = paddle_chosen_labels(spec->arena, devices, option(options, "devices"));
}

int paddle_position(const struct role_counts *counts, int rank)
{
    int trainers = counts->of[ROLE_TRAINER];
    int servers = counts->of[ROLE_SERVER];
    if (rank < trainers)
        return servers + rank;
    return rank < trainers + servers ? rank - trainers : rank;
}
