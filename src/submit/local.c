/* The local back end: one launcher on this machine. The job record's directory is the node's too,
 * and the agent is `longboat submit` itself, or for a detached job a child that outlives it. */
#include "base/address.h"
#include "base/files.h"
#include "base/text.h"
#include "submit/agent.h"
#include "submit/back_end.h"
#include "submit/node_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    QUERY_TIMEOUT = 30000,
    START_POLL_INTERVAL = 10,
    START_TIMEOUT = 3000, /* a `setup` that takes longer is not waited for */
};

static const char *output_path(const struct job_record *record)
{
    return arena_printf(record->arena, "%s/output", record->dir);
}

static bool copy_output(const struct job_record *record, int to)
{
    int fd = open(output_path(record), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    copy_bytes(fd, to);
    close(fd);
    return true;
}

static bool read_options(struct submission *submission, struct fields *section, struct error *error)
{
    (void)submission;
    if (section->map && section->map->count > 0)
        return value_fail(section->map->items[0], error,
                          "the local back end has no keys of its own");
    return true;
}

/* In the foreground the launcher shares our process group, and with it the terminal. A SIGINT does
 * not show whether it was sent to that group or to us alone, so an idle child in the group, the
 * probe, is asked whether it has had one too. */
struct foreground_agent {
    struct agent agent;
    int probe_fds[3];
};

/* Ctrl-Z is left to the terminal. */
static const int foreground_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, 0};

static int run_probe(void *unused)
{
    (void)unused;
    close(signals_block(foreground_signals));
    while (read(STDIN_FILENO, &(char){0}, 1) == 1)
        write_all(STDOUT_FILENO, &(char){(char)interrupts_take_sigint()}, 1);
    return 0;
}

/* A signal that the launcher has had would count twice, and two SIGINTs kill the workers. */
static void on_foreground_signal(void *context, const struct signalfd_siginfo *info)
{
    const struct foreground_agent *foreground = context;
    char reached_group = 0;
    if (info->ssi_signo == SIGINT) {
        interrupts_drop_repeats();
        if (write(foreground->probe_fds[STDIN_FILENO], "?", 1) != 1 ||
            read(foreground->probe_fds[STDOUT_FILENO], &reached_group, 1) != 1)
            reached_group = 0;
    }
    if (!reached_group && info->ssi_code != SI_KERNEL) /* the terminal's go to the group */
        agent_signal(&foreground->agent, (int)info->ssi_signo);
}

static int run_in_foreground(struct job_record *record)
{
    struct foreground_agent foreground = {.agent = {.arena = record->arena,
                                                    .job_dir = record->dir,
                                                    .records_status = true,
                                                    .signals = foreground_signals,
                                                    .context = &foreground,
                                                    .on_signal = on_foreground_signal}};
    struct subprocess_options options = {.function = run_probe,
                                         .pipes = SUBPROCESS_STDIN | SUBPROCESS_STDOUT,
                                         .ignores_terminal_signals = true};
    struct error error;
    pid_t probe = subprocess_spawn(&options, foreground.probe_fds, &error);
    int status = probe < 0 ? error_report(&error) : agent_supervise(&foreground.agent);
    if (probe > 0) {
        kill(probe, SIGKILL);
        subprocess_wait(probe);
        close(foreground.probe_fds[STDIN_FILENO]);
        close(foreground.probe_fds[STDOUT_FILENO]);
    }
    job_record_set_status(record, status);
    return status;
}

static int run_detached(void *context)
{
    struct job_record *record = context;
    int output = file_open_log(output_path(record), true, 0600);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    struct agent agent = {.arena = record->arena,
                          .job_dir = record->dir,
                          .new_session = true,
                          .records_status = true};
    int status = output < 0 ? STATUS_INTERNAL : agent_supervise(&agent);
    job_record_set_status(record, status);
    return status;
}

/* A command line that the launcher rejects is a failed submission, not a job. */
static bool start_detached(struct job_record *record, struct error *error)
{
    struct arena *arena = record->arena;
    struct subprocess_options options = {.function = run_detached,
                                         .argument = record,
                                         .new_session = true,
                                         .parent_death_signal = -1};
    pid_t agent = subprocess_spawn(&options, NULL, error);
    if (agent < 0)
        return false;
    struct subprocess_options query = {.argv = ARGV(own_program_path(arena), "logs", "-n0",
                                                    arena_printf(arena, "@%s", record->id)),
                                       .timeout = QUERY_TIMEOUT};
    int status = 0;
    for (millis deadline = clock_now() + START_TIMEOUT; clock_now() < deadline;) {
        bool has_ended = waitpid(agent, &status, WNOHANG) == agent;
        if (subprocess_check(arena, query, NULL, &(struct error){0}))
            break;
        if (has_ended && status != 0) {
            copy_output(record, STDERR_FILENO);
            return fail_with_status(error, exit_status_of_wait(status), "the job did not start");
        }
        poll(NULL, 0, START_POLL_INTERVAL);
    }
    return true;
}

static bool start(struct submission *submission, struct job_record *record, struct error *error)
{
    if (!node_dir_lock(record->arena, record->dir))
        return fail(error, ERROR_FAILED, "cannot lock %s: %s", record->dir, strerror(errno));
    record->location = json_pack("{so}", "host", json_text(host_name(record->arena)));
    if (!submission_write_job_files(submission, record->dir, error))
        return false;
    return submission->request->detached ? start_detached(record, error) : true;
}

static bool inspect(const struct job_record *record, struct submission_state *state,
                    struct error *error)
{
    struct arena *arena = record->arena;
    const char *host = json_get_text(record->location, "host");
    /* Another machine that shares the directory may not see the lock. */
    if (!text_equal(host, host_name(arena)) &&
        access(arena_printf(arena, "%s/" NODE_STATUS_FILE, record->dir), F_OK) < 0)
        return fail_invalid(error, "job %s was started on %s; run this there", record->id, host);
    struct launcher_status launcher = node_dir_status(arena, record->dir);
    *state = (struct submission_state){
        .stage = launcher.state == LAUNCHER_RUNNING ? SUBMISSION_RUNNING : SUBMISSION_ENDED,
        .status = launcher.status,
        .where = "this machine"};
    if (launcher.state == LAUNCHER_LOST) {
        state->status = STATUS_SIGNAL_BASE + SIGKILL;
        state->detail = "it was killed";
    }
    return true;
}

static bool remote_command(const struct job_record *record, const struct submission_state *state,
                           struct strlist *argv)
{
    (void)state;
    strlist_add(record->arena, argv, own_program_path(record->arena));
    return true;
}

static bool replay(const struct job_record *record, struct error *error)
{
    if (!copy_output(record, STDOUT_FILENO))
        return fail_invalid(error, "job %s has left no output here", record->id);
    return true;
}

static bool cancel(const struct job_record *record, bool now, struct error *error)
{
    if (!node_dir_signal(record->arena, record->dir, now ? SIGKILL : SIGTERM) &&
        node_dir_status(record->arena, record->dir).state == LAUNCHER_RUNNING)
        return fail(error, ERROR_FAILED, "job %s has no launcher yet; try again", record->id);
    return true;
}

const struct back_end local_back_end = {
    .name = "local",
    .is_one_node = true,
    .read_options = read_options,
    .start = start,
    .run_in_foreground = run_in_foreground,
    .inspect = inspect,
    .remote_command = remote_command,
    .replay = replay,
    .cancel = cancel,
};
