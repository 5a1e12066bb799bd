#include "observe/timed_files.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CALL_TIMEOUT = 2000,
    /* Enough for an automounter, or a server that is merely busy. */
    BLOCKED_TIMEOUT = 10000,
    MAX_BLOCKED_HELPERS = 8,
};

struct timed_request {
    enum {
        REQUEST_READ,
        REQUEST_LIST,
        REQUEST_RESOLVE,
    } kind;
    off_t offset;
    size_t length;
    char path[PATH_MAX];
};

/* `length` bytes follow it. */
struct timed_response {
    int error;
    bool is_dir;
    off_t size;
    size_t length;
};

struct timed_helper {
    pid_t pid; /* 0 for none */
    int socket;
    char *mount; /* where it is blocked */
};

static struct timed_helper helper, blocked[MAX_BLOCKED_HELPERS];
static int blocked_count;

static bool read_part(const struct timed_request *request, struct timed_response *response,
                      struct buffer *out)
{
    int fd = open(request->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return false;
    struct stat status;
    ssize_t length = -1;
    errno = EINVAL;
    if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode)) {
        response->size = status.st_size;
        length = pread(fd, buffer_extend(out, request->length), request->length, request->offset);
    }
    int reason = errno;
    out->length = length > 0 ? (size_t)length : 0;
    close(fd);
    errno = reason;
    return length >= 0;
}

static bool list_dir(const char *path, struct buffer *out)
{
    struct arena arena = {0};
    struct strlist names;
    if (!dir_read(&names, &arena, path))
        return false;
    for (int i = 0; i < names.count; i++)
        buffer_append(out, names.items[i], strlen(names.items[i]) + 1);
    arena_free(&arena);
    return true;
}

static bool resolve(const char *path, struct timed_response *response, struct buffer *out)
{
    char real[PATH_MAX];
    struct stat status;
    if (!realpath(path, real))
        return false;
    buffer_add(out, real);
    response->is_dir = stat(real, &status) == 0 && S_ISDIR(status.st_mode);
    return true;
}

static void perform(const struct timed_request *request, struct timed_response *response,
                    struct buffer *out)
{
    bool ok = true;
    memset(response, 0, sizeof *response);
    if (request->kind == REQUEST_READ)
        ok = read_part(request, response, out);
    else if (request->kind == REQUEST_RESOLVE)
        ok = resolve(request->path, response, out);
    else
        ok = list_dir(request->path, out);
    response->error = ok ? 0 : errno;
    response->length = out->length;
}

static bool receive(int socket, void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t part = recv(socket, (char *)bytes + done, length - done, 0);
        if (part <= 0)
            return false;
        done += (size_t)part;
    }
    return true;
}

static _Noreturn void serve(int socket)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Whoever reads the command's output must see its end, even if this process cannot die. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
    for (struct timed_request request; receive(socket, &request, sizeof request);) {
        struct timed_response response;
        struct buffer out = {0};
        perform(&request, &response, &out);
        write_all(socket, &response, sizeof response);
        write_all(socket, out.data, out.length);
        buffer_free(&out);
    }
    _exit(0);
}

/* It must not be blocked. */
static void stop_helper(struct timed_helper *stopped)
{
    if (!stopped->pid)
        return;
    kill(stopped->pid, SIGKILL);
    waitpid(stopped->pid, NULL, 0);
    close(stopped->socket);
    free(stopped->mount);
    *stopped = (struct timed_helper){0};
}

static void stop_idle_helper(void)
{
    stop_helper(&helper);
}

static bool start_helper(void)
{
    static bool stops_at_exit;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return false;
    pid_t pid = fork();
    close(ends[pid == 0 ? 0 : 1]);
    if (pid == 0)
        serve(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return false;
    }
    helper = (struct timed_helper){.pid = pid, .socket = ends[0]};
    if (!stops_at_exit)
        stops_at_exit = atexit(stop_idle_helper) == 0;
    return true;
}

/* Its mount point, by names alone, since following a link could block. The caller frees it. */
static char *mount_of(const char *path)
{
    struct arena arena = {0};
    const char *inside = arena_printf(&arena, "%s/", path_absolute(&arena, path));
    const char *longest = "/";
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    for (const struct mntent *mount; mounts && (mount = getmntent(mounts));)
        if (strlen(mount->mnt_dir) > strlen(longest) && text_starts(inside, mount->mnt_dir) &&
            inside[strlen(mount->mnt_dir)] == '/')
            longest = arena_strdup(&arena, mount->mnt_dir);
    if (mounts)
        endmntent(mounts);
    char *found = xstrdup(longest);
    arena_free(&arena);
    return found;
}

static bool responds_by(const struct timed_helper *called, millis deadline)
{
    struct pollfd wanted = {.fd = called->socket, .events = POLLIN};
    return poll(&wanted, 1, (int)clock_later(deadline - clock_now(), 0)) != 0;
}

static void wait_for_blocked(millis deadline)
{
    for (int i = blocked_count - 1; i >= 0; i--) {
        if (!responds_by(&blocked[i], deadline))
            continue;
        stop_helper(&blocked[i]);
        blocked[i] = blocked[--blocked_count];
    }
}

bool timed_is_blocked(const char *path)
{
    wait_for_blocked(0);
    if (!path || blocked_count == 0)
        return blocked_count > 0;
    char *mount = mount_of(path);
    bool is_blocked = blocked_count == MAX_BLOCKED_HELPERS;
    for (int i = 0; i < blocked_count; i++)
        is_blocked |= text_equal(blocked[i].mount, mount);
    free(mount);
    return is_blocked;
}

bool timed_await_blocked(void)
{
    log_info("waiting up to %d s for it", BLOCKED_TIMEOUT / 1000);
    wait_for_blocked(clock_now() + BLOCKED_TIMEOUT);
    return blocked_count == 0;
}

/* False if there is no helper to be had, or it has died. */
static bool call_helper(const struct timed_request *request, struct timed_response *response,
                        struct buffer *out)
{
    if (!helper.pid && !start_helper())
        return false;
    bool is_sent = send(helper.socket, request, sizeof *request, MSG_NOSIGNAL) == sizeof *request;
    if (is_sent && !responds_by(&helper, clock_now() + CALL_TIMEOUT)) {
        helper.mount = mount_of(request->path);
        log_warning("the file system at %s does not answer, so its files are left out",
                    helper.mount);
        blocked[blocked_count++] = helper;
        helper = (struct timed_helper){0};
        *response = (struct timed_response){.error = ETIMEDOUT};
        return true;
    }
    if (!is_sent || !receive(helper.socket, response, sizeof *response) ||
        !receive(helper.socket, buffer_extend(out, response->length), response->length)) {
        stop_helper(&helper);
        buffer_free(out);
        return false;
    }
    return true;
}

/* False leaves the reason in errno. */
static bool call(struct timed_request *request, const char *path, struct timed_response *response,
                 struct buffer *out)
{
    *response = (struct timed_response){0};
    if (snprintf(request->path, sizeof request->path, "%s", path) >= PATH_MAX)
        response->error = ENAMETOOLONG;
    else if (timed_is_blocked(path))
        response->error = ETIMEDOUT;
    else if (!call_helper(request, response, out))
        perform(request, response, out);
    errno = response->error;
    return response->error == 0;
}

ssize_t timed_read(const char *path, char *bytes, size_t length, off_t offset, off_t *size)
{
    struct timed_request request = {.kind = REQUEST_READ, .offset = offset, .length = length};
    struct timed_response response;
    struct buffer out = {0};
    bool is_read = call(&request, path, &response, &out);
    memcpy(bytes, buffer_text(&out), out.length);
    buffer_free(&out);
    if (size)
        *size = response.size;
    errno = response.error;
    return is_read ? (ssize_t)response.length : -1;
}

static struct error listing_error;

/* These are no errors: a search tries any name, other users' directories among them, and a timeout
 * has been warned of already. */
static bool means_nothing_to_list(int reason)
{
    return reason == ENOENT || reason == ENOTDIR || reason == ELOOP || reason == ENAMETOOLONG ||
           reason == EACCES || reason == EPERM || reason == ETIMEDOUT;
}

bool timed_check_listings(struct error *error)
{
    if (listing_error.kind)
        *error = listing_error;
    return !listing_error.kind;
}

struct strlist timed_dir_list(struct arena *arena, const char *path)
{
    struct strlist names = {0};
    struct buffer out = {0};
    if (!call(&(struct timed_request){.kind = REQUEST_LIST}, path, &(struct timed_response){0},
              &out) &&
        !means_nothing_to_list(errno))
        error_set(&listing_error, ERROR_FAILED, "cannot list %s: %s", path, strerror(errno));
    for (size_t at = 0; at < out.length; at += strlen(out.data + at) + 1)
        strlist_add(arena, &names, arena_strdup(arena, out.data + at));
    buffer_free(&out);
    return names;
}

char *timed_real_path(struct arena *arena, const char *path, bool *is_dir)
{
    struct timed_response response;
    struct buffer out = {0};
    bool is_found = call(&(struct timed_request){.kind = REQUEST_RESOLVE}, path, &response, &out);
    char *real = buffer_finish(&out, arena);
    *is_dir = response.is_dir;
    return is_found ? real : NULL;
}
