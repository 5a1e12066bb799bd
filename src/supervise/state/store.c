#include "supervise/state/store.h"

#include "base/log.h"
#include "base/random.h"
#include "supervise/memory.h"
#include "supervise/standby/standbys.h"
#include "supervise/state/lock_thread.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    /* With no progress for this long, a node writes the parts that it holds for others. Each node
     * waits a little longer than the one before, so that not all do. */
    TAKEOVER_AFTER = 2000,
    TAKEOVER_STAGGER = 100,
    MAX_STAGGERED_NODES = 20,
    SAVE_TIMEOUT = 60000,
    SHORT_SAVE_TIMEOUT = 5000,
    JOIN_TIMEOUT = 1000,

    /* A rank that is told of a stop makes up to three more steps, and then copies the last. */
    FINAL_SNAPSHOT_STEPS = 4,
    FINAL_SNAPSHOT_MARGIN = 2000,
    /* With longer steps, a signal comes before the next commit even if the ranks do not pause. */
    SHORT_STEP = 100,
};

static const struct supervisor_state *supervisor_of(const struct state_store *store)
{
    return store->context->supervisor;
}

/* Progress */

struct run_progress {
    int64_t first_step, step; /* `step` is -1 before a restore */
    millis elapsed;           /* from the restore to the last commit */
    double step_time;
    millis committed_at;
    bool has_left_loop;
    int64_t highest_step; /* of any rank */
};

/* Of the slowest rank, since a step counts once all have made it. */
static struct run_progress read_progress(const struct state_store *store)
{
    struct run_progress slowest = {.step = -1};
    int64_t highest_step = -1;
    for (int i = 0; store->workers && i < store->holder.placement.ranks; i++) {
        struct state_progress page;
        if (store->workers[i].progress < 0 ||
            pread(store->workers[i].progress, &page, sizeof page, 0) != sizeof page ||
            page.began_at <= 0 || page.committed_at < page.began_at || page.first_step < 0 ||
            page.step < page.first_step)
            continue;
        highest_step = page.step > highest_step ? page.step : highest_step;
        if (slowest.step >= 0 && page.step >= slowest.step)
            continue;
        double elapsed = (double)(page.committed_at - page.began_at) / 1000;
        int64_t steps = page.step - page.first_step;
        slowest = (struct run_progress){.first_step = page.first_step,
                                        .step = page.step,
                                        .elapsed = (millis)elapsed,
                                        .has_left_loop = page.has_left_loop,
                                        .committed_at = page.committed_at / 1000,
                                        .step_time = steps ? elapsed / (double)steps : 0};
    }
    slowest.highest_step = highest_step;
    return slowest;
}

static void add_event(const struct state_store *store, const char *name, json_t *fields)
{
    json_object_set_new(fields, "dir", json_text(store->dir));
    events_add(supervisor_of(store)->events, name, fields);
}

static json_t *step_to_json(int64_t step)
{
    return step < 0 ? json_null() : json_integer(step);
}

static struct run_progress end_run(struct state_store *store)
{
    struct run_progress progress = read_progress(store);
    if (!store->is_in_run || progress.step < 0)
        return (struct run_progress){.step = -1};
    store->is_in_run = false;
    store->reached = progress.step;
    struct state_status status = store_status(store);
    add_event(store, "state_progress",
              json_pack("{sI sI so so sf}", "first_step", (json_int_t)progress.first_step,
                        "last_step", (json_int_t)progress.step, "memory_step",
                        step_to_json(status.memory_step), "disk_step",
                        step_to_json(status.disk_step), "seconds",
                        clock_seconds(progress.elapsed)));
    return progress;
}

struct state_status store_status(const struct state_store *store)
{
    const struct holder *holder = &store->holder;
    struct run_progress progress =
        store->is_in_run ? read_progress(store) : (struct run_progress){.step = -1};
    bool is_in_memory = holder->whole.run && slots_bytes(&holder->slots) > 0;
    return (struct state_status){
        .dir = store->dir,
        .step = progress.step < 0 ? store->reached : progress.step,
        .memory_step = is_in_memory ? holder->whole.step : -1,
        .disk_step = holder->saved.run ? holder->saved.step : -1,
        .memory_bytes = (int64_t)slots_bytes(&holder->slots),
        .save_error = store->last_save_error.kind ? store->last_save_error.message : NULL};
}

/* The holder's effects */

static void send_to_worker(void *context, int local_rank, const struct state_message *message,
                           const int *fds, int count)
{
    struct state_store *store = context;
    struct arena arena = {0};
    struct state_message sent = *message;
    sent.key = store->key;
    if (sent.kind == STATE_LOCATION && sent.text && store->context->peers)
        memory_peers_add_token(store->context->peers, &arena, &sent);
    if (store->workers && store->workers[local_rank].socket >= 0)
        state_message_send(store->workers[local_rank].socket, &sent, fds, count);
    arena_free(&arena);
}

static void relay(struct state_store *store, const struct state_message *message, bool is_to_all)
{
    struct state_message sent = *message;
    sent.key = store->key;
    store->context->relay(store->context->context, &sent, is_to_all);
}

static void send_to_leader(void *store, const struct state_message *message)
{
    relay(store, message, false);
}

static void broadcast(void *store, const struct state_message *message)
{
    relay(store, message, true);
}

static void replicate(void *context, const struct slot *slot, int node)
{
    struct state_store *store = context;
    memory_peers_replicate(store->context->peers, store->key, slot,
                           store->holder.plan.addresses.items[node]);
}

/* Steps matter more than a quick restart, so the standbys give way if that is enough. */
static bool has_room(struct state_store *store, uint64_t bytes)
{
    struct standbys *standbys = supervisor_of(store)->standbys;
    long long lack =
        (long long)bytes + (long long)store->context->untouched_bytes(store->context->context);
    long long free_bytes = memory_free_bytes();
    if (lack <= free_bytes)
        return true;
    lack -= free_bytes;
    if (lack <= standbys_memory_bytes(standbys)) {
        log_warning("there is no memory for both the training state and the standbys, so restarts "
                    "will be cold");
        standbys_disable(standbys);
        return true;
    }
    if (!store->has_warned_of_memory)
        log_warning("this node lacks %lld MiB of memory for a snapshot of the training state",
                    (lack >> 20) + 1);
    store->has_warned_of_memory = true;
    return false;
}

static bool grow_slot(void *context, struct slot *slot, uint64_t bytes)
{
    if (!has_room(context, bytes - slot->capacity))
        return false;
    if (slot->fd < 0)
        slot->fd = memfd_create("lb-state", MFD_CLOEXEC);
    return slot->fd >= 0 && ftruncate(slot->fd, (off_t)bytes) == 0;
}

/* A worker may still have it mapped, so its pages are freed outright. */
static void *free_memory_file(void *fd)
{
    if (ftruncate((int)(intptr_t)fd, 0) != 0)
        errno = 0; /* closing frees them too, if later */
    close((int)(intptr_t)fd);
    return NULL;
}

/* Freeing gigabytes takes too long for the loop. */
static void release_slot(void *context, struct slot *slot)
{
    (void)context;
    pthread_t thread;
    void *fd = (void *)(intptr_t)slot->fd; /* NOLINT(performance-no-int-to-ptr) */
    if (slot->fd >= 0 && thread_create(&thread, free_memory_file, fd))
        pthread_detach(thread);
    else if (slot->fd >= 0)
        free_memory_file(fd);
}

/* Saving */

/* A step that only some of this node's ranks have sealed or staged is whole nowhere. */
static bool is_worth_saving(const struct state_store *store, const struct holdings *held,
                            struct snapshot_id id, enum save_reason reason)
{
    const struct holder *holder = &store->holder;
    if (snapshot_compare(id, holder->saved) <= 0 || snapshot_compare(id, holder->whole) < 0)
        return false;
    if (snapshot_equal(id, holder->whole) ||
        (reason != SAVE_PERIODIC && snapshot_compare(id, holder->staged) == 0))
        return true;
    for (int i = 0; reason != SAVE_PERIODIC && i < held->count; i++)
        if (snapshot_equal(held->items[i].id, id) && held->items[i].shared_parts)
            return true;
    return false;
}

static struct snapshot_id newest_to_save(const struct state_store *store, enum save_reason reason)
{
    struct arena arena = {0};
    struct holdings held = slots_list(&store->holder.slots, &arena, 0);
    struct snapshot_id newest = {0};
    for (int i = 0; i < held.count; i++)
        if (snapshot_compare(held.items[i].id, newest) > 0 &&
            is_worth_saving(store, &held, held.items[i].id, reason))
            newest = held.items[i].id;
    arena_free(&arena);
    return newest;
}

bool store_has_unsaved(const struct state_store *store)
{
    return newest_to_save(store, SAVE_FINAL).run != 0;
}

/* Fails if the ranks' last step is whole nowhere, since they have sealed different snapshots. */
static bool check_ranks_agree(const struct holder *holder, struct error *error)
{
    const struct slot *last = NULL;
    bool agree = true;
    FOR_EACH_SLOT (slot, &holder->slots) {
        if (slot->state != SLOT_SEALED || slot->is_replica ||
            snapshot_compare(slot->id, holder->whole) <= 0)
            continue;
        int order = last ? snapshot_compare(slot->id, last->id) : 1;
        if (order > 0)
            last = slot;
        agree = order > 0 || (agree && (order < 0 || snapshot_equal(slot->id, last->id)));
    }
    return agree || fail_for_divergence(last->id, error);
}

const char *store_failure(struct state_store *store)
{
    if (!store->save_error.kind && !store->holder.is_stopping)
        check_ranks_agree(&store->holder, &store->save_error);
    return store->save_error.kind ? store->save_error.message : NULL;
}

bool store_is_saving(const struct state_store *store)
{
    return store->saver && !store->save_error.kind;
}

/* Every node has the replicated tensors, so the nodes share their parts out if they are alike. */
static bool is_own_to_save(const struct holder *holder, const struct slot *slot)
{
    const struct holder_placement *at = &holder->placement;
    if (!holder->plan.shares_directory)
        return true;
    if (slot->part.kind == PART_RANK)
        return !slot->is_replica;
    bool are_alike = at->nodes * slot->part.count == at->world_size;
    return at->node == (are_alike ? slot->part.index % at->nodes : 0);
}

/* When a final save counts as stuck on its disk, or NEVER. */
static millis save_stalls_at(const struct state_store *store)
{
    const struct saver *saver = store->saver;
    if (!saver || store->save_error.kind || store->save_reason != SAVE_FINAL)
        return NEVER;
    return saver->progress_at + saver->timeout + SHORT_SAVE_TIMEOUT;
}

static void rearm_timer(struct state_store *store)
{
    millis at = store->leader.nodes ? leader_wake_at(&store->leader) : NEVER;
    timer_set(store->timer, clock_earlier(at, save_stalls_at(store)));
}

static void answer_save_requests(struct state_store *store, const char *failure)
{
    struct error error;
    if (!failure && !check_ranks_agree(&store->holder, &error))
        failure = error.message;
    for (int i = 0; store->workers && i < store->holder.placement.ranks; i++) {
        if (store->workers[i].awaits_save)
            send_to_worker(store, i, &(struct state_message){.kind = STATE_SAVED, .text = failure},
                           NULL, 0);
        store->workers[i].awaits_save = false;
    }
}

static void report_failed_save(struct state_store *store, enum save_reason reason,
                               const struct error *error)
{
    struct error failure;
    error_set(&failure, ERROR_FAILED, "the training state was not saved to %s: %s", store->dir,
              error->message);
    bool lacks_others = error->kind == ERROR_TIMED_OUT;
    bool has_whole = snapshot_compare(store->holder.saved, store->holder.whole) >= 0;
    if (reason == SAVE_REQUESTED)
        answer_save_requests(store, failure.message);
    if ((error->kind == ERROR_INTERRUPTED && reason != SAVE_FINAL) || reason == SAVE_IN_CASE ||
        (reason == SAVE_FINAL && lacks_others && !store->is_needed))
        return;
    store->last_save_error = *error;
    add_event(store, "state_save_failed", json_pack("{so}", "error", json_text(error->message)));
    if (reason == SAVE_FINAL && !(lacks_others && has_whole))
        store->save_error = failure;
    else if (reason != SAVE_REQUESTED)
        log_warning("%s", failure.message);
}

static void report_save(struct state_store *store, const struct saver *saver)
{
    struct snapshot_id saved = saver->saved;
    store->last_save_error.kind = ERROR_NONE;
    add_event(store, "state_saved",
              json_pack("{sI sf}", "step", (json_int_t)saved.step, "seconds",
                        clock_seconds(clock_now() - store->save_began_at)));
    if (saver->policy.is_extra)
        log_warning("the script keeps failing at once after step %" PRId64
                    ", so that step is saved beside the last good one in %s",
                    saved.step, store->dir);
    else if (store->save_reason == SAVE_FINAL)
        log_info("saved step %" PRId64 " to %s", saved.step, store->dir);
}

static void free_saver(struct state_store *store)
{
    struct saver *saver = store->saver;
    for (int i = 0; i < saver->part_count; i++)
        saver->parts[i].slot->pins--;
    arena_free(&saver->arena);
    free(saver);
    store->saver = NULL;
}

static void on_save_done(void *context)
{
    struct state_store *store = context;
    struct saver *saver = store->saver;
    thread_stop(&saver->thread);
    struct error error = saver->error;
    struct snapshot_id saved = saver->saved;
    enum save_reason reason = store->save_reason;
    enum save_reason next = store->next_save;
    /* The job has gone on without this node, or else the directory's lock has not worked. */
    if (saved.run > store->holder.last_run ||
        (saved.run == store->holder.plan.run && saved.nonce != store->holder.plan.nonce)) {
        error_set(&error, ERROR_TIMED_OUT, "another job has saved its state there");
        saved = (struct snapshot_id){0};
    }
    if (saved.run)
        report_save(store, saver);
    free_saver(store);
    store->next_save = SAVE_NONE;
    if (snapshot_compare(saved, store->holder.saved) > 0)
        holder_note_saved(&store->holder, saved);
    if (error.kind && next != SAVE_FINAL)
        report_failed_save(store, reason, &error);
    else if (reason == SAVE_REQUESTED)
        answer_save_requests(store, NULL);
    if (next)
        store_save(store, next);
    rearm_timer(store);
    store->context->on_change(store->context->context);
}

static millis save_timeout(const struct state_store *store, enum save_reason reason)
{
    if (reason == SAVE_PERIODIC || reason == SAVE_REQUESTED)
        return SAVE_TIMEOUT;
    if (reason == SAVE_FINAL && !store->is_needed)
        return SHORT_SAVE_TIMEOUT;
    /* Another node may have to wait that long for its workers first. */
    return supervisor_of(store)->spec->lifecycle.shutdown_timeout + SHORT_SAVE_TIMEOUT;
}

static void start_save(struct state_store *store, enum save_reason reason,
                       struct snapshot_id newest)
{
    struct holder *holder = &store->holder;
    /* After a stop, the other nodes may not have got as far as this one. */
    bool wants_newest = reason == SAVE_REQUESTED ||
                        (!holder->is_stopping && (reason != SAVE_FINAL || store->is_needed));
    bool is_whole_unsaved = snapshot_compare(holder->whole, holder->saved) > 0;
    struct saver *saver = xcalloc(1, sizeof *saver);
    *saver = (struct saver){
        .dir = store->dir,
        .job = store->context->job,
        .policy = {.keep = store->keep + (store->keep == 1 && holder->failures > 0),
                   .is_extra = holder->saved.run && holder_is_rejected(holder, newest)},
        .wanted = wants_newest       ? newest
                  : is_whole_unsaved ? holder->whole
                                     : (struct snapshot_id){0},
        .takeover_after =
            TAKEOVER_AFTER + holder->placement.node % MAX_STAGGERED_NODES * TAKEOVER_STAGGER,
        .timeout = save_timeout(store, reason),
        .inbox = store->context->inbox,
        .on_done = on_save_done,
        .context = store};
    struct holdings held = slots_list(&holder->slots, &saver->arena, 0);
    FOR_EACH_SLOT (slot, &holder->slots) {
        if (slot->state != SLOT_SEALED || !is_worth_saving(store, &held, slot->id, reason))
            continue;
        slot->pins++;
        *ARRAY_ADD(&saver->arena, saver->parts, saver->part_count) =
            (struct saver_part){.slot = slot,
                                .id = slot->id,
                                .part = slot->part,
                                .bytes = slot->bytes,
                                .is_own = is_own_to_save(holder, slot)};
    }
    store->saver = saver;
    store->save_reason = reason;
    store->save_began_at = clock_now();
    saver_start(saver);
}

void store_save(struct state_store *store, enum save_reason reason)
{
    struct snapshot_id newest = newest_to_save(store, reason);
    if (!store->saver) {
        if (newest.run)
            start_save(store, reason, newest);
        else if (reason == SAVE_REQUESTED)
            answer_save_requests(store, NULL);
    } else if (reason == SAVE_FINAL && store->save_reason == SAVE_IN_CASE &&
               snapshot_equal(store->saver->parts->id, newest)) {
        store->save_reason = SAVE_FINAL;
    } else if (reason > SAVE_PERIODIC) {
        store->next_save = reason > store->next_save ? reason : store->next_save;
        /* The grace time is for the newest step. */
        if (reason == SAVE_FINAL && !snapshot_equal(store->saver->parts->id, newest))
            store->saver->is_cancelled = true;
        if (reason == SAVE_FINAL)
            store->save_reason = SAVE_FINAL;
    }
    rearm_timer(store);
}

void store_cancel_save(struct state_store *store)
{
    if (!store_is_saving(store))
        return;
    store->saver->is_cancelled = true;
    store->next_save = SAVE_NONE;
    error_set(&store->save_error, ERROR_FAILED,
              "the training state was not saved to %s: the save was interrupted", store->dir);
}

static void on_timer(void *context)
{
    struct state_store *store = context;
    millis now = clock_now();
    if (store->leader.nodes)
        leader_tick(&store->leader, now);
    if (store->saver && now >= save_stalls_at(store)) {
        struct error error;
        error_set(&error, ERROR_FAILED, "the disk has not answered for %.0f s",
                  clock_seconds(now - store->saver->progress_at));
        report_failed_save(store, SAVE_FINAL, &error);
        store->context->on_change(store->context->context);
    }
    rearm_timer(store);
}

/* Stopping */

millis store_request_final_snapshot(struct state_store *store, millis limit)
{
    if (store->holder.phase != HOLDER_RUNNING || !store_has_workers(store))
        return 0;
    struct run_progress progress = read_progress(store);
    if (progress.step_time == 0 || store_has_caught_up(store))
        return 0;
    double needed = progress.step_time * FINAL_SNAPSHOT_STEPS + FINAL_SNAPSHOT_MARGIN;
    send_to_leader(store, &(struct state_message){.kind = STATE_STOPPING});
    /* With steps that are too long for that, a copy that is under way may still end. */
    if (progress.step_time * 2 > (double)limit)
        needed = FINAL_SNAPSHOT_MARGIN;
    return needed < (double)limit ? (millis)needed : limit;
}

bool store_has_caught_up(const struct state_store *store)
{
    struct run_progress progress = read_progress(store);
    return store->holder.phase != HOLDER_RUNNING || store->has_kept_last ||
           (progress.highest_step <= store->holder.whole.step &&
            (progress.step_time > SHORT_STEP || clock_now() - progress.committed_at > SHORT_STEP));
}

void store_resume(struct state_store *store)
{
    for (int i = 0; store->workers && i < store->holder.placement.ranks; i++)
        send_to_worker(store, i, &(struct state_message){.kind = STATE_RESUME}, NULL, 0);
}

/* Messages */

static void report_restore(struct state_store *store)
{
    const struct holder *holder = &store->holder;
    int64_t step = holder->restored.step;
    bool is_saved =
        holder->plan.holdings.count && holder->plan.holdings.items->node == IN_DIRECTORY;
    const char *source = holder->reads_from_peers ? "peer" : "memory";
    const char *where = holder->reads_from_peers ? "another node's memory" : "memory";
    if (is_saved || !holder->restored.run) {
        source = is_saved ? "directory" : "none";
        where = store->dir;
    }
    int64_t lost = store->reached > step ? store->reached - step : 0;
    add_event(store, "state_restored",
              json_pack("{sI ss so so sf}", "step", (json_int_t)step, "source", source,
                        "lost_steps", store->reached < 0 ? json_null() : json_integer(lost),
                        "disk_step",
                        holder->saved.run ? json_integer(holder->saved.step) : json_null(),
                        "seconds", clock_seconds(clock_now() - store->opened_at)));
    store->is_in_run = true;
    if (holder->restored.run && lost > 0)
        log_info("restored step %" PRId64 " from %s, so %" PRId64 " step%s made again", step, where,
                 lost, lost == 1 ? " is" : "s are");
    else if (holder->restored.run)
        log_info("restored step %" PRId64 " from %s", step, where);
    else if (lost > 0)
        log_warning("no step up to %" PRId64
                    " is whole in memory or in %s, so training starts afresh",
                    store->reached, store->dir);
}

static void report_round(struct state_store *store, struct offer outcome)
{
    if (outcome.result == OFFER_NONE)
        report_restore(store);
    else if (outcome.result == OFFER_DIVERGED)
        log_warning("the replicated tensors differ between ranks at step %" PRId64
                    ", so each rank keeps its own from now on",
                    outcome.id.step);
    else if (outcome.result == OFFER_NO_MEMORY)
        log_warning("the training state does not fit in memory, so the ranks write it to %s "
                    "themselves",
                    store->dir);
    store->has_kept_last |= store->is_final_round;
    store->is_final_round = outcome.result == OFFER_STOPPING;
}

void store_receive_from_node(struct state_store *store, const struct state_message *message,
                             bool is_to_all)
{
    struct holder *holder = &store->holder;
    if (!is_to_all) {
        if (store->leader.nodes)
            leader_receive(&store->leader, message, clock_now());
        rearm_timer(store);
        return;
    }
    bool has_run = holder->phase == HOLDER_RESTORING || holder->phase == HOLDER_RUNNING;
    holder_receive_from_leader(holder, message, clock_now());
    if (message->kind == STATE_PLAN && message->text && !message->is_fatal && store->workers)
        log_warning("%s; trying step %" PRId64 " in %s", message->text, message->id.step,
                    message->holdings.count && message->holdings.items->node == IN_DIRECTORY
                        ? store->dir
                        : "memory");
    if (message->kind == STATE_ROUND && has_run)
        report_round(store, message->offer);
    if (message->kind == STATE_SAVE)
        store_save(store, SAVE_PERIODIC);
    store->context->on_change(store->context->context);
}

static void on_save_request(struct state_store *store, int local_rank)
{
    store->workers[local_rank].awaits_save = true;
    for (int i = 0; i < store->holder.placement.ranks; i++)
        if (!store->workers[i].awaits_save && store->holder.ranks[i].is_active)
            return;
    store_save(store, SAVE_REQUESTED);
}

static void unlock_dir(struct state_store *store)
{
    lock_thread_stop(store->lock);
    store->lock = NULL;
}

void store_receive_from_worker(struct state_store *store, int local_rank,
                               const struct state_message *message)
{
    struct holder *holder = &store->holder;
    if (message->kind == STATE_OPEN) {
        store->keep = message->keep ? message->keep : 1;
        store->opened_at = clock_now();
        store->locked_job = store->context->job;
        if (!store->lock)
            store->lock = lock_thread_start(store->dir, store->locked_job);
    }
    holder_receive_from_worker(holder, local_rank, message, clock_now());
    if (message->kind == STATE_SAVE)
        on_save_request(store, local_rank);
    if (message->kind != STATE_GOODBYE)
        return;
    bool is_in_use = store_has_unsaved(store);
    for (int i = 0; i < holder->placement.ranks; i++) {
        is_in_use |= holder->ranks[i].is_active || holder->ranks[i].has_opened;
        if (store->workers[i].awaits_save)
            on_save_request(store, i);
    }
    /* The script may have another program read what it has saved. */
    if (!is_in_use)
        unlock_dir(store);
}

/* Workers and attempts */

void store_add_worker(struct state_store *store, int local_rank, int socket, const char *dir)
{
    struct store_worker *worker = &store->workers[local_rank];
    if (!store->dir)
        store->dir = xstrdup(dir);
    if (worker->progress >= 0) { /* the script has opened this state before */
        end_run(store);
        store->reached = -1;
        close(worker->progress);
    }
    *worker = (struct store_worker){.socket = socket,
                                    .progress = memfd_create("lb-progress", MFD_CLOEXEC)};
    bool has_file = ftruncate(worker->progress, sizeof(struct state_progress)) == 0;
    send_to_worker(store, local_rank,
                   &(struct state_message){
                       .kind = STATE_WELCOME,
                       .identity = store->context->job,
                       .part = {.index = local_rank, .count = store->holder.placement.ranks}},
                   &worker->progress, has_file);
}

void store_note_finished(struct state_store *store, int local_rank)
{
    struct holder *holder = &store->holder;
    struct arena arena = {0};
    struct state_message refusal = {
        .kind = STATE_PLAN,
        .is_fatal = true,
        .text = arena_printf(&arena, "rank %d has finished, and every rank must make the State",
                             holder->placement.first_rank + local_rank)};
    store_receive_from_worker(store, local_rank, &(struct state_message){.kind = STATE_GOODBYE});
    for (int i = 0; i < holder->placement.ranks; i++)
        if (holder->ranks[i].has_opened)
            send_to_worker(store, i, &refusal, NULL, 0);
    arena_free(&arena);
}

void store_remove_worker(struct state_store *store, int local_rank)
{
    store->workers[local_rank].socket = -1;
    holder_lose_worker(&store->holder, local_rank);
}

bool store_has_workers(const struct state_store *store)
{
    for (int i = 0; store->workers && i < store->holder.placement.ranks; i++)
        if (store->workers[i].socket >= 0)
            return true;
    return false;
}

void store_begin_attempt(struct state_store *store, struct holder_placement placement)
{
    if (store->locked_job != store->context->job)
        unlock_dir(store);
    holder_begin_attempt(&store->holder, placement);
    leader_free(&store->leader);
    uint64_t nonce = (uint64_t)random_below(UINT32_MAX) << 32 | random_below(UINT32_MAX);
    if (placement.node == 0)
        leader_init(&store->leader, placement.nodes, nonce, broadcast, store);
    store->workers = xcalloc((size_t)placement.ranks, sizeof *store->workers);
    for (int i = 0; i < placement.ranks; i++)
        store->workers[i] = (struct store_worker){.socket = -1, .progress = -1};
    store->is_final_round = store->has_kept_last = false;
}

void store_end_attempt(struct state_store *store, bool script_failed)
{
    if (!store->workers)
        return;
    struct run_progress progress = end_run(store);
    if (!store->holder.is_stopping && progress.step >= 0 && progress.step < progress.highest_step)
        log_warning("one rank has committed step %" PRId64 " and another only step %" PRId64
                    ", so the later steps are not kept; every rank must commit each step",
                    progress.highest_step, progress.step);
    holder_end_attempt(&store->holder, script_failed && !progress.has_left_loop &&
                                           progress.step == progress.first_step);
    for (int i = 0; i < store->holder.placement.ranks; i++)
        if (store->workers[i].progress >= 0)
            close(store->workers[i].progress);
    free(store->workers);
    store->workers = NULL;
}

struct state_store *store_new(const struct store_context *context, uint64_t key)
{
    static const struct holder_effects effects = {.send_to_worker = send_to_worker,
                                                  .send_to_leader = send_to_leader,
                                                  .replicate = replicate,
                                                  .grow = grow_slot,
                                                  .release = release_slot};
    struct state_store *store = xcalloc(1, sizeof *store);
    *store = (struct state_store){.context = context,
                                  .key = key,
                                  .timer = timer_new(context->supervisor->loop, on_timer, store),
                                  .reached = -1};
    holder_init(&store->holder, &effects, store);
    return store;
}

bool store_free(struct state_store *store)
{
    timer_free(store->timer);
    if (store->saver)
        store->saver->is_cancelled = true;
    if (!lock_thread_stop(store->lock))
        return false;
    if (store->saver) {
        if (!thread_stop_within(&store->saver->thread, JOIN_TIMEOUT))
            return false;
        free_saver(store);
    }
    /* The process is about to end, which frees the pages. */
    FOR_EACH_SLOT (slot, &store->holder.slots) {
        close(slot->fd);
        slot->fd = -1;
    }
    holder_free(&store->holder);
    leader_free(&store->leader);
    free(store->workers);
    free(store->dir);
    free(store);
    return true;
}
