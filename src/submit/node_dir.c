#include "submit/node_dir.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_FILE "lock"
#define PID_FILE "pid"
#define DELETED_SUFFIX " (deleted)"
/* The job's `setup` may hold a secret, and any user can read a command's arguments. */
#define SETUP_VARIABLE "LONGBOAT_SETUP"

enum {
    MAX_TOKEN_BYTES = 4096
};

const char *own_program_path(struct arena *arena)
{
    char path[PATH_MAX] = "";
    if (readlink("/proc/self/exe", path, sizeof path - 1) <= 0)
        return "longboat";
    if (text_ends(path, DELETED_SUFFIX)) /* as by an upgrade, and the new one will have to do */
        path[strlen(path) - strlen(DELETED_SUFFIX)] = '\0';
    return arena_strdup(arena, path);
}

bool path_changed_within(const char *path, int seconds)
{
    struct stat status;
    return lstat(path, &status) == 0 && clock_wall() - (double)status.st_mtime < seconds;
}

static const char *path_in(struct arena *arena, const char *dir, const char *name)
{
    return arena_printf(arena, "%s/%s", dir, name);
}

bool node_dir_write(struct arena *arena, const char *dir, const char *name, const char *text,
                    struct error *error)
{
    const char *path = path_in(arena, dir, name);
    if (!file_write(path, text, true, 0600))
        return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
    return true;
}

void node_dir_remove_secrets(struct arena *arena, const char *dir)
{
    unlink(path_in(arena, dir, TOKEN_FILE));
    unlink(path_in(arena, dir, JOB_FILE));
}

bool node_dir_lock(struct arena *arena, const char *dir)
{
    int fd = open(path_in(arena, dir, LOCK_FILE), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return fd >= 0 && flock(fd, LOCK_EX) == 0;
}

bool node_dir_is_locked(struct arena *arena, const char *dir)
{
    int fd = open(path_in(arena, dir, LOCK_FILE), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool is_locked = flock(fd, LOCK_SH | LOCK_NB) < 0;
    close(fd);
    return is_locked;
}

void node_dir_record_start(struct arena *arena, const char *dir, pid_t launcher)
{
    file_write(path_in(arena, dir, PID_FILE), arena_printf(arena, "%d", (int)launcher), true, 0600);
}

void node_dir_record_exit(struct arena *arena, const char *dir, int status)
{
    node_dir_remove_secrets(arena, dir);
    /* The pid's file has a block already, which a full disk would not give. */
    const char *path = path_in(arena, dir, NODE_STATUS_FILE);
    rename(path_in(arena, dir, PID_FILE), path);
    file_write(path, arena_printf(arena, "%d\n", status), true, 0600);
}

struct launcher_status node_dir_status(struct arena *arena, const char *dir)
{
    bool is_locked = node_dir_is_locked(arena, dir);
    const char *text = file_read(arena, path_in(arena, dir, NODE_STATUS_FILE), BUFSIZ);
    int status;
    /* For a moment the file still has the pid, which has no newline. */
    if (text && (!is_locked || text_ends(text, "\n")) && text_to_int(text, 0, UINT8_MAX, &status)) {
        bool was_aborted =
            status == STATUS_STOPPED && access(path_in(arena, dir, NODE_ABORTED_FILE), F_OK) == 0;
        return (struct launcher_status){was_aborted ? LAUNCHER_ABORTED : LAUNCHER_EXITED, status};
    }
    if (is_locked)
        return (struct launcher_status){LAUNCHER_RUNNING, 0};
    node_dir_remove_secrets(arena, dir); /* which an agent that was killed has left */
    return (struct launcher_status){LAUNCHER_LOST, STATUS_INTERNAL};
}

bool node_dir_signal(struct arena *arena, const char *dir, int signal)
{
    const char *text = file_read(arena, path_in(arena, dir, PID_FILE), BUFSIZ);
    int pid;
    /* While the lock is held, the launcher's agent is there to remove the pid once it is stale. */
    if (!text || !text_to_int(text, 2, INT_MAX, &pid) || !node_dir_is_locked(arena, dir))
        return false;
    if (kill(-pid, signal) < 0) /* it leads no process group */
        kill(pid, signal);
    return true;
}

/* What the job's `setup` sources must see no arguments, so the launcher's command waits in a
 * variable. A launcher prefers the Python that it was installed with, so one that `setup` activates
 * has to be named. */
static const char setup_script[] =
    "longboat_setup=$" SETUP_VARIABLE " longboat_line=$1; shift; unset " SETUP_VARIABLE "\n"
    "longboat_venv=$VIRTUAL_ENV longboat_conda=$CONDA_PREFIX\n"
    "trap 'echo \"longboat: setup ended with status $?\" >&2; exit 125' EXIT\n"
    "set -e; eval \"$longboat_setup\"\n"
    "longboat_adopt() {\n"
    "  [ -z \"$1\" ] || [ \"$1\" = \"$2\" ] || [ ! -x \"$1/bin/python\" ] ||\n"
    "    export PYTHON_EXEC=\"${PYTHON_EXEC:-$1/bin/python}\"\n"
    "}\n"
    "longboat_adopt \"${VIRTUAL_ENV-}\" \"$longboat_venv\"\n"
    "longboat_adopt \"${CONDA_PREFIX-}\" \"$longboat_conda\"\n"
    "eval \"exec $longboat_line\"";

/* The command that runs the job's `setup`, and then becomes `argv`. */
static struct strlist wrap_in_setup(const struct node_job *job, const struct strlist *argv,
                                    struct env *env)
{
    struct arena *arena = env->arena;
    struct strlist inner = {0}, shell = {0};
    if (access("/bin/bash", X_OK) == 0) {
        /* Below sshd it would read ~/.bashrc, as the login has. */
        argv_extend(arena, &shell, ARGV("/bin/bash", "--norc"));
    } else {
        /* Dash drops the variables that have a dot in their names. PaddleRec's hold no secret. */
        strlist_add(arena, &shell, "/bin/sh");
        strlist_add(arena, &inner, "env");
        for (int i = 0; i < job->variables.entries.count; i++)
            if (text_starts(job->variables.entries.items[i], "train.trainer."))
                strlist_add(arena, &inner, job->variables.entries.items[i]);
    }
    strlist_extend(arena, &inner, argv);
    env_set(env, SETUP_VARIABLE, job->setup);
    argv_extend(arena, &shell, ARGV("-c", setup_script, "setup", shell_words_join(arena, &inner)));
    return shell;
}

static struct env launcher_env(struct arena *arena, const struct node_job *job, const char *dir,
                               const char *token)
{
    struct env inherited = env_from(arena, environ);
    for (const char *const *name = assignment_variables; *name; name++)
        env_unset(&inherited, *name);
    struct env env = env_layer(arena, &inherited, &job->variables);
    const char *config = path_in(arena, dir, CONFIG_FILE);
    env_unset(&env, "LONGBOAT_JOB");
    env_unset(&env, "LONGBOAT_CONFIG");
    if (access(config, F_OK) == 0)
        env_set(&env, "LONGBOAT_CONFIG", config);
    env_set(&env, "LONGBOAT_TOKEN", token);
    env_set(&env, "LONGBOAT_SUBMISSION", job->id);
    if (job->python)
        env_set(&env, "PYTHON_EXEC", path_expand_home(arena, job->python));
    return env;
}

static void move_secret_options(struct node_job *job, struct env *env)
{
    struct strlist shown = {0}, secret = {0};
    for (const char *const *word = job->options.items; word && *word; word++)
        strlist_add(env->arena, option_word_is_secret(*word) ? &secret : &shown, *word);
    job->options = shown;
    if (secret.count > 0)
        env_set(env, SECRET_OPTIONS_VARIABLE, shell_words_join(env->arena, &secret));
}

void node_exec_launcher(struct arena *arena, const char *program, const char *dir,
                        struct node_assignment assignment, struct error *error)
{
    struct node_job job;
    dir = path_absolute(arena, dir);
    if (!node_job_read(arena, dir, &job, error))
        return;
    char *token = file_read(arena, path_in(arena, dir, TOKEN_FILE), MAX_TOKEN_BYTES);
    if (!token) {
        error_set(error, ERROR_FAILED, "cannot read %s/" TOKEN_FILE ": %s", dir, strerror(errno));
        return;
    }
    struct env env = launcher_env(arena, &job, dir, text_trim(token));
    const char *work = path_expand_home(arena, job.directory);
    if (work && chdir(work) < 0) {
        error_set(error, ERROR_INVALID, "cannot work in the directory %s: %s", work,
                  strerror(errno));
        return;
    }
    if (work)
        env_set(&env, "PWD", path_absolute(arena, "."));

    move_secret_options(&job, &env);
    struct strlist argv = {0}, arguments = node_job_argv(arena, &job, assignment);
    strlist_add(arena, &argv, program ? program : own_program_path(arena));
    strlist_extend(arena, &argv, &arguments);
    if (job.setup)
        argv = wrap_in_setup(&job, &argv, &env);
    execve(argv.items[0], (char *const *)argv.items, (char *const *)env.entries.items);
    error_set(error, ERROR_FAILED, "cannot run %s: %s", argv.items[0], strerror(errno));
}
