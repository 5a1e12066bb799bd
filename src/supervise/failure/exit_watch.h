/* Enforces --exit-timeout. It reads the workers' main threads from their memory, to find a worker
 * that has raised an exception and does not exit, and keeps what it read with each worker.
 *
 * It reads when some worker prints an error, and otherwise every ten seconds: an exception that is
 * held up in a `finally` block prints nothing. */
#pragma once

#include "supervise/attempt.h"

/* The worker has raised, and --exit-timeout has passed. */
typedef void overdue_callback(void *context, int local_rank);

struct exit_watch {
    struct attempt *attempt;
    overdue_callback *on_overdue;
    void *context;
    struct timer *timer;
    bool is_on, is_suspended, has_warned;
    bool is_reading, wants_reading;
    millis began_at, resumed_at;
    millis reading_began_at; /* for the reading that is under way, or for the last */
    millis awaited_at;       /* when the loop last blocked for a reading */
    millis error_at;         /* when a worker last printed an error, or 0 */
};

void exit_watch_init(struct exit_watch *watch, struct attempt *attempt,
                     overdue_callback *on_overdue, void *context);
void exit_watch_close(struct exit_watch *watch);

void exit_watch_begin(struct exit_watch *watch);
void exit_watch_end(struct exit_watch *watch);
void exit_watch_suspend(struct exit_watch *watch, bool is_suspended);

void exit_watch_read_soon(struct exit_watch *watch);
/* Waits for the reading, out of the attempt's `evidence_wait_left`. */
void exit_watch_read_now(struct exit_watch *watch);

/* Whether `text` names the class of the exception in `record`. */
bool main_thread_reading_matches(const struct main_thread_reading *record, const char *text);
