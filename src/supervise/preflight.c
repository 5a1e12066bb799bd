#include "supervise/preflight.h"

#include "base/error.h"
#include "base/log.h"
#include "job/plan.h"
#include "supervise/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    LOG_WAIT_AFTER = 3000
};

void preflight_cancel(struct preflight *preflight)
{
    if (preflight->pid)
        kill(-preflight->pid, SIGKILL);
    preflight->pid = 0;
    preflight->step = PREFLIGHT_IDLE;
    file_waiter_cancel(&preflight->files);
    timer_set(preflight->timer, NEVER);
}

static void finish(struct preflight *preflight, const char *fault)
{
    preflight_cancel(preflight);
    preflight->on_done(preflight->context, fault);
}

static bool open_output(struct preflight *preflight)
{
    const struct supervisor_state *supervisor = preflight->supervisor;
    int ends[2];
    if (preflight->output)
        return true;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;
    preflight->output_fd = ends[1];
    preflight->output =
        stream_open(supervisor->loop, (struct stream_request){
                                          .plan = &(struct stream_plan){.shown = true},
                                          .channel = CHANNEL_STDERR,
                                          .display = supervisor->display,
                                          .fd = ends[0],
                                      });
    return true;
}

/* It gets the variables that all workers share, and writes to standard error. */
static bool run_command(struct preflight *preflight, const char *command)
{
    const struct supervisor_state *supervisor = preflight->supervisor;
    struct plan *plan = preflight->plan;
    struct env env = env_layer(&plan->arena, &supervisor->spec->inherited, &plan->variables);
    pid_t pid = -1;
    if (open_output(preflight))
        pid = spawn(&(struct spawn_request){
            .path = "/bin/sh",
            .argv = (const char *const[]){"sh", "-c", command, NULL},
            .envp = env.entries.items,
            .fds = {supervisor->dev_null, preflight->output_fd, preflight->output_fd},
            .open_files = supervisor->worker_file_limit,
        });
    if (pid < 0)
        log_warning("cannot run /bin/sh: %s", strerror(errno));
    preflight->pid = pid > 0 ? pid : 0;
    preflight->has_run_commands = true;
    return pid > 0;
}

static void run_hook(struct preflight *preflight)
{
    const char *hook = preflight->supervisor->spec->pre_hook;
    preflight->step = PREFLIGHT_HOOK;
    timer_set(preflight->timer, NEVER);
    if (!hook || !run_command(preflight, hook))
        finish(preflight, NULL);
}

static void run_check(struct preflight *preflight)
{
    const struct health_config *health = &preflight->supervisor->spec->health;
    preflight->step = PREFLIGHT_CHECK;
    preflight->deadline = clock_now() + health->check_timeout;
    timer_set(preflight->timer, clock_earlier(preflight->deadline, clock_now() + LOG_WAIT_AFTER));
    if (!health->check)
        run_hook(preflight);
    else if (!run_command(preflight, health->check))
        finish(preflight, "its health check could not be started");
}

static void on_timer(void *context)
{
    struct preflight *preflight = context;
    millis left = preflight->deadline - clock_now();
    struct error fault;
    if (left > 0) {
        if (left > LOG_WAIT_AFTER / 10)
            log_info("waiting %.0f s more for the health check (--health-check-timeout)",
                     clock_seconds(left));
        timer_set(preflight->timer, preflight->deadline);
        return;
    }
    error_set(&fault, ERROR_FAILED, "its health check took more than %g s (--health-check-timeout)",
              clock_seconds(preflight->supervisor->spec->health.check_timeout));
    finish(preflight, fault.message);
}

static void queue_file(void *queue, const char *path, const char *text, bool truncate, mode_t mode)
{
    if (text)
        file_queue_write_file(queue, path, text, truncate, mode);
    else
        file_queue_make_dir(queue, path);
}

static struct plan *remake_plan(struct preflight *preflight)
{
    const struct supervisor_state *supervisor = preflight->supervisor;
    plan_free(preflight->plan);
    preflight->plan = plan_make(supervisor->spec, supervisor->dirs, preflight->generation,
                                preflight->earlier_attempts == 0);
    preflight->plan->earlier_attempts = preflight->earlier_attempts;
    return preflight->plan;
}

/* Workers would block on a file in a hung directory, or fail on one that is missing. */
static void plan_without_files(struct preflight *preflight)
{
    struct plan *plan = remake_plan(preflight);
    plan->is_first = false; /* the warnings of a first start have been given */
    if (plan->spec->dialect->write_files)
        plan->spec->dialect->write_files(plan);
    plan->is_first = plan->earlier_attempts == 0;
    plan_move_error_files(plan);
}

static void on_files_written(void *context, bool is_done)
{
    struct preflight *preflight = context;
    if (!is_done ||
        file_queue_failures(preflight->supervisor->writes) != preflight->earlier_failures)
        plan_without_files(preflight);
    run_check(preflight);
}

static void write_files(struct preflight *preflight)
{
    struct file_queue *queue = preflight->supervisor->writes;
    struct plan *plan = remake_plan(preflight);
    plan->write = queue_file;
    plan->write_context = queue;
    preflight->step = PREFLIGHT_FILES;
    preflight->earlier_failures = file_queue_failures(queue);
    if (plan->spec->dialect->write_files)
        plan->spec->dialect->write_files(plan);
    file_queue_flush(queue, &preflight->files);
}

static void on_gpus_checked(void *context)
{
    struct preflight *preflight = context;
    if (preflight->step != PREFLIGHT_GPUS)
        return;
    const char *fault = gpu_watch_fault(preflight->gpus);
    if (fault)
        finish(preflight, fault);
    else
        write_files(preflight);
}

void preflight_begin(struct preflight *preflight, const struct generation *generation,
                     int64_t earlier_attempts, struct gpu_watch *gpus)
{
    if (preflight->step != PREFLIGHT_IDLE)
        return;
    preflight->generation = generation;
    preflight->earlier_attempts = earlier_attempts;
    preflight->gpus = gpus;
    preflight->step = PREFLIGHT_GPUS;
    if (gpus)
        gpu_watch_check(gpus, on_gpus_checked, preflight);
    else
        write_files(preflight);
}

struct plan *preflight_take_plan(struct preflight *preflight)
{
    struct plan *plan = preflight->plan;
    preflight->plan = NULL;
    return plan;
}

void preflight_reap(struct preflight *preflight)
{
    int wait_status = 0;
    struct error fault;
    if (!preflight->pid || waitpid(preflight->pid, &wait_status, WNOHANG) == 0)
        return;
    int status = exit_status_of_wait(wait_status);
    bool is_check = preflight->step == PREFLIGHT_CHECK;
    preflight->pid = 0;
    stream_drain(preflight->output);
    error_set(&fault, ERROR_FAILED, "its health check failed with status %d", status);
    if (status != 0 && !is_check) /* as in Paddle */
        log_warning("the pre-hook failed with status %d; the workers start all the same", status);
    if (is_check && status == 0)
        run_hook(preflight);
    else
        finish(preflight, is_check ? fault.message : NULL);
}

void preflight_init(struct preflight *preflight, const struct supervisor_state *supervisor,
                    preflight_callback *on_done, void *context)
{
    *preflight = (struct preflight){.supervisor = supervisor,
                                    .on_done = on_done,
                                    .context = context,
                                    .files = {.callback = on_files_written, .context = preflight},
                                    .timer = timer_new(supervisor->loop, on_timer, preflight)};
}

void preflight_close(struct preflight *preflight)
{
    file_waiter_cancel(&preflight->files);
    if (preflight->output) {
        close(preflight->output_fd);
        stream_close(preflight->output);
    }
    plan_free(preflight->plan);
    timer_free(preflight->timer);
}
