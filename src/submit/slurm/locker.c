#include "submit/slurm/locker.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/papers.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define ORDER_FILE "order"
#define OUTCOME_FILE "outcome"

enum {
    MAKING_TRIES = 3
};

const char *locker_file(struct locker locker, const char *name)
{
    return arena_printf(locker.arena, "%s/%s", locker.path, name);
}

static const char *parent_of(struct locker locker)
{
    const char *slash = strrchr(locker.path, '/');
    return slash ? arena_strndup(locker.arena, locker.path, (size_t)(slash - locker.path)) : ".";
}

/* Another submission that fails may take the empty parent away in between. */
static bool make(struct locker locker)
{
    for (int tries = 0; tries < MAKING_TRIES && dir_make(parent_of(locker), 0777); tries++)
        if (mkdir(locker.path, 0700) == 0)
            return true;
    return false;
}

/* The installed one may be out of the nodes' sight, or be upgraded while the job waits. */
static bool copy_program(struct locker locker)
{
    int from = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    if (from < 0)
        return false;
    int to = file_open_log(locker_file(locker, PROGRAM_FILE), true, 0700);
    bool is_copied = to >= 0 && copy_bytes(from, to);
    close(from);
    return to >= 0 && close(to) == 0 && is_copied;
}

/* NFS remembers for a while that a file was not there, so those that are watched start empty. */
static bool write_files(struct locker locker, const char *script)
{
    static const char *const watched[] = {ORDER_FILE, OUTCOME_FILE, LOG_FILE};
    for (size_t i = 0; i < COUNT_OF(watched); i++)
        if (!file_write(locker_file(locker, watched[i]), "", true, 0600))
            return false;
    return file_write(locker_file(locker, SCRIPT_FILE), script, true, 0600) && copy_program(locker);
}

bool locker_fill(struct locker locker, const struct submission *submission, const char *script,
                 struct error *error)
{
    const char *advice = "slurm.folder in the backend file can name another that the nodes share";
    struct statvfs system;
    if (!make(locker) || !write_files(locker, script))
        return fail_invalid(error, "cannot write to %s: %s; %s", locker.path, strerror(errno),
                            advice);
    if (statvfs(locker.path, &system) == 0 && system.f_flag & ST_NOEXEC)
        return fail_invalid(error, "no program may run from %s; %s", locker.path, advice);
    return papers_write(submission, locker.path, error);
}

void locker_remove(struct locker locker)
{
    dir_remove(locker.path);
    if (text_ends(parent_of(locker), "/.longboat"))
        rmdir(parent_of(locker));
}

bool locker_is_filled(struct locker locker)
{
    static const char *const names[] = {SCRIPT_FILE, LOG_FILE, ORDER_FILE, OUTCOME_FILE};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (access(locker_file(locker, names[i]), F_OK) < 0)
            return false;
    return true;
}

static bool is_own_file(const char *name)
{
    static const char *const names[] = {SCRIPT_FILE,  LOG_FILE,     ORDER_FILE,
                                        OUTCOME_FILE, PROGRAM_FILE, JOB_FILE,
                                        TOKEN_FILE,   CONFIG_FILE,  NULL};
    static const char *const endings[] = {"out", "err", "name", "silent", NULL};
    if (fnmatch("[0-9][0-9][0-9][0-9].[0-9][0-9][0-9][0-9][0-9].*", name, 0) == 0)
        return text_is_among(name + strlen("0000.00000."), endings);
    return text_is_among(name, names);
}

void locker_prune(struct locker locker)
{
    struct strlist names = dir_list(locker.arena, locker.path);
    for (int i = 0; i < names.count; i++)
        if (is_own_file(names.items[i]))
            unlink(locker_file(locker, names.items[i]));
    rmdir(locker.path);
}

void locker_shred(struct locker locker)
{
    papers_shred(locker.arena, locker.path);
    unlink(locker_file(locker, PROGRAM_FILE));
}

bool locker_issue_token(struct locker locker, const char *token, struct error *error)
{
    const char *path = locker_file(locker, TOKEN_FILE);
    return file_write(path, token, true, 0600) ||
           fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
}

void locker_revoke_token(struct locker locker, const char *token)
{
    const char *path = locker_file(locker, TOKEN_FILE);
    if (text_equal(file_read(locker.arena, path, BUFSIZ), token))
        unlink(path);
}

void locker_give_order(struct locker locker, enum order order)
{
    file_write(locker_file(locker, ORDER_FILE), order == ORDER_KILL ? "kill\n" : "stop\n", false,
               0600);
}

enum order locker_order(struct locker locker)
{
    struct arena arena = {0};
    locker.arena = &arena;
    const char *text = file_read(&arena, locker_file(locker, ORDER_FILE), 1 << 20);
    enum order order = !text || !*text        ? ORDER_NONE
                       : strstr(text, "kill") ? ORDER_KILL
                                              : ORDER_STOP;
    arena_free(&arena);
    return order;
}

void locker_note_outcome(struct locker locker, struct outcome_note outcome)
{
    locker_shred(locker);
    file_write(
        locker_file(locker, OUTCOME_FILE),
        arena_printf(locker.arena, "%d %s\n", outcome.status, outcome.words ? outcome.words : ""),
        false, 0600);
}

/* Only its first line counts, and only once that is whole. */
bool outcome_note_parse(struct arena *arena, const char *text, struct outcome_note *outcome)
{
    const char *end = strchr(text, '\n'), *space = strchr(text, ' ');
    if (!end || !space || space > end)
        return false;
    size_t length = (size_t)(end - space - 1);
    outcome->words = length ? arena_strndup(arena, space + 1, length) : NULL;
    return text_to_int(arena_strndup(arena, text, (size_t)(space - text)), 0, UINT8_MAX,
                       &outcome->status);
}

bool locker_outcome(struct locker locker, struct outcome_note *outcome)
{
    const char *text = file_read(locker.arena, locker_file(locker, OUTCOME_FILE), 1 << 20);
    return text && outcome_note_parse(locker.arena, text, outcome);
}

bool locker_was_reached(struct locker locker)
{
    const char *text = file_read(locker.arena, locker_file(locker, LOG_FILE), BUFSIZ);
    return !text || *text;
}

const char *locker_node_file(struct locker locker, int restarts, int node, const char *ending)
{
    return arena_printf(locker.arena, "%s/%04d.%05d.%s", locker.path, restarts, node, ending);
}
