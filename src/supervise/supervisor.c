#include "supervise/supervisor.h"

#include "base/say.h"
#include "observe/gpu_log.h"
#include "supervise/failure/inquest.h"
#include "supervise/narration.h"
#include "supervise/proctree.h"
#include "supervise/reaping.h"
#include "supervise/stopping.h"

#include <errno.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

struct supervisor {
    const struct job_spec *spec;
    const struct guardian_link *link;
    uv_loop_t loop;
    uv_poll_t link_poll;
    uv_poll_t signal_poll;
    uv_timer_t timer;
    int signal_fd;

    struct job_folders folders;
    struct display display;
    struct event_log events;
    struct attempt_context context;
    struct lifecycle lifecycle;
    struct attempt attempt;

    int last_store_port;
    bool cause_is_known;
    bool abandoned;
    bool out_of_patience; /* the user will not wait for the console */
    struct error error;   /* why an attempt could not be started or cleared */
};

static void obey(struct supervisor *supervisor, struct orders orders);

static struct orders consult(struct supervisor *supervisor, enum input_kind kind, int value)
{
    return lifecycle_step(&supervisor->lifecycle, (struct input){kind, value}, clock_now());
}

static struct orders start_attempt(struct supervisor *supervisor)
{
    struct attempt *attempt = &supervisor->attempt;
    supervisor->cause_is_known = false;
    if (!attempt_start(attempt, &supervisor->context, supervisor->lifecycle.restarts,
                       supervisor->last_store_port, &supervisor->error))
        return consult(supervisor, INPUT_START_FAILED, supervisor->error.status);
    supervisor->last_store_port = attempt->generation.store_port;
    return (struct orders){0};
}

static void signal_workers(struct supervisor *supervisor, int signal)
{
    /* With the cause known there is nothing to look for, and no time to lose. */
    if (!supervisor->cause_is_known)
        inquest_examine_running(&supervisor->attempt);
    stopping_request(&supervisor->attempt, signal);
    narrate_signal_sent(&supervisor->attempt, signal);
}

static struct orders survey_remains(struct supervisor *supervisor)
{
    struct attempt *attempt = &supervisor->attempt;
    if (attempt->exited < attempt->started)
        return attempt_trainers_succeeded(attempt) ? consult(supervisor, INPUT_TRAINERS_DONE, 0)
                                                   : (struct orders){0};
    return consult(supervisor, INPUT_REMAINS, (int)stopping_remains(attempt));
}

static struct orders kill_remains(struct supervisor *supervisor)
{
    narrate_kill(&supervisor->attempt, &supervisor->lifecycle);
    stopping_kill(&supervisor->attempt);
    return survey_remains(supervisor);
}

static struct orders judge_attempt(struct supervisor *supervisor)
{
    struct attempt *attempt = &supervisor->attempt;
    if (proctree_has_children())
        error_set(
            &supervisor->error, STATUS_INTERNAL,
            "%s outlasted SIGKILL and may still hold a GPU; check this node before using it again",
            stopping_describe_survivors(attempt));
    struct verdict verdict = verdict_reach(attempt->ends, attempt->started);
    struct orders orders = consult(supervisor, INPUT_VERDICT, verdict.status);
    json_t *failure = narrate_findings(attempt, &verdict, &supervisor->lifecycle);
    attempt_close(attempt);
    narrate_failure(&supervisor->context, failure);
    return orders;
}

static void on_timer(uv_timer_t *timer)
{
    obey(timer->data, consult(timer->data, INPUT_TIME, 0));
}

static void schedule(struct supervisor *supervisor)
{
    const struct lifecycle *lifecycle = &supervisor->lifecycle;
    millis delay = lifecycle->wake_at - clock_now();
    uv_timer_stop(&supervisor->timer);
    uv_update_time(&supervisor->loop);
    if (lifecycle->phase == PHASE_DONE)
        uv_stop(&supervisor->loop);
    else if (lifecycle->wake_at != NEVER) /* never at once, so that signals get their turn */
        uv_timer_start(&supervisor->timer, on_timer, delay > 1 ? (uint64_t)delay : 1, 0);
}

static void obey(struct supervisor *supervisor, struct orders orders)
{
    for (bool more = true; more;) {
        if (orders.signal_workers)
            signal_workers(supervisor, orders.signal_workers);
        if (orders.signal_strays)
            proctree_signal(SIGTERM);
        if (orders.explain)
            narrate_wait(&supervisor->attempt, &supervisor->lifecycle);
        if (orders.kill)
            orders = kill_remains(supervisor);
        else if (orders.judge)
            orders = judge_attempt(supervisor);
        else if (orders.start)
            orders = start_attempt(supervisor);
        else
            more = false;
    }
    schedule(supervisor);
}

static void on_children(struct supervisor *supervisor)
{
    enum casualties casualties = reap_children(&supervisor->attempt);
    supervisor->cause_is_known |= casualties == CASUALTIES_CAUSE;
    if (casualties != CASUALTIES_NONE)
        obey(supervisor,
             consult(supervisor, casualties == CASUALTIES_CAUSE ? INPUT_FAILURE : INPUT_VICTIM, 0));
    obey(supervisor, survey_remains(supervisor));
}

static void on_stop_signal(struct supervisor *supervisor, int signal)
{
    supervisor->out_of_patience |= signal == SIGINT && supervisor->lifecycle.stop_signal;
    narrate_signal_received(&supervisor->context, &supervisor->lifecycle, signal);
    obey(supervisor, consult(supervisor, INPUT_SIGNAL, signal));
}

/* The kernel drops SIGTSTP for a group that no shell controls, as a worker's is. */
static void set_suspended(struct supervisor *supervisor, bool suspended)
{
    proctree_signal(suspended ? SIGSTOP : SIGCONT);
    obey(supervisor, consult(supervisor, suspended ? INPUT_SUSPEND : INPUT_RESUME, 0));
}

static void pass_on(const struct attempt *attempt, int signal)
{
    if (signal == SIGWINCH)
        attempt_resize_terminals(attempt);
    stopping_notify(attempt, signal);
}

static void on_relayed_signal(struct supervisor *supervisor, int signal)
{
    if (sigismember(&supervisor->link->stopping, signal))
        on_stop_signal(supervisor, signal);
    else if (signal == SIGTSTP || signal == SIGCONT)
        set_suspended(supervisor, signal == SIGTSTP);
    else
        pass_on(&supervisor->attempt, signal);
}

/* Returns a signal, 0 if none is waiting, or -1 if the guardian is gone. */
static int read_link(struct supervisor *supervisor)
{
    unsigned char signal;
    ssize_t length = read(supervisor->link->fd, &signal, 1);
    supervisor->abandoned |= length == 0;
    return length > 0 ? signal : length == 0 ? -1 : 0;
}

static void on_link(uv_poll_t *poll, int status, int events)
{
    (void)status, (void)events;
    struct supervisor *supervisor = poll->data;
    int signal = read_link(supervisor);
    if (signal > 0)
        on_relayed_signal(supervisor, signal);
    if (signal < 0) {
        uv_poll_stop(poll);
        obey(supervisor, consult(supervisor, INPUT_ABANDONED, 0));
    }
}

/* A scheduler may signal every process of a job. A signal that must not count twice goes round by
 * the guardian, where it merges with the guardian's own copy. */
static void on_direct_signal(struct supervisor *supervisor, int signal)
{
    if (signal != SIGINT && sigismember(&supervisor->link->stopping, signal))
        on_stop_signal(supervisor, signal);
    else if (getppid() == supervisor->link->guardian)
        kill(supervisor->link->guardian, signal);
}

static void on_signal_fd(uv_poll_t *poll, int status, int events)
{
    (void)status, (void)events;
    struct supervisor *supervisor = poll->data;
    struct signalfd_siginfo info;
    if (read(supervisor->signal_fd, &info, sizeof info) != sizeof info)
        return;
    if (info.ssi_signo == SIGCHLD)
        on_children(supervisor);
    else
        on_direct_signal(supervisor, (int)info.ssi_signo);
}

static void watch(struct supervisor *supervisor, uv_poll_t *poll, int fd, uv_poll_cb callback)
{
    uv_poll_init(&supervisor->loop, poll, fd);
    poll->data = supervisor;
    uv_poll_start(poll, UV_READABLE, callback);
}

static bool open_loop(struct supervisor *supervisor, struct error *error)
{
    supervisor->signal_fd = signalfd(-1, &supervisor->link->awaited, SFD_CLOEXEC);
    int result = supervisor->signal_fd < 0 ? -errno : uv_loop_init(&supervisor->loop);
    if (result < 0)
        return fail(error, STATUS_INTERNAL, "cannot set up an event loop: %s", strerror(-result));
    watch(supervisor, &supervisor->link_poll, supervisor->link->fd, on_link);
    watch(supervisor, &supervisor->signal_poll, supervisor->signal_fd, on_signal_fd);
    uv_timer_init(&supervisor->loop, &supervisor->timer);
    supervisor->timer.data = supervisor;
    return true;
}

static void close_loop(struct supervisor *supervisor)
{
    uv_close((uv_handle_t *)&supervisor->link_poll, NULL);
    uv_close((uv_handle_t *)&supervisor->signal_poll, NULL);
    uv_close((uv_handle_t *)&supervisor->timer, NULL);
    uv_run(&supervisor->loop, UV_RUN_DEFAULT);
    uv_loop_close(&supervisor->loop);
    close(supervisor->signal_fd);
}

/* Returns the limit as it was. */
static struct rlimit raise_file_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return limit;
}

static bool stop_waiting_for_console(void *context)
{
    struct supervisor *supervisor = context;
    int signal = read_link(supervisor);
    supervisor->out_of_patience |= signal > 0 && sigismember(&supervisor->link->stopping, signal);
    return supervisor->out_of_patience || supervisor->abandoned;
}

static void run_job(struct supervisor *supervisor)
{
    const struct job_spec *spec = supervisor->spec;
    supervisor->context = (struct attempt_context){
        .spec = spec,
        .folders = &supervisor->folders,
        .loop = &supervisor->loop,
        .display = &supervisor->display,
        .events = &supervisor->events,
        .worker_file_limit = raise_file_limit(),
    };
    display_open(&supervisor->display, &supervisor->loop, supervisor->folders.own);
    events_open(&supervisor->events, supervisor->folders.own, spec->console.show_events);
    narrate_job_start(&supervisor->context, supervisor->link->guardian);
    obey(supervisor, lifecycle_begin(&supervisor->lifecycle, &spec->lifecycle, clock_now()));
    struct gpu_log *gpu_log = gpu_log_start(spec, supervisor->folders.logs);
    folders_prune(&supervisor->folders);
    uv_run(&supervisor->loop, UV_RUN_DEFAULT);
    gpu_log_stop(gpu_log);
    narrate_job_end(&supervisor->context, &supervisor->lifecycle, &supervisor->error);
    events_close(&supervisor->events);
    display_close(&supervisor->display, &spec->console, stop_waiting_for_console, supervisor);
}

int supervisor_run(const struct job_spec *spec, const struct guardian_link *link)
{
    struct supervisor supervisor = {.spec = spec, .link = link};
    if (!open_loop(&supervisor, &supervisor.error))
        return error_report(&supervisor.error);
    bool opened = folders_open(&supervisor.folders, spec, &supervisor.error);
    if (opened)
        run_job(&supervisor);
    folders_close(&supervisor.folders, spec);
    close_loop(&supervisor);
    return opened ? supervisor.lifecycle.status : error_report(&supervisor.error);
}
