#include "observe/stacks/comparison.h"

#include "base/text.h"
#include "observe/stacks/format.h"

#include <limits.h>

enum {
    GROUPS_IN_SUMMARY = 4,
    RANGES_IN_SUMMARY = 8,
    EXCERPT_LINES = 6,
    EXCERPT_LOADER_LINES = 2,
};

static bool is_clear(struct rank_groups groups)
{
    const struct rank_group *odd = &groups.items[0];
    int rivals = 0;
    for (int i = 1; i < groups.count && groups.items[i].standing != STANDING_IDLE_SERVER; i++) {
        if (groups.items[i].standing != odd->standing || groups.items[i].count > odd->count)
            return true;
        rivals++;
    }
    /* With no one to compare it with, a rank is the cause unless it waits for another. */
    return rivals == 0 && odd->count == 1 && odd->standing < STANDING_WAITING;
}

/* The child that a rank probably waits for, or NULL. */
static const json_t *find_awaited(struct arena *arena, const struct rank_group *group, int *busy)
{
    const json_t *found = group->collective ? NULL : process_json_stuck_child(group->first);
    const json_t *children = json_object_get(group->first, "children");
    *busy = 0;
    if (found || !stack_awaits_loader(group->stack))
        return found;
    for (size_t i = 0; i < json_array_size(children); i++) {
        struct stack stack = stack_from_json(arena, json_array_get(children, i), 0);
        if (stack_as_loader(&stack) == LOADER_BUSY && (*busy)++ == 0)
            found = json_array_get(children, i);
    }
    return found;
}

static void put_awaited(struct buffer *text, struct arena *arena, const struct rank_group *group)
{
    int busy;
    const json_t *child = find_awaited(arena, group, &busy);
    bool awaits_loader = stack_awaits_loader(group->stack);
    if (awaits_loader)
        buffer_printf(text, ", waiting for %s data loader", group->count > 1 ? "their" : "its");
    if (!child)
        return;
    buffer_add(text, awaits_loader ? ", whose " : ", and ");
    put_child(text, child);
    if (busy > 1)
        buffer_printf(text, " (%d are busy)", busy);
}

/* Whether the name of its collective does not tell a group from the others in the summary. */
static bool has_namesake(struct rank_groups groups, int of)
{
    for (int i = 0; i < groups.count && i < GROUPS_IN_SUMMARY; i++)
        if (i != of && groups.items[i].standing == STANDING_WAITING &&
            groups.items[of].collective &&
            text_equal(groups.items[i].collective, groups.items[of].collective))
            return true;
    return false;
}

static const char *summarize(struct arena *arena, struct rank_groups groups)
{
    struct buffer text = {0};
    int elsewhere = 0;
    for (int i = 0; i < groups.count; i++) {
        const struct rank_group *group = &groups.items[i];
        if (i > 0 && group->standing == STANDING_IDLE_SERVER)
            break;
        /* The last group, which is usually the crowd that waits, always has its place. */
        bool is_last = i + 1 == groups.count || group[1].standing == STANDING_IDLE_SERVER;
        if (i >= GROUPS_IN_SUMMARY - 1 && !is_last) {
            elsewhere += group->count;
            continue;
        }
        buffer_add(&text, i ? "; " : "");
        put_ranks(&text, group, RANGES_IN_SUMMARY);
        put_doing(&text, group, i == 0 || has_namesake(groups, i));
        if (i == 0)
            put_awaited(&text, arena, group);
    }
    if (elsewhere > 0)
        buffer_printf(&text, "; %d more %s elsewhere", elsewhere, elsewhere > 1 ? "are" : "is");
    return buffer_finish(&text, arena);
}

static void add_frame(struct arena *arena, struct strlist *lines, const struct frame *frame)
{
    struct buffer line = {0};
    put_frame(&line, frame);
    strlist_add(arena, lines, buffer_finish(&line, arena));
}

/* Up to `room` lines: the user's innermost frame with its callers, and the innermost of all. */
static void add_telling_frames(struct arena *arena, struct strlist *lines, struct stack stack,
                               int room)
{
    int own = stack_own_frame(stack);
    if (own < 0)
        return;
    int outermost = own + room - 1 - (own > 0);
    for (int i = outermost < stack.count ? outermost : stack.count - 1; i >= own; i--)
        add_frame(arena, lines, &stack.frames[i]);
    if (own > 0)
        add_frame(arena, lines, &stack.frames[0]);
}

static struct strlist make_excerpt(struct arena *arena, const struct rank_group *odd)
{
    struct strlist lines = {0};
    const json_t *child = find_awaited(arena, odd, &(int){0});
    struct stack task = stack_from_json(arena, child, 0);
    stack_as_loader(&task);
    add_telling_frames(arena, &lines, odd->stack,
                       EXCERPT_LINES - (task.count > 0 ? 1 + EXCERPT_LOADER_LINES : 0));
    if (task.count > 0)
        strlist_add(arena, &lines,
                    arena_printf(arena, "and in its process %d:", json_get_int(child, "pid")));
    add_telling_frames(arena, &lines, task, EXCERPT_LOADER_LINES);
    return lines;
}

/* The innermost frame last, as in a traceback. */
static void put_stack(struct buffer *text, struct stack stack, const char *indent)
{
    for (int i = stack.count - 1; i >= 0; i--) {
        int omitted = stack.frames[i].omitted;
        if (omitted > 0)
            buffer_printf(text, "%s... %d more frame%s\n", indent, omitted, plural(omitted));
        buffer_add(text, indent);
        put_frame(text, &stack.frames[i]);
        buffer_add(text, "\n");
    }
}

static void put_other_threads(struct buffer *text, struct arena *arena, const json_t *rank)
{
    const json_t *threads = json_object_get(rank, "threads");
    int idle = 0;
    for (size_t i = 1; i < json_array_size(threads); i++) {
        struct stack stack = stack_from_json(arena, rank, i);
        int id = json_get_int(json_array_get(threads, i), "id");
        bool is_idle = stack_is_idle_helper(stack);
        idle += is_idle;
        if (stack.count == 0 || is_idle)
            continue;
        if (id > 0)
            buffer_printf(text, "  thread %d:\n", id);
        else
            buffer_add(text, "  another thread:\n");
        put_stack(text, stack, "    ");
    }
    if (idle > 0)
        buffer_printf(text, "  idle threads of libraries: %d\n", idle);
    if (json_get_int(rank, "more_threads") > 0)
        buffer_printf(text, "  threads not shown: %d\n", json_get_int(rank, "more_threads"));
}

static void put_children(struct buffer *text, struct arena *arena, const json_t *rank)
{
    const json_t *children = json_object_get(rank, "children");
    for (size_t i = 0; i < json_array_size(children); i++) {
        const json_t *child = json_array_get(children, i);
        buffer_add(text, "  ");
        put_child(text, child);
        buffer_add(text, "\n");
        struct stack stack = stack_from_json(arena, child, 0);
        if (stack_as_loader(&stack) != LOADER_IDLE)
            put_stack(text, stack, "    ");
    }
    if (json_get_int(rank, "more_children") > 0)
        buffer_printf(text, "  processes not shown: %d\n", json_get_int(rank, "more_children"));
}

static void put_group(struct buffer *text, const struct rank_group *group)
{
    put_ranks(text, group, INT_MAX);
    put_doing(text, group, true);
    buffer_printf(text, "\n  %s, process %d",
                  group->count > 1 ? "the first of them" : "main thread",
                  json_get_int(group->first, "pid"));
    if (*json_get_text(group->first, "host")) {
        buffer_add(text, " on ");
        put_harmless(text, json_get_text(group->first, "host"));
    }
    buffer_add(text, group->stack.count > 0 ? ":\n" : "\n");
    put_stack(text, group->stack, "    ");
    struct arena arena = {0};
    put_other_threads(text, &arena, group->first);
    put_children(text, &arena, group->first);
    arena_free(&arena);
}

static json_t *group_json(const struct rank_group *group)
{
    json_t *ranks = json_array();
    for (int i = 0; i < group->count; i++)
        json_array_append_new(ranks, json_integer((json_int_t)group->first_rank +
                                                  group->indices[i] - group->indices[0]));
    struct buffer text = {0};
    put_ranks(&text, group, RANGES_IN_SUMMARY);
    put_doing(&text, group, true);
    json_t *json = json_pack("{s:o, s:o, s:o, s:o}", "ranks", ranks, "summary",
                             json_text(buffer_text(&text)), "collective",
                             json_text(group->collective), "first", json_deep_copy(group->first));
    buffer_free(&text);
    return json;
}

struct stack_comparison stacks_compare(struct arena *arena, const json_t *ranks,
                                       const struct role_counts *roles)
{
    struct rank_groups groups = rank_groups_form(arena, ranks, roles);
    if (groups.count == 0)
        return (struct stack_comparison){
            .summary = "no rank's stack is known", .details = "", .groups = json_array()};
    json_t *list = json_array();
    struct buffer details = {0};
    for (int i = 0; i < groups.count; i++) {
        buffer_add(&details, i ? "\n" : "");
        put_group(&details, &groups.items[i]);
        json_array_append_new(list, group_json(&groups.items[i]));
    }
    return (struct stack_comparison){
        .odd = groups.items[0].first,
        .is_clear = is_clear(groups),
        .summary = summarize(arena, groups),
        .excerpt = make_excerpt(arena, &groups.items[0]),
        .details = buffer_finish(&details, arena),
        .groups = list,
    };
}
