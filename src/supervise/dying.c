#include "supervise/dying.h"

#include "base/log.h"
#include "base/pidfd.h"
#include "supervise/holdings.h"
#include "supervise/memory.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    FOR_ONE_THREAD = O_EXCL, /* PIDFD_THREAD */
    /* Any one thread may be the last. */
    CANARIES = 2,
    /* The other threads follow the first within this time. */
    ALERT_TIME = 30,
    ALERT_LOOK = 1,
    REAPING_ROUND = 100,
    LAST_WAIT = 2000,
};

struct canary {
    struct dying_watch *owner;
    struct io_watcher *watch; /* NULL if there is none */
    int pidfd;
};

struct mortal {
    pid_t pid; /* 0 if it is not watched */
    struct holdings holdings;
    long long bytes; /* of its own memory */
    int wait_status;
    struct canary canaries[CANARIES];
};

static void canary_close(struct canary *canary)
{
    if (!canary->watch)
        return;
    io_watcher_free(canary->watch);
    close(canary->pidfd);
    canary->watch = NULL;
}

static void on_thread_end(void *context)
{
    struct canary *canary = context;
    canary_close(canary);
    dying_watch_alert(canary->owner);
}

static void watch_threads(struct dying_watch *watch, struct mortal *mortal)
{
    struct arena arena = {0};
    struct strlist threads = process_threads(&arena, mortal->pid);
    for (int i = 0, taken = 0; i < threads.count && taken < CANARIES; i++) {
        struct canary *canary = &mortal->canaries[taken];
        long thread = strtol(threads.items[i], NULL, 10);
        /* The first thread's end is not reported until the whole process's is. */
        int pidfd = thread == mortal->pid ? -1 : pidfd_of((pid_t)thread, FOR_ONE_THREAD);
        if (pidfd < 0)
            continue;
        canary_close(canary);
        *canary = (struct canary){.owner = watch, .pidfd = pidfd};
        canary->watch = io_watcher_new(watch->attempt->supervisor->loop, pidfd, UV_READABLE,
                                       on_thread_end, canary);
        taken++;
    }
    arena_free(&arena);
}

static int mortal_count(const struct dying_watch *watch)
{
    return watch->mortals ? spec_trainers(watch->attempt->supervisor->spec) : 0;
}

/* One that is still there is a leftover like any other. */
static void take_back(struct dying_watch *watch)
{
    while (watch->left_count > 0)
        proctree_exempt(watch->left_behind[--watch->left_count], false);
}

void dying_watch_survey(struct dying_watch *watch)
{
    struct attempt *attempt = watch->attempt;
    const struct job_spec *spec = attempt->supervisor->spec;
    struct arena arena = {0};
    struct chosen_sockets chosen = {&arena, attempt->generation->store_port};
    take_back(watch);
    if (!watch->mortals)
        watch->mortals = arena_alloc(&attempt->arena, (size_t)spec->workers, sizeof(struct mortal));
    for (int i = 0; i < mortal_count(watch); i++) {
        struct mortal *mortal = &watch->mortals[i];
        if (!attempt_is_running(attempt, i))
            continue;
        mortal->pid = attempt->workers[i].pid;
        mortal->bytes = process_read_number(mortal->pid, "status", "RssAnon:") * 1024;
        holdings_look(&mortal->holdings, mortal->pid, &chosen);
        if (!mortal->canaries[0].watch || !mortal->canaries[1].watch)
            watch_threads(watch, mortal);
    }
    arena_free(&arena);
}

static void look(void *context)
{
    struct dying_watch *watch = context;
    bool has_news = false;
    for (int i = 0; i < mortal_count(watch); i++) {
        struct mortal *mortal = &watch->mortals[i];
        if (!mortal->pid || mortal->wait_status || !attempt_is_running(watch->attempt, i))
            continue;
        mortal->wait_status = process_dying_status(mortal->pid);
        has_news |= mortal->wait_status != 0;
    }
    millis now = clock_now();
    timer_set(watch->timer, now < watch->alert_until ? now + ALERT_LOOK : NEVER);
    if (has_news)
        watch->on_death(watch->context);
}

void dying_watch_alert(struct dying_watch *watch)
{
    if (!watch->mortals)
        return;
    watch->alert_until = clock_now() + ALERT_TIME;
    timer_set(watch->timer, clock_now());
}

int dying_status(const struct dying_watch *watch, int local_rank)
{
    bool is_watched = local_rank >= 0 && local_rank < mortal_count(watch);
    return is_watched ? watch->mortals[local_rank].wait_status : 0;
}

static bool is_unreaped(pid_t pid)
{
    siginfo_t info;
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

static bool lingers(const struct mortal *mortal)
{
    return mortal->wait_status && is_unreaped(mortal->pid);
}

static bool are_alone_and_harmless(const struct dying_watch *watch)
{
    long long bytes = 0;
    for (int i = 0; i < mortal_count(watch); i++) {
        if (!lingers(&watch->mortals[i]))
            continue;
        /* Only reaping tells the peak memory of one that ran out of it. */
        if (watch->mortals[i].holdings.has_held || watch->attempt->workers[i].oom_kills > 0)
            return false;
        bytes += watch->mortals[i].bytes;
    }
    struct arena arena = {0};
    struct process_list tree = proctree_list(&arena);
    bool are_alone = true;
    for (int i = 0; are_alone && i < tree.count; i++)
        are_alone =
            dying_status(watch, attempt_rank_of_session(watch->attempt, tree.items[i].pid)) != 0;
    arena_free(&arena);
    return are_alone && memory_to_spare() > bytes &&
           generation_ports_are_fresh(watch->attempt->supervisor->spec);
}

bool dying_must_wait(struct dying_watch *watch, bool in_haste)
{
    bool any = false;
    take_back(watch);
    for (int i = 0; i < mortal_count(watch); i++)
        any |= lingers(&watch->mortals[i]);
    if (!any || !in_haste || !are_alone_and_harmless(watch))
        return any;
    for (int i = 0; i < mortal_count(watch); i++) {
        if (!lingers(&watch->mortals[i]))
            continue;
        watch->left_behind[watch->left_count++] = watch->mortals[i].pid;
        proctree_exempt(watch->mortals[i].pid, true);
    }
    return false;
}

void dying_watch_end(struct dying_watch *watch)
{
    for (int i = 0; i < mortal_count(watch); i++)
        for (int j = 0; j < CANARIES; j++)
            canary_close(&watch->mortals[i].canaries[j]);
    watch->mortals = NULL;
    timer_set(watch->timer, NEVER);
}

void dying_watch_init(struct dying_watch *watch, struct attempt *attempt, loop_callback *on_death,
                      void *context)
{
    *watch = (struct dying_watch){attempt, on_death, context,
                                  timer_new(attempt->supervisor->loop, look, watch)};
    watch->left_behind = xcalloc((size_t)attempt->supervisor->spec->workers, sizeof(pid_t));
}

static void await_end(pid_t pid, millis deadline)
{
    while (waitpid(pid, NULL, WNOHANG) == 0) {
        if (clock_now() >= deadline) {
            log_warning("pid %d, a dead worker, is still being cleared by the kernel", (int)pid);
            return;
        }
        proctree_await_child(REAPING_ROUND);
    }
}

void dying_watch_close(struct dying_watch *watch)
{
    millis deadline = clock_now() + LAST_WAIT;
    for (int i = 0; i < watch->left_count; i++)
        await_end(watch->left_behind[i], deadline);
    take_back(watch);
    dying_watch_end(watch);
    timer_free(watch->timer);
    free(watch->left_behind);
}
