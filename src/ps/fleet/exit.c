#include "ps/fleet/exit.h"

#include "base/say.h"
#include "ps/fleet/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, lb_fleet) open_fleets;
static atomic_bool is_to_fail;

void lb_fail_at_exit(void)
{
    is_to_fail = true;
}

/* A process that fails must not look to its job as if it had finished, nor one that loses its last
 * save as if it had succeeded. */
static void finish_open_fleets(int status, void *context)
{
    (void)context;
    bool has_failed = false;
    lb_fleet *fleet;
    lb_on_wait(NULL, NULL);
    pthread_mutex_lock(&lock);
    for (fleet = LIST_FIRST(&open_fleets); status == 0 && fleet; fleet = LIST_NEXT(fleet, others)) {
        if (is_to_fail && fleet->casting.company == COMPANY_JOB)
            continue;
        if ((lb_is_server(fleet) ? lb_stop : lb_leave)(fleet) != LB_OK) {
            say(SAY_ERROR, "%s", lb_last_error());
            has_failed = true;
        }
    }
    pthread_mutex_unlock(&lock);
    if (has_failed || (is_to_fail && status == 0)) {
        fflush(NULL);
        _exit(has_failed ? STATUS_INTERNAL : EXIT_FAILURE);
    }
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

/* Its copy of the line to server 0 would make the parent seem alive after its death. */
static void after_fork_in_child(void)
{
    for (lb_fleet *fleet = LIST_FIRST(&open_fleets); fleet; fleet = LIST_NEXT(fleet, others))
        presence_forsake(fleet->presence);
    LIST_INIT(&open_fleets);
    is_to_fail = false;
    pthread_mutex_unlock(&lock);
}

static void install(void)
{
    on_exit(finish_open_fleets, NULL);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void exit_watch(lb_fleet *fleet)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&open_fleets, fleet, others);
    pthread_mutex_unlock(&lock);
}

void exit_unwatch(lb_fleet *fleet)
{
    pthread_mutex_lock(&lock);
    LIST_REMOVE(fleet, others);
    pthread_mutex_unlock(&lock);
}
