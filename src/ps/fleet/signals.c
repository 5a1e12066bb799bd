#include "ps/fleet/signals.h"

#include "base/log.h"
#include "base/signals.h"
#include "base/thread.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static const int signal_numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};

struct watched_server {
    struct watched_server *next;
    struct ps_server *server;
    struct save_tracker *tracker; /* of that server */
    atomic_bool is_cancelled;
};

static struct {
    _Atomic pid_t process; /* that has the thread */
    sem_t wakeup;
    atomic_uint pending; /* a bit for each of `signal_numbers` */
    atomic_bool has_failed;
    struct sigaction earlier[COUNT_OF(signal_numbers)];

    /* The thread holds the first for all that it does about a signal. A change of the list takes
     * both, so the second is enough to read it. */
    pthread_mutex_t lock, list_lock;
    struct watched_server *servers;
} watch = {.lock = PTHREAD_MUTEX_INITIALIZER, .list_lock = PTHREAD_MUTEX_INITIALIZER};

static void call_earlier_handler(size_t index, siginfo_t *info, void *context)
{
    const struct sigaction *earlier = &watch.earlier[index];
    info->si_value.sival_ptr = NULL; /* for a handler that calls this one in turn */
    if (earlier->sa_handler == SIG_DFL) {
        signal(signal_numbers[index], SIG_DFL);
        raise(signal_numbers[index]);
    } else if (earlier->sa_handler != SIG_IGN && (earlier->sa_flags & SA_SIGINFO)) {
        earlier->sa_sigaction(signal_numbers[index], info, context);
    } else if (earlier->sa_handler != SIG_IGN) {
        earlier->sa_handler(signal_numbers[index]);
    }
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    int saved = errno;
    size_t index = 0;
    while (signal_numbers[index] != number)
        index++;
    bool is_own = info && info->si_code == SI_QUEUE && info->si_pid == getpid();
    /* A forked child has the handler, and not the thread. */
    if (info && (getpid() != watch.process || (is_own && info->si_value.sival_ptr == &watch))) {
        call_earlier_handler(index, info, context);
    } else if (!is_own) {
        watch.pending |= 1U << index;
        sem_post(&watch.wakeup);
    }
    errno = saved;
}

static bool is_handled_here(int number)
{
    struct sigaction current;
    return sigaction(number, NULL, &current) == 0 && current.sa_sigaction == on_signal;
}

static void save(const struct watched_server *watched, int number)
{
    struct error error;
    int index = watched->tracker->setup->index;
    if (ps_server_save_last(watched->server, true, &error)) {
        log_info("server %d has saved its tables on %s", index, signal_name(number));
        return;
    }
    watch.has_failed = true;
    log_warning("server %d could not save on %s, and any earlier checkpoint stands: %s", index,
                signal_name(number), error.message);
}

static void end_servers(size_t index)
{
    struct watched_server *each;
    for (each = watch.servers; each; each = each->next)
        save_tracker_note_signal(each->tracker);
    for (each = watch.servers; each; each = each->next)
        ps_server_await_workers(each->server, &each->is_cancelled);
    for (each = watch.servers; each; each = each->next)
        if (each->tracker->setup->settings->checkpoints.dir)
            save_tracker_close_tables(each->tracker);
    for (each = watch.servers; each; each = each->next)
        if (each->tracker->setup->settings->checkpoints.dir)
            save(each, signal_numbers[index]);
    /* As a signal, so that it interrupts what the script's own thread is waiting for. */
    sigqueue(getpid(), signal_numbers[index], (union sigval){.sival_ptr = &watch});
    for (each = watch.servers; each; each = each->next)
        if (each->tracker->setup->kind == ROLE_EMBEDDED &&
            watch.earlier[index].sa_handler != SIG_DFL)
            ps_server_reopen_tables(each->server);
}

static void *run_signal_thread(void *context)
{
    for (;;) {
        sem_wait(&watch.wakeup);
        pthread_mutex_lock(&watch.lock);
        unsigned pending = atomic_exchange(&watch.pending, 0);
        for (size_t index = 0; index < COUNT_OF(signal_numbers); index++)
            if (pending >> index & 1)
                end_servers(index);
        pthread_mutex_unlock(&watch.lock);
    }
    return context;
}

static void reset_after_fork(void)
{
    pthread_mutex_init(&watch.lock, NULL);
    pthread_mutex_init(&watch.list_lock, NULL);
    watch.servers = NULL;
    watch.pending = 0;
}

/* The thread lasts as long as the process, so that a pending signal is always raised again. */
static bool start_thread(void)
{
    pthread_t thread;
    if (watch.process == getpid())
        return true;
    sem_init(&watch.wakeup, 0, 0);
    if (!thread_create(&thread, run_signal_thread, NULL))
        return false;
    pthread_detach(thread);
    if (!watch.process)
        pthread_atfork(NULL, NULL, reset_after_fork);
    watch.process = getpid();
    return true;
}

/* A script with a server inside it may have its own use for any but SIGTERM. */
static bool is_termination(enum role_kind kind, int number, const struct sigaction *earlier)
{
    if (number == SIGTERM)
        return true;
    return kind == ROLE_EMBEDDED ? number != SIGINT && earlier->sa_handler == SIG_DFL
                                 : earlier->sa_handler != SIG_IGN;
}

static void install_handlers(enum role_kind kind)
{
    static const struct sigaction ours = {.sa_sigaction = on_signal,
                                          .sa_flags = SA_RESTART | SA_SIGINFO};
    for (size_t i = 0; i < COUNT_OF(signal_numbers); i++) {
        if (is_handled_here(signal_numbers[i]))
            continue;
        sigaction(signal_numbers[i], NULL, &watch.earlier[i]);
        if (is_termination(kind, signal_numbers[i], &watch.earlier[i]))
            sigaction(signal_numbers[i], &ours, NULL);
    }
}

void signals_watch(struct ps_server *server)
{
    pthread_mutex_lock(&watch.lock);
    if (start_thread()) {
        struct watched_server *added = xcalloc(1, sizeof *added);
        pthread_mutex_lock(&watch.list_lock);
        *added = (struct watched_server){
            .next = watch.servers, .server = server, .tracker = ps_server_tracker(server)};
        watch.servers = added;
        pthread_mutex_unlock(&watch.list_lock);
        install_handlers(added->tracker->setup->kind);
    }
    pthread_mutex_unlock(&watch.lock);
}

static struct watched_server **find_entry(const struct ps_server *server)
{
    struct watched_server **entry = &watch.servers;
    while (*entry && (*entry)->server != server)
        entry = &(*entry)->next;
    return entry;
}

void signals_unwatch(const struct ps_server *server)
{
    pthread_mutex_lock(&watch.list_lock);
    struct watched_server *found = *find_entry(server);
    pthread_mutex_unlock(&watch.list_lock);
    if (!found)
        return;
    found->is_cancelled = true;
    pthread_mutex_lock(&watch.lock);
    pthread_mutex_lock(&watch.list_lock);
    *find_entry(server) = found->next;
    pthread_mutex_unlock(&watch.list_lock);
    for (size_t i = 0; !watch.servers && i < COUNT_OF(signal_numbers); i++)
        if (is_handled_here(signal_numbers[i]))
            sigaction(signal_numbers[i], &watch.earlier[i], NULL);
    pthread_mutex_unlock(&watch.lock);
    free(found);
}

bool signals_save_has_failed(void)
{
    return watch.has_failed;
}
