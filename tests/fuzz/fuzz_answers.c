/* What a job's nodes answer, through `longboat status` and `longboat logs`. The input chooses the
 * values, since chance would rarely spell the names. */
#include "fuzzing.h"

#include "base/log.h"

/* The commands are in no library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "cli/watch/asking.c"
#include "cli/watch/format.c"
#include "cli/watch/jobs.c"
#include "cli/watch/launchers.c"
#include "cli/watch/ranks.c"
#include "cli/watch/snapshot.c"
#include "cli/watch/snapshot_nodes.c"
#include "cli/watch/text_table.c"
#include "cli/watch/view.c"
#include "cli/watch/view_nodes.c"
/* NOLINTEND(bugprone-suspicious-include) */

static const uint8_t *input, *input_end;

static unsigned next_byte(void)
{
    return input < input_end ? *input++ : 0;
}

static json_t *any_value(void)
{
    static const char *const texts[] = {"a",       "b",        "running", "exited", "server",
                                        "\033[2J", "\xc2\x9b", "数 据",   "",       "YQpiCg=="};
    static const json_int_t wholes[] = {0,    1,       2,       4,         -1,
                                        5000, INT_MAX, INT_MIN, INT64_MAX, INT64_MIN};
    static const double reals[] = {0.5, -1e308, 1e308, 1e-308, 999.6};
    unsigned byte = next_byte(), choice = byte / 8;
    switch (byte % 8) {
    case 0:
    case 1:
    case 2:
        return json_integer(wholes[choice % COUNT_OF(wholes)]);
    case 3:
    case 4:
        return json_string(texts[choice % COUNT_OF(texts)]);
    case 5:
        return json_real(reals[choice % COUNT_OF(reals)]);
    default:
        return choice % 3 == 0 ? json_null() : choice % 3 == 1 ? json_true() : json_array();
    }
}

/* `names` are as snapshot_copy() takes them. With none it is an array. */
static json_t *any_item(const char *names)
{
    struct arena arena = {0};
    struct strlist list = strlist_split(&arena, names, ' ');
    json_t *item = list.count ? json_object() : json_array();
    for (int i = 0; i < list.count; i++)
        json_object_set_new(item, arena_strndup(&arena, list.items[i], strcspn(list.items[i], ":")),
                            any_value());
    for (int i = 0; list.count == 0 && i < 7; i++)
        json_array_append_new(item, any_value());
    arena_free(&arena);
    return item;
}

static json_t *any_items(const char *names)
{
    json_t *items = json_array();
    for (unsigned count = next_byte() % 4; count > 0; count--)
        json_array_append_new(items, any_item(names));
    return items;
}

static void fill_status(json_t *answer)
{
    json_t *ranks = any_items(RANK_MEMBERS);
    if (json_array_size(ranks) > 0)
        json_object_set_new(json_array_get(ranks, 0), "server", any_item(SERVER_MEMBERS));
    json_object_set_new(answer, "ranks", ranks);
    json_object_set_new(answer, "gpus", any_items(GPU_MEMBERS));
    json_object_set_new(answer, "late", any_items("rank seconds"));
}

json_t *control_client_query(const struct job_address *address, enum query_kind topic,
                             const json_t *question, bool alone, struct error *error)
{
    (void)address, (void)question, (void)alone, (void)error;
    json_t *answers = any_items(topic == QUERY_STATUS ? NODE_MEMBERS " script started generation"
                                                      : "oldest more");
    for (size_t i = 0; i < json_array_size(answers); i++) {
        json_t *answer = json_array_get(answers, i);
        json_object_set_new(answer, "name", json_string(next_byte() % 2 ? "a" : "b"));
        if (topic == QUERY_STATUS)
            fill_status(answer);
        else
            json_object_set_new(answer, json_object_get(question, "read") ? "parts" : "pieces",
                                any_items(""));
    }
    return json_pack("{so so}", "answers", answers, "missing",
                     topic == QUERY_STATUS ? any_item("") : json_array());
}

bool control_client_send_action(const struct job_address *address, enum control_action order,
                                struct error *error)
{
    (void)address, (void)order, (void)error;
    return true;
}

bool control_client_can_connect(const char *control)
{
    (void)control;
    return false;
}

static void show_status(struct job *job, const struct rank_choice *choice)
{
    struct error error;
    struct buffer text = {0};
    struct sample before = {job_query(job, QUERY_STATUS, NULL, &error), 1};
    struct sample now = {job_query(job, QUERY_STATUS, NULL, &error), 2};
    json_t *snapshot = snapshot_whole(job, before, now, NULL);
    view_job(&(struct view){job->arena, &text, (int)next_byte(), false, choice}, snapshot);
    require(json_object_get(snapshot, "state") && !strchr(buffer_text(&text), '\033') &&
            !strstr(buffer_text(&text), "\xc2\x9b"));
    json_decref(snapshot);
    json_decref(before.reply);
    json_decref(now.reply);
    buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct job job = {.arena = &arena, .name = "", .coordinator.token = "", .is_running = true};
    /* So that no file is looked for. */
    strlist_add(&arena, &job.sought, "a");
    strlist_add(&arena, &job.sought, "b");
    log_set_level(LOG_LEVEL_ERROR);
    input = data;
    input_end = size ? data + size : data;
    show_status(&job, &(struct rank_choice){0});
    arena_free(&arena);
    return 0;
}
