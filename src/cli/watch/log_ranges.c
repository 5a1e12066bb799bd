#include "cli/watch/log_ranges.h"

#include "base/text.h"
#include "job/roles.h"
#include "observe/history.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* The log directory may have been copied or moved. */
static const char *path_now(struct arena *arena, const struct launcher *launcher, const char *path)
{
    const char *logs = launcher_log_dir(arena, launcher);
    const char *rest = text_starts(path, launcher->log_dir) ? path + strlen(launcher->log_dir) : "";
    return logs && *rest == '/' ? arena_printf(arena, "%s%s", logs, rest)
                                : arena_strdup(arena, path);
}

static void add_use(struct log_uses *uses, struct log_use use)
{
    if (uses->count == uses->capacity) {
        uses->capacity = uses->capacity * 2 + 64;
        uses->items = xrealloc(uses->items, uses->capacity * sizeof use);
    }
    uses->items[uses->count++] = use;
}

static void add_worker(struct arena *arena, struct log_uses *uses, const struct launcher *launcher,
                       const json_t *worker, struct log_use use)
{
    const json_t *logs = json_object_get(worker, "logs");
    const char *out = json_string_value(json_array_get(logs, 0));
    const char *role = json_get_text(worker, "role");
    use.rank = json_get_int(worker, "rank");
    if (!text_equal(role, role_name(ROLE_TRAINER)))
        use.name = arena_printf(arena, "%s %d", role, json_get_int(worker, "index"));
    for (use.channel = 0; use.channel < 2; use.channel++) {
        size_t channel = (size_t)use.channel;
        const char *path = json_string_value(json_array_get(logs, channel));
        /* Only torchrun keeps the two apart. */
        if (channel > 0 && out &&
            (path ? text_equal(path, out) : !text_equal(launcher->dialect, "torchrun")))
            break;
        use.path = path ? path_now(arena, launcher, path) : NULL;
        use.start =
            json_integer_value(json_array_get(json_object_get(worker, "log_offsets"), channel));
        use.start = use.start > 0 ? use.start : 0;
        add_use(uses, use);
    }
}

/* Takes over `record`. Each launcher is folded alone, so that its times stay its own. */
static void add_launcher(struct arena *arena, struct log_uses *uses,
                         const struct launcher *launcher, json_t *record, bool is_this_jobs)
{
    json_t *records = record ? json_pack("[o]", record) : json_array();
    json_t *history = history_fold(records, clock_wall());
    const json_t *generations = json_object_get(history, "generations");
    for (size_t i = 0; i < json_array_size(generations); i++) {
        const json_t *generation = json_array_get(generations, i);
        const json_t *part = json_array_get(json_object_get(generation, "parts"), 0);
        const json_t *workers = json_object_get(part, "workers");
        struct log_use use = {.launcher = launcher->name,
                              .attempt = json_get_int(generation, "number"),
                              .time = json_number_value(json_object_get(part, "start")),
                              .wrote = json_is_number(json_object_get(part, "last_output")),
                              .is_this_jobs = is_this_jobs};
        for (size_t j = 0; j < json_array_size(workers); j++)
            add_worker(arena, uses, launcher, json_array_get(workers, j), use);
    }
    json_decref(history);
    json_decref(records);
}

static void add_later_jobs(struct arena *arena, struct log_uses *uses, const struct job *job)
{
    struct strlist searched = {0};
    for (int i = 0; i < job->launchers.count; i++) {
        const char *dir = launcher_log_dir(arena, job->launchers.items[i]);
        if (!dir || text_equal(job->launchers.items[i]->dialect, "torchrun") ||
            strlist_find(&searched, dir) >= 0)
            continue;
        strlist_add(arena, &searched, dir);
        struct launchers others = launchers_under(arena, arena_printf(arena, "%s/longboat", dir));
        for (int j = 0; j < others.count; j++)
            if (!launchers_find(&job->launchers, others.items[j]->name))
                add_launcher(arena, uses, others.items[j], launcher_read_summary(others.items[j]),
                             false);
    }
}

static int latest_first_by_path(const void *left, const void *right)
{
    const struct log_use *a = left, *b = right;
    int order = strcmp(a->path ? a->path : "", b->path ? b->path : "");
    if (order == 0 && text_equal(a->launcher, b->launcher))
        return (a->attempt < b->attempt) - (a->attempt > b->attempt);
    return order ? order : (a->time < b->time) - (a->time > b->time);
}

/* A use ends where the next began, and is still there if none since began before that. */
static void find_ends(struct log_use *uses, size_t count)
{
    struct stat about;
    bool exists = stat(uses->path, &about) == 0 && S_ISREG(about.st_mode);
    int64_t next = exists ? about.st_size : 0, intact = next;
    for (size_t i = 0; i < count; i++) {
        struct log_use *use = &uses[i];
        bool was_emptied = i > 0 && next == 0 && use->wrote && !uses[i - 1].is_this_jobs;
        use->is_lost =
            !exists || was_emptied || next < use->start || (intact < next && next > use->start);
        use->end = use->is_lost ? use->start : next;
        next = use->start;
        intact = next < intact ? next : intact;
    }
}

struct log_uses log_uses_find(struct arena *arena, const struct job *job)
{
    struct log_uses uses = {0};
    for (int i = 0; i < job->launchers.count; i++) {
        struct error error;
        const struct launcher *launcher = job->launchers.items[i];
        json_t *record = history_record_load(launcher->events, &error);
        if (!record && *launcher->log_dir)
            uses.trouble = arena_strdup(arena, error.message);
        add_launcher(arena, &uses, launcher, record, true);
    }
    add_later_jobs(arena, &uses, job);
    if (uses.count > 1)
        qsort(uses.items, uses.count, sizeof *uses.items, latest_first_by_path);
    for (size_t first = 0, end = 1; first < uses.count; first = end++) {
        while (uses.items[first].path && end < uses.count &&
               text_equal(uses.items[first].path, uses.items[end].path))
            end++;
        if (uses.items[first].path)
            find_ends(&uses.items[first], end - first);
    }
    return uses;
}
