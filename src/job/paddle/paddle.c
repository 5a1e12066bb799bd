#include "job/paddle/paddle.h"

#include "base/address.h"
#include "base/files.h"
#include "base/range.h"
#include "base/text.h"
#include "job/common_options.h"
#include "job/paddle/launch.h"
#include "job/paddle/legacy.h"
#include "job/paddle/paddlerec.h"
#include "job/paddle/ps.h"
#include "job/paddle/v1_2.h"
#include "job/rdzv_options.h"
#include "job/secrets.h"

#include <string.h>

#define NO_TUNER "Longboat does not run Paddle's tuners; use Paddle's launcher for tuning"
#define NO_MAPPING "Longboat does not place ranks from a cluster description"
#define OF_PADDLE_1 "it belongs to a launcher of Paddle 1; "

enum {
    MAX_SCRIPT_BYTES = 1 << 20
};

static const struct option_def current[] = {
    {"nproc_per_node", .kind = OPTION_INTEGER, .value = "N", .min = 1, .max = MAX_WORKERS,
     .variables = "PADDLE_NPROC_PER_NODE",
     .help = "Workers on this node. Otherwise one for each device, or one if there is none."},
    {"devices gpus npus xpus", .value = "LIST", .variables = "PADDLE_DEVICES",
     .help = "The devices to use, named as in CUDA_VISIBLE_DEVICES. With --compat 1.2, the "
             "number of GPUs (8)."},
    {"log_dir", .kind = OPTION_PATH, .value = "DIR", .default_text = "log",
     .variables = "PADDLE_LOG_DIR", .help = "The directory for logs; mylog with --compat 1.2."},
    {"log_overwrite", .kind = OPTION_BOOLEAN, .value = "BOOL", .default_text = "false",
     .variables = "PADDLE_LOG_OVERWRITE",
     .help = "Empty the workers' logs when the job starts. A restart always appends."},
    {"log_level", .kind = OPTION_CHOICE,
     .value = "NOTSET|DEBUG|INFO|WARN|WARNING|ERROR|FATAL|CRITICAL", .default_text = "INFO",
     .variables = "PADDLE_LOG_LEVEL",
     .help = "The level of Longboat's own messages. DEBUG also shows the job's events."},
    {"enable_gpu_log", .kind = OPTION_BOOLEAN, .value = "BOOL", .default_text = "true",
     .help = "Sample the GPUs' use into <job_id>.gpu.log every 5 seconds."},
    {"job_id", .value = "ID", .default_text = "default", .variables = "PADDLE_JOB_ID",
     .help = "The job's name, which starts the names of its pod log and GPU log."},
    {"run_mode", .kind = OPTION_CHOICE, .value = "collective|ps|ps-heter|rpc|cpuonly",
     .variables = "PADDLE_RUN_MODE",
     .help = "The kind of job. Otherwise ps if servers or trainers are given, else collective."},
    {"ips", .value = "LIST", .variables = "PADDLE_IPS",
     .help = "The addresses of all nodes, in rank order. Run the same command on each."},
    {"start_port", .kind = OPTION_INTEGER, .value = "PORT", .max = MAX_PORT, .default_text = "6070",
     .variables = "PADDLE_START_PORT", .help = "With --ips, the port of each node's first worker."},
    {"host", .value = "ADDRESS", .variables = "POD_IP",
     .help = "This node's address. Otherwise the one that routes to --master."},
    {"nnodes", .value = "N", .default_text = "1", .variables = "PADDLE_NNODES",
     .help = "The number of nodes that join at --master, MIN:MAX or a list such as 2,4,8 for "
             "an elastic job, or auto for those of a Slurm step."},
    {"master", .value = "HOST:PORT", .variables = "PADDLE_MASTER",
     .help = "The rendezvous endpoint: the launcher at this address is the coordinator. Or "
             "etcd://HOST:PORT,... A job on one node does not open it."},
    {"rank", .kind = OPTION_INTEGER, .value = "RANK", .min = -INT_MAX, .max = INT_MAX,
     .default_text = "-1", .variables = "PADDLE_RANK PADDLE_TRAINER_ID",
     .help = "This node's rank, or -1 to be assigned one. A single node is always 0."},
    {"sort_ip", .kind = OPTION_BOOLEAN, .value = "BOOL", .default_text = "false",
     .variables = "PADDLE_SORT_IP", .help = "Rank the nodes at --master by their addresses."},
    {"max_restart max_restarts", .kind = OPTION_INTEGER, .value = "N", .max = MAX_RESTARTS,
     .variables = "PADDLE_MAX_RESTART",
     .help = "Restart all workers after a failure, up to N times. Otherwise 3 with an elastic "
             "option, and none without."},
    {"elastic_level", .kind = OPTION_INTEGER, .value = "LEVEL", .min = -1, .max = INT_MAX,
     .variables = "PADDLE_ELASTIC_LEVEL",
     .help = "0 or more waits for a lost node to be replaced, and 1 or more also restarts after a "
             "worker fails."},
    {"elastic_timeout", .kind = OPTION_SECONDS, .value = "SECONDS",
     .variables = "PADDLE_ELASTIC_TIMEOUT",
     .help = "How long an elastic job waits for one more node. Otherwise 30. --join-timeout is "
             "then ten times this."},
    {"auto_cluster_config", .kind = OPTION_BOOLEAN, .value = "BOOL", .default_text = "false",
     .variables = "PADDLE_AUTO_CLUSTER", .help = "Passed to workers as PADDLE_AUTO_CLUSTER."},
    {"server_num", .kind = OPTION_INTEGER, .value = "N", .max = MAX_WORKERS,
     .variables = "PADDLE_SERVER_NUM",
     .help = "Parameter servers on this node. Otherwise one, in a parameter-server job."},
    {"trainer_num", .kind = OPTION_INTEGER, .value = "N", .max = MAX_WORKERS,
     .variables = "PADDLE_TRAINER_NUM",
     .help = "Trainers of a parameter-server job on this node. Otherwise one."},
    {"servers", .value = "LIST", .variables = "PADDLE_SERVERS_ENDPOINTS",
     .help = "The servers, each as HOST:PORT."},
    {"trainers", .value = "LIST", .variables = "PADDLE_TRAINERS_ENDPOINTS",
     .help = "The trainers, each as HOST:PORT."},
    {"gloo_port", .kind = OPTION_INTEGER, .value = "PORT", .max = MAX_PORT,
     .variables = "PADDLE_GLOO_PORT",
     .help = "The port of a parameter-server job's barrier. Otherwise a free one, or 6767 with "
             "both lists."},
    {"with_gloo", .value = "LEVEL", .default_text = "1", .variables = "PADDLE_WITH_GLOO",
     .help = "Who takes part in that barrier: 0 for nobody, 1 for trainers, 2 for all."},
    {"legacy", .kind = OPTION_BOOLEAN, .value = "BOOL", .default_text = "false",
     .help = "Behave as paddle.distributed.fleet.launch. Any legacy option does the same."},
    {"auto_tuner_json", .unsupported = NO_TUNER},
    {"auto_parallel_config", .variables = "PADDLE_AUTO_PARALLEL_CONFIG", .unsupported = NO_TUNER},
    {0},
};

static const struct option_def legacy[] = {
    {"backend", .kind = OPTION_CHOICE, .value = "auto|nccl|gloo|bkcl|heter|xccl|flagcx",
     .help = "The library for collectives. Otherwise PADDLE_DISTRI_BACKEND, or auto, which "
             "follows the devices found."},
    {"selected_gpus", .value = "LIST", .help = "The same as --gpus."},
    {"selected_xpus", .value = "LIST", .help = "The same as --xpus."},
    {"worker_num", .kind = OPTION_INTEGER, .value = "N", .max = MAX_WORKERS,
     .help = "Trainers of a parameter-server job."},
    {"workers", .value = "LIST", .help = "Those trainers, each as HOST:PORT or HOST."},
    {"heter_worker_num", .value = "N;...",
     .help = "Heter workers in each stage after the trainers."},
    {"heter_workers", .value = "LIST;...", .help = "Those workers, each as HOST:PORT or HOST."},
    {"heter_devices", .value = "TYPE;...", .help = "The type of device of each such stage."},
    {"coordinator_num", .kind = OPTION_INTEGER, .value = "N", .max = MAX_WORKERS,
     .help = "Coordinators for federated learning."},
    {"coordinators", .value = "LIST", .help = "Those coordinators, each as HOST:PORT."},
    {"http_port", .kind = OPTION_INTEGER, .value = "PORT", .max = MAX_PORT,
     .help = "The port of a parameter-server job's barrier."},
    {"elastic_server", .value = "HOST:PORT,...",
     .help = "The etcd of an elastic job, which also needs --job_id and --np. Otherwise "
             "PADDLE_ELASTIC_SERVER."},
    {"np", .value = "N",
     .help = "The number of nodes of an elastic job, or MIN:MAX. Otherwise PADDLE_ELASTIC_NP."},
    {"elastic_pre_hook", .value = "COMMAND",
     .help = "A shell command that each node of an elastic job runs before each start."},
    {"scale", .kind = OPTION_INTEGER, .value = "N", .max = INT_MAX,
     .help = "Has no effect, as in Paddle."},
    {"force", .value = "BOOL", .help = "Has no effect, as in Paddle."},
    {"enable_auto_mapping", .unsupported = NO_MAPPING},
    {"cluster_topo_path", .unsupported = NO_MAPPING},
    {"rank_mapping_path rank_mapping_file", .unsupported = NO_MAPPING},
    {"cluster_node_ips", .unsupported = OF_PADDLE_1 "use --ips"},
    {"node_ip", .unsupported = OF_PADDLE_1 "use --host"},
    {"started_port", .unsupported = OF_PADDLE_1 "use --start_port"},
    {"use_paddlecloud", .unsupported = OF_PADDLE_1 "list the nodes with --ips"},
    {0},
};

static const struct option_def additions[] = {
    {"compat", .kind = OPTION_CHOICE, .value = "1.2|legacy|paddlerec",
     .help = "Behave as an older launcher: that of Paddle 1.2, paddle.distributed.fleet.launch, or "
             "PaddleRec's local cluster."},
    {"server-start-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "30",
     .help = "The longest that trainers wait for the servers to listen before they start. 0 starts "
             "them at once."},
    {"server-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "5",
     .help = "Once the trainers have finished, the time that servers have to exit before SIGTERM."},
    {"shutdown-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "30",
     .help = "The time that workers have between a signal to stop and SIGKILL."},
    {0},
};

static const struct option_group current_group = {
    .title = "Paddle's options", .options = current, .tier = TIER_NATIVE};
static const struct option_group legacy_group = {
    .title = "Paddle's legacy options", .options = legacy, .tier = TIER_LEGACY};
/* Without a title, it continues the group before it. */
static const struct option_group additions_group = {.options = additions, .tier = TIER_LONGBOAT};

const struct option_group *const paddle_options[] = {
    &current_group,    &legacy_group, &common_options, &additions_group,
    &recovery_options, &rdzv_options, &token_options,  NULL};

bool paddle_is_legacy_line(const struct options *options)
{
    for (int i = 0; i < options->count; i++)
        if (options->values[i].source && options->values[i].group->tier == TIER_LEGACY)
            return true;
    const char *compat = option(options, "compat")->text;
    return text_equal(compat, "1.2") || text_equal(compat, "legacy") ||
           option(options, "legacy")->number ||
           text_equal(option(options, "run_mode")->text, "ps-heter");
}

static bool read_port_range(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    const char *text = env_get_or(&spec->inherited, "PORT_RANGE", "35100:64000");
    struct port_range *range = &spec->ports.range;
    if (!strchr(text, ':') || !range_parse(text, ':', 1, MAX_PORT, &range->low, &range->high))
        return fail_invalid(error, "PORT_RANGE: expected LOW:HIGH, such as 35100:64000, not '%s'",
                            text);
    return rdzv_read_port_range(spec, options, error);
}

static bool read_job(struct job_spec *spec, struct options *options, struct error *error)
{
    const char *compat = option(options, "compat")->text;
    bool is_legacy = paddle_is_legacy_line(options);
    if (text_equal(compat, "1.2"))
        return paddle_read_1_2(spec, options, error);
    if (text_equal(compat, "paddlerec") && is_legacy)
        return fail_invalid(error, "--compat paddlerec takes none of Paddle's legacy options; "
                                   "count the workers with --server_num and --trainer_num");
    if (text_equal(compat, "paddlerec"))
        return paddlerec_read(spec, options, error);
    if (is_legacy)
        return paddle_read_legacy(spec, options, error);
    return paddle_read_launch(spec, options, error);
}

static bool script_makes_fleet(const struct job_spec *spec)
{
    const char *script = spec->command.script;
    const char *text = script ? file_read(spec->arena, script, MAX_SCRIPT_BYTES) : NULL;
    return text && strstr(text, "Fleet(") &&
           (strstr(text, "import longboat") || strstr(text, "from longboat"));
}

bool paddle_read(struct job_spec *spec, struct options *options, struct error *error)
{
    if (text_equal(options->operands.items[0], "ipu"))
        return fail_invalid(error,
                            "ipu is not supported: Longboat does not launch IPU jobs; use poprun");
    if (!read_port_range(spec, options, error))
        return false;
    spec->paddle = arena_alloc(spec->arena, 1, sizeof *spec->paddle);
    spec->dry_run = option(options, "dry-run")->number;

    const struct option_value *start_timeout = option(options, "server-start-timeout");
    if (paddle_wants_ps(options) || text_equal(option(options, "compat")->text, "paddlerec"))
        spec->lifecycle.listen_timeout = start_timeout->number;
    else if (option_is_for_this_job(start_timeout))
        return fail_invalid(error, "%s is for jobs with parameter servers", start_timeout->source);
    if (!read_job(spec, options, error))
        return false;
    spec->lifecycle.clients_wait =
        spec->lifecycle.listen_timeout && !start_timeout->source && script_makes_fleet(spec);
    return true;
}
