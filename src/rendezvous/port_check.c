#include "rendezvous/port_check.h"

#include "base/net/dial.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Each node takes its own turn of a long list, so that between them they try all. */
    MAX_HELPERS_TRIED = 16,
    MAX_TRIALS = MAX_HELPERS_TRIED + 3,
    ACCEPTED_AT_ONCE = 64,
};

struct stand_in {
    int fd;
    struct io_watcher *watch;
};

struct trial {
    struct port_check *check;
    const char *endpoint;
    struct dial *dial;
};

struct port_check {
    struct arena arena;
    uv_loop_t *loop;
    millis timeout;
    struct stand_in *stand_ins;
    int stand_in_count;
    struct trial trials[MAX_TRIALS];
    int trial_count;
    int open_trials;
    const struct trial *blocked;
    int reason;
    port_check_result *result;
    void *context;
};

static void turn_callers_away(void *context)
{
    struct stand_in *stand_in = context;
    int fd = 0;
    for (int i = 0;
         i < ACCEPTED_AT_ONCE && (fd = accept4(stand_in->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0; i++)
        socket_abort(fd);
    /* The kernel goes on answering for us, until its queue is full. */
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        io_watcher_free(stand_in->watch);
        stand_in->watch = NULL;
    }
}

static bool stand_in_on(struct port_check *check, int port, struct error *error)
{
    struct stand_in *stand_in = &check->stand_ins[check->stand_in_count];
    stand_in->fd = port_listen((struct port_range){0}, &port);
    if (stand_in->fd < 0)
        return fail_invalid(error, "a worker is to listen on port %d, and cannot: %s", port,
                            strerror(errno));
    stand_in->watch =
        io_watcher_new(check->loop, stand_in->fd, UV_READABLE, turn_callers_away, stand_in);
    check->stand_in_count++;
    return true;
}

static bool stand_in_for(struct port_check *check, const struct generation *generation,
                         const char *text, struct error *error)
{
    struct endpoint endpoint;
    return !text || !endpoint_parse(&check->arena, text, &endpoint) ||
           !text_equal(endpoint.host, generation->address) ||
           stand_in_on(check, endpoint.port, error);
}

struct port_check *port_check_open(uv_loop_t *loop, const struct job_spec *spec,
                                   const struct generation *generation, struct error *error)
{
    struct port_check *check = xcalloc(1, sizeof *check);
    *check = (struct port_check){.loop = loop, .timeout = spec->rdzv.port_check_timeout};
    check->stand_ins =
        arena_alloc(&check->arena, (size_t)spec->workers + 2, sizeof *check->stand_ins);
    /* A fixed barrier port may be shared with other nodes on this machine, and so is left alone. */
    bool has_barrier = generation->barrier &&
                       (spec->helpers.of[ROLE_SERVER] > 0 || text_ends(spec->ports.barrier, ":0"));
    bool listening = stand_in_on(check, generation->store_port, error) &&
                     (!has_barrier || stand_in_for(check, generation, generation->barrier, error));
    for (int i = spec_trainers(spec); listening && i < spec->workers; i++)
        listening = stand_in_for(check, generation,
                                 generation->endpoints.items[generation->ranks[i]], error);
    if (listening)
        return check;
    port_check_free(check);
    return NULL;
}

static void on_dialled(void *context, int fd, int reason)
{
    struct trial *trial = context;
    struct port_check *check = trial->check;
    trial->dial = NULL;
    if (fd >= 0)
        socket_abort(fd);
    /* The earlier in the list, the more the job depends on it. */
    if (fd < 0 && (!check->blocked || trial < check->blocked)) {
        check->blocked = trial;
        check->reason = reason;
    }
    if (--check->open_trials == 0)
        check->result(check->context, check->blocked ? check->blocked->endpoint : NULL,
                      check->blocked ? dial_explain(check->reason) : NULL);
}

static void try_endpoint(struct port_check *check, const char *text)
{
    struct endpoint endpoint;
    for (int i = 0; i < check->trial_count; i++)
        if (text_equal(check->trials[i].endpoint, text))
            return;
    if (!endpoint_parse(&check->arena, text, &endpoint))
        return;
    struct trial *trial = &check->trials[check->trial_count++];
    *trial = (struct trial){check, arena_strdup(&check->arena, text)};
    trial->dial =
        dial_start(check->loop, (struct dial_request){endpoint.host, endpoint.port, check->timeout,
                                                      trial, NULL, on_dialled});
    check->open_trials++;
}

void port_check_run(struct port_check *check, const struct generation *generation,
                    const char *neighbour, port_check_result *result, void *context)
{
    int trainers = generation_world_size(generation);
    int helpers = generation->endpoints.count - trainers;
    check->result = result;
    check->context = context;
    try_endpoint(check,
                 endpoint_format(&check->arena, generation->store_host, generation->store_port));
    if (generation->barrier && generation->roles.of[ROLE_SERVER] > 0)
        try_endpoint(check, generation->barrier);
    for (int i = 0; i < helpers && i < MAX_HELPERS_TRIED; i++)
        try_endpoint(
            check,
            generation->endpoints
                .items[trainers + (generation->node_rank * MAX_HELPERS_TRIED + i) % helpers]);
    try_endpoint(check, neighbour);
    if (check->open_trials == 0)
        result(context, NULL, NULL);
}

void port_check_free(struct port_check *check)
{
    if (!check)
        return;
    for (int i = 0; i < check->trial_count; i++)
        dial_cancel(check->trials[i].dial);
    for (int i = 0; i < check->stand_in_count; i++) {
        io_watcher_free(check->stand_ins[i].watch);
        close(check->stand_ins[i].fd);
    }
    arena_free(&check->arena);
    free(check);
}
