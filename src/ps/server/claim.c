#include "ps/server/claim.h"

#include "base/files.h"
#include "base/net/unix_socket.h"
#include "base/text.h"
#include "ps/wire/waiting.h"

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

#define CLAIM_NAME ".longboat-claim"

enum {
    LOOK_INTERVAL = 10
};

struct claim_path {
    char text[PATH_MAX];
};

static struct claim_path path_in(const char *dir)
{
    struct claim_path path;
    snprintf(path.text, sizeof path.text, "%s/" CLAIM_NAME, dir);
    return path;
}

/* What a claim's file shows. */
struct holder {
    bool has_file;
    bool is_locked; /* or its launcher lives, and may start another server */
    char text[sizeof NO_CLAIM.text];
};

/* `job` begins with the job's id. */
static bool launcher_runs_job(const char *dir, const char *job)
{
    struct claim_path left;
    snprintf(left.text, sizeof left.text, "%s/" LEFT_JOB_PREFIX "%.16s", dir, job);
    int launcher = access(left.text, F_OK) == 0 ? -1 : unix_socket_connect(dir);
    if (launcher >= 0)
        close(launcher);
    return launcher >= 0;
}

/* The locks are those of open files, so closing this descriptor leaves our own alone. */
static struct holder find_holder(const char *dir)
{
    struct holder holder = {0};
    struct flock lock = {.l_type = F_WRLCK};
    int fd = open(path_in(dir).text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return holder;
    holder.has_file = true;
    holder.is_locked = fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    if (read(fd, holder.text, sizeof holder.text - 1) < 0)
        holder.text[0] = '\0';
    close(fd);
    const char *line_end = strchr(holder.text, '\n');
    if (!holder.is_locked && line_end && line_end[1] == '/')
        holder.is_locked = launcher_runs_job(line_end + 1, holder.text);
    return holder;
}

static bool is_of_job(const struct holder *holder, uint64_t job)
{
    return *holder->text && strtoull(holder->text, NULL, 16) == job;
}

static bool refuse_dir(const char *dir, struct error *error)
{
    return fail_invalid(error,
                        "another server keeps its checkpoints in %s, and each would save over the "
                        "other; stop that one, or choose another directory",
                        dir);
}

/* False if another process was quicker. A directory where no file can be made is used unguarded. */
static bool lock_file(struct claim *claim, const char *path)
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
    size_t length = strlen(claim->text);
    if (ftruncate(fd, 0) != 0 || write_all(fd, claim->text, length) < length)
        claim->text[0] = '\0';            /* a full disk, where the lock alone must do */
    close(fcntl(fd, F_DUPFD_CLOEXEC, 0)); /* any close has NFS send the text to its server */
    claim->fd = fd;
    return true;
}

bool claim_take(struct claim *claim, struct claim_request request, struct error *error)
{
    struct claim_path path = path_in(request.dir);
    uint64_t own;
    randombytes_buf(&own, sizeof own);
    snprintf(claim->text, sizeof claim->text, "%016" PRIx64 " %016" PRIx64 "\n%s", request.job, own,
             request.launcher ? request.launcher : "");
    for (struct wait wait = wait_begin(request.patience);; poll(NULL, 0, LOOK_INTERVAL)) {
        struct holder holder = find_holder(request.dir);
        if (holder.is_locked && request.takes_over && is_of_job(&holder, request.job))
            holder.is_locked = unlink(path.text) != 0;
        if (!holder.is_locked && lock_file(claim, path.text))
            break;
        if (wait_is_over(&wait))
            return refuse_dir(request.dir, error);
    }
    claim->dir = xstrdup(request.dir);
    return true;
}

bool claim_check(struct claim *claim, struct claim_request request, struct error *error)
{
    struct holder holder = find_holder(claim->dir);
    if (holder.has_file && claim->fd < 0)
        return !holder.is_locked || refuse_dir(claim->dir, error);
    if (holder.has_file)
        return !*claim->text || text_equal(holder.text, claim->text) ||
               refuse_dir(claim->dir, error);
    struct claim renewed = NO_CLAIM;
    request.takes_over = false;
    if (!claim_take(&renewed, request, error))
        return false;
    claim_release(claim, false);
    *claim = renewed;
    return true;
}

void claim_release(struct claim *claim, bool removes_file)
{
    int fd = atomic_exchange(&claim->fd, -1);
    if (fd >= 0 && removes_file && text_equal(find_holder(claim->dir).text, claim->text))
        unlink(path_in(claim->dir).text);
    if (fd >= 0)
        close(fd);
    free(claim->dir);
    claim->dir = NULL;
}

void claim_close_after_fork(struct claim *claim)
{
    int fd = atomic_exchange(&claim->fd, -1);
    if (fd >= 0)
        close(fd);
}

bool claim_await_others(struct claim_request request, struct error *error)
{
    for (struct wait wait = wait_begin(request.patience);; poll(NULL, 0, LOOK_INTERVAL)) {
        struct holder holder = find_holder(request.dir);
        if (!holder.is_locked || is_of_job(&holder, request.job))
            return true;
        if (wait_is_over(&wait))
            return refuse_dir(request.dir, error);
    }
}

void claim_remove_stale(const char *dir)
{
    struct holder holder = find_holder(dir);
    if (holder.has_file && !holder.is_locked)
        unlink(path_in(dir).text);
}
