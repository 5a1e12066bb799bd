#include "job/spec.h"

#include "base/address.h"
#include "base/files.h"
#include "base/random.h"

/* A launcher started by a Paddle worker would let these override its flags. */
static void unset_outer_job_variables(struct env *env)
{
    static const char *const names[] = {
        "PADDLE_MASTER",          "PADDLE_NNODES",
        "PADDLE_TRAINER_ID",      "PADDLE_TRAINER_ENDPOINTS",
        "PADDLE_LOG_DIR",         "PADDLE_AUTO_CLUSTER",
        "PADDLE_BACKUP_ENV_PATH",
    };
    if (!env_get(env, "LONGBOAT_JOB") || !env_get(env, "PADDLE_CURRENT_ENDPOINT"))
        return;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        env_unset(env, names[i]);
}

void spec_init(struct job_spec *spec, struct arena *arena, char *const *environment)
{
    *spec = (struct job_spec){.arena = arena, .inherited = env_from(arena, environment)};
    spec->rdzv = (struct rdzv_config){.min_nodes = 1, .max_nodes = 1, .rank = -1};
    /* A launcher that a worker has started is not itself the submitted job. */
    if (!env_get(&spec->inherited, "LONGBOAT_JOB"))
        spec->submission = env_get_or(&spec->inherited, "LONGBOAT_SUBMISSION", NULL);
    unset_outer_job_variables(&spec->inherited);
    spec->pod = random_letters(arena, 6);
    time_t now = time(NULL);
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", gmtime_r(&now, &(struct tm){0}));
    spec->name = arena_printf(arena, "%s-%s", stamp, spec->pod);
    spec->host = host_name(arena);
    const char *temp_root = env_get_or(&spec->inherited, "TMPDIR", "/tmp");
    spec->temp_dir = path_absolute(
        arena, arena_printf(arena, "%s/longboat-%s", temp_root, random_letters(arena, 12)));
}

int spec_trainers(const struct job_spec *spec)
{
    return spec->workers - role_first_rank(&spec->helpers, ROLE_COUNT);
}

struct role_counts spec_own_roles(const struct job_spec *spec)
{
    struct role_counts counts = spec->helpers;
    counts.of[ROLE_TRAINER] = spec_trainers(spec);
    return counts;
}
