#include "ps/fleet/signals.h"

#include "base/log.h"
#include "base/signals.h"
#include "base/thread.h"
#include "ps/server/last_save.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

static const int numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};

struct watched_server {
    struct watched_server *next;
    struct signal_watch setup;
    atomic_bool is_called_off;
};

static struct {
    _Atomic pid_t process; /* that has the thread */
    sem_t bell;
    atomic_uint pending; /* a bit for each of `numbers` */
    atomic_bool has_failed;
    struct sigaction earlier[COUNT_OF(numbers)];

    /* The thread holds the first for all that it does about a signal. A change of the list takes
     * both, so the second is enough to read it. */
    pthread_mutex_t lock, list_lock;
    struct watched_server *servers;
} watch = {.lock = PTHREAD_MUTEX_INITIALIZER, .list_lock = PTHREAD_MUTEX_INITIALIZER};

static void act_as_before(size_t which, siginfo_t *info, void *context)
{
    const struct sigaction *earlier = &watch.earlier[which];
    info->si_value.sival_ptr = NULL; /* for a handler that calls this one in turn */
    if (earlier->sa_handler == SIG_DFL) {
        signal(numbers[which], SIG_DFL);
        raise(numbers[which]);
    } else if (earlier->sa_handler != SIG_IGN && (earlier->sa_flags & SA_SIGINFO)) {
        earlier->sa_sigaction(numbers[which], info, context);
    } else if (earlier->sa_handler != SIG_IGN) {
        earlier->sa_handler(numbers[which]);
    }
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    int saved = errno;
    size_t which = 0;
    while (numbers[which] != number)
        which++;
    bool is_own = info && info->si_code == SI_QUEUE && info->si_pid == getpid();
    /* A forked child has the handler, and not the thread. */
    if (info && (getpid() != watch.process || (is_own && info->si_value.sival_ptr == &watch))) {
        act_as_before(which, info, context);
    } else if (!is_own) {
        watch.pending |= 1U << which;
        sem_post(&watch.bell);
    }
    errno = saved;
}

static bool is_handled_here(int number)
{
    struct sigaction present;
    return sigaction(number, NULL, &present) == 0 && present.sa_sigaction == on_signal;
}

static void save(const struct signal_watch *setup, int number)
{
    struct error error;
    if (ps_server_save_last(setup->server, true, &error)) {
        log_info("server %d has saved its tables on %s", setup->index, signal_name(number));
        return;
    }
    watch.has_failed = true;
    log_warning("server %d could not save on %s, and any earlier checkpoint stands: %s",
                setup->index, signal_name(number), error.message);
}

static void end_servers(size_t which)
{
    struct watched_server *each;
    for (each = watch.servers; each; each = each->next)
        ps_server_note_signal(each->setup.server);
    for (each = watch.servers; each; each = each->next)
        ps_server_await_workers(each->setup.server, &each->is_called_off);
    for (each = watch.servers; each; each = each->next)
        if (each->setup.saves)
            ps_server_close_tables(each->setup.server);
    for (each = watch.servers; each; each = each->next)
        if (each->setup.saves)
            save(&each->setup, numbers[which]);
    /* As a signal, so that it interrupts what the script's own thread is waiting for. */
    sigqueue(getpid(), numbers[which], (union sigval){.sival_ptr = &watch});
    for (each = watch.servers; each; each = each->next)
        if (each->setup.is_embedded && watch.earlier[which].sa_handler != SIG_DFL)
            ps_server_reopen_tables(each->setup.server);
}

static void *await_signals(void *context)
{
    for (;;) {
        sem_wait(&watch.bell);
        pthread_mutex_lock(&watch.lock);
        unsigned pending = atomic_exchange(&watch.pending, 0);
        for (size_t which = 0; which < COUNT_OF(numbers); which++)
            if (pending >> which & 1)
                end_servers(which);
        pthread_mutex_unlock(&watch.lock);
    }
    return context;
}

static void forget_after_fork(void)
{
    pthread_mutex_init(&watch.lock, NULL);
    pthread_mutex_init(&watch.list_lock, NULL);
    watch.servers = NULL;
    watch.pending = 0;
}

/* The thread lasts as long as the process, so that a signal is never left with nobody to send it
 * on. */
static bool start_thread(void)
{
    pthread_t thread;
    if (watch.process == getpid())
        return true;
    sem_init(&watch.bell, 0, 0);
    if (!thread_create(&thread, await_signals, NULL))
        return false;
    pthread_detach(thread);
    if (!watch.process)
        pthread_atfork(NULL, NULL, forget_after_fork);
    watch.process = getpid();
    return true;
}

/* A script with a server inside it may have its own use for any but SIGTERM. */
static bool means_the_end(const struct signal_watch *setup, int number,
                          const struct sigaction *earlier)
{
    if (number == SIGTERM)
        return true;
    return setup->is_embedded ? number != SIGINT && earlier->sa_handler == SIG_DFL
                              : earlier->sa_handler != SIG_IGN;
}

static void take_over_signals(const struct signal_watch *setup)
{
    static const struct sigaction ours = {.sa_sigaction = on_signal,
                                          .sa_flags = SA_RESTART | SA_SIGINFO};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        if (is_handled_here(numbers[i]))
            continue;
        sigaction(numbers[i], NULL, &watch.earlier[i]);
        if (means_the_end(setup, numbers[i], &watch.earlier[i]))
            sigaction(numbers[i], &ours, NULL);
    }
}

void signals_watch(struct signal_watch setup)
{
    pthread_mutex_lock(&watch.lock);
    if (start_thread()) {
        struct watched_server *added = xcalloc(1, sizeof *added);
        pthread_mutex_lock(&watch.list_lock);
        *added = (struct watched_server){.next = watch.servers, .setup = setup};
        watch.servers = added;
        pthread_mutex_unlock(&watch.list_lock);
        take_over_signals(&setup);
    }
    pthread_mutex_unlock(&watch.lock);
}

static struct watched_server **link_to(const struct ps_server *server)
{
    struct watched_server **link = &watch.servers;
    while (*link && (*link)->setup.server != server)
        link = &(*link)->next;
    return link;
}

void signals_unwatch(const struct ps_server *server)
{
    pthread_mutex_lock(&watch.list_lock);
    struct watched_server *found = *link_to(server);
    pthread_mutex_unlock(&watch.list_lock);
    if (!found)
        return;
    found->is_called_off = true;
    pthread_mutex_lock(&watch.lock);
    pthread_mutex_lock(&watch.list_lock);
    *link_to(server) = found->next;
    pthread_mutex_unlock(&watch.list_lock);
    for (size_t i = 0; !watch.servers && i < COUNT_OF(numbers); i++)
        if (is_handled_here(numbers[i]))
            sigaction(numbers[i], &watch.earlier[i], NULL);
    pthread_mutex_unlock(&watch.lock);
    free(found);
}

bool signals_save_has_failed(void)
{
    return watch.has_failed;
}
