#include "submit/submission.h"

#include "base/options.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "submit/node_dir.h"

#include <stdlib.h>
#include <string.h>

static void add_job_file(struct arena *arena, struct file_set *files, const char *name,
                         const char *text)
{
    if (text)
        file_set_add_bytes(arena, files, name, text, strlen(text));
}

struct node_job submission_redacted_job(const struct submission *submission)
{
    struct arena *arena = submission->arena;
    struct node_job job = submission->job;
    const struct strlist *real = &submission->job.variables.entries;
    job.variables = (struct env){.arena = arena};
    for (int i = 0; i < real->count; i++)
        strlist_add(arena, &job.variables.entries, env_entry_redacted(arena, real->items[i]));
    if (strstr(env_get_or(&job.variables, OPTIONS_VARIABLE, ""), "--on"))
        env_set(&job.variables, OPTIONS_VARIABLE, "***");
    job.options = strlist_copy(arena, &job.options);
    for (int i = 0; i < job.options.count; i++)
        if (option_word_is_secret(job.options.items[i]))
            job.options.items[i] = "--on-event=***";
    job.setup = job.setup ? shell_redact_secrets(arena, job.setup) : NULL;
    return job;
}

struct file_set submission_job_files(const struct submission *submission)
{
    struct arena *arena = submission->arena;
    bool is_shown = submission->request->dry_run;
    struct node_job job = is_shown ? submission_redacted_job(submission) : submission->job;
    const char *token = is_shown && submission->token ? "***" : submission->token;
    json_t *json = node_job_to_json(&job);
    char *text = json_dumps(json, JSON_INDENT(2));
    struct file_set files = {0};
    add_job_file(arena, &files, JOB_FILE, arena_printf(arena, "%s\n", text ? text : ""));
    add_job_file(arena, &files, TOKEN_FILE, token);
    add_job_file(arena, &files, CONFIG_FILE, submission->config);
    free(text);
    json_decref(json);
    return files;
}

bool submission_write_job_files(const struct submission *submission, const char *dir,
                                struct error *error)
{
    struct file_set files = submission_job_files(submission);
    for (int i = 0; i < files.count; i++)
        if (!node_dir_write(submission->arena, dir, files.items[i].name, files.items[i].bytes,
                            error))
            return false;
    return true;
}
