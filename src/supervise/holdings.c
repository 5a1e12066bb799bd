#include "supervise/holdings.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SOCKET_PREFIX "socket:["

enum {
    MAX_ROW = 512,
    MAX_INFO = 64 * 1024,
    /* Columns of /proc/net/tcp and its like. */
    IP_ADDRESS = 1,
    IP_STATE = 3,
    IP_INODE = 9,
    MAX_COLUMNS,
    STATE_LISTENING = 0x0A,
    /* And of /proc/net/unix. */
    UNIX_INODE = 6,
    UNIX_NAME = 7,
};

enum table {
    TABLE_TCP,
    TABLE_UDP,
    TABLE_UNIX,
};

struct ephemeral_ports {
    long first, last;
};

static int split_row(char *row, const char *columns[MAX_COLUMNS])
{
    char *rest = NULL;
    int count = 0;
    while (count < MAX_COLUMNS && (columns[count] = strtok_r(count ? NULL : row, " \n", &rest)))
        count++;
    return count;
}

/* The kernel does not tell who picked a port. Gloo takes any, on one address. */
static bool looks_chosen(const char *address, int passing_port, struct ephemeral_ports ephemeral)
{
    long port = strtol(strchr(address, ':') + 1, NULL, 16);
    bool is_wildcard = address[strspn(address, "0")] == ':';
    return port != passing_port && (is_wildcard || port < ephemeral.first || port > ephemeral.last);
}

static void add_socket(struct chosen_sockets *chosen, const char *inode)
{
    strlist_add(chosen->arena, &chosen->targets,
                arena_printf(chosen->arena, SOCKET_PREFIX "%s]", inode));
}

/* Listeners come first in a table of TCP sockets, and the rest may be very long. */
static bool read_table(struct chosen_sockets *chosen, const char *path, enum table kind,
                       struct ephemeral_ports ephemeral)
{
    FILE *table = fopen(path, "re");
    char row[MAX_ROW];
    while (table && fgets(row, sizeof row, table)) {
        const char *columns[MAX_COLUMNS];
        int count = split_row(row, columns);
        if (kind == TABLE_UNIX && count > UNIX_NAME)
            add_socket(chosen, columns[UNIX_INODE]);
        if (kind == TABLE_UNIX || count <= IP_INODE || !strchr(columns[IP_ADDRESS], ':'))
            continue;
        if (kind == TABLE_TCP && strtol(columns[IP_STATE], NULL, 16) != STATE_LISTENING)
            break;
        if (looks_chosen(columns[IP_ADDRESS], chosen->passing_port, ephemeral))
            add_socket(chosen, columns[IP_INODE]);
    }
    return table && fclose(table) == 0;
}

static void read_tables(struct chosen_sockets *chosen)
{
    struct ephemeral_ports ephemeral = {0};
    char *range = file_read(chosen->arena, "/proc/sys/net/ipv4/ip_local_port_range", MAX_ROW);
    if (range) {
        ephemeral.first = strtol(range, &range, 10);
        ephemeral.last = strtol(range, NULL, 10);
    }
    chosen->are_read = true;
    chosen->are_known = read_table(chosen, "/proc/net/tcp", TABLE_TCP, ephemeral) &&
                        read_table(chosen, "/proc/net/udp", TABLE_UDP, ephemeral) &&
                        read_table(chosen, "/proc/net/unix", TABLE_UNIX, ephemeral);
    read_table(chosen, "/proc/net/tcp6", TABLE_TCP, ephemeral);
    read_table(chosen, "/proc/net/udp6", TABLE_UDP, ephemeral);
}

static bool has_chosen_socket(const struct strlist *sockets, struct chosen_sockets *chosen)
{
    if (!chosen->are_read)
        read_tables(chosen);
    for (int i = 0; i < sockets->count; i++)
        if (strlist_find(&chosen->targets, sockets->items[i]) >= 0)
            return true;
    return !chosen->are_known;
}

static bool is_device(const char *target)
{
    static const char *const shared[] = {"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom",
                                         "/dev/tty",  "/dev/pts/", "/dev/shm/",   NULL};
    return text_starts(target, "/dev/") && !text_starts_any(target, shared);
}

/* By its name alone, since looking at a file may block on its server. A socket is only listed. */
static bool is_exclusive(struct arena *arena, pid_t pid, const char *descriptor,
                         struct strlist *sockets)
{
    char target[PATH_MAX] = "";
    if (readlink(arena_printf(arena, "/proc/%d/fd/%s", (int)pid, descriptor), target,
                 sizeof target - 1) < 0)
        return errno != ENOENT;
    if (text_starts(target, SOCKET_PREFIX))
        strlist_add(arena, sockets, arena_strdup(arena, target));
    if (*target != '/')
        return false;
    const char *info =
        file_read(arena, arena_printf(arena, "/proc/%d/fdinfo/%s", (int)pid, descriptor), MAX_INFO);
    return is_device(target) || (info && strstr(info, "\nlock:"));
}

/* A new socket has a new inode. */
static uint64_t mark_of(const struct strlist *sockets)
{
    uint64_t sum = 0;
    for (int i = 0; i < sockets->count; i++)
        sum += strtoull(sockets->items[i] + strlen(SOCKET_PREFIX), NULL, 10);
    return sum;
}

void holdings_look(struct holdings *holdings, pid_t pid, struct chosen_sockets *chosen)
{
    if (holdings->has_held)
        return;
    struct arena arena = {0};
    struct strlist sockets = {0};
    struct strlist descriptors = dir_list(&arena, arena_printf(&arena, "/proc/%d/fd", (int)pid));
    holdings->has_held = descriptors.count == 0;
    for (int i = 0; !holdings->has_held && i < descriptors.count; i++)
        holdings->has_held = is_exclusive(&arena, pid, descriptors.items[i], &sockets);
    if (!holdings->has_held && mark_of(&sockets) != holdings->sockets_mark)
        holdings->has_held = has_chosen_socket(&sockets, chosen);
    holdings->sockets_mark = mark_of(&sockets);
    arena_free(&arena);
}
