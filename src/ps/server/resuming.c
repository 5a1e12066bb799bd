/* Where a server's tables come from when it starts.
 *
 * The resume state reaches it in two ways: from the launchers, within a job; and from the disk, as
 * resume.json in the checkpoint directory, or as that directory's last save where there is no such
 * file. Every server has the same two, and so makes the same choice. */
#include "base/files.h"
#include "base/text.h"
#include "ps/checkpoint/destination.h"
#include "ps/checkpoint/files.h"
#include "ps/server/handover.h"
#include "ps/server/state.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define RESUME_NAME "resume.json"

enum {
    /* For a server that was stopped just before this one was started. */
    TIME_TO_LEAVE = 5000
};

struct resumption {
    struct ps_server *server;
    struct arena arena;
    struct error *error;

    struct manifest last; /* in the checkpoint directory; with no number if there is none */
    struct strlist kept;  /* the other manifests there */
    struct resume_state state;
    bool is_from_file, is_from_launcher;

    struct manifest loaded;   /* the last that the plan has read */
    struct manifest position; /* that of `last_save` */
    const struct restore_step *last_save;
    const char *metadata;
    int steps;
};

struct resume_rules server_resume_rules(const struct ps_server *server)
{
    const struct ps_settings *settings = server->setup.settings;
    /* Only Longboat's launcher tells a server whether its workers have started again too. */
    bool may_be_alone = server->setup.kind == SERVER_OF_JOB && !server->recovery.facts.is_known &&
                        settings->checkpoints.interval;
    return (struct resume_rules){.config = &settings->config,
                                 .takes_latest = settings->checkpoints.resume == RESUME_LATEST,
                                 .stands_alone =
                                     server->setup.kind == SERVER_STANDS_ALONE || may_be_alone};
}

bool server_store_resume_state(const struct ps_server *server, const char *text,
                               struct error *error)
{
    const char *path = server->recovery.resume_file;
    if (!path)
        return true;
    char dir[PATH_MAX];
    snprintf(dir, sizeof dir, "%.*s/", (int)(strrchr(path, '/') - path), path);
    if (!text) {
        if (unlink(path) == 0)
            return dir_sync(dir, error);
        return errno == ENOENT || fail_to_write(path, error);
    }
    struct arena arena = {0};
    struct saved_file draft = {.name = arena_printf(&arena, "%s.new", strrchr(path, '/') + 1)};
    const char *draft_path = arena_printf(&arena, "%s.new", path);
    struct file_writer *writer = file_writer_new(dir, &draft);
    bool is_stored =
        file_writer_finish(writer, file_writer_add(writer, text, strlen(text), error), error);
    if (is_stored && rename(draft_path, path) != 0)
        is_stored = fail_to_write(path, error);
    if (!is_stored)
        unlink(draft_path);
    arena_free(&arena);
    return is_stored && dir_sync(dir, error);
}

static struct claim_request claim_on(const struct ps_server *server, const char *dir)
{
    return (struct claim_request){
        .dir = dir,
        .job = server->job,
        .launcher = server->recovery.facts.is_known ? server->setup.launcher.dir : NULL,
        .takes_over = server->recovery.facts.is_known,
        .patience = clock_earlier(TIME_TO_LEAVE, server->setup.settings->timeout)};
}

/* The other servers wait too, or they could read the directory before another job's last save. */
static bool claim_own_dir(struct ps_server *server, struct error *error)
{
    const char *own = server->places.checkpoints;
    if (!dir_make(own, 0777) || access(own, W_OK | X_OK) != 0)
        return fail_invalid(error, "cannot keep checkpoints in %s: %s", own, strerror(errno));
    if (server->setup.index == 0)
        return claim_take(&server->own_claim, claim_on(server, own), error);
    return claim_await_others(claim_on(server, own), error);
}

static const char *find_resume_file(struct ps_server *server)
{
    const char *run_name = server->recovery.facts.run_name;
    if (server->places.checkpoints)
        return arena_printf(&server->arena, "%s/" RESUME_NAME, server->places.checkpoints);
    if (server->setup.settings->checkpoints.resume == RESUME_NONE)
        return NULL;
    if (!run_name)
        return server->setup.resume_file;
    return arena_printf(&server->arena, "%s/.longboat-resume-%s", server->places.root,
                        text_as_file_name(&server->arena, run_name));
}

/* A checkpoint that cannot be loaded is no reason to begin afresh, and in time to save over it. */
static bool fail_with_way_out(struct resumption *resumption, const struct error *problem)
{
    const struct ps_server *server = resumption->server;
    struct arena *arena = &resumption->arena;
    const struct strlist *kept = &resumption->kept;
    const char *way_out = "";
    if (resumption->is_from_file && server->places.checkpoints)
        way_out = arena_printf(arena, "; to go on from what that directory has instead, remove %s",
                               server->recovery.resume_file);
    else if (!server->places.checkpoints)
        way_out = "; if the script loads its tables itself, give opt_info \"resume\": \"none\"";
    else if (kept->count > 0 && !resumption->is_from_launcher)
        way_out =
            arena_printf(arena, "; to go on from an earlier save, copy %s over " MANIFEST_NAME,
                         kept->items[kept->count - 1]);
    return fail(resumption->error, problem->kind, "%s%s", problem->message, way_out);
}

static bool read_resume_file(struct resumption *resumption)
{
    const struct ps_server *server = resumption->server;
    const char *path = server->recovery.resume_file;
    bool is_for_this_start = server->places.checkpoints || server->recovery.facts.may_be_rerun ||
                             (server->setup.resume_file && server->setup.has_predecessor);
    if (!path || !is_for_this_start)
        return true;
    errno = EFBIG;
    const char *text = file_read(&resumption->arena, path, MAX_RESUME_STATE);
    if (!text)
        return errno == ENOENT || fail_to_read(path, resumption->error);
    struct error problem;
    resumption->is_from_file = true;
    return resume_parse(&resumption->state, &resumption->arena, text, path, &problem) ||
           fail_with_way_out(resumption, &problem);
}

/* As when a script that does not know the directory has saved there, or a user has copied a save
 * in.
 */
static bool has_newer_save_than_file(const struct resumption *resumption)
{
    const struct manifest *last = &resumption->last;
    return last->number && last->job != resumption->state.job &&
           last->time != resumption->state.first_time && last->origin < ORIGIN_FINISHED;
}

static bool read_disk(struct resumption *resumption)
{
    const char *own = resumption->server->places.checkpoints;
    struct arena *arena = &resumption->arena;
    if (!read_resume_file(resumption))
        return false;
    if (!own)
        return true;
    if (!destination_list_kept(&resumption->kept, arena, own, resumption->error))
        return false;
    struct error problem;
    enum manifest_state state = manifest_read(&resumption->last, arena, own, &problem);
    if (state != MANIFEST_GOOD && (state != MANIFEST_ABSENT || resumption->kept.count > 0)) {
        resumption->is_from_file = false;
        return fail_with_way_out(resumption, &problem);
    }
    if (has_newer_save_than_file(resumption))
        resumption->is_from_file = false;
    if (state == MANIFEST_GOOD && !resumption->is_from_file)
        resumption->state = resume_from_manifest(arena, &resumption->last);
    return true;
}

/* An automatic save that did not count, and that is later than all that did. */
static bool find_later_save(struct resumption *resumption, struct manifest *later)
{
    const struct restore_step *step = plan_last_save(&resumption->state.job_plan);
    const struct strlist *kept = &resumption->kept;
    *later = resumption->last;
    struct manifest newest;
    if (kept->count > 0 &&
        manifest_read(&newest, &resumption->arena, kept->items[kept->count - 1],
                      &(struct error){0}) == MANIFEST_GOOD &&
        newest.number > later->number)
        *later = newest;
    return step && later->origin >= ORIGIN_FINISHED && later->time > step->time;
}

/* The launchers' state may lack the last saves, if it was lost with the servers' nodes. */
static bool take_launchers_state(struct resumption *resumption)
{
    const struct ps_server *server = resumption->server;
    const struct manifest *last = &resumption->last;
    struct resume_state told;
    if (!resume_parse(&told, &resumption->arena, server->recovery.facts.resume,
                      "the launcher's resume state", resumption->error))
        return false;
    if (last->number && last->job != server->job && last->time != told.first_time)
        return fail_invalid(resumption->error,
                            "another job has saved to %s since this one began; give each its own "
                            "checkpoint_dir",
                            server->places.checkpoints);
    if (resumption->state.job != server->job || resumption->state.serial <= told.serial) {
        resumption->state = told;
        /* In a job's first attempt, it is only what a quicker server has read from the disk. */
        resumption->is_from_launcher = server->setup.has_predecessor;
        resumption->is_from_file &= !resumption->is_from_launcher;
    }
    resumption->state.first_time = told.first_time;
    return true;
}

static bool choose_state(struct resumption *resumption)
{
    const struct ps_server *server = resumption->server;
    const struct job_facts *facts = &server->recovery.facts;
    enum resume_policy rule = server->setup.settings->checkpoints.resume;
    struct manifest later;
    if (rule == RESUME_NONE)
        return true;
    if (facts->is_unreachable && server->setup.has_predecessor && !server->places.checkpoints)
        return fail(resumption->error, ERROR_FAILED,
                    "server %d cannot ask its launcher which save to go on from; let it reach the "
                    "launcher's TMPDIR, or give it a checkpoint_dir",
                    server->setup.index);
    if (!read_disk(resumption))
        return false;
    if (facts->resume)
        return take_launchers_state(resumption);
    if (rule == RESUME_LATEST && find_later_save(resumption, &later))
        resumption->state = resume_from_manifest(&resumption->arena, &later);
    resumption->state.first_time = resumption->last.time;
    return true;
}

static bool is_save_of(const struct manifest *manifest, const struct restore_step *step)
{
    return manifest->number == step->number && manifest->time == step->time;
}

/* The job has saved over its own save, and was stopped before it could record that. */
static bool is_successor_of(const struct manifest *manifest, const struct restore_step *step,
                            uint64_t job)
{
    for (int i = 0; i < manifest->table_count; i++)
        if (!save_is_whole(manifest->tables[i].mode))
            return false;
    return manifest->job == job && manifest->number > step->number &&
           (manifest->origin == ORIGIN_SCRIPT || manifest->origin == ORIGIN_AUTOMATIC);
}

static bool find_save(struct resumption *resumption, const char *dir,
                      const struct restore_step *step, struct error *problem)
{
    struct arena *arena = &resumption->arena;
    struct manifest *found = &resumption->loaded;
    struct manifest last;
    enum manifest_state state = manifest_read(&last, arena, dir, problem);
    bool ok = state == MANIFEST_GOOD;
    if (!(ok && is_save_of(&last, step)) &&
        manifest_read(found, arena, destination_kept_path(arena, dir, step->number),
                      &(struct error){0}) == MANIFEST_GOOD &&
        is_save_of(found, step))
        return true;
    *found = last;
    if (ok && (is_save_of(&last, step) || is_successor_of(&last, step, resumption->state.job)))
        return true;
    if (!ok && state != MANIFEST_ABSENT)
        return false;
    return fail(problem, ERROR_FAILED, "the tables are to go on from save %d at %s, which is %s",
                step->number, dir,
                ok ? "no longer there: another has taken its place" : "not there");
}

static bool take_bytes(void *context, const char *bytes, size_t length, size_t *taken,
                       struct error *error)
{
    (void)error;
    buffer_append(context, bytes, length);
    *taken = length;
    return true;
}

static bool take_over(struct resumption *resumption, struct error *problem)
{
    struct ps_server *server = resumption->server;
    const struct manifest *manifest = &resumption->loaded;
    const char *ending = handover_name(&resumption->arena, "", (size_t)server->setup.index,
                                       (size_t)server->setup.servers.count);
    for (int i = 0; i < manifest->handover_count; i++) {
        const struct saved_file *file = &manifest->handovers[i];
        struct buffer bytes = {0};
        if (!text_ends(file->name, ending))
            continue;
        bool ok =
            file_read_saved(manifest->dir, file,
                            (struct file_reader){.take = take_bytes, .context = &bytes}, problem);
        if (ok && !handover_read(&bytes, &server->recovery, server->stores, server->records))
            ok = fail(problem, ERROR_FAILED, "%s/%s does not suit these tables", manifest->dir,
                      file->name);
        buffer_free(&bytes);
        return ok;
    }
    return true;
}

static bool load_step(struct resumption *resumption, struct restore_step *step,
                      struct error *problem)
{
    struct ps_server *server = resumption->server;
    const char *dir = places_resolve(&server->places, &resumption->arena, step->path, problem);
    if (!dir)
        return false;
    int pin = checkpoint_pin(dir);
    bool is_loaded = find_save(resumption, dir, step, problem) &&
                     restore_by_step(server, step, &resumption->loaded, problem);
    bool is_whole = restore_loads_all(step);
    bool outlived = server->recovery.facts.is_alone || server->setup.kind == SERVER_STANDS_ALONE;
    if (is_loaded && is_whole && outlived && step->is_saved)
        is_loaded = take_over(resumption, problem);
    checkpoint_unpin(pin);
    step->number = resumption->loaded.number;
    step->time = resumption->loaded.time;
    /* A later load of another job's table does not move the script's own position. */
    if (step <= resumption->last_save) {
        resumption->position = resumption->loaded;
        if (is_whole || step->is_saved || resumption->loaded.metadata)
            resumption->metadata = resumption->loaded.metadata;
    }
    return is_loaded;
}

static bool follow_plan(struct resumption *resumption)
{
    struct ps_server *server = resumption->server;
    struct resume_state *state = &resumption->state;
    bool is_alone = server->recovery.facts.is_alone;
    const struct restore_plan *plan = is_alone ? &state->server_plan : &state->job_plan;
    struct error problem;
    if (plan->count == 0 && state->has_partial_save && !server->places.checkpoints) {
        error_set(&problem, ERROR_INVALID,
                  "the tables cannot go on from the script's saves, which are all in mode 1 or 2 "
                  "and leave rows out; save in mode 0 too");
        return fail_with_way_out(resumption, &problem);
    }
    const struct restore_step *last = resumption->last_save = plan_last_save(plan);
    for (; resumption->steps < plan->count; resumption->steps++) {
        struct restore_step *step = &plan->steps[resumption->steps];
        if (restore_reads_save(step) ? !load_step(resumption, step, &problem)
                                     : !restore_by_step(server, step, NULL, &problem))
            return fail_with_way_out(resumption, &problem);
    }
    if (!is_alone)
        state->server_plan = state->job_plan;
    if (server->setup.index > 0 || !server->recovery.facts.is_known || !last || !last->is_saved ||
        !last->path)
        return true;
    return claim_take(&server->save_claim, claim_on(server, resumption->position.dir),
                      resumption->error);
}

static void announce(struct resumption *resumption)
{
    struct ps_server *server = resumption->server;
    struct arena *arena = &resumption->arena;
    const struct manifest *loaded = &resumption->position;
    struct manifest later;
    const char *text = "nothing has been saved, so the servers start with empty tables";
    if (server->setup.settings->checkpoints.resume == RESUME_NONE)
        text = "the servers start with empty tables, as \"resume\": \"none\" asks";
    if (loaded->number)
        text = arena_printf(arena, "the tables go on from %ssave %d at %s",
                            loaded->origin == ORIGIN_SCRIPT    ? "the script's "
                            : loaded->origin == ORIGIN_UNKNOWN ? ""
                                                               : "the automatic ",
                            loaded->number, loaded->dir);
    if (resumption->steps > 1)
        text = arena_printf(arena, "%s, as one of %d saves, loads and changes that are done again",
                            text, resumption->steps);
    bool is_surprise = !server->setup.has_predecessor || resumption->state.anchor == ANCHOR_LOAD;
    if (is_surprise && find_later_save(resumption, &later))
        text = arena_printf(arena,
                            "%s, and not from the later automatic save %d in %s, which "
                            "\"resume\": \"latest\" would take",
                            text, later.number, later.dir);
    recovery_announce(
        &server->recovery, text, "tables_resumed",
        json_pack("{so so so}", "checkpoint", json_text(loaded->dir), "save",
                  loaded->number ? json_integer(loaded->number) : json_null(), "origin",
                  json_text(loaded->number ? save_origin_name(loaded->origin) : NULL)));
}

/* A script that has never run must not take the servers' save of that for a start. */
static bool is_blank(const struct manifest *manifest)
{
    for (int i = 0; i < manifest->table_count; i++)
        for (int j = 0; j < manifest->tables[i].part_count; j++)
            if (manifest->tables[i].parts[j].rows > 0)
                return false;
    return manifest->origin == ORIGIN_AUTOMATIC;
}

static void record_start(struct resumption *resumption)
{
    struct ps_server *server = resumption->server;
    struct recovery *recovery = &server->recovery;
    const struct manifest *loaded = &resumption->position;
    resumption->state.job = server->job;
    recovery->since = clock_wall();
    recovery->saved_at = loaded->time;
    if (recovery->facts.is_alone) /* its tables are later than the job plan's */
        recovery->version = 1;
    struct resume_report report = {.state = resume_format(&resumption->state, &resumption->arena),
                                   .serial = resumption->state.serial,
                                   .path = is_blank(loaded) ? NULL : loaded->dir,
                                   .metadata = resumption->metadata};
    recovery_advance(recovery,
                     &(struct recovery_point){.report = report, .checkpoint = loaded->dir});
}

bool server_resume(struct ps_server *server, struct error *error)
{
    const char *own = server->places.checkpoints;
    if (own && !claim_own_dir(server, error))
        return false;
    server->recovery.resume_file = find_resume_file(server);
    struct resumption resumption = {.server = server, .error = error};
    bool is_resumed = choose_state(&resumption) && follow_plan(&resumption);
    if (is_resumed) {
        record_start(&resumption);
        bool speaks = server->setup.index == 0 || server->setup.kind == SERVER_STANDS_ALONE;
        bool is_news = own || server->setup.has_predecessor || resumption.steps > 0;
        if (speaks && is_news && !server->recovery.facts.is_alone)
            announce(&resumption);
    }
    arena_free(&resumption.arena);
    return is_resumed;
}
