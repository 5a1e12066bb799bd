/* A server's part of an errand. Each shard's share of it is done in a thread of its own, while the
 * keepers go on serving. */
#include "base/thread.h"
#include "ps/checkpoint/files.h"
#include "ps/checkpoint/restore.h"
#include "ps/checkpoint/snapshot.h"
#include "ps/server/handover.h"
#include "ps/server/last_save.h"
#include "ps/server/state.h"
#include "ps/table/record.h"

#include <stdlib.h>
#include <unistd.h>

struct work {
    struct ps_server *server;
    const struct errand *errand;
    const char *path;
    struct manifest manifest; /* to load, or to add to */
    millis began_at;
    uint64_t closing, version;  /* of the tables, as it began */
    struct saved_file handover; /* with a name if it has written one */

    struct hand *hands;
};

struct hand;
typedef bool table_task(struct hand *hand, size_t place, const struct table_config *table);

struct hand {
    const struct work *work;
    table_task *task;
    pthread_t thread;
    bool has_thread;
    struct store *store;
    struct arena arena;
    struct error error;

    struct saved_part *parts; /* by the table's place, as `deltas` are */
    struct buffer *deltas;
    struct store loaded;
};

static const struct ps_config *config_of(const struct work *work)
{
    return &work->server->setup.settings->config;
}

static void note_progress(void *context)
{
    const struct work *work = context;
    recovery_note_progress(&work->server->recovery, work->began_at, work->errand->closing != 0);
}

static struct snapshot snapshot_for(struct hand *hand, size_t place,
                                    const struct table_config *table)
{
    const struct work *work = hand->work;
    return (struct snapshot){.checkpoint = work->path,
                             .dir = work->errand->dir,
                             .mode = work->errand->mode,
                             .lock = &hand->store->lock,
                             .earlier = manifest_find(&work->manifest, table->id),
                             .arena = &hand->arena,
                             .deltas = &hand->deltas[place],
                             .on_progress = note_progress,
                             .context = (void *)work};
}

static bool write_table(struct hand *hand, size_t place, const struct table_config *table)
{
    struct snapshot snapshot = snapshot_for(hand, place, table);
    struct saved_part *part = &hand->parts[place];
    *part = (struct saved_part){table->id, hand->store->setup.share};
    if (table->kind == TABLE_DENSE)
        return snapshot_elements(&snapshot, &hand->store->dense[place], part, &hand->error);
    return snapshot_rows(&snapshot, &hand->store->sparse[place], part, &hand->error);
}

static bool settle_table(struct hand *hand, size_t place, const struct table_config *table)
{
    struct snapshot snapshot = snapshot_for(hand, place, table);
    if (table->kind == TABLE_CTR)
        snapshot_settle(&snapshot, &hand->store->sparse[place]);
    return true;
}

/* Makes sure that the loaded rows can be laid over those in use. */
static bool make_room_to_merge(struct hand *hand, size_t place)
{
    const struct rows *loaded = &hand->loaded.sparse[place].rows;
    uint64_t *keys = xcalloc(loaded->count, sizeof *keys);
    for (uint32_t i = 0; i < loaded->count; i++)
        keys[i] = rows_at(loaded, i)->key;
    pthread_mutex_lock(&hand->store->lock);
    bool has_room = shard_make_room(&hand->store->sparse[place], keys, loaded->count, &hand->error);
    pthread_mutex_unlock(&hand->store->lock);
    free(keys);
    return has_room;
}

static bool merge_rows(struct hand *hand, size_t place)
{
    const struct shard *loaded = &hand->loaded.sparse[place];
    struct shard *shard = &hand->store->sparse[place];
    struct record *record = arena_alloc(&hand->arena, record_largest_size(shard->table), 1);
    bool ok = true;
    for (uint32_t next = 0; ok && next < loaded->rows.count; sched_yield()) {
        pthread_mutex_lock(&hand->store->lock);
        for (int i = 0; ok && i < ROWS_IN_A_TURN && next < loaded->rows.count; i++)
            ok = records_unpack(shard, hand->store->setup.share, (const char *)record,
                                record_pack(loaded, rows_at(&loaded->rows, next++), record),
                                &(size_t){0}, &hand->error);
        shard->lineage++; /* these rows are not marked as changed */
        pthread_mutex_unlock(&hand->store->lock);
    }
    return ok;
}

static bool read_table(struct hand *hand, size_t place, const struct table_config *table)
{
    const struct manifest *manifest = &hand->work->manifest;
    const struct saved_table *saved = restore_find(manifest, table, &hand->error);
    struct share share = hand->store->setup.share;
    if (!saved)
        return false;
    if (table->kind == TABLE_DENSE)
        return restore_elements(manifest, saved, table, share, &hand->loaded.dense[place],
                                &hand->error);
    return restore_rows(manifest, saved, share, &hand->loaded.sparse[place], &hand->error) &&
           (!hand->work->errand->merges || make_room_to_merge(hand, place));
}

static bool adopt_table(struct hand *hand, size_t place, const struct table_config *table)
{
    struct dense_part *dense = &hand->loaded.dense[place];
    if (hand->work->errand->merges && !dense->has_values)
        return table->kind == TABLE_DENSE || merge_rows(hand, place);
    dense->is_trained = dense->has_values;
    pthread_mutex_lock(&hand->store->lock);
    store_swap_table(hand->store, &hand->loaded, place);
    pthread_mutex_unlock(&hand->store->lock);
    return true;
}

static bool shrink_table(struct hand *hand, size_t place, const struct table_config *table)
{
    uint32_t next = 0;
    for (bool has_more = table->kind == TABLE_CTR; has_more; sched_yield()) {
        pthread_mutex_lock(&hand->store->lock);
        has_more = shard_shrink(&hand->store->sparse[place], &next, ROWS_IN_A_TURN);
        pthread_mutex_unlock(&hand->store->lock);
    }
    return true;
}

/* An empty table takes its place, so that the memory is given back with no lock held. */
static bool clear_table(struct hand *hand, size_t place, const struct table_config *table)
{
    return table->kind == TABLE_DENSE || adopt_table(hand, place, table);
}

static void *do_tables(void *context)
{
    struct hand *hand = context;
    const struct ps_config *config = config_of(hand->work);
    waiting_obey(&hand->work->server->is_stopping);
    for (int i = 0; i < config->table_count; i++)
        if (errand_covers(hand->work->errand, &config->tables[i]) &&
            !hand->task(hand, (size_t)i, &config->tables[i]))
            break;
    return NULL;
}

static bool on_all_shards(const struct work *work, table_task *task, struct error *error)
{
    int shards = work->server->setup.shards;
    for (int i = 0; i < shards; i++) {
        struct hand *hand = &work->hands[i];
        hand->task = task;
        if (!(hand->has_thread = thread_create(&hand->thread, do_tables, hand)))
            do_tables(hand);
    }
    error->kind = 0;
    for (int i = 0; i < shards; i++) {
        if (work->hands[i].has_thread)
            pthread_join(work->hands[i].thread, NULL);
        if (!error->kind)
            *error = work->hands[i].error;
    }
    return !error->kind;
}

static void hire_hands(struct work *work)
{
    size_t tables = (size_t)config_of(work)->table_count;
    work->hands = xcalloc((size_t)work->server->setup.shards, sizeof *work->hands);
    for (int i = 0; i < work->server->setup.shards; i++) {
        struct hand *hand = &work->hands[i];
        *hand = (struct hand){work, .store = &work->server->stores[i]};
        hand->parts = arena_alloc(&hand->arena, tables, sizeof *hand->parts);
        hand->deltas = arena_alloc(&hand->arena, tables, sizeof *hand->deltas);
        store_init(&hand->loaded, hand->store->setup);
    }
}

static void dismiss_hands(const struct work *work)
{
    for (int i = 0; i < work->server->setup.shards; i++) {
        for (int j = 0; j < config_of(work)->table_count; j++)
            buffer_free(&work->hands[i].deltas[j]);
        store_free(&work->hands[i].loaded);
        arena_free(&work->hands[i].arena);
    }
    free(work->hands);
}

/* The second round of each kind of errand. */
static table_task *const commits[] = {[ERRAND_SAVE] = settle_table,
                                      [ERRAND_LOAD] = adopt_table,
                                      [ERRAND_SHRINK] = shrink_table,
                                      [ERRAND_CLEAR] = clear_table};

bool restore_by_step(struct ps_server *server, const struct restore_step *step,
                     const struct manifest *manifest, struct error *error)
{
    static const enum errand_kind kinds[] = {[RESTORE_LOAD] = ERRAND_LOAD,
                                             [RESTORE_MERGE] = ERRAND_LOAD,
                                             [RESTORE_CLEAR] = ERRAND_CLEAR,
                                             [RESTORE_SHRINK] = ERRAND_SHRINK,
                                             [RESTORE_AGE] = ERRAND_SAVE};
    struct errand errand = {.kind = kinds[step->action],
                            .table = step->table,
                            .mode = SAVE_END_OF_DAY,
                            .merges = step->action == RESTORE_MERGE};
    struct work work = {.server = server, .errand = &errand};
    if (manifest)
        work.manifest = *manifest;
    hire_hands(&work);
    bool is_done = (!manifest || on_all_shards(&work, read_table, error)) &&
                   on_all_shards(&work, commits[errand.kind], error);
    dismiss_hands(&work);
    return is_done;
}

bool server_hands_over(const struct ps_server *server)
{
    return server->setup.kind == SERVER_STANDS_ALONE ||
           (server->recovery.facts.is_known && server->setup.settings->checkpoints.interval);
}

const char *handover_name(struct arena *arena, const char *dir, size_t server, size_t servers)
{
    return arena_printf(arena, "%s/server-%zu-of-%zu", dir, server, servers);
}

/* Before the rows, so that it never claims a request that they lack. */
static bool write_handover(struct work *work, struct arena *arena, struct error *error)
{
    struct ps_server *server = work->server;
    if (!server_hands_over(server) || work->errand->table != ALL_TABLES)
        return true;
    struct buffer bytes = {0};
    handover_write(&bytes, &server->recovery, work->version, server->stores, server->keepers);
    work->handover.name = handover_name(arena, work->errand->dir, (size_t)server->setup.index,
                                        (size_t)server->setup.servers.count);
    struct file_writer *writer = file_writer_new(work->path, &work->handover);
    bool ok =
        file_writer_finish(writer, file_writer_add(writer, bytes.data, bytes.length, error), error);
    buffer_free(&bytes);
    return ok;
}

static bool refuse_unshared(const struct work *work, struct error *error)
{
    return fail_invalid(
        error,
        "server %d does not see at %s what server 0 does; the servers need a directory that "
        "all of them share",
        work->server->setup.index, work->path);
}

static bool get_ready(struct work *work, struct arena *arena, struct error *error)
{
    const struct errand *errand = work->errand;
    if (work->closing && errand->kind != ERRAND_SAVE)
        return fail(error, ERROR_UNAVAILABLE, "server %d is stopping", work->server->setup.index);
    if (errand->kind != ERRAND_SAVE && errand->kind != ERRAND_LOAD)
        return true;
    if (!(work->path = places_resolve(&work->server->places, arena, errand->path, error)))
        return false;
    bool reads = errand->kind == ERRAND_LOAD || errand->is_incremental;
    enum manifest_state state =
        reads ? manifest_read(&work->manifest, arena, work->path, error) : MANIFEST_ABSENT;
    if (errand->kind == ERRAND_LOAD)
        return state != MANIFEST_DAMAGED && state != MANIFEST_UNREADABLE &&
               (work->manifest.checksum == errand->checksum || refuse_unshared(work, error)) &&
               on_all_shards(work, read_table, error);
    bool has_dir = errand->dir && save_dir_number(errand->dir) &&
                   access(arena_printf(arena, "%s/%s", work->path, errand->dir), F_OK) == 0;
    if (!has_dir)
        return refuse_unshared(work, error);
    note_progress(work);
    bool is_written = write_handover(work, arena, error) && on_all_shards(work, write_table, error);
    note_progress(work);
    return is_written;
}

static json_t *describe_readiness(struct work *work, struct arena *arena)
{
    int shards = work->server->setup.shards;
    int tables = work->errand->kind == ERRAND_SAVE ? config_of(work)->table_count : 0;
    struct saved_part *parts = arena_alloc(arena, (size_t)shards * (size_t)tables, sizeof *parts);
    int count = 0;
    for (int i = 0; i < shards; i++)
        for (int j = 0; j < tables; j++)
            if (work->hands[i].parts[j].share.of)
                parts[count++] = work->hands[i].parts[j];
    struct fields fields = fields_to_write();
    saved_parts_fields(&fields, &parts, &count);
    handovers_fields(&fields, &(struct saved_file *){&work->handover},
                     &(int){work->handover.name != NULL});
    field_bits(&fields, "closing", &work->closing);
    field_flag(&fields, "has_updates",
               &(bool){work->version > work->server->recovery.plan_version});
    return fields.object;
}

static bool go_ahead(const struct work *work, struct resume_report order, struct error *error)
{
    const struct errand *errand = work->errand;
    struct ps_server *server = work->server;
    if (!on_all_shards(work, commits[errand->kind], error))
        return false;
    bool is_whole =
        work->path && errand->table == ALL_TABLES && save_is_whole(errand->mode) && !errand->merges;
    struct recovery_point point = {.report = order,
                                   .version = work->version,
                                   .checkpoint = is_whole ? work->path : NULL,
                                   .is_saved = errand->kind == ERRAND_SAVE,
                                   .is_last = errand->closing && work->closing &&
                                              work->closing == server->recovery.closing};
    if (!point.is_saved) {
        recovery_count_change(&server->recovery, false);
        point.version++;
    }
    recovery_advance(&server->recovery, &point);
    return true;
}

void help_with_errand(struct chore *chore)
{
    struct ps_server *server = chore->server;
    struct work work = {.server = server, .errand = &chore->errand, .began_at = clock_now()};
    struct wait wait = {work.began_at, server->setup.settings->wait_timeout, .has_told = true};
    if (chore->errand.closes_all) {
        recovery_note_end_of_job(&server->recovery);
        ps_server_close_tables(server);
    }
    work.closing = server->recovery.closing;
    /* A request that found the tables open is counted before its shard's lock is given up. */
    for (int i = 0; i < server->setup.shards; i++) {
        pthread_mutex_lock(&server->stores[i].lock);
        pthread_mutex_unlock(&server->stores[i].lock);
    }
    work.version = server->recovery.version;
    hire_hands(&work);
    bool is_ready = get_ready(&work, &chore->arena, &chore->error);
    line_send(&chore->line,
              is_ready ? describe_readiness(&work, &chore->arena) : result_to_json(&chore->error));
    json_t *message = is_ready ? line_await(&chore->line, &wait, "server 0", &chore->error) : NULL;
    struct resume_report order;
    if (message && resume_report_from_json(message, &order, &chore->arena)) {
        bool is_done = go_ahead(&work, order, &chore->error);
        line_send(&chore->line, result_to_json(is_done ? NULL : &chore->error));
    }
    json_decref(message);
    dismiss_hands(&work);
}
