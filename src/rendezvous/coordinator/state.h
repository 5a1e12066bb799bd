/* The coordinator's state, and what its parts call in each other. */
#pragma once

#include "rendezvous/coordinator/coordinator.h"
#include <jansson.h>

enum stage {
    STAGE_GATHERING,
    STAGE_RECORDING,
    STAGE_CHECKING,
    STAGE_RELEASING,
    STAGE_RUNNING,
    STAGE_OVER,
};

/* One connection. */
struct peer {
    void *link;
    int index;
    enum {
        PEER_NEW,
        PEER_RIVAL, /* wants the rank of one that may have died unnoticed */
        PEER_ADMITTED,
        PEER_SET_ASIDE, /* stays, since it may host this coordinator, but counts for nothing */
        PEER_VISITOR,   /* is no node, and only asks or orders */
        PEER_DISMISSED, /* has been sent END, and should hang up */
    } standing;
    millis heard_at;
    millis joined_at;
    int arrival;

    struct hello hello; /* whose terms are not kept; `host` and `address` are its own copies */
    char *reached_at;
    bool hosts;      /* this coordinator */
    bool is_veteran; /* of the last generation that was started */
    bool has_worked; /* on this connection, and so not only by its own word */
    bool ready;
    struct reserved_ports ports;
    int64_t run;
    /* `ports` is its own copy, and the resume note has no state */
    struct decision farewell; /* with an outcome once it is leaving */

    struct seat *seat;
    struct peer *rival;      /* the other of two that want one rank */
    int failures;            /* that it has caused */
    char *quarantine_reason; /* why it is set aside, or will be once its generation is over; or NULL
                              */
    uint32_t owed_answers;   /* a bit for each inquiry */
    bool has_modules;        /* the latest list */
};

/* Why a generation ends, other than by its workers. */
struct change {
    enum {
        CHANGE_NONE,
        CHANGE_REQUEST,
        CHANGE_GROWTH,
        CHANGE_DEPARTURE,
        CHANGE_LOSS,
    } kind;
    millis at;
    int status; /* if it counts as a failure */
    const char *text;
};

/* A node's place in the latest generation. It outlasts the node. */
struct seat {
    struct peer *peer;
    int64_t identity;
    const char *name; /* for messages */
    const char *address;
    int trainers;
    bool awaited; /* it has not answered in this stage */
    bool trained;
    enum failure_kind trouble;
    int trouble_order;
    bool lost;          /* and not back yet */
    struct change loss; /* with a kind if it counts against the job */
    millis due_back;    /* it does not if the node is back by then; or 0 */
};

/* A node that is out of touch and not known to be dead, or is back with its workers running. */
struct absent_node {
    struct beacon beacon; /* `address` is its own copy */
    int rank;             /* of one that is known only as a node of a recalled generation, or -1 */
    char *name;
    millis fenced_until;   /* its workers may be running; 0 afterwards */
    millis expected_until; /* it may come back */
    bool is_probed;
};

/* The latest generation. */
struct round {
    struct arena arena;
    struct seat *seats;
    struct node_report *testimonies;
    struct node_failure *failures;
    int size;
    int awaited;
    int untrained;
    int troubles;
    int troubles_before_stop;
    int host_rank;
    struct role_counts totals;
    bool has_trainers;
    bool lost_servers; /* with their node, and so before they were seen to have saved */

    bool finishing;
    bool recalled; /* it was another coordinator's, and who is left of it is not settled yet */
    bool recalled_running; /* and as far as its nodes know, that did not see it end */
    millis started_at;
    enum failure_kind trouble;
    millis trouble_at;
    const struct seat *signalled_by; /* whose SIGUSR1 or SIGUSR2 was passed on last */
    int stop_signal;                 /* the last that its nodes were told to send */
    struct change change;
    const struct failure *hang; /* the findings, if it was stopped for one */
    struct seat *blocked_ends[2];
    const char *blocked;
};

enum {
    MAX_INQUIRIES = 32
};

/* A question on its way round the nodes. */
struct inquiry {
    struct peer *asker; /* NULL for a free place */
    millis their_stamp;
    millis stamp; /* for the nodes */
    millis deadline;
    int awaited;
    size_t relayed; /* bytes */
    json_t *missing;
};

struct coordinator {
    struct coordinator_setup setup;
    struct arena scratch; /* for the texts of one call */
    millis born_at;
    millis authority_until;
    millis short_lease_at; /* when it last granted one, or 0 */

    struct arena terms_arena;
    bool has_terms;
    struct job_config config;
    struct peer **by_rank; /* the peers that asked for one */

    struct peer **peers;
    int peer_count;
    int peer_capacity;
    int admitted;
    int ready;
    struct role_counts nodes_with; /* of those admitted, how many have each role */
    struct role_counts needed;     /* above 0 for the roles that the job has run with */
    int arrivals;
    int set_aside; /* ever */
    millis last_arrival_at;

    enum stage stage;
    int generation; /* the highest that is known, or -1 */
    bool has_planned;
    bool has_run; /* this job has, under whichever coordinator */
    struct restart_count count;
    struct round round;

    struct absent_node *absent;
    int absent_count;
    int absent_capacity;
    int fenced;            /* of those */
    millis unlisted_until; /* nodes that found no room in that list may come back */
    millis node_patience;  /* the longest that any node looks for a lost coordinator */
    bool has_predecessor;
    enum {
        HOLDERS_KNOWN,
        HOLDERS_UNREAD,
        HOLDERS_MISSING,
    } earlier_holders;
    millis earlier_timeout;   /* the longest that nodes say an earlier coordinator had */
    bool etcd_failed;         /* they say, since that one's last generation began */
    struct decision farewell; /* of the last node to go, if it had worked and was told to leave */

    bool closing;           /* its host is leaving, so it plans nothing more */
    struct decision ending; /* decided on while workers run, and carried out in STAGE_OVER */
    char *ending_text;

    millis waiting_since; /* for nodes to join, or for those that have to start */
    bool was_blocked;     /* since then, so that trying again does not put the deadline off */
    millis not_before;    /* for the next plan */
    millis sweep_at;      /* no deadline of any peer or seat is earlier */
    millis notice_at;
    millis repeat_after;
    millis relayed_at[2]; /* SIGUSR1 and SIGUSR2 */

    char *shortage; /* why a job that has no restart left is short of a node, or NULL */
    millis short_since;
    struct inquiry inquiries[MAX_INQUIRIES];
    millis inquiries_made;
    char *modules; /* that workers import, for spares; or NULL */
    struct resume_info resume;
};

/* peers.c */
void peer_send(struct coordinator *coordinator, struct peer *peer, const struct message *message);
/* `except` may be NULL. */
void send_to_seats(struct coordinator *coordinator, const struct seat *except,
                   const struct message *message);
void peer_set_ready(struct coordinator *coordinator, struct peer *peer, bool ready);
const char *peer_name(struct coordinator *coordinator, const struct peer *peer);
enum parting {
    PARTING_CLOSED,
    PARTING_SILENT,
    PARTING_RETURNED, /* on another connection */
    PARTING_DISMISSED,
};
/* Takes it out of the job and frees it. It is hung up on unless it closed the connection itself. */
void peer_drop(struct coordinator *coordinator, struct peer *peer, enum parting parting,
               millis now);
/* Takes it out of the job, and tells it to end. */
void peer_dismiss(struct coordinator *coordinator, struct peer *peer, struct decision decision,
                  const char *text, millis now);
/* Takes it out of the job, and leaves it connected. */
void peer_withdraw(struct coordinator *coordinator, struct peer *peer, enum parting parting,
                   millis now);
void peer_free(struct peer *peer);
void peer_count_in(struct coordinator *coordinator, const struct peer *peer, int change);
/* ROLE_COUNT if none is missing. */
enum role missing_role(const struct coordinator *coordinator);
void sweep_by(struct coordinator *coordinator, millis at);

/* admission.c */
void admission_greet(struct coordinator *coordinator, struct peer *peer, const struct hello *hello,
                     millis now);
void admission_admit(struct coordinator *coordinator, struct peer *peer, millis now);
void admission_refuse_rival(struct coordinator *coordinator, struct peer *holder, millis now);
void admission_take_offer(struct coordinator *coordinator, struct peer *peer,
                          const struct message *ready, millis now);

/* recall.c */
/* Whether a generation on record may be running, and no node has come yet to begin its recall. */
bool recall_is_owed(const struct coordinator *coordinator);
void recall_history(struct coordinator *coordinator, struct peer *peer, millis now);
void recall_take_holders(struct coordinator *coordinator, const struct lease_holders *holders,
                         millis now);
/* Until when workers may be running of which nothing has told this coordinator. */
millis recall_uncertain_until(const struct coordinator *coordinator);
millis recall_due_at(const struct coordinator *coordinator);
void recall_settle(struct coordinator *coordinator, millis now);
/* `was_running`: it was in the running generation, and had not reported its workers gone. */
void absent_note_loss(struct coordinator *coordinator, const struct peer *peer,
                      enum parting parting, bool was_running, millis now);
/* For a peer that has been admitted, and again when it is ready. */
void absent_note_return(struct coordinator *coordinator, const struct peer *peer, millis now);
void absent_note_death(struct coordinator *coordinator, int64_t identity);
void absent_expire(struct coordinator *coordinator, millis now);
/* Until when some node that is out of touch may come back. */
millis absent_expected_until(const struct coordinator *coordinator);
void absent_free(struct coordinator *coordinator);

/* seating.c */
void round_reset(struct coordinator *coordinator, int size);
/* When the next generation may be planned, or the running one make way for a larger one. */
millis seating_due_at(const struct coordinator *coordinator);
bool seating_has_enough(const struct coordinator *coordinator);
millis seating_gives_up_at(const struct coordinator *coordinator);
void seating_choose(struct coordinator *coordinator, millis now);
void seating_announce(struct coordinator *coordinator, millis now);
struct last_generation seating_history(const struct coordinator *coordinator);
bool seat_answer(struct coordinator *coordinator, struct seat *seat);
void seats_await(struct coordinator *coordinator, enum stage stage);

/* starting.c */
void starting_take_check(struct coordinator *coordinator, struct seat *seat,
                         const struct message *message);
void starting_advance(struct coordinator *coordinator, millis now);

/* running.c */
void running_receive(struct coordinator *coordinator, struct seat *seat,
                     const struct message *message, millis now);
void running_take_leave(struct coordinator *coordinator, struct peer *peer,
                        const struct message *message, millis now);
void running_vacate(struct coordinator *coordinator, struct peer *peer, enum parting parting,
                    millis now);
void running_make_way(struct coordinator *coordinator, millis now);
void running_lose_unfit(struct coordinator *coordinator, const struct peer *peer, millis now);
/* Returns why it cannot be done, or NULL. */
const char *running_take_order(struct coordinator *coordinator, int order, millis now);

/* fitness.c */
void fitness_take_word(struct coordinator *coordinator, struct peer *peer, const char *reason,
                       millis now);
/* Counts a failure against the node of that rank. */
void fitness_blame(struct coordinator *coordinator, int node_rank);
/* For a peer that has an `unfitness` and no seat. */
void fitness_set_aside(struct coordinator *coordinator, struct peer *peer, millis now);
/* When a job that is short of a healthy node stops waiting for a spare, or NEVER. */
millis fitness_gives_up_at(const struct coordinator *coordinator);

/* inquiries.c */
void inquiries_receive(struct coordinator *coordinator, struct peer *peer,
                       const struct message *message, millis now);
void inquiries_forget(struct coordinator *coordinator, struct peer *peer);
void inquiries_expire(struct coordinator *coordinator, millis now);
millis inquiries_due_at(const struct coordinator *coordinator);
/* modules.c */
void modules_take(struct coordinator *coordinator, const char *modules);
/* For a spare. */
void modules_offer(struct coordinator *coordinator, struct peer *peer);

/* tables.c */
void tables_take_note(struct coordinator *coordinator, const struct resume_info *note);
/* For a plan. */
struct resume_info tables_settle_note(struct coordinator *coordinator);
void tables_take_news(struct coordinator *coordinator, const struct seat *seat,
                      const struct message *news);

/* rulings.c */
/* Of the seats whose loss counts against the job, the first to be certain; or NULL. */
const struct seat *first_lost_seat(const struct coordinator *coordinator);
millis decision_due_at(const struct coordinator *coordinator);
void rule_on_generation(struct coordinator *coordinator, millis now);
void rule_on_loss(struct coordinator *coordinator, const struct change *loss, millis now);
/* Has the seated nodes reserve ports afresh. `findings` may be NULL. */
void rule_again(struct coordinator *coordinator, const char *text, const struct failure *failure,
                millis now);
void rule_end(struct coordinator *coordinator, struct decision decision, const char *text,
              millis now);

/* notices.c */
void notices_expect(struct coordinator *coordinator, millis now);
void notices_send(struct coordinator *coordinator, millis now);
void notices_tell_spare(struct coordinator *coordinator, struct peer *peer, bool aloud);
void notices_tell_all(struct coordinator *coordinator, const char *text);
void notices_report(struct coordinator *coordinator, const struct message *message);
const char *notices_describe_wait(struct coordinator *coordinator, millis now);

static inline bool is_elastic(const struct coordinator *coordinator)
{
    return coordinator->config.min_nodes < coordinator->config.max_nodes;
}

static inline bool is_node(const struct peer *peer)
{
    return peer->standing == PEER_ADMITTED || peer->standing == PEER_SET_ASIDE;
}

static inline int seat_rank(const struct coordinator *coordinator, const struct seat *seat)
{
    return (int)(seat - coordinator->round.seats);
}
