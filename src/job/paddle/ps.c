#include "job/paddle/ps.h"

#include "base/log.h"
#include "base/random.h"
#include "base/range.h"
#include "base/secret.h"
#include "base/text.h"
#include "job/paddle/cast.h"
#include "job/paddle/master.h"
#include "job/paddle/nodes.h"
#include "job/paddle/records.h"
#include "job/torch_variables.h"

#include <string.h>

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

bool ps_check_host(struct job_spec *spec, struct error *error)
{
    const char *host = spec->nodes.hosts.items[0];
    if (spec->dry_run || spec->rdzv.mode != RDZV_NONE || host_is_local(spec->arena, host))
        return true;
    return fail_invalid(
        error, "the servers and trainers are to listen on %s, which is not this machine", host);
}

const char *ps_endpoints(struct plan *plan, enum role role, int first, int count)
{
    const struct generation *generation = plan->generation;
    struct strlist endpoints = strlist_slice(
        &generation->endpoints, role_first_rank(&generation->roles, role) + first, count);
    return strlist_join(&plan->arena, &endpoints, ",");
}

/* With only servers or only trainers, the rest of the job is somebody else's to start. */
static bool is_whole_on_one_node(const struct plan *plan)
{
    const struct job_spec *spec = plan->spec;
    return plan->generation->nodes == 1 && spec->rdzv.max_nodes <= 1 && spec_trainers(spec) > 0 &&
           spec->helpers.of[ROLE_SERVER] > 0;
}

static void describe_security(struct plan *plan)
{
    const char *token = plan->spec->rdzv.token;
    if (is_whole_on_one_node(plan)) {
        env_set(&plan->variables, "LONGBOAT_ONE_NODE", "1");
        token = token ? token : random_token(&plan->arena);
    }
    if (token)
        env_set(&plan->variables, TOKEN_VARIABLE, token);
    else if (plan->spec->rdzv.no_token)
        env_set(&plan->variables, NO_TOKEN_VARIABLE, "1");
}

void ps_describe_job(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    struct env *env = &plan->variables;
    paddle_describe_job(plan);
    paddle_limit_threads(plan);
    describe_security(plan);
    env_set(env, "PADDLE_PSERVERS_IP_PORT_LIST",
            ps_endpoints(plan, ROLE_SERVER, 0, plan->generation->roles.of[ROLE_SERVER]));
    /* A server finds itself by looking for POD_IP:PADDLE_PORT in that list. */
    env_set(env, "POD_IP", plan->generation->address);
    env_set(env, "PADDLE_WITH_GLOO", settings->with_gloo);
    env_set(env, "PADDLE_GLOO_RENDEZVOUS", "3");
    env_set(env, "PADDLE_GLOO_FS_PATH", paddle_gloo_dir(plan));
    env_set(env, "PADDLE_GLOO_HTTP_ENDPOINT", plan->generation->barrier);
}

void ps_describe_worker(struct plan *plan, struct worker_plan *worker)
{
    static const char *const paddle_roles[ROLE_COUNT] = {"TRAINER", "PSERVER", "HETER_TRAINER",
                                                         "COORDINATOR"};
    static const char *const logs[ROLE_COUNT] = {"workerlog", "serverlog", "heterlog",
                                                 "coordinator"};
    struct role_rank part = worker->role_rank;
    struct env *env = &worker->variables;
    env_set(env, "TRAINING_ROLE", paddle_roles[part.role]);
    env_set(env, "PADDLE_PORT", strrchr(plan->generation->endpoints.items[worker->rank], ':') + 1);
    if (part.role == ROLE_TRAINER || part.role == ROLE_COORDINATOR)
        env_set_int(env, "PADDLE_TRAINER_ID", part.index);
    paddle_log_to(plan, worker, logs[part.role], worker->local_index);
    if (part.role == ROLE_TRAINER) {
        torch_describe_job(plan, env, "default");
        paddle_describe_torch_worker(plan, worker);
    }
}

static bool may_run_python(const struct worker_command *command)
{
    for (int i = 0; i < command->argv.count; i++)
        if (text_has_any(command->argv.items[i],
                         (const char *const[]){"python", ".py", ".sh", NULL}))
            return true;
    return command->is_python;
}

void ps_warn_of_barrier(const struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    if (plan->is_first && plan->generation->interface && may_run_python(&plan->spec->command) &&
        !text_equal(settings->with_gloo, "0"))
        log_warning(
            "the barrier of Paddle's own parameter server listens on the address of the name %s, "
            "and cannot be told otherwise; if it fails, map that name to %s in /etc/hosts",
            plan->spec->host, plan->generation->address);
}

static void write_files(struct plan *plan)
{
    ps_warn_of_barrier(plan);
    paddle_write_records(plan);
}

static void describe_job(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    ps_describe_job(plan);
    paddle_describe_pod(plan);
    if (!settings->fully_listed)
        env_set_int(&plan->variables, "PADDLE_NNODES", plan->generation->nodes);
}

static void describe_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    const struct strlist *devices = &settings->selections;
    struct role_rank part = worker->role_rank;
    ps_describe_worker(plan, worker);
    env_set(&worker->variables, "PADDLE_ROLE", env_get(&worker->variables, "TRAINING_ROLE"));
    /* Paddle shows its first child, which is a server if there is one. */
    worker->streams[CHANNEL_STDOUT].shown =
        worker->local_index == 0 &&
        (part.role == ROLE_SERVER || plan->spec->helpers.of[ROLE_SERVER] == 0);
    if (part.role != ROLE_TRAINER)
        return;
    paddle_name_backup(plan, worker);
    if (devices->count > 0)
        env_set(&worker->variables, settings->device_variable,
                devices->items[worker->local_index % devices->count]);
}

static const struct dialect dialect = {"paddle-ps", describe_job, describe_worker, write_files};

/* Counts are for each node that meets at --master. Lists are for the whole job. */
static bool read_nodes(struct job_spec *spec, const struct cast *cast, bool fully_listed,
                       const struct options *options, struct error *error)
{
    const struct option_value *nodes = option(options, "nnodes");
    if (cast->hosts.count == 0)
        return master_read_nodes(spec, options, error);
    if (!fully_listed && !range_parse(nodes->text, ':', 1, 1, &(int){0}, &(int){0}))
        return fail_invalid(error, "with %s, give counts of servers and trainers, or lists of both",
                            nodes->source);
    return cast_read_nodes(cast, spec, option(options, "host")->text, error) &&
           (cast->hosts.count == 1 || master_read_rules(spec, options, error));
}

static bool read_cast(struct job_spec *spec, struct paddle_settings *settings,
                      const struct options *options, struct error *error)
{
    struct cast cast = {.arena = spec->arena};
    struct cast_entry trainers =
        cast_entry_of(option(options, "trainers"), option(options, "trainer_num"), 1);
    struct cast_entry servers =
        cast_entry_of(option(options, "servers"), option(options, "server_num"), 1);
    settings->fully_listed = !text_is_blank(trainers.list) && !text_is_blank(servers.list);
    struct cast_ports ports = {.barrier = (int)option(options, "gloo_port")->number,
                               .customary_barrier = settings->fully_listed};
    return cast_add(&cast, ROLE_TRAINER, trainers, error) >= 0 &&
           cast_add(&cast, ROLE_SERVER, servers, error) >= 0 &&
           read_nodes(spec, &cast, settings->fully_listed, options, error) &&
           nodes_read_port(spec, "FLAGS_FIXED_PORT", &ports.first, error) &&
           cast_finish(&cast, spec, ports, error);
}

bool paddle_read_ps(struct job_spec *spec, struct paddle_settings *settings,
                    const struct options *options, struct error *error)
{
    const struct option_value *count = option(options, "nproc_per_node");
    if (count->source)
        return fail_invalid(error, "%s does not apply to a parameter-server job; use --trainer_num",
                            count->source);
    const struct option_value *ips = option(options, "ips");
    if (ips->text && strchr(ips->text, ',') && !master_is_given(spec, options))
        return fail_invalid(
            error,
            "%s does not apply to a parameter-server job; use --master and --nnodes, or "
            "--servers and --trainers",
            ips->source);
    spec->dialect = &dialect;
    settings->with_gloo = option(options, "with_gloo")->text;
    struct devices devices = devices_find(spec->arena, &spec->inherited);
    settings->device_variable = paddle_device_variable(spec->arena, &devices);
    paddle_choose_logged_gpus(spec, &devices, options);
    return paddle_select_devices(spec->arena, &devices, option(options, "devices"),
                                 &settings->selections, error) &&
           read_cast(spec, settings, options, error);
}
