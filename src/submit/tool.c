#include "submit/tool.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/pidfd.h"
#include "base/text.h"
#include "submit/interrupts.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    STREAMS = 3,
    REMARK_AFTER = 5000,
    REMARK_EVERY = 30000,
    /* Where the kernel has no descriptor for a process's end. */
    END_CHECK_INTERVAL = 20,
    MAX_OUTPUT = 256 << 20,
    MAX_COMPLAINT = 800,
};

static void close_fd(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

/* A tool stays in our process group, where it may ask for a password. The signals are blocked too,
 * since an ssh that goes through a ControlMaster handles them even if they were ignored. */
static void ignore_the_terminal(void)
{
    static const int numbers[] = {SIGINT, SIGQUIT, SIGHUP};
    sigset_t blocked;
    sigemptyset(&blocked);
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        signal(numbers[i], SIG_IGN);
        sigaddset(&blocked, numbers[i]);
    }
    interrupts_end();
    sigprocmask(SIG_BLOCK, &blocked, NULL);
}

/* Returns only the reason for a failure. */
static int become(const char *const *words, const int theirs[STREAMS], pid_t parent)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        return ESRCH;
    ignore_the_terminal();
    for (int i = 0; i < STREAMS; i++)
        if (theirs[i] >= 0 && dup2(theirs[i], i) < 0)
            return errno;
    execvp(words[0], (char *const *)words);
    return errno;
}

/* The reason for a failure comes back through a pipe that a successful exec closes. */
static int spawn(const char *const *words, const int theirs[STREAMS], pid_t *pid)
{
    int report[2], reason = 0;
    pid_t parent = getpid();
    if (pipe2(report, O_CLOEXEC) < 0)
        return errno;
    if ((*pid = fork()) == 0) {
        reason = become(words, theirs, parent);
        _exit(write(report[1], &reason, sizeof reason) > 0 ? STATUS_NOT_FOUND : STATUS_INTERNAL);
    }
    reason = *pid < 0 ? errno : 0;
    close(report[1]);
    if (*pid > 0 && read(report[0], &reason, sizeof reason) > 0)
        waitpid(*pid, NULL, 0);
    close(report[0]);
    return reason;
}

static int open_pipes(int pipes, int ours[STREAMS], int theirs[STREAMS])
{
    for (int i = 0; i < STREAMS; i++) {
        int ends[2];
        if (!(pipes & 1 << i))
            continue;
        if (pipe2(ends, O_CLOEXEC) < 0)
            return errno;
        ours[i] = ends[i == STDIN_FILENO];
        theirs[i] = ends[i != STDIN_FILENO];
        fcntl(ours[i], F_SETFL, O_NONBLOCK);
    }
    if (!(pipes & TOOL_INPUT))
        theirs[STDIN_FILENO] = open("/dev/null", O_RDONLY | O_CLOEXEC);
    return 0;
}

static void close_all(struct tool *tool)
{
    close_fd(&tool->input);
    close_fd(&tool->output);
    close_fd(&tool->errors);
    close_fd(&tool->ended);
}

bool tool_start(struct tool *tool, const char *const *words, int pipes, struct error *error)
{
    int ours[STREAMS] = {-1, -1, -1}, theirs[STREAMS] = {-1, -1, -1};
    pid_t pid = 0;
    int reason = open_pipes(pipes, ours, theirs);
    reason = reason ? reason : spawn(words, theirs, &pid);
    for (int i = 0; i < STREAMS; i++)
        close_fd(&theirs[i]);
    *tool =
        (struct tool){reason ? 0 : pid, ours[0], ours[1], ours[2], reason ? -1 : pidfd_of(pid, 0)};
    if (!reason)
        return true;
    close_all(tool);
    if (reason == ENOENT)
        return fail(error, ERROR_NOT_FOUND, "cannot run '%s': it is not %s", words[0],
                    strchr(words[0], '/') ? "there" : "installed, or not on PATH");
    return fail(error, ERROR_CANNOT_EXECUTE, "cannot run '%s': %s", words[0], strerror(reason));
}

bool tool_has_ended(const struct tool *tool)
{
    siginfo_t info = {0};
    return tool->pid <= 0 ||
           waitid(P_PID, (id_t)tool->pid, &info, WEXITED | WNOHANG | WNOWAIT) < 0 || info.si_pid;
}

int tool_wait(struct tool *tool)
{
    int status = 0;
    close_all(tool);
    bool is_known = tool->pid > 0 && waitpid(tool->pid, &status, 0) > 0;
    tool->pid = 0;
    return is_known ? exit_status_of_wait(status) : STATUS_INTERNAL;
}

int tool_kill(struct tool *tool)
{
    if (tool->pid > 0)
        kill(tool->pid, SIGKILL);
    return tool_wait(tool);
}

struct exchange {
    struct tool tool;
    struct tool_call call;
    struct buffer output, errors;
};

/* A tool may end without reading its input, and not every command holds SIGPIPE back. */
static ssize_t write_unsignalled(int fd, const char *bytes, size_t length)
{
    struct sigaction before;
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_IGN}, &before);
    ssize_t written = write(fd, bytes, length);
    int reason = errno;
    sigaction(SIGPIPE, &before, NULL);
    errno = reason;
    return written;
}

static void feed(struct exchange *exchange)
{
    struct tool_call *call = &exchange->call;
    int fd = exchange->tool.input;
    ssize_t length = fd < 0 ? 0 : write_unsignalled(fd, call->input, call->input_length);
    if (length > 0) {
        call->input += length;
        call->input_length -= (size_t)length;
    }
    if (call->input_length == 0 || (length < 0 && errno != EAGAIN))
        close_fd(&exchange->tool.input);
}

static void drain(int *fd, struct buffer *into)
{
    char bytes[1 << 16];
    ssize_t length = 0;
    while (*fd >= 0 && into->length < MAX_OUTPUT && (length = read(*fd, bytes, sizeof bytes)) > 0)
        buffer_append(into, bytes, (size_t)length);
    if (length >= 0 || errno != EAGAIN)
        close_fd(fd);
}

static void await_activity(const struct exchange *exchange, millis until)
{
    const struct tool *tool = &exchange->tool;
    struct pollfd watches[] = {
        {tool->input, POLLOUT, 0},
        {tool->output, POLLIN, 0},
        {tool->errors, POLLIN, 0},
        {tool->ended, POLLIN, 0},
        {exchange->call.is_interruptible ? interrupts_fd() : -1, POLLIN, 0},
    };
    millis longest = tool->ended < 0 ? END_CHECK_INTERVAL : REMARK_EVERY;
    poll(watches, COUNT_OF(watches),
         (int)clock_earlier(clock_later(until - clock_now(), 0), longest));
}

/* It does not wait for the pipes to close, since a daemon that the tool has left may hold them. */
static bool converse(struct exchange *exchange, struct error *error)
{
    const struct tool_call *call = &exchange->call;
    millis began = clock_now(), remark_at = began + REMARK_AFTER;
    millis deadline = call->timeout && call->timeout != NEVER ? began + call->timeout : NEVER;
    for (;;) {
        bool has_ended = tool_has_ended(&exchange->tool);
        feed(exchange);
        drain(&exchange->tool.output, &exchange->output);
        drain(&exchange->tool.errors, &exchange->errors);
        if (has_ended)
            return true;
        if (call->is_interruptible && interrupts_pending())
            return fail(error, ERROR_INTERRUPTED, "interrupted");
        if (clock_now() >= deadline)
            return fail(error, ERROR_TIMED_OUT, "%s has not finished in %g s%s%.*s", call->words[0],
                        clock_seconds(call->timeout), exchange->errors.length ? ": " : "",
                        MAX_COMPLAINT, buffer_text(&exchange->errors));
        if (clock_now() >= remark_at) {
            log_info("waiting for %s", call->words[0]);
            remark_at = clock_now() + REMARK_EVERY;
        }
        await_activity(exchange, clock_earlier(deadline, remark_at));
    }
}

bool tool_run(struct arena *arena, struct tool_call call, struct tool_result *result,
              struct error *error)
{
    if (call.input && !call.input_length)
        call.input_length = strlen(call.input);
    struct exchange exchange = {.call = call};
    *result = (struct tool_result){.status = STATUS_INTERNAL, .output = "", .errors = ""};
    if (!tool_start(&exchange.tool, call.words,
                    TOOL_OUTPUT | TOOL_ERRORS | (call.input ? TOOL_INPUT : 0), error))
        return false;
    bool has_ended = converse(&exchange, error);
    result->status = has_ended ? tool_wait(&exchange.tool) : tool_kill(&exchange.tool);
    result->output_length = exchange.output.length;
    /* It may have null bytes in it. */
    result->output = memcpy(arena_alloc(arena, exchange.output.length + 1, 1),
                            buffer_text(&exchange.output), exchange.output.length);
    buffer_free(&exchange.output);
    result->errors = buffer_finish(&exchange.errors, arena);
    return has_ended;
}

bool tool_succeeds(struct arena *arena, struct tool_call call, struct tool_result *result,
                   struct error *error)
{
    if (!tool_run(arena, call, result, error))
        return false;
    const char *said = text_is_blank(result->errors) ? result->output : result->errors;
    return result->status == 0 ||
           fail(error, ERROR_FAILED, "%s failed with status %d%s%.*s", call.words[0],
                result->status, text_is_blank(said) ? "" : ": ", MAX_COMPLAINT,
                text_trim(arena_strdup(arena, said)));
}
