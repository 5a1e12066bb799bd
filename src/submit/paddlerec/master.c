#include "submit/paddlerec/master.h"

#include "base/text.h"
#include "job/spec.h"
#include "submit/backend_file.h"
#include "submit/node.h"
#include "submit/paddlerec/packing.h"
#include "submit/paddlerec/paddlecloud.h"
#include "submit/settings.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_VARIABLE = 128 * 1024 - 2 /* the kernel's limit, less "=" and the end */
};

FILE *table_stream(const struct submit_request *request)
{
    return request->detached && !request->dry_run ? stderr : stdout;
}

void master_offer_variable(const struct master *master, const char *name, const char *text)
{
    const struct value *file = master->submission->file;
    if (!value_get(file, name) && !value_get(value_get(file, "env"), name))
        env_set(&master->submission->job.variables, name, text);
}

/* Longboat's own keys have had their effect, and may hold secrets that are not for workers. */
static bool is_exported(const struct flat_entry *entry)
{
    return entry->text &&
           (text_equal(entry->section, "backend") || !backend_file_owns(entry->section));
}

static bool export_file(struct master *master, struct error *error)
{
    struct submission *submission = master->submission;
    const struct value *env = value_get(submission->file, "env");
    for (int i = 0; i < master->flat.count; i++) {
        const struct flat_entry *entry = &master->flat.entries[i];
        table_set(&master->exports, entry->name, entry->shown);
        if (!is_exported(entry) || value_get(env, entry->name))
            continue;
        if (strlen(entry->name) + strlen(entry->text) > MAX_VARIABLE)
            return value_refuse(entry->source, error, "a variable can have 128 KiB at most");
        if (!submission_set_variable(submission, entry->source, entry->name, entry->text, error))
            return false;
    }
    return true;
}

static void export(struct master *master, const char *name, const char *text)
{
    table_set(&master->exports, name, text);
    env_set(&master->submission->job.variables, name, text);
}

static void export_role(struct master *master)
{
    const struct runner *runner = master->runner;
    const struct submit_request *request = master->submission->request;
    table_set(&master->exports, "engine_role", "MASTER");
    if (runner) {
        const char *threads = arena_printf(request->arena, "%d", runner->most_threads);
        export(master, "engine_mode", runner->name);
        table_set(&master->exports, "engine_run_config", runner->config->root->file);
        env_set(&master->submission->job.variables, "engine_run_config",
                packing_config_path(master->submission, runner->config));
        export(master, "max_thread_num", threads);
        export(master, "fleet_mode", runner_fleet_mode(runner));
        export(master, "device", runner_device(runner));
        master_offer_variable(master, "CPU_NUM", threads);
        /* The dialect makes it, since one on this machine would be of no use to the nodes. */
        if (value_get(value_get(master->submission->file, "engine"), "backend"))
            table_set(&master->exports, "engine_temp_path", "(a fresh directory on each node)");
    }
    if (request->backend_path)
        table_set(&master->exports, "backend_yaml", request->backend_path);
    /* This program stands for PaddleRec's scripts. */
    table_set(&master->exports, "abs_dir",
              dirname(arena_strdup(request->arena, own_program_path(request->arena))));
}

/* Longboat's own keys win over PaddleRec's. */
static void offer_counts(const struct master *master, struct topology offered)
{
    struct topology *topology = &master->submission->job.topology;
    if (master->is_collective) {
        offered.nodes = offered.nodes ? offered.nodes : offered.trainers;
        offered.servers = offered.trainers = 0;
    }
    if (!topology->nodes)
        topology->nodes = topology->min_nodes = offered.nodes;
    topology->servers = topology->servers ? topology->servers : offered.servers;
    topology->trainers = topology->trainers ? topology->trainers : offered.trainers;
    topology->workers = topology->workers ? topology->workers : offered.workers;
}

static bool offer_text(const struct value *section, const char *key, const char **text,
                       struct error *error)
{
    return *text || setting_text(section, key, text, error);
}

static bool read_threads(const struct master *master, struct error *error)
{
    struct resources *resources = &master->submission->resources;
    const char *text = getenv("CPU_NUM");
    int threads = master->runner ? master->runner->most_threads : 0;
    if (!text_is_blank(text) && !text_to_int(text, 1, MAX_WORKERS, &threads))
        return fail_invalid(error, "CPU_NUM: expected a number of threads, not '%.60s'", text);
    if (!text_is_blank(text))
        master_offer_variable(master, "CPU_NUM",
                              arena_printf(master->submission->arena, "%d", threads));
    resources->cpus = resources->cpus ? resources->cpus : threads;
    return true;
}

/* PaddleRec's Kubernetes keys, and those of its early form. */
static bool read_engine(struct master *master, struct topology *offered, struct error *error)
{
    struct submission *submission = master->submission;
    const struct value *engine = NULL, *submit = NULL;
    const char *level = NULL;
    if (!setting_section(submission->file, "engine", &engine, error) ||
        !setting_section(engine, "submit", &submit, error) ||
        !offer_text(engine, "job_name", &submission->name, error) ||
        !offer_text(submit, "jobname", &submission->name, error) ||
        !offer_text(submit, "docker_image", &submission->image, error) ||
        !offer_text(submit, "memory", &submission->resources.memory, error) ||
        !offer_text(submit, "storage", &submission->resources.storage, error) ||
        !setting_text(submit, "log_level", &level, error) ||
        !setting_int(submit, "nodes", 1, MAX_NODES, &offered->nodes, error) ||
        !setting_int(submit, "trainer_num", 1, MAX_NODES, &offered->trainers, error) ||
        !setting_int(submit, "server_num", 0, MAX_NODES, &offered->servers, error))
        return false;
    if (level)
        master_offer_variable(master, "GLOG_v", level);
    master->is_upstreams |= engine != NULL;
    master->is_collective |= !master->runner && offered->trainers && !offered->servers;
    return !offered->trainers || read_threads(master, error);
}

/* One file serves all of a config's runners, so each takes the counts that mean something to it. */
static void keep_own_counts(const struct master *master)
{
    struct topology *topology = &master->submission->job.topology;
    if (!master->runner->is_collective) {
        topology->workers = 0;
        return;
    }
    if (!topology->nodes)
        topology->nodes = topology->min_nodes = topology->trainers;
    topology->servers = topology->trainers = 0;
}

bool master_read(struct master *master, struct error *error)
{
    struct submission *submission = master->submission;
    struct topology offered = {0};
    master->exports = (struct table){submission->arena, "Submit Envs"};
    master->cloud = (struct table){submission->arena, "Cluster Envs"};
    master->splits_data = true;
    if (!flat_read(submission->arena, submission->file, &master->flat, error) ||
        !export_file(master, error))
        return false;
    export_role(master);
    if (master->flat.has_credentials)
        submission->private_file = submission->request->backend_path;
    if (master->runner)
        keep_own_counts(master);
    const struct value *backend = value_get(submission->file, "backend");
    bool is_cloud =
        backend && strcasecmp(backend->text, "PaddleCloud") == 0 &&
        (value_get(submission->file, "submit") || !value_get(submission->file, "engine"));
    if (!read_engine(master, &offered, error) ||
        (is_cloud && !paddlecloud_read(master, &offered, error)))
        return false;
    master->is_upstreams |= is_cloud;
    offer_counts(master, offered);
    return setting_switch(submission->file, "split_data", &master->splits_data, error);
}

void master_print(const struct master *master)
{
    FILE *stream = table_stream(master->submission->request);
    table_print(&master->exports, stream);
    if (master->cloud.names.count > 0)
        table_print(&master->cloud, stream);
}
