/* What workers and servers leave for the launcher, and what other nodes tell of theirs. */
#include "fuzzing.h"

#include "base/heartbeat_reader.h"
#include "observe/server_report.h"
#include "observe/straggler.h"

#include <string.h>

#define NOW (INT64_MAX / 2)

/* With good checks, or the fuzzer would get no further than those. */
static json_t *describe_file(const uint8_t *data, size_t size)
{
    struct heartbeat_file file = {0};
    if (size)
        memcpy(&file, data, size < sizeof file ? size : sizeof file);
    file.magic = HEARTBEAT_FILE_MAGIC;
    file.version = HEARTBEAT_FILE_VERSION;
    file.latest.check = heartbeat_checksum(&file.latest);
    for (int i = 0; i < HEARTBEATS_KEPT; i++) {
        file.arrivals.beats[i].check = heartbeat_checksum(&file.arrivals.beats[i]);
        file.marks.beats[i].check = heartbeat_checksum(&file.marks.beats[i]);
    }
    struct heartbeat_summary beats;
    if (!heartbeats_interpret(&file, NOW, &beats))
        return json_null();
    require(beats.first_at <= beats.last_at && beats.steps_per_second >= 0);
    return heartbeats_to_json_at(&beats, NOW / 1000000);
}

static void look(struct straggler_detector *lateness, json_t *ranks)
{
    const struct straggler *late;
    int count = straggler_detector_update(lateness, ranks, &late);
    for (int i = 0; i < count; i++)
        require(late[i].text && (i == 0 || late[i - 1].rank < late[i].rank));
    json_decref(ranks);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    struct straggler_detector *lateness = straggler_detector_new();
    for (size_t skipped = 0; skipped <= size && skipped < 8 * sizeof(struct heartbeat);
         skipped += sizeof(struct heartbeat))
        look(lateness,
             json_pack("[{si so} {si so}]", "rank", 0, "beats", describe_file(data, size), "rank",
                       1, "beats", describe_file(data + skipped, size - skipped)));
    look(lateness, json_loads(text, 0, NULL));
    straggler_detector_free(lateness);
    struct server_report report = {0};
    json_t *message = json_loads(text, 0, NULL);
    server_report_update(&report, message, 1);
    json_decref(message);
    server_report_status(&report, &arena, (millis)size * 100);
    server_report_free(&report);
    arena_free(&arena);
    return 0;
}
