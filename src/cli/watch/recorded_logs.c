#include "cli/watch/recorded_logs.h"

#include "base/array.h"
#include "base/text.h"
#include "job/plan.h"

#include <math.h>
#include <string.h>

/* The launcher's own directory, or its log directory, may have been copied or moved. */
static const char *current_path(struct arena *arena, const struct launcher *launcher,
                                const char *path)
{
    const char *own = arena_printf(arena, "/%s/", launcher->record->name);
    const char *in_own = strstr(path, own);
    if (in_own)
        return arena_printf(arena, "%s/%s", launcher->dir, in_own + strlen(own));
    const char *logs = launcher_log_dir(arena, launcher);
    const char *rest = text_starts(path, launcher->record->log_dir)
                           ? path + strlen(launcher->record->log_dir)
                           : "";
    return logs && *rest == '/' ? arena_printf(arena, "%s%s", logs, rest)
                                : arena_strdup(arena, path);
}

static void add_worker(struct arena *arena, struct recorded_logs *logs,
                       const struct worker_record *worker, struct recorded_log log)
{
    log.rank = worker->rank;
    if (worker->role.role != ROLE_TRAINER)
        log.name = role_rank_name(arena, worker->role);
    for (log.channel = 0; log.channel < CHANNEL_COUNT; log.channel++) {
        const char *path = worker->logs[log.channel];
        if (log.channel == CHANNEL_STDERR && (!path || text_equal(path, worker->logs[0])))
            break; /* it shares standard output's */
        log.range = (struct log_range){.path = path ? current_path(arena, log.launcher, path) : "",
                                       .start = worker->log_offsets[log.channel]};
        *ARRAY_ADD(arena, logs->items, logs->count) = log;
    }
}

/* `record` may be NULL. */
static void add_launcher(struct arena *arena, struct recorded_logs *logs,
                         const struct launcher *launcher, struct launcher_record *record,
                         bool is_this_job)
{
    for (int i = 0; record && i < record->attempt_count; i++) {
        const struct attempt_record *attempt = &record->attempts[i];
        struct recorded_log log = {.launcher = launcher,
                                   .generation = attempt->generation,
                                   .time = attempt->start,
                                   .had_output = !isnan(attempt->last_output),
                                   .is_this_job = is_this_job};
        for (int j = 0; j < attempt->worker_count; j++)
            add_worker(arena, logs, &attempt->workers[j], log);
    }
}

/* Those that share a log directory with this job. Only Paddle's jobs share files. */
static void add_other_jobs(struct arena *arena, struct recorded_logs *logs,
                           const struct launchers *launchers)
{
    struct strlist searched = {0};
    for (int i = 0; i < launchers->count; i++) {
        const char *dir = launcher_log_dir(arena, launchers->items[i]);
        if (!dir || !text_starts(launchers->items[i]->record->dialect, "paddle") ||
            strlist_find(&searched, dir) >= 0)
            continue;
        strlist_add(arena, &searched, dir);
        struct launchers others = launchers_under(arena, arena_printf(arena, "%s/longboat", dir));
        for (int j = 0; j < others.count; j++) {
            struct launcher_record *record = launcher_record_new(arena);
            if (!launchers_find(launchers, others.items[j]->record->name) &&
                launcher_read_summary(record, others.items[j]->events, &(struct error){0}))
                add_launcher(arena, logs, others.items[j], record, false);
        }
    }
}

static int by_path_latest_first(const void *left, const void *right)
{
    const struct recorded_log *a = left, *b = right;
    int order = strcmp(a->range.path, b->range.path);
    if (order == 0 && a->launcher == b->launcher)
        return COMPARE(b->generation, a->generation);
    return order ? order : COMPARE(b->time, a->time);
}

/* For the logs in one file, latest first. One is intact if no later one began before its end. */
static void find_sizes(struct recorded_log *logs, int count)
{
    int64_t end = log_end_offset(logs->range.path);
    bool is_readable = end >= 0;
    int64_t intact_end = end;
    for (int i = 0; i < count; i++) {
        struct recorded_log *log = &logs[i];
        int64_t start = log->range.start;
        bool was_emptied = i > 0 && end == 0 && log->had_output && !logs[i - 1].is_this_job;
        log->is_lost =
            !is_readable || was_emptied || end < start || (intact_end < end && end > start);
        log->range.size = log->is_lost ? 0 : end - start;
        end = start;
        intact_end = end < intact_end ? end : intact_end;
    }
}

struct recorded_logs recorded_logs_find(struct arena *arena, const struct launchers *launchers)
{
    struct recorded_logs logs = {0};
    for (int i = 0; i < launchers->count; i++) {
        struct error error;
        const struct launcher *launcher = launchers->items[i];
        struct launcher_record *record = launcher_record_load(arena, launcher->events, &error);
        if (!record)
            logs.error = arena_strdup(arena, error.message);
        add_launcher(arena, &logs, launcher, record, true);
    }
    add_other_jobs(arena, &logs, launchers);
    array_sort(logs.items, logs.count, sizeof *logs.items, by_path_latest_first);
    for (int first = 0, end = 1; first < logs.count; first = end++) {
        while (end < logs.count &&
               text_equal(logs.items[first].range.path, logs.items[end].range.path))
            end++;
        find_sizes(&logs.items[first], end - first);
    }
    return logs;
}
