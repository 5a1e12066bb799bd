#include "submit/ssh/protocol.h"

#include "base/text.h"

#include <ctype.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#define GREETING "longboat-greets:"
#define GLIBC "glibc 2."

enum {
    GREETING_FIELDS = 4,
    PACKET_HEADER_BYTES = 1 + sizeof(uint32_t),
    MAX_PACKET_BYTES = 16 << 20,
};

/* The braces make the shell read all of it before it runs any, so that what follows on its input is
 * left for `read` and `head`. It writes nothing to disk until it is told to. */
static const char script[] =
    "case $lb_root in /*) ;; *) lb_root=$HOME/$lb_root ;; esac\n"
    "lb_copy=$lb_root/" RELEASES_DIR "/$lb_release lb_has=yes lb_made=no\n"
    "[ -x \"$lb_copy/" RELEASE_PROGRAM "\" ] || lb_has=no\n"
    "echo \"" GREETING "$(uname -s):$(uname -m):$(getconf GNU_LIBC_VERSION 2>/dev/null):$lb_has\"\n"
    "read -r lb_node lb_size || exit\n"
    "if [ \"$lb_size\" != " BOOT_GO " ]; then\n"
    "  [ -d \"$lb_root\" ] || lb_made=yes\n"
    "  lb_copy=$lb_copy.$lb_id.$lb_node\n"
    "  lb_program=$lb_copy/" RELEASE_PROGRAM "\n"
    "  trap '' PIPE\n"
    "  if ! { (umask 077 && mkdir -p \"$lb_copy/" RELEASE_BIN
    "\") && head -c \"$lb_size\" >\"$lb_program\" &&\n"
    "    [ $(wc -c <\"$lb_program\") = \"$lb_size\" ] && chmod 700 \"$lb_program\" &&\n"
    "    \"$lb_program\" --version >/dev/null; }; then\n"
    "    rm -rf \"$lb_copy\"\n"
    "    rmdir \"$lb_root/" RELEASES_DIR "\" 2>/dev/null\n"
    "    [ $lb_made = no ] || rmdir \"$lb_root\" 2>/dev/null\n"
    "    exit 125\n"
    "  fi\n"
    "  trap - PIPE\n"
    "fi\n"
    "exec \"$lb_copy/" RELEASE_PROGRAM
    "\" ssh-host \"$lb_root\" \"$lb_release\" \"$lb_id\" $lb_node $lb_timeout $lb_made\n";

const char *boot_script(struct arena *arena, const struct ssh_config *config)
{
    return arena_printf(
        arena, "{\nlb_root=%s lb_release=%s lb_id=%s lb_timeout=%lld\n%s}\n",
        text_shell_quote(arena, config->root), text_shell_quote(arena, config->release),
        text_shell_quote(arena, config->id), (long long)config->link_timeout, script);
}

bool boot_parse_greeting(struct arena *arena, const char *bytes, size_t length,
                         struct host_facts *facts)
{
    const char *start = length ? memmem(bytes, length, GREETING, strlen(GREETING)) : NULL;
    const char *end = start ? memchr(start, '\n', length - (size_t)(start - bytes)) : NULL;
    if (!end)
        return false;
    start += strlen(GREETING);
    char *rest = arena_strndup(arena, start, (size_t)(end - start));
    const char *fields[GREETING_FIELDS];
    for (int i = 0; i < GREETING_FIELDS; i++)
        fields[i] = rest ? text_trim(strsep(&rest, ":")) : "";
    *facts = (struct host_facts){.system = fields[0],
                                 .machine = fields[1],
                                 .libc = fields[2],
                                 .has_release = text_equal(fields[3], "yes")};
    return true;
}

const char *boot_check_host(struct arena *arena, const struct host_facts *facts,
                            const char *machine, int glibc)
{
    if (!text_equal(facts->system, "Linux") || !text_equal(facts->machine, machine))
        return arena_printf(arena,
                            "it is %.40s on %.40s, and this Longboat is for Linux on %s; submit "
                            "from a machine of its kind",
                            facts->system, facts->machine, machine);
    bool has_glibc = text_starts(facts->libc, GLIBC);
    if (!glibc || (has_glibc && strtol(facts->libc + strlen(GLIBC), NULL, 10) >= glibc))
        return NULL;
    return arena_printf(arena,
                        "it has %.40s, and this Longboat needs " GLIBC
                        "%d; submit with one that was built on a system like it",
                        has_glibc ? facts->libc : "no glibc", glibc);
}

void packet_send(struct pipe_writer *out, enum packet_kind kind, const void *data, size_t length)
{
    pipe_writer_write(out, &(char){(char)kind}, 1);
    pipe_writer_write(out, &(uint32_t){htole32((uint32_t)length)}, sizeof(uint32_t));
    pipe_writer_write(out, data, length);
}

void packet_send_json(struct pipe_writer *out, enum packet_kind kind, json_t *json)
{
    struct arena arena = {0};
    const char *text = json_finish(json, &arena);
    packet_send(out, kind, text, strlen(text));
    arena_free(&arena);
}

json_t *packet_json(struct packet packet)
{
    json_t *json = json_loadb(packet.data, packet.length, 0, NULL);
    return json ? json : json_object();
}

bool packet_next(struct packet_reader *reader, struct packet *packet)
{
    for (size_t left; (left = reader->received.length - reader->taken) >= PACKET_HEADER_BYTES;) {
        const char *start = reader->received.data + reader->taken;
        uint32_t size;
        memcpy(&size, start + 1, sizeof size);
        size = le32toh(size);
        reader->is_damaged = !isalpha((unsigned char)*start) || size > MAX_PACKET_BYTES;
        if (reader->is_damaged || size > left - PACKET_HEADER_BYTES)
            break;
        reader->taken += PACKET_HEADER_BYTES + size;
        *packet = (struct packet){.kind = (enum packet_kind)start[0],
                                  .data = start + PACKET_HEADER_BYTES,
                                  .length = size};
        if (packet->kind != PACKET_HEARTBEAT)
            return true;
    }
    if (reader->taken > 0)
        buffer_consume(&reader->received, reader->taken);
    reader->taken = 0;
    return false;
}

json_t *launcher_status_to_json(struct launcher_status launcher)
{
    return json_pack("{si si sb}", "kind", (int)launcher.state, "status", launcher.status,
                     "cancelled", launcher.was_cancelled);
}

struct launcher_status launcher_status_from_json(const json_t *json)
{
    int state = json_get_int(json, "kind");
    if (!json_object_get(json, "kind") || state < LAUNCHER_RUNNING || state >= LAUNCHER_LOST)
        return (struct launcher_status){LAUNCHER_LOST, STATUS_INTERNAL};
    return (struct launcher_status){(enum launcher_phase)state, json_get_int(json, "status"),
                                    json_is_true(json_object_get(json, "cancelled"))};
}
