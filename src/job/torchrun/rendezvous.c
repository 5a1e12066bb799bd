#include "job/torchrun/rendezvous.h"

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "job/rdzv_options.h"
#include "job/slurm.h"

#include <string.h>

enum {
    STATIC_PORT = 29500,
};

/* The keys of --rdzv-conf, with torchrun's defaults. Those that it needs for its own store are
 * read and not used. */
static const struct option_def conf_keys[] = {
    {"join_timeout", .kind = OPTION_SECONDS},
    {"timeout", .kind = OPTION_SECONDS, .default_text = "900"},
    {"last_call_timeout", .kind = OPTION_SECONDS, .default_text = "30"},
    {"keep_alive_interval", .kind = OPTION_SECONDS, .default_text = "5"},
    {"keep_alive_max_attempt", .kind = OPTION_INTEGER, .default_text = "3", .min = 1, .max = 1000},
    {"is_host", .kind = OPTION_BOOLEAN},
    {"protocol", .kind = OPTION_CHOICE, .value = "http|https"},
    {"ca_cert cacert"},
    {"ssl_cert cert"},
    {"ssl_cert_key key"},
    {"etcd_prefix"},
    {"store_type", .kind = OPTION_CHOICE, .value = "tcp|file"},
    {"read_timeout close_timeout heartbeat_timeout use_libuv rank"},
    {"help", .kind = OPTION_SWITCH},
    {0},
};

static bool is_known_key(struct arena *arena, const char *key)
{
    for (const struct option_def *def = conf_keys; def->kind != OPTION_SWITCH; def++) {
        struct strlist names = strlist_split(arena, def->names, ' ');
        if (strlist_find(&names, key) >= 0)
            return true;
    }
    return false;
}

/* No value is repeated in a message unless its key is known, since it may be a password. */
static bool parse_conf(const struct job_spec *spec, const struct option_value *given,
                       struct options *conf, struct error *error)
{
    static const struct option_group group = {.options = conf_keys, .tier = TIER_NATIVE};
    struct arena *arena = spec->arena;
    struct strlist pairs = strlist_split(arena, given->text, ',');
    struct strlist words = {0};
    for (int i = 0; i < pairs.count; i++) {
        const char *pair = pairs.items[i];
        const char *equals = strchr(pair, '=');
        if (!equals || equals == pair || !equals[1])
            return fail_invalid(error, "%s: entry %d is not KEY=VALUE", given->source, i + 1);
        const char *key = text_trim(arena_strndup(arena, pair, (size_t)(equals - pair)));
        if (spec->rdzv.max_nodes == 1)
            continue;
        if (is_known_key(arena, key))
            strlist_add(
                arena, &words,
                arena_printf(arena, "--%s=%s", key, text_trim(arena_strdup(arena, equals + 1))));
        else
            log_warning("%s: %s is not a setting that Longboat knows", given->source, key);
    }
    strlist_add(arena, &words, "--");
    if (options_parse(conf, arena, (const struct option_group *const[]){&group, NULL}, words.items,
                      error))
        return true;
    return fail_invalid(error, "%s: %s", given->source,
                        arena_strdup(arena, error->message + strlen("--")));
}

/* torchrun's older back ends call it `timeout`, which the others ignore. */
static millis join_timeout_of(const char *backend, const struct options *conf)
{
    const struct option_value *timeout = option(conf, "timeout");
    const struct option_value *join = option(conf, "join_timeout");
    if (text_equal(backend, "static") || text_equal(backend, "etcd"))
        return join->source && !timeout->source ? join->number : timeout->number;
    if (timeout->source && !join->source)
        log_info("--rdzv-conf timeout does not count with the %s back end, as in torchrun; "
                 "join_timeout limits the wait for other nodes",
                 backend);
    return join->number;
}

static void apply_conf(struct rdzv_config *rdzv, const char *backend, const struct options *conf)
{
    const struct option_value *interval = option(conf, "keep_alive_interval");
    const struct option_value *attempts = option(conf, "keep_alive_max_attempt");
    if (interval->source || attempts->source)
        rdzv->node_timeout = interval->number * attempts->number;
    rdzv->join_timeout = join_timeout_of(backend, conf);
    rdzv->last_call = option(conf, "last_call_timeout")->number;
    if (option(conf, "is_host")->source)
        rdzv->host_policy = option(conf, "is_host")->number ? RDZV_HOST_ALWAYS : RDZV_HOST_NEVER;
    rdzv->etcd.tls |= text_equal(option(conf, "protocol")->text, "https");
    rdzv->etcd.ca_file = option(conf, "ca_cert")->text;
    rdzv->etcd.cert_file = option(conf, "ssl_cert")->text;
    rdzv->etcd.key_file = option(conf, "ssl_cert_key")->text;
    rdzv->etcd.prefix = option(conf, "etcd_prefix")->text;
}

static bool read_static_address(struct job_spec *spec, const struct options *options, int port,
                                struct endpoint *found, struct error *error)
{
    const struct option_value *endpoint = option(options, "rdzv-endpoint");
    const struct option_value *address = option(options, "master-addr");
    if (!text_is_blank(endpoint->text)) {
        if (!rdzv_reject_credentials(endpoint, error))
            return false;
        if (!endpoint_parse(spec->arena, endpoint->text, found) || found->port < 0)
            return option_fail(endpoint, error, "HOST:PORT");
        return true;
    }
    if (option(options, "master-port")->source)
        port = (int)option(options, "master-port")->number;
    if (!endpoint_parse(spec->arena, arena_printf(spec->arena, "%s:%d", address->text, port),
                        found))
        return option_fail(address, error, "a host name or address");
    return true;
}

static bool read_single_node(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    const char *backend = option(options, "rdzv-backend")->text;
    const struct option_value *node_rank = option(options, "node-rank");
    bool is_static = text_equal(backend, "static");
    bool has_address = !text_is_blank(option(options, "rdzv-endpoint")->text) ||
                       option(options, "master-port")->source;
    bool standalone = option(options, "standalone")->number || (is_static && !has_address);
    const char *local = option(options, "local-addr")->text;
    struct endpoint store = {.host = text_is_blank(local) ? "localhost" : local};
    if (is_static && !standalone && node_rank->number != 0)
        return option_fail(node_rank, error, "0 in a job of one node");
    if (is_static && !standalone && !read_static_address(spec, options, 0, &store, error))
        return false;
    if (!standalone && text_starts(backend, "etcd"))
        log_info("a job on one node needs no rendezvous, so etcd is not contacted");

    const char *id = option(options, "rdzv-id")->text;
    spec->job_id = standalone || !*id ? random_uuid(spec->arena) : id;
    strlist_add(spec->arena, &spec->nodes.hosts, store.host);
    spec->ports.store_port = store.port;
    spec->ports.store_source = store.port ? STORE_ON_FIXED_PORT : STORE_ON_FREE_PORT;
    return true;
}

static bool read_coordinator(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const char *backend = option(options, "rdzv-backend")->text;
    const struct option_value *endpoint = option(options, "rdzv-endpoint");
    if (text_starts(backend, "etcd"))
        return rdzv_read_etcd(spec, endpoint, error);
    if (rdzv->from_slurm && text_is_blank(endpoint->text) &&
        !option(options, "master-addr")->source) {
        const struct option_value *port = option(options, "master-port");
        if (!slurm_read_coordinator(spec, error))
            return false;
        if (port->source)
            rdzv->coordinator.port = (int)port->number;
        return true;
    }
    if (text_equal(backend, "c10d") && !text_is_blank(endpoint->text))
        return rdzv_read_endpoint(spec, endpoint, DEFAULT_RDZV_PORT, error);
    if (text_is_blank(endpoint->text) && !option(options, "master-addr")->source)
        log_warning(
            "with no --master-addr or --rdzv-endpoint, only nodes on the same machine can join");
    rdzv->mode = RDZV_ADDRESS;
    return read_static_address(spec, options,
                               text_equal(backend, "c10d") ? DEFAULT_RDZV_PORT : STATIC_PORT,
                               &rdzv->coordinator, error);
}

static void read_node_rank(struct rdzv_config *rdzv, const struct options *options)
{
    const struct option_value *rank = option(options, "node-rank");
    if (!rank->source || rdzv->from_slurm)
        return;
    /* Batch scripts often pass the same rank to every node, which torchrun ignores. */
    if (text_equal(option(options, "rdzv-backend")->text, "static"))
        rdzv->rank = (int)rank->number;
    else if (rank->number > 0)
        log_info("%s counts only with --rdzv-backend static, as in torchrun", rank->source);
    if (rdzv->rank == 0 && rdzv->host_policy == RDZV_HOST_IF_LOCAL)
        rdzv->host_policy = RDZV_HOST_IF_UNREACHABLE;
}

bool torchrun_read_rendezvous(struct job_spec *spec, const struct options *options,
                              struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const struct option_value *standalone = option(options, "standalone");
    struct options conf;
    if (!rdzv_read_port_range(spec, options, error) ||
        !rdzv_read_node_count(spec, option(options, "nnodes"), error))
        return false;
    if (standalone->number && rdzv->min_nodes > 1)
        return fail_invalid(error, "%s runs one node, and the job needs %d", standalone->source,
                            rdzv->min_nodes);
    rdzv->max_nodes = standalone->number ? 1 : rdzv->max_nodes;
    if (!parse_conf(spec, option(options, "rdzv-conf"), &conf, error))
        return false;
    if (rdzv->max_nodes == 1) {
        rdzv->node_sizes = NULL;
        return read_single_node(spec, options, error);
    }
    rdzv->endpoint_option = "--rdzv-endpoint";
    rdzv->sort_by_name = !text_equal(option(options, "rdzv-backend")->text, "static");
    apply_conf(rdzv, option(options, "rdzv-backend")->text, &conf);
    read_node_rank(rdzv, options);
    if (text_equal(option(&conf, "store_type")->text, "file"))
        return fail_invalid(error, "store_type=file is not supported: nodes join over TCP; give "
                                   "--rdzv-endpoint HOST:PORT");
    spec->job_id = option(options, "rdzv-id")->text;
    if (!read_coordinator(spec, options, error))
        return false;
    return rdzv_use_assigned_ranks(spec, option(options, "local-addr"), error);
}
