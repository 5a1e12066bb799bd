#include "submit/kubernetes/pod.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/encryption.h"
#include "submit/node.h"
#include "submit/tool.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static bool write_paper(struct arena *arena, const char *name, const char *text,
                        struct error *error)
{
    const char *path = arena_printf(arena, POD_PAPERS "/%s", name);
    return file_write(path, text, true, 0600) ||
           fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
}

static bool decrypt_paper(struct arena *arena, const char *name, const char *token,
                          struct error *error)
{
    const char *path = arena_printf(arena, POD_ENCRYPTED_PAPERS "/%s", name);
    struct buffer bytes = {0};
    bool ok = bundle_append_file(&bytes, path, error);
    if (ok && !decrypt_with_token(&bytes, token))
        ok = fail_invalid(error, "cannot decrypt %s; does a patch set " POD_TOKEN_VARIABLE "?",
                          path);
    const char *text = buffer_finish(&bytes, arena);
    return ok && write_paper(arena, name, text, error);
}

/* The copies are for the job's user alone. */
static bool decrypt_papers(struct arena *arena, const char *token, struct error *error)
{
    if (!write_paper(arena, TOKEN_FILE, token, error) ||
        !decrypt_paper(arena, JOB_FILE, token, error))
        return false;
    return access(POD_ENCRYPTED_PAPERS "/" CONFIG_FILE, F_OK) < 0 ||
           decrypt_paper(arena, CONFIG_FILE, token, error);
}

static bool enter_working_dir(struct arena *arena, const char *token, struct error *error)
{
    struct node_job job;
    if ((token && !decrypt_papers(arena, token, error)) ||
        !node_job_read(arena, POD_PAPERS, &job, error))
        return false;
    if (!dir_make(POD_WORK, 0700) || chdir(POD_WORK) < 0)
        return fail(error, ERROR_FAILED, "cannot work in " POD_WORK ": %s", strerror(errno));
    setenv("PWD", POD_WORK, 1);
    const char *dir = job.directory ? node_with_home(arena, job.directory) : ".";
    /* That a directory is missing is for the launcher's start to say. */
    return access(dir, F_OK) < 0 || bundle_unpack(POD_BUNDLE, token, dir, error);
}

static pid_t start_launcher(struct arena *arena, struct node_assignment seat, const char *token,
                            const sigset_t *mask)
{
    pid_t pid = fork();
    if (pid != 0)
        return pid;
    struct error error;
    sigprocmask(SIG_SETMASK, mask, NULL);
    if (enter_working_dir(arena, token, &error))
        node_become_launcher(arena, POD_PAPERS, seat, &error);
    _exit(error_report(&error));
}

/* As a container's first process, this one has every orphan to reap. */
static int await_launcher(pid_t launcher, const sigset_t *awaited, bool *was_stopped)
{
    for (;;) {
        int status, signal = sigwaitinfo(awaited, NULL);
        if (signal > 0 && signal != SIGCHLD)
            kill(launcher, signal);
        *was_stopped |= signal > 0 && signal != SIGCHLD && signal != SIGUSR1 && signal != SIGUSR2;
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
            if (pid == launcher)
                return exit_status_of_wait(status);
    }
}

int pod_run(struct arena *arena, struct node_assignment seat, const char *token)
{
    /* An image may name another signal than SIGTERM to be stopped with. */
    static const int signals[] = {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    sigset_t awaited, before;
    sigemptyset(&awaited);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaddset(&awaited, signals[i]);
    sigprocmask(SIG_BLOCK, &awaited, &before);
    pid_t launcher = start_launcher(arena, seat, token, &before);
    if (launcher < 0) {
        struct error error;
        error_set(&error, ERROR_FAILED, "cannot start the launcher: %s", strerror(errno));
        return error_report(&error);
    }
    bool was_stopped = false;
    int status = await_launcher(launcher, &awaited, &was_stopped);
    if (was_stopped)
        return POD_STOPPED;
    if (access(POD_LAST_WORDS_FILE, W_OK) == 0)
        file_write(POD_LAST_WORDS_FILE, arena_printf(arena, POD_LAST_WORDS "%d", status), true,
                   0666);
    return pod_code_is_from_outside(status) ? 1 : status;
}
