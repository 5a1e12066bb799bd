#include "submit/slurm/consoles.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/chorus.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    /* So that a node that floods keeps neither the others nor Ctrl-C waiting. */
    MAX_AT_ONCE = 4 << 20
};

struct consoles consoles_open(const char *dir, int nodes, int errors_to)
{
    return (struct consoles){dir, nodes, errors_to, chorus_new(nodes), json_object(), false};
}

/* It is opened anew each time, which is when NFS looks for changes. `node` is -1 for the log. */
static bool show_file(struct consoles *consoles, struct locker locker, const char *name, int node,
                      int to)
{
    int fd = open(locker_file(locker, name), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    off_t from = json_integer_value(json_object_get(consoles->shown, name)), at = from;
    char bytes[1 << 16];
    for (ssize_t length; (consoles->is_closing || at - from < MAX_AT_ONCE) &&
                         (length = pread(fd, bytes, sizeof bytes, at)) > 0;
         at += length)
        if (node < 0)
            write_all(to, bytes, (size_t)length);
        else
            chorus_feed(consoles->chorus, node, to, bytes, (size_t)length);
    close(fd);
    json_object_set_new(consoles->shown, name, json_integer(at));
    return at > from;
}

static bool show_node(struct consoles *consoles, struct locker locker, const char *file)
{
    struct strlist parts = strlist_split(locker.arena, file, '.');
    int node, run;
    if (parts.count != 3 || !text_equal(parts.items[2], "out") ||
        !text_to_int(parts.items[1], 0, consoles->nodes - 1, &node))
        return false;
    if (text_to_int(parts.items[0], consoles->run + 1, INT_MAX - 1, &run)) {
        consoles->run = run;
        chorus_show_report(consoles->chorus);
    }
    const char *stem = arena_strndup(locker.arena, file, strlen(file) - strlen("out"));
    if (!json_object_get(consoles->shown, file)) {
        const char *name = file_read(
            locker.arena, arena_printf(locker.arena, "%s/%sname", locker.path, stem), BUFSIZ);
        if (!text_is_blank(name))
            chorus_name(consoles->chorus, node, name);
    }
    bool had_output = show_file(consoles, locker, file, node, STDOUT_FILENO);
    return show_file(consoles, locker, arena_printf(locker.arena, "%serr", stem), node,
                     consoles->errors_to) ||
           had_output;
}

bool consoles_show(struct consoles *consoles, bool *has_news)
{
    struct arena arena = {0};
    struct locker locker = {&arena, consoles->dir};
    struct strlist files;
    bool is_listed = dir_read(&files, &arena, consoles->dir) || errno == ENOENT;
    if (!is_listed && !consoles->is_unlisted)
        log_error("cannot list the nodes' output in %s: %s", consoles->dir, strerror(errno));
    consoles->is_unlisted = !is_listed;
    bool had_any = *has_news = show_file(consoles, locker, LOG_FILE, -1, consoles->errors_to);
    for (int i = 0; i < files.count; i++)
        had_any |= show_node(consoles, locker, files.items[i]);
    arena_free(&arena);
    return had_any;
}

void consoles_close(struct consoles *consoles)
{
    consoles->is_closing = true;
    consoles_show(consoles, &(bool){0});
    chorus_free(consoles->chorus);
    json_decref(consoles->shown);
}
