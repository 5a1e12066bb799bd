#include "observe/stacks/dump.h"

#include "observe/stacks/stacks.h"

enum {
    EXCEPTION_FRAMES = 48
};

struct allowance {
    int main_frames, threads, thread_frames, children, child_frames;
};

/* The last fits whatever the names are. */
static const struct allowance allowances[] = {
    {KEPT_INNERMOST + KEPT_OUTERMOST, 64, 64, 16, 32},
    {KEPT_INNERMOST + KEPT_OUTERMOST, 32, 16, 8, 24},
    {96, 16, 8, 4, 16},
    {48, 8, 4, 2, 12},
    {16, 2, 4, 1, 4},
    {8, 1, 0, 0, 0},
};

static json_t *frames_json(struct stack stack, int most)
{
    int outermost = most / 4;
    int innermost = most - outermost;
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

static json_t *threads_json(const struct portrait *portrait, int most, int main_frames,
                            int other_frames)
{
    json_t *threads = json_array();
    for (int i = 0; i < portrait->count && i < most; i++) {
        const struct thread_stack *read = &portrait->threads[i];
        json_t *thread =
            json_pack("{s:o}", "frames", frames_json(read->stack, i ? other_frames : main_frames));
        if (read->native_id > 0 && read->native_id <= INT32_MAX)
            json_object_set_new(thread, "id", json_integer((json_int_t)read->native_id));
        json_array_append_new(threads, thread);
    }
    return threads;
}

static json_t *main_json(const struct main_thread *main)
{
    const struct exception *exception = &main->exception;
    return json_pack("{s:i, s:I, s:o, s:[{s:o}]}", "state", (int)main->state, "id",
                     (json_int_t)(exception->address >> 1), "exception", json_text(exception->text),
                     "threads", "frames", frames_json(exception->stack, EXCEPTION_FRAMES));
}

static json_t *process_json(const struct portrait *portrait, json_t *threads)
{
    const struct process_facts *facts = &portrait->facts;
    json_t *json =
        json_pack("{s:i, s:o, s:s, s:o}", "pid", (int)facts->pid, "name", json_text(facts->name),
                  "state", process_facts_state(facts), "threads", threads);
    if (facts->state == 't')
        json_object_set_new(json, "traced", json_true());
    if (facts->wait_channel)
        json_object_set_new(json, "wait_channel", json_text(facts->wait_channel));
    if (portrait->problem)
        json_object_set_new(json, "problem", json_text(portrait->problem));
    if (portrait->main.state != MAIN_UNKNOWN)
        json_object_set_new(json, "main", main_json(&portrait->main));
    if (portrait->spins_in_place)
        json_object_set_new(json, "spins_in_place", json_true());
    return json;
}

static json_t *json_within(const struct allowance *allowed, const struct portrait *trainer,
                           const struct portrait *children, int count)
{
    json_t *threads =
        threads_json(trainer, allowed->threads, allowed->main_frames, allowed->thread_frames);
    int more_threads = trainer->total - (int)json_array_size(threads);
    json_t *json = process_json(trainer, threads);
    json_t *list = json_array();
    for (int i = 0; i < count && i < allowed->children; i++)
        json_array_append_new(
            list,
            process_json(&children[i], threads_json(&children[i], 1, allowed->child_frames, 0)));
    json_object_set_new(json, "children", list);
    if (more_threads > 0)
        json_object_set_new(json, "more_threads", json_integer(more_threads));
    if (count > allowed->children)
        json_object_set_new(json, "more_children", json_integer(count - allowed->children));
    return json;
}

json_t *portrait_json(const struct portrait *trainer, const struct portrait *children, int count)
{
    for (size_t i = 0;; i++) {
        json_t *json = json_within(&allowances[i], trainer, children, count);
        if (i + 1 == COUNT_OF(allowances) ||
            json_dumpb(json, NULL, 0, JSON_COMPACT) <= STACKS_MAX_JSON_BYTES)
            return json;
        json_decref(json);
    }
}
