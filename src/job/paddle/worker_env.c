#include "job/paddle/worker_env.h"

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "job/paddle/common.h"
#include "job/torch_variables.h"

#include <stdlib.h>
#include <string.h>

const char *paddle_log_path(struct plan *plan, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *name = arena_vprintf(&plan->arena, format, arguments);
    va_end(arguments);
    return arena_printf(&plan->arena, "%s/%s", plan->dirs->logs, name);
}

const char *paddle_gloo_dir(struct plan *plan)
{
    return arena_printf(&plan->arena, "%s/gloo.%d", plan->spec->temp_dir, plan->generation->number);
}

const char *paddle_store_endpoint(struct plan *plan)
{
    return endpoint_format(&plan->arena, plan->generation->store_host,
                           plan->generation->store_port);
}

void paddle_set_log(struct plan *plan, struct worker_plan *worker, const char *stem, int number)
{
    worker->merged = true;
    worker->streams[CHANNEL_STDOUT] = (struct stream_plan){
        .path = paddle_log_path(plan, "%s.%d", stem, number),
        .truncate = plan->spec->paddle->overwrite_logs && plan->is_first,
    };
}

/* Paddle's launcher imports Paddle, which sets this, and so its workers have always had it. */
void paddle_limit_threads(struct plan *plan)
{
    if (!env_get(&plan->spec->inherited, "OMP_NUM_THREADS"))
        env_set(&plan->variables, "OMP_NUM_THREADS", "1");
}

void paddle_set_torch_env(struct plan *plan, struct worker_plan *worker)
{
    worker->error_file = arena_printf(&plan->arena, "%s/error.%d.%d.json", plan->dirs->own,
                                      plan->generation->number, worker->rank);
    torch_set_worker_env(worker);
}

void paddle_set_trainer_list(struct plan *plan)
{
    struct strlist trainers =
        strlist_slice(&plan->generation->endpoints, 0, generation_world_size(plan->generation));
    env_set_int(&plan->variables, "PADDLE_TRAINERS_NUM", trainers.count);
    env_set(&plan->variables, "PADDLE_TRAINER_ENDPOINTS",
            strlist_join(&plan->arena, &trainers, ","));
}

void paddle_plan_basic_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    struct env *env = &worker->variables;
    env_set_int(env, "PADDLE_TRAINER_ID", worker->rank);
    env_set(env, "PADDLE_CURRENT_ENDPOINT", plan->generation->endpoints.items[worker->rank]);
    if (settings->device_values.count > 0)
        env_set(env, settings->device_variable, settings->device_values.items[worker->local_rank]);
    paddle_set_log(plan, worker, "workerlog", worker->local_rank);
}

void paddle_plan_collective_job(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    paddle_set_trainer_list(plan);
    paddle_limit_threads(plan);
    torch_set_job_env(plan, &plan->variables, "default");
    if (settings->backend)
        env_set(&plan->variables, "PADDLE_DISTRI_BACKEND", settings->backend);
}

void paddle_plan_collective_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_plan_basic_worker(plan, worker);
    paddle_set_torch_env(plan, worker);
    env_set_int(&worker->variables, "PADDLE_RANK_IN_NODE", worker->local_rank);
    worker->streams[CHANNEL_STDOUT].shown = worker->local_rank == 0;
}

/* The files that record the environment */

enum {
    PRIVATE_MODE = 0600,
    DEFAULT_MAX_LIST_BYTES = 48000,
    /* Linux starts no program with an argument or variable of this size. */
    TOO_LONG_FOR_EXEC = 128 * 1024 - 1,
};

/* One set of variables, in the forms that the two kinds of file need. */
struct env_dump {
    struct env redacted;
    const char *json_members;
};

/* Any inherited variable could hold a secret, so only those that affect training are recorded. */
static struct env training_variables(struct arena *arena, const struct env *inherited)
{
    static const char *const prefixes[] = {"PADDLE_", "FLAGS_", "GLOG_", "NCCL_",  "GLOO_",
                                           "CUDA_",   "XPU",    "BKCL_", "TORCH_", "OMP_",
                                           "MKL_",    "PYTHON", "LD_",   "PATH=",  "TRAINER_IP_",
                                           "POD_IP=", NULL};
    struct env kept = {.arena = arena};
    for (int i = 0; i < inherited->entries.count; i++)
        if (text_starts_any(inherited->entries.items[i], prefixes))
            strlist_add(arena, &kept.entries, inherited->entries.items[i]);
    return kept;
}

static struct env_dump dump_env(struct arena *arena, const struct env *env)
{
    struct env_dump dump = {.redacted.arena = arena};
    json_t *object = json_object();
    for (int i = 0; i < env->entries.count; i++) {
        const char *entry = env_entry_redacted(arena, env->entries.items[i]);
        strlist_add(arena, &dump.redacted.entries, entry);
        json_object_set_new(object, env_entry_name(arena, entry),
                            json_text(env_entry_value(entry)));
    }
    char *members = json_dumps(object, JSON_EMBED | JSON_ENSURE_ASCII);
    dump.json_members = arena_strdup(arena, members ? members : "");
    free(members);
    json_decref(object);
    return dump;
}

/* Returns whether the worker has a backup file. */
static bool write_worker_files(struct plan *plan, struct worker_plan *worker,
                               const struct env_dump *job)
{
    struct arena scratch = {0};
    struct env_dump own = dump_env(&scratch, &worker->variables);
    if (plan->earlier_attempts < KEPT_ATTEMPTS) {
        struct env all = env_layer(&scratch, &job->redacted, &own.redacted);
        env_sort(&all);
        struct role_counts counts = spec_own_roles(plan->spec);
        int number = paddle_worker_index(&counts, worker->local_rank);
        plan_write_file(plan, paddle_log_path(plan, "envlog.%d", number),
                        arena_printf(&scratch, "%s\n", strlist_join(&scratch, &all.entries, "\n")),
                        worker->streams[CHANNEL_STDOUT].truncate, PRIVATE_MODE);
    }
    bool backed_up = false;
    if (worker->role_rank.role == ROLE_TRAINER) {
        const char *json =
            arena_printf(&scratch, "{%s, %s}\n", job->json_members, own.json_members);
        backed_up = plan_write_file(plan, env_get(&worker->variables, "PADDLE_BACKUP_ENV_PATH"),
                                    json, true, PRIVATE_MODE);
    }
    /* Paddle fails on a backup file that is named and cannot be read, and does well without one. */
    if (!backed_up)
        env_unset(&worker->variables, "PADDLE_BACKUP_ENV_PATH");
    arena_free(&scratch);
    return backed_up;
}

static void unset_long_endpoint_list(struct plan *plan)
{
    int limit;
    if (!text_to_int(env_get_or(&plan->spec->inherited, "PADDLE_ENV_LIMIT_LEN", ""), 0, INT_MAX,
                     &limit))
        limit = DEFAULT_MAX_LIST_BYTES;
    if (strlen(env_get_or(&plan->variables, "PADDLE_TRAINER_ENDPOINTS", "")) >= (size_t)limit)
        env_unset(&plan->variables, "PADDLE_TRAINER_ENDPOINTS");
}

void paddle_spill_long_variables(struct plan *plan)
{
    struct env spilled = {.arena = &plan->arena};
    for (int i = 0; i < plan->variables.entries.count; i++)
        if (strlen(plan->variables.entries.items[i]) >= TOO_LONG_FOR_EXEC)
            strlist_add(&plan->arena, &spilled.entries, plan->variables.entries.items[i]);
    if (spilled.entries.count == 0)
        return;
    const char *path = paddle_log_path(plan, "backup_env.json");
    const char *text =
        arena_printf(&plan->arena, "{%s}\n", dump_env(&plan->arena, &spilled).json_members);
    bool is_written = plan_write_file(plan, path, text, true, PRIVATE_MODE);
    if (!is_written && plan->dirs->has_temp) {
        path = arena_printf(&plan->arena, "%s/backup_env.json", plan->spec->temp_dir);
        is_written = file_write(path, text, true, PRIVATE_MODE);
    }
    if (is_written)
        env_set(&plan->variables, "PADDLE_BACKUP_ENV_PATH", path);
    for (int i = 0; i < spilled.entries.count; i++) {
        env_unset(&plan->variables, spilled.entries.items[i]);
        /* Or an inherited value would show through. */
        if (env_get(&plan->spec->inherited, spilled.entries.items[i]))
            env_set(&plan->variables, env_entry_name(&plan->arena, spilled.entries.items[i]), "");
    }
}

void paddle_write_env_files(struct plan *plan)
{
    struct arena scratch = {0};
    const struct job_spec *spec = plan->spec;
    struct env inherited = training_variables(&scratch, &spec->inherited);
    for (int i = 0; i < plan->workers[0].variables.entries.count; i++)
        env_unset(&inherited, plan->workers[0].variables.entries.items[i]);
    struct env job_wide = env_layer(&scratch, &inherited, &plan->variables);
    env_sort(&job_wide);
    /* Encoded once, since the endpoint list grows with the job. */
    struct env_dump job = dump_env(&scratch, &job_wide);
    /* Each attempt adds to the pod log and the envlogs, which therefore cannot be pruned. */
    if (plan->earlier_attempts < KEPT_ATTEMPTS) {
        const char *name = text_as_file_name(&scratch, spec->job_id);
        const char *text =
            arena_printf(&scratch, "# attempt %d on %s\n%s\n", plan->generation->number, spec->host,
                         strlist_join(&scratch, &job.redacted.entries, "\n"));
        plan_write_file(plan, paddle_log_path(plan, "%s.%s.log", name, spec->pod), text, false,
                        PRIVATE_MODE);
    }
    bool backed_up = true;
    for (int i = 0; i < plan->spec->workers; i++)
        if (!write_worker_files(plan, &plan->workers[i], &job))
            backed_up = false;
    if (backed_up)
        unset_long_endpoint_list(plan);
    paddle_spill_long_variables(plan);
    arena_free(&scratch);
}
