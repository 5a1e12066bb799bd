/* A job's state, as its Jobs and pods show it. Nothing here does I/O. */
#pragma once

#include "submit/node_job.h"

struct kube_pod {
    const char *name;
    int node;
    enum {
        POD_PENDING,
        POD_RUNNING,
        POD_ENDED,
    } phase;
    bool has_log;
    bool is_final;     /* it has ended, and is not to be replaced */
    bool cannot_start; /* and no wait would help */
    bool was_oom_killed;
    int status;           /* once it has ended, or if it has no program; else 0 */
    const char *ended_at; /* as text that sorts */
    const char *problem;  /* why it is pending, or has ended other than by its launcher; or NULL */
};

/* An object of the kind Job. */
struct kube_batch_job {
    const char *name;
    bool is_suspended;
    bool is_open;    /* some node of it has not had its last pod */
    bool lacks_pods; /* for such a node */
};

struct kube_state {
    struct kube_pod *pods; /* oldest first */
    int pod_count;
    struct kube_batch_job jobs[2];
    int job_count;
    int running;
    bool awaits_pods; /* for some node that has none running, and has not failed for good */
    bool is_short;    /* of the running pods that it needs to train */
    bool is_queued;   /* by Kueue or the like */
    bool is_deleted;

    /* How the job ends, while some of its pods may still be running. */
    bool is_decided;
    int status;
    const char *reason; /* or NULL, where the launchers have reported it */
};

/* `list` is what `kubectl get jobs,pods` prints. */
struct kube_state kube_state_from_json(struct arena *arena, const json_t *list,
                                       const struct topology *topology, bool needs_first_node);
/* The message of the latest in a list of events, or NULL. */
const char *kube_latest_event(struct arena *arena, const json_t *list);
