#include "submit/ssh/release.h"

#include "base/log.h"
#include "submit/ssh/layout.h"
#include "submit/ssh/libraries.h"
#include "submit/ssh/package_files.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum {
    NAME_DIGITS = 16
};

/* It is read once, so that all hosts get what was hashed even if a build replaces it meanwhile. */
static bool load(struct arena *arena, const char *path, const char *name, struct item *item,
                 struct error *error)
{
    FILE *file = fopen(path, "re");
    struct stat status;
    bool is_read = file && fstat(fileno(file), &status) == 0;
    if (is_read) {
        char *bytes = arena_alloc(arena, (size_t)status.st_size + 1, 1);
        is_read = fread(bytes, 1, (size_t)status.st_size, file) == (size_t)status.st_size;
        *item = (struct item){SHELF_RELEASE, name, bytes, NULL, status.st_size};
    }
    if (!is_read)
        error_set(error, ERROR_FAILED, "cannot read %s for the hosts: %s", path, strerror(errno));
    if (file)
        fclose(file);
    return is_read;
}

static bool load_libraries(struct arena *arena, const struct libraries *libraries,
                           struct release *release, struct error *error)
{
    if (!libraries->own) {
        log_warning("liblongboat was not found, so workers on the hosts will have no parameter "
                    "server or heartbeats; LONGBOAT_LIBRARY can name it");
        return true;
    }
    for (int i = 0; i < libraries->names.count; i++)
        if (!load(arena, libraries->paths.items[i],
                  arena_printf(arena, RELEASE_LIBRARIES "/%s", libraries->names.items[i]),
                  &release->others[release->count++], error))
            return false;
    return load(arena, libraries->own, RELEASE_PACKAGE "/" LIBRARY_NAME,
                &release->others[release->count++], error);
}

static void take_name(struct arena *arena, struct release *release)
{
    crypto_generichash_state state;
    unsigned char digest[crypto_generichash_BYTES_MIN];
    char digits[2 * sizeof digest + 1];
    crypto_generichash_init(&state, NULL, 0, sizeof digest);
    for (int i = -1; i < release->count; i++) {
        const struct item *item = i < 0 ? &release->program : &release->others[i];
        crypto_generichash_update(&state, (const unsigned char *)item->name,
                                  strlen(item->name) + 1);
        crypto_generichash_update(&state, (const unsigned char *)item->bytes, (size_t)item->size);
        release->size += item->size;
    }
    crypto_generichash_final(&state, digest, sizeof digest);
    release->name = arena_printf(arena, LONGBOAT_VERSION "-%.*s", NAME_DIGITS,
                                 sodium_bin2hex(digits, sizeof digits, digest, sizeof digest));
}

bool release_gather(struct arena *arena, struct release *release, struct error *error)
{
    struct libraries libraries = libraries_find(arena);
    size_t room = (size_t)libraries.names.count + 1;
    for (const struct package_file *file = package_files; file->path; file++)
        room++;
    *release = (struct release){.others = arena_alloc(arena, room, sizeof *release->others),
                                .glibc = libraries.glibc};
    for (const struct package_file *file = package_files; file->path; file++)
        release->others[release->count++] =
            (struct item){SHELF_RELEASE, arena_printf(arena, RELEASE_PACKAGE "/%s", file->path),
                          file->text, NULL, (off_t)strlen(file->text)};
    if (!load(arena, "/proc/self/exe", RELEASE_PROGRAM, &release->program, error) ||
        !load_libraries(arena, &libraries, release, error))
        return false;
    take_name(arena, release);
    return true;
}
