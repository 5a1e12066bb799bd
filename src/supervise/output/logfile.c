#include "supervise/output/logfile.h"

#include "base/files.h"
#include "base/say.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void give_up(struct logfile *log, size_t length)
{
    static int last_reason; /* a full disk hits every log, and one warning is enough */
    if (errno != last_reason) {
        last_reason = errno;
        say(SAY_WARNING, "cannot write %s: %s; training goes on, with gaps in its logs", log->path,
            strerror(last_reason));
    }
    log->lost += length;
    log->incomplete = true;
}

void logfile_open(struct logfile *log, const char *path, bool truncate)
{
    *log = (struct logfile){.path = path, .fd = path ? file_open_log(path, truncate, 0666) : -1};
    if (path && log->fd < 0)
        give_up(log, 0);
}

/* Tries to carry on after trouble, since room may have been made. */
static bool mark_gap(struct logfile *log)
{
    if (log->fd < 0)
        log->fd = file_open_log(log->path, false, 0666);
    if (log->fd < 0 || log->lost == 0)
        return log->fd >= 0;
    char note[96];
    size_t length = (size_t)snprintf(
        note, sizeof note, "\nlongboat: %zu bytes could not be written here\n", log->lost);
    if (write_all(log->fd, note, length) < length)
        return false;
    log->lost = 0;
    return true;
}

void logfile_write(struct logfile *log, const char *data, size_t length)
{
    if (!log->path)
        return;
    size_t written = mark_gap(log) ? write_all(log->fd, data, length) : 0;
    if (written < length)
        give_up(log, length - written);
}

void logfile_close(struct logfile *log)
{
    if (log->path && log->fd >= 0)
        close(log->fd);
    log->fd = -1;
}
