#include "observe/stacks/dump.h"

enum {
    EXCEPTION_FRAMES = 48,
    ALL_KEPT = KEPT_INNERMOST + KEPT_OUTERMOST,
};

struct dump_limits {
    int main_frames, threads, thread_frames, children, child_frames;
};

/* The last fits whatever the names are. */
static const struct dump_limits limits_to_try[] = {
    {.main_frames = ALL_KEPT,
     .threads = 64,
     .thread_frames = 64,
     .children = 16,
     .child_frames = 32},
    {.main_frames = ALL_KEPT,
     .threads = 32,
     .thread_frames = 16,
     .children = 8,
     .child_frames = 24},
    {.main_frames = 96, .threads = 16, .thread_frames = 8, .children = 4, .child_frames = 16},
    {.main_frames = 48, .threads = 8, .thread_frames = 4, .children = 2, .child_frames = 12},
    {.main_frames = 16, .threads = 2, .thread_frames = 4, .children = 1, .child_frames = 4},
    {.main_frames = 8, .threads = 1, .thread_frames = 0, .children = 0, .child_frames = 0},
};

static json_t *frames_to_json(struct stack stack, int max_count)
{
    int outermost = max_count / 4;
    int innermost = max_count - outermost;
    json_t *frames = json_array();
    json_t *last = NULL;
    json_int_t omitted = 0;
    for (int i = 0; i < stack.count; i++) {
        const struct stack_frame *frame = &stack.frames[i];
        if (i >= innermost && i < stack.count - outermost) {
            omitted += 1 + frame->omitted;
            continue;
        }
        if (omitted > 0)
            json_object_set_new(last, "omitted", json_integer(omitted));
        last = json_pack("{s:o, s:o, s:i}", "function", json_text(frame->function), "file",
                         json_text(frame->file), "line", frame->line);
        json_array_append_new(frames, last);
        omitted = frame->omitted;
    }
    return frames;
}

static json_t *threads_to_json(const struct process_dump *dump, int max_count, int main_frames,
                               int other_frames)
{
    json_t *threads = json_array();
    for (int i = 0; i < dump->count && i < max_count; i++) {
        const struct thread_stack *read = &dump->threads[i];
        json_t *thread = json_pack("{s:o}", "frames",
                                   frames_to_json(read->stack, i ? other_frames : main_frames));
        if (read->native_id > 0 && read->native_id <= INT32_MAX)
            json_object_set_new(thread, "id", json_integer((json_int_t)read->native_id));
        json_array_append_new(threads, thread);
    }
    return threads;
}

static json_t *main_thread_to_json(const struct main_thread *main)
{
    const struct python_exception *exception = &main->exception;
    return json_pack("{s:i, s:I, s:o, s:[{s:o}]}", "state", (int)main->state, "id",
                     (json_int_t)(exception->address >> 1), "exception", json_text(exception->text),
                     "threads", "frames", frames_to_json(exception->stack, EXCEPTION_FRAMES));
}

static json_t *process_to_json(const struct process_dump *dump, json_t *threads)
{
    const struct process_status *status = &dump->status;
    json_t *json =
        json_pack("{s:i, s:o, s:s, s:o}", "pid", (int)status->pid, "name", json_text(status->name),
                  "state", process_status_name(status), "threads", threads);
    if (status->state == 't')
        json_object_set_new(json, "traced", json_true());
    if (status->wait_channel)
        json_object_set_new(json, "wait_channel", json_text(status->wait_channel));
    if (dump->problem)
        json_object_set_new(json, "problem", json_text(dump->problem));
    if (dump->main.state != MAIN_UNKNOWN)
        json_object_set_new(json, "main", main_thread_to_json(&dump->main));
    if (dump->spins_in_place)
        json_object_set_new(json, "spins_in_place", json_true());
    return json;
}

static json_t *dump_within(const struct dump_limits *limits, const struct process_dump *trainer,
                           const struct process_dump *children, int count)
{
    json_t *threads =
        threads_to_json(trainer, limits->threads, limits->main_frames, limits->thread_frames);
    int more_threads = trainer->total - (int)json_array_size(threads);
    json_t *json = process_to_json(trainer, threads);
    json_t *list = json_array();
    for (int i = 0; i < count && i < limits->children; i++)
        json_array_append_new(
            list, process_to_json(&children[i],
                                  threads_to_json(&children[i], 1, limits->child_frames, 0)));
    json_object_set_new(json, "children", list);
    if (more_threads > 0)
        json_object_set_new(json, "more_threads", json_integer(more_threads));
    if (count > limits->children)
        json_object_set_new(json, "more_children", json_integer(count - limits->children));
    return json;
}

json_t *process_dump_to_json(const struct process_dump *trainer,
                             const struct process_dump *children, int count)
{
    for (size_t i = 0;; i++) {
        json_t *json = dump_within(&limits_to_try[i], trainer, children, count);
        if (i + 1 == COUNT_OF(limits_to_try) ||
            json_dumpb(json, NULL, 0, JSON_COMPACT) <= STACKS_MAX_JSON_BYTES)
            return json;
        json_decref(json);
    }
}
