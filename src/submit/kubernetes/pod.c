#include "submit/kubernetes/pod.h"

#include "base/files.h"
#include "submit/agent.h"
#include "submit/kubernetes/bundle.h"
#include "submit/node_dir.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct pod_agent {
    struct agent agent;
    const char *token;
    bool was_stopped;
};

/* The copies are for the job's user alone. */
static bool decrypt_job_files(struct arena *arena, const char *token, struct error *error)
{
    static const char *const names[] = {JOB_FILE, CONFIG_FILE};
    size_t count = access(POD_SECRET_DIR "/" CONFIG_FILE, F_OK) == 0 ? 2 : 1;
    for (size_t i = 0; i < count; i++) {
        const char *text =
            decrypt_file(arena, arena_printf(arena, POD_SECRET_DIR "/%s", names[i]), token, error);
        if (!text || !node_dir_write(arena, POD_JOB_DIR, names[i], text, error))
            return false;
    }
    return node_dir_write(arena, POD_JOB_DIR, TOKEN_FILE, token, error);
}

static bool prepare_launcher(void *context, struct error *error)
{
    const struct pod_agent *pod = context;
    struct arena *arena = pod->agent.arena;
    struct node_job job;
    if ((pod->token && !decrypt_job_files(arena, pod->token, error)) ||
        !node_job_read(arena, POD_JOB_DIR, &job, error))
        return false;
    if (!dir_make(POD_WORK_DIR, 0700) || chdir(POD_WORK_DIR) < 0)
        return fail(error, ERROR_FAILED, "cannot work in " POD_WORK_DIR ": %s", strerror(errno));
    setenv("PWD", POD_WORK_DIR, true);
    const char *dir = job.directory ? path_expand_home(arena, job.directory) : ".";
    if (access(dir, F_OK) < 0) /* which node_exec_launcher() reports */
        return true;
    return bundle_unpack(POD_BUNDLE_DIR, pod->token, dir, error);
}

/* An image may name another signal than SIGTERM to be stopped with. */
static void on_signal(void *context, const struct signalfd_siginfo *info)
{
    struct pod_agent *pod = context;
    int signal = (int)info->ssi_signo;
    pod->was_stopped |=
        signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT;
    agent_signal(&pod->agent, signal);
}

int pod_run(struct arena *arena, struct node_assignment assignment, const char *token)
{
    struct pod_agent pod = {.agent = {.arena = arena,
                                      .job_dir = POD_JOB_DIR,
                                      .assignment = assignment,
                                      .kills_orphans = true,
                                      .context = &pod,
                                      .prepare = prepare_launcher,
                                      .on_signal = on_signal},
                            .token = token};
    int status = agent_supervise(&pod.agent);
    if (pod.was_stopped)
        return POD_STOPPED;
    if (access(POD_TERMINATION_LOG, W_OK) == 0)
        file_write(POD_TERMINATION_LOG, arena_printf(arena, POD_STATUS_PREFIX "%d", status), true,
                   0666);
    return pod_code_is_from_outside(status) ? 1 : status;
}
