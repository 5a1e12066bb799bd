#include "job/torchrun/logs.h"

#include "base/address.h"
#include "base/buffer.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>

static void mark_channels(struct bitset ranks[CHANNEL_COUNT], int rank, int mask)
{
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (mask & (1 << channel))
            bitset_add(&ranks[channel], rank);
}

/* Reads "3" for all ranks, or "0:1,1:3" for some. */
static bool read_streams(const struct job_spec *spec, const struct option_value *value,
                         struct bitset ranks[CHANNEL_COUNT], struct error *error)
{
    int mask;
    if (text_to_int(value->text, 0, 3, &mask)) {
        for (int rank = 0; rank < spec->workers; rank++)
            mark_channels(ranks, rank, mask);
        return true;
    }
    struct strlist entries = strlist_split(spec->arena, value->text, ',');
    for (int i = 0; i < entries.count; i++) {
        struct strlist pair = strlist_split(spec->arena, entries.items[i], ':');
        int rank;
        if (pair.count != 2 || !text_to_int(pair.items[0], 0, INT_MAX, &rank) ||
            !text_to_int(pair.items[1], 0, 3, &mask))
            return option_fail(value, error,
                               "0 to 3, or pairs of a local rank and that, such as 0:1,1:3");
        mark_channels(ranks, rank, mask);
    }
    return true;
}

/* Splits at commas, where two stand for a comma in the text. Spaces are kept. */
static struct strlist read_needles(struct arena *arena, const char *list)
{
    struct strlist needles = {0};
    struct buffer needle = {0};
    for (const char *at = list; at && *list; at++) {
        if (*at && (*at != ',' || at[1] == ',')) {
            buffer_append(&needle, at, 1);
            at += *at == ',';
            continue;
        }
        strlist_add(arena, &needles, buffer_finish(&needle, arena));
        if (!*at)
            break;
    }
    return needles;
}

bool torchrun_logs_read(struct torchrun_logs *logs, struct job_spec *spec,
                        const struct options *options, struct error *error)
{
    const char *log_dir = option(options, "log-dir")->text;
    logs->discarded = text_equal(log_dir, "/dev/null");
    spec->log_dir = logs->discarded || text_is_blank(log_dir) ? NULL : log_dir;
    logs->role = option(options, "role")->text;
    const char *template = option(options, "log-line-prefix-template")->text;
    logs->template = template && *template ? template : "[${role_name}${local_rank}]:";
    logs->run_dir = arena_printf(spec->arena, "%s_%s", text_as_file_name(spec->arena, spec->job_id),
                                 random_letters(spec->arena, 8));
    logs->needles[CHANNEL_STDOUT] =
        read_needles(spec->arena, option(options, "duplicate-stdout-filters")->text);
    logs->needles[CHANNEL_STDERR] =
        read_needles(spec->arena, option(options, "duplicate-stderr-filters")->text);
    const struct option_value *filter = option(options, "local-ranks-filter");
    if (!bitset_parse(&logs->shown, filter->text, BITSET_SIZE - 1))
        return option_fail(filter, error, "local ranks, such as 0,1,2");
    if (!read_streams(spec, option(options, "redirects"), logs->redirected, error))
        return false;
    return read_streams(spec, option(options, "tee"), logs->teed, error);
}

static const char *attempt_dir(struct plan *plan)
{
    return arena_printf(&plan->arena, "%s/attempt_%d", plan->attempts_dir,
                        plan->generation->number);
}

void torchrun_logs_plan_job(const struct torchrun_logs *logs, struct plan *plan)
{
    const struct job_dirs *dirs = plan->dirs;
    plan->attempts_dir =
        dirs->logs ? arena_printf(&plan->arena, "%s/%s", dirs->logs, logs->run_dir) : dirs->own;
    for (int channel = 0; channel < CHANNEL_COUNT && !logs->discarded; channel++) {
        if (logs->needles[channel].count == 0)
            continue;
        plan->filters[channel].needles = logs->needles[channel];
        plan->filters[channel].path = arena_printf(&plan->arena, "%s/filtered_%s.log",
                                                   attempt_dir(plan), channel_name(channel));
    }
}

/* The length of "$name" or "${name}" at `text`, or 0. */
static size_t match_placeholder(const char *text, const char *name)
{
    size_t length = strlen(name);
    if (text[0] != '$')
        return 0;
    if (text[1] == '{')
        return text_starts(text + 2, name) && text[2 + length] == '}' ? length + 3 : 0;
    if (!text_starts(text + 1, name))
        return 0;
    return isalnum((unsigned char)text[1 + length]) || text[1 + length] == '_' ? 0 : length + 1;
}

const char *torchrun_expand_prefix(struct arena *arena, const char *template, const char *role,
                                   const struct worker_plan *worker)
{
    struct buffer prefix = {0};
    for (size_t length; *template; template += length) {
        if ((length = match_placeholder(template, "role_name"))) {
            buffer_add(&prefix, role);
        } else if ((length = match_placeholder(template, "local_rank"))) {
            buffer_printf(&prefix, "%d", worker->local_rank);
        } else if ((length = match_placeholder(template, "rank"))) {
            buffer_printf(&prefix, "%d", worker->rank);
        } else if ((length = match_placeholder(template, "hostname"))) {
            buffer_add(&prefix, host_name(arena));
        } else {
            buffer_append(&prefix, template, 1);
            length = text_starts(template, "$$") ? 2 : 1;
        }
    }
    return buffer_finish(&prefix, arena);
}

void torchrun_logs_plan_worker(const struct torchrun_logs *logs, struct plan *plan,
                               struct worker_plan *worker)
{
    int rank = worker->local_rank;
    const char *dir = arena_printf(&plan->arena, "%s/%d", attempt_dir(plan), rank);
    bool wanted = bitset_count(&logs->shown) == 0 || bitset_has(&logs->shown, rank);
    if (!logs->discarded)
        worker->error_file = arena_printf(&plan->arena, "%s/error.json", dir);
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        struct stream_plan *stream = &worker->streams[channel];
        bool teed = !logs->discarded && bitset_has(&logs->teed[channel], rank);
        bool redirected = !logs->discarded && bitset_has(&logs->redirected[channel], rank);
        if (teed || redirected)
            stream->path = arena_printf(&plan->arena, "%s/%s.log", dir, channel_name(channel));
        stream->shown = wanted && (teed || !redirected);
        stream->prefix =
            teed ? torchrun_expand_prefix(&plan->arena, logs->template, logs->role, worker) : NULL;
        stream->filtered = wanted && teed && plan->filters[channel].path;
    }
}

void torchrun_logs_make_dirs(const struct torchrun_logs *logs, struct plan *plan)
{
    if (logs->discarded || !plan->write)
        return;
    const char *attempt = attempt_dir(plan);
    bool has_logs = false;
    for (int rank = 0; rank < plan->spec->workers; rank++) {
        plan_make_dir(plan, arena_printf(&plan->arena, "%s/%d", attempt, rank));
        for (int channel = 0; channel < CHANNEL_COUNT; channel++)
            has_logs = has_logs || plan->workers[rank].streams[channel].path;
    }
    if (has_logs && !plan->dirs->logs)
        log_info("logging to %s", attempt);
}
