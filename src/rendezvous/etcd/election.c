#include "rendezvous/etcd/election.h"

#include "base/log.h"
#include "base/net/dial.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    REQUEST_TIMEOUT = 3000,
    SHORTEST_REQUEST_TIMEOUT = 300,
    RENEWALS_IN_A_TIMEOUT = 10,
    PAUSE_AFTER_FAILURE = 100,
};

enum task {
    TASK_NONE,
    TASK_CAMPAIGN,
    TASK_RENEW,
    TASK_RECORD,
    TASK_RESIGN,
};

/* The thread's alone, while its task is under way. */
struct errand {
    enum task task;
    struct office office;
    struct candidacy candidacy;
    struct last_generation history;
    struct decision decision;
    bool is_idle;
    millis began_at;
    struct ballot ballot;
    enum tenure tenure;
    struct error error;
};

struct election {
    uv_loop_t *loop;
    const struct election_handlers *handlers;
    void *context;
    uv_work_t work;
    struct timer *timer;
    struct errand errand;
    atomic_bool cancelled;
    millis interval; /* between renewals */

    bool wants_campaign;
    struct candidacy candidacy;
    struct ballot last_ballot;
    int64_t hung_up_revision;
    char obstacle[400];

    bool in_office;
    enum task failing; /* that the user has been told of, until it succeeds */
    millis renew_at;
    millis record_at; /* or NEVER */
    struct last_generation history;

    loop_callback *closed;
    bool wants_to_resign;
    struct decision decision;
    bool is_idle;
};

static void run_errand(uv_work_t *work)
{
    struct errand *errand = &((struct election *)work->data)->errand;
    if (errand->task == TASK_CAMPAIGN)
        office_campaign(&errand->office, errand->candidacy, &errand->ballot);
    else if (errand->task == TASK_RENEW)
        errand->tenure = office_renew(&errand->office, &errand->error);
    else if (errand->task == TASK_RECORD)
        errand->tenure = office_record(&errand->office, &errand->history, &errand->error);
    else
        office_resign(&errand->office, errand->decision, errand->is_idle);
}

static void on_errand_done(uv_work_t *work, int status);

static void send_on_errand(struct election *election, enum task task)
{
    struct errand *errand = &election->errand;
    /* A renewal must leave time to try the other endpoints. */
    millis haste = clock_later(election->interval, SHORTEST_REQUEST_TIMEOUT);
    errand->office.etcd.timeout =
        task == TASK_CAMPAIGN ? REQUEST_TIMEOUT : clock_earlier(haste, REQUEST_TIMEOUT);
    errand->task = task;
    errand->candidacy = election->candidacy;
    errand->history = election->history;
    errand->decision = election->decision;
    errand->is_idle = election->is_idle;
    errand->began_at = clock_now();
    election->cancelled = false;
    uv_queue_work(election->loop, &election->work, run_errand, on_errand_done);
}

static void destroy(struct election *election)
{
    loop_callback *closed = election->closed;
    void *context = election->context;
    etcd_close(&election->errand.office.etcd);
    timer_free(election->timer);
    free(election);
    closed(context);
}

static void take_next_step(void *context)
{
    struct election *election = context;
    if (election->errand.task != TASK_NONE)
        return;
    if (election->wants_to_resign && election->errand.office.revision) {
        election->wants_to_resign = false;
        send_on_errand(election, TASK_RESIGN);
    } else if (election->closed) {
        destroy(election);
    } else if (election->wants_campaign) {
        election->wants_campaign = false;
        send_on_errand(election, TASK_CAMPAIGN);
    } else if (election->in_office && clock_now() >= election->renew_at) {
        send_on_errand(election, TASK_RENEW);
    } else if (election->in_office && clock_now() >= election->record_at) {
        send_on_errand(election, TASK_RECORD);
    } else if (election->in_office) {
        timer_set(election->timer, clock_earlier(election->renew_at, election->record_at));
    }
}

static void take_ballot(struct election *election)
{
    election->last_ballot = election->errand.ballot;
    election->in_office = election->last_ballot.result == BALLOT_WON;
    election->renew_at = clock_now() + election->interval;
    election->record_at = NEVER;
    election->failing = TASK_NONE;
    election->handlers->decided(election->context, &election->last_ballot);
}

static void take_tenure(struct election *election, enum task task)
{
    const struct errand *errand = &election->errand;
    bool failed = errand->tenure == TENURE_UNKNOWN;
    if (failed && election->failing == TASK_NONE) {
        election->failing = task;
        log_warning("cannot %s, and will keep trying: %s",
                    task == TASK_RENEW ? "renew the coordinator's lease"
                                       : "record the next generation",
                    errand->error.message);
    } else if (!failed && election->failing == task) {
        election->failing = TASK_NONE;
    }
    if (failed) {
        *(task == TASK_RENEW ? &election->renew_at : &election->record_at) =
            clock_now() + PAUSE_AFTER_FAILURE;
    } else if (errand->tenure == TENURE_LOST) {
        election->in_office = false;
        election->handlers->authorized(election->context, 0);
    } else if (task == TASK_RENEW) {
        election->renew_at = errand->began_at + election->interval;
        election->handlers->authorized(election->context,
                                       errand->began_at + errand->office.rdzv->node_timeout);
    } else if (errand->history.generation == election->history.generation) {
        election->record_at = NEVER;
        election->handlers->recorded(election->context, errand->history.generation);
    }
}

/* The task stands until its handler has returned, so that nothing there frees the election. */
static void on_errand_done(uv_work_t *work, int status)
{
    (void)status;
    struct election *election = work->data;
    enum task task = election->errand.task;
    if (task == TASK_CAMPAIGN && !election->closed)
        take_ballot(election);
    else if (task == TASK_CAMPAIGN) /* won too late; resigning says that nothing runs */
        election->wants_to_resign = election->is_idle =
            election->errand.ballot.predecessor.leases_are_out;
    else if (election->in_office)
        take_tenure(election, task);
    election->errand.task = TASK_NONE;
    take_next_step(election);
}

struct election *election_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                               const struct election_handlers *handlers, void *context)
{
    const struct rdzv_config *rdzv = &spec->rdzv;
    struct election *election = xcalloc(1, sizeof *election);
    election->loop = loop;
    election->handlers = handlers;
    election->context = context;
    election->work.data = election;
    election->timer = timer_new(loop, take_next_step, election);
    election->interval = rdzv->node_timeout / RENEWALS_IN_A_TIMEOUT;
    election->errand.office = (struct office){
        .etcd = {.rules = &rdzv->etcd, .cancelled = &election->cancelled},
        .rdzv = rdzv,
        .holder_key =
            arena_printf(spec->arena, "%s/%s/coordinator", rdzv->etcd.prefix, spec->job_id),
        .record_key =
            arena_printf(spec->arena, "%s/%s/generation", rdzv->etcd.prefix, spec->job_id),
        .identity = identity,
    };
    return election;
}

void election_campaign(struct election *election, int port, bool is_veteran, millis alone_for)
{
    election->candidacy.port = port;
    election->candidacy.is_veteran = is_veteran;
    election->candidacy.alone_for = alone_for;
    election->wants_campaign = true;
    take_next_step(election);
}

void election_record(struct election *election, const struct last_generation *history)
{
    election->history = *history;
    election->record_at = 0;
    take_next_step(election);
}

void election_step_down(struct election *election)
{
    election->in_office = false;
    election->cancelled = true;
}

void election_note_hang_up(struct election *election)
{
    election->hung_up_revision = election->last_ballot.revision;
}

const char *election_note_obstacle(struct election *election, int reason)
{
    const struct ballot *ballot = &election->last_ballot;
    if (reason == ECONNREFUSED && ballot->revision == election->hung_up_revision)
        election->candidacy.dead_revision = ballot->revision;
    snprintf(election->obstacle, sizeof election->obstacle, "etcd names port %d on %s: %s",
             ballot->port, ballot->host, reason ? dial_explain(reason) : "no answer");
    return election->obstacle;
}

void election_close(struct election *election, struct decision decision, bool idle,
                    loop_callback *closed)
{
    election->wants_to_resign = election->in_office && (decision.outcome || idle);
    election->decision = decision;
    election->is_idle = idle;
    election->closed = closed;
    election_step_down(election);
    take_next_step(election);
}
