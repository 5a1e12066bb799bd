#include "job/torchrun/torchrun.h"

#include "base/address.h"
#include "base/buffer.h"
#include "base/log.h"
#include "base/random.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"
#include "job/devices.h"
#include "job/numa.h"
#include "job/rdzv_options.h"
#include "job/secrets.h"
#include "job/torch_variables.h"
#include "job/torchrun/rendezvous.h"
#include "job/torchrun/store_host.h"

#include <ctype.h>
#include <sched.h>
#include <string.h>

static const struct option_def definitions[] = {
    {"nproc-per-node", .value = "N", .default_text = "1", .variables = "PET_NPROC_PER_NODE",
     .help = "Workers on this node: a number, gpu, cpu, or auto for the GPUs if there are any."},
    {"nnodes", .value = "N", .default_text = "1:1", .variables = "PET_NNODES",
     .help = "The number of nodes, MIN:MAX or a list such as 2,4,8 for an elastic job, or auto for "
             "those of a Slurm step."},
    {"standalone", .kind = OPTION_SWITCH, .variables = "PET_STANDALONE",
     .help = "Run on this node with a free port and a fresh id, whatever the --rdzv options say."},
    {"max-restarts max-restart", .kind = OPTION_INTEGER, .value = "N", .max = MAX_RESTARTS,
     .default_text = "0", .variables = "PET_MAX_RESTARTS",
     .help = "Restart all workers after a failure, up to N times."},
    {"shutdown-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "30",
     .variables = "PET_SHUTDOWN_TIMEOUT TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
     .help = "The time that workers have between a signal to stop and SIGKILL."},
    {"signals-to-handle", .value = "LIST", .default_text = "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
     .variables = "PET_SIGNALS_TO_HANDLE",
     .help = "Signals that are passed on and stop the job. The default four always do."},
    {"module", .letter = 'm', .kind = OPTION_SWITCH, .variables = "PET_MODULE",
     .help = "The script is a module, to be run as by python -m."},
    {"no-python", .kind = OPTION_SWITCH, .variables = "PET_NO_PYTHON",
     .help = "The script is a program, to be run without Python."},
    {"run-path", .kind = OPTION_SWITCH, .variables = "PET_RUN_PATH",
     .help = "Run the script with runpy.run_path, and record its exception in the error file."},
    {"use-env", .kind = OPTION_SWITCH,
     .help =
         "Keeps torch.distributed.launch from passing --local-rank, which torchrun never does."},
    {"role", .value = "NAME", .default_text = "default", .variables = "PET_ROLE",
     .help = "The workers' ROLE_NAME, which also starts the lines of --tee."},
    {"log-dir", .kind = OPTION_PATH, .value = "DIR", .variables = "PET_LOG_DIR",
     .help = "The directory in which each job makes a subdirectory for its logs."},
    {"redirects", .letter = 'r', .value = "STREAMS", .default_text = "0",
     .variables = "PET_REDIRECTS",
     .help = "Send output to log files: 1 for stdout, 2 for stderr, 3 for both, or for each local "
             "rank as in 0:1,1:3."},
    {"tee", .letter = 't', .value = "STREAMS", .default_text = "0", .variables = "PET_TEE",
     .help = "Send output both to log files and to the console, in the form of --redirects."},
    {"log-line-prefix-template", .value = "TEXT",
     .variables = "PET_LOG_LINE_PREFIX_TEMPLATE TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
     .help = "What starts the lines of --tee, with ${role_name}, ${rank}, ${local_rank} and "
             "${hostname} filled in."},
    {"local-ranks-filter", .value = "LIST", .variables = "PET_LOCAL_RANKS_FILTER",
     .help = "Show only these local ranks on the console."},
    {"duplicate-stdout-filters", .value = "LIST", .variables = "PET_DUPLICATE_STDOUT_FILTERS",
     .help = "Copy the lines of --tee that contain one of these texts to filtered_stdout.log. "
             "Two commas stand for one."},
    {"duplicate-stderr-filters", .value = "LIST", .variables = "PET_DUPLICATE_STDERR_FILTERS",
     .help = "The same for standard error and filtered_stderr.log."},
    {"numa-binding", .kind = OPTION_CHOICE, .value = NUMA_MODES,
     .help = "Bind each worker to CPUs near its GPU."},
    {"virtual-local-rank", .kind = OPTION_SWITCH, .variables = "PET_VIRTUAL_LOCAL_RANK",
     .help = "Show each worker only its own GPU, and give it LOCAL_RANK 0."},
    {"master-addr", .value = "HOST", .default_text = "127.0.0.1", .variables = "PET_MASTER_ADDR",
     .help = "The host of a static rendezvous. On one node, the address of rank 0's "
             "store."},
    {"master-port", .kind = OPTION_INTEGER, .value = "PORT", .max = MAX_PORT,
     .variables = "PET_MASTER_PORT",
     .help = "The port on that host: 29500 on several nodes, and on one a fresh port for each "
             "attempt."},
    {"node-rank", .kind = OPTION_INTEGER, .value = "RANK", .max = INT_MAX,
     .variables = "PET_NODE_RANK",
     .help = "This node's rank in a static rendezvous. Otherwise it is assigned one."},
    {"local-addr", .value = "HOST", .variables = "PET_LOCAL_ADDR",
     .help = "This node's address. Otherwise the one that routes to the other nodes."},
    {"rdzv-backend", .kind = OPTION_CHOICE, .value = "static|c10d|etcd|etcd-v2",
     .default_text = "static", .variables = "PET_RDZV_BACKEND",
     .help = "The kind of rendezvous. A job on one node contacts no service."},
    {"rdzv-endpoint", .value = "HOST:PORT", .variables = "PET_RDZV_ENDPOINT",
     .help = "The coordinator's address, or etcd's endpoints."},
    {"rdzv-id", .value = "ID", .default_text = "none", .variables = "PET_RDZV_ID",
     .help = "The job's name, which its nodes must share, and its TORCHELASTIC_RUN_ID."},
    {"rdzv-conf", .value = "KEY=VALUE,...", .variables = "PET_RDZV_CONF",
     .help = "Settings of the rendezvous, such as join_timeout, last_call_timeout and is_host."},
    {"event-log-handler", .kind = OPTION_CHOICE, .value = "null|console", .default_text = "null",
     .variables = "PET_EVENT_LOG_HANDLER", .help = "With console, show the job's events."},
    {"logs-specs", .kind = OPTION_CHOICE, .value = "default",
     .help = "The layout of logs. Python plug-ins cannot be loaded."},
    {"monitor-interval", .kind = OPTION_SECONDS, .value = "SECONDS",
     .variables = "PET_MONITOR_INTERVAL",
     .help = "Not needed: Longboat learns of an exit at once, without polling."},
    {"start-method", .kind = OPTION_CHOICE, .value = "spawn|fork|forkserver",
     .variables = "PET_START_METHOD", .help = "Not needed: each worker is always a new process."},
    {"print-completion", .unsupported = "use 'longboat completion'"},
    {0},
};

static const struct option_group group = {
    .title = "torchrun's options", .options = definitions, .tier = TIER_NATIVE};

const struct option_group *const torchrun_options[] = {
    &group, &common_options, &recovery_options, &rdzv_options, &token_options, NULL};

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
    const char *role;
    const char *signals;
    const char *local_rank_flag; /* that torch.distributed.launch gives the script, or NULL */
    struct strlist worker_gpus;  /* with --virtual-local-rank, one for each worker */

    bool discards_logs;   /* --log-dir /dev/null */
    const char *template; /* of the prefix of --tee */
    const char *run_dir;
    struct bitset redirected[CHANNEL_COUNT];
    struct bitset teed[CHANNEL_COUNT];
    struct bitset shown; /* empty for all */
    struct strlist needles[CHANNEL_COUNT];
};

/* The options for logs */

static void mark_channels(struct bitset ranks[CHANNEL_COUNT], int rank, int mask)
{
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (mask & (1 << channel))
            bitset_add(&ranks[channel], rank);
}

/* Reads "3" for all ranks, or "0:1,1:3" for some. */
static bool read_streams(const struct job_spec *spec, const struct option_value *value,
                         struct bitset ranks[CHANNEL_COUNT], struct error *error)
{
    int mask;
    if (text_to_int(value->text, 0, 3, &mask)) {
        for (int rank = 0; rank < spec->workers; rank++)
            mark_channels(ranks, rank, mask);
        return true;
    }
    struct strlist entries = strlist_split(spec->arena, value->text, ',');
    for (int i = 0; i < entries.count; i++) {
        struct strlist pair = strlist_split(spec->arena, entries.items[i], ':');
        int rank;
        if (pair.count != 2 || !text_to_int(pair.items[0], 0, INT_MAX, &rank) ||
            !text_to_int(pair.items[1], 0, 3, &mask))
            return option_fail(value, error,
                               "0 to 3, or pairs of a local rank and that, such as 0:1,1:3");
        mark_channels(ranks, rank, mask);
    }
    return true;
}

/* Splits at commas, where two stand for a comma in the text. Spaces are kept. */
static struct strlist read_needles(struct arena *arena, const char *list)
{
    struct strlist needles = {0};
    struct buffer needle = {0};
    for (const char *at = list; at && *list; at++) {
        if (*at && (*at != ',' || at[1] == ',')) {
            buffer_append(&needle, at, 1);
            at += *at == ',';
            continue;
        }
        strlist_add(arena, &needles, buffer_finish(&needle, arena));
        if (!*at)
            break;
    }
    return needles;
}

/* The job's id and number of workers must be known. */
static bool read_logs(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct torchrun_settings *settings = spec->torchrun;
    const char *log_dir = option(options, "log-dir")->text;
    settings->discards_logs = text_equal(log_dir, "/dev/null");
    spec->log_dir = settings->discards_logs || text_is_blank(log_dir) ? NULL : log_dir;
    const char *template = option(options, "log-line-prefix-template")->text;
    settings->template = template && *template ? template : "[${role_name}${local_rank}]:";
    settings->run_dir =
        arena_printf(spec->arena, "%s_%s", text_as_file_name(spec->arena, spec->job_id),
                     random_letters(spec->arena, 8));
    settings->needles[CHANNEL_STDOUT] =
        read_needles(spec->arena, option(options, "duplicate-stdout-filters")->text);
    settings->needles[CHANNEL_STDERR] =
        read_needles(spec->arena, option(options, "duplicate-stderr-filters")->text);
    const struct option_value *filter = option(options, "local-ranks-filter");
    if (!bitset_parse(&settings->shown, filter->text, BITSET_SIZE - 1))
        return option_fail(filter, error, "local ranks, such as 0,1,2");
    if (!read_streams(spec, option(options, "redirects"), settings->redirected, error))
        return false;
    return read_streams(spec, option(options, "tee"), settings->teed, error);
}

/* The plan. A worker logs to <run id>_<suffix>/attempt_<n>/<local rank>/ in the log directory. */

static const char *attempt_dir(struct plan *plan)
{
    return arena_printf(&plan->arena, "%s/attempt_%d", plan->attempts_dir,
                        plan->generation->number);
}

static void plan_logs(struct plan *plan)
{
    const struct torchrun_settings *settings = plan->spec->torchrun;
    const struct job_dirs *dirs = plan->dirs;
    plan->attempts_dir =
        dirs->logs ? arena_printf(&plan->arena, "%s/%s", dirs->logs, settings->run_dir) : dirs->own;
    for (int channel = 0; channel < CHANNEL_COUNT && !settings->discards_logs; channel++) {
        if (settings->needles[channel].count == 0)
            continue;
        plan->filters[channel].needles = settings->needles[channel];
        plan->filters[channel].path = arena_printf(&plan->arena, "%s/filtered_%s.log",
                                                   attempt_dir(plan), channel_name(channel));
    }
}

static void plan_job(struct plan *plan)
{
    const struct torchrun_settings *settings = plan->spec->torchrun;
    torch_set_job_env(plan, &plan->variables, settings->role);
    env_set(&plan->variables, "TORCHELASTIC_SIGNALS_TO_HANDLE", settings->signals);
    if (plan->spec->workers > 1 && !env_get(&plan->spec->inherited, "OMP_NUM_THREADS"))
        env_set(&plan->variables, "OMP_NUM_THREADS", "1");
    plan_logs(plan);
}

/* The length of "$name" or "${name}" at `text`, or 0. */
static size_t match_placeholder(const char *text, const char *name)
{
    size_t length = strlen(name);
    if (text[0] != '$')
        return 0;
    if (text[1] == '{')
        return text_starts(text + 2, name) && text[2 + length] == '}' ? length + 3 : 0;
    if (!text_starts(text + 1, name))
        return 0;
    return isalnum((unsigned char)text[1 + length]) || text[1 + length] == '_' ? 0 : length + 1;
}

const char *torchrun_expand_prefix(struct arena *arena, const char *template, const char *role,
                                   const struct worker_plan *worker)
{
    struct buffer prefix = {0};
    for (size_t length; *template; template += length) {
        if ((length = match_placeholder(template, "role_name"))) {
            buffer_add(&prefix, role);
        } else if ((length = match_placeholder(template, "local_rank"))) {
            buffer_printf(&prefix, "%d", worker->local_rank);
        } else if ((length = match_placeholder(template, "rank"))) {
            buffer_printf(&prefix, "%d", worker->rank);
        } else if ((length = match_placeholder(template, "hostname"))) {
            buffer_add(&prefix, host_name(arena));
        } else {
            buffer_append(&prefix, template, 1);
            length = text_starts(template, "$$") ? 2 : 1;
        }
    }
    return buffer_finish(&prefix, arena);
}

/* torchrun also turns $$ into $ in a word that has no placeholder, such as a shell's command. */
static const char *expand_argument(struct arena *arena, const char *word, int local_rank)
{
    if (!strstr(word, "$local_rank") && !strstr(word, "${local_rank}"))
        return word;
    struct buffer expanded = {0};
    for (size_t length; *word; word += length) {
        if ((length = match_placeholder(word, "local_rank"))) {
            buffer_printf(&expanded, "%d", local_rank);
        } else {
            buffer_append(&expanded, word, 1);
            length = text_starts(word, "$$") ? 2 : 1;
        }
    }
    return buffer_finish(&expanded, arena);
}

static void plan_arguments(struct plan *plan, struct worker_plan *worker)
{
    const char *flag = plan->spec->torchrun->local_rank_flag;
    for (int i = plan_first_argument(plan); i < worker->argv.count; i++)
        worker->argv.items[i] =
            expand_argument(&plan->arena, worker->argv.items[i], worker->local_rank);
    if (flag)
        plan_prepend_argument(plan, worker,
                              arena_printf(&plan->arena, "%s=%d", flag, worker->local_rank));
}

static void plan_streams(struct plan *plan, struct worker_plan *worker)
{
    const struct torchrun_settings *settings = plan->spec->torchrun;
    int rank = worker->local_rank;
    const char *dir = arena_printf(&plan->arena, "%s/%d", attempt_dir(plan), rank);
    bool wanted = bitset_count(&settings->shown) == 0 || bitset_has(&settings->shown, rank);
    if (!settings->discards_logs)
        worker->error_file = arena_printf(&plan->arena, "%s/error.json", dir);
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        struct stream_plan *stream = &worker->streams[channel];
        bool teed = !settings->discards_logs && bitset_has(&settings->teed[channel], rank);
        bool redirected =
            !settings->discards_logs && bitset_has(&settings->redirected[channel], rank);
        if (teed || redirected)
            stream->path = arena_printf(&plan->arena, "%s/%s.log", dir, channel_name(channel));
        stream->shown = wanted && (teed || !redirected);
        stream->prefix =
            teed ? torchrun_expand_prefix(&plan->arena, settings->template, settings->role, worker)
                 : NULL;
        stream->filtered = wanted && teed && plan->filters[channel].path;
    }
}

static void plan_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct torchrun_settings *settings = plan->spec->torchrun;
    int rank = worker->local_rank;
    plan_streams(plan, worker);
    plan_arguments(plan, worker);
    torch_set_worker_env(worker);
    if (settings->worker_gpus.count > 0) {
        env_set(&worker->variables, "LOCAL_RANK", "0");
        env_set(&worker->variables, "CUDA_VISIBLE_DEVICES", settings->worker_gpus.items[rank]);
    }
}

static void make_log_dirs(struct plan *plan)
{
    if (plan->spec->torchrun->discards_logs || !plan->write)
        return;
    const char *attempt = attempt_dir(plan);
    bool has_logs = false;
    for (int rank = 0; rank < plan->spec->workers; rank++) {
        plan_make_dir(plan, arena_printf(&plan->arena, "%s/%d", attempt, rank));
        for (int channel = 0; channel < CHANNEL_COUNT; channel++)
            has_logs = has_logs || plan->workers[rank].streams[channel].path;
    }
    if (has_logs && !plan->dirs->logs)
        log_info("logging to %s", attempt);
}

static const struct dialect dialect = {
    .name = "torchrun",
    .plan_job = plan_job,
    .plan_worker = plan_worker,
    .write_files = make_log_dirs,
};

/* With PyTorch's variables, accelerate would make a process group and wrap the model. */
static const struct dialect single_process_dialect = {
    .name = "torchrun",
    .plan_job = plan_logs,
    .plan_worker = plan_streams,
    .write_files = make_log_dirs,
};

/* The other options */

static bool read_worker_count(struct job_spec *spec, const struct option_value *count,
                              struct error *error)
{
    bool gpus_only = text_equal(count->text, "gpu");
    bool either = text_equal(count->text, "auto");
    if (gpus_only || either)
        spec->workers = devices_count_for_torch(spec->arena, &spec->inherited);
    if (text_equal(count->text, "cpu") || (either && spec->workers == 0)) {
        struct bitset cpus = {0};
        sched_getaffinity(0, sizeof cpus, (cpu_set_t *)&cpus);
        spec->workers = bitset_count(&cpus);
    }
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

static bool read_worker_gpus(struct job_spec *spec, struct strlist *gpus, struct error *error)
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

static bool check_module(const struct options *options, struct error *error)
{
    if (option(options, "module")->number && option(options, "no-python")->number &&
        !option(options, "run-path")->number)
        return fail_invalid(error, "--module needs Python, so it cannot go with --no-python");
    return true;
}

static bool read_command(struct job_spec *spec, const struct options *options, struct error *error)
{
    bool is_module = option(options, "module")->number;
    if (option(options, "run-path")->number)
        return command_with_python(spec, options, ARGV("-u", "-c", RUN_PATH_PROGRAM), error);
    if (!option(options, "no-python")->number)
        return command_with_python(spec, options, is_module ? ARGV("-u", "-m") : ARGV("-u"), error);
    return check_module(options, error) && command_direct(spec, options, error);
}

/* A command that is not Python most often starts the one on PATH. */
static const char *guess_python(const struct job_spec *spec, const struct options *options)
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

static bool read_job(struct job_spec *spec, struct options *options, struct error *error)
{
    struct torchrun_settings *settings = arena_alloc(spec->arena, 1, sizeof *settings);
    spec->torchrun = settings;
    warn_of_agent_features(&spec->inherited);
    settings->role = option(options, "role")->text;
    settings->signals = option(options, "signals-to-handle")->text;
    spec->console.show_events = text_equal(option(options, "event-log-handler")->text, "console");
    const char *numa_mode = option(options, "numa-binding")->text;
    if (!read_worker_count(spec, option(options, "nproc-per-node"), error) ||
        !torchrun_read_rendezvous(spec, options, error) ||
        !common_options_read(spec, options, error) ||
        !read_signals(spec, option(options, "signals-to-handle"), error) ||
        !read_logs(spec, options, error))
        return false;
    if (option(options, "virtual-local-rank")->number &&
        !read_worker_gpus(spec, &settings->worker_gpus, error))
        return false;
    if (numa_mode && !numa_bind_workers(spec, numa_mode, error))
        return false;
    return read_command(spec, options, error);
}

bool torchrun_read(struct job_spec *spec, struct options *options, struct error *error)
{
    spec->dialect = &dialect;
    if (!options_read_variables(options, &spec->inherited, FLAGS_WIN, error) ||
        !read_job(spec, options, error))
        return false;
    spec->ports.launcher_hosts_store =
        torchrun_launcher_hosts_store(spec, guess_python(spec, options));
    return true;
}

bool torchrun_check_part(const struct job_spec *spec, const struct options *options,
                         struct error *error)
{
    const struct option_value *workers = option(options, "nproc-per-node");
    struct job_spec any = *spec;
    any.restarts.max_restarts = 1;
    /* The tool may change which devices there are to count. */
    if (!workers->source || text_is_among(workers->text, ARGV("gpu", "cpu", "auto")))
        any.workers = MAX_WORKERS;
    else if (!read_worker_count(&any, workers, error))
        return false;
    return check_module(options, error) &&
           rdzv_read_node_count(&any, option(options, "nnodes"), error) &&
           common_options_read(&any, options, error) &&
           read_signals(&any, option(options, "signals-to-handle"), error);
}

bool torchrun_read_launch(struct job_spec *spec, struct options *options, struct error *error)
{
    if (!torchrun_read(spec, options, error))
        return false;
    if (option(options, "use-env")->number)
        return true;
    if (option(options, "no-python")->number)
        return fail_invalid(error, "--no-python needs --use-env, as in torch.distributed.launch");
    spec->torchrun->local_rank_flag =
        torchrun_has_torch_1(spec, spec->command.path) ? "--local_rank" : "--local-rank";
    return true;
}

bool torchrun_read_single_process(struct job_spec *spec, struct options *options,
                                  struct error *error)
{
    spec->dialect = &single_process_dialect;
    if (!read_job(spec, options, error))
        return false;
    if (spec->workers > 1 || spec->rdzv.max_nodes > 1)
        return fail_invalid(error, "accelerate starts a single process here; ask it for more, with "
                                   "--multi_gpu and --num_processes or in its config file");
    return true;
}
