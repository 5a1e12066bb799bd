#include "submit/paddlerec/paddlecloud.h"

#include "base/log.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/back_end.h"
#include "submit/settings.h"

#include <string.h>
#include <strings.h>

#define THREADS "(the most threads)"
#define FLAG(name, fallback)                                                                     \
    {                                                                                            \
        "FLAGS_" name, "config.communicator.FLAGS_" name, (fallback), .for_nodes = "FLAGS_" name \
    }

struct cloud_key {
    const char *variable, *path, *fallback;
    enum {
        OPTIONAL,
        ADVISED,
        CREDENTIAL,
        REQUIRED,
    } need;
    const char *for_nodes; /* the name under which they get it, or NULL */
};

static const struct cloud_key common_keys[] = {
    {"FS_NAME", "config.fs_name", "", CREDENTIAL, "fs_name"},
    {"FS_UGI", "config.fs_ugi", "", CREDENTIAL},
    {"OUTPUT_PATH", "config.output_path", "", ADVISED, "output_path"},
    {"PADDLE_VERSION", "config.paddle_version", "1.7.2"},
    {"USE_PYTHON3", "config.use_python3", "0", OPTIONAL, "use_python3"},
    FLAG("communicator_is_sgd_optimizer", "0"),
    FLAG("communicator_send_queue_size", THREADS),
    FLAG("communicator_thread_pool_size", "32"),
    FLAG("communicator_max_merge_var_num", THREADS),
    FLAG("communicator_max_send_grad_num_before_recv", THREADS),
    FLAG("communicator_fake_rpc", "0"),
    FLAG("rpc_retry_times", "3"),
    {"AK", "submit.ak", "", CREDENTIAL},
    {"SK", "submit.sk", "", CREDENTIAL},
    {"PRIORITY", "submit.priority", "high"},
    {"JOB_NAME", "submit.job_name", "PaddleRecClusterJob"},
    {"GROUP_NAME", "submit.group", "paddle"},
    {"START_CMD", "submit.start_cmd", "python -m paddlerec.run -m config.yaml"},
    {"FILES", "submit.files", "", REQUIRED},
    {0},
};

static const struct cloud_key mpi_keys[] = {
    {"DISTRIBUTE_MODE", NULL, "PS_CPU_MPI"},
    {"TRAIN_DATA_PATH", "config.train_data_path", "", REQUIRED, "train_data_path"},
    {"TEST_DATA_PATH", "config.test_data_path", "", ADVISED, "test_data_path"},
    {"THIRDPARTY_PATH", "config.thirdparty_path", "", ADVISED, "thirdparty_path"},
    {"MPI_NODES", "submit.nodes", "1"},
    {0},
};

static const struct cloud_key k8s_ps_keys[] = {
    {"AFS_REMOTE_MOUNT_POINT", "config.afs_remote_mount_point", "", ADVISED,
     "AFS_REMOTE_MOUNT_POINT"},
    {"DISTRIBUTE_MODE", NULL, "PS_CPU_K8S"},
    {"K8S_TRAINERS", "submit.k8s_trainers", "1"},
    {"K8S_CPU_CORES", "submit.k8s_cpu_cores", "2"},
    {"K8S_PS_NUM", "submit.k8s_ps_num", "1"},
    {"K8S_PS_CORES", "submit.k8s_ps_cores", "2"},
    {0},
};

static const struct cloud_key k8s_collective_keys[] = {
    {"AFS_REMOTE_MOUNT_POINT", "config.afs_remote_mount_point", "", ADVISED,
     "AFS_REMOTE_MOUNT_POINT"},
    {"DISTRIBUTE_MODE", NULL, "COLLECTIVE_GPU_K8S"},
    {"K8S_TRAINERS", "submit.k8s_trainers", "1"},
    {"K8S_GPU_CARD", "submit.k8s_gpu_card", "1"},
    {"K8S_CPU_CORES", "submit.k8s_cpu_cores", "1"},
    {0},
};

/* `nearest` is the value, or else the last thing on the way to it. */
static const struct value *follow(const struct submission *submission, const char *path,
                                  const struct value **nearest)
{
    struct strlist keys = strlist_split(submission->arena, path, '.');
    const struct value *value = path ? submission->file : NULL;
    *nearest = submission->file;
    for (int i = 0; value && i < keys.count; i++)
        if ((value = value_get(value, keys.items[i])))
            *nearest = value;
    return value;
}

/* Another back end needs none of them, so there only the credentials are worth a word. */
static bool heed_absence(const struct master *master, const struct cloud_key *key,
                         const struct value *nearest, struct error *error)
{
    bool is_for_cloud = !master->submission->back_end;
    if (key->need == REQUIRED && is_for_cloud)
        return fail_invalid(error, "%s:%d: %s is empty or missing, and PaddleCloud needs it",
                            nearest->file, nearest->line, key->path);
    if (key->need == CREDENTIAL || (key->need == ADVISED && is_for_cloud))
        log_warning("warning: %s:%d: %s is empty or missing%s", nearest->file, nearest->line,
                    key->path,
                    key->need == CREDENTIAL ? "; only PaddleCloud itself would need it" : "");
    return true;
}

static bool read_keys(struct master *master, const struct cloud_key *keys, struct error *error)
{
    const char *threads = arena_printf(master->submission->arena, "%d",
                                       master->runner ? master->runner->most_threads : 1);
    for (const struct cloud_key *key = keys; key->variable; key++) {
        const struct value *nearest, *value = follow(master->submission, key->path, &nearest);
        const struct flat_entry *entry = flat_find(&master->flat, value);
        const char *fallback = text_equal(key->fallback, THREADS) ? threads : key->fallback;
        const char *shown = entry ? entry->shown : fallback;
        table_set(&master->cloud, key->variable, shown);
        if (text_is_blank(shown) && !heed_absence(master, key, nearest, error))
            return false;
        if (key->for_nodes && (entry ? entry->text : master->runner ? fallback : NULL))
            master_offer_variable(master, key->for_nodes, entry ? entry->text : fallback);
    }
    return true;
}

static bool read_mpi(struct master *master, const struct value *submit, struct topology *offered,
                     struct error *error)
{
    const struct runner *runner = master->runner;
    if (runner && (runner->on_gpu || !text_equal(runner->fleet_mode, "ps")))
        return value_refuse(
            value_get(master->submission->file, "cluster_type"), error,
            "mpi runs only fleet_mode ps on cpu, which the runner %s is not; use k8s",
            runner->name);
    offered->nodes = 1;
    /* PaddleCloud gives each node its own part of the data. One machine has only one directory. */
    master->splits_data = master->submission->back_end == &local_back_end;
    master_offer_variable(master, "FLAGS_rpc_deadline", "300000");
    return read_keys(master, mpi_keys, error) &&
           setting_int(submit, "nodes", 1, MAX_NODES, &offered->nodes, error);
}

static bool read_k8s_ps(struct master *master, const struct value *submit, struct topology *offered,
                        struct error *error)
{
    struct submission *submission = master->submission;
    int cores = 2, server_cores = 2;
    if (master->runner && master->runner->on_gpu)
        return value_refuse(
            value_get(master->runner->keys, "device"), error,
            "PaddleCloud has no parameter servers for GPUs; add 'fleet_mode: collective'");
    offered->trainers = offered->servers = 1;
    if (!read_keys(master, k8s_ps_keys, error) ||
        !setting_int(submit, "k8s_trainers", 1, MAX_NODES, &offered->trainers, error) ||
        !setting_int(submit, "k8s_cpu_cores", 1, MAX_WORKERS, &cores, error) ||
        !setting_int(submit, "k8s_ps_num", 1, MAX_NODES, &offered->servers, error) ||
        !setting_int(submit, "k8s_ps_cores", 1, MAX_WORKERS, &server_cores, error))
        return false;
    if (!submission->resources.cpus) {
        submission->resources.cpus = cores;
        submission->server_resources.cpus = server_cores;
    }
    return true;
}

static bool read_k8s_collective(struct master *master, const struct value *submit,
                                struct topology *offered, struct error *error)
{
    struct submission *submission = master->submission;
    int cores = 1, cards = 1;
    offered->trainers = 1;
    if (!read_keys(master, k8s_collective_keys, error) ||
        !setting_int(submit, "k8s_trainers", 1, MAX_NODES, &offered->trainers, error) ||
        !setting_int(submit, "k8s_gpu_card", 0, MAX_WORKERS, &cards, error) ||
        !setting_int(submit, "k8s_cpu_cores", 1, MAX_WORKERS, &cores, error))
        return false;
    submission->resources.cpus = submission->resources.cpus ? submission->resources.cpus : cores;
    bool wants_gpus =
        master->runner ? master->runner->on_gpu : value_get(submit, "k8s_gpu_card") != NULL;
    if (wants_gpus && !value_get(submission->file, "gpus"))
        submission->resources.gpus = cards;
    offered->workers = master->runner ? cards : 0;
    return true;
}

static bool read_job(struct submission *submission, const struct value *submit, struct error *error)
{
    const struct value *command = value_get(submit, "start_cmd");
    if (!submission->start_cmd && command && (command->count > 0 || !text_is_blank(command->text)))
        submission->start_cmd = command;
    submission->files = submission->files ? submission->files : value_get(submit, "files");
    return submission->name || setting_text(submit, "job_name", &submission->name, error);
}

bool paddlecloud_read(struct master *master, struct topology *offered, struct error *error)
{
    const struct value *file = master->submission->file, *submit = NULL, *config = NULL;
    const char *type = NULL;
    if (!setting_section(file, "submit", &submit, error) ||
        !setting_section(file, "config", &config, error) ||
        !setting_text(file, "cluster_type", &type, error))
        return false;
    if (!type)
        return value_refuse(value_get(file, "backend"), error,
                            "PaddleCloud needs the key 'cluster_type', which is mpi or k8s");
    bool is_mpi = strcasecmp(type, "mpi") == 0;
    if (!is_mpi && strcasecmp(type, "k8s") != 0)
        return value_refuse(value_get(file, "cluster_type"), error,
                            "expected mpi or k8s, not '%.60s'", type);
    if (!read_keys(master, common_keys, error) || !read_job(master->submission, submit, error))
        return false;
    master_offer_variable(master, "GLOG_v", "0");
    if (is_mpi)
        return read_mpi(master, submit, offered, error);
    master->is_collective |= !master->runner && !value_get(submit, "k8s_ps_num");
    return master->is_collective ? read_k8s_collective(master, submit, offered, error)
                                 : read_k8s_ps(master, submit, offered, error);
}
