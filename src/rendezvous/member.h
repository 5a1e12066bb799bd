/* A node's side of the rendezvous protocol. It is a state machine with no I/O: it takes messages,
 * calls from its node and the time, and calls its effects.
 *
 *   IDLE -> RESERVING -> READY -> CHECKING -> CHECKED -> RELEASING -> RELEASED -> RUNNING -> ENDED
 *
 * RESTART leads back to RESERVING, and a lost connection back to IDLE once no worker runs. END, or
 * giving up on the coordinator, leads to FINISHED.
 *
 * Its safety property is self-fencing: workers run only under a lease, which each ping renews. The
 * lease is counted from when the ping was sent, so it ends here before it does at the coordinator.
 * In tenths of the node time-out before that end, the workers are stopped at 4 and killed at 2; at
 * 1 the guardian kills them, should this process be stuck. A new connection renews no old lease. */
#pragma once

#include "rendezvous/message.h"

struct member_effects {
    void (*send)(void *context, const struct message *message);
    /* Drop the connection and, unless the member has finished, make another. */
    void (*disconnect)(void *context);
    /* What the node is to do or show. It may come from the member itself, and may call back.
     *
     *   RESTART  reserve fresh ports, then call member_ready()
     *   PLAN     check the other nodes' ports, then call member_checked()
     *   RELEASE  free the ports for the workers, then call member_released()
     *   START    start the workers, and call member_ended() when they are gone
     *   FAILURE, PROGRESS, SIGNAL, STOP, NOTICE, QUARANTINE, SPARE
     *   QUERY, QUERY_REPLY, DONE, MODULES, TABLE_EVENT, STATE, EVENT and DECISION, which the
     *            member only passes on
     *   END      the last */
    void (*on_action)(void *context, const struct message *message);
};

/* Why a try to reach the coordinator has failed. */
enum connect_failure {
    CONNECT_FAILED,
    CONNECT_REFUSED, /* nothing listens at its address */
    CONNECT_NO_ETCD, /* which did not say who coordinates */
};

struct member_setup {
    const struct member_effects *effects;
    void *context;
    struct hello hello;   /* whose texts must outlive the member */
    const char *endpoint; /* where the nodes meet, for messages */
    bool can_elect;       /* another coordinator, when the node that hosts this one is lost */
    millis grace;         /* that workers have to stop */
    bool is_respawned;    /* by a scheduler after a stop signal, which then does not end the job */
};

enum member_state {
    MEMBER_IDLE,
    MEMBER_RESERVING,
    MEMBER_READY,
    MEMBER_CHECKING,
    MEMBER_CHECKED,
    MEMBER_RELEASING,
    MEMBER_RELEASED,
    MEMBER_RUNNING,
    MEMBER_ENDED,
    MEMBER_FINISHED,
};

struct member {
    struct member_setup setup;
    enum member_state state;
    struct last_generation last;
    struct recent_restarts recent; /* of `last.restarts` */
    bool is_spare;
    bool holds_state;            /* as in its last report */
    char quarantine_reason[400]; /* or empty; any later coordinator is told too */

    /* Of the current connection. */
    bool is_connected;
    bool is_admitted;   /* a lease has come on it */
    bool in_generation; /* the generation that it runs or has run was started on it */
    millis lease_end;
    bool has_short_lease;
    millis ping_at;

    /* The job's settings, as the last lease gave them. */
    millis node_timeout;
    bool replaceable;
    int max_restarts;
    millis restart_window;

    /* Of the latest attempt. */
    int server_restarts; /* of servers alone, which the coordinator learns of at its end */
    struct recent_restarts recent_server_restarts;
    millis workers_lease_end;
    bool killed;              /* for the end of that lease */
    bool local_trainers_done; /* this node's trainers have finished */
    bool training_is_done;    /* all nodes' have */
    bool can_end_alone;       /* so if the coordinator is lost, the node ends with `own_status` */
    int own_status;
    char lost_save[400]; /* as in its report */

    /* Looking for a coordinator. */
    bool has_connected;      /* ever */
    char connect_error[400]; /* of the last try */
    millis gives_up_at;      /* NEVER while it waits for etcd */
    bool is_rejoining;       /* so that time is by --rejoin-timeout */
    millis notice_at;
    /* For a job that cannot do without the coordinator's host: when it fails unless that is back,
     * or NEVER; and whether that fell silent, or closed the connection. */
    millis fails_at;
    bool lost_to_silence;

    struct decision ending; /* has an outcome once the node is to finish, whatever it receives */
    char ending_text[1024];
    millis finish_at;
    bool is_forced;

    millis own_signal_at[2]; /* SIGUSR1 and SIGUSR2 */
    millis relayed_signal_at[2];
};

void member_begin(struct member *member, const struct member_setup *setup, millis now);

/* `address` is this node's on that connection. */
void member_connected(struct member *member, const char *address, millis now);
void member_connect_failed(struct member *member, enum connect_failure failure, const char *text,
                           millis now);
void member_receive(struct member *member, const struct message *message, millis now);
void member_disconnected(struct member *member, millis now);

void member_ready(struct member *member, struct reserved_ports ports, struct resume_info resume);
/* `blocked` is an endpoint that could not be reached for that reason, or NULL. */
void member_checked(struct member *member, const char *blocked, const char *reason);
void member_released(struct member *member);
/* Sends MESSAGE_FAILURE or MESSAGE_PROGRESS. */
void member_report(struct member *member, enum message_kind kind, int value);
void member_ended(struct member *member, struct node_report node_report);

/* How many of the job's `max_restarts` are used up, as far as this node knows. */
int member_restarts_used(const struct member *member, millis now);
void member_count_server_restart(struct member *member, millis now);

/* Has the coordinator quarantine this node, and stop the generation if the node is in it. */
void member_report_unhealthy(struct member *member, const char *reason);
/* Sends a message that does not affect the member. False if there is no coordinator. */
bool member_send(struct member *member, struct message message);

/* Passes on SIGUSR1 or SIGUSR2. False if the same signal has just come by way of another node. */
bool member_share_signal(struct member *member, int signal, millis now);

/* The node is leaving, and is stopping its workers itself. END follows with the coordinator's
 * decision, or with this one if there is no coordinator to ask. */
void member_leave(struct member *member, struct decision decision, const char *text, millis now);
/* A save is making progress on some node, so the coordinator's decision may take longer. */
void member_note_saving(struct member *member, millis now);
/* After member_leave(): waits for no other node, and in a job of a fixed size has their workers
 * killed. */
void member_force_leave(struct member *member, millis now);
/* Finishes without telling the coordinator. Stops the workers first, unless the decision says that
 * they are being killed. */
void member_quit(struct member *member, struct decision decision, const char *text, millis now);

/* Call it at the time that member_wake_at() gives after each of the calls above. */
void member_tick(struct member *member, millis now);
millis member_wake_at(const struct member *member);

/* When the workers will be killed unless their lease is renewed, or NEVER. */
millis member_kill_at(const struct member *member);
/* When they must be dead at the latest, even if this process is stuck; or NEVER. */
millis member_fence_at(const struct member *member);
