#include "submit/interrupts.h"

#include "base/error.h"
#include "base/log.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Longer than a busy machine delays a wrapper, and shorter than a person takes. */
    REPEAT_WINDOW = 250
};

static int interrupt_fd = -1;
static sigset_t original_mask;

int signals_block(const int *signals)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    for (; *signals; signals++)
        sigaddset(&blocked, *signals);
    int fd = signalfd(-1, &blocked, SFD_NONBLOCK | SFD_CLOEXEC);
    if (fd < 0) {
        log_error("cannot open a descriptor for signals: %s", strerror(errno));
        exit(STATUS_INTERNAL);
    }
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    /* With SIGCHLD ignored, as a parent may have left it, no child's status could be read. */
    signal(SIGCHLD, SIG_DFL);
    return fd;
}

void interrupts_begin(void)
{
    static const int interrupts[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    if (interrupt_fd >= 0)
        return;
    int signals[COUNT_OF(interrupts) + 1] = {0}, count = 0;
    for (size_t i = 0; i < COUNT_OF(interrupts); i++) {
        struct sigaction action;
        if (sigaction(interrupts[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            signals[count++] = interrupts[i];
    }
    sigprocmask(SIG_BLOCK, NULL, &original_mask);
    interrupt_fd = signals_block(signals);
}

void interrupts_end(void)
{
    if (interrupt_fd < 0)
        return;
    close(interrupt_fd);
    interrupt_fd = -1;
    sigprocmask(SIG_SETMASK, &original_mask, NULL);
}

int interrupts_fd(void)
{
    return interrupt_fd;
}

bool interrupts_pending(void)
{
    return poll(&(struct pollfd){.fd = interrupt_fd, .events = POLLIN}, 1, 0) > 0;
}

/* It waits here, since a repeat that was read after some slow step would look like a new one. */
void interrupts_drop_repeats(void)
{
    poll(NULL, 0, REPEAT_WINDOW);
    interrupts_take_sigint();
}

bool interrupts_take_sigint(void)
{
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    return sigtimedwait(&interrupt, NULL, &(struct timespec){0}) == SIGINT;
}

int interrupts_take(void)
{
    struct signalfd_siginfo info;
    if (read(interrupt_fd, &info, sizeof info) != sizeof info)
        return 0;
    if (info.ssi_signo == SIGINT)
        interrupts_drop_repeats();
    return (int)info.ssi_signo;
}

uv_loop_t *submit_loop(void)
{
    static uv_loop_t loop;
    static bool is_ready;
    if (!is_ready && uv_loop_init(&loop) < 0) {
        log_error("cannot start an event loop: %s", strerror(errno));
        exit(STATUS_INTERNAL);
    }
    is_ready = true;
    return &loop;
}

void submit_loop_wake(void)
{
    uv_stop(submit_loop());
}

static void on_wake(void *context)
{
    uv_stop(context);
}

void submit_loop_run(millis deadline, bool is_interruptible)
{
    uv_loop_t *loop = submit_loop();
    struct timer *timer = timer_new(loop, on_wake, loop);
    struct io_watcher *watcher = NULL;
    if (is_interruptible && interrupt_fd >= 0)
        watcher = io_watcher_new(loop, interrupt_fd, UV_READABLE, on_wake, loop);
    timer_set(timer, deadline);
    uv_run(loop, UV_RUN_DEFAULT);
    timer_free(timer);
    io_watcher_free(watcher);
}

struct signal_watcher {
    int fd;
    struct io_watcher *io;
    signal_callback *callback;
    void *context;
};

static void on_signal_readable(void *context)
{
    const struct signal_watcher *watcher = context;
    struct signalfd_siginfo info;
    if (read(watcher->fd, &info, sizeof info) == sizeof info)
        watcher->callback(watcher->context, &info);
}

struct signal_watcher *signal_watcher_new(uv_loop_t *loop, const int *signals,
                                          signal_callback *callback, void *context)
{
    struct signal_watcher *watcher = xcalloc(1, sizeof *watcher);
    *watcher = (struct signal_watcher){
        .fd = signals_block(signals), .callback = callback, .context = context};
    watcher->io = io_watcher_new(loop, watcher->fd, UV_READABLE, on_signal_readable, watcher);
    return watcher;
}

void signal_watcher_free(struct signal_watcher *watcher)
{
    io_watcher_free(watcher->io);
    close(watcher->fd);
    free(watcher);
}
