#include "job/torchrun/torchrun.h"

#include "base/log.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"
#include "job/devices.h"
#include "job/numa.h"
#include "job/torch_variables.h"
#include "job/torchrun/logs.h"
#include "job/torchrun/rendezvous.h"
#include "job/torchrun/store_host.h"

#include <sched.h>
#include <string.h>

/* torchrun wraps such a script in @record, so its exception reaches the error file. */
#define RUN_PATH_PROGRAM                                                                   \
    "import runpy, sys\n"                                                                  \
    "del sys.argv[0]\n"                                                                    \
    "try:\n"                                                                               \
    "    runpy.run_path(sys.argv[0], run_name='__main__')\n"                               \
    "except Exception as error:\n"                                                         \
    "    from torch.distributed.elastic.multiprocessing.errors import get_error_handler\n" \
    "    get_error_handler().record_exception(error)\n"                                    \
    "    raise\n"

struct torchrun_settings {
    struct torchrun_logs logs;
    const char *signals;
    struct strlist own_gpus; /* with --virtual-local-rank, each worker's */
};

static void describe_job(struct plan *plan)
{
    const struct torchrun_settings *settings = plan->spec->dialect_data;
    torch_describe_job(plan, &plan->variables, settings->logs.role);
    torchrun_logs_describe_job(&settings->logs, plan);
    env_set(&plan->variables, "TORCHELASTIC_SIGNALS_TO_HANDLE", settings->signals);
    if (plan->spec->workers > 1 && !env_get(&plan->spec->inherited, "OMP_NUM_THREADS"))
        env_set(&plan->variables, "OMP_NUM_THREADS", "1");
}

static void describe_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct torchrun_settings *settings = plan->spec->dialect_data;
    torchrun_logs_describe_worker(&settings->logs, plan, worker);
    torch_describe_worker(worker);
    if (settings->own_gpus.count > 0) {
        env_set(&worker->variables, "LOCAL_RANK", "0");
        env_set(&worker->variables, "CUDA_VISIBLE_DEVICES",
                settings->own_gpus.items[worker->local_rank]);
    }
}

static void write_files(struct plan *plan)
{
    const struct torchrun_settings *settings = plan->spec->dialect_data;
    torchrun_logs_make_dirs(&settings->logs, plan);
}

static const struct dialect dialect = {"torchrun", describe_job, describe_worker, write_files};

static int usable_cpus(void)
{
    struct bitset cpus = {0};
    sched_getaffinity(0, sizeof cpus, (cpu_set_t *)&cpus);
    return bitset_count(&cpus);
}

static bool read_worker_count(struct job_spec *spec, const struct option_value *count,
                              struct error *error)
{
    bool gpus_only = text_equal(count->text, "gpu");
    bool either = text_equal(count->text, "auto");
    if (gpus_only || either)
        spec->workers = devices_count_for_torch(spec->arena, &spec->inherited);
    if (text_equal(count->text, "cpu") || (either && spec->workers == 0))
        spec->workers = usable_cpus();
    if (gpus_only && spec->workers == 0)
        return fail_invalid(error,
                            "%s gpu: no GPU was found; check the driver and CUDA_VISIBLE_DEVICES",
                            count->source);
    if (text_equal(count->text, "xpu"))
        return fail_invalid(
            error,
            "%s xpu is not supported: Longboat cannot count Intel's devices; give their number",
            count->source);
    if ((spec->workers > 0 && spec->workers <= MAX_WORKERS) ||
        text_to_int(count->text, 1, MAX_WORKERS, &spec->workers))
        return true;
    return option_fail(
        count, error,
        arena_printf(spec->arena, "gpu, cpu, auto or a number from 1 to %d", MAX_WORKERS));
}

static bool read_signals(struct job_spec *spec, const struct option_value *list,
                         struct error *error)
{
    struct strlist names = strlist_split(spec->arena, list->text, ',');
    for (int i = 0; i < names.count; i++) {
        int signal = signal_number(names.items[i]);
        if (!signal_can_stop_a_job(signal))
            return fail_invalid(error, "%s: '%s' is not a signal that can be handled", list->source,
                                names.items[i]);
        bitset_add(&spec->stop_signals, signal);
    }
    return true;
}

static bool read_own_gpus(struct job_spec *spec, struct strlist *gpus, struct error *error)
{
    const char *visible = env_get(&spec->inherited, "CUDA_VISIBLE_DEVICES");
    *gpus = strlist_split(spec->arena, visible, ',');
    if (visible && gpus->count == 0)
        strlist_add(spec->arena, gpus, "");
    if (visible && gpus->count < spec->workers)
        return fail_invalid(error,
                            "--virtual-local-rank needs a GPU for each of the %d workers, and "
                            "CUDA_VISIBLE_DEVICES is '%s'",
                            spec->workers, visible);
    for (int i = 0; !visible && i < spec->workers; i++)
        strlist_add(spec->arena, gpus, arena_printf(spec->arena, "%d", i));
    return true;
}

static bool read_command(struct job_spec *spec, const struct options *options, struct error *error)
{
    static const char *const script_flags[] = {"-u", NULL};
    static const char *const module_flags[] = {"-u", "-m", NULL};
    static const char *const run_path_flags[] = {"-u", "-c", RUN_PATH_PROGRAM, NULL};
    bool module = option(options, "module")->number;
    if (option(options, "run-path")->number)
        return command_with_python(spec, options, (struct python_call){run_path_flags, true},
                                   error);
    if (!option(options, "no-python")->number)
        return command_with_python(
            spec, options, (struct python_call){module ? module_flags : script_flags, !module},
            error);
    if (module)
        return fail_invalid(error, "--module needs Python, so it cannot go with --no-python");
    return command_direct(spec, options, error);
}

/* A command that is not Python most often starts the one on PATH. */
static const char *likeliest_python(const struct job_spec *spec, const struct options *options)
{
    const char *path = spec->command.path;
    if (!option(options, "no-python")->number || (path && text_starts(basename(path), "python")))
        return path;
    return command_find(spec, "python3");
}

static void warn_of_agent_features(const struct env *env)
{
    static const char *const names[] = {"TORCHELASTIC_ENABLE_FILE_TIMER",
                                        "TORCHELASTIC_HEALTH_CHECK_PORT",
                                        "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!text_equal(env_get_or(env, names[i], "0"), "0"))
            log_warning("%s has no effect: Longboat lacks that part of torchrun's agent", names[i]);
}

bool torchrun_read(struct job_spec *spec, struct options *options, struct error *error)
{
    struct torchrun_settings *settings = arena_alloc(spec->arena, 1, sizeof *settings);
    spec->dialect = &dialect;
    spec->dialect_data = settings;
    if (!options_read_variables(options, &spec->inherited, FLAGS_WIN, error))
        return false;
    warn_of_agent_features(&spec->inherited);
    settings->signals = option(options, "signals-to-handle")->text;
    spec->console.show_events = text_equal(option(options, "event-log-handler")->text, "console");
    const char *numa_mode = option(options, "numa-binding")->text;
    if (!read_worker_count(spec, option(options, "nproc-per-node"), error) ||
        !torchrun_read_rendezvous(spec, options, error) ||
        !common_options_read(spec, options, error) ||
        !read_signals(spec, option(options, "signals-to-handle"), error) ||
        !torchrun_logs_read(&settings->logs, spec, options, error) ||
        (option(options, "virtual-local-rank")->number &&
         !read_own_gpus(spec, &settings->own_gpus, error)) ||
        (numa_mode && !numa_bind_workers(spec, numa_mode, error)) ||
        !read_command(spec, options, error))
        return false;
    spec->ports.launcher_hosts_store =
        torchrun_launcher_hosts_store(spec, likeliest_python(spec, options));
    return true;
}
