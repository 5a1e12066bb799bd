#include "ps/client/connect.h"

#include "base/log.h"
#include "base/net/dial.h"
#include "ps/wire/control_message.h"
#include "ps/wire/shm.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

enum {
    LOOKUP_TIMEOUT_MS = 5000,
    /* For one address, so that the next gets its turn. */
    HANDSHAKE_TIMEOUT_MS = 5000,
    /* An idle client may still know a run from several losses ago. */
    LOSSES_REMEMBERED = 16,
};

struct connect_attempt {
    const struct server_list *servers;
    struct connect_options options;
    struct token token;
    struct control_conn *conn;
    struct wire_welcome *welcome;
    struct error *error;
};

bool fail_for_server(const struct server_list *servers, size_t server, struct error *error,
                     enum error_kind kind, const char *problem)
{
    struct arena arena = {0};
    struct endpoint at = servers->endpoints[server];
    error_set(error, kind, "server %zu at %s: %s", server,
              endpoint_format(&arena, at.host, at.port), arena_strdup(&arena, problem));
    arena_free(&arena);
    return false;
}

static bool fail_session(const struct connect_attempt *attempt, enum session_step step)
{
    struct arena arena = {0};
    struct session_peer peer = {.host = attempt->servers->endpoints[attempt->options.server].host,
                                .version = attempt->conn->session.their_version};
    const char *reason = session_explain_error(&arena, step, peer);
    error_set(attempt->error, ERROR_INVALID, "%s", reason ? reason : "it is not Longboat's");
    arena_free(&arena);
    return false;
}

static bool handshake(struct connect_attempt *attempt, uint64_t shm_name)
{
    struct wire_hello hello = {.name = WIRE_NAME,
                               .version = WIRE_VERSION,
                               .shard = attempt->options.shard,
                               .client = attempt->options.client,
                               .has_steps = attempt->servers->has_steps,
                               .shm_name = shm_name,
                               .suites = cipher_suites()};
    for (struct long_wait wait = wait_begin(HANDSHAKE_TIMEOUT_MS); !wait_timed_out(&wait);) {
        struct frame frame = {0};
        enum session_step step = SESSION_WANTS_MORE;
        enum transfer_status status =
            control_conn_step(attempt->conn, WAIT_SLICE_MS, &step, &frame);
        if (status == TRANSFER_BROKEN)
            return fail(attempt->error, ERROR_UNAVAILABLE, "%s", strerror(errno));
        if (status == TRANSFER_WAITING && !wait_may_continue(attempt->error))
            return false;
        if (step == SESSION_OPENED) {
            /* Only a socket that has connected knows its other end. */
            hello.encrypted = encryption_applies(attempt->servers->encryption,
                                                 socket_is_local(attempt->conn->fd));
            session_send(&attempt->conn->session,
                         (struct frame){(const char *)&hello, sizeof hello});
        } else if (step != SESSION_WANTS_MORE) {
            struct expected_server wanted = {.index = (uint32_t)attempt->options.server,
                                             .servers = (uint32_t)attempt->servers->count,
                                             .encrypted = hello.encrypted};
            return step == SESSION_FRAME
                       ? welcome_read(attempt->welcome, frame, wanted, attempt->error)
                       : fail_session(attempt, step);
        }
    }
    return fail(attempt->error, ERROR_UNAVAILABLE, "it does not answer");
}

/* Each handshake listens on a new socket, or it could receive the memory of an earlier one. */
static bool handshake_with_shm(struct connect_attempt *attempt)
{
    uint64_t name = 0;
    int listener = attempt->options.shared ? shm_listen(&name) : -1;
    bool ok = handshake(attempt, name);
    if (ok && attempt->welcome->shares_memory &&
        (listener < 0 || !shm_receive(listener, SHM_BYTES, attempt->options.shared))) {
        attempt->options.shared = NULL;
        ok = fail(attempt->error, ERROR_UNAVAILABLE, "its memory cannot be shared");
    }
    if (listener >= 0)
        close(listener);
    return ok;
}

static bool try_address(struct connect_attempt *attempt, const char *ip, int port)
{
    struct control_conn *conn = attempt->conn;
    conn->fd = socket_connect(ip, port);
    if (conn->fd < 0)
        return fail(attempt->error, ERROR_UNAVAILABLE, "%s", strerror(errno));
    setsockopt(conn->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    socket_keep_alive(conn->fd);
    session_begin(&conn->session, &attempt->token, false, MAX_CONTROL_RESPONSE_BYTES);
    bool ok = handshake_with_shm(attempt);
    conn->session.token = NULL;
    if (!ok)
        control_conn_close(conn);
    return ok;
}

/* Tries each of the server's addresses once. */
static bool try_once(struct connect_attempt *attempt)
{
    struct endpoint server = attempt->servers->endpoints[attempt->options.server];
    struct addresses found;
    lookup_wait(server.host, LOOKUP_TIMEOUT_MS, &found);
    error_set(attempt->error, ERROR_UNAVAILABLE, "%s", dial_explain(DIAL_UNKNOWN_NAME));
    for (int i = 0; i < found.count && attempt->error->kind == ERROR_UNAVAILABLE; i++) {
        const struct pages *wanted = attempt->options.shared;
        if (try_address(attempt, found.items[i].text, server.port))
            return true;
        /* If only shared memory has failed, it is now turned off. */
        if (wanted != attempt->options.shared &&
            try_address(attempt, found.items[i].text, server.port))
            return true;
    }
    return false;
}

bool server_connect(const struct server_list *servers, struct connect_options options,
                    struct control_conn *conn, struct wire_welcome *welcome, struct error *error)
{
    struct error problem;
    struct connect_attempt attempt = {.servers = servers,
                                      .options = options,
                                      .conn = conn,
                                      .welcome = welcome,
                                      .error = &problem};
    token_make(&attempt.token, servers->token);
    *conn = NO_CONTROL_CONN;
    while (!try_once(&attempt)) {
        fail_for_server(servers, options.server, &problem, problem.kind, problem.message);
        if (problem.kind != ERROR_UNAVAILABLE ||
            (servers->skips_retries && *servers->skips_retries))
            return fail(error, problem.kind, "%s", problem.message);
        if (wait_timed_out(&options.wait))
            return fail(error, ERROR_UNAVAILABLE, "%s; gave up after %g s (timeout)",
                        problem.message, clock_seconds(options.wait.timeout));
        if (wait_should_log(&options.wait))
            log_info("waiting for %s", problem.message);
        poll(NULL, 0,
             (int)clock_earlier(1 + (clock_now() - options.wait.since) / 8, WAIT_SLICE_MS));
        if (!wait_may_continue(error))
            return false;
    }
    return true;
}

bool server_connect_control(const struct server_list *servers, size_t server,
                            struct control_conn *conn, struct error *error)
{
    struct connect_options options = {
        .server = server, .shard = NO_SHARD, .wait = wait_begin(servers->timeout)};
    return server_connect(servers, options, conn, &(struct wire_welcome){0}, error);
}

/* ---- Lost updates ---- */

struct server_versions {
    struct table_version latest;
    uint64_t lost_runs[LOSSES_REMEMBERED];
    size_t losses;
};

struct seen_versions {
    pthread_mutex_t lock;
    struct server_versions *servers;
};

struct seen_versions *seen_versions_new(struct arena *arena, int servers)
{
    struct seen_versions *seen = arena_alloc(arena, 1, sizeof *seen);
    pthread_mutex_init(&seen->lock, NULL);
    seen->servers = arena_alloc(arena, (size_t)servers, sizeof *seen->servers);
    return seen;
}

void seen_versions_note(struct seen_versions *seen, size_t server, struct table_version version)
{
    pthread_mutex_lock(&seen->lock);
    struct table_version *latest = &seen->servers[server].latest;
    /* Until a new run has changed anything, the one before it is what could still be lost. */
    if (version.version > (latest->run == version.run ? latest->version : 0))
        *latest = version;
    pthread_mutex_unlock(&seen->lock);
}

static bool seen_versions_has(struct seen_versions *seen, size_t server)
{
    pthread_mutex_lock(&seen->lock);
    bool has = seen->servers[server].latest.version > 0;
    pthread_mutex_unlock(&seen->lock);
    return has;
}

static bool is_newly_lost(struct server_versions *server, struct table_version version,
                          const struct wire_welcome *welcome)
{
    if (version.version == 0 || version.run == welcome->run)
        return false;
    for (size_t i = 0; i < welcome->ancestor_count; i++)
        if (welcome->ancestors[i].run == version.run &&
            welcome->ancestors[i].version >= version.version)
            return false;
    for (size_t i = 0; i < LOSSES_REMEMBERED; i++)
        if (server->lost_runs[i] == version.run)
            return false;
    server->lost_runs[server->losses++ % LOSSES_REMEMBERED] = version.run;
    return true;
}

bool server_check_for_loss(const struct server_list *servers, size_t server,
                           struct table_version own, const struct wire_welcome *welcome,
                           struct error *error)
{
    if (!servers->seen || welcome->on_loss == LOSS_UNCHECKED)
        return true;
    struct server_versions *versions = &servers->seen->servers[server];
    pthread_mutex_lock(&servers->seen->lock);
    bool lacks_latest = is_newly_lost(versions, versions->latest, welcome);
    bool lacks_own = is_newly_lost(versions, own, welcome);
    pthread_mutex_unlock(&servers->seen->lock);
    if (!lacks_latest && !lacks_own)
        return true;
    if (welcome->on_loss == LOSS_WARNS) {
        log_warning("server %zu has started again from its last save, and its later updates are "
                    "lost (checkpoint_interval)",
                    server);
        return true;
    }
    return fail_for_server(
        servers, server, error, ERROR_FAILED,
        "it has started again, and has lost pushes that it had acknowledged; load a checkpoint and "
        "train on from there, or give the servers a checkpoint_interval to accept such a loss");
}

bool servers_check_for_loss(const struct server_list *servers, bool waits, struct error *error)
{
    static const atomic_bool always = true;
    struct server_list list = *servers;
    if (!waits)
        list.skips_retries = &always;
    for (size_t server = 0; server < (size_t)list.count; server++) {
        struct connect_options options = {
            .server = server, .shard = NO_SHARD, .wait = wait_begin(list.timeout)};
        struct control_conn conn;
        struct wire_welcome welcome;
        if (!seen_versions_has(list.seen, server))
            continue;
        if (!server_connect(&list, options, &conn, &welcome, error)) {
            if (waits)
                return false;
            continue;
        }
        control_conn_close(&conn);
        if (!server_check_for_loss(&list, server, (struct table_version){0}, &welcome, error))
            return false;
    }
    return true;
}
