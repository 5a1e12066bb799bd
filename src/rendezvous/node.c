#include "rendezvous/node.h"

#include "base/files.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "base/net/unix_socket.h"
#include "base/random.h"
#include "base/text.h"
#include "job/run_id.h"
#include "job/secrets.h"
#include "rendezvous/coordinator_client.h"
#include "rendezvous/port_check.h"
#include "rendezvous/tcp_store/server.h"

#include <errno.h>
#include <inttypes.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

struct node {
    uv_loop_t *loop;
    const struct job_spec *spec;
    const struct node_handlers *handlers;
    void *context;
    struct member member;
    struct coordinator_client *client;
    struct timer *timer;

    struct generation generation;
    struct port_check *check;
    struct tcp_store_server *store;
    const char *store_address; /* that a job on one node was given, or NULL */
    int last_store_port;
    struct resume_info resume;
    /* Either may be NULL. */
    const char *given_address;    /* what the name that the user gave this node resolves to */
    const char *hostname_address; /* and this machine's host name */
    bool is_closing;
    bool has_warned_of_ipv6, has_explained_loopback;
};

static bool has_other_nodes(const struct node *node)
{
    return node->spec->rdzv.mode != RDZV_NONE;
}

static void leave_with_error(struct node *node, const struct error *error)
{
    member_leave(&node->member, (struct decision){OUTCOME_START_FAILED, error_exit_status(error)},
                 error->message, clock_now());
}

static void close_port_check(struct node *node)
{
    port_check_free(node->check);
    node->check = NULL;
}

static void reserve_ports(struct node *node)
{
    const struct job_spec *spec = node->spec;
    struct generation *generation = &node->generation;
    struct error error;
    close_port_check(node);
    tcp_store_server_close(node->store);
    node->store = NULL;
    generation_close(generation);
    if (!generation_open(generation, spec, node->last_store_port, &error)) {
        leave_with_error(node, &error);
        return;
    }
    if (has_other_nodes(node)) {
        node->check = port_check_open(node->loop, spec, generation, &error);
        if (!node->check) {
            leave_with_error(node, &error);
            return;
        }
    }
    node->last_store_port = generation->store_port;
    member_ready(&node->member,
                 (struct reserved_ports){.store_port = generation->store_port,
                                         .barrier_port = generation_barrier_port(generation),
                                         .worker_ports = node_list_own_ports(generation, spec)},
                 node->resume);
}

/* Left to itself, gloo listens on the address of the machine's name, or else on loopback. */
static void choose_interface(struct node *node)
{
    struct generation *generation = &node->generation;
    char name[IF_NAMESIZE];
    const char *address = node->spec->rdzv.address || !node->spec->rdzv.has_assigned_ranks
                              ? node->given_address
                              : generation->address;
    if (address && !ip_is_loopback(address) && !text_equal(address, node->hostname_address) &&
        ip_interface(address, name, sizeof name))
        generation->interface = arena_strdup(&generation->arena, name);
}

static void on_checked(void *context, const char *blocked, const char *reason)
{
    member_checked(&((struct node *)context)->member, blocked, reason);
}

/* A new coordinator that has started before this node was back has begun a new job. The directories
 * that the earlier one has claimed in this launcher's name must be free for it. */
static void leave_earlier_job(struct node *node)
{
    if (node->resume.job)
        file_write(arena_printf(&node->generation.arena, "%s/" LEFT_JOB_PREFIX "%016" PRIx64,
                                node->spec->temp_dir, (uint64_t)node->resume.job),
                   "", true, 0600);
    resume_info_clear(&node->resume);
}

static void join_job(struct node *node, const struct resume_info *resume)
{
    if (resume->job != node->resume.job)
        leave_earlier_job(node);
    resume_info_update(&node->resume, resume);
}

static void apply_plan(struct node *node, const struct message *plan)
{
    struct error error;
    if (!placement_apply(&node->generation, node->spec, &plan->placement)) {
        error_set(&error, ERROR_FAILED, "the coordinator's plan does not fit this node");
        leave_with_error(node, &error);
        return;
    }
    join_job(node, &plan->resume);
    node->generation.run_id = node->resume.run_id;
    node->generation.follows_workers = plan->has_run;
    node->generation.last_error = plan->last_error;
    node->generation.saves_first = plan->value;
    choose_interface(node);
    if (!node->has_warned_of_ipv6 && node->generation.endpoints.count > 0 &&
        strchr(node->generation.store_host, ':')) {
        node->has_warned_of_ipv6 = true;
        log_warning("this job's addresses are IPv6, which PyTorch can use and Paddle cannot");
    }
    if (node->check && node->spec->rdzv.port_check_timeout)
        port_check_run(node->check, &node->generation, plan->next_node, on_checked, node);
    else
        on_checked(node, NULL, NULL);
}

/* Where the store listens beside loopback, or NULL. */
static const char *store_listen_address(const struct node *node)
{
    const char *host = node->generation.store_host;
    if (!has_other_nodes(node))
        return node->store_address;
    if (!ip_is_loopback(host))
        return "::";
    return ip_is_numeric(host) ? host : NULL;
}

/* No worker can come too early, since none starts before all nodes have answered RELEASE. */
static bool open_store(struct node *node, struct error *error)
{
    const struct generation *generation = &node->generation;
    if (!node->spec->ports.launcher_hosts_store || generation->trainer_node_rank != 0)
        return true;
    node->store =
        tcp_store_server_open(node->loop, store_listen_address(node), generation->store_port);
    if (!node->store)
        return fail_invalid(error, "the store cannot listen on port %d: %s", generation->store_port,
                            strerror(errno));
    return true;
}

/* Launchers on one machine may well meet there, so this waits until the others are late. */
static void explain_loopback(struct node *node, const struct message *message)
{
    const struct rdzv_config *rdzv = &node->spec->rdzv;
    bool times_out = message->kind == MESSAGE_END && message->decision.outcome == OUTCOME_TIMED_OUT;
    if ((!times_out && (message->kind != MESSAGE_NOTICE || node->has_explained_loopback)) ||
        rdzv->mode != RDZV_ADDRESS || node->member.last.generation >= 0 ||
        !ip_is_loopback(rdzv->coordinator.host) || rdzv->coordinator.port == 0)
        return;
    node->has_explained_loopback = true;
    log_message(
        times_out ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO,
        "%s is a loopback address, so only nodes on this machine can join; for other hosts, give "
        "every node an address of the first that they can reach",
        rdzv->coordinator.host);
}

static void on_action(void *context, const struct message *message)
{
    struct node *node = context;
    struct error error;
    explain_loopback(node, message);
    if (message->kind == MESSAGE_RELEASE || message->kind == MESSAGE_END)
        close_port_check(node);
    if (message->kind == MESSAGE_SPARE && message->resume.job)
        join_job(node, &message->resume);
    if (message->kind == MESSAGE_PLAN)
        apply_plan(node, message);
    else if (message->kind == MESSAGE_RELEASE && !open_store(node, &error))
        leave_with_error(node, &error);
    else
        node->handlers->on_action(node->context, message);
    if (message->kind == MESSAGE_RESTART)
        reserve_ports(node);
}

static void send_message(void *context, const struct message *message)
{
    coordinator_client_send(((struct node *)context)->client, message);
}

static void reconnect(void *context)
{
    coordinator_client_reconnect(((struct node *)context)->client);
}

void node_rearm_timers(struct node *node)
{
    bool finished = node->member.state == MEMBER_FINISHED;
    timer_set(node->timer, member_wake_at(&node->member));
    node->handlers->on_state_changed(node->context);
    if (finished && !node->is_closing) {
        node->is_closing = true;
        coordinator_client_close(node->client);
    }
}

static void on_timer(void *context)
{
    struct node *node = context;
    member_tick(&node->member, clock_now());
    node_rearm_timers(node);
}

static void on_input(void *node)
{
    node_rearm_timers(node);
}

static void on_closed(void *context)
{
    struct node *node = context;
    node->handlers->on_closed(node->context);
}

static struct job_config job_config_of(const struct job_spec *spec)
{
    const struct rdzv_config *rdzv = &spec->rdzv;
    if (rdzv->mode == RDZV_NONE)
        return (struct job_config){.min_nodes = 1, .max_nodes = 1, .restarts = spec->restarts};
    return (struct job_config){
        .job_id = spec->job_id,
        .dialect = spec->dialect->name,
        .scope = rdzv->scope,
        .min_nodes = rdzv->min_nodes,
        .max_nodes = rdzv->max_nodes,
        .node_sizes = rdzv->node_sizes,
        .node_names =
            rdzv->has_assigned_ranks ? NULL : strlist_join(spec->arena, &spec->nodes.hosts, ","),
        .sort_by_address = rdzv->sort_by_address,
        .sort_by_name = rdzv->sort_by_name,
        .replaceable = rdzv->replaceable,
        .node_timeout = rdzv->node_timeout,
        .last_call = rdzv->last_call,
        .restarts = spec->restarts,
        .max_node_failures = spec->health.max_node_failures,
    };
}

static struct hello hello_of(const struct job_spec *spec)
{
    const struct rdzv_config *rdzv = &spec->rdzv;
    struct hello hello = {
        .config = job_config_of(spec),
        .identity = (int64_t)random_below(INT_MAX) << 32 | random_below(UINT_MAX),
        .host = spec->host,
        .address = rdzv->address,
        .address_is_given = rdzv->address != NULL,
        .devices = env_get_or(&spec->inherited, "CUDA_VISIBLE_DEVICES", ""),
        .counts = spec_own_roles(spec),
        .needs_node_list = node_list_is_needed(spec),
        .runs_events = spec->on_event.command != NULL,
        .join_timeout = rdzv->mode == RDZV_NONE ? 0 : rdzv->join_timeout,
        .rejoin_timeout = rdzv->mode == RDZV_NONE ? 0 : rdzv->rejoin_timeout,
    };
    hello.rank = rdzv->rank < hello.config.max_nodes ? rdzv->rank : -1;
    return hello;
}

/* Before the node joins, since a slow name server could later cost it its lease. */
static void look_up_own_names(struct node *node)
{
    const struct job_spec *spec = node->spec;
    const char *given = spec->rdzv.has_assigned_ranks ? spec->rdzv.address
                                                      : spec->nodes.hosts.items[spec->nodes.self];
    if (spec->ports.launcher_hosts_store && !has_other_nodes(node) &&
        !text_equal(given, "localhost")) {
        const char *address = ip_is_numeric(given) ? given : host_resolve(spec->arena, given);
        node->store_address = address ? address : "::";
    }
    if ((!has_other_nodes(node) && spec->nodes.hosts.count == 1) ||
        (given && ip_is_loopback(given)))
        return;
    node->given_address = given ? host_resolve(spec->arena, given) : NULL;
    node->hostname_address = host_resolve(spec->arena, spec->host);
}

/* The same when Slurm requeues the job. One allocation may run several commands. */
static int64_t identify_run(const struct job_spec *spec)
{
    const char *job = env_get_or(&spec->inherited, "SLURM_JOB_ID", NULL);
    if (!job)
        return 0;
    const char *text = arena_printf(spec->arena, "%s %s", job,
                                    strlist_join(spec->arena, &spec->command.argv, " "));
    return (int64_t)XXH3_64bits(text, strlen(text));
}

struct node *node_open(uv_loop_t *loop, const struct job_spec *spec,
                       const struct node_handlers *handlers, void *context)
{
    static const struct member_effects effects = {
        .send = send_message, .disconnect = reconnect, .on_action = on_action};
    struct node *node = xcalloc(1, sizeof *node);
    *node = (struct node){.loop = loop, .spec = spec, .handlers = handlers, .context = context};
    node->resume.run = identify_run(spec);
    node->resume.run_id = run_id_propose(spec);
    look_up_own_names(node);
    struct member_setup setup = {
        .effects = &effects,
        .context = node,
        .hello = hello_of(spec),
        .endpoint = rdzv_endpoint_text(spec->arena, &spec->rdzv),
        .can_elect = spec->rdzv.mode == RDZV_ETCD,
        .grace = spec->lifecycle.shutdown_timeout,
        .is_respawned = spec->rdzv.is_respawned,
    };
    member_begin(&node->member, &setup, clock_now());
    node->timer = timer_new(loop, on_timer, node);
    node->client = coordinator_client_open(loop, spec, &node->member, on_input, on_closed, node);
    return node;
}

void node_start(struct node *node)
{
    if (has_other_nodes(node) && !node->spec->rdzv.token)
        secret_warn_of_no_token();
    coordinator_client_start(node->client);
    node_rearm_timers(node);
}

void node_free(struct node *node)
{
    timer_free(node->timer);
    tcp_store_server_close(node->store);
    generation_close(&node->generation);
    resume_info_clear(&node->resume);
    free(node);
}

struct member *node_member(struct node *node)
{
    return &node->member;
}

const struct generation *node_generation(const struct node *node)
{
    return &node->generation;
}

const struct resume_info *node_resume_info(const struct node *node)
{
    return &node->resume;
}

void node_update_resume_state(struct node *node, int64_t serial, const char *state)
{
    struct resume_info info = node->resume;
    if (text_equal(info.state, state) || strlen(state) > MAX_RESUME_STATE_BYTES)
        return;
    info.serial = serial;
    info.state = state;
    resume_info_update(&node->resume, &info);
    member_send(&node->member, (struct message){.kind = MESSAGE_TABLE_EVENT,
                                                .value = TABLE_EVENT_RESUME_INFO,
                                                .resume = node->resume});
}
