#include "job/meeting.h"

#include "base/files.h"
#include "base/net/ip.h"
#include "base/range.h"
#include "base/say.h"
#include "base/text.h"
#include "job/slurm.h"
#include "job/spec.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum {
    ETCD_PORT = 2379,
    LONGEST_SECRET = 4096,
    SHORTEST_SAFE_TOKEN = 16,
    SHORTEST_NODE_TIMEOUT = 100,
};

static const struct option_def definitions[] = {
    {"join-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "600",
     .help = "How long to wait for the other nodes, or for a lost coordinator."},
    {"node-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "30",
     .help = "A node that is silent for this long is lost. One that is cut off has killed its "
             "workers by then. The coordinator's value counts."},
    {"port-range", .value = "LOW:HIGH",
     .help = "Choose only ports in this range, so that a firewall can let them through."},
    {"port-check-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "5",
     .help = "Before workers start, how long to try the ports of other nodes. 0 skips the check."},
    {"etcd-cacert", .kind = OPTION_PATH, .value = "FILE",
     .help = "Use TLS with etcd, and trust this authority."},
    {"etcd-cert", .kind = OPTION_PATH, .value = "FILE",
     .help = "Use TLS with etcd, and show it this certificate."},
    {"etcd-key", .kind = OPTION_PATH, .value = "FILE", .help = "The key of that certificate."},
    {"etcd-user", .value = "NAME", .help = "Log in to etcd as this user."},
    {"etcd-password-file", .kind = OPTION_PATH, .value = "FILE",
     .help = "A file with that user's password. Otherwise LONGBOAT_ETCD_PASSWORD."},
    {0},
};

static const struct option_def token_definitions[] = {
    {"token-file", .kind = OPTION_PATH, .value = "FILE",
     .help = "A file with a secret that all nodes share, without which nobody can join or listen "
             "in. Otherwise LONGBOAT_TOKEN."},
    {0},
};

const struct option_group meeting_options = {"Longboat's options for several nodes", definitions,
                                             TIER_LONGBOAT};
const struct option_group token_options = {NULL, token_definitions, TIER_LONGBOAT};

bool meeting_read_size(struct job_spec *spec, const struct option_value *nodes, struct error *error)
{
    struct meeting_rules *meeting = &spec->meeting;
    if (strcasecmp(nodes->text, "auto") == 0)
        return slurm_read_allocation(spec, nodes->source, error);
    if (range_parse(nodes->text, ':', 1, MOST_NODES, &meeting->min_nodes, &meeting->max_nodes))
        return true;
    return option_refuse(
        nodes, error,
        arena_printf(spec->arena, "a number of nodes up to %d, MIN:MAX, or auto", MOST_NODES));
}

static bool skip(const char **text, const char *scheme)
{
    bool has_it = strncasecmp(*text, scheme, strlen(scheme)) == 0;
    *text += has_it ? strlen(scheme) : 0;
    return has_it;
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

bool meeting_read_etcd(struct job_spec *spec, const struct option_value *list, struct error *error)
{
    struct etcd_rules *etcd = &spec->meeting.etcd;
    struct strlist entries = strlist_split(spec->arena, list->text, ',');
    if (list->text && strchr(list->text, '@')) /* which is not repeated, to keep it out of logs */
        return refuse(error,
                      "%s has a user or password in it; use --etcd-user and LONGBOAT_ETCD_PASSWORD",
                      list->source);
    for (int i = 0; i < entries.count; i++) {
        const char *text = entries.items[i];
        struct endpoint endpoint;
        skip(&text, "etcd://");
        skip(&text, "http://");
        etcd->tls |= skip(&text, "etcds://") || skip(&text, "https://");
        if (!read_address(spec->arena, text, ETCD_PORT, &endpoint) || endpoint.port == 0)
            return option_refuse(list, error, "etcd's endpoints, such as etcd://a:2379,b:2379");
        strlist_add(spec->arena, &etcd->endpoints,
                    endpoint_format(spec->arena, endpoint.host, endpoint.port));
    }
    if (entries.count == 0)
        strlist_add(spec->arena, &etcd->endpoints,
                    endpoint_format(spec->arena, "localhost", ETCD_PORT));
    spec->meeting.way = MEET_THROUGH_ETCD;
    return true;
}

bool meeting_read_place(struct job_spec *spec, const struct option_value *place, int default_port,
                        struct error *error)
{
    const char *text = text_trim(arena_strdup(spec->arena, place->text));
    if (skip(&(const char *){text}, "etcd://") || skip(&(const char *){text}, "etcds://"))
        return meeting_read_etcd(spec, place, error);
    skip(&text, "http://");
    skip(&text, "tcp://");
    spec->meeting.way = MEET_AT_ADDRESS;
    return read_address(spec->arena, text, default_port, &spec->meeting.coordinator) ||
           option_refuse(place, error, "HOST:PORT, or etcd://HOST:PORT");
}

bool meeting_deal_ranks(struct job_spec *spec, const struct option_value *address,
                        struct error *error)
{
    struct meeting_rules *meeting = &spec->meeting;
    meeting->deals_ranks = true;
    meeting->address = text_is_blank(address->text) ? NULL : address->text;
    if (meeting->address && !host_is_valid_or_ipv6(meeting->address))
        return option_refuse(address, error, "a host name or address");
    strlist_add(spec->arena, &spec->nodes.hosts, meeting->address ? meeting->address : "localhost");
    return true;
}

static bool read_secret(struct arena *arena, const struct option_value *file, const char *otherwise,
                        const char **secret, struct error *error)
{
    errno = 0;
    char *text =
        file->text ? file_read(arena, file->text, LONGEST_SECRET) : arena_strdup(arena, otherwise);
    if (!text)
        return refuse(error, "%s: cannot read %s: %s", file->source, file->text,
                      errno && errno != EFBIG ? strerror(errno)
                                              : "it is no plain file of up to 4096 bytes");
    struct stat status; /* all after a NUL would be lost, and with it most of the secret */
    if (file->text && stat(file->text, &status) == 0 && (size_t)status.st_size > strlen(text))
        return refuse(error, "%s: %s is not text; make one with `openssl rand -hex 32`",
                      file->source, file->text);
    text = text_trim(text + (text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0));
    *secret = *text ? text : NULL;
    return *secret || !file->text || refuse(error, "%s: %s is empty", file->source, file->text);
}

bool meeting_read_token(struct arena *arena, const struct options *options, const struct env *env,
                        const char **token, struct error *error)
{
    if (!read_secret(arena, option(options, "token-file"), env_get_or(env, "LONGBOAT_TOKEN", ""),
                     token, error))
        return false;
    if (*token && strlen(*token) < SHORTEST_SAFE_TOKEN)
        say(SAY_WARNING,
            "the token is short enough to guess; `openssl rand -hex 32` makes a safe one");
    return true;
}

static bool read_pem_file(const struct option_value *value, const char **path, struct error *error)
{
    *path = value->text ? value->text : *path;
    if (*path && access(*path, R_OK) < 0)
        return refuse(error, "cannot read %s, for TLS with etcd: %s", *path, strerror(errno));
    return true;
}

static bool read_etcd_access(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    struct etcd_rules *etcd = &spec->meeting.etcd;
    etcd->prefix = etcd->prefix ? etcd->prefix : "/longboat";
    etcd->user = option(options, "etcd-user")->text;
    if (!read_pem_file(option(options, "etcd-cacert"), &etcd->ca_file, error) ||
        !read_pem_file(option(options, "etcd-cert"), &etcd->cert_file, error) ||
        !read_pem_file(option(options, "etcd-key"), &etcd->key_file, error) ||
        !read_secret(spec->arena, option(options, "etcd-password-file"),
                     env_get_or(&spec->inherited, "LONGBOAT_ETCD_PASSWORD", ""), &etcd->password,
                     error))
        return false;
    etcd->tls |= etcd->ca_file || etcd->cert_file;
    if (etcd->key_file && !etcd->cert_file)
        return refuse(error, "a key for etcd needs its certificate; give --etcd-cert");
    if (etcd->user && strchr(etcd->user, ':'))
        return refuse(error, "--etcd-user takes no password; set LONGBOAT_ETCD_PASSWORD");
    if (!etcd->user != !etcd->password)
        return refuse(error, "logging in to etcd needs --etcd-user, and --etcd-password-file or "
                             "LONGBOAT_ETCD_PASSWORD");
    return true;
}

bool meeting_read_port_range(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    const struct option_value *value = option(options, "port-range");
    struct port_range *range = &spec->ports.range;
    if (!value->text)
        return true;
    if (!range_parse(value->text, strchr(value->text, ':') ? ':' : '-', 1, LARGEST_PORT,
                     &range->low, &range->high))
        return option_refuse(value, error, "LOW:HIGH, such as 40000:40100");
    spec->ports.confined = true;
    return true;
}

static millis given_or(const struct option_value *value, millis dialects)
{
    return value->source || !dialects ? value->number : dialects;
}

bool meeting_read_options(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct meeting_rules *meeting = &spec->meeting;
    meeting->join_timeout = given_or(option(options, "join-timeout"), meeting->join_timeout);
    meeting->node_timeout = given_or(option(options, "node-timeout"), meeting->node_timeout);
    meeting->port_check_timeout = option(options, "port-check-timeout")->number;
    if (meeting->node_timeout < SHORTEST_NODE_TIMEOUT)
        return refuse(error, "--node-timeout must be 0.1 seconds or more");
    if (meeting->join_timeout == 0)
        return refuse(error, "--join-timeout must be above 0");
    if (meeting->way == MEET_NOBODY)
        return true;
    if (meeting->rank >= meeting->max_nodes && meeting->min_nodes == meeting->max_nodes)
        return refuse(error, "this node's rank is %d, but a job of %d nodes has ranks 0 to %d",
                      meeting->rank, meeting->max_nodes, meeting->max_nodes - 1);
    return meeting_read_token(spec->arena, options, &spec->inherited, &meeting->token, error) &&
           (meeting->way != MEET_THROUGH_ETCD || read_etcd_access(spec, options, error));
}

void meeting_warn_of_no_token(void)
{
    say(SAY_WARNING, "no token is set, so anyone who can reach the coordinator can join or stop "
                     "this job; give all nodes the same LONGBOAT_TOKEN or --token-file");
}

const char *meeting_place(struct arena *arena, const struct meeting_rules *meeting)
{
    if (meeting->way == MEET_THROUGH_ETCD)
        return arena_printf(arena, "etcd://%.200s",
                            strlist_join(arena, &meeting->etcd.endpoints, ","));
    return meeting->way == MEET_NOBODY
               ? "this node"
               : endpoint_format(arena, meeting->coordinator.host, meeting->coordinator.port);
}

const char *meeting_guess_address(struct arena *arena, const struct meeting_rules *meeting)
{
    const char *address = meeting->address ? meeting->address : host_own_address(arena);
    return !meeting->address && ip_is_loopback(address)
               ? arena_strdup(arena, ip_on_default_route().text)
               : address;
}
