#include "job/paddle/env_files.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "job/paddle/common.h"
#include "job/paddle/worker_env.h"

#include <stdlib.h>
#include <string.h>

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

static void write_envlog(struct plan *plan, const struct worker_plan *worker, struct env *redacted)
{
    env_sort(redacted);
    struct role_counts counts = spec_own_roles(plan->spec);
    int number = paddle_worker_index(&counts, worker->local_rank);
    struct buffer lines = {0};
    buffer_add(&lines, strlist_join(redacted->arena, &redacted->entries, "\n"));
    buffer_add(&lines, "\n");
    plan_write_file(plan, paddle_log_path(plan, "envlog.%d", number), lines.data,
                    worker->streams[CHANNEL_STDOUT].truncate, PRIVATE_MODE);
    buffer_free(&lines);
}

static bool write_backup(const struct plan *plan, struct worker_plan *worker,
                         const struct env_dump *job, const struct env_dump *own)
{
    struct buffer json = {0};
    buffer_add(&json, "{");
    buffer_add(&json, job->json_members);
    buffer_printf(&json, ", %s}\n", own->json_members);
    bool written = plan_write_file(plan, env_get(&worker->variables, "PADDLE_BACKUP_ENV_PATH"),
                                   json.data, true, PRIVATE_MODE);
    buffer_free(&json);
    /* Paddle fails on a backup file that is named and cannot be read, and does well without one. */
    if (!written)
        env_unset(&worker->variables, "PADDLE_BACKUP_ENV_PATH");
    return written;
}

/* Each attempt adds to these files, which therefore cannot be pruned. */
static bool should_log_variables(const struct plan *plan)
{
    return plan->earlier_attempts < KEPT_ATTEMPTS;
}

/* Returns whether the worker has a backup file. */
static bool write_worker_files(struct plan *plan, struct worker_plan *worker,
                               const struct env_dump *job)
{
    struct arena scratch = {0};
    struct env_dump own = dump_env(&scratch, &worker->variables);
    struct env redacted = env_layer(&scratch, &job->redacted, &own.redacted);
    if (should_log_variables(plan))
        write_envlog(plan, worker, &redacted);
    bool backed_up = false;
    if (worker->role_rank.role == ROLE_TRAINER)
        backed_up = write_backup(plan, worker, job, &own);
    arena_free(&scratch);
    return backed_up;
}

static void write_pod_log(struct plan *plan, const struct env_dump *job)
{
    struct arena *arena = job->redacted.arena;
    const struct job_spec *spec = plan->spec;
    const char *path =
        paddle_log_path(plan, "%s.%s.log", text_as_file_name(arena, spec->job_id), spec->pod);
    plan_write_file(plan, path,
                    arena_printf(arena, "# attempt %d on %s\n%s\n", plan->generation->number,
                                 spec->host, strlist_join(arena, &job->redacted.entries, "\n")),
                    false, PRIVATE_MODE);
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
    struct env inherited = training_variables(&scratch, &plan->spec->inherited);
    for (int i = 0; i < plan->workers[0].variables.entries.count; i++)
        env_unset(&inherited, plan->workers[0].variables.entries.items[i]);
    struct env job_wide = env_layer(&scratch, &inherited, &plan->variables);
    env_sort(&job_wide);
    /* Encoded once, since the endpoint list grows with the job. */
    struct env_dump job = dump_env(&scratch, &job_wide);
    if (should_log_variables(plan))
        write_pod_log(plan, &job);
    bool backed_up = true;
    for (int i = 0; i < plan->spec->workers; i++)
        if (!write_worker_files(plan, &plan->workers[i], &job))
            backed_up = false;
    if (backed_up)
        unset_long_endpoint_list(plan);
    paddle_spill_long_variables(plan);
    arena_free(&scratch);
}
