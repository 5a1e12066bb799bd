#include "ps/server/keeper.h"

#include "base/loop.h"
#include "base/thread.h"
#include "ps/server/requests.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    /* Then the other clients get their turn. */
    REQUESTS_IN_A_TURN = 4,
    /* A client that has been away for so long will not send a request again. */
    FORGOTTEN_AFTER = 24 * 3600 * 1000,
    /* The same for the next server, whose records would otherwise grow with each short client. */
    HANDED_OVER_FOR = 3600 * 1000,
};

/* It outlasts its connections. The store's lock guards the list, and all but the link. */
struct caller {
    STAILQ_ENTRY(caller) next;
    struct keeper *keeper;
    struct client_record record;
    bool has_changed_rows;
    struct reservation reservation;
    struct link link;
    struct io_watcher *watch;
    millis hung_up_at; /* NEVER while it is connected */
};

STAILQ_HEAD(callers, caller);

struct keeper {
    pthread_t thread;
    uv_loop_t loop;
    uv_async_t bell;
    struct store *store;
    struct recovery *recovery;
    struct callers callers;
    atomic_int connected;

    pthread_mutex_t lock; /* of the two below */
    struct callers arrivals;
    bool stopping;
};

static void hang_up(struct caller *caller)
{
    struct store *store = caller->keeper->store;
    pthread_mutex_lock(&store->lock);
    store_release(store, &caller->reservation);
    caller->hung_up_at = clock_now();
    pthread_mutex_unlock(&store->lock);
    caller->keeper->connected -= caller->watch != NULL;
    io_watcher_free(caller->watch);
    caller->watch = NULL;
    link_close(&caller->link);
}

static bool serve_once(struct caller *caller, uint32_t *length, struct error *error)
{
    struct link *link = &caller->link;
    struct client_record *record = &caller->record;
    struct store *store = caller->keeper->store;
    uint64_t sequence = link->header.sequence;
    bool is_new = sequence > record->last_sequence;
    bool changes_rows = operation_changes_rows(link->header.operation);
    uint64_t age = record->last_sequence - sequence;
    if (!is_new && changes_rows)
        return (age < MAX_IN_FLIGHT && !(record->refused >> age & 1)) ||
               fail(error, ERROR_FAILED,
                    "the server refused a change just before the connection broke");
    bool served = store_serve(store, &caller->reservation, &link->header, link_payload(link),
                              link_payload_to_send(link, sequence), length, error);
    if (is_new) {
        record->refused = record->refused << 1 | !served;
        record->last_sequence = sequence;
    }
    caller->has_changed_rows |= changes_rows;
    if (store->has_changed)
        recovery_count_change(caller->keeper->recovery, store->has_first_dense_values);
    store->has_changed = store->has_first_dense_values = false;
    return served;
}

/* False once the tables are closed. The client then sends the request to the next server. */
static bool answer(struct caller *caller)
{
    struct keeper *keeper = caller->keeper;
    struct header reply = {.sequence = caller->link.header.sequence, .operation = OPERATION_DONE};
    struct error error;
    pthread_mutex_lock(&keeper->store->lock);
    bool is_open = !keeper->recovery->closing;
    bool is_served = is_open && serve_once(caller, &reply.length, &error);
    reply.version = keeper->recovery->version;
    pthread_mutex_unlock(&keeper->store->lock);
    if (!is_open)
        return false;
    if (!is_served) {
        reply.operation = OPERATION_REFUSED;
        reply.count = (uint32_t)error.kind;
        reply.length = (uint32_t)strlen(error.message);
        memcpy(link_payload_to_send(&caller->link, reply.sequence), error.message, reply.length);
    }
    link_post(&caller->link, reply);
    return true;
}

/* No request is read while an answer waits, so a client that does not read holds up only itself. */
static void on_ready(void *context)
{
    struct caller *caller = context;
    enum transfer sending = link_flush(&caller->link);
    enum transfer receiving = TRANSFER_DONE;
    for (int turn = 0; turn < REQUESTS_IN_A_TURN && sending == TRANSFER_DONE; turn++) {
        if ((receiving = link_receive(&caller->link)) != TRANSFER_DONE)
            break;
        sending = answer(caller) ? link_flush(&caller->link) : TRANSFER_BROKEN;
    }
    if (sending == TRANSFER_BROKEN || receiving == TRANSFER_BROKEN)
        hang_up(caller);
    else
        io_watcher_set_events(caller->watch, sending == TRANSFER_DONE ? UV_READABLE : UV_WRITABLE);
}

/* Drops those that are long gone on its way. */
static struct caller *find_caller(struct keeper *keeper, uint64_t client)
{
    millis long_ago = clock_now() - FORGOTTEN_AFTER;
    struct caller *found = NULL;
    struct caller *caller = STAILQ_FIRST(&keeper->callers);
    STAILQ_INIT(&keeper->callers);
    for (struct caller *later; caller; caller = later) {
        later = STAILQ_NEXT(caller, next);
        found = caller->record.client == client ? caller : found;
        if (caller == found || caller->hung_up_at > long_ago)
            STAILQ_INSERT_TAIL(&keeper->callers, caller, next);
        else
            free(caller);
    }
    return found;
}

static void take_in(struct keeper *keeper, struct caller *arrival)
{
    pthread_mutex_lock(&keeper->store->lock);
    struct caller *caller = find_caller(keeper, arrival->record.client);
    if (!caller)
        STAILQ_INSERT_HEAD(&keeper->callers, arrival, next);
    pthread_mutex_unlock(&keeper->store->lock);
    if (caller) {
        hang_up(caller);
        caller->link = arrival->link;
        free(arrival);
    } else {
        caller = arrival;
    }
    pthread_mutex_lock(&keeper->store->lock);
    caller->hung_up_at = NEVER;
    pthread_mutex_unlock(&keeper->store->lock);
    caller->watch = io_watcher_new(&keeper->loop, caller->link.fd, UV_READABLE, on_ready, caller);
}

static void on_bell(uv_async_t *bell)
{
    struct keeper *keeper = bell->data;
    pthread_mutex_lock(&keeper->lock);
    struct caller *arrival = STAILQ_FIRST(&keeper->arrivals);
    bool stopping = keeper->stopping;
    STAILQ_INIT(&keeper->arrivals);
    pthread_mutex_unlock(&keeper->lock);
    for (struct caller *later; arrival; arrival = later) {
        later = STAILQ_NEXT(arrival, next);
        take_in(keeper, arrival);
    }
    if (stopping)
        uv_stop(&keeper->loop);
}

static void *keep(void *context)
{
    struct keeper *keeper = context;
    uv_run(&keeper->loop, UV_RUN_DEFAULT);
    return NULL;
}

static void destroy(struct keeper *keeper)
{
    for (struct caller *caller = STAILQ_FIRST(&keeper->callers), *later; caller; caller = later) {
        later = STAILQ_NEXT(caller, next);
        hang_up(caller);
        free(caller);
    }
    uv_close((uv_handle_t *)&keeper->bell, NULL);
    uv_run(&keeper->loop, UV_RUN_DEFAULT);
    uv_loop_close(&keeper->loop);

    pthread_mutex_destroy(&keeper->lock);
    free(keeper);
}

static void add_records(struct keeper *keeper, const struct buffer *records)
{
    for (size_t at = 0; at < records->length; at += sizeof(struct client_record)) {
        struct caller *caller = xcalloc(1, sizeof *caller);
        *caller = (struct caller){
            .keeper = keeper, .has_changed_rows = true, .link.fd = -1, .hung_up_at = clock_now()};
        memcpy(&caller->record, records->data + at, sizeof caller->record);
        STAILQ_INSERT_TAIL(&keeper->callers, caller, next);
    }
}

struct keeper *keeper_start(struct store *store, struct recovery *recovery,
                            const struct buffer *records)
{
    struct keeper *keeper = xcalloc(1, sizeof *keeper);
    if (uv_loop_init(&keeper->loop) < 0) {
        free(keeper);
        return NULL;
    }
    uv_async_init(&keeper->loop, &keeper->bell, on_bell);
    keeper->bell.data = keeper;
    pthread_mutex_init(&keeper->lock, NULL);
    STAILQ_INIT(&keeper->callers);
    STAILQ_INIT(&keeper->arrivals);
    keeper->store = store;
    keeper->recovery = recovery;
    add_records(keeper, records);
    if (thread_create(&keeper->thread, keep, keeper))
        return keeper;
    destroy(keeper);
    return NULL;
}

void keeper_list_records(const struct keeper *keeper, struct buffer *records)
{
    millis long_ago = clock_now() - HANDED_OVER_FOR;
    for (const struct caller *caller = STAILQ_FIRST(&keeper->callers); caller;
         caller = STAILQ_NEXT(caller, next))
        if (caller->has_changed_rows && caller->hung_up_at > long_ago)
            buffer_append(records, &caller->record, sizeof caller->record);
}

void keeper_expect(struct keeper *keeper, int callers)
{
    keeper->connected += callers;
}

void keeper_hand_over(struct keeper *keeper, uint64_t client, const struct link *link)
{
    struct caller *arrival = xcalloc(1, sizeof *arrival);
    *arrival = (struct caller){.keeper = keeper, .record.client = client, .link = *link};
    pthread_mutex_lock(&keeper->lock);
    STAILQ_INSERT_TAIL(&keeper->arrivals, arrival, next);
    pthread_mutex_unlock(&keeper->lock);
    uv_async_send(&keeper->bell);
}

bool keeper_has_callers(const struct keeper *keeper)
{
    return keeper->connected > 0;
}

void keeper_stop(struct keeper *keeper)
{
    pthread_mutex_lock(&keeper->lock);
    keeper->stopping = true;
    pthread_mutex_unlock(&keeper->lock);
    uv_async_send(&keeper->bell);
    pthread_join(keeper->thread, NULL);
    destroy(keeper);
}
