/* This machine as a back end: one launcher. While the job lasts, its launcher's parent holds a lock
 * in the receipt's directory, and at the end it leaves the status there. */
#include "base/address.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/back_end.h"
#include "submit/interrupts.h"
#include "submit/node.h"
#include "submit/papers.h"
#include "submit/tool.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    ASKING_TIMEOUT = 30000,
    START_CHECK_INTERVAL = 10,
    /* A set-up that takes longer is left to itself. */
    START_PATIENCE = 3000,
};

static const char *path_in(const struct job_record *job_record, const char *name)
{
    return arena_printf(job_record->arena, "%s/%s", job_record->dir, name);
}

static bool read_section(struct submission *submission, const struct value *section,
                         struct error *error)
{
    (void)submission;
    return !section || section->count == 0 ||
           value_refuse(section->items[0], error, "the local back end has no keys of its own");
}

static void describe(const struct submission *submission)
{
    (void)submission;
}

static pid_t start_launcher(const struct job_record *job_record, const sigset_t *mask)
{
    pid_t parent = getpid(), pid = fork();
    if (pid != 0)
        return pid;
    struct error error = {.kind = ERROR_FAILED};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, mask, NULL);
    if (getppid() == parent)
        node_become_launcher(job_record->arena, job_record->dir, (struct node_assignment){0},
                             &error);
    _exit(error_report(&error));
}

/* The launcher shares our process group, and with it the terminal. A SIGINT does not tell whether
 * it was sent to that group or to us alone, so an idle child in the group is asked whether it has
 * had one too. Returns the socket to ask it on, or -1. */
static int start_group_probe(pid_t *pid)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    *pid = fork();
    if (*pid == 0) {
        close(ends[0]);
        while (read(ends[1], &(char){0}, 1) == 1)
            send(ends[1], &(char){(char)interrupts_take_sigint()}, 1, MSG_NOSIGNAL);
        _exit(0);
    }
    close(ends[1]);
    return ends[0];
}

/* To pass such a signal on would make it count twice, and two SIGINTs kill the workers. */
static bool has_reached_launcher(const siginfo_t *info, int probe)
{
    char has_reached_group = 0;
    if (info->si_signo == SIGINT) {
        interrupts_drop_repeats();
        if (send(probe, "?", 1, MSG_NOSIGNAL) == 1)
            recv(probe, &has_reached_group, 1, 0);
    }
    return has_reached_group || info->si_code == SI_KERNEL; /* the terminal's */
}

static int await_launcher(pid_t pid, const sigset_t *awaited)
{
    pid_t probe_pid = -1;
    int status, probe = start_group_probe(&probe_pid);
    for (siginfo_t info; waitpid(pid, &status, WNOHANG) == 0;)
        if (sigwaitinfo(awaited, &info) > 0 && info.si_signo != SIGCHLD &&
            !has_reached_launcher(&info, probe))
            kill(pid, info.si_signo);
    if (probe >= 0)
        close(probe);
    if (probe_pid > 0)
        waitpid(probe_pid, NULL, 0);
    return exit_status_of_wait(status);
}

static int keep_launcher(struct job_record *job_record)
{
    static const int passed_on[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    sigset_t awaited, before;
    sigemptyset(&awaited);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&awaited, passed_on[i]);
    sigprocmask(SIG_BLOCK, &awaited, &before);
    pid_t pid = start_launcher(job_record, &before);
    if (pid < 0)
        log_error("cannot start the launcher: %s", strerror(errno));
    else
        file_write(path_in(job_record, "pid"), arena_printf(job_record->arena, "%d", pid), true,
                   0600);
    int status = pid < 0 ? STATUS_INTERNAL : await_launcher(pid, &awaited);
    sigprocmask(SIG_SETMASK, &before, NULL);
    papers_shred(job_record->arena, job_record->dir);
    unlink(path_in(job_record, "pid"));
    file_write(path_in(job_record, "status"), arena_printf(job_record->arena, "%d", status), true,
               0600);
    job_record_note_end(job_record, status);
    return status;
}

static void leave_the_terminal(int output)
{
    setsid();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
}

static bool reach(const struct job_record *job_record, const struct submission_state *progress,
                  const struct strlist *words, struct strlist *command)
{
    (void)progress;
    strlist_add(job_record->arena, command, own_program_path(job_record->arena));
    for (int i = 0; i < words->count; i++)
        strlist_add(job_record->arena, command, words->items[i]);
    return true;
}

static bool has_launcher(const struct job_record *job_record)
{
    const char *const words[] = {own_program_path(job_record->arena), "logs", "-n0",
                                 arena_printf(job_record->arena, "@%s", job_record->id), NULL};
    return tool_succeeds(job_record->arena, (struct tool_call){words, .timeout = ASKING_TIMEOUT},
                         &(struct tool_result){0}, &(struct error){0});
}

static bool show_output(const struct job_record *job_record, int to)
{
    int fd = open(path_in(job_record, "output"), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    copy_bytes(fd, to);
    close(fd);
    return true;
}

/* A line that the launcher refuses is a failed submission, not a job. */
static bool await_start(struct job_record *job_record, pid_t keeper, struct error *error)
{
    int status = 0;
    for (millis until = clock_now() + START_PATIENCE; clock_now() < until;) {
        bool has_ended = waitpid(keeper, &status, WNOHANG) == keeper;
        if (has_launcher(job_record))
            break;
        if (has_ended && status != 0) {
            show_output(job_record, STDERR_FILENO);
            return fail_with_status(error, exit_status_of_wait(status), "the job did not start");
        }
        poll(NULL, 0, START_CHECK_INTERVAL);
    }
    return true;
}

static bool start_detached(struct job_record *job_record, struct error *error)
{
    int output = file_open_log(path_in(job_record, "output"), true, 0600);
    pid_t keeper = output < 0 ? -1 : fork();
    if (keeper == 0) {
        leave_the_terminal(output);
        int status = keep_launcher(job_record);
        kill(0, SIGTERM); /* what a set-up was running when it was stopped; we hold it back */
        _exit(status);
    }
    int reason = errno;
    if (output >= 0)
        close(output);
    if (keeper < 0)
        return fail(error, ERROR_FAILED, "cannot start the job: %s", strerror(reason));
    return await_start(job_record, keeper, error);
}

static bool start(struct submission *submission, struct job_record *job_record, struct error *error)
{
    if (!papers_lock(job_record->arena, job_record->dir))
        return fail(error, ERROR_FAILED, "cannot lock %s: %s", job_record->dir, strerror(errno));
    json_object_set_new(job_record->place, "host", json_text(host_name(job_record->arena)));
    return papers_write(submission, job_record->dir, error) &&
           (!submission->request->detached || start_detached(job_record, error));
}

static int follow(struct submission *submission, struct job_record *job_record)
{
    (void)submission;
    return keep_launcher(job_record);
}

static bool inspect(const struct job_record *job_record, struct submission_state *progress,
                    struct error *error)
{
    const char *host = json_get_text(job_record->place, "host");
    bool is_running = papers_are_locked(job_record->arena, job_record->dir);
    const char *text = file_read(job_record->arena, path_in(job_record, "status"), BUFSIZ);
    *progress = (struct submission_state){SUBMISSION_ENDED, .where = "this machine"};
    if (text && text_to_int(text, 0, INT_MAX, &progress->status))
        return true;
    if (!text_equal(host, host_name(job_record->arena)))
        return fail_invalid(error, "job %s was started on %s; run this there", job_record->id,
                            host);
    if (!is_running)
        papers_shred(job_record->arena, job_record->dir);
    progress->stage = is_running ? SUBMISSION_RUNNING : SUBMISSION_ENDED;
    progress->status = STATUS_SIGNAL_BASE + SIGKILL;
    progress->detail = is_running ? NULL : "it was killed";
    return true;
}

static bool replay(const struct job_record *job_record, struct error *error)
{
    return show_output(job_record, STDOUT_FILENO) ||
           fail_invalid(error, "job %s has left no output here", job_record->id);
}

static bool cancel(const struct job_record *job_record, bool now, struct error *error)
{
    const char *text = file_read(job_record->arena, path_in(job_record, "pid"), BUFSIZ);
    int pid;
    if (!text || !text_to_int(text, 2, INT_MAX, &pid))
        return fail(error, ERROR_FAILED, "job %s has no launcher yet; try again", job_record->id);
    /* Its parent keeps the number from being used again until it lets go of the lock. */
    if (papers_are_locked(job_record->arena, job_record->dir))
        kill(pid, now ? SIGKILL : SIGTERM);
    return true;
}

const struct back_end local_back_end = {
    .name = "local",
    .is_one_node = true,
    .read = read_section,
    .describe = describe,
    .start = start,
    .follow = follow,
    .inspect = inspect,
    .reach = reach,
    .replay = replay,
    .cancel = cancel,
};
