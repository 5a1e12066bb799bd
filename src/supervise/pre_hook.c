#include "supervise/pre_hook.h"

#include "base/say.h"
#include "supervise/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

bool pre_hook_start(struct pre_hook *hook, const struct attempt_context *context,
                    const struct generation *generation)
{
    const struct job_spec *spec = context->spec;
    if (!spec->pre_hook)
        return false;
    struct plan *plan = plan_make(spec, context->folders, generation, false);
    if (spec->dialect->write_files)
        spec->dialect->write_files(plan);
    int no_input = open("/dev/null", O_RDONLY | O_CLOEXEC);
    hook->pid = spawn(&(struct spawn_request){
        .path = "/bin/sh",
        .argv = (const char *const[]){"sh", "-c", spec->pre_hook, NULL},
        .envp = env_layer(&plan->arena, &spec->inherited, &plan->variables).entries.items,
        .fds = {no_input, STDERR_FILENO, STDERR_FILENO},
        .open_files = context->worker_file_limit,
    });
    if (hook->pid < 0) {
        say(SAY_WARNING, "cannot run the pre-hook: %s", strerror(errno));
        hook->pid = 0;
    }
    if (no_input >= 0)
        close(no_input);
    plan_free(plan);
    return hook->pid > 0;
}

bool pre_hook_reap(struct pre_hook *hook)
{
    int status = 0;
    if (!hook->pid || waitpid(hook->pid, &status, WNOHANG) == 0)
        return false;
    hook->pid = 0;
    if (status != 0)
        say(SAY_WARNING, "the pre-hook failed with status %d; the workers start all the same",
            WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_SIGNAL_BASE + WTERMSIG(status));
    return true;
}

void pre_hook_kill(struct pre_hook *hook)
{
    if (hook->pid)
        kill(-hook->pid, SIGKILL);
    hook->pid = 0;
}
