/* The launcher's side of Longboat's parameter servers. It answers their requests on the control
 * socket, tells other nodes of their saves, restarts one that has crashed while the job goes on,
 * and checks that each has made its last save. */
#pragma once

#include "base/buffer.h"
#include "rendezvous/node.h"
#include "supervise/attempt.h"
#include "supervise/runner_fsm.h"

/* A save of the tables has made progress or is done, on any node. */
typedef void save_progress_callback(void *context, bool is_done);

struct server_monitor {
    struct attempt *attempt;
    struct node *node;
    const struct runner_fsm *fsm;
    save_progress_callback *on_save_progress;
    void *context;
    struct timer *early_exit_timer;

    struct buffer finished_trainers; /* that have exited with 0 in this generation, as ranges */
    millis save_broadcast_at;        /* 0 unless a save is under way on this node */
    bool saves_fail;                 /* the periodic ones */
    char *resume_file;               /* to remove if the job succeeds, or NULL */
};

void server_monitor_init(struct server_monitor *monitor, struct attempt *attempt, struct node *node,
                         const struct runner_fsm *fsm, save_progress_callback *on_save_progress,
                         void *context);
void server_monitor_close(struct server_monitor *monitor);
/* For the start of an attempt. */
void server_monitor_reset(struct server_monitor *monitor);

/* Takes the "tables" member of a request on the control socket, and returns the reply. */
json_t *server_monitor_handle_request(struct server_monitor *monitor, const json_t *request);
/* For a table event from another node. */
void server_monitor_receive(struct server_monitor *monitor, const struct message *message);

/* For a worker that has just failed. True if it is a server that may restart alone, a restart is
 * left, and it runs again. */
bool server_monitor_restart(struct server_monitor *monitor, int local_rank);
/* Call it when workers have exited. */
void server_monitor_note_exits(struct server_monitor *monitor);

/* For an attempt whose workers are gone. */
void server_monitor_report_last_saves(const struct server_monitor *monitor, struct arena *arena,
                                      struct node_report *node_report);
/* The job has succeeded, so the next one goes on from its last save. False if a thread is left
 * blocked, as from file_queue_close(). */
bool server_monitor_remove_resume_file(struct server_monitor *monitor);
