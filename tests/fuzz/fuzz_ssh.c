/* A list of hosts, which must read the same when it is written again; and what a login prints. */
#include "fuzzing.h"

#include "base/text.h"
#include "submit/ssh/protocol.h"

#include <string.h>

static void check_hosts(struct arena *arena, const char *text, size_t size)
{
    struct hosts hosts, again;
    struct error error;
    if (!hosts_parse(arena, "input", true, text, size, &hosts, &error))
        return;
    for (int i = 0; i < hosts.count; i++) {
        const char *entry = host_entry(arena, &hosts.items[i]);
        require(*entry != '-' && *hosts.items[i].name != '-');
        require(hosts_parse(arena, "entry", false, entry, strlen(entry), &again, &error));
        require(again.count == 1 && text_equal(host_entry(arena, again.items), entry));
    }
}

static void check_login(struct arena *arena, const char *bytes, size_t size)
{
    struct host_facts facts;
    struct packet_reader reader = {0};
    if (boot_parse_greeting(arena, bytes, size, &facts))
        boot_check_host(arena, &facts, "x86_64", 1);
    buffer_append(&reader.received, bytes, size);
    for (struct packet packet; packet_next(&reader, &packet);)
        json_decref(packet_json(packet));
    require(reader.received.length <= size);
    buffer_free(&reader.received);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    if (size > 0) {
        check_hosts(&arena, (const char *)data, size);
        check_login(&arena, (const char *)data, size);
    }
    arena_free(&arena);
    return 0;
}
