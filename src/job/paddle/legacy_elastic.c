#include "job/paddle/legacy_elastic.h"

#include "base/text.h"
#include "job/paddle/nodes.h"

enum {
    LAST_CALL = 120000,
    /* From the launcher, this asks whoever started it for a restart. */
    STATUS_RESTART_ME = 101,
    /* From a worker, this asks the launcher for one. */
    STATUS_RERUN = 102,
};

/* This launcher's options override their variables. */
static struct option_value setting(const struct job_spec *spec, const struct options *options,
                                   const char *name, const char *variable)
{
    struct option_value value = *option(options, name);
    if (!value.source) {
        value.text = env_get_or(&spec->inherited, variable, NULL);
        value.source = value.text ? variable : NULL;
    }
    return value;
}

struct elastic_settings {
    struct option_value server, job, size;
};

static bool find_settings(const struct job_spec *spec, const struct options *options,
                          struct elastic_settings *found)
{
    found->server = setting(spec, options, "elastic_server", "PADDLE_ELASTIC_SERVER");
    found->job = setting(spec, options, "job_id", "PADDLE_ELASTIC_JOB_ID");
    found->size = setting(spec, options, "np", "PADDLE_ELASTIC_NP");
    return found->server.source && found->job.source && found->size.source;
}

bool legacy_elastic_is_wanted(const struct job_spec *spec, const struct options *options)
{
    return option(options, "elastic_server")->source || option(options, "np")->source ||
           option(options, "elastic_pre_hook")->source ||
           find_settings(spec, options, &(struct elastic_settings){0});
}

static bool read_seconds(struct job_spec *spec, struct option_value value, millis *duration,
                         struct error *error)
{
    if (!value.source)
        return true;
    bool valid = option_value_set(spec->arena, &value, value.source, value.text, error);
    *duration = value.number;
    return valid;
}

static bool read_timeouts(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    rdzv->last_call = LAST_CALL;
    return read_seconds(spec, setting(spec, options, "elastic_timeout", "PADDLE_ELASTIC_TIMEOUT"),
                        &rdzv->last_call, error) &&
           read_seconds(spec, setting(spec, options, "node-timeout", "PADDLE_ELASTIC_TTL"),
                        &rdzv->node_timeout, error);
}

bool legacy_elastic_read(struct job_spec *spec, const struct options *options, int start_port,
                         struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    struct option_value host = setting(spec, options, "host", "POD_IP");
    struct elastic_settings settings;
    if (!find_settings(spec, options, &settings))
        return fail_invalid(
            error, "an elastic job of the legacy launcher needs --elastic_server, --job_id "
                   "and --np, or their PADDLE_ELASTIC_* variables");
    if (!rdzv_read_node_count(spec, &settings.size, error) ||
        !rdzv_read_etcd(spec, &settings.server, error) || !read_timeouts(spec, options, error) ||
        !rdzv_use_assigned_ranks(spec, &host, error))
        return false;
    rdzv->replaceable = true;
    spec->job_id = settings.job.text;
    const char *hook = option(options, "elastic_pre_hook")->text;
    spec->pre_hook = text_is_blank(hook) ? NULL : hook;
    spec->restarts.rerun_status = STATUS_RERUN;
    spec->restarts.failure_status = rdzv->min_nodes == rdzv->max_nodes ? STATUS_RESTART_ME : 0;
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    if (start_port)
        return endpoints_in_sequence(spec, start_port, error);
    endpoints_on_free_ports(spec);
    return true;
}

void legacy_elastic_describe_job(struct plan *plan)
{
    struct env *env = &plan->variables;
    env_set(env, "PADDLE_TRAINERS", strlist_join(&plan->arena, &plan->generation->hosts, ","));
    env_set(env, "DISTRIBUTED_TRAINER_ENDPOINTS", env_get(env, "PADDLE_TRAINER_ENDPOINTS"));
}
