/* `longboat report`: writes a job's history as one HTML page. */
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"
#include "observe/page/page.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct option_def definitions[] = {
    {"output", .letter = 'o', .kind = OPTION_PATH, .value = "FILE", .default_text = "report.html",
     .help = "Where to write the page; - is standard output."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {.options = definitions, .tier = TIER_NATIVE};

static bool write_in_place(const char *path, const char *html, size_t length)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool ok = write_all(fd, html, length) == length;
    int reason = errno;
    if (close(fd) < 0 && ok)
        return false;
    errno = reason;
    return ok;
}

/* A file is replaced atomically and keeps its mode, and a link to it stays a link. */
static bool write_page(const char *path, const char *html, size_t length)
{
    struct stat old;
    char target[PATH_MAX];
    if (text_equal(path, "-"))
        return write_all(STDOUT_FILENO, html, length) == length;
    if (stat(path, &old) < 0)
        return errno == ENOENT ? file_replace(path, html, length, 0666, FILE_UNSYNCED) : false;
    if (!S_ISREG(old.st_mode))
        return write_in_place(path, html, length); /* a device or a pipe */
    if (!realpath(path, target))
        return false;
    return file_replace(target, html, length, old.st_mode & 0777, FILE_UNSYNCED);
}

static int output_page(const struct invocation *invocation, const char *job, const char *html,
                       size_t length)
{
    const char *path = option(&invocation->options, "output")->text;
    bool is_stdout = text_equal(path, "-");
    if (!write_page(path, html, length)) {
        log_error("cannot write the report to %s: %s", is_stdout ? "standard output" : path,
                  strerror(errno));
        return STATUS_INTERNAL;
    }
    if (!is_stdout)
        log_info("wrote the report of %s to %s", job, path);
    return 0;
}

static int run(struct invocation *invocation)
{
    struct error error;
    struct job job;
    if (!job_resolve(invocation, JOB_ANY, &job, &error))
        return error_report(&error);
    const struct job_history *history = job_read_history(&job, false, job.arena, &error);
    if (!history)
        return error_report(&error);
    struct buffer html = {0};
    struct job_history current = *history;
    /* No event records a commit. */
    if (job.is_running && history->state.dir)
        current.state =
            state_status_of_job(job_query_status(&job, job.arena, &error), history->state);
    page_write(&html, &current);
    int status = output_page(invocation, job.name, html.data, html.length);
    buffer_free(&html);
    return status;
}

static int run_submitted(struct invocation *invocation, struct submitted *job)
{
    struct error error;
    struct subprocess_result page;
    if (!submitted_call(job, "report", (const char *const[]){"--output=-", NULL}, &page, &error))
        return error_report(&error);
    return output_page(invocation, job->record.id, page.output, page.output_length);
}

const struct cli_command report_command = {
    .name = "report",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "Write a job's history as one HTML page",
    .description =
        "The page has a timeline of nodes and generations, each failure with its cause, "
        "and where the time went. It needs no network. " JOB_OPERAND_HELP ", or else the latest.",
    .options = (const struct option_group *const[]){&group, &token_options, NULL},
    .run = run,
    .run_submitted = run_submitted,
};
