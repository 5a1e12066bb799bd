#include "supervise/worker_gpus.h"

#include "base/log.h"
#include "base/proc_stat.h"
#include "base/text.h"
#include "job/devices.h"
#include "job/plan.h"
#include "rendezvous/member.h"

#include <unistd.h>

enum {
    /* Pids may be reused during the walk, which could then go round in a circle. */
    MAX_ANCESTORS = 64
};

static bool is_descendant(pid_t pid)
{
    struct process process = {.parent = pid};
    for (int i = 0; i < MAX_ANCESTORS && process_read(process.parent, &process); i++)
        if (process.parent == getpid())
            return true;
    return false;
}

static void add_once(struct arena *arena, struct strlist *list, const char *label)
{
    if (strlist_find(list, label) < 0)
        strlist_add(arena, list, label);
}

/* Paddle takes the positions in FLAGS_selected_gpus, and PyTorch's scripts take LOCAL_RANK. */
static struct strlist positions_of(struct arena *arena, const struct worker_plan *worker)
{
    const char *list = env_get(&worker->variables, "FLAGS_selected_gpus");
    if (!list)
        list = env_get(&worker->variables, "LOCAL_RANK");
    return strlist_split(arena, list ? list : arena_printf(arena, "%d", worker->local_index), ',');
}

/* Returns whether the worker can see any GPU. */
static bool add_worker(struct gpu_request *request, struct plan *plan,
                       const struct worker_plan *worker)
{
    struct arena *arena = &plan->arena;
    struct devices gpus = devices_listed_gpus(arena, &worker->variables);
    if (!gpus.listed)
        gpus = devices_listed_gpus(arena, &plan->spec->inherited);
    for (int i = 0; i < gpus.labels.count; i++)
        add_once(arena, &request->visible, gpus.labels.items[i]);
    struct strlist positions = positions_of(arena, worker);
    for (int i = 0, position; i < positions.count; i++) {
        if (!gpus.listed)
            add_once(arena, &request->assigned, positions.items[i]);
        else if (text_to_int(positions.items[i], 0, gpus.labels.count - 1, &position))
            add_once(arena, &request->assigned, gpus.labels.items[position]);
    }
    /* A lone worker that was given a list of GPUs may well spread its model over them. */
    request->may_use_all = gpus.listed && plan->spec->workers == 1 &&
                           !env_get(&worker->variables, "FLAGS_selected_gpus");
    return !gpus.listed || gpus.labels.count > 0;
}

bool gpu_faults_stop_node(const struct job_spec *spec)
{
    return spec->health.checks_gpus &&
           (spec->health.check || spec->restarts.max_restarts > 0 || spec->rdzv.mode != RDZV_NONE);
}

static void on_gpu_fault(void *context, const char *text)
{
    const struct supervisor_state *supervisor = context;
    if (gpu_faults_stop_node(supervisor->spec))
        member_report_unhealthy(supervisor->member, text);
    else
        log_warning("%s", text);
}

struct gpu_watch *worker_gpus_watch(struct supervisor_state *supervisor,
                                    const struct generation *generation)
{
    const struct job_spec *spec = supervisor->spec;
    struct plan *plan = plan_make(spec, supervisor->dirs, generation, false);
    struct gpu_request request = {
        .is_in_bus_order = text_equal(env_get(&spec->inherited, "CUDA_DEVICE_ORDER"), "PCI_BUS_ID"),
        .precedes_workers = spec->health.check != NULL,
        .is_worker = is_descendant,
    };
    bool has_gpus = false;
    for (int i = 0; i < spec->workers; i++) {
        enum role role = plan->workers[i].role_rank.role;
        if (role == ROLE_TRAINER || role == ROLE_HETER_WORKER)
            has_gpus |= add_worker(&request, plan, &plan->workers[i]);
    }
    struct gpu_watch *watch = NULL;
    if (has_gpus)
        watch = gpu_watch_start(supervisor->loop, &request, spec->health.gpu_timeout, on_gpu_fault,
                                supervisor);
    plan_free(plan);
    return watch;
}
