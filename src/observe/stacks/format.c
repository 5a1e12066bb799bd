#include "observe/stacks/format.h"

#include "base/text.h"

#include <string.h>

enum {
    MAX_WORD = 80,
    MAX_PATH = 1024,
};

static void put_at_most(struct buffer *text, const char *untrusted, size_t most)
{
    const char *at = untrusted;
    while (*at && (size_t)(at - untrusted) < most) {
        size_t length = text_utf8_length(at);
        if (!utf8_is_printable(at))
            buffer_add(text, "?");
        else
            buffer_append(text, at, length);
        at += length ? length : 1;
    }
    if (*at)
        buffer_add(text, "...");
}

void put_harmless(struct buffer *text, const char *untrusted)
{
    put_at_most(text, untrusted, MAX_WORD);
}

void put_ranks(struct buffer *text, const struct rank_group *group, int most_ranges)
{
    const int *indices = group->indices;
    buffer_printf(text, "%s%s ", group->role == ROLE_TRAINER ? "rank" : role_name(group->role),
                  plural(group->count));
    int i = 0;
    for (int ranges = 0; i < group->count && ranges < most_ranges; ranges++) {
        int last = i;
        while (last + 1 < group->count && indices[last + 1] - indices[last] <= 1)
            last++;
        buffer_printf(text, "%s%d", i ? ", " : "", indices[i]);
        if (indices[last] > indices[i])
            buffer_printf(text, "%s%d", indices[last] - indices[i] > 1 ? "-" : ", ", indices[last]);
        i = last + 1;
    }
    if (i < group->count)
        buffer_printf(text, " and %d more", group->count - i);
}

static void put_function(struct buffer *text, const char *function)
{
    buffer_add(text, " in `");
    put_harmless(text, function);
    buffer_add(text, "`");
}

static void put_line(struct buffer *text, const struct frame *frame)
{
    buffer_add(text, " at ");
    put_harmless(text, frame_base_name(frame));
    if (frame->line > 0)
        buffer_printf(text, ":%d", frame->line);
}

static void put_stuck_state(struct buffer *text, const json_t *process, bool more_follows)
{
    if (process_json_is(process, "stopped")) {
        bool traced = json_is_true(json_object_get(process, "traced"));
        buffer_add(text, traced ? " stopped (by a debugger)" : " stopped (SIGSTOP)");
        return;
    }
    buffer_add(text, " uninterruptible");
    const char *channel = json_get_text(process, "wait_channel");
    if (*channel) {
        buffer_add(text, ", in the kernel's ");
        put_harmless(text, channel);
        buffer_add(text, more_follows ? "," : "");
    }
}

static void put_lack_of_stack(struct buffer *text, const json_t *process)
{
    buffer_add(text, process_json_is(process, "running")    ? " running"
                     : process_json_is(process, "sleeping") ? " sleeping"
                                                            : " in an unknown state");
    const char *problem = json_get_text(process, "problem");
    if (*problem) {
        buffer_add(text, " (no stack: ");
        put_harmless(text, problem);
        buffer_add(text, ")");
    }
}

static void put_whereabouts(struct buffer *text, const json_t *process, struct stack stack,
                            bool many)
{
    if (process_json_is(process, "gone")) {
        buffer_add(text, many ? " have ended" : " has ended");
        return;
    }
    buffer_add(text, many ? " are" : " is");
    int own = stack_own_frame(stack);
    if (process_json_is_stuck(process))
        put_stuck_state(text, process, own >= 0);
    else if (own < 0)
        put_lack_of_stack(text, process);
    if (own >= 0) {
        put_function(text, stack.frames[own].function);
        put_line(text, &stack.frames[own]);
    }
}

void put_doing(struct buffer *text, const struct rank_group *group, bool with_caller)
{
    bool many = group->count > 1;
    if (group->standing == STANDING_IDLE_SERVER) {
        buffer_add(text, many ? " are idle" : " is idle");
    } else if (group->standing == STANDING_WAITING) {
        buffer_add(text, many ? " wait" : " waits");
        put_function(text, group->collective);
        if (with_caller)
            put_line(text, &group->stack.frames[stack_own_frame(group->stack)]);
    } else {
        put_whereabouts(text, group->first, group->stack, many);
    }
}

void put_child(struct buffer *text, const json_t *child)
{
    struct arena arena = {0};
    struct stack stack = stack_from_json(&arena, child, 0);
    buffer_printf(text, "process %d", json_get_int(child, "pid"));
    if (stack.count == 0 && *json_get_text(child, "name")) {
        buffer_add(text, " (");
        put_harmless(text, json_get_text(child, "name"));
        buffer_add(text, ")");
    }
    /* Further out, a forked loader has the frames of its parent. */
    if (stack_as_loader(&stack) == LOADER_IDLE && !process_json_is_stuck(child))
        buffer_add(text, " is an idle data loader");
    else
        put_whereabouts(text, child, stack, false);
    arena_free(&arena);
}

void put_frame(struct buffer *text, const struct frame *frame)
{
    buffer_add(text, "File \"");
    put_at_most(text, frame->file, MAX_PATH);
    buffer_add(text, "\"");
    if (frame->line > 0)
        buffer_printf(text, ", line %d", frame->line);
    buffer_add(text, ", in ");
    put_harmless(text, frame->function);
}
