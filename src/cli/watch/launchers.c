#include "cli/watch/launchers.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/watch/control_client.h"
#include "job/dirs.h"
#include "observe/history.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Of each end of a file of events. The rest is not needed to tell jobs apart. */
    GLIMPSE_BYTES = 128 * 1024,
    /* Enough for log/<node>/<host>.<pod>/longboat. */
    DEEPEST_SEARCH = 2,
    CLOCK_SLACK_SECONDS = 5,
};

void launchers_add(struct arena *arena, struct launchers *list, struct launcher *launcher)
{
    if (launchers_find(list, launcher->name))
        return;
    if (list->count == list->capacity) {
        list->capacity = list->capacity * 2 + 4;
        struct launcher **items =
            arena_alloc(arena, (size_t)list->capacity, sizeof(struct launcher *));
        for (int i = 0; i < list->count; i++)
            items[i] = list->items[i];
        list->items = items;
    }
    list->items[list->count++] = launcher;
}

struct launcher *launchers_find(const struct launchers *list, const char *name)
{
    for (int i = 0; i < list->count; i++)
        if (text_equal(list->items[i]->name, name))
            return list->items[i];
    return NULL;
}

static bool read_range(json_t *record, const char *path, off_t from, off_t *size,
                       struct error *error)
{
    char *text = xrealloc(NULL, GLIMPSE_BYTES);
    ssize_t length = timed_read(path, text, GLIMPSE_BYTES, from, size);
    if (length < 0 && (errno == EACCES || *size > 0))
        error_set(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    bool is_read =
        length >= 0 && history_record_read(record, text, (size_t)length, &(size_t){0}, path, error);
    free(text);
    return is_read;
}

/* NULL if there is no job there. The error's status is then 0, unless something is wrong. */
static json_t *stack_sample(const char *path, struct error *error)
{
    off_t size;
    error->kind = 0;
    json_t *record = history_record_new();
    bool is_read = read_range(record, path, 0, &size, error);
    if (is_read && size > GLIMPSE_BYTES)
        is_read = read_range(record, path, size - GLIMPSE_BYTES, &size, error);
    if (is_read && history_record_has_job(record))
        return record;
    json_decref(record);
    return NULL;
}

json_t *launcher_read_summary(const struct launcher *launcher)
{
    struct error error;
    json_t *record = stack_sample(launcher->events, &error);
    if (record)
        json_object_set_new(record, "running", json_boolean(launcher_is_alive(launcher)));
    return record;
}

/* A process that began after the job did has only inherited the launcher's number. */
static bool process_is_alive(struct arena *arena, int pid, double started)
{
    const char *text =
        pid > 0 ? file_read(arena, arena_printf(arena, "/proc/%d/stat", pid), 4096) : NULL;
    const char *after_name = text ? strrchr(text, ')') : NULL;
    struct strlist fields =
        strlist_split(arena, after_name && after_name[1] ? after_name + 2 : "", ' ');
    if (fields.count < 20 || strchr("ZX", *fields.items[0]))
        return false;
    struct timespec boot = clock_after(CLOCK_BOOTTIME, 0);
    double age =
        (double)boot.tv_sec - strtod(fields.items[19], NULL) / (double)sysconf(_SC_CLK_TCK);
    return clock_wall() - age < started + CLOCK_SLACK_SECONDS;
}

static bool is_here(struct arena *arena, const struct launcher *launcher)
{
    return text_equal(launcher->host, text_as_utf8(arena, host_name(arena)));
}

static enum launcher_state standing_without_end(struct arena *arena,
                                                const struct launcher *launcher)
{
    if (*launcher->control && control_client_can_connect(launcher->control))
        return LAUNCHER_RUNNING;
    if (!is_here(arena, launcher))
        return LAUNCHER_REMOTE;
    return process_is_alive(arena, launcher->pid, launcher->started) ? LAUNCHER_INACCESSIBLE
                                                                     : LAUNCHER_KILLED;
}

static void note_end(struct arena *arena, struct launcher *launcher, const json_t *record)
{
    launcher->last_event =
        fmax(launcher->last_event, json_number_value(json_object_get(record, "last")));
    if (!json_is_number(json_object_get(record, "end")))
        return;
    launcher->state = LAUNCHER_ENDED;
    launcher->outcome = arena_strdup(arena, json_get_text(record, "outcome"));
    launcher->status = json_get_int(record, "status");
}

void launcher_refresh(struct arena *arena, struct launcher *launcher)
{
    if (launcher->state == LAUNCHER_ENDED)
        return;
    struct arena scratch = {0};
    launcher->state = standing_without_end(&scratch, launcher);
    arena_free(&scratch);
    /* Only now, or one that ended in between would seem to have been killed. */
    json_t *record = launcher_read_summary(launcher);
    note_end(arena, launcher, record);
    json_decref(record);
}

bool launcher_is_alive(const struct launcher *launcher)
{
    return launcher->state >= LAUNCHER_INACCESSIBLE;
}

bool launcher_process_exists(const struct launcher *launcher)
{
    struct arena arena = {0};
    bool lingers =
        is_here(&arena, launcher) && process_is_alive(&arena, launcher->pid, launcher->started);
    arena_free(&arena);
    return lingers;
}

const char *launcher_log_dir(struct arena *arena, const struct launcher *launcher)
{
    const char *own = arena_printf(arena, "/longboat/%s", launcher->name);
    if (!*launcher->log_dir || !text_ends(launcher->dir, own))
        return NULL;
    return arena_strndup(arena, launcher->dir, strlen(launcher->dir) - strlen(own));
}

/* From its record, or from its own answer, which has nearly the same names. */
static struct launcher *launcher_from(struct arena *arena, const json_t *facts, const char *dir)
{
    struct launcher *launcher = arena_alloc(arena, 1, sizeof *launcher);
    const json_t *time = json_object_get(facts, "start");
    *launcher = (struct launcher){
        .name = arena_strdup(arena, json_get_text(facts, "name")),
        .host = arena_strdup(arena, json_get_text(facts, "host")),
        .job_id = arena_strdup(arena, json_get_text(facts, "job_id")),
        .submission = arena_strdup(arena, json_get_text(facts, "submission")),
        .script = arena_strdup(arena, json_get_text(facts, "script")),
        .dialect = arena_strdup(arena, json_get_text(facts, "dialect")),
        .events = arena_printf(arena, "%s/events.jsonl", dir),
        .dir = arena_strdup(arena, dir),
        .log_dir = arena_strdup(arena, json_get_text(facts, "log_dir")),
        .control = arena_strdup(arena, json_get_text(facts, "control")),
        .pid = json_get_int(facts, "pid"),
        .nodes = json_get_int(facts, "nodes"),
        .started = json_number_value(time ? time : json_object_get(facts, "started")),
        .outcome = "",
    };
    launcher->last_event = launcher->started;
    return launcher;
}

static struct launcher *add_file(struct arena *arena, struct launchers *list, const char *dir,
                                 const char *name)
{
    struct error error;
    const char *path = arena_printf(arena, "%s/%s", dir, name);
    json_t *record = stack_sample(path, &error);
    if (!record && error.kind)
        list->trouble = arena_strdup(arena, error.message);
    if (!record)
        return NULL;
    struct launcher *launcher = launcher_from(arena, record, dir);
    launcher->events = path;
    note_end(arena, launcher, record);
    launcher_refresh(arena, launcher);
    json_decref(record);
    launchers_add(arena, list, launcher);
    return launcher;
}

static struct launcher *add_dir(struct arena *arena, struct launchers *list, const char *dir)
{
    return add_file(arena, list, dir, "events.jsonl");
}

static bool is_heard_at(const struct launchers *list, const char *control)
{
    for (int i = 0; i < list->count; i++)
        if (text_equal(list->items[i]->control, control))
            return true;
    return false;
}

/* Its events may be on a disk that is full or hung, so its own word is enough. */
static void add_listener(struct arena *arena, struct launchers *list, const char *control)
{
    struct error error;
    json_t *reply = control_client_query(&(struct job_address){.control = control}, QUERY_STATUS,
                                         NULL, true, &error);
    const json_t *answer = json_array_get(json_object_get(reply, "answers"), 0);
    const char *dir = json_get_text(answer, "folder");
    if (answer && !add_dir(arena, list, dir)) {
        struct launcher *launcher = launcher_from(arena, answer, dir);
        launcher->control = control;
        launcher->state = LAUNCHER_RUNNING;
        launchers_add(arena, list, launcher);
    }
    json_decref(reply);
}

/* Each entry is a launcher's own directory, or a file as dirs_register() writes it. All of those
 * are read first, since the directory that one names may hang. */
static void add_entries(struct arena *arena, struct launchers *list, const char *dir)
{
    struct strlist names = timed_dir_list(arena, dir), owns = {0}, controls = {0};
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(arena, "%s/%s", dir, names.items[i]);
        char paths[2 * PATH_MAX + 2] = "";
        bool is_pointer = timed_read(path, paths, sizeof paths - 2, 0, NULL) > 0 && *paths == '/';
        strlist_add(arena, &owns, is_pointer ? arena_strdup(arena, paths) : path);
        strlist_add(arena, &controls, arena_strdup(arena, paths + strlen(paths) + 1));
    }
    for (int i = 0; i < owns.count; i++)
        if (!add_dir(arena, list, owns.items[i]) && *controls.items[i] == '/' &&
            control_client_can_connect(controls.items[i]))
            add_listener(arena, list, controls.items[i]);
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
        if (!is_heard_at(list, control) && control_client_can_connect(control))
            add_listener(arena, list, control);
    }
}

static int by_start(const void *left, const void *right)
{
    const struct launcher *a = *(struct launcher *const *)left;
    const struct launcher *b = *(struct launcher *const *)right;
    return a->started != b->started ? (a->started < b->started ? -1 : 1) : strcmp(a->name, b->name);
}

static struct launchers sorted(struct launchers list)
{
    if (list.count > 1)
        qsort((void *)list.items, (size_t)list.count, sizeof(struct launcher *), by_start);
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

struct launchers launchers_under(struct arena *arena, const char *path)
{
    struct launchers list = {0};
    bool is_dir;
    char *place = timed_real_path(arena, path, &is_dir);
    if (place && !is_dir) {
        char *slash = strrchr(place, '/');
        *slash = '\0';
        add_file(arena, &list, place, slash + 1);
        return list;
    }
    if (!place || add_dir(arena, &list, place))
        return list;
    if (text_ends(place, "/longboat"))
        add_entries(arena, &list, place);
    struct strlist level = {0};
    strlist_add(arena, &level, place);
    for (int depth = 0; depth <= DEEPEST_SEARCH; depth++) {
        struct strlist below = {0};
        for (int i = 0; i < level.count; i++) {
            add_entries(arena, &list, arena_printf(arena, "%s/longboat", level.items[i]));
            struct strlist names = depth < DEEPEST_SEARCH ? timed_dir_list(arena, level.items[i])
                                                          : (struct strlist){0};
            for (int j = 0; j < names.count; j++)
                strlist_add(arena, &below,
                            arena_printf(arena, "%s/%s", level.items[i], names.items[j]));
        }
        level = below;
    }
    return sorted(list);
}
