/* A node's side of the protocol. It does no I/O: it takes messages, reports from its node and the
 * time, and calls its effects.
 *
 * Workers run only under a lease from the coordinator, which each ping renews. The lease is counted
 * from when the ping was sent, so it ends before the coordinator can take this node for lost. As
 * its end comes near, the workers are stopped, and then killed. */
#pragma once

#include "rendezvous/message.h"

struct member_effects {
    void (*send)(void *context, const struct message *message);
    /* Drop the connection, and unless the member is finished, make another. */
    void (*hang_up)(void *context);
    /* What the node is to do or show, which may come from the member itself:
     *
     *   AGAIN    reserve fresh ports; member_ready()
     *   PLAN     check the other nodes' ports; member_checked()
     *   RELEASE  make the ports free for the workers; member_released()
     *   GO       start the workers; member_ended() when they are gone
     *   TROUBLE, PROGRESS, SIGNAL, STOP, NOTICE, SET_ASIDE
     *   ASK, ANSWER, DONE, MODULES, TABLES    which the member only carries
     *   END      the last
     *
     * It may call the functions below. */
    void (*act)(void *context, const struct message *message);
};

enum obstacle {
    OBSTACLE_OTHER,
    OBSTACLE_REFUSED, /* nothing listens at the coordinator's address */
    OBSTACLE_ETCD,    /* it did not say who coordinates */
};

struct member_setup {
    const struct member_effects *effects;
    void *context;
    struct hello hello;    /* whose texts must last */
    const char *meets_at;  /* for messages */
    bool can_elect;        /* another coordinator, when the node that has this one is lost */
    millis grace;          /* that workers have to stop */
    bool is_started_again; /* after a stop signal, which then does not end the job */
};

struct member {
    struct member_setup setup;
    struct last_generation last;
    enum {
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
    } state;
    bool connected;
    bool is_admitted;   /* on this connection */
    bool in_generation; /* likewise, in the generation that it is running or has run */
    bool said_hello;
    bool is_spare;
    bool training_is_done;
    bool ends_without_coordinator; /* and then with its own workers' status */
    int own_status;
    char lost_save[400]; /* as in its latest testimony */

    bool is_trained; /* this node has reported so, in its latest attempt */
    bool replaceable;
    int max_restarts;

    millis node_timeout;
    millis lease_end;
    bool has_short_lease;
    millis workers_lease_end; /* which no later connection renews */
    bool killed;
    millis ping_at;

    millis gives_up_at; /* on finding a coordinator; NEVER while it waits for etcd */
    /* For a job that cannot do without the node which had its coordinator: when it fails unless
     * that is back, or NEVER; and whether it fell silent, or closed the connection. */
    millis fails_at;
    bool lost_to_silence;
    millis notice_at;
    char connect_error[400];     /* why there is no connection */
    char quarantine_reason[400]; /* why it is to run no more workers, or empty; any later
                            coordinator is told */

    struct decision ending; /* with an outcome, once it is to finish whatever it may hear */
    char ending_text[1024];
    millis finish_at;
    bool is_hurried;

    millis own_signal_at[2]; /* SIGUSR1 and SIGUSR2 */
    millis relayed_signal_at[2];
};

void member_begin(struct member *member, const struct member_setup *setup, millis now);

/* `address` is this node's on that connection. */
void member_connected(struct member *member, const char *address, millis now);
void member_receive(struct member *member, const struct message *message, millis now);
void member_disconnected(struct member *member, millis now);
/* A try to connect has failed. */
void member_note_obstacle(struct member *member, enum obstacle obstacle, const char *text,
                          millis now);

void member_ready(struct member *member, struct reserved_ports ports, struct resume_info resume);
/* `blocked` is an endpoint that could not be reached for that reason, or NULL. */
void member_checked(struct member *member, const char *blocked, const char *reason);
void member_released(struct member *member);
/* Sends MESSAGE_FAILURE or MESSAGE_PROGRESS. */
void member_report(struct member *member, enum message_kind kind, int value);
void member_ended(struct member *member, struct node_report node_report);

/* Has the coordinator set this node aside, and stop the generation if it is in it. */
void member_report_unhealthy(struct member *member, const char *reason);
/* Sends a message that is none of the member's own business, if there is a coordinator. */
bool member_send(struct member *member, struct message message);

/* Passes on SIGUSR1 or SIGUSR2. False if it has just come by way of another node. */
bool member_share_signal(struct member *member, int signal, millis now);

/* The node is leaving, and is stopping its workers itself. END follows with the coordinator's
 * ruling, or with this one if there is no coordinator to ask. */
void member_leave(struct member *member, struct decision decision, const char *text, millis now);
/* A save is making progress on some node, so the coordinator's ruling may take longer. */
void member_note_saving(struct member *member, millis now);
/* Then does not wait for other nodes, and in a job of a fixed size has their workers killed. */
void member_force_leave(struct member *member, millis now);
/* Finishes without a word to the coordinator. Stops the workers first, unless the ruling says that
 * they are being killed. */
void member_quit(struct member *member, struct decision decision, const char *text, millis now);

void member_tick(struct member *member, millis now);
millis member_wake_at(const struct member *member);

/* When the workers will be killed unless their lease is renewed, or NEVER. */
millis member_kill_at(const struct member *member);
/* When they must be dead at the latest, even if this process is stuck; or NEVER. */
millis member_fence_at(const struct member *member);
