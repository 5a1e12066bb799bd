#include "submit/kubernetes/bundle.h"

#include "base/files.h"
#include "base/log.h"
#include "submit/archive.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

/* So that the key is none that a connection derives from the same token. */
#define KEY_CONTEXT "longboat kubernetes mounts"

enum {
    MAX_FILES_MIB = 16,
    MAX_ARCHIVE_BYTES = 2 * MAX_FILES_MIB << 20, /* with the files' names */
    NONCE_BYTES = crypto_secretbox_NONCEBYTES,
};

_Static_assert(ENCRYPTION_OVERHEAD == NONCE_BYTES + crypto_secretbox_MACBYTES, "a nonce and a tag");

static void derive_key(unsigned char key[crypto_secretbox_KEYBYTES], const char *token)
{
    crypto_generichash(key, crypto_secretbox_KEYBYTES, (const unsigned char *)token, strlen(token),
                       (const unsigned char *)KEY_CONTEXT, strlen(KEY_CONTEXT));
}

void encrypt_with_token(struct buffer *bytes, const char *token)
{
    unsigned char key[crypto_secretbox_KEYBYTES];
    struct buffer encrypted = {0};
    unsigned char *nonce =
        (unsigned char *)buffer_extend(&encrypted, ENCRYPTION_OVERHEAD + bytes->length);
    derive_key(key, token);
    randombytes_buf(nonce, NONCE_BYTES);
    crypto_secretbox_easy(nonce + NONCE_BYTES, (const unsigned char *)buffer_text(bytes),
                          bytes->length, nonce, key);
    buffer_free(bytes);
    *bytes = encrypted;
}

static bool decrypt_with_token(struct buffer *bytes, const char *token)
{
    if (bytes->length < ENCRYPTION_OVERHEAD)
        return false;
    unsigned char key[crypto_secretbox_KEYBYTES];
    struct buffer plain = {0};
    const unsigned char *nonce = (const unsigned char *)bytes->data;
    derive_key(key, token);
    bool ok = crypto_secretbox_open_easy(
                  (unsigned char *)buffer_extend(&plain, bytes->length - ENCRYPTION_OVERHEAD),
                  nonce + NONCE_BYTES, bytes->length - NONCE_BYTES, nonce, key) == 0;
    buffer_free(bytes);
    *bytes = plain;
    return ok;
}

static bool append_file(struct buffer *buffer, const char *path, struct error *error)
{
    char bytes[1 << 16];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = -1;
    while (fd >= 0 && buffer->length <= MAX_ARCHIVE_BYTES &&
           (length = read(fd, bytes, sizeof bytes)) > 0)
        buffer_append(buffer, bytes, (size_t)length);
    int reason = length > 0 ? EFBIG : errno;
    if (fd >= 0)
        close(fd);
    if (length != 0)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(reason));
    return true;
}

const char *decrypt_file(struct arena *arena, const char *path, const char *token,
                         struct error *error)
{
    struct buffer bytes = {0};
    bool ok = append_file(&bytes, path, error);
    if (ok && !decrypt_with_token(&bytes, token))
        ok = fail_invalid(error, "cannot decrypt %s; does a patch set LONGBOAT_TOKEN?", path);
    const char *text = buffer_finish(&bytes, arena);
    return ok ? text : NULL;
}

static bool fail_too_large(const struct file_set *files, struct error *error)
{
    const struct file_entry *largest = files->items;
    for (int i = 1; i < files->count; i++)
        largest = files->items[i].size > largest->size ? &files->items[i] : largest;
    return fail_invalid(
        error,
        "the job's files have %.1f MiB, and Kubernetes can be sent %d MiB; the largest is %s. Put "
        "data on a volume (kubernetes.volumes), and programs in the image",
        (double)files->size / (1 << 20), MAX_FILES_MIB, largest->name);
}

bool bundle_pack(const struct file_set *files, const char *token, struct buffer *bundle,
                 struct error *error)
{
    if (files->count == 0)
        return true;
    if (files->size > MAX_FILES_MIB << 20)
        return fail_too_large(files, error);
    struct buffer archive = {0};
    bool ok = archive_write(&(struct archive_writer){.files = files}, &archive, SIZE_MAX, error);
    uLongf length = compressBound(archive.length);
    Bytef *compressed = xcalloc(length, 1);
    if (ok && compress(compressed, &length, (const Bytef *)archive.data, archive.length) != Z_OK)
        ok = fail(error, ERROR_FAILED, "cannot compress the job's files");
    if (ok) {
        buffer_append(bundle, compressed, length);
        encrypt_with_token(bundle, token);
    }
    free(compressed);
    buffer_free(&archive);
    return ok;
}

static bool join_parts(struct arena *arena, const char *parts, struct buffer *bundle,
                       struct error *error)
{
    struct strlist names;
    if (!dir_read(&names, arena, parts) && errno != ENOENT)
        return fail(error, ERROR_FAILED, "cannot list the job's files in %s: %s", parts,
                    strerror(errno));
    for (int i = 0; i < names.count; i++)
        if (*names.items[i] != '.' && /* the kubelet's own */
            !append_file(bundle, arena_printf(arena, "%s/%s", parts, names.items[i]), error))
            return false;
    return true;
}

static bool extract(struct arena *arena, struct buffer *bundle, const char *token, const char *dir,
                    struct error *error)
{
    uLongf length = MAX_ARCHIVE_BYTES;
    char *archive = arena_alloc(arena, length, 1);
    if ((token && !decrypt_with_token(bundle, token)) ||
        uncompress((Bytef *)archive, &length, (const Bytef *)bundle->data, bundle->length) != Z_OK)
        return fail_invalid(error, "this job's files are damaged");
    struct archive_extractor extractor = {.arena = arena, .dir = dir};
    const char *warning;
    if (!archive_extract(&extractor, archive, length, error) ||
        !archive_extract_finish(&extractor, error) ||
        !archive_commit(&extractor, false, &warning, error)) {
        archive_abort(&extractor);
        return false;
    }
    if (warning)
        log_warning("%s", warning);
    return true;
}

bool bundle_unpack(const char *parts, const char *token, const char *dir, struct error *error)
{
    struct arena arena = {0};
    struct buffer bundle = {0};
    bool ok = join_parts(&arena, parts, &bundle, error);
    if (ok && bundle.length > 0)
        ok = extract(&arena, &bundle, token, dir, error);
    buffer_free(&bundle);
    arena_free(&arena);
    return ok;
}
