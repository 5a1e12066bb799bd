#include "supervise/failure/early_failures.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"

#include <ctype.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

enum {
    /* A script with no heartbeats may be training in silence, or still be loading its model. */
    PROGRESS_POSSIBLE_AFTER = 30000,
    PROGRESS_ASSUMED_AFTER = 10 * 60 * 1000,
    /* A message is printed within this time of the exit that it explains. */
    EXIT_MESSAGE_TIME = 1000,
    MIN_COUNTING_LINES = 3,
    USAGE_ERROR_STATUS = 2,
};

/* Progress */

static bool names_progress(const char *line)
{
    /* A loop may announce its first round before it has done any work. */
    static const struct {
        const char *word;
        long least;
    } counters[] = {{"loss", 0}, {"step", 1}, {"iter", 1}, {"iteration", 1}, {"epoch", 2}};
    for (const char *at = line; *at; at++) {
        if (at > line && isalpha((unsigned char)at[-1]))
            continue;
        for (size_t i = 0; i < COUNT_OF(counters); i++) {
            size_t length = strlen(counters[i].word);
            if (strncasecmp(at, counters[i].word, length) != 0)
                continue;
            const char *number = at + length + strspn(at + length, " :=#['\"");
            if (isdigit((unsigned char)*number) && strtol(number, NULL, 10) >= counters[i].least)
                return true;
        }
    }
    return false;
}

static bool differ_in_numbers_only(const char *a, const char *b)
{
    bool are_equal = text_equal(a, b);
    for (;; a++, b++) {
        a += strspn(a, DIGITS);
        b += strspn(b, DIGITS);
        if (!*a || *a != *b)
            return !are_equal && *a == *b;
    }
}

static bool has_rate(const char *line)
{
    for (const char *at = line; *at; at++)
        if (isdigit((unsigned char)*at) &&
            (text_starts(at + 1, "it/s") || text_starts(at + 1, "s/it")))
            return true;
    return false;
}

static bool is_about_set_up(const char *line)
{
    static const char *const words[] = {"loading", "fetching", "resolving", "tokeniz", NULL};
    return text_has_any(line, words);
}

enum output_progress progress_in_output(const char *output)
{
    struct arena arena = {0};
    struct strlist lines = lines_as_seen(&arena, output);
    /* The last traceback quotes source code. */
    int end = lines.count;
    for (int i = 0; i < lines.count; i++)
        if (text_starts(lines.items[i], "Traceback (most recent call last)"))
            end = i;
    enum output_progress sign = PROGRESS_NONE;
    for (int i = 0, counting = 0; i < end && sign != PROGRESS_SHOWN; i++) {
        const char *line = lines.items[i];
        counting = i > 0 && differ_in_numbers_only(lines.items[i - 1], line) ? counting + 1 : 1;
        if (names_progress(line) || (counting >= MIN_COUNTING_LINES && !is_about_set_up(line)))
            sign = PROGRESS_SHOWN;
        else if (has_rate(line) && !is_about_set_up(line))
            sign = PROGRESS_POSSIBLE;
    }
    arena_free(&arena);
    return sign;
}

static struct early_failures judge_progress(const struct attempt *attempt, int local_rank)
{
    const struct worker *worker = &attempt->workers[local_rank];
    struct worker_activity activity = attempt_activity(attempt, local_rank, 1);
    millis ran_for =
        activity.expects_heartbeats ? 0 : attempt->ends[local_rank].began_by - attempt->started_at;
    struct early_failures found = {.is_ruled_out = activity.heartbeats.last ||
                                                   worker->report.has_updates ||
                                                   ran_for > PROGRESS_ASSUMED_AFTER,
                                   .may_have_progressed = ran_for > PROGRESS_POSSIBLE_AFTER};
    struct arena arena = {0};
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        const struct stream *stream = worker->streams[channel];
        enum output_progress sign =
            stream ? progress_in_output(tail_text(&stream->tail, &arena)) : PROGRESS_NONE;
        found.is_ruled_out |= sign == PROGRESS_SHOWN;
        found.may_have_progressed |= sign == PROGRESS_POSSIBLE;
    }
    arena_free(&arena);
    return found;
}

/* Errors */

/* With no traceback, the error is a last line such as those of argparse, sys.exit() and the shell.
 */
static const char *error_text(const struct worker *worker, const struct diagnosis *diagnosis)
{
    static const char *const words[] = {"error", "not found", "no such file", "no module named",
                                        NULL};
    if (diagnosis->exception || diagnosis->excerpt.count == 0)
        return diagnosis->exception;
    const char *line = diagnosis->excerpt.items[diagnosis->excerpt.count - 1];
    const struct stream *errors = worker->streams[CHANNEL_STDERR];
    bool is_exit_message =
        errors && errors->active_at && worker->ended_at - errors->active_at < EXIT_MESSAGE_TIME;
    return is_exit_message || text_has_any(line, words) ? line : NULL;
}

/* `text` is the first exception of a chain, such as a miss in a cache before a failed download. */
static bool may_be_transient(const struct diagnosis *diagnosis, const char *text)
{
    const struct strlist *lines = &diagnosis->excerpt;
    int at = strlist_find(lines, LED_TO);
    return error_may_be_transient(text) ||
           (at >= 0 && at + 1 < lines->count && error_may_be_transient(lines->items[at + 1]));
}

static struct early_failures judge_worker(const struct attempt *attempt, int local_rank)
{
    const struct worker_end *end = &attempt->ends[local_rank];
    const struct worker *worker = &attempt->workers[local_rank];
    bool has_ended_by_itself = end->order > 0 && !end->sent_signal;
    if (!end->had_raised && !has_ended_by_itself)
        return (struct early_failures){0};
    if (!end->had_raised && !worker_failed(end))
        return (struct early_failures){.is_ruled_out = !end->is_helper};
    /* A victim of another rank has shown as little as one that was stopped. */
    if (worker_failure_kind(end) != FAILURE_OWN)
        return (struct early_failures){0};

    int status = worker_failure_status(end);
    const char *text = error_text(worker, &end->diagnosis);
    bool is_signal = status > STATUS_SIGNAL_BASE && status < STATUS_SIGNAL_BASE + NSIG;
    /* A usage error may quote any word, such as --timeout. */
    if (!text || is_signal ||
        (status != USAGE_ERROR_STATUS && may_be_transient(&end->diagnosis, text)))
        return (struct early_failures){.is_ruled_out = true};
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    struct early_failures found = {.error = {.status = status,
                                             .rank = plan->rank,
                                             .local_rank = local_rank,
                                             .node_rank = attempt->generation->node_rank,
                                             .pid = worker->pid}};
    early_error_set_text(&found.error, text, attempt->plan->spec->host);
    found.workers.of[plan->role_rank.role] = 1;
    return found;
}

/* Looks for progress in the first `searched` workers. */
static struct early_failures judge_workers(const struct attempt *attempt, bool has_state,
                                           int searched)
{
    struct early_failures sum = {.is_ruled_out = has_state};
    for (int i = 0; i < attempt->started && !sum.is_ruled_out; i++) {
        struct early_failures of_worker = judge_worker(attempt, i);
        early_failures_add(&sum, &of_worker);
    }
    for (int i = 0; i < searched && !sum.is_ruled_out; i++) {
        struct early_failures of_worker = judge_progress(attempt, i);
        early_failures_add(&sum, &of_worker);
    }
    return sum;
}

struct early_failures early_failures_find(const struct attempt *attempt, bool has_state)
{
    return judge_workers(attempt, has_state, attempt->started);
}

bool early_failures_may_repeat(const struct attempt *attempt, bool has_state)
{
    const struct early_error *last = &attempt->generation->last_error;
    if (!last->status)
        return false;
    /* This is asked at each exit, and the first worker is the one that usually logs. */
    struct early_failures found = judge_workers(attempt, has_state, 1);
    return !found.is_ruled_out && early_errors_match(last, &found.error);
}
