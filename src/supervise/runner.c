#include "supervise/runner.h"

#include "base/log.h"
#include "base/signals.h"
#include "job/run_id.h"
#include "observe/gpu_watch.h"
#include "supervise/event_command.h"
#include "supervise/failure/early_failures.h"
#include "supervise/failure/examination.h"
#include "supervise/job_events.h"
#include "supervise/standby/standbys.h"
#include "supervise/worker_gpus.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

static struct member *member_of(struct runner *runner)
{
    return node_member(runner->node);
}

struct gpu_watch *runner_gpu_watch(struct runner *runner)
{
    const struct member *member = member_of(runner);
    bool has_generation = member->state == MEMBER_RELEASING || member->state == MEMBER_RUNNING;
    if (has_generation && !runner->has_looked_for_gpus) {
        runner->has_looked_for_gpus = true;
        runner->gpu_watch = worker_gpus_watch(runner->supervisor, node_generation(runner->node));
    }
    return runner->gpu_watch;
}

/* Exits */

/* Reaps every child that has exited, and returns the worst failure among the workers. */
static enum failure_kind reap_workers(struct runner *runner, bool may_restart_alone)
{
    struct attempt *attempt = &runner->attempt;
    enum failure_kind worst = FAILURE_NONE;
    for (int local_rank; (local_rank = attempt_reap(attempt, may_restart_alone)) >= 0;) {
        if (!worker_failed(&attempt->ends[local_rank])) {
            state_service_note_finished(runner->states, local_rank);
            continue;
        }
        if (may_restart_alone && !attempt->has_failure &&
            server_monitor_restart(&runner->servers, local_rank))
            continue;
        examine_exited(attempt, local_rank);
        attempt->has_failure = true;
        enum failure_kind failure = worker_failure_kind(&attempt->ends[local_rank]);
        if (failure > worst)
            worst = failure;
    }
    return worst;
}

static void reap_killed(void *runner)
{
    reap_workers(runner, false);
}

/* RUNNER_EVENT_WORKERS_GONE if they are, else RUNNER_EVENT_NONE. */
static struct runner_event check_workers_gone(struct runner *runner)
{
    if (!runner_fsm_has_attempt(&runner->fsm) || runner->attempt.exited < runner->attempt.started)
        return (struct runner_event){.kind = RUNNER_EVENT_NONE};
    return (struct runner_event){.kind = RUNNER_EVENT_WORKERS_GONE,
                                 .leftovers = shutdown_check_leftovers(&runner->shutdown)};
}

/* Actions */

static struct decision decision_for_signal(int signal)
{
    return (struct decision){.outcome = OUTCOME_SIGNALLED, .status = STATUS_SIGNAL_BASE + signal};
}

static void leave_for_error(struct runner *runner, enum outcome outcome)
{
    struct decision decision = {.outcome = outcome, .status = error_exit_status(&runner->error)};
    member_leave(member_of(runner), decision, runner->error.message, clock_now());
}

static void start_preflight(struct runner *runner)
{
    const struct job_spec *spec = runner->supervisor->spec;
    /* NVML can take seconds to start, which only a user who wants checks should wait for. */
    bool checks_gpus =
        gpu_faults_stop_node(spec) && (runner->retention.count > 0 || spec->health.check);
    preflight_begin(&runner->preflight, node_generation(runner->node), runner->retention.count,
                    checks_gpus ? runner_gpu_watch(runner) : NULL);
}

static void prune_jobs(void *context, const void *state, size_t length)
{
    (void)context;
    (void)length;
    dirs_prune(state);
}

static void store_task(void *context, const void *data, size_t length)
{
    (void)length;
    run_id_store(context, *(const int64_t *)data);
}

/* Every node does, since they may not share the directory. It is no log, so it must not wait for a
 * log directory that hangs. */
static void store_run_id(struct runner *runner, const struct generation *generation)
{
    const struct supervisor_state *supervisor = runner->supervisor;
    if (supervisor->spec->checkpoint_dir && runner->attempt.plan->is_first)
        file_queue_add(supervisor->reads, store_task, (void *)supervisor->spec->checkpoint_dir,
                       &generation->run_id, sizeof generation->run_id);
}

static bool start_attempt(struct runner *runner)
{
    const struct supervisor_state *supervisor = runner->supervisor;
    const struct generation *generation = node_generation(runner->node);
    server_monitor_reset(&runner->servers);
    *runner->fence_at = member_fence_at(member_of(runner));
    job_events_generation_started(supervisor, generation);
    state_service_begin_attempt(runner->states);
    server_wait_begin(&runner->server_wait, generation);
    if (!attempt_start(&runner->attempt, preflight_take_plan(&runner->preflight), &runner->error)) {
        leave_for_error(runner, OUTCOME_START_FAILED);
        return false;
    }
    job_events_attempt_started(&runner->attempt);
    on_event_attempt_started(&runner->on_event);
    store_run_id(runner, generation);
    exit_watch_begin(&runner->exit_watch);
    watchdog_begin(&runner->watchdog, generation);
    retention_prune(&runner->retention, supervisor, runner->attempt.plan);
    if (runner->attempt.plan->is_first) { /* none of this is worth keeping the workers waiting */
        const char *state = supervisor->dirs->state;
        runner->gpu_log = gpu_log_start(supervisor->spec, supervisor->dirs->logs, supervisor->loop,
                                        supervisor->writes);
        /* It can take seconds, which must not count as a hang of the log directory. */
        if (state)
            file_queue_add(supervisor->reads, prune_jobs, NULL, state, strlen(state));
        if (gpu_faults_stop_node(supervisor->spec))
            runner_gpu_watch(runner);
    }
    return true;
}

static void examine_workers(struct runner *runner)
{
    exit_watch_read_now(&runner->exit_watch);
    examine_running(&runner->attempt);
}

static void send_stop_signal(void *context)
{
    struct runner *runner = context;
    if (runner->fsm.state == RUNNER_KILLING)
        return;
    shutdown_signal(&runner->shutdown);
    job_events_workers_signalled(&runner->attempt, runner->fsm.attempt.signal);
}

static void hide_termination_if_trained(struct runner *runner)
{
    const struct member *member = member_of(runner);
    if (runner->fsm.attempt.fault == FAULT_NONE &&
        (member->training_is_done || member->local_trainers_done))
        attempt_hide_termination(&runner->attempt);
}

static void signal_workers(struct runner *runner, int signal)
{
    struct attempt *attempt = &runner->attempt;
    exit_watch_end(&runner->exit_watch);
    server_wait_end(&runner->server_wait);
    hide_termination_if_trained(runner);
    standbys_set_plan(runner->supervisor->standbys, NULL);
    if (!state_service_stop(runner->states, runner->fsm.attempt.fault != FAULT_NONE,
                            send_stop_signal, runner))
        return;
    /* However they end from now on, they were being stopped. */
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i))
            attempt->ends[i].sent_signal = signal;
}

/* Whether the state that it restored could be to blame, which it is not for a kill from outside. */
static bool script_has_failed(const struct runner *runner)
{
    const struct attempt *attempt = &runner->attempt;
    int cause = worker_find_cause(attempt->ends, attempt->started, false);
    if (cause < 0 || runner->fsm.attempt.fault != FAULT_WORKER_FAILED)
        return runner->fsm.attempt.fault == FAULT_HANG;
    int signal = worker_failure_status(&attempt->ends[cause]) - STATUS_SIGNAL_BASE;
    return worker_failure_kind(&attempt->ends[cause]) == FAILURE_OWN && signal != SIGKILL &&
           signal != SIGTERM && signal != SIGINT;
}

static void log_wait(struct runner *runner)
{
    const struct member *member = member_of(runner);
    /* The wait for a save has had its own message. */
    if (!shutdown_is_deferring(&runner->shutdown))
        job_events_waiting(&runner->attempt, &runner->fsm,
                           member->in_generation ? NEVER : member_kill_at(member),
                           shutdown_is_watching(&runner->shutdown));
}

/* Sends the coordinator this node's report of the attempt. */
static void end_attempt(struct runner *runner, bool kill_timed_out)
{
    struct attempt *attempt = &runner->attempt;
    /* A survivor may still hold its GPU, so nothing is started on top of it. */
    if (kill_timed_out && proctree_has_children()) {
        error_set(
            &runner->error, ERROR_FAILED,
            "%s outlasted SIGKILL and may still hold a GPU; check this node before using it again",
            attempt_describe_survivors(attempt));
        leave_for_error(runner, OUTCOME_UNKILLABLE);
    }
    shutdown_reset(&runner->shutdown);
    server_wait_end(&runner->server_wait);
    exit_watch_end(&runner->exit_watch);
    setback_watch_end_attempt(&runner->setbacks);
    runner->last_activity = attempt_activity(attempt, 0, attempt->started);
    job_events_attempt_ended(attempt, &runner->last_activity);

    struct arena arena = {0};
    struct node_report report = failure_collect(attempt, &arena, &runner->error_source,
                                                runner->fsm.attempt.fault == FAULT_HANG);
    for (int i = 0; runner->gpu_watch && i < attempt->started; i++) {
        const char *exception = attempt->ends[i].diagnosis.exception;
        if (exception && error_mentions_gpu(exception))
            gpu_watch_note_gpu_error(runner->gpu_watch);
    }
    /* A user who has the workers killed expects no last save. The end of a lease kills them too. */
    if (!runner->fsm.attempt.kill_requested || member_of(runner)->killed)
        server_monitor_report_last_saves(&runner->servers, &arena, &report);
    report.early = early_failures_find(attempt, state_service_has_step(runner->states));
    state_service_end_attempt(runner->states, script_has_failed(runner));
    report.holds_state = state_service_status(runner->states).memory_bytes > 0;
    attempt_close(attempt);
    member_ended(member_of(runner), report);
    arena_free(&arena);
}

/* The actions that only inform the coordinator or the user. */
static void notify(struct runner *runner, struct runner_action action)
{
    switch (action.kind) {
    case ACTION_REPORT_FAILURE:
        member_report(member_of(runner), MESSAGE_FAILURE, action.value);
        break;
    case ACTION_REPORT_COMPLETION:
        member_report(member_of(runner), MESSAGE_PROGRESS, action.value);
        break;
    case ACTION_LEAVE_JOB:
        member_leave(member_of(runner), decision_for_signal(action.value), NULL, clock_now());
        break;
    case ACTION_FORCE_LEAVE:
        member_force_leave(member_of(runner), clock_now());
        state_service_interrupt(runner->states);
        break;
    case ACTION_LOG_GRACE_TIME:
        log_info("received %s; the workers have %g s to exit%s", signal_name(action.value),
                 clock_seconds(runner->fsm.config->shutdown_timeout),
                 action.value == SIGINT ? " (Ctrl-C again kills them now)" : "");
        break;
    case ACTION_LOG_WAIT:
        log_wait(runner);
        break;
    case ACTION_LOG_KILL:
        if (runner->error.kind)
            break;
        log_warning("killing %s", attempt_describe_survivors(&runner->attempt));
        job_events_workers_signalled(&runner->attempt, SIGKILL);
        break;
    default:
        break;
    }
}

/* Sets `next` if the action's result is itself an event. */
static void perform(struct runner *runner, struct runner_action action, struct runner_event *next)
{
    switch (action.kind) {
    case ACTION_START_PREFLIGHT:
        start_preflight(runner);
        break;
    case ACTION_CANCEL_PREFLIGHT:
        preflight_cancel(&runner->preflight);
        break;
    case ACTION_START_WORKERS:
        if (!start_attempt(runner))
            next->kind = RUNNER_EVENT_KILL;
        break;
    case ACTION_SUSPEND_WORKERS:
        exit_watch_suspend(&runner->exit_watch, action.value);
        standbys_suspend(runner->supervisor->standbys, action.value);
        /* The kernel drops SIGTSTP for a group that no shell controls, as a worker's is. */
        proctree_signal(action.value ? SIGSTOP : SIGCONT);
        break;
    case ACTION_STOP_WATCHDOG:
        watchdog_end(&runner->watchdog);
        break;
    case ACTION_SAMPLE_WORKERS:
        exit_watch_read_soon(&runner->exit_watch);
        break;
    case ACTION_EXAMINE_WORKERS:
        examine_workers(runner);
        break;
    case ACTION_SIGNAL_WORKERS:
        signal_workers(runner, action.value);
        break;
    case ACTION_TERMINATE_LEFTOVERS:
        hide_termination_if_trained(runner);
        proctree_signal(SIGTERM);
        break;
    case ACTION_KILL:
        shutdown_kill(&runner->shutdown);
        proctree_kill(reap_killed, runner);
        *next = check_workers_gone(runner);
        break;
    case ACTION_END_ATTEMPT:
        end_attempt(runner, action.value);
        break;
    case ACTION_REPORT_FAILURE:
    case ACTION_REPORT_COMPLETION:
    case ACTION_LEAVE_JOB:
    case ACTION_FORCE_LEAVE:
    case ACTION_LOG_GRACE_TIME:
    case ACTION_LOG_WAIT:
    case ACTION_LOG_KILL:
        notify(runner, action);
        break;
    }
}

static void dispatch(struct runner *runner, struct runner_event event)
{
    while (event.kind != RUNNER_EVENT_NONE) {
        struct runner_actions actions = runner_fsm_step(&runner->fsm, event, clock_now());
        timer_set(runner->timer, runner->fsm.wake_at);
        event.kind = RUNNER_EVENT_NONE;
        for (int i = 0; i < actions.count; i++)
            perform(runner, actions.items[i], &event);
    }
}

static void dispatch_kind(struct runner *runner, enum runner_event_kind kind)
{
    dispatch(runner, (struct runner_event){.kind = kind});
}

/* Events from the coordinator */

static void stop_loop_if_done(struct runner *runner)
{
    if (runner->has_ended && runner->is_node_closed && !runner->awaits_event_command)
        uv_stop(runner->supervisor->loop);
}

static void on_event_command_finished(void *context)
{
    struct runner *runner = context;
    runner->awaits_event_command = false;
    stop_loop_if_done(runner);
}

static void warn_of_unused_state_dir(struct runner *runner)
{
    const struct supervisor_state *supervisor = runner->supervisor;
    if (supervisor->spec->checkpoint_dir && spec_trainers(supervisor->spec) > 0 &&
        !member_of(runner)->is_spare && !state_service_status(runner->states).dir)
        log_warning("nothing used --state-dir, so no state was kept; it serves Hugging Face's "
                    "Trainer, Lightning's Trainer and longboat.State()");
}

/* Neither a success nor a clean stop is reported without the last save of the training state. To a
 * scheduler that starts the node again, though, any other status would fail the whole job. */
static void on_states_saved(void *context)
{
    struct runner *runner = context;
    struct message *end = &runner->end;
    const char *failure = state_service_failure(runner->states);
    bool is_signalled = end->decision.outcome == OUTCOME_SIGNALLED;
    if (failure && (end->decision.outcome == OUTCOME_SUCCEEDED ||
                    (is_signalled && !runner->supervisor->spec->rdzv.is_respawned))) {
        end->decision = (struct decision){.outcome = OUTCOME_FAILED, .status = STATUS_INTERNAL};
        end->text = failure;
    } else if (failure) {
        log_error("%s", failure);
    }
    if (end->decision.outcome == OUTCOME_SUCCEEDED)
        warn_of_unused_state_dir(runner);
    runner->status = end->decision.status;
    on_event_job_ended(
        &runner->on_event, &end->decision,
        job_events_job_ended(runner->supervisor, end, &runner->error, runner->fsm.stop_signal));
    runner->awaits_event_command =
        event_command_finish(runner->supervisor->event_command, on_event_command_finished, runner);
    if (runner->awaits_event_command) /* which may hold much memory */
        standbys_disable(runner->supervisor->standbys);
    runner->has_ended = true;
    stop_loop_if_done(runner);
}

static void end_job(struct runner *runner, const struct message *end)
{
    const struct rdzv_config *rdzv = &runner->supervisor->spec->rdzv;
    const struct member *member = member_of(runner);
    dispatch_kind(runner, RUNNER_EVENT_CANCEL);
    if (runner->preflight.has_run_commands && proctree_has_children())
        proctree_kill(reap_killed, runner);
    runner->end_text = xstrdup(end->text ? end->text : "");
    runner->end = *end;
    runner->end.text = runner->end_text;
    runner->end.decision.failure = NULL;
    bool leaves_alone = end->decision.outcome == OUTCOME_SIGNALLED &&
                        (rdzv->min_nodes < rdzv->max_nodes || rdzv->is_respawned ||
                         end->decision.status == STATUS_SIGNAL_BASE + SIGKILL);
    state_service_finish(runner->states,
                         !leaves_alone && !member->is_spare && !*member->quarantine_reason,
                         on_states_saved, runner);
}

/* The messages that are no events of the state machine. */
static void pass_on(struct runner *runner, const struct message *message)
{
    switch (message->kind) {
    case MESSAGE_QUARANTINE:
        standbys_disable(runner->supervisor->standbys);
        break;
    case MESSAGE_SPARE:
        if (message->value)
            state_service_save(runner->states, NULL, NULL);
        break;
    case MESSAGE_MODULES:
        standbys_set_hints(runner->supervisor->standbys, message->payload);
        break;
    case MESSAGE_TABLE_EVENT:
        server_wait_receive(&runner->server_wait, message);
        server_monitor_receive(&runner->servers, message);
        break;
    case MESSAGE_STATE:
        state_service_receive(runner->states, message);
        break;
    case MESSAGE_QUERY:
    case MESSAGE_QUERY_REPLY:
    case MESSAGE_DONE:
        query_client_receive(runner->query_client, message);
        break;
    default:
        break;
    }
}

static void on_message(void *context, const struct message *message)
{
    struct runner *runner = context;
    const struct generation *generation = node_generation(runner->node);
    struct runner_event event = {.kind = RUNNER_EVENT_NONE};
    job_events_record_message(runner->supervisor, message, &runner->error_source);
    on_event_receive(&runner->on_event, message);
    switch (message->kind) {
    case MESSAGE_RELEASE:
        event.kind = RUNNER_EVENT_PREPARE;
        break;
    case MESSAGE_START:
        event.kind = RUNNER_EVENT_START;
        event.may_restart =
            generation->restarts < generation->max_restarts || member_of(runner)->restart_window;
        break;
    case MESSAGE_FAILURE:
        event.kind = RUNNER_EVENT_REMOTE_FAILURE;
        event.failure = (enum failure_kind)message->value;
        attempt_set_remote_failure(&runner->attempt, event.failure);
        break;
    case MESSAGE_PROGRESS:
        event.kind = RUNNER_EVENT_TRAINERS_DONE;
        break;
    case MESSAGE_SIGNAL:
        if (message->value == SIGKILL)
            event.kind = RUNNER_EVENT_KILL;
        else
            attempt_forward_signal(&runner->attempt, message->value);
        break;
    case MESSAGE_STOP:
        event.kind = RUNNER_EVENT_STOP;
        event.signal = signal_can_stop_a_job(message->value) ? message->value : SIGTERM;
        event.cause = message->stop_cause;
        event.ends_job = message->decision.outcome != OUTCOME_OPEN;
        break;
    case MESSAGE_RESTART:
        event.kind = RUNNER_EVENT_CANCEL;
        runner->last_activity = (struct worker_activity){0};
        break;
    case MESSAGE_END:
        end_job(runner, message);
        break;
    default:
        pass_on(runner, message);
    }
    dispatch(runner, event);
}

static void on_member_changed(void *context)
{
    struct runner *runner = context;
    *runner->fence_at = member_fence_at(member_of(runner));
    on_event_note_member(&runner->on_event);
}

static void on_node_closed(void *context)
{
    struct runner *runner = context;
    runner->is_node_closed = true;
    stop_loop_if_done(runner);
}

/* Events from this node */

static void on_timer(void *context)
{
    struct runner *runner = context;
    dispatch_kind(runner, RUNNER_EVENT_TIMER);
    node_rearm_timers(runner->node);
}

static void release_ports(void *context)
{
    struct runner *runner = context;
    if (runner->fsm.state != RUNNER_READY) /* the generation was given up during a save */
        return;
    member_released(member_of(runner));
    node_rearm_timers(runner->node);
}

static void on_preflight_done(void *context, const char *fault)
{
    struct runner *runner = context;
    dispatch_kind(runner, fault ? RUNNER_EVENT_CANCEL : RUNNER_EVENT_PREFLIGHT_PASSED);
    if (fault)
        member_report_unhealthy(member_of(runner), fault);
    else if (node_generation(runner->node)->saves_first)
        state_service_save(runner->states, release_ports, runner);
    else
        member_released(member_of(runner));
    node_rearm_timers(runner->node);
}

/* A worker that has exited with an error is not the cause if one that still runs has raised before
 * it. That one gets the usual time to exit by itself. */
static bool cause_is_still_running(const struct attempt *attempt)
{
    int cause = worker_find_cause(attempt->ends, attempt->started, false);
    return cause >= 0 && attempt_is_running(attempt, cause) && !attempt->ends[cause].is_overdue;
}

static void handle_exits(struct runner *runner, enum failure_kind failure)
{
    struct attempt *attempt = &runner->attempt;
    if (failure == FAILURE_OWN && runner_fsm_is_active(&runner->fsm) &&
        cause_is_still_running(attempt))
        failure = FAILURE_LOST_PEER;
    if (failure == FAILURE_OWN && runner_fsm_is_active(&runner->fsm) &&
        early_failures_may_repeat(attempt, state_service_has_step(runner->states)))
        failure = FAILURE_REPEATED;
    if (failure != FAILURE_NONE)
        dispatch(runner,
                 (struct runner_event){.kind = RUNNER_EVENT_WORKER_FAILED, .failure = failure});
    if (runner->fsm.state == RUNNER_RUNNING && !runner->fsm.is_suspended)
        attempt_warn_of_stopped_workers(attempt);
    server_monitor_note_exits(&runner->servers);
    dispatch(runner, (struct runner_event){.kind = RUNNER_EVENT_COMPLETION,
                                           .completion = attempt_completion(attempt)});
    dispatch(runner, check_workers_gone(runner));
    node_rearm_timers(runner->node);
}

void runner_reap(struct runner *runner)
{
    preflight_reap(&runner->preflight);
    if (runner->preflight.pid) /* whose exit status must not be taken from it */
        return;
    bool had_failure = runner->attempt.has_failure;
    enum failure_kind failure =
        reap_workers(runner, runner->fsm.state == RUNNER_RUNNING && !runner->fsm.is_suspended);
    if (failure != FAILURE_NONE && !had_failure && runner_fsm_is_active(&runner->fsm))
        examine_workers(runner);
    handle_exits(runner, failure);
}

/* A worker that has raised and does not exit counts as having failed. */
static void on_exit_overdue(void *context, int local_rank)
{
    struct runner *runner = context;
    struct attempt *attempt = &runner->attempt;
    if (runner->fsm.state != RUNNER_RUNNING && runner->fsm.state != RUNNER_AWAITING_CAUSE)
        return;
    attempt->has_failure = attempt->ends[local_rank].is_overdue = true;
    examine_running(attempt);
    handle_exits(runner, worker_failure_kind(&attempt->ends[local_rank]));
}

static void on_save_progress(void *context, bool is_done)
{
    struct runner *runner = context;
    member_note_saving(member_of(runner), clock_now());
    dispatch(runner,
             (struct runner_event){.kind = RUNNER_EVENT_SAVE_PROGRESS, .save_is_done = is_done});
}

/* Events from the user */

void runner_stop(struct runner *runner, int signal)
{
    if (runner->awaits_event_command) { /* a scheduler repeats its signal, and a user means it */
        if (signal == SIGINT)
            event_command_cancel(runner->supervisor->event_command);
        return;
    }
    events_add(runner->supervisor->events, "signal_received", json_pack("{si}", "signal", signal));
    dispatch(runner, (struct runner_event){.kind = RUNNER_EVENT_SIGNAL, .signal = signal});
    node_rearm_timers(runner->node);
}

void runner_forward_signal(struct runner *runner, int signal)
{
    if (signal == SIGWINCH)
        attempt_resize_terminals(&runner->attempt);
    else if (!member_share_signal(member_of(runner), signal, clock_now()))
        return;
    attempt_forward_signal(&runner->attempt, signal);
}

void runner_suspend(struct runner *runner, bool is_suspended)
{
    dispatch_kind(runner, is_suspended ? RUNNER_EVENT_SUSPEND : RUNNER_EVENT_RESUME);
}

void runner_abandon(struct runner *runner)
{
    member_quit(member_of(runner), decision_for_signal(SIGKILL), NULL, clock_now());
    dispatch_kind(runner, RUNNER_EVENT_KILL);
    node_rearm_timers(runner->node);
}

void runner_start(struct runner *runner, struct supervisor_state *supervisor,
                  _Atomic millis *fence_at, query_handler *on_query)
{
    static const struct node_handlers handlers = {.on_action = on_message,
                                                  .on_state_changed = on_member_changed,
                                                  .on_closed = on_node_closed};
    *runner = (struct runner){.supervisor = supervisor,
                              .timer = timer_new(supervisor->loop, on_timer, runner),
                              .fence_at = fence_at,
                              .attempt.supervisor = supervisor};
    runner_fsm_init(&runner->fsm, &supervisor->spec->lifecycle);
    supervisor->standbys = standbys_open(supervisor);
    job_events_job_started(supervisor);
    runner->node = node_open(supervisor->loop, supervisor->spec, &handlers, runner);
    supervisor->member = node_member(runner->node);
    supervisor->event_command = event_command_new(supervisor);
    runner->on_event = (struct on_event){.supervisor = supervisor, .node = runner->node};
    server_wait_init(&runner->server_wait, &runner->attempt);
    runner->states = state_service_new(supervisor, runner->node);
    runner->query_client = query_client_new(supervisor->loop, member_of(runner), on_query, runner);
    preflight_init(&runner->preflight, supervisor, on_preflight_done, runner);
    server_monitor_init(&runner->servers, &runner->attempt, runner->node, &runner->fsm,
                        on_save_progress, runner);
    watchdog_init(&runner->watchdog, supervisor, runner->query_client);
    setback_watch_init(&runner->setbacks, supervisor->loop, &runner->attempt, runner->states);
    exit_watch_init(&runner->exit_watch, &runner->attempt, on_exit_overdue, runner);
    shutdown_init(&runner->shutdown, &runner->attempt, &runner->fsm.attempt);
    node_start(runner->node);
}

bool runner_close(struct runner *runner)
{
    bool is_closed = state_service_free(runner->states);
    gpu_log_stop(runner->gpu_log);
    gpu_watch_stop(runner->gpu_watch);
    query_client_free(runner->query_client);
    preflight_close(&runner->preflight);
    server_wait_close(&runner->server_wait);
    server_monitor_close(&runner->servers);
    event_command_free(runner->supervisor->event_command);
    watchdog_close(&runner->watchdog);
    setback_watch_close(&runner->setbacks);
    exit_watch_close(&runner->exit_watch);
    shutdown_close(&runner->shutdown);
    node_free(runner->node);
    standbys_close(runner->supervisor->standbys);
    runner->supervisor->standbys = NULL;
    timer_free(runner->timer);
    free(runner->end_text);
    return is_closed;
}
