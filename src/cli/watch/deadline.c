#include "cli/watch/deadline.h"

#include "base/log.h"
#include "base/text.h"
#include "cli/watch/format.h"

#include <poll.h>
#include <stdio.h>

enum {
    MAX_SILENCE = 5 * 60 * 1000,
    LINGERING_TIME = 3000,
    FIRST_REMARK = 2000,
    REMARK_INTERVAL = 10 * 1000,
    SHORTEST_PAUSE = 5,
    MAX_PAUSE = 250,
};

bool retry_timer_update(struct retry_timer *silence, bool answered, struct error *error)
{
    if (answered) {
        silence->since = 0;
    } else if (!silence->since) {
        silence->since = clock_now();
        fflush(stdout);
        log_warning("%s; trying for %d minutes more", error->message, MAX_SILENCE / 60000);
    }
    if (answered || clock_now() - silence->since < MAX_SILENCE)
        return true;
    error->kind = ERROR_TIMED_OUT;
    return false;
}

void job_wait_for_launchers(struct job *job)
{
    millis deadline = clock_now() + LINGERING_TIME;
    for (int i = 0; i < job->launchers.count; i++)
        while (launcher_process_exists(job->launchers.items[i]) && clock_now() < deadline)
            poll(NULL, 0, SHORTEST_PAUSE);
    job_refresh(job);
}

struct poll_deadline poll_deadline_start(millis timeout)
{
    millis now = clock_now();
    return (struct poll_deadline){now, now + timeout, now + FIRST_REMARK};
}

bool poll_deadline_sleep(const struct poll_deadline *vigil)
{
    millis now = clock_now();
    if (now >= vigil->deadline)
        return false;
    millis pause = clock_earlier(SHORTEST_PAUSE + (now - vigil->began) / 20, MAX_PAUSE);
    poll(NULL, 0, (int)clock_earlier(pause, vigil->deadline - now));
    return true;
}

bool poll_deadline_should_log(struct poll_deadline *vigil)
{
    if (clock_now() < vigil->remark_at)
        return false;
    vigil->remark_at = clock_now() + REMARK_INTERVAL;
    return true;
}

static void add_live_ranks(struct arena *arena, const json_t *answer, struct strlist *live)
{
    const json_t *ranks = json_object_get(answer, "ranks");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        if (!text_equal(json_get_text(json_array_get(ranks, i), "state"), "exited"))
            strlist_add(arena, live,
                        arena_printf(arena, "%d", json_get_int(json_array_get(ranks, i), "rank")));
}

const char *vigil_describe(struct arena *arena, const json_t *reply)
{
    const json_t *answers = json_object_get(reply, "answers");
    const char *missing = json_string_value(json_array_get(json_object_get(reply, "missing"), 0));
    struct strlist live = {0};
    const char *why = "";
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *answer = json_array_get(answers, i);
        const char *state = json_get_text(answer, "state");
        if (text_equal(state, "stopping") || text_equal(state, "suspended"))
            add_live_ranks(arena, answer, &live);
        if (!*why && text_equal(state, "waiting"))
            why = words_member(arena, answer, "why");
    }
    if (live.count > 0)
        return arena_printf(arena, "%s to exit", format_ranks(arena, &live));
    if (missing)
        return arena_printf(arena, "%s to answer", text_printable_line(arena, missing));
    if (!reply)
        return "the job to answer";
    return *why ? arena_printf(arena, "its nodes (%s)", why) : "its nodes";
}
