#include "submit/kubernetes/pod_logs.h"

#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/pod_log_cursor.h"
#include "submit/output_mux.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    /* Each is a kubectl, with tens of megabytes. The others have their turn as these end. */
    MAX_FOLLOWED = 64,
    MAX_FAILURES = 3,
    RESUME_DELAY = 1000,
    MAX_ERROR_BYTES = 600,
};

struct pod_log {
    struct pod_log *next;
    struct pod_logs *logs;
    const char *pod;
    int node;
    struct subprocess *kubectl; /* NULL between two calls */
    struct pod_log_cursor cursor;
    struct buffer errors;
    int failures; /* in a row */
    millis resume_at;
    bool is_last_call; /* begun when the log was complete, so that its end is the log's */
    bool reached_end;  /* in some call, though that may only have been the connection's end */
    bool had_output;   /* in this call */
    bool is_listed;
    bool is_done;
};

struct pod_logs {
    struct arena arena;
    const struct kube_job *job;
    struct follower *follower;
    struct output_mux *output;
    struct pod_log *first;
    int running;
    millis active_at;
    bool has_warned, has_logged_limit;
};

struct pod_logs *pod_logs_new(const struct kube_job *job, struct follower *follower)
{
    struct pod_logs *logs = xcalloc(1, sizeof *logs);
    *logs = (struct pod_logs){.job = job,
                              .follower = follower,
                              .output = output_mux_new(job->topology.nodes),
                              .active_at = clock_now()};
    return logs;
}

static void on_line(void *context, bool is_message, const char *bytes, size_t length)
{
    struct pod_log *log = context;
    log->had_output = true;
    output_mux_write(log->logs->output, log->node, is_message ? STDERR_FILENO : STDOUT_FILENO,
                     bytes, length);
}

static void finish(struct pod_log *log)
{
    pod_log_cursor_finish(&log->cursor);
    buffer_free(&log->errors);
    log->is_done = true;
}

static void count_failure(struct pod_log *log, const char *reason)
{
    struct pod_logs *logs = log->logs;
    if (++log->failures < MAX_FAILURES)
        return;
    /* The log of a deleted pod goes before the pod does. */
    if (!logs->has_warned && !(log->is_last_call && log->reached_end)) {
        logs->has_warned = true;
        log_warning("cannot read the log of pod %s: %s", log->pod,
                    text_trim(arena_printf(&logs->arena, "%.*s", MAX_ERROR_BYTES, reason)));
    }
    if (log->is_last_call)
        finish(log);
}

static void on_kubectl_output(void *context, int fd, const char *bytes, size_t length)
{
    struct pod_log *log = context;
    if (fd == STDOUT_FILENO) {
        pod_log_cursor_feed(&log->cursor, bytes, length);
        log->logs->active_at = clock_now();
    } else if (log->errors.length < MAX_ERROR_BYTES) {
        buffer_append(&log->errors, bytes, length);
    }
}

static void on_kubectl_exit(void *context, int status, bool was_killed)
{
    (void)was_killed;
    struct pod_log *log = context;
    struct pod_logs *logs = log->logs;
    subprocess_free(log->kubectl);
    log->kubectl = NULL;
    log->resume_at = clock_now() + RESUME_DELAY;
    log->reached_end |= status == 0;
    logs->running--;
    logs->active_at = clock_now();
    /* A connection that is kept for hours breaks now and then, though the log can be read. */
    if (status != 0 && (log->is_last_call || !log->had_output))
        count_failure(log, buffer_text(&log->errors));
    else if (log->is_last_call)
        finish(log);
    else
        log->failures = 0;
    if (logs->follower)
        follower_poll_soon(logs->follower);
    submit_loop_wake();
}

static void start_kubectl(struct pod_log *log, bool is_last)
{
    static const struct subprocess_handlers handlers = {.on_output = on_kubectl_output,
                                                        .on_exit = on_kubectl_exit};
    const struct kube_job *job = log->logs->job;
    struct strlist argv = kubectl_argv(job, ARGV("logs", log->pod, "--container", CONTAINER_NAME,
                                                 "--timestamps", is_last ? NULL : "--follow"));
    argv_add_option(job->arena, &argv, "since-time", log->cursor.second);
    pod_log_cursor_resume(&log->cursor);
    buffer_free(&log->errors);
    log->is_last_call = is_last;
    log->had_output = false;
    struct subprocess_options options = {
        .argv = argv.items, .pipes = SUBPROCESS_OUTPUTS, .ignores_terminal_signals = true};
    struct error error;
    log->kubectl = subprocess_start(submit_loop(), &options, &handlers, log, &error);
    if (log->kubectl) {
        log->logs->running++;
    } else {
        count_failure(log, error.message);
        submit_loop_wake();
    }
}

static void update_pod(struct pod_logs *logs, const struct kube_pod *pod)
{
    struct pod_log **link = &logs->first;
    while (*link && !text_equal((*link)->pod, pod->name))
        link = &(*link)->next;
    if (!*link) {
        *link = arena_alloc(&logs->arena, 1, sizeof **link);
        **link = (struct pod_log){.logs = logs,
                                  .pod = arena_strdup(&logs->arena, pod->name),
                                  .node = pod->node,
                                  .cursor = {.on_line = on_line, .context = *link}};
    }
    struct pod_log *log = *link;
    bool is_last = pod->phase == POD_ENDED || !logs->follower;
    log->is_listed = true;
    if (log->is_done || log->kubectl || (!is_last && clock_now() < log->resume_at))
        return;
    if (logs->running < (logs->follower ? MAX_FOLLOWED : 1)) {
        start_kubectl(log, is_last);
    } else if (!is_last && !logs->has_logged_limit) {
        logs->has_logged_limit = true;
        log_info("following %d pods, and the others when they have ended; 'longboat logs -f %s' "
                 "follows every worker",
                 MAX_FOLLOWED, logs->job->id);
    }
}

void pod_logs_update(struct pod_logs *logs, const struct kube_state *state)
{
    for (struct pod_log *log = logs->first; log; log = log->next)
        log->is_listed = false;
    for (int i = 0; i < state->pod_count; i++)
        if (state->pods[i].has_log)
            update_pod(logs, &state->pods[i]);
    for (struct pod_log *log = logs->first; log; log = log->next)
        if (!log->is_listed && !log->kubectl)
            finish(log);
}

millis pod_logs_active_at(const struct pod_logs *logs)
{
    return logs->active_at;
}

bool pod_logs_are_done(const struct pod_logs *logs)
{
    for (const struct pod_log *log = logs->first; log; log = log->next)
        if (!log->is_done)
            return false;
    return true;
}

void pod_logs_free(struct pod_logs *logs)
{
    for (struct pod_log *log = logs->first; log; log = log->next) {
        subprocess_free(log->kubectl);
        finish(log);
    }
    output_mux_free(logs->output);
    arena_free(&logs->arena);
    free(logs);
}
