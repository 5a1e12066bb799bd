/* A job's files as one encrypted zlib stream, which travels in parts that fit into ConfigMaps.
 * docs/kubernetes.md has the format. */
#pragma once

#include "base/buffer.h"
#include "submit/file_set.h"

enum {
    MAX_BUNDLED_MIB = 16,
    BUNDLE_PART = 1000 * 1000,
};

/* Leaves `bundle` empty if there are no files. Too many are refused before any is read. */
bool bundle_pack(const struct file_set *file_set, const char *token, struct buffer *bundle,
                 struct error *error);

struct bundled_file {
    const char *name; /* relative, and with no ".." */
    const char *bytes;
    size_t size;
    mode_t mode;
    int64_t modified; /* as in struct parcel; -1 in version 1, which has no times */
};

typedef bool bundle_taker(const void *context, const struct bundled_file *file,
                          struct error *error);

/* Goes through a bundle that has been decompressed. */
bool bundle_read(const char *bytes, size_t length, bundle_taker *take, const void *context,
                 struct error *error);

/* Joins the parts in the directory `parts`, if there are any, and writes their files into `dir`.
 * `token` is NULL for parts that are not encrypted. */
bool bundle_unpack(const char *parts, const char *token, const char *dir, struct error *error);

/* Adds a file's bytes, of which there may be as many as in a bundle. */
bool bundle_append_file(struct buffer *buffer, const char *path, struct error *error);
