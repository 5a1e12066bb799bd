/* The training modes, between the API and the client.
 *
 *   async        each pull and push goes straight to the servers
 *   half_async   pushes are accumulated here, and sent at the end of the step
 *   sync         the same; then all workers meet at a barrier, and the servers apply the mean
 *   geo          the worker trains a local copy, and exchanges deltas every few steps */
#pragma once

#include "ps/client/barrier_client.h"
#include "ps/client/client.h"
#include "ps/config/settings.h"

struct training_setup {
    const struct ps_settings *settings;
    struct client_pool *pool;
    /* NULL for a worker with no barriers, which steps alone. */
    struct barrier_client *barrier_client;
    int worker, workers;
};

struct training;

struct training *training_new(struct training_setup setup);
/* Takes NULL too. */
void training_free(struct training *training);

/* Any thread may call these. */
bool training_perform(struct training *training, const struct table_request *request,
                      struct error *error);
bool training_step(struct training *training, struct error *error);
/* To `threads`, or with 0 to one fewer. */
bool training_set_threads(struct training *training, int threads, struct error *error);

enum training_flush_kind {
    FLUSH_OWN,         /* what can be sent without the other workers */
    FLUSH_ALL,         /* in sync mode too, by ending the step */
    FLUSH_DROP_COPIES, /* nothing; the tables have been replaced, so copies of them are dropped */
};

/* Sends the pushes that this worker has buffered. */
bool training_flush(struct training *training, enum training_flush_kind flush, struct error *error);
