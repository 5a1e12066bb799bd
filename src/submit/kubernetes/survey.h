/* What a job's Jobs and pods say of it. Nothing here does I/O. */
#pragma once

#include "base/json.h"
#include "submit/topology.h"

struct kube_pod {
    const char *name;
    int node;
    enum {
        POD_WAITS,
        POD_RUNS,
        POD_HAS_ENDED,
    } state;
    bool has_log;
    bool is_final;       /* it has ended, and is not to be replaced */
    bool cannot_start;   /* and no wait would help */
    bool lacked_memory;  /* and was killed for it */
    int status;          /* once it has ended, or if it has no program; else 0 */
    const char *ended;   /* when, as text that sorts */
    const char *trouble; /* why it waits, or has ended other than by its launcher's will; or NULL */
};

struct kube_job {
    const char *name;
    bool is_suspended;
    bool is_finished;
    bool is_open;    /* some node of it has not had its last pod */
    bool lacks_pods; /* for such a node */
};

struct survey {
    struct arena arena;
    struct kube_pod *pods; /* oldest first */
    int pod_count;
    struct kube_job jobs[2];
    int job_count;

    int running;
    bool awaits_pods; /* for some node that has none running, and has not failed for good */
    bool is_short;    /* of the running pods that it needs to train */
    bool is_queued;   /* by Kueue or the like */
    bool is_deleted;
    /* How the job ends, while some of its pods may still be running. */
    bool is_decided;
    int status;
    const char *reason; /* unless the launchers have told it; or NULL */
};

/* The little that has to be known of the job. */
struct survey_terms {
    struct topology topology;
    bool needs_first_node; /* which coordinates */
};

/* `list` is what `kubectl get jobs,pods` prints. */
void survey_read(struct survey *survey, const json_t *list, const struct survey_terms *terms);
void survey_free(struct survey *survey);

/* Reads one pod, but for its node. */
struct kube_pod pod_status_read(struct arena *arena, const json_t *json);
/* The condition of that type in an object's status, if it has that value; else NULL. */
const json_t *kube_condition(const json_t *object, const char *type, const char *value);
/* On one line, and fit for a terminal. */
const char *kube_message(struct arena *arena, const json_t *holder);
/* The message of the latest in a list of events, or NULL. */
const char *kube_latest_event(struct arena *arena, const json_t *list);
