#include "submit/node_job.h"

#include "base/fields.h"
#include "base/files.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/spec.h"

#include <errno.h>
#include <string.h>

enum {
    NODE_JOB_VERSION = 1,
    MAX_JOB_FILE_BYTES = 16 << 20,
};

/* clang-format off */
const char *const assignment_variables[] = {
    "PADDLE_MASTER", "PADDLE_NNODES", "PADDLE_RANK", "PADDLE_TRAINER_ID", "PADDLE_IPS",
    "PADDLE_SORT_IP", "PADDLE_JOB_ID", "PADDLE_TRAINER_ENDPOINTS", "DISTRIBUTED_TRAINER_ENDPOINTS",
    "PADDLE_SERVER_NUM", "PADDLE_TRAINER_NUM", "PADDLE_SERVERS_ENDPOINTS",
    "PADDLE_TRAINERS_ENDPOINTS", "PADDLE_NPROC_PER_NODE", "POD_IP",
    "PET_NNODES", "PET_NODE_RANK", "PET_STANDALONE", "PET_MASTER_ADDR", "PET_MASTER_PORT",
    "PET_RDZV_BACKEND", "PET_RDZV_ENDPOINT", "PET_RDZV_ID", NULL};
/* clang-format on */

/* How many of `count` items `node` gets, round robin from the node `first`. */
static int round_robin(int count, int nodes, int first, int node)
{
    return count / nodes + ((node - first + nodes) % nodes < count % nodes);
}

struct node_roles topology_node_roles(const struct topology *topology, int node)
{
    if (topology->roles_apart)
        return (struct node_roles){node < topology->servers, node >= topology->servers};
    int nodes = topology->nodes;
    node %= nodes; /* for a spare */
    /* The trainers go on where the servers stopped, so that no node is left with nothing. */
    return (struct node_roles){
        .servers = round_robin(topology->servers, nodes, 0, node),
        .trainers = round_robin(topology->trainers, nodes, topology->servers % nodes, node)};
}

bool is_launcher_command(const char *command)
{
    return text_is_among(command, (const char *const[]){"run", "torchrun", "deepspeed", NULL});
}

bool option_word_is_secret(const char *word)
{
    return text_starts(word, "--on-event=") || text_starts(word, "--on_event=");
}

const char *worker_count_option(const char *command)
{
    return text_equal(command, "deepspeed") ? "num_gpus" : "nproc_per_node";
}

static void field_text_or_null(struct fields *fields, const char *name, const char **value)
{
    if (fields->writing)
        json_object_set_new(fields->object, name, json_null());
    field_text(fields, name, value);
}

static void node_job_fields(struct fields *fields, struct node_job *job, int *version)
{
    field_int(fields, "version", version, 0, INT_MAX);
    field_text(fields, "id", &job->id);
    field_text(fields, "command", &job->command);
    field_strings(fields, "options", &job->options);
    field_strings(fields, "operands", &job->operands);
    field_bool(fields, "lists_its_nodes", &job->lists_nodes);
    field_bool(fields, "has_own_meeting", &job->uses_etcd);
    field_int(fields, "nodes", &job->topology.nodes, 1, MAX_NODES);
    field_int(fields, "fewest_nodes", &job->topology.min_nodes, 0, MAX_NODES);
    field_text(fields, "node_sizes", &job->topology.sizes);
    field_int(fields, "servers", &job->topology.servers, 0, INT_MAX);
    field_int(fields, "trainers", &job->topology.trainers, 0, INT_MAX);
    field_int(fields, "workers", &job->topology.workers, 0, INT_MAX);
    field_bool(fields, "roles_apart", &job->topology.roles_apart);
    field_bool(fields, "replaces_nodes", &job->replaces_nodes);
    field_strings(fields, "variables", &job->variables.entries);
    field_text_or_null(fields, "directory", &job->directory);
    field_text_or_null(fields, "python", &job->python);
    field_text_or_null(fields, "setup", &job->setup);
}

json_t *node_job_to_json(const struct node_job *job)
{
    struct fields fields = fields_write_json();
    struct node_job copy = *job;
    node_job_fields(&fields, &copy, &(int){NODE_JOB_VERSION});
    return fields.object;
}

static bool is_complete(const struct node_job *job)
{
    for (int i = 0; i < job->variables.entries.count; i++)
        if (!strchr(job->variables.entries.items[i], '='))
            return false;
    return job->id && is_launcher_command(job->command) && job->operands.count > 0 &&
           job->topology.nodes > 0;
}

bool node_job_parse(struct arena *arena, const char *text, struct node_job *job,
                    struct error *error)
{
    json_t *json = json_loads(text, 0, NULL);
    struct fields fields = fields_read_json(json, JOB_FILE, arena, error);
    int version = 0;
    *job = (struct node_job){.variables.arena = arena};
    node_job_fields(&fields, job, &version);
    json_decref(json);
    if (version > NODE_JOB_VERSION)
        return fail_invalid(
            error,
            "this job's file is of version %d, and this node's Longboat %s is too old for it",
            version, LONGBOAT_VERSION);
    if (!fields_ok(&fields) || version != NODE_JOB_VERSION || !is_complete(job))
        return fail_invalid(error, "this job's file is damaged");
    return true;
}

bool node_job_read(struct arena *arena, const char *dir, struct node_job *job, struct error *error)
{
    const char *path = arena_printf(arena, "%s/" JOB_FILE, dir);
    const char *text = file_read(arena, path, MAX_JOB_FILE_BYTES);
    if (!text)
        return fail(error, ERROR_FAILED, "cannot read %s: %s", path, strerror(errno));
    return node_job_parse(arena, text, job, error);
}

static void add_rdzv_options(struct arena *arena, struct strlist *argv, const struct node_job *job,
                             struct node_assignment assignment)
{
    const struct topology *topology = &job->topology;
    bool is_paddle = text_equal(job->command, "run");
    bool is_elastic = topology->min_nodes > 0 && topology->min_nodes < topology->nodes;
    bool has_rank = !is_elastic && !job->uses_etcd && assignment.index < topology->nodes;
    struct node_count count = {is_elastic ? topology->min_nodes : topology->nodes, topology->nodes};
    if (is_elastic && topology->sizes) /* of which the back end may have too few nodes for some */
        node_count_parse(arena, topology->sizes, &count);
    count = node_count_limit(arena, count,
                             assignment.max_nodes ? assignment.max_nodes : topology->nodes);
    argv_printf(arena, argv, "--nnodes=%s", node_count_format(arena, count));
    if (!job->uses_etcd && text_equal(job->command, "torchrun") && !has_rank)
        strlist_add(arena, argv, "--rdzv-backend=c10d");
    if (!job->uses_etcd)
        argv_add_option(arena, argv, is_paddle ? "master" : "rdzv-endpoint", assignment.master);
    if (has_rank)
        argv_printf(arena, argv, "--%s=%d", is_paddle ? "rank" : "node-rank", assignment.index);
    argv_add_option(arena, argv, is_paddle ? "host" : "local-addr", assignment.address);
    if (job->replaces_nodes)
        strlist_add(arena, argv, "--replace-nodes");
}

struct strlist node_job_argv(struct arena *arena, const struct node_job *job,
                             struct node_assignment assignment)
{
    struct strlist argv = {0};
    strlist_add(arena, &argv, job->command);
    strlist_extend(arena, &argv, &job->options);
    if (job->topology.servers > 0) {
        struct node_roles roles = topology_node_roles(&job->topology, assignment.index);
        argv_printf(arena, &argv, "--server_num=%d", roles.servers);
        argv_printf(arena, &argv, "--trainer_num=%d", roles.trainers);
    } else if (job->topology.workers > 0) {
        argv_printf(arena, &argv, "--%s=%d", worker_count_option(job->command),
                    job->topology.workers);
    }
    if (job->topology.nodes > 1 && !job->lists_nodes)
        add_rdzv_options(arena, &argv, job, assignment);
    if (*job->operands.items[0] == '-')
        strlist_add(arena, &argv, "--");
    strlist_extend(arena, &argv, &job->operands);
    return argv;
}
