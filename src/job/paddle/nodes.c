#include "job/paddle/nodes.h"

#include "base/address.h"
#include "base/text.h"
#include "job/generation.h"

bool nodes_read_list(struct job_spec *spec, const char *source, const char *list,
                     struct error *error)
{
    struct strlist *hosts = &spec->nodes.hosts;
    *hosts = strlist_split(spec->arena, list, ',');
    if (hosts->count < 1 || hosts->count > MAX_NODES)
        return fail_invalid(error, "%s must list from 1 to %d nodes", source, MAX_NODES);
    for (int i = 0; i < hosts->count; i++) {
        if (!host_is_valid(hosts->items[i]))
            return fail_invalid(error, "%s: '%s' is not a host name or an IPv4 address", source,
                                hosts->items[i]);
        if (strlist_find(hosts, hosts->items[i]) < i)
            return fail_invalid(error, "%s lists %s twice", source, hosts->items[i]);
    }
    return true;
}

static bool find_by_address(struct job_spec *spec, const char *source, struct error *error)
{
    const struct strlist *hosts = &spec->nodes.hosts;
    int *self = &spec->nodes.self;
    for (int i = 0; i < hosts->count; i++) {
        if (!host_is_local(spec->arena, hosts->items[i]))
            continue;
        if (*self >= 0)
            return fail_invalid(error,
                                "both %s and %s in %s are this machine; choose one with --host",
                                hosts->items[*self], hosts->items[i], source);
        *self = i;
    }
    if (*self < 0)
        return fail_invalid(
            error, "none of the nodes in %s is this machine (%s); name its entry with --host",
            source, spec->host);
    return true;
}

bool nodes_find_self(struct job_spec *spec, const char *source, const char *own_address,
                     struct error *error)
{
    const struct strlist *hosts = &spec->nodes.hosts;
    int *self = &spec->nodes.self;
    if (hosts->count == 1)
        return true;
    if (!text_is_blank(own_address)) {
        *self = strlist_find(hosts, own_address);
        if (*self < 0)
            return fail_invalid(error,
                                "this node's address %s (from --host or POD_IP) is not in %s",
                                own_address, source);
        return true;
    }
    *self = strlist_find(hosts, spec->host);
    if (*self < 0)
        *self = strlist_find(hosts, host_own_address(spec->arena));
    return *self >= 0 || find_by_address(spec, source, error);
}

bool nodes_own_address(struct job_spec *spec, const struct option_value *host, const char **address,
                       struct error *error)
{
    *address = text_is_blank(host->text) ? host_own_address(spec->arena) : host->text;
    return host_is_valid(*address) || option_fail(host, error, "a host name or an IPv4 address");
}

bool nodes_on_paddle_cloud(const struct job_spec *spec)
{
    const struct env *env = &spec->inherited;
    return env_get(env, "PADDLE_TRAINERS") && env_get(env, "POD_IP") &&
           env_get(env, "PADDLE_TRAINER_ID") && env_get(env, "TRAINER_PORTS_NUM");
}

bool nodes_read_rank(struct job_spec *spec, struct error *error)
{
    const char *rank = env_get_or(&spec->inherited, "PADDLE_TRAINER_ID", "0");
    int count = spec->nodes.hosts.count;
    if (!text_to_int(rank, 0, count - 1, &spec->nodes.self))
        return fail_invalid(
            error,
            "PADDLE_TRAINER_ID is '%s', which is not the rank of one of the %d node%s in "
            "PADDLE_TRAINERS",
            rank, count, plural(count));
    return true;
}

bool nodes_read_port(const struct job_spec *spec, const char *name, int *port, struct error *error)
{
    const char *text = env_get_or(&spec->inherited, name, NULL);
    if (text && !text_to_int(text, 1, MAX_PORT, port))
        return fail_invalid(error, "%s: expected a port, not '%s'", name, text);
    return true;
}

bool nodes_assign_ports(struct job_spec *spec, int first_port, bool chose, struct error *error)
{
    if (!chose && spec->ports.restricted)
        first_port = spec->ports.range.low;
    if (!endpoints_in_sequence(spec, first_port, error))
        return false;
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    spec->ports.endpoints_may_move = !chose && spec->nodes.hosts.count == 1;
    return true;
}
