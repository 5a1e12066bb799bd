/* What a job's nodes respond to `longboat logs`. The input chooses the values, since chance would
 * rarely spell the names. */
#include "fuzzing.h"

/* The commands are in no library. NOLINTBEGIN(bugprone-suspicious-include) */
#include "cli/watch/format.c"
#include "cli/watch/log_reader.c"
#include "cli/watch/ranks.c"
/* NOLINTEND(bugprone-suspicious-include) */

static const uint8_t *input, *input_end;

static unsigned next_byte(void)
{
    return input < input_end ? *input++ : 0;
}

/* Mostly of the wanted type, which is 'i', 's' or 'b'. */
static json_t *any_value(char type)
{
    static const char *const texts[] = {"a", "b", "\033[2J", "", "YQpiCg=="};
    static const json_int_t numbers[] = {0,    1,       2,       4,         -1,
                                         5000, INT_MAX, INT_MIN, INT64_MAX, INT64_MIN};
    unsigned byte = next_byte();
    if (byte >= 250)
        return byte % 2 ? json_null() : json_real(0.5);
    if (type == 's')
        return json_string(texts[byte % COUNT_OF(texts)]);
    return type == 'b' ? json_boolean(byte % 2) : json_integer(numbers[byte % COUNT_OF(numbers)]);
}

static json_t *any_rows(const char *types)
{
    json_t *rows = json_array();
    for (unsigned count = next_byte() % 4; count > 0; count--) {
        json_t *row = json_array();
        for (const char *type = types; *type; type++)
            json_array_append_new(row, any_value(*type));
        json_array_append_new(rows, row);
    }
    return rows;
}

json_t *job_query(struct job *job, enum query_kind kind, const json_t *params, struct error *error)
{
    (void)job, (void)kind, (void)error;
    bool is_read = json_object_get(params, "read") != NULL;
    json_t *responses = json_array();
    for (unsigned count = next_byte() % 4; count > 0; count--) {
        json_t *response = json_object();
        json_object_set_new(response, "name", any_value('s'));
        json_object_set_new(response, "oldest", any_value('i'));
        json_object_set_new(response, "more", any_value('b'));
        json_object_set_new(response, is_read ? "data" : "logs",
                            any_rows(is_read ? "iis" : "iiisiibbi"));
        json_array_append_new(responses, response);
    }
    return json_pack("{so}", "answers", responses);
}

/* The job has no launcher whose files are here, so these are never called. */

void launcher_refresh(struct launcher *launcher)
{
    (void)launcher;
    abort();
}

bool control_client_can_connect(const char *control)
{
    (void)control;
    abort();
}

struct recorded_logs recorded_logs_find(struct arena *arena, const struct launchers *launchers)
{
    (void)arena, (void)launchers;
    abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct job job = {.arena = &arena, .name = "", .is_running = true};
    struct rank_choice all_ranks = {0};
    struct log_reader reader;
    struct error error;
    log_set_level(LOG_LEVEL_ERROR);
    input = data;
    input_end = size ? data + size : data;
    log_reader_init(&reader, &job, &all_ranks, true);
    log_reader_update(&reader, &error);
    log_reader_seek_last_lines(&reader, (int)next_byte() % 4);
    for (int i = 0; i < reader.open_count; i++)
        require(reader.open[i]->position >= 0 &&
                reader.open[i]->position <= reader.open[i]->range.size);
    log_reader_free(&reader);
    arena_free(&arena);
    return 0;
}
