#include "ps/server/admin_coordinator.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/client/admin_client.h"
#include "ps/rules/keys.h"
#include "ps/server/admin_participant.h"
#include "ps/server/handover.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_LOAD_TRIES = 10
};

/* One run of the two-phase commit. */
struct coordinator_run {
    struct admin_coordinator *coordinator;
    struct control_conn *requester;
    struct arena arena;
    struct error *error;
    const struct ps_config *config;
    struct admin_request request; /* as the participants get it */
    struct admin_call *calls;
    size_t count;
    struct long_wait wait;
    bool is_checkpoint_dir;
    struct saved_part *parts; /* of a save, from all servers in their order */
    int part_count;
    struct buffer handovers; /* likewise, as `struct saved_file` */
    uint64_t *close_ids;     /* by participant */

    struct resume_rules rules;
    struct resume_state state;
    /* The commit message. Until plan_change(), it is the state before the request. */
    struct resume_report decision;
    bool has_updates; /* on any server */
};

static bool record_vote(struct coordinator_run *run, size_t participant, json_t *response)
{
    struct prepare_reply reply;
    if (!prepare_reply_from_json(response, &reply, &run->arena, run->error))
        return false;
    run->close_ids[participant] = reply.close_id;
    run->has_updates |= reply.has_updates;
    buffer_append(&run->handovers, reply.handovers,
                  (size_t)reply.handover_count * sizeof *reply.handovers);
    run->parts =
        xrealloc(run->parts, (size_t)(run->part_count + reply.part_count) * sizeof *run->parts);
    for (int i = 0; i < reply.part_count; i++)
        run->parts[run->part_count++] = reply.parts[i];
    return true;
}

/* Phase 1. */
static bool prepare_all(struct coordinator_run *run)
{
    struct error *error = run->error;
    for (size_t i = 0; i < run->count; i++)
        if (!admin_call_send(&run->calls[i], error))
            return false;
    for (size_t i = 0; i < run->count; i++) {
        json_t *response = admin_call_await(&run->calls[i], &run->wait, error);
        if (!response)
            return false;
        bool ok = record_vote(run, i, response);
        json_decref(response);
        if (!ok)
            return false;
    }
    return true;
}

/* Aborts the request on every server that has not been told to commit. */
static void disconnect_all(struct coordinator_run *run)
{
    for (size_t i = 0; i < run->count; i++)
        control_conn_close(&run->calls[i].conn);
}

/* A script that has given up waiting may have trained on since, and one that was stopped has not
 * recorded the position that goes with its save. */
static bool check_requester(struct coordinator_run *run)
{
    if (run->request.cause != CAUSE_SCRIPT)
        return true;
    json_t *message = NULL;
    enum transfer_status status = control_conn_receive(run->requester, 0, &message);
    json_decref(message);
    if (status != TRANSFER_WAITING)
        return fail(run->error, ERROR_INTERRUPTED, "it was cancelled");
    return true;
}

/* Phase 2. */
static bool commit_all(struct coordinator_run *run)
{
    struct error *error = run->error;
    bool ok = true;
    for (size_t i = 0; i < run->count; i++)
        control_conn_send(&run->calls[i].conn, resume_report_to_json(run->decision));
    for (size_t i = 0; i < run->count; i++) {
        const char *what = arena_printf(&run->arena, "server %zu to finish", run->calls[i].server);
        json_t *response = control_conn_await(&run->calls[i].conn, &run->wait, what, error);
        if (!response || !result_from_json(response, error))
            ok = false;
        json_decref(response);
    }
    if (!ok)
        return fail(error, error->kind,
                    "%s; other servers have changed their tables, so do it again",
                    arena_strdup(&run->arena, error->message));
    return true;
}

/* Whether the script keeps its position in the metadata of a save that it has made. */
static bool has_position(const struct coordinator_run *run)
{
    const struct restore_step *last = plan_last_save(&run->state.job_plan);
    return run->decision.metadata && last && last->is_saved;
}

static struct table_change describe_change(const struct coordinator_run *run,
                                           enum restore_action action, const char *dir,
                                           const struct manifest *manifest)
{
    struct table_change change = {.step = {.action = action, .table = run->request.table},
                                  .cause = run->request.cause,
                                  .has_updates = run->has_updates};
    if (!manifest)
        return change;
    change.step.path = path_policy_relative(run->coordinator->paths, dir);
    change.step.number = manifest->number;
    change.step.time = manifest->time;
    change.step.is_saved = run->request.kind == ADMIN_SAVE;
    change.mode = change.step.is_saved ? run->request.mode : SAVE_CHECKPOINT;
    change.has_metadata = manifest->metadata != NULL;
    change.is_beside_position =
        change.step.is_saved && !run->request.metadata && has_position(run) &&
        (run->request.is_export || !save_is_whole(change.mode) || change.step.table != ALL_TABLES);
    return change;
}

/* Advances the resume state by the change, and builds the commit message. */
static bool plan_change(struct coordinator_run *run, const struct table_change *change,
                        const char *dir, const char *metadata)
{
    struct arena *arena = &run->arena;
    struct resume_report *decision = &run->decision;
    decision->has_updates = !resume_advance(&run->state, arena, &run->rules, change);
    decision->state = resume_format(&run->state, arena);
    decision->serial = run->state.serial;
    decision->time = change->step.is_saved ? change->step.time : clock_wall();
    const struct restore_step *last = plan_last_save(&run->state.job_plan);
    bool is_resumed_from = dir && last && last->time == change->step.time &&
                           (change->cause == CAUSE_SCRIPT || change->has_updates);
    if (is_resumed_from) {
        decision->path = dir;
        if (metadata || change->step.is_saved || restore_loads_all(&change->step))
            decision->metadata = metadata;
    }
    if (run->state.server_plan.count > MAX_RESTORE_STEPS ||
        run->state.job_plan.count > MAX_RESTORE_STEPS ||
        strlen(decision->state) > MAX_RESUME_STATE_BYTES)
        return fail_invalid(
            run->error, "a restart would have too many loads to do again; save all tables first");
    return true;
}

/* The resume file exists only while the job would not resume from the checkpoint directory's last
 * save, whose number is `last`. */
static bool update_resume_file(const struct coordinator_run *run, int last, struct error *error)
{
    bool is_needless = plan_is_only(&run->state.job_plan, last) ||
                       (run->state.job_plan.count == 0 && !run->state.has_partial_save);
    return save_tracker_write_resume_file(run->coordinator->tracker,
                                          is_needless ? NULL : run->decision.state, error);
}

/* The launchers have the state in any case, so only a later job could miss it. */
static void update_resume_file_or_warn(const struct coordinator_run *run)
{
    struct error problem;
    if (!update_resume_file(run, 0, &problem))
        log_warning("%s; a later job will not resume from this", problem.message);
}

/* Commits a load, a shrink or a clear that all servers have prepared. `manifest` is that of a
 * load. */
static bool commit_change(struct coordinator_run *run, enum restore_action action,
                          const struct manifest *manifest)
{
    if (!check_requester(run))
        return false;
    const char *dir = manifest ? manifest->dir : NULL;
    struct table_change change = describe_change(run, action, dir, manifest);
    struct restore_plan before = run->state.job_plan;
    if (!plan_change(run, &change, dir, manifest ? manifest->metadata : NULL))
        return false;
    if (run->state.job_plan.steps != before.steps)
        update_resume_file_or_warn(run);
    return commit_all(run);
}

/* For a solo save: combines this server's new parts with the other servers' earlier ones. */
static void add_other_servers(struct coordinator_run *run, const struct manifest *earlier)
{
    const struct ps_server_setup *setup = run->coordinator->setup;
    struct partition own = {.index = (size_t)setup->index, .total = (size_t)setup->servers.count};
    struct buffer all = {0};
    for (int i = 0; i < earlier->table_count; i++) {
        const struct saved_table *table = &earlier->tables[i];
        bool has_own = false;
        for (int j = 0; j < table->part_count; j++) {
            bool is_own = partitions_overlap(table->parts[j].partition, own);
            if (!is_own)
                buffer_append(&all, &table->parts[j], sizeof *table->parts);
            for (int k = 0; is_own && !has_own && k < run->part_count; k++)
                if (run->parts[k].table == table->config.id)
                    buffer_append(&all, &run->parts[k], sizeof *run->parts);
            has_own |= is_own;
        }
    }
    free(run->parts);
    run->parts = (struct saved_part *)all.data;
    run->part_count = (int)(all.length / sizeof *run->parts);
    const char *suffix = handover_name(&run->arena, "", setup);
    for (int i = 0; i < earlier->handover_count; i++)
        if (!text_ends(earlier->handovers[i].name, suffix))
            buffer_append(&run->handovers, &earlier->handovers[i], sizeof *earlier->handovers);
}

static bool collect_parts(struct coordinator_run *run, const char *path, struct saved_table *table)
{
    for (int i = 0; i < run->part_count; i++)
        table->part_count += run->parts[i].table == table->config.id;
    table->parts = arena_alloc(&run->arena, (size_t)table->part_count, sizeof *table->parts);
    for (int i = 0, found = 0; i < run->part_count; i++) {
        const struct saved_part *part = &run->parts[i];
        if (part->table != table->config.id)
            continue;
        table->parts[found++] = *part;
        if (part->file_count && !saved_file_exists(path, &part->files[part->file_count - 1]))
            return fail_invalid(run->error,
                                "server 0 cannot see what another server wrote to %s; the servers "
                                "need a directory that all of them share",
                                path);
    }
    if (!saved_table_is_complete(table))
        return fail_invalid(run->error,
                            "the servers disagree about table %d; give them all the same tables, "
                            "and save after its initial values are set",
                            table->config.id);
    return true;
}

/* Builds the manifest. A save of one table keeps the checkpoint's other tables. A save to the
 * checkpoint directory, which may be automatic, also keeps the tables that this job does not
 * have. */
static bool build_manifest(struct coordinator_run *run, const struct save_txn *txn,
                           struct manifest *manifest)
{
    const struct manifest *earlier = &txn->earlier;
    const struct admin_request *request = &run->request;
    if (request->is_solo)
        add_other_servers(run, earlier);
    manifest->handovers = (struct saved_file *)run->handovers.data;
    manifest->handover_count = (int)(run->handovers.length / sizeof *manifest->handovers);
    manifest->tables =
        arena_alloc(&run->arena, (size_t)run->config->table_count + (size_t)earlier->table_count,
                    sizeof *manifest->tables);
    for (int i = 0; i < earlier->table_count; i++)
        if (!admin_request_covers(request, &earlier->tables[i].config) ||
            (run->is_checkpoint_dir &&
             !config_find_table(run->config, earlier->tables[i].config.id)))
            manifest->tables[manifest->table_count++] = earlier->tables[i];
    for (int i = 0; i < run->config->table_count; i++) {
        const struct table_config *config = &run->config->tables[i];
        if (!admin_request_covers(request, config))
            continue;
        struct saved_table *table = &manifest->tables[manifest->table_count++];
        *table = (struct saved_table){
            .config = *config, .mode = config->kind == TABLE_CTR ? request->mode : SAVE_CHECKPOINT};
        if (!collect_parts(run, txn->path, table))
            return false;
    }
    return true;
}

static bool leaves_rows_out(const struct coordinator_run *run, const struct table_config *table)
{
    return !save_is_whole(run->request.mode) && table->kind == TABLE_CTR &&
           admin_request_covers(&run->request, table);
}

/* Refuses a partial save that would replace a whole checkpoint, an unreadable one or the servers'
 * own. */
static bool check_overwrite(const struct coordinator_run *run, const struct save_txn *txn)
{
    const struct manifest *earlier = &txn->earlier;
    struct error *error = run->error;
    bool is_partial = !save_is_whole(run->request.mode) || run->request.table != ALL_TABLES;
    if (is_partial && run->is_checkpoint_dir)
        return fail_invalid(
            error, "the servers resume from %s, so it takes only saves of everything", txn->path);
    if (run->request.table != ALL_TABLES && run->config->table_count > 1 && has_position(run) &&
        text_equal(run->decision.path, txn->path))
        return fail_invalid(error,
                            "a restart resumes from %s, whose metadata would no longer fit all its "
                            "tables; save all of them there, or this one to another directory",
                            txn->path);
    if (is_partial && txn->is_unreadable)
        return fail_invalid(
            error, "the manifest at %s cannot be read, so only a save of everything may replace it",
            txn->path);
    for (int i = 0; i < earlier->table_count; i++)
        if (save_is_whole(earlier->tables[i].mode) &&
            leaves_rows_out(run, &earlier->tables[i].config))
            return fail_invalid(error,
                                "a save in mode %d leaves rows out, and would replace the whole "
                                "checkpoint at %s; save it to another directory",
                                run->request.mode, txn->path);
    return true;
}

/* Locks the directory or checks its lock. `new_lock` gets a new lock, on a directory that a restart
 * may have to resume from. */
static bool lock_target_dir(struct coordinator_run *run, const char *path,
                            struct dir_lock *new_lock)
{
    struct admin_coordinator *coordinator = run->coordinator;
    struct error *error = run->error;
    struct dir_lock_request request = {.dir = path,
                                       .job = coordinator->tracker->job,
                                       .launcher = coordinator->setup->launcher.dir,
                                       .takes_over = true};
    struct dir_lock *locks[] = {&coordinator->checkpoint_dir_lock, &coordinator->save_dir_lock,
                                new_lock};
    for (size_t i = 0; i < COUNT_OF(locks); i++)
        if (locks[i]->dir && text_equal(locks[i]->dir, path))
            return dir_lock_check(locks[i], request, error);
    if (coordinator->tracker->job_info.is_known && !run->is_checkpoint_dir)
        return dir_lock_acquire(new_lock, request, error);
    if (!run->is_checkpoint_dir)
        dir_lock_remove_stale(path);
    return dir_lock_await_others(request, error);
}

/* The other servers' earlier parts must be those that they would resume from. */
static bool check_solo_save(const struct coordinator_run *run, const struct save_txn *txn)
{
    const struct admin_coordinator *coordinator = run->coordinator;
    if (!txn->earlier.number || txn->earlier.job != coordinator->tracker->job ||
        access(coordinator->tracker->resume_file, F_OK) == 0)
        return fail_invalid(run->error, "the other servers have no save to add to");
    return true;
}

/* Pins the saves in the checkpoint directory that a restart needs. A save that is not resumed from
 * leaves manifest.json to the script, which may load it by name. */
static void protect_saves(struct coordinator_run *run, struct save_txn *txn,
                          enum save_origin origin)
{
    const struct restore_plan *plan = &run->state.job_plan;
    int *pinned = arena_alloc(&run->arena, (size_t)plan->count, sizeof *pinned);
    bool needs_last = txn->earlier.origin == ORIGIN_SCRIPT;
    txn->pinned = pinned;
    for (int i = 0; i < plan->count; i++) {
        const struct restore_step *step = &plan->steps[i];
        if (!restore_reads_save(step) || step->path)
            continue;
        pinned[txn->pinned_count++] = step->number;
        needs_last |= step->number == txn->earlier.number;
    }
    txn->keeps_last = origin == ORIGIN_EXTRA && needs_last;
}

static const char *metadata_of_save(const struct coordinator_run *run)
{
    if (run->request.cause == CAUSE_SCRIPT)
        return run->request.metadata;
    return run->has_updates || run->request.is_solo ? NULL : run->decision.metadata;
}

/* Once a save is committed, brings the resume file in line with it. */
static bool record_save(struct coordinator_run *run, const struct manifest *manifest)
{
    struct admin_coordinator *coordinator = run->coordinator;
    struct error *error = run->error;
    if (manifest->origin == ORIGIN_EXTRA)
        return true;
    if (manifest->origin == ORIGIN_FINISHED && !run->request.is_confirmed) {
        save_tracker_set_flag(coordinator->tracker, &coordinator->tracker->is_unconfirmed);
        return true;
    }
    if (manifest->origin != ORIGIN_SCRIPT)
        return save_tracker_write_resume_file(coordinator->tracker, NULL, error);
    if (coordinator->paths->checkpoints)
        return update_resume_file(run, run->is_checkpoint_dir ? manifest->number : 0, error);
    update_resume_file_or_warn(run);
    return true;
}

static bool commit_save(struct coordinator_run *run, struct save_txn *txn,
                        struct manifest *manifest, int keep)
{
    struct admin_coordinator *coordinator = run->coordinator;
    struct error *error = run->error;
    manifest->number = txn->number;
    manifest->metadata = metadata_of_save(run);
    struct table_change change = describe_change(run, RESTORE_LOAD, txn->path, manifest);
    manifest->origin = resume_origin(&run->state, &run->rules, &change);
    /* Until the job is known to have finished, the next one resumes from the script's save. */
    if (manifest->origin == ORIGIN_FINISHED && !run->request.is_confirmed &&
        !save_tracker_write_resume_file(coordinator->tracker, run->decision.state, error))
        return false;
    if (!plan_change(run, &change, txn->path, manifest->metadata))
        return false;
    manifest->job = coordinator->tracker->job;
    manifest->serial = run->state.serial;
    if (run->is_checkpoint_dir)
        protect_saves(run, txn, manifest->origin);
    return save_txn_commit(txn, manifest, keep, error);
}

static bool save_to(struct coordinator_run *run, struct save_txn *txn, int keep,
                    struct dir_lock *new_lock)
{
    struct admin_coordinator *coordinator = run->coordinator;
    struct manifest manifest = {.time = clock_wall()};
    run->request.dir = txn->dir;
    if ((run->request.is_solo && !check_solo_save(run, txn)) || !check_overwrite(run, txn) ||
        !prepare_all(run) || !build_manifest(run, txn, &manifest) || !check_requester(run) ||
        !lock_target_dir(run, txn->path, new_lock) || !commit_save(run, txn, &manifest, keep))
        return false;
    const struct restore_step *last = plan_last_save(&run->state.job_plan);
    if (new_lock->dir && last && last->time == manifest.time) {
        dir_lock_release(&coordinator->save_dir_lock, true);
        coordinator->save_dir_lock = *new_lock;
        *new_lock = NO_DIR_LOCK;
    }
    if (!record_save(run, &manifest))
        return false;
    for (size_t i = 0; run->request.close_id && i < run->count; i++)
        coordinator->saved_close_ids[run->calls[i].server] = run->close_ids[i];
    commit_all(run); /* the save is committed, even if a server fails now */
    return true;
}

static bool save(struct coordinator_run *run, const char *path)
{
    struct admin_coordinator *coordinator = run->coordinator;
    struct error *error = run->error;
    const struct checkpoint_config *rules = &coordinator->setup->settings->checkpoints;
    struct admin_request *request = &run->request;
    run->is_checkpoint_dir = text_equal(path, coordinator->paths->checkpoints);
    if (request->cause != CAUSE_SCRIPT && !run->is_checkpoint_dir)
        return fail_invalid(error, "the servers save by themselves only to their checkpoint_dir");
    /* Servers that are stopped together each request a save, and one covers all that had closed. */
    if (request->close_id && coordinator->saved_close_ids[request->requester] == request->close_id)
        return true;
    request->is_incremental |= run->is_checkpoint_dir && rules->incremental;
    if (!dir_make(path, 0777))
        return fail_to_write(path, error);
    struct dir_lock new_lock = NO_DIR_LOCK;
    if (!lock_target_dir(run, path, &new_lock))
        return false;
    struct save_txn txn;
    int keep = run->is_checkpoint_dir && !request->keep ? rules->keep : request->keep;
    bool is_saved = save_txn_begin(&txn, path, run->wait.timeout, error) &&
                    manifest_check_is_of_tables(&txn.earlier, error);
    if (is_saved)
        is_saved = save_to(run, &txn, keep, &new_lock);
    save_txn_close(&txn);
    dir_lock_release(&new_lock, true);
    return is_saved;
}

/* A job's last save replaces the script's as manifest.json before the job is known to have
 * finished. If it had not, a script that loads the directory wants its own. */
static bool read_manifest_to_load(struct coordinator_run *run, struct manifest *manifest,
                                  const char *path)
{
    const struct restore_plan *plan = &run->state.job_plan;
    if (manifest_read(manifest, &run->arena, path, run->error) != MANIFEST_GOOD ||
        !manifest_check_is_of_tables(manifest, run->error))
        return false;
    if (!text_equal(path, run->coordinator->paths->checkpoints) ||
        manifest->origin < ORIGIN_FINISHED || plan->count == 0 || plan->steps->path ||
        !plan->steps->is_saved || plan->steps->number == manifest->number)
        return true;
    run->request.path = checkpoint_kept_path(&run->arena, path, plan->steps->number);
    return manifest_read(manifest, &run->arena, run->request.path, run->error) == MANIFEST_GOOD;
}

/* Another job may commit a save between the coordinator's reading of the manifest and a
 * participant's, which then refuses. So a refusal is final only if the manifest has not changed. */
static bool prepare_load(struct coordinator_run *run, struct manifest *manifest, const char *path)
{
    for (int tries = 1;; tries++) {
        struct error refusal = *run->error;
        if (!read_manifest_to_load(run, manifest, path))
            return false;
        if (tries > 1 && manifest->checksum == run->request.checksum) {
            *run->error = refusal;
            return false;
        }
        run->request.checksum = manifest->checksum;
        if (prepare_all(run))
            return true;
        if (run->error->kind != ERROR_INVALID || tries == MAX_LOAD_TRIES)
            return false;
        disconnect_all(run);
    }
}

static bool load(struct coordinator_run *run, const char *path)
{
    struct manifest manifest;
    int pin = checkpoint_pin(path);
    bool ok = prepare_load(run, &manifest, path);
    if (ok)
        ok = commit_change(run, run->request.merges ? RESTORE_MERGE : RESTORE_LOAD, &manifest);
    for (int i = 0; ok && !run->request.merges && i < manifest.table_count; i++)
        if (manifest.tables[i].mode == SAVE_DELTA &&
            admin_request_covers(&run->request, &manifest.tables[i].config))
            log_warning("table %d now has only the rows of a delta; merge one to keep the others",
                        manifest.tables[i].config.id);
    checkpoint_unpin(pin);
    return ok;
}

static bool dispatch(struct coordinator_run *run)
{
    const struct admin_request *request = &run->request;
    if (request->table != ALL_TABLES && !config_find_table(run->config, request->table))
        return fail_invalid(run->error, "the servers have no table %d", request->table);
    if (request->requester >= run->coordinator->setup->servers.count)
        return fail_invalid(run->error, "the job has no server %d", request->requester);
    if (request->metadata && request->table != ALL_TABLES)
        return fail_invalid(run->error, "only a save of all tables can have metadata");
    if (request->metadata && !metadata_check(request->metadata, run->error))
        return false;
    if (!resume_parse(&run->state, &run->arena, run->decision.state, "the resume state",
                      run->error))
        return false;
    if (request->kind == ADMIN_SHRINK || request->kind == ADMIN_CLEAR) {
        if (!prepare_all(run))
            return false;
        return commit_change(run, request->kind == ADMIN_CLEAR ? RESTORE_CLEAR : RESTORE_SHRINK,
                             NULL);
    }
    const char *path =
        path_policy_resolve(run->coordinator->paths, &run->arena, request->path, run->error);
    if (!path)
        return false;
    return request->kind == ADMIN_SAVE ? save(run, path) : load(run, path);
}

bool admin_coordinate(struct admin_coordinator *coordinator, const struct admin_request *request,
                      struct control_conn *requester, struct error *error)
{
    if (!wait_may_continue(error))
        return false;
    const struct ps_server_setup *setup = coordinator->setup;
    struct coordinator_run run = {.coordinator = coordinator,
                                  .requester = requester,
                                  .error = error,
                                  .config = &setup->settings->config,
                                  .request = *request,
                                  .count = request->is_solo ? 1 : (size_t)setup->servers.count,
                                  .wait = wait_begin(setup->settings->wait_timeout),
                                  .rules = save_tracker_resume_rules(coordinator->tracker)};
    run.request.is_prepare = true;
    run.decision = save_tracker_describe(coordinator->tracker, &run.arena);
    run.calls = arena_alloc(&run.arena, run.count, sizeof *run.calls);
    run.close_ids = arena_alloc(&run.arena, run.count, sizeof *run.close_ids);
    for (size_t i = 0; i < run.count; i++)
        run.calls[i] = (struct admin_call){.servers = &setup->servers,
                                           .server = request->is_solo ? (size_t)setup->index : i,
                                           .request = &run.request,
                                           .conn = NO_CONTROL_CONN};
    bool ok = dispatch(&run);
    disconnect_all(&run);
    free(run.parts);
    buffer_free(&run.handovers);
    arena_free(&run.arena);
    return ok;
}
