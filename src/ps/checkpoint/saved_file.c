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

struct saved_file_input {
    const char *path;
    int fd;
    const struct saved_file *file;
    struct saved_file_reader reader;
    char *bytes;
    XXH3_state_t *checksum;
};

static bool check_length(const struct saved_file_input *input, struct error *error)
{
    struct stat status;
    if (input->fd < 0 || fstat(input->fd, &status) != 0)
        return fail_to_read(input->path, error);
    if (!S_ISREG(status.st_mode) || (uint64_t)status.st_size != input->file->bytes)
        return fail(error, ERROR_FAILED,
                    "%s is damaged: it has %lld bytes, and should have %" PRIu64, input->path,
                    (long long)status.st_size, input->file->bytes);
    return true;
}

/* It reads on after the consumer has failed, since a bad checksum would be the better
 * explanation. */
static bool read_and_verify(const struct saved_file_input *input, struct error *error)
{
    const struct saved_file_reader *reader = &input->reader;
    bool ok = true;
    size_t leftover = 0;
    ssize_t length;
    while ((length = read(input->fd, input->bytes + leftover, FILE_CHUNK)) > 0) {
        XXH3_64bits_update(input->checksum, input->bytes + leftover, (size_t)length);
        size_t available = leftover + (size_t)length;
        size_t consumed = available;
        if (ok && reader->consume)
            ok = reader->consume(reader->context, input->bytes, available, &consumed, error);
        leftover = ok ? available - consumed : 0;
        memmove(input->bytes, input->bytes + consumed, leftover);
    }
    if (length < 0)
        return fail_to_read(input->path, error);
    if (XXH3_64bits_digest(input->checksum) != input->file->checksum)
        return fail(error, ERROR_FAILED, "%s is damaged: its checksum is wrong", input->path);
    if (ok && leftover > 0)
        return fail(error, ERROR_FAILED, "%s is damaged: it ends within a row", input->path);
    return ok;
}

bool saved_file_read(const char *checkpoint, const struct saved_file *file,
                     struct saved_file_reader reader, struct error *error)
{
    struct arena arena = {0};
    struct saved_file_input input = {.path = arena_printf(&arena, "%s/%s", checkpoint, file->name),
                                     .file = file,
                                     .reader = reader};
    input.bytes = arena_alloc(&arena, FILE_CHUNK + reader.max_record_size, 1);
    input.checksum = checksum_new();
    input.fd = open(input.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool ok = check_length(&input, error);
    if (ok) {
        posix_fadvise(input.fd, 0, 0, POSIX_FADV_SEQUENTIAL);
        ok = read_and_verify(&input, error);
    }
    if (input.fd >= 0)
        close(input.fd);
    XXH3_freeState(input.checksum);
    arena_free(&arena);
    return ok;
}

/* It opens the file, which makes NFS revalidate its attributes. */
bool saved_file_exists(const char *checkpoint, const struct saved_file *file)
{
    struct arena arena = {0};
    struct saved_file_input input = {.path = arena_printf(&arena, "%s/%s", checkpoint, file->name),
                                     .file = file};
    input.fd = open(input.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool exists = check_length(&input, &(struct error){0});
    if (input.fd >= 0)
        close(input.fd);
    arena_free(&arena);
    return exists;
}

bool dir_sync(const char *path, struct error *error)
{
    if (!dir_fsync(path))
        return fail_to_write(path, error);
    return true;
}
