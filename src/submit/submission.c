/* Showing a settled submission, or sending it off. */
#include "submit/submit.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/back_end.h"
#include "submit/interrupts.h"
#include "submit/shell_words.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_PAPERS = 3,
    MAX_NODES_SHOWN = 8,
    MAX_PARCELS_SHOWN = 50,
};

static const char *job_file(const struct submission *submission)
{
    struct arena *arena = submission->arena;
    struct node_job job = submission->job;
    if (submission->request->dry_run) {
        const struct strlist *real = &submission->job.variables.entries;
        job.variables = (struct env){.arena = arena};
        for (int i = 0; i < real->count; i++)
            strlist_add(arena, &job.variables.entries, env_entry_redacted(arena, real->items[i]));
        job.setup = job.setup ? shell_redact_secrets(arena, job.setup) : NULL;
    }
    json_t *json = node_job_describe(&job);
    char *text = json_dumps(json, JSON_INDENT(2));
    const char *kept = arena_printf(arena, "%s\n", text ? text : "");
    free(text);
    json_decref(json);
    return kept;
}

const struct paper *submission_papers(const struct submission *submission)
{
    struct paper *papers = arena_alloc(submission->arena, MAX_PAPERS + 1, sizeof *papers);
    struct paper *next = papers;
    *next++ = (struct paper){JOB_FILE, job_file(submission)};
    if (submission->token)
        *next++ =
            (struct paper){TOKEN_FILE, submission->request->dry_run ? "***" : submission->token};
    if (submission->config)
        *next = (struct paper){CONFIG_FILE, submission->config};
    return papers;
}

static void describe_nodes(const struct submission *submission)
{
    const struct node_job *job = &submission->job;
    int nodes = job->topology.nodes;
    printf("# %s, on %d node%s of the %s back end\n", job->id, nodes, plural(nodes),
           submission->back_end->name);
    for (int node = 0; node < nodes; node++) {
        if (node >= MAX_NODES_SHOWN - 1 && node < nodes - 1)
            continue;
        struct strlist line = node_job_line(submission->arena, job,
                                            (struct node_assignment){node, .master = "NODE0:PORT"});
        printf("node %d: longboat %s\n", node, shell_words_join(submission->arena, &line));
    }
}

static void describe_cargo(const struct file_set *file_set)
{
    if (file_set->count > 0)
        printf("\n# %d file%s of %lld bytes, for each node's working directory\n", file_set->count,
               plural(file_set->count), (long long)file_set->size);
    for (int i = 0; i < file_set->count && i < MAX_PARCELS_SHOWN; i++)
        puts(file_set->items[i].name);
    if (file_set->count > MAX_PARCELS_SHOWN)
        printf("and %d more\n", file_set->count - MAX_PARCELS_SHOWN);
}

static void describe(const struct submission *submission)
{
    describe_nodes(submission);
    printf("\n# %s, which each node gets with a fresh token%s\n%s", JOB_FILE,
           submission->config ? " and the resolved configuration" : "", job_file(submission));
    describe_cargo(&submission->file_set);
    submission->back_end->describe(submission);
}

/* A job that nobody could find again must not be left running. */
static bool start(struct submission *submission, struct job_record *job_record, struct error *error)
{
    const struct back_end *back_end = submission->back_end;
    job_record->back_end = back_end->name;
    job_record->script = submission->job.operands.items[0];
    if (!back_end->start(submission, job_record, error))
        return false;
    if (job_record_save(job_record, error))
        return true;
    back_end->cancel(job_record, true, &(struct error){0});
    return false;
}

static int see_through(struct submission *submission, struct job_record *job_record)
{
    if (!submission->request->detached)
        return submission->back_end->follow(submission, job_record);
    puts(job_record->id);
    log_info("submitted; 'longboat status %s' shows the job, and logs and stop take that id too",
             job_record->id);
    return 0;
}

int submission_run(struct submission *submission)
{
    struct job_record job_record;
    struct error error;
    if (submission->request->dry_run) {
        describe(submission);
        return 0;
    }
    fflush(stdout);
    interrupts_begin();
    if (!job_record_open(submission->arena, submission->job.id, &job_record, &error))
        return error_report(&error);
    int status;
    if (start(submission, &job_record, &error)) {
        status = see_through(submission, &job_record);
    } else {
        job_record_discard(&job_record);
        int signal = interrupts_take();
        if (signal)
            error.exit_status = STATUS_SIGNAL_BASE + signal;
        status = error_report(&error);
    }
    job_record_free(&job_record);
    return status;
}
