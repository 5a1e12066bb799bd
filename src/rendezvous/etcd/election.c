#include "rendezvous/etcd/election.h"

#include "base/log.h"
#include "base/net/dial.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_REQUEST_TIMEOUT = 3000,
    MIN_REQUEST_TIMEOUT = 300,
    RENEWALS_PER_TIMEOUT = 10,
    PAUSE_AFTER_FAILURE = 100,
};

enum election_task {
    TASK_NONE,
    TASK_CAMPAIGN,
    TASK_RENEW,
    TASK_RECORD,
    TASK_RESIGN,
};

/* The arguments of all tasks. */
struct election_arguments {
    struct campaign_request campaign;
    struct last_generation generation;
    struct decision decision;
    bool is_idle;
};

/* It belongs to the pool's thread while there is a task. */
struct election_work {
    enum election_task task;
    struct leader_lease lease;
    struct election_arguments arguments;
    millis began_at;
    struct campaign_result result;
    enum leadership leadership;
    struct error error;
};

struct election {
    uv_loop_t *loop;
    const struct election_handlers *handlers;
    void *context;
    struct timer *timer;
    millis renew_interval;

    uv_work_t request;
    struct election_work work;
    atomic_bool cancelled;
    struct election_arguments next; /* for the tasks to come */
    bool wants_campaign, wants_to_resign;

    struct campaign_result last_result;
    int64_t closed_revision; /* of the leader that last closed our connection */
    char dial_error[400];

    bool is_leader;
    enum election_task failing; /* that the user has been warned of, until it succeeds */
    millis renew_at;
    millis record_at; /* or NEVER */

    loop_callback *on_closed; /* set once it is closing */
};

static void run_task(uv_work_t *request)
{
    struct election *election = request->data;
    struct election_work *work = &election->work;
    const struct election_arguments *arguments = &work->arguments;
    if (work->task == TASK_CAMPAIGN)
        leader_lease_campaign(&work->lease, arguments->campaign, &work->result);
    else if (work->task == TASK_RENEW)
        work->leadership = leader_lease_renew(&work->lease, &work->error);
    else if (work->task == TASK_RECORD)
        work->leadership = leader_lease_record(&work->lease, &arguments->generation, &work->error);
    else
        leader_lease_resign(&work->lease, arguments->decision, arguments->is_idle);
}

static void on_task_done(uv_work_t *request, int status);

static void start_task(struct election *election, enum election_task task)
{
    struct election_work *work = &election->work;
    /* A renewal must leave time to try the other endpoints. */
    millis timeout = clock_later(election->renew_interval, MIN_REQUEST_TIMEOUT);
    work->lease.etcd.timeout =
        task == TASK_CAMPAIGN ? MAX_REQUEST_TIMEOUT : clock_earlier(timeout, MAX_REQUEST_TIMEOUT);
    work->task = task;
    work->arguments = election->next;
    work->began_at = clock_now();
    election->cancelled = false;
    uv_queue_work(election->loop, &election->request, run_task, on_task_done);
}

static void destroy(struct election *election)
{
    loop_callback *on_closed = election->on_closed;
    void *context = election->context;
    etcd_close(&election->work.lease.etcd);
    timer_free(election->timer);
    free(election);
    on_closed(context);
}

static void start_next_task(void *context)
{
    struct election *election = context;
    if (election->work.task != TASK_NONE)
        return;
    if (election->wants_to_resign && election->work.lease.revision) {
        election->wants_to_resign = false;
        start_task(election, TASK_RESIGN);
    } else if (election->on_closed) {
        destroy(election);
    } else if (election->wants_campaign) {
        election->wants_campaign = false;
        start_task(election, TASK_CAMPAIGN);
    } else if (election->is_leader && clock_now() >= election->renew_at) {
        start_task(election, TASK_RENEW);
    } else if (election->is_leader && clock_now() >= election->record_at) {
        start_task(election, TASK_RECORD);
    } else if (election->is_leader) {
        timer_set(election->timer, clock_earlier(election->renew_at, election->record_at));
    }
}

static void finish_campaign(struct election *election)
{
    election->last_result = election->work.result;
    election->is_leader = election->last_result.kind == CAMPAIGN_WON;
    election->renew_at = clock_now() + election->renew_interval;
    election->record_at = NEVER;
    election->failing = TASK_NONE;
    election->handlers->on_result(election->context, &election->last_result);
}

/* For a renewal or a record. */
static void finish_leader_task(struct election *election)
{
    const struct election_work *work = &election->work;
    bool is_renewal = work->task == TASK_RENEW;
    if (work->leadership == LEADERSHIP_UNKNOWN) {
        millis *retry_at = is_renewal ? &election->renew_at : &election->record_at;
        *retry_at = clock_now() + PAUSE_AFTER_FAILURE;
        if (election->failing != TASK_NONE)
            return;
        election->failing = work->task;
        log_warning("cannot %s, and will keep trying: %s",
                    is_renewal ? "renew the coordinator's lease" : "record the next generation",
                    work->error.message);
        return;
    }
    if (election->failing == work->task)
        election->failing = TASK_NONE;
    int generation = work->arguments.generation.generation;
    if (work->leadership == LEADERSHIP_LOST) {
        election->is_leader = false;
        election->handlers->on_lease(election->context, 0);
    } else if (is_renewal) {
        election->renew_at = work->began_at + election->renew_interval;
        election->handlers->on_lease(election->context,
                                     work->began_at + work->lease.rdzv->node_timeout);
    } else if (generation == election->next.generation.generation) {
        election->record_at = NEVER;
        election->handlers->on_recorded(election->context, generation);
    }
}

/* The task is cleared only after its handler, so that nothing there frees the election. */
static void on_task_done(uv_work_t *request, int status)
{
    (void)status;
    struct election *election = request->data;
    struct election_work *work = &election->work;
    if (work->task == TASK_CAMPAIGN && !election->on_closed) {
        finish_campaign(election);
    } else if (work->task == TASK_CAMPAIGN) {
        /* It may have been won too late. To resign says that nothing runs, which must be true. */
        election->wants_to_resign = election->next.is_idle =
            work->result.predecessor.leases_expired;
    } else if (election->is_leader) {
        finish_leader_task(election);
    }
    work->task = TASK_NONE;
    start_next_task(election);
}

struct election *election_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                               const struct election_handlers *handlers, void *context)
{
    const struct rdzv_config *rdzv = &spec->rdzv;
    const char *prefix = arena_printf(spec->arena, "%s/%s", rdzv->etcd.prefix, spec->job_id);
    struct election *election = xcalloc(1, sizeof *election);
    election->loop = loop;
    election->handlers = handlers;
    election->context = context;
    election->request.data = election;
    election->timer = timer_new(loop, start_next_task, election);
    election->renew_interval = rdzv->node_timeout / RENEWALS_PER_TIMEOUT;
    election->work.lease = (struct leader_lease){
        .etcd = {.config = &rdzv->etcd, .cancelled = &election->cancelled},
        .rdzv = rdzv,
        .leader_key = arena_printf(spec->arena, "%s/coordinator", prefix),
        .record_key = arena_printf(spec->arena, "%s/generation", prefix),
        .identity = identity,
    };
    return election;
}

void election_campaign(struct election *election, int port, bool knows_generation,
                       millis searching_for)
{
    election->next.campaign.port = port;
    election->next.campaign.knows_generation = knows_generation;
    election->next.campaign.searching_for = searching_for;
    election->wants_campaign = true;
    start_next_task(election);
}

void election_record(struct election *election, const struct last_generation *generation)
{
    election->next.generation = *generation;
    election->record_at = 0;
    start_next_task(election);
}

void election_step_down(struct election *election)
{
    election->is_leader = false;
    election->cancelled = true;
}

void election_on_leader_closed(struct election *election)
{
    election->closed_revision = election->last_result.revision;
}

const char *election_on_dial_failed(struct election *election, int reason)
{
    const struct campaign_result *leader = &election->last_result;
    if (reason == ECONNREFUSED && leader->revision == election->closed_revision)
        election->next.campaign.dead_revision = leader->revision;
    snprintf(election->dial_error, sizeof election->dial_error, "etcd names port %d on %s: %s",
             leader->port, leader->host, reason ? dial_explain(reason) : "no answer");
    return election->dial_error;
}

void election_close(struct election *election, struct decision decision, bool is_idle,
                    loop_callback *on_closed)
{
    election->wants_to_resign = election->is_leader && (decision.outcome || is_idle);
    election->next.decision = decision;
    election->next.is_idle = is_idle;
    election->on_closed = on_closed;
    election_step_down(election);
    start_next_task(election);
}
