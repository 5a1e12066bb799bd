/* Finds launchers by their events files and control sockets, and tells whether they still run. */
#pragma once

#include "observe/launcher_record.h"

/* In rising order of how much each says about a job whose launchers differ. */
enum launcher_liveness {
    LAUNCHER_KILLED, /* it is gone, and recorded no end */
    LAUNCHER_REMOTE, /* it is on another host, and has recorded no end */
    LAUNCHER_ENDED,
    LAUNCHER_INACCESSIBLE, /* it runs here, and cannot be queried: it is probably another user's */
    LAUNCHER_RUNNING,
};

struct launcher {
    /* Has no workers. launcher_refresh() updates only its last event, its end and `is_running`. */
    struct launcher_record *record;
    const char *events; /* the path of that file, where it is now */
    const char *dir;    /* which holds it */
    enum launcher_liveness state;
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
/* `path` is a log directory, a launcher's own directory, one above either, or an events file. */
struct launchers launchers_under(struct arena *arena, const char *path);

/* Brings its state and its outcome up to date. */
void launcher_refresh(struct launcher *launcher);
bool launcher_is_alive(const struct launcher *launcher);
/* Whether its process is still on this machine, as it is for a moment after its job has ended. */
bool launcher_process_exists(const struct launcher *launcher);
/* Where its log directory is now, or NULL if it had none or is no longer in it. */
const char *launcher_log_dir(struct arena *arena, const struct launcher *launcher);
/* Parses only the two ends of a long file. False if there is no job in it, and then the error's
 * kind is ERROR_NONE unless something is wrong. */
bool launcher_read_summary(struct launcher_record *record, const char *path, struct error *error);
