#include "ps/server/admin_participant.h"

#include "base/thread.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/checkpoint/snapshot.h"
#include "ps/server/handover.h"
#include "ps/table/record.h"

#include <stdlib.h>
#include <unistd.h>

/* One request on this server. */
struct participant_run {
    const struct admin_participant *participant;
    const struct admin_request *request;
    const char *path;
    struct manifest manifest; /* to load, or the base of an incremental save */
    millis began_at;
    uint64_t close_id, version; /* of the tables, as it began */
    struct saved_file handover; /* with a name if it has written one */

    struct shard_task *tasks;
};

struct shard_task;
typedef bool table_operation(struct shard_task *task, size_t index,
                             const struct table_config *table);

/* One shard's part of the request. */
struct shard_task {
    const struct participant_run *run;
    table_operation *operation;
    pthread_t thread;
    bool has_thread;
    struct shard *shard;
    struct arena arena;
    struct error error;

    struct saved_part *parts; /* by table, as `deltas` are */
    struct buffer *deltas;
    struct shard loaded; /* the spare tables */
};

static const struct ps_config *config_of(const struct participant_run *run)
{
    return &run->participant->setup->settings->config;
}

static void report_progress(void *context)
{
    const struct participant_run *run = context;
    save_tracker_note_progress(run->participant->tracker, run->began_at,
                               run->request->close_id != 0);
}

static struct table_snapshot snapshot_for(struct shard_task *task, size_t index,
                                          const struct table_config *table)
{
    const struct participant_run *run = task->run;
    return (struct table_snapshot){.checkpoint = run->path,
                                   .dir = run->request->dir,
                                   .mode = run->request->mode,
                                   .lock = &task->shard->lock,
                                   .earlier = manifest_find(&run->manifest, table->id),
                                   .arena = &task->arena,
                                   .deltas = &task->deltas[index],
                                   .on_progress = report_progress,
                                   .context = (void *)run};
}

static bool write_table(struct shard_task *task, size_t index, const struct table_config *table)
{
    struct table_snapshot snapshot = snapshot_for(task, index, table);
    struct saved_part *part = &task->parts[index];
    *part = (struct saved_part){.table = table->id, .partition = task->shard->setup.partition};
    if (table->kind == TABLE_DENSE)
        return snapshot_elements(&snapshot, &task->shard->dense[index], part, &task->error);
    return snapshot_rows(&snapshot, &task->shard->sparse[index], part, &task->error);
}

static bool finish_saved_table(struct shard_task *task, size_t index,
                               const struct table_config *table)
{
    struct table_snapshot snapshot = snapshot_for(task, index, table);
    if (table->kind == TABLE_CTR)
        snapshot_apply_mode(&snapshot, &task->shard->sparse[index]);
    return true;
}

/* Ensures that the loaded rows will fit when they are merged into the live table. */
static bool make_room_to_merge(struct shard_task *task, size_t index)
{
    const struct hash_table *loaded = &task->loaded.sparse[index].rows;
    uint64_t *keys = xcalloc(loaded->count, sizeof *keys);
    for (uint32_t i = 0; i < loaded->count; i++)
        keys[i] = hash_table_row(loaded, i)->key;
    pthread_mutex_lock(&task->shard->lock);
    bool has_room =
        sparse_table_make_room(&task->shard->sparse[index], keys, loaded->count, &task->error);
    pthread_mutex_unlock(&task->shard->lock);
    free(keys);
    return has_room;
}

static bool merge_rows(struct shard_task *task, size_t index)
{
    const struct sparse_table *loaded = &task->loaded.sparse[index];
    struct sparse_table *sparse = &task->shard->sparse[index];
    struct row_record *record = arena_alloc(&task->arena, record_max_size(sparse->config), 1);
    bool ok = true;
    for (uint32_t next = 0; ok && next < loaded->rows.count; sched_yield()) {
        pthread_mutex_lock(&task->shard->lock);
        for (int i = 0; ok && i < ROWS_PER_LOCK && next < loaded->rows.count; i++)
            ok = records_unpack(sparse, task->shard->setup.partition, (const char *)record,
                                record_pack(loaded, hash_table_row(&loaded->rows, next++), record),
                                &(size_t){0}, &task->error);
        sparse->incarnation++; /* these rows are not marked as changed */
        pthread_mutex_unlock(&task->shard->lock);
    }
    return ok;
}

static bool read_table(struct shard_task *task, size_t index, const struct table_config *table)
{
    const struct manifest *manifest = &task->run->manifest;
    const struct saved_table *saved = restore_find(manifest, table, &task->error);
    struct partition partition = task->shard->setup.partition;
    if (!saved)
        return false;
    if (table->kind == TABLE_DENSE)
        return restore_elements(manifest, saved, table, partition, &task->loaded.dense[index],
                                &task->error);
    if (!restore_rows(manifest, saved, partition, &task->loaded.sparse[index], &task->error))
        return false;
    return task->run->request->merges ? make_room_to_merge(task, index) : true;
}

static bool swap_in_table(struct shard_task *task, size_t index, const struct table_config *table)
{
    struct dense_table *dense = &task->loaded.dense[index];
    if (task->run->request->merges && !dense->has_values)
        return table->kind == TABLE_DENSE ? true : merge_rows(task, index);
    dense->is_trained = dense->has_values;
    pthread_mutex_lock(&task->shard->lock);
    shard_swap_table(task->shard, &task->loaded, index);
    pthread_mutex_unlock(&task->shard->lock);
    return true;
}

static bool shrink_table(struct shard_task *task, size_t index, const struct table_config *table)
{
    uint32_t next = 0;
    for (bool has_more = table->kind == TABLE_CTR; has_more; sched_yield()) {
        pthread_mutex_lock(&task->shard->lock);
        has_more = sparse_table_shrink(&task->shard->sparse[index], &next, ROWS_PER_LOCK);
        pthread_mutex_unlock(&task->shard->lock);
    }
    return true;
}

/* Swaps in an empty table, so that the memory is freed with no lock held. */
static bool clear_table(struct shard_task *task, size_t index, const struct table_config *table)
{
    return table->kind == TABLE_DENSE ? true : swap_in_table(task, index, table);
}

static void *run_task(void *context)
{
    struct shard_task *task = context;
    const struct ps_config *config = config_of(task->run);
    wait_set_cancel_flag(task->run->participant->is_stopping);
    for (int i = 0; i < config->table_count; i++)
        if (admin_request_covers(task->run->request, &config->tables[i]) &&
            !task->operation(task, (size_t)i, &config->tables[i]))
            break;
    return NULL;
}

static bool on_all_shards(const struct participant_run *run, table_operation *operation,
                          struct error *error)
{
    int shards = run->participant->setup->shards;
    for (int i = 0; i < shards; i++) {
        struct shard_task *task = &run->tasks[i];
        task->operation = operation;
        task->has_thread = thread_create(&task->thread, run_task, task);
        if (!task->has_thread)
            run_task(task);
    }
    error->kind = 0;
    for (int i = 0; i < shards; i++) {
        if (run->tasks[i].has_thread)
            pthread_join(run->tasks[i].thread, NULL);
        if (!error->kind)
            *error = run->tasks[i].error;
    }
    return !error->kind;
}

static void create_tasks(struct participant_run *run)
{
    size_t tables = (size_t)config_of(run)->table_count;
    run->tasks = xcalloc((size_t)run->participant->setup->shards, sizeof *run->tasks);
    for (int i = 0; i < run->participant->setup->shards; i++) {
        struct shard_task *task = &run->tasks[i];
        *task = (struct shard_task){.run = run, .shard = &run->participant->shards[i]};
        task->parts = arena_alloc(&task->arena, tables, sizeof *task->parts);
        task->deltas = arena_alloc(&task->arena, tables, sizeof *task->deltas);
        shard_init(&task->loaded, task->shard->setup);
    }
}

static void free_tasks(const struct participant_run *run)
{
    for (int i = 0; i < run->participant->setup->shards; i++) {
        for (int j = 0; j < config_of(run)->table_count; j++)
            buffer_free(&run->tasks[i].deltas[j]);
        shard_free(&run->tasks[i].loaded);
        arena_free(&run->tasks[i].arena);
    }
    free(run->tasks);
}

/* Phase 2, by the kind of request. */
static table_operation *const commit_operations[] = {[ADMIN_SAVE] = finish_saved_table,
                                                     [ADMIN_LOAD] = swap_in_table,
                                                     [ADMIN_SHRINK] = shrink_table,
                                                     [ADMIN_CLEAR] = clear_table};

bool admin_replay(const struct admin_participant *participant, const struct restore_step *step,
                  const struct manifest *manifest, struct error *error)
{
    static const enum admin_kind kinds[] = {[RESTORE_LOAD] = ADMIN_LOAD,
                                            [RESTORE_MERGE] = ADMIN_LOAD,
                                            [RESTORE_CLEAR] = ADMIN_CLEAR,
                                            [RESTORE_SHRINK] = ADMIN_SHRINK,
                                            [RESTORE_AGE] = ADMIN_SAVE};
    struct admin_request request = {.kind = kinds[step->action],
                                    .table = step->table,
                                    .mode = SAVE_END_OF_DAY,
                                    .merges = step->action == RESTORE_MERGE};
    struct participant_run run = {.participant = participant, .request = &request};
    if (manifest)
        run.manifest = *manifest;
    create_tasks(&run);
    bool ok = manifest ? on_all_shards(&run, read_table, error) : true;
    if (ok)
        ok = on_all_shards(&run, commit_operations[request.kind], error);
    free_tasks(&run);
    return ok;
}

/* It is written before the rows, so that it never lists a request that they lack. Only a server
 * that workers can outlive needs one. */
static bool write_handover(struct participant_run *run, struct arena *arena, struct error *error)
{
    const struct admin_participant *participant = run->participant;
    const struct ps_server_setup *setup = participant->setup;
    bool can_be_outlived =
        setup->kind == ROLE_STANDALONE ||
        (participant->tracker->job_info.is_known && setup->settings->checkpoints.interval);
    if (!can_be_outlived || run->request->table != ALL_TABLES)
        return true;
    struct buffer bytes = {0};
    handover_write(&bytes, participant->tracker, run->version, participant->shards,
                   participant->io_threads);
    run->handover.name = handover_name(arena, run->request->dir, setup);
    bool ok = saved_file_write(run->path, &run->handover, bytes.data, bytes.length, error);
    buffer_free(&bytes);
    return ok;
}

static bool fail_not_shared(const struct participant_run *run, struct error *error)
{
    return fail_invalid(error,
                        "server %d does not see at %s what server 0 does; the servers need a "
                        "directory that all of them share",
                        run->participant->setup->index, run->path);
}

static bool prepare_load(struct participant_run *run, struct arena *arena, struct error *error)
{
    enum manifest_state state = manifest_read(&run->manifest, arena, run->path, error);
    if (state == MANIFEST_DAMAGED || state == MANIFEST_UNREADABLE)
        return false;
    if (run->manifest.checksum != run->request->checksum)
        return fail_not_shared(run, error);
    return on_all_shards(run, read_table, error);
}

static bool prepare_save(struct participant_run *run, struct arena *arena, struct error *error)
{
    const struct admin_request *request = run->request;
    if (request->is_incremental) /* with no base that can be read, the save is a full one */
        manifest_read(&run->manifest, arena, run->path, error);
    if (!request->dir || !save_dir_number(request->dir) ||
        access(arena_printf(arena, "%s/%s", run->path, request->dir), F_OK) != 0)
        return fail_not_shared(run, error);
    report_progress(run);
    bool ok = write_handover(run, arena, error);
    if (ok)
        ok = on_all_shards(run, write_table, error);
    report_progress(run);
    return ok;
}

static bool prepare(struct participant_run *run, struct arena *arena, struct error *error)
{
    const struct admin_request *request = run->request;
    if (run->close_id && request->kind != ADMIN_SAVE)
        return fail(error, ERROR_UNAVAILABLE, "server %d is stopping",
                    run->participant->setup->index);
    if (request->kind != ADMIN_SAVE && request->kind != ADMIN_LOAD)
        return true;
    run->path = path_policy_resolve(run->participant->paths, arena, request->path, error);
    if (!run->path)
        return false;
    return request->kind == ADMIN_LOAD ? prepare_load(run, arena, error)
                                       : prepare_save(run, arena, error);
}

static void prepare_reply_fields(struct fields *fields, struct prepare_reply *reply)
{
    saved_parts_fields(fields, &reply->parts, &reply->part_count);
    handovers_fields(fields, &reply->handovers, &reply->handover_count);
    field_hex64(fields, "close_id", &reply->close_id);
    field_bool(fields, "has_updates", &reply->has_updates);
}

bool prepare_reply_from_json(json_t *json, struct prepare_reply *reply, struct arena *arena,
                             struct error *error)
{
    struct fields fields = fields_read_json(json, "a server's reply", arena, error);
    *reply = (struct prepare_reply){0};
    prepare_reply_fields(&fields, reply);
    return fields_ok(&fields);
}

static json_t *prepared_to_json(struct participant_run *run, struct arena *arena)
{
    int shards = run->participant->setup->shards;
    int tables = run->request->kind == ADMIN_SAVE ? config_of(run)->table_count : 0;
    struct saved_part *parts = arena_alloc(arena, (size_t)shards * (size_t)tables, sizeof *parts);
    int count = 0;
    for (int i = 0; i < shards; i++)
        for (int j = 0; j < tables; j++)
            if (run->tasks[i].parts[j].partition.total)
                parts[count++] = run->tasks[i].parts[j];
    struct prepare_reply reply = {.parts = parts,
                                  .part_count = count,
                                  .handovers = &run->handover,
                                  .handover_count = run->handover.name != NULL,
                                  .close_id = run->close_id,
                                  .has_updates =
                                      run->version > run->participant->tracker->plan_version};
    struct fields fields = fields_write_json();
    prepare_reply_fields(&fields, &reply);
    return fields.object;
}

static bool commit(const struct participant_run *run, struct resume_report decision,
                   struct error *error)
{
    const struct admin_request *request = run->request;
    struct save_tracker *tracker = run->participant->tracker;
    if (!on_all_shards(run, commit_operations[request->kind], error))
        return false;
    bool is_whole = run->path && request->table == ALL_TABLES && save_is_whole(request->mode) &&
                    !request->merges;
    struct save_point point = {.report = decision,
                               .version = run->version,
                               .checkpoint = is_whole ? run->path : NULL,
                               .is_saved = request->kind == ADMIN_SAVE,
                               .is_last = request->close_id && run->close_id &&
                                          run->close_id == tracker->close_id};
    if (!point.is_saved) {
        save_tracker_count_change(tracker, false);
        point.version++;
    }
    save_tracker_advance(tracker, &point);
    return true;
}

void admin_participate(const struct admin_participant *participant,
                       const struct admin_request *request, struct control_conn *conn)
{
    struct save_tracker *tracker = participant->tracker;
    struct participant_run run = {
        .participant = participant, .request = request, .began_at = clock_now()};
    struct long_wait wait = {.since = run.began_at,
                             .timeout = participant->setup->settings->wait_timeout,
                             .has_logged = true};
    if (request->closes_all) {
        save_tracker_set_flag(tracker, &tracker->ends_job);
        save_tracker_close_tables(tracker);
    }
    run.close_id = tracker->close_id;
    /* A request that found the tables open is counted before its shard's lock is released. */
    for (int i = 0; i < participant->setup->shards; i++) {
        pthread_mutex_lock(&participant->shards[i].lock);
        pthread_mutex_unlock(&participant->shards[i].lock);
    }
    run.version = tracker->version;
    create_tasks(&run);

    struct arena arena = {0};
    struct error error = {0};
    json_t *message = NULL;
    if (prepare(&run, &arena, &error)) {
        control_conn_send(conn, prepared_to_json(&run, &arena));
        message = control_conn_await(conn, &wait, "server 0", &error);
    } else {
        control_conn_send(conn, result_to_json(&error));
    }
    struct resume_report decision;
    if (message && resume_report_from_json(message, &decision, &arena))
        control_conn_send(conn, result_to_json(commit(&run, decision, &error) ? NULL : &error));
    json_decref(message);
    free_tasks(&run);
    arena_free(&arena);
}
