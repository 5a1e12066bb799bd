#include "submit/ssh/remote_ops.h"

#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "submit/output_mux.h"
#include "submit/ssh/session.h"

#include <unistd.h>

static bool open_pool(struct ssh_pool *pool, const struct job_record *record, struct error *error)
{
    struct ssh_config *config = arena_alloc(record->arena, 1, sizeof *config);
    if (!ssh_config_load(record, config, error) ||
        !ssh_pool_open(pool, record->arena, config, error))
        return false;
    pool->boots_at_once = true;
    return true;
}

/* Each host gets the request when it is ready, so one that is down delays no other. Frees `json`.
 */
static void request_from(struct ssh_pool *pool, int first, int count, enum packet_kind kind,
                         json_t *json)
{
    bool *is_sent = arena_alloc(pool->arena, (size_t)pool->count, sizeof *is_sent);
    for (int i = first; i < first + count; i++)
        ssh_session_connect(pool->sessions[i]);
    for (pool->notice_at = 0; ssh_pool_is_awaited(pool);) {
        ssh_pool_log_wait(pool, "to answer");
        ssh_pool_step(pool, pool->notice_at, false);
        for (int i = first; i < first + count; i++) {
            if (pool->sessions[i]->stage != SSH_OPEN || is_sent[i])
                continue;
            ssh_session_request(pool->sessions[i], kind, json_incref(json));
            is_sent[i] = true;
        }
    }
    json_decref(json);
}

/* Even if the job's files are gone from it. */
static bool was_reached(const struct ssh_session *session)
{
    return session->facts.system && (!session->failure || !session->facts.has_release);
}

static bool unreached_hosts_can_run_job(const struct ssh_pool *pool)
{
    int unreached = 0;
    for (int i = 0; i < pool->count; i++)
        unreached += !was_reached(pool->sessions[i]);
    return unreached >= pool->config->min_nodes &&
           !(pool->config->has_coordinator && was_reached(pool->sessions[0]));
}

static struct strlist list_failures(const struct ssh_pool *pool)
{
    struct strlist failures = {0};
    for (int i = 0; i < pool->count; i++)
        if (pool->sessions[i]->failure)
            argv_printf(pool->arena, &failures, "%s: %s", pool->sessions[i]->label,
                        pool->sessions[i]->failure);
    return failures;
}

static struct launcher_status status_from(const struct ssh_session *session)
{
    return launcher_status_from_json(session->failure ? NULL : session->response);
}

bool ssh_inspect(const struct job_record *record, struct submission_state *state,
                 struct error *error)
{
    struct arena *arena = record->arena;
    struct ssh_pool pool;
    if (!open_pool(&pool, record, error))
        return false;
    request_from(&pool, 0, 1, PACKET_INSPECT, NULL);
    if (status_from(pool.sessions[0]).state != LAUNCHER_RUNNING) /* else one login is enough */
        request_from(&pool, 1, pool.count - 1, PACKET_INSPECT, NULL);

    struct launcher_status *launchers = arena_alloc(arena, (size_t)pool.count, sizeof *launchers);
    int best = 0;
    bool has_succeeded = false;
    for (int i = 0; i < pool.count; i++) {
        launchers[i] = status_from(pool.sessions[i]);
        best = launchers[i].state < launchers[best].state ? i : best;
        has_succeeded |= launchers[i].state == LAUNCHER_EXITED && launchers[i].status == 0;
    }
    struct strlist failures = list_failures(&pool);
    *state = (struct submission_state){
        .stage = SUBMISSION_RUNNING,
        .where = arena_printf(arena, "ssh host %s", pool.sessions[best]->label),
        .detail = failures.count ? strlist_join(arena, &failures, "; ") : NULL,
        .node = best};
    ssh_pool_close(&pool, false);
    if (launchers[best].state == LAUNCHER_RUNNING)
        return true;
    /* A host that is out of reach may well run on, unless the others show that it cannot. */
    if (unreached_hosts_can_run_job(&pool) && !(has_succeeded && pool.config->has_coordinator))
        return fail(error, ERROR_FAILED, "cannot tell how job %s is: %s", record->id,
                    state->detail);
    state->stage = SUBMISSION_ENDED;
    state->status = ssh_job_status(pool.config, launchers);
    state->nodes_with_logs = pool.count;
    return true;
}

bool ssh_remote_command(const struct job_record *record, const struct submission_state *state,
                        struct strlist *argv)
{
    argv_extend(record->arena, argv, ARGV(own_program_path(record->arena), "ssh-exec", record->id));
    argv_printf(record->arena, argv, "%d", state->node);
    return true;
}

/* True if any host has done its part. Those that have not are logged, with `consequence`. */
static bool close_pool(struct ssh_pool *pool, const char *consequence, struct error *error)
{
    struct strlist failures = list_failures(pool);
    ssh_pool_close(pool, false);
    if (failures.count == pool->count)
        return fail(error, ERROR_FAILED, "cannot reach job %s: %s", pool->config->id,
                    strlist_join(pool->arena, &failures, "; "));
    for (int i = 0; i < failures.count; i++)
        log_warning("%s; %s", failures.items[i], consequence);
    return true;
}

/* Each console is kept until all have come, so that they are shown one after another. */
static void on_console_packet(void *context, struct ssh_session *session, struct packet packet)
{
    struct buffer *consoles = context;
    if (packet.kind == PACKET_STDOUT)
        buffer_append(&consoles[session->node], packet.data, packet.length);
}

bool ssh_replay(const struct job_record *record, struct error *error)
{
    struct ssh_pool pool;
    if (!open_pool(&pool, record, error))
        return false;
    struct buffer *consoles = arena_alloc(pool.arena, (size_t)pool.count, sizeof *consoles);
    pool.on_packet = on_console_packet;
    pool.context = consoles;
    request_from(&pool, 0, pool.count, PACKET_REPLAY, NULL);
    bool ok = close_pool(&pool, "its output is missing", error);
    struct output_mux *output = output_mux_new(pool.count);
    for (int i = 0; i < pool.count; i++) {
        output_mux_set_name(output, i, pool.sessions[i]->label);
        output_mux_write(output, i, STDOUT_FILENO, buffer_text(&consoles[i]), consoles[i].length);
        buffer_free(&consoles[i]);
    }
    output_mux_free(output);
    return ok;
}

bool ssh_cancel(const struct job_record *record, bool now, struct error *error)
{
    struct ssh_pool pool;
    if (!open_pool(&pool, record, error))
        return false;
    request_from(&pool, 0, pool.count, PACKET_CANCEL, json_pack("{sb}", "now", now));
    bool all_will_stop = pool.config->has_coordinator && !unreached_hosts_can_run_job(&pool);
    return close_pool(&pool,
                      all_will_stop ? "if it is up, it will stop when it misses the others"
                                    : "if it is up, its ranks may run on",
                      error);
}

struct ssh_command {
    struct output_mux *output;
    int status; /* -1 until it is known */
};

static void on_command_packet(void *context, struct ssh_session *session, struct packet packet)
{
    struct ssh_command *command = context;
    int fd = packet.kind == PACKET_STDOUT ? STDOUT_FILENO : STDERR_FILENO;
    if (packet.kind == PACKET_EXITED) {
        json_t *json = packet_json(packet);
        command->status = launcher_status_from_json(json).status;
        json_decref(json);
    } else if (!output_mux_write(command->output, 0, fd, packet.data, packet.length)) {
        command->status = STATUS_SIGNAL_BASE + SIGPIPE;
    }
    if (command->status >= 0)
        ssh_session_close(session, NULL);
}

int ssh_exec(const struct job_record *record, int node, const struct strlist *arguments)
{
    struct ssh_pool pool;
    struct error error;
    if (!open_pool(&pool, record, &error))
        return error_report(&error);
    struct ssh_session *session = pool.sessions[node % pool.count];
    struct ssh_command command = {.output = output_mux_new(1), .status = -1};
    output_mux_on_blocked(command.output, ssh_pool_send_heartbeats, &pool);
    pool.on_packet = on_command_packet;
    pool.context = &command;
    request_from(&pool, session->node, 1, PACKET_EXEC,
                 json_pack("{so}", "words", json_texts(arguments)));
    while (session->stage != SSH_CLOSED && !session->failure)
        ssh_pool_step(&pool, NEVER, false);
    if (command.status < 0)
        log_error("%s: %s", session->label, session->failure);
    ssh_pool_close(&pool, false);
    output_mux_free(command.output);
    return command.status < 0 ? STATUS_INTERNAL : command.status;
}
