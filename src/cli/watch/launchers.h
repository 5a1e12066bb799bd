/* Finds launchers by their events files and control sockets, and tells whether they still run. */
#pragma once

#include "observe/launcher_record.h"

/* In rising order of how much each says about a job whose launchers differ. */
enum launcher_state {
    LAUNCHER_KILLED, /* it is gone, and recorded no end */
    LAUNCHER_REMOTE, /* it is on another host, and has recorded no end */
    LAUNCHER_ENDED,
    LAUNCHER_INACCESSIBLE, /* it runs here, and cannot be queried: it is probably another user's */
    LAUNCHER_RUNNING,
};

/* Its texts are as recorded, and not safe to print. None is NULL. */
struct launcher {
    const char *name, *host, *job_id, *submission, *script, *dialect;
    const char *events;  /* the path of that file, where it is now */
    const char *dir;     /* which holds it */
    const char *log_dir; /* where its logs were written, or "" */
    const char *control; /* the directory of its control socket, or "" */
    int pid;
    double started, last_event;
    enum launcher_state state;
    const char *outcome; /* or "" */
    int status;
};

struct launchers {
    struct launcher **items;
    int count;
    const char *error; /* why some events file could not be read, or NULL */
};

/* Unless the list has one of that name. */
void launchers_add(struct arena *arena, struct launchers *list, struct launcher *launcher);
struct launcher *launchers_find(const struct launchers *list, const char *name);

/* Those in the user's state directory, and those that listen in the temporary one. Oldest first. */
struct launchers launchers_of_user(struct arena *arena);
/* `path` is a log directory or one above it, a launcher's own directory, or an events file. */
struct launchers launchers_under(struct arena *arena, const char *path);

/* Brings its state and its outcome up to date. */
void launcher_refresh(struct arena *arena, struct launcher *launcher);
bool launcher_is_alive(const struct launcher *launcher);
/* Whether its process is still on this machine, as it is for a moment after its job has ended. */
bool launcher_process_exists(const struct launcher *launcher);
/* Where its log directory is now, or NULL if it had none or is no longer in it. */
const char *launcher_log_dir(struct arena *arena, const struct launcher *launcher);
/* A new record, from only the two ends of a long file. NULL if there is no job in it. */
struct launcher_record *launcher_read_summary(const struct launcher *launcher);
