#include "supervise/state/service.h"

#include "base/log.h"
#include "base/net/unix_socket.h"
#include "supervise/state/store.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_STORES = 1024,
    MAX_LINKS_PER_WORKER = 16,
    /* The rest of the grace time is for the workers to exit, and for the save. */
    FINAL_SNAPSHOT_SHARE = 3,
    MAX_LAST_MESSAGES = 64,
    STAT_BLOCK_BYTES = 512,
};

struct worker_link {
    LIST_ENTRY(worker_link) link;
    struct state_service *service;
    int fd;
    struct io_watcher *watcher;
    struct state_store *store; /* NULL until its hello */
    int local_rank;
};

struct state_service {
    struct store_context context;
    struct node *node;
    LIST_HEAD(, state_store) stores; /* the one that was opened last comes first */
    int store_count;
    LIST_HEAD(, worker_link) links;
    int link_count;

    bool has_attempt;
    struct arena attempt_arena;
    struct holder_placement placement; /* with no `address` until it is needed */
    const char *refusal;               /* why this attempt's state cannot be held, or NULL */
    bool is_stopping, has_fault;
    int finished_rank; /* the local rank of one that has exited with 0, or -1 */
    bool has_had_hello;

    struct timer *final_snapshot_timer;
    loop_callback *send_signal; /* while it waits for the last step */
    void *signal_context;
    loop_callback *on_finished; /* while it waits for the final saves */
    void *finish_context;
};

#define FOR_EACH_STORE(store, service)                                           \
    for (struct state_store * (store) = LIST_FIRST(&(service)->stores); (store); \
         (store) = LIST_NEXT(store, link))

/* Stores */

static struct state_store *find_store(const struct state_service *service, uint64_t key)
{
    FOR_EACH_STORE (store, service)
        if (store->key == key)
            return store;
    return NULL;
}

static struct holder *find_holder(void *service, uint64_t key)
{
    struct state_store *store = find_store(service, key);
    return store ? &store->holder : NULL;
}

/* Memory that is promised to a slot, and that the kernel does not count yet. */
static uint64_t untouched_bytes(void *context)
{
    uint64_t bytes = 0;
    FOR_EACH_STORE (store, (struct state_service *)context) {
        FOR_EACH_SLOT (slot, &store->holder.slots) {
            struct stat status;
            if (fstat(slot->fd, &status) == 0 &&
                status.st_blocks * STAT_BLOCK_BYTES < status.st_size)
                bytes += (uint64_t)(status.st_size - status.st_blocks * STAT_BLOCK_BYTES);
        }
    }
    return bytes;
}

/* Starts what the first store of an attempt needs. */
static bool prepare(struct state_service *service)
{
    struct store_context *context = &service->context;
    const struct generation *generation = node_generation(service->node);
    if (!context->inbox && !(context->inbox = inbox_new(context->supervisor->loop)))
        return false;
    if (service->placement.nodes > 1 && !context->peers)
        context->peers =
            memory_peers_open((struct memory_peers_setup){.loop = context->supervisor->loop,
                                                          .inbox = context->inbox,
                                                          .spec = context->supervisor->spec,
                                                          .find_holder = find_holder,
                                                          .context = service},
                              generation->address);
    if (!service->placement.address)
        service->placement.address =
            memory_peers_address(context->peers, &service->attempt_arena, generation->address);
    return service->placement.nodes == 1 || context->peers;
}

static struct state_store *get_store(struct state_service *service, uint64_t key)
{
    struct state_store *store = find_store(service, key);
    if (store || !service->has_attempt || service->refusal || service->store_count == MAX_STORES ||
        !prepare(service))
        return store;
    store = store_new(&service->context, key);
    store_begin_attempt(store, service->placement);
    LIST_INSERT_HEAD(&service->stores, store, link);
    service->store_count++;
    return store;
}

static void relay(void *context, const struct state_message *message, bool is_to_all)
{
    struct state_service *service = context;
    struct arena arena = {0};
    member_send(node_member(service->node),
                (struct message){.kind = MESSAGE_STATE,
                                 .value = is_to_all,
                                 .payload = state_message_format(message, &arena)});
    arena_free(&arena);
}

void state_service_receive(struct state_service *service, const struct message *message)
{
    struct arena arena = {0};
    struct state_message parsed;
    struct state_store *store = NULL;
    if (state_message_parse(&parsed, &arena, message->payload, strlen(message->payload)))
        store = get_store(service, parsed.key);
    if (store)
        store_receive_from_node(store, &parsed, message->value);
    arena_free(&arena);
}

/* Stopping and finishing */

static void release_signal(void *context)
{
    struct state_service *service = context;
    loop_callback *send_signal = service->send_signal;
    service->send_signal = NULL;
    timer_free(service->final_snapshot_timer);
    service->final_snapshot_timer = NULL;
    send_signal(service->signal_context);
    FOR_EACH_STORE (store, service)
        store_resume(store);
}

static void on_change(void *context)
{
    struct state_service *service = context;
    bool has_caught_up = true;
    bool is_saving = false;
    const struct state_store *latest = LIST_FIRST(&service->stores);
    FOR_EACH_STORE (store, service) {
        has_caught_up &= store_has_caught_up(store);
        is_saving |= store_is_saving(store);
        /* A script that goes on to another directory needs this one's memory no more. */
        if (store != latest && store_has_workers(latest) && !store_has_workers(store) &&
            !store_has_unsaved(store))
            holder_drop_all(&store->holder);
    }
    if (service->send_signal && has_caught_up)
        release_signal(service);
    loop_callback *on_finished = service->on_finished;
    if (on_finished && !is_saving) {
        service->on_finished = NULL;
        on_finished(service->finish_context);
    }
}

bool state_service_stop(struct state_service *service, bool has_fault, loop_callback *send_signal,
                        void *context)
{
    const struct supervisor_state *supervisor = service->context.supervisor;
    millis limit = supervisor->spec->lifecycle.shutdown_timeout / FINAL_SNAPSHOT_SHARE;
    millis wait = 0;
    FOR_EACH_STORE (store, service) {
        holder_note_stop(&store->holder, has_fault);
        if (!has_fault && !service->is_stopping)
            wait = clock_later(wait, store_request_final_snapshot(store, limit));
    }
    if (has_fault && service->context.peers)
        memory_peers_cancel(service->context.peers);
    service->is_stopping = true;
    service->has_fault |= has_fault;
    service->send_signal = send_signal;
    service->signal_context = context;
    if (wait == 0) {
        release_signal(service);
        return false;
    }
    service->final_snapshot_timer = timer_new(supervisor->loop, release_signal, service);
    timer_set(service->final_snapshot_timer, clock_now() + wait);
    return true;
}

void state_service_finish(struct state_service *service, bool is_needed, loop_callback *done,
                          void *context)
{
    service->on_finished = done;
    service->finish_context = context;
    FOR_EACH_STORE (store, service) {
        store->is_needed = is_needed;
        store_save(store, SAVE_FINAL);
    }
    on_change(service);
}

void state_service_save(struct state_service *service, loop_callback *done, void *context)
{
    service->on_finished = done;
    service->finish_context = context;
    FOR_EACH_STORE (store, service)
        store_save(store, SAVE_IN_CASE);
    on_change(service);
}

void state_service_interrupt(struct state_service *service)
{
    if (!service->on_finished)
        return;
    FOR_EACH_STORE (store, service)
        store_cancel_save(store);
    on_change(service);
}

const char *state_service_failure(const struct state_service *service)
{
    FOR_EACH_STORE (store, service)
        if (store_failure(store))
            return store_failure(store);
    return NULL;
}

/* Workers */

static void close_link(struct worker_link *link)
{
    if (link->store)
        store_remove_worker(link->store, link->local_rank);
    LIST_REMOVE(link, link);
    link->service->link_count--;
    io_watcher_free(link->watcher);
    close(link->fd);
    free(link);
}

/* As state_message_receive(). A worker has no descriptors to pass. */
static int receive(const struct worker_link *link, struct state_message *message,
                   struct arena *arena)
{
    int fds[PART_KIND_COUNT];
    int result = state_message_receive(link->fd, message, arena, fds);
    for (int i = 0; i < PART_KIND_COUNT; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    return result;
}

/* Those of one rank to `store`, or with NULL all. What they have sent still counts. */
static void close_links(struct state_service *service, const struct state_store *store,
                        int local_rank)
{
    for (struct worker_link *link = LIST_FIRST(&service->links), *next; link; link = next) {
        next = LIST_NEXT(link, link);
        if (store && (link->store != store || link->local_rank != local_rank))
            continue;
        struct arena arena = {0};
        struct state_message message;
        for (int i = 0; link->store && i < MAX_LAST_MESSAGES && receive(link, &message, &arena) > 0;
             i++)
            store_receive_from_worker(link->store, link->local_rank, &message);
        arena_free(&arena);
        close_link(link);
    }
}

/* Why the launcher cannot hold this worker's state, or NULL. */
static const char *check_hello(struct state_service *service, const struct state_message *hello,
                               struct arena *arena)
{
    const struct holder_placement *at = &service->placement;
    int local_rank = hello->part.index - at->first_rank;
    if (!service->has_attempt || hello->generation != node_generation(service->node)->number)
        return "its attempt is over";
    if (service->refusal)
        return service->refusal;
    if (hello->kind != STATE_HELLO || !hello->dir || hello->part.count != at->world_size ||
        local_rank < 0 || local_rank >= at->ranks)
        return arena_printf(arena, "this is rank %d of %d, which the launcher has not started",
                            hello->part.index, hello->part.count);
    return get_store(service, hello->key) ? NULL : "it has too many directories open";
}

static void on_hello(struct worker_link *link, const struct state_message *hello,
                     struct arena *arena)
{
    struct state_service *service = link->service;
    const char *refusal = check_hello(service, hello, arena);
    if (refusal) {
        state_message_send(
            link->fd, &(struct state_message){.kind = STATE_WELCOME, .text = refusal}, NULL, 0);
        return;
    }
    struct state_store *store = find_store(service, hello->key);
    int local_rank = hello->part.index - service->placement.first_rank;
    const struct state_store *last = LIST_FIRST(&service->stores);
    while (last && (last == store || !store_has_unsaved(last)))
        last = LIST_NEXT(last, link);
    if (!service->has_had_hello && !store->dir && last)
        log_warning("the last attempt kept its state in %s, and this one opens %s; a directory "
                    "whose name changes with each start is never restored from",
                    last->dir, hello->dir);
    service->has_had_hello = true;
    close_links(service, store, local_rank);
    link->store = store;
    link->local_rank = local_rank;
    store_add_worker(store, local_rank, link->fd, hello->dir);
    LIST_REMOVE(store, link);
    LIST_INSERT_HEAD(&service->stores, store, link);
    FOR_EACH_STORE (earlier, service)
        if (!store_has_workers(earlier))
            store_save(earlier, SAVE_IN_CASE);
}

static void on_link_readable(void *context)
{
    struct worker_link *link = context;
    struct arena arena = {0};
    struct state_message message;
    int result = receive(link, &message, &arena);
    if (result > 0 && link->store) {
        store_receive_from_worker(link->store, link->local_rank, &message);
        if (message.kind == STATE_OPEN && link->service->finished_rank >= 0)
            store_note_finished(link->store, link->service->finished_rank);
    } else if (result > 0) {
        on_hello(link, &message, &arena);
    } else if (result < 0) {
        close_link(link);
    }
    arena_free(&arena);
}

void state_service_note_finished(struct state_service *service, int local_rank)
{
    if (!service->has_attempt || service->refusal || local_rank >= service->placement.ranks)
        return;
    service->finished_rank = local_rank;
    FOR_EACH_STORE (store, service) {
        close_links(service, store, local_rank);
        store_note_finished(store, local_rank);
    }
}

void state_service_connect(struct state_service *service, int control)
{
    const struct supervisor_state *supervisor = service->context.supervisor;
    int ends[2];
    if (service->link_count >= supervisor->spec->workers * MAX_LINKS_PER_WORKER ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return;
    struct worker_link *link = xcalloc(1, sizeof *link);
    *link = (struct worker_link){
        .service = service,
        .fd = ends[0],
        .watcher = io_watcher_new(supervisor->loop, ends[0], UV_READABLE, on_link_readable, link)};
    LIST_INSERT_HEAD(&service->links, link, link);
    service->link_count++;
    unix_socket_send(control, "\n", 1, &ends[1], 1);
    close(ends[1]);
}

/* Attempts */

static const char *check_generation(const struct generation *generation,
                                    const struct job_spec *spec, int trainers)
{
    if (trainers == 0)
        return "this node has no trainers";
    if (spec->rdzv.mode == RDZV_NONE && generation_world_size(generation) != trainers)
        return "its nodes have no coordinator";
    if (generation->trainer_nodes > MAX_STATE_NODES)
        return "the job has over 2,048 nodes";
    for (int i = 1; i < trainers; i++)
        if (generation->ranks[i] != generation->ranks[0] + i)
            return "this node's ranks are not consecutive";
    return NULL;
}

void state_service_begin_attempt(struct state_service *service)
{
    const struct job_spec *spec = service->context.supervisor->spec;
    const struct generation *generation = node_generation(service->node);
    arena_free(&service->attempt_arena);
    service->has_attempt = true;
    service->is_stopping = service->has_fault = service->has_had_hello = false;
    service->finished_rank = -1;
    service->context.job = (uint64_t)node_resume_info(service->node)->job;
    service->refusal = check_generation(generation, spec, spec_trainers(spec));
    service->placement = (struct holder_placement){.node = generation->trainer_node_rank,
                                                   .nodes = generation->trainer_nodes,
                                                   .first_rank = generation->ranks[0],
                                                   .ranks = spec_trainers(spec),
                                                   .world_size = generation_world_size(generation)};
    if (service->store_count > 0 && !service->refusal && !prepare(service))
        service->refusal = "it cannot start a thread";
    FOR_EACH_STORE (store, service)
        if (!service->refusal)
            store_begin_attempt(store, service->placement);
}

void state_service_end_attempt(struct state_service *service, bool script_failed)
{
    service->has_attempt = false;
    service->send_signal = NULL;
    timer_free(service->final_snapshot_timer);
    service->final_snapshot_timer = NULL;
    close_links(service, NULL, 0);
    if (service->context.peers)
        memory_peers_cancel(service->context.peers);
    FOR_EACH_STORE (store, service) {
        store_end_attempt(store, script_failed);
        /* A node that leaves cannot know whether the others will go on, and needs their parts. */
        if (service->is_stopping && !service->has_fault)
            store_save(store, SAVE_IN_CASE);
    }
}

bool state_service_has_step(const struct state_service *service)
{
    return service->has_had_hello && state_service_status(service).step > 0;
}

struct state_status state_service_status(const struct state_service *service)
{
    const struct state_store *store = LIST_FIRST(&service->stores);
    return store ? store_status(store) : (struct state_status){0};
}

struct state_service *state_service_new(const struct supervisor_state *supervisor,
                                        struct node *node)
{
    struct state_service *service = xcalloc(1, sizeof *service);
    *service = (struct state_service){.context = {.supervisor = supervisor,
                                                  .relay = relay,
                                                  .on_change = on_change,
                                                  .untouched_bytes = untouched_bytes,
                                                  .context = service},
                                      .node = node};
    return service;
}

bool state_service_free(struct state_service *service)
{
    struct inbox *inbox = service->context.inbox;
    close_links(service, NULL, 0);
    if (inbox)
        inbox_close(inbox);
    memory_peers_close(service->context.peers);
    bool is_freed = true;
    for (struct state_store *store = LIST_FIRST(&service->stores), *next; store; store = next) {
        next = LIST_NEXT(store, link);
        is_freed &= store_free(store);
    }
    if (inbox && is_freed)
        inbox_free(inbox);
    arena_free(&service->attempt_arena);
    free(service);
    return is_freed;
}
