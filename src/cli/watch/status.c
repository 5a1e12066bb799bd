/* `longboat status`: lists the user's jobs, or shows one, once or until it ends. */
#include "base/array.h"
#include "base/text.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/resolve.h"
#include "cli/watch/status_view.h"
#include "cli/watch/submitted.h"
#include "job/dirs.h"
#include "job/outcome.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Long enough to measure CPU use, which the kernel counts in hundredths of a second. */
    CPU_SAMPLE_INTERVAL = 300,
    MIN_WATCH_INTERVAL = 50,
    END_CHECK_INTERVAL = 100,
    /* Listed when no job is running. */
    RECENT_JOBS = 5,
};

static const struct option_def definitions[] = {
    {"all", .letter = 'a', .kind = OPTION_SWITCH,
     .help = "List finished jobs too. For one job, show every rank, GPU and restart."},
    {"watch", .letter = 'w', .kind = OPTION_SWITCH,
     .help = "Show it again and again, until the job ends."},
    {"interval", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "2",
     .help = "How often --watch does so."},
    {"json", .kind = OPTION_SWITCH, .help = "Print a JSON object on one line, each time."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {.options = definitions, .tier = TIER_NATIVE};

/* The options, and what has been printed so far. */
struct status_screen {
    bool all, watch, json;
    int interval;
    struct rank_choice ranks;
    int frames;
};

static bool read_options(const struct options *options, struct status_screen *screen,
                         struct error *error)
{
    millis interval = clock_later(option(options, "interval")->number, MIN_WATCH_INTERVAL);
    *screen = (struct status_screen){.all = option(options, "all")->number,
                                     .watch = option(options, "watch")->number,
                                     .json = option(options, "json")->number,
                                     .interval = (int)clock_earlier(interval, INT_MAX)};
    return rank_choice_read(options, &screen->ranks, error);
}

/* Each line is written over the one before it, since clearing the screen first would flicker. */
static void redraw(const char *text, int height)
{
    fputs("\033[H", stdout);
    for (int row = 1; *text; row++) {
        size_t length = strcspn(text, "\n");
        if (row >= height - 1 && text[length] && text[length + 1]) {
            fputs("\033[K...\n", stdout);
            break;
        }
        printf("\033[K%.*s\n", (int)length, text);
        text += length + (text[length] != '\0');
    }
    fputs("\033[J", stdout);
}

static void print_text(const struct status_screen *screen, const char *text, bool is_last)
{
    bool redraws = screen->watch && (screen->frames > 0 || !is_last) && isatty(STDOUT_FILENO) &&
                   !text_equal(getenv("TERM"), "dumb");
    if (!redraws) {
        printf("%s%s", screen->frames > 0 ? "\n" : "", text);
        return;
    }
    /* What was on the screen is scrolled away, and not lost. */
    for (int row = 0; screen->frames == 0 && row < screen_height() && row < 1000; row++)
        putchar('\n');
    redraw(text, is_last ? INT_MAX : screen_height());
}

static void keep_chosen_ranks(struct job_status *job, const struct rank_choice *choice)
{
    int kept = 0;
    for (int i = 0; i < job->rank_count; i++)
        if (rank_choice_has(choice, job->ranks[i].rank))
            job->ranks[kept++] = job->ranks[i];
    job->rank_count = kept;
}

/* Prints `job`, or with NULL `list`. Returns whether another frame is to follow. */
static bool print_frame(struct status_screen *screen, struct job_status *job,
                        const struct job_list *list, bool has_ended)
{
    bool is_last = !screen->watch || has_ended;
    if (screen->json) {
        if (job)
            keep_chosen_ranks(job, &screen->ranks);
        print_json_line(job ? job_status_to_json(job) : job_list_to_json(list));
    } else {
        struct arena arena = {0};
        struct buffer text = {0};
        struct status_view view = {.arena = &arena,
                                   .out = &text,
                                   .width = screen_width(),
                                   .shows_all = screen->all,
                                   .shows_hint = isatty(STDOUT_FILENO),
                                   .ranks = &screen->ranks};
        if (job)
            status_view_job(&view, job);
        else
            status_view_list(&view, list);
        print_text(screen, buffer_finish(&text, &arena), is_last);
        arena_free(&arena);
    }
    screen->frames++;
    return fflush(stdout) == 0 && !is_last;
}

/* The list of jobs. */

static struct submission_status summarize_submission(const struct job_record *record)
{
    return (struct submission_status){.id = record->id,
                                      .back_end = record->back_end,
                                      .script = record->script,
                                      .submitted = record->submitted,
                                      .exit_status = record->has_ended ? record->status : -1};
}

/* As they were last seen: no cluster is contacted. */
static struct job_records load_submissions(struct arena *arena)
{
    const char *state = dirs_state(arena), *dir = job_records_dir(arena);
    if (!state || !dir || timed_is_blocked(state))
        return (struct job_records){0};
    return job_records_load(arena, timed_dir_list(arena, dir));
}

static bool print_job_list(struct status_screen *screen)
{
    struct arena arena = {0};
    struct jobs jobs = jobs_from_launchers(&arena, launchers_of_user(&arena));
    struct job_list list = {0};
    bool any_alive = false;
    for (int i = 0; i < jobs.count; i++)
        any_alive |= job_is_alive(&jobs.items[i]);
    for (int i = 0; i < jobs.count; i++) {
        struct job *job = &jobs.items[i];
        bool is_recent = !any_alive && !screen->json && i >= jobs.count - RECENT_JOBS;
        if (!screen->all && !is_recent && !job_is_alive(job))
            continue;
        struct error ignored;
        const struct status_reply *reply =
            job->is_running ? job_query_status(job, &arena, &ignored) : NULL;
        *ARRAY_ADD(&arena, list.jobs, list.job_count) =
            job_status_summary(&arena, job, reply, NULL);
    }
    struct job_records records = load_submissions(&arena);
    for (int i = 0; i < records.count; i++)
        if (screen->all || !records.items[i].has_ended)
            *ARRAY_ADD(&arena, list.submissions, list.submission_count) =
                summarize_submission(&records.items[i]);
    list.time = clock_wall();
    bool goes_on = print_frame(screen, NULL, &list, !any_alive);
    job_records_free(&records);
    arena_free(&arena);
    return goes_on;
}

/* One job, through its launchers and their files. */

struct job_sampler {
    struct job job;
    struct status_sample before, now;
    struct error error; /* why `now` has no reply */
};

static void take_sample(struct job_sampler *sampler)
{
    struct job *job = &sampler->job;
    arena_free(&sampler->before.arena);
    sampler->before = sampler->now;
    sampler->now = (struct status_sample){0};
    if (job->is_running)
        sampler->now.reply = job_query_status(job, &sampler->now.arena, &sampler->error);
    sampler->now.at = clock_now();
    if (sampler->before.reply && !job->is_running)
        job_wait_for_launchers(job);
}

/* The end of the job cuts the sleep short. */
static void sleep_and_sample(struct job_sampler *sampler, millis interval)
{
    millis until = sampler->now.at + interval;
    do {
        poll(NULL, 0, (int)clock_earlier(clock_later(until - clock_now(), 0), END_CHECK_INTERVAL));
        job_refresh(&sampler->job);
    } while (clock_now() < until && job_may_be_running(&sampler->job));
    take_sample(sampler);
}

static bool all_answered(const struct job_sampler *sampler)
{
    return sampler->now.reply && sampler->now.reply->missing.count == 0;
}

static bool build_status(struct job_sampler *sampler, struct job_status *status,
                         struct error *error)
{
    struct job *job = &sampler->job;
    struct arena *arena = &sampler->now.arena;
    bool is_unresponsive = job->is_running && !sampler->now.reply;
    /* A query for events would wait as long again for a node that does not answer. */
    bool files_only = !all_answered(sampler) && job->launchers.count > 0;
    const struct job_history *history = job_read_history(job, files_only, arena, error);
    if (!history && !sampler->now.reply)
        return false;
    *status = job_status_build(arena, job, &sampler->before, &sampler->now, history);
    if (is_unresponsive)
        strlist_add(arena, &status->missing, sampler->error.message);
    return true;
}

static bool show_job(struct job_sampler *sampler, struct status_screen *screen, struct error *error)
{
    take_sample(sampler);
    if (all_answered(sampler))
        sleep_and_sample(sampler, CPU_SAMPLE_INTERVAL);
    for (;;) {
        struct job_status status;
        if (!build_status(sampler, &status, error))
            return false;
        /* A job that ends just after it has answered is shown once more, as it ended. */
        bool has_ended = !sampler->now.reply && !job_may_be_running(&sampler->job);
        if (!print_frame(screen, &status, NULL, has_ended))
            return true;
        sleep_and_sample(sampler, screen->interval);
    }
}

static int run(struct invocation *invocation)
{
    struct status_screen screen;
    struct error error;
    if (!read_options(&invocation->options, &screen, &error))
        return error_report(&error);
    if (invocation->options.operands.count == 0 && !screen.ranks.text) {
        while (print_job_list(&screen))
            poll(NULL, 0, screen.interval);
        return timed_check_listings(&error) ? 0 : error_report(&error);
    }
    struct job_sampler sampler = {0};
    if (!job_resolve(invocation, JOB_RUNNING_OR_ENDED, &sampler.job, &error))
        return error_report(&error);
    bool ok = show_job(&sampler, &screen, &error);
    arena_free(&sampler.before.arena);
    arena_free(&sampler.now.arena);
    return ok ? 0 : error_report(&error);
}

/* A submitted job, through `longboat status --json` beside one of its launchers. */

static bool fetch_remote_status(struct submitted *job, bool all, struct job_status *status,
                                struct error *error)
{
    struct subprocess_result result = {0};
    const char *const options[] = {"--json", all ? "--all" : NULL, NULL};
    if (!submitted_call(job, "status", options, &result, error)) {
        if (result.status == STATUS_USAGE) /* it knows of no such job */
            error_set(error, ERROR_FAILED, "no launcher has started yet; setup may be running");
        return false;
    }
    /* Text from a login script may come first. */
    const char *start = strstr(result.output, "{\"version\"");
    json_t *json = start ? json_loads(start, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    if (!json)
        return fail(error, ERROR_FAILED, "its launcher gave no status");
    *status = job_status_from_json(job->arena, json);
    json_decref(json);
    return true;
}

static enum outcome outcome_of_exit_status(int status)
{
    if (status == 0)
        return OUTCOME_SUCCEEDED;
    return status > STATUS_SIGNAL_BASE ? OUTCOME_SIGNALLED : OUTCOME_FAILED;
}

static struct job_status submitted_status(struct submitted *job, bool all)
{
    static const char *const stages[] = {[SUBMISSION_QUEUED] = "queued",
                                         [SUBMISSION_RUNNING] = "running",
                                         [SUBMISSION_ENDED] = "ended"};
    const struct submission_state *state = &job->state;
    struct job_status status = job_status_from_json(job->arena, NULL);
    struct error error;
    if (!fetch_remote_status(job, all, &status, &error)) {
        status.time = clock_wall();
        status.name = job->record.id;
        status.script = job->record.script;
        status.state = state->stage == SUBMISSION_QUEUED ? RUN_QUEUED : RUN_STARTING;
        if (state->stage == SUBMISSION_RUNNING)
            strlist_add(job->arena, &status.missing, arena_strdup(job->arena, error.message));
    }
    if (state->stage == SUBMISSION_ENDED && status.exit_status < 0) {
        status.state = RUN_ENDED;
        status.outcome = outcome_name(outcome_of_exit_status(state->status));
        status.exit_status = state->status;
    }
    status.submission = arena_alloc(job->arena, 1, sizeof *status.submission);
    *status.submission = summarize_submission(&job->record);
    status.submission->stage = stages[state->stage];
    status.submission->where = state->where;
    status.submission->detail = state->detail;
    return status;
}

static int run_submitted(struct invocation *invocation, struct submitted *job)
{
    struct status_screen screen;
    struct error error;
    if (!read_options(&invocation->options, &screen, &error))
        return error_report(&error);
    do {
        struct job_status status = submitted_status(job, screen.all);
        if (!print_frame(&screen, &status, NULL, job->state.stage == SUBMISSION_ENDED))
            return 0;
        poll(NULL, 0, screen.interval);
    } while (submitted_refresh(job, &error));
    return error_report(&error);
}

const struct cli_command status_command = {
    .name = "status",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "List your jobs on this machine, or show one",
    .description = "For one job it shows nodes, ranks, progress, what they use, and each restart "
                   "with its cause. " JOB_MEANING_HELP,
    .options = (const struct option_group *const[]){&rank_options, &group, &token_options, NULL},
    .run = run,
    .run_submitted = run_submitted,
};
