#include "supervise/failure/exit_watch.h"

#include "base/heartbeat_reader.h"
#include "base/json.h"
#include "base/log.h"
#include "supervise/watch/stack_reading.h"

#include <malloc.h>
#include <signal.h>
#include <string.h>

enum {
    MAX_INTERVAL = 10000,
    MIN_INTERVAL = 100,
    READINGS_IN_TIMEOUT = 3,
    /* A main thread that still runs this long after a traceback has survived it. */
    SECOND_READING_AFTER = 1000,
    WARN_AFTER = 5000,
    READING_FRESH_FOR = 20,
};

bool main_thread_reading_matches(const struct main_thread_reading *record, const char *text)
{
    const char *name = json_get_text(record->exception, "exception");
    const char *end = strchrnul(name, ':');
    const char *dot = memrchr(name, '.', (size_t)(end - name));
    name = dot ? dot + 1 : name;
    name += strspn(name, "_");
    return end > name && memmem(text, strlen(text), name, (size_t)(end - name));
}

static void replace(json_t **stored, json_t *json)
{
    json_decref(*stored);
    *stored = json_incref(json);
}

static void note_exception(struct main_thread_reading *record, json_t *main, millis read_at)
{
    json_t *id = json_object_get(main, "id");
    if (json_integer_value(id) == 0) {
        if (record->state == MAIN_RUNNING)
            replace(&record->exception, NULL);
        return;
    }
    if (!json_equal(id, json_object_get(record->exception, "id"))) {
        record->exception_after = record->read_at;
        record->exception_by = read_at;
    }
    replace(&record->exception, main);
}

static millis find_failing_since(const struct worker *worker, const struct traceback *printed,
                                 millis read_at)
{
    const struct main_thread_reading *record = &worker->main;
    bool is_confirmed = printed && printed->is_confirmed;
    /* Late in its exit, the interpreter forgets the exception. */
    if (record->state == MAIN_ENDED)
        return is_confirmed ? record->failing_since : 0;
    if (record->state == MAIN_UNKNOWN || record->state == MAIN_RUNNING ||
        record->state == MAIN_HANDLING)
        return 0;
    if (record->failing_since)
        return record->failing_since;
    if (is_confirmed || (printed && record->state == MAIN_EXITING))
        return printed->began_at;
    return (record->read_at + read_at) / 2;
}

static void note_reading(struct worker *worker, json_t *process, millis read_at, bool keeps_stack)
{
    struct main_thread_reading *record = &worker->main;
    json_t *main = json_object_get(process, "main");
    struct traceback *printed = worker_traceback(worker);
    if (keeps_stack && (!printed || printed->survived_at || !record->process)) {
        replace(&record->process, process);
        record->process_at = read_at;
    }
    /* One that is known to be failing stays so, should it not be read in time. */
    if (!main && record->failing_since && !json_object_get(process, "threads"))
        return;
    record->state = (enum main_state)json_get_int(main, "state");
    note_exception(record, main, read_at);
    if (printed && record->state == MAIN_DIED && !printed->survived_at &&
        main_thread_reading_matches(record, buffer_text(&printed->message)))
        printed->is_confirmed = true;
    /* A wrapper script may have gone on to something else. */
    if (printed && record->state == MAIN_RUNNING)
        printed->is_confirmed = false;
    if (printed && read_at - printed->printed_at >= SECOND_READING_AFTER &&
        record->state == MAIN_RUNNING)
        printed->survived_at = read_at;
    record->failing_since = find_failing_since(worker, printed, read_at);
    record->read_at = read_at;
}

/* That an exception is fatal was guessed from the source. A later heartbeat disproves it. */
static void clear_failure_if_beating(struct attempt *attempt, int local_rank)
{
    struct main_thread_reading *record = &attempt->workers[local_rank].main;
    struct heartbeat_summary beats;
    if (!record->failing_since || record->state != MAIN_UNWINDING)
        return;
    heartbeats_read(attempt->plan->workers[local_rank].heartbeat, &beats);
    if (beats.last_at <= record->exception_by)
        return;
    record->state = MAIN_HANDLING;
    record->failing_since = 0;
}

static void note_readings(struct exit_watch *watch, json_t *ranks, millis read_at)
{
    struct attempt *attempt = watch->attempt;
    bool keeps_stacks = attempt->has_failure || attempt->remote_failure ||
                        (watch->error_at && read_at - watch->error_at < MAX_INTERVAL);
    for (int i = 0; i < attempt->started && (size_t)i < json_array_size(ranks); i++) {
        if (!attempt_is_running(attempt, i) || attempt->workers[i].main.read_at > read_at)
            continue;
        note_reading(&attempt->workers[i], json_array_get(ranks, (size_t)i), read_at, keeps_stacks);
        clear_failure_if_beating(attempt, i);
    }
}

/* Of a worker that is failing and has yet to be acted on; else NEVER. */
static millis waited_since(const struct exit_watch *watch, int local_rank)
{
    const struct attempt *attempt = watch->attempt;
    millis since = attempt->workers[local_rank].main.failing_since;
    if (!since || !attempt_is_running(attempt, local_rank) ||
        attempt->ends[local_rank].is_overdue || !attempt->supervisor->spec->lifecycle.exit_timeout)
        return NEVER;
    return clock_later(since, watch->resumed_at);
}

static void schedule(struct exit_watch *watch)
{
    if (!watch->is_on)
        return;
    millis timeout = watch->attempt->supervisor->spec->lifecycle.exit_timeout;
    millis last = clock_later(watch->reading_began_at, watch->began_at);
    millis next =
        timeout ? last + clock_earlier(timeout / READINGS_IN_TIMEOUT, MAX_INTERVAL) : NEVER;
    if (watch->error_at + SECOND_READING_AFTER > last && watch->error_at)
        next = clock_earlier(next, watch->error_at + SECOND_READING_AFTER);
    for (int i = 0; i < watch->attempt->started; i++) {
        millis since = waited_since(watch, i);
        if (since != NEVER)
            next = clock_earlier(
                next, since + (watch->has_warned ? timeout : clock_earlier(timeout, WARN_AFTER)));
    }
    next = clock_later(next, last + MIN_INTERVAL);
    /* A script that prints tracebacks all the time is read no more often than this. */
    if (watch->wants_reading)
        next = clock_earlier(next, watch->reading_began_at + MIN_INTERVAL);
    timer_set(watch->timer, watch->is_suspended || watch->is_reading ? NEVER : next);
}

static void on_reading(void *context, json_t *ranks)
{
    struct exit_watch *watch = context;
    millis timeout = watch->attempt->supervisor->spec->lifecycle.exit_timeout;
    watch->is_reading = false;
    if (watch->is_on)
        note_readings(watch, ranks, watch->reading_began_at);
    json_decref(ranks);
#ifdef __GLIBC__
    malloc_trim(0); /* or the reader's heap would stay with an idle launcher */
#endif
    for (int i = 0; watch->is_on && !watch->is_suspended && i < watch->attempt->started; i++) {
        millis since = waited_since(watch, i);
        if (since == NEVER)
            continue;
        millis waited = watch->reading_began_at - since;
        if (waited >= timeout) {
            watch->on_overdue(watch->context, i);
        } else if (waited >= WARN_AFTER && !watch->has_warned) {
            watch->has_warned = true;
            log_warning("%s has raised an exception and has not exited; it has %.0f s more "
                        "(--exit-timeout)",
                        attempt_worker_name(watch->attempt, i), clock_seconds(timeout - waited));
        }
    }
    schedule(watch);
}

static void on_timer(void *context)
{
    struct exit_watch *watch = context;
    watch->reading_began_at = clock_now();
    watch->wants_reading = false;
    watch->is_reading = stack_reading_start_main(watch->attempt, on_reading, watch);
    schedule(watch);
}

void exit_watch_read_soon(struct exit_watch *watch)
{
    if (watch->wants_reading || clock_now() - watch->awaited_at < READING_FRESH_FOR)
        return;
    watch->wants_reading = true;
    schedule(watch);
}

static void on_error(void *context)
{
    struct exit_watch *watch = context;
    watch->error_at = clock_now();
    watch->awaited_at = 0;
    exit_watch_read_soon(watch);
}

/* No other rank's exception explains a SIGKILL, and a warm restart counts its milliseconds. */
static bool follows_plain_kill(const struct exit_watch *watch)
{
    const struct attempt *attempt = watch->attempt;
    bool was_killed = false;
    for (int i = 0; i < attempt->started; i++)
        was_killed |= attempt->ends[i].signal == SIGKILL;
    return was_killed && (!watch->error_at || clock_now() - watch->error_at > MAX_INTERVAL);
}

void exit_watch_read_now(struct exit_watch *watch)
{
    struct attempt *attempt = watch->attempt;
    if (clock_now() - watch->awaited_at < READING_FRESH_FOR || attempt->exited == attempt->started)
        return;
    for (int i = 0; i < attempt->started; i++)
        for (int channel = 0; channel < CHANNEL_COUNT; channel++)
            if (attempt->workers[i].streams[channel])
                stream_drain(attempt->workers[i].streams[channel]);
    if (follows_plain_kill(watch))
        return;
    millis began = clock_now();
    json_t *ranks = stack_reading_await_main(attempt, attempt->evidence_wait_left / 2);
    watch->awaited_at = clock_now();
    attempt->evidence_wait_left -= watch->awaited_at - began;
    note_readings(watch, ranks, began);
    json_decref(ranks);
    schedule(watch);
}

void exit_watch_begin(struct exit_watch *watch)
{
    watch->attempt->on_error = on_error;
    watch->attempt->error_context = watch;
    watch->is_on = true;
    watch->has_warned = watch->wants_reading = false;
    watch->began_at = clock_now();
    watch->error_at = watch->awaited_at = 0;
    schedule(watch);
}

void exit_watch_end(struct exit_watch *watch)
{
    watch->is_on = false;
    timer_set(watch->timer, NEVER);
}

void exit_watch_suspend(struct exit_watch *watch, bool is_suspended)
{
    watch->is_suspended = is_suspended;
    watch->resumed_at = clock_now();
    schedule(watch);
}

void exit_watch_init(struct exit_watch *watch, struct attempt *attempt,
                     overdue_callback *on_overdue, void *context)
{
    *watch = (struct exit_watch){.attempt = attempt,
                                 .on_overdue = on_overdue,
                                 .context = context,
                                 .timer = timer_new(attempt->supervisor->loop, on_timer, watch)};
}

void exit_watch_close(struct exit_watch *watch)
{
    watch->is_on = false;
    timer_free(watch->timer);
}
