#include "ps/server/save_tracker.h"

#include "base/files.h"
#include "base/log.h"
#include "ps/checkpoint/checksum.h"
#include "ps/checkpoint/saved_file.h"

#include <errno.h>
#include <libgen.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

enum {
    PROGRESS_INTERVAL_MS = 50,
    /* For saves that keep failing in the same way. */
    REMINDER_INTERVAL_MS = 60000,
};

/* Servers that no Longboat launcher has started have only their addresses in common. */
static uint64_t identify_job(const struct save_tracker *tracker)
{
    const struct server_list *servers = &tracker->setup->servers;
    uint64_t job = tracker->job_info.job;
    if (tracker->setup->kind == ROLE_EMBEDDED) {
        randombytes_buf(&job, sizeof job);
        return job;
    }
    for (int i = 0; !tracker->job_info.is_known && i < servers->count; i++) {
        const struct endpoint *endpoint = &servers->endpoints[i];
        job = XXH3_64bits_withSeed(endpoint->host, strlen(endpoint->host),
                                   job + (uint64_t)endpoint->port);
    }
    return job;
}

void save_tracker_init(struct save_tracker *tracker, const struct ps_server_setup *setup,
                       struct arena *arena)
{
    *tracker = (struct save_tracker){.setup = setup,
                                     .signalled_at = NEVER,
                                     .progress_reported_at = -NEVER / 2,
                                     .ends_job = setup->settings->mode != MODE_ASYNC};
    tracker->job_info = launcher_get_job_info(&setup->launcher, arena, setup->settings->timeout);
    tracker->job = identify_job(tracker);
    randombytes_buf(&tracker->run, sizeof tracker->run);
    pthread_mutex_init(&tracker->report_lock, NULL);
    pthread_mutex_init(&tracker->lock, NULL);
}

void save_tracker_free(struct save_tracker *tracker)
{
    pthread_mutex_destroy(&tracker->report_lock);
    pthread_mutex_destroy(&tracker->lock);
    arena_free(&tracker->arena);
}

bool save_tracker_allows_restart_alone(const struct save_tracker *tracker)
{
    return tracker->setup->settings->checkpoints.interval && !tracker->ends_job &&
           tracker->first_dense_version <= tracker->saved_version;
}

bool save_tracker_counts_last_save(const struct save_tracker *tracker)
{
    const struct checkpoint_config *rules = &tracker->setup->settings->checkpoints;
    return rules->dir && (tracker->anchor == ANCHOR_NONE || rules->resume == RESUME_LATEST);
}

struct resume_rules save_tracker_resume_rules(const struct save_tracker *tracker)
{
    const struct ps_settings *settings = tracker->setup->settings;
    enum role_kind kind = tracker->setup->kind;
    /* Only Longboat's launcher tells a server whether its workers were restarted too. */
    bool may_restart_alone =
        kind == ROLE_IN_JOB && !tracker->job_info.is_known && settings->checkpoints.interval;
    return (struct resume_rules){.config = &settings->config,
                                 .takes_latest = settings->checkpoints.resume == RESUME_LATEST,
                                 .is_standalone = kind == ROLE_STANDALONE || may_restart_alone};
}

bool save_tracker_write_resume_file(const struct save_tracker *tracker, const char *text,
                                    struct error *error)
{
    const char *path = tracker->resume_file;
    if (!path)
        return true;
    if (text && !file_replace(path, text, strlen(text), 0666, FILE_SYNCED))
        return fail_to_write(path, error);
    if (text)
        return true;
    if (unlink(path) != 0)
        return errno == ENOENT ? true : fail_to_write(path, error);
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    return dir_sync(dirname(copy), error);
}

static json_t *state_to_json(const struct save_tracker *tracker)
{
    const struct checkpoint_config *rules = &tracker->setup->settings->checkpoints;
    bool is_file_needless_after_success = !rules->dir || tracker->is_unconfirmed;
    bool counts_last_save = save_tracker_counts_last_save(tracker);
    /* A script that has only loaded would lose all of its training. */
    bool keeps_updates_on_stop = counts_last_save || (rules->dir && tracker->anchor == ANCHOR_SAVE);
    return json_pack(
        "{sb so sf sf sb sb sb sb sb si so so}", "restarts_alone",
        save_tracker_allows_restart_alone(tracker), "checkpoint", json_text(tracker->checkpoint),
        "since", tracker->since, "saved_at", tracker->saved_at, "has_updates",
        tracker->version > tracker->plan_version, "saves_on_stop", keeps_updates_on_stop,
        "owes_last_save", rules->dir && tracker->has_had_client && !tracker->has_last_save,
        "is_closed", tracker->close_id != 0, "restart_needs_last_save",
        counts_last_save && !rules->interval, "failed_saves", tracker->failed_saves, "save_error",
        json_text(tracker->save_error.kind ? tracker->save_error.message : NULL), "resume_file",
        json_text(is_file_needless_after_success ? tracker->resume_file : NULL));
}

void save_tracker_report(struct save_tracker *tracker, json_t *message)
{
    if (!tracker->job_info.is_known) {
        json_decref(message);
        return;
    }
    pthread_mutex_lock(&tracker->report_lock);
    pthread_mutex_lock(&tracker->lock);
    json_object_set_new(message, "state", state_to_json(tracker));
    pthread_mutex_unlock(&tracker->lock);
    launcher_notify(&tracker->setup->launcher, message);
    pthread_mutex_unlock(&tracker->report_lock);
}

void save_tracker_count_change(struct save_tracker *tracker, bool has_first_dense_values)
{
    uint64_t version = ++tracker->version;
    if (has_first_dense_values) {
        pthread_mutex_lock(&tracker->lock);
        if (version > tracker->first_dense_version)
            tracker->first_dense_version = version;
        pthread_mutex_unlock(&tracker->lock);
    }
    if (has_first_dense_values || version == tracker->plan_version + 1)
        save_tracker_report(tracker, json_object());
}

void save_tracker_set_flag(struct save_tracker *tracker, atomic_bool *flag)
{
    if (!atomic_exchange(flag, true))
        save_tracker_report(tracker, json_object());
}

void save_tracker_note_signal(struct save_tracker *tracker)
{
    atomic_compare_exchange_strong(&tracker->signalled_at, &(millis){NEVER}, clock_now());
}

void save_tracker_close_tables(struct save_tracker *tracker)
{
    uint64_t close_id;
    randombytes_buf(&close_id, sizeof close_id);
    if (atomic_compare_exchange_strong(&tracker->close_id, &(uint64_t){0}, close_id | 1))
        save_tracker_report(tracker, json_object());
}

static const char *copy_of(struct arena *arena, const char *text)
{
    return text ? arena_strdup(arena, text) : NULL;
}

static struct resume_report copy_report(struct arena *arena, struct resume_report report)
{
    report.state = copy_of(arena, report.state);
    report.path = copy_of(arena, report.path);
    report.metadata = copy_of(arena, report.metadata);
    return report;
}

void save_tracker_advance(struct save_tracker *tracker, const struct save_point *point)
{
    struct arena arena = {0};
    struct resume_state state = {0};
    resume_parse(&state, &arena, point->report.state, "", &(struct error){0});
    pthread_mutex_lock(&tracker->lock);
    tracker->report = copy_report(&arena, point->report);
    tracker->anchor = state.anchor;
    tracker->checkpoint =
        copy_of(&arena, point->checkpoint ? point->checkpoint : tracker->checkpoint);
    if (point->checkpoint) {
        tracker->since = point->is_saved ? point->report.time : clock_wall();
        tracker->saved_version = point->version;
    }
    if (point->checkpoint && point->is_saved) {
        tracker->saved_at = point->report.time;
        tracker->save_error.kind = ERROR_NONE;
    }
    if (!point->report.has_updates)
        tracker->plan_version = point->version;
    if (point->is_last)
        tracker->has_last_save = true;
    arena_free(&tracker->arena);
    tracker->arena = arena;
    pthread_mutex_unlock(&tracker->lock);
    save_tracker_report(tracker, json_pack("{ss sI}", "resume", point->report.state, "serial",
                                           (json_int_t)point->report.serial));
}

struct resume_report save_tracker_describe(struct save_tracker *tracker, struct arena *arena)
{
    pthread_mutex_lock(&tracker->lock);
    struct resume_report report = copy_report(arena, tracker->report);
    pthread_mutex_unlock(&tracker->lock);
    report.has_updates = tracker->version > tracker->plan_version;
    report.is_standalone = tracker->setup->kind == ROLE_STANDALONE;
    return report;
}

void save_tracker_note_progress(struct save_tracker *tracker, millis began_at, bool is_last)
{
    millis now = clock_now();
    millis reported_at = tracker->progress_reported_at;
    /* A trainer that ignores the signal, and keeps saving, must not keep the job alive. */
    bool is_too_late = !is_last && began_at - tracker->job_info.grace > tracker->signalled_at;
    if (!is_too_late && now - reported_at >= PROGRESS_INTERVAL_MS &&
        atomic_compare_exchange_strong(&tracker->progress_reported_at, &reported_at, now))
        save_tracker_report(tracker, json_pack("{sb}", "is_saving", true));
}

void save_tracker_note_failed_save(struct save_tracker *tracker, const struct error *error)
{
    struct arena arena = {0};
    pthread_mutex_lock(&tracker->lock);
    bool should_log = !tracker->save_error.kind ||
                      clock_now() - tracker->save_error_logged_at >= REMINDER_INTERVAL_MS;
    if (should_log)
        tracker->save_error_logged_at = clock_now();
    tracker->save_error = *error;
    int failures = ++tracker->failed_saves;
    double saved_at = tracker->saved_at;
    pthread_mutex_unlock(&tracker->lock);
    const char *last = saved_at > 0 ? arena_printf(&arena, "the last good one is %.0f s old",
                                                   clock_wall() - saved_at)
                                    : "there is no good one";
    if (should_log)
        save_tracker_announce(
            tracker,
            arena_printf(&arena, "a periodic save failed, and %s: %s", last, error->message),
            "save_failed",
            json_pack("{so si so}", "error", json_text(error->message), "failures", failures,
                      "last_saved", saved_at > 0 ? json_real(saved_at) : json_null()));
    else
        save_tracker_report(tracker, json_object());
    arena_free(&arena);
}

void save_tracker_announce(struct save_tracker *tracker, const char *text, const char *event,
                           json_t *fields)
{
    log_info("%s", text);
    save_tracker_report(tracker, json_pack("{so ss so}", "text", json_text(text), "event", event,
                                           "fields", fields));
}
