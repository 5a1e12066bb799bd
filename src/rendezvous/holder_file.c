#include "rendezvous/holder_file.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "base/work_queue.h"
#include "job/dirs.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    FORMAT_VERSION = 1,
    MAX_FILE = 8 * 1024 * 1024,
    MAX_WAIT = 2000, /* for the file system */
    /* A live coordinator writes its file again and again, so an old one binds nobody. The margin is
     * for a file server's clock and its outages. */
    REFRESH_INTERVAL = 60 * 1000,
    IGNORED_AFTER = 10 * REFRESH_INTERVAL,
    PRUNED_AFTER = 24 * 3600 * 1000,
};

enum file_task {
    FILE_NONE,
    FILE_READ,
    FILE_WRITE,
};

struct holder_file {
    struct arena arena;
    const char *dir; /* NULL if there is no home for one */
    const char *path;
    struct work_queue *queue;
    int done; /* an eventfd, for the end of each task */
    struct io_watcher *watch;
    struct timer *refresh_timer, *wait_timer;

    void (*read)(void *context, const struct lease_holders *holders);
    loop_callback *written;
    void *context;
    bool wants_read, wants_write;
    bool owes_written;
    bool has_warned;
    char *text; /* that the file is to hold; NULL for no file, or until this process has a say */

    /* The thread's alone, while there is a task. */
    enum file_task task;
    millis began_at;
    struct arena task_arena;
    const char *task_text;
    millis age;
    int error;
};

static millis age_of(const struct stat *status)
{
    return (millis)((clock_wall() - (double)status->st_mtime) * 1000);
}

static void prune_files(struct holder_file *file)
{
    struct strlist names = dir_list(&file->task_arena, file->dir);
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(&file->task_arena, "%s/%s", file->dir, names.items[i]);
        struct stat status;
        if (stat(path, &status) == 0 && age_of(&status) > PRUNED_AFTER)
            unlink(path);
    }
}

/* Each of these two returns an error number, or 0. */
static int read_file(struct holder_file *file)
{
    struct stat status;
    prune_files(file);
    if (stat(file->path, &status) < 0)
        return errno;
    file->age = age_of(&status);
    file->task_text = file_read(&file->task_arena, file->path, MAX_FILE);
    return file->task_text ? 0 : EIO;
}

/* In place, since a torn file is safe: it cannot be parsed, and all leases are then waited out. */
static int write_file(const struct holder_file *file, const char *text)
{
    if (text && dir_make(file->dir, 0700) && file_write(file->path, text, true, 0600))
        return 0;
    int error = text ? errno : 0;
    unlink(file->path);
    return error;
}

static void run_task(void *argument)
{
    struct holder_file *file = argument;
    if (!file->dir)
        file->error = ENOENT;
    else
        file->error = file->task == FILE_READ ? read_file(file) : write_file(file, file->task_text);
    eventfd_write(file->done, 1);
}

/* A write goes first, so that a later coordinator in this process reads it. */
static void start_next_task(struct holder_file *file)
{
    if (file->task != FILE_NONE || (!file->wants_write && !file->wants_read))
        return;
    arena_free(&file->task_arena);
    file->task = file->wants_write ? FILE_WRITE : FILE_READ;
    file->wants_read &= file->task != FILE_READ;
    file->wants_write = false;
    file->task_text = file->text ? arena_strdup(&file->task_arena, file->text) : NULL;
    file->began_at = clock_now();
    work_queue_add(file->queue, run_task, file);
}

bool holder_file_parse(struct arena *arena, const json_t *record, struct lease_holders *holders)
{
    json_t *nodes = json_object_get(record, "nodes");
    size_t count = json_array_size(nodes);
    *holders = (struct lease_holders){.beacons = arena_alloc(arena, count, sizeof(struct beacon)),
                                      .count = (int)count,
                                      .node_timeout = json_get_int(record, "node_timeout")};
    if (json_get_int(record, "version") != FORMAT_VERSION || !json_is_array(nodes) ||
        count > MAX_NODES || holders->node_timeout < 0)
        return false;
    for (size_t i = 0; i < count; i++) {
        const json_t *node = json_array_get(nodes, i);
        struct beacon *beacon = &holders->beacons[i];
        *beacon = (struct beacon){json_integer_value(json_object_get(node, "identity")),
                                  arena_strdup(arena, json_get_text(node, "address")),
                                  json_get_int(node, "port")};
        if (!host_is_valid_or_ipv6(beacon->address) || beacon->port < 0 || beacon->port > MAX_PORT)
            return false;
    }
    return true;
}

static void take_reading(struct holder_file *file)
{
    struct arena arena = {0};
    struct lease_holders holders;
    json_t *record = file->error ? NULL : json_loads(file->task_text, 0, NULL);
    bool is_parsed = holder_file_parse(&arena, record, &holders);
    int version = json_get_int(record, "version");
    json_decref(record);
    /* Where this process cannot look, none before it could write. */
    if (file->error == ENOENT || file->error == ENOTDIR || file->error == EACCES ||
        (!file->error && file->age > IGNORED_AFTER + (is_parsed ? holders.node_timeout : 0)))
        file->read(file->context, NULL);
    else if (is_parsed)
        file->read(file->context, &holders);
    else if (version > FORMAT_VERSION)
        log_warning("%s is in format version %d, and this Longboat reads version %d", file->path,
                    version, FORMAT_VERSION);
    else
        log_warning("cannot read %s: %s", file->path,
                    file->error ? strerror(file->error) : "it is damaged");
    arena_free(&arena);
}

/* `problem` is NULL if the file was written. */
static void report_write(struct holder_file *file, const char *problem)
{
    if (problem && !file->has_warned)
        log_warning(
            "cannot record the job's nodes in %s (%s), so a coordinator that replaces this one may "
            "not wait for those that are cut off; XDG_STATE_HOME can name another place",
            file->dir ? file->dir : "a home directory", problem);
    file->has_warned |= problem != NULL;
    file->owes_written = false;
    timer_set(file->wait_timer, NEVER);
    file->written(file->context);
}

static void on_task_done(void *context)
{
    struct holder_file *file = context;
    eventfd_t count;
    enum file_task task = file->task;
    if (eventfd_read(file->done, &count) < 0)
        return;
    /* The thread counts the task as done a moment after its signal. */
    work_queue_wait(file->queue, work_queue_last_number(file->queue), MAX_WAIT);
    file->task = FILE_NONE;
    /* Only the last task of a row is answered. A callback may close the file. */
    if (file->wants_read || file->wants_write)
        start_next_task(file);
    else if (task == FILE_READ && file->read)
        take_reading(file);
    else if (file->owes_written)
        report_write(file, file->error ? strerror(file->error) : NULL);
}

static void on_wait_over(void *context)
{
    report_write(context, "its file system does not answer");
}

static void refresh(void *context)
{
    struct holder_file *file = context;
    timer_set(file->refresh_timer, clock_now() + REFRESH_INTERVAL);
    file->wants_write = true;
    start_next_task(file);
}

struct holder_file *holder_file_open(uv_loop_t *loop, const char *host, int port)
{
    int done = eventfd(0, EFD_CLOEXEC);
    struct work_queue *queue = done < 0 ? NULL : work_queue_start();
    if (!queue) {
        log_warning("cannot start a thread, so this coordinator neither finds nor leaves a "
                    "record of the job's nodes; check ulimit -u and -n");
        if (done >= 0)
            close(done);
        return NULL;
    }
    struct holder_file *file = xcalloc(1, sizeof *file);
    *file = (struct holder_file){.queue = queue, .done = done};
    const char *state = dirs_state(&file->arena);
    if (state) {
        file->dir = arena_printf(&file->arena, "%s/coordinators", state);
        file->path = arena_printf(&file->arena, "%s/%s.%d", file->dir,
                                  text_as_file_name(&file->arena, host), port);
    }
    file->watch = io_watcher_new(loop, file->done, UV_READABLE, on_task_done, file);
    file->refresh_timer = timer_new(loop, refresh, file);
    file->wait_timer = timer_new(loop, on_wait_over, file);
    return file;
}

void holder_file_attach(struct holder_file *file,
                        void (*read)(void *context, const struct lease_holders *holders),
                        loop_callback *written, void *context)
{
    file->read = read;
    file->written = written;
    file->context = context;
    file->wants_read = true;
    start_next_task(file);
}

static void set_holders(struct holder_file *file, const struct lease_holders *holders)
{
    json_t *nodes = json_array();
    for (int i = 0; i < holders->count; i++) {
        const struct beacon *beacon = &holders->beacons[i];
        json_array_append_new(nodes, json_pack("{sI so si}", "identity",
                                               (json_int_t)beacon->identity, "address",
                                               json_text(beacon->address), "port", beacon->port));
    }
    struct arena arena = {0};
    free(file->text);
    file->text =
        xstrdup(json_finish(json_pack("{si sI so}", "version", FORMAT_VERSION, "node_timeout",
                                      (json_int_t)holders->node_timeout, "nodes", nodes),
                            &arena));
    arena_free(&arena);
    refresh(file);
}

void holder_file_write(struct holder_file *file, const struct lease_holders *holders)
{
    set_holders(file, holders);
    file->owes_written = true;
    timer_set(file->wait_timer, file->began_at + MAX_WAIT);
}

void holder_file_detach(struct holder_file *file, bool is_idle, bool is_over)
{
    file->read = NULL;
    file->wants_read = file->owes_written = false;
    timer_set(file->wait_timer, NEVER);
    if (is_idle && is_over) {
        free(file->text);
        file->text = NULL;
        refresh(file);
    } else if (is_idle && file->text) {
        set_holders(file, &(struct lease_holders){0});
    }
}

static bool await_task(struct holder_file *file)
{
    return work_queue_wait(file->queue, work_queue_last_number(file->queue),
                           file->began_at + MAX_WAIT - clock_now());
}

void holder_file_close(struct holder_file *file)
{
    if (!file)
        return;
    io_watcher_free(file->watch);
    timer_free(file->refresh_timer);
    timer_free(file->wait_timer);
    if (await_task(file)) {
        file->task = FILE_NONE;
        start_next_task(file);
    }
    if (!await_task(file))
        return; /* the thread still uses it */
    work_queue_stop(file->queue);
    close(file->done);
    free(file->text);
    arena_free(&file->task_arena);
    arena_free(&file->arena);
    free(file);
}
