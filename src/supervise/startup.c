#include "supervise/startup.h"

#include "base/log.h"
#include "base/text.h"
#include "supervise/server_wait.h"
#include "supervise/standby/shim.h"

#include <string.h>

const char *startup_text(const char *name)
{
    const struct startup_file *file = startup_files;
    while (!text_equal(file->path, name))
        file++;
    return file->text;
}

static struct shim_file embedded(const char *name, const char *written_as)
{
    return (struct shim_file){.path = written_as ? written_as : name, .text = startup_text(name)};
}

static bool needs_fault_handler(const struct supervisor_state *supervisor, const struct env *env)
{
    /* A standby imports Paddle before any other start-up code could run. */
    return env_get(env, "PADDLE_TRAINERS_NUM") && supervisor->spec->command.is_python &&
           !supervisor->standbys && !text_is_blank(env_get(env, "PYTHONFAULTHANDLER"));
}

void startup_add_hooks(const struct supervisor_state *supervisor, struct env *env)
{
    const struct job_spec *spec = supervisor->spec;
    struct shim_file files[6] = {0};
    int count = 0;
    if (needs_fault_handler(supervisor, env))
        files[count++] = embedded("_longboat_fault_handler.py", NULL);
    if (spec->checkpoint_dir)
        files[count++] = embedded("_longboat_adapters.py", NULL);
    if (server_wait_applies(spec))
        files[count++] = embedded("_longboat_servers.py", NULL);
    if (count == 0)
        return;
    files[count++] = embedded("_longboat_imports.py", NULL);
    files[count] = embedded("entry.py", "sitecustomize.py");

    const char *own = env_get(env, "PYTHONPATH");
    const char *dir = arena_printf(env->arena, "%s/startup", spec->temp_dir);
    if (supervisor->dirs->has_temp && !strchr(dir, ':') && shim_write(spec, "startup", files))
        env_set(env, "PYTHONPATH", own && *own ? arena_printf(env->arena, "%s:%s", dir, own) : dir);
    else if (spec->checkpoint_dir)
        log_warning("--state-dir will not reach a Trainer or Lightning, since %s cannot be written "
                    "or put in PYTHONPATH; set TMPDIR to a writable directory with no colon",
                    dir);
}
