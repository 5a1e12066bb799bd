#include "submit/node_job.h"

#include "base/files.h"
#include "base/text.h"
#include "job/spec.h"

#include <errno.h>
#include <string.h>

enum {
    NODE_JOB_VERSION = 1,
    MAX_JOB_FILE = 16 << 20,
};

json_t *node_job_describe(const struct node_job *job)
{
    const struct topology *topology = &job->topology;
    return json_pack(
        "{si ss ss so so sb sb si si si si si sb sb so so so so}", "version", NODE_JOB_VERSION,
        "id", job->id, "command", job->command, "options", json_texts(&job->options), "operands",
        json_texts(&job->operands), "lists_its_nodes", job->lists_nodes, "has_own_meeting",
        job->uses_etcd, "nodes", topology->nodes, "fewest_nodes", topology->min_nodes, "servers",
        topology->servers, "trainers", topology->trainers, "workers", topology->workers,
        "roles_apart", topology->roles_apart, "replaces_nodes", job->replaces_nodes, "variables",
        json_texts(&job->variables.entries), "directory", json_text(job->directory), "python",
        json_text(job->python), "setup", json_text(job->setup));
}

static const char *text_in(struct arena *arena, const json_t *json, const char *key)
{
    const char *text = json_string_value(json_object_get(json, key));
    return text ? arena_strdup(arena, text) : NULL;
}

static bool is_set(const json_t *json, const char *key)
{
    return json_is_true(json_object_get(json, key));
}

static bool is_whole(const struct node_job *job)
{
    const struct topology *topology = &job->topology;
    for (int i = 0; i < job->variables.entries.count; i++)
        if (!strchr(job->variables.entries.items[i], '='))
            return false;
    return job->id && (text_equal(job->command, "run") || text_equal(job->command, "torchrun")) &&
           job->operands.count > 0 && topology->nodes > 0 && topology->nodes <= MAX_NODES &&
           topology->servers >= 0 && topology->trainers >= 0;
}

bool node_job_parse(struct arena *arena, const char *text, struct node_job *job,
                    struct error *error)
{
    json_t *json = json_loads(text, 0, NULL);
    int version = json_get_int(json, "version");
    *job = (struct node_job){
        .id = text_in(arena, json, "id"),
        .command = text_in(arena, json, "command"),
        .options = json_get_texts(arena, json, "options"),
        .operands = json_get_texts(arena, json, "operands"),
        .lists_nodes = is_set(json, "lists_its_nodes"),
        .uses_etcd = is_set(json, "has_own_meeting"),
        .topology = {json_get_int(json, "nodes"), json_get_int(json, "fewest_nodes"),
                     json_get_int(json, "servers"), json_get_int(json, "trainers"),
                     json_get_int(json, "workers"), is_set(json, "roles_apart")},
        .replaces_nodes = is_set(json, "replaces_nodes"),
        .variables = {arena, json_get_texts(arena, json, "variables")},
        .directory = text_in(arena, json, "directory"),
        .python = text_in(arena, json, "python"),
        .setup = text_in(arena, json, "setup"),
    };
    json_decref(json);
    if (version > NODE_JOB_VERSION)
        return fail_invalid(
            error,
            "this job's file is of version %d, and this node's Longboat " LONGBOAT_VERSION
            " is too old for it",
            version);
    return (version == NODE_JOB_VERSION && is_whole(job)) ||
           fail_invalid(error, "this job's file is damaged");
}

bool node_job_read(struct arena *arena, const char *dir, struct node_job *job, struct error *error)
{
    const char *path = arena_printf(arena, "%s/" JOB_FILE, dir);
    const char *text = file_read(arena, path, MAX_JOB_FILE);
    if (!text)
        return fail(error, ERROR_FAILED, "cannot read %s: %s", path, strerror(errno));
    return node_job_parse(arena, text, job, error);
}

struct line {
    struct arena *arena;
    struct strlist words;
};

static void add(struct line *line, const char *option, const char *value)
{
    strlist_add(line->arena, &line->words, arena_printf(line->arena, "--%s=%s", option, value));
}

static void add_number(struct line *line, const char *option, int number)
{
    add(line, option, arena_printf(line->arena, "%d", number));
}

static void add_workers(struct line *line, const struct node_job *job, struct node_assignment seat)
{
    struct share share = shape_share(&job->topology, seat.index);
    if (job->topology.servers > 0) {
        add_number(line, "server_num", share.servers);
        add_number(line, "trainer_num", share.trainers);
    } else if (job->topology.workers > 0) {
        add_number(line, "nproc_per_node", job->topology.workers);
    }
}

static void add_meeting(struct line *line, const struct node_job *job, struct node_assignment seat)
{
    const struct topology *topology = &job->topology;
    bool is_torchrun = text_equal(job->command, "torchrun");
    bool is_elastic = topology->min_nodes > 0 && topology->min_nodes < topology->nodes;
    bool has_rank = !is_elastic && !job->uses_etcd && seat.index < topology->nodes;
    add(line, "nnodes",
        is_elastic ? arena_printf(line->arena, "%d:%d", topology->min_nodes,
                                  seat.most_nodes ? seat.most_nodes : topology->nodes)
                   : arena_printf(line->arena, "%d", topology->nodes));
    if (!job->uses_etcd && is_torchrun && !has_rank)
        add(line, "rdzv-backend", "c10d");
    if (!job->uses_etcd && seat.master)
        add(line, is_torchrun ? "rdzv-endpoint" : "master", seat.master);
    if (has_rank)
        add_number(line, is_torchrun ? "node-rank" : "rank", seat.index);
    if (seat.address)
        add(line, is_torchrun ? "local-addr" : "host", seat.address);
    if (job->replaces_nodes)
        strlist_add(line->arena, &line->words, "--replace-nodes");
}

struct strlist node_job_line(struct arena *arena, const struct node_job *job,
                             struct node_assignment seat)
{
    struct line line = {.arena = arena};
    strlist_add(arena, &line.words, job->command);
    for (int i = 0; i < job->options.count; i++)
        strlist_add(arena, &line.words, job->options.items[i]);
    add_workers(&line, job, seat);
    if (job->topology.nodes > 1 && !job->lists_nodes)
        add_meeting(&line, job, seat);
    if (*job->operands.items[0] == '-')
        strlist_add(arena, &line.words, "--");
    for (int i = 0; i < job->operands.count; i++)
        strlist_add(arena, &line.words, job->operands.items[i]);
    return line.words;
}
