#include "base/subprocess.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/pidfd.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    STREAM_COUNT = 3,
    EXIT_POLL_INTERVAL = 20, /* where the kernel has no pidfd */
    FIRST_NOTICE_AFTER = 5000,
    NOTICE_INTERVAL = 30000,
    MAX_CAPTURED_BYTES = 256 << 20,
    MAX_QUOTED_BYTES = 800,
};

struct pipe_writer {
    int fd;
    struct io_watcher *watcher;
    struct buffer queued;
    loop_callback *on_written;
    void *context;
};

void pipe_writer_flush(struct pipe_writer *writer)
{
    if (writer->queued.length == 0)
        return;
    struct sigaction before;
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, &before);
    ssize_t written = write(writer->fd, writer->queued.data, writer->queued.length);
    if (written >= 0 || errno != EAGAIN)
        buffer_consume(&writer->queued, written >= 0 ? (size_t)written : writer->queued.length);
    sigaction(SIGPIPE, &before, NULL);
}

static void on_writable(void *context)
{
    struct pipe_writer *writer = context;
    pipe_writer_flush(writer);
    if (writer->queued.length == 0)
        io_watcher_set_events(writer->watcher, 0);
    if (writer->on_written)
        writer->on_written(writer->context);
}

struct pipe_writer *pipe_writer_new(uv_loop_t *loop, int fd, loop_callback *on_written,
                                    void *context)
{
    struct pipe_writer *writer = xcalloc(1, sizeof *writer);
    *writer = (struct pipe_writer){.fd = fd, .on_written = on_written, .context = context};
    writer->watcher = io_watcher_new(loop, fd, 0, on_writable, writer);
    return writer;
}

void pipe_writer_write(struct pipe_writer *writer, const void *bytes, size_t length)
{
    if (length > 0)
        buffer_append(&writer->queued, bytes, length);
    io_watcher_set_events(writer->watcher, UV_WRITABLE);
}

size_t pipe_writer_backlog(const struct pipe_writer *writer)
{
    return writer->queued.length;
}

void pipe_writer_free(struct pipe_writer *writer)
{
    if (!writer)
        return;
    io_watcher_free(writer->watcher);
    close(writer->fd);
    buffer_free(&writer->queued);
    free(writer);
}

static void close_all(const int fds[STREAM_COUNT])
{
    for (int i = 0; i < STREAM_COUNT; i++)
        if (fds[i] >= 0)
            close(fds[i]);
}

/* They are blocked too, since an ssh that goes through a ControlMaster handles them even if they
 * were ignored. */
static void set_child_signals(bool ignores_terminal_signals)
{
    static const int from_terminal[] = {SIGINT, SIGQUIT, SIGHUP};
    sigset_t blocked;
    sigemptyset(&blocked);
    for (size_t i = 0; ignores_terminal_signals && i < COUNT_OF(from_terminal); i++) {
        signal(from_terminal[i], SIG_IGN);
        sigaddset(&blocked, from_terminal[i]);
    }
    sigprocmask(SIG_SETMASK, &blocked, NULL);
}

/* Returns 0 or an error number. */
static int set_up_child(const struct subprocess_options *options, const int fds[STREAM_COUNT],
                        pid_t parent)
{
    if (options->parent_death_signal >= 0) {
        prctl(PR_SET_PDEATHSIG,
              options->parent_death_signal ? options->parent_death_signal : SIGKILL);
        if (getppid() != parent)
            return ESRCH;
    }
    if (options->new_session)
        setsid();
    set_child_signals(options->ignores_terminal_signals);
    for (int i = 0; i < STREAM_COUNT; i++)
        if (fds[i] >= 0 && dup2(fds[i], i) < 0)
            return errno;
    if (options->dir && access(options->dir, X_OK) == 0 && chdir(options->dir) < 0)
        return errno;
    return 0;
}

/* Returns 0 or an error number. */
static int fork_child(const struct subprocess_options *options, const int fds[STREAM_COUNT],
                      pid_t *pid)
{
    int report[2];
    pid_t parent = getpid();
    if (pipe2(report, O_CLOEXEC) < 0)
        return errno;
    *pid = fork();
    int reason = *pid < 0 ? errno : 0;
    if (*pid == 0) {
        reason = set_up_child(options, fds, parent);
        if (!reason && options->function) {
            close(report[0]);
            close(report[1]);
            _exit(options->function(options->argument));
        }
        if (!reason) {
            execvp(options->argv[0], (char *const *)options->argv);
            reason = errno;
        }
        _exit(write(report[1], &reason, sizeof reason) > 0 ? STATUS_NOT_FOUND : STATUS_INTERNAL);
    }
    close(report[1]);
    if (*pid > 0 && read(report[0], &reason, sizeof reason) > 0)
        waitpid(*pid, NULL, 0);
    close(report[0]);
    return reason;
}

/* Returns 0 or an error number. */
static int open_pipes(const struct subprocess_options *options, int ours[STREAM_COUNT],
                      int theirs[STREAM_COUNT])
{
    for (int i = 0; i < STREAM_COUNT; i++) {
        int ends[2];
        if (!(options->pipes & 1 << i))
            continue;
        if (pipe2(ends, O_CLOEXEC) < 0)
            return errno;
        ours[i] = ends[i == STDIN_FILENO];
        theirs[i] = ends[i != STDIN_FILENO];
    }
    if (theirs[STDIN_FILENO] < 0 && !options->inherits_stdin)
        theirs[STDIN_FILENO] = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return 0;
}

pid_t subprocess_spawn(const struct subprocess_options *options, int fds[3], struct error *error)
{
    int ours[STREAM_COUNT] = {-1, -1, -1}, theirs[STREAM_COUNT] = {-1, -1, -1};
    pid_t pid = -1;
    int reason = open_pipes(options, ours, theirs);
    if (!reason)
        reason = fork_child(options, theirs, &pid);
    close_all(theirs);
    if (!reason) {
        if (fds)
            memcpy(fds, ours, sizeof ours);
        return pid;
    }
    close_all(ours);
    if (options->function)
        error_set(error, ERROR_FAILED, "cannot start a process: %s", strerror(reason));
    else if (reason == ENOENT)
        error_set(error, ERROR_NOT_FOUND, "cannot run '%s': it is not %s", options->argv[0],
                  strchr(options->argv[0], '/') ? "there" : "installed, or not on PATH");
    else
        error_set(error, ERROR_CANNOT_EXECUTE, "cannot run '%s': %s", options->argv[0],
                  strerror(reason));
    return -1;
}

int subprocess_wait(pid_t pid)
{
    int wait_status;
    return waitpid(pid, &wait_status, 0) == pid ? exit_status_of_wait(wait_status)
                                                : STATUS_INTERNAL;
}

/* The child's stdout or stderr. */
struct subprocess_output {
    struct subprocess *process;
    int child_fd;
    int fd;
    struct io_watcher *watcher; /* NULL once it is closed */
};

struct subprocess {
    pid_t pid;
    bool leads_group;
    millis drain_timeout;
    const struct subprocess_handlers *handlers;
    void *context;

    struct pipe_writer *input;
    struct subprocess_output outputs[2];
    int pidfd;
    struct io_watcher *exit_watcher;
    struct timer *timer; /* polls for the exit if there is no pidfd, and then ends the draining */
    int status;
    bool was_killed;
};

static void close_output(struct subprocess_output *output)
{
    if (!output->watcher)
        return;
    io_watcher_free(output->watcher);
    output->watcher = NULL;
    close(output->fd);
}

static void close_pidfd(struct subprocess *process)
{
    if (!process->exit_watcher)
        return;
    io_watcher_free(process->exit_watcher);
    process->exit_watcher = NULL;
    close(process->pidfd);
}

static bool has_open_output(const struct subprocess *process)
{
    return process->outputs[0].watcher || process->outputs[1].watcher;
}

static void on_readable(void *context)
{
    struct subprocess_output *output = context;
    struct subprocess *process = output->process;
    char bytes[1 << 16];
    ssize_t length = read(output->fd, bytes, sizeof bytes);
    if (length > 0) {
        process->handlers->on_output(process->context, output->child_fd, bytes, (size_t)length);
    } else if (length == 0 || errno != EAGAIN) {
        close_output(output);
        if (!process->pid && !has_open_output(process))
            timer_set(process->timer, 0);
    }
}

/* Takes what one pipe holds and closes it, since a daemon that the child has left may keep it open
 * for ever. Each call makes at most one callback, which may free the process. */
static void finish_draining(struct subprocess *process)
{
    for (size_t i = 0; i < COUNT_OF(process->outputs); i++) {
        struct subprocess_output *output = &process->outputs[i];
        int held = 0;
        if (!output->watcher || ioctl(output->fd, FIONREAD, &held) < 0 || held <= 0) {
            close_output(output);
            continue;
        }
        char *bytes = xcalloc((size_t)held, 1);
        ssize_t length = read(output->fd, bytes, (size_t)held);
        close_output(output);
        timer_set(process->timer, 0);
        if (length > 0)
            process->handlers->on_output(process->context, output->child_fd, bytes, (size_t)length);
        free(bytes);
        return;
    }
    process->handlers->on_exit(process->context, process->status, process->was_killed);
}

static void check_exit(void *context)
{
    struct subprocess *process = context;
    if (!process->pid) {
        finish_draining(process);
        return;
    }
    siginfo_t info = {0};
    bool is_known = waitid(P_PID, (id_t)process->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
    if (is_known && !info.si_pid) {
        timer_set(process->timer, clock_now() + EXIT_POLL_INTERVAL);
        return;
    }
    /* Until the leader is reaped, no other group can have its number. */
    if (is_known && process->leads_group)
        kill(-process->pid, SIGKILL);
    process->was_killed = is_known && info.si_code != CLD_EXITED;
    process->status = subprocess_wait(process->pid);
    subprocess_pause(process, false);
    process->pid = 0;
    close_pidfd(process);
    timer_set(process->timer, has_open_output(process) ? clock_now() + process->drain_timeout : 0);
}

struct subprocess *subprocess_start(uv_loop_t *loop, const struct subprocess_options *options,
                                    const struct subprocess_handlers *handlers, void *context,
                                    struct error *error)
{
    int fds[STREAM_COUNT];
    pid_t pid = subprocess_spawn(options, fds, error);
    if (pid < 0)
        return NULL;
    struct subprocess *process = xcalloc(1, sizeof *process);
    *process = (struct subprocess){.pid = pid,
                                   .leads_group = options->new_session,
                                   .drain_timeout = options->drain_timeout,
                                   .handlers = handlers,
                                   .context = context,
                                   .pidfd = pidfd_of(pid, 0),
                                   .timer = timer_new(loop, check_exit, process)};
    if (fds[STDIN_FILENO] >= 0)
        process->input = pipe_writer_new(loop, fds[STDIN_FILENO], handlers->on_written, context);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        struct subprocess_output *output = &process->outputs[fd - STDOUT_FILENO];
        *output = (struct subprocess_output){.process = process, .child_fd = fd, .fd = fds[fd]};
        if (output->fd >= 0)
            output->watcher = io_watcher_new(loop, output->fd, UV_READABLE, on_readable, output);
    }
    if (process->pidfd >= 0)
        process->exit_watcher =
            io_watcher_new(loop, process->pidfd, UV_READABLE, check_exit, process);
    else
        timer_set(process->timer, 0);
    return process;
}

pid_t subprocess_pid(const struct subprocess *process)
{
    return process->pid;
}

struct pipe_writer *subprocess_stdin(const struct subprocess *process)
{
    return process->input;
}

void subprocess_close_stdin(struct subprocess *process)
{
    pipe_writer_free(process->input);
    process->input = NULL;
}

void subprocess_pause(struct subprocess *process, bool is_paused)
{
    for (size_t i = 0; process->pid && i < COUNT_OF(process->outputs); i++)
        if (process->outputs[i].watcher)
            io_watcher_set_events(process->outputs[i].watcher, is_paused ? 0 : UV_READABLE);
}

void subprocess_signal(const struct subprocess *process, int signal)
{
    if (process->pid)
        kill(process->leads_group ? -process->pid : process->pid, signal);
}

void subprocess_free(struct subprocess *process)
{
    if (!process)
        return;
    subprocess_signal(process, SIGKILL);
    if (process->pid)
        subprocess_wait(process->pid);
    pipe_writer_free(process->input);
    close_output(&process->outputs[0]);
    close_output(&process->outputs[1]);
    close_pidfd(process);
    timer_free(process->timer);
    free(process);
}

/* The state of one subprocess_run(). */
struct subprocess_capture {
    uv_loop_t loop;
    const char *program;
    struct subprocess *process;
    struct timer *timer;
    millis deadline;
    struct buffer output, errors;
    int status;
    enum error_kind failure;
};

static void capture_output(void *context, int fd, const char *bytes, size_t length)
{
    struct subprocess_capture *capture = context;
    struct buffer *buffer = fd == STDOUT_FILENO ? &capture->output : &capture->errors;
    if (buffer->length < MAX_CAPTURED_BYTES)
        buffer_append(buffer, bytes, length);
}

static void capture_written(void *context)
{
    struct subprocess_capture *capture = context;
    if (pipe_writer_backlog(capture->process->input) == 0)
        subprocess_close_stdin(capture->process);
}

static void capture_exit(void *context, int status, bool was_killed)
{
    (void)was_killed;
    struct subprocess_capture *capture = context;
    capture->status = status;
    capture->failure = ERROR_NONE;
    uv_stop(&capture->loop);
}

static void capture_cancel(void *context)
{
    struct subprocess_capture *capture = context;
    if (!capture->process->pid)
        return;
    capture->failure = ERROR_INTERRUPTED;
    uv_stop(&capture->loop);
}

static void capture_tick(void *context)
{
    struct subprocess_capture *capture = context;
    if (clock_now() < capture->deadline) {
        if (clock_now() + 1 < capture->deadline) /* libuv's timers may be a moment early */
            log_info("waiting for %s", capture->program);
        timer_set(capture->timer, clock_earlier(clock_now() + NOTICE_INTERVAL, capture->deadline));
        return;
    }
    /* It may have exited in time, while this process was suspended. */
    if (capture->process->pid)
        check_exit(capture->process);
    if (capture->process->pid) {
        capture->failure = ERROR_TIMED_OUT;
        uv_stop(&capture->loop);
    }
}

static void capture_until_exit(struct subprocess_capture *capture,
                               const struct subprocess_options *options)
{
    struct io_watcher *cancel = NULL;
    if (options->cancel_fd > 0)
        cancel = io_watcher_new(&capture->loop, options->cancel_fd, UV_READABLE, capture_cancel,
                                capture);
    if (options->input)
        pipe_writer_write(capture->process->input, options->input,
                          options->input_length ? options->input_length : strlen(options->input));
    capture->deadline = options->timeout ? clock_now() + options->timeout : NEVER;
    capture->timer = timer_new(&capture->loop, capture_tick, capture);
    timer_set(capture->timer, clock_earlier(clock_now() + FIRST_NOTICE_AFTER, capture->deadline));
    uv_run(&capture->loop, UV_RUN_DEFAULT);
    timer_free(capture->timer);
    io_watcher_free(cancel);
    subprocess_free(capture->process);
}

bool subprocess_run(struct arena *arena, struct subprocess_options options,
                    struct subprocess_result *result, struct error *error)
{
    static const struct subprocess_handlers handlers = {
        .on_output = capture_output, .on_written = capture_written, .on_exit = capture_exit};
    struct subprocess_capture capture = {.program = options.argv[0], .status = STATUS_INTERNAL};
    struct subprocess_result ignored;
    result = result ? result : &ignored;
    *result = (struct subprocess_result){.status = STATUS_INTERNAL, .output = "", .errors = ""};
    int code = uv_loop_init(&capture.loop);
    if (code < 0)
        return fail(error, ERROR_FAILED, "cannot run '%s': %s", capture.program, uv_strerror(code));

    options.pipes = SUBPROCESS_OUTPUTS | (options.input ? SUBPROCESS_STDIN : 0);
    options.ignores_terminal_signals = true;
    capture.process = subprocess_start(&capture.loop, &options, &handlers, &capture, error);
    if (capture.process)
        capture_until_exit(&capture, &options);
    uv_run(&capture.loop, UV_RUN_DEFAULT); /* frees the closed handles */
    uv_loop_close(&capture.loop);
    if (!capture.process)
        return false;

    result->status = capture.status;
    result->output_length = capture.output.length; /* it may have zero bytes in it */
    result->output = memcpy(arena_alloc(arena, capture.output.length + 1, 1),
                            buffer_text(&capture.output), capture.output.length);
    buffer_free(&capture.output);
    result->errors = buffer_finish(&capture.errors, arena);
    if (capture.failure == ERROR_INTERRUPTED)
        return fail(error, ERROR_INTERRUPTED, "interrupted");
    if (capture.failure == ERROR_TIMED_OUT)
        return fail(error, ERROR_TIMED_OUT, "%s has not finished in %g s%s%.*s", capture.program,
                    clock_seconds(options.timeout), *result->errors ? ": " : "", MAX_QUOTED_BYTES,
                    result->errors);
    return true;
}

bool subprocess_check(struct arena *arena, struct subprocess_options options,
                      struct subprocess_result *result, struct error *error)
{
    struct subprocess_result ignored;
    result = result ? result : &ignored;
    if (!subprocess_run(arena, options, result, error))
        return false;
    if (result->status == 0)
        return true;
    const char *message = text_is_blank(result->errors) ? result->output : result->errors;
    return fail(error, ERROR_FAILED, "%s failed with status %d%s%.*s", options.argv[0],
                result->status, text_is_blank(message) ? "" : ": ", MAX_QUOTED_BYTES,
                text_trim(arena_strdup(arena, message)));
}
