#include "observe/page/lanes.h"

#include "base/text.h"

#include <stdint.h>
#include <stdlib.h>

enum {
    MAX_SEPARATE_LANES = 16
};

/* Lanes with no room for stints yet only count them. */
static void deal_stints(const struct page *page, struct lane *lanes)
{
    for (size_t i = 0; i < json_array_size(page->generations); i++) {
        const json_t *generation = json_array_get(page->generations, i);
        const json_t *parts = json_object_get(generation, "parts");
        const json_t *failure = json_object_get(generation, "failure");
        int blamed = json_is_null(failure) ? INT32_MIN : json_get_int(failure, "node_rank");
        for (size_t j = 0; j < json_array_size(parts); j++) {
            const json_t *part = json_array_get(parts, j);
            struct lane *lane = &lanes[json_get_int(part, "launcher")];
            if (lane->stints)
                lane->stints[lane->count] =
                    (struct stint){i, part, json_get_int(part, "node_rank") == blamed};
            lane->count++;
        }
    }
}

static int compare_lanes(const void *left, const void *right)
{
    const struct lane *a = left, *b = right;
    double order = (a->count == 0) - (b->count == 0);
    if (a->count && b->count)
        order =
            a->stints->generation != b->stints->generation
                ? (double)a->stints->generation - (double)b->stints->generation
                : number_in(a->stints->part, "node_rank") - number_in(b->stints->part, "node_rank");
    if (order == 0)
        order = number_in(a->launcher, "start") - number_in(b->launcher, "start");
    return (order > 0) - (order < 0);
}

static bool is_remarkable(const struct lane *lane)
{
    for (size_t i = 0; i < lane->count; i++)
        if (lane->stints[i].is_to_blame || is_set(lane->stints[i].part, "lost"))
            return true;
    return is_set(lane->launcher, "set_aside");
}

static bool fared_alike(const struct lane *a, const struct lane *b)
{
    if (a->count != b->count ||
        !text_equal(json_get_text(a->launcher, "outcome"), json_get_text(b->launcher, "outcome")))
        return false;
    for (size_t i = 0; i < a->count; i++)
        if (a->stints[i].generation != b->stints[i].generation)
            return false;
    return !is_remarkable(a) && !is_remarkable(b);
}

static void merge_lanes(struct lanes *lanes)
{
    size_t kept = 0;
    for (size_t i = 0; i < lanes->count; i++) {
        size_t like = is_remarkable(&lanes->items[i]) ? kept : 0;
        while (like < kept && !fared_alike(&lanes->items[like], &lanes->items[i]))
            like++;
        if (like < kept)
            lanes->items[like].others++;
        else
            lanes->items[kept++] = lanes->items[i];
    }
    lanes->count = kept;
}

struct lanes lanes_lay_out(const struct page *page)
{
    struct lanes lanes = {.count = json_array_size(page->launchers)};
    lanes.items = arena_alloc(page->arena, lanes.count, sizeof *lanes.items);
    deal_stints(page, lanes.items);
    for (size_t i = 0; i < lanes.count; i++)
        lanes.items[i] = (struct lane){
            json_array_get(page->launchers, i),
            arena_alloc(page->arena, lanes.items[i].count + 1, sizeof(struct stint)),
        };
    deal_stints(page, lanes.items);
    qsort(lanes.items, lanes.count, sizeof *lanes.items, compare_lanes);
    if (lanes.count > MAX_SEPARATE_LANES)
        merge_lanes(&lanes);
    for (size_t i = 0; i < lanes.count; i++)
        lanes.stints += lanes.items[i].count;
    return lanes;
}

/* Whether a generation ran without it, and did not end for its sake. */
static bool was_spare(const struct page *page, const struct lane *lane)
{
    size_t first = lane->stints->generation;
    if (first == 0)
        return false;
    const json_t *before = json_array_get(page->generations, first - 1);
    return number_in(lane->launcher, "start") < number_in(before, "stopped") &&
           number_in(before, "nodes") >=
               number_in(json_array_get(page->generations, first), "nodes");
}

const char *lane_story(const struct page *page, const struct lane *lane)
{
    if (lane->others)
        return arena_printf(page->arena, "and %zu more like it", lane->others);
    if (lane->count == 0)
        return is_set(lane->launcher, "set_aside") ? "set aside" : "never ran";
    int first = json_get_int(lane->stints->part, "node_rank");
    int last = json_get_int(lane->stints[lane->count - 1].part, "node_rank");
    return arena_printf(page->arena, "%snode %d%s%s", was_spare(page, lane) ? "spare, then " : "",
                        first, last != first ? arena_printf(page->arena, ", later %d", last) : "",
                        is_set(lane->launcher, "set_aside")                  ? ", set aside"
                        : is_set(lane->stints[lane->count - 1].part, "lost") ? ", lost"
                                                                             : "");
}
