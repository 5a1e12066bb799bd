#include "submit/ssh/host/ward.h"

#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void become(const struct ward *ward, const struct strlist *words, const struct env *env,
                   const char *dir)
{
    setsid();
    setrlimit(RLIMIT_NOFILE, &ward->open_files);
    sigprocmask(SIG_SETMASK, &ward->mask, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (!dir || chdir(dir) == 0)
        execve(words->items[0], (char *const *)words->items, (char *const *)env->entries.items);
    log_error("cannot run %s: %s", words->items[0], strerror(errno));
}

bool ward_start(struct ward *ward, const struct strlist *words, const struct env *env,
                const char *dir, struct error *error)
{
    int output[2], errors[2];
    pid_t steward = getpid();
    pid_t pid = pipe2(output, O_CLOEXEC) < 0 || pipe2(errors, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid < 0)
        return fail(error, ERROR_FAILED, "cannot start a process: %s", strerror(errno));
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() == steward && dup2(output[1], STDOUT_FILENO) >= 0 &&
            dup2(errors[1], STDERR_FILENO) >= 0)
            become(ward, words, env, dir);
        _exit(STATUS_INTERNAL);
    }
    close(output[1]);
    close(errors[1]);
    ward->pid = pid;
    ward->streams[0] = output[0];
    ward->streams[1] = errors[0];
    for (int i = 0; i < WARD_STREAMS; i++)
        fcntl(ward->streams[i], F_SETFL, O_NONBLOCK);
    return true;
}

/* The group has what the job's `setup` is running. Just after the fork there is none yet. */
void ward_signal(const struct ward *ward, int number)
{
    if (ward->pid > 0 && kill(-ward->pid, number) < 0)
        kill(ward->pid, number);
}

bool ward_reap(struct ward *ward)
{
    siginfo_t info = {0};
    if (ward->pid <= 0 || waitid(P_PID, (id_t)ward->pid, &info, WEXITED | WNOHANG | WNOWAIT) < 0 ||
        !info.si_pid)
        return false;
    /* Until it is reaped, no other group can have its number. */
    kill(-ward->pid, SIGKILL);
    waitpid(ward->pid, NULL, 0);
    ward->pid = 0;
    ward->status = info.si_status + (info.si_code == CLD_EXITED ? 0 : STATUS_SIGNAL_BASE);
    return true;
}
