#include "ps/checkpoint/saved_file.h"

#include "base/files.h"
#include "ps/checkpoint/checksum.h"
#include "ps/wire/long_wait.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* Write-back starts for each such range while the next is written, so the last sync is
     * short. */
    WRITE_BACK_BYTES = 8 * 1024 * 1024,
    /* A writer gets no further ahead of the disk, so that its progress is the disk's. */
    MAX_UNWRITTEN_BYTES = 8 * WRITE_BACK_BYTES,
};

struct saved_file_writer {
    struct arena arena;
    const char *path;
    struct saved_file *file;
    int fd;
    uint64_t written_back;
    XXH3_state_t *checksum;
};

static XXH3_state_t *checksum_new(void)
{
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        abort();
    XXH3_64bits_reset(state);
    return state;
}

bool fail_to_read(const char *path, struct error *error)
{
    return fail(error, ERROR_FAILED, "cannot read %s: %s", path, strerror(errno));
}

bool fail_to_write(const char *path, struct error *error)
{
    return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
}

struct saved_file_writer *saved_file_writer_new(const char *checkpoint, struct saved_file *file)
{
    struct saved_file_writer *writer = xcalloc(1, sizeof *writer);
    *writer = (struct saved_file_writer){.file = file, .fd = -1, .checksum = checksum_new()};
    writer->path = arena_printf(&writer->arena, "%s/%s", checkpoint, file->name);
    file->bytes = 0;
    return writer;
}

bool saved_file_writer_add(struct saved_file_writer *writer, const void *bytes, size_t length,
                           struct error *error)
{
    if (length == 0)
        return true;
    if (writer->fd < 0)
        writer->fd =
            open(writer->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (writer->fd < 0 || write_all(writer->fd, bytes, length) < length)
        return fail_to_write(writer->path, error);
    XXH3_64bits_update(writer->checksum, bytes, length);
    writer->file->bytes += length;
    if (writer->file->bytes - writer->written_back < WRITE_BACK_BYTES)
        return true;
    /* Short of the last page, which is not full yet. */
    sync_file_range(writer->fd, (off_t)writer->written_back, WRITE_BACK_BYTES,
                    SYNC_FILE_RANGE_WRITE);
    writer->written_back += WRITE_BACK_BYTES;
    /* The kernel reports a failed write only once, so the last sync would not. */
    if (writer->written_back > MAX_UNWRITTEN_BYTES &&
        sync_file_range(writer->fd, 0, (off_t)(writer->written_back - MAX_UNWRITTEN_BYTES),
                        SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
        (errno == EIO || error_is_full_disk(errno)))
        return fail_to_write(writer->path, error);
    return wait_may_continue(error);
}

bool saved_file_writer_finish(struct saved_file_writer *writer, bool ok, struct error *error)
{
    writer->file->checksum = XXH3_64bits_digest(writer->checksum);
    if (writer->fd >= 0) {
        if (ok && fsync(writer->fd) != 0)
            ok = fail_to_write(writer->path, error);
        if (close(writer->fd) != 0 && ok)
            ok = fail_to_write(writer->path, error);
    }
    XXH3_freeState(writer->checksum);
    arena_free(&writer->arena);
    free(writer);
    return ok;
}

bool saved_file_write(const char *checkpoint, struct saved_file *file, const void *bytes,
                      size_t length, struct error *error)
{
    struct saved_file_writer *writer = saved_file_writer_new(checkpoint, file);
    bool ok = saved_file_writer_add(writer, bytes, length, error);
    return saved_file_writer_finish(writer, ok, error);
}

/* Opens it for reading, if it has the right length. Otherwise returns -1. */
static int open_checked(const char *path, const struct saved_file *file, struct error *error)
{
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &status) != 0)
        fail_to_read(path, error);
    else if (!S_ISREG(status.st_mode) || (uint64_t)status.st_size != file->bytes)
        error_set(error, ERROR_FAILED, "%s is damaged: it has %lld bytes, and should have %" PRIu64,
                  path, (long long)status.st_size, file->bytes);
    else
        return fd;
    return fd < 0 ? -1 : close_and_fail(fd);
}

/* It reads on after the consumer has failed, since a bad checksum would be the better
 * explanation. */
static bool read_and_verify(int fd, const char *path, uint64_t expected_checksum,
                            struct saved_file_reader reader, struct error *error)
{
    size_t capacity = FILE_CHUNK + reader.max_record_size;
    char *bytes = xcalloc(capacity, 1);
    XXH3_state_t *checksum = checksum_new();
    bool ok = true;
    size_t leftover = 0;
    ssize_t length;
    posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    while ((length = read(fd, bytes + leftover, capacity - leftover)) > 0) {
        XXH3_64bits_update(checksum, bytes + leftover, (size_t)length);
        size_t available = leftover + (size_t)length;
        size_t consumed = available;
        if (ok && reader.consume)
            ok = reader.consume(reader.context, bytes, available, &consumed, error);
        leftover = ok ? available - consumed : 0;
        memmove(bytes, bytes + consumed, leftover);
    }
    if (length < 0)
        ok = fail_to_read(path, error);
    else if (XXH3_64bits_digest(checksum) != expected_checksum)
        ok = fail(error, ERROR_FAILED, "%s is damaged: its checksum is wrong", path);
    else if (leftover > 0)
        ok = fail(error, ERROR_FAILED, "%s is damaged: it ends within a row", path);
    XXH3_freeState(checksum);
    free(bytes);
    return ok;
}

bool saved_file_read(const char *checkpoint, const struct saved_file *file,
                     struct saved_file_reader reader, struct error *error)
{
    struct arena arena = {0};
    const char *path = arena_printf(&arena, "%s/%s", checkpoint, file->name);
    int fd = open_checked(path, file, error);
    bool ok = false;
    if (fd >= 0) {
        ok = read_and_verify(fd, path, file->checksum, reader, error);
        close(fd);
    }
    arena_free(&arena);
    return ok;
}

bool saved_file_checksum(int fd, const char *path, uint64_t *checksum, struct error *error)
{
    char *bytes = xrealloc(NULL, FILE_CHUNK);
    XXH3_state_t *state = checksum_new();
    ssize_t length;
    while ((length = read(fd, bytes, FILE_CHUNK)) > 0)
        XXH3_64bits_update(state, bytes, (size_t)length);
    bool ok = length == 0 || fail_to_read(path, error);
    *checksum = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    free(bytes);
    return ok;
}

/* It opens the file, which makes NFS revalidate its attributes. */
bool saved_file_exists(const char *checkpoint, const struct saved_file *file)
{
    struct arena arena = {0};
    int fd = open_checked(arena_printf(&arena, "%s/%s", checkpoint, file->name), file,
                          &(struct error){0});
    if (fd >= 0)
        close(fd);
    arena_free(&arena);
    return fd >= 0;
}

bool dir_sync(const char *path, struct error *error)
{
    if (!dir_fsync(path))
        return fail_to_write(path, error);
    return true;
}
