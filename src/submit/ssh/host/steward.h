/* The host's end of a login. It takes in a job, keeps its launcher, and stops that when the link is
 * lost. Or it runs one errand for a job that is there. */
#pragma once

#include "submit/ssh/host/lifelines.h"
#include "submit/ssh/host/record.h"
#include "submit/ssh/host/ward.h"

struct steward {
    struct berth berth;
    millis link_timeout;

    struct wire wire;
    bool is_linked, has_failed;
    bool is_let_go; /* the launcher outlives the link */
    int tether;     /* the login ends when this is closed; or -1 */
    int signals;

    struct ward ward;
    bool has_ward, is_launcher, is_stopping;
    struct record record;
    struct lifelines lifelines;
    int min_nodes;
    bool ends_alone; /* no launcher coordinates, so another's success says nothing of this one */
    bool is_stranded;
    millis stranded_at;
    millis drained_at; /* when a ward that has ended is no longer listened to */
};

/* Serves standard input and output. The steward has its berth and its time-out. */
int steward_run(struct steward *steward);

/* For orders.c. */
void steward_obey(struct steward *steward, struct packet order);
void steward_stop(struct steward *steward, int number);
