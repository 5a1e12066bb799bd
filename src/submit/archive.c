#include "submit/archive.h"

#include "base/files.h"
#include "base/random.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAGIC "longboat-files "
#define DAMAGED "this job's files are damaged"

enum {
    OCTAL = 8,
    TEMPORARY_NAME_LENGTH = 16,
};

static bool append_contents(const struct file_entry *file, off_t offset, size_t length,
                            struct buffer *out, struct error *error)
{
    if (file->bytes) {
        buffer_append(out, file->bytes + offset, length);
        return true;
    }
    int fd = open(file->source, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : pread(fd, buffer_extend(out, length), length, offset);
    const char *reason = got < 0 ? strerror(errno) : "it has changed since the submission began";
    bool has_grown = offset + got == file->size && pread(fd, &(char){0}, 1, file->size) > 0;
    if (fd >= 0)
        close(fd);
    if (got != (ssize_t)length || has_grown)
        return fail_invalid(error, "cannot read %s: %s", file->source, reason);
    return true;
}

bool archive_write(struct archive_writer *writer, struct buffer *out, size_t limit,
                   struct error *error)
{
    if (!writer->has_started)
        buffer_append(out, MAGIC "2", sizeof MAGIC "2");
    writer->has_started = true;
    while (writer->next < writer->files->count && out->length < limit) {
        const struct file_entry *file = &writer->files->items[writer->next];
        size_t length = limit - out->length;
        if (!writer->is_in_file) {
            buffer_printf(out, "%o %lld %lld %s", file->mode, (long long)file->modified,
                          (long long)file->size, file->name);
            buffer_append(out, "", 1);
            writer->offset = 0;
        }
        if (length > (size_t)(file->size - writer->offset))
            length = (size_t)(file->size - writer->offset);
        if (length > 0 && !append_contents(file, writer->offset, length, out, error))
            return false;
        writer->offset += (off_t)length;
        writer->written += (off_t)length;
        writer->is_in_file = writer->offset < file->size;
        writer->next += !writer->is_in_file;
    }
    writer->is_done = writer->next == writer->files->count;
    return true;
}

static const char *take_input(struct archive_parser *parser, size_t length)
{
    const char *bytes = parser->input;
    parser->input += length;
    parser->input_length -= length;
    return bytes;
}

/* True once `header` is complete. */
static bool read_header(struct archive_parser *parser, struct error *error)
{
    if (parser->input_length == 0)
        return false;
    const char *end = memchr(parser->input, '\0', parser->input_length);
    size_t length = end ? (size_t)(end + 1 - parser->input) : parser->input_length;
    if (length > sizeof parser->header - parser->header_length)
        return fail_invalid(error, DAMAGED);
    memcpy(parser->header + parser->header_length, take_input(parser, length), length);
    parser->header_length = end ? 0 : parser->header_length + length;
    return end != NULL;
}

/* Moves past the number and the blank after it. */
static bool parse_number(const char **at, int base, int64_t *number)
{
    char *blank;
    if (!isdigit((unsigned char)**at))
        return false;
    *number = strtoll(*at, &blank, base);
    *at = blank + 1;
    return *blank == ' ';
}

static bool is_safe_name(const char *name)
{
    return *name && *name != '/' && !text_ends(name, "/") && !text_equal(name, "..") &&
           !text_starts(name, "../") && !text_ends(name, "/..") && !strstr(name, "/../");
}

static bool parse_file_header(struct archive_parser *parser, struct archive_item *item)
{
    const char *at = parser->header;
    int64_t mode, modified = -1;
    if (parser->version == 1) {
        if (*at != 'x' && *at != '-')
            return false;
        mode = *at++ == 'x' ? 0777 : 0666;
    } else if (!parse_number(&at, OCTAL, &mode) || !parse_number(&at, 10, &modified)) {
        return false;
    }
    if (!parse_number(&at, 10, &parser->remaining) || !is_safe_name(at))
        return false;
    *item =
        (struct archive_item){.name = at, .mode = (mode_t)mode & ACCESSPERMS, .modified = modified};
    return true;
}

bool archive_next(struct archive_parser *parser, struct archive_item *item, struct error *error)
{
    error->kind = ERROR_NONE;
    if (!parser->version) {
        if (!read_header(parser, error))
            return false;
        if (!text_starts(parser->header, MAGIC))
            return fail_invalid(error, DAMAGED);
        if (!text_to_int(parser->header + strlen(MAGIC), 1, 2, &parser->version))
            return fail_invalid(
                error,
                "this job's files are in a newer format than this node's Longboat " LONGBOAT_VERSION
                " can read");
    }
    if (parser->remaining > 0 && parser->input_length > 0) {
        size_t length = (uint64_t)parser->remaining < parser->input_length
                            ? (size_t)parser->remaining
                            : parser->input_length;
        parser->remaining -= (int64_t)length;
        *item = (struct archive_item){.bytes = take_input(parser, length), .length = length};
        return true;
    }
    if (!read_header(parser, error))
        return false;
    if (!parse_file_header(parser, item))
        return fail_invalid(error, DAMAGED);
    return true;
}

static bool fail_to_write(const char *path, struct error *error)
{
    return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
}

/* NFS reports a full disk only here. */
static bool close_file(struct archive_extractor *extractor, struct error *error)
{
    if (!extractor->is_writing)
        return true;
    const struct extracted_file *file = extractor->files;
    extractor->is_writing = false;
    if (close(extractor->fd) < 0)
        return fail_to_write(file->path, error);
    if (file->modified >= 0)
        modification_time_set(file->temporary_path, file->modified);
    return true;
}

static bool open_file(struct archive_extractor *extractor, const struct archive_item *item,
                      struct error *error)
{
    struct arena *arena = extractor->arena;
    const char *path = arena_printf(arena, "%s/%s", extractor->dir, item->name);
    for (const char *slash = path + strlen(extractor->dir); (slash = strchr(slash + 1, '/'));) {
        const char *parent = arena_strndup(arena, path, (size_t)(slash - path));
        if (mkdir(parent, 0777) == 0)
            strlist_add(arena, &extractor->made_dirs, parent);
        else if (errno != EEXIST)
            return fail_to_write(parent, error);
    }
    if (access(arena_printf(arena, "%s/.", path), F_OK) == 0)
        return fail_invalid(error, "cannot write %s: a directory of that name is there", path);
    const char *temporary_path = arena_printf(arena, "%.*s/.%s", (int)(strrchr(path, '/') - path),
                                              path, random_letters(arena, TEMPORARY_NAME_LENGTH));
    extractor->fd = open(temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, item->mode);
    if (extractor->fd < 0)
        return fail_to_write(path, error);
    struct extracted_file *file = arena_alloc(arena, 1, sizeof *file);
    *file = (struct extracted_file){.next = extractor->files,
                                    .temporary_path = temporary_path,
                                    .path = path,
                                    .modified = item->modified};
    extractor->files = file;
    extractor->is_writing = true;
    return true;
}

bool archive_extract(struct archive_extractor *extractor, const char *bytes, size_t length,
                     struct error *error)
{
    extractor->parser.input = bytes;
    extractor->parser.input_length = length;
    for (struct archive_item item; archive_next(&extractor->parser, &item, error);) {
        if (item.name && (!close_file(extractor, error) || !open_file(extractor, &item, error)))
            return false;
        if (!item.name && write_all(extractor->fd, item.bytes, item.length) < item.length)
            return fail_to_write(extractor->files->path, error);
    }
    return error->kind == ERROR_NONE;
}

bool archive_extract_finish(struct archive_extractor *extractor, struct error *error)
{
    if (extractor->parser.remaining > 0 || extractor->parser.header_length > 0)
        return fail_invalid(error, DAMAGED);
    return close_file(extractor, error);
}

static bool have_same_contents(const char *left, const char *right)
{
    FILE *a = fopen(left, "re"), *b = fopen(right, "re");
    char ours[BUFSIZ], theirs[BUFSIZ];
    bool is_same = a && b;
    while (is_same && !feof(a)) {
        size_t length = fread(ours, 1, sizeof ours, a);
        is_same = fread(theirs, 1, sizeof theirs, b) == length && !ferror(a) && !ferror(b) &&
                  memcmp(ours, theirs, length) == 0;
    }
    if (a)
        fclose(a);
    if (b)
        fclose(b);
    return is_same;
}

/* A file of version 1 has no time, and replaces what is there. */
static bool existing_file_wins(struct arena *arena, const struct extracted_file *file,
                               struct strlist *newer)
{
    struct stat ours, theirs;
    if (file->modified < 0 || stat(file->temporary_path, &ours) < 0 ||
        stat(file->path, &theirs) < 0 || !S_ISREG(theirs.st_mode) ||
        modification_time(&theirs) < file->modified)
        return false;
    if (ours.st_size == theirs.st_size && have_same_contents(file->temporary_path, file->path))
        return (ours.st_mode & S_IXUSR) == (theirs.st_mode & S_IXUSR);
    if (modification_time(&theirs) == file->modified)
        return false;
    strlist_add(arena, newer, file->path);
    return true;
}

bool archive_commit(struct archive_extractor *extractor, bool keeps_existing, const char **warning,
                    struct error *error)
{
    struct arena *arena = extractor->arena;
    struct strlist newer = {0};
    for (const struct extracted_file *file = extractor->files; file; file = file->next) {
        bool is_kept = keeps_existing ? access(file->path, F_OK) == 0
                                      : existing_file_wins(arena, file, &newer);
        if ((is_kept ? unlink(file->temporary_path) : rename(file->temporary_path, file->path)) < 0)
            return fail_to_write(file->path, error);
    }
    *warning = NULL;
    if (newer.count > 0)
        *warning = arena_printf(arena,
                                "the job's directory has newer files than those sent, and keeps "
                                "them: %s; to replace one, touch your copy and submit again",
                                file_names_summary(arena, &newer));
    return true;
}

void archive_abort(struct archive_extractor *extractor)
{
    close_file(extractor, &(struct error){0});
    for (const struct extracted_file *file = extractor->files; file; file = file->next)
        unlink(file->temporary_path);
    for (int i = extractor->made_dirs.count; i-- > 0;)
        rmdir(extractor->made_dirs.items[i]);
}
