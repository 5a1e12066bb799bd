#include "ps/client/reach.h"

#include "base/log.h"
#include "base/net/dial.h"
#include "ps/wire/control.h"
#include "ps/wire/shared.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
    LOOKUP_TIMEOUT = 5000,
    /* For one address, so that the next gets its turn. */
    HANDSHAKE_TIMEOUT = 5000,
};

struct attempt {
    const struct server_list *servers;
    struct approach approach;
    struct token token;
    bool is_encrypted; /* as asked for on this connection */
    struct line *line;
    struct wire_welcome *welcome;
    struct error *error;
};

bool server_blame(const struct server_list *servers, size_t server, struct error *error,
                  enum error_kind kind, const char *problem)
{
    struct arena arena = {0};
    struct endpoint at = servers->endpoints[server];
    error_set(error, kind, "server %zu at %s: %s", server,
              endpoint_format(&arena, at.host, at.port), arena_strdup(&arena, problem));
    arena_free(&arena);
    return false;
}

static bool read_welcome(const struct attempt *attempt, struct frame frame)
{
    struct wanted_server wanted = {(uint32_t)attempt->approach.server,
                                   (uint32_t)attempt->servers->count, attempt->is_encrypted};
    return welcome_read(attempt->welcome, frame, wanted, attempt->error);
}

static bool object(const struct attempt *attempt, enum session_step step)
{
    struct arena arena = {0};
    struct session_peer peer = {.host = attempt->servers->endpoints[attempt->approach.server].host,
                                .version = attempt->line->session.their_version};
    const char *objection = session_explain_error(&arena, step, peer);
    error_set(attempt->error, ERROR_INVALID, "%s", objection ? objection : "it is not Longboat's");
    arena_free(&arena);
    return false;
}

static bool shake_hands(struct attempt *attempt, uint64_t invitation)
{
    struct wire_hello hello = {.name = WIRE_NAME,
                               .version = WIRE_VERSION,
                               .shard = attempt->approach.shard,
                               .client = attempt->approach.client,
                               .takes_steps = attempt->servers->takes_steps,
                               .invitation = invitation,
                               .suites = cipher_suites()};
    for (struct wait wait = wait_begin(HANDSHAKE_TIMEOUT); !wait_is_over(&wait);) {
        struct frame frame = {0};
        enum session_step step = SESSION_WANTS_MORE;
        enum transfer transfer = line_step(attempt->line, WAIT_SLICE, &step, &frame);
        if (transfer == TRANSFER_BROKEN)
            return fail(attempt->error, ERROR_TIMED_OUT, "%s", strerror(errno));
        if (transfer == TRANSFER_WAITING && !waiting_goes_on(attempt->error))
            return false;
        if (step == SESSION_OPENED) {
            /* Only a socket that has connected knows its other end. */
            hello.encrypted = attempt->is_encrypted = encryption_applies(
                attempt->servers->encryption, socket_is_local(attempt->line->fd));
            session_send(&attempt->line->session,
                         (struct frame){(const char *)&hello, sizeof hello});
        } else if (step != SESSION_WANTS_MORE) {
            return step == SESSION_FRAME ? read_welcome(attempt, frame) : object(attempt, step);
        }
    }
    return fail(attempt->error, ERROR_TIMED_OUT, "it does not answer");
}

/* Each handshake has its own invitation, or an earlier one's memory could be taken for this one's.
 */
static bool shake_hands_and_share(struct attempt *attempt)
{
    uint64_t name = 0;
    int invitation = attempt->approach.shared ? shared_invite(&name) : -1;
    bool is_welcome = shake_hands(attempt, name);
    if (is_welcome && attempt->welcome->shares_memory &&
        (invitation < 0 || !shared_accept(invitation, SHARED_BYTES, attempt->approach.shared))) {
        attempt->approach.shared = NULL;
        is_welcome = fail(attempt->error, ERROR_TIMED_OUT, "its memory cannot be shared");
    }
    if (invitation >= 0)
        close(invitation);
    return is_welcome;
}

static bool try_address(struct attempt *attempt, const char *ip, int port)
{
    struct line *line = attempt->line;
    if ((line->fd = socket_connect(ip, port)) < 0)
        return fail(attempt->error, ERROR_TIMED_OUT, "%s", strerror(errno));
    setsockopt(line->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    socket_keep_alive(line->fd);
    session_begin(&line->session, &attempt->token, false, MAX_CONTROL_ANSWER);
    bool is_welcome = shake_hands_and_share(attempt);
    line->session.token = NULL;
    if (!is_welcome)
        line_close(line);
    return is_welcome;
}

/* The error's kind is ERROR_TIMED_OUT if another try may help. */
static bool try_once(struct attempt *attempt)
{
    struct endpoint server = attempt->servers->endpoints[attempt->approach.server];
    struct addresses found;
    lookup_wait(server.host, LOOKUP_TIMEOUT, &found);
    error_set(attempt->error, ERROR_TIMED_OUT, "%s", dial_explain(DIAL_UNKNOWN_NAME));
    for (int i = 0; i < found.count && attempt->error->kind == ERROR_TIMED_OUT; i++) {
        const struct pages *wanted = attempt->approach.shared;
        if (try_address(attempt, found.items[i].text, server.port) ||
            (wanted != attempt->approach.shared && /* only the sharing has failed */
             try_address(attempt, found.items[i].text, server.port)))
            return true;
    }
    return false;
}

bool server_reach(const struct server_list *servers, struct approach approach, struct line *line,
                  struct wire_welcome *welcome, struct error *error)
{
    struct error problem;
    struct attempt attempt = {servers, approach, .line = line, welcome, &problem};
    token_make(&attempt.token, servers->token);
    *line = NO_LINE;
    while (!try_once(&attempt)) {
        server_blame(servers, approach.server, &problem, problem.kind, problem.message);
        if (problem.kind != ERROR_TIMED_OUT || (servers->is_hurried && *servers->is_hurried))
            return fail(error, problem.kind, "%s", problem.message);
        if (wait_is_over(&approach.wait))
            return fail(error, ERROR_TIMED_OUT, "%s; gave up after %g s (timeout)", problem.message,
                        clock_seconds(approach.wait.patience));
        if (wait_is_news(&approach.wait))
            log_info("waiting for %s", problem.message);
        poll(NULL, 0, (int)clock_earlier(1 + (clock_now() - approach.wait.since) / 8, WAIT_SLICE));
        if (!waiting_goes_on(error))
            return false;
    }
    return true;
}

bool server_reach_control(const struct server_list *servers, size_t server, struct line *line,
                          struct error *error)
{
    return server_reach(servers,
                        (struct approach){server, NO_SHARD, 0, wait_begin(servers->patience)}, line,
                        &(struct wire_welcome){0}, error);
}

bool server_check_for_loss(const struct server_list *servers, size_t server,
                           struct table_version own, const struct wire_welcome *welcome,
                           struct error *error)
{
    if (!servers->seen || welcome->on_loss == LOSS_UNCHECKED ||
        !seen_versions_find_loss(servers->seen, server, own, welcome))
        return true;
    if (welcome->on_loss == LOSS_WARNS) {
        log_warning(
            "server %zu has started again from its last save, and its later updates are lost "
            "(checkpoint_interval)",
            server);
        return true;
    }
    return server_blame(servers, server, error, ERROR_FAILED,
                        "it has started again, and has lost pushes that it had acknowledged; load "
                        "a checkpoint and train on from there, or give the servers a "
                        "checkpoint_interval to accept such a loss");
}

bool servers_check_for_loss(const struct server_list *servers, bool waits, struct error *error)
{
    static const atomic_bool always = true;
    struct server_list list = *servers;
    if (!waits)
        list.is_hurried = &always;
    for (size_t server = 0; server < (size_t)list.count; server++) {
        struct approach approach = {
            .server = server, .shard = NO_SHARD, .wait = wait_begin(list.patience)};
        struct line line;
        struct wire_welcome welcome;
        if (!seen_versions_has(list.seen, server))
            continue;
        if (!server_reach(&list, approach, &line, &welcome, error)) {
            if (waits)
                return false;
            continue;
        }
        line_close(&line);
        if (!server_check_for_loss(&list, server, (struct table_version){0}, &welcome, error))
            return false;
    }
    return true;
}
