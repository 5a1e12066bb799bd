#include "submit/slurm/pruning.h"

#include "base/files.h"
#include "submit/papers.h"
#include "submit/slurm/standing.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

/* The parent may be shared with other users and other programs. */
static bool is_own_locker(struct locker locker)
{
    struct stat status;
    return lstat(locker.path, &status) == 0 && S_ISDIR(status.st_mode) &&
           status.st_uid == geteuid() && locker_is_filled(locker);
}

static bool is_recent(struct locker locker)
{
    struct strlist names;
    if (has_changed_within(locker.path, ENDED_JOB_KEPT_FOR) ||
        !dir_read(&names, locker.arena, locker.path))
        return true;
    for (int i = 0; i < names.count; i++)
        if (has_changed_within(locker_file(locker, names.items[i]), ENDED_JOB_KEPT_FOR))
            return true;
    return false;
}

/* The directory may have the only record of the job's status, so that goes into its receipt. After
 * one question that Slurm has not answered, `may_ask` spares the submission the wait for the
 * others. */
static bool has_ended(struct locker locker, const char *id, bool *may_ask)
{
    struct job_record job_record;
    struct submission_state progress = {0};
    struct error error;
    /* The copy of the program is removed when a job has ended, and none can start without it. */
    if (!job_record_load(locker.arena, id, &job_record, &error))
        return access(locker_file(locker, PROGRAM_FILE), F_OK) < 0 && errno == ENOENT;
    struct slurm_job job = slurm_job_of(locker.arena, &job_record);
    job.locker = locker;
    bool is_known = standing_by_dir(&job, &progress);
    if (!is_known && *may_ask) {
        is_known = standing_find(&job, &(struct sighting){0}, &progress, &error);
        *may_ask = is_known || error.kind == ERROR_INVALID; /* that is another cluster's job */
    }
    bool is_over = is_known && progress.stage == SUBMISSION_ENDED;
    if (is_over)
        job_record_note_sighting(&job_record, true, progress.status);
    job_record_free(&job_record);
    return is_over;
}

void prune_lockers(const char *parent)
{
    struct arena arena = {0};
    struct strlist ids = dir_list(&arena, parent);
    bool may_ask = true;
    for (int i = 0; i < ids.count; i++) {
        struct arena scratch = {0};
        struct locker locker = {.arena = &scratch,
                                .path = arena_printf(&scratch, "%s/%s", parent, ids.items[i])};
        if (is_own_locker(locker) && !is_recent(locker) &&
            has_ended(locker, ids.items[i], &may_ask))
            locker_prune(locker);
        arena_free(&scratch);
    }
    arena_free(&arena);
}
