/* longboat report */
#include "base/files.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "cli/watch/jobs.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"
#include "observe/page/page.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct option_def definitions[] = {
    {"output", .letter = 'o', .kind = OPTION_PATH, .value = "FILE", .fallback = "report.html",
     .help = "Where to write the page; - is standard output."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {NULL, definitions, TIER_NATIVE};

/* Closes `fd`. */
static bool write_page(int fd, const struct buffer *html)
{
    if (fd < 0)
        return false;
    bool written = write_all(fd, html->data, html->length) == html->length;
    int reason = errno;
    bool closed = close(fd) == 0;
    errno = written ? errno : reason;
    return written && closed;
}

/* A reader sees the old page or the new one. `old` is NULL if there is none. */
static bool replace_file(struct arena *arena, const char *path, const struct stat *old,
                         const struct buffer *html)
{
    const char *draft = arena_printf(arena, "%s/.longboat-report-%s",
                                     dirname(arena_strdup(arena, path)), random_letters(arena, 8));
    int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, old ? old->st_mode & 0777 : 0666);
    if (fd < 0)
        return false;
    if (write_page(fd, html) && rename(draft, path) == 0)
        return true;
    int reason = errno;
    unlink(draft);
    errno = reason;
    return false;
}

static bool save(struct arena *arena, const char *path, const struct buffer *html)
{
    struct stat old;
    if (text_equal(path, "-"))
        return write_all(STDOUT_FILENO, html->data, html->length) == html->length;
    if (stat(path, &old) < 0)
        return errno == ENOENT && replace_file(arena, path, NULL, html);
    /* A device or a pipe is written to, and so is what a link leads to. */
    if (!S_ISREG(old.st_mode))
        return write_page(open(path, O_WRONLY | O_CLOEXEC), html);
    char target[PATH_MAX];
    return realpath(path, target) && replace_file(arena, target, &old, html);
}

/* Frees `html`. */
static int deliver(const struct invocation *invocation, const char *job, struct buffer *html)
{
    const char *path = option(&invocation->options, "output")->text;
    struct error error;
    bool is_piped = text_equal(path, "-");
    bool saved = save(invocation->arena, path, html) ||
                 fail(&error, ERROR_FAILED, "cannot write the report to %s: %s",
                      is_piped ? "standard output" : path, strerror(errno));
    if (saved && !is_piped)
        log_info("wrote the report of %s to %s", job, path);
    buffer_free(html);
    return saved ? 0 : error_report(&error);
}

static int run(struct invocation *invocation)
{
    struct error error;
    struct job job;
    json_t *history = job_resolve(invocation, JOB_RUNNING_OR_NOT, &job, &error)
                          ? job_history(&job, &error)
                          : NULL;
    if (!history)
        return error_report(&error);
    struct buffer html = {0};
    page_write(&html, history);
    json_decref(history);
    return deliver(invocation, job.name, &html);
}

static int run_submitted(struct invocation *invocation, struct submitted *job)
{
    struct error error;
    struct subprocess_result page;
    if (!submitted_call(job, "report", (const char *const[]){"--output=-", NULL}, &page, &error))
        return error_report(&error);
    struct buffer html = {0};
    buffer_append(&html, page.output, page.output_length);
    return deliver(invocation, job->job_record.id, &html);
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
