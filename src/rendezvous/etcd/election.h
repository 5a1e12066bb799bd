/* The election of leader_lease.h as seen from the event loop: its blocking calls run in libuv's
 * thread pool, one at a time. Only a node that is looking for the coordinator, or hosts it, calls
 * etcd. */
#pragma once

#include "base/loop.h"
#include "job/spec.h"
#include "rendezvous/etcd/leader_lease.h"

/* None is called from within a function below. */
struct election_handlers {
    void (*on_result)(void *context, const struct campaign_result *result);
    /* These two come only between a campaign that is won and election_step_down(). */
    void (*on_lease)(void *context, millis until); /* 0 when the leadership is lost */
    void (*on_recorded)(void *context, int generation);
};

struct election;

struct election *election_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                               const struct election_handlers *handlers, void *context);

/* The arguments are those of a struct campaign_request. */
void election_campaign(struct election *election, int port, bool knows_generation,
                       millis searching_for);
void election_record(struct election *election, const struct last_generation *generation);
/* Stops renewing the lease. */
void election_step_down(struct election *election);

/* A leader that has closed our connection and then refuses another is dead, and its lease is not
 * waited for. The second returns the failure in words; its `reason` is 0 if there is none yet. */
void election_on_leader_closed(struct election *election);
const char *election_on_dial_failed(struct election *election, int reason);

/* A leader resigns first, as leader_lease_resign() does. Frees the election, and then calls
 * `on_closed`. */
void election_close(struct election *election, struct decision decision, bool is_idle,
                    loop_callback *on_closed);
