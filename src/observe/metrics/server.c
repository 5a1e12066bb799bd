#include "observe/metrics/server.h"

#include "base/address.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/net/ip.h"
#include "base/ports.h"
#include "base/text.h"
#include "observe/history.h"
#include "observe/metrics/exposition.h"
#include "observe/metrics/http.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_CLIENTS = 32,
    CLIENT_TIMEOUT = 10000, /* from its arrival to its last byte */
    /* Scrapes in between wait and share one response, so a flood cannot hold up the supervisor. */
    SCRAPE_INTERVAL = 50,
    ACCEPT_RETRY_DELAY = 1000, /* after running out of descriptors */
    MAX_DRAINED_BYTES = 4 * HTTP_MAX_REQUEST_BYTES,
};

struct metrics_client {
    struct metrics_server *server;
    enum {
        CLIENT_UNUSED,
        CLIENT_RECEIVING,
        CLIENT_WAITING, /* for the next scrape */
        CLIENT_SENDING,
        CLIENT_DRAINING, /* to close with its bytes unread would reset the connection */
    } state;
    int fd;
    struct io_watcher *watcher;
    struct timer *timer;
    millis deadline;
    struct http_request request;
    struct buffer response;
    size_t sent;
    size_t drained;
};

struct metrics_server {
    uv_loop_t *loop;
    int listener;
    struct io_watcher *watcher;
    struct timer *retry_timer, *scrape_timer;
    millis scrape_at;               /* the earliest time for the next */
    struct launcher_record *record; /* of the events so far */
    struct arena arena;
    node_status_getter *get_status;
    void *context;
    struct metrics_client clients[MAX_CLIENTS];
};

static void close_client(void *context)
{
    struct metrics_client *client = context;
    if (client->state == CLIENT_UNUSED)
        return;
    io_watcher_free(client->watcher);
    timer_free(client->timer);
    close(client->fd);
    http_free(&client->request);
    buffer_free(&client->response);
    *client = (struct metrics_client){0};
}

static void respond(struct metrics_client *client, const char *metrics)
{
    http_respond(&client->request, metrics, &client->response);
    client->state = CLIENT_SENDING;
    io_watcher_set_events(client->watcher, UV_WRITABLE);
}

static bool would_block(ssize_t result)
{
    return result < 0 && (errno == EAGAIN || errno == EINTR);
}

static void send_more(struct metrics_client *client)
{
    ssize_t sent = send(client->fd, client->response.data + client->sent,
                        client->response.length - client->sent, MSG_NOSIGNAL);
    client->sent += sent > 0 ? (size_t)sent : 0;
    if (sent < 0 && !would_block(sent)) {
        close_client(client);
    } else if (client->sent == client->response.length) {
        shutdown(client->fd, SHUT_WR);
        client->state = CLIENT_DRAINING;
        io_watcher_set_events(client->watcher, UV_READABLE);
    }
}

static void receive_more(struct metrics_client *client)
{
    char data[4096];
    ssize_t length = recv(client->fd, data, sizeof data, 0);
    if (would_block(length))
        return;
    if (length > 0 && client->state != CLIENT_RECEIVING)
        client->drained += (size_t)length;
    if (length <= 0 || client->drained > MAX_DRAINED_BYTES) {
        close_client(client);
        return;
    }
    if (client->state != CLIENT_RECEIVING ||
        http_receive(&client->request, data, (size_t)length) == HTTP_INCOMPLETE)
        return;
    if (client->request.wants_metrics) {
        /* It may close its side and still want the response, so that is not watched for. */
        client->state = CLIENT_WAITING;
        io_watcher_set_events(client->watcher, 0);
        timer_set(client->server->scrape_timer, client->server->scrape_at);
    } else {
        respond(client, NULL);
    }
}

static void on_client(void *context)
{
    struct metrics_client *client = context;
    if (client->state == CLIENT_SENDING)
        send_more(client);
    else
        receive_more(client);
}

/* The oldest makes room, so idle connections cannot keep Prometheus out. */
static struct metrics_client *take_slot(struct metrics_server *server)
{
    struct metrics_client *oldest = server->clients;
    for (struct metrics_client *client = oldest; client < server->clients + MAX_CLIENTS; client++)
        if (client->deadline < oldest->deadline) /* an unused one's is 0 */
            oldest = client;
    close_client(oldest);
    return oldest;
}

static void on_listener(void *context)
{
    struct metrics_server *server = context;
    int fd = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        struct metrics_client *client = take_slot(server);
        *client = (struct metrics_client){
            .server = server,
            .state = CLIENT_RECEIVING,
            .fd = fd,
            .watcher = io_watcher_new(server->loop, fd, UV_READABLE, on_client, client),
            .timer = timer_new(server->loop, close_client, client),
            .deadline = clock_now() + CLIENT_TIMEOUT};
        timer_set(client->timer, client->deadline);
    } else if (!would_block(fd) && errno != ECONNABORTED) {
        io_watcher_set_events(server->watcher, 0);
        timer_set(server->retry_timer, clock_now() + ACCEPT_RETRY_DELAY);
    }
}

static void resume_accepting(void *context)
{
    io_watcher_set_events(((struct metrics_server *)context)->watcher, UV_READABLE);
}

void metrics_on_event(void *context, const char *line, size_t length)
{
    struct metrics_server *server = context;
    launcher_record_parse(server->record, line, length, "", &(struct error){0});
}

static void scrape(void *context)
{
    struct metrics_server *server = context;
    millis began = clock_now();
    struct arena arena = {0};
    struct buffer text = {0};
    struct node_status status = server->get_status(server->context, &arena);
    metrics_write(&text, &status, history_build(&arena, &server->record, 1, clock_wall()));
    for (int i = 0; i < MAX_CLIENTS; i++)
        if (server->clients[i].state == CLIENT_WAITING)
            respond(&server->clients[i], buffer_text(&text));
    buffer_free(&text);
    arena_free(&arena);
    server->scrape_at = clock_now() + clock_later(SCRAPE_INTERVAL, clock_now() - began);
}

static bool parse_endpoint(struct arena *arena, const char *text, struct endpoint *endpoint)
{
    endpoint->host = "127.0.0.1";
    if (text_to_int(text, 0, MAX_PORT, &endpoint->port))
        return true;
    if (!endpoint_parse(arena, text, endpoint))
        return false;
    return endpoint->port >= 0 && host_is_valid_or_ipv6(endpoint->host);
}

bool metrics_endpoint_is_valid(const char *endpoint)
{
    struct arena arena = {0};
    bool is_valid = parse_endpoint(&arena, endpoint, &(struct endpoint){0});
    arena_free(&arena);
    return is_valid;
}

static bool listen_at(struct arena *arena, const char *text, int *listener, struct error *error)
{
    struct endpoint at;
    if (!parse_endpoint(arena, text, &at))
        return fail_invalid(error, "--metrics-port: expected [HOST:]PORT, not '%s'", text);
    const char *ip = ip_is_numeric(at.host) ? at.host : host_resolve(arena, at.host);
    if (!ip)
        return fail_invalid(error, "--metrics-port: cannot find the address of %s", at.host);
    *listener = port_listen_at(ip, &at.port);
    if (*listener < 0) {
        int reason = errno;
        return fail_invalid(error, "--metrics-port: cannot listen at %s: %s; %s",
                            endpoint_format(arena, ip, at.port), strerror(reason),
                            reason == EADDRNOTAVAIL ? "give one of this machine's addresses"
                                                    : "give another port, or 0 for a free one");
    }
    log_info("metrics are at http://%s/metrics", endpoint_format(arena, ip, at.port));
    return true;
}

struct metrics_server *metrics_open(uv_loop_t *loop, const char *endpoint,
                                    node_status_getter *get_status, void *context,
                                    struct error *error)
{
    struct arena arena = {0};
    int listener = -1;
    bool ok = listen_at(&arena, endpoint, &listener, error);
    arena_free(&arena);
    if (!ok)
        return NULL;
    struct metrics_server *server = xcalloc(1, sizeof *server);
    *server = (struct metrics_server){
        .loop = loop,
        .listener = listener,
        .watcher = io_watcher_new(loop, listener, UV_READABLE, on_listener, server),
        .retry_timer = timer_new(loop, resume_accepting, server),
        .scrape_timer = timer_new(loop, scrape, server),
        .get_status = get_status,
        .context = context,
    };
    server->record = launcher_record_new(&server->arena);
    server->record->is_running = true;
    server->record->omits_workers = true;
    return server;
}

void metrics_close(struct metrics_server *server)
{
    if (!server)
        return;
    for (int i = 0; i < MAX_CLIENTS; i++)
        close_client(&server->clients[i]);
    io_watcher_free(server->watcher);
    timer_free(server->retry_timer);
    timer_free(server->scrape_timer);
    close(server->listener);
    arena_free(&server->arena);
    free(server);
}
