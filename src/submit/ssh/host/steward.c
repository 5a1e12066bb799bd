#include "submit/ssh/host/steward.h"

#include "base/files.h"
#include "submit/ssh/host/pruning.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum {
    /* Launchers that have met end together without being told. */
    STRANDED_AFTER = 2000,
    /* A killed launcher's second process holds the streams until the workers are gone. So may a
     * daemon that `setup` has started, for ever. */
    DRAINING_TIME = 3000,
    MAX_WAIT = 60000,
};

enum io_watcher {
    WATCH_INPUT,
    WATCH_OUTPUT,
    WATCH_SIGNALS,
    WATCH_STREAMS,
    WATCH_LIFELINES = WATCH_STREAMS + WARD_STREAMS,
};

/* SIGTERM may follow a Ctrl-C, since a program in `setup` can swallow that. */
void steward_stop(struct steward *steward, int number)
{
    if (!steward->is_stopping || number == SIGKILL || number == SIGTERM)
        ward_signal(&steward->ward, number);
    steward->is_stopping = true;
}

static void show(struct steward *steward, enum packet_kind kind, const char *bytes, size_t length)
{
    if (steward->is_launcher)
        record_console(&steward->record, bytes, length);
    if (steward->is_linked && !steward->is_let_go)
        wire_send(&steward->wire, kind, bytes, length);
}

static void stop_because(struct steward *steward, const char *reason)
{
    if (steward->ward.pid && steward->is_launcher && !steward->is_stopping) {
        const char *line = arena_printf(steward->berth.arena, "longboat: %s\n", reason);
        show(steward, PACKET_ERRORS, line, strlen(line));
    }
    steward_stop(steward, SIGTERM);
}

static void unlink_wire(struct steward *steward)
{
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(null, fd);
    close(null);
    if (steward->tether >= 0)
        close(steward->tether);
    steward->is_linked = false;
    wire_free(&steward->wire);
    if (!steward->is_let_go)
        stop_because(steward, "the link to the submitting machine is lost; stopping this node");
}

static void tend_link(struct steward *steward)
{
    struct wire *wire = &steward->wire;
    struct packet order;
    wire_receive(wire);
    bool is_silent = clock_now() >= wire->heard_at + steward->link_timeout;
    while (wire_take(wire, &order))
        steward_obey(steward, order);
    wire_beat(wire, steward->link_timeout);
    wire_flush(wire);
    if (wire->has_ended || is_silent)
        unlink_wire(steward);
}

static void take_signals(struct steward *steward)
{
    for (struct signalfd_siginfo info; read(steward->signals, &info, sizeof info) == sizeof info;) {
        int number = (int)info.ssi_signo;
        if (number == SIGCHLD || (number == SIGHUP && steward->is_let_go))
            continue;
        if (!steward->has_ward && steward->is_linked)
            unlink_wire(steward);
        steward_stop(steward, number == SIGNAL_TO_KILL ? SIGKILL : SIGTERM);
    }
    if (ward_reap(&steward->ward)) {
        lifelines_close(&steward->lifelines, steward->ward.status == 0);
        steward->drained_at = clock_now() + DRAINING_TIME;
    }
}

/* What a ward that has ended has left in its pipes is bounded, and is taken in any case. */
static bool wants_output(const struct steward *steward)
{
    return steward->has_ward && (steward->wire.unsent.length < WIRE_BACKLOG || !steward->ward.pid);
}

static void relay(struct steward *steward, int stream)
{
    char bytes[WIRE_PIECE];
    int *fd = &steward->ward.streams[stream];
    ssize_t length = read(*fd, bytes, sizeof bytes);
    if (length > 0)
        show(steward, stream ? PACKET_ERRORS : PACKET_OUTPUT, bytes, (size_t)length);
    if (length == 0 || (length < 0 && errno != EAGAIN)) {
        close(*fd);
        *fd = -1;
    }
}

/* Why the job cannot go on, or NULL. */
static const char *stranding(const struct steward *steward)
{
    const struct lifelines *lifelines = &steward->lifelines;
    if (lifelines->lost == 0 || !steward->ward.pid || steward->is_stopping)
        return NULL;
    if (steward->ends_alone)
        return lifelines->lost > lifelines->succeeded
                   ? "another node has failed or is gone; stopping this one"
                   : NULL;
    if (lifelines->others > 0)
        return !lifelines->succeeded && 1 + lifelines->others - lifelines->lost < steward->min_nodes
                   ? "too few hosts are left for the job, and no other will come; stopping it"
                   : NULL;
    return lifelines->succeeded ? "the job has ended without this node; stopping it"
                                : "node 0, which coordinates the job, is gone; stopping this node";
}

static void tend_lifelines(struct steward *steward)
{
    lifelines_tend(&steward->lifelines);
    const char *reason = stranding(steward);
    /* After a success this launcher may have much output to show yet. */
    bool is_over = steward->lifelines.succeeded && !steward->ends_alone;
    millis patience = is_over ? steward->link_timeout : STRANDED_AFTER;
    steward->stranded_at =
        reason ? clock_earlier(steward->stranded_at, clock_now() + patience) : NEVER;
    if (clock_now() < steward->stranded_at)
        return;
    steward->is_stranded = true;
    stop_because(steward, reason);
}

static bool has_drained(const struct steward *steward)
{
    const struct ward *ward = &steward->ward;
    return steward->has_ward && !ward->pid &&
           ((ward->streams[0] < 0 && ward->streams[1] < 0) || clock_now() >= steward->drained_at);
}

static void report_end(struct steward *steward)
{
    int status = steward->ward.status;
    bool was_stranded = steward->is_stranded && status == STATUS_SIGNAL_BASE + SIGTERM;
    struct ending ending = {was_stranded ? ENDING_STRANDED : ENDING_OWN, status};
    if (steward->is_launcher)
        record_end(&steward->record, ending);
    if (steward->is_linked)
        wire_send_json(&steward->wire, PACKET_ENDED, ending_describe(ending));
    steward->has_ward = false;
    steward->drained_at = NEVER;
}

static int time_to_wait(const struct steward *steward)
{
    millis until = clock_earlier(steward->stranded_at, steward->drained_at);
    if (steward->is_linked)
        until = clock_earlier(until, steward->wire.beat_at);
    return (int)clock_earlier(clock_later(until - clock_now(), 0), MAX_WAIT);
}

static void step(struct steward *steward)
{
    struct lifelines *lifelines = &steward->lifelines;
    size_t lines = (size_t)lifelines->count;
    struct pollfd *watches = xcalloc(WATCH_LIFELINES + lines, sizeof *watches);
    watches[WATCH_INPUT] = (struct pollfd){steward->wire.in, POLLIN, 0};
    watches[WATCH_OUTPUT] =
        (struct pollfd){steward->wire.unsent.length ? steward->wire.out : -1, POLLOUT, 0};
    watches[WATCH_SIGNALS] = (struct pollfd){steward->signals, POLLIN, 0};
    for (int i = 0; i < WARD_STREAMS; i++)
        watches[WATCH_STREAMS + i] =
            (struct pollfd){wants_output(steward) ? steward->ward.streams[i] : -1, POLLIN, 0};
    for (size_t i = 0; i < lines; i++)
        watches[WATCH_LIFELINES + i] = lifelines->watches[i];
    poll(watches, WATCH_LIFELINES + lines, time_to_wait(steward));
    for (size_t i = 0; i < lines; i++)
        lifelines->watches[i].revents = watches[WATCH_LIFELINES + i].revents;
    for (int i = 0; i < WARD_STREAMS; i++)
        if (watches[WATCH_STREAMS + i].revents)
            relay(steward, i);
    free(watches);
    tend_lifelines(steward);
    take_signals(steward);
    if (has_drained(steward))
        report_end(steward);
    if (steward->is_linked)
        tend_link(steward);
}

static int hold_signals(sigset_t *before)
{
    static const int numbers[] = {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGNAL_TO_KILL};
    sigset_t held;
    sigemptyset(&held);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&held, numbers[i]);
    int fd = signalfd(-1, &held, SFD_NONBLOCK | SFD_CLOEXEC);
    sigaddset(&held, SIGPIPE);
    sigaddset(&held, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &held, before);
    signal(SIGCHLD, SIG_DFL);
    return fd;
}

int steward_run(struct steward *steward)
{
    steward->signals = hold_signals(&steward->ward.mask);
    steward->ward.open_files = file_limit_raise();
    steward->lifelines =
        (struct lifelines){steward->berth.arena, steward->berth.id, steward->link_timeout};
    steward->wire = (struct wire){STDIN_FILENO, STDOUT_FILENO, .heard_at = clock_now()};
    steward->is_linked = true;
    steward->tether = -1;
    steward->stranded_at = steward->drained_at = NEVER;
    for (int fd = STDIN_FILENO; fd <= STDOUT_FILENO; fd++)
        fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
    wire_send_json(&steward->wire, PACKET_ANSWER, NULL);
    /* The login lasts until the clearing up is done, so that the submitter can wait for that. */
    int login = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    while (steward->is_linked || steward->has_ward) {
        step(steward);
        if (login >= 0 && steward->is_let_go) {
            close(login);
            login = -1;
        }
    }
    berth_leave(&steward->berth);
    if (login >= 0)
        close(login);
    if (steward->is_launcher)
        prune_site(steward->berth.arena, steward->berth.root);
    return 0;
}
