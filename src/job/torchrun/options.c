#include "job/torchrun/torchrun.h"

#include "base/address.h"
#include "job/common_options.h"
#include "job/numa.h"
#include "job/recovery_options.h"
#include "job/secrets.h"

static const struct option_def definitions[] = {
    {"nproc-per-node", .value = "N", .fallback = "1", .variables = "PET_NPROC_PER_NODE",
     .help = "Workers on this node: a number, gpu, cpu, or auto for the GPUs if there are any."},
    {"nnodes", .value = "N", .fallback = "1:1", .variables = "PET_NNODES",
     .help = "The number of nodes, MIN:MAX for an elastic job, or auto for those of a Slurm step."},
    {"standalone", .kind = OPTION_SWITCH, .variables = "PET_STANDALONE",
     .help = "Run on this node with a free port and a fresh id, whatever the --rdzv options say."},
    {"max-restarts max-restart", .kind = OPTION_INTEGER, .value = "N", .max = MAX_RESTARTS,
     .fallback = "0", .variables = "PET_MAX_RESTARTS",
     .help = "Restart all workers after a failure, up to N times."},
    {"shutdown-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "30",
     .variables = "PET_SHUTDOWN_TIMEOUT TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
     .help = "The time that workers have between a signal to stop and SIGKILL."},
    {"signals-to-handle", .value = "LIST", .fallback = "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
     .variables = "PET_SIGNALS_TO_HANDLE",
     .help = "Signals that are passed on and stop the job. The default four always do."},
    {"module", .letter = 'm', .kind = OPTION_SWITCH, .variables = "PET_MODULE",
     .help = "The script is a module, to be run as by python -m."},
    {"no-python", .kind = OPTION_SWITCH, .variables = "PET_NO_PYTHON",
     .help = "The script is a program, to be run without Python."},
    {"run-path", .kind = OPTION_SWITCH, .variables = "PET_RUN_PATH",
     .help = "Run the script with runpy.run_path, and record its exception in the error file."},
    {"role", .value = "NAME", .fallback = "default", .variables = "PET_ROLE",
     .help = "The workers' ROLE_NAME, which also starts the lines of --tee."},
    {"log-dir", .kind = OPTION_PATH, .value = "DIR", .variables = "PET_LOG_DIR",
     .help = "The directory in which each job makes a subdirectory for its logs."},
    {"redirects", .letter = 'r', .value = "STREAMS", .fallback = "0", .variables = "PET_REDIRECTS",
     .help = "Send output to log files: 1 for stdout, 2 for stderr, 3 for both, or for each local "
             "rank as in 0:1,1:3."},
    {"tee", .letter = 't', .value = "STREAMS", .fallback = "0", .variables = "PET_TEE",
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
    {"master-addr", .value = "HOST", .fallback = "127.0.0.1", .variables = "PET_MASTER_ADDR",
     .help = "Where the nodes of a static rendezvous meet. On one node, the address of rank 0's "
             "store."},
    {"master-port", .kind = OPTION_INTEGER, .value = "PORT", .max = MAX_PORT,
     .variables = "PET_MASTER_PORT",
     .help = "The port there: 29500 on several nodes, and on one a fresh port for each attempt."},
    {"node-rank", .kind = OPTION_INTEGER, .value = "RANK", .max = INT_MAX,
     .variables = "PET_NODE_RANK",
     .help = "This node's rank in a static rendezvous. Otherwise it is given one."},
    {"local-addr", .value = "HOST", .variables = "PET_LOCAL_ADDR",
     .help = "This node's address. Otherwise the one that routes to the other nodes."},
    {"rdzv-backend", .kind = OPTION_CHOICE, .value = "static|c10d|etcd|etcd-v2",
     .fallback = "static", .variables = "PET_RDZV_BACKEND",
     .help = "How nodes meet. A job on one node contacts no service."},
    {"rdzv-endpoint", .value = "HOST:PORT", .variables = "PET_RDZV_ENDPOINT",
     .help = "Where nodes meet: the coordinator's address, or etcd's endpoints."},
    {"rdzv-id", .value = "ID", .fallback = "none", .variables = "PET_RDZV_ID",
     .help = "The job's name, which its nodes must share, and its TORCHELASTIC_RUN_ID."},
    {"rdzv-conf", .value = "KEY=VALUE,...", .variables = "PET_RDZV_CONF",
     .help = "Settings of the rendezvous, such as join_timeout, last_call_timeout and is_host."},
    {"event-log-handler", .kind = OPTION_CHOICE, .value = "null|console", .fallback = "null",
     .variables = "PET_EVENT_LOG_HANDLER", .help = "With console, show the job's events."},
    {"logs-specs", .kind = OPTION_CHOICE, .value = "default",
     .help = "The layout of logs. Python plug-ins cannot be loaded."},
    {"monitor-interval", .kind = OPTION_SECONDS, .value = "SECONDS",
     .variables = "PET_MONITOR_INTERVAL",
     .help = "Not needed: Longboat learns of an exit at once, without polling."},
    {"start-method", .kind = OPTION_CHOICE, .value = "spawn|fork|forkserver",
     .variables = "PET_START_METHOD", .help = "Not needed: each worker is always a new process."},
    {"print-completion", .refusal = "use 'longboat completion'"},
    {0},
};

static const struct option_group group = {"torchrun's options", definitions, TIER_NATIVE};

const struct option_group *const torchrun_options[] = {
    &group, &common_options, &recovery_options, &rdzv_options, &token_options, NULL};
