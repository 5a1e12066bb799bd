#include "job/slurm.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "base/text.h"

#include <ctype.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    /* Below the ports that the kernel lends, and those that Paddle's launcher chooses. */
    LOWEST_PORT = 20000,
    HIGHEST_PORT = 28999,
    /* Steps of one job, and jobs with neighbouring numbers, then get different ports. */
    PORTS_FOR_EACH_JOB = 37,
    SCONTROL_TIMEOUT = 10000,
    MAX_QUERY_REPLY_BYTES = 64 * 1024,
};

/* That of the step under srun, or else that of the whole allocation. */
static const char *variable(const struct env *env, const char *of_step, const char *of_job)
{
    return env_get_or(env, of_step, env_get_or(env, of_job, ""));
}

static int number_in(const char *text, int otherwise)
{
    int number;
    return text_to_int(text, 0, INT_MAX, &number) ? number : otherwise;
}

bool slurm_read_allocation(struct job_spec *spec, const char *source, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const char *job = variable(&spec->inherited, "SLURM_JOB_ID", "SLURM_JOBID");
    const char *step = variable(&spec->inherited, "SLURM_STEP_ID", "SLURM_STEPID");
    int nodes = number_in(variable(&spec->inherited, "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"),
                          number_in(env_get_or(&spec->inherited, "SLURM_NNODES", ""), 0));
    int tasks = number_in(env_get_or(&spec->inherited, "SLURM_STEP_NUM_TASKS", ""), nodes);
    rdzv->rank = number_in(env_get_or(&spec->inherited, "SLURM_NODEID", ""), nodes > 1 ? -1 : 0);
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
        if (range && (!isdigit((unsigned char)at[1]) || !(at = strchr(at, ']')))) {
            buffer_free(&name);
            return NULL;
        }
    }
    const char *first = buffer_finish(&name, arena);
    return host_is_valid(first) && *first != '-' ? first : NULL;
}

static const char *read_until_end(struct arena *arena, int fd)
{
    struct buffer answer = {0};
    char bytes[BUFSIZ];
    ssize_t length;
    while (answer.length < MAX_QUERY_REPLY_BYTES &&
           poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, SCONTROL_TIMEOUT) == 1 &&
           (length = read(fd, bytes, sizeof bytes)) > 0)
        buffer_append(&answer, bytes, (size_t)length);
    return buffer_finish(&answer, arena);
}

static const char *ask_scontrol(struct arena *arena, const char *node)
{
    const char *const argv[] = {"scontrol", "show", "node", node, NULL};
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return "";
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    pid_t pid;
    int failure = posix_spawnp(&pid, argv[0], &actions, NULL, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    const char *answer = read_until_end(arena, ends[0]);
    close(ends[0]);
    if (!failure && waitpid(pid, NULL, WNOHANG) == 0) {
        kill(pid, SIGKILL);
        waitpid(pid, NULL, 0);
    }
    return answer;
}

/* A node's name need not be a host name. The controller is spared the question where it is one. */
static const char *host_of(struct arena *arena, const char *node)
{
    const char *address = host_resolve(arena, node);
    if (ip_is_loopback(node) || (address && !ip_is_loopback(address)))
        return node;
    const char *field = strstr(ask_scontrol(arena, node), "NodeAddr=");
    if (!field)
        return node;
    field += strlen("NodeAddr=");
    address = arena_strndup(arena, field, strcspn(field, " \n"));
    return host_is_valid_or_ipv6(address) ? address : node;
}

bool slurm_find_coordinator(const struct env *env, bool is_first, const struct port_range *ports,
                            struct endpoint *place, struct error *error)
{
    const char *list = variable(env, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST");
    const char *first = slurm_first_node(env->arena, list);
    if (!first)
        return fail_invalid(error, "SLURM_JOB_NODELIST: expected a list of nodes, not '%s'", list);
    struct port_range range = ports ? *ports : (struct port_range){LOWEST_PORT, HIGHEST_PORT};
    int64_t job = number_in(variable(env, "SLURM_JOB_ID", "SLURM_JOBID"), 0);
    int step = number_in(variable(env, "SLURM_STEP_ID", "SLURM_STEPID"), 0);
    *place = (struct endpoint){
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
