/* How a server or a worker finishes its part in a job. */
#include "ps/fleet/exit.h"
#include "ps/fleet/signals.h"
#include "ps/fleet/state.h"
#include "ps/server/last_save.h"

#include <unistd.h>

enum {
    /* For server 0 to hear that a worker leaves. It finds out in any case, unless it never met it.
     */
    LEAVING_TIME = 2000,
    FIRST_CONTACT_TIME = 30000,
    /* For the other processes to get server 0's last answers. */
    HANGING_UP_TIME = 30000,
};

void fleet_stop_serving(lb_fleet *fleet, millis grace)
{
    signals_unwatch(fleet->server);
    ps_server_stop(atomic_exchange(&fleet->server, NULL), grace);
}

static bool save_last(lb_fleet *fleet, bool is_unfinished, struct error *error)
{
    struct error problem;
    if (!fleet->server || !fleet->settings.checkpoints.dir)
        return true;
    if (!ps_server_save_last(fleet->server, is_unfinished, &problem))
        return fail(error, problem.kind, "the last save failed: %s", problem.message);
    const char *unconfirmed = ps_server_unconfirmed_file(fleet->server);
    if (unconfirmed && fleet->casting.company == COMPANY_EMBEDDED)
        exit_remove_on_success(unconfirmed);
    return true;
}

static bool await(lb_fleet *fleet, struct arrival arrival, struct error *error)
{
    return presence_pass(fleet->presence, arrival, &(struct passage){0}, error);
}

/* The other servers stay until server 0 has had them all save. */
static bool finish_serving(lb_fleet *fleet, struct error *error)
{
    struct error failure;
    struct passage trained;
    presence_leave(fleet->presence, false, 0);
    if (!presence_pass(fleet->presence, (struct arrival){BARRIER_TRAINED, NEVER}, &trained, error))
        return false;
    bool is_saved = fleet->casting.index > 0 || save_last(fleet, trained.is_unfinished, &failure);
    bool ok = await(
        fleet,
        (struct arrival){BARRIER_END, fleet->settings.wait_timeout, is_saved ? NULL : &failure},
        error);
    if (!ok && error->kind == ERROR_INTERRUPTED)
        return false;
    presence_hang_up(fleet->presence);
    fleet_stop_serving(fleet, HANGING_UP_TIME);
    fleet->stage = STAGE_STOPPED;
    return ok;
}

/* The others may train on for hours, which is no failure. But a launcher gives servers little time
 * once the trainers have exited, so those that are there at the end stay for the last save. */
static bool see_job_out(lb_fleet *fleet, bool waits, struct error *error)
{
    millis patience = fleet->settings.wait_timeout;
    if (!await(fleet, (struct arrival){BARRIER_TRAINED, waits ? patience : 0}, error))
        return error->kind != ERROR_INTERRUPTED;
    return !fleet->settings.checkpoints.dir ||
           await(fleet, (struct arrival){BARRIER_END, patience}, error);
}

/* Pushes that are refused are no reason to lose all that came before them. */
static bool flush_and_save(lb_fleet *fleet, struct error *error)
{
    bool is_flushed = fleet_flush(fleet, FLUSH_ALL, error);
    if (!is_flushed && error->kind == ERROR_INTERRUPTED)
        return false;
    if (is_flushed)
        is_flushed = servers_check_for_loss(&fleet->servers, false, error);
    return save_last(fleet, fleet->is_unfinished, error) && is_flushed;
}

/* What other threads may be using stays until the fleet is closed. */
static bool finish_working(lb_fleet *fleet, bool waits, struct error *error)
{
    bool has_worked = fleet->stage == STAGE_RUNNING;
    bool ok = !has_worked || flush_and_save(fleet, error);
    if (!ok && error->kind == ERROR_INTERRUPTED)
        return false;
    fleet->stage = STAGE_STOPPED;
    if (fleet->casting.company == COMPANY_JOB && fleet_become_present(fleet, &(struct error){0})) {
        presence_leave(fleet->presence, fleet->is_unfinished,
                       has_worked ? LEAVING_TIME : FIRST_CONTACT_TIME);
        ok = ok && (!has_worked || see_job_out(fleet, waits, error));
    }
    if (fleet->presence)
        presence_hang_up(fleet->presence);
    fleet->is_over = true;
    pool_drain(&fleet->pool);
    fleet_stop_serving(fleet, 0);
    return ok;
}

static bool finish(lb_fleet *fleet, bool waits, struct error *error)
{
    if (fleet->casting.is_server && !waits)
        return fail_invalid(error, "a server cannot leave; it stops when the workers have");
    /* Another thread may be at it, or this one, if a signal handler has come in between. */
    if (fleet->process != getpid() || atomic_exchange(&fleet->is_finishing, true))
        return true;
    bool ok = fleet->stage == STAGE_STOPPED ||
              (fleet->casting.is_server ? fleet->stage == STAGE_NEW || finish_serving(fleet, error)
                                        : finish_working(fleet, waits, error));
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
        ps_server_note_signal(fleet->server);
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
