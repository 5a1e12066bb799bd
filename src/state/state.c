/* The functions of longboat/state.h. They check the order of the calls, and leave the work to
 * restore.c and committer.c. */
#include "base/api_status.h"
#include "base/files.h"
#include "base/text.h"
#include "ps/checkpoint/checksum.h"
#include "state/committer.h"
#include "state/restore.h"

#include <longboat/heartbeat.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    DEFAULT_KEEP = 3,
    DEFAULT_SAVE_INTERVAL = 600,
    /* For an earlier job to finish its last save. */
    LOCK_TIMEOUT = 30000,
};

#define MAX_SAVE_INTERVAL 1e9

enum state_stage {
    STATE_IS_OPEN = 1 << 0,
    STATE_IS_READING = 1 << 1,
    STATE_IS_RESTORED = 1 << 2,
    STATE_IS_ANY = (1 << 3) - 1,
};

struct lb_state {
    struct arena arena;
    pid_t pid;
    enum state_stage stage;
    struct launcher_link link;
    struct directory_lock lock;
    struct restore restore;
    struct committer committer;
    lb_tensor *ranges; /* from lb_state_add() */
    int range_count;
    bool has_new_ranges;
};

static bool check_stage(const lb_state *state, unsigned stages, struct error *error)
{
    if (!state)
        return fail_invalid(error, "the state is NULL");
    if (state->pid != getpid())
        return fail_invalid(error, "a state cannot be used in a forked child");
    if (state->stage & stages)
        return true;
    if (state->stage == STATE_IS_RESTORED)
        return fail_invalid(error, "the state has been restored already");
    return fail_invalid(error, state->stage == STATE_IS_OPEN
                                   ? "call lb_state_restore() first, even for a first start"
                                   : "call lb_state_restore_end() first");
}

/* Opening */

static int number_from(const char *torch_name, const char *paddle_name, int fallback)
{
    const char *text = text_is_blank(getenv(torch_name)) ? getenv(paddle_name) : getenv(torch_name);
    int number = -1;
    if (text_is_blank(text))
        return fallback;
    text_to_int(text, 0, INT32_MAX, &number);
    return number;
}

static bool fill_in_options(lb_state_options *options, const char *dir, struct error *error)
{
    if (!options->world_size) {
        options->rank = number_from("RANK", "PADDLE_TRAINER_ID", 0);
        options->world_size = number_from("WORLD_SIZE", "PADDLE_TRAINERS_NUM", 1);
    }
    options->keep = options->keep ? options->keep : DEFAULT_KEEP;
    if (options->save_interval == 0)
        options->save_interval = DEFAULT_SAVE_INTERVAL;
    if (text_is_blank(dir) || strlen(dir) >= PATH_MAX)
        return fail_invalid(error, "a state needs the path of a directory");
    if (strstr(dir, "://"))
        return fail_invalid(error, "%s is a URL, and a state needs the path of a directory", dir);
    if (options->rank < 0 || options->rank >= options->world_size ||
        options->world_size > MAX_WORLD_SIZE)
        return fail_invalid(error, "a state cannot be of rank %d of %d; the limit is %d ranks",
                            options->rank, options->world_size, MAX_WORLD_SIZE);
    if (options->every < 0)
        return fail_invalid(error, "every must be at least 1");
    if (options->keep < 1 || options->keep > MAX_KEPT_SNAPSHOTS)
        return fail_invalid(error, "keep must be from 1 to %d", MAX_KEPT_SNAPSHOTS);
    if (!(options->save_interval > 0))
        return fail_invalid(error, "save_interval must be above 0");
    if (options->save_interval > MAX_SAVE_INTERVAL)
        options->save_interval = MAX_SAVE_INTERVAL;
    return true;
}

/* With no launcher: what the ranks of one start have in common, and no other job has. */
static uint64_t identify_job(struct arena *arena, int world_size)
{
    static const char *const names[] = {
        "MASTER_ADDR",   "MASTER_PORT",  "TORCHELASTIC_RUN_ID",      "TORCHELASTIC_RESTART_COUNT",
        "PADDLE_MASTER", "SLURM_JOB_ID", "PADDLE_TRAINER_ENDPOINTS",
    };
    const char *text = arena_printf(arena, "%d %d", world_size, world_size == 1 ? getpid() : 0);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *value = getenv(names[i]);
        text = arena_printf(arena, "%s %s", text, value ? value : "");
    }
    return XXH3_64bits(text, strlen(text));
}

static bool open_state(lb_state *state, const char *given, lb_state_options options,
                       struct error *error)
{
    struct part_id rank = {.kind = PART_RANK, .index = options.rank, .count = options.world_size};
    const char *dir = path_absolute(&state->arena, given);
    if (!launcher_link_open(&state->link, given, rank, error))
        return false;
    bool is_alone = state->link.fd < 0;
    uint64_t job = is_alone ? identify_job(&state->arena, rank.count) : state->link.job;
    if (!committer_init(&state->committer, &state->link, dir, options, error) ||
        !directory_lock(&state->lock, dir, job, LOCK_TIMEOUT, true, error))
        return false;
    if (is_alone)
        staging_forget_rank(dir, job, rank.index);
    struct state_message open = {.identity = state->lock.identity,
                                 .nonce = job,
                                 .keep = options.keep,
                                 .save_interval = (millis)(options.save_interval * 1000) + 1};
    return restore_open(&state->restore, &state->link, dir, rank, open, error);
}

static bool free_state(lb_state *state, struct error *error)
{
    *error = (struct error){0};
    if (!state || state->pid != getpid())
        return true;
    if (state->committer.link && !committer_free(&state->committer, error))
        return false;
    restore_free(&state->restore);
    launcher_link_close(&state->link);
    if (state->lock.fd >= 0)
        close(state->lock.fd);
    arena_free(&state->arena);
    free(state);
    return !error->kind;
}

lb_status lb_state_open(lb_state **state, const char *dir, const lb_state_options *options)
{
    struct error error;
    lb_state_options filled = options ? *options : (lb_state_options){0};
    *state = NULL;
    if (!fill_in_options(&filled, dir, &error))
        return api_status(false, &error);
    lb_state *opened = xcalloc(1, sizeof *opened);
    *opened = (lb_state){.pid = getpid(), .stage = STATE_IS_OPEN, .link.fd = -1, .lock.fd = -1};
    bool ok = open_state(opened, dir, filled, &error);
    if (ok)
        *state = opened;
    else
        free_state(opened, &(struct error){0});
    return api_status(ok, &error);
}

/* The tensors */

static bool set_tensors(lb_state *state, const lb_tensor *tensors, size_t count,
                        struct error *error)
{
    return committer_await_idle(&state->committer, error) &&
           writer_set_tensors(&state->committer.writer, tensors, count, error);
}

lb_status lb_state_set_tensors(lb_state *state, const lb_tensor *tensors, size_t count)
{
    struct error error;
    bool ok =
        check_stage(state, STATE_IS_ANY, &error) && set_tensors(state, tensors, count, &error);
    return api_status(ok, &error);
}

lb_status lb_state_add(lb_state *state, const char *name, void *data, size_t bytes, int flags)
{
    struct error error;
    struct image_entry entry;
    lb_tensor range = {.name = name,
                       .dtype = "U8",
                       .data = data,
                       .flags = flags,
                       .dims = 1,
                       .shape = {(int64_t)bytes}};
    if (flags & (LB_SHARDED | LB_FINITE))
        return api_status(fail_invalid(&error, "LB_SHARDED and LB_FINITE need a shape and a type; "
                                               "use lb_state_set_tensors()"),
                          &error);
    if (!check_stage(state, STATE_IS_ANY, &error) || !image_entry_init(&entry, &range, &error))
        return api_status(false, &error);
    range.name = arena_strdup(&state->arena, name);
    *ARRAY_ADD(&state->arena, state->ranges, state->range_count) = range;
    state->has_new_ranges = true;
    return LB_OK;
}

static bool take_new_ranges(lb_state *state, struct error *error)
{
    if (state->has_new_ranges &&
        !set_tensors(state, state->ranges, (size_t)state->range_count, error))
        return false;
    state->has_new_ranges = false;
    return true;
}

lb_status lb_state_set_metadata(lb_state *state, const char *json)
{
    struct error error;
    bool ok = check_stage(state, STATE_IS_ANY, &error);
    if (ok && strlen(json) > MAX_METADATA_TEXT_BYTES)
        ok = fail_invalid(&error, "the state's plain values may take 256 MiB as JSON");
    if (ok)
        writer_set_metadata(&state->committer.writer, json);
    return api_status(ok, &error);
}

void lb_state_set_stream(lb_state *state, void *stream)
{
    state->committer.writer.stream = stream;
}

void lb_state_set_check(lb_state *state, int (*is_unchanged)(void *context), void *context)
{
    state->committer.is_unchanged = is_unchanged;
    state->committer.check_context = context;
}

/* Restoring */

static void begin_commits(lb_state *state)
{
    state->stage = STATE_IS_RESTORED;
    committer_begin(&state->committer, state->restore.run, state->restore.source.id);
}

lb_status lb_state_restore_begin(lb_state *state, const lb_saved_state **saved)
{
    struct error error;
    if (!check_stage(state, STATE_IS_OPEN, &error) ||
        !restore_begin(&state->restore, saved, &error))
        return api_status(false, &error);
    state->stage = STATE_IS_READING;
    if (!*saved)
        begin_commits(state);
    for (size_t i = 0; *saved && i < (*saved)->tensor_count; i++)
        if ((*saved)->tensors[i].flags & LB_BACKGROUND)
            writer_trust(&state->committer.writer, (*saved)->tensors[i].name);
    return LB_OK;
}

lb_status lb_state_read(lb_state *state, const lb_tensor *tensors, size_t count)
{
    struct error error;
    bool ok = check_stage(state, STATE_IS_READING, &error) &&
              restore_read(&state->restore, tensors, count, &error);
    return api_status(ok, &error);
}

lb_status lb_state_restore_end(lb_state *state, int *is_restored)
{
    struct error error;
    bool is_done;
    if (!check_stage(state, STATE_IS_READING, &error) ||
        !restore_end(&state->restore, &is_done, &error))
        return api_status(false, &error);
    *is_restored = is_done;
    state->stage = STATE_IS_OPEN;
    if (is_done)
        begin_commits(state);
    return LB_OK;
}

/* A saved tensor that the program no longer has would be lost at the next save. */
static bool check_all_are_wanted(const lb_saved_state *saved, const lb_tensor *tensors, int count,
                                 struct error *error)
{
    for (size_t i = 0; saved->tensor_count > (size_t)count && i < saved->tensor_count; i++) {
        int found = 0;
        while (found < count && !text_equal(tensors[found].name, saved->tensors[i].name))
            found++;
        if (found == count)
            return fail_invalid(error, "the saved state has %s, which this program has not added",
                                saved->tensors[i].name);
    }
    return true;
}

lb_status lb_state_restore(lb_state *state)
{
    struct error error;
    if (!check_stage(state, STATE_IS_OPEN, &error) || !take_new_ranges(state, &error))
        return api_status(false, &error);
    const struct snapshot_writer *writer = &state->committer.writer;
    lb_tensor *tensors = arena_alloc(&state->arena, (size_t)writer->tensor_count, sizeof *tensors);
    for (int i = 0; i < writer->tensor_count; i++)
        tensors[i] = writer->tensors[i].tensor;
    lb_status status = LB_OK;
    while (status == LB_OK && state->stage != STATE_IS_RESTORED) {
        const lb_saved_state *saved = NULL;
        status = lb_state_restore_begin(state, &saved);
        if (status != LB_OK || !saved)
            break;
        status =
            api_status(check_all_are_wanted(saved, tensors, writer->tensor_count, &error), &error);
        if (status == LB_OK)
            status = lb_state_read(state, tensors, (size_t)writer->tensor_count);
        if (status == LB_OK)
            status = lb_state_restore_end(state, &(int){0});
    }
    return status;
}

/* Committing */

int64_t lb_state_step(const lb_state *state)
{
    return state ? state->committer.current.step : 0;
}

lb_status lb_state_set_step(lb_state *state, int64_t step)
{
    struct error error;
    bool ok = check_stage(state, STATE_IS_RESTORED, &error);
    if (ok && (step < 0 || step > MAX_STEP / 2 || state->committer.snapshots > 0))
        ok = fail_invalid(&error, "the step can be set only before the first commit, from 0 up");
    if (!ok)
        return api_status(false, &error);
    state->restore.run.step = step;
    committer_begin(&state->committer, state->restore.run, (struct snapshot_id){.step = step});
    return LB_OK;
}

void lb_state_set_in_loop(lb_state *state, int is_in_loop)
{
    if (state->link.progress)
        state->link.progress->has_left_loop = !is_in_loop;
}

lb_status lb_state_is_due(lb_state *state, int *is_due)
{
    struct error error;
    bool answer = false;
    bool ok = check_stage(state, STATE_IS_RESTORED, &error) &&
              committer_is_due(&state->committer, &answer, &error);
    *is_due = answer;
    return api_status(ok, &error);
}

static lb_status call(lb_state *state, bool (*function)(struct committer *, struct error *))
{
    struct error error;
    bool ok = check_stage(state, STATE_IS_RESTORED, &error) && take_new_ranges(state, &error) &&
              function(&state->committer, &error);
    return api_status(ok, &error);
}

lb_status lb_state_commit(lb_state *state)
{
    /* A section counts as progress. A heartbeat would too, but would stop output from counting. */
    lb_section section = lb_section_begin("commit", 0, false);
    lb_status status = call(state, committer_commit);
    lb_section_end(section);
    return status;
}

lb_status lb_state_wait(lb_state *state)
{
    return call(state, committer_wait);
}

lb_status lb_state_keep(lb_state *state)
{
    return call(state, committer_keep);
}

lb_status lb_state_save(lb_state *state)
{
    return call(state, committer_save);
}

lb_status lb_state_free(lb_state *state)
{
    struct error error;
    return api_status(free_state(state, &error), &error);
}

lb_status lb_state_close(lb_state *state)
{
    lb_status status = LB_OK;
    if (state && state->stage == STATE_IS_RESTORED)
        status = lb_state_keep(state);
    if (state && state->stage == STATE_IS_RESTORED && status == LB_OK)
        status = lb_state_save(state);
    if (status == LB_OK)
        return lb_state_free(state);
    free_state(state, &(struct error){0});
    return status;
}
