/* Server 0 sees an errand through by two-phase commit. In the first round, every server gets ready
 * and changes nothing. Only if all are ready does the second make it count. */
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "ps/checkpoint/destination.h"
#include "ps/checkpoint/files.h"
#include "ps/client/errands.h"
#include "ps/rules/keys.h"
#include "ps/server/state.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct round {
    struct chore *chore;
    const struct ps_config *config;
    struct errand part;
    struct errand_call *calls;
    size_t count;
    struct wait wait;
    bool is_to_own_dir;
    struct saved_part *parts; /* of a save, from all servers in their order */
    int part_count;
    struct buffer handovers; /* likewise, as `struct saved_file` */
    uint64_t *closings;      /* by call */

    struct resume_rules rules;
    struct resume_state state;
    struct resume_report order; /* until the change is taken in, how things stood before it */
    bool has_updates;           /* on any server */
};

static bool take_readiness(struct round *round, size_t call, json_t *answer)
{
    struct saved_part *parts = NULL;
    struct saved_file *handovers = NULL;
    int count = 0;
    int handover_count = 0;
    bool has_updates = false;
    struct fields fields =
        fields_to_read(answer, "a server's answer", &round->chore->arena, &round->chore->error);
    saved_parts_fields(&fields, &parts, &count);
    handovers_fields(&fields, &handovers, &handover_count);
    field_bits(&fields, "closing", &round->closings[call]);
    field_flag(&fields, "has_updates", &has_updates);
    round->has_updates |= has_updates;
    buffer_append(&round->handovers, handovers, (size_t)handover_count * sizeof *handovers);
    round->parts = xrealloc(round->parts, (size_t)(round->part_count + count) * sizeof *parts);
    for (int i = 0; i < count; i++)
        round->parts[round->part_count++] = parts[i];
    return fields_are_good(&fields);
}

static bool get_all_ready(struct round *round)
{
    struct error *error = &round->chore->error;
    for (size_t i = 0; i < round->count; i++)
        if (!errand_send(&round->calls[i], error))
            return false;
    for (size_t i = 0; i < round->count; i++) {
        json_t *answer = errand_await(&round->calls[i], &round->wait, error);
        bool is_ready = answer && take_readiness(round, i, answer);
        json_decref(answer);
        if (!is_ready)
            return false;
    }
    return true;
}

/* A script that has given up waiting may have trained on since, and one that was stopped has not
 * recorded the position that goes with its save. */
static bool is_still_wanted(struct round *round)
{
    json_t *message = NULL;
    bool is_wanted = round->part.cause != CAUSE_SCRIPT ||
                     line_receive(&round->chore->line, 0, &message) == TRANSFER_WAITING;
    json_decref(message);
    return is_wanted || fail(&round->chore->error, ERROR_INTERRUPTED, "it was called off");
}

static bool have_all_go_ahead(struct round *round)
{
    struct error *error = &round->chore->error;
    bool have_all = true;
    for (size_t i = 0; i < round->count; i++)
        line_send(&round->calls[i].line, resume_report_to_json(round->order));
    for (size_t i = 0; i < round->count; i++) {
        const char *what =
            arena_printf(&round->chore->arena, "server %zu to finish", round->calls[i].server);
        json_t *answer = line_await(&round->calls[i].line, &round->wait, what, error);
        have_all &= answer && result_from_json(answer, error);
        json_decref(answer);
    }
    return have_all ||
           fail(error, error->kind, "%s; other servers have changed their tables, so do it again",
                arena_strdup(&round->chore->arena, error->message));
}

/* Whether the script keeps its position in the metadata of a save that it has made. */
static bool has_position(const struct round *round)
{
    const struct restore_step *last = plan_last_save(&round->state.job_plan);
    return round->order.metadata && last && last->is_saved;
}

static struct table_change describe_change(const struct round *round, enum restore_action action,
                                           const char *dir, const struct manifest *manifest)
{
    struct table_change change = {.step = {.action = action, .table = round->part.table},
                                  .cause = round->part.cause,
                                  .has_updates = round->has_updates};
    if (!manifest)
        return change;
    change.step.path = places_name(&round->chore->server->places, dir);
    change.step.number = manifest->number;
    change.step.time = manifest->time;
    change.step.is_saved = round->part.kind == ERRAND_SAVE;
    change.mode = change.step.is_saved ? round->part.mode : SAVE_CHECKPOINT;
    change.has_metadata = manifest->metadata != NULL;
    change.is_beside_position =
        change.step.is_saved && !round->part.metadata && has_position(round) &&
        (round->part.is_export || !save_is_whole(change.mode) || change.step.table != ALL_TABLES);
    return change;
}

/* Takes the change into the resume state, and makes the order for the second round. */
static bool plan_change(struct round *round, const struct table_change *change, const char *dir,
                        const char *metadata)
{
    struct arena *arena = &round->chore->arena;
    struct resume_report *order = &round->order;
    order->has_updates = !resume_advance(&round->state, arena, &round->rules, change);
    order->state = resume_format(&round->state, arena);
    order->serial = round->state.serial;
    order->time = change->step.is_saved ? change->step.time : clock_wall();
    const struct restore_step *last = plan_last_save(&round->state.job_plan);
    bool is_resumed_from = dir && last && last->time == change->step.time &&
                           (change->cause == CAUSE_SCRIPT || change->has_updates);
    if (is_resumed_from) {
        order->path = dir;
        if (metadata || change->step.is_saved || restore_loads_all(&change->step))
            order->metadata = metadata;
    }
    return (round->state.server_plan.count <= MAX_RESTORE_STEPS &&
            round->state.job_plan.count <= MAX_RESTORE_STEPS &&
            strlen(order->state) <= MAX_RESUME_STATE) ||
           fail_invalid(&round->chore->error,
                        "a restart would have too many loads to do again; save all tables first");
}

/* The resume file is there only while the job does not go on from the checkpoint directory's last
 * save, whose number is `last`. */
static bool store_state(const struct round *round, int last, struct error *error)
{
    bool is_needless = plan_is_only(&round->state.job_plan, last) ||
                       (round->state.job_plan.count == 0 && !round->state.has_partial_save);
    return server_store_resume_state(round->chore->server, is_needless ? NULL : round->order.state,
                                     error);
}

/* The launchers have the state in any case, so only a later job could miss it. */
static void store_state_or_warn(const struct round *round)
{
    struct error problem;
    if (!store_state(round, 0, &problem))
        log_warning("%s; a later job will not go on from this", problem.message);
}

/* `manifest` is that of a load. */
static bool change_tables(struct round *round, enum restore_action action,
                          const struct manifest *manifest)
{
    if (!get_all_ready(round) || !is_still_wanted(round))
        return false;
    const char *dir = manifest ? manifest->dir : NULL;
    struct table_change change = describe_change(round, action, dir, manifest);
    struct restore_plan before = round->state.job_plan;
    if (!plan_change(round, &change, dir, manifest ? manifest->metadata : NULL))
        return false;
    if (round->state.job_plan.steps != before.steps)
        store_state_or_warn(round);
    return have_all_go_ahead(round);
}

/* For a server that saves alone, puts its parts among the earlier ones of the others. */
static void add_other_servers(struct round *round, const struct manifest *earlier)
{
    const struct ps_server_setup *setup = &round->chore->server->setup;
    struct share own = {.index = (size_t)setup->index, .of = (size_t)setup->servers.count};
    struct buffer all = {0};
    for (int i = 0; i < earlier->table_count; i++) {
        const struct saved_table *table = &earlier->tables[i];
        bool has_own = false;
        for (int j = 0; j < table->part_count; j++) {
            bool is_own = shares_overlap(table->parts[j].share, own);
            if (!is_own)
                buffer_append(&all, &table->parts[j], sizeof *table->parts);
            for (int k = 0; is_own && !has_own && k < round->part_count; k++)
                if (round->parts[k].table == table->config.id)
                    buffer_append(&all, &round->parts[k], sizeof *round->parts);
            has_own |= is_own;
        }
    }
    free(round->parts);
    round->parts = (struct saved_part *)all.data;
    round->part_count = (int)(all.length / sizeof *round->parts);
    const char *ending = handover_name(&round->chore->arena, "", own.index, own.of);
    for (int i = 0; i < earlier->handover_count; i++)
        if (!text_ends(earlier->handovers[i].name, ending))
            buffer_append(&round->handovers, &earlier->handovers[i], sizeof *earlier->handovers);
}

static bool gather_table(struct round *round, const char *path, struct saved_table *table)
{
    struct chore *chore = round->chore;
    for (int i = 0; i < round->part_count; i++)
        table->part_count += round->parts[i].table == table->config.id;
    table->parts = arena_alloc(&chore->arena, (size_t)table->part_count, sizeof *table->parts);
    for (int i = 0, found = 0; i < round->part_count; i++) {
        const struct saved_part *part = &round->parts[i];
        if (part->table != table->config.id)
            continue;
        table->parts[found++] = *part;
        if (part->file_count && !saved_file_is_there(path, &part->files[part->file_count - 1]))
            return fail_invalid(
                &chore->error,
                "server 0 cannot see what another server wrote to %s; the servers need a "
                "directory that all of them share",
                path);
    }
    return saved_table_is_complete(table) ||
           fail_invalid(&chore->error,
                        "the servers disagree about table %d; give them all the same tables, "
                        "and save after its initial values are set",
                        table->config.id);
}

/* A save of one table leaves the checkpoint's others in it. So does one to the checkpoint
 * directory, which nobody may have asked for, with those that this job does not have. */
static bool gather(struct round *round, const struct destination *destination,
                   struct manifest *manifest)
{
    const struct manifest *earlier = &destination->earlier;
    const struct errand *errand = &round->part;
    if (errand->is_alone)
        add_other_servers(round, earlier);
    manifest->handovers = (struct saved_file *)round->handovers.data;
    manifest->handover_count = (int)(round->handovers.length / sizeof *manifest->handovers);
    manifest->tables = arena_alloc(
        &round->chore->arena, (size_t)round->config->table_count + (size_t)earlier->table_count,
        sizeof *manifest->tables);
    for (int i = 0; i < earlier->table_count; i++)
        if (!errand_covers(errand, &earlier->tables[i].config) ||
            (round->is_to_own_dir &&
             !config_find_table(round->config, earlier->tables[i].config.id)))
            manifest->tables[manifest->table_count++] = earlier->tables[i];
    for (int i = 0; i < round->config->table_count; i++) {
        const struct table_config *config = &round->config->tables[i];
        if (!errand_covers(errand, config))
            continue;
        struct saved_table *table = &manifest->tables[manifest->table_count++];
        *table = (struct saved_table){*config,
                                      config->kind == TABLE_CTR ? errand->mode : SAVE_CHECKPOINT};
        if (!gather_table(round, destination->path, table))
            return false;
    }
    return true;
}

static bool leaves_rows_out(const struct round *round, const struct table_config *table)
{
    return !save_is_whole(round->part.mode) && table->kind == TABLE_CTR &&
           errand_covers(&round->part, table);
}

/* Only a save of everything may take the place of what cannot be read, or of the servers' own. */
static bool spares_checkpoint(const struct round *round, const struct destination *destination)
{
    const struct manifest *earlier = &destination->earlier;
    struct error *error = &round->chore->error;
    bool is_partial = !save_is_whole(round->part.mode) || round->part.table != ALL_TABLES;
    if (is_partial && round->is_to_own_dir)
        return fail_invalid(error,
                            "the servers resume from %s, so it takes only saves of everything",
                            destination->path);
    if (round->part.table != ALL_TABLES && round->config->table_count > 1 && has_position(round) &&
        text_equal(round->order.path, destination->path))
        return fail_invalid(error,
                            "a restart goes on from %s, whose metadata would no longer fit all its "
                            "tables; save all of them there, or this one to another directory",
                            destination->path);
    if (is_partial && destination->is_unreadable)
        return fail_invalid(
            error, "the manifest at %s cannot be read, so only a save of everything may replace it",
            destination->path);
    for (int i = 0; i < earlier->table_count; i++)
        if (save_is_whole(earlier->tables[i].mode) &&
            leaves_rows_out(round, &earlier->tables[i].config))
            return fail_invalid(
                error,
                "a save in mode %d leaves rows out, and would replace the whole checkpoint "
                "at %s; save it to another directory",
                round->part.mode, destination->path);
    return true;
}

/* `taken` gets a new claim, on a directory that a restart may have to go back to. */
static bool claim_destination(struct round *round, const char *path, struct claim *taken)
{
    struct ps_server *server = round->chore->server;
    struct error *error = &round->chore->error;
    struct claim_request request = {.dir = path,
                                    .job = server->job,
                                    .launcher = server->setup.launcher.dir,
                                    .takes_over = true};
    struct claim *claims[] = {&server->own_claim, &server->save_claim, taken};
    for (size_t i = 0; i < COUNT_OF(claims); i++)
        if (claims[i]->dir && text_equal(claims[i]->dir, path))
            return claim_check(claims[i], request, error);
    if (server->recovery.facts.is_known && !round->is_to_own_dir)
        return claim_take(taken, request, error);
    if (!round->is_to_own_dir)
        claim_remove_stale(path);
    return claim_await_others(request, error);
}

/* The other servers' parts must be those that they would go on from. */
static bool can_save_alone(const struct round *round, const struct destination *destination)
{
    const struct ps_server *server = round->chore->server;
    return (destination->earlier.number && destination->earlier.job == server->job &&
            access(server->recovery.resume_file, F_OK) != 0) ||
           fail_invalid(&round->chore->error, "the other servers have no save to add to");
}

/* Keeps the saves in the checkpoint directory that a restart needs. One that does not count leaves
 * manifest.json to the script, which may load it by name. */
static void protect_saves(struct round *round, struct destination *destination,
                          enum save_origin origin)
{
    const struct restore_plan *plan = &round->state.job_plan;
    int *pinned = arena_alloc(&round->chore->arena, (size_t)plan->count, sizeof *pinned);
    bool needs_last = destination->earlier.origin == ORIGIN_SCRIPT;
    destination->pinned = pinned;
    for (int i = 0; i < plan->count; i++) {
        const struct restore_step *step = &plan->steps[i];
        if (!restore_reads_save(step) || step->path)
            continue;
        pinned[destination->pinned_count++] = step->number;
        needs_last |= step->number == destination->earlier.number;
    }
    destination->spares_last = origin == ORIGIN_EXTRA && needs_last;
}

static const char *metadata_of_save(const struct round *round)
{
    if (round->part.cause == CAUSE_SCRIPT)
        return round->part.metadata;
    return round->has_updates || round->part.is_alone ? NULL : round->order.metadata;
}

/* Once a save is committed, brings the resume file in line with it. */
static bool record_save(struct round *round, const struct manifest *manifest)
{
    struct ps_server *server = round->chore->server;
    struct error *error = &round->chore->error;
    if (manifest->origin == ORIGIN_EXTRA)
        return true;
    if (manifest->origin == ORIGIN_FINISHED && !round->part.is_confirmed) {
        recovery_note_unconfirmed(&server->recovery);
        return true;
    }
    if (manifest->origin != ORIGIN_SCRIPT)
        return server_store_resume_state(server, NULL, error);
    if (server->places.checkpoints)
        return store_state(round, round->is_to_own_dir ? manifest->number : 0, error);
    store_state_or_warn(round);
    return true;
}

static bool commit(struct round *round, struct destination *destination, struct manifest *manifest,
                   int keep)
{
    struct ps_server *server = round->chore->server;
    struct error *error = &round->chore->error;
    manifest->number = destination->number;
    manifest->metadata = metadata_of_save(round);
    struct table_change change = describe_change(round, RESTORE_LOAD, destination->path, manifest);
    manifest->origin = resume_origin(&round->state, &round->rules, &change);
    /* Until the job is known to have finished, the next one goes on from the script's save. */
    if (manifest->origin == ORIGIN_FINISHED && !round->part.is_confirmed &&
        !server_store_resume_state(server, round->order.state, error))
        return false;
    if (!plan_change(round, &change, destination->path, manifest->metadata))
        return false;
    manifest->job = server->job;
    manifest->serial = round->state.serial;
    if (round->is_to_own_dir)
        protect_saves(round, destination, manifest->origin);
    return destination_commit(destination, manifest, keep, error);
}

static bool save_to(struct round *round, struct destination *destination, int keep,
                    struct claim *taken)
{
    struct ps_server *server = round->chore->server;
    struct manifest manifest = {.time = clock_wall()};
    round->part.dir = destination->dir;
    if ((round->part.is_alone && !can_save_alone(round, destination)) ||
        !spares_checkpoint(round, destination) || !get_all_ready(round) ||
        !gather(round, destination, &manifest) || !is_still_wanted(round) ||
        !claim_destination(round, destination->path, taken) ||
        !commit(round, destination, &manifest, keep))
        return false;
    const struct restore_step *last = plan_last_save(&round->state.job_plan);
    if (taken->dir && last && last->time == manifest.time) {
        claim_release(&server->save_claim, true);
        server->save_claim = *taken;
        *taken = NO_CLAIM;
    }
    if (!record_save(round, &manifest))
        return false;
    for (size_t i = 0; round->part.closing && i < round->count; i++)
        server->saved_closings[round->calls[i].server] = round->closings[i];
    have_all_go_ahead(round); /* the save stands, whatever becomes of them */
    return true;
}

static bool save(struct round *round, const char *path)
{
    struct ps_server *server = round->chore->server;
    struct error *error = &round->chore->error;
    const struct checkpoint_config *rules = &server->setup.settings->checkpoints;
    struct errand *errand = &round->part;
    bool is_own = round->is_to_own_dir = text_equal(path, server->places.checkpoints);
    if (errand->cause != CAUSE_SCRIPT && !is_own)
        return fail_invalid(error, "the servers save by themselves only to their checkpoint_dir");
    /* Servers that are stopped together each ask, and one save does for all that had closed. */
    if (errand->closing && server->saved_closings[errand->asker] == errand->closing)
        return true;
    errand->is_incremental |= is_own && rules->incremental;
    if (!dir_make(path, 0777))
        return fail_to_write(path, error);
    struct claim taken = NO_CLAIM;
    if (!claim_destination(round, path, &taken))
        return false;
    struct destination destination;
    bool is_saved =
        destination_open(&destination, path, round->wait.patience, error) &&
        save_to(round, &destination, is_own && !errand->keep ? rules->keep : errand->keep, &taken);
    destination_close(&destination);
    claim_release(&taken, true);
    return is_saved;
}

/* A job's last save replaces the script's as manifest.json before the job is known to have
 * finished. If it had not, a script that loads the directory wants its own. */
static bool read_manifest_to_load(struct round *round, struct manifest *manifest, const char *path)
{
    struct chore *chore = round->chore;
    const struct restore_plan *plan = &round->state.job_plan;
    if (manifest_read(manifest, &chore->arena, path, &chore->error) != MANIFEST_GOOD)
        return false;
    if (!text_equal(path, chore->server->places.checkpoints) ||
        manifest->origin < ORIGIN_FINISHED || plan->count == 0 || plan->steps->path ||
        !plan->steps->is_saved || plan->steps->number == manifest->number)
        return true;
    round->part.path = destination_kept_path(&chore->arena, path, plan->steps->number);
    return manifest_read(manifest, &chore->arena, round->part.path, &chore->error) == MANIFEST_GOOD;
}

static bool load(struct round *round, const char *path)
{
    struct manifest manifest;
    int pin = checkpoint_pin(path);
    bool ok = read_manifest_to_load(round, &manifest, path);
    round->part.checksum = manifest.checksum;
    ok = ok && change_tables(round, round->part.merges ? RESTORE_MERGE : RESTORE_LOAD, &manifest);
    for (int i = 0; ok && !round->part.merges && i < manifest.table_count; i++)
        if (manifest.tables[i].mode == SAVE_DELTA &&
            errand_covers(&round->part, &manifest.tables[i].config))
            log_warning("table %d now has only the rows of a delta; merge one to keep the others",
                        manifest.tables[i].config.id);
    checkpoint_unpin(pin);
    return ok;
}

static bool lead(struct round *round)
{
    struct chore *chore = round->chore;
    const struct errand *errand = &round->part;
    if (errand->table != ALL_TABLES && !config_find_table(round->config, errand->table))
        return fail_invalid(&chore->error, "the servers have no table %d", errand->table);
    if (errand->asker >= chore->server->setup.servers.count)
        return fail_invalid(&chore->error, "the job has no server %d", errand->asker);
    if (errand->metadata && errand->table != ALL_TABLES)
        return fail_invalid(&chore->error, "only a save of all tables can have metadata");
    if (errand->metadata && !metadata_check(errand->metadata, &chore->error))
        return false;
    if (!resume_parse(&round->state, &chore->arena, round->order.state, "the resume state",
                      &chore->error))
        return false;
    if (errand->kind == ERRAND_SHRINK || errand->kind == ERRAND_CLEAR)
        return change_tables(round, errand->kind == ERRAND_CLEAR ? RESTORE_CLEAR : RESTORE_SHRINK,
                             NULL);
    const char *path =
        places_resolve(&chore->server->places, &chore->arena, errand->path, &chore->error);
    return path && (errand->kind == ERRAND_SAVE ? save : load)(round, path);
}

bool lead_errand(struct chore *chore)
{
    struct ps_server *server = chore->server;
    const struct ps_server_setup *setup = &server->setup;
    bool is_alone = chore->errand.is_alone;
    struct round round = {.chore = chore,
                          .config = &setup->settings->config,
                          .part = chore->errand,
                          .count = is_alone ? 1 : (size_t)setup->servers.count,
                          .wait = wait_begin(setup->settings->wait_timeout),
                          .rules = server_resume_rules(server),
                          .order = recovery_describe(&server->recovery, &chore->arena)};
    round.part.is_part = true;
    round.calls = arena_alloc(&chore->arena, round.count, sizeof *round.calls);
    round.closings = arena_alloc(&chore->arena, round.count, sizeof *round.closings);
    for (size_t i = 0; i < round.count; i++)
        round.calls[i] = (struct errand_call){.servers = &setup->servers,
                                              .server = is_alone ? (size_t)setup->index : i,
                                              .errand = &round.part,
                                              .line = NO_LINE};
    bool is_done = waiting_goes_on(&chore->error) && lead(&round);
    for (size_t i = 0; i < round.count; i++)
        line_close(&round.calls[i].line);
    free(round.parts);
    buffer_free(&round.handovers);
    return is_done;
}
