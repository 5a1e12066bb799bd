#include "ps/fleet/role.h"

#include "base/net/ip.h"
#include "base/ports.h"
#include "base/random.h"
#include "base/secret.h"
#include "base/text.h"
#include "base/thread.h"
#include "ps/checkpoint/checksum.h"
#include "ps/wire/control_message.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#define SERVER_LIST "PADDLE_PSERVERS_IP_PORT_LIST"
#define LOOPBACK "127.0.0.1"

enum {
    /* A worker has a connection to each, and more of them make each chunk of a batch small. */
    MAX_DEFAULT_THREADS = 16
};

bool fleet_role_read_servers(struct fleet_role *role, struct arena *arena, const char *list,
                             const char *source, struct error *error)
{
    struct strlist entries = strlist_split(arena, list, ',');
    if (entries.count < 1 || entries.count > MAX_SERVERS)
        return fail_invalid(error, "%s must list from 1 to %d servers, as HOST:PORT,HOST:PORT",
                            source, MAX_SERVERS);
    role->servers = entries.count;
    role->endpoints = arena_alloc(arena, (size_t)entries.count, sizeof *role->endpoints);
    for (int i = 0; i < entries.count; i++) {
        struct endpoint *endpoint = &role->endpoints[i];
        if (!endpoint_parse(arena, entries.items[i], endpoint) || endpoint->port < 1 ||
            !host_is_valid_or_ipv6(endpoint->host))
            return fail_invalid(error, "%s: '%s' is not HOST:PORT", source, entries.items[i]);
    }
    return true;
}

bool fleet_role_find_token(struct fleet_role *role, struct arena *arena, const struct env *env,
                           struct error *error)
{
    bool is_disabled;
    role->token = secret_trim(arena, env_get(env, TOKEN_VARIABLE));
    if (role->token && !role->is_on_one_node)
        user_token_recognise(role->token);
    if (role->token)
        return true;
    if (!token_read_opt_out(env, &is_disabled, error))
        return false;
    return is_disabled ? true : user_token_read(arena, &role->token, error);
}

static bool read_number(const struct env *env, const char *name, int fallback, int min, int max,
                        int *number, struct error *error)
{
    const char *text = env_get_or(env, name, NULL);
    *number = fallback;
    if (text && !text_to_int(text, min, max, number))
        return fail_invalid(error, "%s must be from %d to %d, not '%s'", name, min, max, text);
    return true;
}

static bool find_own_entry(struct fleet_role *role, const struct env *env, struct error *error)
{
    const char *host = env_get_or(env, "POD_IP", NULL);
    int port;
    if (!read_number(env, "PADDLE_PORT", 0, 1, MAX_PORT, &port, error))
        return false;
    for (role->index = 0; role->index < role->servers; role->index++) {
        const struct endpoint *entry = &role->endpoints[role->index];
        if (entry->port == port && (!host || text_equal(entry->host, host)))
            return true;
    }
    return fail_invalid(error, "this server, at POD_IP:PADDLE_PORT = %s:%d, is not in " SERVER_LIST,
                        host ? host : "", port);
}

static void read_launcher(struct fleet_role *role, struct arena *arena, const struct env *env)
{
    struct launcher_address *launcher = &role->launcher;
    /* That file is beside the launcher's control socket. */
    const char *heartbeat = env_get_or(env, "LONGBOAT_HEARTBEAT", NULL);
    if (heartbeat)
        launcher->dir = dirname(arena_strdup(arena, heartbeat));
    launcher->server = role->is_server ? role->index : -1;
    text_to_int(env_get_or(env, "LONGBOAT_GENERATION", "0"), 0, INT32_MAX, &launcher->generation);
    role->has_predecessor = launcher->generation > 0 ||
                            !text_equal(env_get_or(env, "LONGBOAT_RESTART_COUNT", "0"), "0");
    role->is_on_one_node = env_get_or(env, "LONGBOAT_ONE_NODE", NULL) != NULL;
}

/* A job may run several scripts in turn, and a script may make several fleets. */
static const char *name_resume_file(struct arena *arena, const char *dir)
{
    static atomic_uint fleets;
    char command[BUFSIZ] = "";
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, command, sizeof command);
    close(fd);
    uint64_t digest = XXH3_64bits(command, length > 0 ? (size_t)length : 0);
    return arena_printf(arena, "%s/resume-%016" PRIx64 "-%u", dir, digest, fleets++);
}

/* Each worker would otherwise train tables of its own, and nobody would notice. */
static bool read_embedded_role(struct fleet_role *role, struct arena *arena, const struct env *env,
                               struct error *error)
{
    int workers = 1;
    text_to_int(env_get_or(env, "PADDLE_TRAINERS_NUM", env_get_or(env, "WORLD_SIZE", "1")), 1,
                INT32_MAX, &workers);
    if (workers > 1)
        return fail_invalid(error,
                            "this job has %d workers and no parameter server; start it with "
                            "longboat run --server_num 1 --trainer_num %d",
                            workers, workers);
    *role = (struct fleet_role){
        .kind = ROLE_EMBEDDED, .workers = 1, .servers = 1, .token = random_token(arena)};
    role->endpoints = arena_alloc(arena, 1, sizeof *role->endpoints);
    role->endpoints->host = LOOPBACK;
    read_launcher(role, arena, env);
    if (role->launcher.dir)
        role->resume_file = name_resume_file(arena, role->launcher.dir);
    role->launcher = (struct launcher_address){0};
    return true;
}

bool fleet_role_read(struct fleet_role *role, struct arena *arena, const struct env *env,
                     struct error *error)
{
    const char *list = env_get_or(env, SERVER_LIST, NULL);
    const char *name = env_get_or(env, "TRAINING_ROLE", NULL);
    if (!list)
        return read_embedded_role(role, arena, env, error);
    *role = (struct fleet_role){.kind = name ? ROLE_IN_JOB : ROLE_STANDALONE,
                                .is_server = name && strcasecmp(name, "PSERVER") == 0,
                                .workers = 1};
    if (!fleet_role_read_servers(role, arena, list, SERVER_LIST, error))
        return false;
    if (!name)
        return true;
    if (!role->is_server && strcasecmp(name, "TRAINER") != 0)
        return fail_invalid(
            error, "TRAINING_ROLE must be TRAINER or PSERVER for Longboat's Fleet, not %s", name);
    if (!read_number(env, "PADDLE_TRAINERS_NUM", 1, !role->is_server, MAX_TRAINERS, &role->workers,
                     error))
        return false;
    bool ok = role->is_server ? find_own_entry(role, env, error)
                              : read_number(env, "PADDLE_TRAINER_ID", 0, 0, role->workers - 1,
                                            &role->index, error);
    if (!ok)
        return false;
    read_launcher(role, arena, env);
    for (int i = 0; role->is_on_one_node && i < role->servers; i++)
        role->endpoints[i].host = LOOPBACK;
    return true;
}

int fleet_role_count_threads(const struct fleet_role *role)
{
    int local_servers = 1;
    for (int i = 0; i < role->servers; i++)
        local_servers += i != role->index &&
                         text_equal(role->endpoints[i].host, role->endpoints[role->index].host);
    int threads = thread_count_cores() / local_servers;
    return threads < 1 ? 1 : threads < MAX_DEFAULT_THREADS ? threads : MAX_DEFAULT_THREADS;
}

/* NULL for all of this machine's addresses. A name in a list may mean another address to each host
 * that reads it, and an address there may lead here through NAT. */
static const char *address_to_bind(const struct fleet_role *role, struct arena *arena)
{
    const char *host = role->endpoints[role->index].host;
    if (text_equal(host, "localhost"))
        return LOOPBACK;
    if (ip_is_numeric(host))
        return role->binds_host || ip_is_local(host) ? host : NULL;
    const char *address = role->binds_host ? host_resolve(arena, host) : NULL;
    return role->binds_host && !address ? host : address;
}

int fleet_role_listen(const struct fleet_role *role, struct error *error)
{
    struct endpoint *own = &role->endpoints[role->index];
    struct arena arena = {0};
    const char *address = address_to_bind(role, &arena);
    int listener = address ? port_listen_at(address, &own->port)
                           : port_listen((struct port_range){0}, &own->port);
    if (listener < 0) {
        const char *reason = port_explain(errno);
        error_set(error, ERROR_INVALID, "server %d cannot listen on %s: %s", role->index,
                  endpoint_format(&arena, own->host, own->port), reason);
    }
    arena_free(&arena);
    return listener;
}
