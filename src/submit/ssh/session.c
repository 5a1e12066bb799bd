#include "submit/ssh/session.h"

#include "base/files.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "submit/interrupts.h"

#include <string.h>
#include <unistd.h>

enum {
    SSH_FAILURE_STATUS = 255,
    MAX_BANNER_BYTES = 1 << 20,
    MAX_ERROR_BYTES = 4096,
    MAX_RETRIES = 3,
    FIRST_RETRY_DELAY = 300,
    FDS_PER_SESSION = 4, /* its pipes and its pidfd */
    OTHER_FDS = 32,
    FIRST_NOTICE_AFTER = 5000,
    NOTICE_INTERVAL = 30000,
    CLEANUP_TIMEOUT = 10000,
};

static void end_process(struct ssh_session *session)
{
    subprocess_free(session->ssh);
    session->ssh = NULL;
    buffer_free(&session->reader.received);
    session->reader = (struct packet_reader){0};
    buffer_free(&session->errors);
}

void ssh_session_close(struct ssh_session *session, const char *failure)
{
    end_process(session);
    timer_free(session->timer);
    session->timer = NULL;
    session->stage = SSH_CLOSED;
    session->is_awaited = false;
    session->failure = session->failure ? session->failure : failure;
    if (session->pool->on_close)
        session->pool->on_close(session->pool->context);
    submit_loop_wake();
}

/* It quotes ssh's last two lines, since a banner comes first and the reason last. */
static void fail_session(struct ssh_session *session, const char *what)
{
    struct arena *arena = session->pool->arena;
    struct strlist lines = strlist_split(arena, buffer_text(&session->errors), '\n');
    const char *quoted = "";
    for (int i = lines.count - 1, count = 0; i >= 0 && count < 2; i--) {
        if (*lines.items[i])
            quoted = arena_printf(arena, "%s%s%s", lines.items[i], count++ ? "; " : "", quoted);
    }
    ssh_session_close(session, arena_printf(arena, "%s%s%.400s", what, *quoted ? ": " : "",
                                            text_printable_line(arena, quoted)));
}

static void send_heartbeat(const struct ssh_session *session)
{
    struct pipe_writer *out = session->stage == SSH_OPEN ? subprocess_stdin(session->ssh) : NULL;
    if (!out)
        return;
    if (pipe_writer_backlog(out) == 0)
        packet_send(out, PACKET_HEARTBEAT, NULL, 0);
    pipe_writer_flush(out);
}

static void schedule_heartbeat(const struct ssh_session *session)
{
    timer_set(session->timer,
              clock_now() + session->pool->config->link_timeout / HEARTBEATS_PER_TIMEOUT);
}

static void on_timer(void *context)
{
    struct ssh_session *session = context;
    const struct ssh_config *config = session->pool->config;
    bool is_login = session->stage == SSH_CONNECTING;
    if (session->stage == SSH_QUEUED) {
        submit_loop_wake();
    } else if (is_login || ++session->missed_heartbeats > HEARTBEATS_PER_TIMEOUT) {
        fail_session(
            session,
            arena_printf(session->pool->arena, "it has not answered in %g s (ssh.%s_timeout)",
                         clock_seconds(is_login ? config->login_timeout : config->link_timeout),
                         is_login ? "login" : "link"));
    } else {
        send_heartbeat(session);
        schedule_heartbeat(session);
    }
}

void ssh_session_boot(struct ssh_session *session, off_t program_size)
{
    struct arena *arena = session->pool->arena;
    const char *line =
        arena_printf(arena, "%d %s\n", session->node,
                     program_size ? arena_printf(arena, "%lld", (long long)program_size) : BOOT_GO);
    pipe_writer_write(subprocess_stdin(session->ssh), line, strlen(line));
    buffer_free(&session->errors);
    session->stage = SSH_BOOTING;
    session->is_awaited = true;
    schedule_heartbeat(session);
}

void ssh_session_request(struct ssh_session *session, enum packet_kind kind, json_t *json)
{
    if (session->stage != SSH_OPEN) {
        json_decref(json);
        return;
    }
    packet_send_json(subprocess_stdin(session->ssh), kind, json);
    session->is_awaited = true;
}

static void find_greeting(struct ssh_session *session)
{
    struct buffer *received = &session->reader.received;
    if (!boot_parse_greeting(session->pool->arena, received->data, received->length,
                             &session->facts)) {
        if (received->length > MAX_BANNER_BYTES)
            ssh_session_close(session, "its login prints without end");
        return;
    }
    buffer_free(received);
    timer_set(session->timer, NEVER);
    session->stage = SSH_GREETED;
    session->is_awaited = false;
    if (session->pool->boots_at_once && session->facts.has_release)
        ssh_session_boot(session, 0);
    else if (session->pool->boots_at_once)
        ssh_session_close(session, "the job's copy of Longboat is no longer there");
    submit_loop_wake();
}

static void handle_packet(struct ssh_session *session, struct packet packet)
{
    struct ssh_pool *pool = session->pool;
    if (packet.kind == PACKET_RESPONSE) {
        json_decref(session->response);
        session->response = packet_json(packet);
        session->stage = SSH_OPEN;
    } else if (packet.kind == PACKET_FAILURE) {
        session->failure = arena_strndup(pool->arena, packet.data, packet.length);
    } else {
        if (pool->on_packet)
            pool->on_packet(pool->context, session, packet);
        return;
    }
    session->is_awaited = false;
    submit_loop_wake();
}

static void on_ssh_output(void *context, int fd, const char *bytes, size_t length)
{
    struct ssh_session *session = context;
    if (fd == STDERR_FILENO) {
        buffer_append(&session->errors, bytes, length);
        if (session->errors.length > MAX_ERROR_BYTES)
            buffer_consume(&session->errors, session->errors.length - MAX_ERROR_BYTES);
        return;
    }
    session->missed_heartbeats = 0;
    buffer_append(&session->reader.received, bytes, length);
    if (session->stage == SSH_CONNECTING)
        find_greeting(session);
    for (struct packet packet;
         session->stage >= SSH_BOOTING && packet_next(&session->reader, &packet);)
        handle_packet(session, packet);
    if (session->reader.is_damaged)
        fail_session(session, "the link to it was lost");
}

static void on_ssh_written(void *context)
{
    struct ssh_session *session = context;
    /* A shell that is taking in the program sends no heartbeats. */
    if (session->stage == SSH_BOOTING)
        session->missed_heartbeats = 0;
    submit_loop_wake();
}

/* Past its MaxStartups, sshd closes new connections at random. A jump host that cannot reach the
 * next closes one too, but says why. */
static bool was_dropped(const struct ssh_session *session)
{
    static const char *const signs[] = {"Connection closed by", "Connection reset by", NULL};
    const char *errors = buffer_text(&session->errors);
    return text_has_any(errors, signs) && !strstr(errors, "open failed") &&
           !strstr(errors, "Permission denied");
}

static void on_ssh_exit(void *context, int status, bool was_killed)
{
    (void)was_killed;
    struct ssh_session *session = context;
    bool is_login = session->stage == SSH_CONNECTING;
    if (is_login && status == SSH_FAILURE_STATUS && session->retries < MAX_RETRIES &&
        was_dropped(session)) {
        unsigned delay = (unsigned)FIRST_RETRY_DELAY << session->retries++;
        end_process(session);
        session->stage = SSH_QUEUED;
        session->retry_at = clock_now() + delay + random_below(delay);
        timer_set(session->timer, session->retry_at + 2); /* timers may be a moment early */
        submit_loop_wake();
    } else if (is_login && status == SSH_FAILURE_STATUS) {
        fail_session(session, "ssh cannot log in");
    } else if (is_login) {
        fail_session(session,
                     arena_printf(session->pool->arena,
                                  "the login ended with status %d before its shell was ready",
                                  status));
    } else if (session->stage == SSH_BOOTING && status != SSH_FAILURE_STATUS) {
        fail_session(session, "Longboat cannot be copied to it, or cannot run there");
    } else {
        fail_session(session, "the link to it was lost");
    }
}

static void start_ssh(struct ssh_session *session)
{
    static const struct subprocess_handlers handlers = {
        .on_output = on_ssh_output, .on_written = on_ssh_written, .on_exit = on_ssh_exit};
    struct arena *arena = session->pool->arena;
    const struct ssh_config *config = session->pool->config;
    struct subprocess_options options = {.argv = ssh_login_argv(arena, config, session->node).items,
                                         .dir = config->submit_dir,
                                         .pipes = SUBPROCESS_STDIN | SUBPROCESS_OUTPUTS,
                                         .ignores_terminal_signals = true};
    struct error error;
    session->ssh = subprocess_start(submit_loop(), &options, &handlers, session, &error);
    if (!session->ssh) {
        ssh_session_close(session, arena_strdup(arena, error.message));
        return;
    }
    const char *script = boot_script(arena, config);
    pipe_writer_write(subprocess_stdin(session->ssh), script, strlen(script));
    session->stage = SSH_CONNECTING;
    timer_set(session->timer, clock_now() + config->login_timeout);
}

void ssh_session_connect(struct ssh_session *session)
{
    session->stage = SSH_QUEUED;
    session->is_awaited = true;
    session->timer = timer_new(submit_loop(), on_timer, session);
}

bool ssh_pool_open(struct ssh_pool *pool, struct arena *arena, const struct ssh_config *config,
                   struct error *error)
{
    size_t count = (size_t)config->hosts.count, fds = count * FDS_PER_SESSION + OTHER_FDS;
    *pool = (struct ssh_pool){.arena = arena, .config = config, .count = config->hosts.count};
    pool->sessions = (struct ssh_session **)arena_alloc(arena, count, sizeof(struct ssh_session *));
    for (int i = 0; i < pool->count; i++) {
        pool->sessions[i] = arena_alloc(arena, 1, sizeof(struct ssh_session));
        *pool->sessions[i] = (struct ssh_session){
            .pool = pool, .node = i, .label = host_label(arena, &config->hosts.items[i])};
    }
    if (file_limit_raise().rlim_max < fds)
        return fail_invalid(error,
                            "%zu hosts need a hard limit of %zu open files here; see 'ulimit -Hn'",
                            count, fds);
    return true;
}

void ssh_pool_step(struct ssh_pool *pool, millis deadline, bool is_interruptible)
{
    int connecting = 0;
    for (int i = 0; i < pool->count; i++)
        connecting += pool->sessions[i]->stage == SSH_CONNECTING;
    for (int i = 0; i < pool->count && connecting < pool->config->parallel; i++) {
        struct ssh_session *session = pool->sessions[i];
        if (session->stage == SSH_QUEUED && clock_now() >= session->retry_at) {
            start_ssh(session);
            connecting += session->stage == SSH_CONNECTING;
        }
    }
    submit_loop_run(deadline, is_interruptible);
}

bool ssh_pool_is_awaited(const struct ssh_pool *pool)
{
    for (int i = 0; i < pool->count; i++)
        if (pool->sessions[i]->is_awaited)
            return true;
    return false;
}

const char *ssh_pool_awaited_names(struct arena *arena, const struct ssh_pool *pool)
{
    struct strlist names = {0};
    for (int i = 0; i < pool->count; i++)
        if (pool->sessions[i]->is_awaited)
            strlist_add(arena, &names, pool->sessions[i]->label);
    return file_names_summary(arena, &names);
}

void ssh_pool_log_wait(struct ssh_pool *pool, const char *what)
{
    if (!pool->notice_at)
        pool->notice_at = clock_now() + FIRST_NOTICE_AFTER;
    if (clock_now() < pool->notice_at)
        return;
    pool->notice_at = clock_now() + NOTICE_INTERVAL;
    log_info("waiting for %s %s", ssh_pool_awaited_names(pool->arena, pool), what);
}

bool ssh_pool_await(struct ssh_pool *pool, const char *what, struct error *error)
{
    for (pool->notice_at = 0; ssh_pool_is_awaited(pool);) {
        if (error && interrupts_pending())
            return fail(error, ERROR_INTERRUPTED, "interrupted");
        ssh_pool_log_wait(pool, what);
        ssh_pool_step(pool, pool->notice_at, error != NULL);
    }
    return true;
}

bool ssh_pool_check(const struct ssh_pool *pool, struct error *error)
{
    int failures = 0;
    for (int i = 0; i < pool->count; i++) {
        if (pool->sessions[i]->failure)
            log_error("%s: %s", pool->sessions[i]->label, pool->sessions[i]->failure);
        failures += pool->sessions[i]->failure != NULL;
    }
    if (failures > 0)
        return fail(error, ERROR_FAILED,
                    "%d of %d host%s cannot be used, so the job was not started", failures,
                    pool->count, plural(pool->count));
    return true;
}

void ssh_pool_send_heartbeats(void *context)
{
    const struct ssh_pool *pool = context;
    for (int i = 0; i < pool->count; i++)
        send_heartbeat(pool->sessions[i]);
}

/* The end of its input makes a host clean up, and then its ssh exits. */
static void await_cleanup(struct ssh_pool *pool)
{
    for (int i = 0; i < pool->count; i++) {
        struct ssh_session *session = pool->sessions[i];
        if (session->stage == SSH_BOOTING || session->stage == SSH_OPEN)
            subprocess_close_stdin(session->ssh);
        else
            ssh_session_close(session, NULL);
    }
    pool->notice_at = 0;
    for (millis deadline = clock_now() + CLEANUP_TIMEOUT; clock_now() < deadline;) {
        for (int i = 0; i < pool->count; i++)
            pool->sessions[i]->is_awaited = pool->sessions[i]->stage != SSH_CLOSED;
        if (!ssh_pool_is_awaited(pool))
            return;
        ssh_pool_log_wait(pool, "to clean up");
        ssh_pool_step(pool, clock_earlier(deadline, pool->notice_at), false);
    }
}

void ssh_pool_close(struct ssh_pool *pool, bool waits)
{
    pool->on_packet = NULL;
    pool->on_close = NULL;
    if (waits)
        await_cleanup(pool);
    for (int i = 0; i < pool->count; i++) {
        ssh_session_close(pool->sessions[i], NULL);
        json_decref(pool->sessions[i]->response);
        pool->sessions[i]->response = NULL;
    }
}
