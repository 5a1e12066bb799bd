#include "observe/stacks/groups.h"

#include "base/text.h"
#include "observe/roles_json.h"

#include <limits.h>
#include <stdlib.h>

enum {
    MAX_FRAMES = 256,
};

struct member {
    const json_t *json;
    uint64_t key; /* equal within a group */
    int rank;
    struct role_rank part;
    enum standing standing;
};

static int count_from(const json_t *object, const char *key)
{
    json_int_t number = json_integer_value(json_object_get(object, key));
    return number > 0 && number < INT_MAX ? (int)number : 0;
}

struct stack stack_from_json(struct arena *arena, const json_t *process, size_t thread)
{
    const json_t *frames =
        json_object_get(json_array_get(json_object_get(process, "threads"), thread), "frames");
    size_t count = json_array_size(frames) < MAX_FRAMES ? json_array_size(frames) : MAX_FRAMES;
    struct stack stack = {arena_alloc(arena, count, sizeof *stack.frames), (int)count};
    for (size_t i = 0; i < count; i++) {
        const json_t *frame = json_array_get(frames, i);
        stack.frames[i] = (struct frame){
            .function = json_get_text(frame, "function"),
            .file = json_get_text(frame, "file"),
            .line = count_from(frame, "line"),
            .omitted = count_from(frame, "omitted"),
        };
    }
    return stack;
}

bool process_json_is(const json_t *process, const char *state)
{
    return text_equal(json_get_text(process, "state"), state);
}

bool process_json_is_stuck(const json_t *process)
{
    return process_json_is(process, "stopped") || process_json_is(process, "uninterruptible");
}

const json_t *process_json_stuck_child(const json_t *process)
{
    const json_t *children = json_object_get(process, "children");
    for (size_t i = 0; i < json_array_size(children); i++)
        if (process_json_is_stuck(json_array_get(children, i)))
            return json_array_get(children, i);
    return NULL;
}

static enum standing standing_of(const json_t *json, enum role role, struct stack stack)
{
    if (process_json_is_stuck(json))
        return STANDING_STUCK;
    if (process_json_is(json, "gone"))
        return STANDING_GONE;
    bool waits = stack_collective(stack) != NULL;
    if (role == ROLE_SERVER || role == ROLE_COORDINATOR)
        return !waits && stack.count > 0 && process_json_is(json, "running") ? STANDING_BUSY_SERVER
                                                                             : STANDING_IDLE_SERVER;
    if (waits)
        return STANDING_WAITING;
    if (process_json_stuck_child(json))
        return STANDING_CHILD_STUCK;
    return stack.count > 0 ? STANDING_OUTSIDE : STANDING_UNKNOWN;
}

/* A busy loop is caught at any of its lines, or in any library that it calls. */
static bool is_moving(const struct member *member)
{
    return member->standing != STANDING_WAITING && process_json_is(member->json, "running") &&
           !json_is_true(json_object_get(member->json, "spins_in_place"));
}

/* Directories are left out, since they may differ from node to node. */
static uint64_t key_of(const struct member *member, struct stack stack)
{
    uint64_t key = hash_number(hash_number(HASH_START, member->standing), member->part.role);
    if (member->standing == STANDING_STUCK || stack.count == 0)
        key = hash_text(hash_text(key, json_get_text(member->json, "state")),
                        json_get_text(member->json, "problem"));
    if (process_json_is(member->json, "uninterruptible"))
        key = hash_text(key, json_get_text(member->json, "wait_channel"));
    int loop = is_moving(member) ? stack_own_frame(stack) : -1;
    for (int i = loop < 0 ? 0 : loop; i < stack.count; i++) {
        const struct frame *frame = &stack.frames[i];
        key = hash_text(hash_text(key, frame->function), frame_base_name(frame));
        key = hash_number(key, i == loop ? 0 : (uint64_t)frame->line);
    }
    return key;
}

static struct member read_member(const json_t *json, const struct role_counts *roles)
{
    struct arena arena = {0};
    struct stack stack = stack_from_json(&arena, json, 0);
    struct member member = {.json = json, .rank = count_from(json, "rank")};
    member.part = role_of_rank_or_trainer(roles, member.rank);
    member.standing = standing_of(json, member.part.role, stack);
    member.key = key_of(&member, stack);
    arena_free(&arena);
    return member;
}

static int by_key_and_rank(const void *left, const void *right)
{
    const struct member *a = left;
    const struct member *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static int by_suspicion(const void *left, const void *right)
{
    const struct rank_group *a = left;
    const struct rank_group *b = right;
    if (a->standing != b->standing)
        return (int)a->standing - (int)b->standing;
    return a->count != b->count ? a->count - b->count : a->first_rank - b->first_rank;
}

static struct rank_group begin_group(struct arena *arena, const struct member *first)
{
    struct stack stack = stack_from_json(arena, first->json, 0);
    return (struct rank_group){
        .first = first->json,
        .stack = stack,
        .collective = stack_collective(stack),
        .standing = first->standing,
        .role = first->part.role,
        .first_rank = first->rank,
    };
}

struct rank_groups rank_groups_form(struct arena *arena, const json_t *ranks,
                                    const struct role_counts *roles)
{
    size_t count = json_array_size(ranks);
    struct member *members = arena_alloc(arena, count, sizeof *members);
    for (size_t i = 0; i < count; i++)
        members[i] = read_member(json_array_get(ranks, i), roles);
    qsort(members, count, sizeof *members, by_key_and_rank);
    struct rank_groups groups = {.items = arena_alloc(arena, count, sizeof *groups.items)};
    int *indices = arena_alloc(arena, count, sizeof *indices);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || members[i].key != members[i - 1].key) {
            groups.items[groups.count] = begin_group(arena, &members[i]);
            groups.items[groups.count++].indices = &indices[i];
        }
        indices[i] = members[i].part.index;
        groups.items[groups.count - 1].count++;
    }
    qsort(groups.items, (size_t)groups.count, sizeof *groups.items, by_suspicion);
    return groups;
}
