#include "supervise/failure/fault_handler.h"

#include "base/text.h"
#include "supervise/standby/shim.h"

#include <string.h>

void fault_handler_protect(const struct supervisor_state *supervisor, struct env *env)
{
    const struct job_spec *spec = supervisor->spec;
    const char *own = env_get(env, "PYTHONPATH");
    bool is_for_paddle = env_get(env, "PADDLE_TRAINERS_NUM") != NULL;
    /* A standby imports Paddle before any other start-up code could run. */
    if (!is_for_paddle || !spec->command.is_python || supervisor->standbys ||
        !supervisor->dirs->has_temp || strchr(spec->temp_dir, ':') ||
        text_is_blank(env_get(env, "PYTHONFAULTHANDLER")))
        return;
    const char *dir = arena_printf(env->arena, "%s/crashes", spec->temp_dir);
    const struct shim_file files[] = {{.path = "sitecustomize.py", .text = crash_files[0].text},
                                      {0}};
    if (shim_write(spec, "crashes", files))
        env_set(env, "PYTHONPATH", own && *own ? arena_printf(env->arena, "%s:%s", dir, own) : dir);
}
