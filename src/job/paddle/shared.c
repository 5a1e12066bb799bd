#include "job/paddle/shared.h"

#include "base/address.h"
#include "base/say.h"
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"
#include "job/torch_variables.h"

enum {
    ELASTIC_RESTARTS = 3
};

static void read_log_level(struct job_spec *spec, const char *level)
{
    spec->console.show_events = text_equal(level, "DEBUG");
    if (text_starts(level, "WARN"))
        say_at_least(SAY_WARNING);
    else if (text_starts_any(level, (const char *const[]){"ERROR", "FATAL", "CRITICAL", NULL}))
        say_at_least(SAY_ERROR);
}

static bool asks_for_elasticity(const struct options *options)
{
    const struct option_value *level = option(options, "elastic_level");
    return level->source ? level->number >= 1 : option(options, "elastic_timeout")->source != NULL;
}

static bool read_port_range(struct job_spec *spec, struct error *error)
{
    const char *text = env_get_or(&spec->inherited, "PORT_RANGE", "35100:64000");
    struct strlist ends = strlist_split(spec->arena, text, ':');
    struct port_range *range = &spec->ports.range;
    if (ends.count != 2 || !text_to_int(ends.items[0], 1, LARGEST_PORT, &range->low) ||
        !text_to_int(ends.items[1], range->low, LARGEST_PORT, &range->high))
        return refuse(error, "PORT_RANGE: expected LOW:HIGH, such as 35100:64000, not '%s'", text);
    return true;
}

static bool check_run_mode(const struct option_value *mode, struct error *error)
{
    if (text_is_blank(mode->text) || text_equal(mode->text, "collective") ||
        text_equal(mode->text, "cpuonly"))
        return true;
    return refuse(error, "%s %s is not supported: this release runs collective jobs only",
                  mode->source, mode->text);
}

bool paddle_read_shared(struct job_spec *spec, struct paddle_settings *settings,
                        const struct options *options, struct error *error)
{
    const struct option_value *log_dir = option(options, "log_dir");
    if (!*log_dir->text)
        return option_refuse(log_dir, error, "a folder");
    spec->log_dir = log_dir->text;
    spec->log_names_collide = true;
    spec->job_id = option(options, "job_id")->text;
    settings->overwrite_logs = option(options, "log_overwrite")->number;
    read_log_level(spec, option(options, "log_level")->text);
    if (!check_run_mode(option(options, "run_mode"), error) || !read_port_range(spec, error) ||
        !common_options_read(spec, options, error))
        return false;
    if (!option(options, "max_restart")->source && asks_for_elasticity(options))
        spec->lifecycle.max_restarts = ELASTIC_RESTARTS;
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
            return refuse(error, "%s is not an option of %s", value->source, launcher);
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
        return refuse(error, "%s names the device '%s', which is not in %s='%s'", chosen->source,
                      label, devices->variable, labels);
    if (devices->labels.count > 0)
        return refuse(error, "%s names the device '%s', but this machine's GPUs are %s",
                      chosen->source, label, labels);
    return refuse(error,
                  "%s names the device '%s', but no device was found; list them in %s, or use "
                  "--nproc_per_node to run on CPUs",
                  chosen->source, label, devices->variable);
}

bool paddle_select_devices(struct arena *arena, const struct devices *devices,
                           const struct option_value *chosen, struct strlist *positions,
                           struct error *error)
{
    bool all = text_is_blank(chosen->text);
    struct strlist labels = all ? devices->labels : strlist_split(arena, chosen->text, ',');
    for (int i = 0; i < labels.count; i++) {
        int position = all ? i : strlist_find(&devices->labels, labels.items[i]);
        /* Only NVIDIA's devices can be counted here. Paddle numbers the others from 0. */
        bool uncounted = !devices->listed && !text_equal(devices->type, "gpu");
        if (position < 0 && !(uncounted && text_to_int(labels.items[i], 0, INT_MAX, &position)))
            return refuse_label(arena, devices, chosen, labels.items[i], error);
        strlist_add(arena, positions, arena_printf(arena, "%d", position));
    }
    if (positions->count > MOST_WORKERS)
        return refuse(error, "%d devices are more than the limit of %d", positions->count,
                      MOST_WORKERS);
    return true;
}

const char *paddle_log_path(struct plan *plan, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *name = arena_vprintf(&plan->arena, format, arguments);
    va_end(arguments);
    return arena_printf(&plan->arena, "%s/%s", plan->folders->logs, name);
}

void paddle_describe_job(struct plan *plan)
{
    env_set_int(&plan->variables, "PADDLE_TRAINERS_NUM", spec_world_size(plan->spec));
    env_set(&plan->variables, "PADDLE_TRAINER_ENDPOINTS",
            strlist_join(&plan->arena, &plan->generation->endpoints, ","));
}

void paddle_describe_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->settings;
    struct env *env = &worker->variables;
    env_set_int(env, "PADDLE_TRAINER_ID", worker->rank);
    env_set(env, "PADDLE_CURRENT_ENDPOINT", plan->generation->endpoints.items[worker->rank]);
    if (settings->selections.count > 0)
        env_set(env, settings->device_variable, settings->selections.items[worker->local_rank]);
    worker->merged = true;
    worker->streams[CHANNEL_STDOUT] = (struct stream_plan){
        .path = paddle_log_path(plan, "workerlog.%d", worker->local_rank),
        .truncate = settings->overwrite_logs && plan->generation->number == 0,
    };
}

void paddle_describe_modern_job(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->settings;
    paddle_describe_job(plan);
    torch_describe_job(plan, "default");
    if (settings->backend)
        env_set(&plan->variables, "PADDLE_DISTRI_BACKEND", settings->backend);
    /* Paddle's launcher imports Paddle, which sets this, and so its workers have always had it. */
    if (!env_get(&plan->spec->inherited, "OMP_NUM_THREADS"))
        env_set(&plan->variables, "OMP_NUM_THREADS", "1");
}

void paddle_describe_modern_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_describe_worker(plan, worker);
    env_set_int(&worker->variables, "PADDLE_RANK_IN_NODE", worker->local_rank);
    worker->streams[CHANNEL_STDOUT].shown = worker->local_rank == 0;
    worker->error_file = arena_printf(&plan->arena, "%s/error.%d.%d.json", plan->folders->own,
                                      plan->generation->number, worker->rank);
    torch_describe_worker(worker);
}
