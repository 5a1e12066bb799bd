#include "ps/fleet/role.h"

#include "base/net/ip.h"
#include "base/ports.h"
#include "base/random.h"
#include "base/secret.h"
#include "base/text.h"
#include "ps/wire/control.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sched.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define SERVER_LIST "PADDLE_PSERVERS_IP_PORT_LIST"
#define LOOPBACK "127.0.0.1"

enum {
    /* A worker has a connection to each, and more of them make each piece of a batch small. */
    MAX_THREADS_UNASKED = 16
};

bool fleet_role_read_servers(struct fleet_role *casting, struct arena *arena, const char *list,
                             const char *source, struct error *error)
{
    struct strlist entries = strlist_split(arena, list, ',');
    if (entries.count < 1 || entries.count > MAX_SERVERS)
        return fail_invalid(error, "%s must list from 1 to %d servers, as HOST:PORT,HOST:PORT",
                            source, MAX_SERVERS);
    casting->servers = entries.count;
    casting->endpoints = arena_alloc(arena, (size_t)entries.count, sizeof *casting->endpoints);
    for (int i = 0; i < entries.count; i++) {
        struct endpoint *endpoint = &casting->endpoints[i];
        if (!endpoint_parse(arena, entries.items[i], endpoint) || endpoint->port < 1 ||
            !host_is_valid_or_ipv6(endpoint->host))
            return fail_invalid(error, "%s: '%s' is not HOST:PORT", source, entries.items[i]);
    }
    return true;
}

bool fleet_role_find_token(struct fleet_role *casting, struct arena *arena, const struct env *env,
                           struct error *error)
{
    bool is_waived;
    casting->token = secret_trim(arena, env_get(env, TOKEN_VARIABLE));
    if (casting->token && !casting->is_on_one_node)
        user_token_recognise(casting->token);
    return casting->token || (token_read_waiver(env, &is_waived, error) &&
                              (is_waived || user_token_read(arena, &casting->token, error)));
}

static bool read_number(const struct env *env, const char *name, int fallback, int min, int max,
                        int *number, struct error *error)
{
    const char *text = env_get_or(env, name, NULL);
    *number = fallback;
    return !text || text_to_int(text, min, max, number) ||
           fail_invalid(error, "%s must be from %d to %d, not '%s'", name, min, max, text);
}

static bool find_own_entry(struct fleet_role *casting, const struct env *env, struct error *error)
{
    const char *host = env_get_or(env, "POD_IP", NULL);
    int port;
    if (!read_number(env, "PADDLE_PORT", 0, 1, MAX_PORT, &port, error))
        return false;
    for (casting->index = 0; casting->index < casting->servers; casting->index++) {
        const struct endpoint *entry = &casting->endpoints[casting->index];
        if (entry->port == port && (!host || text_equal(entry->host, host)))
            return true;
    }
    return fail_invalid(error, "this server, at POD_IP:PADDLE_PORT = %s:%d, is not in " SERVER_LIST,
                        host ? host : "", port);
}

static void read_launcher(struct fleet_role *casting, struct arena *arena, const struct env *env)
{
    struct launcher_address *launcher = &casting->launcher;
    /* That file is beside the launcher's control socket. */
    const char *heartbeat = env_get_or(env, "LONGBOAT_HEARTBEAT", NULL);
    if (heartbeat)
        launcher->dir = dirname(arena_strdup(arena, heartbeat));
    launcher->server = casting->is_server ? casting->index : -1;
    text_to_int(env_get_or(env, "LONGBOAT_GENERATION", "0"), 0, INT32_MAX, &launcher->generation);
    casting->has_predecessor = launcher->generation > 0 ||
                               !text_equal(env_get_or(env, "LONGBOAT_RESTART_COUNT", "0"), "0");
    casting->is_on_one_node = env_get_or(env, "LONGBOAT_ONE_NODE", NULL) != NULL;
}

/* A job may run several scripts in turn, and a script may make several fleets. */
static const char *name_resume_file(struct arena *arena, const char *dir)
{
    static atomic_uint fleets;
    unsigned char digest[crypto_generichash_BYTES_MIN];
    char name[2 * sizeof digest + 1];
    char line[BUFSIZ] = "";
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, line, sizeof line);
    close(fd);
    crypto_generichash(digest, sizeof digest, (unsigned char *)line,
                       length > 0 ? (size_t)length : 0, NULL, 0);
    return arena_printf(arena, "%s/resume-%s-%u", dir,
                        sodium_bin2hex(name, sizeof name, digest, sizeof digest), fleets++);
}

/* Each worker would otherwise train tables of its own, and nobody would notice. */
static bool embed(struct fleet_role *casting, struct arena *arena, const struct env *env,
                  struct error *error)
{
    int workers = 1;
    text_to_int(env_get_or(env, "PADDLE_TRAINERS_NUM", env_get_or(env, "WORLD_SIZE", "1")), 1,
                INT32_MAX, &workers);
    if (workers > 1)
        return fail_invalid(
            error,
            "this job has %d workers and no parameter server; start it with longboat run "
            "--server_num 1 --trainer_num %d",
            workers, workers);
    *casting = (struct fleet_role){COMPANY_EMBEDDED, .workers = 1, .servers = 1,
                                   .token = random_token(arena)};
    casting->endpoints = arena_alloc(arena, 1, sizeof *casting->endpoints);
    casting->endpoints->host = LOOPBACK;
    read_launcher(casting, arena, env);
    if (casting->launcher.dir)
        casting->resume_file = name_resume_file(arena, casting->launcher.dir);
    casting->launcher = (struct launcher_address){0};
    return true;
}

bool fleet_role_read(struct fleet_role *casting, struct arena *arena, const struct env *env,
                     struct error *error)
{
    const char *list = env_get_or(env, SERVER_LIST, NULL);
    const char *role = env_get_or(env, "TRAINING_ROLE", NULL);
    if (!list)
        return embed(casting, arena, env, error);
    *casting = (struct fleet_role){role ? COMPANY_JOB : COMPANY_GUEST,
                                   role && strcasecmp(role, "PSERVER") == 0, .workers = 1};
    if (!fleet_role_read_servers(casting, arena, list, SERVER_LIST, error))
        return false;
    if (!role)
        return true;
    if (!casting->is_server && strcasecmp(role, "TRAINER") != 0)
        return fail_invalid(
            error, "TRAINING_ROLE must be TRAINER or PSERVER for Longboat's Fleet, not %s", role);
    if (!read_number(env, "PADDLE_TRAINERS_NUM", 1, !casting->is_server, MAX_TRAINERS,
                     &casting->workers, error) ||
        !(casting->is_server ? find_own_entry(casting, env, error)
                             : read_number(env, "PADDLE_TRAINER_ID", 0, 0, casting->workers - 1,
                                           &casting->index, error)))
        return false;
    read_launcher(casting, arena, env);
    for (int i = 0; casting->is_on_one_node && i < casting->servers; i++)
        casting->endpoints[i].host = LOOPBACK;
    return true;
}

int fleet_role_count_threads(const struct fleet_role *casting)
{
    cpu_set_t cpus;
    int neighbours = 1;
    for (int i = 0; i < casting->servers; i++)
        neighbours += i != casting->index && text_equal(casting->endpoints[i].host,
                                                        casting->endpoints[casting->index].host);
    int cores =
        sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : MAX_THREADS_UNASKED;
    int share = cores / neighbours;
    return share < 1 ? 1 : share < MAX_THREADS_UNASKED ? share : MAX_THREADS_UNASKED;
}

/* NULL for all of this machine's addresses. A name in a list may mean another address to each host
 * that reads it, and an address there may lead here through NAT. */
static const char *address_to_bind(const struct fleet_role *casting, struct arena *arena)
{
    const char *host = casting->endpoints[casting->index].host;
    if (text_equal(host, "localhost"))
        return LOOPBACK;
    if (ip_is_numeric(host))
        return casting->binds_host || ip_is_local(host) ? host : NULL;
    const char *address = casting->binds_host ? host_resolve(arena, host) : NULL;
    return casting->binds_host && !address ? host : address;
}

int fleet_role_listen(const struct fleet_role *casting, struct error *error)
{
    struct endpoint *own = &casting->endpoints[casting->index];
    struct arena arena = {0};
    const char *address = address_to_bind(casting, &arena);
    int listener = address ? port_listen_at(address, &own->port)
                           : port_listen((struct port_range){0}, &own->port);
    if (listener < 0) {
        const char *reason = port_explain(errno);
        error_set(error, ERROR_INVALID, "server %d cannot listen on %s: %s", casting->index,
                  endpoint_format(&arena, own->host, own->port), reason);
    }
    arena_free(&arena);
    return listener;
}
