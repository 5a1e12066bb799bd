#include "rendezvous/port_check.h"

#include "base/net/dial.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Each node tries its own part of a long list, so that between them they try all. */
    MAX_HELPERS_PROBED = 16,
    MAX_PROBES = MAX_HELPERS_PROBED + 3,
    MAX_ACCEPTS_AT_ONCE = 64,
};

struct placeholder_listener {
    int fd;
    struct io_watcher *watcher;
};

struct port_probe {
    struct port_check *check;
    const char *endpoint;
    struct dial *dial;
};

struct port_check {
    struct arena arena;
    uv_loop_t *loop;
    millis timeout;
    struct placeholder_listener *listeners;
    int listener_count;
    struct port_probe probes[MAX_PROBES];
    int probe_count;
    int pending;
    const struct port_probe *blocked;
    int reason;
    port_check_callback *on_done;
    void *context;
};

static void on_connection(void *context)
{
    struct placeholder_listener *listener = context;
    for (int i = 0; i < MAX_ACCEPTS_AT_ONCE; i++) {
        int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
        if (fd >= 0) {
            socket_abort(fd);
            continue;
        }
        /* The kernel goes on accepting for us, until its queue is full. */
        if (errno == EMFILE || errno == ENFILE) {
            io_watcher_free(listener->watcher);
            listener->watcher = NULL;
        }
        return;
    }
}

static bool listen_on(struct port_check *check, int port, struct error *error)
{
    struct placeholder_listener *listener = &check->listeners[check->listener_count];
    listener->fd = port_listen((struct port_range){0}, &port);
    if (listener->fd < 0)
        return fail_invalid(error, "a worker is to listen on port %d, and cannot: %s", port,
                            strerror(errno));
    listener->watcher =
        io_watcher_new(check->loop, listener->fd, UV_READABLE, on_connection, listener);
    check->listener_count++;
    return true;
}

static bool listen_if_ours(struct port_check *check, const struct generation *generation,
                           const char *text, struct error *error)
{
    struct endpoint endpoint;
    if (!text || !endpoint_parse(&check->arena, text, &endpoint) ||
        !text_equal(endpoint.host, generation->address))
        return true;
    return listen_on(check, endpoint.port, error);
}

static bool listen_on_all(struct port_check *check, const struct job_spec *spec,
                          const struct generation *generation, struct error *error)
{
    /* A fixed barrier port may be shared with other nodes on this machine, and so is left alone. */
    bool has_barrier = generation->barrier &&
                       (spec->helpers.of[ROLE_SERVER] > 0 || text_ends(spec->ports.barrier, ":0"));
    if (!listen_on(check, generation->store_port, error))
        return false;
    if (has_barrier && !listen_if_ours(check, generation, generation->barrier, error))
        return false;
    for (int i = spec_trainers(spec); i < spec->workers; i++)
        if (!listen_if_ours(check, generation, generation->endpoints.items[generation->ranks[i]],
                            error))
            return false;
    return true;
}

struct port_check *port_check_open(uv_loop_t *loop, const struct job_spec *spec,
                                   const struct generation *generation, struct error *error)
{
    struct port_check *check = xcalloc(1, sizeof *check);
    *check = (struct port_check){.loop = loop, .timeout = spec->rdzv.port_check_timeout};
    check->listeners =
        arena_alloc(&check->arena, (size_t)spec->workers + 2, sizeof *check->listeners);
    if (listen_on_all(check, spec, generation, error))
        return check;
    port_check_free(check);
    return NULL;
}

static void on_dialled(void *context, int fd, int reason)
{
    struct port_probe *probe = context;
    struct port_check *check = probe->check;
    probe->dial = NULL;
    if (fd >= 0)
        socket_abort(fd);
    /* The earlier in the list, the more the job depends on it. */
    if (fd < 0 && (!check->blocked || probe < check->blocked)) {
        check->blocked = probe;
        check->reason = reason;
    }
    if (--check->pending > 0)
        return;
    if (check->blocked)
        check->on_done(check->context, check->blocked->endpoint, dial_explain(check->reason));
    else
        check->on_done(check->context, NULL, NULL);
}

static void start_probe(struct port_check *check, const char *text)
{
    struct endpoint endpoint;
    for (int i = 0; i < check->probe_count; i++)
        if (text_equal(check->probes[i].endpoint, text))
            return;
    if (!endpoint_parse(&check->arena, text, &endpoint))
        return;
    struct port_probe *probe = &check->probes[check->probe_count++];
    *probe = (struct port_probe){.check = check, .endpoint = arena_strdup(&check->arena, text)};
    probe->dial = dial_start(check->loop, (struct dial_request){.host = endpoint.host,
                                                                .port = endpoint.port,
                                                                .timeout = check->timeout,
                                                                .context = probe,
                                                                .done = on_dialled});
    check->pending++;
}

void port_check_run(struct port_check *check, const struct generation *generation,
                    const char *next_node, port_check_callback *on_done, void *context)
{
    int trainers = generation_world_size(generation);
    int helpers = generation->endpoints.count - trainers;
    check->on_done = on_done;
    check->context = context;
    start_probe(check,
                endpoint_format(&check->arena, generation->store_host, generation->store_port));
    if (generation->barrier && generation->roles.of[ROLE_SERVER] > 0)
        start_probe(check, generation->barrier);
    for (int i = 0; i < helpers && i < MAX_HELPERS_PROBED; i++) {
        int helper = (generation->node_rank * MAX_HELPERS_PROBED + i) % helpers;
        start_probe(check, generation->endpoints.items[trainers + helper]);
    }
    start_probe(check, next_node);
    if (check->pending == 0)
        on_done(context, NULL, NULL);
}

void port_check_free(struct port_check *check)
{
    if (!check)
        return;
    for (int i = 0; i < check->probe_count; i++)
        dial_cancel(check->probes[i].dial);
    for (int i = 0; i < check->listener_count; i++) {
        io_watcher_free(check->listeners[i].watcher);
        close(check->listeners[i].fd);
    }
    arena_free(&check->arena);
    free(check);
}
