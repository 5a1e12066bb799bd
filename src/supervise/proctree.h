/* The processes below this one. It is a subreaper, so none can leave the tree by daemonising, and
 * having no child proves that the tree is gone. */
#pragma once

#include "base/proc_stat.h"

struct process_list {
    struct process *items;
    int count;
};

/* Whether /proc is there, and numbers processes as this one does. */
bool proctree_is_visible(void);

/* An exempt child, which leads a session, is no part of the tree for any function below. */
void proctree_exempt(pid_t child, bool is_exempt);

/* The live descendants. Those in this process's own session are left out with all below them: no
 * worker's can be there, but the shell that started the launcher may have left it a child. */
struct process_list proctree_list(struct arena *arena);

typedef bool session_filter(pid_t session, const void *context);

/* The same, for the sessions that `wanted` accepts. It is quick however busy the machine is. */
struct process_list proctree_list_sessions(struct arena *arena, session_filter *wanted,
                                           const void *context);

void proctree_signal(int signal);

/* Kills the children, and their groups. Their children become ours in turn, so repeat it. */
void proctree_kill_children(void);

bool proctree_has_children(void);

/* Sleeps until a child changes state. SIGCHLD must be blocked. */
void proctree_await_child(millis timeout);
