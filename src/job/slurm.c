#include "job/slurm.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "base/subprocess.h"
#include "base/text.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

enum {
    /* Below the kernel's ephemeral ports, and those that Paddle's launcher chooses. */
    FIRST_PORT = 20000,
    LAST_PORT = 28999,
    /* Steps of one job, and jobs with neighbouring numbers, then get different ports. */
    PORTS_FOR_EACH_JOB = 37,
    SCONTROL_TIMEOUT = 10000,
};

/* The step's variable under srun, or else the allocation's. */
static const char *variable(const struct env *env, const char *of_step, const char *of_job)
{
    return env_get_or(env, of_step, env_get_or(env, of_job, ""));
}

static int number_or(const char *text, int fallback)
{
    int number;
    return text_to_int(text, 0, INT_MAX, &number) ? number : fallback;
}

bool slurm_read_allocation(struct job_spec *spec, const char *source, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const char *job = variable(&spec->inherited, "SLURM_JOB_ID", "SLURM_JOBID");
    const char *step = variable(&spec->inherited, "SLURM_STEP_ID", "SLURM_STEPID");
    int nodes = number_or(variable(&spec->inherited, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"),
                          number_or(env_get_or(&spec->inherited, "SLURM_NNODES", ""), 0));
    int tasks = number_or(env_get_or(&spec->inherited, "SLURM_STEP_NUM_TASKS", ""), nodes);
    rdzv->rank = number_or(env_get_or(&spec->inherited, "SLURM_NODEID", ""), nodes > 1 ? -1 : 0);
    if (nodes < 1 || nodes > MAX_NODES || rdzv->rank < 0 || rdzv->rank >= nodes)
        return fail_invalid(
            error,
            "%s auto needs Slurm's SLURM_JOB_NUM_NODES and SLURM_NODEID; start Longboat "
            "with srun, or give the number of nodes",
            source);
    if (tasks > nodes)
        return fail_invalid(
            error,
            "%s auto needs one task on each node, and this step has %d on %d; use srun "
            "--ntasks-per-node=1, and let Longboat start the workers",
            source, tasks, nodes);
    if (nodes > 1 && !*step)
        log_warning("this is no step of srun, so start Longboat on all %d nodes yourself", nodes);
    rdzv->min_nodes = rdzv->max_nodes = nodes;
    rdzv->scope = arena_printf(spec->arena, "Slurm job %s%s%s", job, *step ? "." : "", step);
    rdzv->from_slurm = true;
    return true;
}

const char *slurm_first_node(struct arena *arena, const char *list)
{
    struct buffer name = {0};
    for (const char *at = list; at && *at && *at != ','; at++) {
        bool range = *at == '[';
        buffer_append(&name, at + range, range ? strspn(at + 1, "0123456789") : 1);
        if (range)
            at = isdigit((unsigned char)at[1]) ? strchr(at, ']') : NULL;
        if (!at) {
            buffer_free(&name);
            return NULL;
        }
    }
    const char *first = buffer_finish(&name, arena);
    return host_is_valid(first) && *first != '-' ? first : NULL;
}

/* A node's name need not be a host name. Slurm's controller is queried only if it is not. */
static const char *host_of(struct arena *arena, const char *node)
{
    const char *address = host_resolve(arena, node);
    if (ip_is_loopback(node) || (address && !ip_is_loopback(address)))
        return node;
    struct subprocess_options scontrol = {.argv = ARGV("scontrol", "show", "node", node),
                                          .timeout = SCONTROL_TIMEOUT};
    struct subprocess_result result;
    if (!subprocess_run(arena, scontrol, &result, &(struct error){0}))
        return node;
    const char *field = strstr(result.output, "NodeAddr=");
    if (!field)
        return node;
    field += strlen("NodeAddr=");
    address = arena_strndup(arena, field, strcspn(field, " \n"));
    return host_is_valid_or_ipv6(address) ? address : node;
}

bool slurm_find_coordinator(const struct env *env, bool is_first, const struct port_range *ports,
                            struct endpoint *endpoint, struct error *error)
{
    const char *list = variable(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST");
    const char *first = slurm_first_node(env->arena, list);
    if (!first)
        return fail_invalid(error, "SLURM_JOB_NODELIST: expected a list of nodes, not '%s'", list);
    struct port_range range = ports ? *ports : (struct port_range){FIRST_PORT, LAST_PORT};
    int64_t job = number_or(variable(env, "SLURM_JOB_ID", "SLURM_JOBID"), 0);
    int step = number_or(variable(env, "SLURM_STEP_ID", "SLURM_STEPID"), 0);
    *endpoint = (struct endpoint){
        /* The first node learns its own address from those that reach it. */
        .host = is_first ? "localhost" : host_of(env->arena, first),
        .port = range.low + (int)((job * PORTS_FOR_EACH_JOB + step) % (range.high - range.low + 1)),
    };
    return true;
}

bool slurm_read_coordinator(struct job_spec *spec, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    rdzv->mode = RDZV_ADDRESS;
    rdzv->host_policy = rdzv->rank == 0 ? RDZV_HOST_ALWAYS : RDZV_HOST_NEVER;
    return slurm_find_coordinator(&spec->inherited, rdzv->rank == 0,
                                  spec->ports.restricted ? &spec->ports.range : NULL,
                                  &rdzv->coordinator, error);
}
