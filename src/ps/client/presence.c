#include "ps/client/presence.h"

#include "base/files.h"
#include "base/log.h"
#include "base/thread.h"
#include "ps/checkpoint/checksum.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* How long a wait that is over goes on, to learn who was missing. */
    LAST_QUESTION_TIME = 1000,
    MAX_BOOT_ID = 256,
};

struct presence {
    struct server_list servers;
    pthread_t thread;
    atomic_bool is_stopping;

    pthread_mutex_t lock; /* of all below */
    pthread_cond_t has_news;
    struct line line;
    bool has_been_heard;
    struct error failure; /* with a status once the line is given up */
    struct standing standing;
    struct passage answer; /* the last for the standing's ticket */
    struct arena answer_arena;
};

/* The thread sees to a line that is broken. */
static void tell(struct presence *presence)
{
    line_send(&presence->line, standing_to_json(presence->standing));
}

static void take_answer(struct presence *presence, json_t *message)
{
    struct arena arena = {0};
    struct passage passage;
    if (!passage_from_json(message, &passage, &arena)) {
        error_set(&presence->failure, ERROR_FAILED, "server 0 sent what is no answer");
    } else if (!passage.is_open && passage.news.kind) {
        presence->failure = passage.news;
    } else if (passage.ticket == presence->standing.ticket && !presence->answer.is_open) {
        struct arena last = presence->answer_arena;
        presence->answer_arena = arena;
        presence->answer = passage;
        arena = last;
    }
    arena_free(&arena);
    json_decref(message);
    pthread_cond_broadcast(&presence->has_news);
}

/* Called with the lock, which it gives up while it waits. */
static void listen_until_broken(struct presence *presence)
{
    struct pollfd wanted = {presence->line.fd, POLLIN};
    while (!presence->is_stopping && !presence->failure.kind) {
        json_t *message = NULL;
        enum transfer transfer = line_receive(&presence->line, 0, &message);
        if (transfer == TRANSFER_BROKEN)
            return;
        if (transfer == TRANSFER_DONE) {
            take_answer(presence, message);
            continue;
        }
        pthread_mutex_unlock(&presence->lock);
        poll(&wanted, 1, -1);
        pthread_mutex_lock(&presence->lock);
    }
}

/* Servers may stop once a worker has left, so it looks for them again only if it is waiting. */
static bool is_over(const struct presence *presence)
{
    const struct standing *standing = &presence->standing;
    return presence->is_stopping || presence->failure.kind ||
           (standing->is_leaving && !standing->is_server && presence->has_been_heard &&
            standing->at == BARRIER_NONE);
}

static void *keep_present(void *context)
{
    struct presence *presence = context;
    waiting_obey(&presence->is_stopping);
    pthread_mutex_lock(&presence->lock);
    while (!is_over(presence)) {
        struct line line;
        struct error error;
        pthread_mutex_unlock(&presence->lock);
        bool is_reached = server_reach_control(&presence->servers, 0, &line, &error);
        pthread_mutex_lock(&presence->lock);
        if (!is_reached) {
            presence->failure = error;
            break;
        }
        presence->line = line;
        presence->has_been_heard = true;
        tell(presence);
        listen_until_broken(presence);
        line_close(&presence->line);
    }
    if (!presence->failure.kind)
        error_set(&presence->failure, ERROR_TIMED_OUT, "server 0 has stopped");
    pthread_cond_broadcast(&presence->has_news);
    pthread_mutex_unlock(&presence->lock);
    return NULL;
}

static void destroy(struct presence *presence)
{
    arena_free(&presence->answer_arena);
    pthread_cond_destroy(&presence->has_news);
    pthread_mutex_destroy(&presence->lock);
    free(presence);
}

struct presence *presence_start(const struct server_list *servers, struct standing standing,
                                struct error *error)
{
    struct presence *presence = xcalloc(1, sizeof *presence);
    presence->servers = *servers;
    presence->line = NO_LINE;
    presence->standing = standing;
    presence->standing.at = BARRIER_NONE;
    presence->standing.pid_space = presence_pid_space();
    presence->standing.pid = getpid();

    pthread_mutex_init(&presence->lock, NULL);
    condition_init(&presence->has_news);
    if (thread_create(&presence->thread, keep_present, presence))
        return presence;
    destroy(presence);
    error_set(error, ERROR_FAILED, "cannot start a thread");
    return NULL;
}

void presence_hang_up(struct presence *presence)
{
    pthread_mutex_lock(&presence->lock);
    presence->is_stopping = true;
    if (presence->line.fd >= 0)
        shutdown(presence->line.fd, SHUT_RDWR);
    pthread_mutex_unlock(&presence->lock);
}

void presence_forsake(const struct presence *presence)
{
    if (presence && presence->line.fd >= 0)
        close(presence->line.fd);
}

void presence_stop(struct presence *presence)
{
    if (!presence)
        return;
    pthread_mutex_lock(&presence->lock);
    presence->standing.has_closed = true;
    tell(presence);
    pthread_mutex_unlock(&presence->lock);
    presence_hang_up(presence);
    pthread_join(presence->thread, NULL);
    destroy(presence);
}

static uint64_t take_ticket(struct presence *presence, struct arrival arrival)
{
    struct standing *standing = &presence->standing;
    standing->at = arrival.at;
    standing->asks = arrival.at == BARRIER_NONE;
    standing->news = arrival.news ? *arrival.news : (struct error){0};
    snprintf(standing->call, sizeof standing->call, "%s", arrival.call ? arrival.call : "");
    presence->answer = (struct passage){0};
    standing->ticket++;
    tell(presence);
    return standing->ticket;
}

static bool await_news(struct presence *presence, struct error *error)
{
    if (presence->failure.kind)
        return fail(error, presence->failure.kind, "%s", presence->failure.message);
    condition_wait(&presence->has_news, &presence->lock, WAIT_SLICE);
    if (presence->answer.is_open)
        return true;
    pthread_mutex_unlock(&presence->lock);
    bool goes_on = waiting_goes_on(error);
    pthread_mutex_lock(&presence->lock);
    return goes_on;
}

static void ask_who_is_missing(struct presence *presence)
{
    presence->answer.missing = NULL;
    presence->standing.asks = true;
    tell(presence);
}

static bool await_passage(struct presence *presence, struct arrival arrival, struct error *error)
{
    char aim[2 * MAX_CALL];
    if (arrival.call)
        snprintf(aim, sizeof aim, "reach %s, which every worker must call", arrival.call);
    else
        snprintf(aim, sizeof aim, "%s", arrival.at == BARRIER_STEP ? "end the step" : "finish");
    const struct passage *answer = &presence->answer;
    uint64_t ticket = take_ticket(presence, arrival);
    struct wait wait = wait_begin(arrival.patience);
    millis last_asked_at = NEVER;
    while (!answer->is_open) {
        if (presence->standing.ticket != ticket)
            return fail_invalid(error,
                                "this process has stopped while it was waiting at a barrier");
        if (last_asked_at != NEVER &&
            (answer->missing || clock_now() - last_asked_at > LAST_QUESTION_TIME))
            return fail(error, ERROR_TIMED_OUT,
                        "gave up after %g s (wait_timeout) waiting for %s to %s",
                        clock_seconds(arrival.patience),
                        answer->missing ? answer->missing : "server 0", aim);
        if (answer->missing)
            log_info("waiting for %s to %s", answer->missing, aim);
        presence->answer.missing = NULL;
        if (last_asked_at == NEVER && wait_is_over(&wait)) {
            last_asked_at = clock_now();
            ask_who_is_missing(presence);
        } else if (arrival.patience != NEVER && wait_is_news(&wait)) {
            ask_who_is_missing(presence);
        }
        if (!await_news(presence, error))
            return false;
    }
    return true;
}

bool presence_pass(struct presence *presence, struct arrival arrival, struct passage *passage,
                   struct error *error)
{
    struct standing *standing = &presence->standing;
    pthread_mutex_lock(&presence->lock);
    bool is_free =
        standing->at == BARRIER_NONE ||
        fail_invalid(error, "this process is waiting at a barrier already; one thread of it "
                            "makes the collective calls");
    bool has_passed = is_free && await_passage(presence, arrival, error);
    if (has_passed) {
        *passage = presence->answer;
        standing->job = passage->job;
        standing->step = passage->step ? passage->step : standing->step;
        if (arrival.at < COUNTED_BARRIERS)
            standing->passed[arrival.at]++;
        standing->at = BARRIER_NONE;
    } else if (is_free) {
        take_ticket(presence, (struct arrival){BARRIER_NONE});
    }
    pthread_mutex_unlock(&presence->lock);
    return has_passed &&
           (!passage->news.kind || fail(error, passage->news.kind, "%s", passage->news.message));
}

void presence_last_step(struct presence *presence, uint32_t *job, uint32_t *step)
{
    pthread_mutex_lock(&presence->lock);
    *job = (uint32_t)presence->standing.job;
    *step = (uint32_t)presence->standing.step;
    pthread_mutex_unlock(&presence->lock);
}

uint64_t presence_pid_space(void)
{
    struct arena arena = {0};
    struct stat space;
    const char *boot = file_read(&arena, "/proc/sys/kernel/random/boot_id", MAX_BOOT_ID);
    uint64_t name = 0;
    if (boot && stat("/proc/self/ns/pid", &space) == 0)
        name = XXH3_64bits_withSeed(boot, strlen(boot), space.st_ino);
    arena_free(&arena);
    return name;
}

void presence_leave(struct presence *presence, bool is_unfinished, millis patience)
{
    struct error error;
    pthread_mutex_lock(&presence->lock);
    presence->standing.is_leaving = true;
    presence->standing.is_unfinished = is_unfinished;
    take_ticket(presence, (struct arrival){BARRIER_NONE});
    for (struct wait wait = wait_begin(patience);
         !presence->answer.missing && !wait_is_over(&wait) && await_news(presence, &error);)
        continue;
    pthread_mutex_unlock(&presence->lock);
}
