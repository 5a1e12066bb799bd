/* What one of Longboat's parameter servers last reported to its launcher, over the control socket:
 * the state of its saves, and its statistics. */
#pragma once

#include "observe/node_status.h"

/* Zeroed for any other process. Its texts may be NULL, and last until the next update. */
struct server_report {
    bool has_state;               /* it has reported the members that follow */
    bool restarts_alone;          /* it may be restarted while the other workers go on */
    bool has_updates;             /* that no save has */
    bool saves_on_stop;           /* so a restart of the job keeps those */
    bool owes_last_save;          /* it must save before it exits, and has not yet */
    bool restart_needs_last_save; /* since it has no periodic save to resume from */
    bool is_closed;               /* it is shutting down */
    const char *checkpoint;       /* that it would restart from */
    double since;                 /* the time after which a restart from that loses the updates */
    double saved_at;              /* when its last good save began, or 0 */
    int failed_saves;
    const char *save_error;  /* why its periodic saves fail */
    const char *resume_file; /* to remove once the job has succeeded */
    struct arena arena;

    struct server_status stats; /* its counts and rates */
    millis stats_at;            /* or 0 before any */
};

/* `message` may hold the state, the statistics, both or neither. */
void server_report_update(struct server_report *report, const json_t *message, millis now);
void server_report_free(struct server_report *report);

/* NULL until the server has sent its statistics. */
struct server_status *server_report_status(const struct server_report *report, struct arena *arena,
                                           millis now);
/* Whether a restart of the job would lose updates that it has. */
bool server_report_restart_drops_updates(const struct server_report *report);
