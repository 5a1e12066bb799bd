#include "rendezvous/fencing_record.h"

#include "base/fields.h"
#include "base/files.h"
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
    MAX_FILE_BYTES = 8 * 1024 * 1024,
    IO_TIMEOUT = 2000, /* for the file system */
    /* A live coordinator writes its file again and again, so an old one binds nobody. The margin is
     * for a file server's clock and its outages. */
    REFRESH_INTERVAL = 60 * 1000,
    IGNORED_AFTER = 10 * REFRESH_INTERVAL,
    PRUNED_AFTER = 24 * 3600 * 1000,
};

enum fencing_record_task {
    FILE_NONE,
    FILE_READ,
    FILE_WRITE,
};

struct fencing_record {
    struct arena arena;
    const char *dir; /* NULL if there is no home for one */
    const char *path;
    struct work_queue *queue;
    int done_event; /* an eventfd, for the end of each task */
    struct io_watcher *watcher;
    struct timer *refresh_timer, *write_timer;

    void (*on_read)(void *context, const struct lease_holders *holders);
    loop_callback *on_written;
    void *context;
    bool wants_read, wants_write;
    bool is_write_awaited;
    bool has_warned;
    char *text; /* that the file is to hold; NULL for no file, or until this process has set it */

    /* These belong to the work queue's thread while there is a task. */
    enum fencing_record_task task;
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

static void prune_files(struct fencing_record *file)
{
    struct strlist names = dir_list(&file->task_arena, file->dir);
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(&file->task_arena, "%s/%s", file->dir, names.items[i]);
        struct stat status;
        if (stat(path, &status) == 0 && age_of(&status) > PRUNED_AFTER)
            unlink(path);
    }
}

/* This and write_file() return an error number, or 0. */
static int read_file(struct fencing_record *file)
{
    struct stat status;
    prune_files(file);
    if (stat(file->path, &status) < 0)
        return errno;
    file->age = age_of(&status);
    file->task_text = file_read(&file->task_arena, file->path, MAX_FILE_BYTES);
    return file->task_text ? 0 : EIO;
}

/* In place, since a torn file is safe: it cannot be parsed, and all leases are then waited out. */
static int write_file(const struct fencing_record *file, const char *text)
{
    if (text && dir_make(file->dir, 0700) && file_write(file->path, text, true, 0600))
        return 0;
    int error = text ? errno : 0;
    unlink(file->path);
    return error;
}

static void run_task(void *argument)
{
    struct fencing_record *file = argument;
    if (!file->dir)
        file->error = ENOENT;
    else
        file->error = file->task == FILE_READ ? read_file(file) : write_file(file, file->task_text);
    eventfd_write(file->done_event, 1);
}

/* A write goes first, so that a later coordinator in this process reads it. */
static void start_next_task(struct fencing_record *file)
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

/* Both writes and reads. */
static void holders_fields(struct fields *fields, struct lease_holders *holders)
{
    int version = FORMAT_VERSION;
    field_require(fields, "version");
    field_require(fields, "nodes");
    field_int(fields, "version", &version, FORMAT_VERSION, FORMAT_VERSION);
    field_int64(fields, "node_timeout", &holders->node_timeout, 0, INT64_C(1) << 50);
    field_text(fields, "job_id", &holders->job_id);
    field_int64(fields, "run_id", &holders->run_id, INT64_MIN, INT64_MAX);
    holders->count = field_list(fields, "nodes", holders->count, MAX_NODES);
    if (!fields->writing)
        holders->launchers =
            arena_alloc(fields->arena, (size_t)holders->count, sizeof *holders->launchers);
    for (int i = 0; i < holders->count; i++) {
        struct liveness_address *launcher = &holders->launchers[i];
        struct fields node = field_item(fields, "nodes", (size_t)i);
        field_int64(&node, "identity", &launcher->identity, INT64_MIN, INT64_MAX);
        field_text(&node, "address", &launcher->address);
        field_int(&node, "port", &launcher->port, 0, MAX_PORT);
        if (!launcher->address || !host_is_valid_or_ipv6(launcher->address))
            field_fail(&node, "address", "a host");
    }
}

bool fencing_record_parse(struct arena *arena, json_t *record, struct lease_holders *holders)
{
    struct error error;
    struct fields fields = fields_read_json(record, "the record", arena, &error);
    *holders = (struct lease_holders){0};
    holders_fields(&fields, holders);
    return fields_ok(&fields);
}

static void finish_read(struct fencing_record *file)
{
    struct arena arena = {0};
    struct lease_holders holders;
    json_t *record = file->error ? NULL : json_loads(file->task_text, 0, NULL);
    bool is_parsed = fencing_record_parse(&arena, record, &holders);
    int version = json_get_int(record, "version");
    json_decref(record);
    /* Where this process cannot look, none before it could write. */
    if (file->error == ENOENT || file->error == ENOTDIR || file->error == EACCES ||
        (!file->error && file->age > IGNORED_AFTER + (is_parsed ? holders.node_timeout : 0)))
        file->on_read(file->context, NULL);
    else if (is_parsed)
        file->on_read(file->context, &holders);
    else if (version > FORMAT_VERSION)
        log_warning("%s is in format version %d, and this Longboat reads version %d", file->path,
                    version, FORMAT_VERSION);
    else
        log_warning("cannot read %s: %s", file->path,
                    file->error ? strerror(file->error) : "it is damaged");
    arena_free(&arena);
}

/* `problem` is NULL if the file was written. */
static void finish_write(struct fencing_record *file, const char *problem)
{
    if (problem && !file->has_warned)
        log_warning(
            "cannot record the job's nodes in %s (%s), so a coordinator that replaces this one may "
            "not wait for those that are cut off; XDG_STATE_HOME can name another place",
            file->dir ? file->dir : "a home directory", problem);
    file->has_warned |= problem != NULL;
    file->is_write_awaited = false;
    timer_set(file->write_timer, NEVER);
    file->on_written(file->context);
}

static void on_task_done(void *context)
{
    struct fencing_record *file = context;
    eventfd_t count;
    enum fencing_record_task task = file->task;
    if (eventfd_read(file->done_event, &count) < 0)
        return;
    /* The thread counts the task as done a moment after its signal. */
    work_queue_wait(file->queue, work_queue_last_number(file->queue), IO_TIMEOUT);
    file->task = FILE_NONE;
    /* Only the last of several tasks is reported. A callback may close the file. */
    if (file->wants_read || file->wants_write)
        start_next_task(file);
    else if (task == FILE_READ && file->on_read)
        finish_read(file);
    else if (file->is_write_awaited)
        finish_write(file, file->error ? strerror(file->error) : NULL);
}

static void on_write_timeout(void *context)
{
    finish_write(context, "its file system does not answer");
}

static void refresh(void *context)
{
    struct fencing_record *file = context;
    timer_set(file->refresh_timer, clock_now() + REFRESH_INTERVAL);
    file->wants_write = true;
    start_next_task(file);
}

struct fencing_record *fencing_record_open(uv_loop_t *loop, const char *host, int port)
{
    int done_event = eventfd(0, EFD_CLOEXEC);
    struct work_queue *queue = done_event < 0 ? NULL : work_queue_start();
    if (!queue) {
        log_warning("cannot start a thread, so this coordinator neither finds nor leaves a "
                    "record of the job's nodes; check ulimit -u and -n");
        if (done_event >= 0)
            close(done_event);
        return NULL;
    }
    struct fencing_record *file = xcalloc(1, sizeof *file);
    *file = (struct fencing_record){.queue = queue, .done_event = done_event};
    const char *state = dirs_state(&file->arena);
    if (state) {
        file->dir = arena_printf(&file->arena, "%s/coordinators", state);
        file->path = arena_printf(&file->arena, "%s/%s.%d", file->dir,
                                  text_as_file_name(&file->arena, host), port);
    }
    file->watcher = io_watcher_new(loop, file->done_event, UV_READABLE, on_task_done, file);
    file->refresh_timer = timer_new(loop, refresh, file);
    file->write_timer = timer_new(loop, on_write_timeout, file);
    return file;
}

void fencing_record_attach(struct fencing_record *file,
                           void (*on_read)(void *context, const struct lease_holders *holders),
                           loop_callback *on_written, void *context)
{
    file->on_read = on_read;
    file->on_written = on_written;
    file->context = context;
    file->wants_read = true;
    start_next_task(file);
}

static void set_holders(struct fencing_record *file, struct lease_holders holders)
{
    struct arena arena = {0};
    struct fields fields = fields_write_json();
    holders_fields(&fields, &holders);
    free(file->text);
    file->text = xstrdup(json_finish(fields.object, &arena));
    arena_free(&arena);
    refresh(file);
}

void fencing_record_write(struct fencing_record *file, const struct lease_holders *holders)
{
    set_holders(file, *holders);
    file->is_write_awaited = true;
    timer_set(file->write_timer, file->began_at + IO_TIMEOUT);
}

void fencing_record_detach(struct fencing_record *file, bool is_idle, bool is_over)
{
    file->on_read = NULL;
    file->wants_read = file->is_write_awaited = false;
    timer_set(file->write_timer, NEVER);
    if (is_idle && is_over) {
        free(file->text);
        file->text = NULL;
        refresh(file);
    } else if (is_idle && file->text) {
        set_holders(file, (struct lease_holders){0});
    }
}

static bool await_task(struct fencing_record *file)
{
    return work_queue_wait(file->queue, work_queue_last_number(file->queue),
                           file->began_at + IO_TIMEOUT - clock_now());
}

void fencing_record_close(struct fencing_record *file)
{
    if (!file)
        return;
    io_watcher_free(file->watcher);
    timer_free(file->refresh_timer);
    timer_free(file->write_timer);
    if (await_task(file)) {
        file->task = FILE_NONE;
        start_next_task(file);
    }
    if (!await_task(file))
        return; /* the thread still uses it */
    work_queue_stop(file->queue);
    close(file->done_event);
    free(file->text);
    arena_free(&file->task_arena);
    arena_free(&file->arena);
    free(file);
}
