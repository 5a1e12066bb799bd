#include "job/deepspeed/deepspeed.h"

#include "base/log.h"
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"
#include "job/deepspeed/exports.h"
#include "job/deepspeed/nodes.h"
#include "job/numa.h"
#include "job/plan.h"
#include "job/rdzv_options.h"
#include "job/secrets.h"

#include <sched.h>
#include <sys/stat.h>

static const struct option_def definitions[] = {
    {"hostfile", .letter = 'H', .kind = OPTION_PATH, .value = "FILE",
     .default_text = DEFAULT_HOSTFILE,
     .help = "The hosts, in lines such as gpu1 slots=8, or none. Several are started through ssh."},
    {"include", .letter = 'i', .value = "HOSTS",
     .help = "Use only these hosts and slots, such as gpu1@gpu2:0,2 or localhost:0,1."},
    {"exclude", .letter = 'e', .value = "HOSTS", .help = "Use all but these, in the same form."},
    {"num_nodes", .kind = OPTION_INTEGER, .value = "N", .min = -1, .max = MAX_NODES,
     .help = "Use the hostfile's first N hosts."},
    {"num_gpus num_accelerators", .kind = OPTION_INTEGER, .value = "N", .min = -1,
     .max = MAX_WORKERS, .help = "Use the devices 0 to N-1 on each host, with a worker for each."},
    {"master_addr", .value = "HOST", .help = "The first host's address, if there is a hostfile."},
    {"master_port", .kind = OPTION_INTEGER, .value = "PORT", .max = MAX_PORT,
     .help = "The port of rank 0's store, which is otherwise a fresh one for each attempt. With "
             "--no_ssh, the port at which the nodes meet, which is otherwise 29500."},
    {"no_ssh", .kind = OPTION_SWITCH,
     .help = "Start only this node's workers. Run the command on each node, with --node_rank."},
    {"node_rank", .kind = OPTION_INTEGER, .value = "RANK", .min = -1, .max = MAX_NODES,
     .default_text = "-1", .help = "With --no_ssh, this node's position among the hosts."},
    {"module", .kind = OPTION_SWITCH, .help = "The script is a module, to be run as by python -m."},
    {"no_python", .kind = OPTION_SWITCH,
     .help = "The script is a program, to be run without Python."},
    {"no_local_rank", .kind = OPTION_SWITCH, .help = "Do not pass --local_rank=N to the script."},
    {"enable_each_rank_log", .kind = OPTION_PATH, .value = "DIR",
     .help = "Send each rank's output to TIME_rankN.log in this directory."},
    {"bind_cores_to_rank", .kind = OPTION_SWITCH,
     .help = "Give each worker an equal share of the cores, and as many OpenMP threads."},
    {"bind_core_list", .value = "LIST", .help = "The cores to share out, such as 0-27,32-59."},
    {"force_multi", .kind = OPTION_SWITCH, .help = "Start even a single host through ssh."},
    {"ssh_port", .kind = OPTION_INTEGER, .value = "PORT", .min = 1, .max = MAX_PORT,
     .help = "The port of the hosts' sshd."},
    {"venv_script", .kind = OPTION_PATH, .value = "FILE",
     .help = "A script that each host sources after its login."},
    {"launcher", .value = "NAME", .default_text = "pdsh",
     .help = "Only pdsh, for which Longboat uses ssh itself. A job on one node takes any."},
    {"launcher_args", .value = "TEXT", .help = "Only for a job on one node, which needs none."},
    {"no_ssh_check", .kind = OPTION_SWITCH, .help = "Not needed: each host is logged in to once."},
    {"save_pid", .kind = OPTION_SWITCH,
     .help = "Keep the launcher's pid in /tmp/PID.deepspeed while it runs."},
    {"log_level", .kind = OPTION_CHOICE, .value = "debug|info|warning|error|critical",
     .default_text = "info", .help = "Which of the launcher's messages to show."},
    {"quiet", .letter = 'q', .kind = OPTION_SWITCH, .help = "The same as --log_level error."},
    {"autotuning",
     .unsupported = "tune with DeepSpeed's own launcher, and run the configuration that it finds"},
    {0},
};

static const struct option_def older_definitions[] = {
    {"elastic_training min_elastic_nodes max_elastic_nodes",
     .unsupported = "give --nnodes MIN:MAX and --max-restarts"},
    {0},
};

static const struct option_def added_definitions[] = {
    {"max-restarts max-restart", .kind = OPTION_INTEGER, .value = "N", .max = MAX_RESTARTS,
     .default_text = "0", .help = "Restart all workers after a failure, up to N times."},
    {"shutdown-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "30",
     .help = "The time that workers have between a signal to stop and SIGKILL."},
    {"log-dir", .kind = OPTION_PATH, .value = "DIR",
     .help = "Keep the job's events and output there, and not in the state directory."},
    {"nnodes", .value = "N",
     .help = "The number of nodes, MIN:MAX or a list of sizes for an elastic job, or auto for "
             "those of a Slurm step."},
    {"slots", .value = "LIST", .help = "With no hostfile, this node's devices, such as 0,2."},
    {"rdzv-endpoint", .value = "HOST:PORT",
     .help =
         "Where the nodes meet, in place of --master_addr: a coordinator, or etcd://HOST:PORT."},
    {"rdzv-id", .value = "ID", .help = "The job's id there, which its nodes must share."},
    {"local-addr", .value = "HOST",
     .help = "This node's address. Otherwise the one that routes to the other nodes."},
    {0},
};

static const struct option_group group = {
    .title = "DeepSpeed's options", .options = definitions, .tier = TIER_NATIVE};
static const struct option_group older_group = {.options = older_definitions, .tier = TIER_LEGACY};
static const struct option_group added_group = {
    .title = "Options as in torchrun", .options = added_definitions, .tier = TIER_LONGBOAT};

const struct option_group *const deepspeed_options[] = {
    &group,        &older_group,   &added_group, &common_options, &recovery_options,
    &rdzv_options, &token_options, NULL};

struct deepspeed_settings {
    const char *devices;
    bool passes_local_rank;
    char start_time[16]; /* as it starts the names of the ranks' own logs; else empty */
};

/* The plan */

static void plan_job(struct plan *plan)
{
    const struct generation *generation = plan->generation;
    struct env *env = &plan->variables;
    env_set(env, "MASTER_ADDR", generation->store_host);
    env_set_int(env, "MASTER_PORT", generation->store_port);
    env_set_int(env, "WORLD_SIZE", generation_world_size(generation));
    env_set_int(env, "CROSS_RANK", generation->node_rank);
    env_set_int(env, "CROSS_SIZE", generation->nodes);
    env_set_int(env, "LOCAL_SIZE", plan->spec->workers);
    /* So that asking whether there is a GPU does not spoil CUDA for a loader's forked workers. */
    if (!env_get(&plan->spec->inherited, "PYTORCH_NVML_BASED_CUDA_CHECK"))
        env_set(env, "PYTORCH_NVML_BASED_CUDA_CHECK", "1");
    if (plan->spec->cpus)
        env_set_int(env, "OMP_NUM_THREADS", bitset_count(plan->spec->cpus));
}

static void plan_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct deepspeed_settings *settings = plan->spec->deepspeed;
    /* DeepSpeed's rule. Where hosts differ in size, a host's first rank may not have 0. */
    int local_rank = worker->rank % plan->spec->workers;
    env_set_int(&worker->variables, "RANK", worker->rank);
    env_set_int(&worker->variables, "LOCAL_RANK", local_rank);
    env_set(&worker->variables, "CUDA_VISIBLE_DEVICES", settings->devices);
    if (settings->passes_local_rank)
        plan_prepend_argument(plan, worker,
                              arena_printf(&plan->arena, "--local_rank=%d", local_rank));
    worker->merged = *settings->start_time && plan->dirs->logs;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        worker->streams[channel].shown = !worker->merged;
    if (worker->merged)
        worker->streams[CHANNEL_STDOUT].path = arena_printf(
            &plan->arena, "%s/%s_rank%d.log", plan->dirs->logs, settings->start_time, worker->rank);
}

static const struct dialect dialect = {
    .name = "deepspeed",
    .plan_job = plan_job,
    .plan_worker = plan_worker,
};

/* The options */

bool deepspeed_starts_hosts(const struct options *options,
                            const struct deepspeed_resources *resources)
{
    return !option(options, "no_ssh")->number &&
           (resources->hosts.count > 1 || option(options, "force_multi")->number);
}

static bool check_line(const struct options *options, struct error *error)
{
    const struct option_value *address = option(options, "master_addr");
    const struct option_value *cores = option(options, "bind_core_list");
    if (!text_is_blank(address->text) && !host_is_valid_or_ipv6(address->text))
        return option_fail(address, error, "a host name or address");
    if (option(options, "module")->number && option(options, "no_python")->number)
        return fail_invalid(error, "--module needs Python, so it cannot go with --no_python");
    if (cores->text && !option(options, "bind_cores_to_rank")->number)
        return fail_invalid(error, "%s needs --bind_cores_to_rank", cores->source);
    return true;
}

bool deepspeed_check_for_hosts(const struct job_spec *spec, const struct options *options,
                               const struct hosts *hosts, struct error *error)
{
    struct job_spec smallest = *spec;
    smallest.workers = MAX_WORKERS;
    for (int i = 0; i < hosts->count; i++)
        if (hosts->items[i].slots < smallest.workers)
            smallest.workers = hosts->items[i].slots;
    return check_line(options, error) ? common_options_read(&smallest, options, error) : false;
}

static bool read_logs(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *dir = option(options, "enable_each_rank_log");
    const struct option_value *own = option(options, "log-dir");
    struct stat status;
    spec->log_dir =
        text_is_blank(own->text) || text_equal(own->text, "/dev/null") ? NULL : own->text;
    if (text_is_blank(dir->text) || text_equal(dir->text, "None"))
        return true;
    if (spec->log_dir && option_is_for_this_job(own))
        return fail_invalid(error, "%s and %s both name the log directory; give one", dir->source,
                            own->source);
    if (stat(dir->text, &status) == 0 && !S_ISDIR(status.st_mode))
        return option_fail(dir, error, "a directory");
    spec->log_dir = dir->text;
    time_t now = time(NULL);
    strftime(spec->deepspeed->start_time, sizeof spec->deepspeed->start_time, "%Y%m%d%H%M%S",
             localtime_r(&now, &(struct tm){0}));
    return true;
}

static bool read_cores(struct job_spec *spec, const struct option_value *list, struct bitset *cores,
                       struct error *error)
{
    struct bitset allowed = {0};
    sched_getaffinity(0, sizeof allowed, (cpu_set_t *)&allowed);
    if (!list->text) {
        *cores = numa_one_cpu_per_core(&allowed);
        return true;
    }
    if (!bitset_parse(cores, list->text, BITSET_SIZE - 1))
        return option_fail(list, error, "cores, such as 0-27,32-59");
    struct bitset others = *cores;
    bitset_subtract(&others, &allowed);
    if (bitset_count(&others) > 0 && !spec->dry_run)
        return fail_invalid(error, "%s has %s, and this job may use only %s", list->source,
                            bitset_format(spec->arena, &others, 0),
                            bitset_format(spec->arena, &allowed, 0));
    return true;
}

static bool bind_cores(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *list = option(options, "bind_core_list");
    struct bitset cores = {0};
    if (!option(options, "bind_cores_to_rank")->number)
        return true;
    if (env_get(&spec->inherited, "KMP_AFFINITY"))
        return fail_invalid(error, "KMP_AFFINITY would undo --bind_cores_to_rank; unset it");
    if (!read_cores(spec, list, &cores, error))
        return false;
    int share = bitset_count(&cores) / spec->workers;
    if (share == 0)
        return fail_invalid(error,
                            "--bind_cores_to_rank needs a core for each of the %d workers, and has "
                            "%d; --bind_core_list can add hardware threads",
                            spec->workers, bitset_count(&cores));
    spec->cpus = arena_alloc(spec->arena, (size_t)spec->workers, sizeof *spec->cpus);
    for (int i = 0, core = -1; i < share * spec->workers; i++) {
        core = bitset_next(&cores, core + 1);
        bitset_add(&spec->cpus[i / share], core);
    }
    return true;
}

static bool read_command(struct job_spec *spec, const struct options *options, struct error *error)
{
    bool is_module = option(options, "module")->number;
    if (!option(options, "no_python")->number)
        return command_with_python(spec, options, is_module ? ARGV("-u", "-m") : ARGV("-u"), error);
    return command_direct(spec, options, error);
}

/* One script often serves for one host and for several, so these are no errors. */
static void name_what_needs_ssh(const struct job_spec *spec, const struct options *options)
{
    struct strlist unused = deepspeed_env_files(spec->arena, &spec->inherited);
    if (option(options, "venv_script")->text)
        strlist_add(spec->arena, &unused, option(options, "venv_script")->text);
    for (int i = 0; i < unused.count && !spec->submission; i++)
        log_warning("as in DeepSpeed, %s is only for hosts that are started through ssh",
                    unused.items[i]);
}

bool deepspeed_read(struct job_spec *spec, const struct options *options,
                    const struct deepspeed_resources *resources, struct error *error)
{
    const struct host *own;
    spec->dialect = &dialect;
    spec->deepspeed = arena_alloc(spec->arena, 1, sizeof *spec->deepspeed);
    if (!check_line(options, error) || !deepspeed_read_nodes(spec, options, resources, &own, error))
        return false;
    spec->workers = own->slots;
    spec->deepspeed->devices = own->devices;
    spec->deepspeed->passes_local_rank = !option(options, "no_local_rank")->number;
    spec->console.show_events = text_equal(option(options, "log_level")->text, "debug");
    name_what_needs_ssh(spec, options);
    if (!common_options_read(spec, options, error) || !read_logs(spec, options, error) ||
        !bind_cores(spec, options, error))
        return false;
    return read_command(spec, options, error);
}
