#include "ps/server/recovery.h"

#include "base/log.h"

#include <sodium.h>

enum {
    PROGRESS_INTERVAL = 50,
    /* For saves that keep failing in the same way. */
    REMINDER_INTERVAL = 60000,
};

void recovery_init(struct recovery *recovery, const struct ps_server_setup *setup,
                   struct arena *arena)
{
    *recovery = (struct recovery){.setup = setup,
                                  .signalled_at = NEVER,
                                  .progress_told_at = -NEVER / 2,
                                  .ends_job = setup->settings->mode != MODE_ASYNC};
    recovery->facts = launcher_ask(&setup->launcher, arena, setup->settings->timeout);
    randombytes_buf(&recovery->run, sizeof recovery->run);
    pthread_mutex_init(&recovery->report_lock, NULL);
    pthread_mutex_init(&recovery->lock, NULL);
}

void recovery_free(struct recovery *recovery)
{
    pthread_mutex_destroy(&recovery->report_lock);
    pthread_mutex_destroy(&recovery->lock);
    arena_free(&recovery->arena);
}

static bool restarts_alone(const struct recovery *recovery)
{
    return recovery->setup->settings->checkpoints.interval && !recovery->ends_job &&
           recovery->first_dense_version <= recovery->saved_version;
}

static bool counts_last_save(const struct recovery *recovery)
{
    const struct checkpoint_config *rules = &recovery->setup->settings->checkpoints;
    return rules->dir && (recovery->anchor == ANCHOR_NONE || rules->resume == RESUME_LATEST);
}

static bool ask_with_lock(struct recovery *recovery, bool (*question)(const struct recovery *))
{
    pthread_mutex_lock(&recovery->lock);
    bool answer = question(recovery);
    pthread_mutex_unlock(&recovery->lock);
    return answer;
}

bool recovery_allows_restart_alone(struct recovery *recovery)
{
    return ask_with_lock(recovery, restarts_alone);
}

bool recovery_counts_last_save(struct recovery *recovery)
{
    return ask_with_lock(recovery, counts_last_save);
}

static json_t *describe_state(const struct recovery *recovery)
{
    const struct checkpoint_config *rules = &recovery->setup->settings->checkpoints;
    bool is_file_needless_after_success = !rules->dir || recovery->is_unconfirmed;
    /* A script that has only loaded would lose all of its training. */
    bool keeps_updates_on_stop =
        counts_last_save(recovery) || (rules->dir && recovery->anchor == ANCHOR_SAVE);
    return json_pack(
        "{sb so sf sf sb sb sb sb sb si so so}", "restarts_alone", restarts_alone(recovery),
        "checkpoint", json_text(recovery->checkpoint), "since", recovery->since, "saved_at",
        recovery->saved_at, "has_updates", recovery->version > recovery->plan_version,
        "saves_on_stop", keeps_updates_on_stop, "owes_last_save",
        rules->dir && recovery->has_had_client && !recovery->has_last_save, "is_closed",
        recovery->closing != 0, "restart_needs_last_save",
        counts_last_save(recovery) && !rules->interval, "failed_saves", recovery->failed_saves,
        "save_error", json_text(recovery->save_error.kind ? recovery->save_error.message : NULL),
        "resume_file", json_text(is_file_needless_after_success ? recovery->resume_file : NULL));
}

/* Takes over `message`, and adds how the server stands. */
static void report(struct recovery *recovery, json_t *message)
{
    if (!recovery->facts.is_known) {
        json_decref(message);
        return;
    }
    pthread_mutex_lock(&recovery->report_lock);
    pthread_mutex_lock(&recovery->lock);
    json_object_set_new(message, "state", describe_state(recovery));
    pthread_mutex_unlock(&recovery->lock);
    launcher_tell(&recovery->setup->launcher, message);
    pthread_mutex_unlock(&recovery->report_lock);
}

uint64_t recovery_count_change(struct recovery *recovery, bool has_first_dense_values)
{
    uint64_t version = ++recovery->version;
    if (has_first_dense_values) {
        pthread_mutex_lock(&recovery->lock);
        if (version > recovery->first_dense_version)
            recovery->first_dense_version = version;
        pthread_mutex_unlock(&recovery->lock);
    }
    if (has_first_dense_values || version == recovery->plan_version + 1)
        report(recovery, json_object());
    return version;
}

/* `flag` is a member that the lock guards. */
static void raise_flag(struct recovery *recovery, bool *flag)
{
    pthread_mutex_lock(&recovery->lock);
    bool is_news = !*flag;
    *flag = true;
    pthread_mutex_unlock(&recovery->lock);
    if (is_news)
        report(recovery, json_object());
}

void recovery_note_client(struct recovery *recovery, bool takes_steps)
{
    raise_flag(recovery, &recovery->has_had_client);
    if (takes_steps) /* whatever mode this server was given */
        raise_flag(recovery, &recovery->ends_job);
}

void recovery_note_end_of_job(struct recovery *recovery)
{
    raise_flag(recovery, &recovery->ends_job);
}

void recovery_close_tables(struct recovery *recovery)
{
    uint64_t closing;
    randombytes_buf(&closing, sizeof closing);
    if (atomic_compare_exchange_strong(&recovery->closing, &(uint64_t){0}, closing | 1))
        report(recovery, json_object());
}

void recovery_note_unconfirmed(struct recovery *recovery)
{
    raise_flag(recovery, &recovery->is_unconfirmed);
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

void recovery_advance(struct recovery *recovery, const struct recovery_point *point)
{
    struct arena arena = {0};
    struct resume_state state = {0};
    resume_parse(&state, &arena, point->report.state, "", &(struct error){0});
    pthread_mutex_lock(&recovery->lock);
    recovery->report = copy_report(&arena, point->report);
    recovery->anchor = state.anchor;
    recovery->checkpoint =
        copy_of(&arena, point->checkpoint ? point->checkpoint : recovery->checkpoint);
    if (point->checkpoint) {
        recovery->since = point->is_saved ? point->report.time : clock_wall();
        recovery->saved_version = point->version;
    }
    if (point->checkpoint && point->is_saved) {
        recovery->saved_at = point->report.time;
        recovery->save_error.kind = 0;
    }
    if (!point->report.has_updates)
        recovery->plan_version = point->version;
    if (point->is_last)
        recovery->has_last_save = true;
    arena_free(&recovery->arena);
    recovery->arena = arena;
    pthread_mutex_unlock(&recovery->lock);
    report(recovery, json_pack("{ss sI}", "resume", point->report.state, "serial",
                               (json_int_t)point->report.serial));
}

struct resume_report recovery_describe(struct recovery *recovery, struct arena *arena)
{
    pthread_mutex_lock(&recovery->lock);
    struct resume_report report = copy_report(arena, recovery->report);
    pthread_mutex_unlock(&recovery->lock);
    report.has_updates = recovery->version > recovery->plan_version;
    report.stands_alone = recovery->setup->kind == SERVER_STANDS_ALONE;
    return report;
}

void recovery_note_progress(struct recovery *recovery, millis began_at, bool is_last)
{
    millis now = clock_now();
    millis told_at = recovery->progress_told_at;
    /* A trainer that ignores the signal, and keeps saving, must not keep the job alive. */
    bool is_too_late = !is_last && began_at - recovery->facts.grace > recovery->signalled_at;
    if (!is_too_late && now - told_at >= PROGRESS_INTERVAL &&
        atomic_compare_exchange_strong(&recovery->progress_told_at, &told_at, now))
        report(recovery, json_pack("{sb}", "is_saving", true));
}

void recovery_note_failed_save(struct recovery *recovery, const struct error *error)
{
    struct arena arena = {0};
    pthread_mutex_lock(&recovery->lock);
    bool is_news = !recovery->save_error.kind ||
                   clock_now() - recovery->save_error_told_at >= REMINDER_INTERVAL;
    if (is_news)
        recovery->save_error_told_at = clock_now();
    recovery->save_error = *error;
    int failures = ++recovery->failed_saves;
    double saved_at = recovery->saved_at;
    pthread_mutex_unlock(&recovery->lock);
    const char *last = saved_at > 0 ? arena_printf(&arena, "the last good one is %.0f s old",
                                                   clock_wall() - saved_at)
                                    : "there is no good one";
    if (is_news)
        recovery_announce(
            recovery,
            arena_printf(&arena, "a periodic save failed, and %s: %s", last, error->message),
            "save_failed",
            json_pack("{so si so}", "error", json_text(error->message), "failures", failures,
                      "last_saved", saved_at > 0 ? json_real(saved_at) : json_null()));
    else
        report(recovery, json_object());
    arena_free(&arena);
}

void recovery_announce(struct recovery *recovery, const char *text, const char *event,
                       json_t *fields)
{
    log_info("%s", text);
    report(recovery,
           json_pack("{so ss so}", "text", json_text(text), "event", event, "fields", fields));
}

void recovery_report_figures(struct recovery *recovery, json_t *figures)
{
    report(recovery, json_pack("{so}", "figures", figures));
}
