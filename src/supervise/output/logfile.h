/* A log that training does not depend on: what cannot be written is counted and given up. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct logfile {
    const char *path; /* NULL for no log */
    int fd;
    size_t lost; /* since the last write that worked */
    bool incomplete;
};

void logfile_open(struct logfile *log, const char *path, bool truncate);
void logfile_write(struct logfile *log, const char *data, size_t length);
void logfile_close(struct logfile *log);
