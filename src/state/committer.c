#include "state/committer.h"

#include "base/log.h"
#include "base/thread.h"
#include "ps/checkpoint/saved_file.h"

#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

enum {
    /* A framework counts a change once it is made, so the check waits for one that is under way. */
    CHECK_DELAY = 2,
    BYTES_CHANGED_IN_A_MILLISECOND = 1000 * 1000,
    MAX_POLL_INTERVAL = 50,
    /* For the signal, after the job's last snapshot. */
    RESUME_TIMEOUT = 2000,
    /* At the end, for a copy from a GPU that may be stuck in a collective. */
    FREE_TIMEOUT = 10000,
};

#define ALL_RANKS_COMMIT "all ranks to commit the same step"

static double seconds_on(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double seconds_now(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

static struct save_policy policy_of(const struct committer *committer)
{
    return (struct save_policy){.keep = committer->options.keep};
}

/* The copying thread */

static void set_phase(struct committer *committer, enum copy_phase phase)
{
    pthread_mutex_lock(&committer->lock);
    committer->phase = phase;
    pthread_cond_broadcast(&committer->changed);
    pthread_mutex_unlock(&committer->lock);
}

static bool tensors_are_unchanged(struct committer *committer)
{
    if (!committer->job.is_in_background || !committer->is_unchanged)
        return true;
    uint64_t largest = committer->writer.largest_background_bytes;
    pthread_mutex_lock(&committer->lock);
    if (!committer->is_awaited && largest > 0)
        condition_wait(&committer->changed, &committer->lock,
                       CHECK_DELAY + (millis)(largest / BYTES_CHANGED_IN_A_MILLISECOND));
    pthread_mutex_unlock(&committer->lock);
    return committer->is_unchanged(committer->check_context);
}

static void finish_files(struct committer *committer)
{
    struct copy_job *job = &committer->job;
    bool ok = !job->error.kind;
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        struct staged_file *file = &job->files[kind];
        uint64_t checksum = 0;
        if (ok && job->offer.result == OFFER_SEALED)
            ok = saved_file_checksum(file->fd, file->temporary_path, &checksum, &job->error);
        if (ok)
            ok = staged_file_finish(file, job->offer, checksum, &job->error);
        staged_file_abort(file);
    }
    struct staging_view view;
    struct error error;
    if (ok && !staging_advance(&view, &job->arena, committer->dir, job->offer.id,
                               policy_of(committer), &error))
        job->error = error;
    else if (ok && job->is_extra && view.outcome.result == OFFER_DIVERGED)
        fail_for_divergence(job->offer.id, &job->error);
}

static void send_offer(const struct committer *committer, struct offer offer, bool is_extra)
{
    launcher_link_send(
        committer->link,
        (struct state_message){.kind = STATE_OFFER, .offer = offer, .is_extra = is_extra});
}

static void populate_slots(struct committer *committer)
{
    double began_at = seconds_now();
    slot_maps_populate(committer->maps);
    committer->job.mapping_time += seconds_now() - began_at;
}

static void run_copy_job(void *context)
{
    struct committer *committer = context;
    struct copy_job *job = &committer->job;
    struct snapshot_writer *writer = &committer->writer;
    populate_slots(committer);
    double cpu_at = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    if (job->is_in_background && writer->cuda.context)
        cuda_ignore_captures();
    bool ok = !job->error.kind && writer_copy_background(writer, &job->error) &&
              tensors_are_unchanged(committer);
    set_phase(committer, COPY_SEALING);
    if (ok)
        ok = writer_seal(writer, &job->offer.id, &job->error);
    job->offer.result = !ok ? OFFER_SKIPPED : writer->not_finite ? OFFER_NOT_FINITE : OFFER_SEALED;
    if (job->is_to_directory)
        finish_files(committer);
    else
        send_offer(committer, job->offer, job->is_extra);
    job->cpu_time = job->is_in_background ? seconds_on(CLOCK_THREAD_CPUTIME_ID) - cpu_at : 0;
    set_phase(committer, COPY_IDLE);
}

/* Returns whether the thread has got that far, after waiting `timeout` at most. */
static bool reaches_phase(struct committer *committer, enum copy_phase phase, millis timeout)
{
    pthread_mutex_lock(&committer->lock);
    if (committer->phase > phase) {
        committer->is_awaited = true;
        pthread_cond_broadcast(&committer->changed);
    }
    for (millis end = clock_now() + timeout; committer->phase > phase && clock_now() < end;)
        condition_wait(&committer->changed, &committer->lock, end - clock_now());
    bool is_there = committer->phase <= phase;
    pthread_mutex_unlock(&committer->lock);
    return is_there;
}

static bool await_phase(struct committer *committer, enum copy_phase phase, struct error *error)
{
    for (struct long_wait wait = wait_begin(NEVER);
         !reaches_phase(committer, phase, WAIT_SLICE_MS);)
        if (!check_wait_for_ranks(&wait, "the copy of the last commit", error))
            return false;
    return true;
}

bool committer_await_idle(struct committer *committer, struct error *error)
{
    struct copy_job *job = &committer->job;
    if (!await_phase(committer, COPY_IDLE, error))
        return false;
    if (job->offer.result == OFFER_SEALED && !job->error.kind) {
        committer->sealed = job->offer.id;
        committer->is_staged = job->is_to_directory;
    }
    if (job->offer.result == OFFER_NOT_FINITE && !committer->has_warned)
        log_warning("step %" PRId64 " is not kept, since %s is not finite", job->offer.id.step,
                    committer->writer.not_finite);
    if (job->offer.result != OFFER_NONE)
        committer->has_warned = job->offer.result == OFFER_NOT_FINITE;
    committer->sample.copy_cpu += job->cpu_time;
    committer->sample.mapping += job->mapping_time;
    bool ok = !job->error.kind;
    if (!ok)
        *error = job->error;
    arena_free(&job->arena);
    *job = (struct copy_job){0};
    return ok;
}

/* Rounds */

/* The directory needs one copy of the replicated tensors, so all the job's ranks share them out. */
static void turn_to_directory(struct committer *committer)
{
    struct snapshot_writer *writer = &committer->writer;
    committer->is_to_directory = true;
    committer->pacer = (struct pacer){.cores = committer->pacer.cores};
    writer->parts[PART_SHARED].index = writer->parts[PART_RANK].index;
    writer->parts[PART_SHARED].count = writer->parts[PART_RANK].count;
    writer->is_planned = false;
    slot_maps_keep(&committer->maps, "", &writer->cuda);
}

static bool apply_outcome(struct committer *committer, struct offer outcome, double at,
                          struct error *error)
{
    if (outcome.result == OFFER_LEFT) {
        committer->is_over = true;
        committer->offered.run = 0;
        return true;
    }
    if (!committer_await_idle(committer, error))
        return false;
    bool has_failed = outcome.result > OFFER_STOPPING &&
                      snapshot_compare(committer->sealed, committer->offered) == 0;
    if (has_failed || outcome.result == OFFER_DIVERGED)
        committer->sealed = (struct snapshot_id){0};
    committer->offered.run = 0;
    committer->sample.latency = at - committer->sample_began_at;
    committer->is_final_round = outcome.result == OFFER_STOPPING;
    if (outcome.next_step > committer->due_step)
        committer->due_step = outcome.next_step;
    if (outcome.result == OFFER_DIVERGED)
        writer_stop_sharing(&committer->writer);
    if (outcome.result == OFFER_NO_MEMORY)
        turn_to_directory(committer);
    return true;
}

/* Handles one message, unless it is the reply to STATE_ACQUIRE. Free it even if this fails. */
static bool receive(struct committer *committer, struct link_message *received, const char *what,
                    struct error *error)
{
    const struct state_message *message = &received->message;
    if (!launcher_link_receive(committer->link, received, what, error))
        return false;
    if (message->kind == STATE_ROUND && !committer->is_to_directory)
        return apply_outcome(committer, message->offer, clock_seconds(message->sent_at), error);
    if (message->kind == STATE_STOPPING)
        committer->is_stopping = true;
    if (message->kind == STATE_RESUME && message->is_extra)
        committer->awaits_replicas = false;
    else if (message->kind == STATE_RESUME)
        committer->is_resumed = true;
    if (message->kind == STATE_SAVED) {
        committer->awaits_save = false;
        if (message->text)
            error_set(&committer->save_error, ERROR_FAILED, "%s", message->text);
    }
    return true;
}

static bool handle_message(struct committer *committer, const char *what, struct error *error)
{
    struct link_message received;
    bool ok = receive(committer, &received, what, error);
    link_message_free(&received);
    return ok;
}

static bool handle_pending_messages(struct committer *committer, struct error *error)
{
    while (launcher_link_is_readable(committer->link, 0))
        if (!handle_message(committer, "the launcher", error))
            return false;
    return true;
}

static bool await_staged(struct committer *committer, struct snapshot_id id, struct offer *outcome,
                         struct error *error)
{
    struct long_wait wait = wait_begin(NEVER);
    for (millis pause = 1;; pause = clock_earlier(pause * 2, MAX_POLL_INTERVAL)) {
        struct arena arena = {0};
        struct staging_view view;
        bool ok = staging_advance(&view, &arena, committer->dir, id, policy_of(committer), error);
        arena_free(&arena);
        *outcome = view.outcome;
        if (outcome->result == OFFER_SEALED && outcome->id.nonce != id.nonce)
            return fail(error, ERROR_FAILED, "another job has saved its state to %s",
                        committer->dir);
        if (outcome->result == OFFER_SEALED)
            launcher_link_send(committer->link,
                               (struct state_message){.kind = STATE_SAVED, .id = outcome->id});
        if (!ok || outcome->result != OFFER_NONE)
            return ok;
        if (!check_wait_for_ranks(&wait, "all ranks to write the same step to one directory",
                                  error))
            return false;
        poll(NULL, 0, (int)pause);
    }
}

static bool await_outcome_in_directory(struct committer *committer, struct error *error)
{
    struct offer outcome;
    if (!committer_await_idle(committer, error) ||
        !await_staged(committer, committer->offered, &outcome, error))
        return false;
    /* All ranks have offered again, so all have read the outcome before this one. */
    if (committer->failed.run)
        staging_remove(committer->dir, committer->failed);
    committer->failed =
        outcome.result == OFFER_SEALED ? (struct snapshot_id){0} : committer->offered;
    return apply_outcome(committer, outcome, committer->sample_began_at, error);
}

static bool await_outcome(struct committer *committer, struct error *error)
{
    if (committer->offered.run && committer->is_to_directory)
        return await_outcome_in_directory(committer, error);
    while (committer->offered.run)
        if (!handle_message(committer, ALL_RANKS_COMMIT, error))
            return false;
    return true;
}

static int64_t propose_next_step(const struct committer *committer)
{
    int64_t step = committer->current.step;
    int every = committer->options.every;
    if (every)
        return (step / every + 1) * every;
    return step + pacer_interval(&committer->pacer, committer->options.save_interval);
}

/* Proposes the next commit, not the current one. Blocking in the current one could deadlock with a
 * rank that has already passed it and is in a collective. For the same reason a rank makes this
 * offer once it has been asked to, even if the signal has come since. */
static void propose_final_step(struct committer *committer)
{
    committer->due_step = committer->current.step + 2;
    committer->offered = committer->current;
    send_offer(committer,
               (struct offer){.result = OFFER_STOPPING, .next_step = committer->due_step}, false);
}

bool committer_is_due(struct committer *committer, bool *is_due, struct error *error)
{
    double began_at = seconds_now();
    int64_t step = committer->current.step + 1;
    if (committer->due_at == 0 && !handle_pending_messages(committer, error))
        return false;
    bool was_due = step >= committer->due_step; /* until the outcome names a later step */
    if (was_due && !await_outcome(committer, error))
        return false;
    if (committer->due_at == 0 && committer->is_stopping && !committer->is_final_round &&
        !committer->offered.run && !committer->is_over && !committer->is_to_directory)
        propose_final_step(committer);
    *is_due = step >= committer->due_step && !committer->is_over;
    /* What the script does until it commits is for the snapshot. */
    if (*is_due && committer->due_at == 0)
        committer->due_at = began_at;
    else if (!*is_due && was_due)
        committer->sample.blocked += seconds_now() - began_at;
    return true;
}

/* Snapshots */

/* Leaves the targets empty if the launcher has no memory, and says why in `refusal`. */
static bool acquire_slots(struct committer *committer, struct write_target targets[PART_KIND_COUNT],
                          enum offer_result *refusal, struct error *error)
{
    struct snapshot_writer *writer = &committer->writer;
    launcher_link_send(committer->link,
                       (struct state_message){.kind = STATE_ACQUIRE,
                                              .bytes = {writer->images[PART_SHARED].bytes,
                                                        writer->images[PART_RANK].bytes}});
    struct link_message reply = {.fds = {-1, -1}};
    bool ok = true;
    while (ok && reply.message.kind != STATE_SLOTS) {
        link_message_free(&reply);
        ok = receive(committer, &reply, "the launcher", error);
    }
    *refusal = reply.message.offer.result;
    double mapping_at = seconds_now();
    if (ok && reply.message.live_slots)
        slot_maps_keep(&committer->maps, reply.message.live_slots, &writer->cuda);
    for (int kind = 0; ok && !*refusal && kind < PART_KIND_COUNT; kind++) {
        targets[kind].memory =
            slot_maps_get(&committer->maps, reply.message.slots[kind], reply.fds[kind],
                          writer->images[kind].bytes, &writer->cuda, error);
        ok = targets[kind].memory != NULL;
    }
    committer->sample.mapping += seconds_now() - mapping_at;
    link_message_free(&reply);
    return ok;
}

static bool open_files(struct committer *committer, struct write_target targets[PART_KIND_COUNT],
                       struct error *error)
{
    struct copy_job *job = &committer->job;
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        struct staged_file *file = &job->files[kind];
        if (!staged_file_open(file, &job->arena, committer->dir, committer->current,
                              committer->writer.parts[kind], error)) {
            staged_file_abort(&job->files[0]);
            return false;
        }
        targets[kind] = (struct write_target){.fd = file->fd, .name = file->temporary_path};
    }
    return true;
}

static bool needs_thread(const struct committer *committer)
{
    const struct snapshot_writer *writer = &committer->writer;
    return committer->is_to_directory || writer->cuda.context || writer->largest_background_bytes;
}

/* The outcome of an earlier round can come before the slots, and change the plan. */
static bool plan_and_acquire(struct committer *committer,
                             struct write_target targets[PART_KIND_COUNT],
                             enum offer_result *refusal, struct error *error)
{
    do {
        *refusal = OFFER_NONE;
        if (!writer_plan(&committer->writer, error) ||
            (!committer->is_to_directory && !acquire_slots(committer, targets, refusal, error)))
            return false;
    } while (!committer->writer.is_planned);
    return true;
}

/* Of the last commit. An extra one is done when this returns. */
static bool take_snapshot(struct committer *committer, bool is_extra, struct error *error)
{
    struct copy_job *job = &committer->job;
    struct write_target targets[PART_KIND_COUNT] = {0};
    enum offer_result refusal = OFFER_NONE;
    if (!plan_and_acquire(committer, targets, &refusal, error))
        return false;
    /* No later snapshot may follow an extra one, so it cannot be left out for lack of memory. */
    bool is_to_directory = committer->is_to_directory || (is_extra && refusal);
    if (is_to_directory && !open_files(committer, targets, error))
        return false;
    if (!is_extra) {
        committer->offered = committer->current;
        committer->due_step = propose_next_step(committer);
    }
    struct offer offer = {
        .result = refusal, .id = committer->current, .next_step = committer->due_step};
    committer->awaits_replicas = is_extra && committer->link->fd >= 0;
    if (is_extra && is_to_directory) {
        send_offer(committer, (struct offer){.result = OFFER_NO_MEMORY, .id = offer.id}, true);
    } else if (refusal) {
        send_offer(committer, offer, false);
        return true;
    }
    job->offer = offer;
    job->is_extra = is_extra;
    job->is_to_directory = is_to_directory;
    job->is_in_background = !is_extra && needs_thread(committer);
    if (!job->is_in_background)
        populate_slots(committer);
    writer_copy_at_once(&committer->writer, targets, &job->error);
    committer->may_verify = true;
    committer->is_awaited = false;
    set_phase(committer, COPY_READING);
    if (job->is_in_background) {
        work_queue_add(committer->thread, run_copy_job, committer);
        return true;
    }
    run_copy_job(committer);
    return committer_await_idle(committer, error);
}

/* No sample ends at the first snapshot. In memory the first sample is skipped too, since it has the
 * one-time cost of verifying the tensors. */
static void end_sample(struct committer *committer)
{
    struct pacer_sample *sample = &committer->sample;
    double cpu_at = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    double now = seconds_now();
    sample->elapsed = now - committer->sample_began_at;
    sample->blocked += now - committer->due_at;
    sample->training_cpu = cpu_at - committer->sample_cpu_at - sample->copy_cpu;
    int first_sampled = committer->is_to_directory ? 1 : 2;
    if (committer->snapshots++ >= first_sampled)
        pacer_add(&committer->pacer, *sample);
    *sample = (struct pacer_sample){0};
    committer->sample_began_at = now;
    committer->sample_cpu_at = cpu_at;
}

static void publish_progress(const struct committer *committer, bool is_first)
{
    struct state_progress *progress = committer->link->progress;
    int64_t now = (int64_t)(seconds_now() * 1e6);
    if (!progress)
        return;
    if (is_first) {
        progress->first_step = committer->current.step;
        progress->began_at = now;
    }
    progress->step = committer->current.step;
    progress->committed_at = now;
}

/* So that the signal comes before another step is made. */
static bool await_resume(struct committer *committer, struct error *error)
{
    if (!committer_await_idle(committer, error))
        return false;
    for (millis end = clock_now() + RESUME_TIMEOUT; !committer->is_resumed && clock_now() < end;)
        if (launcher_link_is_readable(committer->link, WAIT_SLICE_MS) &&
            !handle_message(committer, "the launcher", error))
            return false;
    committer->is_stopping = false;
    return true;
}

bool committer_commit(struct committer *committer, struct error *error)
{
    bool is_due;
    if (!committer_is_due(committer, &is_due, error) ||
        (is_due && !committer_await_idle(committer, error)))
        return false;
    committer->current.step++;
    committer->sample.steps++;
    committer->may_verify = committer->must_keep = false;
    publish_progress(committer, false);
    if (!is_due)
        return true;
    end_sample(committer);
    committer->due_at = 0;
    bool ok = take_snapshot(committer, false, error);
    committer->sample.blocked += seconds_now() - committer->sample_began_at;
    return ok && (!committer->is_final_round || await_resume(committer, error));
}

bool committer_wait(struct committer *committer, struct error *error)
{
    double began_at = seconds_now();
    bool ok = await_phase(committer, COPY_SEALING, error);
    if (ok && committer->may_verify && committer->writer.has_unverified)
        ok = committer_await_idle(committer, error) && writer_verify(&committer->writer, error);
    committer->may_verify = committer->must_keep = false;
    /* The next step is made only once the last is whole, so that a failure costs one at most.
     * Before a stop, though, another rank may make its offer only after that step. */
    if (ok && committer->options.every && !committer->is_stopping &&
        committer->current.step + 1 >= committer->due_step)
        ok = await_outcome(committer, error);
    committer->sample.blocked += seconds_now() - began_at;
    return ok;
}

bool committer_keep(struct committer *committer, struct error *error)
{
    if (!committer_await_idle(committer, error) || !handle_pending_messages(committer, error))
        return false;
    committer->must_keep = true;
    if (committer->current.step == committer->sealed.step)
        return true;
    if (!take_snapshot(committer, true, error))
        return false;
    while (committer->awaits_replicas)
        if (!handle_message(committer, "the copies to other nodes", error))
            return false;
    return true;
}

static bool await_launchers_save(struct committer *committer, struct error *error)
{
    committer->awaits_save = true;
    committer->save_error = (struct error){0};
    launcher_link_send(committer->link, (struct state_message){.kind = STATE_SAVE});
    while (committer->awaits_save)
        if (!handle_message(committer, "all ranks to ask for a save, and for that save", error))
            return false;
    *error = committer->save_error;
    return !error->kind;
}

bool committer_save(struct committer *committer, struct error *error)
{
    if (!committer_await_idle(committer, error))
        return false;
    /* The outcome can undo what has been kept. */
    bool must_keep = committer->must_keep && committer->offered.run;
    if (!await_outcome(committer, error) || (must_keep && !committer_keep(committer, error)) ||
        (committer->link->fd >= 0 && !await_launchers_save(committer, error)))
        return false;
    struct offer outcome = {0};
    if (committer->is_staged && committer->sealed.run &&
        !await_staged(committer, committer->sealed, &outcome, error))
        return false;
    return outcome.result != OFFER_DIVERGED || fail_for_divergence(committer->sealed, error);
}

void committer_begin(struct committer *committer, struct snapshot_id run,
                     struct snapshot_id restored)
{
    committer->current = run;
    committer->sealed = restored;
    committer->due_step = propose_next_step(committer);
    publish_progress(committer, true);
}

bool committer_init(struct committer *committer, const struct launcher_link *link, const char *dir,
                    lb_state_options options, struct error *error)
{
    struct part_id rank = {.kind = PART_RANK, .index = options.rank, .count = options.world_size};
    int local_ranks = link->fd < 0 ? rank.count : link->local_rank.count;
    *committer = (struct committer){.link = link,
                                    .dir = dir,
                                    .options = options,
                                    .pacer.cores = (double)thread_count_cores() / local_ranks,
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
    condition_init(&committer->changed);
    writer_init(&committer->writer, link->local_rank, rank);
    if (link->fd < 0)
        turn_to_directory(committer);
    committer->thread = work_queue_start();
    if (!committer->thread)
        return fail(error, ERROR_FAILED, "cannot start a thread");
    return true;
}

bool committer_free(struct committer *committer, struct error *error)
{
    if (committer->writer.cuda.context && !reaches_phase(committer, COPY_SEALING, FREE_TIMEOUT))
        return fail(error, ERROR_TIMED_OUT, "the copy from the GPU has not ended");
    work_queue_stop(committer->thread);
    committer_await_idle(committer, error);
    slot_maps_keep(&committer->maps, "", &committer->writer.cuda);
    writer_free(&committer->writer);
    pthread_cond_destroy(&committer->changed);
    return true;
}
