#include "supervise/reaping.h"

#include "base/log.h"
#include "base/signals.h"
#include "supervise/failure/examination.h"
#include "supervise/revival.h"
#include "supervise/standby/standbys.h"

#include <sys/wait.h>

static enum failure_kind record_exit(struct attempt *attempt, int local_rank, int wait_status,
                                     bool revives)
{
    struct worker *worker = &attempt->workers[local_rank];
    struct worker_end *end = &attempt->ends[local_rank];
    worker->ended_at = clock_now();
    end->order = ++attempt->exited;
    if (!end->sent_signal) /* its own exit says more than what was seen of it before */
        end->had_raised = end->may_have_raised = false;
    end->signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    end->exit_code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0;
    events_add(attempt->supervisor->events, "worker_exited",
               json_pack("{si si si si si}", "attempt", attempt->generation->number, "rank",
                         attempt->plan->workers[local_rank].rank, "pid", (int)worker->pid,
                         "exit_code", end->exit_code, "signal", end->signal));
    if (!worker_failed(end) ||
        (revives && !attempt->has_failure && revive_server(attempt, local_rank)))
        return FAILURE_NONE;
    examine_exited(attempt, local_rank);
    attempt->has_failure = true;
    return worker_failure_kind(end);
}

static bool replace_standby(struct attempt *attempt, int local_rank)
{
    if (!attempt_start_again(attempt, local_rank))
        return false;
    events_add(attempt->supervisor->events, "worker_replaced",
               json_pack("{si si si}", "attempt", attempt->generation->number, "rank",
                         attempt->plan->workers[local_rank].rank, "pid",
                         (int)attempt->workers[local_rank].pid));
    return true;
}

enum failure_kind reap_children(struct attempt *attempt, bool revives)
{
    enum failure_kind worst = FAILURE_NONE;
    int wait_status;
    struct rusage usage;
    for (pid_t pid; (pid = wait4(-1, &wait_status, WNOHANG | __WALL, &usage)) > 0;) {
        proctree_exempt(pid, false);
        standbys_note_exit(attempt->supervisor->standbys, pid, wait_status);
        for (int i = 0; i < attempt->started; i++) {
            if (attempt->workers[i].pid != pid)
                continue;
            attempt->workers[i].peak_memory = usage.ru_maxrss * 1024LL;
            if (!attempt_is_running(attempt, i))
                continue;
            if (standbys_died_taking_over(attempt->supervisor->standbys, i, wait_status) &&
                revives && replace_standby(attempt, i))
                continue;
            enum failure_kind trouble = record_exit(attempt, i, wait_status, revives);
            if (trouble > worst)
                worst = trouble;
        }
    }
    return worst;
}

enum failure_kind reap_dying(struct attempt *attempt, const struct dying_watch *watch)
{
    enum failure_kind worst = FAILURE_NONE;
    for (int i = 0; i < attempt->started; i++) {
        if (!attempt_is_running(attempt, i) || !dying_status(watch, i))
            continue;
        enum failure_kind trouble = record_exit(attempt, i, dying_status(watch, i), false);
        if (trouble > worst)
            worst = trouble;
    }
    return worst;
}

void reap_stops(struct attempt *attempt)
{
    for (int i = 0; i < attempt->started; i++) {
        pid_t pid = attempt->workers[i].pid;
        siginfo_t stop = {0};
        if (!attempt_is_running(attempt, i) ||
            waitid(P_PID, (id_t)pid, &stop, WSTOPPED | WNOHANG) != 0 || !stop.si_pid)
            continue;
        struct arena arena = {0};
        log_warning("%s was stopped by %s; 'kill -CONT %d' lets it go on",
                    role_rank_name(&arena, attempt->plan->workers[i].role_rank),
                    signal_name(stop.si_status), (int)pid);
        arena_free(&arena);
    }
}
