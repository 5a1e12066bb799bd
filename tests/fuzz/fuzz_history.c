/* Launchers' events, through to the page and the metrics. Valid JSON is too rare by chance, so the
 * bytes also choose events and their fields, of any type. */
#include "fuzzing.h"

#include "observe/history.h"
#include "observe/metrics/exposition.h"
#include "observe/page/page.h"

#include <string.h>

static const char *const names[] = {
    "job_started",    "attempt_started",    "worker_started_warm", "worker_started_cold",
    "worker_exited",  "server_restarted",   "workers_signalled",   "attempt_ended",
    "attempt_failed", "membership_changed", "restart_requested",   "node_set_aside",
    "rank_late",      "job_ended",          "hang_warning",        "progress_resumed",
    "sections_timed", "attempt_progressed", "heartbeats_missed",   "state_restored",
    "state_progress", "state_saved",        "state_save_failed",
};
static const char *const keys[] = {
    "name",
    "host",
    "script",
    "job_id",
    "dialect",
    "log_dir",
    "nodes",
    "node_rank",
    "attempt",
    "first_rank",
    "pids",
    "ranks",
    "logs",
    "log_offsets",
    "rank",
    "why",
    "what",
    "text",
    "step",
    "first_output",
    "last_output",
    "first_heartbeat",
    "last_heartbeat",
    "seconds",
    "cause",
    "hang",
    "checkpoint",
    "lost_from",
    "lost_to",
    "status",
    "outcome",
    "error",
    "restarts",
    "store_port",
    "sections",
    "open",
    "dir",
    "source",
    "last_step",
    "memory_step",
    "disk_step",
};
static const char *const values[] = {
    "0",
    "1",
    "2",
    "-1",
    "40.5",
    "1e300",
    "99999999999",
    "9223372036854775807",
    "null",
    "true",
    "\"<x>\\\"\\n\"",
    "\"succeeded\"",
    "\"signalled\"",
    "\"running\"",
    "[0,1]",
    "[{\"name\":\"<x>\",\"rank\":0,\"seconds\":2,\"has_timeout\":true}]",
    "[[\"<x>\",5]]",
    "{\"reason\":\"hung\",\"seconds\":9,\"summary\":\"<x>\",\"in_startup\":true}",
    "{\"reason\":\"<x>\",\"host\":\"<x>\",\"exception\":\"<x>\",\"lines\":[\"<x>\",1]}",
};

enum {
    LAUNCHERS = 3
};

static void read_into(struct launcher_record *record, const char *text, size_t length)
{
    launcher_record_parse(record, text, length, "input", &(struct error){0});
}

/* An event takes 3 bytes, and each of its fields 2 more. */
static void make_events(struct launcher_record **records, const uint8_t *at, const uint8_t *end)
{
    while (end - at >= 3) {
        struct buffer line = {0};
        struct launcher_record *record = records[at[0] % LAUNCHERS];
        buffer_printf(&line, "{\"version\":1,\"time\":%d,\"event\":\"%s\"", at[1] * at[1] * at[1],
                      names[at[2] % COUNT_OF(names)]);
        int fields = at[0] >> 5;
        for (at += 3; fields-- > 0 && end - at >= 2; at += 2)
            buffer_printf(&line, ",\"%s\":%s", keys[at[0] % COUNT_OF(keys)],
                          values[at[1] % COUNT_OF(values)]);
        buffer_add(&line, "}\n");
        read_into(record, line.data, line.length);
        buffer_free(&line);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct launcher_record *records[LAUNCHERS];
    for (int i = 0; i < LAUNCHERS; i++)
        records[i] = launcher_record_new(&arena);
    read_into(records[0], (const char *)data, size);
    make_events(records, data, data + size);
    records[1]->is_running = size % 2;
    launcher_records_share_job(records[0], records[1]);

    struct buffer text = {0};
    const struct job_history *history = history_build(&arena, records, LAUNCHERS, 1e6);
    if (history)
        page_write(&text, history);
    require(!strstr(buffer_text(&text), "<x>"));
    require(!strstr(buffer_text(&text), "nan%") || memmem(data, size, "nan%", 4));
    metrics_write(&text, &(struct node_status){0}, history);
    buffer_free(&text);
    arena_free(&arena);
    return 0;
}
