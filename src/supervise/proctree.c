#include "supervise/proctree.h"

#include "base/files.h"
#include "base/text.h"

#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    LIST_GROWTH = 64,
    KILL_TIME = 100,
    KILL_ROUND_TIME = 10,
    MAX_APART = 4096 + 1,
    MAX_CHILDREN_FILE_BYTES = 64 * 1024 * 1024,
};

static struct {
    pid_t children[MAX_APART];
    int count;
} apart;

static int find_apart(pid_t pid)
{
    for (int i = 0; i < apart.count; i++)
        if (apart.children[i] == pid)
            return i;
    return -1;
}

void proctree_set_apart(pid_t child, bool is_apart)
{
    int at = find_apart(child);
    if (is_apart && at < 0 && apart.count < MAX_APART)
        apart.children[apart.count++] = child;
    else if (!is_apart && at >= 0)
        apart.children[at] = apart.children[--apart.count];
}

bool proctree_is_visible(void)
{
    char self[32] = "";
    int pid;
    return readlink("/proc/self", self, sizeof self - 1) > 0 &&
           text_to_int(self, 1, INT_MAX, &pid) && pid == getpid();
}

static int compare_pids(const void *left, const void *right)
{
    pid_t a = ((const struct process *)left)->pid;
    pid_t b = ((const struct process *)right)->pid;
    return (a > b) - (a < b);
}

static void append(struct process_list *list, const struct process *process)
{
    if (list->count % LIST_GROWTH == 0)
        list->items = xrealloc(list->items, ((size_t)list->count + LIST_GROWTH) * sizeof *process);
    list->items[list->count++] = *process;
}

/* The processes of the accepted sessions, sorted by pid, for the caller to free. getsid()
 * is far cheaper than reading a file, and rules out the kernel's threads. */
static struct process_list read_candidates(session_filter *filter, const void *context)
{
    struct process_list all = {0};
    DIR *proc = proctree_is_visible() ? opendir("/proc") : NULL;
    if (!proc)
        return all;
    pid_t own_session = getsid(0);
    struct process process;
    for (const struct dirent *entry; (entry = readdir(proc));) {
        int pid;
        pid_t session = text_to_int(entry->d_name, 1, INT_MAX, &pid) ? getsid(pid) : 0;
        if (session > 0 && session != own_session && find_apart(session) < 0 &&
            (!filter || filter(session, context)) && process_read(pid, &process))
            append(&all, &process);
    }
    closedir(proc);
    if (all.count > 0)
        qsort(all.items, (size_t)all.count, sizeof process, compare_pids);
    return all;
}

static bool descends_from(const struct process_list *all, const struct process *process, pid_t root)
{
    /* The table is not read in an instant, so reused pids could make it seem to have a loop. */
    for (int depth = 0; process && depth < all->count; depth++) {
        if (process->parent == root)
            return true;
        process = bsearch(&(struct process){.pid = process->parent}, all->items, (size_t)all->count,
                          sizeof *process, compare_pids);
    }
    return false;
}

struct process_list proctree_list_sessions(struct arena *arena, session_filter *filter,
                                           const void *context)
{
    struct process_list all = read_candidates(filter, context);
    struct process_list ours = {.items = arena_alloc(arena, (size_t)all.count, sizeof *ours.items)};
    pid_t self = getpid();
    for (int i = 0; i < all.count; i++)
        if (all.items[i].state != 'Z' && descends_from(&all, &all.items[i], self))
            ours.items[ours.count++] = all.items[i];
    free(all.items);
    return ours;
}

struct process_list proctree_list(struct arena *arena)
{
    return proctree_list_sessions(arena, NULL, NULL);
}

void proctree_signal(int signal)
{
    struct arena arena = {0};
    struct process_list tree = proctree_list(&arena);
    for (int i = 0; i < tree.count; i++)
        kill(tree.items[i].pid, signal);
    arena_free(&arena);
}

/* A child's pid cannot be reused until it is reaped, so this hits nothing else. */
static void kill_child(pid_t pid)
{
    pid_t session = getsid(pid);
    if (session >= 0 && session != getsid(0))
        process_kill_with_group(pid, getpgid(pid));
}

/* Calls `action`, if there is one, for each child. Returns their number, or -1 where the kernel
 * does not list them. */
static int for_each_child(void (*action)(pid_t child))
{
    struct arena arena = {0};
    const char *list = proctree_is_visible() ? file_read(&arena, "/proc/thread-self/children",
                                                         MAX_CHILDREN_FILE_BYTES)
                                             : NULL;
    int count = list ? 0 : -1;
    for (char *end; list; list = end) {
        long pid = strtol(list, &end, 10);
        if (pid <= 0)
            break;
        if (apart.count > 0 && find_apart(getsid((pid_t)pid)) >= 0)
            continue;
        count++;
        if (action)
            action((pid_t)pid);
    }
    arena_free(&arena);
    return count;
}

bool proctree_has_children(void)
{
    siginfo_t info;
    if (apart.count == 0)
        return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
    /* A child leaves the list only when it is reaped, and has handed over its own by then. */
    int count = for_each_child(NULL);
    struct arena arena = {0};
    if (count < 0)
        count = proctree_list(&arena).count;
    arena_free(&arena);
    return count > 0;
}

void proctree_await_child(millis timeout)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    struct timespec span = clock_span(timeout);
    sigtimedwait(&child, NULL, &span);
}

void proctree_kill(void (*reap)(void *context), void *context)
{
    for (millis deadline = clock_now() + KILL_TIME; clock_now() < deadline;) {
        if (for_each_child(kill_child) < 0)
            proctree_signal(SIGKILL);
        if (reap)
            reap(context);
        while (!reap && waitpid(-1, NULL, WNOHANG | __WALL) > 0)
            continue;
        if (!proctree_has_children())
            return;
        proctree_await_child(KILL_ROUND_TIME);
    }
    /* A process that is stuck in the kernel does not hand its children over. */
    proctree_signal(SIGKILL);
}
