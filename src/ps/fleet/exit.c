#include "ps/fleet/exit.h"

#include "base/log.h"
#include "ps/fleet/state.h"
#include "ps/server/last_save.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, lb_fleet) open_fleets;
static atomic_bool is_to_fail;

struct removal {
    struct removal *next;
    char *path;
    struct stat status;
};

static struct removal *_Atomic removals;

void exit_remove_on_success(const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return;
    struct removal *removal = xcalloc(1, sizeof *removal);
    *removal = (struct removal){.next = removals, .path = xstrdup(path), .status = status};
    while (!atomic_compare_exchange_weak(&removals, &removal->next, removal))
        continue;
}

static void remove_files(void)
{
    struct stat status;
    for (const struct removal *removal = removals; removal; removal = removal->next)
        if (stat(removal->path, &status) == 0 && status.st_ino == removal->status.st_ino &&
            status.st_mtim.tv_nsec == removal->status.st_mtim.tv_nsec)
            unlink(removal->path);
}

/* A script's handler may have pushed more after the signal's save, and then exited. */
static void save_after_signal(lb_fleet *fleet)
{
    struct error error;
    if (fleet->casting.company == COMPANY_EMBEDDED && fleet->server &&
        fleet->settings.checkpoints.dir && ps_server_has_changed_since_signal(fleet->server) &&
        !ps_server_save_last(fleet->server, true, &error))
        log_error("the last save failed: %s", error.message);
}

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
    for (fleet = LIST_FIRST(&open_fleets); fleet; fleet = LIST_NEXT(fleet, others)) {
        if (status != 0)
            save_after_signal(fleet);
        if (status != 0 || (is_to_fail && fleet->casting.company == COMPANY_JOB))
            continue;
        fleet->is_unfinished = is_to_fail;
        if ((lb_is_server(fleet) ? lb_stop : lb_leave)(fleet) != LB_OK) {
            log_error("%s", lb_last_error());
            has_failed = true;
        }
    }
    pthread_mutex_unlock(&lock);
    if (has_failed || (is_to_fail && status == 0)) {
        fflush(NULL);
        _exit(has_failed ? STATUS_INTERNAL : EXIT_FAILURE);
    }
    if (status == 0)
        remove_files();
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

/* Its copies of the line to server 0, and of the locks on directories, would make the parent seem
 * alive after its death. */
static void after_fork_in_child(void)
{
    for (lb_fleet *fleet = LIST_FIRST(&open_fleets); fleet; fleet = LIST_NEXT(fleet, others)) {
        presence_forsake(fleet->presence);
        ps_server_close_after_fork(fleet->server);
    }
    removals = NULL;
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
