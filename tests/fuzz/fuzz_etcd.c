/* What etcd may answer, and what may be stored in it or in a coordinator's file. */
#include "fuzzing.h"

#include "rendezvous/etcd/leader_lease.h"
#include "rendezvous/fencing_record.h"

static json_t *found(const char *value)
{
    return json_pack("{s{s[{so ss}]}}", "response_range", "kvs", "value", etcd_bytes(value),
                     "mod_revision", "5");
}

static void read_reply(json_t *reply)
{
    struct leader_lease lease = {.leader_key = "holder", .record_key = "record", .identity = 1};
    for (int dead = 0; dead <= 5; dead += 5) {
        struct campaign_result result = {0};
        leader_lease_read(
            &lease, reply,
            (struct campaign_request){.port = 1, .knows_generation = true, .dead_revision = dead},
            &result);
        const struct last_generation *record = &result.predecessor.record;
        require(record->nodes >= 1 && record->nodes <= MAX_NODES &&
                record->host_rank < record->nodes);
    }
    json_decref(reply);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    const char *value = arena_printf(&arena, "{\"version\":1,%s}", text);
    read_reply(json_loads(text, 0, NULL));
    read_reply(json_pack("{s[oo]}", "responses", found(value), found(value)));
    json_t *record = json_loads(value, 0, NULL);
    struct lease_holders holders;
    if (fencing_record_parse(&arena, record, &holders))
        require(holders.count <= MAX_NODES && holders.node_timeout >= 0);
    json_decref(record);
    arena_free(&arena);
    return 0;
}
