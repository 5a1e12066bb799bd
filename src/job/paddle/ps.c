#include "job/paddle/ps.h"

#include "base/log.h"
#include "base/random.h"
#include "base/secret.h"
#include "base/text.h"
#include "job/paddle/nodes.h"
#include "job/paddle/worker_env.h"
#include "job/torch_variables.h"

#include <sodium.h>
#include <string.h>

enum {
    DEFAULT_FIRST_PORT = 6170,
    DEFAULT_BARRIER_PORT = 6767,
    LOWEST_DERIVED_PORT = 20000,
    DERIVED_PORTS = 9000,
};

bool paddle_wants_ps(const struct options *options)
{
    static const char *const names[] = {"servers",       "server_num",       "trainers",
                                        "trainer_num",   "workers",          "worker_num",
                                        "heter_workers", "heter_worker_num", "heter_devices",
                                        "coordinators",  "coordinator_num",  "http_port"};
    const char *mode = option(options, "run_mode")->text;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const struct option_value *value = option(options, names[i]);
        if (value->def->kind == OPTION_INTEGER ? value->number > 0 : !text_is_blank(value->text))
            return true;
    }
    return text_equal(mode, "ps") || text_equal(mode, "ps-heter");
}

/* The topology */

struct ps_role_options ps_role_options(const struct options *options, const char *list_option,
                                       const char *count_option, int default_count)
{
    const struct option_value *list = option(options, list_option);
    const struct option_value *count = option(options, count_option);
    return (struct ps_role_options){.list_source = list->source,
                                    .list = list->text,
                                    .count = count->source ? (int)count->number : -1,
                                    .default_count = default_count};
}

static bool add_listed(struct ps_topology *topology, const char *source, const char *text,
                       struct error *error)
{
    struct endpoint endpoint;
    if (!endpoint_parse(topology->arena, text, &endpoint) || !host_is_valid(endpoint.host))
        return fail_invalid(error, "%s: '%s' is not HOST:PORT", source, text);
    if (strlist_find(&topology->hosts, endpoint.host) < 0)
        strlist_add(topology->arena, &topology->hosts, endpoint.host);
    strlist_add(topology->arena, &topology->endpoints, text);
    return true;
}

bool ps_topology_add(struct ps_topology *topology, enum role role, struct ps_role_options given,
                     struct error *error)
{
    struct strlist listed = strlist_split(topology->arena, given.list, ',');
    int count = listed.count ? listed.count : given.count >= 0 ? given.count : given.default_count;
    if (given.count >= 0 && given.count != count)
        return fail_invalid(error, "%s lists %d %s%s, but their number is given as %d",
                            given.list_source, count, role_name(role), plural(count), given.count);
    for (int i = 0; i < count; i++) {
        if (listed.count == 0)
            strlist_add(topology->arena, &topology->endpoints, "");
        else if (!add_listed(topology, given.list_source, listed.items[i], error))
            return false;
    }
    topology->counts.of[role] += count;
    return true;
}

/* Without it, nodes with different lists would join one job and disagree about every rank. */
static const char *lists_fingerprint(const struct ps_topology *topology)
{
    const char *lists = arena_printf(topology->arena, "%d %d %s", topology->counts.of[ROLE_TRAINER],
                                     topology->counts.of[ROLE_SERVER],
                                     strlist_join(topology->arena, &topology->endpoints, ","));
    unsigned char sum[crypto_hash_sha256_BYTES];
    crypto_hash_sha256(sum, (const unsigned char *)lists, strlen(lists));
    return arena_printf(topology->arena, "lists of %d workers with the checksum %02x%02x%02x%02x",
                        topology->endpoints.count, sum[0], sum[1], sum[2], sum[3]);
}

bool ps_topology_read_nodes(const struct ps_topology *topology, struct job_spec *spec,
                            const char *own_address, struct error *error)
{
    spec->nodes.hosts = topology->hosts;
    if (topology->hosts.count == 0)
        strlist_add(spec->arena, &spec->nodes.hosts, "127.0.0.1");
    if (topology->hosts.count <= 1)
        return true;
    if (strlist_find(&topology->endpoints, "") >= 0)
        return fail_invalid(error,
                            "both %s and %s are listed, so every role needs a list, not a count",
                            topology->hosts.items[0], topology->hosts.items[1]);
    if (strlist_find(&topology->hosts, "localhost") >= 0 &&
        strlist_find(&topology->hosts, "127.0.0.1") >= 0)
        return fail_invalid(
            error, "both localhost and 127.0.0.1 are listed; name each machine in one way");
    if (topology->hosts.count > MAX_NODES)
        return fail_invalid(error, "the lists name more than %d hosts", MAX_NODES);
    if (!nodes_find_self(spec, "the lists of servers and trainers", own_address, error))
        return false;
    struct rdzv_config *rdzv = &spec->rdzv;
    rdzv->min_nodes = rdzv->max_nodes = topology->hosts.count;
    rdzv->rank = spec->nodes.self;
    rdzv->address = topology->hosts.items[spec->nodes.self];
    rdzv->scope = lists_fingerprint(topology);
    return true;
}

static struct endpoint endpoint_of(const struct ps_topology *topology, const struct job_spec *spec,
                                   struct ps_port_options ports, int rank)
{
    struct endpoint endpoint = {.host = spec->nodes.hosts.items[0]};
    if (rank < topology->endpoints.count && *topology->endpoints.items[rank])
        endpoint_parse(topology->arena, topology->endpoints.items[rank], &endpoint);
    if (endpoint.port > 0)
        return endpoint;
    bool is_default = rank < topology->counts.of[ROLE_TRAINER] && ports.default_trainers;
    int first = ports.first;
    if (is_default || (topology->hosts.count > 1 && !first))
        first = spec->ports.restricted ? spec->ports.range.low + 2 : DEFAULT_FIRST_PORT;
    endpoint.port = first ? first + paddle_worker_index(&topology->counts, rank) : 0;
    return endpoint;
}

static bool assign_endpoints(const struct ps_topology *topology, struct job_spec *spec,
                             struct ps_port_options ports, struct error *error)
{
    int *ranks = arena_alloc(spec->arena, (size_t)topology->endpoints.count, sizeof *ranks);
    for (int rank = 0; rank < topology->endpoints.count; rank++) {
        struct endpoint endpoint = endpoint_of(topology, spec, ports, rank);
        const char *text = endpoint_format(spec->arena, endpoint.host, endpoint.port);
        enum role role = role_of_rank(&topology->counts, rank).role;
        if (endpoint.port >= MAX_PORT && !*topology->endpoints.items[rank])
            return fail_invalid(error, "%d workers from port %d on need ports above %d",
                                topology->endpoints.count, ports.first, MAX_PORT);
        if (endpoint.port && strlist_find(&spec->ports.endpoints, text) >= 0)
            return fail_invalid(error, "two workers would listen on %s", text);
        strlist_add(spec->arena, &spec->ports.endpoints, text);
        if (!text_equal(endpoint.host, spec->nodes.hosts.items[spec->nodes.self]))
            continue;
        if (spec->workers == MAX_WORKERS)
            return fail_invalid(error, "a node runs at most %d workers over all roles",
                                MAX_WORKERS);
        ranks[spec->workers++] = rank;
        spec->helpers.of[role] += role != ROLE_TRAINER;
    }
    spec->nodes.ranks = ranks;
    spec->nodes.totals = topology->counts;
    return true;
}

/* The first port from the given one on that no worker has. */
static int unlisted_port(const struct job_spec *spec, struct endpoint from)
{
    while (strlist_find(&spec->ports.endpoints,
                        endpoint_format(spec->arena, from.host, from.port)) >= 0)
        from.port = from.port % MAX_PORT + 1;
    return from.port;
}

/* Without --master, the coordinator listens on the next port after the barrier's. */
static void choose_coordinator(struct job_spec *spec, struct endpoint endpoint)
{
    endpoint.port =
        unlisted_port(spec, (struct endpoint){endpoint.host, endpoint.port % MAX_PORT + 1});
    spec->rdzv.mode = RDZV_ADDRESS;
    spec->rdzv.coordinator = endpoint;
    spec->rdzv.host_policy =
        text_equal(endpoint.host, spec->rdzv.address) ? RDZV_HOST_ALWAYS : RDZV_HOST_NEVER;
}

/* With --port-range, the barrier, the coordinator and the workers have taken the first ports of the
 * range, so free ports must be chosen after those. */
static void skip_taken_ports(struct job_spec *spec, int barrier)
{
    struct port_range *range = &spec->ports.range;
    int taken = spec->ports.restricted && barrier == range->low ? 2 : 0;
    for (int i = 0; taken && i < spec->ports.endpoints.count; i++) {
        struct endpoint endpoint;
        endpoint_parse(spec->arena, spec->ports.endpoints.items[i], &endpoint);
        int offset = endpoint.port - range->low;
        taken = offset >= taken && offset < 2 + spec->ports.endpoints.count ? offset + 1 : taken;
    }
    range->low += range->low + taken <= range->high ? taken : 0;
}

bool ps_topology_finish(const struct ps_topology *topology, struct job_spec *spec,
                        struct ps_port_options ports, struct error *error)
{
    if (topology->endpoints.count == 0)
        return fail_invalid(
            error, "a parameter-server job needs a server or a trainer, and both counts are 0");
    if (!assign_endpoints(topology, spec, ports, error))
        return false;
    struct endpoint barrier = endpoint_of(topology, spec, ports, topology->counts.of[ROLE_TRAINER]);
    /* All nodes must arrive at the same port, and jobs with other servers should not. */
    int derived = ports.default_barrier ? DEFAULT_BARRIER_PORT
                                        : LOWEST_DERIVED_PORT + barrier.port * 2 % DERIVED_PORTS;
    barrier.port = ports.barrier;
    if (!barrier.port && (ports.default_barrier || topology->hosts.count > 1))
        barrier.port = unlisted_port(
            spec, (struct endpoint){barrier.host,
                                    spec->ports.restricted ? spec->ports.range.low : derived});
    if (!barrier.port && ports.first)
        barrier.port = ports.first + topology->endpoints.count;
    spec->ports.barrier = endpoint_format(spec->arena, barrier.host, barrier.port);
    if (topology->hosts.count > 1 && spec->rdzv.mode == RDZV_NONE)
        choose_coordinator(spec, barrier);
    skip_taken_ports(spec, barrier.port);
    const char *host = spec->nodes.hosts.items[0];
    if (!spec->dry_run && spec->rdzv.mode == RDZV_NONE && !host_is_local(spec->arena, host))
        return fail_invalid(
            error, "the servers and trainers are to listen on %s, which is not this machine", host);
    return true;
}

/* The workers' environment */

const char *ps_endpoints(struct plan *plan, enum role role, int first, int count)
{
    const struct generation *generation = plan->generation;
    struct strlist endpoints = strlist_slice(
        &generation->endpoints, role_first_rank(&generation->roles, role) + first, count);
    return strlist_join(&plan->arena, &endpoints, ",");
}

static void set_token_env(struct plan *plan)
{
    const struct job_spec *spec = plan->spec;
    const char *token = spec->rdzv.token;
    /* With only servers or only trainers, the rest of the job is started by another launcher. */
    if (plan->generation->nodes == 1 && spec->rdzv.max_nodes <= 1 && spec_trainers(spec) > 0 &&
        spec->helpers.of[ROLE_SERVER] > 0) {
        env_set(&plan->variables, "LONGBOAT_ONE_NODE", "1");
        token = token ? token : random_token(&plan->arena);
    }
    if (token)
        env_set(&plan->variables, TOKEN_VARIABLE, token);
    else if (spec->rdzv.no_token)
        env_set(&plan->variables, NO_TOKEN_VARIABLE, "1");
}

static bool may_run_python(const struct worker_command *command)
{
    for (int i = 0; i < command->argv.count; i++)
        if (text_has_any(command->argv.items[i],
                         (const char *const[]){"python", ".py", ".sh", NULL}))
            return true;
    return command->is_python;
}

/* Paddle's gloo barrier ignores GLOO_SOCKET_IFNAME, and so may bind the wrong address. */
static void warn_of_barrier(const struct plan *plan)
{
    if (plan->is_first && plan->generation->interface && may_run_python(&plan->spec->command) &&
        !text_equal(plan->spec->paddle->with_gloo, "0"))
        log_warning(
            "the barrier of Paddle's own parameter server listens on the address of the name %s, "
            "and cannot be told otherwise; if it fails, map that name to %s in /etc/hosts",
            plan->spec->host, plan->generation->address);
}

void ps_plan_job(struct plan *plan)
{
    struct env *env = &plan->variables;
    paddle_set_trainer_list(plan);
    paddle_limit_threads(plan);
    set_token_env(plan);
    warn_of_barrier(plan);
    env_set(env, "PADDLE_PSERVERS_IP_PORT_LIST",
            ps_endpoints(plan, ROLE_SERVER, 0, plan->generation->roles.of[ROLE_SERVER]));
    /* A server finds itself by looking for POD_IP:PADDLE_PORT in that list. */
    env_set(env, "POD_IP", plan->generation->address);
    env_set(env, "PADDLE_WITH_GLOO", plan->spec->paddle->with_gloo);
    env_set(env, "PADDLE_GLOO_RENDEZVOUS", "3");
    env_set(env, "PADDLE_GLOO_FS_PATH", paddle_gloo_dir(plan));
    env_set(env, "PADDLE_GLOO_HTTP_ENDPOINT", plan->generation->barrier);
}

void ps_plan_worker(struct plan *plan, struct worker_plan *worker)
{
    static const char *const paddle_roles[ROLE_COUNT] = {"TRAINER", "PSERVER", "HETER_TRAINER",
                                                         "COORDINATOR"};
    static const char *const logs[ROLE_COUNT] = {"workerlog", "serverlog", "heterlog",
                                                 "coordinator"};
    struct role_rank who = worker->role_rank;
    struct env *env = &worker->variables;
    env_set(env, "TRAINING_ROLE", paddle_roles[who.role]);
    env_set(env, "PADDLE_PORT", strrchr(plan->generation->endpoints.items[worker->rank], ':') + 1);
    if (who.role == ROLE_TRAINER || who.role == ROLE_COORDINATOR)
        env_set_int(env, "PADDLE_TRAINER_ID", who.index);
    paddle_set_log(plan, worker, logs[who.role], worker->local_index);
    if (who.role == ROLE_TRAINER) {
        torch_set_job_env(plan, env, "default");
        paddle_set_torch_env(plan, worker);
    }
}

void ps_set_trainer_device(const struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    const struct strlist *devices = &settings->device_values;
    if (worker->role_rank.role == ROLE_TRAINER && devices->count > 0)
        env_set(&worker->variables, settings->device_variable,
                devices->items[worker->local_index % devices->count]);
}
