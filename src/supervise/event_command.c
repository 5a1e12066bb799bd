#include "supervise/event_command.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "supervise/proctree.h"
#include "supervise/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* It may hold a secret URL, and other users can read command lines. */
#define COMMAND_VARIABLE "LONGBOAT_EVENT_COMMAND"
#define RUN_COMMAND "eval \"unset " COMMAND_VARIABLE "; $" COMMAND_VARIABLE "\""
#define URL_ENDS " \t\r\n\"'`<>\\"

enum {
    MAX_WAITING_EVENTS = 100,
    MAX_SHOWN_BYTES = 4096,
    /* A shorter path, such as "/simple", is no secret and may well be in other text. */
    MIN_SECRET_PATH_BYTES = 8,
    POLL_INTERVAL = 10,
    KILL_TIMEOUT = 500,
    LOG_WAIT_AFTER = 2000,
};

/* The command's run for one event. It lasts until its process group is empty, so that what it has
 * put in the background finishes too. */
struct delivery {
    json_t *event; /* NULL if there is none */
    pid_t pid;
    int status;
    int output_fd;
    struct io_watcher *watcher; /* NULL once that is closed */
    struct buffer output;
    bool is_cut; /* there was more */
    millis deadline;
    bool was_killed;
};

struct event_command {
    const struct supervisor_state *supervisor;
    struct timer *timer;
    json_t *waiting;
    int dropped; /* since the last warning */
    struct delivery current;

    loop_callback *on_finished;
    void *context;
    millis last_starts_by, log_wait_at; /* NEVER until the job has ended */
};

/* The command's output */

static const char *replace_all(struct arena *arena, const char *text, const char *part)
{
    struct buffer result = {0};
    for (const char *found; (found = strstr(text, part)); text = found + strlen(part))
        buffer_printf(&result, "%.*s***", (int)(found - text), text);
    buffer_add(&result, text);
    return buffer_finish(&result, arena);
}

/* Masks each URL that `source` has, and its path alone, as HTTP libraries quote it in errors. */
static const char *mask_urls(struct arena *arena, const char *text, const char *source)
{
    while ((source = strstr(source, "://"))) {
        source += strlen("://");
        const char *url = arena_strndup(arena, source, strcspn(source, URL_ENDS));
        const char *path = url + strcspn(url, "/?");
        if (*path || strchr(url, '@'))
            text = replace_all(arena, text, url);
        if (strlen(path) >= MIN_SECRET_PATH_BYTES)
            text = replace_all(arena, text, path);
    }
    return text;
}

static void show_output(struct event_command *command)
{
    struct delivery *delivery = &command->current;
    struct arena arena = {0};
    char *whole = arena_strdup(&arena, buffer_text(&delivery->output));
    /* Half of a URL would not be recognised. */
    for (size_t end = strlen(whole); delivery->is_cut && end && !strchr(URL_ENDS, whole[end - 1]);)
        whole[--end] = '\0';
    const char *text = mask_urls(&arena, whole, whole);
    text = mask_urls(&arena, text, command->supervisor->spec->on_event.command);
    for (char **entry = environ; *entry; entry++)
        text = mask_urls(&arena, text, *entry);
    struct strlist lines = strlist_split(
        &arena, arena_printf(&arena, "%s%s", text, delivery->is_cut ? "..." : ""), '\n');
    for (int i = 0; i < lines.count; i++)
        if (!text_is_blank(lines.items[i]))
            log_info("--on-event: %s", text_printable_line(&arena, lines.items[i]));
    arena_free(&arena);
}

static void close_output(struct delivery *delivery)
{
    if (!delivery->watcher)
        return;
    io_watcher_free(delivery->watcher);
    delivery->watcher = NULL;
    close(delivery->output_fd);
}

static void read_output(void *context)
{
    struct delivery *delivery = context;
    char bytes[1 << 16];
    ssize_t length = read(delivery->output_fd, bytes, sizeof bytes);
    if (length > 0) {
        size_t room = MAX_SHOWN_BYTES - delivery->output.length;
        delivery->is_cut |= (size_t)length > room;
        buffer_append(&delivery->output, bytes, delivery->is_cut ? room : (size_t)length);
    } else if (length == 0 || errno != EAGAIN) {
        close_output(delivery);
    }
}

/* One delivery */

/* A file, and not a pipe, so that nothing depends on whether the command reads it. */
static int open_input(const json_t *event)
{
    int fd = memfd_create("event", MFD_CLOEXEC);
    if (fd >= 0 && (json_dumpfd(event, fd, JSON_COMPACT | JSON_REAL_PRECISION(13)) < 0 ||
                    write_all(fd, "\n", 1) < 1 || lseek(fd, 0, SEEK_SET) < 0))
        return close_and_fail(fd);
    return fd;
}

static bool spawn_command(struct event_command *command)
{
    const struct supervisor_state *supervisor = command->supervisor;
    struct delivery *delivery = &command->current;
    int input = open_input(delivery->event), ends[2];
    if (input < 0)
        return false;
    if (pipe2(ends, O_CLOEXEC) < 0) {
        close_and_fail(input);
        return false;
    }
    delivery->output_fd = ends[0];
    delivery->watcher =
        io_watcher_new(supervisor->loop, ends[0], UV_READABLE, read_output, delivery);
    struct arena arena = {0};
    struct env env = env_from(&arena, environ);
    env_set(&env, COMMAND_VARIABLE, supervisor->spec->on_event.command);
    delivery->pid = spawn(&(struct spawn_request){
        .path = "/bin/sh",
        .argv = (const char *const[]){"sh", "-c", RUN_COMMAND, NULL},
        .envp = env.entries.items,
        .fds = {input, ends[1], ends[1]},
        .open_files = supervisor->worker_file_limit,
    });
    int reason = errno;
    arena_free(&arena);
    close(input);
    close(ends[1]);
    errno = reason;
    return delivery->pid > 0;
}

static void clear_delivery(struct delivery *delivery)
{
    close_output(delivery);
    buffer_free(&delivery->output);
    json_decref(delivery->event);
    *delivery = (struct delivery){0};
}

static void begin_delivery(struct event_command *command)
{
    struct delivery *delivery = &command->current;
    delivery->event = json_incref(json_array_get(command->waiting, 0));
    delivery->deadline = clock_now() + command->supervisor->spec->on_event.timeout;
    json_array_remove(command->waiting, 0);
    if (spawn_command(command)) {
        proctree_set_apart(delivery->pid, true);
        return;
    }
    log_warning("cannot run --on-event for %s: %s", json_get_text(delivery->event, "event"),
                strerror(errno));
    clear_delivery(delivery);
}

static void end_delivery(struct event_command *command)
{
    struct delivery *delivery = &command->current;
    const char *name = json_get_text(delivery->event, "event");
    proctree_set_apart(delivery->pid, false);
    if (delivery->watcher)
        read_output(delivery);
    show_output(command);
    if (delivery->was_killed)
        log_warning("--on-event had not finished with %s, and was killed (--on-event-timeout)",
                    name);
    else if (delivery->status)
        log_warning("--on-event failed with status %d for %s", delivery->status, name);
    clear_delivery(delivery);
}

void event_command_note_exit(struct event_command *command, pid_t pid, int wait_status)
{
    if (command && pid == command->current.pid)
        command->current.status = exit_status_of_wait(wait_status);
}

static void kill_delivery(struct delivery *delivery)
{
    if (!delivery->event || delivery->was_killed)
        return;
    kill(-delivery->pid, SIGKILL);
    delivery->was_killed = true;
    delivery->deadline = clock_now() + KILL_TIMEOUT;
}

static void check_delivery(struct event_command *command)
{
    struct delivery *delivery = &command->current;
    int wait_status;
    for (pid_t pid; (pid = waitpid(-delivery->pid, &wait_status, WNOHANG)) > 0;)
        event_command_note_exit(command, pid, wait_status);
    bool is_overdue = clock_now() >= delivery->deadline;
    if (kill(-delivery->pid, 0) < 0 || (is_overdue && delivery->was_killed))
        end_delivery(command);
    else if (is_overdue)
        kill_delivery(delivery);
}

/* The queue */

static void keep_newest(struct event_command *command, size_t count)
{
    for (; json_array_size(command->waiting) > count; command->dropped++)
        json_array_remove(command->waiting, 0);
}

static bool is_idle(const struct event_command *command)
{
    return !command->current.event && json_array_size(command->waiting) == 0;
}

static void advance(void *context)
{
    struct event_command *command = context;
    if (command->current.event)
        check_delivery(command);
    if (clock_now() >= command->last_starts_by && json_array_size(command->waiting) > 0) {
        keep_newest(command, 1);
        kill_delivery(&command->current);
    }
    if (!command->current.event && command->dropped) {
        log_warning("--on-event has missed %d event%s", command->dropped, plural(command->dropped));
        command->dropped = 0;
    }
    if (!command->current.event && !is_idle(command))
        begin_delivery(command);
    if (is_idle(command)) {
        if (command->on_finished)
            command->on_finished(command->context);
        return;
    }
    if (clock_now() >= command->log_wait_at) {
        command->log_wait_at = NEVER;
        log_info("the job has ended; waiting for --on-event (--on-event-timeout)");
    }
    timer_set(command->timer, clock_now() + POLL_INTERVAL);
}

void event_command_add(struct event_command *command, json_t *event)
{
    if (!command) {
        json_decref(event);
        return;
    }
    json_array_append_new(command->waiting, event);
    keep_newest(command, MAX_WAITING_EVENTS);
    timer_set(command->timer, clock_now());
}

bool event_command_finish(struct event_command *command, loop_callback *on_finished, void *context)
{
    if (!command || is_idle(command))
        return false;
    command->on_finished = on_finished;
    command->context = context;
    command->last_starts_by = clock_now() + command->supervisor->spec->on_event.timeout;
    command->log_wait_at = clock_now() + LOG_WAIT_AFTER;
    return true;
}

void event_command_cancel(struct event_command *command)
{
    if (!command)
        return;
    keep_newest(command, 0);
    kill_delivery(&command->current);
}

struct event_command *event_command_new(const struct supervisor_state *supervisor)
{
    if (!supervisor->spec->on_event.command)
        return NULL;
    struct event_command *command = xcalloc(1, sizeof *command);
    *command = (struct event_command){.supervisor = supervisor,
                                      .timer = timer_new(supervisor->loop, advance, command),
                                      .waiting = json_array(),
                                      .last_starts_by = NEVER,
                                      .log_wait_at = NEVER};
    return command;
}

void event_command_free(struct event_command *command)
{
    if (!command)
        return;
    clear_delivery(&command->current);
    json_decref(command->waiting);
    timer_free(command->timer);
    free(command);
}
