#include "submit/ssh/host.h"

#include "base/files.h"
#include "submit/agent.h"
#include "submit/ssh/peers.h"
#include "submit/ssh/protocol.h"
#include "submit/ssh/prune.h"
#include "submit/ssh/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OLD_CONSOLE NODE_CONSOLE ".old"

enum {
    MAX_CONSOLE_BYTES = 8 << 20,
    CHUNK_BYTES = 64 << 10,
};

struct ssh_host {
    struct agent agent;
    struct staging staging;
    struct peers peers;
    struct rlimit file_limit; /* as the login gave it */
    int proxy_fd;

    /* The session. These are NULL once it has closed. */
    struct io_watcher *input;
    struct pipe_writer *output;
    struct timer *heartbeat;
    struct packet_reader reader;
    millis link_timeout;
    int missed_heartbeats;
    bool has_failed; /* so that the requests which are still on their way are ignored */
    bool is_detached;

    struct subprocess *command; /* of PACKET_EXEC */
    int failed_peers;
    struct timer *abort_timer;
    bool is_stopping;
    int console_fd;
    size_t console_size;
};

static void quit_if_done(struct ssh_host *host)
{
    if (!host->output && !host->agent.launcher)
        uv_stop(&host->agent.loop);
}

static void respond(const struct ssh_host *host, enum packet_kind kind, json_t *json)
{
    if (host->output)
        packet_send_json(host->output, kind, json);
    else
        json_decref(json);
}

static void respond_with_failure(struct ssh_host *host, const struct error *error)
{
    host->has_failed = true;
    if (host->output)
        packet_send(host->output, PACKET_FAILURE, error->message, strlen(error->message));
}

static void apply_back_pressure(void *context)
{
    const struct ssh_host *host = context;
    struct subprocess *child = host->command ? host->command : host->agent.launcher;
    if (child)
        subprocess_pause(child,
                         host->output && pipe_writer_backlog(host->output) >= MAX_BACKLOG_BYTES);
}

static void relay_output(void *context, int fd, const char *bytes, size_t length)
{
    struct ssh_host *host = context;
    if (host->output && !host->is_detached)
        packet_send(host->output, fd == STDOUT_FILENO ? PACKET_STDOUT : PACKET_STDERR, bytes,
                    length);
    apply_back_pressure(host);
}

static void on_launcher_output(void *context, int fd, const char *bytes, size_t length)
{
    struct ssh_host *host = context;
    if (host->console_size > MAX_CONSOLE_BYTES) {
        const char *path = staging_node_file(&host->staging, NODE_CONSOLE);
        close(host->console_fd);
        rename(path, staging_node_file(&host->staging, OLD_CONSOLE));
        host->console_fd = file_open_log(path, true, 0600);
        host->console_size = 0;
    }
    host->console_size += write_all(host->console_fd, bytes, length);
    relay_output(host, fd, bytes, length);
}

static bool was_cancelled(const struct ssh_host *host)
{
    return access(staging_node_file(&host->staging, NODE_CANCELLED), F_OK) == 0;
}

static json_t *describe_launcher(const struct ssh_host *host, struct launcher_status launcher)
{
    launcher.was_cancelled = was_cancelled(host);
    return launcher_status_to_json(launcher);
}

static void on_launcher_exit(void *context)
{
    struct ssh_host *host = context;
    int status = host->agent.status;
    close(host->console_fd);
    peers_close(&host->peers, status);
    respond(host, PACKET_EXITED,
            describe_launcher(host, (struct launcher_status){LAUNCHER_EXITED, status}));
    quit_if_done(host);
}

/* SIGTERM may follow a Ctrl-C, since a program in the job's `setup` can swallow that. */
static void stop_launcher(struct ssh_host *host, int signal, const char *message)
{
    if (message && host->agent.launcher && !host->is_stopping)
        on_launcher_output(host, STDERR_FILENO, message, strlen(message));
    host->is_stopping = true;
    agent_signal(&host->agent, signal);
}

static void on_abort_timer(void *context)
{
    struct ssh_host *host = context;
    const struct staging *staging = &host->staging;
    if (!staging->is_committed) { /* its own launch is still on its way */
        timer_set(host->abort_timer, clock_now() + ABORT_DELAY);
        return;
    }
    if (host->is_stopping || !host->agent.launcher || was_cancelled(host))
        return;
    file_write(staging_node_file(staging, NODE_ABORTED_FILE), "", true, 0600);
    stop_launcher(host, SIGTERM,
                  "longboat: another node has failed or is gone; stopping this one\n");
}

/* A launcher would wait for one that has exited before it joined, as after a failed `setup`. Node 0
 * gets the exit statuses of the others, and they get its own. Whether a silent node is lost is for
 * the coordinator to decide, if the job has one. */
static void on_peer_ended(void *context, struct launcher_status peer)
{
    struct ssh_host *host = context;
    bool has_failed = peer.status != 0;
    if (host->peers.has_coordinator ? peer.state == LAUNCHER_LOST : !has_failed)
        return;
    host->failed_peers += has_failed;
    if (host->abort_timer ||
        (host->agent.assignment.index == 0 && host->failed_peers <= host->peers.optional_nodes))
        return;
    /* After a success, this launcher may have much output to show yet. */
    host->abort_timer = timer_new(&host->agent.loop, on_abort_timer, host);
    timer_set(host->abort_timer, clock_now() + (has_failed ? ABORT_DELAY : host->link_timeout));
}

static void on_probed(void *context, const char *address, const struct error *error)
{
    if (address)
        respond(context, PACKET_RESPONSE, json_pack("{ss}", "address", address));
    else
        respond_with_failure(context, error);
}

/* Unless the job is detached, the login lasts until the clean-up is done, so that the submitter can
 * wait for that. */
static void close_session(struct ssh_host *host)
{
    io_watcher_free(host->input);
    pipe_writer_free(host->output);
    timer_free(host->heartbeat);
    subprocess_free(host->command);
    host->output = NULL;
    host->command = NULL;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        file_replace_with_null(fd);
    apply_back_pressure(host);
    if (host->is_detached)
        proxy_release(host->proxy_fd, 0);
    else
        stop_launcher(host, SIGTERM,
                      "longboat: the link to the submitting machine is lost; stopping this node\n");
    quit_if_done(host);
}

static void prepend_to_path(struct arena *arena, const char *name, const char *release,
                            const char *dir)
{
    const char *rest = getenv(name);
    bool has_rest = rest && *rest;
    setenv(
        name,
        arena_printf(arena, "%s/%s%s%s", release, dir, has_rest ? ":" : "", has_rest ? rest : ""),
        true);
}

/* The package's directory has no library but liblongboat, so no other program is affected. A user's
 * `directory` is entered later, from the home directory. */
static bool prepare_launcher(void *context, struct error *error)
{
    const struct ssh_host *host = context;
    const struct staging *staging = &host->staging;
    setrlimit(RLIMIT_NOFILE, &host->file_limit);
    prepend_to_path(staging->arena, "PATH", staging->release_dir, RELEASE_BIN);
    prepend_to_path(staging->arena, "PYTHONPATH", staging->release_dir, RELEASE_PYTHON);
    prepend_to_path(staging->arena, "LD_LIBRARY_PATH", staging->release_dir, RELEASE_PACKAGE);
    if (!staging->has_own_work_dir)
        return true;
    setenv("PWD", staging->work_dir, true);
    if (chdir(staging->work_dir) < 0)
        return fail(error, ERROR_FAILED, "cannot work in %s: %s", staging->work_dir,
                    strerror(errno));
    return true;
}

static bool launch(struct ssh_host *host, const json_t *request, json_t *response,
                   struct error *error)
{
    struct staging *staging = &host->staging;
    struct arena *arena = staging->arena;
    const char *warning;
    host->agent.assignment.master = arena_strdup(arena, json_get_text(request, "master"));
    host->agent.assignment.address = arena_strdup(arena, json_get_text(request, "address"));
    peers_stop_listening(&host->peers);
    host->console_fd = file_open_log(staging_node_file(staging, NODE_CONSOLE), false, 0600);
    if (host->console_fd < 0 || !node_dir_lock(arena, staging->node_dir))
        return fail(error, ERROR_FAILED,
                    "cannot write and lock files in %s: %s; ssh.folder can name another place",
                    staging->node_dir, strerror(errno));
    if (!staging_commit(staging, &warning, error) || !agent_start_launcher(&host->agent, error))
        return false;
    json_object_update_new(response, json_pack("{so so}", "work", json_text(staging->work_dir),
                                               "warning", json_text(warning)));
    return true;
}

static void on_command_exit(void *host, int status, bool was_killed)
{
    (void)was_killed;
    respond(host, PACKET_EXITED,
            launcher_status_to_json((struct launcher_status){LAUNCHER_EXITED, status}));
}

static bool start_command(struct ssh_host *host, const json_t *request, struct error *error)
{
    static const struct subprocess_handlers handlers = {.on_output = relay_output,
                                                        .on_exit = on_command_exit};
    struct arena *arena = host->agent.arena;
    struct strlist argv = {0}, arguments = json_get_texts(arena, request, "words");
    strlist_add(arena, &argv, host->agent.program);
    strlist_extend(arena, &argv, &arguments);
    struct subprocess_options options = {
        .argv = argv.items, .pipes = SUBPROCESS_OUTPUTS, .new_session = true};
    host->command = subprocess_start(&host->agent.loop, &options, &handlers, host, error);
    return host->command != NULL;
}

static void send_file(const struct ssh_host *host, const char *name)
{
    char bytes[CHUNK_BYTES];
    int fd = open(staging_node_file(&host->staging, name), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    for (ssize_t length; (length = read(fd, bytes, sizeof bytes)) > 0;)
        packet_send(host->output, PACKET_STDOUT, bytes, (size_t)length);
    close(fd);
}

static bool handle_request(struct ssh_host *host, enum packet_kind kind, const json_t *request,
                           json_t *response, struct error *error)
{
    struct staging *staging = &host->staging;
    switch (kind) {
    case PACKET_PREPARE:
        return staging_prepare(staging, json_string_value(json_object_get(request, "directory")),
                               error);
    case PACKET_UPLOADED:
        return staging_finish(staging, error);
    case PACKET_LISTEN:
        return peers_listen(&host->peers, request, response, error);
    case PACKET_PROBE:
        peers_probe(&host->peers, request);
        return true;
    case PACKET_LAUNCH:
        return launch(host, request, response, error);
    case PACKET_DETACH:
        json_object_set_new(response, "detached", json_true());
        host->is_detached = true;
        return true;
    case PACKET_INSPECT:
        json_object_update_new(
            response, describe_launcher(host, node_dir_status(staging->arena, staging->node_dir)));
        return true;
    case PACKET_CANCEL:
        file_write(staging_node_file(staging, NODE_CANCELLED), "", true, 0600);
        node_dir_signal(staging->arena, staging->node_dir,
                        json_is_true(json_object_get(request, "now")) ? SIGKILL : SIGTERM);
        return true;
    case PACKET_REPLAY:
        send_file(host, OLD_CONSOLE);
        send_file(host, NODE_CONSOLE);
        return true;
    case PACKET_EXEC:
        return start_command(host, request, error);
    default:
        return fail(error, ERROR_FAILED, "it was sent a request that it does not know");
    }
}

static bool extract(struct archive_extractor *extractor, struct packet packet, struct error *error)
{
    if (!extractor->dir)
        return fail(error, ERROR_FAILED, "it was sent files that it has no directory for");
    return archive_extract(extractor, packet.data, packet.length, error);
}

static bool handle_packet(struct ssh_host *host, struct packet packet, struct error *error)
{
    if (packet.kind == PACKET_RELEASE_FILES)
        return extract(&host->staging.release, packet, error);
    if (packet.kind == PACKET_JOB_FILES)
        return extract(&host->staging.job_files, packet, error);
    if (packet.kind == PACKET_WORK_FILES)
        return extract(&host->staging.work_files, packet, error);
    if (packet.kind == PACKET_SIGNAL) {
        stop_launcher(host, packet.length ? *packet.data : SIGTERM, NULL);
        return true;
    }
    json_t *request = packet_json(packet), *response = json_object();
    bool ok = handle_request(host, packet.kind, request, response, error);
    if (ok && packet.kind != PACKET_PREPARE && packet.kind != PACKET_PROBE) /* see on_probed() */
        respond(host, PACKET_RESPONSE, json_incref(response));
    json_decref(request);
    json_decref(response);
    return ok;
}

static void on_input(void *context)
{
    struct ssh_host *host = context;
    char bytes[CHUNK_BYTES];
    ssize_t length = read(STDIN_FILENO, bytes, sizeof bytes);
    bool has_ended = length == 0 || (length < 0 && errno != EAGAIN);
    if (length > 0) {
        host->missed_heartbeats = 0;
        buffer_append(&host->reader.received, bytes, (size_t)length);
    }
    struct error error;
    for (struct packet packet; packet_next(&host->reader, &packet);)
        if (!host->has_failed && !handle_packet(host, packet, &error))
            respond_with_failure(host, &error);
    if (has_ended || host->reader.is_damaged)
        close_session(host);
}

static void on_heartbeat(void *context)
{
    struct ssh_host *host = context;
    if (host->missed_heartbeats++ > HEARTBEATS_PER_TIMEOUT) {
        close_session(host);
        return;
    }
    if (pipe_writer_backlog(host->output) == 0)
        packet_send(host->output, PACKET_HEARTBEAT, NULL, 0);
    timer_set(host->heartbeat, clock_now() + host->link_timeout / HEARTBEATS_PER_TIMEOUT);
}

static void on_signal(void *context, const struct signalfd_siginfo *info)
{
    struct ssh_host *host = context;
    int signal = (int)info->ssi_signo;
    if (signal != SIGTERM && signal != SIGINT && (signal != SIGHUP || host->is_detached))
        return;
    if (host->agent.launcher)
        stop_launcher(host, SIGTERM, NULL);
    else if (host->output)
        close_session(host);
}

static int serve(void *argument, int proxy_fd)
{
    const struct ssh_host_options *options = argument;
    struct arena *arena = options->arena;
    struct ssh_host host = {
        .staging = {.arena = arena,
                    .root = options->root,
                    .id = options->id,
                    .made_root = options->made_root},
        .peers = {.arena = arena,
                  .loop = &host.agent.loop,
                  .link_timeout = options->link_timeout,
                  .context = &host,
                  .on_probed = on_probed,
                  .on_peer_ended = on_peer_ended},
        .file_limit = file_limit_raise(),
        .proxy_fd = proxy_fd,
        .link_timeout = options->link_timeout,
    };
    staging_init(&host.staging, options->release, options->node);
    host.agent = (struct agent){
        .arena = arena,
        .job_dir = host.staging.node_dir,
        .program = arena_printf(arena, "%s/" RELEASE_PROGRAM, host.staging.release_dir),
        .assignment.index = options->node,
        .new_session = true,
        .records_status = true,
        .context = &host,
        .prepare = prepare_launcher,
        .on_signal = on_signal,
        .on_output = on_launcher_output,
        .on_exit = on_launcher_exit,
    };
    struct error error;
    if (!agent_open(&host.agent, &error))
        return error_report(&error);
    uv_loop_t *loop = &host.agent.loop;
    host.input = io_watcher_new(loop, STDIN_FILENO, UV_READABLE, on_input, &host);
    host.output = pipe_writer_new(loop, fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1),
                                  apply_back_pressure, &host);
    host.heartbeat = timer_new(loop, on_heartbeat, &host);
    respond(&host, PACKET_RESPONSE, NULL);
    on_heartbeat(&host);
    agent_run(&host.agent);
    peers_close(&host.peers, STATUS_INTERNAL);
    timer_free(host.abort_timer);
    agent_close(&host.agent);

    staging_abort(&host.staging);
    proxy_release(proxy_fd, 0);
    if (host.staging.is_committed)
        ssh_prune(arena, host.staging.root);
    return 0;
}

/* sshd ends the login when the proxy exits, and a detached job's agent goes on. */
int ssh_host_run(struct ssh_host_options *options)
{
    return proxy_run(serve, options);
}
