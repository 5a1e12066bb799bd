/* `longboat coordinator`: a standalone coordinator for one job, with no workers beside it. */
#include "base/files.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "base/text.h"
#include "cli/commands.h"
#include "job/rdzv_options.h"
#include "job/secrets.h"
#include "observe/failure_report.h"
#include "rendezvous/coordinator_server.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

static const struct option_def definitions[] = {
    {"master port rdzv-endpoint", .value = "[HOST:]PORT",
     .help = "Where the nodes meet. The port is opened on all of this machine's addresses, and 0 "
             "chooses a free one. Default: 29400."},
    {"listen", .value = "[HOST:]PORT",
     .help = "The same, but the port is opened only on the address of HOST."},
    {"nnodes", .value = "N",
     .help =
         "Refuse nodes whose count is not this N, MIN:MAX or list. Otherwise the first sets it."},
    {"job-id rdzv-id", .value = "ID",
     .help = "Refuse nodes of any other job. Otherwise the first sets it."},
    {"join-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "600",
     .help = "How long to wait for enough nodes, unless their own time-out is shorter."},
    {"port-range", .value = "LOW:HIGH", .help = "Choose a free port in this range only."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {
    .title = "Options", .options = definitions, .tier = TIER_NATIVE};

static bool read_port(struct job_spec *spec, const struct option_value *value, struct error *error)
{
    struct endpoint *endpoint = &spec->rdzv.coordinator;
    *endpoint = (struct endpoint){.port = DEFAULT_RDZV_PORT};
    if (!value->text ||
        text_to_int(value->text + (*value->text == ':'), 0, MAX_PORT, &endpoint->port))
        return true;
    if (!rdzv_read_endpoint(spec, value, DEFAULT_RDZV_PORT, error))
        return false;
    if (spec->rdzv.mode == RDZV_ETCD)
        return fail_invalid(error,
                            "with etcd the nodes elect a coordinator, so none is started by hand");
    return true;
}

/* The nodes' name for this machine may stand for loopback here, so only --listen binds to it. */
static int open_port(struct job_spec *spec, bool binds_host, struct error *error)
{
    struct endpoint *endpoint = &spec->rdzv.coordinator;
    const char *address = endpoint->host ? host_resolve(spec->arena, endpoint->host) : NULL;
    int listener = -1;
    if (!binds_host || !endpoint->host) {
        if (address && !ip_is_local(address))
            log_warning("%s is not this machine, so the nodes may not find it", endpoint->host);
        listener = port_listen(spec->ports.range, &endpoint->port);
    } else if (!address) {
        error_set(error, ERROR_INVALID, "--listen: %s does not resolve; give an address",
                  endpoint->host);
        return -1;
    } else {
        int reservation =
            endpoint->port ? -1 : port_reserve_free(spec->ports.range, 0, &endpoint->port);
        if (endpoint->port)
            listener = port_listen_at(address, &endpoint->port);
        if (reservation >= 0)
            close(reservation);
    }
    if (listener < 0)
        error_set(error, ERROR_INVALID, "the coordinator cannot listen on port %d%s: %s",
                  endpoint->port,
                  binds_host && address ? arena_printf(spec->arena, " of %s", address) : "",
                  strerror(errno));
    return listener;
}

static bool read_setup(struct job_spec *spec, const struct options *options,
                       struct coordinator_setup *setup, struct error *error)
{
    const struct option_value *nodes = option(options, "nnodes");
    const struct option_value *master = option(options, "master");
    const struct option_value *bound = option(options, "listen");
    const struct option_value *join_timeout = option(options, "join-timeout");
    *setup = (struct coordinator_setup){.job_id = option(options, "job-id")->text,
                                        .join_timeout = join_timeout->number,
                                        .host_is_dead = true};
    if (options->operands.count > 0)
        return fail_invalid(error, "coordinator runs no script, and '%s' is no option",
                            options->operands.items[0]);
    if (nodes->text && !node_count_parse(spec->arena, nodes->text, &setup->nodes))
        return option_fail(nodes, error, NODE_COUNT_FORMS);
    if (master->text && bound->text)
        return fail_invalid(error, "%s and %s both name the port; give one", master->source,
                            bound->source);
    if (join_timeout->number == 0)
        return option_fail(join_timeout, error, "a time above 0");
    if (!rdzv_read_port_range(spec, options, error) ||
        !read_port(spec, bound->text ? bound : master, error))
        return false;
    return secret_read_token(options, &spec->inherited, &spec->rdzv.token, error);
}

/* Every node's lease would end while we waited for a stalled console, so the text is dropped. */
static void write_without_blocking(void *context, const char *text, size_t length)
{
    (void)context;
    struct pollfd console = {.fd = STDERR_FILENO, .events = POLLOUT};
    for (size_t at = 0; at < length && poll(&console, 1, 0) == 1; at += PIPE_BUF)
        write_all(STDERR_FILENO, text + at, length - at < PIPE_BUF ? length - at : PIPE_BUF);
}

static void report(void *context, const struct message *message)
{
    (void)context;
    bool has_decision = message->kind == MESSAGE_RESTART || message->kind == MESSAGE_END;
    const struct failure *failure = has_decision ? message->decision.failure : NULL;
    struct arena arena = {0};
    if (failure) {
        const char *lines = failure_report(&arena, failure);
        write_without_blocking(NULL, lines, strlen(lines));
    }
    if (!text_is_blank(message->text))
        log_info("%s", message->text);
    else if (message->kind == MESSAGE_END && !failure)
        log_info("the job ended with status %d", message->decision.status);
    arena_free(&arena);
}

/* As a container's first process, this one would otherwise ignore it. */
static void exit_on_signal(int number)
{
    _exit(STATUS_SIGNAL_BASE + number);
}

static void on_finished(void *loop)
{
    uv_stop(loop);
}

static int serve(const struct job_spec *spec, struct coordinator_setup setup, int listener)
{
    uv_loop_t loop;
    struct token token;
    uv_loop_init(&loop);
    token_make(&token, spec->rdzv.token);
    struct fencing_record *file =
        fencing_record_open(&loop, spec->host, spec->rdzv.coordinator.port);
    struct coordinator_server *server =
        coordinator_server_open(&(struct coordinator_server_setup){.loop = &loop,
                                                                   .listener = listener,
                                                                   .token = &token,
                                                                   .fencing_record = file,
                                                                   .coordinator = setup,
                                                                   .context = &loop,
                                                                   .report = report,
                                                                   .on_finished = on_finished});
    uv_run(&loop, UV_RUN_DEFAULT);
    int status = coordinator_decision(coordinator_of(server)).status;
    coordinator_server_close(server);
    fencing_record_close(file);
    uv_run(&loop, UV_RUN_DEFAULT);
    uv_loop_close(&loop);
    close(listener);
    return status;
}

static int coordinate(struct invocation *invocation)
{
    struct job_spec spec;
    struct coordinator_setup setup;
    struct error error;
    spec_init(&spec, invocation->arena, environ);
    if (!read_setup(&spec, &invocation->options, &setup, &error))
        return error_report(&error);
    struct endpoint *endpoint = &spec.rdzv.coordinator;
    int listener = open_port(&spec, option(&invocation->options, "listen")->text != NULL, &error);
    if (listener < 0)
        return error_report(&error);
    file_limit_raise();
    signal(SIGPIPE, SIG_IGN); /* the job must outlive whatever reads our messages */
    signal(SIGTERM, exit_on_signal);
    signal(SIGINT, exit_on_signal);
    log_set_handler(write_without_blocking, NULL);
    if (!spec.rdzv.token)
        secret_warn_of_no_token();
    log_info("coordinating at %s",
             endpoint_format(spec.arena,
                             endpoint->host ? endpoint->host
                                            : rdzv_guess_address(spec.arena, &spec.rdzv),
                             endpoint->port));
    return serve(&spec, setup, listener);
}

const struct cli_command coordinator_command = {
    .name = "coordinator",
    .operands = "",
    .summary = "Coordinate a job from a machine that runs no workers",
    .description =
        "Serves the nodes of one job, which name this machine as their --master or "
        "--rdzv-endpoint, and exits with the job's status. If it is lost, the nodes wait "
        "for it to be started again.",
    .options = (const struct option_group *const[]){&group, &token_options, NULL},
    .run = coordinate,
};
