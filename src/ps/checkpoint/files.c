#include "ps/checkpoint/files.h"

#include "base/files.h"
#include "ps/checkpoint/checksum.h"
#include "ps/wire/waiting.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* The disk begins on so much while the next is written, and the last sync has little to do. */
    WRITE_BACK_BYTES = 8 * 1024 * 1024,
    /* A writer is no further ahead of the disk, so that what it has written shows its progress. */
    MAX_UNWRITTEN_BYTES = 8 * WRITE_BACK_BYTES,
};

struct file_writer {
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

struct file_writer *file_writer_new(const char *checkpoint, struct saved_file *file)
{
    struct file_writer *writer = xcalloc(1, sizeof *writer);
    *writer = (struct file_writer){.file = file, .fd = -1, .checksum = checksum_new()};
    writer->path = arena_printf(&writer->arena, "%s/%s", checkpoint, file->name);
    file->bytes = 0;
    return writer;
}

bool file_writer_add(struct file_writer *writer, const void *bytes, size_t length,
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
    return waiting_goes_on(error);
}

bool file_writer_finish(struct file_writer *writer, bool ok, struct error *error)
{
    writer->file->checksum = XXH3_64bits_digest(writer->checksum);
    if (writer->fd >= 0) {
        ok = ok && (fsync(writer->fd) == 0 || fail_to_write(writer->path, error));
        if (close(writer->fd) != 0 && ok)
            ok = fail_to_write(writer->path, error);
    }
    XXH3_freeState(writer->checksum);
    arena_free(&writer->arena);
    free(writer);
    return ok;
}

struct reading {
    const char *path;
    int fd;
    const struct saved_file *file;
    struct file_reader reader;
    char *bytes;
    XXH3_state_t *checksum;
};

static bool check_length(const struct reading *reading, struct error *error)
{
    struct stat status;
    if (reading->fd < 0 || fstat(reading->fd, &status) != 0)
        return fail_to_read(reading->path, error);
    return (S_ISREG(status.st_mode) && (uint64_t)status.st_size == reading->file->bytes) ||
           fail(error, ERROR_FAILED, "%s is damaged: it has %lld bytes, and should have %" PRIu64,
                reading->path, (long long)status.st_size, reading->file->bytes);
}

/* After a refusal it reads on, since damage would be the better explanation. */
static bool read_through(const struct reading *reading, struct error *error)
{
    const struct file_reader *reader = &reading->reader;
    bool is_taken = true;
    size_t kept = 0;
    ssize_t length;
    while ((length = read(reading->fd, reading->bytes + kept, FILE_CHUNK)) > 0) {
        XXH3_64bits_update(reading->checksum, reading->bytes + kept, (size_t)length);
        size_t there = kept + (size_t)length;
        size_t taken = there;
        if (is_taken && reader->take)
            is_taken = reader->take(reader->context, reading->bytes, there, &taken, error);
        kept = is_taken ? there - taken : 0;
        memmove(reading->bytes, reading->bytes + taken, kept);
    }
    if (length < 0)
        return fail_to_read(reading->path, error);
    if (XXH3_64bits_digest(reading->checksum) != reading->file->checksum)
        return fail(error, ERROR_FAILED, "%s is damaged: its checksum is wrong", reading->path);
    return is_taken && (kept == 0 || fail(error, ERROR_FAILED,
                                          "%s is damaged: it ends within a row", reading->path));
}

bool file_read_saved(const char *checkpoint, const struct saved_file *file,
                     struct file_reader reader, struct error *error)
{
    struct arena arena = {0};
    struct reading reading = {arena_printf(&arena, "%s/%s", checkpoint, file->name), .file = file,
                              reader};
    reading.bytes = arena_alloc(&arena, FILE_CHUNK + reader.largest_record, 1);
    reading.checksum = checksum_new();
    reading.fd = open(reading.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool ok = check_length(&reading, error);
    if (ok)
        posix_fadvise(reading.fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    ok = ok && read_through(&reading, error);
    if (reading.fd >= 0)
        close(reading.fd);
    XXH3_freeState(reading.checksum);
    arena_free(&arena);
    return ok;
}

/* By opening it, which makes NFS ask its server. */
bool saved_file_is_there(const char *checkpoint, const struct saved_file *file)
{
    struct arena arena = {0};
    struct reading reading = {arena_printf(&arena, "%s/%s", checkpoint, file->name), .file = file};
    reading.fd = open(reading.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_there = check_length(&reading, &(struct error){0});
    if (reading.fd >= 0)
        close(reading.fd);
    arena_free(&arena);
    return is_there;
}

bool dir_sync(const char *path, struct error *error)
{
    if (!dir_fsync(path))
        return fail_to_write(path, error);
    return true;
}
