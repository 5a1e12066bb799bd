#include "supervise/watch/script_scan.h"

#include "base/alloc.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_READ_BYTES = 1024 * 1024
};

struct script_scan {
    struct file_queue *queue;
    atomic_bool has_heartbeats;
};

static bool contains(const char *text, size_t length, const char *needle)
{
    return memmem(text, length, needle, strlen(needle)) != NULL;
}

bool script_text_has_heartbeats(const char *text, size_t length)
{
    if (length >= 4 && memcmp(text, "\177ELF", 4) == 0)
        return contains(text, length, "lb_heartbeat");
    const char *call =
        contains(text, length, "import longboat as ") ? ".heartbeat(" : "longboat.heartbeat";
    for (const char *line = text, *end; line < text + length; line = end + 1) {
        end = memchr(line, '\n', (size_t)(text + length - line));
        end = end ? end : text + length - 1;
        const char *comment = memchr(line, '#', (size_t)(end - line));
        size_t code = (size_t)((comment ? comment : end + 1) - line);
        if (contains(line, code, call) ||
            (contains(line, code, "from longboat import") && contains(line, code, "heartbeat")))
            return true;
    }
    return false;
}

static void scan_task(void *context, const void *path, size_t length)
{
    (void)length;
    struct script_scan *scan = context;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return;
    char *text = xcalloc(MAX_READ_BYTES, 1);
    /* Unlike read(), it takes nothing from a script that is a pipe. */
    ssize_t size = pread(fd, text, MAX_READ_BYTES, 0);
    scan->has_heartbeats = size > 0 && script_text_has_heartbeats(text, (size_t)size);
    free(text);
    close(fd);
}

struct script_scan *script_scan_start(struct file_queue *queue, const char *path)
{
    struct script_scan *scan = xcalloc(1, sizeof *scan);
    scan->queue = queue;
    file_queue_add(queue, scan_task, scan, path, strlen(path));
    return scan;
}

bool script_scan_found_heartbeats(const struct script_scan *scan)
{
    return scan && scan->has_heartbeats;
}

static void free_task(void *context, const void *data, size_t length)
{
    (void)data;
    (void)length;
    free(context);
}

void script_scan_free(struct script_scan *scan)
{
    if (scan)
        file_queue_add(scan->queue, free_task, scan, NULL, 0);
}
