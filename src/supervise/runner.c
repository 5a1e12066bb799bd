#include "supervise/runner.h"

#include "base/log.h"
#include "base/signals.h"
#include "base/text.h"
#include "observe/gpu_watch.h"
#include "supervise/absence.h"
#include "supervise/failure/collect.h"
#include "supervise/failure/examination.h"
#include "supervise/job_events.h"
#include "supervise/reaping.h"
#include "supervise/standby/standbys.h"
#include "supervise/stopping.h"
#include "supervise/watch/progress.h"
#include "supervise/watch/query_handlers.h"
#include "supervise/worker_gpus.h"

#include <signal.h>
#include <string.h>

static struct member *member_of(struct runner *runner)
{
    return node_member(runner->node);
}

static struct lifecycle_actions consult(struct runner *runner, enum input_kind kind, int value)
{
    runner->is_killed |= kind == INPUT_KILL;
    return lifecycle_step(&runner->lifecycle, (struct input){kind, value}, clock_now());
}

static void leave_for_error(struct runner *runner, enum outcome outcome)
{
    member_leave(member_of(runner), (struct decision){outcome, error_exit_status(&runner->error)},
                 runner->error.message, clock_now());
}

static void signal_workers(struct runner *runner, int signal)
{
    struct attempt *attempt = &runner->attempt;
    if (runner->exits.is_on &&
        (attempt->has_failure || attempt->remote_failure || runner->is_hung)) {
        exit_watch_read_now(&runner->exits);
        examine_running(attempt);
    }
    exit_watch_end(&runner->exits);
    standbys_follow(runner->supervisor->standbys, NULL);
    stopping_survey(&runner->attempt);
    deferrals_begin(&runner->deferrals, signal, runner->is_after_crash);
    if (runner->is_after_crash)
        stuck_watch_begin(&runner->stuck, signal, runner->is_hung, &runner->deferrals.ranks);
    else
        stuck_watch_end(&runner->stuck);
    stopping_request(&runner->attempt, signal, &runner->deferrals.ranks);
    dying_watch_alert(&runner->dying);
    narrate_signal_sent(&runner->attempt, signal);
}

static struct lifecycle_actions survey_remains(struct runner *runner)
{
    struct attempt *attempt = &runner->attempt;
    if (attempt->exited < attempt->started || runner->lifecycle.phase == PHASE_OVER)
        return (struct lifecycle_actions){0};
    bool in_haste = runner->may_go_on && !runner->stop_signal &&
                    standbys_are_ready(runner->supervisor->standbys);
    if (dying_must_wait(&runner->dying, in_haste))
        return (struct lifecycle_actions){0};
    return consult(runner, INPUT_LEFTOVERS, (int)stopping_remains(attempt));
}

static struct lifecycle_actions kill_remains(struct runner *runner)
{
    if (!runner->error.kind)
        narrate_kill(&runner->attempt);
    stopping_kill(&runner->attempt);
    return survey_remains(runner);
}

static void judge_attempt(struct runner *runner, bool has_given_up)
{
    struct attempt *attempt = &runner->attempt;
    struct arena arena = {0};
    /* A survivor may still hold its GPU, so nothing is started on top of it. */
    if (has_given_up && proctree_has_children()) {
        error_set(
            &runner->error, ERROR_FAILED,
            "%s outlasted SIGKILL and may still hold a GPU; check this node before using it again",
            stopping_describe_survivors(attempt));
        leave_for_error(runner, OUTCOME_UNKILLABLE);
    }
    stuck_watch_end(&runner->stuck);
    deferrals_end(&runner->deferrals);
    dying_watch_end(&runner->dying);
    progress_record(attempt);
    exit_watch_end(&runner->exits);
    runner->last_activity = attempt_activity(attempt, 0, attempt->started);
    narrate_attempt_end(attempt, &runner->last_activity);
    struct node_report node_report =
        failure_collect(attempt, &arena, &runner->error_source, runner->is_hung);
    for (int i = 0; runner->gpu_watch && i < attempt->started; i++) {
        const char *exception = attempt->ends[i].diagnosis.exception;
        if (exception && error_mentions_gpu(exception))
            gpu_watch_note_gpu_error(runner->gpu_watch);
    }
    /* A user who has the workers killed expects no save. The end of a lease kills them too. */
    if (!runner->is_killed || member_of(runner)->killed)
        server_link_testify(runner, &arena, &node_report);
    attempt_close(attempt);
    member_ended(member_of(runner), node_report);
    arena_free(&arena);
}

static void obey(struct runner *runner, struct lifecycle_actions orders)
{
    for (;; orders = kill_remains(runner)) {
        if (orders.signal_workers)
            signal_workers(runner, orders.signal_workers);
        if (orders.signal_strays)
            proctree_signal(SIGTERM);
        /* The wait for a save has been announced. */
        if (orders.explain && runner->deferrals.count == 0)
            narrate_wait(&runner->attempt, &runner->lifecycle,
                         member_of(runner)->in_generation ? NEVER
                                                          : member_kill_at(member_of(runner)),
                         runner->stuck.count > 0);
        if (!orders.kill)
            break;
    }
    timer_set(runner->timer, runner->lifecycle.wake_at);
    if (orders.judge)
        judge_attempt(runner, orders.give_up);
}

static void react(struct runner *runner, enum input_kind kind, int value)
{
    obey(runner, consult(runner, kind, value));
}

static void on_timer(void *context)
{
    struct runner *runner = context;
    react(runner, INPUT_TIME, 0);
    node_rearm_timers(runner->node);
}

static void review_absence(void *context)
{
    struct runner *runner = context;
    timer_set(runner->absence_timer, absence_review(&runner->attempt));
}

/* A job that has only one go is left to find out about a bad GPU by itself. */
static bool guards_gpus(const struct runner *runner)
{
    const struct job_spec *spec = runner->supervisor->spec;
    return spec->health.checks_gpus &&
           (spec->health.check || spec->restarts.max_restarts > 0 || spec->rdzv.mode != RDZV_NONE);
}

static void on_gpu_fault(void *context, const char *text)
{
    struct runner *runner = context;
    if (guards_gpus(runner))
        member_report_unhealthy(member_of(runner), text);
    else
        log_warning("%s", text);
}

struct gpu_watch *runner_gpu_watch(struct runner *runner)
{
    bool has_generation =
        member_of(runner)->state == MEMBER_RELEASING || member_of(runner)->state == MEMBER_RUNNING;
    if (runner->has_sought_gpus || !has_generation)
        return runner->gpu_watch;
    runner->has_sought_gpus = true;
    runner->gpu_watch =
        worker_gpus_watch(runner->supervisor, node_generation(runner->node), on_gpu_fault, runner);
    return runner->gpu_watch;
}

/* Nothing is started in a job that the user has suspended. */
static void get_ready(struct runner *runner)
{
    if (member_of(runner)->state != MEMBER_RELEASING || runner->suspended)
        return;
    /* NVML can take seconds to start, which only a user who wants checks should wait for. */
    bool asks_gpus = runner->has_started || runner->supervisor->spec->health.check;
    preflight_begin(&runner->preflight, node_generation(runner->node), runner->retention.count,
                    asks_gpus && guards_gpus(runner) ? runner_gpu_watch(runner) : NULL);
}

static void on_preflight(void *context, const char *fault)
{
    struct runner *runner = context;
    if (fault)
        member_report_unhealthy(member_of(runner), fault);
    else
        member_released(member_of(runner));
    node_rearm_timers(runner->node);
}

static void prune_jobs(void *context, const void *state, size_t length)
{
    (void)context, (void)length;
    dirs_prune(state);
}

static void start_attempt(struct runner *runner)
{
    const struct supervisor_state *context = runner->supervisor;
    bool is_first = !runner->has_started;
    runner->has_started = true;
    runner->has_examined = runner->is_after_crash = runner->is_hung = runner->may_go_on = false;
    runner->is_killed = false;
    runner->progress = COMPLETION_NONE;
    server_link_clear(&runner->servers);
    *runner->fence_at = member_fence_at(member_of(runner));
    lifecycle_begin(&runner->lifecycle);
    narrate_generation(context, node_generation(runner->node));
    if (!attempt_start(&runner->attempt, context, preflight_take_plan(&runner->preflight),
                       &runner->error)) {
        leave_for_error(runner, OUTCOME_START_FAILED);
        react(runner, INPUT_KILL, 0);
        return;
    }
    narrate_attempt_start(&runner->attempt);
    exit_watch_begin(&runner->exits);
    watchdog_begin(&runner->watchdog, node_generation(runner->node));
    if (runner->suspended)
        proctree_signal(SIGSTOP);
    retention_prune(&runner->retention, context, runner->attempt.plan);
    if (is_first) { /* none of this is worth keeping the workers waiting */
        const char *state = context->dirs->state;
        runner->gpu_log =
            gpu_log_start(context->spec, context->dirs->logs, context->loop, context->writes);
        /* It can take seconds, which must not count as a hang of the log directory. */
        if (state)
            file_queue_add(context->reads, prune_jobs, NULL, state, strlen(state));
        if (guards_gpus(runner))
            runner_gpu_watch(runner);
    }
}

static void take_trouble(struct runner *runner, enum failure_kind trouble)
{
    const struct generation *generation = node_generation(runner->node);
    runner->may_go_on = runner->is_after_crash = generation->restarts < generation->max_restarts;
    if (trouble != FAILURE_OWN) /* to see where the others are before they react */
        exit_watch_read_soon(&runner->exits);
    watchdog_end(&runner->watchdog);
    react(runner, trouble == FAILURE_OWN ? INPUT_FAILURE : INPUT_VICTIM, 0);
}

static void stop_for_peer(struct runner *runner, const struct message *stop)
{
    narrate_stop(runner->supervisor, stop);
    preflight_cancel(&runner->preflight);
    watchdog_end(&runner->watchdog);
    runner->is_hung = stop->stop_cause == STOP_AFTER_HANG;
    runner->is_after_crash = stop->stop_cause == STOP_AFTER_CRASH || runner->is_hung;
    runner->may_go_on = !stop->decision.outcome;
    if (!stop->decision.outcome && lifecycle_has_signalled(&runner->lifecycle))
        return;
    react(runner, INPUT_SIGNAL, signal_can_stop_a_job(stop->value) ? stop->value : SIGTERM);
}

static void end_job(struct runner *runner, const struct message *end)
{
    struct attempt nothing = {.supervisor = runner->supervisor};
    runner->status = end->decision.status;
    preflight_cancel(&runner->preflight);
    watchdog_end(&runner->watchdog);
    if (runner->preflight.has_run_commands && proctree_has_children())
        stopping_kill(&nothing);
    narrate_decision(runner->supervisor, end, &runner->error_source);
    narrate_job_end(runner->supervisor, end, &runner->error, runner->stop_signal);
}

static void act(void *context, const struct message *message)
{
    struct runner *runner = context;
    switch (message->kind) {
    case MESSAGE_RELEASE:
        get_ready(runner);
        break;
    case MESSAGE_START:
        start_attempt(runner);
        break;
    case MESSAGE_FAILURE:
        attempt_set_remote_failure(&runner->attempt, (enum failure_kind)message->value);
        take_trouble(runner, (enum failure_kind)message->value);
        break;
    case MESSAGE_PROGRESS:
        react(runner, INPUT_TRAINERS_DONE, 0);
        break;
    case MESSAGE_SIGNAL:
        if (message->value == SIGKILL)
            react(runner, INPUT_KILL, 0);
        else
            stopping_notify(&runner->attempt, message->value);
        break;
    case MESSAGE_STOP:
        stop_for_peer(runner, message);
        break;
    case MESSAGE_RESTART:
        runner->last_activity = (struct worker_activity){0};
        preflight_cancel(&runner->preflight);
        watchdog_end(&runner->watchdog);
        narrate_decision(runner->supervisor, message, &runner->error_source);
        narrate_change(runner->supervisor, message->text);
        break;
    case MESSAGE_END:
        end_job(runner, message);
        break;
    case MESSAGE_QUARANTINE:
        standbys_dismiss(runner->supervisor->standbys);
        narrate_setting_aside(runner->supervisor, message->text);
        break;
    case MESSAGE_MODULES:
        standbys_take_hints(runner->supervisor->standbys, message->payload);
        break;
    case MESSAGE_TABLE_EVENT:
        server_link_take_news(runner, message);
        break;
    case MESSAGE_QUERY:
    case MESSAGE_QUERY_REPLY:
    case MESSAGE_DONE:
        query_client_receive(runner->query_client, message);
        break;
    default:
        narrate_notice(runner->supervisor, message);
    }
}

static void on_settled(void *context)
{
    struct runner *runner = context;
    *runner->fence_at = member_fence_at(member_of(runner));
}

static void on_closed(void *context)
{
    uv_stop(((struct runner *)context)->supervisor->loop);
}

static void share_modules(void *context, const char *modules)
{
    member_send(member_of(context), (struct message){.kind = MESSAGE_MODULES, .payload = modules});
}

static void on_standbys_ready(void *context)
{
    struct runner *runner = context;
    if (runner->lifecycle.phase == PHASE_RUNNING)
        dying_watch_survey(&runner->dying);
}

static void report_progress(struct runner *runner)
{
    enum completion progress = attempt_completion(&runner->attempt);
    if (runner->lifecycle.phase == PHASE_RUNNING && progress > runner->progress) {
        runner->progress = progress;
        member_report(member_of(runner), MESSAGE_PROGRESS, (int)progress);
    }
}

/* A worker that has exited with an error is no cause if one that still runs has raised before it.
 * That one gets the usual time to exit by itself. */
static enum failure_kind weigh_trouble(struct runner *runner, enum failure_kind trouble)
{
    struct attempt *attempt = &runner->attempt;
    if (!runner->has_examined && runner->exits.is_on) {
        runner->has_examined = true;
        exit_watch_read_now(&runner->exits);
        examine_running(attempt);
    }
    int cause = worker_find_cause(attempt->ends, attempt->started, false);
    bool lingers =
        cause >= 0 && attempt_is_running(attempt, cause) && !attempt->ends[cause].is_overdue;
    return trouble == FAILURE_OWN && lingers ? FAILURE_LOST_PEER : trouble;
}

static void take_exits(struct runner *runner, enum failure_kind trouble)
{
    /* How a worker takes our signal is no news. */
    if (trouble != FAILURE_NONE && !lifecycle_has_signalled(&runner->lifecycle)) {
        trouble = weigh_trouble(runner, trouble);
        member_report(member_of(runner), MESSAGE_FAILURE, (int)trouble);
        take_trouble(runner, trouble);
    }
    if (runner->lifecycle.phase == PHASE_RUNNING && !runner->suspended)
        reap_stops(&runner->attempt);
    server_link_note_exits(runner);
    report_progress(runner);
    obey(runner, survey_remains(runner));
    node_rearm_timers(runner->node);
}

static void on_death(void *context)
{
    struct runner *runner = context;
    take_exits(runner, reap_dying(&runner->attempt, &runner->dying));
}

static void on_overdue(void *context, int local_rank)
{
    struct runner *runner = context;
    struct attempt *attempt = &runner->attempt;
    if (runner->lifecycle.phase != PHASE_RUNNING && runner->lifecycle.phase != PHASE_SEEKING_CAUSE)
        return;
    attempt->has_failure = runner->has_examined = attempt->ends[local_rank].is_overdue = true;
    examine_running(attempt);
    take_exits(runner, worker_failure_kind(&attempt->ends[local_rank]));
}

void runner_start(struct runner *runner, const struct supervisor_state *context,
                  _Atomic millis *fence_at)
{
    static const struct node_handlers handlers = {act, on_settled, on_closed};
    *runner =
        (struct runner){.supervisor = context, .fence_at = fence_at, .attempt.supervisor = context};
    runner->timer = timer_new(context->loop, on_timer, runner);
    runner->absence_timer = timer_new(context->loop, review_absence, runner);
    lifecycle_init(&runner->lifecycle, &context->spec->lifecycle);
    runner->node = node_open(context->loop, context->spec, &handlers, runner);
    runner->query_client = query_client_new(context->loop, member_of(runner), query_handle, runner);
    preflight_init(&runner->preflight, context, on_preflight, runner);
    watchdog_init(&runner->watchdog, context, runner->query_client, member_of(runner));
    stuck_watch_init(&runner->stuck, &runner->attempt);
    deferrals_init(&runner->deferrals, &runner->attempt, &runner->stuck);
    dying_watch_init(&runner->dying, &runner->attempt, on_death, runner);
    exit_watch_init(&runner->exits, &runner->attempt, on_overdue, runner);
    standbys_report_to(context->standbys,
                       (struct standbys_listener){share_modules, on_standbys_ready, runner});
    node_start(runner->node);
}

void runner_close(struct runner *runner)
{
    server_link_clear(&runner->servers);
    gpu_log_stop(runner->gpu_log);
    gpu_watch_stop(runner->gpu_watch);
    query_client_free(runner->query_client);
    watchdog_close(&runner->watchdog);
    preflight_close(&runner->preflight);
    stuck_watch_close(&runner->stuck);
    deferrals_close(&runner->deferrals);
    dying_watch_close(&runner->dying);
    exit_watch_close(&runner->exits);
    node_free(runner->node);
    timer_free(runner->timer);
    timer_free(runner->absence_timer);
}

void runner_reap(struct runner *runner)
{
    preflight_reap(&runner->preflight); /* which may start an attempt */
    bool revives = runner->lifecycle.phase == PHASE_RUNNING && !runner->suspended;
    take_exits(runner,
               runner->preflight.pid ? FAILURE_NONE : reap_children(&runner->attempt, revives));
    review_absence(runner);
}

void runner_note_save(struct runner *runner, bool is_done)
{
    member_note_saving(member_of(runner), clock_now());
    consult(runner, is_done ? INPUT_SAVED : INPUT_SAVING, 0);
    timer_set(runner->timer, runner->lifecycle.wake_at);
}

void runner_stop(struct runner *runner, int signal)
{
    bool impatient = runner->stop_signal && signal == SIGINT;
    narrate_signal_received(runner->supervisor, &runner->lifecycle, signal, !runner->stop_signal);
    runner->stop_signal = runner->stop_signal ? runner->stop_signal : signal;
    runner->suspended = runner->is_after_crash = false;
    stuck_watch_end(&runner->stuck);
    watchdog_end(&runner->watchdog);
    if (!impatient)
        member_leave(member_of(runner),
                     (struct decision){OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + signal}, NULL,
                     clock_now());
    else
        member_force_leave(member_of(runner), clock_now());
    react(runner, impatient ? INPUT_KILL : INPUT_SIGNAL, signal);
    node_rearm_timers(runner->node);
}

void runner_pass_on(struct runner *runner, int signal)
{
    if (signal == SIGWINCH)
        attempt_resize_terminals(&runner->attempt);
    if (signal == SIGWINCH || member_share_signal(member_of(runner), signal, clock_now()))
        stopping_notify(&runner->attempt, signal);
}

/* The kernel drops SIGTSTP for a group that no shell controls, as a worker's is. */
void runner_suspend(struct runner *runner, bool suspended)
{
    runner->suspended = suspended;
    runner->resumed_at = clock_now();
    /* Their clocks would run on. The first is begun again on resuming. */
    if (suspended)
        preflight_cancel(&runner->preflight);
    stuck_watch_end(&runner->stuck);
    exit_watch_suspend(&runner->exits, suspended);
    standbys_suspend(runner->supervisor->standbys, suspended);
    proctree_signal(suspended ? SIGSTOP : SIGCONT);
    react(runner, suspended ? INPUT_SUSPEND : INPUT_RESUME, 0);
    get_ready(runner);
}

void runner_abandon(struct runner *runner)
{
    member_quit(member_of(runner),
                (struct decision){OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + SIGKILL}, NULL,
                clock_now());
    react(runner, INPUT_KILL, 0);
    node_rearm_timers(runner->node);
}
