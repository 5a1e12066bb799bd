#include "ps/server/io_thread.h"

#include "base/loop.h"
#include "base/thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum {
    /* Then the other clients get their turn. */
    REQUESTS_PER_TURN = 4,
    /* A client that has been away for this long will not retransmit. */
    SESSION_EXPIRY_MS = 24 * 3600 * 1000,
    /* The same for the next server, whose records would otherwise grow with each short client. */
    HANDOVER_EXPIRY_MS = 3600 * 1000,
};

/* It outlives its connections. The shard's lock guards the list, and all but the connection. */
struct client_session {
    STAILQ_ENTRY(client_session) next;
    struct io_thread *io;
    struct dedup_record record;
    bool has_changed_rows;
    struct row_reservation reservation;
    struct data_conn conn;
    struct io_watcher *watcher;
    millis disconnected_at; /* NEVER while it is connected */
};

STAILQ_HEAD(client_sessions, client_session);

struct io_thread {
    struct thread thread;
    uv_loop_t loop;
    uv_async_t wakeup;
    struct shard *shard;
    struct save_tracker *tracker;
    struct client_sessions sessions;
    atomic_int connected;

    pthread_mutex_t lock; /* of `incoming` */
    struct client_sessions incoming;
};

static void disconnect(struct client_session *session)
{
    struct shard *shard = session->io->shard;
    pthread_mutex_lock(&shard->lock);
    shard_release(shard, &session->reservation);
    session->disconnected_at = clock_now();
    pthread_mutex_unlock(&shard->lock);
    session->io->connected -= session->watcher != NULL;
    io_watcher_free(session->watcher);
    session->watcher = NULL;
    data_conn_close(&session->conn);
}

static bool serve_once(struct client_session *session, uint32_t *length, struct error *error)
{
    struct data_conn *conn = &session->conn;
    struct dedup_record *record = &session->record;
    struct shard *shard = session->io->shard;
    uint64_t sequence = conn->header.sequence;
    bool is_new = sequence > record->last_sequence;
    bool changes_rows = operation_changes_rows(conn->header.operation);
    uint64_t age = record->last_sequence - sequence;
    if (!is_new && changes_rows) {
        if (age >= MAX_IN_FLIGHT || (record->refused >> age & 1))
            return fail(error, ERROR_FAILED,
                        "the server refused a change just before the connection broke");
        return true;
    }
    bool served = shard_serve(shard, &session->reservation, &conn->header, data_conn_payload(conn),
                              data_conn_payload_to_send(conn, sequence), length, error);
    if (is_new) {
        record->refused = record->refused << 1 | !served;
        record->last_sequence = sequence;
    }
    session->has_changed_rows |= changes_rows;
    if (shard->has_changed)
        save_tracker_count_change(session->io->tracker, shard->has_first_dense_values);
    shard->has_changed = shard->has_first_dense_values = false;
    return served;
}

/* False once the tables are closed. The client then retransmits to this server's successor. */
static bool respond(struct client_session *session)
{
    struct io_thread *io = session->io;
    struct data_header response = {.sequence = session->conn.header.sequence,
                                   .operation = OPERATION_DONE};
    struct error error;
    pthread_mutex_lock(&io->shard->lock);
    if (io->tracker->close_id) {
        pthread_mutex_unlock(&io->shard->lock);
        return false;
    }
    bool is_served = serve_once(session, &response.length, &error);
    response.version = io->tracker->version;
    pthread_mutex_unlock(&io->shard->lock);
    if (!is_served) {
        response.operation = OPERATION_REFUSED;
        response.count = (uint32_t)error.kind;
        response.length = (uint32_t)strlen(error.message);
        memcpy(data_conn_payload_to_send(&session->conn, response.sequence), error.message,
               response.length);
    }
    data_conn_queue(&session->conn, response);
    return true;
}

/* Back-pressure: no request is read while a response is unsent, so a client that does not read
 * blocks only itself. */
static void on_ready(void *context)
{
    struct client_session *session = context;
    enum transfer_status sending = data_conn_flush(&session->conn);
    enum transfer_status receiving = TRANSFER_DONE;
    for (int turn = 0; turn < REQUESTS_PER_TURN && sending == TRANSFER_DONE; turn++) {
        receiving = data_conn_receive(&session->conn);
        if (receiving != TRANSFER_DONE)
            break;
        sending = respond(session) ? data_conn_flush(&session->conn) : TRANSFER_BROKEN;
    }
    if (sending == TRANSFER_BROKEN || receiving == TRANSFER_BROKEN)
        disconnect(session);
    else
        io_watcher_set_events(session->watcher,
                              sending == TRANSFER_DONE ? UV_READABLE : UV_WRITABLE);
}

/* Also frees the sessions that have expired. */
static struct client_session *find_session(struct io_thread *io, uint64_t client)
{
    millis cutoff = clock_now() - SESSION_EXPIRY_MS;
    struct client_session *found = NULL;
    struct client_session *session = STAILQ_FIRST(&io->sessions);
    STAILQ_INIT(&io->sessions);
    for (struct client_session *following; session; session = following) {
        following = STAILQ_NEXT(session, next);
        found = session->record.client == client ? session : found;
        if (session == found || session->disconnected_at > cutoff)
            STAILQ_INSERT_TAIL(&io->sessions, session, next);
        else
            free(session);
    }
    return found;
}

static void attach(struct io_thread *io, struct client_session *added)
{
    pthread_mutex_lock(&io->shard->lock);
    struct client_session *session = find_session(io, added->record.client);
    if (!session)
        STAILQ_INSERT_HEAD(&io->sessions, added, next);
    pthread_mutex_unlock(&io->shard->lock);
    if (session) {
        disconnect(session);
        session->conn = added->conn;
        free(added);
    } else {
        session = added;
    }
    pthread_mutex_lock(&io->shard->lock);
    session->disconnected_at = NEVER;
    pthread_mutex_unlock(&io->shard->lock);
    session->watcher = io_watcher_new(&io->loop, session->conn.fd, UV_READABLE, on_ready, session);
}

static void on_wakeup(uv_async_t *wakeup)
{
    struct io_thread *io = wakeup->data;
    pthread_mutex_lock(&io->lock);
    struct client_session *added = STAILQ_FIRST(&io->incoming);
    STAILQ_INIT(&io->incoming);
    pthread_mutex_unlock(&io->lock);
    for (struct client_session *following; added; added = following) {
        following = STAILQ_NEXT(added, next);
        attach(io, added);
    }
}

static void on_stop(void *context)
{
    struct io_thread *io = context;
    on_wakeup(&io->wakeup); /* so that the last connections are closed with the rest */
    uv_stop(&io->loop);
}

static void *run_loop(void *context)
{
    struct io_thread *io = context;
    struct io_watcher *stop =
        io_watcher_new(&io->loop, io->thread.stop_fd, UV_READABLE, on_stop, io);
    uv_run(&io->loop, UV_RUN_DEFAULT);
    io_watcher_free(stop);
    return NULL;
}

static void destroy(struct io_thread *io)
{
    for (struct client_session *session = STAILQ_FIRST(&io->sessions), *following; session;
         session = following) {
        following = STAILQ_NEXT(session, next);
        disconnect(session);
        free(session);
    }
    uv_close((uv_handle_t *)&io->wakeup, NULL);
    uv_run(&io->loop, UV_RUN_DEFAULT);
    uv_loop_close(&io->loop);
    pthread_mutex_destroy(&io->lock);
    free(io);
}

static void add_records(struct io_thread *io, const struct buffer *records)
{
    for (size_t at = 0; at < records->length; at += sizeof(struct dedup_record)) {
        struct client_session *session = xcalloc(1, sizeof *session);
        *session = (struct client_session){
            .io = io, .has_changed_rows = true, .conn.fd = -1, .disconnected_at = clock_now()};
        memcpy(&session->record, records->data + at, sizeof session->record);
        STAILQ_INSERT_TAIL(&io->sessions, session, next);
    }
}

struct io_thread *io_thread_start(struct shard *shard, struct save_tracker *tracker,
                                  const struct buffer *records)
{
    struct io_thread *io = xcalloc(1, sizeof *io);
    if (uv_loop_init(&io->loop) < 0) {
        free(io);
        return NULL;
    }
    uv_async_init(&io->loop, &io->wakeup, on_wakeup);
    io->wakeup.data = io;
    pthread_mutex_init(&io->lock, NULL);
    STAILQ_INIT(&io->sessions);
    STAILQ_INIT(&io->incoming);
    io->shard = shard;
    io->tracker = tracker;
    add_records(io, records);
    if (thread_start(&io->thread, run_loop, io))
        return io;
    destroy(io);
    return NULL;
}

void io_thread_list_records(const struct io_thread *io, struct buffer *records)
{
    millis cutoff = clock_now() - HANDOVER_EXPIRY_MS;
    for (const struct client_session *session = STAILQ_FIRST(&io->sessions); session;
         session = STAILQ_NEXT(session, next))
        if (session->has_changed_rows && session->disconnected_at > cutoff)
            buffer_append(records, &session->record, sizeof session->record);
}

void io_thread_count_client(struct io_thread *io, int count)
{
    io->connected += count;
}

void io_thread_add_conn(struct io_thread *io, uint64_t client, const struct data_conn *conn)
{
    struct client_session *added = xcalloc(1, sizeof *added);
    *added = (struct client_session){.io = io, .record.client = client, .conn = *conn};
    pthread_mutex_lock(&io->lock);
    STAILQ_INSERT_TAIL(&io->incoming, added, next);
    pthread_mutex_unlock(&io->lock);
    uv_async_send(&io->wakeup);
}

bool io_thread_has_clients(const struct io_thread *io)
{
    return io->connected > 0;
}

void io_thread_stop(struct io_thread *io)
{
    thread_stop(&io->thread);
    destroy(io);
}
