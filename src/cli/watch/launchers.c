#include "cli/watch/launchers.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/proc_stat.h"
#include "base/text.h"
#include "cli/watch/control_client.h"
#include "job/dirs.h"
#include "observe/node_status.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Of each end of an events file. The rest is not needed to tell jobs apart. */
    SUMMARY_BYTES = 128 * 1024,
    /* Enough for log/<node>/<host>.<pod>/longboat. */
    MAX_SEARCH_DEPTH = 2,
    CLOCK_SLACK_SECONDS = 5,
};

void launchers_add(struct arena *arena, struct launchers *list, struct launcher *launcher)
{
    if (!launchers_find(list, launcher->name))
        *ARRAY_ADD(arena, list->items, list->count) = launcher;
}

struct launcher *launchers_find(const struct launchers *list, const char *name)
{
    for (int i = 0; i < list->count; i++)
        if (text_equal(list->items[i]->name, name))
            return list->items[i];
    return NULL;
}

/* Gives the file's `size` too. */
static bool read_part(struct launcher_record *record, const char *path, off_t from, off_t *size,
                      struct error *error)
{
    char *bytes = xrealloc(NULL, SUMMARY_BYTES);
    ssize_t length = timed_read(path, bytes, SUMMARY_BYTES, from, size);
    bool ok = length >= 0;
    if (ok)
        ok = launcher_record_feed(record, bytes, (size_t)length, path, error);
    else if (errno == EACCES || *size > 0)
        error_set(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    free(bytes);
    return ok;
}

/* NULL if there is no job there. The error's kind is then ERROR_NONE, unless something is wrong. */
static struct launcher_record *read_summary(const char *path, struct error *error)
{
    off_t size;
    error->kind = ERROR_NONE;
    struct launcher_record *record = launcher_record_new();
    bool ok = read_part(record, path, 0, &size, error);
    if (ok && size > SUMMARY_BYTES) {
        off_t tail = size - SUMMARY_BYTES;
        if (tail > SUMMARY_BYTES)
            launcher_record_drop_partial_line(record);
        ok = read_part(record, path, tail > SUMMARY_BYTES ? tail : SUMMARY_BYTES, &size, error);
    }
    if (ok && launcher_record_has_job(record))
        return record;
    launcher_record_free(record);
    return NULL;
}

struct launcher_record *launcher_read_summary(const struct launcher *launcher)
{
    struct error ignored;
    struct launcher_record *record = read_summary(launcher->events, &ignored);
    if (record)
        record->is_running = launcher_is_alive(launcher);
    return record;
}

static bool is_on_this_host(const struct launcher *launcher)
{
    struct arena arena = {0};
    bool is_here = text_equal(launcher->host, text_as_utf8(&arena, host_name(&arena)));
    arena_free(&arena);
    return is_here;
}

bool launcher_process_exists(const struct launcher *launcher)
{
    struct process process;
    if (launcher->pid <= 0 || !is_on_this_host(launcher) || !process_read(launcher->pid, &process))
        return false;
    /* A process that began after the job did has only reused the launcher's pid. */
    double boot = clock_wall() - (double)clock_after(CLOCK_BOOTTIME, 0).tv_sec;
    return process.state != 'Z' && process.state != 'X' &&
           boot + clock_seconds(process.started_at) < launcher->started + CLOCK_SLACK_SECONDS;
}

static void update_from_record(struct arena *arena, struct launcher *launcher,
                               const struct launcher_record *record)
{
    launcher->last_event = fmax(launcher->last_event, record->last_event);
    if (!record->outcome)
        return;
    launcher->state = LAUNCHER_ENDED;
    launcher->outcome = arena_strdup(arena, record->outcome);
    launcher->status = record->status;
}

void launcher_refresh(struct arena *arena, struct launcher *launcher)
{
    if (launcher->state == LAUNCHER_ENDED)
        return;
    if (*launcher->control && control_client_can_connect(launcher->control))
        launcher->state = LAUNCHER_RUNNING;
    else if (!is_on_this_host(launcher))
        launcher->state = LAUNCHER_REMOTE;
    else
        launcher->state =
            launcher_process_exists(launcher) ? LAUNCHER_INACCESSIBLE : LAUNCHER_KILLED;
    /* The file comes second, or one that ended in between would seem to have been killed. */
    struct launcher_record *record = launcher_read_summary(launcher);
    if (record)
        update_from_record(arena, launcher, record);
    launcher_record_free(record);
}

bool launcher_is_alive(const struct launcher *launcher)
{
    return launcher->state >= LAUNCHER_INACCESSIBLE;
}

const char *launcher_log_dir(struct arena *arena, const struct launcher *launcher)
{
    const char *own = arena_printf(arena, "/longboat/%s", launcher->name);
    if (!*launcher->log_dir || !text_ends(launcher->dir, own))
        return NULL;
    return arena_strndup(arena, launcher->dir, strlen(launcher->dir) - strlen(own));
}

/* Returns whether the file holds a launcher's events. */
static bool add_file(struct arena *arena, struct launchers *list, const char *dir, const char *name)
{
    struct error error;
    const char *path = arena_printf(arena, "%s/%s", dir, name);
    struct launcher_record *record = read_summary(path, &error);
    if (!record) {
        if (error.kind)
            list->error = arena_strdup(arena, error.message);
        return false;
    }
    struct launcher *launcher = arena_alloc(arena, 1, sizeof *launcher);
    *launcher = (struct launcher){.name = arena_strdup(arena, record->name),
                                  .host = arena_strdup(arena, record->host),
                                  .job_id = arena_strdup(arena, record->job_id),
                                  .submission = arena_strdup(arena, record->submission),
                                  .script = arena_strdup(arena, record->script),
                                  .dialect = arena_strdup(arena, record->dialect),
                                  .events = path,
                                  .dir = dir,
                                  .log_dir = arena_strdup(arena, record->log_dir),
                                  .control = arena_strdup(arena, record->control),
                                  .pid = record->pid,
                                  .started = record->start,
                                  .outcome = ""};
    update_from_record(arena, launcher, record);
    launcher_record_free(record);
    launcher_refresh(arena, launcher);
    launchers_add(arena, list, launcher);
    return true;
}

static bool add_dir(struct arena *arena, struct launchers *list, const char *dir)
{
    return add_file(arena, list, dir, "events.jsonl");
}

static const char *or_empty(const char *text)
{
    return text ? text : "";
}

/* Its events may be on a disk that is full or hung, so its own answer is enough. */
static void add_listener(struct arena *arena, struct launchers *list, const char *control)
{
    struct error ignored;
    json_t *json = control_client_query(&(struct job_address){.control = control}, QUERY_STATUS,
                                        NULL, true, &ignored);
    const struct status_reply *reply = status_reply_from_json(arena, json);
    const struct node_status *node = reply->nodes;
    json_decref(json);
    if (reply->node_count == 0 || add_dir(arena, list, or_empty(node->dir)))
        return;
    struct launcher *launcher = arena_alloc(arena, 1, sizeof *launcher);
    *launcher =
        (struct launcher){.name = or_empty(node->name),
                          .host = or_empty(node->host),
                          .job_id = or_empty(node->job_id),
                          .submission = or_empty(node->submission),
                          .script = or_empty(node->script),
                          .dialect = or_empty(node->dialect),
                          .events = arena_printf(arena, "%s/events.jsonl", or_empty(node->dir)),
                          .dir = or_empty(node->dir),
                          .log_dir = or_empty(node->log_dir),
                          .control = control,
                          .pid = node->pid,
                          .started = fmax(node->started, 0),
                          .last_event = fmax(node->started, 0),
                          .state = LAUNCHER_RUNNING,
                          .outcome = ""};
    launchers_add(arena, list, launcher);
}

/* Each entry is a launcher's own directory, or a file from dirs_register() with the paths of that
 * and of its control socket. All such files are read first, since a directory may hang. */
static void add_entries(struct arena *arena, struct launchers *list, const char *parent)
{
    struct strlist names = timed_dir_list(arena, parent), dirs = {0}, controls = {0};
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(arena, "%s/%s", parent, names.items[i]);
        char paths[2 * PATH_MAX + 2] = "";
        bool is_pointer = timed_read(path, paths, sizeof paths - 2, 0, NULL) > 0 && *paths == '/';
        strlist_add(arena, &dirs, is_pointer ? arena_strdup(arena, paths) : path);
        strlist_add(arena, &controls, arena_strdup(arena, paths + strlen(paths) + 1));
    }
    for (int i = 0; i < dirs.count; i++) {
        if (add_dir(arena, list, dirs.items[i]))
            continue;
        if (*controls.items[i] == '/' && control_client_can_connect(controls.items[i]))
            add_listener(arena, list, controls.items[i]);
    }
}

static void add_listeners(struct arena *arena, struct launchers *list)
{
    const char *root = getenv("TMPDIR");
    root = path_absolute(arena, text_is_blank(root) ? "/tmp" : root);
    struct strlist names = dir_list(arena, root);
    for (int i = 0; i < names.count; i++) {
        if (!text_starts(names.items[i], "longboat-"))
            continue;
        const char *control = arena_printf(arena, "%s/%s", root, names.items[i]);
        bool is_listed = false;
        for (int j = 0; j < list->count; j++)
            is_listed |= text_equal(list->items[j]->control, control);
        if (!is_listed && control_client_can_connect(control))
            add_listener(arena, list, control);
    }
}

static int compare_starts(const void *left, const void *right)
{
    const struct launcher *a = *(struct launcher *const *)left;
    const struct launcher *b = *(struct launcher *const *)right;
    return a->started != b->started ? COMPARE(a->started, b->started) : strcmp(a->name, b->name);
}

static struct launchers sorted(struct launchers list)
{
    array_sort((void *)list.items, list.count, sizeof(struct launcher *), compare_starts);
    return list;
}

struct launchers launchers_of_user(struct arena *arena)
{
    struct launchers list = {0};
    const char *state = dirs_state(arena);
    if (state)
        add_entries(arena, &list, state);
    add_listeners(arena, &list);
    return sorted(list);
}

/* Breadth first, and through timed_files.h, since any directory may hang. */
static void search_log_dirs(struct arena *arena, struct launchers *list, const char *root)
{
    struct strlist level = {0};
    strlist_add(arena, &level, root);
    for (int depth = 0; depth <= MAX_SEARCH_DEPTH; depth++) {
        struct strlist below = {0};
        for (int i = 0; i < level.count; i++) {
            add_entries(arena, list, arena_printf(arena, "%s/longboat", level.items[i]));
            if (depth == MAX_SEARCH_DEPTH)
                continue;
            struct strlist names = timed_dir_list(arena, level.items[i]);
            for (int j = 0; j < names.count; j++)
                strlist_add(arena, &below,
                            arena_printf(arena, "%s/%s", level.items[i], names.items[j]));
        }
        level = below;
    }
}

struct launchers launchers_under(struct arena *arena, const char *path)
{
    struct launchers list = {0};
    bool is_dir;
    char *real = timed_real_path(arena, path, &is_dir);
    if (!real)
        return list;
    if (!is_dir) {
        char *slash = strrchr(real, '/');
        *slash = '\0';
        add_file(arena, &list, real, slash + 1);
    } else if (!add_dir(arena, &list, real)) {
        if (text_ends(real, "/longboat"))
            add_entries(arena, &list, real);
        search_log_dirs(arena, &list, real);
    }
    return sorted(list);
}
