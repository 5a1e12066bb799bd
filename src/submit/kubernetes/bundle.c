#include "submit/kubernetes/bundle.h"

#include "base/files.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "submit/kubernetes/encryption.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#define BUNDLE_NAME "longboat-files "
#define BUNDLE_HEADING BUNDLE_NAME "2"
#define FIRST_HEADING BUNDLE_NAME "1"
#define DAMAGED "this job's files are damaged"

enum {
    MAX_BYTES = MAX_BUNDLED_MIB << 20,
    /* With their names. */
    MAX_BUNDLE = 2 * MAX_BYTES,
    OCTAL = 8,
};

bool bundle_append_file(struct buffer *buffer, const char *path, struct error *error)
{
    char bytes[1 << 16];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = -1;
    while (fd >= 0 && buffer->length <= MAX_BUNDLE && (length = read(fd, bytes, sizeof bytes)) > 0)
        buffer_append(buffer, bytes, (size_t)length);
    int reason = length > 0 ? EFBIG : errno;
    if (fd >= 0)
        close(fd);
    return length == 0 || fail_invalid(error, "cannot read %s: %s", path, strerror(reason));
}

static bool add_parcel(struct buffer *plain, const struct file_entry *parcel, struct error *error)
{
    buffer_printf(plain, "%o %lld %lld %s", parcel->mode, (long long)parcel->modified,
                  (long long)parcel->size, parcel->name);
    buffer_append(plain, "", 1);
    size_t before = plain->length;
    return bundle_append_file(plain, parcel->source, error) &&
           (plain->length - before == (size_t)parcel->size ||
            fail_invalid(error, "%s changed while it was being read; try again", parcel->source));
}

static bool refuse_size(const struct file_set *file_set, struct error *error)
{
    const struct file_entry *largest = file_set->items;
    for (int i = 1; i < file_set->count; i++)
        largest = file_set->items[i].size > largest->size ? &file_set->items[i] : largest;
    return fail_invalid(
        error,
        "the job's files have %.1f MiB, and Kubernetes can be sent %d MiB; the largest "
        "is %s. Put data on a volume (kubernetes.volumes), and programs in the image",
        (double)file_set->size / (1 << 20), MAX_BUNDLED_MIB, largest->name);
}

bool bundle_pack(const struct file_set *file_set, const char *token, struct buffer *bundle,
                 struct error *error)
{
    if (file_set->size > MAX_BYTES)
        return refuse_size(file_set, error);
    struct buffer plain = {0};
    bool ok = true;
    buffer_append(&plain, BUNDLE_HEADING, sizeof BUNDLE_HEADING);
    for (int i = 0; ok && i < file_set->count; i++)
        ok = add_parcel(&plain, &file_set->items[i], error);
    if (ok && file_set->count > 0) {
        uLongf length = compressBound(plain.length);
        Bytef *packed = xcalloc(length, 1);
        ok = compress(packed, &length, (const Bytef *)plain.data, plain.length) == Z_OK ||
             fail(error, ERROR_FAILED, "cannot compress the job's files");
        buffer_append(bundle, packed, ok ? length : 0);
        free(packed);
        encrypt_with_token(bundle, token);
    }
    buffer_free(&plain);
    return ok;
}

/* Moves past the number and the blank after it. */
static bool read_number(const char **at, int base, int64_t *number)
{
    char *blank;
    if (!isdigit((unsigned char)**at))
        return false;
    *number = strtoll(*at, &blank, base);
    *at = blank + 1;
    return *blank == ' ';
}

/* Returns where the next one starts, or NULL. */
static const char *read_file(const char *at, const char *end, bool is_first_version,
                             struct bundled_file *file)
{
    const char *heading_end = memchr(at, '\0', (size_t)(end - at));
    int64_t mode, size, modified = -1;
    if (!heading_end)
        return NULL;
    if (is_first_version) {
        if (*at != 'x' && *at != '-')
            return NULL;
        mode = *at++ == 'x' ? 0777 : 0666;
    } else if (!read_number(&at, OCTAL, &mode) || !read_number(&at, 10, &modified)) {
        return NULL;
    }
    if (!read_number(&at, 10, &size) || size > end - heading_end - 1 || !file_set_name_is_safe(at))
        return NULL;
    *file = (struct bundled_file){.name = at,
                                  .bytes = heading_end + 1,
                                  .size = (size_t)size,
                                  .mode = (mode_t)mode & ACCESSPERMS,
                                  .modified = modified};
    return file->bytes + size;
}

bool bundle_read(const char *bytes, size_t length, bundle_taker *take, const void *context,
                 struct error *error)
{
    if (length < sizeof BUNDLE_HEADING || memcmp(bytes, BUNDLE_NAME, strlen(BUNDLE_NAME)) != 0)
        return fail_invalid(error, DAMAGED);
    bool is_first_version = memcmp(bytes, FIRST_HEADING, sizeof FIRST_HEADING) == 0;
    if (!is_first_version && memcmp(bytes, BUNDLE_HEADING, sizeof BUNDLE_HEADING) != 0)
        return fail_invalid(error,
                            "this job's files are in a newer format than the image's Longboat "
                            "" LONGBOAT_VERSION " can read");
    struct bundled_file file;
    for (const char *at = bytes + sizeof BUNDLE_HEADING; at < bytes + length;) {
        if (!(at = read_file(at, bytes + length, is_first_version, &file)))
            return fail_invalid(error, DAMAGED);
        if (!take(context, &file, error))
            return false;
    }
    return true;
}

struct unpacking {
    struct arena *arena;
    const char *dir;
    struct strlist *newer;
};

/* Under another name at first, since pods may share the directory. A file with no time replaces
 * what is there, as the release that submitted it would have. */
static bool write_file(const void *context, const struct bundled_file *file, struct error *error)
{
    const struct unpacking *unpacking = context;
    struct arena *arena = unpacking->arena;
    const char *path = arena_printf(arena, "%s/%s", unpacking->dir, file->name);
    const char *parent = arena_strndup(arena, path, (size_t)(strrchr(path, '/') - path));
    const char *draft = arena_printf(arena, "%s/.%s", parent, random_letters(arena, 16));
    int fd = dir_make(parent, 0777)
                 ? open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, file->mode)
                 : -1;
    bool ok = fd >= 0 && write_all(fd, file->bytes, file->size) == file->size;
    ok = fd >= 0 && close(fd) == 0 && ok;
    if (ok && file->modified < 0)
        ok = rename(draft, path) == 0;
    else if (ok)
        ok = file_set_install(arena, draft, path, file->modified, unpacking->newer);
    if (!ok) {
        error_set(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
        unlink(draft);
    }
    return ok;
}

static bool join_parts(const char *parts, struct buffer *bundle, struct error *error)
{
    struct arena arena = {0};
    struct strlist names;
    bool ok =
        dir_read(&names, &arena, parts) || errno == ENOENT ||
        fail(error, ERROR_FAILED, "cannot list the job's files in %s: %s", parts, strerror(errno));
    for (int i = 0; ok && i < names.count; i++)
        if (*names.items[i] != '.') /* the kubelet's own */
            ok = bundle_append_file(bundle, arena_printf(&arena, "%s/%s", parts, names.items[i]),
                                    error);
    arena_free(&arena);
    return ok;
}

bool bundle_unpack(const char *parts, const char *token, const char *dir, struct error *error)
{
    struct arena arena = {0};
    struct buffer bundle = {0};
    struct strlist newer = {0};
    bool ok = join_parts(parts, &bundle, error);
    if (ok && bundle.length > 0) {
        const struct unpacking unpacking = {.arena = &arena, .dir = dir, .newer = &newer};
        uLongf length = MAX_BUNDLE;
        Bytef *plain = xcalloc(length, 1);
        if ((token && !decrypt_with_token(&bundle, token)) ||
            uncompress(plain, &length, (const Bytef *)bundle.data, bundle.length) != Z_OK)
            ok = fail_invalid(error, DAMAGED);
        else
            ok = bundle_read((const char *)plain, length, write_file, &unpacking, error);
        free(plain);
    }
    if (newer.count > 0)
        log_warning("%s", file_set_describe_newer(&arena, &newer));
    buffer_free(&bundle);
    arena_free(&arena);
    return ok;
}
