/* One attempt at the job on this node: the processes of one generation, and their output. */
#pragma once

#include "base/heartbeat_reader.h"
#include "base/sections.h"
#include "job/lifecycle.h"
#include "job/plan.h"
#include "observe/events.h"
#include "observe/server_report.h"
#include "observe/stacks/stacks.h"
#include "supervise/failure/worker_end.h"
#include "supervise/memory.h"
#include "supervise/output/stream.h"
#include "supervise/proctree.h"
#include "supervise/supervisor_state.h"

#include <sys/resource.h>

struct scanned_output {
    struct attempt *attempt;
    struct scanner scanner;
};

/* What has been read of a worker's main thread. */
struct main_record {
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
    pid_t pid; /* also its process group; 0 if it was never started */
    /* Standard error has none when it shares standard output's. */
    struct stream *streams[CHANNEL_COUNT];
    struct scanned_output *outputs[CHANNEL_COUNT]; /* one for each of those */
    struct main_record main;
    long long peak_memory; /* in bytes, once it has been reaped */
    millis ended_at;
    long oom_kills;    /* during the attempt, up to its end */
    bool is_missed;    /* a server whose early exit has been warned of */
    bool is_revived;   /* a server that was started again alone */
    bool has_finished; /* a trainer whose exit with 0 the servers have been told of */
    struct server_report report;
};

struct attempt {
    const struct supervisor_state *supervisor;
    struct arena arena;
    const struct generation *generation;
    struct plan *plan;
    struct env shared; /* by all workers */
    struct worker *workers;
    struct worker_end *ends;
    struct filter filters[CHANNEL_COUNT];
    struct oom_count oom; /* at the start */
    millis started_at;
    millis
        evidence_wait_left; /* what is left of the time that the loop may wait for a file queue */
    int started;
    int exited;
    int server_restarts; /* of servers that were started again alone */
    bool saves_fail;     /* the servers' periodic ones */
    bool has_failure;
    loop_callback *on_error; /* optional; some worker has printed one */
    void *error_context;
    bool has_output, has_heartbeats;
    enum failure_kind remote_failure; /* the worst on any other node */
    millis remote_failure_at;

    struct process_list at_stop; /* the workers' sessions, as they were when told to stop */
    bool *spared; /* for each of those: it is a data loader, and has not been told yet */
    bool killing; /* it has come to SIGKILL */
};

/* Takes over the plan. Close the attempt even if this fails: some workers may be running. */
bool attempt_start(struct attempt *attempt, const struct supervisor_state *context,
                   struct plan *plan, struct error *error);

/* Starts a worker whose process has just exited once more, as if it never had. */
bool attempt_start_again(struct attempt *attempt, int local_rank);

/* Relays the last of the output, and frees the attempt. */
void attempt_close(struct attempt *attempt);

/* For a failure's evidence, which can be done without. False if the queue is not done in time. */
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

/* Both are 0 if there has been none. */
struct time_span {
    millis first, last;
};

struct worker_activity {
    struct time_span output, heartbeats;
    millis section_changed_at;       /* when a section last began or ended, or 0 */
    bool expects_heartbeats;         /* some worker has declared that it will send them */
    millis held_at;                  /* when a stalled disk last held up their output, or 0 */
    struct heartbeat_summary latest; /* of the worker that beat last */
};

/* Of `count` workers from the local rank `first`. */
struct worker_activity attempt_activity(const struct attempt *attempt, int first, int count);

void attempt_note_heartbeat(struct attempt *attempt);
void attempt_set_remote_failure(struct attempt *attempt, enum failure_kind trouble);

/* The global ranks of some local ones, as in "4,6-7". */
const char *attempt_format_ranks(struct attempt *attempt, const struct bitset *local_ranks);

void attempt_resize_terminals(const struct attempt *attempt);

/* On either channel, or 0. */
millis worker_last_output_at(const struct worker *worker);

/* The latest traceback that could end the worker, on either channel; or NULL. */
struct traceback *worker_traceback(const struct worker *worker);

void attempt_read_sections(const struct attempt *attempt, int local_rank,
                           struct sections *sections);
/* When a section's time-out began to run: at the rank's last heartbeat or change of section. */
millis attempt_section_progress_at(const struct attempt *attempt, int local_rank,
                                   const struct sections *sections);
