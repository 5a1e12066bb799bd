#include "supervise/exec/exec_dir.h"

#include "base/files.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/command.h"
#include "supervise/exec/state_dirs.h"
#include "supervise/standby/shim.h"
#include "supervise/startup.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define DIR_VARIABLE "LONGBOAT_EXEC"
/* The process that waits for this launcher inside a call, and whose death stops the job. */
#define CALLER_VARIABLE "LONGBOAT_EXEC_CALLER"

enum {
    MAX_FILE_BYTES = 1 << 20
};

static const char *path_in(struct arena *arena, const char *dir, const char *name)
{
    return arena_printf(arena, "%s/%s", dir, name);
}

/* `fallback` if the file holds no status or signal. */
static int read_number(struct arena *arena, const char *path, int fallback)
{
    const char *text = file_read(arena, path, MAX_FILE_BYTES);
    int number;
    return text && text_to_int(text, 0, UCHAR_MAX, &number) ? number : fallback;
}

static void put_on_path(struct arena *arena, const char *variable, const char *dir)
{
    const char *old = getenv(variable);
    setenv(variable, old && *old ? arena_printf(arena, "%s:%s", dir, old) : dir, true);
}

static void take_off_path(struct arena *arena, const char *variable, const char *dir)
{
    struct strlist kept = {0};
    char *rest = getenv(variable) ? arena_strdup(arena, getenv(variable)) : NULL;
    for (const char *entry; (entry = strsep(&rest, ":"));)
        if (!text_equal(entry, dir))
            strlist_add(arena, &kept, entry);
    if (kept.count > 0)
        setenv(variable, strlist_join(arena, &kept, ":"), true);
    else
        unsetenv(variable);
}

/* Only for programs that exist, since a tool may look for one before it chooses. */
static bool write_wrappers(const struct job_spec *spec)
{
    const char *bin = path_in(spec->arena, spec->temp_dir, "bin");
    bool ok = dir_make(bin, 0700);
    for (const char *const *name = ARGV("torchrun", "accelerate", "deepspeed"); *name; name++)
        if (ok && command_find(spec, *name))
            ok = file_write(path_in(spec->arena, bin, *name), startup_text("exec_wrapper.py"), true,
                            0700);
    return ok;
}

bool exec_dir_make(const struct job_spec *spec, const struct exec_settings *settings,
                   struct error *error)
{
    struct arena *arena = spec->arena;
    const char *dir = spec->temp_dir;
    const struct shim_file files[] = {
        {"sitecustomize.py", startup_text("entry.py")},
        {"_longboat_exec.py", startup_text("_longboat_exec.py")},
        {"_longboat_imports.py", startup_text("_longboat_imports.py")},
        {"options", settings->options},
        {"flags", settings->flags},
        {0},
    };
    if (strchr(dir, ':'))
        return fail_invalid(error, "TMPDIR has a colon, which PYTHONPATH cannot hold; set another");
    if (mkdir(dir, 0700) < 0 || !shim_write(spec, ".", files) || !write_wrappers(spec) ||
        !dir_make(path_in(arena, dir, "jobs"), 0700) ||
        (!settings->has_one_job && !dir_make(path_in(arena, dir, "claims"), 0700)) ||
        symlink(settings->program, path_in(arena, dir, "longboat")) < 0) {
        error_set(error, ERROR_FAILED, "cannot write to %s: %s; set TMPDIR to a writable directory",
                  dir, strerror(errno));
        dir_remove(dir);
        return false;
    }
    /* The hook names its directory as Python has normalized it, which must match these. */
    char real[PATH_MAX];
    dir = realpath(dir, real) && !strchr(real, ':') ? real : dir;
    setenv(DIR_VARIABLE, dir, true);
    put_on_path(arena, "PYTHONPATH", dir);
    if (!text_is_blank(getenv("PATH")))
        put_on_path(arena, "PATH", path_in(arena, dir, "bin"));
    return true;
}

static bool is_locked(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool locked = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) < 0;
    if (fd >= 0)
        close(fd);
    return locked;
}

struct exec_jobs exec_dir_visit_jobs(const char *dir, int signal)
{
    struct arena arena = {0};
    struct exec_jobs jobs = {0};
    const char *records = path_in(&arena, dir, "jobs");
    struct strlist names = dir_list(&arena, records);
    for (int i = 0, pid; i < names.count; i++) {
        const char *path = path_in(&arena, records, names.items[i]);
        const char *dot = strchr(names.items[i], '.');
        if (!dot || !text_to_int(dot + 1, 1, INT_MAX, &pid))
            continue;
        jobs.started++;
        if (!is_locked(path)) {
            jobs.last_status = read_number(&arena, path, STATUS_SIGNAL_BASE + SIGKILL);
            continue;
        }
        jobs.running++;
        if (signal)
            kill(pid, signal);
    }
    arena_free(&arena);
    return jobs;
}

void exec_dir_stop(const char *dir, int signal)
{
    struct arena arena = {0};
    const char *text = arena_printf(&arena, "%d", signal);
    file_replace(path_in(&arena, dir, "stopped"), text, strlen(text), 0600, FILE_UNSYNCED);
    arena_free(&arena);
}

/* The supervisor inherits the lock, so it lasts until the workers are gone. */
static struct {
    pid_t launcher;
    int fd;
    const char *claims;
} record;

/* It gets its name once it is locked, or it would be taken for that of a killed launcher. */
static bool make_record(struct arena *arena, const char *dir)
{
    const char *unnamed = arena_printf(arena, "%s/new.%d", dir, getpid());
    const char *path =
        arena_printf(arena, "%s/jobs/%020lld.%d", dir, (long long)clock_now(), getpid());
    record.fd = file_open_log(unnamed, true, 0600);
    if (record.fd < 0 || flock(record.fd, LOCK_EX) < 0 || rename(unnamed, path) < 0)
        return false;
    record.launcher = getpid();
    record.claims = path_in(arena, dir, "claims");
    return true;
}

static void follow_caller(void)
{
    const char *text = getenv(CALLER_VARIABLE);
    int caller;
    if (text && text_to_int(text, 1, INT_MAX, &caller) &&
        (prctl(PR_SET_PDEATHSIG, SIGTERM) < 0 || getppid() != caller))
        raise(SIGTERM);
    unsetenv(CALLER_VARIABLE);
}

bool exec_dir_join(struct options *options, struct error *error)
{
    struct arena *arena = options->arena;
    if (text_is_blank(getenv(DIR_VARIABLE)))
        return true;
    const char *dir = arena_strdup(arena, getenv(DIR_VARIABLE));
    unsetenv(DIR_VARIABLE);
    take_off_path(arena, "PYTHONPATH", dir);
    take_off_path(arena, "PATH", path_in(arena, dir, "bin"));
    follow_caller();
    const char *words = file_read(arena, path_in(arena, dir, "options"), MAX_FILE_BYTES);
    if (!words || !make_record(arena, dir))
        return fail(error, ERROR_FAILED,
                    "cannot reach the 'longboat exec' that started this, through %s: %s; it must "
                    "run on this machine, so put it after srun or ssh",
                    dir, strerror(errno));
    int signal = read_number(arena, path_in(arena, dir, "stopped"), 0);
    if (signal)
        return fail_with_status(error, STATUS_SIGNAL_BASE + signal, "no job starts after %s",
                                signal_name(signal));
    return options_override(options, words, "longboat exec", error);
}

bool exec_dir_choose_state_dir(struct options *options, struct error *error)
{
    return !record.launcher || access(record.claims, F_OK) < 0 ||
           state_dirs_choose(options, record.claims, error);
}

void exec_dir_leave(int status)
{
    if (record.launcher != getpid())
        return;
    if (status == 0)
        state_dirs_finish();
    dprintf(record.fd, "%d", status);
}
