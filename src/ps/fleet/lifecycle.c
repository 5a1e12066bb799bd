/* Opening a fleet, starting its server or its worker, and closing it. */
#include "base/files.h"
#include "base/log.h"
#include "base/secret.h"
#include "base/text.h"
#include "ps/fleet/exit.h"
#include "ps/fleet/signals.h"
#include "ps/fleet/state.h"

#include <sodium.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

lb_fleet *fleet_new(void)
{
    lb_fleet *fleet = xcalloc(1, sizeof *fleet);
    fleet->process = getpid();
    fleet->settings = ps_settings_defaults();
    randombytes_buf(&fleet->identity, sizeof fleet->identity);
    pool_init(&fleet->pool, &fleet->servers);
    exit_watch(fleet);
    return fleet;
}

static struct env copy_environment(struct arena *arena)
{
    struct env env = env_from(arena, environ);
    for (int i = 0; i < env.entries.count; i++)
        env.entries.items[i] = arena_strdup(arena, env.entries.items[i]);
    return env;
}

static lb_status hand_out(lb_fleet **fleet, bool ok, const struct error *error)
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
    struct fleet_role *casting = &(*fleet)->casting;
    bool ok = fleet_role_read(casting, &(*fleet)->arena, &env, &error) &&
              (casting->token || fleet_role_find_token(casting, &(*fleet)->arena, &env, &error));
    return hand_out(fleet, ok, &error);
}

lb_status lb_fleet_connect(lb_fleet **fleet, const char *servers, const char *token)
{
    struct error error;
    *fleet = fleet_new();
    struct arena *arena = &(*fleet)->arena;
    struct env env = copy_environment(arena);
    struct fleet_role *casting = &(*fleet)->casting;
    *casting = (struct fleet_role){
        .company = COMPANY_GUEST, .workers = 1, .token = secret_trim(arena, token)};
    bool ok = fleet_role_read_servers(casting, arena, servers, "the list of servers", &error) &&
              (casting->token || fleet_role_find_token(casting, arena, &env, &error));
    return hand_out(fleet, ok, &error);
}

/* Leaves it as it was before its initialisation. */
static void take_down(lb_fleet *fleet)
{
    fleet->is_over = true;
    work_queue_stop(fleet->tickets);
    training_free(fleet->training);
    pool_drain(&fleet->pool);
    presence_stop(atomic_exchange(&fleet->presence, NULL));
    fleet_stop_serving(fleet, 0);
    fleet->tickets = NULL;
    fleet->training = NULL;

    fleet->is_over = false;
}

void lb_fleet_close(lb_fleet *fleet)
{
    if (!fleet || fleet->process != getpid())
        return;
    exit_unwatch(fleet);
    take_down(fleet);
    seen_versions_free(fleet->servers.seen);
    pthread_mutex_destroy(&fleet->pool.lock);
    arena_free(&fleet->arena);
    free(fleet);
}

int lb_is_server(const lb_fleet *fleet)
{
    return fleet->casting.is_server;
}

int lb_worker_index(const lb_fleet *fleet)
{
    return fleet->casting.is_server ? -1 : fleet->casting.index;
}

int lb_worker_num(const lb_fleet *fleet)
{
    return fleet->casting.workers;
}

int lb_server_index(const lb_fleet *fleet)
{
    return fleet->casting.is_server ? fleet->casting.index : -1;
}

int lb_server_num(const lb_fleet *fleet)
{
    return fleet->casting.servers;
}

lb_training_mode lb_mode(const lb_fleet *fleet)
{
    static const lb_training_mode modes[] = {[MODE_ASYNC] = LB_ASYNC,
                                             [MODE_HALF_ASYNC] = LB_HALF_ASYNC,
                                             [MODE_SYNC] = LB_SYNC,
                                             [MODE_GEO] = LB_GEO};
    return modes[fleet->settings.mode];
}

static bool is_usable(const lb_fleet *fleet, struct error *error)
{
    if (fleet->process != getpid())
        return fail_invalid(
            error, "a fleet cannot be used in a forked child, such as a data loader's worker");
    return fleet->stage != STAGE_STOPPED || fail_invalid(error, "this fleet has been stopped");
}

bool fleet_is_working(const lb_fleet *fleet, struct error *error)
{
    if (fleet->casting.is_server)
        return fail_invalid(error, "this process is a server, and only workers use the tables");
    return is_usable(fleet, error) &&
           (fleet->stage == STAGE_RUNNING || fail_invalid(error, "call init_worker first"));
}

static bool list_servers(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *casting = &fleet->casting;
    const char *transport = getenv("LONGBOAT_PS_TRANSPORT");
    if (!transport || text_is_blank(transport))
        transport = "auto";
    bool keeps_to_tcp = strcasecmp(transport, "tcp") == 0;
    if (!fleet->servers.seen)
        fleet->servers.seen = seen_versions_new(casting->servers);
    fleet->servers = (struct server_list){.endpoints = casting->endpoints,
                                          .count = casting->servers,
                                          .token = casting->token,
                                          .encryption = fleet->settings.encryption,
                                          .patience = fleet->settings.timeout,
                                          .is_hurried = &fleet->is_over,
                                          .takes_steps = casting->company == COMPANY_JOB &&
                                                         fleet->settings.mode != MODE_ASYNC,
                                          .keeps_to_tcp = keeps_to_tcp,
                                          .seen = fleet->servers.seen};
    return keeps_to_tcp || strcasecmp(transport, "auto") == 0 ||
           fail_invalid(error, "LONGBOAT_PS_TRANSPORT is '%s'; it can be auto or tcp", transport);
}

bool fleet_become_present(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *casting = &fleet->casting;
    bool stands_alone = casting->company != COMPANY_JOB && casting->is_server;
    struct standing standing = {fleet->identity,
                                casting->is_server,
                                casting->index,
                                casting->workers,
                                .is_leaving = stands_alone,
                                .stands_alone = stands_alone,
                                .is_sync = fleet->settings.mode == MODE_SYNC};
    if (!fleet->presence && list_servers(fleet, error))
        fleet->presence = presence_start(&fleet->servers, standing, error);
    return fleet->presence ? true : false;
}

static bool start_server(lb_fleet *fleet, struct error *error)
{
    static const enum server_kind kinds[] = {[COMPANY_JOB] = SERVER_OF_JOB,
                                             [COMPANY_EMBEDDED] = SERVER_EMBEDDED,
                                             [COMPANY_GUEST] = SERVER_STANDS_ALONE};
    const struct fleet_role *casting = &fleet->casting;
    int threads =
        fleet->settings.threads ? fleet->settings.threads : fleet_role_count_threads(casting);
    struct ps_server_setup setup = {.settings = &fleet->settings,
                                    .servers = fleet->servers,
                                    .index = casting->index,
                                    .shards = threads,
                                    .listener = fleet_role_listen(casting, error),
                                    .kind = kinds[casting->company],
                                    .launcher = casting->launcher,
                                    .resume_file = casting->resume_file,
                                    .has_predecessor = casting->has_predecessor};
    struct ps_server *server = setup.listener < 0 ? NULL : ps_server_new(&setup, error);
    if (!server)
        return false;
    fleet->server = server;
    for (int i = 0; casting->index == 0 && i < fleet->settings.config.notices.count; i++)
        log_info("%s", fleet->settings.config.notices.items[i]);
    /* First, so that no push is acknowledged which a signal could lose. */
    bool saves = fleet->settings.checkpoints.dir != NULL;
    if (saves || setup.kind == SERVER_OF_JOB)
        signals_watch((struct signal_watch){.server = fleet->server,
                                            .index = casting->index,
                                            .saves = saves,
                                            .is_embedded = setup.kind == SERVER_EMBEDDED});
    return (!casting->is_server || fleet_learn_start(fleet, error)) &&
           ps_server_open(fleet->server, error);
}

bool fleet_start_serving(lb_fleet *fleet, struct error *error)
{
    file_limit_raise(); /* each thread has a connection from each worker */
    if (!list_servers(fleet, error) || !start_server(fleet, error) ||
        !fleet_become_present(fleet, error))
        return false;
    fleet->stage = STAGE_RUNNING;
    return true;
}

static bool start_working(lb_fleet *fleet, struct error *error)
{
    const struct fleet_role *casting = &fleet->casting;
    file_limit_raise();
    if (!list_servers(fleet, error) ||
        (casting->company == COMPANY_EMBEDDED && !start_server(fleet, error)) ||
        (casting->company != COMPANY_GUEST && !fleet_become_present(fleet, error)) ||
        !pool_connect(&fleet->pool, error) || !fleet_learn_start(fleet, error))
        return false;
    fleet->dense_sizes = arena_alloc(&fleet->arena, (size_t)fleet->settings.config.table_count,
                                     sizeof *fleet->dense_sizes);
    fleet->training = training_new((struct training_setup){
        &fleet->settings, &fleet->pool, fleet->presence, casting->index, casting->workers});
    if (!(fleet->tickets = work_queue_start()))
        return fail(error, ERROR_FAILED, "cannot start a thread");
    fleet->stage = STAGE_RUNNING;
    return true;
}

static bool initialise(lb_fleet *fleet, const char *opt_info, bool as_server, struct error *error)
{
    if (as_server != fleet->casting.is_server)
        return fail_invalid(error, "this process is a %s, so it calls %s; is_server() tells which",
                            as_server ? "worker" : "server",
                            as_server ? "init_worker" : "init_pserver");
    if (!is_usable(fleet, error))
        return false;
    if (fleet->stage == STAGE_RUNNING && !text_equal(opt_info, fleet->opt_info))
        log_warning("this fleet has its tables already, and the new opt_info is passed over");
    if (fleet->stage == STAGE_NEW)
        fleet->opt_info = arena_strdup(&fleet->arena, opt_info ? opt_info : "");
    if (fleet->stage == STAGE_NEW &&
        !(ps_settings_read(&fleet->settings, &fleet->arena, fleet->opt_info, error) &&
          (as_server ? fleet_start_serving : start_working)(fleet, error))) {
        take_down(fleet);
        return false;
    }
    /* A call that gave up at the barrier may be made again. */
    fleet->has_met =
        fleet->has_met || as_server || fleet_meet(fleet, BARRIER_WORKERS, "init_worker", error);
    return fleet->has_met;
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
