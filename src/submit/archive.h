/* The archive stream, in which files travel to the nodes over ssh and in Kubernetes' ConfigMaps.
 *
 * It starts with "longboat-files 2" and a zero byte. Each file then has a header, "MODE MTIME SIZE
 * NAME" and a zero byte, and its contents. The mode is in octal, and the time in nanoseconds. In
 * version 1 a header is 'x' or '-' and then "SIZE NAME". Both ends work in bounded memory. */
#pragma once

#include "base/buffer.h"
#include "submit/file_set.h"

#include <limits.h>

/* Set `files`, and zero the rest. */
struct archive_writer {
    const struct file_set *files;
    int next;     /* file */
    off_t offset; /* in that, once its header has been written */
    bool has_started, is_in_file, is_done;
    off_t written; /* of the files' contents */
};

/* Appends the next part of the stream, until it ends or `out` has about `limit` bytes. */
bool archive_write(struct archive_writer *writer, struct buffer *out, size_t limit,
                   struct error *error);

/* Does no I/O. Start it zeroed, and set `input` to each chunk in turn. */
struct archive_parser {
    const char *input;
    size_t input_length;
    int version; /* 0 until it has been read */
    char header[PATH_MAX + 64];
    size_t header_length;
    int64_t remaining; /* bytes of the current file */
};

/* The start of a file, or some of its contents. It is valid until the next call. */
struct archive_item {
    const char *name; /* relative, and with no ".."; NULL for contents */
    mode_t mode;
    int64_t modified; /* -1 in version 1 */
    const char *bytes;
    size_t length;
};

/* False when it needs the next chunk, or has set `error`. Otherwise the error's kind is cleared. */
bool archive_next(struct archive_parser *parser, struct archive_item *item, struct error *error);

/* A file that has been extracted under a temporary name, beside its final one. */
struct extracted_file {
    struct extracted_file *next;
    const char *temporary_path, *path;
    int64_t modified;
};

/* Extracts in two phases, so that nothing is replaced until all has arrived. Several nodes may
 * extract into one shared directory. Set `arena` and `dir`, and zero the rest. */
struct archive_extractor {
    struct arena *arena;
    const char *dir;
    struct archive_parser parser;
    struct extracted_file *files; /* the latest first */
    bool is_writing;              /* to `fd` */
    int fd;
    struct strlist made_dirs;
};

bool archive_extract(struct archive_extractor *extractor, const char *bytes, size_t length,
                     struct error *error);
/* Ends the first phase. It fails if the stream was cut short. */
bool archive_extract_finish(struct archive_extractor *extractor, struct error *error);
/* Gives the files their final names. An existing file stays if it is the same, if it is newer, or
 * with `keeps_existing` in any case. `warning` names the newer ones that differ, or is NULL. */
bool archive_commit(struct archive_extractor *extractor, bool keeps_existing, const char **warning,
                    struct error *error);
/* Removes the temporary files, and the directories that were made for them. */
void archive_abort(struct archive_extractor *extractor);
