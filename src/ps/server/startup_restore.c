#include "ps/server/startup_restore.h"

#include "base/files.h"
#include "base/text.h"
#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/server/handover.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define RESUME_NAME "resume.json"

enum {
    /* For a server that was stopped just before this one was started. */
    LOCK_TIMEOUT_MS = 5000
};

struct startup_restore {
    const struct admin_participant *server;
    struct admin_coordinator *coordinator;
    struct buffer *records;
    struct arena arena;
    struct error *error;

    struct manifest last; /* in the checkpoint directory; with no number if there is none */
    struct strlist kept;  /* the other manifests there */
    struct resume_state state;
    bool is_from_file, is_from_launcher;

    struct manifest loaded;   /* the last that the plan has read */
    struct manifest position; /* the manifest of `last_save` */
    const struct restore_step *last_save;
    const char *metadata;
    int steps;
};

static struct dir_lock_request lock_request(const struct admin_participant *server, const char *dir)
{
    return (struct dir_lock_request){
        .dir = dir,
        .job = server->tracker->job,
        .launcher = server->tracker->job_info.is_known ? server->setup->launcher.dir : NULL,
        .takes_over = server->tracker->job_info.is_known,
        .timeout = clock_earlier(LOCK_TIMEOUT_MS, server->setup->settings->timeout)};
}

/* The other servers wait too, or they could read the directory before another job's last save. */
static bool lock_checkpoint_dir(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    const char *checkpoint_dir = server->paths->checkpoints;
    struct error *error = restore->error;
    if (!dir_make(checkpoint_dir, 0777) || access(checkpoint_dir, W_OK | X_OK) != 0)
        return fail_invalid(error, "cannot keep checkpoints in %s: %s", checkpoint_dir,
                            strerror(errno));
    if (server->setup->index == 0)
        return dir_lock_acquire(&restore->coordinator->checkpoint_dir_lock,
                                lock_request(server, checkpoint_dir), error);
    return dir_lock_await_others(lock_request(server, checkpoint_dir), error);
}

static const char *find_resume_file(const struct admin_participant *server, struct arena *arena)
{
    const char *run_name = server->tracker->job_info.run_name;
    if (server->paths->checkpoints)
        return arena_printf(arena, "%s/" RESUME_NAME, server->paths->checkpoints);
    if (server->setup->settings->checkpoints.resume == RESUME_NONE)
        return NULL;
    if (!run_name)
        return server->setup->resume_file;
    return arena_printf(arena, "%s/.longboat-resume-%s", server->paths->root,
                        text_as_file_name(arena, run_name));
}

/* A checkpoint that cannot be loaded is an error: starting empty would in time overwrite it. This
 * adds what the user can do. */
static bool fail_with_hint(struct startup_restore *restore, const struct error *problem)
{
    const struct admin_participant *server = restore->server;
    struct arena *arena = &restore->arena;
    const struct strlist *kept = &restore->kept;
    const char *hint = "";
    if (restore->is_from_file && server->paths->checkpoints)
        hint = arena_printf(arena, "; to resume from what that directory has instead, remove %s",
                            server->tracker->resume_file);
    else if (!server->paths->checkpoints)
        hint = "; if the script loads its tables itself, give opt_info \"resume\": \"none\"";
    else if (kept->count > 0 && !restore->is_from_launcher)
        hint = arena_printf(arena, "; to resume from an earlier save, copy %s over " MANIFEST_NAME,
                            kept->items[kept->count - 1]);
    return fail(restore->error, problem->kind, "%s%s", problem->message, hint);
}

static bool read_resume_file(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    const char *path = server->tracker->resume_file;
    bool is_for_this_start = server->paths->checkpoints || server->tracker->job_info.may_be_rerun ||
                             (server->setup->resume_file && server->setup->has_predecessor);
    if (!path || !is_for_this_start)
        return true;
    errno = EFBIG;
    const char *text = file_read(&restore->arena, path, MAX_RESUME_STATE_BYTES);
    if (!text)
        return errno == ENOENT ? true : fail_to_read(path, restore->error);
    struct error problem;
    restore->is_from_file = true;
    if (!resume_parse(&restore->state, &restore->arena, text, path, &problem))
        return fail_with_hint(restore, &problem);
    return true;
}

/* This happens when a script that does not know of the directory saves there, or a user copies a
 * save in. */
static bool has_newer_save_than_file(const struct startup_restore *restore)
{
    const struct manifest *last = &restore->last;
    return last->number && last->job != restore->state.job &&
           last->time != restore->state.first_time && last->origin < ORIGIN_FINISHED;
}

static bool read_disk(struct startup_restore *restore)
{
    const char *checkpoint_dir = restore->server->paths->checkpoints;
    struct arena *arena = &restore->arena;
    if (!read_resume_file(restore))
        return false;
    if (!checkpoint_dir)
        return true;
    if (!checkpoint_list_kept(&restore->kept, arena, checkpoint_dir, restore->error))
        return false;
    struct error problem;
    enum manifest_state state = manifest_read(&restore->last, arena, checkpoint_dir, &problem);
    if (state != MANIFEST_GOOD && (state != MANIFEST_ABSENT || restore->kept.count > 0)) {
        restore->is_from_file = false;
        return fail_with_hint(restore, &problem);
    }
    if (!manifest_check_is_of_tables(&restore->last, restore->error))
        return false;
    if (has_newer_save_than_file(restore))
        restore->is_from_file = false;
    if (state == MANIFEST_GOOD && !restore->is_from_file)
        restore->state = resume_from_manifest(arena, &restore->last);
    return true;
}

/* Finds an automatic save that is not resumed from, and is later than all that are. */
static bool find_later_save(struct startup_restore *restore, struct manifest *later)
{
    const struct restore_step *step = plan_last_save(&restore->state.job_plan);
    const struct strlist *kept = &restore->kept;
    *later = restore->last;
    struct manifest newest;
    if (kept->count > 0 &&
        manifest_read(&newest, &restore->arena, kept->items[kept->count - 1], &(struct error){0}) ==
            MANIFEST_GOOD &&
        newest.number > later->number)
        *later = newest;
    return step && later->origin >= ORIGIN_FINISHED && later->time > step->time;
}

/* The launchers' state may lack the last saves, if it was lost with the servers' nodes. */
static bool merge_launcher_state(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    const struct manifest *last = &restore->last;
    struct resume_state from_launcher;
    if (!resume_parse(&from_launcher, &restore->arena, server->tracker->job_info.resume,
                      "the launcher's resume state", restore->error))
        return false;
    if (last->number && last->job != server->tracker->job && last->time != from_launcher.first_time)
        return fail_invalid(
            restore->error,
            "another job has saved to %s since this one began; give each its own checkpoint_dir",
            server->paths->checkpoints);
    if (restore->state.job != server->tracker->job ||
        restore->state.serial <= from_launcher.serial) {
        restore->state = from_launcher;
        /* In a job's first attempt, it is only what a quicker server has read from the disk. */
        restore->is_from_launcher = server->setup->has_predecessor;
        restore->is_from_file &= !restore->is_from_launcher;
    }
    restore->state.first_time = from_launcher.first_time;
    return true;
}

static bool choose_state(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    const struct launcher_job_info *job_info = &server->tracker->job_info;
    enum resume_policy rule = server->setup->settings->checkpoints.resume;
    struct manifest later;
    if (rule == RESUME_NONE)
        return true;
    if (job_info->is_unreachable && server->setup->has_predecessor && !server->paths->checkpoints)
        return fail(restore->error, ERROR_FAILED,
                    "server %d cannot ask its launcher which save to resume from; let it reach the "
                    "launcher's TMPDIR, or give it a checkpoint_dir",
                    server->setup->index);
    if (!read_disk(restore))
        return false;
    if (job_info->resume)
        return merge_launcher_state(restore);
    if (rule == RESUME_LATEST && find_later_save(restore, &later))
        restore->state = resume_from_manifest(&restore->arena, &later);
    restore->state.first_time = restore->last.time;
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

static bool find_save(struct startup_restore *restore, const char *dir,
                      const struct restore_step *step, struct error *problem)
{
    struct arena *arena = &restore->arena;
    struct manifest *found = &restore->loaded;
    struct manifest last;
    enum manifest_state state = manifest_read(&last, arena, dir, problem);
    bool ok = state == MANIFEST_GOOD;
    if (!(ok && is_save_of(&last, step)) &&
        manifest_read(found, arena, checkpoint_kept_path(arena, dir, step->number),
                      &(struct error){0}) == MANIFEST_GOOD &&
        is_save_of(found, step))
        return true;
    *found = last;
    if (ok && (is_save_of(&last, step) || is_successor_of(&last, step, restore->state.job)))
        return true;
    if (!ok && state != MANIFEST_ABSENT)
        return false;
    return fail(problem, ERROR_FAILED, "the tables are to resume from save %d at %s, which is %s",
                step->number, dir,
                ok ? "no longer there: another has taken its place" : "not there");
}

static bool append_bytes(void *context, const char *bytes, size_t length, size_t *consumed,
                         struct error *error)
{
    (void)error;
    buffer_append(context, bytes, length);
    *consumed = length;
    return true;
}

static bool load_handover(struct startup_restore *restore, struct error *problem)
{
    const struct admin_participant *server = restore->server;
    const struct manifest *manifest = &restore->loaded;
    const char *suffix = handover_name(&restore->arena, "", server->setup);
    for (int i = 0; i < manifest->handover_count; i++) {
        const struct saved_file *file = &manifest->handovers[i];
        struct buffer bytes = {0};
        if (!text_ends(file->name, suffix))
            continue;
        bool ok = saved_file_read(
            manifest->dir, file,
            (struct saved_file_reader){.consume = append_bytes, .context = &bytes}, problem);
        if (ok && !handover_read(&bytes, server->tracker, server->shards, restore->records))
            ok = fail(problem, ERROR_FAILED, "%s/%s does not suit these tables", manifest->dir,
                      file->name);
        buffer_free(&bytes);
        return ok;
    }
    return true;
}

static bool load_step(struct startup_restore *restore, struct restore_step *step,
                      struct error *problem)
{
    const struct admin_participant *server = restore->server;
    const char *dir = path_policy_resolve(server->paths, &restore->arena, step->path, problem);
    if (!dir)
        return false;
    int pin = checkpoint_pin(dir);
    bool is_loaded = find_save(restore, dir, step, problem);
    if (is_loaded)
        is_loaded = admin_replay(server, step, &restore->loaded, problem);
    bool is_whole = restore_loads_all(step);
    bool outlived =
        server->tracker->job_info.restarted_alone || server->setup->kind == ROLE_STANDALONE;
    if (is_loaded && is_whole && outlived && step->is_saved)
        is_loaded = load_handover(restore, problem);
    checkpoint_unpin(pin);
    step->number = restore->loaded.number;
    step->time = restore->loaded.time;
    /* A later load of another job's table does not move the script's own position. */
    if (step <= restore->last_save) {
        restore->position = restore->loaded;
        if (is_whole || step->is_saved || restore->loaded.metadata)
            restore->metadata = restore->loaded.metadata;
    }
    return is_loaded;
}

static bool replay_plan(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    struct resume_state *state = &restore->state;
    bool restarted_alone = server->tracker->job_info.restarted_alone;
    const struct restore_plan *plan = restarted_alone ? &state->server_plan : &state->job_plan;
    struct error problem;
    if (plan->count == 0 && state->has_partial_save && !server->paths->checkpoints) {
        error_set(&problem, ERROR_INVALID,
                  "the tables cannot resume from the script's saves, which are all in mode 1 or 2 "
                  "and leave rows out; save in mode 0 too");
        return fail_with_hint(restore, &problem);
    }
    const struct restore_step *last = plan_last_save(plan);
    restore->last_save = last;
    for (; restore->steps < plan->count; restore->steps++) {
        struct restore_step *step = &plan->steps[restore->steps];
        bool ok = restore_reads_save(step) ? load_step(restore, step, &problem)
                                           : admin_replay(server, step, NULL, &problem);
        if (!ok)
            return fail_with_hint(restore, &problem);
    }
    if (!restarted_alone)
        state->server_plan = state->job_plan;
    if (server->setup->index > 0 || !server->tracker->job_info.is_known || !last ||
        !last->is_saved || !last->path)
        return true;
    return dir_lock_acquire(&restore->coordinator->save_dir_lock,
                            lock_request(server, restore->position.dir), restore->error);
}

static void announce(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    struct arena *arena = &restore->arena;
    const struct manifest *loaded = &restore->position;
    struct manifest later;
    const char *text = "nothing has been saved, so the servers start with empty tables";
    if (server->setup->settings->checkpoints.resume == RESUME_NONE)
        text = "the servers start with empty tables, as \"resume\": \"none\" asks";
    if (loaded->number)
        text = arena_printf(arena, "the tables resume from %ssave %d at %s",
                            loaded->origin == ORIGIN_SCRIPT    ? "the script's "
                            : loaded->origin == ORIGIN_UNKNOWN ? ""
                                                               : "the automatic ",
                            loaded->number, loaded->dir);
    if (restore->steps > 1)
        text = arena_printf(arena, "%s, as one of %d saves, loads and changes that are done again",
                            text, restore->steps);
    bool is_surprise = !server->setup->has_predecessor || restore->state.anchor == ANCHOR_LOAD;
    if (is_surprise && find_later_save(restore, &later))
        text = arena_printf(arena,
                            "%s, and not from the later automatic save %d in %s, which \"resume\": "
                            "\"latest\" would take",
                            text, later.number, later.dir);
    save_tracker_announce(
        server->tracker, text, "tables_resumed",
        json_pack("{so so so}", "checkpoint", json_text(loaded->dir), "save",
                  loaded->number ? json_integer(loaded->number) : json_null(), "origin",
                  json_text(loaded->number ? save_origin_name(loaded->origin) : NULL)));
}

/* An automatic save of tables that were never trained must not look to the script like a resume. */
static bool is_blank(const struct manifest *manifest)
{
    for (int i = 0; i < manifest->table_count; i++)
        for (int j = 0; j < manifest->tables[i].part_count; j++)
            if (manifest->tables[i].parts[j].rows > 0)
                return false;
    return manifest->origin == ORIGIN_AUTOMATIC;
}

static void record_start(struct startup_restore *restore)
{
    const struct admin_participant *server = restore->server;
    struct save_tracker *tracker = server->tracker;
    const struct manifest *loaded = &restore->position;
    restore->state.job = server->tracker->job;
    tracker->since = clock_wall();
    tracker->saved_at = loaded->time;
    if (tracker->job_info.restarted_alone) /* its tables are later than the job plan's */
        tracker->version = 1;
    struct resume_report report = {.state = resume_format(&restore->state, &restore->arena),
                                   .serial = restore->state.serial,
                                   .path = is_blank(loaded) ? NULL : loaded->dir,
                                   .metadata = restore->metadata};
    save_tracker_advance(tracker,
                         &(struct save_point){.report = report, .checkpoint = loaded->dir});
}

static bool run_restore(struct startup_restore *restore, struct arena *arena)
{
    const struct admin_participant *server = restore->server;
    const char *checkpoint_dir = server->paths->checkpoints;
    if (checkpoint_dir && !lock_checkpoint_dir(restore))
        return false;
    server->tracker->resume_file = find_resume_file(server, arena);
    if (!choose_state(restore) || !replay_plan(restore))
        return false;
    record_start(restore);
    bool is_announcer = server->setup->index == 0 || server->setup->kind == ROLE_STANDALONE;
    bool is_notable = checkpoint_dir || server->setup->has_predecessor || restore->steps > 0;
    if (is_announcer && is_notable && !server->tracker->job_info.restarted_alone)
        announce(restore);
    return true;
}

bool restore_at_startup(const struct admin_participant *participant,
                        struct admin_coordinator *coordinator, struct buffer *records,
                        struct arena *arena, struct error *error)
{
    struct startup_restore restore = {
        .server = participant, .coordinator = coordinator, .records = records, .error = error};
    bool ok = run_restore(&restore, arena);
    arena_free(&restore.arena);
    return ok;
}
