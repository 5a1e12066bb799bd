/* A checkpoint's files, each written and read in one pass along with its checksum. */
#pragma once

#include "ps/checkpoint/manifest.h"

enum {
    /* What goes to or from a file at once. It stays in the cache between copy and checksum. */
    FILE_CHUNK = 256 * 1024
};

struct file_writer;

/* `file` has its name, and gets the rest. Nothing is created before the first bytes. */
struct file_writer *file_writer_new(const char *checkpoint, struct saved_file *file);
bool file_writer_add(struct file_writer *writer, const void *bytes, size_t length,
                     struct error *error);
/* Puts the file on the disk, if `ok`, and frees the writer. */
bool file_writer_finish(struct file_writer *writer, bool ok, struct error *error);

struct file_reader {
    /* Takes as many whole records as there are, and sets `*taken` to their bytes. Optional. */
    bool (*take)(void *context, const char *bytes, size_t length, size_t *taken,
                 struct error *error);
    void *context;
    size_t largest_record;
};

/* What it has passed on may be damaged, until it has returned true. */
bool file_read_saved(const char *checkpoint, const struct saved_file *file,
                     struct file_reader reader, struct error *error);

/* Whether it is there, with its length. */
bool saved_file_is_there(const char *checkpoint, const struct saved_file *file);

/* Puts a directory's list of files on the disk. */
bool dir_sync(const char *path, struct error *error);

/* For errno. Both are false. */
bool fail_to_read(const char *path, struct error *error);
bool fail_to_write(const char *path, struct error *error);
