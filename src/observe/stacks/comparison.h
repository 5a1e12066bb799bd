/* Groups the ranks of a job by their stacks, and finds the one that holds the others up. No I/O.
 *
 * Ranks with equal stacks form a group, as in LLNL's STAT. Groups are sorted by their kind and then
 * by size, so that the most suspect one comes first. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "job/roles.h"
#include "observe/stacks/frames.h"

/* From the most suspect to the least. */
enum stack_kind {
    STACK_STUCK,       /* stopped or uninterruptible */
    STACK_CHILD_STUCK, /* outside a collective, with such a child */
    STACK_OUTSIDE,     /* of any collective */
    STACK_BUSY_SERVER,
    STACK_UNKNOWN, /* the stack could not be read */
    STACK_GONE,
    STACK_WAITING, /* in a collective */
    STACK_IDLE_SERVER,
};

struct rank_group {
    const json_t *first; /* the dump of the lowest rank, which represents the group */
    uint64_t key;        /* a hash of what its ranks have in common */
    struct stack stack;
    const char *collective;
    enum stack_kind kind;
    enum role role;
    int first_rank;
    int *indices; /* within the role, ascending */
    int count;
};

struct rank_groups {
    struct rank_group *items;
    int count;
};

/* `ranks` is an array of results of stacks_dump_worker(), with "rank" and "host" added. */
struct rank_groups rank_groups_build(struct arena *arena, const json_t *ranks,
                                     const struct role_counts *roles);

/* Such as " is in `load_batch` at data.py:88". `with_caller` adds the line that called a
 * collective. */
void rank_group_format_state(struct buffer *text, const struct rank_group *group, bool with_caller);

/* One thread's stack in a process's dump. Its names are borrowed, and are not sanitised. */
struct stack stack_from_json(struct arena *arena, const json_t *process, size_t thread);

struct stack_comparison {
    const json_t *odd;      /* the rank most likely to hold the others up; NULL if there is none */
    bool is_clear;          /* false if nothing sets it apart, as when all wait at one line */
    const char *summary;    /* one line */
    struct strlist excerpt; /* at most 6 lines: the odd rank's most relevant frames */
    const char *details;    /* every group's whole stack, the odd rank's first, for a person */
    json_t *groups;         /* for --json; the caller frees it */
};

/* Nothing in `ranks` is trusted. No text in the result has a control character, except for the
 * newlines in `details`. */
struct stack_comparison stacks_compare(struct arena *arena, const json_t *ranks,
                                       const struct role_counts *roles);
