#include "submit/slurm/inside.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "job/rdzv_config.h"
#include "submit/slurm/queue.h"
#include "submit/slurm/roll.h"
#include "submit/slurm/shield.h"
#include "submit/tool.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What srun says to --cpu-bind=none, on a cluster that binds nothing anyway. */
#define NO_BINDING "lacks support for cpu binding"

enum {
    /* Launchers that end together do so within this time. */
    LINGER = 3000,
    REMARK_EVERY = 30000,
    MAX_LINE = 64 * 1024,
    STOPPED = STATUS_SIGNAL_BASE + SIGTERM,
};

struct batch {
    struct locker locker;
    struct ticket ticket;
    const char *token;
    struct roll roll;
    const struct strlist *words;
    struct shield srun;
    int pulses[2], news[2]; /* pipes to and from the tasks */
    struct buffer unread;
    int signals;

    millis interval, pulse_at, stop_at, remark_at;
    bool is_stopping;
    bool was_signalled, was_warned;
};

static int become_srun(void *context)
{
    const struct batch *batch = context;
    dup2(batch->pulses[0], STDIN_FILENO);
    dup2(batch->news[1], STDOUT_FILENO);
    dup2(batch->news[1], STDERR_FILENO);
    execvp(batch->words->items[0], (char *const *)batch->words->items);
    log_error("cannot run %s on this node: %s", batch->words->items[0], strerror(errno));
    return STATUS_NOT_FOUND;
}

static bool start_srun(struct batch *batch, struct error *error)
{
    if (pipe2(batch->pulses, O_CLOEXEC) < 0 || pipe2(batch->news, O_CLOEXEC) < 0 ||
        !shield_start(&batch->srun, true, become_srun, batch))
        return fail(error, ERROR_FAILED, "cannot start srun: %s", strerror(errno));
    close(batch->pulses[0]);
    close(batch->news[1]);
    fcntl(batch->pulses[1], F_SETFL, O_NONBLOCK);
    fcntl(batch->news[0], F_SETFL, O_NONBLOCK);
    return true;
}

static void send_pulse(const struct batch *batch)
{
    write_all(batch->pulses[1], &(char){batch->is_stopping ? PULSE_OF_STOP : PULSE}, 1);
}

static void stop_nodes(struct batch *batch)
{
    if (!batch->is_stopping)
        batch->remark_at = clock_now() + LINGER;
    batch->is_stopping = true;
    batch->stop_at = NEVER;
    send_pulse(batch);
}

static void take_lines(struct batch *batch)
{
    struct buffer *unread = &batch->unread;
    for (char *end; unread->length && (end = memchr(unread->data, '\n', unread->length));) {
        *end = '\0';
        if (!roll_hear(&batch->roll, unread->data) && !strstr(unread->data, NO_BINDING))
            fprintf(stderr, "%s\n", unread->data);
        buffer_consume(unread, (size_t)(end - unread->data) + 1);
    }
    if (unread->length > MAX_LINE)
        buffer_consume(unread, unread->length);
}

/* A task whose launcher has ended waits for one more pulse. */
static void hear_tasks(struct batch *batch)
{
    char bytes[BUFSIZ];
    int ended = batch->roll.gone + batch->roll.succeeded;
    for (ssize_t length; (length = read(batch->news[0], bytes, sizeof bytes)) > 0;) {
        buffer_append(&batch->unread, bytes, (size_t)length);
        take_lines(batch);
    }
    if (batch->roll.gone + batch->roll.succeeded != ended)
        send_pulse(batch);
}

/* The mark tells a node that it is the one that is cut off. */
static void mark_silent_nodes(const struct batch *batch)
{
    for (int i = 0; i < batch->roll.count; i++) {
        const struct roll_node *node = &batch->roll.nodes[i];
        if (node->state != ROLL_SILENT)
            continue;
        struct arena arena = {0};
        const char *mark = locker_node_file((struct locker){&arena, batch->locker.path},
                                            queue_own_restarts(), i, "silent");
        if (access(mark, F_OK) < 0 && file_write(mark, "", true, 0600))
            log_warning("node %d (%s) has been silent for %g s", i, node->name,
                        clock_seconds(batch->interval * PULSES_OF_PATIENCE));
        arena_free(&arena);
    }
}

static void keep_time(struct batch *batch)
{
    millis now = clock_now();
    if (now >= batch->pulse_at) {
        batch->pulse_at = now + batch->interval;
        roll_pulse(&batch->roll);
        mark_silent_nodes(batch);
        send_pulse(batch);
        if (!batch->is_stopping && locker_order(batch->locker) != ORDER_NONE)
            stop_nodes(batch);
    }
    if (batch->roll.is_decided && !batch->is_stopping && batch->stop_at == NEVER)
        batch->stop_at = batch->roll.outcome.words ? now : now + LINGER;
    if (now >= batch->stop_at)
        stop_nodes(batch);
    const struct roll_node *left = roll_first_left(&batch->roll);
    if (now >= batch->remark_at && left)
        log_info("waiting for node %d (%s) to end", (int)(left - batch->roll.nodes), left->name);
    if (now >= batch->remark_at)
        batch->remark_at = now + REMARK_EVERY;
}

static bool will_run_again(const struct sighting *sighting)
{
    return sighting_is_queued(sighting) || sighting->restarts > queue_own_restarts();
}

/* SIGKILL may follow before the workers are done, so the secrets go at once. */
static void shred_if_last_run(const struct batch *batch)
{
    struct sighting sighting;
    locker_revoke_token(batch->locker, batch->token);
    if (queue_look(batch->locker.arena, &batch->ticket, &sighting, &(struct error){0}) &&
        sighting_is(&sighting, "COMPLETING") && !will_run_again(&sighting))
        locker_shred(batch->locker);
}

/* The signals that are meant for the workers reach the tasks too. */
static void take_signal(struct batch *batch, int signal)
{
    if (signal == SIGUSR1 || signal == SIGUSR2 || batch->was_signalled)
        return;
    stop_nodes(batch);
    if (signal == WARNING_SIGNAL) {
        batch->was_warned = true;
        log_info("the job's time is nearly up, so its workers are being stopped");
    } else {
        batch->was_signalled = true;
        shred_if_last_run(batch);
    }
}

/* srun would wait for a dead node until Slurm gives that up. */
static void oversee(struct batch *batch)
{
    struct pollfd watches[] = {
        {batch->srun.fd, POLLIN, 0}, {batch->news[0], POLLIN, 0}, {batch->signals, POLLIN, 0}};
    millis kill_at = NEVER;
    while (!watches[0].revents) {
        keep_time(batch);
        if (kill_at == NEVER && batch->roll.is_decided && !roll_first_left(&batch->roll))
            kill_at = clock_now() + (roll_has_silent(&batch->roll) ? 0 : LINGER);
        if (clock_now() >= kill_at)
            return;
        millis wake = clock_earlier(clock_earlier(batch->pulse_at, kill_at),
                                    clock_earlier(batch->stop_at, batch->remark_at));
        poll(watches, COUNT_OF(watches), (int)clock_later(wake - clock_now(), 0));
        watches[1].fd = watches[1].revents & POLLHUP ? -1 : watches[1].fd;
        hear_tasks(batch);
        for (int signal; (signal = inside_take_signal(batch->signals));)
            take_signal(batch, signal);
    }
    roll_close(&batch->roll, exit_status_of_wait(shield_wait(&batch->srun)));
}

/* Slurm takes a job that ends within a pre-emption's grace time for one that has failed. */
static bool requeue_after_preemption(const struct batch *batch, const struct sighting *sighting)
{
    struct error error;
    if (!sighting->may_requeue || !sighting_is(sighting, "RUNNING") ||
        locker_order(batch->locker) != ORDER_NONE)
        return false;
    log_info("the job was pre-empted, and its workers have stopped");
    if (queue_requeue(batch->locker.arena, &batch->ticket, &error))
        return true;
    log_warning("%s", error.message);
    return false;
}

/* False if the job has not ended for good, or may not have. */
static bool find_outcome(const struct batch *batch, struct outcome_note *outcome)
{
    struct sighting sighting;
    *outcome = batch->roll.outcome;
    if (outcome->status == 0)
        return true;
    if (!queue_look(batch->locker.arena, &batch->ticket, &sighting, &(struct error){0}))
        return !batch->was_signalled;
    bool is_preempted = sighting.is_preempted && outcome->status == STOPPED;
    if (will_run_again(&sighting) || (is_preempted && requeue_after_preemption(batch, &sighting)))
        return false;
    if (is_preempted)
        outcome->words = "it was pre-empted, and not requeued";
    else if (text_equal(sighting.reason, "TimeLimit") ||
             (batch->was_warned && outcome->status == STOPPED))
        *outcome = (struct outcome_note){STATUS_TIMED_OUT, "it reached its time limit"};
    else if (text_equal(sighting.reason, "NodeDown"))
        *outcome = (struct outcome_note){STATUS_INTERNAL, "one of its nodes failed"};
    else if (sighting_is(&sighting, "COMPLETING") || locker_order(batch->locker) != ORDER_NONE)
        *outcome = (struct outcome_note){STOPPED, "it was cancelled"};
    return true;
}

/* A shield hides the workers from accounting that goes by parents, so none is used without need. */
static void choose_shield(struct arena *arena)
{
    if (text_equal(queue_setting(arena, "ProctrackType", &(struct error){0}), "proctrack/cgroup"))
        setenv(UNSHIELDED_VARIABLE, "1", true);
}

static bool begin(struct batch *batch, struct error *error)
{
    static const int signals[] = {SIGTERM, SIGINT,  SIGHUP,         SIGQUIT,
                                  SIGUSR1, SIGUSR2, WARNING_SIGNAL, 0};
    const char *count = getenv("SLURM_JOB_NUM_NODES"), *names = getenv("SLURM_JOB_NODELIST");
    struct node_job job;
    int nodes;
    if (!count || !names || !text_to_int(count, 1, MAX_NODES, &nodes))
        return fail_invalid(error, "this is for the batch script of 'longboat submit' to run");
    if (!node_job_read(batch->locker.arena, batch->locker.path, &job, error))
        return false;
    batch->ticket = ticket_of_own_job(job.id);
    batch->roll = roll_begin(batch->locker.arena, &job, nodes);
    batch->interval = inside_pulse_interval(batch->locker.arena, &job);
    batch->signals = inside_hold_signals(signals);
    log_info("Slurm job %s %s on %s", batch->ticket.number,
             queue_own_restarts() ? "starts again" : "starts", names);
    unsetenv("SLURM_CLUSTERS");
    queue_clear_filters();
    choose_shield(batch->locker.arena);
    batch->token = random_token(batch->locker.arena);
    return locker_issue_token(batch->locker, batch->token, error) && start_srun(batch, error);
}

int batch_run(struct locker locker, const struct strlist *srun)
{
    struct batch batch = {.locker = locker, .words = srun, .stop_at = NEVER, .remark_at = NEVER};
    struct outcome_note outcome;
    struct error error;
    if (locker_order(locker) != ORDER_NONE) {
        locker_note_outcome(locker, (struct outcome_note){STOPPED, "it was cancelled"});
        return STOPPED;
    }
    if (!begin(&batch, &error))
        return error_report(&error);
    oversee(&batch);
    buffer_free(&batch.unread);
    locker_revoke_token(locker, batch.token);
    if (find_outcome(&batch, &outcome))
        locker_note_outcome(locker, outcome);
    return outcome.status;
}
