/* What a job's nodes answer to QUERY_STATUS, through to the text, the JSON and the metrics. The
 * input chooses the values of a well-formed reply, since chance would rarely spell its keys. */
#include "fuzzing.h"

#include "observe/metrics/exposition.h"

/* The commands are in no library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "cli/watch/format.c"
#include "cli/watch/job_status.c"
#include "cli/watch/ranks.c"
#include "cli/watch/status_view.c"
/* NOLINTEND(bugprone-suspicious-include) */

static const uint8_t *input, *input_end;

/* The job is one that was named by its address, and has no files here. */
const struct launcher *job_primary_launcher(const struct job *job)
{
    (void)job;
    return NULL;
}

struct launcher *launchers_find(const struct launchers *list, const char *name)
{
    (void)list;
    (void)name;
    return NULL;
}

static unsigned next_byte(void)
{
    return input < input_end ? *input++ : 0;
}

static json_t *any_value(void)
{
    static const char *const texts[] = {"a",       "b",        "running", "exited", "server",
                                        "\033[2J", "\xc2\x9b", "数 据",   ""};
    static const json_int_t integers[] = {0,    1,       2,       4,         -1,
                                          5000, INT_MAX, INT_MIN, INT64_MAX, INT64_MIN};
    static const double reals[] = {0.5, -1e308, 1e308, 1e-308, 999.6};
    unsigned byte = next_byte(), choice = byte / 8;
    if (byte % 8 <= 2)
        return json_integer(integers[choice % COUNT_OF(integers)]);
    if (byte % 8 <= 4)
        return json_string(texts[choice % COUNT_OF(texts)]);
    if (byte % 8 == 5)
        return json_real(reals[choice % COUNT_OF(reals)]);
    json_t *const others[] = {json_null(), json_true(), json_false()};
    return choice % 4 == 3 ? json_array() : others[choice % 4];
}

/* A value of the shape of `model`, with up to three items in each list. */
static json_t *any_like(json_t *model) /* NOLINT(misc-no-recursion): as deep as the model */
{
    if (json_is_array(model)) {
        json_t *array = json_array();
        for (unsigned count = next_byte() % 4; count > 0; count--)
            json_array_append_new(array, any_like(json_array_get(model, 0)));
        return array;
    }
    if (!json_is_object(model) || next_byte() == UINT8_MAX)
        return any_value();
    json_t *object = json_object();
    for (void *at = json_object_iter(model); at; at = json_object_iter_next(model, at))
        json_object_set_new(object, json_object_iter_key(at), any_like(json_object_iter_value(at)));
    return object;
}

static const struct status_reply *any_reply(struct arena *arena)
{
    struct node_status node = {.ranks = &(struct rank_status){.server = &(struct server_status){0}},
                               .rank_count = 1,
                               .gpus = &(struct gpu_sample){0},
                               .gpu_count = 1,
                               .training_state = {.dir = ""},
                               .stragglers = &(struct straggler){0},
                               .straggler_count = 1};
    json_t *model = json_pack("{s[o] s[n]}", "answers", node_status_to_json(&node), "missing");
    json_t *json = any_like(model);
    const struct status_reply *reply = status_reply_from_json(arena, json);
    json_decref(json);
    json_decref(model);
    return reply;
}

static void check_text(struct arena *arena, const struct job_status *status)
{
    struct buffer text = {0};
    status_view_job(&(struct status_view){.arena = arena,
                                          .out = &text,
                                          .width = (int)next_byte(),
                                          .ranks = &(struct rank_choice){0}},
                    status);
    require(!strchr(buffer_text(&text), '\033') && !strstr(buffer_text(&text), "\xc2\x9b"));
    buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct job job = {.arena = &arena, .name = "", .is_running = true};
    input = data;
    input_end = size ? data + size : data;
    struct status_sample before = {.reply = any_reply(&arena), .at = 1};
    struct status_sample now = {.reply = any_reply(&arena), .at = 2};
    struct job_status status = job_status_build(&arena, &job, &before, &now, NULL);
    check_text(&arena, &status);

    /* As the status of a submitted job comes back: intact, and then with any values. */
    json_t *json = job_status_to_json(&status), *damaged = any_like(json);
    struct job_status copy = job_status_from_json(&arena, json);
    json_t *again = job_status_to_json(&copy);
    require(json_equal(json, again));
    copy = job_status_from_json(&arena, damaged);
    check_text(&arena, &copy);

    struct buffer metrics = {0};
    if (now.reply->node_count > 0)
        metrics_write(&metrics, &now.reply->nodes[0], NULL);
    buffer_free(&metrics);
    json_decref(json);
    json_decref(damaged);
    json_decref(again);
    arena_free(&arena);
    return 0;
}
