#include "job/rdzv_options.h"

#include "base/net/ip.h"
#include "base/random.h"
#include "base/range.h"
#include "base/secret.h"
#include "base/text.h"
#include "job/secrets.h"
#include "job/slurm.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    ETCD_PORT = 2379,
    MIN_NODE_TIMEOUT = 100,
};

static const struct option_def definitions[] = {
    {"join-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1, .default_text = "600",
     .help = "How long to wait for the other nodes, or for a lost coordinator."},
    {"rejoin-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1,
     .help = "Once the job has started, how long to wait for lost nodes or a lost coordinator, if "
             "that is less than --join-timeout. For hosts that nothing starts again."},
    {"node-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "30",
     .help = "A node that is silent for this long is lost. A node that is cut off kills its own "
             "workers before then. The coordinator's value applies to all nodes."},
    {"replace-nodes", .kind = OPTION_SWITCH,
     .help = "When a node is lost or gets a stop signal, wait for its replacement, and count no "
             "restart. For schedulers that start such a node again."},
    {"port-range", .value = "LOW:HIGH",
     .help = "Choose only ports in this range, so that a firewall can let them through."},
    {"port-check-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "5",
     .help = "Before workers start, how long to try the ports of other nodes. 0 skips the check."},
    {"etcd-cacert", .kind = OPTION_PATH, .value = "FILE",
     .help = "Use TLS with etcd, and trust this certificate authority."},
    {"etcd-cert", .kind = OPTION_PATH, .value = "FILE",
     .help = "Use TLS with etcd, and present this client certificate."},
    {"etcd-key", .kind = OPTION_PATH, .value = "FILE", .help = "The key of that certificate."},
    {"etcd-user", .value = "NAME", .help = "Log in to etcd as this user."},
    {"etcd-password-file", .kind = OPTION_PATH, .value = "FILE",
     .help = "A file with that user's password. Otherwise LONGBOAT_ETCD_PASSWORD."},
    {0},
};

const struct option_group rdzv_options = {
    .title = "Longboat's options for several nodes", .options = definitions, .tier = TIER_LONGBOAT};

bool rdzv_read_node_count(struct job_spec *spec, const struct option_value *nodes,
                          struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    if (strcasecmp(nodes->text, "auto") == 0)
        return slurm_read_allocation(spec, nodes->source, error);
    struct node_count count;
    if (!node_count_parse(spec->arena, nodes->text, &count))
        return option_fail(nodes, error, NODE_COUNT_FORMS "; or auto");
    rdzv->min_nodes = count.min;
    rdzv->max_nodes = count.max;
    rdzv->node_sizes = count.sizes;
    return true;
}

static bool skip_scheme(const char **text, const char *scheme)
{
    if (strncasecmp(*text, scheme, strlen(scheme)) != 0)
        return false;
    *text += strlen(scheme);
    return true;
}

static bool read_address(struct arena *arena, const char *text, int default_port,
                         struct endpoint *endpoint)
{
    if (text_ends(text, "/"))
        text = arena_strndup(arena, text, strlen(text) - 1);
    if (!endpoint_parse(arena, text, endpoint) || !host_is_valid_or_ipv6(endpoint->host))
        return false;
    endpoint->port = endpoint->port < 0 ? default_port : endpoint->port;
    return endpoint->port >= 0;
}

bool rdzv_reject_credentials(const struct option_value *value, struct error *error)
{
    if (!value->text || !strchr(value->text, '@'))
        return true;
    return fail_invalid(
        error,
        "%s has a user or password in it; for etcd, use --etcd-user and LONGBOAT_ETCD_PASSWORD",
        value->source);
}

bool rdzv_read_etcd(struct job_spec *spec, const struct option_value *list, struct error *error)
{
    struct etcd_config *etcd = &spec->rdzv.etcd;
    struct strlist entries = strlist_split(spec->arena, list->text, ',');
    if (!rdzv_reject_credentials(list, error))
        return false;
    for (int i = 0; i < entries.count; i++) {
        const char *text = entries.items[i];
        struct endpoint endpoint;
        skip_scheme(&text, "etcd://");
        skip_scheme(&text, "http://");
        etcd->tls |= skip_scheme(&text, "etcds://");
        etcd->tls |= skip_scheme(&text, "https://");
        if (!read_address(spec->arena, text, ETCD_PORT, &endpoint) || endpoint.port == 0)
            return option_fail(list, error, "etcd's endpoints, such as etcd://a:2379,b:2379");
        strlist_add(spec->arena, &etcd->endpoints,
                    endpoint_format(spec->arena, endpoint.host, endpoint.port));
    }
    if (entries.count == 0)
        strlist_add(spec->arena, &etcd->endpoints,
                    endpoint_format(spec->arena, "localhost", ETCD_PORT));
    spec->rdzv.mode = RDZV_ETCD;
    return true;
}

bool rdzv_read_endpoint(struct job_spec *spec, const struct option_value *value, int default_port,
                        struct error *error)
{
    const char *text = text_trim(arena_strdup(spec->arena, value->text));
    if (skip_scheme(&text, "etcd://") || skip_scheme(&text, "etcds://"))
        return rdzv_read_etcd(spec, value, error);
    skip_scheme(&text, "http://");
    skip_scheme(&text, "tcp://");
    spec->rdzv.mode = RDZV_ADDRESS;
    if (!rdzv_reject_credentials(value, error))
        return false;
    if (!read_address(spec->arena, text, default_port, &spec->rdzv.coordinator))
        return option_fail(value, error, "HOST:PORT, or etcd://HOST:PORT");
    return true;
}

bool rdzv_use_assigned_ranks(struct job_spec *spec, const struct option_value *address,
                             struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    rdzv->has_assigned_ranks = true;
    rdzv->address = text_is_blank(address->text) ? NULL : address->text;
    if (rdzv->address && !host_is_valid_or_ipv6(rdzv->address))
        return option_fail(address, error, "a host name or address");
    strlist_add(spec->arena, &spec->nodes.hosts, rdzv->address ? rdzv->address : "localhost");
    return true;
}

static bool read_pem_file(const struct option_value *value, const char **path, struct error *error)
{
    *path = value->text ? value->text : *path;
    if (*path && access(*path, R_OK) < 0)
        return fail_invalid(error, "cannot read %s, for TLS with etcd: %s", *path, strerror(errno));
    return true;
}

static bool read_etcd_access(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    struct etcd_config *etcd = &spec->rdzv.etcd;
    etcd->prefix = etcd->prefix ? etcd->prefix : "/longboat";
    etcd->user = option(options, "etcd-user")->text;
    if (!read_pem_file(option(options, "etcd-cacert"), &etcd->ca_file, error) ||
        !read_pem_file(option(options, "etcd-cert"), &etcd->cert_file, error) ||
        !read_pem_file(option(options, "etcd-key"), &etcd->key_file, error) ||
        !secret_read(options, "etcd-password-file", &spec->inherited, "LONGBOAT_ETCD_PASSWORD",
                     &etcd->password, error))
        return false;
    etcd->tls |= etcd->ca_file || etcd->cert_file;
    if (etcd->key_file && !etcd->cert_file)
        return fail_invalid(error, "a key for etcd needs its certificate; give --etcd-cert");
    if (etcd->user && strchr(etcd->user, ':'))
        return fail_invalid(error, "--etcd-user takes no password; set LONGBOAT_ETCD_PASSWORD");
    if (!etcd->user != !etcd->password)
        return fail_invalid(error,
                            "logging in to etcd needs --etcd-user, and --etcd-password-file or "
                            "LONGBOAT_ETCD_PASSWORD");
    return true;
}

bool rdzv_read_port_range(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *value = option(options, "port-range");
    struct port_range *range = &spec->ports.range;
    if (!value->text)
        return true;
    if (!range_parse(value->text, strchr(value->text, ':') ? ':' : '-', 1, MAX_PORT, &range->low,
                     &range->high))
        return option_fail(value, error, "LOW:HIGH, such as 40000:40100");
    spec->ports.restricted = true;
    return true;
}

static millis given_or(const struct option_value *value, millis dialect_default)
{
    return value->source || !dialect_default ? value->number : dialect_default;
}

static bool read_token(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    if (!secret_read_given_token(options, &spec->inherited, &rdzv->token, &rdzv->no_token, error))
        return false;
    if (rdzv->token || rdzv->no_token || rdzv->mode == RDZV_NONE)
        return true;
    if (!spec->dry_run && user_token_read(spec->arena, &rdzv->token, error))
        return true;
    /* A dry run makes no file, and a job of one node needs nobody else to know its token. */
    rdzv->token = random_token(spec->arena);
    return spec->dry_run || rdzv->max_nodes == 1;
}

static bool check_link_local_scopes(const struct job_spec *spec, struct error *error)
{
    struct strlist hosts = {0};
    strlist_extend(spec->arena, &hosts, &spec->nodes.hosts);
    if (spec->rdzv.mode == RDZV_ADDRESS)
        strlist_add(spec->arena, &hosts, spec->rdzv.coordinator.host);
    for (int i = 0; i < spec->rdzv.etcd.endpoints.count; i++) {
        struct endpoint endpoint;
        endpoint_parse(spec->arena, spec->rdzv.etcd.endpoints.items[i], &endpoint);
        strlist_add(spec->arena, &hosts, endpoint.host);
    }
    for (int i = 0; i < hosts.count; i++)
        if (ip_lacks_scope(hosts.items[i]))
            return fail_invalid(
                error,
                "%s is a link-local address with no scope; add its interface, as in "
                "%s%%eth0, or give an address that is not link-local",
                hosts.items[i], hosts.items[i]);
    return true;
}

bool rdzv_read_options(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    rdzv->join_timeout = given_or(option(options, "join-timeout"), rdzv->join_timeout);
    rdzv->node_timeout = given_or(option(options, "node-timeout"), rdzv->node_timeout);
    rdzv->is_respawned = option(options, "replace-nodes")->number != 0;
    rdzv->replaceable |= rdzv->is_respawned;
    rdzv->rejoin_timeout = option(options, "rejoin-timeout")->number;
    rdzv->port_check_timeout = option(options, "port-check-timeout")->number;
    if (rdzv->node_timeout < MIN_NODE_TIMEOUT)
        return fail_invalid(error, "--node-timeout must be 0.1 seconds or more");
    if (!check_link_local_scopes(spec, error))
        return false;
    /* With no rendezvous, parameter servers still need the token, and a bad file is reported. */
    if (rdzv->mode == RDZV_NONE) {
        if (!spec->nodes.ranks && !option(options, "token-file")->text)
            return true;
        return read_token(spec, options, error);
    }
    if (rdzv->rank >= rdzv->max_nodes && rdzv->min_nodes == rdzv->max_nodes)
        return fail_invalid(error,
                            "this node's rank is %d, but a job of %d nodes has ranks 0 to %d",
                            rdzv->rank, rdzv->max_nodes, rdzv->max_nodes - 1);
    if (!read_token(spec, options, error))
        return false;
    if (rdzv->mode != RDZV_ETCD)
        return true;
    return read_etcd_access(spec, options, error);
}
