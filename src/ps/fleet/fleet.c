#include "ps/fleet/fleet.h"

#include "base/files.h"
#include "base/log.h"
#include "base/secret.h"
#include "base/text.h"
#include "ps/client/admin_client.h"
#include "ps/fleet/signals.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* For server 0 to acknowledge that a worker leaves. It finds out anyway, unless the worker has
     * never connected. */
    LEAVE_TIMEOUT_MS = 2000,
    FIRST_CONTACT_TIMEOUT_MS = 30000,
    /* For the other processes to get server 0's last replies. */
    DRAIN_TIMEOUT_MS = 30000,
};

static pthread_mutex_t open_fleets_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, lb_fleet) open_fleets;
static atomic_bool must_fail_at_exit;

struct exit_removal {
    struct exit_removal *next;
    char *path;
    struct stat status;
};

static struct exit_removal *_Atomic removals;

/* Removes a file if the process exits with status 0, and the file has not been replaced by then. */
static void remove_at_successful_exit(const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return;
    struct exit_removal *removal = xcalloc(1, sizeof *removal);
    *removal = (struct exit_removal){.next = removals, .path = xstrdup(path), .status = status};
    while (!atomic_compare_exchange_weak(&removals, &removal->next, removal))
        continue;
}

static void remove_files(void)
{
    struct stat status;
    for (const struct exit_removal *removal = removals; removal; removal = removal->next)
        if (stat(removal->path, &status) == 0 && status.st_ino == removal->status.st_ino &&
            status.st_mtim.tv_nsec == removal->status.st_mtim.tv_nsec)
            unlink(removal->path);
}

const char *lb_last_error(void)
{
    return api_last_error();
}

const char *lb_version(void)
{
    return LONGBOAT_VERSION;
}

void lb_on_wait(int (*should_stop)(void *context), void *context)
{
    wait_set_interrupt_hook(should_stop, context);
}

int lb_is_server(const lb_fleet *fleet)
{
    return fleet->role.is_server;
}

int lb_worker_index(const lb_fleet *fleet)
{
    return fleet->role.is_server ? -1 : fleet->role.index;
}

int lb_worker_num(const lb_fleet *fleet)
{
    return fleet->role.workers;
}

int lb_server_index(const lb_fleet *fleet)
{
    return fleet->role.is_server ? fleet->role.index : -1;
}

int lb_server_num(const lb_fleet *fleet)
{
    return fleet->role.servers;
}

lb_training_mode lb_mode(const lb_fleet *fleet)
{
    static const lb_training_mode modes[] = {[MODE_ASYNC] = LB_ASYNC,
                                             [MODE_HALF_ASYNC] = LB_HALF_ASYNC,
                                             [MODE_SYNC] = LB_SYNC,
                                             [MODE_GEO] = LB_GEO};
    return modes[fleet->settings.mode];
}

/* ---- Checks, flushes and barriers ---- */

static bool check_usable(const lb_fleet *fleet, struct error *error)
{
    if (fleet->process != getpid())
        return fail_invalid(
            error, "a fleet cannot be used in a forked child, such as a data loader's worker");
    if (fleet->stage == STAGE_STOPPED)
        return fail_invalid(error, "this fleet has been stopped");
    return true;
}

bool fleet_check_worker(const lb_fleet *fleet, struct error *error)
{
    if (fleet->role.is_server)
        return fail_invalid(error, "this process is a server, and only workers use the tables");
    if (!check_usable(fleet, error))
        return false;
    if (fleet->stage != STAGE_RUNNING)
        return fail_invalid(error, "call init_worker first");
    return true;
}

const struct table_config *fleet_find_table(const lb_fleet *fleet, int id, struct error *error)
{
    if (!fleet_check_worker(fleet, error))
        return NULL;
    const struct table_config *table = config_find_table(&fleet->settings.config, id);
    if (!table)
        error_set(error, ERROR_INVALID, "opt_info describes no table %d", id);
    return table;
}

/* It has no timeout of its own: the call that it waits for has one, and logs a long wait. */
bool fleet_await_ticket(lb_fleet *fleet, uint64_t number, struct error *error)
{
    if (fleet->process != getpid())
        return fail_invalid(error, "a forked child cannot wait for a ticket");
    while (!work_queue_wait(fleet->tickets, number, WAIT_SLICE_MS))
        if (!wait_may_continue(error))
            return false;
    return true;
}

bool fleet_await_tickets(lb_fleet *fleet, struct error *error)
{
    return fleet_await_ticket(fleet, work_queue_last_number(fleet->tickets), error);
}

bool fleet_flush(lb_fleet *fleet, enum training_flush_kind flush, struct error *error)
{
    if (!fleet_await_tickets(fleet, error))
        return false;
    return training_flush(fleet->training, flush, error);
}

/* A standalone client has nobody to wait for. */
bool fleet_wait_at(lb_fleet *fleet, struct barrier_args args, int *leader, struct error *error)
{
    struct barrier_reply reply = {0};
    args.timeout = fleet->settings.wait_timeout;
    bool ok = true;
    if (fleet->barrier_client)
        ok = barrier_client_wait(fleet->barrier_client, args, &reply, error);
    else if (args.failure)
        ok = fail(error, args.failure->kind, "%s", args.failure->message);
    *leader = reply.leader;
    return ok;
}

bool fleet_barrier(lb_fleet *fleet, enum barrier_kind barrier, const char *call,
                   struct error *error)
{
    struct barrier_args args = {.at = barrier, .call = call};
    if (fleet->role.is_server) {
        if (barrier == BARRIER_WORKERS)
            return true;
        if (fleet->stage != STAGE_RUNNING)
            return fail_invalid(error, "call barrier_all between init_pserver and stop");
    } else if (!fleet_check_worker(fleet, error) || !fleet_flush(fleet, FLUSH_ALL, error)) {
        return false;
    }
    if (fleet->role.kind == ROLE_EMBEDDED) /* its server is this very process */
        args.at = BARRIER_WORKERS;
    return fleet_wait_at(fleet, args, &(int){0}, error);
}

/* ---- The save that the tables came from ---- */

static void set_resumed_save(lb_fleet *fleet, const struct resume_report *report)
{
    fleet->resumed_path = report->path ? arena_strdup(&fleet->arena, report->path) : NULL;
    fleet->resumed_metadata =
        report->metadata ? arena_strdup(&fleet->arena, report->metadata) : NULL;
}

/* Finds out which save the tables have come from, for lb_resumed(). */
static bool fetch_resumed_save(lb_fleet *fleet, struct error *error)
{
    struct arena arena = {0};
    struct resume_report report;
    bool ok = true;
    if (fleet->server)
        report = save_tracker_describe(ps_server_tracker(fleet->server), &arena);
    else
        ok = admin_describe(&fleet->servers, 0, &report, &arena, error);
    /* Servers that outlive jobs may have been trained since, and each knows only of itself. */
    for (int i = 1; ok && !fleet->server && report.is_standalone && report.path &&
                    !report.has_updates && i < fleet->servers.count;
         i++) {
        struct resume_report other = {0};
        ok = admin_describe(&fleet->servers, (size_t)i, &other, &arena, error);
        report.has_updates = other.has_updates;
    }
    if (ok && !(report.is_standalone && report.has_updates))
        set_resumed_save(fleet, &report);
    arena_free(&arena);
    return ok;
}

bool fleet_sync_resume_state(lb_fleet *fleet, bool is_loaded, struct error *error)
{
    const struct fleet_role *role = &fleet->role;
    bool notifies_launcher = role->launcher.dir && !role->is_on_one_node;
    if (!notifies_launcher && !is_loaded)
        return true;
    struct arena arena = {0};
    struct resume_report report;
    bool ok = admin_describe(&fleet->servers, 0, &report, &arena, error);
    if (ok && is_loaded)
        set_resumed_save(fleet, &report);
    if (ok && notifies_launcher && !report.is_standalone)
        launcher_notify(&role->launcher, json_pack("{ss sI}", "resume", report.state, "serial",
                                                   (json_int_t)report.serial));
    arena_free(&arena);
    return ok;
}

int lb_resumed(const lb_fleet *fleet, const char **path, const char **metadata)
{
    if (path)
        *path = fleet->resumed_path;
    if (metadata)
        *metadata = fleet->resumed_path && fleet->resumed_metadata ? fleet->resumed_metadata : "{}";
    return fleet->resumed_path != NULL;
}

/* ---- Starting ---- */

static void stop_server(lb_fleet *fleet, millis grace)
{
    signals_unwatch(fleet->server);
    ps_server_stop(atomic_exchange(&fleet->server, NULL), grace);
}

/* Returns the fleet to its state before its initialisation. */
static void tear_down(lb_fleet *fleet)
{
    fleet->is_cancelled = true;
    work_queue_stop(fleet->tickets);
    training_free(fleet->training);
    client_pool_drain(&fleet->pool);
    barrier_client_stop(atomic_exchange(&fleet->barrier_client, NULL));
    stop_server(fleet, 0);
    fleet->tickets = NULL;
    fleet->training = NULL;
    fleet->is_cancelled = false;
}

static bool build_server_list(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *role = &fleet->role;
    const char *transport = getenv("LONGBOAT_PS_TRANSPORT");
    if (!transport || text_is_blank(transport))
        transport = "auto";
    bool is_tcp_only = strcasecmp(transport, "tcp") == 0;
    if (!fleet->servers.seen)
        fleet->servers.seen = seen_versions_new(&fleet->arena, role->servers);
    fleet->servers = (struct server_list){.endpoints = role->endpoints,
                                          .count = role->servers,
                                          .token = role->token,
                                          .encryption = fleet->settings.encryption,
                                          .timeout = fleet->settings.timeout,
                                          .skips_retries = &fleet->is_cancelled,
                                          .has_steps = role->kind == ROLE_IN_JOB &&
                                                       fleet->settings.mode != MODE_ASYNC,
                                          .is_tcp_only = is_tcp_only,
                                          .seen = fleet->servers.seen};
    if (!is_tcp_only && strcasecmp(transport, "auto") != 0)
        return fail_invalid(error, "LONGBOAT_PS_TRANSPORT is '%s'; it can be auto or tcp",
                            transport);
    return true;
}

/* Does nothing if it is running. */
static bool start_barrier_client(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *role = &fleet->role;
    bool is_standalone = role->kind != ROLE_IN_JOB && role->is_server;
    struct barrier_request request = {.identity = fleet->identity,
                                      .is_server = role->is_server,
                                      .index = role->index,
                                      .workers = role->workers,
                                      .is_leaving = is_standalone,
                                      .is_standalone = is_standalone,
                                      .is_sync = fleet->settings.mode == MODE_SYNC};
    if (!fleet->barrier_client && build_server_list(fleet, error))
        fleet->barrier_client = barrier_client_start(&fleet->servers, request, error);
    return fleet->barrier_client != NULL;
}

static bool start_server(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *role = &fleet->role;
    int threads =
        fleet->settings.threads ? fleet->settings.threads : fleet_role_count_threads(role);
    struct ps_server_setup setup = {.settings = &fleet->settings,
                                    .servers = fleet->servers,
                                    .index = role->index,
                                    .shards = threads,
                                    .listener = fleet_role_listen(role, error),
                                    .kind = role->kind,
                                    .launcher = role->launcher,
                                    .resume_file = role->resume_file,
                                    .has_predecessor = role->has_predecessor};
    struct ps_server *server = setup.listener < 0 ? NULL : ps_server_new(&setup, error);
    if (!server)
        return false;
    fleet->server = server;
    for (int i = 0; role->index == 0 && i < fleet->settings.config.notices.count; i++)
        log_info("%s", fleet->settings.config.notices.items[i]);
    /* First, so that no push is acknowledged which a signal could lose. */
    if (fleet->settings.checkpoints.dir || role->kind == ROLE_IN_JOB)
        signals_watch(server);
    if (role->is_server && !fetch_resumed_save(fleet, error))
        return false;
    return ps_server_open(fleet->server, error);
}

bool fleet_start_serving(lb_fleet *fleet, struct error *error)
{
    file_limit_raise(); /* each thread has a connection from each worker */
    if (!build_server_list(fleet, error) || !start_server(fleet, error) ||
        !start_barrier_client(fleet, error))
        return false;
    fleet->stage = STAGE_RUNNING;
    return true;
}

static bool start_worker(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *role = &fleet->role;
    file_limit_raise();
    if (!build_server_list(fleet, error) ||
        (role->kind == ROLE_EMBEDDED && !start_server(fleet, error)) ||
        (role->kind != ROLE_STANDALONE && !start_barrier_client(fleet, error)) ||
        !client_pool_connect(&fleet->pool, error) || !fetch_resumed_save(fleet, error))
        return false;
    fleet->dense_sizes = arena_alloc(&fleet->arena, (size_t)fleet->settings.config.table_count,
                                     sizeof *fleet->dense_sizes);
    fleet->training = training_new((struct training_setup){.settings = &fleet->settings,
                                                           .pool = &fleet->pool,
                                                           .barrier_client = fleet->barrier_client,
                                                           .worker = role->index,
                                                           .workers = role->workers});
    fleet->tickets = work_queue_start();
    if (!fleet->tickets)
        return fail(error, ERROR_FAILED, "cannot start a thread");
    fleet->stage = STAGE_RUNNING;
    return true;
}

static bool initialise(lb_fleet *fleet, const char *opt_info, bool as_server, struct error *error)
{
    if (as_server != fleet->role.is_server)
        return fail_invalid(error, "this process is a %s, so it calls %s; is_server() tells which",
                            as_server ? "worker" : "server",
                            as_server ? "init_worker" : "init_pserver");
    if (!check_usable(fleet, error))
        return false;
    if (fleet->stage == STAGE_RUNNING && !text_equal(opt_info, fleet->opt_info))
        log_warning("this fleet has its tables already, and the new opt_info is ignored");
    if (fleet->stage == STAGE_NEW) {
        fleet->opt_info = arena_strdup(&fleet->arena, opt_info ? opt_info : "");
        if (!ps_settings_read(&fleet->settings, &fleet->arena, fleet->opt_info, error) ||
            !(as_server ? fleet_start_serving(fleet, error) : start_worker(fleet, error))) {
            tear_down(fleet);
            return false;
        }
    }
    /* A call that gave up at the barrier may be made again. */
    if (!fleet->has_passed_init)
        fleet->has_passed_init = fleet_barrier(fleet, BARRIER_WORKERS, "init_worker", error);
    return fleet->has_passed_init;
}

lb_status lb_init_pserver(lb_fleet *fleet, const char *opt_info)
{
    struct error error;
    return api_status(initialise(fleet, opt_info, true, &error), &error);
}

lb_status lb_init_worker(lb_fleet *fleet, const char *opt_info)
{
    struct error error;
    return api_status(initialise(fleet, opt_info, false, &error), &error);
}

/* ---- Stopping ---- */

static bool save_last(lb_fleet *fleet, bool is_unfinished, struct error *error)
{
    struct error problem;
    if (!fleet->server || !fleet->settings.checkpoints.dir)
        return true;
    if (!ps_server_save_last(fleet->server, is_unfinished, &problem))
        return fail(error, problem.kind, "the last save failed: %s", problem.message);
    const struct save_tracker *tracker = ps_server_tracker(fleet->server);
    if (tracker->is_unconfirmed && tracker->resume_file && fleet->role.kind == ROLE_EMBEDDED)
        remove_at_successful_exit(tracker->resume_file);
    return true;
}

/* The other servers stay until server 0 has had them all save. */
static bool finish_server(lb_fleet *fleet, struct error *error)
{
    struct error failure;
    struct barrier_reply trained;
    barrier_client_leave(fleet->barrier_client, false, 0);
    if (!barrier_client_wait(fleet->barrier_client,
                             (struct barrier_args){.at = BARRIER_TRAINED, .timeout = NEVER},
                             &trained, error))
        return false;
    bool is_saved =
        fleet->role.index == 0 ? save_last(fleet, trained.is_unfinished, &failure) : true;
    struct barrier_args end = {.at = BARRIER_END, .failure = is_saved ? NULL : &failure};
    bool ok = fleet_wait_at(fleet, end, &(int){0}, error);
    if (!ok && error->kind == ERROR_INTERRUPTED)
        return false;
    barrier_client_disconnect(fleet->barrier_client);
    stop_server(fleet, DRAIN_TIMEOUT_MS);
    fleet->stage = STAGE_STOPPED;
    return ok;
}

/* The others may train on for hours, which is no failure. But a launcher gives servers little time
 * once the trainers have exited, so those that are there at the end stay for the last save. */
static bool wait_for_job_end(lb_fleet *fleet, bool waits, struct error *error)
{
    struct barrier_args trained = {.at = BARRIER_TRAINED,
                                   .timeout = waits ? fleet->settings.wait_timeout : 0};
    if (!barrier_client_wait(fleet->barrier_client, trained, &(struct barrier_reply){0}, error))
        return error->kind != ERROR_INTERRUPTED;
    if (!fleet->settings.checkpoints.dir)
        return true;
    return fleet_wait_at(fleet, (struct barrier_args){.at = BARRIER_END}, &(int){0}, error);
}

/* Pushes that are refused are no reason to lose all that came before them. */
static bool flush_and_save(lb_fleet *fleet, struct error *error)
{
    bool is_flushed = fleet_flush(fleet, FLUSH_ALL, error);
    if (!is_flushed && error->kind == ERROR_INTERRUPTED)
        return false;
    if (is_flushed)
        is_flushed = servers_check_for_loss(&fleet->servers, false, error);
    bool is_saved = save_last(fleet, fleet->is_unfinished, error);
    return is_saved && is_flushed;
}

/* What other threads may be using stays until the fleet is closed. */
static bool finish_worker(lb_fleet *fleet, bool waits, struct error *error)
{
    bool has_worked = fleet->stage == STAGE_RUNNING;
    bool ok = has_worked ? flush_and_save(fleet, error) : true;
    if (!ok && error->kind == ERROR_INTERRUPTED)
        return false;
    fleet->stage = STAGE_STOPPED;
    if (fleet->role.kind == ROLE_IN_JOB && start_barrier_client(fleet, &(struct error){0})) {
        barrier_client_leave(fleet->barrier_client, fleet->is_unfinished,
                             has_worked ? LEAVE_TIMEOUT_MS : FIRST_CONTACT_TIMEOUT_MS);
        if (ok && has_worked)
            ok = wait_for_job_end(fleet, waits, error);
    }
    if (fleet->barrier_client)
        barrier_client_disconnect(fleet->barrier_client);
    fleet->is_cancelled = true;
    client_pool_drain(&fleet->pool);
    stop_server(fleet, 0);
    return ok;
}

/* `waits` makes a worker wait for the others, as lb_stop() does and lb_leave() does not. */
static bool finish(lb_fleet *fleet, bool waits, struct error *error)
{
    if (fleet->role.is_server && !waits)
        return fail_invalid(error, "a server cannot leave; it stops when the workers have");
    /* Another thread may be stopping it, or this one, if a signal handler has interrupted it. */
    if (fleet->process != getpid() || atomic_exchange(&fleet->is_finishing, true))
        return true;
    bool ok = true;
    if (fleet->role.is_server && fleet->stage == STAGE_RUNNING)
        ok = finish_server(fleet, error);
    else if (!fleet->role.is_server && fleet->stage != STAGE_STOPPED)
        ok = finish_worker(fleet, waits, error);
    fleet->is_finishing = false;
    return ok;
}

void lb_mark_unfinished(lb_fleet *fleet)
{
    fleet->is_unfinished = true;
}

void lb_mark_interrupted(lb_fleet *fleet)
{
    lb_mark_unfinished(fleet);
    if (fleet->server)
        save_tracker_note_signal(ps_server_tracker(fleet->server));
}

lb_status lb_stop(lb_fleet *fleet)
{
    struct error error;
    return api_status(finish(fleet, true, &error), &error);
}

lb_status lb_leave(lb_fleet *fleet)
{
    struct error error;
    return api_status(finish(fleet, false, &error), &error);
}

/* ---- Exit and fork ---- */

/* A script's handler may have pushed more after the signal's save, and then exited. */
static void save_after_signal(lb_fleet *fleet)
{
    struct error error;
    if (fleet->role.kind != ROLE_EMBEDDED || !fleet->server || !fleet->settings.checkpoints.dir)
        return;
    const struct save_tracker *tracker = ps_server_tracker(fleet->server);
    if (tracker->signalled_at != NEVER && tracker->version > tracker->saved_version &&
        !ps_server_save_last(fleet->server, true, &error))
        log_error("the last save failed: %s", error.message);
}

void lb_fail_at_exit(void)
{
    must_fail_at_exit = true;
}

/* A process that fails must not look to its job as if it had finished, nor one that loses its last
 * save as if it had succeeded. */
static void finish_open_fleets(int status, void *context)
{
    (void)context;
    bool has_failed = false;
    lb_on_wait(NULL, NULL);
    pthread_mutex_lock(&open_fleets_lock);
    for (lb_fleet *fleet = LIST_FIRST(&open_fleets); fleet; fleet = LIST_NEXT(fleet, entry)) {
        if (status != 0)
            save_after_signal(fleet);
        if (status != 0 || (must_fail_at_exit && fleet->role.kind == ROLE_IN_JOB))
            continue;
        fleet->is_unfinished = must_fail_at_exit;
        if ((lb_is_server(fleet) ? lb_stop : lb_leave)(fleet) != LB_OK) {
            log_error("%s", lb_last_error());
            has_failed = true;
        }
    }
    pthread_mutex_unlock(&open_fleets_lock);
    if (has_failed || (must_fail_at_exit && status == 0)) {
        fflush(NULL);
        _exit(has_failed ? STATUS_INTERNAL : EXIT_FAILURE);
    }
    if (status == 0)
        remove_files();
}

static void lock_open_fleets(void)
{
    pthread_mutex_lock(&open_fleets_lock);
}

static void unlock_open_fleets(void)
{
    pthread_mutex_unlock(&open_fleets_lock);
}

/* The child's copies of the connection to server 0, and of the directory locks, would make the
 * parent seem alive after its death. */
static void after_fork_in_child(void)
{
    for (lb_fleet *fleet = LIST_FIRST(&open_fleets); fleet; fleet = LIST_NEXT(fleet, entry)) {
        barrier_client_close_after_fork(fleet->barrier_client);
        ps_server_close_after_fork(fleet->server);
    }
    removals = NULL;
    LIST_INIT(&open_fleets);
    must_fail_at_exit = false;
    pthread_mutex_unlock(&open_fleets_lock);
}

static void install_process_hooks(void)
{
    on_exit(finish_open_fleets, NULL);
    pthread_atfork(lock_open_fleets, unlock_open_fleets, after_fork_in_child);
}

/* ---- Opening and closing ---- */

lb_fleet *fleet_new(void)
{
    lb_fleet *fleet = xcalloc(1, sizeof *fleet);
    fleet->process = getpid();
    fleet->settings = ps_settings_defaults();
    randombytes_buf(&fleet->identity, sizeof fleet->identity);
    client_pool_init(&fleet->pool, &fleet->servers);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_process_hooks);
    lock_open_fleets();
    LIST_INSERT_HEAD(&open_fleets, fleet, entry);
    unlock_open_fleets();
    return fleet;
}

void lb_fleet_close(lb_fleet *fleet)
{
    if (!fleet || fleet->process != getpid())
        return;
    lock_open_fleets();
    LIST_REMOVE(fleet, entry);
    unlock_open_fleets();
    tear_down(fleet);
    pthread_mutex_destroy(&fleet->pool.lock);
    arena_free(&fleet->arena);
    free(fleet);
}

static struct env copy_environment(struct arena *arena)
{
    struct env env = env_from(arena, environ);
    for (int i = 0; i < env.entries.count; i++)
        env.entries.items[i] = arena_strdup(arena, env.entries.items[i]);
    return env;
}

static lb_status finish_open(lb_fleet **fleet, bool ok, const struct error *error)
{
    if (!ok) {
        lb_fleet_close(*fleet);
        *fleet = NULL;
    }
    return api_status(ok, error);
}

lb_status lb_fleet_open(lb_fleet **fleet)
{
    struct error error;
    *fleet = fleet_new();
    struct env env = copy_environment(&(*fleet)->arena);
    struct fleet_role *role = &(*fleet)->role;
    bool ok = fleet_role_read(role, &(*fleet)->arena, &env, &error);
    if (ok && !role->token)
        ok = fleet_role_find_token(role, &(*fleet)->arena, &env, &error);
    return finish_open(fleet, ok, &error);
}

lb_status lb_fleet_connect(lb_fleet **fleet, const char *servers, const char *token)
{
    struct error error;
    *fleet = fleet_new();
    struct arena *arena = &(*fleet)->arena;
    struct env env = copy_environment(arena);
    struct fleet_role *role = &(*fleet)->role;
    *role = (struct fleet_role){
        .kind = ROLE_STANDALONE, .workers = 1, .token = secret_trim(arena, token)};
    bool ok = fleet_role_read_servers(role, arena, servers, "the list of servers", &error);
    if (ok && !role->token)
        ok = fleet_role_find_token(role, arena, &env, &error);
    return finish_open(fleet, ok, &error);
}
