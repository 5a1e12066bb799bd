/* A job's nodes and coordinators on simulated time. The members, the coordinators and the messages'
 * encoding are the real ones; the network, the workers and etcd are models. */
#pragma once

#include "rendezvous/coordinator/coordinator.h"
#include "rendezvous/member.h"

enum {
    MAX_MACHINES = 8,
    STANDALONE = MAX_MACHINES - 1, /* the machine of a standalone coordinator */
    NODE_TIMEOUT = 10000,
};

enum topology {
    COORDINATOR_STANDALONE,
    COORDINATOR_HOSTED, /* by machine 0 */
    COORDINATOR_ELECTED,
};

struct packet {
    struct packet *next;
    millis arrives_at;
    struct buffer bytes; /* empty for the end of the connection */
};

enum side {
    NODE_SIDE,
    COORDINATOR_SIDE,
};

struct wire {
    struct wire *next;
    struct machine *ends[2];
    bool open[2];
    struct packet *towards[2];
    struct peer *peer;
    int revision; /* of etcd's leader key, when its coordinator held that */
    int serial;   /* of its coordinator */
};

struct probe {
    int incarnation;
    const struct machine *machine;
    millis until;
};

struct machine {
    struct cluster *cluster;
    int index;
    int incarnation; /* counts the launchers of the whole run, and stands for the liveness port */
    bool alive;
    bool powered;
    bool cut_off;
    bool cut_off_etcd;
    bool is_quarantined;
    bool is_left_over;    /* from a job that has ended */
    millis stalled_until; /* the launcher is, while its guardian and its workers run on */
    char address[24];
    const char *host;    /* or NULL */
    millis node_timeout; /* of its launchers, or 0 for the cluster's */

    struct member member;
    struct wire *wire;
    millis connect_at;
    int closed_revision;
    millis task_done_at; /* when its port check or its pre-hook is done */
    int status;          /* with which its last launcher exited, or -1 */
    char end_text[200];

    struct placement placement;           /* its numbers only */
    struct observed_generation *observed; /* of that generation */
    bool working;
    millis workers_exit_at;
    struct node_failure failure; /* of its workers */
    bool saves_first;            /* as its last plan said */

    struct coordinator *coordinator;
    int serial;        /* counts the coordinators of the whole run */
    bool has_recorded; /* some generation */
    bool has_served;   /* in this life */
    bool knows_latest; /* it has been told the highest number that a generation has had */
    int revision;
    millis renew_at;
    millis record_at;
    struct last_generation to_record;
    millis read_at;
    struct probe probes[MAX_MACHINES * 4];
    int probe_count;

    /* Its coordinator's file, which outlasts the launcher and a loss of power. */
    bool has_file;
    struct lease_holders holders;
    struct liveness_address launchers[MAX_MACHINES];
};

/* What was seen of one generation. */
struct observed_generation {
    int serial; /* of its coordinator */
    int generation;
    int nodes;
    int restarts;
    int world_size;
    int incarnations[MAX_MACHINES]; /* by node rank */
    int first_ranks[MAX_MACHINES];
    int ends[MAX_MACHINES];
    bool follows; /* its coordinator knew of the one before */
    bool started;
};

struct cluster {
    uint64_t seed;
    uint64_t first_seed;
    millis now;
    enum topology topology;
    struct job_config config;
    millis join_timeout, rejoin_timeout;
    bool has_servers; /* one on each node */
    bool all_nodes_live;
    bool ranks_are_given;
    bool exits_are_quick;
    bool holds_state;     /* on each node that has run workers */
    bool ignores_stops;   /* its workers go on until the test says, or they are killed */
    bool is_told_to_stop; /* as a whole */
    bool timeouts_differ;
    bool loses_disks;
    int loss_percent;
    int machine_count;
    struct machine machines[MAX_MACHINES];
    struct wire *wires;
    int incarnations;
    int serials;

    struct {
        struct machine *leader;
        int leader_incarnation;
        int revision;
        millis lease_length;
        millis expires_at;
        bool is_full; /* and refuses writes */
        bool has_record;
        struct last_generation record;
        struct decision ending;
    } etcd;

    struct observed_generation generations[1024]; /* in the order of their plans */
    int generation_count;
    const struct observed_generation *last_started;
    int highest_planned;
    int starts;
};

struct cluster *cluster_new(uint64_t seed, enum topology topology, int machines, int min, int max);
void cluster_free(struct cluster *cluster);
void cluster_run(struct cluster *cluster, millis duration);
int cluster_working(const struct cluster *cluster);

void machine_boot(struct machine *machine);
void machine_kill(struct machine *machine, bool loses_power);
void machine_terminate(struct machine *machine);
void machine_fail_worker(struct machine *machine);
void machine_finish_workers(struct machine *machine);
void machine_send(struct machine *machine, struct message message);
void machine_break_gpu(struct machine *machine);
/* One end sees the connection end, and the other nothing. */
void machine_reset_connection(struct machine *machine, enum side side);

/* Between the parts of the simulation. */
millis cluster_random(struct cluster *cluster, int limit);
void machine_serve(struct machine *machine, struct coordinator_setup setup);
/* As a launcher or a standalone coordinator does that exits of its own accord. */
void machine_resign(struct machine *machine);
void machine_stop_serving(struct machine *machine);
void machine_connect(struct machine *machine);
millis machine_timeout(const struct machine *machine);
millis machine_step(struct machine *machine);
millis coordinator_step(struct machine *machine);

struct wire *wire_connect(struct machine *node, struct machine *coordinator);
void wire_send(struct wire *wire, enum side to, const struct message *message);
void wire_close(struct wire *wire, enum side side, bool silently);
bool machines_can_talk(const struct machine *a, const struct machine *b);
millis wires_step(struct cluster *cluster);
void wires_free(struct cluster *cluster);

void check_announcement(struct machine *machine, const struct placement *plan);
void check_ending(struct machine *machine, struct decision decision);
void check_plan(struct machine *machine);
void check_start(struct machine *machine);
#define CHECK(cluster, condition) ((condition) ? (void)0 : check_failed(cluster, #condition))
void check_failed(const struct cluster *cluster, const char *condition) __attribute__((noreturn));
