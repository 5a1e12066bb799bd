#include "cli/watch/deadline.h"

#include "base/log.h"

#include <poll.h>
#include <stdio.h>

enum {
    RETRY_TIMEOUT = 5 * 60 * 1000,
    FIRST_LOG_DELAY = 2000,
    LOG_INTERVAL = 10 * 1000,
    MIN_POLL_INTERVAL = 5,
    MAX_POLL_INTERVAL = 250,
};

bool retry_timer_update(struct retry_timer *timer, bool answered, struct error *error)
{
    if (answered) {
        timer->failing_since = 0;
        return true;
    }
    if (!timer->failing_since) {
        timer->failing_since = clock_now();
        fflush(stdout);
        log_warning("%s; trying for %d minutes more", error->message, RETRY_TIMEOUT / 60000);
    }
    if (clock_now() - timer->failing_since < RETRY_TIMEOUT)
        return true;
    error->kind = ERROR_TIMED_OUT;
    return false;
}

struct poll_deadline poll_deadline_start(millis timeout)
{
    millis now = clock_now();
    return (struct poll_deadline){
        .started_at = now, .expires_at = now + timeout, .next_log_at = now + FIRST_LOG_DELAY};
}

bool poll_deadline_sleep(const struct poll_deadline *deadline)
{
    millis now = clock_now();
    if (now >= deadline->expires_at)
        return false;
    millis interval =
        clock_earlier(MIN_POLL_INTERVAL + (now - deadline->started_at) / 20, MAX_POLL_INTERVAL);
    poll(NULL, 0, (int)clock_earlier(interval, deadline->expires_at - now));
    return true;
}

bool poll_deadline_should_log(struct poll_deadline *deadline)
{
    if (clock_now() < deadline->next_log_at)
        return false;
    deadline->next_log_at = clock_now() + LOG_INTERVAL;
    return true;
}
