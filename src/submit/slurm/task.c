#include "submit/slurm/inside.h"

#include "base/files.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/slurm.h"
#include "submit/launcher_argv.h"
#include "submit/node.h"
#include "submit/slurm/queue.h"
#include "submit/slurm/roll.h"
#include "submit/slurm/shield.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    ORDER_CHECK_INTERVAL = 200,
    KILLING_TIME = 3000,
    /* The batch process gets to mark a node as silent before that node suspects it. */
    PULSES_OF_DOUBT = PULSES_OF_PATIENCE + 4,
};

struct task {
    struct locker locker;
    struct node_job job;
    int index, nodes;
    const char *name;
    struct shield launcher;
    int signals;

    int missed; /* pulses */
    bool is_stopping, was_signalled, was_interrupted;
    millis kill_at; /* 0 until that is ordered */
    bool is_done;
};

static bool divert_console(const struct task *task, struct error *error)
{
    int restarts = queue_own_restarts();
    file_write(locker_node_file(task->locker, restarts, task->index, "name"), task->name, true,
               0600);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        const char *path = locker_node_file(task->locker, restarts, task->index,
                                            fd == STDOUT_FILENO ? "out" : "err");
        int file = file_open_log(path, false, 0600);
        if (file < 0 || dup2(file, fd) < 0)
            return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
    }
    return true;
}

/* Slurm goes to /tmp where the directory is missing. */
static bool enter_submit_dir(const struct task *task, struct error *error)
{
    const char *dir = getenv("SLURM_SUBMIT_DIR"), *own = task->job.directory;
    if (!dir || (own && (*own == '/' || *own == '~')) || chdir(dir) == 0)
        return true;
    return fail_invalid(
        error,
        "%s cannot enter %s: %s; submit from a directory that all nodes share, or name one "
        "as the backend file's directory",
        task->name, dir, strerror(errno));
}

static bool find_seat(const struct task *task, struct node_assignment *seat, struct error *error)
{
    struct env env = env_from(task->locker.arena, environ);
    const char *text = option(line_of_job(env.arena, &task->job), "port-range")->text;
    struct port_range ports;
    struct endpoint first;
    bool is_confined = text && range_parse(text, strchr(text, ':') ? ':' : '-', 1, MAX_PORT,
                                           &ports.low, &ports.high);
    *seat = (struct node_assignment){.index = task->index, .most_nodes = task->nodes};
    if (task->job.uses_etcd || task->job.lists_nodes)
        return true;
    if (!slurm_find_coordinator(&env, task->index == 0, is_confined ? &ports : NULL, &first, error))
        return false;
    seat->master = endpoint_format(task->locker.arena, first.host, first.port);
    return true;
}

static int become_launcher(void *context)
{
    const struct task *task = context;
    struct node_assignment seat;
    struct error error;
    if (divert_console(task, &error) && enter_submit_dir(task, &error) &&
        find_seat(task, &seat, &error))
        node_become_launcher(task->locker.arena, task->locker.path, seat, &error);
    return error_report(&error);
}

static void report(const struct task *task, const char *news)
{
    dprintf(STDOUT_FILENO, "lb %d %s %s\n", task->index, task->name, news);
}

static void stop_launcher(struct task *task)
{
    if (!task->is_stopping)
        shield_signal(&task->launcher, SIGTERM);
    task->is_stopping = true;
}

/* A launcher that is stopping takes SIGINT as the order to kill its workers, and records its end.
 */
static void kill_launcher(struct task *task)
{
    if (!task->kill_at)
        task->kill_at = clock_now() + KILLING_TIME;
    shield_signal(&task->launcher, clock_now() < task->kill_at ? SIGINT : SIGKILL);
}

static void take_signal(struct task *task, int signal)
{
    /* `scancel --full` also interrupts the batch process, whose order to stop may be here first.
     * A launcher that is stopping would take the same SIGINT as the order to kill. */
    bool is_repeat = signal == SIGINT && task->is_stopping && !task->was_interrupted;
    task->was_signalled |= signal == SIGTERM;
    task->was_interrupted |= signal == SIGINT;
    if (signal == SIGTERM)
        stop_launcher(task);
    else if (!is_repeat)
        shield_signal(&task->launcher, signal);
}

static void take_pulses(struct task *task, struct pollfd *input)
{
    char bytes[BUFSIZ];
    ssize_t length = read(input->fd, bytes, sizeof bytes);
    if (length <= 0) {
        input->fd = -1;
        return;
    }
    task->missed = 0;
    task->is_done |= task->launcher.fd < 0;
    if (memchr(bytes, PULSE_OF_STOP, (size_t)length))
        stop_launcher(task);
}

/* A signal may end the setup or the launcher before either is ready for it. */
static void report_end(struct task *task)
{
    int wait_status = shield_wait(&task->launcher);
    bool is_stopped = task->is_stopping && wait_status != 0;
    int status = is_stopped ? STATUS_SIGNAL_BASE + SIGTERM : WEXITSTATUS(wait_status);
    report(task, is_stopped || WIFEXITED(wait_status)
                     ? arena_printf(task->locker.arena, "ended %d", status)
                     : "killed");
}

static void give_job_back(const struct task *task, const struct ticket *ticket,
                          const struct sighting *sighting)
{
    struct locker locker = task->locker;
    const char *words =
        arena_printf(locker.arena, "node 0 (%s) was lost, and the batch script with it",
                     slurm_first_node(locker.arena, getenv("SLURM_JOB_NODELIST")));
    struct error error;
    /* What is said here would have to go through that node. */
    file_write(locker_node_file(locker, queue_own_restarts(), task->index, "err"),
               arena_printf(locker.arena, "longboat: %s\n", words), false, 0600);
    if (sighting->may_requeue)
        queue_requeue(locker.arena, ticket, &error);
    else if (queue_cancel(locker.arena, ticket, &error))
        locker_note_outcome(locker, (struct outcome_note){STATUS_INTERNAL, words});
}

/* Slurm takes minutes to miss the batch script's node, and may leave an elastic job to run on
 * without it until the time limit. */
static void act_on_silence(struct task *task)
{
    struct locker locker = task->locker;
    struct ticket ticket = ticket_of_own_job(task->job.id);
    struct sighting sighting;
    int restarts = queue_own_restarts();
    task->missed = 0;
    task->is_done |= task->launcher.fd < 0;
    if (!queue_look(locker.arena, &ticket, &sighting, &(struct error){0}))
        return;
    if (sighting.restarts != restarts || !sighting.is_known)
        stop_launcher(task);
    else if (sighting_is(&sighting, "RUNNING") &&
             access(locker_node_file(locker, restarts, task->index, "silent"), F_OK) < 0)
        give_job_back(task, &ticket, &sighting);
}

/* Nodes take turns, in groups that double, so that the controller is not asked by all at once. */
static void keep_time(struct task *task)
{
    int turn = 0;
    for (int rest = task->index; rest > 1; rest /= 2)
        turn++;
    if (task->launcher.fd >= 0)
        report(task, "alive");
    if (++task->missed > PULSES_OF_DOUBT + turn)
        act_on_silence(task);
}

/* It stays until a pulse shows that the batch process has outlived the launcher. */
static void keep_launcher(struct task *task)
{
    struct pollfd watches[] = {
        {STDIN_FILENO, POLLIN, 0}, {task->signals, POLLIN, 0}, {task->launcher.fd, POLLIN, 0}};
    millis interval = inside_pulse_interval(task->locker.arena, &task->job), due = 0;
    while (!task->is_done && !(task->was_signalled && task->launcher.fd < 0)) {
        if (clock_now() >= due) {
            keep_time(task);
            due = clock_now() + interval;
        }
        millis wait = task->is_stopping ? ORDER_CHECK_INTERVAL : clock_later(due - clock_now(), 0);
        watches[2].fd = task->launcher.fd;
        if (poll(watches, COUNT_OF(watches), (int)wait) < 0)
            continue;
        if (watches[0].revents)
            take_pulses(task, &watches[0]);
        for (int signal; (signal = inside_take_signal(task->signals));)
            take_signal(task, signal);
        if (watches[2].revents)
            report_end(task);
        else if (task->is_stopping && locker_order(task->locker) == ORDER_KILL)
            kill_launcher(task);
    }
}

static bool begin(struct task *task, bool is_shielded, struct error *error)
{
    static const int signals[] = {SIGTERM, SIGINT,  SIGHUP,  SIGQUIT, SIGUSR1, SIGUSR2,
                                  SIGTSTP, SIGCONT, SIGALRM, SIGXCPU, 0};
    struct env env = env_from(task->locker.arena, environ);
    task->name = text_as_file_name(env.arena, env_get_or(&env, "SLURMD_NODENAME", "unnamed"));
    if (!text_to_int(env_get_or(&env, "SLURM_STEP_NUM_NODES", ""), 1, MAX_NODES, &task->nodes) ||
        !text_to_int(env_get_or(&env, "SLURM_NODEID", ""), 0, task->nodes - 1, &task->index))
        return fail_invalid(error, "this is for the batch script of 'longboat submit' to run");
    task->signals = inside_hold_signals(signals);
    if (node_job_read(env.arena, task->locker.path, &task->job, error) &&
        (shield_start(&task->launcher, is_shielded, become_launcher, task) ||
         fail(error, ERROR_FAILED, "cannot start the launcher: %s", strerror(errno))))
        return true;
    report(task, arena_printf(env.arena, "ended %d", error_exit_status(error)));
    return false;
}

/* The batch process has the launcher's status, of which srun would only complain again. */
int task_run(struct locker locker, bool is_shielded)
{
    struct task task = {.locker = locker};
    struct error error;
    is_shielded &= !getenv(UNSHIELDED_VARIABLE);
    unsetenv(UNSHIELDED_VARIABLE);
    if (!begin(&task, is_shielded, &error))
        return error_report(&error);
    keep_launcher(&task);
    return 0;
}
