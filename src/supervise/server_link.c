#include "supervise/server_link.h"

#include "base/json.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "supervise/runner.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SAVING_NEWS_INTERVAL = 500
};

void server_link_clear(struct server_link *link)
{
    buffer_free(&link->finished);
    free(link->resume_file);
    *link = (struct server_link){0};
}

void server_link_take_news(struct runner *runner, const struct message *news)
{
    if (news->value == TABLE_EVENT_TRAINER_FINISHED)
        buffer_printf(&runner->servers.finished, ",%d", news->trainer);
    else if (news->value == TABLE_EVENT_SAVING || news->value == TABLE_EVENT_SAVED)
        runner_note_save(runner, news->value == TABLE_EVENT_SAVED);
    else if (news->value == TABLE_EVENT_SAVES_FAIL || news->value == TABLE_EVENT_SAVES_WORK)
        runner->attempt.saves_fail = news->value == TABLE_EVENT_SAVES_FAIL;
}

/* With all nodes, this one included. */
static void share(struct runner *runner, enum table_event kind, int trainer)
{
    struct message news = {.kind = MESSAGE_TABLE_EVENT, .value = (int)kind, .trainer = trainer};
    member_send(node_member(runner->node), news);
    server_link_take_news(runner, &news);
}

void server_link_note_exits(struct runner *runner)
{
    struct attempt *attempt = &runner->attempt;
    if (attempt->started == 0 || attempt->generation->roles.of[ROLE_SERVER] == 0)
        return;
    for (int i = 0; i < attempt->started; i++) {
        const struct worker_end *end = &attempt->ends[i];
        if (end->is_helper || !end->order || worker_failed(end) || attempt->workers[i].has_finished)
            continue;
        attempt->workers[i].has_finished = true;
        share(runner, TABLE_EVENT_TRAINER_FINISHED, attempt->plan->workers[i].role_rank.index);
    }
}

/* The local rank of the server that has sent `request`, or -1. */
static int find_server(const struct attempt *attempt, const json_t *request)
{
    struct role_rank wanted = {.role = ROLE_SERVER, .index = json_get_int(request, "server")};
    for (int i = 0; i < attempt->started; i++) {
        struct role_rank part = attempt->plan->workers[i].role_rank;
        if (part.role == wanted.role && part.index == wanted.index)
            return i;
    }
    return -1;
}

static const char *list_finished(struct server_link *link, struct arena *arena)
{
    const char *list = ranges_tidy(arena, buffer_text(&link->finished));
    link->finished.length = 0;
    buffer_add(&link->finished, list);
    return list;
}

static json_t *describe_job(struct runner *runner, const struct worker *server)
{
    const struct job_spec *spec = runner->supervisor->spec;
    const struct resume_info *note = node_resume_info(runner->node);
    struct arena arena = {0};
    const char *run_name = spec->submission;
    if (!run_name && note->run)
        run_name = arena_printf(&arena, "%016" PRIx64, (uint64_t)note->run);
    bool may_be_rerun = spec->submission ||
                        !text_equal(env_get_or(&spec->inherited, "SLURM_RESTART_COUNT", "0"), "0");
    json_t *facts = json_pack("{ss ss* sb sI ss* sb sb ss sb sb}", "job",
                              arena_printf(&arena, "%016" PRIx64, (uint64_t)note->job), "resume",
                              note->state, "is_alone", server->is_revived, "grace",
                              (json_int_t)spec->lifecycle.shutdown_timeout, "run_name", run_name,
                              "may_be_rerun", may_be_rerun, "watches_workers",
                              runner->attempt.generation->roles.of[ROLE_TRAINER] > 0, "finished",
                              list_finished(&runner->servers, &arena), "is_trained",
                              node_member(runner->node)->training_is_done, "is_stopping",
                              runner->lifecycle.phase >= PHASE_SEEKING_CAUSE);
    arena_free(&arena);
    return facts;
}

static void take_save_progress(struct runner *runner, const json_t *request)
{
    struct server_link *link = &runner->servers;
    if (json_object_get(request, "is_saving") &&
        (!link->saving_told_at || clock_now() - link->saving_told_at >= SAVING_NEWS_INTERVAL)) {
        link->saving_told_at = clock_now();
        share(runner, TABLE_EVENT_SAVING, 0);
    } else if (json_object_get(request, "resume") && link->saving_told_at) {
        link->saving_told_at = 0;
        share(runner, TABLE_EVENT_SAVED, 0);
    }
}

static void take_event(struct runner *runner, const struct worker_plan *plan, const json_t *request)
{
    const char *name = json_get_text(request, "event");
    if (!text_equal(name, "tables_resumed") && !text_equal(name, "save_failed"))
        return;
    json_t *fields = json_pack("{si si si}", "attempt", runner->attempt.generation->number, "rank",
                               plan->rank, "server", plan->role_rank.index);
    json_object_update_missing(fields, json_object_get(request, "fields"));
    events_add(runner->supervisor->events, name, fields);
    /* The server has said it too. */
    if (!plan->streams[plan->merged ? CHANNEL_STDOUT : CHANNEL_STDERR].shown)
        log_info("%s", text_printable_line(&runner->attempt.arena, json_get_text(request, "text")));
}

static void take_report(struct runner *runner, int local_rank, const json_t *request)
{
    const struct worker_plan *plan = &runner->attempt.plan->workers[local_rank];
    struct server_report *report = &runner->attempt.workers[local_rank].report;
    server_report_update(report, request, clock_now());
    take_save_progress(runner, request);
    take_event(runner, plan, request);
    if (plan->role_rank.index > 0) /* server 0 leads all saves */
        return;
    bool saves_fail = report->save_error != NULL;
    if (saves_fail != runner->attempt.saves_fail)
        share(runner, saves_fail ? TABLE_EVENT_SAVES_FAIL : TABLE_EVENT_SAVES_WORK, 0);
    const char *file = report->resume_file;
    free(runner->servers.resume_file);
    runner->servers.resume_file = file ? xstrdup(file) : NULL;
}

json_t *server_link_answer(struct runner *runner, const json_t *request)
{
    struct attempt *attempt = &runner->attempt;
    if (attempt->started == 0 || json_get_int(request, "generation") != attempt->generation->number)
        return json_object();
    const char *resume = json_string_value(json_object_get(request, "resume"));
    json_int_t serial = json_integer_value(json_object_get(request, "serial"));
    if (resume && serial >= 0)
        node_update_resume_state(runner->node, serial, resume);
    int local_rank = find_server(attempt, request);
    if (local_rank >= 0 && json_object_get(request, "asks"))
        return describe_job(runner, &attempt->workers[local_rank]);
    if (local_rank >= 0)
        take_report(runner, local_rank, request);
    return json_object();
}

static bool has_lost_last_save(const struct runner *runner, const struct server_report *report)
{
    return report->owes_last_save &&
           (node_member(runner->node)->training_is_done || report->has_updates);
}

static const char *describe_lost_save(const struct attempt *attempt, int local_rank,
                                      struct arena *arena)
{
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    const char *log = plan->streams[CHANNEL_STDOUT].path;
    return arena_printf(arena,
                        "job failed: %s %s, so its updates since the save before are lost%s%s",
                        role_rank_name(arena, plan->role_rank),
                        attempt->ends[local_rank].sent_signal == SIGKILL
                            ? "was killed before its last save was complete"
                            : "has ended without its last save",
                        log ? "; see " : "", log ? log : "");
}

void server_link_testify(const struct runner *runner, struct arena *arena,
                         struct node_report *node_report)
{
    const struct attempt *attempt = &runner->attempt;
    node_report->servers_lived = !node_member(runner->node)->killed;
    for (int i = 0; i < attempt->started; i++) {
        const struct server_report *report = &attempt->workers[i].report;
        const struct worker_end *end = &attempt->ends[i];
        bool has_died = !end->sent_signal || (end->signal && end->signal != end->sent_signal);
        if (report->owes_last_save && (has_died || !report->is_closed))
            node_report->servers_lived = false;
        if ((!node_report->lost_save || has_died) && has_lost_last_save(runner, report)) {
            node_report->lost_save = describe_lost_save(attempt, i, arena);
            node_report->needs_lost_save = report->restart_needs_last_save;
        }
    }
}

static void remove_resume_file(void *queue, const void *path, size_t length)
{
    (void)length;
    if (unlink(path) != 0 && errno != ENOENT)
        file_queue_report(queue, path, errno);
}

/* In a queue of its own, since it must not wait for a log directory that hangs. */
bool server_link_confirm_success(struct runner *runner)
{
    const char *path = runner->servers.resume_file;
    if (!path)
        return true;
    struct file_queue_options options = file_queue_options_of(runner->supervisor->writes);
    struct file_queue *queue =
        file_queue_open(runner->supervisor->loop,
                        (struct file_queue_options){.name = path,
                                                    .limits = options.limits,
                                                    .should_give_up = options.should_give_up,
                                                    .context = options.context});
    file_queue_add(queue, remove_resume_file, queue, path, strlen(path));
    file_queue_drain(queue);
    return file_queue_close(queue);
}
