/* Control lines. A standing goes to the roster, and an errand to a queue. */
#include "base/files.h"
#include "base/log.h"
#include "base/range.h"
#include "base/strlist.h"
#include "ps/client/presence.h"
#include "ps/server/roster.h"
#include "ps/server/state.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

struct visitor {
    LIST_ENTRY(visitor) neighbours;
    struct desk *desk;
    struct connection *connection;
    int seat; /* or -1 */
};

struct desk {
    struct ps_server *server;
    struct roster *roster;
    LIST_HEAD(, visitor) visitors;
    struct visitor **seated; /* by seat */
    struct timer *roster_timer, *save_timer, *closing_timer;
    bool has_sync_worker;

    /* The launcher's latest answer, on its way from another thread. */
    uv_async_t has_facts;
    pthread_mutex_t facts_lock;
    char *finished;
    bool is_stopping;
};

/* Takes over `message`. */
static void send_json(const struct visitor *visitor, json_t *message)
{
    struct arena arena = {0};
    const char *text = json_finish(message, &arena);
    connection_send(visitor->connection, (struct frame){text, strlen(text)});
    arena_free(&arena);
}

static void on_answer(void *context, int seat, const struct passage *passage)
{
    send_json(((struct desk *)context)->seated[seat], passage_to_json(*passage));
}

/* A zombie has ended too, and a pid that is in use again only makes the others wait. */
static bool process_has_ended(int pid)
{
    struct arena arena = {0};
    const char *stat = file_read(&arena, arena_printf(&arena, "/proc/%d/stat", pid), BUFSIZ);
    const char *name_end = stat ? strrchr(stat, ')') : NULL;
    bool has_ended =
        name_end ? name_end[1] && name_end[2] == 'Z' : kill(pid, 0) != 0 && errno == ESRCH;
    arena_free(&arena);
    return has_ended;
}

/* A connection that is down proves nothing, and a sync step without a live worker is wrong. */
static bool has_ended(void *context, const struct standing *last)
{
    const struct desk *desk = context;
    if (desk->server->recovery.facts.watches_workers) /* and says which have ended well */
        return false;
    if (!last)
        return !desk->has_sync_worker;
    if (last->has_closed)
        return true;
    if (last->pid_space && last->pid_space == presence_pid_space())
        return process_has_ended(last->pid);
    return !last->is_sync;
}

static void on_give_up(void *context, int worker)
{
    (void)context;
    log_warning("worker %d has gone without stopping, and no barrier waits for it now", worker);
}

static void settle(void *context)
{
    struct desk *desk = context;
    /* The process may end at any moment, when only some workers have heard that a step is over. */
    if (desk->server->setup.kind == SERVER_STANDS_ALONE && desk->server->recovery.closing)
        return;
    timer_set(desk->roster_timer, roster_settle(desk->roster, clock_now()));
}

void desk_take_facts(void *context, const struct job_facts *facts)
{
    struct desk *desk = context;
    pthread_mutex_lock(&desk->facts_lock);
    free(desk->finished);
    desk->finished = xstrdup(facts->finished ? facts->finished : "");
    desk->is_stopping = facts->is_stopping;
    pthread_mutex_unlock(&desk->facts_lock);
    uv_async_send(&desk->has_facts);
}

static void on_facts(uv_async_t *has_facts)
{
    struct desk *desk = has_facts->data;
    struct arena arena = {0};
    pthread_mutex_lock(&desk->facts_lock);
    struct strlist finished = strlist_split(&arena, desk->finished, ',');
    bool is_stopping = desk->is_stopping;
    pthread_mutex_unlock(&desk->facts_lock);
    for (int i = 0, first, last; i < finished.count; i++)
        if (range_parse(finished.items[i], '-', 0, MAX_TRAINERS, &first, &last))
            roster_note_exits(desk->roster, first, last);
    /* For a server whose script has taken the signal for itself, and waits in stop(). */
    if (is_stopping && desk->server->recovery.signalled_at == NEVER &&
        !roster_has_present_worker(desk->roster))
        roster_note_exits(desk->roster, 0, MAX_TRAINERS);
    settle(desk);
    arena_free(&arena);
}

/* Returns its connection. */
static struct connection *forget(struct visitor *visitor)
{
    struct desk *desk = visitor->desk;
    struct connection *connection = visitor->connection;
    if (visitor->seat >= 0)
        desk->seated[visitor->seat] = NULL;
    LIST_REMOVE(visitor, neighbours);
    free(visitor);
    if (desk->closing_timer && LIST_EMPTY(&desk->visitors))
        timer_set(desk->closing_timer, clock_now());
    return connection;
}

static void dismiss(struct visitor *visitor)
{
    struct desk *desk = visitor->desk;
    if (visitor->seat >= 0)
        roster_lose(desk->roster, visitor->seat, clock_now());
    connection_close(forget(visitor));
    settle(desk);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    (void)reason, (void)their_version;
    dismiss(context);
}

static void take_standing(struct visitor *visitor, const struct standing *standing)
{
    struct desk *desk = visitor->desk;
    struct passage refusal = {.leader = -1};
    int claimed = standing->index + (standing->is_server ? 0 : desk->server->setup.servers.count);
    if (visitor->seat >= 0 && visitor->seat != claimed) {
        dismiss(visitor);
        return;
    }
    int seat = roster_hear(desk->roster, standing, clock_now(), &refusal.news);
    if (seat < 0) {
        send_json(visitor, passage_to_json(refusal));
        return;
    }
    if (desk->seated[seat] && desk->seated[seat] != visitor) /* its end has not reached us yet */
        connection_close(forget(desk->seated[seat]));
    desk->seated[visitor->seat = seat] = visitor;
    if (!standing->is_server)
        desk->has_sync_worker = standing->is_sync;
    settle(desk);
}

static void chore_free(struct chore *chore)
{
    line_close(&chore->line);
    arena_free(&chore->arena);
    free(chore);
}

/* Such a save waits for no server that cannot be reached, and nor do the errands before it. */
static bool is_urgent(const struct errand *errand)
{
    return !errand->is_part && (errand->cause == CAUSE_STOP || errand->cause == CAUSE_FINISH);
}

static void do_chore(void *context)
{
    struct chore *chore = context;
    bool is_timed = chore->line.fd < 0;
    waiting_obey(&chore->server->is_stopping);
    if (chore->errand.is_part)
        help_with_errand(chore);
    else if (!is_timed)
        line_send(&chore->line, result_to_json(lead_errand(chore) ? NULL : &chore->error));
    else if (!lead_errand(chore) && !chore->server->is_stopping && !chore->server->is_hurried)
        recovery_note_failed_save(&chore->server->recovery, &chore->error);
    if (is_timed)
        chore->server->has_timed_save = false;
    if (is_urgent(&chore->errand))
        chore->server->is_hurried = --chore->server->urgent_saves > 0;
    chore_free(chore);
}

static struct chore *chore_new(struct ps_server *server)
{
    struct chore *chore = xcalloc(1, sizeof *chore);
    *chore = (struct chore){server, NO_LINE};
    return chore;
}

static void on_frame(void *context, struct frame frame)
{
    struct visitor *visitor = context;
    struct ps_server *server = visitor->desk->server;
    struct chore *chore = chore_new(server);
    struct standing standing;
    json_t *message = json_loadb(frame.data, frame.length, 0, NULL);
    bool is_errand = visitor->seat < 0 && errand_from_json(message, &chore->errand, &chore->arena);
    if (is_errand && chore->errand.kind == ERRAND_DESCRIBE) {
        send_json(visitor,
                  resume_report_to_json(recovery_describe(&server->recovery, &chore->arena)));
        is_errand = false;
    } else if (is_errand) {
        struct cipher cipher;
        int fd = connection_release(forget(visitor), &cipher);
        chore->line = line_adopt(fd, &cipher);
        if (is_urgent(&chore->errand))
            server->is_hurried = ++server->urgent_saves > 0;
        work_queue_add(chore->errand.is_part ? server->helping : server->leading, do_chore, chore);
    } else if (standing_from_json(message, &standing, &chore->arena)) {
        take_standing(visitor, &standing);
    } else {
        dismiss(visitor);
    }
    if (!is_errand)
        chore_free(chore);
    json_decref(message);
}

void desk_admit(struct desk *desk, struct connection *connection)
{
    static const struct connection_handlers handlers = {NULL, on_frame, on_end};
    struct visitor *visitor = xcalloc(1, sizeof *visitor);
    *visitor = (struct visitor){.desk = desk, .connection = connection, .seat = -1};
    LIST_INSERT_HEAD(&desk->visitors, visitor, neighbours);
    connection_redirect(connection, &handlers, visitor);
}

static void set_save_timer(struct desk *desk)
{
    millis interval = desk->server->setup.settings->checkpoints.interval;
    if (interval && desk->server->setup.index == 0)
        timer_set(desk->save_timer, clock_now() + interval);
}

static void on_save_time(void *context)
{
    struct desk *desk = context;
    struct ps_server *server = desk->server;
    set_save_timer(desk);
    bool is_ending = server->recovery.closing || (server->setup.kind != SERVER_EMBEDDED &&
                                                  server->recovery.signalled_at != NEVER);
    if (is_ending || server->is_hurried || atomic_exchange(&server->has_timed_save, true))
        return;
    struct chore *chore = chore_new(server);
    chore->errand =
        (struct errand){.kind = ERRAND_SAVE, .table = ALL_TABLES, .cause = CAUSE_INTERVAL};
    work_queue_add(server->leading, do_chore, chore);
}

struct desk *desk_open(struct ps_server *server)
{
    int servers = server->setup.servers.count;
    struct desk *desk = xcalloc(1, sizeof *desk);
    desk->server = server;
    desk->roster = roster_new(servers, (struct roster_handlers){.answer = on_answer,
                                                                .has_ended = has_ended,
                                                                .give_up = on_give_up,
                                                                .context = desk});
    pthread_mutex_init(&desk->facts_lock, NULL);
    uv_async_init(&server->loop, &desk->has_facts, on_facts);
    desk->has_facts.data = desk;
    desk->seated = xcalloc((size_t)servers + MAX_TRAINERS, sizeof(struct visitor *));
    desk->roster_timer = timer_new(&server->loop, settle, desk);
    desk->save_timer = timer_new(&server->loop, on_save_time, desk);
    set_save_timer(desk);
    return desk;
}

void desk_wind_down(struct desk *desk, millis grace, loop_callback *done, void *context)
{
    timer_set(desk->save_timer, NEVER);
    desk->closing_timer = timer_new(&desk->server->loop, done, context);
    timer_set(desk->closing_timer, clock_now() + (LIST_EMPTY(&desk->visitors) ? 0 : grace));
}

static void free_desk(uv_handle_t *has_facts)
{
    struct desk *desk = has_facts->data;
    pthread_mutex_destroy(&desk->facts_lock);
    free(desk->finished);
    free(desk);
}

void desk_close(struct desk *desk)
{
    for (struct visitor *visitor = LIST_FIRST(&desk->visitors), *next; visitor; visitor = next) {
        next = LIST_NEXT(visitor, neighbours);
        connection_close(forget(visitor));
    }
    timer_free(desk->roster_timer);
    timer_free(desk->save_timer);
    timer_free(desk->closing_timer);
    roster_free(desk->roster);
    free(desk->seated);
    uv_close((uv_handle_t *)&desk->has_facts, free_desk);
}
