#include "ps/client/errands.h"

#include "base/log.h"

#include <poll.h>
#include <stdio.h>

enum {
    /* More would be a server that dies of this very errand. */
    MAX_TRIES = 3
};

bool errand_send(struct errand_call *call, struct error *error)
{
    if (!server_reach_control(call->servers, call->server, &call->line, error))
        return false;
    line_send(&call->line, errand_to_json(*call->errand)); /* a break shows in the answer */
    return true;
}

/* A part changes no table before its second message. */
static bool can_be_repeated(const struct errand *errand)
{
    return errand->is_part || errand->kind == ERRAND_LOAD || errand->kind == ERRAND_DESCRIBE ||
           (errand->kind == ERRAND_SAVE && errand->mode == SAVE_CHECKPOINT);
}

json_t *errand_await(struct errand_call *call, struct wait *wait, struct error *error)
{
    static const char *const verbs[] = {"save", "load", "shrink", "clear", "answer"};
    char what[64];
    if (call->errand->is_part)
        snprintf(what, sizeof what, "server %zu to %s", call->server, verbs[call->errand->kind]);
    else
        snprintf(what, sizeof what, "the servers to %s", verbs[call->errand->kind]);
    json_t *answer;
    for (int tries = 1; !(answer = line_await(&call->line, wait, what, error)); tries++)
        if (call->line.fd >= 0 || tries == MAX_TRIES || !can_be_repeated(call->errand) ||
            !errand_send(call, error))
            return NULL;
    if (result_from_json(answer, error))
        return answer;
    json_decref(answer);
    return NULL;
}

/* NULL unless it went well. */
static json_t *ask(const struct server_list *servers, size_t server, const struct errand *errand,
                   struct wait *wait, struct error *error)
{
    struct errand_call call = {
        .servers = servers, .server = server, .errand = errand, .line = NO_LINE};
    json_t *answer = errand_send(&call, error) ? errand_await(&call, wait, error) : NULL;
    line_close(&call.line);
    return answer;
}

bool errand_run(const struct server_list *servers, struct errand errand, millis patience,
                struct error *error)
{
    struct wait wait = wait_begin(patience);
    json_t *answer;
    while (!(answer =
                 ask(servers, errand.is_alone ? (size_t)errand.asker : 0, &errand, &wait, error))) {
        if (error->kind != ERROR_UNAVAILABLE)
            return false;
        error->kind = ERROR_TIMED_OUT;
        if (wait_is_over(&wait))
            return false;
        if (wait_is_news(&wait))
            log_info("waiting, since %s", error->message);
        poll(NULL, 0, WAIT_SLICE);
        if (!waiting_goes_on(error))
            return false;
    }
    json_decref(answer);
    return true;
}

bool errand_describe(const struct server_list *servers, size_t server, struct resume_report *report,
                     struct arena *arena, struct error *error)
{
    struct wait wait = wait_begin(servers->patience);
    json_t *answer = ask(servers, server, &(struct errand){.kind = ERRAND_DESCRIBE}, &wait, error);
    if (!answer)
        return false;
    bool ok = resume_report_from_json(answer, report, arena);
    json_decref(answer);
    return ok || server_blame(servers, server, error, ERROR_FAILED, "it sent no answer");
}
