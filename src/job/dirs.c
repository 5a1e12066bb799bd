#include "job/dirs.h"

#include "base/file_tree.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define JOB_NAME_PATTERN "[0-9]*-[0-9]*-[a-z][a-z][a-z][a-z][a-z][a-z]"

enum {
    /* Each job removes a few, so that none is kept from its workers for long. */
    PRUNED_AT_ONCE = 2,
};

/* Returns the descriptor that holds the lock, or -1 with errno EAGAIN if a live launcher has it.
 * This kind of lock reaches other hosts over NFS, and ends with its holder. */
static int lock_file(const char *path)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
        return fd;
    errno = errno == EACCES ? EAGAIN : errno;
    return close_and_fail(fd);
}

static int lock_dir(struct arena *arena, const char *dir)
{
    return lock_file(arena_printf(arena, "%s/lock", dir));
}

/* From the launcher's own variables, since those for the workers may have no HOME. */
const char *dirs_state(struct arena *arena)
{
    const char *state = getenv("XDG_STATE_HOME");
    if (state && *state == '/')
        return arena_printf(arena, "%s/longboat", state);
    const char *home = getenv("HOME");
    return home && *home == '/' ? arena_printf(arena, "%s/.local/state/longboat", home) : NULL;
}

static void use_logs(struct job_dirs *dirs, const struct job_spec *spec, const char *logs)
{
    dirs->logs = logs;
    dirs->own = arena_printf(spec->arena, "%s/longboat/%s", logs, spec->name);
}

static void use_state(struct job_dirs *dirs, const struct job_spec *spec)
{
    dirs->state = dirs_state(spec->arena);
    if (dirs->state)
        dirs->own = arena_printf(spec->arena, "%s/%s", dirs->state, spec->name);
}

struct job_dirs dirs_preview(const struct job_spec *spec)
{
    struct job_dirs dirs = {
        .own = spec->temp_dir, .temp_lock = -1, .logs_lock = -1, .own_lock = -1};
    if (spec->log_dir)
        use_logs(&dirs, spec, path_absolute(spec->arena, spec->log_dir));
    else
        use_state(&dirs, spec);
    return dirs;
}

/* If another launcher has the log directory, this one moves to a subdirectory of it. */
static bool lock_logs(struct job_dirs *dirs, const struct job_spec *spec)
{
    const char *lock_in = arena_printf(spec->arena, "%s/longboat", dirs->logs);
    if (!dir_make(lock_in, 0777))
        return false;
    dirs->logs_lock = lock_dir(spec->arena, lock_in);
    if (dirs->logs_lock < 0 && errno == EAGAIN) {
        const char *host = text_as_file_name(spec->arena, spec->host);
        use_logs(dirs, spec, arena_printf(spec->arena, "%s/%s.%s", dirs->logs, host, spec->pod));
        log_warning("another launcher is using the log directory %s; this one logs to %s",
                    spec->log_dir, dirs->logs);
    } else if (dirs->logs_lock < 0 && !error_is_full_disk(errno)) {
        log_warning("cannot lock the log directory %s (%s); give each launcher its own --log_dir",
                    spec->log_dir, strerror(errno));
    }
    return true;
}

static void open_state(struct job_dirs *dirs, const struct job_spec *spec)
{
    if (dirs->state && dir_make(dirs->own, 0700)) {
        dirs->own_lock = lock_dir(spec->arena, dirs->own);
        return;
    }
    /* Containers often have no home directory to write to. */
    if (dirs->has_temp && !dirs->logs)
        log_warning("there is no state directory to write to, so this job's logs are deleted when "
                    "it ends; set XDG_STATE_HOME");
    dirs->state = NULL;
    dirs->own = spec->temp_dir;
}

static bool open_logs(struct job_dirs *dirs, const struct job_spec *spec, struct error *error)
{
    bool is_usable = spec->log_names_collide ? lock_logs(dirs, spec) : true;
    if (is_usable && dir_make(dirs->own, 0777))
        return true;
    if (!error_is_full_disk(errno))
        return fail_invalid(error,
                            "cannot use the log directory %s: %s; choose another with --log_dir",
                            spec->log_dir, strerror(errno));
    log_warning("cannot write to the log directory %s: %s; training goes on", spec->log_dir,
                strerror(errno));
    use_state(dirs, spec);
    open_state(dirs, spec);
    return true;
}

/* systemd-tmpfiles removes old files, but none from a directory that has this lock. */
static int lock_against_tmpfiles(const char *dir)
{
    int fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0)
        flock(fd, LOCK_SH | LOCK_NB);
    return fd;
}

bool dirs_open(struct job_dirs *dirs, const struct job_spec *spec, struct error *error)
{
    *dirs = dirs_preview(spec);
    /* Its name is new, so whatever is there already is somebody else's. */
    dirs->has_temp = mkdir(spec->temp_dir, 0700) == 0;
    if (!dirs->has_temp && errno == ENOENT)
        dirs->has_temp = dir_make(spec->temp_dir, 0700);
    if (dirs->has_temp)
        dirs->temp_lock = lock_against_tmpfiles(spec->temp_dir);
    else
        log_warning(
            "cannot make %s (%s), so this job has no heartbeats or standbys, and 'longboat status' "
            "cannot reach it; set TMPDIR",
            spec->temp_dir, strerror(errno));
    if (dirs->logs)
        return open_logs(dirs, spec, error);
    open_state(dirs, spec);
    return true;
}

void dirs_register(struct job_dirs *dirs, const struct job_spec *spec)
{
    const char *state = dirs->logs && !dirs->state ? dirs_state(spec->arena) : NULL;
    if (!state || !dir_make(state, 0700))
        return;
    const char *path = arena_printf(spec->arena, "%s/%s", state, spec->name);
    const char *paths = arena_printf(spec->arena, "%s%c%s", dirs->own, '\0', spec->temp_dir);
    size_t length = strlen(dirs->own) + 1 + strlen(spec->temp_dir);
    int fd = file_open_log(path, false, 0600);
    if (fd < 0)
        return;
    bool is_written = write_all(fd, paths, length) == length;
    close(fd);
    if (is_written) {
        dirs->state = state;
        dirs->own_lock = lock_file(path);
    }
}

/* Their paths, oldest first, since a job's name starts with its time. */
static struct strlist list_jobs(struct arena *arena, const char *state)
{
    struct strlist names = dir_list(arena, state), jobs = {0};
    for (int i = 0; i < names.count; i++)
        if (fnmatch(JOB_NAME_PATTERN, names.items[i], 0) == 0)
            strlist_add(arena, &jobs, arena_printf(arena, "%s/%s", state, names.items[i]));
    return jobs;
}

static bool has_finished(struct arena *arena, const char *job)
{
    int lock = lock_dir(arena, job);
    if (lock < 0 && errno == ENOTDIR) /* it is a file from dirs_register() */
        lock = lock_file(job);
    if (lock >= 0)
        close(lock); /* NFS cannot remove a directory that holds an open file */
    return lock >= 0;
}

void dirs_prune(const char *state)
{
    struct arena arena = {0};
    struct strlist jobs = list_jobs(&arena, state);
    for (int i = 0, removed = 0; i < jobs.count - STATE_DIR_MAX_JOBS && removed < PRUNED_AT_ONCE;
         i++) {
        if (!has_finished(&arena, jobs.items[i]))
            continue;
        dir_remove(jobs.items[i]);
        removed++;
    }
    arena_free(&arena);
}

/* The paths in a job's own directory that hold workers' output. */
static struct strlist list_output(struct arena *arena, const char *job)
{
    static const char *const patterns[] = {OUTPUT_DIR_PREFIX "[0-9]*", "attempt_[0-9]*",
                                           "unshown-*.log"};
    struct strlist names = dir_list(arena, job), paths = {0};
    for (int i = 0; i < names.count; i++)
        for (size_t j = 0; j < COUNT_OF(patterns); j++)
            if (fnmatch(patterns[j], names.items[i], 0) == 0)
                strlist_add(arena, &paths, arena_printf(arena, "%s/%s", job, names.items[i]));
    return paths;
}

static enum walk_action add_size(void *total, const struct walk_entry *entry, struct error *error)
{
    (void)error;
    if (!entry->stat_error && S_ISREG(entry->status.st_mode))
        *(int64_t *)total += entry->status.st_size;
    return WALK_CONTINUE;
}

void dirs_trim_output(const char *state, int64_t max_bytes)
{
    struct arena arena = {0};
    struct strlist jobs = list_jobs(&arena, state);
    int64_t total = 0;
    for (int i = jobs.count - 1; i >= 0; i--) {
        struct arena scratch = {0};
        struct dir_walk walk = {.arena = &scratch, .visit = add_size, .context = &total};
        /* A job that has output has taken its lock, so testing that cannot get in its way. */
        struct strlist paths = list_output(&scratch, jobs.items[i]);
        if (paths.count > 0 && !has_finished(&scratch, jobs.items[i]))
            paths.count = 0;
        for (int j = 0; j < paths.count && total <= max_bytes; j++)
            dir_walk(&walk, paths.items[j], &(struct error){0});
        for (int j = 0; j < paths.count && total > max_bytes; j++)
            dir_remove(paths.items[j]);
        arena_free(&scratch);
    }
    arena_free(&arena);
}

static void unlock(int *lock)
{
    if (*lock >= 0)
        close(*lock);
    *lock = -1;
}

void dirs_close(struct job_dirs *dirs, const struct job_spec *spec)
{
    dir_remove(spec->temp_dir);
    unlock(&dirs->temp_lock);
    unlock(&dirs->logs_lock);
    unlock(&dirs->own_lock);
}
