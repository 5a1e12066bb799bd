#include "ps/server/last_save.h"

#include "base/log.h"
#include "ps/client/errands.h"
#include "ps/server/state.h"

#include <poll.h>

enum {
    /* Workers with no handler are gone within this, and then one save has all their pushes. */
    TIME_TO_DIE = 1000,
    USUAL_GRACE = 30000, /* under a launcher that does not tell its own */
    TIME_TO_BEGIN = 1000,
    ASKING_TIME = 2000,
    LOOK_INTERVAL = 5,
};

void ps_server_note_signal(struct ps_server *server)
{
    atomic_compare_exchange_strong(&server->recovery.signalled_at, &(millis){NEVER}, clock_now());
}

bool ps_server_has_changed_since_signal(struct ps_server *server)
{
    struct recovery *recovery = &server->recovery;
    pthread_mutex_lock(&recovery->lock);
    bool has_changed = recovery->version > recovery->saved_version;
    pthread_mutex_unlock(&recovery->lock);
    return has_changed && recovery->signalled_at != NEVER;
}

/* Each is connected to every shard. */
static bool has_clients(const struct ps_server *server)
{
    return keeper_has_callers(server->keepers[0]);
}

static bool run_save(struct ps_server *server, struct errand errand, struct error *error)
{
    static const atomic_bool always = true;
    struct server_list servers = server->setup.servers;
    servers.is_hurried = &always;
    errand.kind = ERRAND_SAVE;
    errand.table = ALL_TABLES;
    errand.asker = server->setup.index;
    return errand_run(&servers, errand, server->setup.settings->wait_timeout, error);
}

/* Returns whether any is left. */
static bool await_clients(const struct ps_server *server, millis patience,
                          const atomic_bool *is_called_off)
{
    struct wait wait = {.since = server->recovery.signalled_at, .patience = patience};
    for (; has_clients(server) && !*is_called_off; poll(NULL, 0, LOOK_INTERVAL)) {
        if (wait_is_over(&wait))
            return true;
        if (wait_is_news(&wait))
            log_info("server %d was told to end, and waits for its workers to end first",
                     server->setup.index);
    }
    return false;
}

void ps_server_await_workers(struct ps_server *server, const atomic_bool *is_called_off)
{
    struct recovery *recovery = &server->recovery;
    struct arena arena = {0};
    if (server->setup.kind != SERVER_OF_JOB)
        return;
    millis grace = recovery->facts.is_known ? recovery->facts.grace : USUAL_GRACE;
    /* The launcher then sees the last save under way, and waits for it. */
    millis patience = grace - clock_earlier(TIME_TO_BEGIN, grace / 2);
    if (!await_clients(server, clock_earlier(TIME_TO_DIE, patience), is_called_off))
        return;
    /* A scheduler may kill all before a worker that goes on has ended. */
    if (server->setup.index == 0 && patience > TIME_TO_DIE && recovery_counts_last_save(recovery))
        run_save(server, (struct errand){.cause = CAUSE_STOP}, &(struct error){0});
    if (!server->places.checkpoints &&
        launcher_ask(&server->setup.launcher, &arena, ASKING_TIME).is_stopping)
        patience = NEVER;
    arena_free(&arena);
    await_clients(server, patience, is_called_off);
}

void ps_server_close_tables(struct ps_server *server)
{
    recovery_close_tables(&server->recovery);
}

void ps_server_reopen_tables(struct ps_server *server)
{
    pthread_mutex_lock(&server->last_save_lock);
    server->recovery.has_last_save = false;
    server->recovery.closing = 0;
    pthread_mutex_unlock(&server->last_save_lock);
}

/* Only a launcher that runs the workers knows whether they have finished, or were stopped. */
static struct errand make_errand(struct ps_server *server, bool is_unfinished)
{
    struct recovery *recovery = &server->recovery;
    struct arena arena = {0};
    struct job_facts now = {0};
    if (recovery->facts.is_known)
        now = launcher_ask(&server->setup.launcher, &arena, ASKING_TIME);
    arena_free(&arena);
    bool is_finished = now.is_trained || (recovery->signalled_at == NEVER && !now.is_stopping);
    bool is_job_over = is_finished || now.is_stopping || !has_clients(server) ||
                       (recovery->facts.is_known && !recovery_allows_restart_alone(recovery));
    return (struct errand){.cause = is_finished ? CAUSE_FINISH : CAUSE_STOP,
                           .closes_all = server->setup.kind == SERVER_OF_JOB && is_job_over,
                           .is_confirmed = !is_unfinished && !recovery->facts.watches_workers};
}

bool ps_server_save_last(struct ps_server *server, bool is_unfinished, struct error *error)
{
    struct recovery *recovery = &server->recovery;
    pthread_mutex_lock(&server->last_save_lock);
    struct errand errand = make_errand(server, is_unfinished);
    if (errand.closes_all)
        recovery_note_end_of_job(recovery);
    ps_server_close_tables(server);
    errand.closing = recovery->closing;
    error_set(error, ERROR_FAILED, "server 0 was lost before it had confirmed the save");
    struct error problem;
    if (!recovery->has_last_save && !run_save(server, errand, &problem))
        *error = problem;
    /* The other servers may have stopped before this one. */
    errand.is_alone = server->setup.kind == SERVER_STANDS_ALONE && server->setup.servers.count > 1;
    if (!recovery->has_last_save && errand.is_alone)
        run_save(server, errand, &problem);
    pthread_mutex_unlock(&server->last_save_lock);
    return recovery->has_last_save;
}

const char *ps_server_unconfirmed_file(struct ps_server *server)
{
    struct recovery *recovery = &server->recovery;
    pthread_mutex_lock(&recovery->lock);
    bool is_unconfirmed = recovery->is_unconfirmed;
    pthread_mutex_unlock(&recovery->lock);
    return is_unconfirmed ? recovery->resume_file : NULL;
}
