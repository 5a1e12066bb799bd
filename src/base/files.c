#include "base/files.h"

#include "base/buffer.h"
#include "base/random.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int close_and_fail(int fd)
{
    int reason = errno;
    close(fd);
    errno = reason;
    return -1;
}

size_t write_all(int fd, const void *data, size_t length)
{
    size_t done = 0;
    while (done < length) {
        ssize_t written = write(fd, (const char *)data + done, length - done);
        if (written > 0)
            done += (size_t)written;
        else if (written < 0 && errno == EAGAIN) /* whoever shares `fd` made it non-blocking */
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (written == 0 || errno != EINTR)
            break;
    }
    return done;
}

bool copy_bytes(int from, int to)
{
    char bytes[1 << 16];
    ssize_t length;
    while ((length = read(from, bytes, sizeof bytes)) > 0)
        if (write_all(to, bytes, (size_t)length) < (size_t)length)
            return false;
    return length == 0;
}

int file_open_log(const char *path, bool truncate, mode_t mode)
{
    int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY;
    return open(path, truncate ? flags | O_TRUNC : flags, mode);
}

/* ext4 flushes a file that was truncated to nothing as soon as it is closed, which takes longer
 * than starting a worker. So the old text is overwritten first, and only what is left is cut. */
static bool overwrite(int fd, const char *text, size_t length)
{
    if (fcntl(fd, F_SETFL, 0) != 0 || write_all(fd, text, length) < length)
        return false;
    return ftruncate(fd, (off_t)length) == 0;
}

bool file_write(const char *path, const char *text, bool truncate, mode_t mode)
{
    int fd = file_open_log(path, false, mode);
    if (fd < 0)
        return false;
    size_t length = strlen(text);
    bool ok = truncate ? overwrite(fd, text, length) : write_all(fd, text, length) == length;
    int reason = errno;
    close(fd);
    errno = reason;
    return ok;
}

bool file_replacement_open(struct file_replacement *file, const char *path, mode_t mode)
{
    const char *slash = strrchr(path, '/');
    int dir_length = slash ? (int)(slash - path) + 1 : 0;
    file->path = path;
    if (snprintf(file->temporary_path, sizeof file->temporary_path, "%.*s.longboat-%08x%08x",
                 dir_length, path, random_below(UINT_MAX), random_below(UINT_MAX)) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    file->fd = open(file->temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    return file->fd >= 0;
}

void file_replacement_abort(struct file_replacement *file)
{
    int reason = errno;
    if (file->fd >= 0)
        close(file->fd);
    file->fd = -1;
    unlink(file->temporary_path);
    errno = reason;
}

bool file_replacement_commit(struct file_replacement *file, enum file_sync sync)
{
    if (sync == FILE_SYNCED && fsync(file->fd) != 0) {
        file_replacement_abort(file);
        return false;
    }
    int closed = close(file->fd); /* where NFS reports a full disk */
    file->fd = -1;
    if (closed != 0 || rename(file->temporary_path, file->path) != 0) {
        file_replacement_abort(file);
        return false;
    }
    return sync == FILE_SYNCED ? dir_fsync(dirname(file->temporary_path)) : true;
}

bool file_replace(const char *path, const void *data, size_t length, mode_t mode,
                  enum file_sync sync)
{
    struct file_replacement file;
    if (!file_replacement_open(&file, path, mode))
        return false;
    if (write_all(file.fd, data, length) < length) {
        file_replacement_abort(&file);
        return false;
    }
    return file_replacement_commit(&file, sync);
}

static bool read_to_end(int fd, struct buffer *contents, size_t limit)
{
    char chunk[4096];
    ssize_t length;
    while ((length = read(fd, chunk, sizeof chunk)) > 0 && contents->length <= limit)
        buffer_append(contents, chunk, (size_t)length);
    return length == 0 && contents->length <= limit;
}

char *file_read(struct arena *arena, const char *path, size_t limit)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return NULL;
    struct stat status;
    struct buffer contents = {0};
    char *text = NULL;
    if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && read_to_end(fd, &contents, limit))
        text = buffer_finish(&contents, arena);
    buffer_free(&contents);
    close(fd);
    return text;
}

long long proc_file_number(const char *path, const char *name)
{
    struct arena arena = {0};
    long long number = -1;
    const char *line = file_read(&arena, path, (size_t)64 << 10);
    while (line && strncmp(line, name, strlen(name)) != 0)
        line = strchr(line, '\n') ? strchr(line, '\n') + 1 : NULL;
    if (line) {
        char *end;
        number = strtoll(line + strlen(name), &end, 10);
        number = end == line + strlen(name) ? -1 : number;
    }
    arena_free(&arena);
    return number;
}

void file_replace_with_null(int fd)
{
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null < 0)
        return;
    dup2(null, fd);
    close(null);
}

struct rlimit file_limit_raise(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return limit;
}

bool error_is_full_disk(int number)
{
    return number == ENOSPC || number == EDQUOT || number == EFBIG;
}

static bool make_one_dir(const char *path, mode_t mode)
{
    if (mkdir(path, mode) == 0)
        return true;
    int reason = errno;
    struct stat status;
    if (stat(path, &status) == 0) {
        errno = ENOTDIR;
        return S_ISDIR(status.st_mode);
    }
    errno = reason;
    return false;
}

bool dir_make(const char *path, mode_t mode)
{
    if (make_one_dir(path, mode))
        return true;
    char parent[PATH_MAX];
    if (errno != ENOENT || !*path || snprintf(parent, sizeof parent, "%s", path) >= PATH_MAX)
        return false;
    for (char *slash = strchr(parent + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!make_one_dir(parent, mode))
            return false;
        *slash = '/';
    }
    return make_one_dir(path, mode);
}

bool dir_fsync(const char *path)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return false;
    /* Some network file systems cannot sync a directory, and need not. */
    bool ok = fsync(fd) == 0 || errno == EINVAL;
    int reason = errno;
    close(fd);
    errno = reason;
    return ok;
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

bool dir_read(struct strlist *names, struct arena *arena, const char *path)
{
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, NULL, by_name);
    *names = (struct strlist){0};
    if (count < 0)
        return false;
    for (int i = 0; i < count; i++) {
        if (!text_equal(entries[i]->d_name, ".") && !text_equal(entries[i]->d_name, ".."))
            strlist_add(arena, names, arena_strdup(arena, entries[i]->d_name));
        free(entries[i]);
    }
    free(entries);
    return true;
}

struct strlist dir_list(struct arena *arena, const char *path)
{
    struct strlist names;
    dir_read(&names, arena, path);
    return names;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    remove(path);
    return 0;
}

void dir_remove(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static void add_components(struct buffer *clean, const char *path)
{
    while (*path) {
        size_t length = strcspn(path, "/");
        if (length > 1 || (length == 1 && *path != '.')) {
            buffer_add(clean, "/");
            buffer_append(clean, path, length);
        }
        path += length + (path[length] == '/');
    }
}

/* The parent of a real directory can be named without "..". That of a link cannot. */
static void leave_leading_parents(struct buffer *dir, const char **path)
{
    while (dir->length > 0 && (text_starts(*path, "../") || text_equal(*path, ".."))) {
        dir->length = (size_t)(strrchr(dir->data, '/') - dir->data);
        dir->data[dir->length] = '\0';
        *path += 2 + strspn(*path + 2, "/");
    }
}

const char *path_absolute(struct arena *arena, const char *path)
{
    struct buffer clean = {0};
    if (*path != '/') {
        char dir[PATH_MAX];
        if (!getcwd(dir, sizeof dir))
            return path;
        add_components(&clean, dir);
        leave_leading_parents(&clean, &path);
    }
    add_components(&clean, path);
    if (clean.length == 0)
        buffer_add(&clean, "/");
    return buffer_finish(&clean, arena);
}

const char *path_expand_home(struct arena *arena, const char *path)
{
    const char *home = getenv("HOME");
    if (path && home && (text_starts(path, "~/") || text_equal(path, "~")))
        return arena_printf(arena, "%s%s", home, path + 1);
    return path;
}
