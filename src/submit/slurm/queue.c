#include "submit/slurm/queue.h"

#include "base/env.h"
#include "base/text.h"
#include "submit/tool.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Free text comes last. A user or a site may rename a job, but not its script. */
#define FIELDS                                                                                     \
    "JobID:|,State:|,exit_code:|,RestartCnt:|,Requeue:|,PreemptTime:|,NodeList:|,Reason:|,Name:|," \
    "Command:|"
#define DIGITS "0123456789"

enum field {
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
    MAX_NUMBER = 10,
};

bool ticket_parse(struct arena *arena, const char *output, struct ticket *ticket)
{
    /* A site's wrapper may print a banner before it. */
    struct strlist lines = strlist_split(arena, output, '\n');
    for (int i = lines.count - 1; i >= 0; i--) {
        const char *line = lines.items[i];
        size_t length = strspn(line, DIGITS);
        if (length == 0 || length > MAX_NUMBER || (line[length] && line[length] != ';'))
            continue;
        ticket->number = arena_strndup(arena, line, length);
        ticket->cluster = line[length] && line[length + 1] ? line + length + 1 : NULL;
        return true;
    }
    return false;
}

struct ticket ticket_of_own_job(const char *id)
{
    const char *number = getenv("SLURM_JOB_ID");
    return (struct ticket){id, number ? number : "0", NULL};
}

int queue_own_restarts(void)
{
    const char *text = getenv("SLURM_RESTART_COUNT");
    int restarts;
    return text && text_to_int(text, 0, INT_MAX, &restarts) ? restarts : 0;
}

static void unset_all(const char *const *prefixes, const char *const *spared)
{
    struct arena arena = {0};
    struct env env = env_from(&arena, environ);
    for (int i = 0; i < env.entries.count; i++) {
        const char *entry = env.entries.items[i];
        if (text_starts_any(entry, prefixes) && !text_starts_any(entry, spared))
            unsetenv(env_entry_name(&arena, entry));
    }
    arena_free(&arena);
}

void queue_clear_filters(void)
{
    static const char *const filters[] = {"SQUEUE_",           "SCANCEL_",
                                          "SBATCH_ARRAY_INX=", "SBATCH_WAIT=",
                                          "SLURM_LABELIO=",    "SLURM_UNBUFFEREDIO=",
                                          "SLURM_STDINMODE=",  "SLURM_STDOUTMODE=",
                                          "SLURM_STDERRMODE=", "SLURM_TIME_FORMAT=",
                                          "SLURM_BITSTR_LEN=", NULL};
    unset_all(filters, (const char *const[]){NULL});
}

void queue_leave_allocation(void)
{
    static const char *const its_own[] = {"SLURM_",
                                          "SLURMD_",
                                          "SRUN_",
                                          "PMI_",
                                          "PMIX_",
                                          "CUDA_VISIBLE_DEVICES=",
                                          "ROCR_VISIBLE_DEVICES=",
                                          "GPU_DEVICE_ORDINAL=",
                                          "ZE_AFFINITY_MASK=",
                                          NULL};
    static const char *const the_users[] = {"SLURM_CONF", "SLURM_CLUSTERS=", "SLURM_JWT=", NULL};
    queue_clear_filters();
    if (getenv("SLURM_JOB_ID") || getenv("SLURM_JOBID"))
        unset_all(its_own, the_users);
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

static bool read_fields(struct arena *arena, const char *const *fields, struct sighting *sighting)
{
    *sighting = (struct sighting){
        .is_known = true,
        .state = fields[FIELD_STATE],
        .reason = text_equal(fields[FIELD_REASON], "None") ? "" : fields[FIELD_REASON],
        .nodes = fields[FIELD_NODES],
        .may_requeue = !text_equal(fields[FIELD_REQUEUE], "0"),
        .is_preempted = strpbrk(fields[FIELD_PREEMPT_TIME], DIGITS) != NULL,
    };
    if (!read_exit_code(arena, fields[FIELD_EXIT_CODE], &sighting->wait_status))
        sighting->wait_status = 0;
    return *sighting->state && text_to_int(fields[FIELD_RESTARTS], 0, INT_MAX, &sighting->restarts);
}

bool sighting_parse(struct arena *arena, const char *output, const struct ticket *ticket,
                    struct sighting *sighting)
{
    const char *start = arena_printf(arena, "\n%s|", ticket->number);
    const char *text = arena_printf(arena, "\n%s", output);
    *sighting = (struct sighting){.state = "", .reason = "", .nodes = ""};
    /* In a federation, the clusters that did not get the job list it as revoked. */
    for (const char *line = strstr(text, start); line; line = strstr(line + 1, start)) {
        struct strlist fields = strlist_split(arena, line, '|');
        if (fields.count <= FIELD_NAME)
            return false;
        if (strstr(line, ticket->id) && !text_equal(fields.items[FIELD_STATE], "REVOKED"))
            return read_fields(arena, fields.items, sighting);
    }
    return true;
}

bool sighting_is(const struct sighting *sighting, const char *state)
{
    return text_equal(sighting->state, state);
}

bool sighting_is_queued(const struct sighting *sighting)
{
    static const char *const states[] = {"PENDING",      "CONFIGURING", "REQUEUE", "RESV_DEL_HOLD",
                                         "SPECIAL_EXIT", "EXPEDITING",  NULL};
    return text_starts_any(sighting->state, states);
}

static struct tool_call call_for(struct arena *arena, const struct ticket *ticket,
                                 const char *const *words)
{
    struct strlist line = {0};
    strlist_add(arena, &line, *words++);
    if (ticket->cluster)
        strlist_add(arena, &line, arena_printf(arena, "--clusters=%s", ticket->cluster));
    for (; *words; words++)
        strlist_add(arena, &line, *words);
    queue_clear_filters();
    return (struct tool_call){line.items, .timeout = CONTROLLER_TIMEOUT};
}

bool queue_look(struct arena *arena, const struct ticket *ticket, struct sighting *sighting,
                struct error *error)
{
    const char *format = "--Format=" FIELDS;
    const char *const words[] = {"squeue", "--noheader",   "--all", "--states=all",
                                 "--jobs", ticket->number, format,  NULL};
    struct tool_call call = call_for(arena, ticket, words);
    struct tool_result result;
    call.is_interruptible = true;
    if (!tool_succeeds(arena, call, &result, error) && !strstr(result.errors, "Invalid job id"))
        return false;
    return sighting_parse(arena, result.output, ticket, sighting) ||
           fail(error, ERROR_FAILED, "cannot understand squeue's answer: %.200s", result.output);
}

bool account_parse(struct arena *arena, const char *output, const struct ticket *ticket,
                   struct sighting *sighting)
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
        if (fields.count != COLUMNS || !text_equal(fields.items[NAME], ticket->id))
            continue;
        const char *state = fields.items[STATE]; /* such as "CANCELLED by 1000" */
        *sighting = (struct sighting){true, arena_strndup(arena, state, strcspn(state, " ")), "",
                                      fields.items[NODES]};
        return read_exit_code(arena, fields.items[EXIT_CODE], &sighting->wait_status);
    }
    return false;
}

bool queue_recall(struct arena *arena, const struct ticket *ticket, struct sighting *sighting)
{
    const char *const words[] = {"sacct",
                                 "--noheader",
                                 "--parsable2",
                                 "--allocations",
                                 "--jobs",
                                 ticket->number,
                                 "--format=State,ExitCode,NodeList,JobName",
                                 NULL};
    struct tool_call call = call_for(arena, ticket, words);
    struct tool_result result;
    call.is_interruptible = true;
    return tool_succeeds(arena, call, &result, &(struct error){0}) &&
           account_parse(arena, result.output, ticket, sighting);
}

const char *queue_setting(struct arena *arena, const char *name, struct error *error)
{
    const char *const words[] = {"scontrol", "show", "config", NULL};
    struct tool_call call = call_for(arena, &(struct ticket){0}, words);
    struct tool_result result;
    call.is_interruptible = true;
    if (!tool_succeeds(arena, call, &result, error))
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

bool queue_cancel(struct arena *arena, const struct ticket *ticket, struct error *error)
{
    const char *const words[] = {"scancel", ticket->number, NULL};
    return tool_succeeds(arena, call_for(arena, ticket, words), &(struct tool_result){0}, error);
}

bool queue_requeue(struct arena *arena, const struct ticket *ticket, struct error *error)
{
    const char *const words[] = {"scontrol", "requeue", ticket->number, NULL};
    return tool_succeeds(arena, call_for(arena, ticket, words), &(struct tool_result){0}, error);
}
