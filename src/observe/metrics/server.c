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
    /* Scrapes in between wait and share one answer, so a flood cannot hold up the supervisor. */
    SCRAPE_INTERVAL = 50,
    PAUSE_WITHOUT_FILES = 1000,
};

struct client {
    struct metrics_server *server;
    enum {
        CLIENT_ABSENT,
        CLIENT_ASKING,
        CLIENT_WAITING,
        CLIENT_READING,
        CLIENT_LEAVING, /* to close with its bytes unread would reset the connection */
    } state;
    int fd;
    struct io_watcher *watch;
    millis deadline;
    struct http_request request;
    struct buffer response;
    size_t sent;
    size_t passed_over;
};

struct metrics_server {
    uv_loop_t *loop;
    int listener;
    struct io_watcher *watch; /* NULL during a pause */
    struct timer *timer;
    millis listen_at, scrape_at;
    json_t *record; /* of the events so far */
    json_t *(*status)(void *context);
    void *context;
    struct client clients[MAX_CLIENTS];
};

static void drop(struct client *client)
{
    if (client->state == CLIENT_ABSENT)
        return;
    io_watcher_free(client->watch);
    close(client->fd);
    http_free(&client->request);
    buffer_free(&client->response);
    *client = (struct client){0};
}

static void schedule(struct metrics_server *server)
{
    millis next = server->watch ? NEVER : server->listen_at;
    for (struct client *client = server->clients; client < server->clients + MAX_CLIENTS;
         client++) {
        if (client->state != CLIENT_ABSENT)
            next = clock_earlier(next, client->deadline);
        if (client->state == CLIENT_WAITING)
            next = clock_earlier(next, server->scrape_at);
    }
    timer_set(server->timer, next);
}

static void respond(struct client *client, const char *metrics)
{
    http_respond(&client->request, metrics, &client->response);
    client->state = CLIENT_READING;
    io_watcher_set_events(client->watch, UV_WRITABLE);
}

static bool should_try_again(ssize_t result)
{
    return result < 0 && (errno == EAGAIN || errno == EINTR);
}

static void send_more(struct client *client)
{
    ssize_t sent = send(client->fd, client->response.data + client->sent,
                        client->response.length - client->sent, MSG_NOSIGNAL);
    if (sent < 0) {
        if (!should_try_again(sent))
            drop(client);
    } else if ((client->sent += (size_t)sent) == client->response.length) {
        shutdown(client->fd, SHUT_WR);
        client->state = CLIENT_LEAVING;
        io_watcher_set_events(client->watch, UV_READABLE);
    }
}

static void receive_more(struct client *client)
{
    char data[4096];
    ssize_t length = recv(client->fd, data, sizeof data, 0);
    if (should_try_again(length))
        return;
    if (length <= 0 || (client->state != CLIENT_ASKING && (client->passed_over += (size_t)length) >
                                                              (size_t)4 * HTTP_LARGEST_REQUEST)) {
        drop(client);
    } else if (client->state == CLIENT_ASKING &&
               http_receive(&client->request, data, (size_t)length)) {
        if (client->request.wants_metrics) {
            /* It may close its side and still await the answer, so that is not watched for. */
            client->state = CLIENT_WAITING;
            io_watcher_set_events(client->watch, 0);
        } else {
            respond(client, NULL);
        }
    }
}

static void on_client(void *context)
{
    struct client *client = context;
    struct metrics_server *server = client->server;
    if (client->state == CLIENT_READING)
        send_more(client);
    else
        receive_more(client);
    schedule(server);
}

/* The oldest makes room, so idle connections cannot keep Prometheus out. */
static struct client *free_place(struct metrics_server *server)
{
    struct client *oldest = server->clients;
    for (struct client *client = oldest; client < server->clients + MAX_CLIENTS; client++)
        if (client->deadline < oldest->deadline) /* an absent one's is 0 */
            oldest = client;
    drop(oldest);
    return oldest;
}

static void on_listener(void *context)
{
    struct metrics_server *server = context;
    int fd = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        struct client *client = free_place(server);
        *client = (struct client){server, CLIENT_ASKING, fd,
                                  io_watcher_new(server->loop, fd, UV_READABLE, on_client, client),
                                  clock_now() + CLIENT_TIMEOUT};
        http_begin(&client->request);
    } else if (!should_try_again(fd) && errno != ECONNABORTED) {
        io_watcher_free(server->watch);
        server->watch = NULL;
        server->listen_at = clock_now() + PAUSE_WITHOUT_FILES;
    }
    schedule(server);
}

void metrics_on_event(void *server, const char *line, size_t length)
{
    json_t *record = ((struct metrics_server *)server)->record;
    const json_t *attempts = json_object_get(record, "attempts");
    history_record_read(record, line, length, NULL, "", &(struct error){0});
    /* Only the newest attempt is still added to, and metrics need no older one's workers. */
    const json_t *previous = json_array_get(attempts, json_array_size(attempts) - 2);
    if (json_object_get(previous, "end"))
        json_array_clear(json_object_get(previous, "workers"));
}

static void scrape(struct metrics_server *server)
{
    millis began = clock_now();
    json_t *status = server->status(server->context);
    json_t *records = json_pack("[O]", server->record);
    json_t *history = history_fold(records, clock_wall());
    struct buffer text = {0};
    metrics_write(&text, status, history);
    for (struct client *client = server->clients; client < server->clients + MAX_CLIENTS; client++)
        if (client->state == CLIENT_WAITING)
            respond(client, buffer_text(&text));
    buffer_free(&text);
    json_decref(history);
    json_decref(records);
    json_decref(status);
    server->scrape_at = clock_now() + clock_later(SCRAPE_INTERVAL, clock_now() - began);
}

static void on_timer(void *context)
{
    struct metrics_server *server = context;
    millis now = clock_now();
    bool is_awaited = false;
    for (struct client *client = server->clients; client < server->clients + MAX_CLIENTS;
         client++) {
        if (client->deadline <= now)
            drop(client);
        is_awaited |= client->state == CLIENT_WAITING;
    }
    if (is_awaited && now >= server->scrape_at)
        scrape(server);
    if (!server->watch && now >= server->listen_at)
        server->watch =
            io_watcher_new(server->loop, server->listener, UV_READABLE, on_listener, server);
    schedule(server);
}

static bool parse_place(struct arena *arena, const char *place, struct endpoint *endpoint)
{
    endpoint->host = "127.0.0.1";
    return text_to_int(place, 0, MAX_PORT, &endpoint->port) ||
           (endpoint_parse(arena, place, endpoint) && endpoint->port >= 0 &&
            host_is_valid_or_ipv6(endpoint->host));
}

bool metrics_endpoint_is_valid(const char *place)
{
    struct arena arena = {0};
    bool is_valid = parse_place(&arena, place, &(struct endpoint){0});
    arena_free(&arena);
    return is_valid;
}

static bool listen_at(struct arena *arena, const char *place, int *listener, struct error *error)
{
    struct endpoint at;
    if (!parse_place(arena, place, &at))
        return fail_invalid(error, "--metrics-port: expected [HOST:]PORT, not '%s'", place);
    const char *ip = ip_is_numeric(at.host) ? at.host : host_resolve(arena, at.host);
    if (!ip)
        return fail_invalid(error, "--metrics-port: cannot find the address of %s", at.host);
    if ((*listener = port_listen_at(ip, &at.port)) < 0) {
        int reason = errno;
        return fail_invalid(error, "--metrics-port: cannot listen at %s: %s; %s",
                            endpoint_format(arena, ip, at.port), strerror(reason),
                            reason == EADDRNOTAVAIL ? "give one of this machine's addresses"
                                                    : "give another port, or 0 for a free one");
    }
    log_info("metrics are at http://%s/metrics", endpoint_format(arena, ip, at.port));
    return true;
}

struct metrics_server *metrics_open(uv_loop_t *loop, const char *place,
                                    json_t *(*status)(void *context), void *context,
                                    struct error *error)
{
    struct arena arena = {0};
    int listener = -1;
    bool listens = listen_at(&arena, place, &listener, error);
    arena_free(&arena);
    if (!listens)
        return NULL;
    struct metrics_server *server = xcalloc(1, sizeof *server);
    *server = (struct metrics_server){
        .loop = loop,
        .listener = listener,
        .watch = io_watcher_new(loop, listener, UV_READABLE, on_listener, server),
        .timer = timer_new(loop, on_timer, server),
        .record = history_record_new(),
        .status = status,
        .context = context,
    };
    json_object_set_new(server->record, "running", json_true());
    return server;
}

void metrics_close(struct metrics_server *server)
{
    if (!server)
        return;
    for (struct client *client = server->clients; client < server->clients + MAX_CLIENTS; client++)
        drop(client);
    io_watcher_free(server->watch);
    timer_free(server->timer);
    close(server->listener);
    json_decref(server->record);
    free(server);
}
