#include "supervise/runner_fsm.h"

#include <assert.h>
#include <signal.h>
#include <stdlib.h>

enum {
    LOG_WAIT_AFTER = 2000,
    /* A `tee` behind a worker ends by itself once it has written all out. SIGTERM would cut it. */
    LINGER_TIME = 200,
    LEFTOVER_GRACE = 2000,
    /* A save shows no progress while the disk syncs it. */
    MIN_SAVE_STALL_TIMEOUT = 5000,
    EXIT_TIME_AFTER_SAVE = 1000,
};

/* One call of runner_fsm_step(). */
struct runner_step {
    struct runner_fsm *fsm;
    struct runner_event event;
    millis now;
    struct runner_actions actions;
};

static void emit(struct runner_step *step, enum runner_action_kind kind, int value)
{
    assert(step->actions.count < MAX_RUNNER_ACTIONS);
    step->actions.items[step->actions.count++] = (struct runner_action){kind, value};
}

static void enter(struct runner_step *step, enum runner_state state, millis timeout)
{
    struct runner_fsm *fsm = step->fsm;
    fsm->state = state;
    fsm->deadline = timeout == NEVER ? NEVER : step->now + timeout;
    fsm->log_wait_at =
        timeout != NEVER && timeout > LOG_WAIT_AFTER ? step->now + LOG_WAIT_AFTER : NEVER;
}

/* Lets the deadlines run again. A stop or a failure does so even in a suspended job, since other
 * nodes may be waiting for this one. */
static void unpause(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    if (fsm->paused_at == NEVER)
        return;
    millis pause = step->now - fsm->paused_at;
    if (fsm->deadline != NEVER)
        fsm->deadline += pause;
    if (fsm->log_wait_at != NEVER)
        fsm->log_wait_at += pause;
    fsm->attempt.grace_end += pause;
    fsm->paused_at = NEVER;
}

static void note_fault(struct runner_fsm *fsm, enum attempt_fault fault)
{
    if (fault > fsm->attempt.fault)
        fsm->attempt.fault = fault;
}

/* 0 if no save is under way. */
static millis save_stalls_at(const struct runner_fsm *fsm)
{
    if (fsm->attempt.saving_at == NEVER)
        return 0;
    return fsm->attempt.saving_at +
           clock_later(fsm->config->shutdown_timeout, MIN_SAVE_STALL_TIMEOUT);
}

/* Begins the grace time, or passes on a further signal during it. */
static void signal_workers(struct runner_step *step, int signal, bool kills_stuck)
{
    struct runner_fsm *fsm = step->fsm;
    /* These were meant for the launcher alone, and could have every worker dump core. */
    if (signal == SIGABRT || signal == SIGALRM || signal == SIGXCPU)
        signal = SIGTERM;
    unpause(step);
    if (runner_fsm_is_active(fsm)) {
        enter(step, RUNNER_STOPPING, fsm->config->shutdown_timeout);
        fsm->attempt.grace_end = fsm->deadline;
        fsm->deadline = clock_later(fsm->deadline, save_stalls_at(fsm));
        if (fsm->attempt.saving_at != NEVER)
            fsm->attempt.saving_at = step->now;
        if (fsm->attempt.fault >= FAULT_WORKER_FAILED)
            emit(step, ACTION_EXAMINE_WORKERS, 0);
    } else if (fsm->state != RUNNER_STOPPING || signal == fsm->attempt.signal) {
        /* Schedulers repeat their signal, and a repeat could interrupt the save that it began. */
        return;
    }
    fsm->attempt.signal = signal;
    fsm->attempt.kills_stuck = kills_stuck && fsm->config->stuck_timeout != 0;
    fsm->attempt.has_lost_peer = fsm->attempt.fault != FAULT_NONE;
    emit(step, ACTION_SIGNAL_WORKERS, signal);
}

/* The handlers, in the order of an attempt's life. */

static void ignore(struct runner_step *step)
{
    (void)step;
}

/* Nothing is started in a job that the user has suspended. */
static void prepare(struct runner_step *step)
{
    enter(step, RUNNER_PREFLIGHT, NEVER);
    if (!step->fsm->is_suspended)
        emit(step, ACTION_START_PREFLIGHT, 0);
}

static void become_ready(struct runner_step *step)
{
    enter(step, RUNNER_READY, NEVER);
}

static void cancel(struct runner_step *step)
{
    enter(step, RUNNER_IDLE, NEVER);
    emit(step, ACTION_CANCEL_PREFLIGHT, 0);
    emit(step, ACTION_STOP_WATCHDOG, 0);
}

static void start(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    enter(step, RUNNER_RUNNING, NEVER);
    fsm->attempt =
        (struct runner_attempt_state){.may_restart = step->event.may_restart, .saving_at = NEVER};
    emit(step, ACTION_START_WORKERS, 0);
    if (fsm->is_suspended)
        emit(step, ACTION_SUSPEND_WORKERS, true);
}

static void report_completion(struct runner_step *step)
{
    if (step->event.completion <= step->fsm->attempt.completion)
        return;
    step->fsm->attempt.completion = step->event.completion;
    emit(step, ACTION_REPORT_COMPLETION, (int)step->event.completion);
}

static void await_helpers(struct runner_step *step)
{
    unpause(step);
    enter(step, RUNNER_AWAITING_HELPERS, step->fsm->config->helper_timeout);
}

/* The watchdog outlives this node's attempt, since it watches the other nodes too. */
static void note_failure(struct runner_step *step)
{
    unpause(step);
    note_fault(step->fsm, FAULT_WORKER_FAILED);
    emit(step, ACTION_STOP_WATCHDOG, 0);
}

/* Killing a stuck worker early is only worth the risk if a restart is waiting for it. */
static void terminate_workers(struct runner_step *step)
{
    const struct runner_attempt_state *attempt = &step->fsm->attempt;
    signal_workers(step, SIGTERM, attempt->fault != FAULT_NONE && attempt->may_restart);
}

static void handle_failure(struct runner_step *step)
{
    note_failure(step);
    if (step->event.failure == FAILURE_OWN) {
        terminate_workers(step);
        return;
    }
    /* To see where the other workers are before they react. */
    emit(step, ACTION_SAMPLE_WORKERS, 0);
    if (step->fsm->state == RUNNER_RUNNING)
        enter(step, RUNNER_AWAITING_CAUSE, step->fsm->config->cause_timeout);
}

static void handle_local_failure(struct runner_step *step)
{
    emit(step, ACTION_REPORT_FAILURE, (int)step->event.failure);
    handle_failure(step);
}

static void stop_for_coordinator(struct runner_step *step)
{
    enum stop_cause cause = step->event.cause;
    bool has_fault = cause == STOP_AFTER_CRASH || cause == STOP_AFTER_HANG;
    if (has_fault)
        note_fault(step->fsm, cause == STOP_AFTER_HANG ? FAULT_HANG : FAULT_NODE_LOST);
    emit(step, ACTION_STOP_WATCHDOG, 0);
    if (runner_fsm_is_active(step->fsm) || step->event.ends_job)
        signal_workers(step, step->event.signal, has_fault);
}

static void note_save(struct runner_step *step)
{
    step->fsm->attempt.saving_at = step->event.save_is_done ? NEVER : step->now;
}

/* The grace time stands still while the servers' save makes progress. */
static void extend_grace(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    bool is_done = step->event.save_is_done;
    if (fsm->attempt.saving_at != NEVER)
        fsm->attempt.grace_end += step->now - fsm->attempt.saving_at;
    else if (is_done)
        return;
    note_save(step);
    fsm->deadline = clock_later(fsm->attempt.grace_end,
                                is_done ? step->now + EXIT_TIME_AFTER_SAVE : save_stalls_at(fsm));
}

static void end_attempt(struct runner_step *step, bool has_timed_out)
{
    enter(step, RUNNER_IDLE, NEVER);
    emit(step, ACTION_END_ATTEMPT, has_timed_out);
}

static void check_leftovers(struct runner_step *step)
{
    const struct runner_fsm *fsm = step->fsm;
    enum leftovers leftovers = step->event.leftovers;
    if (leftovers == LEFTOVERS_NONE)
        end_attempt(step, false);
    else if (runner_fsm_is_active(fsm) ||
             (fsm->state == RUNNER_STOPPING && leftovers == LEFTOVERS_RUNNING))
        enter(step, RUNNER_AWAITING_LEFTOVERS, LINGER_TIME);
}

static void begin_killing(struct runner_step *step)
{
    enter(step, RUNNER_KILLING, step->fsm->config->kill_timeout);
    emit(step, ACTION_LOG_KILL, 0);
    emit(step, ACTION_KILL, 0);
}

static void kill_on_request(struct runner_step *step)
{
    unpause(step);
    step->fsm->attempt.kill_requested = true;
    if (step->fsm->state != RUNNER_KILLING)
        begin_killing(step);
}

/* True if the state's deadline has come. Before that, the timer is for the message. */
static bool check_deadline(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    if (step->now >= fsm->deadline)
        return true;
    if (step->now >= fsm->log_wait_at) {
        fsm->log_wait_at = NEVER;
        emit(step, ACTION_LOG_WAIT, 0);
    }
    return false;
}

static void terminate_at_deadline(struct runner_step *step)
{
    if (check_deadline(step))
        terminate_workers(step);
}

static void clear_at_deadline(struct runner_step *step)
{
    if (!check_deadline(step))
        return;
    enter(step, RUNNER_ENDING_LEFTOVERS,
          clock_earlier(LEFTOVER_GRACE, step->fsm->config->shutdown_timeout));
    emit(step, ACTION_TERMINATE_LEFTOVERS, 0);
}

static void kill_at_deadline(struct runner_step *step)
{
    if (check_deadline(step))
        begin_killing(step);
}

/* Killing goes round after round, since what is killed may have forked meanwhile. */
static void kill_until_deadline(struct runner_step *step)
{
    if (check_deadline(step))
        end_attempt(step, true);
    else
        emit(step, ACTION_KILL, 0);
}

/* The first stop signal begins the grace time, and Ctrl-C after it kills. */
static void stop_for_user(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    int signal = step->event.signal;
    bool is_first = !fsm->stop_signal;
    if (is_first)
        fsm->stop_signal = signal;
    if (is_first && runner_fsm_is_active(fsm))
        emit(step, ACTION_LOG_GRACE_TIME, signal);
    unpause(step);
    if (fsm->is_suspended)
        fsm->resumed_at = step->now;
    fsm->is_suspended = fsm->attempt.kills_stuck = false;
    emit(step, ACTION_STOP_WATCHDOG, 0);
    if (is_first || signal != SIGINT) {
        emit(step, ACTION_LEAVE_JOB, signal);
        signal_workers(step, signal, false);
        return;
    }
    emit(step, ACTION_FORCE_LEAVE, 0);
    if (runner_fsm_has_attempt(fsm))
        kill_on_request(step);
}

/* The preflight and the watch for stuck workers have clocks of their own, which would run on. */
static void suspend(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    fsm->is_suspended = true;
    fsm->paused_at = clock_earlier(fsm->paused_at, step->now);
    fsm->attempt.kills_stuck = false;
    emit(step, ACTION_CANCEL_PREFLIGHT, 0);
    emit(step, ACTION_SUSPEND_WORKERS, true);
}

static void resume(struct runner_step *step)
{
    struct runner_fsm *fsm = step->fsm;
    unpause(step);
    fsm->is_suspended = fsm->attempt.kills_stuck = false;
    fsm->resumed_at = step->now;
    emit(step, ACTION_SUSPEND_WORKERS, false);
    if (fsm->state == RUNNER_PREFLIGHT)
        emit(step, ACTION_START_PREFLIGHT, 0);
}

/* Sets of states. */
#define IN(state) (1U << RUNNER_##state)
#define NO_ATTEMPT (IN(IDLE) | IN(PREFLIGHT) | IN(READY))
#define AWAITING (IN(AWAITING_HELPERS) | IN(AWAITING_CAUSE))
#define ACTIVE (IN(RUNNING) | AWAITING)
#define CLEANING_UP (IN(AWAITING_LEFTOVERS) | IN(ENDING_LEFTOVERS) | IN(KILLING))
#define ENDING (IN(STOPPING) | CLEANING_UP)
#define ATTEMPT (ACTIVE | ENDING)

static_assert((NO_ATTEMPT | ATTEMPT) == IN(STATE_COUNT) - 1, "a state is in no set");

/* For each event, the sets cover every state once. The unit test tries all pairs. */
static const struct {
    unsigned states;
    void (*handler)(struct runner_step *step);
} transitions[RUNNER_EVENT_COUNT][5] = {
    [RUNNER_EVENT_PREPARE] = {{NO_ATTEMPT, prepare}, {ATTEMPT, ignore}},
    [RUNNER_EVENT_PREFLIGHT_PASSED] = {{IN(PREFLIGHT), become_ready},
                                       {IN(IDLE) | IN(READY) | ATTEMPT, ignore}},
    [RUNNER_EVENT_START] = {{IN(READY), start}, {IN(IDLE) | IN(PREFLIGHT) | ATTEMPT, ignore}},
    /* The member holds these messages back until the attempt has ended. */
    [RUNNER_EVENT_CANCEL] = {{NO_ATTEMPT, cancel}, {ATTEMPT, ignore}},
    [RUNNER_EVENT_COMPLETION] = {{IN(RUNNING), report_completion},
                                 {NO_ATTEMPT | AWAITING | ENDING, ignore}},
    [RUNNER_EVENT_TRAINERS_DONE] = {{IN(RUNNING), await_helpers},
                                    {NO_ATTEMPT | AWAITING | ENDING, ignore}},
    /* How a worker takes our signal is no failure. */
    [RUNNER_EVENT_WORKER_FAILED] = {{ACTIVE, handle_local_failure}, {NO_ATTEMPT | ENDING, ignore}},
    [RUNNER_EVENT_REMOTE_FAILURE] = {{ACTIVE, handle_failure}, {NO_ATTEMPT | ENDING, note_failure}},
    [RUNNER_EVENT_STOP] = {{ATTEMPT, stop_for_coordinator}, {NO_ATTEMPT, cancel}},
    [RUNNER_EVENT_SAVE_PROGRESS] = {{ACTIVE, note_save},
                                    {IN(STOPPING), extend_grace},
                                    {NO_ATTEMPT | CLEANING_UP, ignore}},
    [RUNNER_EVENT_WORKERS_GONE] = {{ATTEMPT, check_leftovers}, {NO_ATTEMPT, ignore}},
    [RUNNER_EVENT_KILL] = {{ATTEMPT, kill_on_request}, {NO_ATTEMPT, ignore}},
    [RUNNER_EVENT_TIMER] = {{AWAITING, terminate_at_deadline},
                            {IN(AWAITING_LEFTOVERS), clear_at_deadline},
                            {IN(STOPPING) | IN(ENDING_LEFTOVERS), kill_at_deadline},
                            {IN(KILLING), kill_until_deadline},
                            {NO_ATTEMPT | IN(RUNNING), ignore}},
    [RUNNER_EVENT_SIGNAL] = {{NO_ATTEMPT | ATTEMPT, stop_for_user}},
    [RUNNER_EVENT_SUSPEND] = {{NO_ATTEMPT | ATTEMPT, suspend}},
    [RUNNER_EVENT_RESUME] = {{NO_ATTEMPT | ATTEMPT, resume}},
};

static void call_handler(struct runner_step *step)
{
    for (size_t i = 0; i < COUNT_OF(transitions[0]); i++) {
        if (transitions[step->event.kind][i].states & (1U << step->fsm->state)) {
            transitions[step->event.kind][i].handler(step);
            return;
        }
    }
    abort();
}

void runner_fsm_init(struct runner_fsm *fsm, const struct lifecycle_config *config)
{
    *fsm = (struct runner_fsm){.config = config,
                               .state = RUNNER_IDLE,
                               .deadline = NEVER,
                               .log_wait_at = NEVER,
                               .wake_at = NEVER,
                               .paused_at = NEVER,
                               .attempt.saving_at = NEVER};
}

struct runner_actions runner_fsm_step(struct runner_fsm *fsm, struct runner_event event, millis now)
{
    struct runner_step step = {.fsm = fsm, .event = event, .now = now};
    call_handler(&step);
    if (fsm->state == RUNNER_KILLING)
        fsm->wake_at = now;
    else if (fsm->paused_at != NEVER)
        fsm->wake_at = NEVER;
    else
        fsm->wake_at = clock_earlier(fsm->deadline, fsm->log_wait_at);
    return step.actions;
}
