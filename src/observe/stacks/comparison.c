#include "observe/stacks/comparison.h"

#include "base/array.h"
#include "base/text.h"
#include "observe/roles_json.h"

#include <limits.h>
#include <stdlib.h>

enum {
    MAX_FRAMES = 256,
    MAX_NAME_BYTES = 80,
    MAX_PATH_BYTES = 1024,
    GROUPS_IN_SUMMARY = 4,
    RANGES_IN_SUMMARY = 8,
    EXCERPT_LINES = 6,
    EXCERPT_LOADER_LINES = 2,
};

/* ---- Grouping ---- */

static int get_count(const json_t *object, const char *key)
{
    json_int_t number = json_integer_value(json_object_get(object, key));
    return number > 0 && number < INT_MAX ? (int)number : 0;
}

struct stack stack_from_json(struct arena *arena, const json_t *process, size_t thread)
{
    const json_t *frames =
        json_object_get(json_array_get(json_object_get(process, "threads"), thread), "frames");
    size_t count = json_array_size(frames) < MAX_FRAMES ? json_array_size(frames) : MAX_FRAMES;
    struct stack stack = {.frames = arena_alloc(arena, count, sizeof *stack.frames),
                          .count = (int)count};
    for (size_t i = 0; i < count; i++) {
        const json_t *frame = json_array_get(frames, i);
        stack.frames[i] = (struct stack_frame){
            .function = json_get_text(frame, "function"),
            .file = json_get_text(frame, "file"),
            .line = get_count(frame, "line"),
            .omitted = get_count(frame, "omitted"),
        };
    }
    return stack;
}

static bool process_json_is(const json_t *process, const char *state)
{
    return text_equal(json_get_text(process, "state"), state);
}

static bool process_json_is_stuck(const json_t *process)
{
    return process_json_is(process, "stopped") || process_json_is(process, "uninterruptible");
}

static const json_t *process_json_stuck_child(const json_t *process)
{
    const json_t *children = json_object_get(process, "children");
    for (size_t i = 0; i < json_array_size(children); i++)
        if (process_json_is_stuck(json_array_get(children, i)))
            return json_array_get(children, i);
    return NULL;
}

static enum stack_kind classify(const json_t *json, enum role role, struct stack stack)
{
    if (process_json_is_stuck(json))
        return STACK_STUCK;
    if (process_json_is(json, "gone"))
        return STACK_GONE;
    bool waits = stack_collective(stack) != NULL;
    if (role == ROLE_SERVER || role == ROLE_COORDINATOR)
        return !waits && stack.count > 0 && process_json_is(json, "running") ? STACK_BUSY_SERVER
                                                                             : STACK_IDLE_SERVER;
    if (waits)
        return STACK_WAITING;
    if (process_json_stuck_child(json))
        return STACK_CHILD_STUCK;
    return stack.count > 0 ? STACK_OUTSIDE : STACK_UNKNOWN;
}

/* A busy loop is caught at any of its lines, or in any library that it calls. */
static bool is_moving(const struct rank_group *entry)
{
    return entry->kind != STACK_WAITING && process_json_is(entry->first, "running") &&
           !json_is_true(json_object_get(entry->first, "spins_in_place"));
}

/* Directories are left out, since they may differ from node to node. */
static uint64_t group_key(const struct rank_group *entry, struct stack stack)
{
    uint64_t key = hash_number(hash_number(0, entry->kind), entry->role);
    if (entry->kind == STACK_STUCK || stack.count == 0)
        key = hash_text(hash_text(key, json_get_text(entry->first, "state")),
                        json_get_text(entry->first, "problem"));
    if (process_json_is(entry->first, "uninterruptible"))
        key = hash_text(key, json_get_text(entry->first, "wait_channel"));
    int loop = is_moving(entry) ? stack_own_frame(stack) : -1;
    for (int i = loop < 0 ? 0 : loop; i < stack.count; i++) {
        const struct stack_frame *frame = &stack.frames[i];
        key = hash_text(hash_text(key, frame->function), frame_base_name(frame));
        key = hash_number(key, i == loop ? 0 : (uint64_t)frame->line);
    }
    return key;
}

/* A group of one rank, whose stack and indices are not set yet. */
static struct rank_group read_rank(const json_t *json, const struct role_counts *roles)
{
    struct arena arena = {0};
    struct stack stack = stack_from_json(&arena, json, 0);
    struct rank_group entry = {.first = json, .first_rank = get_count(json, "rank")};
    entry.role = role_of_rank_or_trainer(roles, entry.first_rank).role;
    entry.collective = stack_collective(stack);
    entry.kind = classify(json, entry.role, stack);
    entry.key = group_key(&entry, stack);
    arena_free(&arena);
    return entry;
}

static int by_key_and_rank(const void *left, const void *right)
{
    const struct rank_group *a = left, *b = right;
    return a->key != b->key ? COMPARE(a->key, b->key) : a->first_rank - b->first_rank;
}

static int by_suspicion(const void *left, const void *right)
{
    const struct rank_group *a = left, *b = right;
    if (a->kind != b->kind)
        return (int)a->kind - (int)b->kind;
    return a->count != b->count ? a->count - b->count : a->first_rank - b->first_rank;
}

struct rank_groups rank_groups_build(struct arena *arena, const json_t *ranks,
                                     const struct role_counts *roles)
{
    size_t count = json_array_size(ranks);
    struct rank_group *entries = arena_alloc(arena, count, sizeof *entries);
    for (size_t i = 0; i < count; i++)
        entries[i] = read_rank(json_array_get(ranks, i), roles);
    qsort(entries, count, sizeof *entries, by_key_and_rank);
    struct rank_groups groups = {.items = arena_alloc(arena, count, sizeof *groups.items)};
    int *indices = arena_alloc(arena, count, sizeof *indices);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || entries[i].key != entries[i - 1].key) {
            entries[i].stack = stack_from_json(arena, entries[i].first, 0);
            entries[i].indices = &indices[i];
            groups.items[groups.count++] = entries[i];
        }
        indices[i] = role_of_rank_or_trainer(roles, entries[i].first_rank).index;
        groups.items[groups.count - 1].count++;
    }
    qsort(groups.items, (size_t)groups.count, sizeof *groups.items, by_suspicion);
    return groups;
}

/* ---- Formatting ---- */

/* What came from outside is cut short, and loses its control characters. */
static const char *sanitize(struct arena *arena, const char *untrusted, size_t max_bytes)
{
    struct buffer text = {0};
    const char *at = untrusted;
    while (*at && (size_t)(at - untrusted) < max_bytes) {
        size_t length = text_utf8_length(at);
        if (!utf8_is_printable(at))
            buffer_add(&text, "?");
        else
            buffer_append(&text, at, length);
        at += length ? length : 1;
    }
    buffer_add(&text, *at ? "..." : "");
    return buffer_finish(&text, arena);
}

/* Appends the sanitised name between the other two, or nothing if it is empty. */
static void append_name(struct buffer *text, const char *before, const char *name,
                        const char *after)
{
    struct arena arena = {0};
    if (*name)
        buffer_printf(text, "%s%s%s", before, sanitize(&arena, name, MAX_NAME_BYTES), after);
    arena_free(&arena);
}

/* Such as "ranks 0-4, 6, 7". After `max_ranges`, the rest are only counted. */
static void append_ranks(struct buffer *text, const struct rank_group *group, int max_ranges)
{
    const int *indices = group->indices;
    buffer_printf(text, "%s%s ", group->role == ROLE_TRAINER ? "rank" : role_name(group->role),
                  plural(group->count));
    int i = 0;
    for (int ranges = 0; i < group->count && ranges < max_ranges; ranges++) {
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

static void append_location(struct buffer *text, const struct stack_frame *frame)
{
    append_name(text, " at ", frame_base_name(frame), "");
    if (frame->line > 0)
        buffer_printf(text, ":%d", frame->line);
}

static void append_process_state(struct buffer *text, const json_t *process, struct stack stack,
                                 bool is_plural)
{
    if (process_json_is(process, "gone")) {
        buffer_add(text, is_plural ? " have ended" : " has ended");
        return;
    }
    buffer_add(text, is_plural ? " are" : " is");
    int own = stack_own_frame(stack);
    if (process_json_is(process, "stopped")) {
        bool traced = json_is_true(json_object_get(process, "traced"));
        buffer_add(text, traced ? " stopped (by a debugger)" : " stopped (SIGSTOP)");
    } else if (process_json_is(process, "uninterruptible")) {
        buffer_add(text, " uninterruptible");
        append_name(text, ", in the kernel's ", json_get_text(process, "wait_channel"),
                    own >= 0 ? "," : "");
    } else if (own < 0) {
        buffer_add(text, process_json_is(process, "running")    ? " running"
                         : process_json_is(process, "sleeping") ? " sleeping"
                                                                : " in an unknown state");
        append_name(text, " (no stack: ", json_get_text(process, "problem"), ")");
    }
    if (own >= 0) {
        append_name(text, " in `", stack.frames[own].function, "`");
        append_location(text, &stack.frames[own]);
    }
}

void rank_group_format_state(struct buffer *text, const struct rank_group *group, bool with_caller)
{
    bool is_plural = group->count > 1;
    if (group->kind == STACK_IDLE_SERVER) {
        buffer_add(text, is_plural ? " are idle" : " is idle");
    } else if (group->kind == STACK_WAITING) {
        buffer_add(text, is_plural ? " wait" : " waits");
        append_name(text, " in `", group->collective, "`");
        if (with_caller)
            append_location(text, &group->stack.frames[stack_own_frame(group->stack)]);
    } else {
        append_process_state(text, group->first, group->stack, is_plural);
    }
}

static void append_child(struct buffer *text, const json_t *child)
{
    struct arena arena = {0};
    struct stack stack = stack_from_json(&arena, child, 0);
    buffer_printf(text, "process %d", json_get_int(child, "pid"));
    if (stack.count == 0)
        append_name(text, " (", json_get_text(child, "name"), ")");
    /* Further out, a forked loader has the frames of its parent. */
    if (stack_trim_to_loader_task(&stack) == LOADER_IDLE && !process_json_is_stuck(child))
        buffer_add(text, " is an idle data loader");
    else
        append_process_state(text, child, stack, false);
    arena_free(&arena);
}

static const char *format_frame(struct arena *arena, const struct stack_frame *frame)
{
    return arena_printf(arena, "File \"%s\"%s, in %s", sanitize(arena, frame->file, MAX_PATH_BYTES),
                        frame->line > 0 ? arena_printf(arena, ", line %d", frame->line) : "",
                        sanitize(arena, frame->function, MAX_NAME_BYTES));
}

/* ---- The comparison ---- */

static bool is_clear(struct rank_groups groups)
{
    const struct rank_group *odd = &groups.items[0];
    int equals = 0;
    for (int i = 1; i < groups.count && groups.items[i].kind != STACK_IDLE_SERVER; i++) {
        if (groups.items[i].kind != odd->kind || groups.items[i].count > odd->count)
            return true;
        equals++;
    }
    /* With no one to compare it with, a rank is the cause unless it waits for another. */
    return equals == 0 && odd->count == 1 && odd->kind < STACK_WAITING;
}

/* The child that a rank probably waits for, or NULL. */
static const json_t *find_awaited_child(struct arena *arena, const struct rank_group *group,
                                        int *busy)
{
    const json_t *found = group->collective ? NULL : process_json_stuck_child(group->first);
    const json_t *children = json_object_get(group->first, "children");
    *busy = 0;
    if (found || !stack_awaits_loader(group->stack))
        return found;
    for (size_t i = 0; i < json_array_size(children); i++) {
        struct stack stack = stack_from_json(arena, json_array_get(children, i), 0);
        if (stack_trim_to_loader_task(&stack) == LOADER_BUSY && (*busy)++ == 0)
            found = json_array_get(children, i);
    }
    return found;
}

static void append_awaited_child(struct buffer *text, struct arena *arena,
                                 const struct rank_group *group)
{
    int busy;
    const json_t *child = find_awaited_child(arena, group, &busy);
    bool awaits_loader = stack_awaits_loader(group->stack);
    if (awaits_loader)
        buffer_printf(text, ", waiting for %s data loader", group->count > 1 ? "their" : "its");
    if (!child)
        return;
    buffer_add(text, awaits_loader ? ", whose " : ", and ");
    append_child(text, child);
    if (busy > 1)
        buffer_printf(text, " (%d are busy)", busy);
}

/* Whether the name of its collective does not tell a group from the others in the summary. */
static bool shares_collective_name(struct rank_groups groups, int of)
{
    for (int i = 0; i < groups.count && i < GROUPS_IN_SUMMARY; i++)
        if (i != of && groups.items[i].kind == STACK_WAITING && groups.items[of].collective &&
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
        if (i > 0 && group->kind == STACK_IDLE_SERVER)
            break;
        /* The last group, which is usually the crowd that waits, is always named. */
        bool is_last = i + 1 == groups.count || group[1].kind == STACK_IDLE_SERVER;
        if (i >= GROUPS_IN_SUMMARY - 1 && !is_last) {
            elsewhere += group->count;
            continue;
        }
        buffer_add(&text, i ? "; " : "");
        append_ranks(&text, group, RANGES_IN_SUMMARY);
        rank_group_format_state(&text, group, i == 0 || shares_collective_name(groups, i));
        if (i == 0)
            append_awaited_child(&text, arena, group);
    }
    if (elsewhere > 0)
        buffer_printf(&text, "; %d more %s elsewhere", elsewhere, elsewhere > 1 ? "are" : "is");
    return buffer_finish(&text, arena);
}

/* Up to `room` lines: the user's innermost frame with its callers, and the innermost of all. */
static void add_relevant_frames(struct arena *arena, struct strlist *lines, struct stack stack,
                                int room)
{
    int own = stack_own_frame(stack);
    if (own < 0)
        return;
    int outermost = own + room - 1 - (own > 0);
    for (int i = outermost < stack.count ? outermost : stack.count - 1; i >= own; i--)
        strlist_add(arena, lines, format_frame(arena, &stack.frames[i]));
    if (own > 0)
        strlist_add(arena, lines, format_frame(arena, &stack.frames[0]));
}

static struct strlist make_excerpt(struct arena *arena, const struct rank_group *odd)
{
    struct strlist lines = {0};
    const json_t *child = find_awaited_child(arena, odd, &(int){0});
    struct stack task = stack_from_json(arena, child, 0);
    stack_trim_to_loader_task(&task);
    add_relevant_frames(arena, &lines, odd->stack,
                        EXCERPT_LINES - (task.count > 0 ? 1 + EXCERPT_LOADER_LINES : 0));
    if (task.count > 0)
        strlist_add(arena, &lines,
                    arena_printf(arena, "and in its process %d:", json_get_int(child, "pid")));
    add_relevant_frames(arena, &lines, task, EXCERPT_LOADER_LINES);
    return lines;
}

/* The innermost frame last, as in a traceback. */
static void append_stack(struct buffer *text, struct arena *arena, struct stack stack)
{
    for (int i = stack.count - 1; i >= 0; i--) {
        int omitted = stack.frames[i].omitted;
        if (omitted > 0)
            buffer_printf(text, "    ... %d more frame%s\n", omitted, plural(omitted));
        buffer_printf(text, "    %s\n", format_frame(arena, &stack.frames[i]));
    }
}

static void append_other_threads(struct buffer *text, struct arena *arena, const json_t *rank)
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
        append_stack(text, arena, stack);
    }
    if (idle > 0)
        buffer_printf(text, "  idle threads of libraries: %d\n", idle);
    if (json_get_int(rank, "more_threads") > 0)
        buffer_printf(text, "  threads not shown: %d\n", json_get_int(rank, "more_threads"));
}

static void append_children(struct buffer *text, struct arena *arena, const json_t *rank)
{
    const json_t *children = json_object_get(rank, "children");
    for (size_t i = 0; i < json_array_size(children); i++) {
        const json_t *child = json_array_get(children, i);
        buffer_add(text, "  ");
        append_child(text, child);
        buffer_add(text, "\n");
        struct stack stack = stack_from_json(arena, child, 0);
        if (stack_trim_to_loader_task(&stack) != LOADER_IDLE)
            append_stack(text, arena, stack);
    }
    if (json_get_int(rank, "more_children") > 0)
        buffer_printf(text, "  processes not shown: %d\n", json_get_int(rank, "more_children"));
}

static void append_group(struct buffer *text, const struct rank_group *group)
{
    append_ranks(text, group, INT_MAX);
    rank_group_format_state(text, group, true);
    buffer_printf(text, "\n  %s, process %d",
                  group->count > 1 ? "the first of them" : "main thread",
                  json_get_int(group->first, "pid"));
    append_name(text, " on ", json_get_text(group->first, "host"), "");
    buffer_add(text, group->stack.count > 0 ? ":\n" : "\n");
    struct arena arena = {0};
    append_stack(text, &arena, group->stack);
    append_other_threads(text, &arena, group->first);
    append_children(text, &arena, group->first);
    arena_free(&arena);
}

static json_t *group_to_json(const struct rank_group *group)
{
    json_t *ranks = json_array();
    for (int i = 0; i < group->count; i++)
        json_array_append_new(ranks, json_integer((json_int_t)group->first_rank +
                                                  group->indices[i] - group->indices[0]));
    struct buffer text = {0};
    append_ranks(&text, group, RANGES_IN_SUMMARY);
    rank_group_format_state(&text, group, true);
    json_t *json = json_pack("{s:o, s:o, s:o, s:o}", "ranks", ranks, "summary",
                             json_text(buffer_text(&text)), "collective",
                             json_text(group->collective), "first", json_deep_copy(group->first));
    buffer_free(&text);
    return json;
}

struct stack_comparison stacks_compare(struct arena *arena, const json_t *ranks,
                                       const struct role_counts *roles)
{
    struct rank_groups groups = rank_groups_build(arena, ranks, roles);
    if (groups.count == 0)
        return (struct stack_comparison){
            .summary = "no rank's stack is known", .details = "", .groups = json_array()};
    json_t *list = json_array();
    struct buffer details = {0};
    for (int i = 0; i < groups.count; i++) {
        buffer_add(&details, i ? "\n" : "");
        append_group(&details, &groups.items[i]);
        json_array_append_new(list, group_to_json(&groups.items[i]));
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
