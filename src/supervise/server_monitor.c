#include "supervise/server_monitor.h"

#include "base/json.h"
#include "base/log.h"
#include "base/range.h"
#include "base/signals.h"
#include "base/text.h"
#include "supervise/on_event.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SAVE_BROADCAST_INTERVAL = 500
};

/* Table events, which all nodes get */

void server_monitor_receive(struct server_monitor *monitor, const struct message *message)
{
    enum table_event event = (enum table_event)message->value;
    if (event == TABLE_EVENT_TRAINER_FINISHED)
        buffer_printf(&monitor->finished_trainers, ",%d", message->trainer);
    else if (event == TABLE_EVENT_SAVING || event == TABLE_EVENT_SAVED)
        monitor->on_save_progress(monitor->context, event == TABLE_EVENT_SAVED);
    else if (event == TABLE_EVENT_SAVES_FAIL || event == TABLE_EVENT_SAVES_WORK)
        monitor->saves_fail = event == TABLE_EVENT_SAVES_FAIL;
}

static void broadcast(struct server_monitor *monitor, enum table_event event, int trainer)
{
    struct message message = {.kind = MESSAGE_TABLE_EVENT, .value = (int)event, .trainer = trainer};
    member_send(node_member(monitor->node), message);
    server_monitor_receive(monitor, &message);
}

/* Requests from the servers */

/* Its local rank, or -1. */
static int find_server(const struct attempt *attempt, int index)
{
    for (int i = 0; i < attempt->started; i++) {
        struct role_rank role_rank = attempt->plan->workers[i].role_rank;
        if (role_rank.role == ROLE_SERVER && role_rank.index == index)
            return i;
    }
    return -1;
}

static json_t *job_info_to_json(struct server_monitor *monitor, const struct worker *server)
{
    const struct job_spec *spec = monitor->attempt->supervisor->spec;
    const struct resume_info *resume = node_resume_info(monitor->node);
    struct arena arena = {0};
    const char *run_name = spec->submission;
    if (!run_name && resume->run)
        run_name = arena_printf(&arena, "%016" PRIx64, (uint64_t)resume->run);
    bool may_be_rerun = spec->submission ||
                        !text_equal(env_get_or(&spec->inherited, "SLURM_RESTART_COUNT", "0"), "0");
    /* Kept in its merged form, so that it stays short. */
    const char *finished = ranges_normalize(&arena, buffer_text(&monitor->finished_trainers));
    monitor->finished_trainers.length = 0;
    buffer_add(&monitor->finished_trainers, finished);
    json_t *info = json_pack("{ss ss* sb sI ss* sb sb ss sb sb}", "job",
                             arena_printf(&arena, "%016" PRIx64, (uint64_t)resume->job), "resume",
                             resume->state, "restarted_alone", server->was_restarted, "grace",
                             (json_int_t)spec->lifecycle.shutdown_timeout, "run_name", run_name,
                             "may_be_rerun", may_be_rerun, "watches_workers",
                             monitor->attempt->generation->roles.of[ROLE_TRAINER] > 0, "finished",
                             finished, "is_trained", node_member(monitor->node)->training_is_done,
                             "is_stopping", !runner_fsm_is_healthy(monitor->fsm));
    arena_free(&arena);
    return info;
}

static void broadcast_save_progress(struct server_monitor *monitor, const json_t *request)
{
    millis last = monitor->save_broadcast_at;
    if (json_object_get(request, "is_saving") &&
        (!last || clock_now() - last >= SAVE_BROADCAST_INTERVAL)) {
        monitor->save_broadcast_at = clock_now();
        broadcast(monitor, TABLE_EVENT_SAVING, 0);
    } else if (json_object_get(request, "resume") && last) {
        monitor->save_broadcast_at = 0;
        broadcast(monitor, TABLE_EVENT_SAVED, 0);
    }
}

static void record_event(struct attempt *attempt, const struct worker_plan *plan,
                         const json_t *request)
{
    const char *name = json_get_text(request, "event");
    if (!text_equal(name, "tables_resumed") && !text_equal(name, "save_failed"))
        return;
    json_t *fields = json_pack("{si si si}", "attempt", attempt->generation->number, "rank",
                               plan->rank, "server", plan->role_rank.index);
    json_object_update_missing(fields, json_object_get(request, "fields"));
    events_add(attempt->supervisor->events, name, fields);
    /* The server has printed it too. */
    if (!plan->streams[plan->merged ? CHANNEL_STDOUT : CHANNEL_STDERR].shown)
        log_info("%s", text_printable_line(&attempt->arena, json_get_text(request, "text")));
}

static void handle_report(struct server_monitor *monitor, int local_rank, const json_t *request)
{
    const struct worker_plan *plan = &monitor->attempt->plan->workers[local_rank];
    struct server_report *report = &monitor->attempt->workers[local_rank].report;
    server_report_update(report, request, clock_now());
    broadcast_save_progress(monitor, request);
    record_event(monitor->attempt, plan, request);
    if (plan->role_rank.index > 0) /* server 0 coordinates all saves */
        return;
    bool saves_fail = report->save_error != NULL;
    if (saves_fail != monitor->saves_fail)
        broadcast(monitor, saves_fail ? TABLE_EVENT_SAVES_FAIL : TABLE_EVENT_SAVES_WORK, 0);
    free(monitor->resume_file);
    monitor->resume_file = report->resume_file ? xstrdup(report->resume_file) : NULL;
}

json_t *server_monitor_handle_request(struct server_monitor *monitor, const json_t *request)
{
    struct attempt *attempt = monitor->attempt;
    if (attempt->started == 0 || json_get_int(request, "generation") != attempt->generation->number)
        return json_object();
    const char *resume = json_string_value(json_object_get(request, "resume"));
    json_int_t serial = json_integer_value(json_object_get(request, "serial"));
    if (resume && serial >= 0)
        node_update_resume_state(monitor->node, serial, resume);
    int local_rank = find_server(attempt, json_get_int(request, "server"));
    if (local_rank >= 0 && json_object_get(request, "wants_job_info"))
        return job_info_to_json(monitor, &attempt->workers[local_rank]);
    if (local_rank >= 0)
        handle_report(monitor, local_rank, request);
    return json_object();
}

/* Restarting one server */

static int restarts_so_far(const struct attempt *attempt)
{
    return attempt->generation->restarts + attempt->server_restarts;
}

static bool has_restart_left(const struct attempt *attempt, const struct worker_end *end)
{
    struct restart_config config = attempt->supervisor->spec->restarts;
    config.max_restarts = attempt->generation->max_restarts;
    config.window = 0; /* the member has left out the restarts that no longer count */
    struct restart_count count = {
        .restarts = member_restarts_used(attempt->supervisor->member, clock_now())};
    struct failed_attempt failure = {.status = end->signal ? STATUS_SIGNAL_BASE + end->signal
                                                           : end->exit_code};
    struct restart_decision decision = restart_decide(&count, &config, failure);
    return decision.outcome == OUTCOME_OPEN && !decision.is_rerun;
}

static const char *format_time_of_day(struct arena *arena, double seconds)
{
    char text[32];
    struct tm parts;
    strftime(text, sizeof text, "%T", localtime_r(&(time_t){(time_t)seconds}, &parts));
    return arena_strdup(arena, text);
}

static void announce_restart(struct attempt *attempt, int local_rank, const struct worker_end *end)
{
    const struct server_report *report = &attempt->workers[local_rank].report;
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    struct arena *arena = &attempt->arena;
    double now = clock_wall();
    json_t *fields = json_pack(
        "{si si si si si so sf sf}", "attempt", attempt->generation->number, "rank", plan->rank,
        "server", plan->role_rank.index, "pid", (int)attempt->workers[local_rank].pid, "restarts",
        restarts_so_far(attempt), "checkpoint", json_text(report->checkpoint), "lost_from",
        report->since, "lost_to", now);
    const char *text = arena_printf(
        arena,
        "%s %s, and starts again alone from %s (restart %d of %d%s); its updates of the %.1f s "
        "from %s to %s are lost",
        attempt_worker_name(attempt, local_rank),
        end->signal ? arena_printf(arena, "was killed by %s", signal_name(end->signal))
                    : arena_printf(arena, "exited with status %d", end->exit_code),
        report->checkpoint ? arena_printf(arena, "the checkpoint at %s", report->checkpoint)
                           : "empty tables, with no checkpoint yet",
        member_restarts_used(attempt->supervisor->member, clock_now()),
        attempt->generation->max_restarts,
        restart_window_text(arena, attempt->supervisor->member->restart_window),
        now - report->since, format_time_of_day(arena, report->since),
        format_time_of_day(arena, now));
    events_add(attempt->supervisor->events, "server_restarted", json_incref(fields));
    on_event_send(attempt->supervisor, "server_restarted", fields, text);
    log_warning("%s", text);
}

bool server_monitor_restart(struct server_monitor *monitor, int local_rank)
{
    struct attempt *attempt = monitor->attempt;
    struct worker *worker = &attempt->workers[local_rank];
    struct worker_end end = attempt->ends[local_rank];
    /* While saves fail, more would be lost than the interval that the user has accepted. */
    if (!worker->report.restarts_alone || monitor->saves_fail || !has_restart_left(attempt, &end))
        return false;
    /* Behind a wrapper script that has died, the server itself may still hold the port. */
    kill(-worker->pid, SIGKILL);
    env_set_int(&attempt->plan->workers[local_rank].variables, "LONGBOAT_RESTART_COUNT",
                restarts_so_far(attempt) + 1);
    if (!attempt_restart_worker(attempt, local_rank))
        return false;
    worker->was_restarted = true;
    attempt->server_restarts++;
    member_count_server_restart(attempt->supervisor->member, clock_now());
    announce_restart(attempt, local_rank, &end);
    return true;
}

/* Exits */

/* A server that exits with 0 before it has served is no failure, but its trainers would wait for it
 * with nothing on the console. Paddle's own servers make no report, and exit just before their
 * trainers, so the warning is delayed. */
static void warn_of_early_exits(void *context)
{
    struct server_monitor *monitor = context;
    struct attempt *attempt = monitor->attempt;
    const struct job_spec *spec = attempt->supervisor->spec;
    bool trainers_go_on = attempt->started > 0 && spec_trainers(spec) > 0 &&
                          !attempt->has_failure && !attempt->ends[0].sent_signal &&
                          attempt_completion(attempt) == COMPLETION_NONE;
    millis next = NEVER;
    for (int i = 0; trainers_go_on && i < attempt->started; i++) {
        struct worker *server = &attempt->workers[i];
        if (attempt->plan->workers[i].role_rank.role != ROLE_SERVER ||
            attempt_is_running(attempt, i) || server->exit_was_announced ||
            server->report.has_state)
            continue;
        millis due_at = server->ended_at + spec->lifecycle.helper_timeout;
        if (clock_now() < due_at) {
            next = clock_earlier(next, due_at);
            continue;
        }
        server->exit_was_announced = true;
        log_warning("%s has exited with 0, and the trainers may be waiting for it; does the script "
                    "start its server?",
                    attempt_worker_name(attempt, i));
    }
    timer_set(monitor->early_exit_timer, next);
}

void server_monitor_note_exits(struct server_monitor *monitor)
{
    struct attempt *attempt = monitor->attempt;
    if (attempt->started == 0 || attempt->generation->roles.of[ROLE_SERVER] == 0)
        return;
    for (int i = 0; i < attempt->started; i++) {
        const struct worker_end *end = &attempt->ends[i];
        if (end->is_helper || !end->order || worker_failed(end) ||
            attempt->workers[i].exit_was_announced)
            continue;
        attempt->workers[i].exit_was_announced = true;
        broadcast(monitor, TABLE_EVENT_TRAINER_FINISHED, attempt->plan->workers[i].role_rank.index);
    }
    warn_of_early_exits(monitor);
}

static const char *describe_lost_save(struct attempt *attempt, int local_rank, struct arena *arena)
{
    const char *log = attempt->plan->workers[local_rank].streams[CHANNEL_STDOUT].path;
    return arena_printf(arena,
                        "job failed: %s %s, so its updates since the save before are lost%s%s",
                        attempt_worker_name(attempt, local_rank),
                        attempt->ends[local_rank].sent_signal == SIGKILL
                            ? "was killed before its last save was complete"
                            : "has ended without its last save",
                        log ? "; see " : "", log ? log : "");
}

void server_monitor_report_last_saves(const struct server_monitor *monitor, struct arena *arena,
                                      struct node_report *node_report)
{
    struct attempt *attempt = monitor->attempt;
    const struct member *member = node_member(monitor->node);
    node_report->last_saves_begun = !member->killed;
    for (int i = 0; i < attempt->started; i++) {
        const struct server_report *report = &attempt->workers[i].report;
        const struct worker_end *end = &attempt->ends[i];
        if (!report->owes_last_save)
            continue;
        bool has_died = !end->sent_signal || (end->signal && end->signal != end->sent_signal);
        if (has_died || !report->is_closed)
            node_report->last_saves_begun = false;
        if ((member->training_is_done || report->has_updates) &&
            (!node_report->lost_save || has_died)) {
            node_report->lost_save = describe_lost_save(attempt, i, arena);
            node_report->needs_lost_save = report->restart_needs_last_save;
        }
    }
}

static void unlink_task(void *queue, const void *path, size_t length)
{
    (void)length;
    if (unlink(path) != 0 && errno != ENOENT)
        file_queue_report(queue, path, errno);
}

/* In a queue of its own, since it must not wait for a log directory that hangs. */
bool server_monitor_remove_resume_file(struct server_monitor *monitor)
{
    const struct supervisor_state *supervisor = monitor->attempt->supervisor;
    const char *path = monitor->resume_file;
    if (!path)
        return true;
    struct file_queue_options options = file_queue_options_of(supervisor->writes);
    struct file_queue *queue = file_queue_open(
        supervisor->loop, (struct file_queue_options){.name = path,
                                                      .limits = options.limits,
                                                      .should_give_up = options.should_give_up,
                                                      .context = options.context});
    file_queue_add(queue, unlink_task, queue, path, strlen(path));
    file_queue_drain(queue);
    return file_queue_close(queue);
}

void server_monitor_init(struct server_monitor *monitor, struct attempt *attempt, struct node *node,
                         const struct runner_fsm *fsm, save_progress_callback *on_save_progress,
                         void *context)
{
    *monitor = (struct server_monitor){
        .attempt = attempt,
        .node = node,
        .fsm = fsm,
        .on_save_progress = on_save_progress,
        .context = context,
        .early_exit_timer = timer_new(attempt->supervisor->loop, warn_of_early_exits, monitor),
    };
}

void server_monitor_reset(struct server_monitor *monitor)
{
    buffer_free(&monitor->finished_trainers);
    free(monitor->resume_file);
    monitor->resume_file = NULL;
    monitor->save_broadcast_at = 0;
    monitor->saves_fail = false;
}

void server_monitor_close(struct server_monitor *monitor)
{
    server_monitor_reset(monitor);
    timer_free(monitor->early_exit_timer);
}
