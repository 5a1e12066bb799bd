#include "submit/paddlerec/master.h"

#include "base/array.h"
#include "base/log.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/back_end.h"
#include "submit/backend_file.h"
#include "submit/node_dir.h"
#include "submit/paddlerec/uploads.h"
#include "submit/yaml/pyyaml.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_VARIABLES = 2000,
    MAX_VARIABLE_BYTES = 128 * 1024 - 2, /* the kernel's limit, less "=" and the terminator */
};

struct flat_entry {
    const char *name;    /* the keys on its path, joined by "_"; a later entry overrides this one */
    const char *section; /* the first of those keys */
    const struct value *source;
    const char *text;  /* as Python prints it, or NULL for a credential, which is never exported */
    const char *shown; /* masked, if it looks like any kind of secret */
};

/* Sets a variable, unless the file sets it at its top level or in `env`. */
static void set_default_variable(const struct rec_master *master, const char *name,
                                 const char *text)
{
    const struct value *file = master->submission->file;
    if (!value_get(file, name) && !value_get(value_get(file, "env"), name))
        env_set(&master->submission->job.variables, name, text);
}

/* Reads a key, unless one of higher precedence has set `text`. */
static void default_text(struct fields *fields, const char *key, const char **text)
{
    if (!*text)
        field_text(fields, key, text);
}

/* Flattening the file */

/* PaddleCloud's ak, sk and ugi, also as the last part of a key such as fs_ugi. */
static bool names_credential(const char *key)
{
    const char *last = key ? key + strlen(key) : NULL;
    while (last && last > key && !strchr("_.-", last[-1]))
        last--;
    return last && (!strcasecmp(last, "ak") || !strcasecmp(last, "sk") || !strcasecmp(last, "ugi"));
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool holds_credential(const struct value *value)
{
    for (int i = 0; i < value->count; i++)
        if (holds_credential(value->items[i]))
            return true;
    return names_credential(value->key);
}

static bool is_empty(const struct value *value)
{
    return value->kind == VALUE_NULL || (value->count == 0 && !*value->text);
}

static bool add_entry(struct rec_master *master, struct flat_entry entry, bool is_credential,
                      struct error *error)
{
    struct submission *submission = master->submission;
    struct arena *arena = submission->arena;
    const struct value *value = entry.source;
    if (master->entry_count == MAX_VARIABLES)
        return value_fail(value, error, "a backend file can have %d values at most", MAX_VARIABLES);
    const struct value *workspace = value_get(value_get(submission->file, "engine"), "workspace");
    const char *text = value_python_text(arena, value);
    if (workspace)
        text = rec_replace_workspace(arena, text, workspace->text);
    entry.text = is_credential ? NULL : text;
    if (is_empty(value)) {
        entry.shown = text;
    } else if (is_credential) {
        entry.shown = MASK;
        submission->private_file = submission->request->backend_path;
    } else {
        entry.shown = env_table_masked(arena, entry.name, text, value->kind == VALUE_LIST);
    }
    *ARRAY_ADD(arena, master->entries, master->entry_count) = entry;
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool flatten(struct rec_master *master, struct flat_entry entry, bool is_in_credential,
                    struct error *error)
{
    const struct value *value = entry.source;
    if (value->kind != VALUE_MAP)
        return add_entry(master, entry, is_in_credential || holds_credential(value), error);
    for (int i = 0; i < value->count; i++) {
        struct flat_entry child = {.section = entry.section, .source = value->items[i]};
        child.name =
            arena_printf(master->submission->arena, "%s_%s", entry.name, child.source->key);
        if (!flatten(master, child, is_in_credential || names_credential(value->key), error))
            return false;
    }
    return true;
}

/* PaddleCloud's keys */

/* As a default, stands for the largest thread_num of the runner's phases. */
#define THREADS "(the most threads)"
#define FLAG(name, fallback)                                                                       \
    {                                                                                              \
        "FLAGS_" name, "config.communicator.FLAGS_" name, (fallback), .exported_as = "FLAGS_" name \
    }

struct cloud_key {
    const char *variable, *path, *default_text;
    enum {
        KEY_OPTIONAL,
        KEY_RECOMMENDED,
        KEY_CREDENTIAL,
        KEY_REQUIRED,
    } need;
    const char *exported_as; /* the variable that workers get it in, or NULL */
};

static const struct cloud_key common_keys[] = {
    {"FS_NAME", "config.fs_name", "", .need = KEY_CREDENTIAL, .exported_as = "fs_name"},
    {"FS_UGI", "config.fs_ugi", "", .need = KEY_CREDENTIAL},
    {"OUTPUT_PATH", "config.output_path", "", .need = KEY_RECOMMENDED,
     .exported_as = "output_path"},
    {"PADDLE_VERSION", "config.paddle_version", "1.7.2"},
    {"USE_PYTHON3", "config.use_python3", "0", .exported_as = "use_python3"},
    FLAG("communicator_is_sgd_optimizer", "0"),
    FLAG("communicator_send_queue_size", THREADS),
    FLAG("communicator_thread_pool_size", "32"),
    FLAG("communicator_max_merge_var_num", THREADS),
    FLAG("communicator_max_send_grad_num_before_recv", THREADS),
    FLAG("communicator_fake_rpc", "0"),
    FLAG("rpc_retry_times", "3"),
    {"AK", "submit.ak", "", .need = KEY_CREDENTIAL},
    {"SK", "submit.sk", "", .need = KEY_CREDENTIAL},
    {"PRIORITY", "submit.priority", "high"},
    {"JOB_NAME", "submit.job_name", "PaddleRecClusterJob"},
    {"GROUP_NAME", "submit.group", "paddle"},
    {"START_CMD", "submit.start_cmd", "python -m paddlerec.run -m config.yaml"},
    {"FILES", "submit.files", "", .need = KEY_REQUIRED},
    {0},
};

static const struct cloud_key mpi_keys[] = {
    {"DISTRIBUTE_MODE", NULL, "PS_CPU_MPI"},
    {"TRAIN_DATA_PATH", "config.train_data_path", "", .need = KEY_REQUIRED,
     .exported_as = "train_data_path"},
    {"TEST_DATA_PATH", "config.test_data_path", "", .need = KEY_RECOMMENDED,
     .exported_as = "test_data_path"},
    {"THIRDPARTY_PATH", "config.thirdparty_path", "", .need = KEY_RECOMMENDED,
     .exported_as = "thirdparty_path"},
    {"MPI_NODES", "submit.nodes", "1"},
    {0},
};

static const struct cloud_key k8s_ps_keys[] = {
    {"AFS_REMOTE_MOUNT_POINT", "config.afs_remote_mount_point", "", .need = KEY_RECOMMENDED,
     .exported_as = "AFS_REMOTE_MOUNT_POINT"},
    {"DISTRIBUTE_MODE", NULL, "PS_CPU_K8S"},
    {"K8S_TRAINERS", "submit.k8s_trainers", "1"},
    {"K8S_CPU_CORES", "submit.k8s_cpu_cores", "2"},
    {"K8S_PS_NUM", "submit.k8s_ps_num", "1"},
    {"K8S_PS_CORES", "submit.k8s_ps_cores", "2"},
    {0},
};

static const struct cloud_key k8s_collective_keys[] = {
    {"AFS_REMOTE_MOUNT_POINT", "config.afs_remote_mount_point", "", .need = KEY_RECOMMENDED,
     .exported_as = "AFS_REMOTE_MOUNT_POINT"},
    {"DISTRIBUTE_MODE", NULL, "COLLECTIVE_GPU_K8S"},
    {"K8S_TRAINERS", "submit.k8s_trainers", "1"},
    {"K8S_GPU_CARD", "submit.k8s_gpu_card", "1"},
    {"K8S_CPU_CORES", "submit.k8s_cpu_cores", "1"},
    {0},
};

/* The entry at a dotted path, or NULL. `nearest` is its value or the closest ancestor there is. */
static const struct flat_entry *find_entry(const struct rec_master *master, const char *path,
                                           const struct value **nearest)
{
    struct strlist keys = strlist_split(master->submission->arena, path, '.');
    const struct value *value = path ? master->submission->file : NULL;
    *nearest = master->submission->file;
    for (int i = 0; value && i < keys.count; i++) {
        value = value_get(value, keys.items[i]);
        *nearest = value ? value : *nearest;
    }
    for (int i = 0; i < master->entry_count; i++)
        if (master->entries[i].source == value)
            return &master->entries[i];
    return NULL;
}

/* Another back end needs none of them, so there only missing credentials get a warning. */
static bool report_missing_key(const struct rec_master *master, const struct cloud_key *key,
                               const struct value *nearest, struct error *error)
{
    bool is_for_cloud = !master->submission->back_end;
    if (key->need == KEY_REQUIRED && is_for_cloud)
        return fail_invalid(error, "%s:%d: %s is empty or missing, and PaddleCloud needs it",
                            nearest->file, nearest->line, key->path);
    if (key->need == KEY_CREDENTIAL || (key->need == KEY_RECOMMENDED && is_for_cloud))
        log_warning("warning: %s:%d: %s is empty or missing%s", nearest->file, nearest->line,
                    key->path,
                    key->need == KEY_CREDENTIAL ? "; only PaddleCloud itself would need it" : "");
    return true;
}

static bool read_cloud_keys(struct rec_master *master, const struct cloud_key *keys,
                            struct error *error)
{
    const char *threads = arena_printf(master->submission->arena, "%d",
                                       master->runner ? master->runner->max_threads : 1);
    for (const struct cloud_key *key = keys; key->variable; key++) {
        const struct value *nearest;
        const struct flat_entry *entry = find_entry(master, key->path, &nearest);
        const char *fallback = text_equal(key->default_text, THREADS) ? threads : key->default_text;
        const char *shown = entry ? entry->shown : fallback;
        env_table_set(&master->cloud, key->variable, shown);
        if (text_is_blank(shown) && !report_missing_key(master, key, nearest, error))
            return false;
        /* A job with no config.yaml gets only what the file sets. */
        const char *text = entry ? entry->text : master->runner ? fallback : NULL;
        if (key->exported_as && text)
            set_default_variable(master, key->exported_as, text);
    }
    return true;
}

static bool read_mpi(struct rec_master *master, struct fields *submit, struct topology *counts,
                     struct error *error)
{
    const struct rec_runner *runner = master->runner;
    if (runner && (runner->on_gpu || !text_equal(runner->fleet_mode, "ps")))
        return value_fail(value_get(master->submission->file, "cluster_type"), error,
                          "mpi runs only fleet_mode ps on cpu, which the runner %s is not; use k8s",
                          runner->name);
    counts->nodes = 1;
    /* PaddleCloud gives each node its own part of the data. One machine has only one directory. */
    master->splits_data = master->submission->back_end == &local_back_end;
    set_default_variable(master, "FLAGS_rpc_deadline", "300000");
    if (!read_cloud_keys(master, mpi_keys, error))
        return false;
    field_int(submit, "nodes", &counts->nodes, 1, MAX_NODES);
    return fields_ok(submit);
}

static bool read_k8s_ps(struct rec_master *master, struct fields *submit, struct topology *counts,
                        struct error *error)
{
    struct submission *submission = master->submission;
    int cores = 2, server_cores = 2;
    if (master->runner && master->runner->on_gpu)
        return value_fail(
            value_get(master->runner->keys, "device"), error,
            "PaddleCloud has no parameter servers for GPUs; add 'fleet_mode: collective'");
    counts->trainers = counts->servers = 1;
    if (!read_cloud_keys(master, k8s_ps_keys, error))
        return false;
    field_int(submit, "k8s_trainers", &counts->trainers, 1, MAX_NODES);
    field_int(submit, "k8s_cpu_cores", &cores, 1, MAX_WORKERS);
    field_int(submit, "k8s_ps_num", &counts->servers, 1, MAX_NODES);
    field_int(submit, "k8s_ps_cores", &server_cores, 1, MAX_WORKERS);
    if (!submission->resources.cpus) {
        submission->resources.cpus = cores;
        submission->server_resources.cpus = server_cores;
    }
    return fields_ok(submit);
}

static bool read_k8s_collective(struct rec_master *master, struct fields *submit,
                                struct topology *counts, struct error *error)
{
    struct submission *submission = master->submission;
    int cores = 1, cards = 1;
    counts->trainers = 1;
    if (!read_cloud_keys(master, k8s_collective_keys, error))
        return false;
    field_int(submit, "k8s_trainers", &counts->trainers, 1, MAX_NODES);
    field_int(submit, "k8s_gpu_card", &cards, 0, MAX_WORKERS);
    field_int(submit, "k8s_cpu_cores", &cores, 1, MAX_WORKERS);
    submission->resources.cpus = submission->resources.cpus ? submission->resources.cpus : cores;
    bool wants_gpus =
        master->runner ? master->runner->on_gpu : value_get(submit->map, "k8s_gpu_card") != NULL;
    if (wants_gpus && !value_get(submission->file, "gpus"))
        submission->resources.gpus = cards;
    counts->workers = master->runner ? cards : 0;
    return fields_ok(submit);
}

static bool read_paddlecloud(struct rec_master *master, struct topology *counts,
                             struct error *error)
{
    struct submission *submission = master->submission;
    const char *type = NULL;
    struct fields file = fields_read_yaml(submission->file, submission->arena, error);
    struct fields submit = field_object(&file, "submit");
    field_object(&file, "config");
    field_text(&file, "cluster_type", &type);
    if (!fields_ok(&file))
        return false;
    if (!type)
        return value_fail(value_get(file.map, "backend"), error,
                          "PaddleCloud needs the key 'cluster_type', which is mpi or k8s");
    bool is_mpi = strcasecmp(type, "mpi") == 0;
    if (!is_mpi && strcasecmp(type, "k8s") != 0)
        field_fail(&file, "cluster_type", "mpi or k8s");
    if (!fields_ok(&file) || !read_cloud_keys(master, common_keys, error))
        return false;

    const struct value *start_cmd = field_yaml(&submit, "start_cmd");
    if (!submission->start_cmd && start_cmd && !is_empty(start_cmd))
        submission->start_cmd = start_cmd;
    if (!submission->files)
        submission->files = value_get(submit.map, "files");
    default_text(&submit, "job_name", &submission->name);
    if (!fields_ok(&submit))
        return false;
    set_default_variable(master, "GLOG_v", "0");
    if (is_mpi)
        return read_mpi(master, &submit, counts, error);
    master->is_collective |= !master->runner && !value_get(submit.map, "k8s_ps_num");
    return master->is_collective ? read_k8s_collective(master, &submit, counts, error)
                                 : read_k8s_ps(master, &submit, counts, error);
}

/* Every form of the file */

FILE *rec_table_stream(const struct submit_request *request)
{
    return request->detached && !request->dry_run ? stderr : stdout;
}

static bool export_file(struct rec_master *master, struct error *error)
{
    struct submission *submission = master->submission;
    const struct value *file = submission->file, *env = value_get(file, "env");
    for (int i = 0; file && i < file->count; i++) {
        const struct value *value = file->items[i];
        struct flat_entry entry = {.name = value->key, .section = value->key, .source = value};
        if (!flatten(master, entry, false, error))
            return false;
    }
    for (int i = 0; i < master->entry_count; i++) {
        const struct flat_entry *entry = &master->entries[i];
        env_table_set(&master->exports, entry->name, entry->shown);
        /* Longboat's own keys have had their effect, and may hold secrets not meant for workers. */
        bool is_own = backend_file_owns(entry->section) && !text_equal(entry->section, "backend");
        if (!entry->text || is_own || value_get(env, entry->name))
            continue;
        if (strlen(entry->name) + strlen(entry->text) > MAX_VARIABLE_BYTES)
            return value_fail(entry->source, error, "a variable can have 128 KiB at most");
        if (!submission_set_variable(submission, entry->source, entry->name, entry->text, error))
            return false;
    }
    return true;
}

static void export_variable(struct rec_master *master, const char *name, const char *text)
{
    env_table_set(&master->exports, name, text);
    env_set(&master->submission->job.variables, name, text);
}

static void export_role(struct rec_master *master)
{
    const struct rec_runner *runner = master->runner;
    const struct submit_request *request = master->submission->request;
    env_table_set(&master->exports, "engine_role", "MASTER");
    if (runner) {
        const char *threads = arena_printf(request->arena, "%d", runner->max_threads);
        export_variable(master, "engine_mode", runner->name);
        env_table_set(&master->exports, "engine_run_config", runner->config->root->file);
        env_set(&master->submission->job.variables, "engine_run_config",
                rec_uploads_config_path(master->submission, runner->config));
        export_variable(master, "max_thread_num", threads);
        export_variable(master, "fleet_mode", rec_runner_fleet_mode(runner));
        export_variable(master, "device", runner->on_gpu ? "GPU" : "CPU");
        set_default_variable(master, "CPU_NUM", threads);
        /* Each launcher creates it, since one on this machine would be of no use to the nodes. */
        if (value_get(value_get(master->submission->file, "engine"), "backend"))
            env_table_set(&master->exports, "engine_temp_path", "(a fresh directory on each node)");
    }
    if (request->backend_path)
        env_table_set(&master->exports, "backend_yaml", request->backend_path);
    /* In PaddleRec, the directory of its submission scripts. */
    env_table_set(&master->exports, "abs_dir",
                  dirname(arena_strdup(request->arena, own_program_path(request->arena))));
}

/* Fills the counts that Longboat's own keys have not set. */
static void apply_default_counts(const struct rec_master *master, struct topology counts)
{
    struct topology *topology = &master->submission->job.topology;
    if (master->is_collective) {
        counts.nodes = counts.nodes ? counts.nodes : counts.trainers;
        counts.servers = counts.trainers = 0;
    }
    if (!topology->nodes)
        topology->nodes = topology->min_nodes = counts.nodes;
    topology->servers = topology->servers ? topology->servers : counts.servers;
    topology->trainers = topology->trainers ? topology->trainers : counts.trainers;
    topology->workers = topology->workers ? topology->workers : counts.workers;
}

static bool read_threads(const struct rec_master *master, struct error *error)
{
    struct resources *resources = &master->submission->resources;
    const char *text = getenv("CPU_NUM");
    int threads = master->runner ? master->runner->max_threads : 0;
    if (!text_is_blank(text) && !text_to_int(text, 1, MAX_WORKERS, &threads))
        return fail_invalid(error, "CPU_NUM: expected a number of threads, not '%.60s'", text);
    if (!text_is_blank(text))
        set_default_variable(master, "CPU_NUM",
                             arena_printf(master->submission->arena, "%d", threads));
    resources->cpus = resources->cpus ? resources->cpus : threads;
    return true;
}

/* PaddleRec's Kubernetes keys, and those of its early form. */
static bool read_engine(struct rec_master *master, struct topology *counts, struct error *error)
{
    struct submission *submission = master->submission;
    const char *level = NULL;
    struct fields file = fields_read_yaml(submission->file, submission->arena, error);
    struct fields engine = field_object(&file, "engine");
    struct fields submit = field_object(&engine, "submit");
    default_text(&engine, "job_name", &submission->name);
    default_text(&submit, "jobname", &submission->name);
    default_text(&submit, "docker_image", &submission->image);
    default_text(&submit, "memory", &submission->resources.memory);
    default_text(&submit, "storage", &submission->resources.storage);
    field_text(&submit, "log_level", &level);
    field_int(&submit, "nodes", &counts->nodes, 1, MAX_NODES);
    field_int(&submit, "trainer_num", &counts->trainers, 1, MAX_NODES);
    field_int(&submit, "server_num", &counts->servers, 0, MAX_NODES);
    if (!fields_ok(&file))
        return false;
    if (level)
        set_default_variable(master, "GLOG_v", level);
    master->has_paddlerec_keys |= engine.map != NULL;
    master->is_collective |= !master->runner && counts->trainers && !counts->servers;
    if (!counts->trainers)
        return true;
    return read_threads(master, error);
}

/* One file serves all of a config's runners, so each takes the counts that mean something to it. */
static void keep_own_counts(const struct rec_master *master)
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

bool rec_master_read(struct rec_master *master, struct error *error)
{
    struct submission *submission = master->submission;
    struct topology counts = {0};
    master->exports = (struct env_table){.arena = submission->arena, .title = "Submit Envs"};
    master->cloud = (struct env_table){.arena = submission->arena, .title = "Cluster Envs"};
    master->splits_data = true;
    if (!export_file(master, error))
        return false;
    export_role(master);

    if (master->runner)
        keep_own_counts(master);
    const struct value *backend = value_get(submission->file, "backend");
    bool is_cloud =
        backend && strcasecmp(backend->text, "PaddleCloud") == 0 &&
        (value_get(submission->file, "submit") || !value_get(submission->file, "engine"));
    if (!read_engine(master, &counts, error) ||
        (is_cloud && !read_paddlecloud(master, &counts, error)))
        return false;
    master->has_paddlerec_keys |= is_cloud;
    apply_default_counts(master, counts);
    struct fields file = fields_read_yaml(submission->file, submission->arena, error);
    field_bool(&file, "split_data", &master->splits_data);
    return fields_ok(&file);
}

void rec_master_print(const struct rec_master *master)
{
    FILE *stream = rec_table_stream(master->submission->request);
    env_table_print(&master->exports, stream);
    if (master->cloud.names.count > 0)
        env_table_print(&master->cloud, stream);
}
