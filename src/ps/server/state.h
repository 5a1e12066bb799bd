/* What the files of a server share. */
#pragma once

#include "base/net/listener.h"
#include "base/work_queue.h"
#include "ps/checkpoint/manifest.h"
#include "ps/server/claim.h"
#include "ps/server/figures.h"
#include "ps/server/keeper.h"
#include "ps/server/places.h"
#include "ps/server/recovery.h"
#include "ps/server/server.h"
#include "ps/wire/control.h"

struct ps_server {
    struct ps_server_setup setup;
    struct arena arena;
    struct token token;
    struct places places;
    uint64_t job;
    /* Server 0's, on the checkpoint directory and on that of the script's last save elsewhere. */
    struct claim own_claim, save_claim;
    struct recovery recovery;
    struct figures *figures;
    struct store *stores;
    struct buffer *records; /* by shard: an earlier server's, until the keepers start */
    struct keeper *keepers[MAX_SHARDS];

    /* Errands for all servers, and this server's parts of them. Server 0 waits for its own part. */
    struct work_queue *leading, *helping;
    atomic_bool is_hurried, is_stopping, has_timed_save;
    atomic_int urgent_saves;  /* in the queue */
    uint64_t *saved_closings; /* by server: what the last save that this one led has covered */
    pthread_mutex_t last_save_lock;

    bool is_open;
    pthread_t thread;
    uv_loop_t loop;
    uv_async_t stop;
    _Atomic millis grace;
    struct listener *gate;
    struct desk *desk;
};

/* An errand on its way through a queue. */
struct chore {
    struct ps_server *server;
    struct line line; /* to whoever asked; none for a timed save */
    struct arena arena;
    struct errand errand;
    struct error error;
};

static inline bool errand_covers(const struct errand *errand, const struct table_config *table)
{
    return errand->table == ALL_TABLES || errand->table == table->id;
}

/* desk.c: control lines. They are for the thread of the loop. */
struct desk *desk_open(struct ps_server *server);
void desk_admit(struct desk *desk, struct connection *connection);
/* Calls back when no line is left, or after `grace`. */
void desk_wind_down(struct desk *desk, millis grace, loop_callback *done, void *context);
void desk_close(struct desk *desk);
/* From any thread, until the desk is closed. `context` is the desk. */
void desk_take_facts(void *context, const struct job_facts *facts);

/* leading.c: sees an errand through on all servers. */
bool lead_errand(struct chore *chore);

/* helping.c: this server's part of one. It answers on the chore's line. */
void help_with_errand(struct chore *chore);
/* Does a step of a plan on this server. `manifest` is that of a load or a merge. */
bool restore_by_step(struct ps_server *server, const struct restore_step *step,
                     const struct manifest *manifest, struct error *error);
/* Whether saves have a handover, and its name within a save's directory. */
bool server_hands_over(const struct ps_server *server);
const char *handover_name(struct arena *arena, const char *dir, size_t server, size_t servers);

/* resuming.c: chooses the saves that the tables go on from, and loads them. */
bool server_resume(struct ps_server *server, struct error *error);
struct resume_rules server_resume_rules(const struct ps_server *server);
/* Replaces the resume file, or with NULL removes it. Does nothing for a server that has none. */
bool server_store_resume_state(const struct ps_server *server, const char *text,
                               struct error *error);
