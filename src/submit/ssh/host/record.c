#include "submit/ssh/host/record.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/papers.h"
#include "submit/ssh/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define OLD_CONSOLE NODE_CONSOLE ".old"

enum {
    MAX_CONSOLE = 8 << 20
};

bool record_open(struct record *record, const struct berth *berth, struct error *error)
{
    *record = (struct record){berth, file_open_log(berth_path(berth, NODE_CONSOLE), false, 0600)};
    if (record->console >= 0 && papers_lock(berth->arena, berth->own) &&
        file_write(berth_path(berth, "pid"), arena_printf(berth->arena, "%d", (int)getpid()), true,
                   0600))
        return true;
    return fail(error, ERROR_FAILED,
                "cannot write and lock files in %s: %s; ssh.folder can name another place",
                berth->own, strerror(errno));
}

void record_console(struct record *record, const char *bytes, size_t length)
{
    const struct berth *berth = record->berth;
    if (record->console_size > MAX_CONSOLE) {
        close(record->console);
        rename(berth_path(berth, NODE_CONSOLE), berth_path(berth, OLD_CONSOLE));
        *record =
            (struct record){berth, file_open_log(berth_path(berth, NODE_CONSOLE), true, 0600)};
    }
    record->console_size += write_all(record->console, bytes, length);
}

void record_end(struct record *record, struct ending ending)
{
    const struct berth *berth = record->berth;
    papers_shred(berth->arena, berth->own);
    close(record->console);
    /* The pid's file has a block already, which a full disk would not give. */
    rename(berth_path(berth, "pid"), berth_path(berth, NODE_ENDING));
    file_write(berth_path(berth, NODE_ENDING), json_finish(ending_describe(ending), berth->arena),
               true, 0600);
}

struct ending record_ending(const struct berth *berth)
{
    bool was_kept = papers_are_locked(berth->arena, berth->own);
    json_t *json = json_load_file(berth_path(berth, NODE_ENDING), 0, NULL);
    struct ending ending = json || !was_kept ? ending_from(json) : (struct ending){ENDING_NONE, 0};
    json_decref(json);
    if (!was_kept) /* a steward that was killed has left the token */
        papers_shred(berth->arena, berth->own);
    return ending;
}

void record_signal_steward(const struct berth *berth, int number)
{
    const char *text = file_read(berth->arena, berth_path(berth, "pid"), BUFSIZ);
    int pid;
    if (text && text_to_int(text, 2, INT_MAX, &pid) && papers_are_locked(berth->arena, berth->own))
        kill(pid, number);
}

void record_replay(const struct berth *berth, struct wire *wire)
{
    static const char *const names[] = {OLD_CONSOLE, NODE_CONSOLE};
    char bytes[WIRE_PIECE];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        int fd = open(berth_path(berth, names[i]), O_RDONLY | O_CLOEXEC);
        for (ssize_t length; fd >= 0 && (length = read(fd, bytes, sizeof bytes)) > 0;)
            wire_send(wire, PACKET_OUTPUT, bytes, (size_t)length);
        if (fd >= 0)
            close(fd);
    }
}
