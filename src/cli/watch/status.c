/* `longboat status`: the user's jobs, or one of them. */
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/snapshot.h"
#include "cli/watch/submitted.h"
#include "cli/watch/text_table.h"
#include "cli/watch/view.h"
#include "job/dirs.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* The kernel counts CPU time in hundredths of a second. */
    SAMPLE_INTERVAL = 300,
    SHORTEST_INTERVAL = 50,
    END_CHECK_INTERVAL = 100,
    LATEST_FEW = 5,
};

static const struct option_def definitions[] = {
    {"all", .letter = 'a', .kind = OPTION_SWITCH,
     .help = "List finished jobs too. For one job, show every rank, GPU and restart."},
    {"watch", .letter = 'w', .kind = OPTION_SWITCH,
     .help = "Show it again and again, until the job ends."},
    {"interval", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "2",
     .help = "How often --watch does so."},
    {"json", .kind = OPTION_SWITCH, .help = "Print a JSON object on one line, each time."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {NULL, definitions, TIER_NATIVE};

struct display_rules {
    bool all, watch, json;
    millis interval;
    struct rank_choice ranks;
    int frames;
};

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

static void show_text(const struct display_rules *rules, const char *text, bool is_last)
{
    bool redraws = rules->watch && (rules->frames > 0 || !is_last) && isatty(STDOUT_FILENO) &&
                   !text_equal(getenv("TERM"), "dumb");
    /* What was on the screen is scrolled away, and not lost. */
    for (int row = 0; redraws && rules->frames == 0 && row < screen_height() && row < 1000; row++)
        putchar('\n');
    if (redraws)
        redraw(text, is_last ? INT_MAX : screen_height());
    else
        printf("%s%s", rules->frames > 0 ? "\n" : "", text);
}

/* Takes over `model`. False if standard output can take no more. */
static bool show(struct display_rules *rules, json_t *model, bool is_last,
                 void (*write_text)(const struct view *view, const json_t *model))
{
    struct arena arena = {0};
    struct buffer text = {0};
    if (rules->json) {
        print_json_line(model);
    } else {
        write_text(&(struct view){&arena, &text, screen_width(), rules->all, &rules->ranks}, model);
        show_text(rules, buffer_text(&text), is_last);
        json_decref(model);
    }
    rules->frames++;
    buffer_free(&text);
    arena_free(&arena);
    return fflush(stdout) == 0;
}

static bool is_over(const json_t *brief)
{
    const char *state = json_get_text(brief, "state");
    return text_equal(state, "ended") || text_equal(state, "killed") ||
           text_equal(state, "elsewhere");
}

static void write_list(const struct view *view, const json_t *model)
{
    const json_t *jobs = json_object_get(model, "jobs");
    bool any_runs = false;
    for (size_t i = 0; i < json_array_size(jobs); i++)
        any_runs |= !is_over(json_array_get(jobs, i));
    if (!any_runs)
        view_say(view, "None of your jobs is running on this machine.%s",
                 json_array_size(jobs) > 0 && !view->is_complete ? " The latest:" : "");
    view_list(view, jobs);
    view_submissions(view, json_object_get(model, "submissions"));
    const char *name = json_get_text(json_array_get(jobs, json_array_size(jobs) - 1), "name");
    if (strrchr(name, '-') && isatty(STDOUT_FILENO)) {
        buffer_add(view->out, "\n");
        view_say(view, "For more on one: longboat status %s",
                 text_printable_line(view->arena, strrchr(name, '-') + 1));
    }
}

static json_t *list_jobs(const struct display_rules *rules, int *alive)
{
    struct arena arena = {0};
    struct launchers launchers = launchers_of_user(&arena);
    struct jobs jobs = jobs_gather(&arena, &launchers);
    json_t *briefs = json_array();
    *alive = 0;
    for (int i = 0; i < jobs.count; i++)
        *alive += launcher_is_alive(job_primary_launcher(&jobs.items[i]));
    for (int i = 0; i < jobs.count; i++) {
        struct job *job = &jobs.items[i];
        struct error error;
        bool stands_in = *alive == 0 && !rules->json && i >= jobs.count - LATEST_FEW;
        if (!rules->all && !stands_in && !launcher_is_alive(job_primary_launcher(job)))
            continue;
        json_t *reply = job->is_running ? job_query(job, QUERY_STATUS, NULL, &error) : NULL;
        json_array_append_new(briefs, snapshot_brief(job, reply, NULL));
        json_decref(reply);
    }
    const char *state = dirs_state(&arena);
    json_t *submissions =
        state && timed_is_blocked(state) ? json_array() : submitted_list(rules->all);
    arena_free(&arena);
    return json_pack("{si sf so so}", "version", SNAPSHOT_VERSION, "time", clock_wall(), "jobs",
                     briefs, "submissions", submissions);
}

static int show_jobs(struct display_rules *rules)
{
    for (;;) {
        int alive;
        json_t *list = list_jobs(rules, &alive);
        bool is_last = !rules->watch || alive == 0;
        struct error error;
        if (!show(rules, list, is_last, write_list) || is_last)
            return timed_check_listings(&error) ? 0 : error_report(&error);
        poll(NULL, 0, (int)clock_earlier(rules->interval, INT_MAX));
    }
}

struct watcher {
    struct job job;
    struct chronicle chronicle;
    struct sample before, now;
    struct error trouble; /* why there is no reply now */
};

static void take_sample(struct watcher *watcher)
{
    struct job *job = &watcher->job;
    json_decref(watcher->before.reply);
    watcher->before = watcher->now;
    watcher->now.reply =
        job->is_running ? job_query(job, QUERY_STATUS, NULL, &watcher->trouble) : NULL;
    watcher->now.at = clock_now();
    if (watcher->before.reply && !job->is_running)
        job_wait_for_launchers(job);
}

static void pause_and_sample(struct watcher *watcher, millis pause)
{
    millis until = watcher->now.at + pause;
    do {
        poll(NULL, 0, (int)clock_earlier(clock_later(until - clock_now(), 0), END_CHECK_INTERVAL));
        job_refresh(&watcher->job);
    } while (clock_now() < until && job_may_be_running(&watcher->job));
    take_sample(watcher);
}

/* Each further question would wait as long for a node that does not answer. */
static bool all_answered(const struct watcher *watcher)
{
    const json_t *reply = watcher->now.reply;
    return reply && json_array_size(json_object_get(reply, "missing")) == 0;
}

static json_t *take_snapshot(struct watcher *watcher, struct error *error)
{
    struct job *job = &watcher->job;
    bool is_silent = job->is_running && !watcher->now.reply;
    bool is_spared = job->is_running && !all_answered(watcher) && job->launchers.count > 0;
    job->is_running &= !is_spared;
    json_t *history = chronicle_update(&watcher->chronicle, job, error);
    job->is_running |= is_spared;
    json_t *snapshot = history || watcher->now.reply
                           ? snapshot_whole(job, watcher->before, watcher->now, history)
                           : NULL;
    if (snapshot && is_silent)
        json_array_append_new(json_object_get(snapshot, "missing"),
                              json_text(watcher->trouble.message));
    json_decref(history);
    return snapshot;
}

static void keep_chosen_ranks(json_t *snapshot, const struct rank_choice *choice)
{
    json_t *ranks = json_object_get(snapshot, "ranks");
    for (size_t i = json_array_size(ranks); i-- > 0;)
        if (!rank_choice_has(choice, json_get_int(json_array_get(ranks, i), "rank")))
            json_array_remove(ranks, i);
}

static bool watch_job(struct watcher *watcher, struct display_rules *rules, struct error *error)
{
    take_sample(watcher);
    if (all_answered(watcher))
        pause_and_sample(watcher, SAMPLE_INTERVAL);
    for (;;) {
        json_t *snapshot = take_snapshot(watcher, error);
        if (!snapshot)
            return false;
        /* A job that ends just after it has answered is shown once more, as it ended. */
        bool is_last = !rules->watch || (!watcher->now.reply && !job_may_be_running(&watcher->job));
        if (rules->json)
            keep_chosen_ranks(snapshot, &rules->ranks);
        if (!show(rules, snapshot, is_last, view_job) || is_last)
            return true;
        pause_and_sample(watcher, rules->interval);
    }
}

static bool read_rules(const struct options *options, struct display_rules *rules,
                       struct error *error)
{
    *rules = (struct display_rules){
        .all = option(options, "all")->number,
        .watch = option(options, "watch")->number,
        .json = option(options, "json")->number,
        .interval = clock_later(option(options, "interval")->number, SHORTEST_INTERVAL),
    };
    return rank_choice_read(options, &rules->ranks, error);
}

static bool watch_submitted(struct submitted *job, struct display_rules *rules, struct error *error)
{
    do {
        json_t *snapshot = submitted_snapshot(job, rules->all);
        bool is_last = !rules->watch || job->state.stage == SUBMISSION_ENDED;
        if (rules->json)
            keep_chosen_ranks(snapshot, &rules->ranks);
        if (!show(rules, snapshot, is_last, view_job) || is_last)
            return true;
        poll(NULL, 0, (int)clock_earlier(rules->interval, INT_MAX));
    } while (submitted_refresh(job, error));
    return false;
}

static int run_submitted(struct invocation *invocation, struct submitted *job)
{
    struct display_rules rules;
    struct error error;
    bool went_well =
        read_rules(&invocation->options, &rules, &error) && watch_submitted(job, &rules, &error);
    return went_well ? 0 : error_report(&error);
}

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct display_rules rules;
    struct watcher watcher = {0};
    struct error error;
    if (!read_rules(options, &rules, &error))
        return error_report(&error);
    if (options->operands.count == 0 && !rules.ranks.text)
        return show_jobs(&rules);
    bool went_well =
        job_resolve(invocation, JOB_RUNNING_OR_NOT, &watcher.job, &error) &&
        (!job_denies_access(&watcher.job) || job_fail_unreachable(&watcher.job, &error)) &&
        watch_job(&watcher, &rules, &error);
    json_decref(watcher.before.reply);
    json_decref(watcher.now.reply);
    chronicle_free(&watcher.chronicle);
    return went_well ? 0 : error_report(&error);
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
