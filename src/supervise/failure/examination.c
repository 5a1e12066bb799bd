#include "supervise/failure/examination.h"

#include "base/json.h"
#include "base/text.h"
#include "observe/stacks/comparison.h"
#include "supervise/failure/error_file.h"
#include "supervise/failure/exit_watch.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* A rank that closes its connections does so soon after it has raised. */
    RECENT_EXCEPTION_TIME = 10000,
    ONE_WRITE_TIME = 500,
};

static struct diagnosis diagnose_channel(struct arena *arena, const struct worker *worker,
                                         enum channel channel, enum exit_kind exit_kind)
{
    struct stream *stream = worker->streams[channel];
    if (!stream)
        return (struct diagnosis){0};
    struct scanner *scanner = &worker->outputs[channel]->scanner;
    stream_drain(stream);
    if (worker->ended_at)
        scanner_finish(scanner, clock_now());
    return diagnose_scanned(arena, scanner, tail_text(&stream->tail, arena), exit_kind);
}

static struct diagnosis diagnose_output(struct arena *arena, const struct worker *worker,
                                        enum exit_kind exit_kind)
{
    struct stream *const *streams = worker->streams;
    struct diagnosis out = diagnose_channel(arena, worker, CHANNEL_STDOUT, exit_kind);
    struct diagnosis err = diagnose_channel(arena, worker, CHANNEL_STDERR, exit_kind);
    if (err.excerpt.count == 0 || out.excerpt.count == 0)
        return err.excerpt.count ? err : out;
    if (err.is_confirmed || out.is_confirmed)
        return err.is_confirmed ? err : out;
    return diagnosis_choose(out, err,
                            streams[CHANNEL_STDOUT]->active_at - streams[CHANNEL_STDERR]->active_at,
                            exit_kind);
}

/* For an exception that has not been printed, or not in a way that is understood. */
static struct diagnosis diagnose_memory(struct arena *arena, const json_t *exception)
{
    struct buffer text = {0};
    struct stack stack = stack_from_json(arena, exception, 0);
    buffer_add(&text, "Traceback (most recent call last):\n");
    for (int i = stack.count - 1; i >= 0; i--)
        buffer_printf(&text, "  File \"%s\", line %d, in %s\n", stack.frames[i].file,
                      stack.frames[i].line, stack.frames[i].function);
    buffer_add(&text, json_get_text(exception, "exception"));
    return diagnose(arena, buffer_finish(&text, arena), EXIT_STATUS_1);
}

/* Only the result is kept, since hundreds of workers may each have a long tail. */
static struct diagnosis copy_of(struct arena *arena, struct diagnosis diagnosis)
{
    diagnosis.excerpt = strlist_copy(arena, &diagnosis.excerpt);
    if (diagnosis.exception)
        diagnosis.exception = arena_strdup(arena, diagnosis.exception);
    return diagnosis;
}

static enum exit_kind exit_kind_of(const struct worker_end *end)
{
    if (end->order == 0 || (end->signal && end->signal != SIGABRT))
        return EXIT_KILLED_OR_RUNNING;
    return end->exit_code == 1 ? EXIT_STATUS_1 : EXIT_OTHER_ERROR;
}

/* The queue frees it, since a read that was given up on may still return. */
struct error_file_read_task {
    struct arena arena;
    const char *text;
};

static void read_task(void *context, const void *path, size_t length)
{
    (void)length;
    struct error_file_read_task *reading = context;
    reading->text = error_file_read(&reading->arena, path);
}

static void free_task(void *context, const void *data, size_t length)
{
    (void)data;
    (void)length;
    struct error_file_read_task *reading = context;
    arena_free(&reading->arena);
    free(reading);
}

/* If it cannot be read in time, the worker's output has to do. */
static const char *read_error_file(struct attempt *attempt, struct arena *arena, int local_rank)
{
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    struct file_queue *queue = attempt->supervisor->reads;
    if (plan->error_copy)
        return error_file_read(arena, plan->error_file);
    if (!plan->error_file || attempt->evidence_wait_left <= 0 || file_queue_is_late(queue))
        return NULL;
    struct error_file_read_task *reading = xcalloc(1, sizeof *reading);
    file_queue_add(queue, read_task, reading, plan->error_file, strlen(plan->error_file));
    bool is_read = attempt_await_files(attempt, queue) && reading->text;
    const char *text = is_read ? arena_strdup(arena, reading->text) : NULL;
    file_queue_add(queue, free_task, reading, NULL, 0);
    return text;
}

static struct diagnosis diagnose_worker(struct attempt *attempt, struct arena *arena,
                                        int local_rank)
{
    const struct worker *worker = &attempt->workers[local_rank];
    const struct main_thread_reading *main = &worker->main;
    enum exit_kind exit_kind = exit_kind_of(&attempt->ends[local_rank]);
    /* One that is examined alive has shown an exception, and is likely on its way out. */
    if (attempt_is_running(attempt, local_rank))
        exit_kind = EXIT_STATUS_1;
    struct diagnosis diagnosis = diagnose_output(arena, worker, exit_kind);
    const char *recorded = read_error_file(attempt, arena, local_rank);
    if (recorded) {
        millis began_at = diagnosis.began_at;
        diagnosis = diagnose(arena, recorded, EXIT_OTHER_ERROR);
        diagnosis.began_at = began_at;
        diagnosis.ends_in_exception = true;
    } else if ((main->state == MAIN_DIED || main->state == MAIN_UNWINDING) &&
               !main_thread_reading_matches(main, strlist_join(arena, &diagnosis.excerpt, "\n")) &&
               (attempt_is_running(attempt, local_rank) || !diagnosis.exception)) {
        diagnosis = diagnose_memory(arena, main->exception);
    }
    return diagnosis;
}

static void examine(struct attempt *attempt, int local_rank)
{
    struct arena scratch = {0};
    struct worker_end *end = &attempt->ends[local_rank];
    const struct main_thread_reading *main = &attempt->workers[local_rank].main;
    end->diagnosis = copy_of(&attempt->arena, diagnose_worker(attempt, &scratch, local_rank));
    end->began_after = end->began_by =
        end->diagnosis.began_at ? end->diagnosis.began_at : clock_now();
    if (main->exception_by < end->began_by &&
        main_thread_reading_matches(main, strlist_join(&scratch, &end->diagnosis.excerpt, "\n"))) {
        end->began_after = main->exception_after;
        end->began_by = main->exception_by;
    }
    arena_free(&scratch);
}

void examine_exited(struct attempt *attempt, int local_rank)
{
    struct worker *worker = &attempt->workers[local_rank];
    struct worker_end *end = &attempt->ends[local_rank];
    /* One that had raised is not examined again: its reaction to our signal would hide that. */
    if (!end->had_raised && !end->may_have_raised)
        examine(attempt, local_rank);
    worker->oom_kills = !end->sent_signal || end->signal == SIGKILL
                            ? oom_count_now().kills - attempt->oom.kills
                            : 0;
}

static bool follows_time_out(const struct attempt *attempt)
{
    bool is_late = attempt->remote_failure == FAILURE_LATE_PEER;
    for (int i = 0; i < attempt->started; i++)
        is_late |= attempt->ends[i].diagnosis.symptom == SYMPTOM_PEER_LATE;
    return is_late;
}

static millis first_failure_at(const struct attempt *attempt)
{
    millis first = attempt->remote_failure ? attempt->remote_failure_at : clock_now();
    for (int i = 0; i < attempt->started; i++)
        if (worker_failed(&attempt->ends[i]))
            first = clock_earlier(first, attempt->workers[i].ended_at);
    return first;
}

/* Whether an exception was the last thing that it printed. Even a long message comes at once. */
static bool output_ends_in_exception(const struct worker *worker, const struct worker_end *end)
{
    const struct traceback *last = worker_traceback(worker);
    return end->diagnosis.ends_in_exception ||
           (end->diagnosis.exception && last && traceback_looks_uncaught(last) &&
            worker_last_output_at(worker) - last->printed_at < ONE_WRITE_TIME);
}

/* Its exit status is not known yet, so it may or may not have failed. */
static bool script_ended_on_traceback(const struct worker *worker)
{
    const struct traceback *last = worker_traceback(worker);
    return worker->main.state == MAIN_ENDED && last && !last->survived_at;
}

void examine_running(struct attempt *attempt)
{
    millis recent_since = first_failure_at(attempt) - RECENT_EXCEPTION_TIME;
    bool may_be_long_ago = follows_time_out(attempt);
    for (int i = 0; i < attempt->started; i++) {
        struct worker_end *end = &attempt->ends[i];
        struct worker *worker = &attempt->workers[i];
        /* The job is being stopped for one that is overdue, so that must stay the cause. */
        if (!attempt_is_running(attempt, i) || end->sent_signal ||
            (end->is_overdue && end->had_raised))
            continue;
        end->had_raised = end->may_have_raised = false;
        enum main_state state = worker->main.state;
        if (!worker->main.failing_since && (!worker_traceback(worker) || state == MAIN_RUNNING))
            continue;
        examine(attempt, i);
        bool is_recent = end->began_by >= recent_since;
        /* Where its memory cannot be read, as in its last moments, its output has to do. */
        end->had_raised = worker->main.failing_since || (state == MAIN_UNKNOWN && is_recent &&
                                                         output_ends_in_exception(worker, end));
        end->may_have_raised = !end->had_raised &&
                               (end->diagnosis.ends_in_exception ||
                                (end->diagnosis.exception && script_ended_on_traceback(worker))) &&
                               !end->diagnosis.symptom && (is_recent || may_be_long_ago);
        if (end->may_have_raised)
            end->began_after = end->began_by = clock_now();
    }
}
