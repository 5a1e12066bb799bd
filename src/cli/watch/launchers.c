#include "cli/watch/launchers.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/proc_stat.h"
#include "base/text.h"
#include "cli/watch/control_client.h"
#include "job/dirs.h"
#include "observe/events.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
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
    if (!launchers_find(list, launcher->record->name))
        *ARRAY_ADD(arena, list->items, list->count) = launcher;
}

struct launcher *launchers_find(const struct launchers *list, const char *name)
{
    for (int i = 0; i < list->count; i++)
        if (text_equal(list->items[i]->record->name, name))
            return list->items[i];
    return NULL;
}

/* Returns how many bytes it has parsed, or -1. Gives the file's `size` too. */
static ssize_t read_part(struct launcher_record *record, const char *path, off_t from, off_t *size,
                         struct error *error)
{
    char *bytes = xrealloc(NULL, SUMMARY_BYTES);
    ssize_t length = timed_read(path, bytes, SUMMARY_BYTES, from, size);
    if (length >= 0)
        length = launcher_record_parse(record, bytes, (size_t)length, path, error);
    else if (errno == EACCES || *size > 0)
        error_set(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    free(bytes);
    return length;
}

bool launcher_read_summary(struct launcher_record *record, const char *path, struct error *error)
{
    off_t size;
    error->kind = ERROR_NONE;
    ssize_t parsed = read_part(record, path, 0, &size, error);
    if (parsed >= 0 && size > SUMMARY_BYTES)
        parsed = read_part(record, path, MAX(parsed, size - SUMMARY_BYTES), &size, error);
    return parsed >= 0 && launcher_record_has_job(record);
}

static bool is_on_this_host(const struct launcher *launcher)
{
    struct arena arena = {0};
    bool is_here = text_equal(launcher->record->host, text_as_utf8(&arena, host_name(&arena)));
    arena_free(&arena);
    return is_here;
}

bool launcher_process_exists(const struct launcher *launcher)
{
    struct process process;
    if (launcher->record->pid <= 0 || !is_on_this_host(launcher) ||
        !process_read(launcher->record->pid, &process))
        return false;
    /* A process that began after the job did has only reused the launcher's pid. */
    double boot = clock_wall() - (double)clock_after(CLOCK_BOOTTIME, 0).tv_sec;
    return process.state != 'Z' && process.state != 'X' &&
           boot + clock_seconds(process.started_at) < launcher->record->start + CLOCK_SLACK_SECONDS;
}

void launcher_refresh(struct launcher *launcher)
{
    struct launcher_record *record = launcher->record;
    if (launcher->state == LAUNCHER_ENDED)
        return;
    if (*record->control && control_client_can_connect(record->control))
        launcher->state = LAUNCHER_RUNNING;
    else if (!is_on_this_host(launcher))
        launcher->state = LAUNCHER_REMOTE;
    else
        launcher->state =
            launcher_process_exists(launcher) ? LAUNCHER_INACCESSIBLE : LAUNCHER_KILLED;
    /* The file comes second, or one that ended in between would seem to have been killed. */
    struct arena scratch = {0};
    struct launcher_record *latest = launcher_record_new(&scratch);
    latest->omits_workers = true;
    launcher_read_summary(latest, launcher->events, &(struct error){0});
    record->last_event = fmax(record->last_event, latest->last_event);
    if (latest->outcome) {
        launcher->state = LAUNCHER_ENDED;
        record->end = latest->end;
        record->outcome = arena_strdup(record->arena, latest->outcome);
        record->status = latest->status;
    }
    record->is_running = launcher_is_alive(launcher);
    arena_free(&scratch);
}

bool launcher_is_alive(const struct launcher *launcher)
{
    return launcher->state >= LAUNCHER_INACCESSIBLE;
}

const char *launcher_log_dir(struct arena *arena, const struct launcher *launcher)
{
    const char *own = arena_printf(arena, "/longboat/%s", launcher->record->name);
    if (!*launcher->record->log_dir || !text_ends(launcher->dir, own))
        return NULL;
    return arena_strndup(arena, launcher->dir, strlen(launcher->dir) - strlen(own));
}

static struct launcher *launcher_new(struct arena *arena, const char *dir, const char *file)
{
    struct launcher *launcher = arena_alloc(arena, 1, sizeof *launcher);
    launcher->record = launcher_record_new(arena);
    launcher->record->omits_workers = true;
    launcher->dir = arena_strdup(arena, dir);
    launcher->events = arena_printf(arena, "%s/%s", dir, file);
    return launcher;
}

/* Returns whether the file holds a launcher's events. */
static bool add_file(struct arena *arena, struct launchers *list, const char *dir, const char *name)
{
    struct error error;
    struct launcher *launcher = launcher_new(arena, dir, name);
    if (!launcher_read_summary(launcher->record, launcher->events, &error)) {
        if (error.kind)
            list->error = arena_strdup(arena, error.message);
        return false;
    }
    if (launcher->record->outcome)
        launcher->state = LAUNCHER_ENDED;
    launcher_refresh(launcher);
    launchers_add(arena, list, launcher);
    return true;
}

/* Its events may be on a disk that is full or hung, so this reads its own copy of them. */
static void add_listener(struct arena *arena, struct launchers *list, const char *control)
{
    struct error ignored;
    json_t *params = json_pack("{s{}}", "offsets");
    struct control_request request = {.query = QUERY_EVENTS, .params = params, .local_only = true};
    json_t *reply =
        control_client_call(&(struct job_address){.control = control}, request, &ignored);
    const json_t *answer = json_array_get(json_object_get(reply, "answers"), 0);
    const char *events = json_get_text(answer, "text");
    struct launcher *launcher = launcher_new(arena, json_get_text(answer, "dir"), EVENTS_FILE);
    launcher_record_parse(launcher->record, events, strlen(events), control, &ignored);
    launcher->record->control = control;
    if (launcher_record_has_job(launcher->record)) {
        launcher_refresh(launcher);
        launchers_add(arena, list, launcher);
    }
    json_decref(reply);
    json_decref(params);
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
        if (add_file(arena, list, dirs.items[i], EVENTS_FILE))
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
            is_listed |= text_equal(list->items[j]->record->control, control);
        if (!is_listed && control_client_can_connect(control))
            add_listener(arena, list, control);
    }
}

static int compare_starts(const void *left, const void *right)
{
    const struct launcher_record *a = (*(struct launcher *const *)left)->record;
    const struct launcher_record *b = (*(struct launcher *const *)right)->record;
    return a->start != b->start ? COMPARE(a->start, b->start) : strcmp(a->name, b->name);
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

/* It may be any directory, so one that cannot be read is no error. */
static void add_copied_dir(struct arena *arena, struct launchers *list, const char *dir)
{
    const char *error = list->error;
    add_file(arena, list, dir, EVENTS_FILE);
    list->error = error;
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
            if (depth == 1)
                add_copied_dir(arena, list, level.items[i]);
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
    } else if (!add_file(arena, &list, real, EVENTS_FILE)) {
        if (text_ends(real, "/longboat"))
            add_entries(arena, &list, real);
        search_log_dirs(arena, &list, real);
    }
    return sorted(list);
}
