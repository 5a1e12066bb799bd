#include "submit/slurm/job_dir.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/node_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define STOP_FILE "order"
#define OUTCOME_FILE "outcome"

enum {
    MKDIR_TRIES = 3
};

const char *slurm_dir_file(struct slurm_dir dir, const char *name)
{
    return arena_printf(dir.arena, "%s/%s", dir.path, name);
}

static const char *parent_of(struct slurm_dir dir)
{
    const char *slash = strrchr(dir.path, '/');
    return slash ? arena_strndup(dir.arena, dir.path, (size_t)(slash - dir.path)) : ".";
}

/* Another submission that fails may take the empty parent away in between. */
static bool make_dir(struct slurm_dir dir)
{
    for (int tries = 0; tries < MKDIR_TRIES && dir_make(parent_of(dir), 0777); tries++)
        if (mkdir(dir.path, 0700) == 0)
            return true;
    return false;
}

/* The installed one may be invisible to the nodes, or be upgraded while the job waits. */
static bool copy_program(struct slurm_dir dir)
{
    int from = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    if (from < 0)
        return false;
    int to = file_open_log(slurm_dir_file(dir, PROGRAM_FILE), true, 0700);
    bool ok = to >= 0 && copy_bytes(from, to);
    close(from);
    if (to >= 0 && close(to) < 0)
        return false;
    return ok;
}

/* NFS remembers for a while that a file was not there, so those that are watched start empty. */
static bool write_files(struct slurm_dir dir, const char *script)
{
    static const char *const watched[] = {STOP_FILE, OUTCOME_FILE, LOG_FILE};
    for (size_t i = 0; i < COUNT_OF(watched); i++)
        if (!file_write(slurm_dir_file(dir, watched[i]), "", true, 0600))
            return false;
    return file_write(slurm_dir_file(dir, SCRIPT_FILE), script, true, 0600);
}

bool slurm_dir_create(struct slurm_dir dir, const struct submission *submission, const char *script,
                      struct error *error)
{
    const char *advice = "slurm.folder in the backend file can name another that the nodes share";
    struct statvfs system;
    if (!make_dir(dir) || !write_files(dir, script) || !copy_program(dir))
        return fail_invalid(error, "cannot write to %s: %s; %s", dir.path, strerror(errno), advice);
    if (statvfs(dir.path, &system) == 0 && system.f_flag & ST_NOEXEC)
        return fail_invalid(error, "no program may run from %s; %s", dir.path, advice);
    return submission_write_job_files(submission, dir.path, error);
}

void slurm_dir_remove(struct slurm_dir dir)
{
    dir_remove(dir.path);
    if (text_ends(parent_of(dir), "/.longboat"))
        rmdir(parent_of(dir));
}

/* The parent may be shared with other users and other programs. */
bool slurm_dir_has_expired(struct slurm_dir dir)
{
    static const char *const required[] = {SCRIPT_FILE, LOG_FILE, STOP_FILE, OUTCOME_FILE};
    struct stat status;
    struct strlist names;
    if (lstat(dir.path, &status) < 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        path_changed_within(dir.path, ENDED_JOB_RETENTION) ||
        !dir_read(&names, dir.arena, dir.path))
        return false;
    for (size_t i = 0; i < COUNT_OF(required); i++)
        if (strlist_find(&names, required[i]) < 0)
            return false;
    for (int i = 0; i < names.count; i++)
        if (path_changed_within(slurm_dir_file(dir, names.items[i]), ENDED_JOB_RETENTION))
            return false;
    return true;
}

static bool is_own_file(const char *name)
{
    static const char *const names[] = {SCRIPT_FILE,  LOG_FILE,     STOP_FILE,
                                        OUTCOME_FILE, PROGRAM_FILE, JOB_FILE,
                                        TOKEN_FILE,   CONFIG_FILE,  NULL};
    static const char *const suffixes[] = {"out", "err", "name", "silent", NULL};
    if (fnmatch("[0-9][0-9][0-9][0-9].[0-9][0-9][0-9][0-9][0-9].*", name, 0) == 0)
        return text_is_among(name + strlen("0000.00000."), suffixes);
    return text_is_among(name, names);
}

void slurm_dir_prune(struct slurm_dir dir)
{
    struct strlist names = dir_list(dir.arena, dir.path);
    for (int i = 0; i < names.count; i++)
        if (is_own_file(names.items[i]))
            unlink(slurm_dir_file(dir, names.items[i]));
    rmdir(dir.path);
}

void slurm_dir_retire(struct slurm_dir dir)
{
    node_dir_remove_secrets(dir.arena, dir.path);
    unlink(slurm_dir_file(dir, PROGRAM_FILE));
}

void slurm_dir_request_stop(struct slurm_dir dir, enum slurm_stop_request request)
{
    file_write(slurm_dir_file(dir, STOP_FILE), request == SLURM_STOP_KILL ? "kill\n" : "stop\n",
               false, 0600);
}

enum slurm_stop_request slurm_dir_stop_request(struct slurm_dir dir)
{
    struct arena arena = {0};
    dir.arena = &arena;
    const char *text = file_read(&arena, slurm_dir_file(dir, STOP_FILE), 1 << 20);
    enum slurm_stop_request request = SLURM_STOP_NONE;
    if (text && *text)
        request = strstr(text, "kill") ? SLURM_STOP_KILL : SLURM_STOP_GRACEFUL;
    arena_free(&arena);
    return request;
}

void slurm_dir_write_outcome(struct slurm_dir dir, struct slurm_outcome outcome)
{
    slurm_dir_retire(dir);
    file_write(
        slurm_dir_file(dir, OUTCOME_FILE),
        arena_printf(dir.arena, "%d %s\n", outcome.status, outcome.reason ? outcome.reason : ""),
        false, 0600);
}

/* Only its first line counts, and only once that is whole. */
bool slurm_outcome_parse(struct arena *arena, const char *text, struct slurm_outcome *outcome)
{
    const char *end = strchr(text, '\n'), *space = strchr(text, ' ');
    if (!end || !space || space > end)
        return false;
    size_t length = (size_t)(end - space - 1);
    outcome->reason = length ? arena_strndup(arena, space + 1, length) : NULL;
    return text_to_int(arena_strndup(arena, text, (size_t)(space - text)), 0, UINT8_MAX,
                       &outcome->status);
}

bool slurm_dir_read_outcome(struct slurm_dir dir, struct slurm_outcome *outcome)
{
    const char *text = file_read(dir.arena, slurm_dir_file(dir, OUTCOME_FILE), 1 << 20);
    return text && slurm_outcome_parse(dir.arena, text, outcome);
}

bool slurm_dir_was_reached(struct slurm_dir dir)
{
    const char *text = file_read(dir.arena, slurm_dir_file(dir, LOG_FILE), BUFSIZ);
    return !text || *text;
}

const char *slurm_dir_node_file(struct slurm_dir dir, int restarts, int node, const char *suffix)
{
    return arena_printf(dir.arena, "%s/%04d.%05d.%s", dir.path, restarts, node, suffix);
}
