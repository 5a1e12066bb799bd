/* Standing for the coordinator's office and keeping it, from the event loop. etcd is called in a
 * thread, and only by a node that is looking for the coordinator or is it. */
#pragma once

#include "base/loop.h"
#include "job/spec.h"
#include "rendezvous/etcd/office.h"

/* None is called from within a function below. */
struct election_handlers {
    void (*decided)(void *context, const struct ballot *ballot);
    /* These two come only between a ballot that is won and election_step_down(). */
    void (*authorized)(void *context, millis until); /* 0 when the office is lost */
    void (*recorded)(void *context, int generation);
};

struct election;

struct election *election_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                               const struct election_handlers *handlers, void *context);

/* `port` is where this node would take connections. */
void election_campaign(struct election *election, int port, bool is_veteran, millis alone_for);
void election_record(struct election *election, const struct last_generation *history);
void election_step_down(struct election *election);

/* A holder that has closed our connection and then refuses another is dead, and its lease is not
 * waited for. The second returns the obstacle in words. */
void election_note_hang_up(struct election *election);
const char *election_note_obstacle(struct election *election, int reason);

/* A holder leaves the ruling if the job is over, and resigns if it is `idle`. Frees the election,
 * and then calls `closed`. */
void election_close(struct election *election, struct decision decision, bool idle,
                    loop_callback *closed);
