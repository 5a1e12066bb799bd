/* The tables of a job's nodes, ranks, servers and GPUs. */
#include "cli/watch/view.h"

#include "base/range.h"
#include "base/signals.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "cli/watch/text_table.h"

#include <math.h>

enum {
    MAX_ROWS = 16,
    /* Silence this long is worth a note. */
    QUIET_SECONDS = 60,
};

static const char *words_percent(struct arena *arena, double percent)
{
    return arena_printf(arena, "%.0f%%", fmin(percent, 1e8));
}

struct sum {
    double total;
    int count;
};

static void add_to(struct sum *sum, const json_t *object, const char *key)
{
    sum->total += json_number_value(json_object_get(object, key));
    sum->count += json_is_number(json_object_get(object, key));
}

static bool is_on(const json_t *rank, const json_t *node)
{
    const json_t *number = json_object_get(node, "node_rank");
    return json_is_integer(number) && json_equal(json_object_get(rank, "node_rank"), number);
}

static void add_use_of_node(const struct view *view, struct text_table *table, const json_t *node,
                            const json_t *ranks)
{
    struct arena *arena = view->arena;
    struct strlist own = {0};
    struct sum cpu = {0}, memory = {0}, busy = {0};
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        if (!is_on(rank, node))
            continue;
        strlist_add(arena, &own, cell_whole(view, rank, "rank"));
        add_to(&cpu, rank, "cpu_percent");
        add_to(&memory, rank, "memory_bytes");
    }
    add_to(&memory, node, "standby_memory_bytes");
    const json_t *gpus = json_object_get(node, "gpus");
    for (size_t i = 0; i < json_array_size(gpus); i++)
        add_to(&busy, json_array_get(gpus, i), "busy_percent");
    text_table_add(table, "%s", ranges_tidy(arena, strlist_join(arena, &own, ",")));
    text_table_add(table, "%s", cpu.count ? words_percent(arena, cpu.total) : "");
    text_table_add(table, "%s", memory.count ? format_bytes(arena, memory.total) : "");
    text_table_add(table, "%s", busy.count ? words_percent(arena, busy.total / busy.count) : "");
}

static const char *note_on_node(const struct view *view, const json_t *node)
{
    const char *why = words_member(view->arena, node, "why");
    int ready = json_get_int(node, "standbys_ready");
    if (*why || ready == 0)
        return why;
    return arena_printf(view->arena, "%d standby%s ready", ready, plural(ready));
}

void view_nodes(const struct view *view, const json_t *snapshot)
{
    const json_t *nodes = json_object_get(snapshot, "nodes");
    struct text_table table =
        text_table_new(view->arena, ">NODE|HOST|>PID|STATE|RANKS|>CPU|>MEMORY|>GPU|NOTE");
    for (size_t i = 0; i < json_array_size(nodes); i++) {
        const json_t *node = json_array_get(nodes, i);
        const char *number = cell_whole(view, node, "node_rank");
        const char *state = words_member(view->arena, node, "state");
        text_table_add(&table, "%s", *number ? number : "-");
        text_table_add(&table, "%s", words_member(view->arena, node, "host"));
        text_table_add(&table, "%s", cell_whole(view, node, "pid"));
        text_table_add(&table, "%s", text_equal(state, "set_aside") ? "set aside" : state);
        add_use_of_node(view, &table, node, json_object_get(snapshot, "ranks"));
        text_table_add(&table, "%s", note_on_node(view, node));
    }
    text_table_write(&table, view->out, view->width);
}

static const char *state_of_rank(const struct view *view, const json_t *rank)
{
    const char *state = words_member(view->arena, rank, "state");
    if (!text_equal(state, "exited"))
        return state;
    if (json_get_int(rank, "signal") > 0)
        return arena_printf(view->arena, "died of %s", signal_name(json_get_int(rank, "signal")));
    return arena_printf(view->arena, "exited %s", cell_whole(view, rank, "exit_code"));
}

static const char *section_of_rank(const struct view *view, const json_t *rank)
{
    const char *name = words_member(view->arena, rank, "section");
    const char *limit = cell_in(view, rank, "section_timeout", format_duration);
    if (!*name)
        return "";
    return arena_printf(view->arena, "%s, %s%s%s", name,
                        cell_in(view, rank, "section_age", format_duration), *limit ? " of " : "",
                        limit);
}

static const char *note_on_rank(const struct view *view, const json_t *rank)
{
    const char *late = cell_in(view, rank, "late_seconds", format_duration);
    if (*late)
        return arena_printf(view->arena, "late by %s", late);
    if (json_number_value(json_object_get(rank, "heartbeat_age")) < QUIET_SECONDS ||
        text_equal(json_get_text(rank, "state"), "exited"))
        return "";
    return arena_printf(view->arena, "no step for %s",
                        cell_in(view, rank, "heartbeat_age", format_duration));
}

/* The state that most are in, if most are in one. */
static const char *usual_state(const struct view *view, const json_t *ranks)
{
    const char *usual = "";
    for (size_t i = 0, lead = 0; i < json_array_size(ranks); i++) {
        const char *state = state_of_rank(view, json_array_get(ranks, i));
        usual = lead == 0 ? state : usual;
        lead = text_equal(state, usual) ? lead + 1 : lead - 1;
    }
    return usual;
}

static void add_rank(const struct view *view, struct text_table *table, const json_t *rank,
                     bool with_node)
{
    const char *role = words_member(view->arena, rank, "role");
    bool is_helper = *role && !text_equal(role, "trainer");
    text_table_add(table, "%s", cell_whole(view, rank, "rank"));
    text_table_add(table, "%s%s%s", is_helper ? role : "", is_helper ? " " : "",
                   is_helper ? cell_whole(view, rank, "index") : "");
    text_table_add(table, "%s", with_node ? cell_whole(view, rank, "node_rank") : "");
    text_table_add(table, "%s", cell_whole(view, rank, "pid"));
    text_table_add(table, "%s", state_of_rank(view, rank));
    text_table_add(table, "%s", cell_in(view, rank, "cpu_percent", words_percent));
    text_table_add(table, "%s", cell_in(view, rank, "memory_bytes", format_bytes));
    text_table_add(table, "%s", cell_whole(view, rank, "step"));
    text_table_add(table, "%s", cell_in(view, rank, "steps_per_second", format_si));
    text_table_add(table, "%s", section_of_rank(view, rank));
    text_table_add(table, "%s", words_member(view->arena, rank, "standby"));
    text_table_add(table, "%s", note_on_rank(view, rank));
}

static void write_servers(const struct view *view, const json_t *ranks)
{
    struct text_table table = text_table_new(
        view->arena, ">SERVER|>ROWS|>SIZE|>KEYS PULLED/S|>KEYS PUSHED/S|>LAST SAVE|>FAILED SAVES");
    const char *save_error = "";
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i), *server = json_object_get(rank, "server");
        if (!json_is_object(server) || !rank_choice_has(view->ranks, json_get_int(rank, "rank")))
            continue;
        text_table_add(&table, "%s", cell_whole(view, rank, "index"));
        text_table_add(&table, "%s", cell_whole(view, server, "rows"));
        text_table_add(&table, "%s", cell_in(view, server, "bytes", format_bytes));
        text_table_add(&table, "%s", cell_in(view, server, "pulled_keys_per_second", format_si));
        text_table_add(&table, "%s", cell_in(view, server, "pushed_keys_per_second", format_si));
        const char *age = cell_in(view, server, "last_save_age", format_duration);
        text_table_add(&table, "%s%s", age, *age ? " ago" : "");
        text_table_add(
            &table, "%s",
            json_get_int(server, "failed_saves") ? cell_whole(view, server, "failed_saves") : "");
        if (!*save_error)
            save_error = words_member(view->arena, server, "save_error");
    }
    text_table_write(&table, view->out, view->width);
    if (*save_error)
        view_say(view, "The latest periodic save failed: %s", save_error);
}

void view_ranks(const struct view *view, const json_t *snapshot)
{
    const json_t *ranks = json_object_get(snapshot, "ranks");
    size_t count = json_array_size(ranks), shown = 0;
    bool is_cut = count > MAX_ROWS && !view->is_complete && !view->ranks->text;
    const char *usual = usual_state(view, ranks);
    struct text_table table = text_table_new(
        view->arena,
        ">RANK|ROLE|>NODE|>PID|STATE|>CPU|>MEMORY|>STEP|>STEPS/S|SECTION|STANDBY|NOTE");
    for (size_t i = 0; i < count && !(is_cut && shown == MAX_ROWS); i++) {
        const json_t *rank = json_array_get(ranks, i);
        bool stands_out =
            !text_equal(state_of_rank(view, rank), usual) || *note_on_rank(view, rank);
        if (!rank_choice_has(view->ranks, json_get_int(rank, "rank")) ||
            (is_cut && i > 0 && !stands_out))
            continue;
        add_rank(view, &table, rank, json_array_size(json_object_get(snapshot, "nodes")) > 1);
        shown++;
    }
    text_table_write(&table, view->out, view->width);
    if (is_cut)
        view_say(view, "%zu more ranks%s%s%s; --rank LIST or --all shows them.", count - shown,
                 shown < MAX_ROWS ? " (" : "", shown < MAX_ROWS ? usual : "",
                 shown < MAX_ROWS ? ")" : "");
    write_servers(view, ranks);
}

/* Too many are left to the nodes' table, which has each node's mean. */
void view_gpus(const struct view *view, const json_t *snapshot)
{
    const json_t *nodes = json_object_get(snapshot, "nodes");
    struct text_table table = text_table_new(view->arena, ">GPU|>NODE|>BUSY|>MEMORY|>OF|NAME");
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(nodes); i++) {
        const json_t *node = json_array_get(nodes, i), *gpus = json_object_get(node, "gpus");
        const char *number = cell_whole(view, node, "node_rank");
        for (size_t j = 0; j < json_array_size(gpus); j++, count++) {
            const json_t *gpu = json_array_get(gpus, j);
            text_table_add(&table, "%s", cell_whole(view, gpu, "index"));
            text_table_add(&table, "%s", json_array_size(nodes) == 1 ? "" : *number ? number : "-");
            text_table_add(&table, "%s", cell_in(view, gpu, "busy_percent", words_percent));
            text_table_add(&table, "%s", cell_in(view, gpu, "memory_used_bytes", format_bytes));
            text_table_add(&table, "%s", cell_in(view, gpu, "memory_total_bytes", format_bytes));
            text_table_add(&table, "%s", words_member(view->arena, gpu, "name"));
        }
    }
    if (count <= MAX_ROWS || view->is_complete)
        text_table_write(&table, view->out, view->width);
}
