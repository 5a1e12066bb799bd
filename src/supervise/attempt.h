/* One attempt at the job on this node: the worker processes of one generation, their output and
 * their exits. */
#pragma once

#include "base/heartbeat_reader.h"
#include "base/sections.h"
#include "job/plan.h"
#include "observe/events.h"
#include "observe/server_report.h"
#include "observe/stacks/stacks.h"
#include "supervise/failure/worker_end.h"
#include "supervise/memory.h"
#include "supervise/output/stream.h"
#include "supervise/proctree.h"
#include "supervise/supervisor_state.h"

/* Looks for errors in one of a worker's streams. */
struct scanned_output {
    struct attempt *attempt;
    struct scanner scanner;
};

/* What failure/exit_watch.c has read of a worker's main thread. */
struct main_thread_reading {
    enum main_state state;
    millis read_at;
    millis failing_since; /* since when an exception has been ending it, or 0 */
    /* The exception that it was last seen with, and between which readings that came. */
    json_t *exception;
    millis exception_after, exception_by;
    /* Its stack when some rank had last shown an error, and it had not. */
    json_t *process;
    millis process_at;
};

struct worker {
    pid_t pid; /* also its process group and its session; 0 if it was never started */
    /* Standard error has none when it shares standard output's. */
    struct stream *streams[CHANNEL_COUNT];
    struct scanned_output *outputs[CHANNEL_COUNT]; /* one for each of those */
    struct main_thread_reading main;
    long long peak_memory; /* in bytes, once it has been reaped */
    millis ended_at;
    long oom_kills; /* during the attempt, up to its end */

    /* For server_monitor.c. */
    struct server_report report;
    bool was_restarted;      /* alone */
    bool exit_was_announced; /* a trainer's to the servers, or a server's early one to the user */
};

/* Between attempts it is zeroed, but for `supervisor`. */
struct attempt {
    const struct supervisor_state *supervisor;
    struct arena arena;
    const struct generation *generation;
    struct plan *plan;
    struct env shared;       /* the variables that all workers get */
    struct worker *workers;  /* by local rank */
    struct worker_end *ends; /* likewise */
    struct filter filters[CHANNEL_COUNT];
    struct oom_count oom; /* at the start */
    millis started_at;
    millis evidence_wait_left; /* how much longer the loop may block for a failure's evidence */
    int started, exited;       /* numbers of workers */
    int server_restarts;
    bool has_output, has_heartbeats;

    bool has_failure;                 /* on this node */
    enum failure_kind remote_failure; /* the worst on any other node */
    millis remote_failure_at;
    loop_callback *on_error; /* optional; some worker has printed one */
    void *error_context;
};

/* Takes over the plan. Close the attempt even if this fails: some workers may be running. */
bool attempt_start(struct attempt *attempt, struct plan *plan, struct error *error);
/* Starts a worker whose process has just exited once more, as if it never had. */
bool attempt_restart_worker(struct attempt *attempt, int local_rank);
/* Relays the last of the output, and frees the attempt. */
void attempt_close(struct attempt *attempt);

/* Reaps children until one is a worker, records its exit and returns its local rank; -1 when none
 * is left to reap. With `replaces_standbys`, a standby that died before it ran the script is
 * replaced by a cold start, and counts as no exit. */
int attempt_reap(struct attempt *attempt, bool replaces_standbys);
/* For each worker that a signal has stopped since the last call. */
void attempt_warn_of_stopped_workers(struct attempt *attempt);

/* Signals each worker, or the processes behind a wrapper script that handle the signal. The rest
 * of a worker's group would only die of it, and so would a server that does not handle it. */
void attempt_forward_signal(const struct attempt *attempt, int signal);
void attempt_resize_terminals(const struct attempt *attempt);
/* See stream_hide_termination(). */
void attempt_hide_termination(const struct attempt *attempt);

void attempt_note_heartbeat(struct attempt *attempt);
void attempt_set_remote_failure(struct attempt *attempt, enum failure_kind failure);

/* The longest that the loop may wait for another thread without putting the lease at risk. */
millis attempt_wait_limit(const struct attempt *attempt);
/* Waits out of `evidence_wait_left`. False if the queue is not done in time. */
bool attempt_await_files(struct attempt *attempt, struct file_queue *queue);

static inline bool attempt_is_running(const struct attempt *attempt, int local_rank)
{
    return local_rank < attempt->started && attempt->ends[local_rank].order == 0;
}

/* The local rank of the worker that leads `session`, or -1. Wrappers such as timeout(1) start a
 * process group of their own, but stay in the session. */
int attempt_rank_of_session(const struct attempt *attempt, pid_t session);
/* All in the workers' sessions. */
struct process_list attempt_processes(const struct attempt *attempt, struct arena *arena);

/* Of this node's trainers. */
enum completion attempt_completion(const struct attempt *attempt);

/* Both are 0 if there has been nothing. */
struct time_span {
    millis first, last;
};

struct worker_activity {
    struct time_span output, heartbeats;
    millis section_changed_at;       /* when a section last began or ended, or 0 */
    bool expects_heartbeats;         /* some worker has declared that it will send them */
    bool has_unnumbered_heartbeats;  /* its steps are counted from its own start */
    millis held_at;                  /* when a stalled disk last held up their output, or 0 */
    struct heartbeat_summary latest; /* of the worker that sent the last heartbeat */
};

/* Of `count` workers from the local rank `first`. */
struct worker_activity attempt_activity(const struct attempt *attempt, int first, int count);

void attempt_read_sections(const struct attempt *attempt, int local_rank,
                           struct sections *sections);
/* When a section's time-out began to run: at the rank's last heartbeat or change of section. */
millis attempt_section_progress_at(const struct attempt *attempt, int local_rank,
                                   const struct sections *sections);

/* These three are for messages, and last as long as the attempt. */

/* Such as "rank 3" or "server 0". */
const char *attempt_worker_name(struct attempt *attempt, int local_rank);
/* The global ranks of some local ones, as in "4,6-7". */
const char *attempt_format_ranks(struct attempt *attempt, const struct bitset *local_ranks);
/* The workers that still run, or else the processes that are left. */
const char *attempt_describe_survivors(struct attempt *attempt);

/* On either channel, or 0. */
millis worker_last_output_at(const struct worker *worker);
/* The latest traceback that could end the worker, on either channel; or NULL. */
struct traceback *worker_traceback(const struct worker *worker);
