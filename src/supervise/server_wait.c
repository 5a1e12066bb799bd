#include "supervise/server_wait.h"

#include "base/files.h"
#include "base/log.h"
#include "base/net/listening.h"
#include "base/shell_words.h"
#include "job/command.h"
#include "rendezvous/member.h"

#include <errno.h>
#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

/* _longboat_servers.py has these names too. */
#define HOLD_FILE "trainers-wait"
#define SERVERS_FILE "servers-start"

enum {
    POLL_INTERVAL = 10,
    SLOW_POLL_INTERVAL = 200, /* once the trainers have started */
    LOG_WAIT_AFTER = 5000,
};

static const struct job_spec *spec_of(const struct server_wait *wait)
{
    return wait->attempt->supervisor->spec;
}

static bool set_file(const struct server_wait *wait, const char *name, bool exists)
{
    struct arena arena = {0};
    const char *path = arena_printf(&arena, "%s/%s", spec_of(wait)->temp_dir, name);
    bool is_done = exists ? file_write(path, "", true, 0600) : unlink(path) == 0;
    arena_free(&arena);
    return is_done;
}

static void start_trainers(struct server_wait *wait)
{
    if (wait->holds_trainers) {
        set_file(wait, HOLD_FILE, false);
        events_add(wait->attempt->supervisor->events, "trainers_started",
                   json_pack("{si si}", "attempt", wait->attempt->generation->number,
                             "awaited_servers", wait->awaited));
    }
    wait->holds_trainers = false;
}

void server_wait_receive(struct server_wait *wait, const struct message *message)
{
    if (wait->awaited <= 0)
        return;
    wait->may_start |= message->value == TABLE_EVENT_START_TRAINERS;
    if (message->value == TABLE_EVENT_SERVERS_LISTEN)
        wait->awaited -= message->count;
    if (wait->awaited <= 0)
        set_file(wait, SERVERS_FILE, false);
    if (wait->awaited <= 0 || wait->may_start)
        start_trainers(wait);
}

static void broadcast(struct server_wait *wait, enum table_event event, int count)
{
    struct message message = {.kind = MESSAGE_TABLE_EVENT, .value = (int)event, .count = count};
    member_send(wait->attempt->supervisor->member, message);
    server_wait_receive(wait, &message);
}

static bool listens(struct arena *arena, const struct listening *sockets, const char *text)
{
    struct endpoint endpoint;
    return endpoint_parse(arena, text, &endpoint) && listening_has(sockets, endpoint);
}

/* Returns the first of this node's servers that is still awaited, or NULL. One that has exited with
 * 0 never will listen. */
static const char *check_own_servers(struct server_wait *wait, struct arena *arena)
{
    const struct attempt *attempt = wait->attempt;
    const struct generation *generation = attempt->generation;
    struct listening sockets = listening_read(arena);
    const char *late = NULL;
    for (int i = 0; i < attempt->started; i++) {
        const struct worker_plan *worker = &attempt->plan->workers[i];
        if (worker->role_rank.role != ROLE_SERVER || !attempt_is_running(attempt, i))
            continue;
        const char *endpoint = generation->endpoints.items[worker->rank];
        if (!late && !listens(arena, &sockets, endpoint))
            late =
                arena_printf(arena, "server %d to listen on %s", worker->role_rank.index, endpoint);
        if (worker->role_rank.index == 0 && !wait->may_start && generation->barrier &&
            listens(arena, &sockets, generation->barrier))
            broadcast(wait, TABLE_EVENT_START_TRAINERS, 0);
    }
    if (!late) {
        wait->watches_own = false;
        broadcast(wait, TABLE_EVENT_SERVERS_LISTEN, spec_of(wait)->helpers.of[ROLE_SERVER]);
    }
    return late;
}

static void on_timer(void *context)
{
    struct server_wait *wait = context;
    if (wait->attempt->has_failure || wait->attempt->remote_failure)
        return;
    struct arena arena = {0};
    const char *late = wait->watches_own ? check_own_servers(wait, &arena) : NULL;
    const char *what = late ? late : "the servers of other nodes to listen";
    millis now = clock_now();
    if (wait->holds_trainers && now >= wait->gives_up_at) {
        log_warning("starting the trainers after waiting %g s for %s (--server-start-timeout)",
                    clock_seconds(spec_of(wait)->lifecycle.listen_timeout), what);
        start_trainers(wait);
    } else if (wait->holds_trainers && now >= wait->log_at) {
        wait->log_at = NEVER;
        log_info("the trainers wait %.0f s more for %s (--server-start-timeout)",
                 clock_seconds(wait->gives_up_at - now), what);
    }
    if (wait->watches_own || wait->holds_trainers)
        timer_set(wait->timer,
                  now + (now < wait->gives_up_at ? POLL_INTERVAL : SLOW_POLL_INTERVAL));
    arena_free(&arena);
}

bool server_wait_applies(const struct job_spec *spec)
{
    /* Other nodes' servers count only if those nodes are in touch. */
    return spec->lifecycle.listen_timeout &&
           (spec->helpers.of[ROLE_SERVER] > 0 || spec->rdzv.mode != RDZV_NONE);
}

void server_wait_begin(struct server_wait *wait, const struct generation *generation)
{
    const struct job_spec *spec = spec_of(wait);
    int own = spec->helpers.of[ROLE_SERVER];
    int all = spec->rdzv.mode == RDZV_NONE ? own : generation->roles.of[ROLE_SERVER];
    if (all == 0 || generation->endpoints.count < role_first_rank(&generation->roles, ROLE_COUNT))
        return;
    wait->awaited = all;
    wait->watches_own = own > 0;
    wait->may_start = wait->is_needless || spec->lifecycle.clients_wait;
    if (wait->may_start && own > 0)
        broadcast(wait, TABLE_EVENT_START_TRAINERS, 0);
    wait->holds_trainers = server_wait_applies(spec) && spec_trainers(spec) > 0 &&
                           proctree_is_visible() && set_file(wait, SERVERS_FILE, true) &&
                           !wait->may_start && set_file(wait, HOLD_FILE, true);
    if (!wait->holds_trainers) /* an attempt that ended during the wait has left it */
        set_file(wait, HOLD_FILE, false);
    wait->log_at = clock_now() + LOG_WAIT_AFTER;
    wait->gives_up_at = clock_now() + spec->lifecycle.listen_timeout;
    timer_set(wait->timer, clock_now());
}

void server_wait_end(struct server_wait *wait)
{
    const struct attempt *attempt = wait->attempt;
    wait->is_needless |=
        wait->watches_own && server_wait_applies(spec_of(wait)) && clock_now() >= wait->gives_up_at;
    for (int i = 0; i < attempt->started; i++)
        wait->is_needless |= attempt->workers[i].report.has_state;
    wait->awaited = 0;
    wait->watches_own = wait->holds_trainers = false;
    timer_set(wait->timer, NEVER);
}

void server_wait_init(struct server_wait *wait, struct attempt *attempt)
{
    *wait = (struct server_wait){.attempt = attempt,
                                 .timer = timer_new(attempt->supervisor->loop, on_timer, wait)};
}

void server_wait_close(struct server_wait *wait)
{
    timer_free(wait->timer);
}

/* A trainer that waits */

void server_wait_hold(struct arena *arena, const struct job_spec *spec,
                      struct spawn_request *request)
{
    const char *file = arena_printf(arena, "%s/" HOLD_FILE, spec->temp_dir);
    if (!server_wait_applies(spec) || access(file, F_OK) < 0)
        return;
    struct strlist argv = {0};
    argv_extend(arena, &argv, (const char *const[]){WAITING_TRAINER, file, request->path, NULL});
    argv_extend(arena, &argv, request->argv);
    request->path = "/proc/self/exe";
    request->argv = argv.items;
}

int server_wait_run_trainer(char **argv)
{
    if (!argv[1] || !argv[2])
        return STATUS_USAGE;
    prctl(PR_SET_NAME, WAITING_TRAINER);
    while (access(argv[1], F_OK) == 0)
        poll(NULL, 0, POLL_INTERVAL);
    execv(argv[2], argv + 3);
    struct error error;
    command_exec_error(argv[2], errno, &error);
    return error_report(&error);
}
