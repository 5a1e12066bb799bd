/* After the handshake the client sends one frame, and node 0 one in return. A later frame is one
 * byte of exit status. */
#include "submit/ssh/peers.h"

#include "base/net/dial.h"
#include "base/ports.h"
#include "base/shell_words.h"
#include "base/text.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_PROBES = 32,
    PROBE_TIMEOUT = 5000,
    KEEPALIVES_PER_TIMEOUT = 4,
    MAX_KEEPALIVE_SECONDS = 3600,
};

static const struct frame any_frame = {"+", 1};

struct ssh_peer_link {
    struct ssh_peer_link *next;
    struct peers *peers;
    struct connection *connection; /* NULL once it has ended */
    struct launcher_status launcher;
};

struct peer_probe {
    struct peers *peers;
    const char *address;
    struct dial *dial;
    int fd;                        /* connected, while earlier ones are tried; or -1 */
    struct connection *connection; /* during its handshake */
    const char *failure;
};

static void on_link_frame(void *context, struct frame frame)
{
    struct ssh_peer_link *link = context;
    if (frame.length == 1)
        link->launcher = (struct launcher_status){LAUNCHER_EXITED, *(const uint8_t *)frame.data};
}

static void on_link_ended(void *context, enum session_step reason, int their_version)
{
    (void)reason;
    (void)their_version;
    struct ssh_peer_link *link = context;
    connection_close(link->connection);
    link->connection = NULL;
    if (link->peers->keeps_links)
        link->peers->on_peer_ended(link->peers->context, link->launcher);
}

/* The kernel ends it after the link time-out's silence, whatever the processes are doing. */
static void add_link(struct peers *peers, struct connection *connection)
{
    static const struct connection_handlers handlers = {.received = on_link_frame,
                                                        .ended = on_link_ended};
    int fd = connection_socket(connection);
    int timeout = (int)clock_earlier(peers->link_timeout, INT32_MAX);
    int interval = (int)clock_earlier(clock_later(timeout / 1000 / KEEPALIVES_PER_TIMEOUT, 1),
                                      MAX_KEEPALIVE_SECONDS);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout, sizeof timeout);
    struct ssh_peer_link *link = arena_alloc(peers->arena, 1, sizeof *link);
    *link = (struct ssh_peer_link){.next = peers->links,
                                   .peers = peers,
                                   .connection = connection,
                                   .launcher = {LAUNCHER_LOST, STATUS_INTERNAL}};
    peers->links = link;
    connection_redirect(connection, &handlers, link);
}

static void read_request(struct peers *peers, const json_t *request)
{
    token_make(&peers->token, json_get_text(request, "secret"));
    peers->keeps_links = json_is_true(json_object_get(request, "keeps_links"));
    peers->has_coordinator = json_is_true(json_object_get(request, "has_coordinator"));
    peers->optional_nodes = json_get_int(request, "optional_nodes");
}

static void add_address(struct arena *arena, struct strlist *addresses, const char *ip)
{
    if (ip_is_numeric(ip) && !ip_is_loopback(ip) && !text_starts(ip, "fe80") &&
        strlist_find(addresses, ip) < 0)
        strlist_add(arena, addresses, arena_strdup(arena, ip));
}

/* The one that ssh came to is the likeliest. Paddle knows only IPv4, so that goes first. */
static struct strlist own_addresses(struct arena *arena)
{
    struct strlist found = {0}, sorted = {0};
    const char *connection = getenv("SSH_CONNECTION");
    struct strlist ends = strlist_split(arena, connection ? connection : "", ' ');
    struct ifaddrs *all = NULL;
    add_address(arena, &found, ends.count > 2 ? ends.items[2] : "");
    add_address(arena, &found, ip_default().text);
    for (const struct ifaddrs *entry = getifaddrs(&all) == 0 ? all : NULL; entry;
         entry = entry->ifa_next) {
        int family =
            entry->ifa_addr && entry->ifa_flags & IFF_UP ? entry->ifa_addr->sa_family : AF_UNSPEC;
        socklen_t length =
            family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
        if (family == AF_INET || family == AF_INET6)
            add_address(arena, &found, ip_from_socket_address(entry->ifa_addr, length).text);
    }
    if (all)
        freeifaddrs(all);
    for (int wants_ipv6 = 0; wants_ipv6 < 2; wants_ipv6++)
        for (int i = 0; i < found.count; i++)
            if ((strchr(found.items[i], ':') != NULL) == wants_ipv6)
                strlist_add(arena, &sorted, found.items[i]);
    if (sorted.count == 0)
        strlist_add(arena, &sorted, "127.0.0.1");
    return sorted;
}

static void on_admitted(void *context, struct connection *connection, struct frame first)
{
    (void)first;
    add_link(context, connection);
    connection_send(connection, any_frame);
}

bool peers_listen(struct peers *peers, const json_t *request, json_t *response, struct error *error)
{
    struct port_range range = {json_get_int(request, "low_port"),
                               json_get_int(request, "high_port")};
    int port = 0;
    /* The reservation lasts as long as this process. */
    peers->listener_fd = port_reserve_free(range, 0, &port) < 0 ? -1 : port_listen(range, &port);
    if (peers->listener_fd < 0)
        return fail(error, ERROR_FAILED, "it has no free port for the coordinator: %s",
                    strerror(errno));
    read_request(peers, request);
    peers->listener = listener_open((struct listener_config){.loop = peers->loop,
                                                             .listener = peers->listener_fd,
                                                             .token = &peers->token,
                                                             .max_frame_bytes = any_frame.length,
                                                             .admit = on_admitted,
                                                             .context = peers});
    struct strlist addresses = own_addresses(peers->arena);
    json_object_update(response, (json_t *)request);
    json_object_update_new(response,
                           json_pack("{si so}", "port", port, "addresses", json_texts(&addresses)));
    return true;
}

void peers_stop_listening(struct peers *peers)
{
    if (!peers->listener)
        return;
    listener_close(peers->listener);
    peers->listener = NULL;
    close(peers->listener_fd);
}

static void end_probes(struct peers *peers)
{
    for (int i = 0; i < peers->probe_count; i++) {
        dial_cancel(peers->probes[i].dial);
        connection_close(peers->probes[i].connection);
        if (peers->probes[i].fd >= 0)
            close(peers->probes[i].fd);
    }
    peers->probe_count = 0;
    timer_free(peers->timer);
    peers->timer = NULL;
}

/* The timer looks for the next address to try. */
static void fail_probe(struct peer_probe *probe, const char *failure)
{
    connection_close(probe->connection);
    probe->connection = NULL;
    probe->failure = failure;
    timer_set(probe->peers->timer, 0);
}

static void on_probe_opened(void *context)
{
    connection_send(((struct peer_probe *)context)->connection, any_frame);
}

static void on_probe_frame(void *context, struct frame frame)
{
    (void)frame;
    struct peer_probe *probe = context;
    struct peers *peers = probe->peers;
    struct ip resolved = socket_peer_ip(connection_socket(probe->connection));
    if (peers->keeps_links) {
        add_link(peers, probe->connection);
        probe->connection = NULL;
    }
    end_probes(peers);
    peers->on_probed(peers->context, ip_is_numeric(probe->address) ? probe->address : resolved.text,
                     NULL);
}

static void on_probe_ended(void *context, enum session_step reason, int their_version)
{
    (void)reason;
    (void)their_version;
    fail_probe(context, "something else listens there");
}

static void report_no_address(struct peers *peers)
{
    struct strlist failures = {0};
    struct error error;
    for (int i = 0; i < peers->probe_count; i++)
        argv_printf(peers->arena, &failures, "%s: %s", peers->probes[i].address,
                    peers->probes[i].failure);
    error_set(&error, ERROR_FAILED,
              "it cannot reach port %d on node 0, %s (%.600s); give that host an address=ADDRESS, "
              "or open a firewall's ports and name them with --port-range",
              peers->port, peers->first_name, strlist_join(peers->arena, &failures, "; "));
    end_probes(peers);
    peers->on_probed(peers->context, NULL, &error);
}

/* All addresses are dialled at once, and their handshakes are tried one at a time. */
static void on_probe_timer(void *context)
{
    static const struct connection_handlers handlers = {
        .opened = on_probe_opened, .received = on_probe_frame, .ended = on_probe_ended};
    struct peers *peers = context;
    while (peers->next_probe < peers->probe_count && peers->probes[peers->next_probe].failure)
        peers->next_probe++;
    struct peer_probe *probe = &peers->probes[peers->next_probe];
    if (peers->next_probe == peers->probe_count) {
        report_no_address(peers);
    } else if (probe->connection) {
        fail_probe(probe, strerror(ETIMEDOUT));
    } else if (probe->fd >= 0) {
        probe->connection = connection_open(
            peers->loop, (struct connection_request){.fd = probe->fd,
                                                     .token = &peers->token,
                                                     .max_frame_bytes = any_frame.length,
                                                     .handlers = &handlers,
                                                     .context = probe});
        probe->fd = -1;
        timer_set(peers->timer, clock_now() + PROBE_TIMEOUT);
    }
}

static void on_dialled(void *context, int fd, int reason)
{
    struct peer_probe *probe = context;
    struct peers *peers = probe->peers;
    probe->dial = NULL;
    probe->fd = fd;
    if (fd < 0)
        probe->failure = arena_strdup(peers->arena, dial_explain(reason));
    if (probe == &peers->probes[peers->next_probe])
        timer_set(peers->timer, 0);
}

void peers_probe(struct peers *peers, const json_t *request)
{
    struct strlist addresses = json_get_texts(peers->arena, request, "addresses");
    read_request(peers, request);
    peers->first_name = arena_strdup(peers->arena, json_get_text(request, "name"));
    peers->port = json_get_int(request, "port");
    peers->probe_count = addresses.count < MAX_PROBES ? addresses.count : MAX_PROBES;
    peers->probes = arena_alloc(peers->arena, MAX_PROBES, sizeof *peers->probes);
    peers->timer = timer_new(peers->loop, on_probe_timer, peers);
    for (int i = 0; i < peers->probe_count; i++) {
        struct peer_probe *probe = &peers->probes[i];
        *probe = (struct peer_probe){.peers = peers, .address = addresses.items[i], .fd = -1};
        probe->dial = dial_start(peers->loop, (struct dial_request){.host = probe->address,
                                                                    .port = peers->port,
                                                                    .timeout = PROBE_TIMEOUT,
                                                                    .context = probe,
                                                                    .done = on_dialled});
    }
}

void peers_close(struct peers *peers, int status)
{
    peers_stop_listening(peers);
    end_probes(peers);
    for (; peers->links; peers->links = peers->links->next) {
        if (peers->links->connection)
            connection_send(peers->links->connection, (struct frame){&(char){(char)status}, 1});
        connection_close(peers->links->connection);
    }
}
