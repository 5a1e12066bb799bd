#include "submit/papers.h"

#include "base/clock.h"
#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define LOCK_FILE "lock"

bool papers_write(const struct submission *submission, const char *dir, struct error *error)
{
    for (const struct paper *paper = submission_papers(submission); paper->name; paper++) {
        const char *path = arena_printf(submission->arena, "%s/%s", dir, paper->name);
        if (!file_write(path, paper->text, true, 0600))
            return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
    }
    return true;
}

void papers_shred(struct arena *arena, const char *dir)
{
    unlink(arena_printf(arena, "%s/" TOKEN_FILE, dir));
    unlink(arena_printf(arena, "%s/" JOB_FILE, dir));
}

bool papers_lock(struct arena *arena, const char *dir)
{
    int lock = open(arena_printf(arena, "%s/" LOCK_FILE, dir), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return lock >= 0 && flock(lock, LOCK_EX) == 0;
}

bool papers_are_locked(struct arena *arena, const char *dir)
{
    int lock = open(arena_printf(arena, "%s/" LOCK_FILE, dir), O_RDONLY | O_CLOEXEC);
    bool is_held = lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) < 0;
    if (lock >= 0)
        close(lock);
    return is_held;
}

bool has_changed_within(const char *path, int seconds)
{
    struct stat status;
    return lstat(path, &status) == 0 && clock_wall() - (double)status.st_mtime < seconds;
}
