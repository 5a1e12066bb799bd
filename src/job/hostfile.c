#include "job/hostfile.h"

#include "base/address.h"
#include "base/buffer.h"
#include "base/json.h"
#include "base/net/ip.h"
#include "base/text.h"
#include "job/spec.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define BLANKS " \t\v\f"
#define NO_BREAK_SPACE "\xc2\xa0"

enum {
    MAX_HOSTFILE_BYTES = 16 << 20,
    MAX_NAME_LENGTH = 253,
    SLOTS_UNSET = -1,
};

struct hostfile_reader {
    struct arena *arena;
    struct host *hosts; /* with room for MAX_NODES, or for every entry */
    int count;
    json_t *indexes; /* of those, by their labels in lower case */
};

static bool is_name(const char *text, const char *punctuation)
{
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr(punctuation, *at))
            return false;
    return *text && *text != '-' && strlen(text) <= MAX_NAME_LENGTH;
}

static bool is_one_of(const char *key, const char *const *names)
{
    while (*names && strcasecmp(key, *names) != 0)
        names++;
    return *names;
}

static bool read_slots(const char *text, struct host *host, struct error *error)
{
    if (!text_to_int(text, 0, MAX_WORKERS, &host->slots))
        return fail_invalid(
            error, "expected a number of slots up to %d, not '%.60s'; a port is given as port=N",
            MAX_WORKERS, text);
    return true;
}

static bool read_user(const char *text, struct host *host, struct error *error)
{
    host->user = text;
    if (!is_name(text, "._-@\\"))
        return fail_invalid(error, "'%.60s' cannot be a user's name", text);
    return true;
}

/* Cuts ":SLOTS" and brackets off. An IPv6 address with no brackets has no slots. */
static const char *cut_slots(char **name)
{
    char *close = **name == '[' ? strchr(*name, ']') : NULL;
    if (close && (!close[1] || close[1] == ':')) {
        *close = '\0';
        ++*name;
        return close[1] ? close + 2 : NULL;
    }
    char *colon = strchr(*name, ':');
    if (!colon || strchr(colon + 1, ':'))
        return NULL;
    *colon = '\0';
    return colon + 1;
}

static bool read_destination(char *word, struct host *host, struct error *error)
{
    char *at = strrchr(word, '@'), *name = at ? at + 1 : word;
    if (at)
        *at = '\0';
    bool has_brackets = *name == '[';
    const char *slots = cut_slots(&name);
    host->name = name;
    /* Skipping a heading would put the hosts of all groups, and their variables, into the job. */
    if (has_brackets && !ip_is_numeric(name))
        return fail_invalid(error,
                            "'[%.60s]' is no host: brackets are for an IPv6 address. If it heads a "
                            "group, list the job's hosts without it",
                            name + (*name == '['));
    if (strchr(name, '['))
        return fail_invalid(error, "'%.60s' is no host; write out each host of a range", name);
    /* ssh would take a lone number for an address. */
    if (!is_name(name, "._-+%:") || !name[strspn(name, "0123456789")] ||
        (strchr(name, ':') && !ip_is_numeric(name)))
        return fail_invalid(error, "'%.60s' is no host name, address or ssh alias", name);
    if (at && !read_user(word, host, error))
        return false;
    return slots ? read_slots(slots, host, error) : true;
}

static bool read_setting(char *word, struct host *host, struct error *error)
{
    static const char *const slots[] = {"slots", "slot", "cpu", "count", NULL};
    static const char *const users[] = {"user", "username", "user-name", "user_name", NULL};
    static const char *const addresses[] = {"address", "ifhn", NULL};
    static const char *const for_mpi[] = {"max_slots", "max-slots", "slots_max", "slots-max", NULL};
    char *value = strchr(word, '=');
    if (!value)
        return fail_invalid(error,
                            "'%.60s' follows the host %s; hosts are separated by lines or commas, "
                            "and a count is given as slots=N",
                            word, host->name);
    *value++ = '\0';
    if (is_one_of(word, slots))
        return read_slots(value, host, error);
    if (is_one_of(word, users))
        return read_user(value, host, error);
    if (is_one_of(word, addresses)) {
        if (!host_is_valid_or_ipv6(value) || *value == '-')
            return fail_invalid(error, "'%.60s' is no address", value);
        host->address = value;
    } else if (strcasecmp(word, "port") == 0) {
        if (!text_to_int(value, 1, MAX_PORT, &host->port))
            return fail_invalid(error, "'%.60s' is no port", value);
    } else if (!is_one_of(word, for_mpi)) {
        return fail_invalid(error, "expected slots, user, port or address, not '%.60s'", word);
    }
    return true;
}

/* Open MPI allows "slots = 4". */
static void remove_blanks_around_equals(char *text)
{
    char *to = text;
    for (const char *from = text; *from;) {
        size_t blanks = strspn(from, BLANKS);
        if (blanks > 0 && from[blanks] != '=' && to > text && to[-1] != '=')
            *to++ = ' ';
        else if (blanks == 0)
            *to++ = *from;
        from += blanks ? blanks : 1;
    }
    *to = '\0';
}

static int at_least_one(int slots)
{
    return slots == SLOTS_UNSET ? 1 : slots;
}

static bool merge(struct host *known, const struct host *again, struct error *error)
{
    known->is_repeated = true;
    known->slots = at_least_one(known->slots) + at_least_one(again->slots);
    if (known->address && again->address && !text_equal(known->address, again->address))
        return fail_invalid(error, "%s is given two addresses", known->name);
    known->address = known->address ? known->address : again->address;
    if (known->slots > MAX_WORKERS)
        return fail_invalid(error, "%s has more than the limit of %d slots", known->name,
                            MAX_WORKERS);
    return true;
}

static bool add_host(struct hostfile_reader *reader, const struct host *host, struct error *error)
{
    char *key = arena_strdup(reader->arena, host_label(reader->arena, host));
    for (char *at = key + (host->user ? strlen(host->user) : 0); *at; at++)
        *at = (char)tolower((unsigned char)*at);
    const json_t *index = json_object_get(reader->indexes, key);
    if (index)
        return merge(&reader->hosts[json_integer_value(index)], host, error);
    if (reader->count == MAX_NODES)
        return fail_invalid(error, "there are more than the limit of %d hosts", MAX_NODES);
    json_object_set_new(reader->indexes, key, json_integer(reader->count));
    reader->hosts[reader->count++] = *host;
    return true;
}

static bool read_entry(struct hostfile_reader *reader, char *entry, struct error *error)
{
    struct host host = {.slots = SLOTS_UNSET};
    remove_blanks_around_equals(entry);
    char *rest, *word = strtok_r(entry, BLANKS, &rest);
    if (!word)
        return true;
    if (!read_destination(word, &host, error))
        return false;
    while ((word = strtok_r(NULL, BLANKS, &rest)))
        if (!read_setting(word, &host, error))
            return false;
    return add_host(reader, &host, error);
}

static bool read_line(struct hostfile_reader *reader, char *line, struct error *error)
{
    line[strcspn(line, "#")] = '\0';
    line += text_starts(line, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    for (char *at = line; (at = strstr(at, NO_BREAK_SPACE));)
        memset(at, ' ', strlen(NO_BREAK_SPACE));
    /* MPICH's "binding=user:0,2" has commas of its own. */
    char *binding = strcasestr(line, "binding=");
    if (binding && binding > line && strchr(BLANKS, binding[-1]))
        memset(binding, ' ', strcspn(binding, BLANKS));
    while (line)
        if (!read_entry(reader, strsep(&line, ","), error))
            return false;
    return true;
}

/* Returns the number of the line that is wrong, or 0. */
static int read_lines(struct hostfile_reader *reader, char *text, struct error *error)
{
    for (int number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (text_starts(end, "\r\n") ? 2 : *end != '\0');
        *end = '\0';
        if (!read_line(reader, line, error))
            return number;
    }
    return 0;
}

static struct hosts hosts_with_slots(const struct hostfile_reader *reader)
{
    struct hosts hosts = {reader->hosts, 0};
    for (int i = 0; i < reader->count; i++) {
        struct host host = reader->hosts[i];
        if (host.slots == 0)
            continue;
        host.slots = host.slots == SLOTS_UNSET ? 0 : host.slots;
        hosts.items[hosts.count++] = host;
    }
    return hosts;
}

bool hosts_parse(struct arena *arena, const char *source, bool has_lines, const char *text,
                 size_t length, struct hosts *hosts, struct error *error)
{
    if (memchr(text, '\0', length))
        return fail_invalid(error, "%s is not UTF-8 text; if it is UTF-16, save it as UTF-8",
                            source);
    size_t capacity = length < MAX_NODES ? length + 1 : MAX_NODES;
    struct hostfile_reader reader = {.arena = arena,
                                     .hosts = arena_alloc(arena, capacity, sizeof *reader.hosts),
                                     .indexes = json_object()};
    int wrong_line = read_lines(&reader, arena_strndup(arena, text, length), error);
    json_decref(reader.indexes);
    if (wrong_line)
        return fail_invalid(error, "%s%s: %s", source,
                            has_lines ? arena_printf(arena, ":%d", wrong_line) : "",
                            text_as_utf8(arena, arena_strdup(arena, error->message)));
    *hosts = hosts_with_slots(&reader);
    if (hosts->count == 0)
        return fail_invalid(error, "%s names no host%s", source,
                            reader.count ? " that has a slot" : "");
    return true;
}

/* It may be a pipe, as from <(...). */
bool hosts_read_file(struct arena *arena, const char *path, struct hosts *hosts,
                     struct error *error)
{
    FILE *file = fopen(path, "re");
    struct buffer text = {0};
    char bytes[BUFSIZ];
    while (file && !feof(file) && !ferror(file) && text.length <= MAX_HOSTFILE_BYTES)
        buffer_append(&text, bytes, fread(bytes, 1, sizeof bytes, file));
    bool ok = false;
    if (!file || ferror(file))
        error_set(error, ERROR_INVALID, "cannot read the hostfile %s: %s", path, strerror(errno));
    else if (text.length > MAX_HOSTFILE_BYTES)
        error_set(error, ERROR_INVALID, "the hostfile %s is over the limit of 16 MiB", path);
    else
        ok = hosts_parse(arena, path, true, buffer_text(&text), text.length, hosts, error);
    if (file)
        fclose(file);
    buffer_free(&text);
    return ok;
}

const char *host_entry(struct arena *arena, const struct host *host)
{
    struct buffer entry = {0};
    buffer_printf(&entry, "%s%s%s", host->user ? host->user : "", host->user ? "@" : "",
                  host->name);
    if (host->port)
        buffer_printf(&entry, " port=%d", host->port);
    if (host->address)
        buffer_printf(&entry, " address=%s", host->address);
    if (host->slots)
        buffer_printf(&entry, " slots=%d", host->slots);
    return buffer_finish(&entry, arena);
}

const char *host_label(struct arena *arena, const struct host *host)
{
    return host_entry(arena,
                      &(struct host){.name = host->name, .user = host->user, .port = host->port});
}
