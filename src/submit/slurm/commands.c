#include "submit/slurm/commands.h"

#include "base/env.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "submit/interrupts.h"

#include <limits.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Free text comes last. A user or a site may rename a job, but not its script. */
#define FIELDS                                                                                     \
    "JobID:|,State:|,exit_code:|,RestartCnt:|,Requeue:|,PreemptTime:|,NodeList:|,Reason:|,Name:|," \
    "Command:|"
#define DIGITS "0123456789"

enum {
    FIELD_NUMBER,
    FIELD_STATE,
    FIELD_EXIT_CODE,
    FIELD_RESTARTS,
    FIELD_REQUEUE,
    FIELD_PREEMPT_TIME,
    FIELD_NODES,
    FIELD_REASON,
    FIELD_NAME,
};

enum {
    CONTROLLER_TIMEOUT = 30000,
    MAX_NUMBER_DIGITS = 10,
};

bool sbatch_parse(struct arena *arena, const char *output, struct slurm_job_id *job)
{
    /* A site's wrapper may print a banner before it. */
    struct strlist lines = strlist_split(arena, output, '\n');
    for (int i = lines.count - 1; i >= 0; i--) {
        const char *line = lines.items[i];
        size_t length = strspn(line, DIGITS);
        if (length == 0 || length > MAX_NUMBER_DIGITS || (line[length] && line[length] != ';'))
            continue;
        job->number = arena_strndup(arena, line, length);
        job->cluster = line[length] && line[length + 1] ? line + length + 1 : NULL;
        return true;
    }
    return false;
}

struct slurm_job_id slurm_own_job(const char *id)
{
    const char *number = getenv("SLURM_JOB_ID");
    return (struct slurm_job_id){.id = id, .number = number ? number : "0"};
}

int slurm_own_restarts(void)
{
    const char *text = getenv("SLURM_RESTART_COUNT");
    int restarts;
    return text && text_to_int(text, 0, INT_MAX, &restarts) ? restarts : 0;
}

static void unset_all(const char *const *prefixes, const char *const *exceptions)
{
    struct arena arena = {0};
    struct env env = env_from(&arena, environ);
    for (int i = 0; i < env.entries.count; i++) {
        const char *entry = env.entries.items[i];
        if (text_starts_any(entry, prefixes) && !text_starts_any(entry, exceptions))
            unsetenv(env_entry_name(&arena, entry));
    }
    arena_free(&arena);
}

void slurm_unset_filters(void)
{
    unset_all(ARGV("SQUEUE_", "SCANCEL_", "SBATCH_ARRAY_INX=", "SBATCH_WAIT=", "SLURM_LABELIO=",
                   "SLURM_UNBUFFEREDIO=", "SLURM_STDINMODE=", "SLURM_STDOUTMODE=",
                   "SLURM_STDERRMODE=", "SLURM_TIME_FORMAT=", "SLURM_BITSTR_LEN="),
              ARGV(NULL));
}

void slurm_unset_allocation(void)
{
    slurm_unset_filters();
    if (getenv("SLURM_JOB_ID") || getenv("SLURM_JOBID"))
        unset_all(ARGV("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "CUDA_VISIBLE_DEVICES=",
                       "ROCR_VISIBLE_DEVICES=", "GPU_DEVICE_ORDINAL=", "ZE_AFFINITY_MASK="),
                  ARGV("SLURM_CONF", "SLURM_CLUSTERS=", "SLURM_JWT="));
}

/* Some versions give the script's wait status, and others "CODE:SIGNAL". */
static bool read_exit_code(struct arena *arena, const char *text, int *wait_status)
{
    struct strlist parts = strlist_split(arena, text, ':');
    int code, signal;
    if (parts.count != 2)
        return text_to_int(text, 0, INT_MAX, wait_status);
    if (!text_to_int(parts.items[0], 0, UINT8_MAX, &code) ||
        !text_to_int(parts.items[1], 0, UINT8_MAX, &signal))
        return false;
    *wait_status = code << 8 | signal;
    return true;
}

static bool read_fields(struct arena *arena, const char *const *fields, struct slurm_job_info *info)
{
    *info = (struct slurm_job_info){
        .is_known = true,
        .state = fields[FIELD_STATE],
        .reason = text_equal(fields[FIELD_REASON], "None") ? "" : fields[FIELD_REASON],
        .nodes = fields[FIELD_NODES],
        .may_requeue = !text_equal(fields[FIELD_REQUEUE], "0"),
        .is_preempted = strpbrk(fields[FIELD_PREEMPT_TIME], DIGITS) != NULL,
    };
    if (!read_exit_code(arena, fields[FIELD_EXIT_CODE], &info->wait_status))
        info->wait_status = 0;
    return *info->state && text_to_int(fields[FIELD_RESTARTS], 0, INT_MAX, &info->restarts);
}

bool squeue_parse(struct arena *arena, const char *output, const struct slurm_job_id *job,
                  struct slurm_job_info *info)
{
    const char *start = arena_printf(arena, "\n%s|", job->number);
    const char *text = arena_printf(arena, "\n%s", output);
    *info = (struct slurm_job_info){.state = "", .reason = "", .nodes = ""};
    /* In a federation, the clusters that did not get the job list it as revoked. */
    for (const char *line = strstr(text, start); line; line = strstr(line + 1, start)) {
        struct strlist fields = strlist_split(arena, line, '|');
        if (fields.count <= FIELD_NAME)
            return false;
        if (strstr(line, job->id) && !text_equal(fields.items[FIELD_STATE], "REVOKED"))
            return read_fields(arena, fields.items, info);
    }
    return true;
}

bool slurm_state_is(const struct slurm_job_info *info, const char *state)
{
    return text_equal(info->state, state);
}

bool slurm_state_is_queued(const struct slurm_job_info *info)
{
    static const char *const states[] = {"PENDING",      "CONFIGURING", "REQUEUE", "RESV_DEL_HOLD",
                                         "SPECIAL_EXIT", "EXPEDITING",  NULL};
    return text_starts_any(info->state, states);
}

/* A query can be interrupted, and an action cannot. */
static bool run(struct arena *arena, const char *cluster, const char *const *command, bool is_query,
                struct subprocess_result *result, struct error *error)
{
    struct strlist argv = {0};
    strlist_add(arena, &argv, command[0]);
    argv_add_option(arena, &argv, "clusters", cluster);
    argv_extend(arena, &argv, command + 1);
    slurm_unset_filters();
    struct subprocess_options options = {.argv = argv.items,
                                         .timeout = CONTROLLER_TIMEOUT,
                                         .cancel_fd = is_query ? interrupts_fd() : 0};
    return subprocess_check(arena, options, result, error);
}

bool slurm_squeue(struct arena *arena, const struct slurm_job_id *job, struct slurm_job_info *info,
                  struct error *error)
{
    const char *format = "--Format=" FIELDS;
    struct subprocess_result result;
    if (!run(arena, job->cluster,
             ARGV("squeue", "--noheader", "--all", "--states=all", "--jobs", job->number, format),
             true, &result, error) &&
        !strstr(result.errors, "Invalid job id"))
        return false;
    if (!squeue_parse(arena, result.output, job, info))
        return fail(error, ERROR_FAILED, "cannot understand squeue's answer: %.200s",
                    result.output);
    return true;
}

bool sacct_parse(struct arena *arena, const char *output, const struct slurm_job_id *job,
                 struct slurm_job_info *info)
{
    enum {
        STATE,
        EXIT_CODE,
        NODES,
        NAME,
        COLUMNS
    };
    struct strlist lines = strlist_split(arena, output, '\n');
    for (int i = lines.count - 1; i >= 0; i--) {
        struct strlist fields = strlist_split(arena, lines.items[i], '|');
        if (fields.count != COLUMNS || !text_equal(fields.items[NAME], job->id))
            continue;
        const char *state = fields.items[STATE]; /* such as "CANCELLED by 1000" */
        *info = (struct slurm_job_info){.is_known = true,
                                        .state = arena_strndup(arena, state, strcspn(state, " ")),
                                        .reason = "",
                                        .nodes = fields.items[NODES]};
        return read_exit_code(arena, fields.items[EXIT_CODE], &info->wait_status);
    }
    return false;
}

bool slurm_sacct(struct arena *arena, const struct slurm_job_id *job, struct slurm_job_info *info)
{
    struct subprocess_result result;
    if (!run(arena, job->cluster,
             ARGV("sacct", "--noheader", "--parsable2", "--allocations", "--jobs", job->number,
                  "--format=State,ExitCode,NodeList,JobName"),
             true, &result, &(struct error){0}))
        return false;
    return sacct_parse(arena, result.output, job, info);
}

const char *slurm_config_value(struct arena *arena, const char *name, struct error *error)
{
    struct subprocess_result result;
    if (!run(arena, NULL, ARGV("scontrol", "show", "config"), true, &result, error))
        return NULL;
    struct strlist lines = strlist_split(arena, result.output, '\n');
    for (int i = 0; i < lines.count; i++) {
        struct strlist sides = strlist_split(arena, lines.items[i], '=');
        if (sides.count == 2 && text_equal(sides.items[0], name))
            return sides.items[1];
    }
    error_set(error, ERROR_FAILED, "'scontrol show config' has no %s", name);
    return NULL;
}

bool slurm_scancel(struct arena *arena, const struct slurm_job_id *job, struct error *error)
{
    return run(arena, job->cluster, ARGV("scancel", job->number), false, NULL, error);
}

bool slurm_requeue(struct arena *arena, const struct slurm_job_id *job, struct error *error)
{
    return run(arena, job->cluster, ARGV("scontrol", "requeue", job->number), false, NULL, error);
}
