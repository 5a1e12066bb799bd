#include "submit/node.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/setup.h"
#include "submit/variables.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REPLACED_MARK " (deleted)"

enum {
    MAX_TOKEN = 4096
};

const char *own_program_path(struct arena *arena)
{
    char path[PATH_MAX] = "";
    if (readlink("/proc/self/exe", path, sizeof path - 1) <= 0)
        return "longboat";
    if (text_ends(path, REPLACED_MARK)) /* as by an upgrade, and the new one will have to do */
        path[strlen(path) - strlen(REPLACED_MARK)] = '\0';
    return arena_strdup(arena, path);
}

static const char *read_token(struct arena *arena, const char *dir, struct error *error)
{
    const char *path = arena_printf(arena, "%s/" TOKEN_FILE, dir);
    const char *text = file_read(arena, path, MAX_TOKEN);
    if (!text)
        error_set(error, ERROR_FAILED, "cannot read %s: %s", path, strerror(errno));
    return text;
}

static struct env launchers_variables(struct arena *arena, const struct node_job *job,
                                      const char *dir, const char *token)
{
    struct env around = env_from(arena, environ);
    for (const char *const *name = seating_variables; *name; name++)
        env_unset(&around, *name);
    struct env env = env_layer(arena, &around, &job->variables);
    const char *config = arena_printf(arena, "%s/" CONFIG_FILE, dir);
    env_unset(&env, "LONGBOAT_JOB");
    env_unset(&env, "LONGBOAT_CONFIG");
    if (access(config, F_OK) == 0)
        env_set(&env, "LONGBOAT_CONFIG", config);
    env_set(&env, "LONGBOAT_TOKEN", text_trim(arena_strdup(arena, token)));
    env_set(&env, "LONGBOAT_SUBMISSION", job->id);
    if (job->python)
        env_set(&env, "PYTHON_EXEC", job->python);
    return env;
}

static bool enter(const char *directory, struct env *env, struct error *error)
{
    if (directory && chdir(directory) < 0)
        return fail_invalid(error, "cannot work in the directory %s: %s", directory,
                            strerror(errno));
    if (directory)
        env_set(env, "PWD", path_absolute(env->arena, "."));
    return true;
}

/* A shell would have done so, had the path been typed. */
const char *node_with_home(struct arena *arena, const char *path)
{
    const char *home = getenv("HOME");
    return path && home && (text_starts(path, "~/") || text_equal(path, "~"))
               ? arena_printf(arena, "%s%s", home, path + 1)
               : path;
}

void node_become_launcher(struct arena *arena, const char *dir, struct node_assignment seat,
                          struct error *error)
{
    struct node_job job;
    dir = path_absolute(arena, dir);
    const char *token =
        node_job_read(arena, dir, &job, error) ? read_token(arena, dir, error) : NULL;
    if (!token)
        return;
    job.python = node_with_home(arena, job.python);
    struct env env = launchers_variables(arena, &job, dir, token);
    if (!enter(node_with_home(arena, job.directory), &env, error))
        return;
    struct strlist words = {0}, line = node_job_line(arena, &job, seat);
    strlist_add(arena, &words, own_program_path(arena));
    strlist_extend(arena, &words, &line);
    if (job.setup)
        words = setup_before(&job, &words, &env);
    interrupts_end();
    execve(words.items[0], (char *const *)words.items, (char *const *)env.entries.items);
    error_set(error, ERROR_FAILED, "cannot run %s: %s", words.items[0], strerror(errno));
}
