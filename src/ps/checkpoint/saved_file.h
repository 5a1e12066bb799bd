/* A checkpoint's data files, each streamed in one pass along with its XXH3 checksum. */
#pragma once

#include "ps/checkpoint/manifest.h"

enum {
    /* What goes to or from a file at once. It stays in the cache between copy and checksum. */
    FILE_CHUNK = 256 * 1024
};

struct saved_file_writer;

/* `file` has its name, and gets the rest. Nothing is created before the first bytes. */
struct saved_file_writer *saved_file_writer_new(const char *checkpoint, struct saved_file *file);
bool saved_file_writer_add(struct saved_file_writer *writer, const void *bytes, size_t length,
                           struct error *error);
/* Syncs and closes the file if `ok`, and frees the writer in any case. */
bool saved_file_writer_finish(struct saved_file_writer *writer, bool ok, struct error *error);

/* All three in one. */
bool saved_file_write(const char *checkpoint, struct saved_file *file, const void *bytes,
                      size_t length, struct error *error);

struct saved_file_reader {
    /* Consumes the whole records in `bytes`, and sets `*consumed` to their length. Optional. */
    bool (*consume)(void *context, const char *bytes, size_t length, size_t *consumed,
                    struct error *error);
    void *context;
    size_t max_record_size;
};

/* The checksum is verified last, so what was consumed may be damaged until this returns true. */
bool saved_file_read(const char *checkpoint, const struct saved_file *file,
                     struct saved_file_reader reader, struct error *error);

/* Of a file that was written some other way, and is open at its start. */
bool saved_file_checksum(int fd, const char *path, uint64_t *checksum, struct error *error);

/* Whether it exists, with the right length. */
bool saved_file_exists(const char *checkpoint, const struct saved_file *file);

/* dir_fsync() with an error. */
bool dir_sync(const char *path, struct error *error);

/* They describe errno, and return false. */
bool fail_to_read(const char *path, struct error *error);
bool fail_to_write(const char *path, struct error *error);
