#include "ps/server/dir_lock.h"

#include "base/files.h"
#include "base/net/unix_socket.h"
#include "base/text.h"
#include "ps/wire/long_wait.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_FILE_NAME ".longboat-claim"

enum {
    POLL_INTERVAL_MS = 10
};

struct dir_lock_path {
    char text[PATH_MAX];
};

static struct dir_lock_path path_in(const char *dir)
{
    struct dir_lock_path path;
    snprintf(path.text, sizeof path.text, "%s/" LOCK_FILE_NAME, dir);
    return path;
}

/* What a lock file says about its holder. */
struct dir_lock_holder {
    bool has_file;
    bool is_locked; /* or its launcher lives, and may start another server */
    char text[sizeof NO_DIR_LOCK.text];
};

/* Whether the launcher at `dir` is alive, and still in the job whose id `job` begins with. */
static bool launcher_runs_job(const char *dir, const char *job)
{
    struct dir_lock_path left;
    snprintf(left.text, sizeof left.text, "%s/" LEFT_JOB_PREFIX "%.16s", dir, job);
    int launcher = access(left.text, F_OK) == 0 ? -1 : unix_socket_connect(dir);
    if (launcher >= 0)
        close(launcher);
    return launcher >= 0;
}

/* These are open file description locks, so closing this descriptor leaves our own alone. */
static struct dir_lock_holder find_holder(const char *dir)
{
    struct dir_lock_holder holder = {0};
    struct flock probe = {.l_type = F_WRLCK};
    int fd = open(path_in(dir).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return holder;
    holder.has_file = true;
    holder.is_locked = fcntl(fd, F_OFD_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
    if (read(fd, holder.text, sizeof holder.text - 1) < 0)
        holder.text[0] = '\0';
    close(fd);
    const char *line_end = strchr(holder.text, '\n');
    if (!holder.is_locked && line_end && line_end[1] == '/')
        holder.is_locked = launcher_runs_job(line_end + 1, holder.text);
    return holder;
}

static bool is_of_job(const struct dir_lock_holder *holder, uint64_t job)
{
    return *holder->text && strtoull(holder->text, NULL, 16) == job;
}

static bool fail_locked(const char *dir, struct error *error)
{
    return fail_invalid(error,
                        "another server keeps its checkpoints in %s, and each would save over the "
                        "other; stop that one, or choose another directory",
                        dir);
}

/* False if another process was quicker. A directory where no file can be made is used unguarded. */
static bool lock_file(struct dir_lock *lock, const char *path)
{
    struct stat opened;
    struct stat named;
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0)
        return true;
    /* On a file system with no locks, the text still keeps the earlier of two jobs from saving. */
    bool is_refused = fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0 &&
                      (errno == EAGAIN || errno == EACCES);
    if (is_refused || fstat(fd, &opened) != 0 || stat(path, &named) != 0 ||
        opened.st_ino != named.st_ino) {
        close(fd);
        return false;
    }
    size_t length = strlen(lock->text);
    if (ftruncate(fd, 0) != 0 || write_all(fd, lock->text, length) < length)
        lock->text[0] = '\0';             /* a full disk, where the lock alone must do */
    close(fcntl(fd, F_DUPFD_CLOEXEC, 0)); /* any close has NFS send the text to its server */
    lock->fd = fd;
    return true;
}

bool dir_lock_acquire(struct dir_lock *lock, struct dir_lock_request request, struct error *error)
{
    struct dir_lock_path path = path_in(request.dir);
    uint64_t token;
    randombytes_buf(&token, sizeof token);
    snprintf(lock->text, sizeof lock->text, "%016" PRIx64 " %016" PRIx64 "\n%s", request.job, token,
             request.launcher ? request.launcher : "");
    for (struct long_wait wait = wait_begin(request.timeout);; poll(NULL, 0, POLL_INTERVAL_MS)) {
        struct dir_lock_holder holder = find_holder(request.dir);
        if (holder.is_locked && request.takes_over && is_of_job(&holder, request.job))
            holder.is_locked = unlink(path.text) != 0;
        if (!holder.is_locked && lock_file(lock, path.text))
            break;
        if (wait_timed_out(&wait))
            return fail_locked(request.dir, error);
    }
    lock->dir = xstrdup(request.dir);
    return true;
}

bool dir_lock_check(struct dir_lock *lock, struct dir_lock_request request, struct error *error)
{
    struct dir_lock_holder holder = find_holder(lock->dir);
    if (holder.has_file) {
        bool is_taken =
            lock->fd < 0 ? holder.is_locked : *lock->text && !text_equal(holder.text, lock->text);
        return is_taken ? fail_locked(lock->dir, error) : true;
    }
    struct dir_lock renewed = NO_DIR_LOCK;
    request.takes_over = false;
    if (!dir_lock_acquire(&renewed, request, error))
        return false;
    dir_lock_release(lock, false);
    *lock = renewed;
    return true;
}

void dir_lock_release(struct dir_lock *lock, bool removes_file)
{
    if (lock->fd >= 0 && removes_file && text_equal(find_holder(lock->dir).text, lock->text))
        unlink(path_in(lock->dir).text);
    dir_lock_close(lock);
    free(lock->dir);
    lock->dir = NULL;
}

void dir_lock_close(struct dir_lock *lock)
{
    int fd = atomic_exchange(&lock->fd, -1);
    if (fd >= 0)
        close(fd);
}

bool dir_lock_await_others(struct dir_lock_request request, struct error *error)
{
    for (struct long_wait wait = wait_begin(request.timeout);; poll(NULL, 0, POLL_INTERVAL_MS)) {
        struct dir_lock_holder holder = find_holder(request.dir);
        if (!holder.is_locked || is_of_job(&holder, request.job))
            return true;
        if (wait_timed_out(&wait))
            return fail_locked(request.dir, error);
    }
}

void dir_lock_remove_stale(const char *dir)
{
    struct dir_lock_holder holder = find_holder(dir);
    if (holder.has_file && !holder.is_locked)
        unlink(path_in(dir).text);
}
