/* The processes below this one. It is a subreaper, so none can leave the tree by daemonising, and
 * having no child proves that the tree is gone. Only standbys and the command of --on-event are no
 * part of it. */
#pragma once

#include "base/proc_stat.h"

struct process_list {
    struct process *items;
    int count;
};

/* Whether /proc is there, and numbers processes as this one does. */
bool proctree_is_visible(void);

/* All functions below leave out the session that such a child leads. */
void proctree_set_apart(pid_t child, bool is_apart);

/* The live descendants. Those in this process's own session are left out with all below them: no
 * worker's can be there, but the shell that started the launcher may have left it a child. */
struct process_list proctree_list(struct arena *arena);

typedef bool session_filter(pid_t session, const void *context);

/* The same, for the sessions that `filter` accepts. It is quick however busy the machine is. */
struct process_list proctree_list_sessions(struct arena *arena, session_filter *filter,
                                           const void *context);

void proctree_signal(int signal);

/* Kills the children and their groups, then those that become children in turn, until none is left
 * or a tenth of a second is up. `reap` must collect those that have exited; with NULL, their exit
 * statuses are dropped. */
void proctree_kill(void (*reap)(void *context), void *context);

bool proctree_has_children(void);

/* Sleeps until a child changes state. SIGCHLD must be blocked. */
void proctree_await_child(millis timeout);
