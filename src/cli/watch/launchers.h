/* Finding launchers by the files that they leave, and telling whether they still run. */
#pragma once

#include "base/json.h"

#include <stdbool.h>

/* The later ones say more about a job that has launchers of several kinds. */
enum launcher_state {
    LAUNCHER_KILLED, /* it is gone, and recorded no end */
    LAUNCHER_REMOTE, /* it is on another host, and has recorded no end */
    LAUNCHER_ENDED,
    LAUNCHER_INACCESSIBLE, /* it runs here, and we cannot ask it: it is probably another user's */
    LAUNCHER_RUNNING,
};

/* Its texts are as recorded, and not fit for a terminal. None is NULL. */
struct launcher {
    const char *name, *host, *job_id, *submission, *script, *dialect;
    const char *events;  /* the path of that file, as it is now */
    const char *dir;     /* which holds it */
    const char *log_dir; /* where its logs were written, or "" */
    const char *control;
    int pid;
    int nodes; /* the most that it allows */
    double started, last_event;
    enum launcher_state state;
    const char *outcome; /* or "" */
    int status;
};

struct launchers {
    struct launcher **items;
    int count, capacity;
    const char *trouble; /* why some file of events could not be read, or NULL */
};

void launchers_add(struct arena *arena, struct launchers *list, struct launcher *launcher);
struct launcher *launchers_find(const struct launchers *list, const char *name);

/* Those in the user's state directory, and those that listen in the temporary one. Oldest first. */
struct launchers launchers_of_user(struct arena *arena);
/* Those in a log directory and its subdirectories, a launcher's own directory, or a file of events.
 */
struct launchers launchers_under(struct arena *arena, const char *path);

/* Brings its standing and its outcome up to date. */
void launcher_refresh(struct arena *arena, struct launcher *launcher);
bool launcher_is_alive(const struct launcher *launcher);
/* Whether its process is still on this machine, as it is for a moment after its job has ended. */
bool launcher_process_exists(const struct launcher *launcher);
/* Where its log directory is now, or NULL if it had none or is no longer in it. */
const char *launcher_log_dir(struct arena *arena, const struct launcher *launcher);
/* A record as in observe/history.h, from only the two ends of a long file. It may be NULL. */
json_t *launcher_read_summary(const struct launcher *launcher);
